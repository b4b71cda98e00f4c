"""A GGUF file's vocabulary, as a tokenizer of transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from edgespec.errors import ExportError, first_line
from edgespec_export.sources.gguf.file import Header

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIXES}|{_BEFORE}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{suffix}|{_BEFORE}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Splitting:
    """How the original tokenizer cuts text into words. The file only names the rule."""

    #: None for GPT-2's.
    pattern: str | None = None
    single_digits: bool = False
    #: Whether a word that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    nfc: bool = False
    #: Where the file does not say.
    adds_bos: bool = False


_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(single_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _Splitting(_by_letters(_THREE_DIGITS), whole_words=True, adds_bos=True),
    ),
    "smaug-bpe": _Splitting(_by_letters(_THREE_DIGITS), whole_words=True),
    "dbrx": _Splitting(_by_letters(_THREE_DIGITS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_by_letters(_ONE_DIGIT), nfc=True)),
    "qwen35": _Splitting(_by_letters(_ONE_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "tekken": _Splitting(_by_case(_ONE_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case(_THREE_DIGITS, f"{_SUFFIXES}?")),
}
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file keeps only the first of a model's end tokens, so the others are known by their spelling.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<eos>",
    "<|tool_response>",
)
# Gemma's control tokens. Files give some another type, so that llama.cpp's parser sees them.
_GEMMA_CONTROL = {
    *("<start_of_turn>", "<end_of_turn>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
}
_SPACE = "\u2581"


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        tokens = header.get_list("tokenizer.ggml.tokens", str)
        types = header.get_list("tokenizer.ggml.token_type", int, len(tokens))
        self._listed = len(tokens)
        # The converter fills up to the embedding's size.
        while len(tokens) > 1 and types[len(tokens) - 1] == TokenType.UNUSED:
            tokens = tokens[:-1]
        self._tokens, self._types = tokens, types[: len(tokens)]
        if header.get("general.architecture", str).startswith("gemma"):
            self._types = list(map(_type_in_gemma, self._tokens, self._types))

    def end_ids(self) -> list[int]:
        stated = [self._id(name) for name in ("eos", "eot", "eom")]
        spelled = [i for i in self._of_type(TokenType.CONTROL) if self._tokens[i] in _END_TOKENS]
        return [*(index for index in stated if index is not None), *spelled]

    def tokenizer(self, original: Path | None) -> Any:
        """`original` is a tokenizer.json that may be this model's, and then knows more."""
        backend = (original and self._if_the_same(original)) or self._rebuild()
        ids = {name: self._id(key) for name, key in _SPECIAL_KEYS.items()}
        # A file may pad with an ordinary piece such as "!". Made special, it would never show.
        for name in ("pad", "unk"):
            if (index := ids[name]) is not None and self._types[index] == TokenType.NORMAL:
                ids[name] = None
        special = {f"{n}_token": backend.id_to_token(i) for n, i in ids.items() if i is not None}
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = {name: self._header.get(key, str, None) for name, key in keys.items()}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template={name: text for name, text in templates.items() if text} or None,
            **special,
        )

    def _id(self, name: str) -> int | None:
        index = self._header.get(f"tokenizer.ggml.{name}_token_id", int, None)
        return index if index is not None and 0 <= index < len(self._tokens) else None

    def _of_type(self, *types: int) -> list[int]:
        return [index for index, found in enumerate(self._types) if found in types]

    def _if_the_same(self, path: Path) -> Any:
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # the library raises no narrower type, and the file may be anything
            return None
        pieces = [backend.id_to_token(index) for index in range(backend.get_vocab_size())]
        spaced = ([(t or "").replace(_SPACE, " ") for t in side] for side in (pieces, self._tokens))
        return backend if next(spaced) == next(spaced) else None

    def _rebuild(self) -> Any:
        kind = self._header.get("tokenizer.ggml.model", str)
        makers = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if kind not in makers:
            raise self._refusal("model", kind, list(makers))
        for key in ("add_eos_token", "remove_extra_whitespaces"):
            if self._header.get(f"tokenizer.ggml.{key}", bool, False):
                raise self._refusal(key, True, ["False"])
        backend, adds_bos = makers[kind]()
        # Phi-3's markers swallow the white space after them, which the file does not say.
        strips = kind == "llama" and self._header.get("general.architecture", str) == "phi3"
        added = self._of_type(TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._tokens[index],
                    special=self._types[index] != TokenType.USER_DEFINED,
                    normalized=False,
                    rstrip=strips and self._tokens[index] not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for index in added
            ]
        )
        bos = self._id("bos")
        if self._header.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and bos is not None:
            first = {"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}
            backend.post_processor = processors.TemplateProcessing("bos $A", None, [first])
        return backend

    def _byte_level(self) -> tuple[Any, bool]:
        name = self._header.get("tokenizer.ggml.pre", str, "default")
        if name not in _SPLITTINGS:
            raise self._refusal("pre", name, list(_SPLITTINGS))
        rule = _SPLITTINGS[name]
        backend = self._bpe(self._merges(), ignore_merges=rule.whole_words)
        steps = [pre_tokenizers.Digits(individual_digits=True)] if rule.single_digits else []
        if rule.pattern:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(rule.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rule.pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        if rule.nfc:
            backend.normalizer = normalizers.NFC()
        return backend, rule.adds_bos

    def _merges(self) -> list[tuple[str, ...]]:
        return [m.partition(" ")[::2] for m in self._header.get_list("tokenizer.ggml.merges", str)]

    def _gemma4(self) -> tuple[Any, bool]:
        return self._with_byte_fallback(self._merges(), adds_space=False), True

    def _sentencepiece(self) -> tuple[Any, bool]:
        """It joins the pair that makes the piece with the best score, so that orders the merges."""
        scores = self._header.get_list("tokenizer.ggml.scores", float, self._listed)
        pieces = {self._tokens[index]: index for index in self._of_type(TokenType.NORMAL)}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]
        return self._with_byte_fallback(merges, adds_space=True), True

    def _with_byte_fallback(self, merges: Sequence[tuple[str, ...]], adds_space: bool) -> Any:
        """`adds_space` holds where the file does not say."""
        unknown = next((self._tokens[index] for index in self._of_type(TokenType.UNKNOWN)), None)
        backend = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        before = [normalizers.Replace(" ", _SPACE)]
        after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._header.get("tokenizer.ggml.add_space_prefix", bool, adds_space):
            before.insert(0, normalizers.Prepend(_SPACE))
            after.append(decoders.Strip(" ", left=1))
        backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
        return backend

    def _bpe(self, merges: Sequence[tuple[str, ...]], **options: Any) -> Any:
        # Of two equal pieces, the first is the one that text becomes.
        vocab = {token: index for index, token in reversed(list(enumerate(self._tokens)))}
        try:
            return tokenizers.Tokenizer(models.BPE(vocab, merges, **options))
        except Exception as error:  # the library raises no narrower type
            raise self._header.damaged(first_line(error)) from error

    def _refusal(self, key: str, value: object, implemented: Sequence[str]) -> ExportError:
        return ExportError(
            f"{self._header.name} sets tokenizer.ggml.{key} to {value!r:.80}, which edgespec does "
            f"not implement (only {', '.join(implemented)}); put the original model's "
            "tokenizer.json beside the file."
        )


def _type_in_gemma(token: str, stored: int) -> int:
    """As in the original tokenizer."""
    if token in _GEMMA_CONTROL:
        return TokenType.CONTROL
    is_spare = stored == TokenType.CONTROL and token.startswith("<unused")
    return TokenType.USER_DEFINED if is_spare else stored
