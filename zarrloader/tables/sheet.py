"""Reads a workbook as a data table, by turning its sheet into CSV text and reading that."""

from __future__ import annotations

import builtins
import csv
import io
from collections.abc import Generator, Mapping
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.sources.file import OpenSource
from zarrloader.tables import delimited, workbook
from zarrloader.tables.dialect import Dialect
from zarrloader.tables.table import TableFile, TableOptions, TableRows
from zarrloader.text import listing


class _SavedAsCsv(OpenSource):
    """Pretends to be an open CSV file with the workbook's cells. Sheets with the same header are joined."""

    def __init__(self, book: OpenSource) -> None:
        self.source, self.path = book.source, book.source.url
        try:
            sheets = workbook.read_sheets(book.bytes(0, book.size), "it", None)
        except SourceError as error:
            raise book.damaged(str(error).rstrip(".")) from None
        stacks = workbook.stacked(sheets, "it")
        if len(sheets) > 1 and (len(stacks) != 1 or {line.sheet for line in stacks[0].lines} < {"", *sheets}):
            raise book.unread(f"its sheets ({listing(sheets, 4)}) differ. Hide all but one, or save that one as CSV")
        text, number = io.StringIO(), 1
        writer = csv.writer(text, lineterminator="\n")
        for grid in stacks or sheets.values():
            for line in grid.lines:
                text.write("\n" * (0 if stacks else line.number - number))  # so that lines keep their numbers
                writer.writerow(line.cells)
                number = line.number + 1
        self._text = text.getvalue().encode()
        self.size = len(self._text)

    def bytes(self, start: int, count: int) -> builtins.bytes:
        return self._text[start : start + count]


class _Sheet(delimited.Delimited):
    def nearest_start(self, row: int) -> int:
        return 0  # the whole workbook is parsed for any row

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        return super().blocks(file.shared(("sheet",), lambda: _SavedAsCsv(file)), row, wanted)


def describe(file: OpenSource, options: TableOptions) -> TableFile:
    return _Sheet(_SavedAsCsv(file), options._replace(encoding="utf-8"), Dialect(","))
