"""From JSON schemas and tools to llguidance's grammars."""

import functools
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from edgespec.errors import SchemaError, import_extra
from edgespec.grammar.constraint import Constraint
from edgespec.grammar.schemas import check_affordable, schema_rule
from edgespec.text.reply import THINK_END, THINK_START
from edgespec.text.tokenizer import Tokenizer
from edgespec.text.tools import CallFormat, ToolUse

_ANYTHING = r"/(.|\n)*/"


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
        (rules,) = _checked([schema_rule("answer", schema)])
        return self._compile(f"start: answer\n{rules}")

    def for_tools(self, use: ToolUse, form: CallFormat) -> Constraint:
        """The first of `form.markers` in the text starts valid calls, which end the answer."""
        tools = [tool for tool in use.tools if use.name in (None, tool.name)]
        named = {f"tool{index}": tool for index, tool in enumerate(tools)}
        texts = _checked([schema_rule(n, tool.schema, tool=tool.name) for n, tool in named.items()])
        calls = [_call(tool.name, rule, form) for rule, tool in named.items()]
        more = f"({self._literal(form.between)} call)*" if use.parallel and form.between else ""
        rest = f"{self._literal(form.opening)} call {more} {self._literal(form.closing)}"
        rules = [
            *self._start(form, use.required),
            f"calls: {rest}",
            f"call: {' | '.join(calls)}",
            *texts,
        ]
        return self._compile("\n".join(rules))

    def _start(self, form: CallFormat, required: bool) -> Sequence[str]:
        if required:
            return [f"start: {self._literal(form.marker)} calls"]
        if not form.markers:
            return ["start: TEXT? | calls", r"TEXT: /\s*[^{\s](.|\n)*/"]
        begin, end = self._special(THINK_START), self._special(THINK_END)
        thought = f"({begin}? TEXT {end})?" if begin and end else ""
        tokens = {marker: token for marker in form.markers if (token := self._special(marker))}
        texts = [marker for marker in form.markers if marker not in tokens]
        ways = ["FREE", *(f"FREE {token} calls" for token in tokens.values())]
        rules = [f"TEXT: {_text_without(form.markers)}", f"FREE: {_text_without(tokens)}"]
        if texts:
            # A lazy lexeme ends at its first match, and wins over the free text.
            ways.append("marked calls")
            rules.append(f"marked[lazy]: FREE ({' | '.join(map(json.dumps, texts))})")
        return [f"start: {thought} ({' | '.join(ways)})", *rules]

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text))
        return " ".join(self._special(piece) or json.dumps(piece) for piece in pieces)

    def _special(self, spelling: str) -> str | None:
        """No text in a grammar matches such a token; only its number does."""
        token = self._tokenizer.id_of(spelling)
        is_special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else None

    def _compile(self, lark: str) -> Constraint:
        library = _library()
        limits = library.LLParserLimits(verbose_errors=False)
        matcher = library.LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        constraint = Constraint(matcher, self._vocab_size)
        constraint.allowed()  # some faults show only now
        return constraint

    @functools.cached_property
    def _vocabulary(self) -> Any:
        make, ends = _library().LLTokenizer, self._end_ids or None
        definition = _without_spellings(self._tokenizer.definition)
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


def _checked(texts: list[str]) -> list[str]:
    _library()  # its absence has a better message than a failed trial
    check_affordable(texts)
    return texts


def _text_without(markers: Collection[str]) -> str:
    excluded = (f"~({_ANYTHING} {json.dumps(marker)} {_ANYTHING})" for marker in markers)
    return " & ".join([_ANYTHING, *excluded])


def _call(name: str, rule: str, form: CallFormat) -> str:
    head = f'{{"name": {json.dumps(name)}, "{form.arguments_key}": '
    return f'{json.dumps(head)} {rule} "}}"'


def _without_spellings(definition: str) -> str:
    """Renames the control tokens, or text that a schema forces could be tokenised as one."""
    parsed, secret = json.loads(definition), secrets.token_hex(8)
    model, names = parsed["model"], {}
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
