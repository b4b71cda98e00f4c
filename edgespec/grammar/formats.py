"""The string formats that are enforced, as patterns. Any other format is an annotation.

llguidance's own admit 29 February in every year, a 60th second, and host names of any length.
"""

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?([zZ]|[+-]{_CLOCK})"


def _units(letters: str) -> str:
    """ISO 8601, which programs follow, may skip units and divide seconds. RFC 3339 may not."""
    units = [rf"\d{{1,17}}{unit}".replace("S", r"(\.\d{1,9})?S") for unit in letters]
    ways = (first + "".join(f"({u})?" for u in units[at + 1 :]) for at, first in enumerate(units))
    return f"({'|'.join(ways)})"


_DURATION = rf"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|\d{{1,17}}W)"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _shortened_ipv6(before: int) -> str:
    """With that many groups before its `::`, which stands for one at least."""
    room, tails = 7 - before, [""]
    tails += [f"({_GROUP}:){{0,{room - 1}}}{_GROUP}"] if room >= 1 else []
    tails += [f"({_GROUP}:){{0,{room - 2}}}{_IPV4}"] if room >= 2 else []
    head = f"({_GROUP}:){{{before}}}" if before else ":"
    return f"{head}:({'|'.join(tails)})"


_IPV6 = "|".join([f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})", *map(_shortened_ipv6, range(8))])

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"


_WIDE = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{efffd}"


def _address(wide: str = "", may_be_relative: bool = False) -> str:
    """RFC 3986, or RFC 3987 with the characters beyond ASCII."""

    def character(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={wide}{more}-]|%{_HEX}{{2}})"

    segments, note = f"(/{character(':@')}*)*", f"{character(':@/?')}*"
    authority = rf"({character(':')}*@)?(\[({_IPV6})\]|{character('')}*)(:\d*)?"
    rooted = f"//{authority}{segments}|/({character(':@')}+{segments})?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{character(':@')}+{segments})?"
    relative = f"|({rooted}|{character('@')}+{segments})?" if may_be_relative else ""
    return rf"({absolute}{relative})(\?{note})?(#{note})?"


_NAME = rf"(\w|%{_HEX}{{2}})+"
_VARIABLE = rf"{_NAME}(\.{_NAME})*(:[1-9]\d{{0,3}}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"
_POINTER = "(/([^/~]|~[01])*)*"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_WORD}(\.{_WORD})*@({_HOST}|\[({_IPV4}|IPv6:({_IPV6}))\])",
    "hostname": f"(?=[a-zA-Z0-9.-]{{1,253}}$){_HOST}",
    "ipv4": _IPV4,
    "ipv6": f"({_IPV6})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _address(),
    "uri-reference": _address(may_be_relative=True),
    "iri": _address(_WIDE),
    "iri-reference": _address(_WIDE, may_be_relative=True),
    "uri-template": rf"([!#$&-;=?-\[\]_a-z~{_WIDE}]|%{_HEX}{{2}}|{_EXPRESSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
FORMATS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}
