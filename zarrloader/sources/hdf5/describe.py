"""Chooses the cheapest way to read an HDF5 dataset. Every format that is built on HDF5 gets its arrays from here.

h5py holds a global lock, and each call costs tens of microseconds. So h5py is only asked where the values lie, and they
are read and inflated without it wherever their layout allows.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import h5py

from zarrloader.arrays import DType
from zarrloader.sources.dense import InMemory, Stored
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.booleans import dtype_of, is_one_bit, read_values
from zarrloader.sources.hdf5.chunks import Chunking, missing_filter, read_chunking
from zarrloader.sources.hdf5.dataset import Hdf5Dataset, ObjectPath
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnreadableArray
from zarrloader.sources.protocol import MOST_AXES, Data
from zarrloader.sources.values import as_field_dtype, as_field_values, byte_count

#: Values of up to this size are read with the header, because a description of them would be no smaller.
_INLINE_BYTES = 256
#: No filter compresses data by more than this. A dataset that claims more was declared and never written.
_MOST_RATIO = 20_000
#: Up to this size, a dataset that holds only its fill value is accepted, because it cannot fill a disk.
_MOST_UNWRITTEN_BYTES = 256 << 20


def describe(
    file: OpenSource, dataset: Any, place: ObjectPath, reverse: bool = False, dtype: DType | None = None
) -> Data | str:
    """Describe one of h5py's low-level datasets as ``Data``, or return a text that says why it cannot be read.

    ``reverse`` puts the axes in MATLAB's order, and ``dtype`` overrides the type that the values are converted to.
    """
    hdf5_type = dataset.get_type()
    settings = dataset.get_create_plist()
    layout = settings.get_layout()
    if layout == h5py.h5d.VIRTUAL or settings.get_external_count():
        return StoppingReason("it keeps its values in other files, which are not followed here. Ingest those files")
    shape = dataset.shape
    if shape is None or len(shape) > MOST_AXES:
        return "it is empty"
    try:
        stored = dtype_of(hdf5_type)
    except (TypeError, ValueError):
        return "NumPy has no type for it"
    element: tuple[int, ...] = ()
    while stored.subdtype:  # each element is an array, whose axes follow the dataset's
        stored, inner = stored.subdtype
        hdf5_type, element = hdf5_type.get_super(), element + inner
    shape += element
    if not _holds_values(stored):
        return "it holds references or values of varying length"
    if dtype is None:
        dtype = as_field_dtype(stored)

    size = byte_count(shape, stored)
    held = dataset.get_storage_size()
    if size > max(_MOST_UNWRITTEN_BYTES, _MOST_RATIO * min(held, file.size)):
        return StoppingReason(
            f"it claims {size:,} bytes and the file holds {held:,} for it, so most were never written"
        )
    if layout == h5py.h5d.CHUNKED and (name := missing_filter(dataset, settings)):
        cause = (
            f"{place[0]} needs the HDF5 filter {name}, which is not installed. Point HDF5_PLUGIN_PATH at the filter's "
            "plugin, or run `h5repack -f GZIP=4` where it is installed"
        )
        return UnreadableArray(shape[::-1] if reverse else shape, dtype, cause)

    if size <= _INLINE_BYTES or layout == h5py.h5d.COMPACT:
        values = as_field_values(read_values(h5py.Dataset(dataset)), dtype)
        return InMemory(values.transpose() if reverse else values)
    raw = is_as_in_numpy(hdf5_type, stored)
    if raw and layout == h5py.h5d.CONTIGUOUS and held == size:
        offset = dataset.get_offset()
        file.require_size(offset + size)
        return Stored(file.whole, offset, shape[::-1] if reverse else shape, stored, fortran=reverse, dtype=dtype)
    chunking = None
    if layout == h5py.h5d.CHUNKED and element:
        chunking = Chunking(settings.get_chunk() + element)
    elif layout == h5py.h5d.CHUNKED:
        chunking = read_chunking(file, dataset, settings, shape, raw)
    return Hdf5Dataset(place, shape, stored, dtype, reverse, held / size, chunking)


def _holds_values(stored: DType) -> bool:
    """Whether a type is a number or a text, or a record of those."""
    member_types = [stored[name].base for name in stored.names or ()]
    return all(_is_value(dtype) for dtype in (*member_types, stored))


def _is_value(dtype: DType) -> bool:
    return dtype.kind != "O" or h5py.check_string_dtype(dtype) is not None


def is_as_in_numpy(hdf5_type: Any, stored: DType) -> bool:
    """Whether the bytes in the file are exactly NumPy's numbers, without odd precision or padding."""
    return stored.kind in "biufc" and (hdf5_type.equal(_standard_type(stored)) or is_one_bit(hdf5_type))


@cache
def _standard_type(stored: DType) -> Any:
    return h5py.h5t.py_create(stored, logical=True)
