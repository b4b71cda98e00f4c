"""Pictures as they are really saved give the pixels of clean ones."""

import base64
import io
import random
import struct
import tracemalloc
import urllib.parse

import numpy as np
import pytest
from PIL import ExifTags, Image

from edgespec import ImageError
from edgespec.bundle.vision import Preprocessing, Vision
from edgespec.images.picture import Picture
from edgespec.images.reading import count_pixels, decoded
from edgespec.images.sources import source_of
from tests.support.pictures import data_url, header_only, noise, saved

CLEAN = noise()
PIXELS = np.asarray(CLEAN)
GREY = np.asarray(CLEAN.convert("L"))
DEEP = GREY.astype(np.uint16) * 257
# For each EXIF orientation, how a camera stores an upright picture.
STORED = {
    1: lambda p: p,
    2: np.fliplr,
    3: lambda p: np.rot90(p, 2),
    4: np.flipud,
    5: lambda p: p.swapaxes(0, 1),
    6: np.rot90,
    7: lambda p: np.rot90(p, 2).swapaxes(0, 1),
    8: lambda p: np.rot90(p, -1),
}


def pixels_of(given):
    with decoded(source_of(given, "It"), "It") as image:
        return np.asarray(image).astype(int)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize(
    "given",
    [
        *(saved(CLEAN, kind) for kind in ("PNG", "BMP", "PPM", "TIFF", "GIF")),
        saved(CLEAN, "WEBP", lossless=True),
        saved(CLEAN, "PNG", save_all=True, append_images=[noise(1)]),
        saved(CLEAN.convert("RGBA")),
        saved(CLEAN.quantize()),
        saved(CLEAN.convert("CMYK"), "TIFF"),
        saved(CLEAN, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        CLEAN,
        PIXELS,
        PIXELS[..., ::-1].copy()[..., ::-1],
        np.pad(PIXELS, ((0, 0), (0, 5), (0, 0)))[:, :-5],
        (PIXELS.astype(np.uint16) * 257).astype(">u2"),
        PIXELS / 255,
        np.dstack([PIXELS, np.full_like(GREY, 255)]),
        bytearray(saved(CLEAN)),
        data_url(CLEAN),
        data_url(CLEAN).rstrip("=").replace("png", "jpeg", 1),
        "data:;BASE64," + base64.encodebytes(saved(CLEAN)).decode().replace("\n", "\r\n"),
        " data:image/png;base64," + base64.urlsafe_b64encode(saved(CLEAN)).decode(),
        "data:image/png;base64," + urllib.parse.quote(base64.b64encode(saved(CLEAN)), safe=""),
        "data:image/png," + urllib.parse.quote(saved(CLEAN)),
    ],
    ids=lambda given: type(given).__name__,
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_lossless_form_gives_the_same_pixels(given):
    assert np.array_equal(pixels_of(given), PIXELS)


@pytest.mark.parametrize(
    "given",
    [
        saved(Image.fromarray(GREY)),
        saved(Image.fromarray(GREY).convert("LA")),
        *(saved(Image.fromarray(DEEP), kind) for kind in ("PNG", "TIFF")),
        b"P5 64 48 65535\n" + DEEP.astype(">u2").tobytes(),
        b"P5 64 48 1020\n" + (GREY.astype(int) * 4).astype(">u2").tobytes(),
        GREY,
        DEEP[..., None],
    ],
    ids=lambda given: type(given).__name__,
)
def test_grey_of_any_depth(given):
    assert np.array_equal(pixels_of(given), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    "file",
    [
        saved(CLEAN, "JPEG", quality=98, subsampling=0),
        saved(CLEAN, "JPEG", quality=98, subsampling=0, progressive=True),
        saved(CLEAN.convert("CMYK"), "JPEG", quality=98),
        saved(CLEAN, "MPO", quality=98, subsampling=0, save_all=True, append_images=[noise(1)]),
        saved(CLEAN, "JPEG", quality=98, subsampling=0) + b"a phone's video clip",
    ],
    ids=["baseline", "progressive", "cmyk", "stereo", "trailer"],
)
def test_kinds_of_jpeg(file):
    assert np.abs(pixels_of(file) - PIXELS).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_a_picture_upright(kind):
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    for orientation, store in STORED.items():
        file = saved(Image.fromarray(store(PIXELS)), kind, exif=exif(orientation), **options)
        opened = Image.open(io.BytesIO(file))
        for given in (file, opened, opened):
            assert np.abs(pixels_of(given) - PIXELS).max() <= 3, orientation


def test_a_picture_whose_exif_cannot_be_rewritten_is_turned_once():
    # Orientation 6, and a resolution that is stored as text.
    tags = struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
    file = saved(Image.fromarray(STORED[6](PIXELS)), exif=b"Exif\0\0II*\0" + tags)
    vision = Vision(Preprocessing("square", 0, [0] * 3, [1] * 3, 8, 1, side=8), 0, 0, "", "", 0)
    for given in (file, Image.open(io.BytesIO(file))):
        (tile,) = Picture(given, "It", vision, 1).tiles()
        assert np.array_equal(tile, CLEAN.resize((8, 8), 0))


def test_escapes_in_a_data_url_take_little_memory():
    data = random.Random(0).randbytes(100_000)
    url = "data:," + urllib.parse.quote(data)
    tracemalloc.start()
    try:
        assert source_of(url, "It") == data
        assert tracemalloc.get_traced_memory()[1] < 10 * len(url)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK", "1"])
def test_a_tall_picture_is_converted_without_copies_of_the_whole(mode, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (700, 9, 4), np.uint8)
    picture = Image.fromarray(pixels).convert(mode)
    white = Image.new("RGBA", picture.size, "white")
    expected = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    heights, convert = [], Image.Image.convert
    monkeypatch.setattr(
        Image.Image, "convert", lambda i, *how: heights.append(i.height) or convert(i, *how)
    )
    assert np.array_equal(pixels_of(picture), expected)
    assert max(heights) < picture.height


def test_what_is_transparent_is_white():
    alpha = np.linspace(0, 255, GREY.size).reshape(GREY.shape).astype(np.uint8)
    expected = 255 + (PIXELS - 255.0) * alpha[..., None] / 255
    for given in (np.dstack([PIXELS, alpha]), saved(Image.fromarray(np.dstack([PIXELS, alpha])))):
        assert np.abs(pixels_of(given) - expected).max() <= 1
    palette = CLEAN.quantize()
    found = pixels_of(saved(palette, transparency=palette.getpixel((0, 0))))
    assert (found[:8, :8] == 255).all()
    assert np.array_equal(found[8:], PIXELS[8:])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "is damaged, or in another format"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "in another format than JPEG"),
        (saved(CLEAN, "EPS"), "in another format than JPEG"),
        (saved(CLEAN)[:-60], r"is damaged \("),
        (saved(noise(size=(640, 480)), "JPEG")[:-900], r"is damaged \(.*truncated"),
        (saved(CLEAN.convert("F"), "TIFF"), "float pixels"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,\ud800", "not valid base64"),
        (base64.b64encode(saved(CLEAN)).decode(), "is no data URL"),
        (PIXELS.transpose(2, 0, 1), r"shape \(3, 48, 64\)"),
        (PIXELS[None], "shape"),
        (PIXELS[:0], "not empty"),
        (PIXELS * 1.0, "floats from 0 to 1"),
        (np.full((4, 4), np.nan), "floats from 0 to 1"),
        (PIXELS.astype(int), "type int64"),
        (None, "of type NoneType"),
    ],
    ids=lambda given: given[:20].encode("ascii", "ignore").decode() if type(given) is str else "",
)
def test_bad_pictures_are_refused(given, message):
    with pytest.raises(ImageError, match=message):
        pixels_of(given)


