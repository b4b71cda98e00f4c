"""Each encoding is written from a picture by its definition, and must read as that picture."""

import base64
import io
import random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from edgespec.images.reading import decoded
from edgespec_ros.errors import NodeError
from edgespec_ros.frames import url_of_compressed, url_of_raw

HEIGHT, WIDTH = 6, 10
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
# Squares of 2 x 2, which lose nothing to the halved colours of YUV.
SQUARES = NOISE[::2, ::2].repeat(2, axis=0).repeat(2, axis=1)


def frame(encoding, rows, padding=0, is_bigendian=0, size=(WIDTH, HEIGHT)):
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, padding)], constant_values=99)
    fields = {"data": rows.tobytes(), "step": rows.shape[1], "is_bigendian": is_bigendian}
    return SimpleNamespace(encoding=encoding, width=size[0], height=size[1], **fields)


def opened(url):
    head, _, data = url.partition(";base64,")
    picture = Image.open(io.BytesIO(base64.b64decode(data)))
    assert head == f"data:{picture.get_format_mimetype()}"
    return picture


def seen(message):
    return np.asarray(opened(url_of_raw(message))).astype(int)


def compressed(picture, kind, **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return SimpleNamespace(format="bgr8; jpeg compressed bgr8", data=data.getvalue())


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("order", ["rgb", "bgr", "rgba", "bgra", "mono"])
def test_plain_encodings_are_exact(order, padding):
    planes = dict(zip("rgb", NOISE.transpose(2, 0, 1), strict=True)) | {"a": 0 * NOISE[..., 0]}
    stored = np.dstack([planes[name] for name in order.replace("mono", "g")])
    wanted = NOISE[..., [1, 1, 1]] if order == "mono" else NOISE
    assert (seen(frame(f"{order}8", stored, padding)) == wanted).all()
    wide = stored.astype(np.uint16) * 256 + 17
    assert (seen(frame(f"{order}16", wide.astype("<u2"), padding)) == wanted).all()
    assert (seen(frame(f"{order}16", wide.astype(">u2"), padding, 1)) == wanted).all()
    if order in ("mono", "bgr", "bgra"):
        assert (seen(frame(f"8UC{stored.shape[2]}", stored, padding)) == wanted).all()


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("name", ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21", "nv24"])
def test_yuv(name, padding):
    # Pillow's is JPEG's full range.
    full = np.asarray(Image.fromarray(SQUARES).convert("YCbCr")).transpose(2, 0, 1) + 0.5
    y = (16 + full[0] * 219 / 255).round().astype(np.uint8)
    u, v = (128 + (full[1:] - 128) * 224 / 255).round().astype(np.uint8)
    if name == "nv24":
        colours = np.pad(np.dstack([u, v]), [(0, 0), (0, padding), (0, 0)])
        rows = np.vstack([np.pad(y, [(0, 0), (0, padding)]), colours.reshape(2 * HEIGHT, -1)])
        padding = 0
    elif name.startswith("nv"):
        colours = np.dstack([u, v] if name == "nv12" else [v, u])[::2, ::2]
        rows = np.vstack([y, colours.reshape(-1, WIDTH)])
    else:
        colours = np.dstack([u, v])[:, ::2].reshape(HEIGHT, WIDTH)
        rows = np.dstack([y, colours] if "yuy" in name else [colours, y])
    assert np.abs(seen(frame(name, rows, padding)) - SQUARES).max() <= 3


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_is_exact_within_a_slope(pattern):
    down, across = np.indices((HEIGHT, WIDTH))
    slope = np.dstack([20 * across, 200 - 30 * down, 10 * (down + across)])
    colour = np.array(["rgb".index(c) for c in pattern])[down % 2 * 2 + across % 2]
    mosaic = slope[down, across, colour]
    for bits, stored in [(8, mosaic.astype(np.uint8)), (16, (mosaic * 256).astype("<u2"))]:
        assert (seen(frame(f"bayer_{pattern}{bits}", stored, 2)) == slope)[1:-1, 1:-1].all()


def test_a_small_compressed_frame_is_sent_as_it_is():
    for kind in ("JPEG", "PNG", "WEBP"):
        message = compressed(Image.fromarray(NOISE), kind)
        assert opened(url := url_of_compressed(message)).format == kind
        assert base64.b64decode(url.partition(",")[2]) == message.data


@pytest.mark.parametrize(
    ("mode", "colour", "options"),
    [("RGBA", (200, 0, 50, 100), {}), ("LA", (9, 0), {}), ("P", 0, {"transparency": 0})],
)
def test_a_large_frames_transparency_is_treated_as_the_server_would(mode, colour, options):
    message = compressed(Image.new(mode, (1300, 720), colour), "PNG", **options)
    with decoded(message.data, "The frame") as expected:
        assert opened(url_of_compressed(message)).getpixel((9, 9)) == expected.getpixel((9, 9))


def test_a_large_frame_is_shrunk_to_fit_a_request():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    url = url_of_raw(frame("rgb8", noise, size=(1920, 1080)))
    assert (opened(url).size, len(url) < 3.75e6) == ((1280, 720), True)
    (exif := Image.Exif())[0x112] = 6
    turned = compressed(Image.new("RGB", (1920, 1080), "red"), "JPEG", exif=exif)
    assert opened(url_of_compressed(turned)).size == (720, 1280)
    deep = compressed(Image.new("I;16", (1920, 1080), 100 * 256), "PNG")
    assert opened(url_of_compressed(deep)).getpixel((9, 9)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"encoding": "32FC1"}, "holds depths"),
        ({"encoding": "h264"}, "'h264' is not known"),
        ({"step": 29}, "step of 29"),
        ({"data": b"short"}, "5 bytes"),
        ({"width": 0}, "0 x 6 pixels"),
        ({"width": 60000, "height": 60000}, "50,000,000"),
        ({"encoding": "yuyv", "width": 9}, "even size"),
    ],
)
def test_a_bad_frame_is_refused(change, reason):
    with pytest.raises(NodeError, match=reason):
        url_of_raw(SimpleNamespace(**vars(frame("rgb8", NOISE)) | change))


def test_a_bad_compressed_frame_is_refused():
    for name, reason in [("h264", "'h264', is damaged"), ("16UC1; compressedDepth", "depths")]:
        with pytest.raises(NodeError, match=reason):
            url_of_compressed(SimpleNamespace(format=name, data=b"\0\0\0\1"))


def test_any_header_gives_a_picture_of_its_size_or_a_refusal():
    generator, pictures = random.Random(0), 0
    for _ in range(2000):
        sizes = {name: generator.randrange(7) for name in ("width", "height")}
        message = SimpleNamespace(
            encoding=generator.choice(["bgr8", "mono16", "uyvy", "nv21", "nv24", "bayer_rggb8"]),
            step=generator.randrange(20),
            data=bytes(generator.randrange(200)),
            is_bigendian=generator.randrange(2),
            **sizes,
        )
        try:
            assert opened(url_of_raw(message)).size == (message.width, message.height)
            pictures += 1
        except NodeError:
            pass
    assert pictures > 200
