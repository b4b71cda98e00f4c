"""Regular expressions, choices and users' grammars."""

import itertools
import json
import random
import re

import pytest
from llguidance.gbnf_to_lark import gbnf_to_lark

import edgespec
from edgespec.grammar.text_rules import text_rule
from edgespec.text.structure import TextRule
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.drafters import RandomTreeDrafter
from tests.support.grammars import Grammar
from tests.support.schemas import BEEP

SUM = r"""# As saved on Windows.
root ::= term (" + " term){0,2}
term ::= [1-9] [0-9]?
       | "(" term ")"
""".replace("\n", "\r\n")
RULES = [
    ({"regex": r"[A-Z]{2}-\d{3}( ok)?"}, r"[A-Z]{2}-\d{3}( ok)?"),
    ({"regex": r"(?i)^ (left|right)$"}, "(?i) (left|right)"),
    ({"regex": ""}, ""),
    ({"choice": ["go", "go on", "<|im_end|>", '"ü"']}, r'go|go on|<\|im_end\|>|"ü"'),
    ({"grammar": f"\ufeff{SUM}"}, r"\(*\d\d?\)*( \+ \(*\d\d?\)*){0,2}"),
    ({"grammar": 'start: "turn " SIDE\nSIDE: /left|right/'}, "turn (left|right)"),
    ({"json": json.dumps({"enum": [[1], "a"]})}, r'\[1]|"a"'),
]


def grammar(kind, text):
    return Grammar(f"start: value\n{text_rule('value', TextRule(kind, (text,)))}")


@pytest.fixture(scope="module")
def plain(bundle):
    return edgespec.load(bundle, drafter="none")


@pytest.mark.parametrize(("outputs", "pattern"), RULES)
def test_answers_follow_the_rule_with_or_without_drafts(bundle, plain, outputs, pattern):
    for seed in range(4):
        options = {"structured_outputs": outputs, "temperature": 2, "seed": seed}
        expected = plain.generate("Go", **options)
        assert (bool(re.fullmatch(pattern, expected.text)), expected.finish_reason) == (
            True,
            "stop",
        )
        drafter = RandomTreeDrafter(expected.token_ids, checkpoints.VOCAB_SIZE)
        result = edgespec.load(bundle, drafter=drafter, tree_size=32).generate("Go", **options)
        assert result.token_ids == expected.token_ids


def test_a_sentencepiece_model_neither_loses_nor_gains_a_first_space(tmp_path):
    source = checkpoints.save(tmp_path / "a", tokenizer=checkpoints.save_sentencepiece_tokenizer)
    export_bundle(str(source), tmp_path / "b")
    model = edgespec.load(tmp_path / "b")
    for text in (" the museum", "the museum"):
        assert model.generate("Go", structured_outputs={"choice": [text]}).text == text


def random_expression(chance, depth):
    """In GBNF, and for `re`."""
    if depth == 0:
        return chance.choice(
            [
                ('"a"', "a"),
                ('"ab"', "ab"),
                ('"\\x62"', "b"),
                ('""', ""),
                ("[^a]", "[^a]"),
                (".", "."),
            ]
        )
    (a, x), (b, y) = random_expression(chance, depth - 1), random_expression(chance, depth - 1)
    count = chance.choice(["", "", "*", "+", "?", "{2}", "{1,2}"])
    between = chance.choice(["", "|"])
    return f"({a} {between} {b}){count}", f"({x}{between}{y}){count}"


@pytest.mark.parametrize("seed", range(20))
def test_random_grammars_admit_what_re_matches(seed):
    gbnf, pattern = random_expression(random.Random(seed), 3)
    grammars = [
        grammar("regex", pattern),
        grammar("grammar", f"root ::= {gbnf}"),
        grammar("grammar", f'root ::= {gbnf} | "0123456" root'),
    ]
    for size in range(5):
        for text in map("".join, itertools.product("abé", repeat=size)):
            expected = bool(re.fullmatch(pattern, text))
            assert [own.admits(text) for own in grammars] == [expected] * 3, (gbnf, text)


def test_a_long_text_in_a_recursive_grammar():
    markup = grammar("grammar", 'root ::= "<" (root | text)* ">"\ntext ::= [^<>]+')
    assert markup.admits(f"<{'word ' * 1000}<a>b>")
    assert not markup.admits("<a<b>")


def test_the_librarys_converter_still_forbids_valid_text():
    text = 'root ::= ("a" | "ab") "bc"'
    assert grammar("grammar", text).admits("abc")
    assert not Grammar(gbnf_to_lark(text)).admits("abc")


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(a)\1"}, "back-references"),
        ({"regex": "a" * 300_000}, "262144"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"regex": 1}, "string"),
        ({"choice": []}, "one or more"),
        ({"choice": "yes"}, "list"),
        ({"grammar": "root ::= other"}, "no rule other"),
        ({"grammar": 'main ::= "a"'}, "no rule root"),
        ({"grammar": 'root ::= "a'}, "not closed"),
        ({"grammar": 'root ::= ("a"'}, "not closed"),
        ({"grammar": 'root ::= "a"{2,1}'}, "count"),
        ({"grammar": "root ::= " + "(" * 5000}, "too much"),
        ({"grammar": 'start: "a" start'}, "too much"),
        ({"regex": "(ab ){300000}"}, "too much"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "yes or no"}, "root ::="),
        ({"json": "{"}, "not JSON"),
        ({"regex": "a", "choice": ["a"]}, "one of"),
        ({"structural_tag": "a"}, "structural_tag"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_rule_is_refused_with_its_cause(plain, outputs, words):
    with pytest.raises(edgespec.OptionError, match=words):
        plain.stream("Go", structured_outputs=outputs)


@pytest.mark.parametrize("more", [{"schema": {}}, {"tools": [BEEP]}])
def test_options_that_do_not_go_with_a_rule(plain, more):
    with pytest.raises(edgespec.OptionError, match="schema"):
        plain.stream("Go", structured_outputs={"choice": ["a"]}, **more)
