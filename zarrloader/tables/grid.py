"""Cuts text into lines and cells, in plain Python.

This serves label tables, workbooks, and the first and last lines of a data table. Arrow parses the rest of a data
table.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from zarrloader.sources.values import EXACT_INTEGERS

DELIMITERS = (",", ";", "\t", "|")
#: As a delimiter, this means any run of spaces and tabs.
SPACES = " "
_LINE_END = re.compile(r"\r\n|\n|\r")
#: A header lies within this many lines of the top.
_HEADER_LINES = 10


class Line(NamedTuple):
    """The cells of one line. ``number`` is the line's number as an editor shows it."""

    number: int
    cells: list[str]
    #: The line's sheet, if the lines of several sheets are read as one table.
    sheet: str = ""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def place(self) -> str:
        """Where the line is, in words that follow "line" in a message."""
        return f"{self.number} of {self.sheet}" if self.sheet else str(self.number)


class CellGrid(NamedTuple):
    """A whole table as lines of text cells. A text may be cut in several ways, and each way gives a grid."""

    #: What messages call the table.
    origin: str
    #: The lines that are not blank.
    lines: list[Line]
    #: This is empty if the table is not delimited text.
    delimiter: str = ""
    #: Whether each line was cut at only one of its spaces, so that its two cells may hold further spaces.
    cut_once: bool = False

    def titles(self, column: int) -> set[str]:
        """The texts in a column's first lines, in lower case.

        One of them may be its name, as the header is not known yet.
        """
        return {line.cell(column).casefold() for line in self.lines[:_HEADER_LINES]}

    @property
    def width(self) -> int:
        return max((len(line.cells) for line in self.lines), default=0)


def clean(text: str) -> str:
    """Strip a cell, and compose its accented letters, because macOS and Linux spell those differently."""
    return unicodedata.normalize("NFC", text.rstrip("\0").strip())


def cell_text(value: object) -> str:
    """A value as a CSV file would hold it. A workbook has only floats, so whole ones are written as integers."""
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_INTEGERS:
        return str(int(value))
    return "" if value is None else clean(str(value))  # for a date that is ISO 8601, however the sheet shows it


def text_lines(text: str) -> list[str]:
    return _LINE_END.split(text)


def cut_lines(text: str, delimiter: str) -> Iterator[Line]:
    """Cut a text into lines and cells, and leave out the blank lines."""
    for line, _, _ in cut_text(text, delimiter):
        if any(line.cells):
            yield line


def cut_text(text: str, delimiter: str) -> Iterator[tuple[Line, int, int]]:
    """Yield every line of a text, with the positions at which it starts and stops.

    A cell is quoted only if it both begins and ends with a quote. Any other quote is an ordinary character.
    """
    start, number = 0, 1
    while start < len(text):
        end = _LINE_END.search(text, start)
        row, stop = (text[start : end.start()], end.end()) if end else (text[start:], len(text))
        breaks = 1
        if '"' in row:
            cells, stop = _cells_with_quotes(text, start, delimiter)
            breaks = len(_LINE_END.findall(text, start, stop))
        else:
            cells = row.split(None if delimiter == SPACES else delimiter)
        tidy = str.strip if breaks == 1 and row.isascii() and "\0" not in row else clean  # clean is slower
        yield Line(number, list(map(tidy, cells))), start, stop
        start, number = stop, number + breaks


def _cells_with_quotes(text: str, start: int, delimiter: str) -> tuple[list[str], int]:
    """Cut the line that begins at ``start``, whose quoted cells may span lines. Return its cells and its end."""
    cells: list[str] = []
    while True:
        cell = _cell_pattern(delimiter).match(text, start)
        assert cell is not None
        quoted, start = cell["quoted"], cell.end()
        # Many programs write tabs or bars and never quote. There a quote must not swallow the lines up to the next.
        if quoted and delimiter in "\t|" and delimiter in quoted and _LINE_END.search(quoted):
            line, start = _LINE_END.split(cell[0], 1)[0], cell.start()
            end = _LINE_END.search(text, start)
            return [*cells, *line.split(delimiter)], end.end() if end else len(text)
        cells.append(cell["plain"] if quoted is None else quoted.replace('""', '"').replace("\r\n", "\n"))
        if cell["end"] is not None:
            return cells, start


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """The pattern for one cell and the delimiter or line end after it."""
    between = r"[ \t]++" if delimiter == SPACES else re.escape(delimiter)
    padding = r"[ \t]*+" if delimiter == SPACES else " *+"
    cell = rf'"(?P<quoted>(?:[^"]++|"")*+)"|(?P<plain>(?:(?!{between})[^\r\n])*+)'
    after = rf"{padding}(?P<end>\r\n|\n|\r|\Z)|{'' if delimiter == SPACES else padding}{between}"
    return re.compile(rf"{padding}(?:{cell})(?:{after})")
