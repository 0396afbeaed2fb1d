"""Finds the chunks of a dataset that were never written.

HDF5 silently returns a fill value for them, so ingest checks.
"""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np

from zarrloader.sources.hdf5.booleans import is_one_bit
from zarrloader.sources.hdf5.chunks import chunk_grid, lists_chunks_rightly
from zarrloader.sources.hdf5.dataset import Hdf5Dataset
from zarrloader.sources.protocol import Data, Unwritten


def find_unwritten(dataset: Any, settings: Any, data: Data) -> Unwritten | None:
    """Say how much of a low-level dataset was never written, if any.

    ``data`` is what ``describe`` made of the dataset.
    """
    has_table = isinstance(data, Hdf5Dataset) and not data.holds_lock  # only a complete dataset gets one
    if has_table or not math.prod(data.shape):
        return None
    if settings.get_layout() != h5py.h5d.CHUNKED:
        return None if dataset.get_storage_size() else _unwritten(dataset, settings, "its values", 0)
    chunk_shape = settings.get_chunk()
    grid = chunk_grid(dataset.shape, chunk_shape)
    count, written = math.prod(grid), dataset.get_num_chunks()
    if written >= count:
        return None
    bands, rest = divmod(written, math.prod(grid[1:]))
    rows = bands * chunk_shape[0]
    only_the_end = not rest and _all_chunks_begin_before(dataset, rows)
    return _unwritten(dataset, settings, f"{count - written:,} of its {count:,} chunks", rows if only_the_end else None)


def _all_chunks_begin_before(dataset: Any, row: int) -> bool:
    if not lists_chunks_rightly(dataset):
        return False
    return not dataset.chunk_iter(lambda chunk: chunk.chunk_offset[0] >= row or None)  # returning None continues


def _unwritten(dataset: Any, settings: Any, how_much: str, rows: int | None) -> Unwritten:
    if dataset.dtype.kind not in "biufc":
        return Unwritten(how_much, "empty values", None)
    if settings.fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return Unwritten(how_much, "0", rows if dataset.shape else None)
    if is_one_bit(dataset.get_type()):
        return Unwritten(how_much, "its default", None)  # h5py cannot convert that fill value
    fill = np.zeros(1, dataset.dtype)
    settings.get_fill_value(fill)
    return Unwritten(how_much, str(fill[0]), None)  # a writer that chose a fill value expects it to be read
