"""The read path as the prefetcher sees it: plan a window, run its reads, and gather its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from zarrloader.arrays import Array
from zarrloader.loader import kernel
from zarrloader.loader.collation import ROW, Gathered
from zarrloader.loader.columns import ColumnPlan, WindowRows, make_columns
from zarrloader.rows import Dense
from zarrloader.store.schema import Field
from zarrloader.store.store import Store


@dataclass(frozen=True)
class WindowPlan:
    """All that filling and gathering one window takes, as arrays."""

    rows: Array
    columns: dict[str, ColumnPlan]
    #: Those of all the columns. They may run in any order, and side by side.
    reads: list[kernel.Read]


class WindowReader:
    def __init__(self, store: Store, fields: Sequence[Field], world_size: int) -> None:
        self._arrays = store.arrays
        self._columns = make_columns(store, fields, world_size)

    def plan(self, rows: Array, buffer: int) -> WindowPlan:
        if len(rows) == 0:
            return WindowPlan(rows, {}, [])
        window = WindowRows(rows)
        columns = {name: column.plan(window, buffer) for name, column in self._columns.items()}
        return WindowPlan(rows, columns, [read for column in columns.values() for read in column.reads])

    def read_ahead(self, read: kernel.Read) -> None:
        kernel.read_ahead(self._arrays[read.array], read)

    def run(self, read: kernel.Read) -> None:
        kernel.run(self._arrays[read.array], read)

    def gather(self, plan: WindowPlan, start: int, stop: int) -> Gathered:
        gathered = {name: column.gather(plan.columns[name], start, stop) for name, column in self._columns.items()}
        gathered[ROW] = Dense(plan.rows[start:stop].copy())
        return gathered
