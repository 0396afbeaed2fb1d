"""Decodes images through Pillow. Any fault of an image is raised as a ``ValueError`` that says what is wrong."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array
from zarrloader.media.errors import NotRead

#: The limit over all of an image's pages. Pillow takes a larger image for a decompression bomb.
MOST_PIXELS = 89_000_000
#: Only these formats are opened. Pillow has others, and opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
_JPEGS = ("JPEG", "MPO")
#: From Python 3.14 on, simplejpeg is an extra. Without it, Pillow gives the same pixels more slowly.
_HAS_SIMPLEJPEG = find_spec("simplejpeg") is not None
_MODES = {"rgb": "RGB", "unturned": "RGB", "grey": "L"}
#: Tags of EXIF and TIFF.
_ORIENTATION, _BITS, _SAMPLES, _SAMPLE_FORMAT = 274, 258, 277, 339
#: The EXIF orientations that swap an image's height and width.
QUARTER_TURNS = (5, 6, 7, 8)
#: The orientation that undoes another. Each one that is not listed undoes itself.
_UNDOING = {6: 8, 8: 6}
_TIFF_KINDS = {1: "u", 2: "i", 3: "f"}
#: A JPEG can be decoded at a fraction of its size. Decoding this many times the wanted size keeps the result sharp.
_DRAFT_MARGIN = 2


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height * _pages(image) > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise NotRead(f"the image has more than the limit of {MOST_PIXELS:,} pixels. Cut it into tiles") from None
    except UnidentifiedImageError:
        raise NotRead("Pillow cannot open it. If other programs can, convert it to PNG or TIFF") from None
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds
        raise ValueError(f"the image is damaged ({error})") from None


def can_open(data: bytes) -> bool:
    try:
        with _opened(data):
            return True
    except ValueError:
        return False


def pages(data: bytes) -> int:
    with _opened(data) as image:
        return _pages(image)


def channels(data: bytes) -> int:
    with _opened(data) as image:
        return len(image.getbands())


def size_and_orientation(data: bytes) -> tuple[tuple[int, int], int]:
    """The stored height and width, and the EXIF orientation. Do not use this for a TIFF, whose size Pillow turns."""
    # Pillow would decode all of a PNG to look for EXIF data after its pixels, so search the bytes for a sign first.
    with _opened(data) as image:
        may_be_turned = image.format != "PNG" or any(mark in data for mark in (b"eXIf", b"type exif", b"adobe.xmp"))
        return (image.height, image.width), _orientation(image) if may_be_turned else 1


def _pages(image: Any) -> int:
    # A camera's JPEG may carry previews as further pages.
    return 1 if image.format in _JPEGS else getattr(image, "n_frames", 1)


def _is_deep(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def _loses_values(image: Any) -> bool:
    """Whether Pillow would drop values. It keeps 8 bits of colour channels, and only the channels that it can name."""
    channels = len(image.getbands())
    if image.format == "TIFF":
        is_deep = max(image.tag_v2.get(_BITS, (1,))) > 8
        return (is_deep and channels > 1) or image.tag_v2.get(_SAMPLES, 1) > channels
    return image.format == "PNG" and channels > 1 and ";16" in str(image.tile[0][3])


def is_picture(data: bytes) -> bool:
    """Whether the image has one page, and 8 bits in each channel. Only the header is decoded."""
    with _opened(data) as image:
        return _pages(image) == 1 and not _is_deep(image)


def check_picture(data: bytes, decoding: str) -> tuple[int, ...]:
    """Read all of an image, so that any damage shows, and return the shape that ``picture`` gives."""
    with _opened(data) as image:
        if image.format not in _JPEGS:
            return np.asarray(_as_seen(image, decoding)).shape
        width, height = image.size[:: -1 if decoding != "unturned" and _orientation(image) in QUARTER_TURNS else 1]
        image.draft(None, (1, 1))
        image.load()
        return (height, width) if decoding == "grey" else (height, width, 3)


def picture(data: bytes, decoding: str, size: tuple[int, int] | None) -> Array:
    """Decode an image to 8 bits of colour or grey. With ``size``, stretch it to that height and width."""
    with _opened(data) as image:
        stored_size = image.size
        if size:
            image.draft(None, (_DRAFT_MARGIN * max(size),) * 2)
        pixels = _plain_jpeg(data, image, decoding, is_reduced=image.size != stored_size)
        if pixels is None:
            pixels = np.array(_as_seen(image, decoding))
    return kernel.resize(pixels, *size) if size else pixels


def _plain_jpeg(data: bytes, image: Any, decoding: str, is_reduced: bool) -> Array | None:
    """Decode a JPEG with simplejpeg, which frees the GIL and saves a copy. Return None if it needs ``_as_seen``."""
    if image.format not in _JPEGS or image.mode not in ("L", _MODES[decoding]):
        return None
    if decoding != "unturned" and _orientation(image) != 1:
        return None
    if not _HAS_SIMPLEJPEG:
        return None
    import simplejpeg

    width, height = image.size if is_reduced else (0, 0)
    try:
        pixels = simplejpeg.decode_jpeg(
            data, "GRAY" if decoding == "grey" else "RGB", min_height=height, min_width=width
        )
    except ValueError:  # Pillow accepts more files, and has better errors for the rest
        return None
    return pixels[..., 0] if decoding == "grey" else pixels


def _orientation(image: Any) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION)
        return int(orientation) if orientation in range(1, 9) else 1
    except Exception:  # viewers pass over broken EXIF data too
        return 1


def _as_seen(image: Any, decoding: str) -> Any:
    """The first page, with 8 bits in each channel. It is turned upright, unless ``decoding`` is "unturned"."""
    from PIL import Image

    of_tiff = _orientation(image) if image.format == "TIFF" else 1
    image.load()  # loading already turns a TIFF
    turn = _turn_for(_UNDOING.get(of_tiff, of_tiff) if decoding == "unturned" else _orientation(image))
    if _is_deep(image):
        if not image.mode.startswith("I;16"):
            raise NotRead(f"its values have no range to scale to {decoding}. Use --dtype FIELD=pixels")
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    if image.mode != _MODES[decoding]:
        image = image.convert(_MODES[decoding])
    return image if turn is None else image.transpose(turn)


def _turn_for(orientation: Any) -> Any:
    from PIL.Image import Transpose

    return {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }.get(orientation)


def pixels(data: bytes) -> Array:
    """The values that Pillow holds, without converting them to colours. Several pages become a first axis."""
    with _opened(data) as image:
        return _page(image) if _pages(image) == 1 else _stacked(image)


def _stacked(image: Any) -> Array:
    pages = []
    first = image.size
    for number in range(_pages(image)):
        image.seek(number)
        if image.size != first:
            raise NotRead("its pages differ in size. For the first alone, use --dtype FIELD=rgb")
        # Pillow gives only the first page of a GIF as places in a palette.
        pages.append(_page(image.convert("RGB") if image.format == "GIF" else image))
    if len({page.shape for page in pages}) > 1:
        raise NotRead("its pages differ in their channels. For the first alone, use --dtype FIELD=rgb")
    return np.stack(pages)


def _page(image: Any) -> Array:
    if _loses_values(image):
        raise NotRead(
            "the repository decodes FIELD with Pillow, which would drop some of its bits or channels. Ingest all the "
            "files again, with --overwrite"
        )
    pixels = np.array(image.convert("L")) // 255 if image.mode == "1" else np.array(image)
    return pixels.astype(_stored_dtype(image) or pixels.dtype.newbyteorder("="), copy=False)


def _stored_dtype(image: Any) -> str | None:
    """The type that a TIFF declares for its one channel. Pillow holds the values in the nearest type that it has."""
    if image.format != "TIFF" or len(image.getbands()) > 1:
        return None
    bits, kind = image.tag_v2.get(_BITS, (1,))[0], _TIFF_KINDS.get(image.tag_v2.get(_SAMPLE_FORMAT, (1,))[0])
    return f"{kind}{bits // 8}" if kind and bits in (8, 16, 32) else None
