"""How the model's authors meant it to be sampled, and where its answers end."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from edgespec.bundle.manifest import AnswerDefaults, SamplingDefaults
from edgespec.errors import ExportError
from edgespec_export.json_files import read_json
from edgespec_export.refusals import damaged_file

logger = logging.getLogger("edgespec.export")

GENERATION_FILE = "generation_config.json"
# What transformers samples with, where the file says only `do_sample`.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# Settings that change which token is chosen, each with the value that switches it off.
_NOT_IMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **{name: [] for name in ("begin_suppress_tokens", "bad_words_ids", "sequence_bias")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "token_healing": False,
    # llama.cpp's, which a GGUF file may set.
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),
}
_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
_SAMPLE_ANSWER = "Seventeen"


def read_generation(folder: Path, drop_unsupported: bool) -> "GenerationConfig":
    # Old checkpoints keep these settings in config.json.
    path = folder / (GENERATION_FILE if (folder / GENERATION_FILE).exists() else "config.json")
    return GenerationConfig(path, read_json(path), drop_unsupported)


class GenerationConfig:
    def __init__(self, path: Path, fields: Mapping[str, Any], drop_unsupported: bool) -> None:
        self._path = path
        self._stated = stated = {k: v for k, v in fields.items() if v is not None}
        unsupported = [
            name for name, off in _NOT_IMPLEMENTED.items() if stated.get(name, off) != off
        ]
        problem = f"{path.name} sets {', '.join(unsupported)}, which edgespec does not apply"
        if unsupported and not drop_unsupported:
            raise ExportError(
                f"{problem}; to do without, run `edgespec export` with --drop-unsupported."
            )
        if unsupported:
            logger.warning("%s, so answers can differ from transformers'.", problem)

    def sampling(self) -> SamplingDefaults:
        """Without `do_sample` the default is greedy, and cut-offs await a caller who samples."""
        values = {name: self._stated[name] for name in _RANGES if name in self._stated}
        if values.get("top_k") == -1:  # vLLM's spelling of "all"
            values["top_k"] = 0
        if self._stated.get("do_sample"):
            values = _WHEN_SAMPLING | values
        else:
            # Some greedy configs say so with a top_p of 0.
            values = {k: v for k, v in values.items() if k != "temperature" and (v or k != "top_p")}
        for name, value in values.items():
            lowest, highest = _RANGES[name]
            kinds = (int,) if name == "top_k" else (int, float)
            if type(value) not in kinds or not lowest <= value <= highest:
                raise self._impossible(name)
        return SamplingDefaults(**values)

    def answer_defaults(self, vocab_size: int) -> AnswerDefaults:
        most = self._stated.get("max_new_tokens")
        if most is not None and (type(most) is not int or not 0 < most < 2**31):
            raise self._impossible("max_new_tokens")
        stop = self._list("stop_strings", lambda text: type(text) is str and text != "")
        suppressed = self._list("suppress_tokens", lambda token: type(token) is int and token >= 0)
        return AnswerDefaults(most, stop, sorted({t for t in suppressed if t < vocab_size}))

    def end_ids(self, config: Any, tokenizer: Any) -> list[int]:
        ends = self._stated.get("eos_token_id", config.eos_token_id)
        # Many chat models name their end of turn only in the tokenizer, or only in the template.
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        return sorted(
            {
                end
                for end in [*ends, _end_of_turn(tokenizer), _end_of_calls(tokenizer)]
                if type(end) is int
            }
        )

    def _list(self, name: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        value = self._stated.get(name, [])
        items = value if isinstance(value, list) else [value]
        if not all(map(is_valid, items)):
            raise self._impossible(name)
        return items

    def _impossible(self, name: str) -> ExportError:
        return damaged_file(self._path, f"{name} is {self._stated[name]!r:.80}")


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the template puts directly after an answer."""
    turns = [("user", "Count"), ("assistant", _SAMPLE_ANSWER), ("user", "Go on")]
    messages = [{"role": role, "content": content} for role, content in turns]
    after = _rendered(tokenizer, messages).partition(_SAMPLE_ANSWER)[2].lstrip()
    added = tokenizer.added_tokens_decoder.items()
    found = [(len(t.content), i) for i, t in added if t.special and after.startswith(t.content)]
    return max(found)[1] if found else None


def _end_of_calls(tokenizer: Any) -> int | None:
    """Gemma 4 awaits its calls' results with a token of their own, and within its turn."""
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
    question, answer = {"role": "user", "content": "Count"}, {"role": "assistant", "content": ""}
    plain, calling = (
        _rendered(tokenizer, [question, answer | own]).rstrip()
        for own in ({"content": _SAMPLE_ANSWER}, {"tool_calls": [call]})
    )
    added = tokenizer.added_tokens_decoder.items()
    ends = (
        i for i, t in added if t.special and calling.endswith(t.content) and t.content not in plain
    )
    return next(ends, None)


def _rendered(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception:  # there may be none, and a template is a program
        return ""
