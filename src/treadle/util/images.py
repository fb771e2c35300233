"""Reading photos as people have them, with Pillow. Only chats with an image import that."""

import base64
import hashlib
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from treadle.errors import TreadleError
from treadle.util.files import as_path, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS, MAX_SIDE, MAX_FILE_BYTES = 80_000_000, 65_535, 256 << 20
SEND_DATA_URL = "send the image itself, as in data:image/png;base64,..."

# Pillow knows many more, of which some are seldom tested and one runs Ghostscript.
_FORMATS = "JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ANY_URL = re.compile(r"data:|[a-z][a-z\d+.-]{1,20}://", re.IGNORECASE)
# For each EXIF orientation, the name of what turns it upright.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_ORIENTATION_TAG, _FIRST_SIDEWAYS = 0x0112, 5
_warnings_lock = threading.Lock()


class ImageData:
    """An image file's bytes, with their hash and the upright size. Only its header is read."""

    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name = data, name
        image, self._orientation = self._open()
        width, height = image.size
        self.size = (height, width) if self._orientation >= _FIRST_SIDEWAYS else (width, height)
        self.digest = hashlib.sha256(data).digest()  # so that nobody can make two that collide

    @classmethod
    def of(cls, source: object, name: str = "the image") -> "ImageData":
        """From a path, a data URL, a file's bytes or a Pillow image. Errors use the `name`."""
        if isinstance(source, cls):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source), name)
        if isinstance(source, str) and _ANY_URL.match(source):
            return cls.from_url(source, name)
        if isinstance(source, str | PathLike):
            return cls(_read(source), str(source))
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
            return cls(_as_bitmap(source, name), name)
        raise TreadleError(f"{source!r:.60} is no image; give a path, bytes or a Pillow image")

    @classmethod
    def from_url(cls, url: str, name: str) -> "ImageData":
        """From a data URL. No other kind is followed."""
        if not (header := _DATA_URL.match(url)):
            raise TreadleError(f"{name} is not in base64, and no URL is fetched; {SEND_DATA_URL}")
        try:  # in either alphabet, and padded or not
            data = base64.urlsafe_b64decode(url[header.end() :] + "==")
        except ValueError as error:
            raise TreadleError(f"{name} is not valid base64; encode it again") from error
        return cls(data, name)

    def decoded(self) -> "Image":
        """Its first frame in RGB, upright, and over white where it is transparent."""
        with _refusing_damage(self.name):
            return _upright_rgb(self._open()[0], self._orientation)

    def _open(self) -> tuple["Image", int]:
        from PIL import Image

        Image.init()
        formats = [name for name in map(str.upper, _FORMATS) if name in Image.OPEN]
        # Pillow warns of large images and of bad EXIF data, both of which are dealt with here.
        with _refusing_damage(self.name), _warnings_lock, warnings.catch_warnings(action="ignore"):
            image = Image.open(BytesIO(self.data), formats=formats)
            _check_size(self.name, *image.size)
            return image, _orientation(image)


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (TreadleError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except UnidentifiedImageError as error:
        remedy = f"use {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        raise TreadleError(f"{name} is damaged, or of an unknown format; {remedy}") from error
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise TreadleError(f"{name} is damaged ({first_line(error)}); save it again") from error


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(f"{name} ({width} by {height})")
    if not width * height:
        raise TreadleError(f"{name} has no pixels; give one that has some")


def _too_large(name: str) -> TreadleError:
    return TreadleError(
        f"{name} is too large; shrink it to {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
    )


def _read(source: str | PathLike[str]) -> bytes:
    try:
        with as_path(source).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise TreadleError(f"cannot read {source!s:.200} ({cause}); name an image file") from error
    if len(data) > MAX_FILE_BYTES:
        raise TreadleError(f"{source} has over {MAX_FILE_BYTES >> 20} MiB; give a smaller image")
    return data


def _as_bitmap(image: "Image", name: str) -> bytes:
    """A copy, in the format that is quickest to write and to read."""
    _check_size(name, *image.size)
    with _refusing_damage(name):
        _upright_rgb(image, _orientation(image)).save(file := BytesIO(), "BMP")
    return file.getvalue()


def _orientation(image: "Image") -> int:
    from PIL import Image

    if image.format != "TIFF":  # which Pillow turns by itself
        with suppress(Exception):  # a photo with bad EXIF data is still a photo
            exif = Image.Image.getexif(image)  # PNG's own method would decode all of it
            if (orientation := exif.get(_ORIENTATION_TAG)) in _TURNS:
                return int(orientation)
    return 1


def _upright_rgb(image: "Image", orientation: int) -> "Image":
    from PIL import Image

    image.load()
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # which Pillow would clip
        levels = np.nan_to_num(np.array(image, np.float32), copy=False)
        levels *= 255 / (float(levels.max()) or 1 if image.mode in ("I", "F") else 65_535)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation > 1 else image
