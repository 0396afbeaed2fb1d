"""The two-pass external shuffle: scatter rows to buckets, then put each bucket in order.

A row's destination follows from the seed alone, so neither the memory budget nor the number of
workers, which set the sizes of pieces and buckets, can change the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.ingestion.bridge import join_rows
from zarrloader.ingestion.feed import Feed, Slab
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.pieces import PIECES, damaged_piece, decode_frame, encode_frame
from zarrloader.rows import Csr
from zarrloader.sampling.keys import derive, scatter
from zarrloader.storage import Storage

_INT = np.dtype(np.int64)


@dataclass(frozen=True)
class Buckets:
    """Rows move within the runs between ``bounds``. Pieces and buckets are ``rows`` long."""

    seed: int
    bounds: tuple[int, ...]
    rows: int

    def destinations(self, start: int, stop: int) -> Array:
        rows, bounds = np.arange(start, stop), np.array(self.bounds)
        run = np.searchsorted(bounds, rows, side="right") - 1
        seed = derive("shuffle-1", self.seed, self.bounds[0])
        return bounds[run] + scatter(seed, rows - bounds[run], np.diff(bounds)[run], run)

    def number(self, row: int) -> int:
        return row // self.rows - self.bounds[0] // self.rows


@dataclass(frozen=True)
class ScatterTask:
    """Each piece is a table of offsets, then for each bucket its frames behind a table of their own."""

    storage: Storage
    feed: Feed
    buckets: Buckets
    units: list[tuple[int, int, str]]

    def __call__(self) -> None:
        slabs = self.feed.slabs(self.units[0][0], self.units[-1][1], self.buckets.rows)
        for start, stop, key in self.units:
            held, count = [], 0
            while count < stop - start:
                held.append(next(slabs))
                count += len(held[-1][self.feed.fields[0].name])
            rows = {field.name: join_rows([slab.pop(field.name) for slab in held]) for field in self.feed.fields}
            self._write(key, rows, self.buckets.destinations(start, stop))

    def _write(self, key: str, rows: Slab, destinations: Array) -> None:
        order, bounds = np.argsort(destinations), self.buckets.bounds
        edges = [start for start, _ in spans(bounds[0], bounds[-1], self.buckets.rows)]
        cuts = np.searchsorted(destinations[order], [*edges, bounds[-1]])
        records = []
        for low, high in zip(cuts[:-1], cuts[1:]):
            arrays = [destinations[order[low:high]]]
            for values in rows.values() if high > low else ():
                part = values[order[low:high]]
                sparse = isinstance(part, Csr)
                arrays += [part.data, part.indices.astype(np.int32), part.indptr.astype(_INT)] if sparse else [part]
            frames = [encode_frame(array) for array in arrays]
            records.append(b"".join([offsets_of([len(f) for f in frames]).tobytes(), *frames]) if high > low else b"")
        with self.storage.writer(key) as write:
            write([(offsets_of([len(record) for record in records]) + 8 * (len(records) + 1)).tobytes(), *records])


@dataclass(frozen=True)
class Gathered:
    """Stands in for a ``Feed``, giving the rows in their shuffled order."""

    storage: Storage
    fields: list[FieldPlan]
    buckets: Buckets
    keys: list[str]

    def slabs(self, start: int, stop: int, cut: int) -> Iterator[Slab]:
        step = max(1, int((4 << 20) // sum(field.row_bytes for field in self.fields)))
        for low, high in spans(start, stop, self.buckets.rows):
            rows, destinations = self._bucket(self.buckets.number(low))
            order = np.argsort(destinations)
            first = int(destinations[order[0]])
            for a, b in (pair for piece in spans(low, high, cut) for pair in spans(*piece, step)):
                if not np.array_equal(destinations[order[a - first : b - first]], np.arange(a, b)):
                    raise damaged_piece(self.storage.name(PIECES))
                yield {name: values[order[a - first : b - first]] for name, values in rows.items()}
            del rows

    def _bucket(self, number: int) -> tuple[Slab, Array]:
        with ThreadPoolExecutor(32 if self.storage.remote else 1) as pool:
            records = [record for record in pool.map(lambda key: self._record(key, number), self.keys) if record]
        rows = {name: join_rows([record.pop(name) for record in records]) for name in list(records[0])}
        return rows, rows.pop("")

    def _record(self, key: str, number: int) -> Slab:
        with self.storage.open(key) as reader:
            start, stop = np.frombuffer(reader.read(8 * number, 16), _INT).tolist()
            data = memoryview(reader.read(start, stop - start))
        if not data:
            return {}
        count = 2 + sum(3 if field.layout == "sparse" else 1 for field in self.fields)
        offsets = np.frombuffer(data, _INT, count) + 8 * count
        frames = (data[a:b] for a, b in zip(offsets[:-1], offsets[1:]))

        def take(dtype: Any, shape: tuple[int, ...] = ()) -> Array:
            return decode_frame(next(frames), np.dtype(dtype), shape, self.storage.name(key))

        record: Slab = {"": take(_INT)}
        for field in self.fields:
            if field.layout == "sparse":
                record[field.name] = Csr(take(field.dtype), take(np.int32), take(_INT), field.shape[0])
            else:
                record[field.name] = take(field.dtype, field.shape)
        return record
