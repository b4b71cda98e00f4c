"""The server's configuration: a TOML file, overridden by the environment, and then by flags."""

import dataclasses
import difflib
import ipaddress
import re
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli

from edgespec.backends.check import CHECK_CONTEXT
from edgespec.backends.select import BACKENDS
from edgespec.bundle.own_head import NO_HEAD
from edgespec.bundle.vision import BUDGETS
from edgespec.decoding.options import TRUNCATIONS
from edgespec.drafters.select import DRAFTERS
from edgespec.errors import DataError, OptionError
from edgespec.load_options import DRAFTER_FILES, LoadOptions, needed_head
from edgespec.ranges import check_integer, check_number
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import user_path
from edgespec.storage.text import read_text
from edgespec.tree import MAX_CHUNK_ROWS

FORMAT_VERSION = 1
PATH_KEYS = ("bundle", "socket", "warm_prompts", "embedding_bundle", *DRAFTER_FILES)

_MODEL_KEYS = ("bundle", "draft_model", "embedding_bundle")
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list of texts",
}
_LOAD_KEYS = {field.name for field in dataclasses.fields(LoadOptions)}
_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._\[\]:-]+")


@dataclass(frozen=True)
class Settings:
    """docs/configuration.md describes the keys."""

    bundle: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    socket: str | None = None
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allow_no_key: bool = False
    allow_origins: list[str] = dataclasses.field(default_factory=list)
    image_hosts: list[str] = dataclasses.field(default_factory=list)
    image_detail: str = "auto"
    max_queue: int = 32
    # The official clients give up after 600 s, and then send the request again.
    timeout_s: float = 570.0
    drain_s: float = 30.0
    prefix_cache_mb: int | str = "auto"
    prefill_chunk: int | None = None
    truncation: str = "disabled"
    warm_prompts: str | None = None
    keep_learning: bool = False
    max_celsius: float | None = None
    record: bool = True
    backend: str = "auto"
    threads: int | None = None
    context: int | None = None
    drafter: str | None = None
    tree_size: int | str = "auto"
    drafter_state: str | None = None
    datastore: str | None = None
    draft_model: str | None = None
    draft_head: str | None = None
    embedding_bundle: str | None = None
    cactus_delta: float | None = None
    dense_experts: bool = False

    @property
    def is_local(self) -> bool:
        try:
            return bool(self.socket) or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def load_options(self) -> LoadOptions:
        options = {key: value for key, value in vars(self).items() if key in _LOAD_KEYS}
        head = self.draft_head or (self.bundle and needed_head(self.bundle, [self.drafter]))
        options["draft_head"] = head or None
        return LoadOptions(**options)


