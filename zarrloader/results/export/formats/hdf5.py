"""What the exports to ``.h5ad`` and ``.nc`` share, both being HDF5 files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import h5py

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.storage.marks import BLANK_MARK

STRING = h5py.string_dtype()


def _group_settings(kind: Any, track_order: bool) -> Any:
    """Settings without time stamps, so that an export always has the same bytes. Only h5py's low level offers that."""
    settings = h5py.h5p.create(kind)
    settings.set_obj_track_times(False)
    if track_order:
        order = h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED
        settings.set_link_creation_order(order)
        settings.set_attr_creation_order(order)
    return settings


def new_group(parent: Any, name: str, track_order: bool) -> Any:
    h5py.h5g.create(parent.id, name.encode(), gcpl=_group_settings(h5py.h5p.GROUP_CREATE, track_order))
    return parent[name]


@contextmanager
def new_file(file: IO[bytes], track_order: bool = False) -> Iterator[Any]:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, file)
    settings = _group_settings(h5py.h5p.FILE_CREATE, track_order)
    with h5py.File(h5py.h5f.create(repr(file).encode(errors="replace"), fcpl=settings, fapl=access)) as root:
        yield root
    # The mark goes after the end that the superblock declares, where readers never look. Inside the file, one of HDF5's
    # checksums would cover it, and completing the mark would break that.
    file.seek(0, os.SEEK_END)
    file.write(BLANK_MARK)


def write_dataset(
    group: Any, name: str, shape: tuple[int, ...], dtype: DType, portions: Iterable[Array], **options: Any
) -> Any:
    dataset, start = group.create_dataset(name, shape, STRING if dtype == TEXT else dtype, **options), 0
    for values in portions:
        if not shape:
            dataset[()] = values[()]
        elif values.size:
            dataset[start : start + len(values)] = values
            start += len(values)
    return dataset
