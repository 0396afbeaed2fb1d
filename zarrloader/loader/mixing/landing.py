"""A mix's pieces, as memory that its sources read their rows straight into. That saves copying them there."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

from zarrloader.arrays import TEXT, Array
from zarrloader.kernel.plan import Placement, Ranges
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.columns import Column
from zarrloader.loader.cutting import LoadRows
from zarrloader.loader.loads import ColumnPlan, LoadPlan, LoadPlanner
from zarrloader.loader.memory import Recycler
from zarrloader.loader.supply import Supply
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.timings import Timings

#: Reading straight into the pieces may take this much more memory than the sources would by themselves.
_MOST_GROWTH = 1.25


class Landing:
    """The dense fields' memory for each piece, from when a source first needs it until the mix hands it on."""

    def __init__(self, spec: BatchSpec, piece_rows: int, most_idle_bytes: int) -> None:
        self.piece_rows = piece_rows
        self.fields = {field.name: field for field in spec.fields if field.layout == "dense" and field.dtype != TEXT}
        self._sizes = {name: piece_rows * sample_bytes(field.shape, field.dtype) for name, field in self.fields.items()}
        total = sum(self._sizes.values())
        self.recyclers = {
            name: Recycler(size, most_idle_bytes * size // total, spec.allocate) for name, size in self._sizes.items()
        }
        self._lock = threading.Lock()
        self._waiting: dict[tuple[str, int, int], Array] = {}

    def memory(self, field: str, epoch: int, piece: int) -> Array:
        """Pieces are counted from the start of the pass."""
        with self._lock:
            if (field, epoch, piece) not in self._waiting:
                self._waiting[field, epoch, piece] = self.recyclers[field].take(self._sizes[field])
            return self._waiting[field, epoch, piece]

    def hand_on(self, field: Field, epoch: int, piece: int) -> Array:
        """Once every source's rows of it have been read."""
        memory = self.memory(field.name, epoch, piece)
        with self._lock:
            del self._waiting[field.name, epoch, piece]
        return memory.view(field.dtype).reshape(self.piece_rows, *field.shape)


def landing_sources(shares: Sequence[float], ahead_bytes: Sequence[int]) -> list[int]:
    """The heaviest ones. Reading ahead takes every piece that the rows reach, which for a light source is too many."""
    chosen = sorted((source for source, share in enumerate(shares) if share), key=shares.__getitem__, reverse=True)
    while chosen:
        reach = max(ahead_bytes[source] / shares[source] for source in chosen)
        if reach - sum(ahead_bytes[source] for source in chosen) <= (_MOST_GROWTH - 1) * sum(ahead_bytes):
            break
        chosen.pop()
    return chosen


class LandingPlanner(LoadPlanner):
    """Its pieces lack the fields that are in the mix's batches just as they are stored."""

    def __init__(
        self, supply: Supply, spec: BatchSpec, wanted: Iterator[LoadRows], timings: Timings, landing: Landing
    ) -> None:
        super().__init__(supply, spec, wanted, timings)
        self.landing = landing
        self.landing_columns = {column for column in supply.numeric if self._lands(column.field)}
        for column in self.landing_columns:
            self.stocked[column] = [landing.recyclers[column.field.name]]

    def _lands(self, field: Field) -> bool:
        is_unchanged = not self.spec.converts(field.name) and field.kind != "category"
        return is_unchanged and self.spec.sequence is None and self.landing.fields.get(field.name) == field

    def _plan(self, wanted: LoadRows) -> LoadPlan:
        return _LandingPlan(self, wanted) if self.landing_columns and len(wanted.rows) else super()._plan(wanted)


class _LandingPlan(LoadPlan):
    def __init__(self, planner: LandingPlanner, wanted: LoadRows) -> None:
        assert wanted.slots is not None
        self._landing = landing = planner.landing
        self._landing_columns = planner.landing_columns
        first, last = wanted.slots[[0, -1]] // landing.piece_rows
        self._landing_pieces = range(first, last + 1)
        self._slots = wanted.slots - first * landing.piece_rows
        super().__init__(planner, wanted)

    def _plan_column(self, column: Column, places: Array) -> ColumnPlan:
        plan = super()._plan_column(column, places)
        if column not in self._landing_columns:
            return plan
        return plan._replace(ranges=Ranges(plan.ranges.starts, None, self._slots[places]))

    def _allocate(self, plan: ColumnPlan) -> list[Placement]:
        if plan.column not in self._landing_columns:
            return super()._allocate(plan)
        name, epoch = plan.column.field.name, self._wanted.epoch
        return [Placement(plan.ranges, tuple(self._landing.memory(name, epoch, each) for each in self._landing_pieces))]
