"""How the model's authors meant it to be sampled, and where its answers end."""

import logging
from pathlib import Path
from typing import Any

from edgespec.bundle.manifest import SamplingDefaults
from edgespec_export.refusals import damaged_file
from edgespec_export.source import read_json

logger = logging.getLogger("edgespec.export")

_FILE = "generation_config.json"
# What transformers samples with, where the file says only `do_sample`.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# Settings that change which token is chosen, each with the value that switches it off.
_NOT_IMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **{name: [] for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")},
    **{name: [] for name in ("sequence_bias", "stop_strings")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}
_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def read_generation_settings(
    folder: Path, config: Any, tokenizer: Any
) -> tuple[SamplingDefaults, list[int]]:
    """The sampling defaults and the end-of-text ids."""
    # Old checkpoints keep these settings in config.json.
    path = folder / (_FILE if (folder / _FILE).exists() else "config.json")
    stated = {name: value for name, value in read_json(path).items() if value is not None}
    if unused := [name for name, off in _NOT_IMPLEMENTED.items() if stated.get(name, off) != off]:
        logger.warning(
            "%s sets %s, which edgespec does not apply, so answers can differ from transformers'.",
            path.name,
            ", ".join(unused),
        )

    defaults = {"repetition_penalty": 1.0} | (_WHEN_SAMPLING if stated.get("do_sample") else {})
    values = {name: stated.get(name, default) for name, default in defaults.items()}
    if values.get("top_k") == -1:  # vLLM's spelling of "all"
        values["top_k"] = 0
    for name, value in values.items():
        lowest, highest = _RANGES[name]
        kinds = (int,) if name == "top_k" else (int, float)
        if type(value) not in kinds or not lowest <= value <= highest:
            raise damaged_file(path, f"{name} is {value!r}")

    ends = stated.get("eos_token_id", config.eos_token_id)
    # Many chat models name their end of turn only in the tokenizer.
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return SamplingDefaults(**values), sorted({end for end in ends if type(end) is int})
