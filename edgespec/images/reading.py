"""Pictures as cameras and phones save them, to upright RGB pixels."""

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from edgespec.errors import ImageError, first_line
from edgespec.images.sources import MOST_PIXELS, Source, check_size

# Pillow knows many more, and runs Ghostscript for one.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF")
# Larger pictures are decoded one at a time, which bounds the memory of a server's threads.
_LARGE_PIXELS = 4_000_000
_STRIP_LINES = 256
_decoding_large, _filtering_warnings = threading.Lock(), threading.Lock()


def count_pixels(source: Source, name: str) -> int:
    """From the header. Raises ImageError beyond the limits."""
    image = _open(source, name)
    return image.width * image.height


@contextlib.contextmanager
def decoded(source: Source, name: str) -> Iterator[Image.Image]:
    """A new image, and never `source` itself."""
    image = _open(source, name)
    is_large = image.width * image.height > _LARGE_PIXELS
    with _decoding_large if is_large else contextlib.nullcontext():
        with _explaining_damage(name):
            image.load()
            image = image.copy() if image is source else image
            # A fault in the metadata leaves the pixels usable.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
        yield _as_rgb(image, name)


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its top. They spare copies of a whole large picture."""
    for top in range(0, image.height, _STRIP_LINES):
        yield top, image.crop((0, top, image.width, min(top + _STRIP_LINES, image.height)))


def _open(source: Source, name: str) -> Image.Image:
    if isinstance(source, bytes):
        with _explaining_damage(name), _filtering_warnings, warnings.catch_warnings():
            # Our own limit is lower than the one that Pillow warns of.
            warnings.simplefilter("ignore")
            source = Image.open(io.BytesIO(source), formats=_FORMATS)
    check_size(source.width, source.height, name)
    return source


@contextlib.contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ImageError(
            f"{name} is damaged, or in another format than JPEG, PNG, WebP, GIF, BMP, PPM and "
            "TIFF; save it as JPEG."
        ) from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} has over {MOST_PIXELS:,} pixels; scale it down.") from error
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own types
        raise ImageError(f"{name} is damaged ({first_line(error)}); save it again.") from error


def _as_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode == "F":
        raise ImageError(f"{name} has float pixels of no known range; save it with 8 or 16 bits.")
    with _explaining_damage(name):
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        rgb = Image.new("RGB", image.size)
        for top, strip in strips(image):
            rgb.paste(_converted(strip), (0, top))
        return rgb


def _converted(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
