"""The kinds of ``Data`` for a table's columns. All the columns of one file are read together, so it is parsed once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, DType
from zarrloader.rows import Ragged
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RaggedElements, RowReader
from zarrloader.tables.arrow_columns import arrow_errors_as_value_errors
from zarrloader.tables.codes import ColumnCodes
from zarrloader.tables.table import TableFile, TableRows

#: Converts values to a wider type, and raises an error if one would change. Its last argument names the column for that
#: error.
Widen = Callable[[Array, DType, str], Array]


class WantedColumns:
    """The columns of a table that are read, each with its ``CellFormat`` or ``ArrowSurvey``."""

    def __init__(self, table: TableFile, formats: Mapping[str, Any]) -> None:
        self.table, self.formats = table, formats


class _RowsCache:
    """Parses a table's rows for all its fields. They ask for the same range in turn, so the latest range is kept."""

    def __init__(self, file: OpenSource, wanted: WantedColumns) -> None:
        self._file, self._wanted = file, wanted
        self._blocks: Generator[TableRows, None, None] | None = None
        self._held: deque[TableRows] = deque()
        self._stop = 0

    def block_at(self, start: int, stop: int) -> TableRows:
        """The parsed rows that include the row ``start``. A new ``stop`` shows that the fields have moved on."""
        held = self._held
        if self._blocks is None or start < held[0].start:
            self._blocks = self._wanted.table.blocks(self._file, start, self._wanted.formats)
            held.clear()
        is_new_range, self._stop = stop != self._stop, stop
        while is_new_range and held and held[0].stop <= start:
            held.popleft()
        while not held or held[-1].stop <= start:
            with arrow_errors_as_value_errors():
                block = next(self._blocks, None)
            if block is None:
                raise self._file.damaged("it holds fewer rows than its header says")
            if block.stop > start:
                held.append(block)
        return next(block for block in reversed(held) if block.start <= start)


class _TableData(Data):
    """The base of the arrays that take their rows from a ``_RowsCache``."""

    def __init__(self, wanted: WantedColumns, sample_shape: tuple[int, ...], dtype: DType) -> None:
        self.wanted = wanted
        self.shape, self.dtype = (wanted.table.rows, *sample_shape), dtype

    def access(self, axis: int, remote: bool) -> Access:
        return Access.STREAM

    def nearest_start(self, row: int) -> int:
        return self.wanted.table.nearest_start(row)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis:
            raise file.unread("a table's samples are its rows. Leave --sample-axis out, or transpose the table")
        cache = file.shared((self.wanted,), lambda: _RowsCache(file, self.wanted))

        def read(start: int, stop: int) -> Array:
            block = cache.block_at(start, stop)
            return self._values(block, start - block.start, min(stop, block.stop) - block.start, file.source.url)

        return read

    def _values(self, block: TableRows, low: int, high: int, url: str) -> Array:
        raise NotImplementedError


class ColumnData(_TableData):
    """One column. ``how`` is its ``CellFormat`` or ``ArrowSurvey``."""

    def __init__(self, wanted: WantedColumns, name: str, how: Any) -> None:
        self.elements = how.elements if None in how.shape else None
        super().__init__(wanted, () if self.elements else how.shape, how.dtype)
        self._name = name

    def _values(self, block: TableRows, low: int, high: int, url: str) -> Array:
        return block.columns[self._name][low:high]


class MatrixData(_TableData):
    """Several columns side by side. Text columns become their ``codes``, and a column that this table lacks is NaN."""

    def __init__(
        self,
        wanted: WantedColumns,
        names: Sequence[str],
        dtype: DType,
        widen: Widen,
        codes: Mapping[str, ColumnCodes],
    ) -> None:
        super().__init__(wanted, (len(names),), dtype)
        self._names, self._widen, self._codes = names, widen, codes

    def _values(self, block: TableRows, low: int, high: int, url: str) -> Array:
        rows = np.empty((high - low, len(self._names)), self.dtype)
        kernel.interleave([self._column(block, name, low, high, url) for name in self._names], rows)
        return rows

    def _column(self, block: TableRows, name: str, low: int, high: int, url: str) -> Array:
        values = block.columns.get(name)
        if values is None:
            return np.full(high - low, np.nan, self.dtype)
        if name in self._codes:
            return self._codes[name].encode(values[low:high]).astype(self.dtype)
        if values.dtype == self.dtype:
            return values[low:high]
        return self._widen(values[low:high], self.dtype, f"{url}: in {name}")


class Constant(Data):
    """The same value in every row: that of a ``key=value`` folder, or a missing value for a column that the table
    lacks.
    """

    def __init__(self, rows: int, first_row: Array) -> None:
        self.shape, self.dtype = (rows, *first_row.shape[1:]), first_row.dtype
        self._first_row = first_row

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: self._first_row.repeat(stop - start, axis=0)


class EmptyRows(Data):
    """An empty array in every row, for a ragged column that only other tables have."""

    def __init__(self, rows: int, dtype: DType, elements: RaggedElements) -> None:
        self.shape, self.dtype, self.elements = (rows,), dtype, elements._replace(mean_values=0)
        self._sample_shape = elements.shape

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: Ragged.with_gaps([None] * (stop - start), self.dtype, self._sample_shape)
