"""The pictures of one prompt: from its messages' parts to the places of their rows."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgespec.bundle.manifest import Manifest
from edgespec.bundle.vision import BUDGETS
from edgespec.errors import ImageError, OptionError, TooManyImagesError
from edgespec.text.image_parts import ImagePart
from edgespec.text.prompt import Prompt
from edgespec.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from edgespec.images.picture import Picture

MOST_IMAGES, MOST_PIXELS_TOGETHER = 32, 256_000_000

_PART_TYPES = ("image", "image_url", "input_image")
_ROW_BITS = 24


@dataclass(frozen=True)
class LateFile:
    """A picture's file that is costly to get, and may never be needed."""

    read: Callable[[], bytes]


@dataclass(frozen=True)
class Tile:
    """The rows of a prompt that one pass of the encoder makes."""

    picture: Picture
    index: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.picture.rows * self.picture.columns

    @property
    def keys(self) -> range:
        """In the caches, these stand for its rows. No token has such an id."""
        first = _first_key(self.picture) + self.index * (self.end - self.start)
        return range(first, first + self.end - self.start)


class PromptImages:
    """A picture is decoded only once, and only if its message is not truncated away first."""

    def __init__(
        self, prompt: Prompt, detail: str, manifest: Manifest, tokenizer: Tokenizer
    ) -> None:
        self._detail, self._vision, self._tokenizer = detail, manifest.vision, tokenizer
        # Parts are known by their identity.
        self._numbers = {id(part): number for number, part in enumerate(image_parts(prompt), 1)}
        self._opened: dict[int, ImagePart] = {}
        self._pixels = 0
        #: By the key of a tile's first row.
        self._tiles: dict[int, Tile] = {}
        if self._numbers and self._vision is None:
            raise ImageError(
                f"{manifest.source.model} takes no images; export a vision model, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct, and leave out --text-only."
            )

    def opened(self, prompt: Prompt) -> Prompt:
        """Some of its messages, with each image as a part that `PromptEncoder` can spell."""
        if not (parts := image_parts(prompt)):
            return prompt
        if len(parts) > MOST_IMAGES:
            raise TooManyImagesError(
                f"The prompt has {len(parts)} images, and the limit is {MOST_IMAGES}; "
                "leave out the oldest."
            )
        self._open([part for part in parts if id(part) not in self._opened])
        messages: Any = prompt
        return [
            {**m, "content": [self._opened.get(id(part), part) for part in m["content"]]}
            if image_parts([m])
            else m
            for m in messages
        ]

    def locate(self, keys: list[int]) -> tuple[list[int], list[Tile]]:
        """From encoded messages to their token ids and their tiles."""
        if not (self._tiles and self._vision):
            return keys, []
        known = self._tiles
        tiles = [replace(known[key], start=at) for at, key in enumerate(keys) if key in known]
        ids = list(keys)
        for tile in tiles:
            ids[tile.start : tile.end] = [self._vision.token] * len(tile.keys)
        return ids, tiles

    def _open(self, parts: Sequence[Mapping[str, Any]]) -> None:
        # Pillow takes time and memory, which a text model should not pay for.
        from edgespec.images.picture import Picture
        from edgespec.images.reading import count_pixels
        from edgespec.images.sources import source_of

        vision, found = self._vision, []
        assert vision
        for part in parts:
            given, detail = image_of(part)
            given = given.read() if isinstance(given, LateFile) else given
            is_path = isinstance(given, os.PathLike)
            name = str(given) if is_path else f"Image {self._numbers[id(part)]}"
            budget = BUDGETS[self._detail if detail in (None, "auto") else check_detail(detail)]
            found.append((part, source_of(given, name), name, budget))
        pixels = self._pixels + sum(count_pixels(source, name) for _, source, name, _ in found)
        if pixels > MOST_PIXELS_TOGETHER:
            raise TooManyImagesError(
                f"The images have {pixels:,} pixels together, and the limit is "
                f"{MOST_PIXELS_TOGETHER:,}; scale them down."
            )
        self._pixels = pixels
        placeholder, token = (
            self._tokenizer.spelling(t) or "" for t in (vision.placeholder, vision.token)
        )
        for part, source, name, budget in found:
            picture = Picture(source, name, vision, budget)
            tiles = [Tile(picture, index, 0) for index in range(picture.tile_count)]
            self._tiles |= {tile.keys[0]: tile for tile in tiles}
            keys = range(tiles[0].keys[0], tiles[-1].keys[-1] + 1)
            self._opened[id(part)] = ImagePart(
                placeholder, picture.spelling(token), vision.token, keys
            )


def image_parts(prompt: object) -> list[Mapping[str, Any]]:
    return [
        part
        for message in (prompt if isinstance(prompt, list | tuple) else ())
        if isinstance(message, Mapping) and isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, Mapping) and part.get("type") in _PART_TYPES
    ]


def image_of(part: Mapping[str, Any]) -> tuple[object, object]:
    """The picture and its detail, as OpenAI's two APIs and transformers write them."""
    keys = ("image_url", "image", "url", "path")
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(given, Mapping):
        return given.get("url"), given.get("detail") or part.get("detail")
    return given, part.get("detail")


def with_images(prompt: Prompt, images: object) -> Prompt:
    """They go before the text of the last message. Here a string may be a path."""
    listed = images if isinstance(images, list | tuple) else [images]
    if images is None or not listed:
        return prompt
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list | tuple) and messages and isinstance(messages[-1], Mapping)):
        raise OptionError("Images belong to a message; give a string or a list of messages.")
    parts: list[object] = [{"type": "image", "image": _as_path(image)} for image in listed]
    content = messages[-1].get("content") or ""
    parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*messages[:-1], {**messages[-1], "content": parts}]


def check_detail(detail: object) -> str:
    if not (isinstance(detail, str) and detail in BUDGETS):
        raise OptionError(f"An image's detail is {detail!r:.40}; choose from {', '.join(BUDGETS)}.")
    return detail


def _as_path(image: object) -> object:
    is_path = isinstance(image, str) and not image.startswith(("data:", "http://", "https://"))
    return Path(str(image)) if is_path else image


def _first_key(picture: Picture) -> int:
    return int.from_bytes(b"\1" + picture.digest, "big") << _ROW_BITS
