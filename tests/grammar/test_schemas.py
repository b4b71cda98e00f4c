"""Constrained answers validate, and speculation does not change them."""

import json
import random

import jsonschema
import pytest

import edgespec
from edgespec.drafters.select import DRAFTERS, readers_of
from edgespec_export import export_bundle
from tests.support import checkpoints, schemas
from tests.support.commands import assert_one_sentence
from tests.support.drafters import RandomTreeDrafter, ScriptedDrafter
from tests.support.schemas import COMMAND

PROMPT = "Fetch the cup."


@pytest.fixture(scope="module")
def plain(bundle):
    return edgespec.load(bundle, drafter="none")


@pytest.mark.parametrize(
    "drafter", sorted(DRAFTERS.keys() - {"rest", "none", *readers_of("draft_head")})
)
def test_every_drafter_gives_plain_decodings_valid_answer(bundle, plain, drafter):
    small = bundle if drafter == "draft-model" else None
    for rows in (2, 9, "auto"):
        model = edgespec.load(bundle, drafter=drafter, tree_size=rows, draft_model=small)
        for seed, schema in enumerate([COMMAND, COMMAND, *schemas.OTHERS]):
            options = {"schema": schema, "temperature": seed % 2, "seed": seed}
            result = model.generate(PROMPT, **options)
            assert result.token_ids == plain.generate(PROMPT, **options).token_ids
            assert result.finish_reason == "stop"
            jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("seed", range(20))
def test_rejected_rows_leave_the_grammar_untouched(bundle, plain, seed):
    options = {"schema": COMMAND, "temperature": 1.5, "seed": seed, "frequency_penalty": 0.5}
    expected = plain.generate(PROMPT, **options)
    drafter = RandomTreeDrafter(expected.token_ids, checkpoints.VOCAB_SIZE)
    result = edgespec.load(bundle, drafter=drafter, tree_size=64).generate(PROMPT, **options)
    assert result.token_ids == expected.token_ids
    jsonschema.validate(json.loads(result.text), COMMAND)


def test_a_draft_that_runs_past_the_grammars_end(bundle, plain):
    expected = plain.generate(PROMPT, schema=COMMAND)
    drafter = ScriptedDrafter(expected.token_ids * 2)
    result = edgespec.load(bundle, drafter=drafter, tree_size=64).generate(PROMPT, schema=COMMAND)
    assert (result.text, result.finish_reason, result.steps) == (expected.text, "stop", 1)


def test_forced_tokens_are_drafted_though_the_drafter_knows_nothing(bundle, plain):
    schema = schemas.closed(a_long_name_of_a_key={"type": "boolean"}, and_another={"const": 7})
    expected = plain.generate(PROMPT, schema=schema)
    result = edgespec.load(bundle, drafter=ScriptedDrafter([]), tree_size=64).generate(
        PROMPT, schema=schema
    )
    assert expected.steps == expected.new_tokens - 1 > 20
    assert result.steps <= 3


def test_an_answer_that_another_interrupts_goes_on_in_its_grammar(bundle, plain):
    model, text = edgespec.load(bundle, tree_size=4), ""
    for chunk in model.stream(PROMPT, schema=COMMAND):
        text += chunk.text
        model.generate("Another", max_tokens=2)
    assert text == plain.generate(PROMPT, schema=COMMAND).text


def test_cactus_stays_within_the_grammar(bundle):
    model = edgespec.load(bundle, tree_size=8)
    for seed in range(5):
        result = model.generate(PROMPT, schema=COMMAND, temperature=1, seed=seed, cactus_delta=5)
        jsonschema.validate(json.loads(result.text), COMMAND)


def test_no_number_gets_past_its_bounds(plain, monkeypatch):
    monkeypatch.setattr("edgespec.grammar.compiler.check_affordable", lambda texts: None)
    chance, encode = random.Random(0), plain._target.tokenizer.encode_continuation
    for _ in range(300):
        low = chance.choice([0, 1, -2, -0.5, 2.6, 100])
        high = round(low + chance.choice([0.001, 0.4, 0.5, 1, 1.5, 30]), 3)
        keys = (
            chance.choice(["minimum", "exclusiveMinimum"]),
            chance.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": "number", **dict(zip(keys, (low, high), strict=True))}
        grammar = plain.input_processor.grammars.for_schema({"type": "array", "items": schema})
        near = [f"{bound + step:.4f}" for bound in (low, high) for step in (-0.0001, 0, 0.0001)]
        for text in [f"{low:g}", f"{high:g}", "0", *near, f"{high - 0.001:.3f}{'9' * 20}"]:
            tokens = encode(f"[{text}]")
            is_allowed = grammar._matcher.validate_tokens(tokens) == len(tokens)
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(float(text))
            assert is_valid or not is_allowed, (schema, text)
        tokens = encode(f"[{round((low + high) / 2, 4)}]")
        assert grammar._matcher.validate_tokens(tokens) == len(tokens), schema


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number", "multipleOf": 86_400}, 365 * 86_400),
        ({"type": "integer", "multipleOf": 89_989, "maximum": 10**9}, 7 * 89_989),
        ({"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!?#]).{8,64}$"}, "correct Horse 1!"),
    ],
)
def test_a_costly_schema_that_is_accepted_lasts_to_the_end(plain, schema, value):
    grammar = plain.input_processor.grammars.for_schema({"type": "array", "items": schema})
    for token in plain._target.tokenizer.encode_continuation(json.dumps([value])):
        assert grammar.allowed()[token]
        grammar.add(token)
    assert grammar.is_complete


def test_a_sentencepiece_model(tmp_path):
    source = checkpoints.save(tmp_path / "a", tokenizer=checkpoints.save_sentencepiece_tokenizer)
    export_bundle(str(source), tmp_path / "b")
    model = edgespec.load(tmp_path / "b")
    for seed, schema in enumerate([COMMAND] * 5 + schemas.OTHERS):
        result = model.generate(PROMPT, schema=schema, temperature=1, seed=seed)
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#/$defs/missing"},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "string", "pattern": "("},
        {"const": float("nan")},
        {"const": {1, 2}},
        {"enum": ["x" * 300_000]},
        {"const": [2**53 + 1]},
        {"type": "integer", "minimum": 2**53 + 1},
        {"oneOf": [{"const": 1}, {"minimum": 0}]},
        {
            "$ref": "#/$defs/0",
            "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)},
        },
        {"type": "object", "patternProperties": {f"^k{n}x$": {} for n in range(10_000)}},
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_answer(plain, schema):
    with pytest.raises(edgespec.SchemaError, match="; "):
        plain.stream(PROMPT, schema=schema)


@pytest.mark.parametrize("more", [{"continue_final_message": True}, {"schema": "object"}])
def test_options_that_do_not_go_with_a_schema(plain, more):
    with pytest.raises(edgespec.OptionError):
        plain.stream(PROMPT, **{"schema": COMMAND} | more)


def test_the_command_line(command, bundle, plain, tmp_path):
    path = tmp_path / "schema.json"
    path.write_bytes(json.dumps(COMMAND, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    done = command("run", bundle, PROMPT, "--schema", path)
    assert done.stdout == plain.generate(PROMPT, schema=COMMAND).text + "\n"
    path.write_text('{\n"type": object}')
    assert_one_sentence(command("run", bundle, PROMPT, "--schema", path), "schema.json", "line 2")
