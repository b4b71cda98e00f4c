"""The errors that several parts of the exporter raise."""

import json
from pathlib import Path

from edgespec.errors import ExportError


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
