"""Reading photos as people have them."""

import base64
import random
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.photos import file_of

from treadle.errors import TreadleError
from treadle.util.images import ImageData

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8))


def pixels(source):
    image = ImageData.of(source)
    decoded = image.decoded()
    assert (decoded.mode, decoded.size) == ("RGB", image.size)
    return np.asarray(decoded)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WebP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(format):
    for orientation in range(1, 10):
        (exif := Image.Exif())[0x0112] = orientation
        if orientation == 9 and format in ("TIFF", "AVIF"):  # which cannot be written
            continue
        data = file_of(PHOTO, format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(BytesIO(data)))
        assert expected.size == ((6, 10) if 5 <= orientation <= 8 else (10, 6))
        np.testing.assert_array_equal(pixels(data), expected)
        np.testing.assert_array_equal(pixels(Image.open(BytesIO(data))), expected)


def test_bad_exif_data_is_passed_over():
    data = file_of(PHOTO, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    assert pixels(data).shape == (6, 10, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "settings", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WebP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("F", 0.5, "TIFF", {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
    ],
)
def test_each_mode_becomes_rgb_over_white(mode, colour, format, settings, expected):
    data = file_of(Image.new(mode, (3, 1), colour), format, **settings)
    assert pixels(data).tolist() == [[list(expected)] * 3]


def test_each_kind_of_source_gives_the_same(tmp_path):
    (path := tmp_path / "a photo").write_bytes(data := file_of(PHOTO))
    spellings = base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    urls = [f"data:image/jpeg;base64,{each.decode()}" for each in spellings]
    for source in path, str(path), data, PHOTO, *urls:
        np.testing.assert_array_equal(pixels(source), PHOTO)


def test_a_pillow_image_is_copied():
    image = ImageData.of(source := PHOTO.copy())
    source.paste(0, (0, 0, 5, 5))
    np.testing.assert_array_equal(image.decoded(), PHOTO)
    assert ImageData.of(source).digest != image.digest


def claiming(width, height):
    """A PNG whose header has this size."""
    data, header = file_of(PHOTO), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (claiming(9000, 9000), r"\(9000 by 9000\) is too large"),
        (claiming(10_000, 10_000), "too large"),  # of which Pillow warns
        (claiming(60_000, 60_000), "too large"),  # and which it refuses
        (claiming(70_000, 1), "too large"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        (b"", "unknown format"),
        (file_of(PHOTO, "EPS"), "unknown format; use JPEG"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "not in base64"),
        ("https://pages.test/a.png", "no URL is fetched"),
        ("no such file.png", "cannot read no such file.png"),
        (".", "cannot read"),
        (None, "is no image"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_the_header_is_enough_to_refuse(source, cause):
    with pytest.raises(TreadleError, match=cause):
        ImageData.of(source)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WebP", "GIF", "BMP"])
def test_damage_is_refused_or_harmless(format):
    data, rng = file_of(PHOTO.resize((40, 40)), format), random.Random(0)
    with pytest.raises(TreadleError, match="damaged"):
        pixels(data[: len(data) * 3 // 4])
    for _ in range(30):
        (changed := bytearray(data))[rng.randrange(200)] = rng.randrange(256)
        try:
            pixels(changed)
        except TreadleError as error:
            assert "damaged" in str(error) or "too large" in str(error)
