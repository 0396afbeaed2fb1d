"""Converts values from the types that files store to the types that fields have.

A field's numbers have the native byte order, and its texts are Python strings in an array of objects.
"""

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
    """The field type for a stored type. A type of records stays as it is, because its members are picked later."""
    if stored.names:
        return stored
    if stored.kind in "SUO":
        return TEXT
    return np.dtype(stored.str).newbyteorder("=")


def padded_width(stored: DType) -> int:
    """The bytes of each text in a fixed-width string type, or 0 for any other type."""
    return stored.itemsize if stored.kind in "SU" else 0


def as_field_values(values: Array, dtype: DType) -> Array:
    """Convert stored values to ``dtype``, which ``as_field_dtype`` or the format has chosen for them."""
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
    """NumPy accepts any four bytes as a character, but Python would fail on one that is out of range."""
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
    """Say why an array of this type cannot be a field, or return None if it can."""
    if dtype.kind == "V":
        return "it holds raw or nested records"
    if dtype.kind in _MOST_ITEMSIZE and dtype.itemsize > _MOST_ITEMSIZE[dtype.kind]:
        return "Zarr has no extended-precision type"
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        return "its times have no unit"
    return None


def byte_count(shape: tuple[int, ...], dtype: DType) -> int:
    """The memory that an array takes. For text this is an estimate."""
    itemsize = max(dtype.itemsize, TEXT_BYTES) if dtype.hasobject else dtype.itemsize
    return math.prod(shape) * itemsize


def reverse_sample_axes(samples: Array) -> Array:
    """Turn each sample from column-major to row-major order. The sample axis stays first."""
    return samples.transpose(0, *range(samples.ndim - 1, 0, -1))
