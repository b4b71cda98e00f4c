"""What single keywords admit, what is refused, and why."""

import json

import pytest

from edgespec import SchemaError
from edgespec.grammar.schemas import schema_rule
from tests.support.grammars import Grammar
from tests.support.schemas import COMMAND

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
READ = {"properties": {"file": STRING, "first": INTEGER, "count": INTEGER}, "required": ["file"]}
LATE_KEY = '{"file": "a", "count": 9, "first": 8}'
PETS = {
    "$defs": {
        kind: {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}
        for kind in ("cat", "dog")
    },
    "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
}
BESIDE_REF = {"$ref": "#/$defs/n", "$defs": {"n": INTEGER}, "maximum": 5}
TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}


def number(**keywords):
    return {"type": "number", **keywords}


def closed(keys):
    listed = {"properties": dict.fromkeys(keys, INTEGER), "required": list(keys)}
    return {"type": "object", **listed, "additionalProperties": False}


def string(name):
    return {"type": "string", "format": name}


# A schema, a text that it admits, and one that it forbids. llguidance gets one of the two wrong.
LIBRARY_FAULTS = [
    (number(minimum=0, maximum=0.25), "0.2", "0.26"),
    (number(minimum=0, maximum=1), "1e-05", "1e1"),
    (number(minimum=0, maximum=1), "0." + "9" * 17, "0." + "9" * 18),
    (number(exclusiveMaximum=1), "0.9999999999999999", "0.99999999999999999"),
    (number(multipleOf=0.997), "39.88", "39.89"),
    (string("date"), '"2024-02-29"', '"2023-02-29"'),
    (string("time"), '"10:00:59Z"', '"10:00:60Z"'),
    (string("time"), '"10:00:00.123456Z"', '"10:00:00.1234567Z"'),
    (string("hostname"), json.dumps("a." * 126 + "a"), json.dumps("a." * 127 + "a")),
    (READ, LATE_KEY, '{"file": "a", "count": 9, "count": 8}'),
]
CASES = [
    (number(exclusiveMaximum=1, multipleOf=0.1), "0.9", "1.0"),
    (number(minimum=0, exclusiveMinimum=True) | DRAFT_4, "0.1", "0"),
    (number(maximum=1, exclusiveMaximum=False) | DRAFT_4, "1", "1.1"),
    (number(), "-1.7976931348623157e+308", "1e309"),
    (number(), "0.0000", "0." + "0" * 18),
    (number(enum=[0.5, 1]), "1.0", "2"),
    (INTEGER, str(2**64 - 1), "9" * 21),
    (number(minimum=0, maximum=20_000), "12e3", "21e3"),
    (number(minimum=0, maximum=0.03), "25.4e-3", "30.1e-3"),
    (number(minimum=0.0005), "0.5e-3", "0.4e-3"),
    (number(multipleOf=3), "120e6", "100e6"),
    (INTEGER | {"multipleOf": 2**20, "minimum": 0, "maximum": 2**26}, str(3 << 20), "3145727"),
    ({"enum": [0.5, 1]}, "1.0", "2"),
    (string("hostname"), '"my--robot.local"', '"robot-.local"'),
    (string("duration"), '"PT1H0.5S"', '"PT0.5H1S"'),
    ({"pattern": r"^\d{,3}$"}, '"12"', '"1{,3}"'),
    (READ | {"dependentRequired": {"first": ["count"]}}, LATE_KEY, '{"file": "a", "first": 8}'),
    ({"anyOf": [closed("ab"), closed("b")]}, '{"b": 1, "a": 2}', '{"a": 2}'),
    ({"type": "function", "function": {"name": "n", "parameters": INTEGER}}, "1", "null"),
    ({"title": "n", "schema": INTEGER}, "1", "null"),
    (string("email"), '"a.b+c@example.org"', '"a..b@example.org"'),
    (string("duration"), '"P1DT12H"', '"PT"'),
    (string("uri"), '"https://a@[::1]:80/b%20c?d#e"', '"/relative"'),
    (string("uri-template"), '"/a/{b}{?c,d*}"', '"/a/{"'),
    (string("path"), '"anything"', "1"),
    (STRING | {"maxLength": 2}, r'"\u00e9\ud83d\ude00"', r'"\ud83d"'),
    ({"pattern": r"(?i)^\p{L}+x$"}, '"éX"', '"1x"'),
    ({"pattern": r"^(?=.*\d)\w{3}$"}, '"a1b"', '"abc"'),
    ({"enum": ["é"]}, r'"\u00e9"', '"e"'),
    (PETS, '{"kind": "dog"}', '{"kind": "cow"}'),
    (BESIDE_REF, "5", "6"),
    (BESIDE_REF | DRAFT_4, "6", "null"),
    ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", **INTEGER}}}, "6", "null"),
    (TREE, "[[[]]]", "[[1]]"),
    ({"items": [INTEGER], "additionalItems": False}, "[1]", "[1, 2]"),
    ({"items": {"enum": [1, 2]}, "uniqueItems": True}, "[2, 1]", "[1, 1]"),
    (READ | {"minProperties": 2}, '{"file": "a", "other": 1}', '{"file": "a"}'),
    ({"name": "n", "strict": True, "schema": INTEGER}, "1", "null"),
    ({"type": "json_schema", "json_schema": {"name": "n", "schema": INTEGER}}, "1", "null"),
    (INTEGER | {"x-maximun": 5, "note": "", "_format": "a", "title": "A"}, "50", "null"),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), [*LIBRARY_FAULTS, *CASES])
