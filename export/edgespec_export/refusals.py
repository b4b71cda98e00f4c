"""The errors that several parts of the exporter raise."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import ExportError


@dataclass(frozen=True)
class Spelling:
    """Gives a checkpoint's own names for transformers' fields."""

    own_names: Mapping[str, str]

    def __call__(self, fields: str) -> str:
        return re.sub(r"\w+", lambda word: self.own_names.get(word[0], word[0]), fields)


def refusal(
    field: str, value: object, reason: str = "edgespec does not implement it"
) -> ExportError:
    return ExportError(
        f"config.json sets {field} to {json.dumps(value, default=str)[:80]}, but {reason}; "
        "correct it, or choose a checkpoint without that setting."
    )


def missing_file(path: Path) -> ExportError:
    return ExportError(f"{path} is missing; give a complete Hugging Face checkpoint.")


def damaged_file(path: Path, reason: str) -> ExportError:
    return ExportError(f"{path} is damaged ({reason}); download or save the checkpoint again.")


def not_finite(tensor: str) -> ExportError:
    return ExportError(
        f"Tensor {tensor} holds NaN or infinity; download or save the checkpoint again."
    )


def require_count(field: str, value: object, most: int | None = None) -> int:
    if type(value) is not int or value < 1 or value > (most or value):
        limits = "above 0" if most is None else f"from 1 to {most}"
        raise refusal(field, value, f"it must be a whole number {limits}")
    return value


def require_factor(field: str, value: object) -> float:
    if not isinstance(value, int | float) or not 1e-6 <= value <= 1e6:
        raise refusal(field, value, "it must be a number from 1e-6 to 1e6")
    return float(value)
