"""The checkpoint's tokenizer and chat template, exactly as transformers would use them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from edgespec.errors import ExportError, first_line
from edgespec_export.json_files import read_json

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class SourceTokenizer:
    original: Any
    definition: str
    chat_template: str | None
    #: For prompts with tools, if they have their own.
    tool_template: str | None
    special_tokens: dict[str, str]
    #: One more than the highest id.
    size: int


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def read_tokenizer(folder: Path, config: Any) -> SourceTokenizer:
    # Without these files transformers would make up an empty tokenizer.
    if not has_tokenizer(folder):
        raise ExportError(
            f"{folder} has no tokenizer.json or tokenizer.model; save the tokenizer into it."
        )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if (folder / name).exists():
            read_json(folder / name)
    # A vision model's processor has this one, and the tokenizer may have kept its base model's.
    older, newer = folder / "chat_template.json", folder / "chat_template.jinja"
    template = read_json(older).get("chat_template") if older.exists() else None
    try:
        original = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
        if isinstance(template, str) and not newer.exists():
            original.chat_template = template
        return describe_tokenizer(original)
    except Exception as error:  # transformers raises no common type
        raise ExportError(
            f"The tokenizer in {folder} cannot be loaded ({first_line(error)}); "
            "download or save the checkpoint again, with a tokenizer.json."
        ) from error


def with_bos(tokenizer: SourceTokenizer) -> SourceTokenizer:
    """Gemma 4's leaves BOS to the chat template, which raw prompts and calibration bypass."""
    original = tokenizer.original
    if original.bos_token_id in (None, *original.encode("")):
        return tokenizer
    original.add_bos_token = True
    return describe_tokenizer(original)


def describe_tokenizer(original: Any) -> SourceTokenizer:
    definition = json.loads(original.backend_tokenizer.to_str())
    # A prompt is never cut or padded.
    definition |= {"truncation": None, "padding": None}
    given = original.chat_template
    templates = given if isinstance(given, dict) else {"default": given}
    return SourceTokenizer(
        original,
        json.dumps(definition, ensure_ascii=False),
        templates.get("default") or None,
        templates.get("tool_use") or None,
        {k: v for k, v in original.special_tokens_map.items() if isinstance(v, str)},
        size=max(original.get_vocab().values()) + 1,
    )
