"""Values as files hold them, to values as fields hold them."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, TEXT_BYTES, Array, DType, text_array

#: Below this, float64 holds every integer.
EXACT_INTEGERS = 2**53
#: The widest real and complex types that Zarr has.
_MOST_ITEMSIZE = {"f": 8, "c": 16}


def as_field_dtype(stored: DType) -> DType:
    """Native byte order, and one type for all text. Records stay as they are until a member is picked."""
    if stored.names:
        return stored
    if stored.kind in "SUO":
        return TEXT
    return np.dtype(stored.str).newbyteorder("=")


def padded_width(stored: DType) -> int:
    """The bytes of each text, in a type that pads all to one length. Otherwise 0."""
    return stored.itemsize if stored.kind in "SU" else 0


def as_field_values(values: Array, dtype: DType) -> Array:
    """Stored values in the type that ``as_field_dtype`` or the format chose for them."""
    if dtype.names:
        return values
    if dtype == TEXT:
        _check_unicode(values)
        texts = [_text(value) for value in values.reshape(-1).tolist()]
        return text_array(texts).reshape(values.shape)
    if dtype.kind == "b":
        # A file may hold any non-zero byte for true.
        numbers = values.view(np.uint8) if values.dtype.kind == "b" else values
        return numbers != 0
    return values.astype(dtype, copy=False)


def _check_unicode(values: Array) -> None:
    """NumPy takes any four bytes for a character, and Python does not."""
    if values.dtype.kind == "U" and values.size and values.itemsize:
        codes = np.ascontiguousarray(values).reshape(-1).view(f"{values.dtype.byteorder}u4")
        if codes.max() > sys.maxunicode:
            raise ValueError("a text is not Unicode")


def _text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace").rstrip("\0")
    text = str(value).rstrip("\0")
    if text.isascii():
        return text
    # A lone surrogate cannot be stored as UTF-8, so it is spelt out.
    return text.encode("utf-8", "backslashreplace").decode()


def why_unusable(dtype: DType) -> str | None:
    """Why an array of this kind cannot be a field, if it cannot."""
    if dtype.kind == "V":
        return "it holds raw or nested records"
    if dtype.kind in _MOST_ITEMSIZE and dtype.itemsize > _MOST_ITEMSIZE[dtype.kind]:
        return "Zarr has no extended-precision type"
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        return "its times have no unit"
    return None


def byte_count(shape: tuple[int, ...], dtype: DType) -> int:
    """What an array takes in memory. For text it is an estimate."""
    itemsize = max(dtype.itemsize, TEXT_BYTES) if dtype.hasobject else dtype.itemsize
    return math.prod(shape) * itemsize


def reverse_sample_axes(samples: Array) -> Array:
    """Turn each sample from column-major to row-major order. The sample axis stays first."""
    return samples.transpose(0, *range(samples.ndim - 1, 0, -1))
