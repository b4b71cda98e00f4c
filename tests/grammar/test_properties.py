"""On random schemas, the grammar and jsonschema agree: on given values, and on its own texts."""

import datetime
import ipaddress
import itertools
import json
import math
import random
import re
from decimal import Decimal

import pytest

from edgespec import SchemaError
from tests.support.grammars import Grammar, is_valid
from tests.support.random_schemas import SCALARS, some_schema, some_value

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 12))]
STEPS = [0.1, 0.01, 0.25, 0.05, 0.5, 0.125, 1, 2, 3, 7, 2.5, 0.3, 1e-05, 15, 1000, 0.997, 3607]


def some_number(chance):
    digits = chance.choice([0, 1, 1, 2, 3, 17])
    number = round(chance.uniform(-1, 1) * chance.choice([1, 1, 10, 1000]), digits)
    scaled = (
        float(f"{number!r}e{chance.choice([-20, -7, -4, 9])}") if "e" not in repr(number) else 0
    )
    return chance.choice([number, number, number, int(number), 0, scaled])


def number_schema(chance):
    low, high = sorted([some_number(chance), some_number(chance)])
    schema = {"type": chance.choice(["number", "number", "integer"])}
    for bound, side in ((low, "Minimum"), (high, "Maximum")):
        if chance.random() < 0.85:
            schema[chance.choice([side.lower(), f"exclusive{side}"])] = bound
    return (
        schema | ({"multipleOf": chance.choice(STEPS)} if chance.random() < 0.5 else {}),
        low,
        high,
    )


def numbers_near(chance, low, high, step):
    yield from (0, 0.0, -0.0, 1e-05, -2.5e-07, 1e16, -3e22)
    for bound in (low, high, chance.uniform(low, high), chance.uniform(low, high)):
        yield from (bound, math.nextafter(bound, math.inf), math.nextafter(bound, -math.inf))
        yield from (math.trunc(bound * 10**n) / 10**n for n in range(4))
        yield from (int(bound) + n for n in (-1, 0, 1))
        for count in range(int(bound / step) - 2, int(bound / step) + 3):
            yield from (float(count * Decimal(repr(step))), int(count * step))


@pytest.mark.parametrize("seed", SEEDS)
def test_numbers(seed):
    chance = random.Random(seed)
    for _ in range(60):
        schema, low, high = number_schema(chance)
        values = list(numbers_near(chance, low, high, schema.get("multipleOf", 0.1)))
        if schema["type"] == "integer":
            values = [int(value) for value in values if abs(value) < 2**53]
        try:
            grammar = Grammar.of(schema)
        except SchemaError:
            assert not any(is_valid(schema, value) for value in values), schema
            continue
        is_long_step = schema.get("multipleOf") in (0.997, 3607)
        for value in values:
            if not (is_long_step and abs(value) > 1e15):
                assert grammar.admits(json.dumps(value)) == is_valid(schema, value), (schema, value)
        for text in (grammar.sample(chance) for _ in range(10)):
            # A step is a matter of the digits written, of which a float keeps only 15.
            bounds = {key: value for key, value in schema.items() if key != "multipleOf"}
            assert is_valid(bounds, json.loads(text)), (schema, text)
            if "multipleOf" in schema:
                above, below = Decimal(text).as_integer_ratio()
                step = Decimal(repr(schema["multipleOf"])).as_integer_ratio()
                assert above * step[1] % (below * step[0]) == 0, (schema, text)


def texts_of(value):
    """In every order of its keys."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in itertools.product(*map(texts_of, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{key}": {text}' for text in texts_of(item)] for key, item in value.items()]
    orders = (itertools.permutations(chosen) for chosen in itertools.product(*members))
    return [f"{{{', '.join(order)}}}" for order in itertools.chain(*orders)]


@pytest.mark.parametrize("seed", SEEDS)
def test_combined_keywords(seed):
    chance, accepted = random.Random(seed), 0
    for _ in range(120):
        schema = some_schema(chance, 2)
        values = [*SCALARS, *(some_value(chance) for _ in range(25))]
        try:
            grammar = Grammar.of(schema)
        except SchemaError as error:
            if "admits no value" in str(error):
                assert not any(is_valid(schema, value) for value in values), schema
            continue
        accepted += 1
        for value in values:
            is_admitted = any(map(grammar.admits, texts_of(value)))
            assert is_admitted == is_valid(schema, value), (schema, value)
        for text in filter(None, (grammar.sample(chance, 80) for _ in range(4))):
            assert is_valid(schema, json.loads(text)), (schema, text)
    assert accepted > 80


def parses(parse):
    def check(text):
        try:
            parse(text)
        except ValueError:
            return False
        return True

    return check


def is_time(text):
    shape = re.fullmatch(r"(\d\d:\d\d:\d\d)(\.\d{1,6})?([zZ]|[+-](\d\d:\d\d))", text)
    is_clock = parses(datetime.time.fromisoformat)
    return bool(shape) and is_clock(shape[1]) and is_clock(shape[4] or "00:00")


def is_date(text):
    return is_valid({"format": "date"}, text)


FORMATS = {
    "date": (is_date, ["2024-02-29", "2000-02-29", "1900-02-28", "0001-12-31", "2023-04-30"]),
    "time": (is_time, ["23:59:59Z", "00:00:00.123456+05:30", "19:50:50-23:59"]),
    "date-time": (
        lambda text: is_date(text[:10]) and text[10:11] in ("t", "T") and is_time(text[11:]),
        ["2024-02-29T23:59:59.5Z"],
    ),
    "ipv4": (parses(ipaddress.IPv4Address), ["192.168.0.255", "10.200.249.1"]),
    "ipv6": (
        parses(ipaddress.IPv6Address),
        ["::1", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4", "1:2:3:4:5:6::8", "1:2:3:4:5::1.2.3.4"],
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, seed):
    chance, (check, examples) = random.Random(seed), FORMATS[name]
    grammar = Grammar.of({"type": "string", "format": name})
    texts = [*examples, *(json.loads(grammar.sample(chance)) for _ in range(20))]
    assert all(map(check, texts))
    for text in texts * 20:
        at = chance.randrange(len(text))
        changed = text[:at] + chance.choice([*"0123469:.", ""]) + text[at + chance.randrange(2) :]
        assert grammar.admits(json.dumps(changed)) == check(changed), changed
