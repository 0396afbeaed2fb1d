"""The first pass of a write, which reads every row of the stream once.

The rows are divided into units of one shard each. Large dense fields go straight to their shards, and all other fields
go to the unit's piece, from which ``assembly.py`` takes them. A rerun skips the units whose pieces exist.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import TEXT, spans
from zarrloader.order.randomness import derive
from zarrloader.rows.streamed import is_large
from zarrloader.store.staging import PIECES
from zarrloader.text import notice
from zarrloader.writing.destination import Destination, ExpectedPiece
from zarrloader.writing.geometry import Geometry
from zarrloader.writing.pieces import Receipt
from zarrloader.writing.row_tasks import RowTask, UnitWriter, WorkUnit, group_units
from zarrloader.writing.shuffle import ScatterTask, Shuffle, ShuffledPortion, pile_rows
from zarrloader.writing.stream import JoinedPortion, Portion, SeekableStream, SequentialStream, SlabCutter, slab_rows
from zarrloader.writing.worker_pool import WorkerPool

_ROW_PIECES = f"{PIECES}/rows-"
#: A task that starts in the middle of a compressed file has to decode rows only to skip them. So a new task is started
#: only if the task before it has at least this many times as many rows.
_WORK_FOR_A_SEEK = 3
_SAMPLED_TEXTS = 64


@dataclass(frozen=True)
class FirstPass:
    """The outcome of the first pass."""

    #: The number of rows that the store has after the write.
    rows: int
    #: The units' receipts, by the key of their piece and in row order.
    receipts: dict[str, Receipt]
    #: A digest that is equal for two writes only if they give the same store.
    fingerprint: str


def _unit_writer(destination: Destination, geometry: Geometry, rows: int) -> UnitWriter:
    specs = geometry.direct_specs(rows)
    return UnitWriter(
        destination.for_arrays(specs), geometry.fields_for_tasks(), specs, geometry.shard_rows, geometry.hasher
    )


def write_sequential(stream: SequentialStream, geometry: Geometry, destination: Destination, start: int) -> FirstPass:
    """Write a stream's rows one shard after another. Its first row becomes the store's row ``start``."""
    assert not geometry.settings.shuffle, "only a seekable stream can be shuffled"
    destination.repository.delete(destination.repository.list(PIECES))
    writer = _unit_writer(destination, geometry, start)  # a shard's bytes do not depend on the array's length
    receipts, rows = {}, start
    with closing(stream.slabs(geometry.fields)) as slabs:
        cutter = SlabCutter(slabs)
        while cutter.has_more():
            key = f"{_ROW_PIECES}{rows}"
            room = geometry.shard_rows - rows % geometry.shard_rows
            count, receipts[key] = writer.write(cutter.take(room), rows, key)
            rows += count
    return FirstPass(rows, receipts, secrets.token_hex(8))


class SeekableWrite:
    """Writes a stream's rows in parallel. Its first row becomes the store's row ``start``.

    A piece's name is a digest of everything that its bytes depend on. So to resume, it is enough to see which pieces
    exist. ``setup`` is the digest of all those things apart from the rows.
    """

    def __init__(
        self,
        stream: SeekableStream,
        geometry: Geometry,
        destination: Destination,
        pool: WorkerPool,
        start: int,
        setup: str,
    ) -> None:
        self._stream, self._geometry, self._destination, self._pool = stream, geometry, destination, pool
        self._start, self._stop = start, start + stream.rows
        self._setup = setup
        self._settings = geometry.settings
        shuffling = f"seed {self._settings.seed}" if self._settings.shuffle else "in order"
        self._fingerprint = derive(self._fingerprint_of(self._start, self._stop), shuffling)
        self._writer = _unit_writer(destination, geometry, self._stop)

    def run(self) -> FirstPass:
        units = [self._unit(start, stop) for start, stop in spans(self._start, self._stop, self._geometry.shard_rows)]
        stale = self._delete_stale_pieces(units)
        receipts = self._destination.receipts(self._expected(units))
        if receipts:
            notice(f"Resuming: {len(receipts):,} of {len(units):,} shards are already written.")
        if any(key.startswith(_ROW_PIECES) for key in stale):
            notice(
                "The sources, the options or zarrloader's version have changed since the interrupted ingest. "
                "What they affect is redone."
            )

        if left := [unit for unit in units if unit.key not in receipts]:
            work = self._shuffled(left) if self._settings.shuffle else self._in_order(left)
            tasks = [RowTask(self._writer, portion, group) for portion, group in work]
            shares = [] if self._settings.shuffle else [self._share(task.units) for task in tasks]
            self._pool.run("Writing", tasks, [unit.key for unit in left], shares)
            receipts |= self._destination.required_receipts(self._expected(left))
        return FirstPass(self._stop, {unit.key: receipts[unit.key] for unit in units}, self._fingerprint)

    def _share(self, units: list[WorkUnit]) -> float:
        """The share of the stream's rows that these units have."""
        return sum(unit.stop - unit.start for unit in units) / self._stream.rows

    def _fingerprint_of(self, start: int, stop: int) -> str:
        return derive(self._setup, start, stop, self._stream.fingerprint(start - self._start, stop - self._start))

    def _unit(self, start: int, stop: int) -> WorkUnit:
        # After a shuffle, every shard depends on every row.
        name = derive(self._fingerprint, start) if self._settings.shuffle else self._fingerprint_of(start, stop)
        return WorkUnit(start, stop, f"{_ROW_PIECES}{name}")

    def _expected(self, units: list[WorkUnit]) -> list[ExpectedPiece]:
        specs = self._writer.direct_specs
        return [ExpectedPiece(unit.key, specs, unit.start // self._geometry.shard_rows) for unit in units]

    def _delete_stale_pieces(self, units: list[WorkUnit]) -> list[str]:
        """Delete the pieces of other writes. They would mark shards as done that this write is about to replace."""
        repository, ours = self._destination.repository, {unit.key for unit in units}
        stale = [key for key in repository.list(PIECES) if key not in ours and self._fingerprint not in key]
        repository.delete(stale)
        return stale

    def _in_order(self, units: list[WorkUnit]) -> Iterator[tuple[Portion, list[WorkUnit]]]:
        """Divide the units among tasks that read their rows straight from the stream."""

        def worth_cutting(begun: int, at: int) -> bool:
            return _WORK_FOR_A_SEEK * self._stream.seek_cost(at - self._start) <= at - begun

        fields, pool = self._writer.fields, self._pool
        for group in group_units(units, worth_cutting):
            start, stop = group[0].start - self._start, group[-1].stop - self._start
            yield self._stream.portion(fields, start, stop, pool.task_bytes, pool.scratch), group

    def _shuffled(self, units: list[WorkUnit]) -> Iterator[tuple[Portion, list[WorkUnit]]]:
        """Divide the units among tasks that read shuffled rows.

        The rows are first scattered to piles (``shuffle.py``).
        """
        barriers = (self._start + row for row in self._stream.shuffle_barriers)
        bounds = (self._start, *barriers, self._stop)
        # Large rows can be read one by one in their new order. If reaching a row means decoding others too, rows must
        # be that much larger for this to pay.
        row_bytes = max(self._geometry.row_bytes, self._stream.workload.row_bytes)
        if is_large(row_bytes / (1 + self._stream.seek_cost(self._stream.rows - 1))):
            yield from self._row_by_row(units, Shuffle(self._settings.seed, bounds, 1))
            return
        size = pile_rows(self._pool.task_bytes, self._geometry.row_bytes + self._text_bytes())
        shuffle = Shuffle(self._settings.seed, bounds, size)
        keys = self._scatter(shuffle)
        repository, fields = self._destination.repository, self._writer.fields
        for group in group_units(units, lambda begun, at: at % size == 0):
            yield ShuffledPortion(repository, fields, shuffle, keys, group[0].start, group[-1].stop), group

    def _row_by_row(self, units: list[WorkUnit], shuffle: Shuffle) -> Iterator[tuple[Portion, list[WorkUnit]]]:
        """Shuffle large rows without piles. Each is read from the stream when its turn comes."""
        origins, pool = np.argsort(shuffle.destinations(self._start, self._stop)).tolist(), self._pool
        for unit in units:
            rows = origins[unit.start - self._start : unit.stop - self._start]
            portions = [
                self._stream.portion(self._writer.fields, row, row + 1, pool.task_bytes, pool.scratch) for row in rows
            ]
            yield JoinedPortion(portions), [unit]

    def _text_bytes(self) -> float:
        """The memory of one row's texts. A few places in the stream are sampled, and the largest average is taken."""
        texts = [field for field in self._writer.fields if field.spec.dtype == TEXT]
        samples = self._stream.samples(texts, _SAMPLED_TEXTS) if texts else []
        return max((sum(rows.nbytes for rows in slab.values()) / slab_rows(slab) for slab in samples), default=0)

    def _scatter(self, shuffle: Shuffle) -> list[str]:
        repository = self._destination.repository
        prefix = f"{PIECES}/scatter-{self._fingerprint}-{shuffle.pile_rows}"
        units = [WorkUnit(start, stop, f"{prefix}-{start}") for start, stop in shuffle.piles()]
        done = repository.list(PIECES)
        left = [unit for unit in units if unit.key not in done]
        tasks = [
            ScatterTask(repository, self._writer.fields, shuffle, portion, group)
            for portion, group in self._in_order(left)
        ]
        self._pool.run("Shuffling", tasks, [unit.key for unit in left], [self._share(task.units) for task in tasks])
        return [unit.key for unit in units]
