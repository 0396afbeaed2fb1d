"""Values as files hold them, to values as fields hold them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array


def plain_dtype(stored: DType) -> DType:
    """Native byte order, and one type for all text. Records stay as they are until a member is picked."""
    if stored.names:
        return stored
    return TEXT if stored.kind in "SUO" else np.dtype(stored.str).newbyteorder("=")


def plain(values: Array, dtype: DType) -> Array:
    if dtype == TEXT:
        if values.dtype.kind == "U" and values.size and values.itemsize:
            codes = np.ascontiguousarray(values).reshape(-1).view(f"{values.dtype.byteorder}u4")
            if codes.max() > 0x10FFFF:
                raise ValueError("a text is not Unicode")
        return text_array([_text(value) for value in values.reshape(-1).tolist()]).reshape(values.shape)
    if dtype.kind == "b":  # a file may hold any non-zero byte for true
        return (values.view(np.uint8) if values.dtype.kind == "b" else values) != 0
    return values.astype(dtype, copy=False)


def _text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace").rstrip("\0")
    text = str(value).rstrip("\0")
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def unusable(dtype: DType) -> str | None:
    """Why an array of this kind cannot be a field, if it cannot."""
    if dtype.kind == "V":
        return "it holds raw or nested records"
    if dtype.kind in "fc" and dtype.itemsize > (8 if dtype.kind == "f" else 16):
        return "Zarr has no extended-precision type"
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        return "its times have no unit"
    return None


def byte_count(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * (max(dtype.itemsize, 64) if dtype.hasobject else dtype.itemsize)
