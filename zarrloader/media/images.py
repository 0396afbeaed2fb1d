"""Images of every format, as pictures or as the values that their files store.

Pillow decodes for display, so stored values come from other readers wherever Pillow would change them.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import needs_extra
from zarrloader.media import netpbm, pillow, tiff
from zarrloader.media.errors import NotRead

ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".btf", ".bmp", ".webp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG"
#: The decodings that give 8 bits of colour or of grey.
PICTURES = ("rgb", "grey", "unturned")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]", re.DOTALL)
_JP2_STARTS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
#: Where a PNG has its bits in a channel and its type of colour, and where a JPEG 2000 codestream has the former.
_PNG_BITS, _PNG_COLOUR, _JP2_BITS = 24, 25, 42
_PNG_GREY = 0


class Orientation(NamedTuple):
    """An image's height and width as it is stored, and the value of the EXIF tag by which viewers turn it."""

    size: tuple[int, int]
    tag: int


def is_image(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def is_tiff(data: bytes) -> bool:
    return data.startswith(tiff.SIGNATURES)


def is_picture(data: bytes) -> bool:
    """Whether 8 bits of red, green and blue hold all that it shows. Only the header is decoded."""
    if is_tiff(data):
        return tiff.read_header(data).is_picture and pillow.can_open(data)
    header = netpbm.read_header(data)
    is_deep = (header.maximum or 1) > 255 if header else _bits(data) > 8
    return pillow.is_picture(data) and not is_deep


def _bits(data: bytes) -> int:
    """The bits in a channel of a PNG or a JPEG 2000, or else 0. JPEG 2000 adds 128 for signed values."""
    if data.startswith(PNG_START):
        return int.from_bytes(data[_PNG_BITS:_PNG_COLOUR])
    if data.startswith(_JP2_STARTS) and (start := data.find(_JP2_STARTS[1])) >= 0:
        return int.from_bytes(data[start + _JP2_BITS :][:1]) + 1
    return 0


def check(data: bytes, decoding: str) -> tuple[int, ...]:
    """The shape that ``decode`` gives. All of the image is read, so that damage shows."""
    if decoding in PICTURES and is_tiff(data) and not pillow.can_open(data):
        tiff.read_header(data)  # which names any damage
        raise NotRead(f"this kind of TIFF is no picture, so it has no {decoding}. Use --dtype FIELD=pixels")
    return pillow.check_picture(data, decoding) if decoding in PICTURES else decode(data, decoding).shape


def decode(data: bytes, decoding: str, size: tuple[int, int] | None = None) -> Array:
    """``size`` is a height and a width to stretch it to."""
    if decoding in PICTURES:
        return pillow.picture(data, decoding, size)
    pixels = pillow.pixels(data) if decoding == "pillow" else _as_stored(data)
    for axis, new in zip(plane_axes(data, decoding), size) if size else ():
        # The nearest pixel, because these values may be classes.
        pixels = pixels.take((2 * np.arange(new) + 1) * pixels.shape[axis] // (2 * new), axis)
    return pixels


def axes(data: bytes) -> int:
    """Of a TIFF's stored values. No other format has more than pages, height, width and channels."""
    return len(tiff.read_header(data).shape) if is_tiff(data) else 4


def is_garbled_by_pillow(data: bytes) -> bool:
    """Pillow swaps the bytes of some TIFFs twice, and finds only the first plane of others."""
    if not is_tiff(data):
        return False
    try:
        stored, given = _tiff(data), pillow.pixels(data)
    except (NotRead, tiff.LacksCodec):
        return False
    # Sorted, because Pillow turns an image by its tags.
    stored, given = np.sort(stored, axis=None), np.sort(given, axis=None)
    return stored.size > given.size or (stored.itemsize > 1 and not np.array_equal(stored, given, equal_nan=True))


def plane_axes(data: bytes, decoding: str) -> tuple[int, int]:
    """Which axes of the stored values run down and across the image."""
    if is_tiff(data) and decoding != "pillow":
        return tiff.read_header(data).plane
    return (1, 2) if pillow.pages(data) > 1 else (0, 1)


def orientation_of(data: bytes) -> Orientation:
    if is_tiff(data):
        shape, (down, across), _, tag, *_ = tiff.read_header(data)
        return Orientation((shape[down], shape[across]), tag if tag in range(1, 9) else 1)
    return Orientation(*pillow.size_and_orientation(data))


def _as_stored(data: bytes) -> Array:
    if is_tiff(data):
        return _tiff(data)
    channels, bits = pillow.channels(data), _bits(data)  # which also applies the limit on pixels
    if header := netpbm.read_header(data):
        return netpbm.decode(data, header)
    is_png = data.startswith(PNG_START)
    if (bits > 8 and channels > 1) or (not is_png and bits not in (0, 8, 16)):
        return _through_imagecodecs(data, is_png)
    if is_png and bits in (2, 4) and data[_PNG_COLOUR] == _PNG_GREY:
        return pillow.pixels(data) // (255 // (2**bits - 1))
    return pillow.pixels(data)


def _tiff(data: bytes) -> Array:
    try:
        return tiff.decode(data)
    except tiff.LacksCodec as lacking:
        # LZW is too common to need an extra.
        if lacking.pillow_agrees:
            with suppress(ValueError):
                return pillow.pixels(data).reshape(tiff.read_header(data).shape)
        raise


def _through_imagecodecs(data: bytes, is_png: bool) -> Array:
    """Pillow keeps 8 bits of each of several channels, and shifts the values of a JPEG 2000 to fill their type."""
    with needs_extra("tiff"):
        import imagecodecs
    try:
        return np.asarray(imagecodecs.png_decode(data) if is_png else imagecodecs.jpeg2k_decode(data))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"the image is damaged ({error})") from None
