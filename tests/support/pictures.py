"""Drawn pictures, and the files that cameras and phones would make of them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def noise(seed=0, size=(64, 48)):
    """Blocks of random colours, which survive scaling."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def shape(colour="red", form="circle", size=(640, 480)):
    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(picture)
    paint = {"circle": draw.ellipse, "square": draw.rectangle}[form]
    paint((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return picture


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    data = picture if isinstance(picture, bytes) else saved(picture)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def url_part(picture, **fields):
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def asking(text, *parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def header_only(width, height):
    """A PNG file that claims this size, and has the pixels of a tiny one."""
    data = saved(noise())
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
