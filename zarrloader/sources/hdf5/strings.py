"""Tells whether an HDF5 dataset of strings holds text, or binary values such as digests and encoded images."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from zarrloader.arrays import Array
from zarrloader.sources.hdf5.booleans import read_values
from zarrloader.sources.values import byte_count

BINARY = "it holds bytes that are not UTF-8 text, which are read only from a plain list of such values"

#: At most this much of a dataset is examined while the header is read.
_MOST_SAMPLED_ROWS, _MOST_SAMPLED_BYTES = 64, 1 << 20
_MOST_VARYING_ROWS = 16
#: Control characters, apart from the tabs, line ends, form feeds and escapes that real texts have.
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_HIGH = re.compile(rb"[\x80-\xff]")
#: Strings with a larger share of control characters count as binary, even if they are valid UTF-8.
_MOST_CONTROL_SHARE = 1 / 8
#: Western text in a legacy encoding has a smaller share of non-ASCII bytes than this. It is kept as text, with those
#: bytes spelt out, as in ``caf\xe9``.
_MOST_HIGH_SHARE = 1 / 3


def first_rows(dataset: Any) -> Array:
    """Read the first few rows of an ``h5py.Dataset``.

    Unlike h5py, this keeps what follows a zero byte in padded strings.
    """
    dtype, shape = dataset.dtype, dataset.shape
    if not shape or not math.prod(shape):
        return read_values(dataset)
    most = _MOST_VARYING_ROWS if dtype.hasobject else _MOST_SAMPLED_ROWS
    rows = max(1, min(shape[0], most, _MOST_SAMPLED_BYTES // max(1, byte_count(shape[1:], dtype))))
    if dtype.kind != "S":
        return read_values(dataset, (slice(rows),))
    values = np.empty((rows, *shape[1:]), dtype)
    space = dataset.id.get_space()
    space.select_hyperslab((0,) * len(shape), values.shape)
    hdf5_type = dataset.id.get_type()
    dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, hdf5_type)
    if hdf5_type.get_strpad() != h5py.h5t.STR_NULLTERM:
        return values
    # C programs leave rubbish after the end of a text.
    return np.array([value.partition(b"\0")[0] or value for value in values.reshape(-1).tolist()], dtype)


def are_binary(values: Array) -> bool:
    """Whether some strings of a dataset, judged together, are binary values and not text."""
    strings = _strings(values)
    joined = b"".join(strings)
    controls = len(_CONTROL.findall(joined))
    if _are_utf8(strings):
        return controls > _MOST_CONTROL_SHARE * len(joined)
    spelt_out = {string.decode("utf-8", "backslashreplace") for string in strings}
    would_merge = len(spelt_out) < len(set(strings))
    return bool(controls) or would_merge or len(_HIGH.findall(joined)) > _MOST_HIGH_SHARE * len(joined)


def any_is_binary(values: Array) -> bool:
    """Whether any one string is clearly binary. Every read checks this, and it is cheap if all strings are UTF-8."""
    strings = _strings(values)
    if _are_utf8(strings):
        return False
    return any(_CONTROL.search(string) and not _are_utf8([string]) for string in strings)


def _strings(values: Array) -> list[bytes]:
    return [value for value in values.reshape(-1).tolist() if isinstance(value, bytes)]


def _are_utf8(strings: Sequence[bytes]) -> bool:
    try:
        b"\n".join(strings).decode()
    except UnicodeDecodeError:
        return False
    return True
