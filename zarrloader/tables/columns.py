"""A table's columns as arrays. Those of one file are read together, a block at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, DType
from zarrloader.rows import Ragged
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, Elements, RowReader
from zarrloader.tables.codes import Codes
from zarrloader.tables.table import Block, Table
from zarrloader.tables.typed import as_damage

#: Copies values into a wider type, or refuses one that would change. It is told their column.
Widen = Callable[[Array, DType, str], Array]


class Selection:
    """The columns of a table that are read, each with how it is."""

    def __init__(self, table: Table, wanted: Mapping[str, Any]) -> None:
        self.table, self.wanted = table, wanted


class _Cursor:
    """Fields take turns at the same range of rows, so it keeps the blocks of that range."""

    def __init__(self, file: OpenSource, selection: Selection) -> None:
        self._file, self._selection = file, selection
        self._blocks: Generator[Block, None, None] | None = None
        self._held: deque[Block] = deque()
        self._stop = 0

    def block_at(self, start: int, stop: int) -> Block:
        held = self._held
        if self._blocks is None or start < held[0].start:
            self._blocks = self._selection.table.blocks(self._file, start, self._selection.wanted)
            held.clear()
        is_new_range, self._stop = stop != self._stop, stop
        while is_new_range and held and held[0].stop <= start:
            held.popleft()
        while not held or held[-1].stop <= start:
            with as_damage():
                block = next(self._blocks, None)
            if block is None:
                raise self._file.damaged("it holds fewer rows than its header says")
            if block.stop > start:
                held.append(block)
        return next(block for block in reversed(held) if block.start <= start)


class _OfTable(Data):
    def __init__(self, selection: Selection, sample_shape: tuple[int, ...], dtype: DType) -> None:
        self.selection = selection
        self.shape, self.dtype = (selection.table.rows, *sample_shape), dtype

    def access(self, axis: int, remote: bool) -> Access:
        return Access.STREAM

    def restart(self, row: int) -> int:
        return self.selection.table.restart(row)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis:
            raise file.unread("a table's samples are its rows. Leave --sample-axis out, or transpose the table")
        cursor = file.shared((self.selection,), lambda: _Cursor(file, self.selection))

        def read(start: int, stop: int) -> Array:
            block = cursor.block_at(start, stop)
            return self._values(block, start - block.start, min(stop, block.stop) - block.start, file.source.url)

        return read

    def _values(self, block: Block, low: int, high: int, url: str) -> Array:
        raise NotImplementedError


class Column(_OfTable):
    def __init__(self, selection: Selection, name: str, how: Any) -> None:
        self.elements = how.elements if None in how.shape else None
        super().__init__(selection, () if self.elements else how.shape, how.dtype)
        self._name = name

    def _values(self, block: Block, low: int, high: int, url: str) -> Array:
        return block.columns[self._name][low:high]


class Matrix(_OfTable):
    """Columns side by side, with ``codes`` for those of text. One that the table lacks is NaN."""

    def __init__(
        self, selection: Selection, names: Sequence[str], dtype: DType, widen: Widen, codes: Mapping[str, Codes]
    ) -> None:
        super().__init__(selection, (len(names),), dtype)
        self._names, self._widen, self._codes = names, widen, codes

    def _values(self, block: Block, low: int, high: int, url: str) -> Array:
        rows = np.empty((high - low, len(self._names)), self.dtype)
        kernel.interleave([self._column(block, name, low, high, url) for name in self._names], rows)
        return rows

    def _column(self, block: Block, name: str, low: int, high: int, url: str) -> Array:
        values = block.columns.get(name)
        if values is None:
            return np.full(high - low, np.nan, self.dtype)
        if name in self._codes:
            return self._codes[name].encode(values[low:high]).astype(self.dtype)
        if values.dtype == self.dtype:
            return values[low:high]
        return self._widen(values[low:high], self.dtype, f"{url}: in {name}")


class Constant(Data):
    """The same in every row: a folder's value, or a missing one for a column that only other tables have."""

    def __init__(self, rows: int, first_row: Array) -> None:
        self.shape, self.dtype = (rows, *first_row.shape[1:]), first_row.dtype
        self._first_row = first_row

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: self._first_row.repeat(stop - start, axis=0)


class EmptyRows(Data):
    """For a ragged column that only other tables have."""

    def __init__(self, rows: int, dtype: DType, elements: Elements) -> None:
        self.shape, self.dtype, self.elements = (rows,), dtype, elements._replace(mean_values=0)
        self._sample_shape = elements.shape

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: Ragged.with_gaps([None] * (stop - start), self.dtype, self._sample_shape)