def test_what_a_schema_admits(schema, valid, invalid):
    grammar = Grammar.of(schema)
    assert grammar.admits(valid)
    assert not grammar.admits(invalid)


@pytest.mark.parametrize(("schema", "valid", "invalid"), LIBRARY_FAULTS)
def test_llguidance_still_needs_our_rules(schema, valid, invalid):
    """When a case fails, llguidance has mended it, and `%json` can take that part over."""
    grammar = Grammar.of_the_library(schema)
    assert not grammar.admits(valid) or grammar.admits(invalid)


def test_required_keys_are_forced():
    assert Grammar.of(COMMAND).forced_after('{"action": "m') == 'ove", "target": "'
    assert Grammar.of(READ | {"type": "object"}).forced_after("") == '{"file": "'
    ways = [closed(keys) | {"additionalProperties": True} for keys in ("ab", "cd")]
    assert Grammar.of({"anyOf": ways}).forced_after('{"a": 1,') == ' "b": '


def test_a_key_is_not_lost_among_many():
    grammar = Grammar.of({"properties": {f"k{n}": INTEGER for n in range(80)}}, tool="many")
    assert grammar.admits('{"k79": 1, "k60": 2, "k0": 3}')


def test_every_object_of_a_tool_that_lists_its_keys_is_closed():
    ways = [{"properties": {key: INTEGER}, "required": [key]} for key in "xy"]
    schema = {"properties": {"to": {"anyOf": ways}, "free": {"type": "object"}}}
    tool, invented = Grammar.of(schema, tool="go"), '{"to": {"x": 1, "z": 2}}'
    assert tool.admits('{"to": {"y": 1}, "free": {"z": 2}}')
    assert not tool.admits(invented)
    assert not tool.admits('{"z": 2}')
    assert Grammar.of(schema).admits(invented)
    assert not Grammar.of({"properties": {}}, tool="beep").admits('{"z": 2}')


@pytest.mark.parametrize(
    "harmless",
    [
        {"propertyNames": STRING},
        {"uniqueItems": False},
        {"uniqueItems": True, "maxItems": 1},
        {"contains": INTEGER, "minContains": 0},
        {"not": False},
        {"if": {"multipleOf": 2}},
        {"dependencies": {}, "dependentRequired": {"a": []}},
        {"unevaluatedProperties": True, "unevaluatedItems": {}},
        {"minProperties": 0, "required": False, "description": None, "maximum": None},
    ],
)
def test_a_keyword_that_forbids_nothing_is_accepted(harmless):
    assert all(map(Grammar.of(harmless).admits, ['{"a": 1}', '["a"]', "1"]))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"contains": {"const": 1}}, "contains"),
        ({"not": {"items": {"minimum": 3}}}, "keyword not"),
        ({"maxItem": 5}, "did you mean maxItems"),
        ({"min_items": 5}, "did you mean minItems"),
        ({"enums": [[1]]}, "did you mean enum"),
        ({"prefixItems": [{"speed": INTEGER}]}, "speed.*belong in properties"),
        ({"prefixItems": [{"enum": [1, 2**60]}]}, r"enum.*2\^53"),
        ({"prefixItems": [{"multipleOf": 2**20}]}, "multipleOf.*too many digits"),
        ({"prefixItems": [{"multipleOf": 8.9989}]}, "multipleOf.*too many digits"),
        ({"maxItems": "5"}, "maxItems.*a count"),
        ({"prefixItems": [{"pattern": "("}]}, "pattern.*unclosed group"),
    ],
)
def test_only_a_tool_that_is_not_strict_gets_past_what_cannot_be_enforced(more, words):
    schema = {"type": "array", "items": INTEGER, **more}
    with pytest.raises(SchemaError, match=f"tool lamp.*{words}"):
        schema_rule("value", schema, tool="lamp")
    with pytest.raises(SchemaError, match=words):
        schema_rule("value", schema)
    grammar = Grammar.of(schema, tool="lamp", strict=False)
    assert grammar.admits("[1, 2]")
    assert not grammar.admits("[1, null]")


def test_a_misspelt_bound_is_refused():
    with pytest.raises(SchemaError, match=r"maximun.*did you mean maximum"):
        schema_rule("value", INTEGER | {"maximun": 5})


def test_a_string_that_no_text_fits_is_refused_before_the_answer():
    with pytest.raises(SchemaError, match="admits no value"):
        schema_rule("value", string("date") | {"maxLength": 9})
