"""Reads the booleans that PyTables writes since version 3.12.

They are bit fields of one bit, which h5py cannot convert.

Such a bit field may be the type of a dataset or an attribute, or may lie inside an array type or a record.
"""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np
from h5py import h5t

from zarrloader.arrays import DType

#: h5py has no call for a bit field's offset and precision, but they are the last bytes of the encoded type.
_ONLY_THE_LOWEST_BIT = b"\x00\x00\x01\x00"


def is_one_bit(hdf5_type: Any) -> bool:
    is_a_byte_of_bits = hdf5_type.get_class() == h5t.BITFIELD and hdf5_type.get_size() == 1
    return is_a_byte_of_bits and hdf5_type.encode().endswith(_ONLY_THE_LOWEST_BIT)


def _parts(hdf5_type: Any) -> list[Any]:
    """The types of a record's members, or the type of an array type's elements."""
    if hdf5_type.get_class() == h5t.COMPOUND:
        return [hdf5_type.get_member_type(number) for number in range(hdf5_type.get_nmembers())]
    return [hdf5_type.get_super()] if hdf5_type.get_class() == h5t.ARRAY else []


def has_one_bit(hdf5_type: Any) -> bool:
    return is_one_bit(hdf5_type) or any(map(has_one_bit, _parts(hdf5_type)))


def dtype_of(hdf5_type: Any) -> DType:
    """The NumPy type that h5py gives, except that each single bit becomes ``bool``."""
    dtype: DType = hdf5_type.dtype
    if not has_one_bit(hdf5_type):
        return dtype
    parts = [dtype_of(part) for part in _parts(hdf5_type)]
    if dtype.names and dtype.fields:
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype({"names": dtype.names, "formats": parts, "offsets": offsets, "itemsize": dtype.itemsize})
    return np.dtype((parts[0], dtype.shape)) if parts else np.dtype(bool)


def type_in_memory(hdf5_type: Any) -> Any:
    """The type that makes HDF5 fill an array of ``dtype_of(hdf5_type)``."""
    if not has_one_bit(hdf5_type):
        return h5t.py_create(hdf5_type.dtype)
    parts = [type_in_memory(part) for part in _parts(hdf5_type)]
    if hdf5_type.get_class() == h5t.COMPOUND:
        dtype = hdf5_type.dtype
        record = h5t.create(h5t.COMPOUND, dtype.itemsize)
        for number, (name, part) in enumerate(zip(dtype.names, parts)):
            record.insert(hdf5_type.get_member_name(number), dtype.fields[name][1], part)
        return record
    return h5t.array_create(parts[0], hdf5_type.get_array_dims()) if parts else hdf5_type


def read_values(dataset: Any, box: tuple[slice, ...] = ()) -> Any:
    """Do what ``dataset[box]`` does for an ``h5py.Dataset``, also with such booleans. The slices have no step."""
    hdf5_type = dataset.id.get_type()
    if not has_one_bit(hdf5_type):
        return np.asarray(dataset[(*box, ...)])
    whole = [slice(None)] * (dataset.ndim - len(box))
    ranges = [range(length)[part] for length, part in zip(dataset.shape, (*box, *whole))]
    shape = tuple(map(len, ranges))
    values = np.zeros(shape, dtype_of(hdf5_type))
    if values.size:
        in_file = dataset.id.get_space()
        if shape:
            in_file.select_hyperslab(tuple(part.start for part in ranges), shape)
        dataset.id.read(h5py.h5s.create_simple(shape), in_file, values, type_in_memory(hdf5_type))
    return values
