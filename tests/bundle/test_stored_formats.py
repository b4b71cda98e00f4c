"""Files written under each format version. They are never regenerated: they must keep opening."""

from pathlib import Path

import pytest

import edgespec
from edgespec.device.records import read_records

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.usefixtures("isa")
def test_bundle_format_1():
    result = edgespec.load(DATA / "bundle-v1").generate("Hello", max_tokens=6, temperature=0)
    assert result.token_ids == [58, 185, 173, 126, 185, 345]


def test_bundle_format_2():
    result = edgespec.load(DATA / "bundle-v2").generate("Hello", max_tokens=6, temperature=0)
    assert result.token_ids == [58, 185, 173, 126, 185, 345]


def test_record_format_1():
    (record,), unreadable = read_records(DATA / "runs-v1.jsonl")
    assert (record.model, record.weights, record.new_tokens, unreadable) == ("v1", "int4", 6, 0)
