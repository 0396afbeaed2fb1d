"""Opens an HDF5 file and reads attributes through h5py's low-level objects, which cost less than its usual ones."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and other filters)
import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.hdf5.booleans import dtype_of, type_in_memory
from zarrloader.sources.values import as_field_values

#: An attribute with more values is data rather than a setting, and is not read.
_MOST_ATTRIBUTE_VALUES = 1 << 20

_ACCESS = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
_ACCESS.set_fclose_degree(h5py.h5f.CLOSE_STRONG)  # closing the file closes every object in it
_ACCESS.set_file_locking(False, True)  # it is only read, and many network file systems have no locks


def open_root(file: OpenSource) -> Any:
    """The low-level id of the file. The file is opened once, and once more if it is downloaded later."""
    return file.shared(("hdf5", file.path), lambda: _open(file))


def root_group(file: OpenSource) -> Any:
    """The root as an ordinary ``h5py.Group``."""
    return file.shared(("group", file.path), lambda: h5py.Group(h5py.h5g.open(open_root(file), b"/")))


def _open(file: OpenSource) -> Any:
    if file.path is not None:
        try:
            root = h5py.h5f.open(os.fsencode(file.path), h5py.h5f.ACC_RDONLY, _ACCESS)
        except OSError:
            pass  # HDF5 refuses a path that this process has open with other settings, but not a file object
        else:
            file.cleanup.callback(root.close)
            return root
    return file.cleanup.enter_context(h5py.File(FileObject(file), "r")).id


def attribute(owner: Any, name: bytes) -> Any:
    """Read an attribute of a low-level object, and decode any text.

    The result is None if it is missing or too large.
    """
    values = _attribute_values(owner, name) if h5py.h5a.exists(owner, name) else None
    return values.item() if values is not None and values.size == 1 else values


def typed_attributes(owner: Any, unwanted: Collection[str]) -> dict[str, Any]:
    """Read all of an object's attributes but the unwanted ones. A single number keeps its NumPy type."""
    names: list[bytes] = []
    h5py.h5a.iterate(owner, names.append)
    found = {}
    for name in names:
        key = name.decode("utf-8", "replace")
        try:
            values = None if key in unwanted else _attribute_values(owner, name)
        except (TypeError, ValueError, OSError):  # NumPy has no type for it
            continue
        if values is not None:
            is_single = values.size == 1 and not isinstance(values.flat[0], np.ndarray)
            found[key] = values.flat[0] if is_single else values
    return found


def _attribute_values(owner: Any, name: bytes) -> Any:
    handle = h5py.h5a.open(owner, name)
    shape = handle.shape
    if shape is None or math.prod(shape) > _MOST_ATTRIBUTE_VALUES:
        return None
    hdf5_type = handle.get_type()
    values = np.empty(shape, dtype_of(hdf5_type))
    handle.read(values, type_in_memory(hdf5_type))
    return as_field_values(values, TEXT) if h5py.check_string_dtype(values.dtype) else values
