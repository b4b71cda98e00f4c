"""The bundle's tokenizer."""

import functools
import hashlib
import json
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import tokenizers

_PIECE_CHARACTERS = 20_000
_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Protect(Protocol):
    def __call__(self, string: str, *, from_visitor: bool) -> str: ...


class Tokenizer:
    def __init__(
        self, definition: str, control_ids: Iterable[int] = (), template: str = ""
    ) -> None:
        """No message can spell a special token, or one of the `control_ids`."""
        # It is rarely needed again, and as a string it takes several megabytes.
        self._packed_definition = zlib.compress(definition.encode(), 1)
        self._plain = parse_tokenizer(json.loads(definition))
        added = self._plain.get_added_tokens_decoder()
        names: dict[int, str] = {index: token.content for index, token in added.items()}
        self._silent_ids = {index for index, token in added.items() if token.special}
        special = self._silent_ids | (set(control_ids) & names.keys())
        # Such as Qwen's <tool_response>: not special, because the model's answers must show them.
        # A template need not have them all: LFM2.5's lacks the markers of calls.
        markup = {
            i
            for i, name in names.items()
            if name.startswith("<|") or (name[:1] in "<[" and name in template)
        }
        self._control_ids = {names[index]: index for index in special | markup}
        self._spellings = _any_of(self._control_ids)
        self._special_spellings = _any_of(names[index] for index in special)

    @property
    def definition(self) -> str:
        return zlib.decompress(self._packed_definition).decode()

    def encode(self, text: str) -> list[int]:
        """For raw prompts: control tokens are recognised, and BOS is added unless it is there."""
        ids: list[int] = self._plain.encode(text, add_special_tokens=True).ids
        doubled = len(ids) > 1 and ids[0] == ids[1]
        if doubled and ids[1:] == self._plain.encode(text, add_special_tokens=False).ids:
            return ids[1:]
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """For text of our own that follows other tokens."""
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        return ids

    def encode_rendered(self, render: Callable[[Protect], str]) -> list[int]:
        """Encodes what `render(protect)` returns. Strings that went through `protect` stay text."""
        secret = secrets.token_hex(8)
        typed: dict[str, str] = {}

        def hide(spelling: re.Match[str]) -> str:
            placeholder = f"{secret}x{self._control_ids[spelling[0]]}x"
            typed[placeholder] = spelling[0]
            return placeholder

        def protect(string: str, *, from_visitor: bool) -> str:
            return (self._spellings if from_visitor else self._special_spellings).sub(hide, string)

        text = render(protect)
        if not typed:
            return self.encode_continuation(text)
        # Encoding piece by piece would change what SentencePiece does at each boundary. So the
        # whole goes through a tokenizer that knows the control tokens by secret names only.
        aliased, aliases = self._aliased
        text = self._spellings.sub(lambda spelling: aliases[spelling[0]], text)
        text = _any_of(typed).sub(lambda placeholder: typed[placeholder[0]], text)
        return self._translate(aliased, aliases, aliased.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._plain.decode(list(ids), skip_special_tokens=True)
        return text

    def spell(self, ids: Sequence[int]) -> str:
        """Like `decode`, with the special tokens."""
        text: str = self._plain.decode(list(ids), skip_special_tokens=False)
        return text

    def exceeds(self, text: str, limit: int) -> bool:
        """Whether `text` surely has more than `limit` tokens. It takes little memory."""
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._plain.encode(piece, add_special_tokens=False).ids)
            # Cutting adds tokens, but it cannot double them.
            if count > 2 * limit:
                return True
        return False

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for tokenizers whose ids mean the same."""
        definition = json.loads(self.definition)
        vocab = definition["model"]["vocab"]
        listed = (
            vocab.items() if isinstance(vocab, dict) else ((v[0], i) for i, v in enumerate(vocab))
        )
        pieces = {index: piece for piece, index in listed}
        pieces |= {token["id"]: token["content"] for token in definition["added_tokens"]}
        return hashlib.sha256(json.dumps(sorted(pieces.items())).encode()).hexdigest()

    def spelling(self, token: int) -> str | None:
        piece: str | None = self._plain.id_to_token(token)
        return piece

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self._plain.token_to_id(spelling)
        return token

    def is_control(self, spelling: str) -> bool:
        return spelling in self._control_ids

    def is_silent(self, token: int) -> bool:
        """Whether `decode` leaves it out."""
        return token in self._silent_ids or self.spelling(token) is None

    def is_byte(self, token: int) -> bool:
        """Whether it is one of SentencePiece's fallback bytes."""
        return _BYTE_PIECE.fullmatch(self.spelling(token) or "") is not None

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[str, str]]:
        secret = secrets.token_hex(8)
        aliases = {name: f"<{secret}y{index}>" for name, index in self._control_ids.items()}
        definition = json.loads(self.definition)
        definition["post_processor"] = None
        for token in definition["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        return parse_tokenizer(definition), aliases

    def _translate(self, aliased: Any, aliases: dict[str, str], ids: list[int]) -> list[int]:
        """Ids of the aliased tokenizer as ours. Renaming may have renumbered the added tokens."""
        real_names = {alias: name for name, alias in aliases.items()}
        translated: list[int] = []
        for token in ids:
            piece = aliased.id_to_token(token)
            # A vocabulary may hold a control token as an ordinary piece too: spell that one out.
            typed = piece in aliases and piece != self._unknown_piece
            pieces = list(piece) if typed else [real_names.get(piece, piece)]
            translated += [i for i in map(self._plain.token_to_id, pieces) if i is not None]
        return translated

    @functools.cached_property
    def _unknown_piece(self) -> str | None:
        model = json.loads(self.definition)["model"]
        index = model.get("unk_id")
        piece: str | None = model.get("unk_token") if index is None else model["vocab"][index][0]
        return piece


def parse_tokenizer(definition: dict[str, Any]) -> Any:
    """The library's parser scatters a BPE model over the heap: 26 MB more for 250,000 tokens."""
    options = {key: value for key, value in definition["model"].items() if value is not None}
    if options.pop("type", None) != "BPE":
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    empty = {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition | empty))
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in options.pop("merges")]
    tokenizer.model = tokenizers.models.BPE(merges=merges, **options)
    added = [{k: v for k, v in each.items() if k != "id"} for each in definition["added_tokens"]]
    tokenizer.add_tokens([tokenizers.AddedToken(**each) for each in added])
    return tokenizer


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
