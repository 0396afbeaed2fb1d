"""Decodes an image of any format, either as a picture or as the values that its file stores.

A picture is 8 bits of colour or grey, as a viewer shows it, and comes from Pillow. Pillow changes some stored values
for display, so those come from other libraries wherever it would.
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
#: The decodings that give a picture.
PICTURES = ("rgb", "grey", "unturned")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]", re.DOTALL)
_JP2_STARTS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
#: The offsets of the bit depth and the colour type in a PNG, and of the bit depth in a JPEG 2000 codestream.
_PNG_BITS, _PNG_COLOUR, _JP2_BITS = 24, 25, 42
_PNG_GREY = 0


class Orientation(NamedTuple):
    """An image's stored height and width, and the value of the EXIF tag by which viewers turn it."""

    size: tuple[int, int]
    tag: int


def is_image(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def is_tiff(data: bytes) -> bool:
    return data.startswith(tiff.SIGNATURES)


def is_picture(data: bytes) -> bool:
    """Whether 8 bits of red, green and blue hold all that the image shows. Only the header is decoded."""
    if is_tiff(data):
        return tiff.read_header(data).is_picture and pillow.can_open(data)
    header = netpbm.read_header(data)
    is_deep = (header.maximum or 1) > 255 if header else _bits(data) > 8
    return pillow.is_picture(data) and not is_deep


def _bits(data: bytes) -> int:
    """The bit depth of a PNG or a JPEG 2000, or 0 for another format. JPEG 2000 adds 128 for signed values."""
    if data.startswith(PNG_START):
        return int.from_bytes(data[_PNG_BITS:_PNG_COLOUR])
    if data.startswith(_JP2_STARTS) and (start := data.find(_JP2_STARTS[1])) >= 0:
        return int.from_bytes(data[start + _JP2_BITS :][:1]) + 1
    return 0


def check(data: bytes, decoding: str) -> tuple[int, ...]:
    """Read all of an image, so that any damage shows, and return the shape that ``decode`` gives."""
    if decoding in PICTURES and is_tiff(data) and not pillow.can_open(data):
        tiff.read_header(data)  # raises an error if the file is damaged
        raise NotRead(f"this kind of TIFF is not a picture, so it cannot be {decoding}. Use --dtype FIELD=pixels")
    return pillow.check_picture(data, decoding) if decoding in PICTURES else decode(data, decoding).shape


def decode(data: bytes, decoding: str, size: tuple[int, int] | None = None) -> Array:
    """Decode an image. With ``size``, stretch it to that height and width."""
    if decoding in PICTURES:
        return pillow.picture(data, decoding, size)
    pixels = pillow.pixels(data) if decoding == "pillow" else _as_stored(data)
    for axis, new in zip(plane_axes(data, decoding), size) if size else ():
        # Take the nearest pixel and do not interpolate, because the values may be classes.
        pixels = pixels.take((2 * np.arange(new) + 1) * pixels.shape[axis] // (2 * new), axis)
    return pixels


def axes(data: bytes) -> int:
    """The number of axes of a TIFF's stored values. Any other format has at most four."""
    return len(tiff.read_header(data).shape) if is_tiff(data) else 4


def is_garbled_by_pillow(data: bytes) -> bool:
    """Whether Pillow misreads a TIFF. It swaps the bytes of some twice, and finds only the first plane of others."""
    if not is_tiff(data):
        return False
    try:
        stored, given = _tiff(data), pillow.pixels(data)
    except (NotRead, tiff.LacksCodec):
        return False
    # The values are compared in sorted order, because Pillow may have turned the image.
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
    channels, bits = pillow.channels(data), _bits(data)  # opening the image also checks the limit on pixels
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
        # LZW is so common that it should work without the extra, and Pillow can decode it.
        if lacking.pillow_agrees:
            with suppress(ValueError):
                return pillow.pixels(data).reshape(tiff.read_header(data).shape)
        raise


def _through_imagecodecs(data: bytes, is_png: bool) -> Array:
    """Decode what Pillow would change: it keeps only 8 bits of colour channels, and rescales a JPEG 2000's values."""
    with needs_extra("tiff"):
        import imagecodecs
    try:
        return np.asarray(imagecodecs.png_decode(data) if is_png else imagecodecs.jpeg2k_decode(data))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"the image is damaged ({error})") from None
