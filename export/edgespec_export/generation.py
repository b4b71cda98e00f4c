"""How the model's authors meant it to be sampled, and where its answers end."""

import math
from pathlib import Path
from typing import Any

from edgespec.bundle.manifest import SamplingDefaults
from edgespec_export.refusals import damaged_file
from edgespec_export.source import read_json

_FILE = "generation_config.json"
# What transformers samples with, where the file says only `do_sample`.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_RANGES = {
    "temperature": (0, math.inf),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def read_generation_settings(
    folder: Path, config: Any, tokenizer: Any
) -> tuple[SamplingDefaults, list[int]]:
    """The sampling defaults and the end-of-text ids."""
    path = folder / _FILE
    stated = read_json(path) if path.exists() else {}
    stated = {name: value for name, value in stated.items() if value is not None}

    defaults = {"repetition_penalty": 1.0} | (_WHEN_SAMPLING if stated.get("do_sample") else {})
    values = {name: stated.get(name, default) for name, default in defaults.items()}
    if values.get("top_k") == -1:  # vLLM's spelling of "all"
        values["top_k"] = 0
    for name, value in values.items():
        lowest, highest = _RANGES[name]
        kinds = int if name == "top_k" else int | float
        if not isinstance(value, kinds) or not lowest <= value <= highest:
            raise damaged_file(path, f"{name} is {value!r}")

    ends = stated.get("eos_token_id", config.eos_token_id)
    # Many chat models name their end of turn only in the tokenizer.
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return SamplingDefaults(**values), sorted({end for end in ends if isinstance(end, int)})
