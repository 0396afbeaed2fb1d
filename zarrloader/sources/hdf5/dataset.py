"""Reads an HDF5 dataset that is chunked, or whose bytes only HDF5 can interpret. Simpler datasets are ``Stored``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, Box, DType
from zarrloader.sources.boxes import BoxAccess, BoxReadable, BoxReader, smallest_useful_box
from zarrloader.sources.dense import InMemory
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.booleans import read_values
from zarrloader.sources.hdf5.chunks import ChunkDecoder, Chunking, read_stored_chunk
from zarrloader.sources.hdf5.handles import root_group
from zarrloader.sources.hdf5.strings import BINARY, any_is_binary
from zarrloader.sources.protocol import Access, RowReader
from zarrloader.sources.transpose import (
    RANDOM_BAND_BYTES,
    band_reader,
    boxes_of_whole_chunks,
    even_bands,
    rows_from_boxes,
)
from zarrloader.sources.values import as_field_values, byte_count, padded_width, reverse_sample_axes

#: The way to a dataset. It begins with a path. For an item of a MATLAB cell, the index of a reference in that dataset
#: follows, and so on for nested cells.
ObjectPath = tuple[str | int, ...]

#: Small bands (see ``transpose``) are read together up to this size, to spread the cost of a call over many rows.
_BAND_BYTES = 4 << 20


class _ThinnestBand(NamedTuple):
    """The fewest consecutive samples that can be read without wasting any decoding."""

    axis: int  # as HDF5 counts it
    rows: int
    size: int  # in bytes


class Hdf5Dataset(BoxReadable):
    """A dataset that is read by chunks or through h5py. With ``reverse``, it has its axes in MATLAB's order."""

    def __init__(
        self,
        place: ObjectPath,
        hdf5_shape: tuple[int, ...],
        stored: DType,
        dtype: DType,
        reverse: bool,
        share: float,
        chunking: Chunking | None,
    ) -> None:
        self.place = place
        self.hdf5_shape = hdf5_shape
        self.shape = hdf5_shape[::-1] if reverse else hdf5_shape
        self.stored = stored
        self.dtype = dtype
        self.reverse = reverse
        self.chunking = chunking
        self._share = share

    @property
    def holds_lock(self) -> bool:
        return self.chunking is None or self.chunking.table is None

    @property
    def text_width(self) -> int:
        return padded_width(self.stored)

    def stored_fraction(self) -> float:
        return min(1.0, self._share)

    def boxes(self) -> BoxAccess:
        chunk = self.chunking.shape if self.chunking else smallest_useful_box(self.hdf5_shape, self.stored)
        return BoxAccess(self.hdf5_shape, chunk, self.stored, self._box_reader, self.reverse)

    def _thinnest_band(self, axis: int) -> _ThinnestBand:
        if self.reverse:
            axis = len(self.shape) - 1 - axis
        length = self.hdf5_shape[axis]
        if self.chunking:
            rows = min(self.chunking.shape[axis], length)
        elif axis == 0:
            rows = 1
        else:
            rows = length  # each sample is spread over the whole dataset
        return _ThinnestBand(axis, rows, rows * byte_count(self.hdf5_shape, self.stored) // length)

    def access(self, axis: int, remote: bool) -> Access:
        if not self.shape:
            return Access.RANDOM
        band = self._thinnest_band(axis)
        scattered_in_bucket = remote and band.axis > 0
        if band.size > RANDOM_BAND_BYTES or scattered_in_bucket:
            return Access.WHOLE
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if not self.shape:
            value = read_values(self._open(file))
            return InMemory(as_field_values(value, self.dtype)).reader(file, 0)
        read_stored = self._stored_reader(file, self._thinnest_band(axis))

        def read(start: int, stop: int) -> Array:
            values = read_stored(start, stop)
            if self.dtype == TEXT and any_is_binary(values):
                raise file.unread(f"{self.place[0]} is not text: {BINARY}. Choose other variables with --field")
            if self.reverse:
                values = reverse_sample_axes(values)
            return as_field_values(values, self.dtype)

        return read

    def _stored_reader(self, file: OpenSource, band: _ThinnestBand) -> Callable[[int, int], Any]:
        """Make a reader of samples in the stored type. The axes of a sample are in HDF5's order."""
        axis = band.axis
        # Along a later axis, each band takes a little from all over the file, which is too much for the page cache.
        if axis > 0 and file.size > file.budget // 4:
            file.download()
        read_box = self._box_reader(file)
        count = self.hdf5_shape[axis]

        too_large = band.size > max(file.budget, RANDOM_BAND_BYTES)
        divisible = byte_count(self._smallest_box(), self.stored) < band.size
        if too_large and divisible:
            shape = (count, *self.hdf5_shape[:axis], *self.hdf5_shape[axis + 1 :])
            # Decoding a box takes memory for its chunks, their joined bytes and the transposed copy.
            box_bytes = file.budget // 3
            filled_boxes = partial(
                boxes_of_whole_chunks, read_box, self.hdf5_shape, self._smallest_box(), self.stored, axis, box_bytes
            )
            return rows_from_boxes(file, filled_boxes, shape, self.stored)

        def load(start: int, stop: int) -> Array:
            box = [slice(0, length) for length in self.hdf5_shape]
            box[axis] = slice(start, stop)
            values = read_box(tuple(box))
            return np.moveaxis(values, axis, 0) if axis else values

        if self.stored.hasobject and axis == 0:
            return load  # chunks hold only references, and how much text a band has is unknown
        bands_at_once = max(1, min(_BAND_BYTES, file.budget) // band.size)
        return band_reader(load, even_bands(band.rows * bands_at_once, count))

    def _open(self, file: OpenSource) -> Any:
        root = root_group(file)
        found = root
        for step in self.place:
            if isinstance(step, str):
                found = found[step]
            else:
                reference = found[np.unravel_index(step, found.shape)]
                found = root[reference]
        return found

    def _box_reader(self, file: OpenSource) -> BoxReader:
        """Make a reader of boxes that begin at a chunk's corner. It uses h5py as little as the chunks allow."""
        name, chunking = str(self.place[0]), self.chunking
        if chunking and chunking.table is not None:
            table = chunking.table
            return ChunkDecoder(name, chunking, self.stored, lambda corner: (0, file.bytes(*table[corner]))).read
        dataset = self._open(file)
        if chunking is None or chunking.filters is None:
            # Where the elements are arrays, their axes come last, and HDF5 cannot cut them.
            rank = dataset.ndim
            return lambda box: read_values(dataset, box[:rank])[(..., *box[rank:])]
        decoder = ChunkDecoder(name, chunking, self.stored, partial(read_stored_chunk, dataset.id))

        def read(box: Box) -> Array:
            try:
                return decoder.read(box)
            except (RuntimeError, OSError):
                # A chunk that is unwritten, unfiltered or damaged, is left to HDF5 to fill or to refuse.
                return read_values(dataset, box)

        return read

    def _smallest_box(self) -> tuple[int, ...]:
        """The shape of a chunk, or of a single value if the dataset has no chunks."""
        return self.chunking.shape if self.chunking else (1,) * len(self.hdf5_shape)
