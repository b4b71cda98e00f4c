"""Which keys of an object keep their order, so that they can be forced."""

import itertools
from collections.abc import Sequence

from edgespec.grammar.lark import Lark
from edgespec.grammar.sequences import MOST_TRACKED
from edgespec.grammar.shapes import Shape


def leading_keys(shapes: Sequence[Shape], lark: Lark, is_sorted: bool) -> list[list[str]]:
    """For each of the shapes that one value may take.

    Where two shapes share a key, a model must not choose between them by where it writes that key.
    """
    cases = [
        (set(s.names), _leading(s, is_sorted)) if "object" in s.kinds else (set(), [])
        for s in shapes
    ]
    objects, result = [case for case in cases if case[0]], []
    for names, leading in cases:
        kept = leading
        for their_names, theirs in objects if 0 < len(leading) <= MOST_TRACKED else ():
            lark.spend()
            common = _common_start(leading, theirs)
            if len(common) < len(kept) and (names & their_names).difference(common):
                kept = common
        result.append(kept)
    return result


def _leading(shape: Shape, is_sorted: bool) -> list[str]:
    """Up to where the schema leaves a model a choice.

    Keys from several lists have no order that a model could know.
    """
    names, required = list(shape.names), shape.required
    has_one_list = sum(map(bool, shape.declarations)) <= 1
    if is_sorted:
        names.sort(key=str.lower)
        required = dict.fromkeys(name for name in names if name in required)
    if len(required) > MOST_TRACKED or (has_one_list and len(required) == len(names)):
        return [name for name in names if name in required]
    return _common_start(names, list(required)) if has_one_list else []


def _common_start(ours: list[str], theirs: list[str]) -> list[str]:
    pairs = zip(ours, theirs, strict=False)
    return [name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
