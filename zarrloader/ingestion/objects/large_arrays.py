"""Streams large samples out of another library's array, such as a memory map or an array of h5py, Zarr or Dask."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from zarrloader.arrays import Array, Box, DType
from zarrloader.ingestion.objects.python_values import as_numpy, is_a
from zarrloader.rows import Streamed
from zarrloader.rows.streamed import is_large
from zarrloader.sources.values import as_field_dtype, as_field_values
from zarrloader.store.chunked import ChunkedArray


def is_plain_array(array: Any) -> bool:
    """Whether this is an array of numbers or times that has at least one axis and one value, and cannot be masked."""
    dtype, shape = getattr(array, "dtype", None), getattr(array, "shape", ())
    # Dask's _meta is an example of its chunks.
    may_be_masked = np.ma.isMaskedArray(getattr(array, "_meta", array)) or is_a(array, "netCDF4", "Variable")
    return (
        isinstance(dtype, np.dtype) and dtype.kind in "biufcmM" and len(shape) > 0 and all(shape) and not may_be_masked
    )


def has_large_samples(array: Any, axis: int | None) -> bool:
    """Whether an array's samples should be streamed. ``axis`` is 0, or None if the whole array is one sample."""
    if not is_plain_array(array) or not hasattr(array, "__array__"):  # which anndata's sparse arrays lack
        return False
    size = math.prod(array.shape if axis is None else array.shape[1:]) * array.dtype.itemsize
    if axis is None or not is_large(size):
        return is_large(size)
    # A chunk that spans several samples would be decoded once for each, so those samples must be larger for it to pay.
    return is_large(size / min(array.shape[0], _chunk_of(array)[0]))


def streamed_sample(array: Any, row: int | None) -> Streamed:
    """One of the array's samples, or the whole array if ``row`` is None."""
    is_fortran = isinstance(array, np.ndarray) and np.isfortran(array)
    lying, dtype = array.T if is_fortran else array, as_field_dtype(array.dtype)
    chunked = ChunkedArray(
        tuple(lying.shape), _chunk_of(lying), dtype, lambda box: _read(lying, box, dtype), is_fortran
    )
    if row is None:
        return Streamed.of_boxes(tuple(array.shape), dtype, chunked.runs)
    return Streamed.of_boxes(tuple(array.shape[1:]), dtype, lambda box: chunked.runs((slice(row, row + 1), *box)))


def _chunk_of(array: Any) -> tuple[int, ...]:
    """The shape of the array's largest chunk. Dask and xarray list the length of every chunk along each axis."""
    chunks = getattr(array, "chunks", None) or (1,) * len(array.shape)
    return tuple(max(along) if isinstance(along, tuple) else along for along in chunks)


def _read(array: Any, box: Box, dtype: DType) -> Array:
    values = as_field_values(np.asarray(as_numpy(array[box])), dtype)
    is_shared = isinstance(array, np.memmap) and array.mode in ("r", "r+", "w+")
    if is_shared and isinstance(mapped := _owner(array), mmap.mmap):
        # We release the pages that were read, which would count as this process's memory. The file keeps any changes.
        values = values.copy()
        mapped.madvise(mmap.MADV_DONTNEED)
    return values


def _owner(array: Any) -> Any:
    return _owner(array.base) if isinstance(array, np.ndarray) else array
