"""A camera's frame as a data URL that fits a request."""

import base64
import io
import math
from typing import Any

from PIL import Image, ImageOps

from edgespec_ros.encodings import rgb_of
from edgespec_ros.errors import NodeError

# 1280 x 720. In base64, even its noise leaves room for the chat in a request's body.
_SENT_PIXELS = 921_600
_MOST_PIXELS = 50_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")


def url_of_raw(frame: Any) -> str:
    """Of a sensor_msgs/Image."""
    _check_size(frame.width, frame.height)
    return _url_of_picture(Image.fromarray(rgb_of(frame)))


def url_of_compressed(frame: Any) -> str:
    """Of a sensor_msgs/CompressedImage. Publishers spell `format` freely, so the bytes decide."""
    if "compressedDepth" in frame.format:
        raise NodeError("The frame holds depths, not a picture; name the camera's colour topic.")
    data = bytes(frame.data)
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(*picture.size)
        fits = picture.width * picture.height <= _SENT_PIXELS and len(data) <= 3 * _SENT_PIXELS
        if fits and picture.format != "TIFF":
            return _url(data, str(picture.format).lower())
        picture.draft("RGB", _sent_size(picture))
        return _url_of_picture(_as_rgb(ImageOps.exif_transpose(picture)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise NodeError(
            f"The frame, of format {frame.format[:60]!r}, is damaged, too large or not one of "
            f"{', '.join(_FORMATS)}; check the camera's driver."
        ) from error


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= _MOST_PIXELS:
        raise NodeError(
            f"The frame has {width} x {height} pixels; set the camera to between 1 and "
            f"{_MOST_PIXELS:,} pixels."
        )


def _as_rgb(picture: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip 16 bits, and not scale them.
    if picture.mode.startswith("I"):
        picture = picture.convert("I").point(lambda value: value * (1 / 256))
    elif picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        # Over white, as the server does with a frame that is sent as it is.
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _sent_size(picture: Image.Image) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(_SENT_PIXELS / (picture.width * picture.height)))
    return max(1, int(picture.width * scale)), max(1, int(picture.height * scale))


def _url_of_picture(picture: Image.Image) -> str:
    """Lossless, so the model sees the camera's pixels. Compressing takes longer than sending."""
    data = io.BytesIO()
    picture.resize(_sent_size(picture)).save(data, "PNG", compress_level=0)
    return _url(data.getvalue(), "png")


def _url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
