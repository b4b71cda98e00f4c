"""How values are spelled: as JSON, or in the notation of some model's calls."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from edgespec.grammar.bare_strings import BareStrings, DelimitedStrings
from edgespec.grammar.lark import Lark, literal
from edgespec.grammar.strings import Demands, PythonStrings, Strings, spellings
from edgespec.text.formats.base import NotationName
from edgespec.text.formats.gemma import DELIMITER
from edgespec.text.formats.literals import BARE_KEY, python_string

#: The rule for Gemma's delimiter, which is a token. Whoever knows the vocabulary defines it.
DELIMITER_RULE = "delimiter"


class Notation:
    """JSON. Each method returns Lark, or None where nothing can be written."""

    comma, opening, closing = '", "', '"{"', '"}"'
    sorts_keys = False

    def __init__(self, lark: Lark) -> None:
        self._lark, self._json_strings = lark, Strings(lark)

    def listed(self, values: Iterable[Any]) -> str | None:
        return self._lark.terminal(*(text for value in values for text in self._spellings(value)))

    def string(self, demands: Demands) -> str | None:
        return self._json_strings.terminal(demands)

    def listed_key(self, names: Sequence[str]) -> str | None:
        """With what parts it from its value, as in `other_key`."""
        return f'{self.listed(names)} ": "'

    def other_key(self, demands: Demands) -> str | None:
        string = self.string(demands)
        return string and f'{string} ": "'

    def _spellings(self, value: Any) -> list[str]:
        return spellings(value)


class _Python(Notation):
    """Templates print lists as Python does and objects as JSON, so models mix the two."""

    def __init__(self, lark: Lark) -> None:
        super().__init__(lark)
        self._strings = [PythonStrings(lark, quote) for quote in "'\""]

    def string(self, demands: Demands) -> str | None:
        ways = [way for strings in self._strings if (way := strings.terminal(demands))]
        return self._lark.terminal(*ways) if ways else None

    def _spellings(self, value: Any) -> list[str]:
        own = python_string(value, "'") if isinstance(value, str) else str(value)
        return [*spellings(value), literal(own)]


class _BareKeys(Notation):
    """A key has quotes only if the schema lists it, and it could not be read without."""

    separator: str

    def listed_key(self, names: Sequence[str]) -> str | None:
        bare = [literal(name) for name in names if re.fullmatch(BARE_KEY, name)]
        odd = [name for name in names if not re.fullmatch(BARE_KEY, name)]
        ways = [*bare, *filter(None, [self.listed(odd) if odd else None])]
        return f"{self._lark.rule(*ways)} {literal(self.separator)}" if ways else None

    def other_key(self, demands: Demands) -> str | None:
        bare = replace(demands, patterns=[*demands.patterns, f"^{BARE_KEY}$"])
        key = BareStrings(self._lark).terminal(bare)
        return key and f"{key} {literal(self.separator)}"


class _PythonArguments(_BareKeys, _Python):
    opening, closing, separator = '"("', '")"', "="


class _Gemma(_BareKeys):
    comma, separator = '","', ":"
    # Its template does, so that is the order that the model has learnt.
    sorts_keys = True

    def listed(self, values: Iterable[Any]) -> str | None:
        ways = []
        for value in values:
            if not isinstance(value, str):
                # The first templates print a null as Python does.
                ways += [literal(json.dumps(value)), *['"None"'] * (value is None)]
            elif DELIMITER not in value:
                ways.append(f"{DELIMITER_RULE} {literal(value)} {DELIMITER_RULE}")
        return self._lark.rule(*ways) if ways else None

    def string(self, demands: Demands) -> str | None:
        if not (text := DelimitedStrings(self._lark, DELIMITER).terminal(demands)):
            return None
        # The reader sees only text, so a delimiter that is spelled out must close the string too.
        spelled = self._lark.lazy_rule(f"{text} {literal(DELIMITER)}")
        return self._lark.rule(f"{DELIMITER_RULE} ({text} {DELIMITER_RULE} | {spelled})")


#: Of the outermost object, and of everything within it.
NOTATIONS: dict[NotationName, tuple[type[Notation], type[Notation]]] = {
    "json": (Notation, Notation),
    "gemma": (_Gemma, _Gemma),
    "python": (_PythonArguments, _Python),
}
