"""A label table, and the columns of it that name what it labels."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.names import parent_storage
from zarrloader.ingestion.labels.matching import Matcher
from zarrloader.tables import workbook
from zarrloader.tables.grid import Grid, Line
from zarrloader.tables.small import SmallTable, read_small_table


@dataclass(frozen=True)
class KeyedTable:
    """A table's cells, which of its columns hold names, and what those name."""

    grid: Grid
    key_columns: tuple[int, ...]
    matcher: Matcher
    #: How many items are named.
    matched: int
    #: Whether most names occur again and again, as when files are named after the classes in a column.
    repeats: bool = False

    def key(self, line: Line) -> list[str]:
        return [line.cell(column) for column in self.key_columns]

    @property
    def complete(self) -> bool:
        return self.matched == len(self.matcher.items)

    @property
    def keyed_by_row_numbers(self) -> bool:
        """A nameless first column is a data frame's index."""
        return self.key_columns == (0,) and not self.grid.lines[0].cell(0)


class Table(SmallTable):
    def keyed_by(self, matcher: Matcher) -> KeyedTable | None:
        """The cells, and the one column, under which the most items are named."""
        best = None
        for grids in self.grids():
            for attempt in matcher.from_strict_to_loose():
                found = self.one_of(filter(None, (_best_column(grid, attempt) for grid in grids)))
                if found and (best is None or found.matched > best.matched):
                    best = found
                if best and best.complete:
                    return best
        return best

    def one_of(self, candidates: Iterable[KeyedTable]) -> KeyedTable | None:
        """The first of those that name the most items. Between a workbook's sheets, that is the user's to say."""
        usable = [keyed for keyed in candidates if not _sheets_overlap(keyed)]
        most = max((keyed.matched for keyed in usable), default=0)
        best = [keyed for keyed in usable if keyed.matched == most]
        if self.sheets and best and best[0].grid not in self.stacks:
            rivals = [keyed.grid.origin for keyed in best if not keyed.repeats]
            if len(rivals) > 1 and best[0].complete:
                choices = "".join(f"\n  --labels {shlex.quote(origin)}" for origin in rivals)
                raise SourceError(f"Several sheets label the same {best[0].matcher.noun}s. Choose one:{choices}")
            best.sort(key=lambda keyed: keyed.repeats)
        return best[0] if best else None


def _best_column(grid: Grid, matcher: Matcher) -> KeyedTable | None:
    best = None
    for column in range(grid.width):
        keys = {line.cells[column] for line in grid.lines if len(line.cells) > max(1, column)}
        matched = len(matcher.named_by(keys))
        # Row numbers can pass for the names 0, 1, 2...; a later column that does as well is likelier.
        least = 1 if best is None else best.matched + (not best.keyed_by_row_numbers)
        if matched >= least:
            best = KeyedTable(grid, (column,), matcher, matched, repeats=len(grid.lines) > 2 * len(keys))
    return best


def _sheets_overlap(keyed: KeyedTable) -> bool:
    """Stacked sheets that name the same item are versions of a table, not parts of one."""
    sheet_of: dict[int, str] = {}
    for line in keyed.grid.lines:
        if line.sheet:
            for item in keyed.matcher.match(*keyed.key(line)):
                if sheet_of.setdefault(item, line.sheet) != line.sheet:
                    return True
    return False


def read_table(location: str, storage_options: Mapping[str, Any] | None, encoding: str | None) -> Table:
    """``location`` may end in ``::SHEET``."""
    path, sheet = location, None
    # Chained URLs have the same mark, but a sheet's name never holds a slash.
    if workbook.SHEET_MARK in location.rpartition("/")[2]:
        path, _, sheet = location.rpartition(workbook.SHEET_MARK)
    storage, key = parent_storage(path, storage_options)
    origin = storage.name(key)
    if storage.stat(key) is None:
        raise SourceError(f"The label table {origin} does not exist. Check its path.")
    read = read_small_table(storage.read(key), origin, encoding, sheet)
    return Table(read.origin, read.text, read.sheets, read.stacks, read.encoding_notice)
