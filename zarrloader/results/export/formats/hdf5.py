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


@contextmanager
def new_file(file: IO[bytes], track_order: bool = False) -> Iterator[Any]:
    with h5py.File(file, "w", track_order=track_order) as root:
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
