"""From JSON schemas and tools to llguidance's grammars."""

import functools
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from edgespec.errors import SchemaError, import_extra
from edgespec.grammar.constraint import Constraint
from edgespec.grammar.rules import LarkRules
from edgespec.grammar.schemas import MOST_SCHEMA_BYTES, check_affordable, schema_rule
from edgespec.grammar.turn import TurnGrammar
from edgespec.text.layout import Layout
from edgespec.text.tokenizer import Tokenizer
from edgespec.text.tools import Tool

# With the default, a tenth of this, look-aheads and long steps fail in the middle of an answer.
_LEXER_FUEL = 2_000_000
_HTML_TAG = re.compile(r"</?(?!think>)[a-z][a-z\d]*>")


class GrammarCompiler:
    """llguidance is loaded at first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, list(end_ids)

    def prepare(self) -> None:
        """Spares the first answer the wait."""
        self._compile("start: answer\n" + schema_rule("answer", {"type": "string"}))

    def token_bytes(self, token: int) -> bytes:
        if self._vocabulary.is_special_token(token):
            return (self._tokenizer.spelling(token) or "").encode()
        return bytes(self._vocabulary.decode_bytes([token]))

    def for_schema(self, schema: Mapping[str, Any]) -> Constraint:
        return self.for_turn(Layout(schema=schema))

    def for_turn(self, layout: Layout) -> Constraint:
        _library()  # its absence has a better message than a failed trial
        _check_size([tool.schema for tool in layout.tools], layout.schema)
        rules = LarkRules(self._special)
        start = TurnGrammar(layout, rules).start()
        if rules.given:
            check_affordable(rules.given)
        return self._compile(rules.text(start))

    def admits(self, tool: Tool, schema: Mapping[str, Any], text: str) -> bool:
        """Whether JSON is valid under a schema that was part of some turn's grammar."""
        rules = LarkRules(self._special)
        matcher = self._matcher(rules.text(rules.value(tool, schema)))
        tokens = self._vocabulary.tokenize_str(text)
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    def _special(self, spelling: str) -> str | None:
        """No text in a grammar matches such a token; only its number does."""
        token = self._tokenizer.id_of(spelling)
        is_special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else None

    def _matcher(self, lark: str) -> Any:
        library = _library()
        limits = library.LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        return library.LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)

    def _compile(self, lark: str) -> Constraint:
        constraint = Constraint(self._matcher(lark), self._vocab_size)
        constraint.allowed()  # some faults show only now
        return constraint

    @functools.cached_property
    def _vocabulary(self) -> Any:
        make, ends = _library().LLTokenizer, self._end_ids or None
        definition = _without_spellings(self._tokenizer)
        try:
            vocabulary = make(definition, None, ends)
            is_padded = vocabulary.vocab_size < self._vocab_size
            return make(definition, self._vocab_size, ends) if is_padded else vocabulary
        except ValueError as error:
            raise SchemaError(
                "llguidance cannot read this model's tokenizer; use another model for schemas "
                "and tools."
            ) from error


def _library() -> Any:
    return import_extra("llguidance", "serve", "Schemas and tools")


def _check_size(tools: Sequence[object], answer: object) -> None:
    """Each schema alone is measured when it becomes rules."""
    if tools and (size := len(repr([tools, answer]))) > MOST_SCHEMA_BYTES:
        raise SchemaError(
            f"The schemas have {size} bytes, and the limit is {MOST_SCHEMA_BYTES}; shorten them."
        )


def _make_tags_text(parsed: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Gemma 3 adds tokens such as <table>. llguidance would bar them from all text."""
    added, vocab = parsed["added_tokens"], parsed["model"]["vocab"]
    tags = {
        name
        for name in (token["content"] for token in added)
        if _HTML_TAG.fullmatch(name) and name in vocab and not tokenizer.is_control(name)
    }
    parsed["added_tokens"] = [token for token in added if token["content"] not in tags]


def _without_spellings(tokenizer: Tokenizer) -> str:
    """Renames the control tokens, or text that a schema forces could be tokenised as one."""
    parsed, secret = json.loads(tokenizer.definition), secrets.token_hex(8)
    model, names = parsed["model"], {}
    _make_tags_text(parsed, tokenizer)
    merges = (m.split(" ") if isinstance(m, str) else m for m in model.get("merges", ()))
    in_merges = {piece for a, b in merges if "<" in a + b for piece in (a, b, a + b)}
    for token in parsed["added_tokens"]:
        name = token["content"]
        is_control = token["special"] or (name[:1], name[-1:]) == ("<", ">")
        if is_control and name not in in_merges and not name.startswith("<0x"):
            names[name] = token["content"] = f"<{secret}{token['id']}>"
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): i for piece, i in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return json.dumps(parsed | {"post_processor": None})
