"""The pixels of a sensor_msgs/Image, as RGB."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_ros.errors import NodeError

Pixels = NDArray[np.uint8]

# OpenCV's types say nothing of colours, and are taken in its own order.
_ALIASES = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8", "16uc3": "bgr16", "16uc4": "bgra16"}
_ALIASES |= {"yuv422": "uyvy", "yuv422_yuy2": "yuyv"}
_DEPTHS = ("16uc1", "32fc1")
_PLAIN = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")


def rgb_of(frame: Any) -> Pixels:
    """Height x width x 3. Alpha is dropped, since drivers leave it unset."""
    name = frame.encoding.lower()
    name = _ALIASES.get(name, name)
    if name in ("uyvy", "yuyv"):
        return _packed_yuv(frame, name)
    if name in ("nv12", "nv21", "nv24"):
        return _planar_yuv(frame, name)
    if name in _DEPTHS:
        raise NodeError(f"A {frame.encoding} frame holds depths; name the camera's colour topic.")
    if not (plain := _PLAIN.fullmatch(name)):
        raise NodeError(
            f"The encoding {frame.encoding[:40]!r} is not known; set the camera to RGB, BGR, mono, "
            "Bayer or YUV."
        )
    order, size = plain[1], int(plain[2]) // 8
    channels = len(order) if order.startswith(("rgb", "bgr")) else 1
    rows = _rows(frame, frame.height, frame.width * channels * size)
    # Of 16 bits, the high byte.
    samples = rows[:, 0 if frame.is_bigendian else size - 1 :: size]
    if order.startswith("bayer"):
        return _demosaiced(frame, samples, order.removeprefix("bayer_"))
    picked = [0, 0, 0] if order == "mono" else [order.index(colour) for colour in "rgb"]
    return samples.reshape(frame.height, frame.width, channels).take(picked, axis=2)


def _rows(frame: Any, count: int, used: int) -> Pixels:
    """Without the padding, which some drivers leave off the last row."""
    data = np.frombuffer(frame.data, np.uint8)
    if frame.step < used or data.size < (count - 1) * frame.step + used:
        raise NodeError(
            f"A {frame.encoding} frame of {frame.width} x {frame.height} cannot have a step of "
            f"{frame.step} and {data.size} bytes; check the camera's driver."
        )
    return np.ndarray((count, used), np.uint8, data, strides=(frame.step, 1))


def _require_even(frame: Any, *sides: int) -> None:
    if any(side % 2 for side in sides):
        raise NodeError(
            f"A {frame.encoding} frame cannot have {frame.width} x {frame.height} pixels; set the "
            "camera to an even size."
        )


def _packed_yuv(frame: Any, order: str) -> Pixels:
    _require_even(frame, frame.width)
    rows = _rows(frame, frame.height, frame.width * 2)
    u, v = (rows[:, order.index(part) :: 4].repeat(2, axis=1) for part in "uv")
    return _from_yuv(rows[:, order.index("y") :: 2], u, v)


def _planar_yuv(frame: Any, name: str) -> Pixels:
    """A plane of Y, and one of U and V in turns."""
    height, width = frame.height, frame.width
    if name == "nv24":
        # A row of U and V is as long as two rows of Y.
        rows = _rows(frame, height * 3, frame.step if frame.step > width else width)
        colours = rows[height:].reshape(height, -1)[:, : 2 * width].reshape(height, width, 2)
    else:
        _require_even(frame, width, height)
        rows = _rows(frame, height * 3 // 2, width)
        colours = rows[height:].reshape(height // 2, -1, 2).repeat(2, axis=0).repeat(2, axis=1)
    u, v = (1, 0) if name == "nv21" else (0, 1)
    return _from_yuv(rows[:height, :width], colours[..., u], colours[..., v])


def _from_yuv(y: Pixels, u: Pixels, v: Pixels) -> Pixels:
    """BT.601 with limited range, as cv_bridge reads it."""
    luma = (y.astype(np.float32) - 16).clip(0) * 1.164
    blue, red = u.astype(np.float32) - 128, v.astype(np.float32) - 128
    planes = luma + 1.596 * red, luma - 0.392 * blue - 0.813 * red, luma + 2.017 * blue
    return np.stack([plane.round().clip(0, 255).astype(np.uint8) for plane in planes], axis=2)


def _demosaiced(frame: Any, samples: Pixels, pattern: str) -> Pixels:
    """A pixel's missing colours are the means of its neighbours that have them."""
    if min(samples.shape) < 2:
        raise NodeError(f"A {frame.encoding} frame needs 2 x 2 pixels; check the camera's driver.")
    planes = []
    for colour in "rgb":
        is_own = np.zeros(samples.shape, np.bool_)
        for place in (place for place, other in enumerate(pattern) if other == colour):
            is_own[place // 2 :: 2, place % 2 :: 2] = True
        total, count = _sums_of_nine(samples * is_own), _sums_of_nine(is_own)
        planes.append(np.where(is_own, samples, (total + count // 2) // count).astype(np.uint8))
    return np.stack(planes, axis=2)


def _sums_of_nine(plane: NDArray[Any]) -> NDArray[np.uint16]:
    padded = np.pad(plane.astype(np.uint16), 1)
    columns = padded[:-2] + padded[1:-1] + padded[2:]
    sums: NDArray[np.uint16] = columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:]
    return sums
