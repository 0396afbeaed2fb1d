"""Reads HDF5 datasets in which each element is an array of its own length, or the bytes of a file such as a JPEG."""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np

from zarrloader.arrays import Array
from zarrloader.media import SNIFFED_VALUES, content_of_column, images
from zarrloader.rows import Ragged
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.handles import root_group
from zarrloader.sources.protocol import MOST_SAMPLE_BYTES, Access, Data, RaggedElements, RowReader

_BYTE = np.dtype(np.uint8)
#: The mean length is estimated from this many evenly spaced rows.
_SAMPLED_PLACES = 16


def holds_arrays(dataset: Any) -> bool:
    """Whether each element of a dataset is a variable-length array of numbers, or opaque bytes."""
    kind = dataset.id.get_type().get_class()
    if kind == h5py.h5t.OPAQUE:
        return dataset.dtype.kind == "V"
    if kind != h5py.h5t.VLEN or dataset.id.get_type().get_super().get_class() == h5py.h5t.BITFIELD:
        return False  # h5py cannot read rows of bit fields, which is how PyTables keeps booleans
    base = h5py.check_vlen_dtype(dataset.dtype)
    # h5py gives the other byte order without swapping it.
    return isinstance(base, np.dtype) and base.kind in "biufc" and base.isnative


def is_a_list(dataset: Any) -> bool:
    """Whether a dataset is not empty, and has at most one axis that is longer than 1."""
    shape = dataset.shape
    return (
        shape is not None
        and 0 < math.prod(shape) == max(shape, default=1)
        and dataset.dtype.itemsize <= MOST_SAMPLE_BYTES
    )


class VariableLengthRows(Data):
    """Reads a dataset as ``Ragged`` rows. The dataset must pass ``is_a_list``, and hold arrays or binary strings."""

    def __init__(self, path: str, dataset: Any) -> None:
        self._path = path
        self.shape = dataset.shape
        base = h5py.check_vlen_dtype(dataset.dtype)
        is_numbers = isinstance(base, np.dtype)
        self.dtype = np.dtype(base.str) if is_numbers else _BYTE
        count = math.prod(self.shape)
        places = range(0, count, -(-count // _SAMPLED_PLACES))
        mean_values = sum(len(_read(dataset, row, row + 1)[0]) for row in places) / len(places)
        content = None
        if self.dtype == _BYTE:
            content = content_of_column(row.tobytes() for row in _read(dataset, 0, min(count, SNIFFED_VALUES)))
        self.elements = RaggedElements((None,), mean_values, None if is_numbers and content == "bytes" else content)

    @property
    def holds_lock(self) -> bool:
        return True

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        dataset = root_group(file)[self._path]
        return lambda start, stop: Ragged.of(_read(dataset, start, stop), self.dtype, axes=1)


def _read(dataset: Any, start: int, stop: int) -> list[Array]:
    shape = dataset.shape
    along = shape.index(max(shape)) if shape else 0
    first = tuple(start if axis == along else 0 for axis in range(len(shape)))
    counts = tuple(stop - start if axis == along else 1 for axis in range(len(shape)))
    space = dataset.id.get_space()
    if shape:
        space.select_hyperslab(first, counts)
    values = np.zeros(stop - start, dataset.dtype)
    # Read in the file's own type, because a conversion would end each fixed-width string at its first zero byte.
    in_memory = None if dataset.dtype.hasobject else dataset.id.get_type()
    dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, in_memory)
    if not dataset.dtype.hasobject:
        return [_without_padding(row) for row in values.view(_BYTE).reshape(len(values), -1)]
    return [np.frombuffer(value, _BYTE) if isinstance(value, bytes) else value for value in values]


def _without_padding(row: Array) -> Array:
    """Strip the zeros that pad a JPEG or a PNG, which never end in a zero.

    Other values may, so they keep their zeros.
    """
    data = row.tobytes()
    return row[: len(data.rstrip(b"\0"))] if data.startswith((images.JPEG_START, images.PNG_START)) else row
