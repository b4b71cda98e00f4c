"""Our way to parse a tokenizer, against the library's own."""

import json

import pytest
import tokenizers

from edgespec.text.tokenizer import parse_tokenizer

SAMPLE = "A <think>  naïve</think> 🤖 robot<|turn|> turns left.<s></s><|im_end|> "


def as_published(definition):
    pass


def with_merges_as_strings(definition):
    merges = definition["model"]["merges"]
    merges[:] = [" ".join(pair) for pair in merges]


def with_every_option_reversed(definition):
    for holder in (definition["model"], *definition["added_tokens"]):
        holder |= {key: not value for key, value in holder.items() if isinstance(value, bool)}


def with_gaps_between_added_ids(definition):
    for token in definition["added_tokens"]:
        token["id"] *= 2


@pytest.mark.parametrize(
    "change",
    [as_published, with_merges_as_strings, with_every_option_reversed, with_gaps_between_added_ids],
)
def test_it_equals_what_the_library_parses(text, change):
    definition = json.loads(text.source.definition)
    change(definition)
    ours, theirs = (
        parse_tokenizer(definition),
        tokenizers.Tokenizer.from_str(json.dumps(definition)),
    )
    assert json.loads(ours.to_str()) == json.loads(theirs.to_str())
    ids = theirs.encode(SAMPLE).ids
    assert ours.encode(SAMPLE).ids == ids
    assert ours.decode(ids) == theirs.decode(ids)
