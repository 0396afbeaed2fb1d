"""The type of each column, settled over all the tables that continue one another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from zarrloader.arrays import DType
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.sources.tables.cells import Cells, Fits, Shows
from zarrloader.sources.tables.delimited import Delimited
from zarrloader.sources.tables.spelling import (
    AS_TEXT,
    Spelling,
    decimal_mark,
    has_doubtful_comma,
    has_doubtful_dates,
    spelling_of,
)
from zarrloader.sources.tables.table import Table
from zarrloader.sources.tables.typed import Typed
from zarrloader.text import listing

How = Spelling | Typed


def table_of(file: SourceFile) -> Table:
    assert file.contents.table is not None
    return file.contents.table


class ColumnTypes:
    """``texts`` are the columns that stay as they are spelt, and ``stored`` the types of a store's fields."""

    def __init__(self, files: Sequence[SourceFile], texts: Collection[str], stored: dict[str, DType]) -> None:
        self._files, self._texts, self._stored = files, texts, stored
        tables = [table for table in map(table_of, files) if table.rows] or [table_of(files[0])]
        self._delimited = [table for table in tables if isinstance(table, Delimited)]
        counts = Counter(name for table in tables for name in table.columns)
        #: In the order in which they first occur.
        self.names = list(counts)
        self.partial = [name for name, count in counts.items() if count < len(tables)]
        self.indexes = {name for table in tables for name in table.indexes}
        self._cells: dict[str, Cells] = {}
        self._typed: dict[str, Typed] = {}
        for table in tables:
            joined: dict[str, Any] = self._cells if isinstance(table, Delimited) else self._typed
            for name, found in table.columns.items():
                joined[name] = joined[name].joined(found) if name in joined else found
        for name in self.partial:
            if name in self._cells:
                self._cells[name] = self._cells[name].joined(Cells(shows=Shows.GAP))
            if name in self._typed:
                self._typed[name] = self._typed[name].joined(Typed(has_gaps=True))
        self._shown_mark = decimal_mark(self._cells.values())
        has_semicolons = any(table.delimiter == ";" for table in self._delimited)
        self._doubtful_mark = self._shown_mark or (Fits.COMMA if has_semicolons else Fits.POINT)
        self._common = {name: self._spelling(name) if name in self._cells else self._of_all(name) for name in counts}

    def _spelling(self, name: str) -> Spelling:
        cells = self._cells[name]
        if name in self._texts:
            return AS_TEXT
        if not cells.shows & Shows.VALUE and name in self._stored and self._stored[name].kind == "M":
            return Spelling(self._stored[name], Fits.LOCAL_DATE | Fits.DAY_FIRST)
        return spelling_of(cells, self._doubtful_mark if has_doubtful_comma(cells) else self._shown_mark or Fits.POINT)

    def _of_all(self, name: str) -> Typed:
        found = self._typed[name]
        if found.element is None and name in self._stored and self._stored[name].kind in "OmM":
            return replace(found, element=self._stored[name])
        return found

    def common(self, name: str) -> How:
        """For a table that lacks the column."""
        return self._common[name]

    def of(self, table: Table, name: str) -> How:
        own = table.columns.get(name)
        if own is None or isinstance(own, Cells) or name not in self._typed:
            return self._common[name]
        everywhere = self._of_all(name)
        # Each keeps its own kind of values, and the planner says whether those agree.
        element = everywhere.element if own.element is None else own.element
        return replace(everywhere, element=element, categories=own.categories)

    def refusal(self, name: str) -> str | None:
        return self._typed[name].refusal if name in self._typed else None

    def is_numeric(self, name: str) -> bool:
        how = self._common[name]
        is_empty = name in self._cells and not self._cells[name].shows & Shows.VALUE and name in self.indexes
        return not how.shape and how.dtype.kind in "biuf" and not self.refusal(name) and not is_empty

    def shared_dtype(self, table: Table, names: Sequence[str]) -> DType:
        return reduce(np.promote_types, {self.of(table, name).dtype for name in names})

    def notices(self, taken: Collection[str]) -> Iterator[str]:
        """About the columns whose cells could be meant otherwise than they are read."""
        cells = {name: each for name, each in self._cells.items() if name in taken and name not in self._texts}
        if dates := [name for name, each in cells.items() if has_doubtful_dates(each)]:
            yield (
                f"The dates in {listing(dates, 4)} are ambiguous: either the day or the month could come first, or the "
                "century is missing. They stay text. To get times, save them as 2021-03-04."
            )
        commas = [name for name, each in cells.items() if has_doubtful_comma(each)]
        if commas and self._shown_mark is None:
            meaning = "decimals" if self._doubtful_mark is Fits.COMMA else "thousands"
            yield (
                f"In {listing(commas, 4)}, the comma in numbers such as 1,234 is taken to mark {meaning}. "
                "If that is wrong, save them with a decimal point and without separators."
            )
        odd = {name: cell for table in self._delimited for name, cell in table.odd_cells.items() if name in cells}
        for name, cell in list(odd.items())[:5]:
            yield (
                f"{name} stays text, because {cell[:40]!r} is no plain number. "
                "For numbers, save them bare, and leave missing ones empty."
            )
        if lacking := [name for name in self.partial if name in taken]:
            example = next(file.source.name for file in self._files if lacking[0] not in table_of(file).columns)
            yield f"Some tables, such as {example}, lack {listing(lacking, 4)}. Their rows get missing values."