def test_a_string_is_never_a_path(tmp_path):
    CLEAN.save(path := tmp_path / "a.png")
    assert np.array_equal(pixels_of(path), PIXELS)
    for given in (str(path), path.as_uri()):
        with pytest.raises(ImageError, match="neither paths nor addresses"):
            pixels_of(given)
    with pytest.raises(ImageError, match=r"Cannot read .*b\.png"):
        pixels_of(tmp_path / "b.png")


@pytest.mark.filterwarnings("error")
def test_limits_are_checked_on_the_header():
    assert count_pixels(header_only(8000, 8000), "It") == 64_000_000
    for size in ((8001, 8000), (12_000, 9000), (60_000, 60_000)):
        with pytest.raises(ImageError, match="64,000,000"):
            count_pixels(header_only(*size), "It")
    with pytest.raises(ImageError, match="over 200 times"):
        count_pixels(header_only(2, 401), "It")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF"])
def test_damage_gives_pixels_or_a_refusal(kind, pytestconfig):
    chance, file, refused = random.Random(kind), saved(CLEAN, kind, exif=exif(6)), 0
    for _ in range(pytestconfig.getoption("fuzz_rounds")):
        damaged = bytearray(file[: chance.choice([len(file), chance.randrange(1, len(file))])])
        for _ in range(3):
            damaged[chance.randrange(min(len(damaged), 200))] = chance.randrange(256)
        try:
            assert pixels_of(damaged).shape[2:] == (3,)
        except ImageError:
            refused += 1
    assert refused
