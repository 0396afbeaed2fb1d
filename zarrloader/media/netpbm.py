"""Reads the stored numbers of PBM, PGM and PPM files. Pillow would scale them by their maximum, and invert a PBM's."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_SIZE = re.compile(rb"P([1-6])" + _GAP + rb"(\d{1,9})" + _GAP + rb"(\d{1,9})")
_MAXIMUM = re.compile(_GAP + rb"(\d{1,5})")
_END_OF_HEADER = re.compile(rb"(?:#[^\r\n]*+)?\s")
_COMMENT = re.compile(rb"#[^\r\n]*")


class NetpbmHeader(NamedTuple):
    shape: tuple[int, ...]
    #: The largest possible value. It is None for a PBM, which has one bit in each pixel.
    maximum: int | None
    is_text: bool
    #: The offset at which the values begin.
    start: int


def read_header(data: bytes) -> NetpbmHeader | None:
    """Parse the header, or return None if the data is not such a file."""
    if not (size := _SIZE.match(data)):
        return None
    kind, width, height = map(int, size.groups())
    last = size if kind in (1, 4) else _MAXIMUM.match(data, size.end())
    if not last or not (end := _END_OF_HEADER.match(data, last.end())):
        return None
    shape = (height, width, 3) if kind in (3, 6) else (height, width)
    return NetpbmHeader(shape, None if last is size else int(last[1]), kind <= 3, end.end())


def decode(data: bytes, header: NetpbmHeader) -> Array:
    shape, maximum, is_text, start = header
    dtype, count = np.dtype("u2" if maximum and maximum > 255 else "u1"), math.prod(shape)
    try:
        if is_text:
            text = _COMMENT.sub(b"", data[start:])
            numbers = text.split() if maximum else re.findall(rb"\S", text)  # a PBM needs no spaces
            return np.array(list(map(int, numbers[:count])), dtype).reshape(shape)
        if maximum is None:
            rows = np.frombuffer(data, dtype, shape[0] * -(-shape[1] // 8), start).reshape(shape[0], -1)
            return np.unpackbits(rows, axis=1, count=shape[1])
        return np.frombuffer(data, dtype.newbyteorder(">"), count, start).astype(dtype).reshape(shape)
    except (ValueError, OverflowError):
        raise ValueError("the image is damaged or cut short") from None
