"""Real schemas, from the file that EDGESPEC_SCHEMAS names. `-s` shows the figures.

Each line is {"name": ..., "schema": ..., "tests": [{"valid": ..., "data": ...}]}, as in MaskBench.
"""

import json
import os
from pathlib import Path

import pytest

from edgespec import SchemaError
from tests.support.grammars import Grammar

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def cases():
    if not (path := os.environ.get("EDGESPEC_SCHEMAS")):
        pytest.skip("EDGESPEC_SCHEMAS names no file of real schemas")
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def accepted(cases, **options):
    for case in cases:
        try:
            yield case, Grammar.of(case["schema"], **options)
        except SchemaError:
            continue


def test_strict_schemas_sort_their_instances_rightly(cases):
    count, wrong = 0, []
    for case, grammar in accepted(cases):
        count += 1
        for test in case["tests"]:
            if grammar.admits(json.dumps(test["data"])) != test["valid"]:
                wrong.append((case["name"], test["valid"]))
    print(f"{count} of {len(cases)} accepted; {len(wrong)} instances sorted wrongly")
    assert not wrong
    assert count >= 0.947 * len(cases)


def test_tools_that_are_not_strict(cases):
    count = sum(1 for _ in accepted(cases, tool="tool", strict=False))
    print(f"{count} of {len(cases)} accepted")
    assert count >= 0.992 * len(cases)
