"""Samples from data that is stored the other way round, in one pass and within a memory budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType, as_bytes, offsets_of, spans
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import RowReader, Samples
from zarrloader.sources.values import byte_count
from zarrloader.store.codecs import LZ4, decompress

#: Part of a sample-major array: where it goes, and its values.
Tile = tuple[tuple[slice, ...], Array]
#: Part of a sparse matrix: rows, columns and values.
Entries = tuple[Array, Array, Array]


def banded(load: Callable[[int, int], Samples], band_of: Callable[[int], tuple[int, int]]) -> RowReader:
    """A reader that loads the whole band around a sample, and keeps it until another is needed."""
    held: list[Any] = [0, 0, None]

    def read(start: int, stop: int) -> Samples:
        if not held[0] <= start < held[1]:
            held[:] = *band_of(start), None
            held[2] = load(held[0], held[1])
        return held[2][start - held[0] : stop - held[0]]

    return read


def even_bands(step: int, count: int) -> Callable[[int], tuple[int, int]]:
    return lambda row: (row // step * step, min(count, (row // step + 1) * step))


def from_tiles(
    file: OpenSource, tiles: Callable[[], Iterable[Tile]], shape: tuple[int, ...], dtype: DType
) -> RowReader:
    """Rows of an array that can only be read as tiles, each of which spans many rows."""
    step = max(1, file.budget // max(1, byte_count(shape[1:], dtype)))

    def collect(start: int, stop: int) -> Array:
        out = np.empty((stop - start, *shape[1:]), dtype)
        for (rows, *rest), values in tiles():
            low, high = max(start, rows.start), min(stop, rows.stop)
            if low < high:
                out[(slice(low - start, high - start), *rest)] = values[low - rows.start : high - rows.start]
        return out

    if file.glance:
        return collect
    if step >= shape[0] or dtype.hasobject:
        return banded(collect, even_bands(step, shape[0]))

    spill = file.spill()
    pieces: dict[int, list[tuple[tuple[slice, ...], int, int]]] = {}
    for (rows, *rest), values in tiles():
        for low, high in spans(rows.start, rows.stop, step):
            # Compressed, because a mostly-zero matrix would otherwise fill the disk.
            data = LZ4.encode(as_bytes(values[low - rows.start : high - rows.start]), min(dtype.itemsize, 16))
            box = (slice(low % step, low % step + high - low), *rest)
            pieces.setdefault(low // step, []).append((box, spill.put(data), len(data)))

    def load(start: int, stop: int) -> Array:
        out = np.empty((stop - start, *shape[1:]), dtype)
        for box, offset, size in pieces[start // step]:
            out[box] = np.frombuffer(decompress(spill.get(offset, size)), dtype).reshape(out[box].shape)
        return out

    return banded(load, even_bands(step, shape[0]))


def from_entries(
    file: OpenSource, portions: Iterator[Entries], count: int, build: Callable[[Array, Array, Array], Samples]
) -> RowReader:
    """Rows of a sparse matrix whose entries come in any order. ``build`` takes data, indices and indptr."""
    spill, runs = file.spill(), []
    totals = np.zeros(count, np.int64)
    for rows, columns, values in portions:
        order = np.argsort(rows.astype(np.min_scalar_type(count)), kind="stable")
        record = np.dtype([("row", np.min_scalar_type(count)), ("column", np.int32), ("value", values.dtype)])
        run = np.empty(len(rows), record)
        run["row"], run["column"], run["value"] = rows[order], columns[order], values[order]
        totals += np.bincount(rows, minlength=count)
        runs.append((spill.put(as_bytes(run)), len(run)))
    offsets, most = offsets_of(totals), max(1, file.budget // 48)

    def entries(start: int, first: int, stop: int) -> Array:
        return np.frombuffer(spill.get(start + first * record.itemsize, (stop - first) * record.itemsize), record)

    def first_from(start: int, size: int, row: int) -> int:
        low, high = 0, size
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if entries(start, middle, middle + 1)["row"][0] < row else (low, middle)
        return low

    def load(low: int, high: int) -> Samples:
        found = np.concatenate(
            [entries(start, first_from(start, size, low), first_from(start, size, high)) for start, size in runs]
        )
        order = np.argsort(found["row"], kind="stable")
        return build(found["value"][order], found["column"][order], offsets[low : high + 1] - offsets[low])

    def band_of(row: int) -> tuple[int, int]:
        return row, max(row + 1, int(np.searchsorted(offsets, offsets[row] + most, side="right")) - 1)

    return banded(load, band_of)