def read_settings(
    file: Path | None, environment: Mapping[str, str], flags: Mapping[str, object]
) -> Settings:
    """Raises OptionError, which names the key and where it was set."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    given = [
        *(_from_file(file) if file else ()),
        *_from_environment(environment),
        *((key, value, "") for key, value in flags.items() if value is not None),
    ]
    for key, value, source in given:
        # An address that is given later replaces a socket, as it would another address.
        if key in ("host", "port") and sources.get("socket", source) != source:
            values.pop("socket", None)
        values[key], sources[key] = value, source
    for key, value in values.items():
        try:
            _check(key, value)
        except OptionError as error:
            raise OptionError(f"{sources[key]}{error}") from error
    settings = Settings(**values)
    if not (settings.is_local or settings.api_key or settings.allow_no_key):
        raise OptionError(
            f"host (--host) is {settings.host!r}, which other machines can reach; set api_key "
            "(EDGESPEC_API_KEY), or allow_no_key (--allow-no-key) to let everyone in."
        )
    settings.load_options()  # checks the drafter against its files
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path)
        return tomli.loads(text)
    except DataError as error:
        raise OptionError(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML{_fault(text, error)}; correct it.") from error


def _from_file(path: Path) -> Iterator[tuple[str, object, str]]:
    table = read_toml(path)
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        remedy = "upgrade edgespec" if is_newer else f"write format_version = {FORMAT_VERSION}"
        raise OptionError(
            f"{path}: format_version is {version!r}, and this edgespec reads {FORMAT_VERSION}; "
            f"{remedy}."
        )
    for key, value in table.items():
        if key in PATH_KEYS and isinstance(value, str) and value and "\0" not in value:
            beside = path.parent / user_path(value)
            is_name = key in _MODEL_KEYS and hub_name(value) and not beside.exists()
            value = value if is_name or (key, value) == ("draft_head", NO_HEAD) else str(beside)
        yield key, value, f"{path}: "


def _fault(text: str, error: Exception) -> str:
    """With the key of the faulty line, and not its value, which may be secret."""
    number = re.search(r"line (\d+)", str(error))
    lines = text.rstrip().split("\n")
    line = lines[min(int(number[1]), len(lines)) - 1] if number else lines[-1]
    key = re.match(r"\s*([\w-]+)", line)
    return f"{f' at {key[1]}' if key else ''}: {error}"


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, object, str]]:
    for field in dataclasses.fields(Settings):
        name = f"EDGESPEC_{field.name.upper()}"
        if text := environment.get(name):
            yield field.name, parse_text(field.name, text), f"{name}: "


def parse_text(key: str, text: str) -> object:
    """Text that is not of the key's kind is left as it is, to be refused by name."""
    kind = _main_kind(_type_of(key))
    if kind is list:
        return [part.strip() for part in text.split(",")]
    try:
        # Numbers are Python's, since msgspec refuses .5 and 08080.
        return msgspec.convert(text, bool, strict=False) if kind is bool else kind(text)
    except (ValueError, msgspec.ValidationError):
        return text


def _type_of(key: str) -> Any:
    hints = typing.get_type_hints(Settings)
    if key not in hints:
        similar = difflib.get_close_matches(key, hints, n=1)
        remedy = f"did you mean {similar[0]}?" if similar else f"choose from {', '.join(hints)}."
        raise OptionError(f"There is no key {key!r}; {remedy}")
    return hints[key]


def _main_kind(hint: Any) -> Any:
    first = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
    return typing.get_origin(first) or first


def _check(key: str, value: Any) -> None:
    def refuse(remedy: str) -> OptionError:
        shown = "not valid" if key == "api_key" else repr(value)
        return OptionError(f"{key} is {shown}; {remedy}.")

    try:
        msgspec.convert(value, hint := _type_of(key))
    except msgspec.ValidationError as error:
        raise refuse(f"give {_KINDS[_main_kind(hint)]}") from error
    if isinstance(value, str) and not (value and value.isprintable()):
        raise refuse("give printable text, or leave it out")
    choices = {
        "backend": BACKENDS,
        "image_detail": tuple(BUDGETS),
        "drafter": tuple(DRAFTERS),
        "truncation": TRUNCATIONS,
    }
    if key in choices and value not in choices[key]:
        raise refuse(f"choose from {', '.join(choices[key])}")
    if key == "api_key" and not re.fullmatch(r"[!-~]+", value):
        raise refuse("use ASCII letters, digits and punctuation")
    if key == "allow_origins" and not all(
        origin == "*" or _ORIGIN.fullmatch(origin) for origin in value
    ):
        raise refuse('list origins such as "http://localhost:3000", in lower case and with no path')
    if key == "image_hosts" and not all(map(_HOST.fullmatch, value)):
        raise refuse('list hosts such as "camera.local:8080", in lower case and with no scheme')
    whole = {
        "port": (0, 65535),
        "max_queue": (0, 1024),
        "context": (CHECK_CONTEXT, None),
        "prefill_chunk": (1, MAX_CHUNK_ROWS),
    }
    if key in whole:
        check_integer(key, value, *whole[key])
    if key in ("timeout_s", "drain_s", "cactus_delta"):
        check_number(key, value, 0, 86_400, exclusive=key == "timeout_s")
    if key in ("threads", "tree_size", "prefix_cache_mb", "max_celsius"):
        LoadOptions(**{key: value})
