"""A regular expression, a list of choices or a user's grammar, as rules."""

import functools
import re

from edgespec.errors import SchemaError
from edgespec.grammar.bare_strings import BareStrings
from edgespec.grammar.gbnf import gbnf_rule
from edgespec.grammar.lark import TOO_COSTLY, Lark, literal
from edgespec.grammar.patterns import PatternError
from edgespec.grammar.schemas import MOST_SCHEMA_BYTES
from edgespec.text.structure import TextRule

_IS_LARK = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:=))", re.MULTILINE)


def text_rule(name: str, rule: TextRule) -> str:
    """Lark rules, of which `name` matches the whole answer and the others begin with `name`."""
    try:
        size = len("".join(rule.texts).encode()) + len(rule.texts) - 1
    except UnicodeEncodeError as error:
        raise SchemaError(f"The {rule.kind} is not valid Unicode; give it as UTF-8.") from error
    if size > MOST_SCHEMA_BYTES:
        raise SchemaError(
            f"The {rule.kind} has {size} bytes, and the limit is {MOST_SCHEMA_BYTES}; shorten it."
        )
    rules, refusal = _rules_or_refusal(name, rule)
    if refusal:
        raise SchemaError(refusal)
    return rules


@functools.lru_cache(32)
def _rules_or_refusal(name: str, rule: TextRule) -> tuple[str, str]:
    lark = Lark(name)
    try:
        return "\n".join([f"{name}: {_body(lark, rule)}", *lark.lines]), ""
    except PatternError as error:
        return "", f"The {rule.kind} cannot be enforced ({error}); correct it."
    except (SchemaError, RecursionError):
        return "", TOO_COSTLY.replace("schema", rule.kind)


def _body(lark: Lark, rule: TextRule) -> str:
    if rule.kind == "choice":
        return lark.terminal(*map(literal, rule.texts))
    (text,) = rule.texts
    if rule.kind == "regex":
        return lark.terminal(BareStrings(lark).matching_whole(text))
    text = text.removeprefix("\ufeff")
    return f"%lark {{\n{text}\n}}" if _IS_LARK.search(text) else gbnf_rule(lark, text)
