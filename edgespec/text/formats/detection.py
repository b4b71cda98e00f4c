"""Finds a template's format from what it renders for a sample call."""

import re

from edgespec.errors import OptionError
from edgespec.text.formats import (
    gemma,
    granite,
    hermes,
    lfm,
    llama,
    mistral,
    mistral_list,
    qwen_xml,
)
from edgespec.text.formats.base import SAMPLE_KEY, SAMPLE_NAME, SAMPLE_VALUE, CallFormat, Sample
from edgespec.text.formats.fallback import FALLBACK

_FORMATS = (granite, mistral, mistral_list, qwen_xml, hermes, gemma, lfm, llama)
_CALL_MARKUP = re.compile(r"(?i)<[^<>\s]*(?:call|function=|invoke)[^<>]*>|\[\w*call\w*\]")
_LONGEST_SHOWN = 160


def known_format(sample: Sample) -> CallFormat | None:
    """None if the template has a spelling that is not implemented."""
    for module in _FORMATS:
        form: CallFormat | None = module.detect(sample)
        if form:
            return form
    return None if sample.call or _CALL_MARKUP.search(sample.instructions) else FALLBACK


def refusal(sample: Sample) -> OptionError:
    described = _CALL_MARKUP.search(sample.instructions)
    spelling = described[0] if described else sample.call
    for mark, meaning in ((SAMPLE_NAME, "NAME"), (SAMPLE_KEY, "KEY"), (SAMPLE_VALUE, "VALUE")):
        spelling = spelling.replace(mark, meaning)
    return OptionError(
        f"This model spells tool calls as {spelling[:_LONGEST_SHOWN]!r}, which is not "
        "implemented; leave out tools, or ask for the command with a schema."
    )
