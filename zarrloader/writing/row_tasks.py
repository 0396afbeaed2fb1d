"""The tasks of the first pass. They write large dense fields straight to shards, and all other fields to pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.rows import Rows, Streamed
from zarrloader.store.layouts import EntryKind
from zarrloader.store.schema import SOURCE_FILE, SOURCE_ROW, ArraySpec
from zarrloader.writing.destination import Destination
from zarrloader.writing.pieces import PieceWriter, Receipt
from zarrloader.writing.row_hashes import RowHasher
from zarrloader.writing.stream import Portion, Slab, SlabCutter, StoredField, slab_rows
from zarrloader.writing.vocabulary import TextCollector


class WorkUnit(NamedTuple):
    """A range of the store's rows that is written completely or not at all, and the key of the piece that says so."""

    start: int
    stop: int
    key: str


def group_units(units: Iterable[WorkUnit], may_cut: Callable[[int, int], bool]) -> list[list[WorkUnit]]:
    """Divide units among tasks.

    ``may_cut(first, row)`` says whether a task that began at ``first`` may end at ``row``.
    """
    groups: list[list[WorkUnit]] = []
    for unit in units:
        follows = bool(groups) and groups[-1][-1].stop == unit.start
        if follows and not may_cut(groups[-1][0].start, unit.start):
            groups[-1].append(unit)
        else:
            groups.append([unit])
    return groups


@dataclass(frozen=True)
class UnitWriter:
    """Writes the shards and the piece of one unit at a time."""

    destination: Destination
    fields: Sequence[StoredField]
    direct_specs: Mapping[str, ArraySpec]
    shard_rows: int
    hasher: RowHasher | None

    def write(self, slabs: Iterable[Slab], start: int, key: str) -> tuple[int, Receipt]:
        """Write the rows that one shard gains from the store's row ``start`` on.

        Return their number and the receipt.
        """
        number = start // self.shard_rows
        count = 0
        first_rows: list[tuple[int, int]] = []
        texts = TextCollector(field.spec for field in self.fields)
        values_so_far = {field.name: 0 for field in self.fields}
        with self.destination.repository.writer(key) as write:
            piece = PieceWriter(write)
            with ExitStack() as stack:
                writers = {
                    name: stack.enter_context(self.destination.shard_writer(spec, number))
                    for name, spec in self.direct_specs.items()
                }
                for slab in slabs:
                    count += slab_rows(slab)
                    texts.add(slab)
                    for field in self.fields:
                        rows = slab[field.name]
                        if field.direct:
                            for values in rows.runs() if field.tile else [rows.to_dense()]:
                                writers[field.name].append(values)
                        else:
                            values_so_far[field.name] += _stage(piece, field, rows, values_so_far[field.name])
                    # This comes last, because a streamed row has then been hashed while it was read.
                    first_rows += self._first_rows(slab)
            shards = {name: writer.shard for name, writer in writers.items()}
            receipt = piece.finish(shards, texts.distinct(), first_rows)
        return count, receipt

    def _first_rows(self, slab: Slab) -> Iterable[tuple[int, int]]:
        """For each source that begins in the slab: its code, and the hash of its first row."""
        if self.hasher is None or not len(firsts := np.flatnonzero(slab[SOURCE_ROW].to_dense() == 0)):
            return ()
        if len(firsts) < slab_rows(slab):
            # A slice is used where possible. Picking sparse rows by number needs SciPy, which is slow for a worker to
            # import.
            pick = slice(firsts[0], firsts[0] + 1) if len(firsts) == 1 else firsts
            slab = {name: rows[pick] for name, rows in slab.items()}
        return zip(slab[SOURCE_FILE].to_dense().tolist(), self.hasher.hashes(slab).tolist())


def _stage(piece: PieceWriter, field: StoredField, rows: Rows, values_before: int) -> int:
    """Add rows to a piece, and return how many entries they add to the field's first array.

    ``values_before`` is the number of such entries that the piece has so far, since offsets count from the piece's
    start.
    """
    values, *others = field.layout.arrays
    arrays: Sequence[Array]
    if field.is_staged_flat and isinstance(rows, Streamed):
        count = math.prod(rows.shape) // math.prod(values.shape)
        piece.add_runs(values.path, rows.runs())
        arrays = np.array([count], np.int64), rows.shapes
    else:
        entries, *arrays = field.layout.to_arrays(rows)
        count = len(entries)
        if field.is_staged_flat:
            piece.add_runs(values.path, [entries.reshape(-1)])
        else:
            piece.add(values.path, entries)
    for role, array in zip(others, arrays):
        piece.add(role.path, array + values_before if role.entry_kind is EntryKind.OFFSET else array)
    return count


@dataclass(frozen=True)
class RowTask:
    """Writes some consecutive units. Like every task, it can be pickled, and gives the same bytes each time it runs."""

    writer: UnitWriter
    portion: Portion
    units: list[WorkUnit]

    def __call__(self) -> None:
        with closing(self.portion.slabs()) as slabs:
            cutter = SlabCutter(slabs)
            for start, stop, key in self.units:
                self.writer.write(cutter.take_exactly(stop - start), start, key)
