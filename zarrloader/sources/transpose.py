"""Reads samples from an array that the file stores in another order, within a memory budget.

Samples are served from a band, which is a range of consecutive samples that a reader holds in memory. If every read of
the file touches many bands, the file is read once, and each band's values wait in a temporary file. ``rows_from_boxes``
does that for dense arrays, and ``rows_from_entries`` for sparse ones.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType, as_bytes, offsets_of, spans, whole_box
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import RowReader, SampleValues
from zarrloader.sources.values import byte_count
from zarrloader.storage.spill import Spill
from zarrloader.store.chunked import cut_box
from zarrloader.store.codecs import LZ4, decompress

#: A box of the array whose first axis runs over samples, and the values in that box.
FilledBox = tuple[Box, Array]
#: Some entries of a sparse matrix: their rows, columns and values.
Entries = tuple[Array, Array, Array]

#: If a band is larger than this, starting in its middle wastes too much, so the array does not count as randomly
#: accessible.
RANDOM_BAND_BYTES = 32 << 20

#: Memory for one entry of a sparse matrix while it is sorted: its row, column and value, their order, and copies.
_ENTRY_BYTES = 48
#: The size of the widest number. The codec shuffles the bytes of wider items, such as records, as if they had this
#: size.
_MOST_SHUFFLED_BYTES = 16


def entries_in_budget(file: OpenSource) -> int:
    """How many entries of a sparse matrix a reader may hold at once."""
    return max(1, file.budget // _ENTRY_BYTES)


def band_reader(load: Callable[[int, int], SampleValues], band_of: Callable[[int], tuple[int, int]]) -> RowReader:
    """Make a reader that loads the whole band around a sample, and keeps it until another band is needed.

    ``band_of`` gives the range of the band that holds a sample, and ``load`` reads such a range.
    """
    low = high = 0
    band: Any = None

    def read(start: int, stop: int) -> SampleValues:
        nonlocal low, high, band
        if not low <= start < high:
            low, high = band_of(start)
            band = None  # freed before the next is allocated
            band = load(low, high)
        return band[start - low : stop - low]

    return read


def even_bands(step: int, count: int) -> Callable[[int], tuple[int, int]]:
    """Make the ``band_of`` function for ``count`` samples in bands of ``step``."""

    def band_of(row: int) -> tuple[int, int]:
        start = row // step * step
        return start, min(count, start + step)

    return band_of


def boxes_of_whole_chunks(
    read_box: Callable[[Box], Array], shape: tuple[int, ...], chunk: tuple[int, ...], dtype: DType, axis: int, size: int
) -> Iterator[FilledBox]:
    """Yield all of a chunked array in boxes of about ``size`` bytes, each with ``axis`` moved to the front."""
    for box in cut_box(whole_box(shape), chunk, size // byte_count((), dtype)):
        yield (box[axis], *box[:axis], *box[axis + 1 :]), np.moveaxis(read_box(box), axis, 0)


def rows_from_boxes(
    file: OpenSource,
    filled_boxes: Callable[[], Iterable[FilledBox]],
    shape: tuple[int, ...],
    dtype: DType,
    spill: Callable[[], Spill] | None = None,
) -> RowReader:
    """Make a reader of the rows of an array that can only be read in boxes, each of which spans many rows.

    ``filled_boxes`` starts a pass over the array. ``spill`` returns the temporary file, if several arrays share one.
    """
    band_rows = max(1, file.budget // max(1, byte_count(shape[1:], dtype)))
    bands = even_bands(band_rows, shape[0])

    def collect(start: int, stop: int) -> Array:
        """Gather some rows, at the cost of a pass over the whole array."""
        out = np.empty((stop - start, *shape[1:]), dtype)
        for (rows, *rest), values in filled_boxes():
            low, high = max(start, rows.start), min(stop, rows.stop)
            if low < high:
                box = (slice(low - start, high - start), *rest)
                out[box] = values[low - rows.start : high - rows.start]
        return out

    if file.is_preview:
        return collect
    fits_in_memory = band_rows >= shape[0]
    if fits_in_memory or dtype.hasobject:  # Python objects cannot be written to a temporary file
        return band_reader(collect, bands)
    spilled = _SpilledBands((spill or file.spill)(), shape[1:], dtype, band_rows)
    for filled_box in filled_boxes():
        spilled.add(filled_box)
    return band_reader(spilled.load_band, bands)


class _SpilledBox(NamedTuple):
    """The part of a box that lies in one band: its position in the band, and its bytes in the temporary file."""

    box: Box
    offset: int
    size: int


class _SpilledBands:
    """Cuts boxes at the edges of bands, and keeps the parts in a temporary file until their band is read."""

    def __init__(self, spill: Spill, sample_shape: tuple[int, ...], dtype: DType, band_rows: int) -> None:
        self._spill = spill
        self._sample_shape = sample_shape
        self._dtype = dtype
        self._band_rows = band_rows
        self._boxes_by_band: dict[int, list[_SpilledBox]] = {}

    def add(self, filled_box: FilledBox) -> None:
        (rows, *rest), values = filled_box
        for low, high in spans(rows.start, rows.stop, self._band_rows):
            raw = as_bytes(values[low - rows.start : high - rows.start])
            # Compressed, because a mostly-zero matrix would otherwise fill the disk.
            data = LZ4.encode(raw, min(self._dtype.itemsize, _MOST_SHUFFLED_BYTES))
            band, first = divmod(low, self._band_rows)
            box = (slice(first, first + high - low), *rest)
            self._boxes_by_band.setdefault(band, []).append(_SpilledBox(box, self._spill.put(data), len(data)))

    def load_band(self, start: int, stop: int) -> Array:
        out = np.empty((stop - start, *self._sample_shape), self._dtype)
        for spilled in self._boxes_by_band[start // self._band_rows]:
            raw = decompress(self._spill.get(spilled.offset, spilled.size))
            out[spilled.box] = np.frombuffer(raw, self._dtype).reshape(out[spilled.box].shape)
        return out


def rows_from_entries(
    file: OpenSource, portions: Iterator[Entries], count: int, build: Callable[[Array, Array, Array], SampleValues]
) -> RowReader:
    """Make a reader of the ``count`` rows of a sparse matrix whose entries come in any order.

    This is an external sort. Each portion of the entries is sorted and written to a temporary file, and a band takes
    its rows from every portion. ``build`` makes the rows from data, indices and indptr.
    """
    spill = file.spill()
    runs = []
    row_lengths = np.zeros(count, np.int64)
    for rows, columns, values in portions:
        runs.append(_SortedRun(spill, (rows, columns, values), count))
        row_lengths += np.bincount(rows, minlength=count)
    indptr = offsets_of(row_lengths)
    most_entries = entries_in_budget(file)

    def load(low: int, high: int) -> SampleValues:
        found = np.concatenate([run.entries_of_rows(low, high) for run in runs])
        order = np.argsort(found["row"], kind="stable")
        return build(found["value"][order], found["column"][order], indptr[low : high + 1] - indptr[low])

    def band_of(row: int) -> tuple[int, int]:
        stop = int(np.searchsorted(indptr, indptr[row] + most_entries, side="right")) - 1
        return row, max(row + 1, stop)

    return band_reader(load, band_of)


class _SortedRun:
    """A portion of a sparse matrix's entries, sorted by row and kept on a disk."""

    def __init__(self, spill: Spill, entries: Entries, row_count: int) -> None:
        rows, columns, values = entries
        # NumPy sorts narrow integers by radix, which is much faster.
        row_type = np.min_scalar_type(row_count)
        order = np.argsort(rows.astype(row_type), kind="stable")
        self._record = np.dtype([("row", row_type), ("column", np.int32), ("value", values.dtype)])
        run = np.empty(len(rows), self._record)
        run["row"] = rows[order]
        run["column"] = columns[order]
        run["value"] = values[order]
        self._spill = spill
        self._offset = spill.put(as_bytes(run))
        self._length = len(run)

    def entries_of_rows(self, low: int, high: int) -> Array:
        start = bisect_left(range(self._length), low, key=self._row_at)
        stop = bisect_left(range(self._length), high, key=self._row_at)
        return self._entries(start, stop)

    def _row_at(self, index: int) -> int:
        return int(self._entries(index, index + 1)["row"][0])

    def _entries(self, start: int, stop: int) -> Array:
        size = self._record.itemsize
        data = self._spill.get(self._offset + start * size, (stop - start) * size)
        return np.frombuffer(data, self._record)
