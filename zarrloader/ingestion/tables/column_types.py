"""The type of each column, settled over all the tables that continue one another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, DType
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.tables.families import table_of
from zarrloader.ingestion.tables.wishes import Wishes
from zarrloader.sources.tables import spelling
from zarrloader.sources.tables.cells import Cells, Fits, Shows
from zarrloader.sources.tables.delimited import Delimited
from zarrloader.sources.tables.spelling import AS_NUMBERS, AS_TEXT, Spelling
from zarrloader.sources.tables.table import Table
from zarrloader.sources.tables.typed import Typed
from zarrloader.text import listing

#: How a store's first text tables spelt what can be read in two ways: the name of a ``Fits``, by what it decides.
Customs = dict[str, str]
_DECIMAL_MARK = "decimal mark"
_MOST_ODD_CELLS = 5


class ColumnTypes:
    def __init__(self, files: Sequence[SourceFile], wishes: Wishes, earlier: Customs) -> None:
        self._files, self._wishes, self._earlier = files, wishes, earlier
        tables = [table for table in map(table_of, files) if table.rows] or [table_of(files[0])]
        counts = Counter(name for table in tables for name in table.columns)
        #: In the order in which they first occur.
        self.names = list(counts)
        self.indexes = {name for table in tables for name in table.indexes}
        self._partial = [name for name, count in counts.items() if count < len(tables)]
        self._cells: dict[str, Cells] = {}
        self._typed: dict[str, Typed] = {}
        self._join(tables)
        delimited = [table for table in tables if isinstance(table, Delimited)]
        self._delimiters = {table.delimiter for table in delimited}
        self._odd_cells = {name: cell for table in delimited for name, cell in table.odd_cells.items()}
        #: The decimal mark that the cells show, or else that of the store's earlier tables.
        self._mark = spelling.decimal_mark(self._cells.values()) or Fits.__members__.get(earlier.get(_DECIMAL_MARK, ""))
        self._common = {name: self._spelling(name) if name in self._cells else self._of_all(name) for name in counts}

    def _join(self, tables: Sequence[Table]) -> None:
        for table in tables:
            joined: dict[str, Any] = self._cells if isinstance(table, Delimited) else self._typed
            for name, found in table.columns.items():
                joined[name] = joined[name].joined(found) if name in joined else found
        for name in self._partial:
            if name in self._cells:
                self._cells[name] = self._cells[name].joined(Cells(shows=Shows.GAP))
            if name in self._typed:
                self._typed[name] = self._typed[name].joined(Typed(has_gaps=True))

    def _spelling(self, name: str) -> Spelling:
        cells, stored = self._cells[name], self._wishes.stored.get(name)
        if name in self._wishes.texts:
            return AS_TEXT
        if not cells.shows & Shows.VALUE and stored is not None and stored.kind == "M":
            return Spelling(stored, Fits.LOCAL_DATE | Fits.DAY_FIRST)
        if spelling.has_doubtful_dates(cells) and (first := self._earlier.get(_dates_of(name))):
            cells = cells._replace(fits=cells.fits & (Fits.LOCAL_DATE | Fits[first]))
        mark = self._mark_for(cells)
        # Only a table with decimal commas writes 192.168.100.200 for a number.
        is_dotted = spelling.has_only_dotted_groups(cells) and mark is not Fits.COMMA
        chosen = AS_TEXT if is_dotted else spelling.spelling_of(cells, mark)
        return AS_NUMBERS if chosen is AS_TEXT and name in self._wishes.numbers else chosen

    def _mark_for(self, cells: Cells) -> Fits:
        """The decimal mark of a column that could have either."""
        if cells.fits & Fits.NUMBER:
            # Between commas, a quoted "1,2" is too weak a sign to turn 1.234 into a thousand.
            return Fits.COMMA if self._mark is Fits.COMMA and "," not in self._delimiters else Fits.POINT
        return self._mark or (Fits.COMMA if ";" in self._delimiters else Fits.POINT)

    def _of_all(self, name: str) -> Typed:
        found, stored = self._typed[name], self._wishes.stored.get(name)
        if found.element is None and stored is not None and stored.kind in "OmM":
            return replace(found, element=stored)
        if name in self._wishes.ragged and found.element == TEXT and not found.lengths:
            return replace(found, content=found.content or "bytes")
        if name in self._wishes.ragged and found.lengths and None not in found.lengths:
            return replace(found, is_ragged=True)
        return found

    def of(self, table: Table, name: str) -> Spelling | Typed:
        own = table.columns.get(name)
        if not isinstance(own, Typed) or name not in self._typed:
            return self._common[name]
        everywhere = self._of_all(name)
        # Each keeps its own kind of values, and the planner says whether those agree.
        element = everywhere.element if own.element is None else own.element
        return replace(everywhere, element=element, categories=own.categories)

    def refusal(self, name: str) -> str | None:
        found = self._typed.get(name, Typed())
        is_blank = found.is_ragged and not found.values and name not in self._wishes.ragged
        return found.refusal or ("its lists are all empty" if is_blank else None)

    @cached_property
    def numeric(self) -> list[str]:
        """The columns with one number or flag in a row."""
        scalars = {name: how.dtype for name, how in self._common.items() if not how.shape and not self.refusal(name)}
        return [name for name, dtype in scalars.items() if dtype.kind in "biuf"]

    def shared_dtype(self, table: Table, names: Sequence[str]) -> DType:
        return reduce(np.promote_types, {self.of(table, name).dtype for name in names})

    def example_of_text(self, name: str) -> str:
        """To follow the name of a column that is nearly numbers."""
        return f" (such as {self._odd_cells[name][:40]!r})" if name in self._odd_cells else ""

    @property
    def customs(self) -> Customs:
        found = {}
        for name, cells in self._cells.items():
            how = self._common[name]
            assert isinstance(how, Spelling)
            if how.fits & Fits.LOCAL_DATE and cells.shows & Shows.VALUE:
                found[_dates_of(name)] = "DAY_FIRST" if how.fits & Fits.DAY_FIRST else "MONTH_FIRST"
            if cells.shows & (Shows.POINT | Shows.COMMA) and how.fits in (Fits.NUMBER, Fits.POINT, Fits.COMMA):
                found[_DECIMAL_MARK] = "COMMA" if how.fits == Fits.COMMA else found.get(_DECIMAL_MARK, "POINT")
        return found

    def notices(self, taken: Collection[str]) -> Iterator[str]:
        """About the columns whose cells could be meant otherwise than they are read."""
        cells = {name: each for name, each in self._cells.items() if name in taken and name not in self._wishes.texts}
        texts = {name: each for name, each in cells.items() if self._common[name] is AS_TEXT}
        if dates := [name for name, each in texts.items() if spelling.has_doubtful_dates(each)]:
            yield (
                f"The dates in {listing(dates, 4)} are ambiguous: either the day or the month could come first, or the "
                "century is missing. They stay text. To get times, save them as 2021-03-04."
            )
        yield from self._about_marks({name: each for name, each in cells.items() if name not in texts})
        for name in [name for name in texts if name in self._odd_cells][:_MOST_ODD_CELLS]:
            yield (
                f"{name} stays text, because {self._odd_cells[name][:40]!r} is no plain number. "
                "To make such cells missing, give its field a --dtype such as float64."
            )
        if forced := [name + self.example_of_text(name) for name in cells if self._common[name] is AS_NUMBERS]:
            yield f"As --dtype asks, cells that are no numbers become missing in {listing(forced, 4)}."
        if lacking := [name for name in self._partial if name in taken]:
            example = next(file.source.name for file in self._files if lacking[0] not in table_of(file).columns)
            yield f"Some tables, such as {example}, lack {listing(lacking, 4)}. Their rows get missing values."

    def _about_marks(self, cells: dict[str, Cells]) -> Iterator[str]:
        doubtful: dict[str, list[str]] = {}
        for name, each in cells.items():
            if not spelling.fits_either_mark(each):
                is_quoted_pair = each.fits == Fits.COMMA and "," in self._delimiters
                reading = "1,2 are taken for 1.2" if is_quoted_pair else None
            elif each.shows & Shows.COMMA:
                meaning = "decimals" if self._mark_for(each) is Fits.COMMA else "thousands"
                reading = None if self._mark else f"1,234 have a comma that is taken to mark {meaning}"
            else:
                could_be_thousands = self._mark is Fits.COMMA or (self._mark is None and ";" in self._delimiters)
                is_decimal = each.shows & Shows.POINT and self._mark_for(each) is Fits.POINT
                reading = (
                    "1.234 have a point that is taken to mark decimals" if could_be_thousands and is_decimal else None
                )
            if reading:
                doubtful.setdefault(reading, []).append(name)
        for reading, names in doubtful.items():
            yield (
                f"In {listing(names, 4)}, numbers such as {reading}. If that is wrong, save them with a decimal point "
                "and without separators, or keep them as they are with --dtype FIELD=text."
            )


def _dates_of(column: str) -> str:
    return f"dates of {column}"
