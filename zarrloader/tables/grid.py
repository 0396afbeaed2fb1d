"""A table cut into lines and cells, in one of the ways in which it may be meant."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from zarrloader.sources.values import EXACT_INTEGERS

DELIMITERS = (",", ";", "\t", "|")
#: As a delimiter: any run of spaces and tabs.
SPACES = " "
_LINE_END = re.compile(r"\r\n|\n|\r")
#: A header lies within this many lines of the top.
_HEADER_LINES = 10


class Line(NamedTuple):
    number: int
    cells: list[str]
    #: Set where the lines of several sheets are read as one table.
    sheet: str = ""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def place(self) -> str:
        """As it follows the word "line"."""
        return f"{self.number} of {self.sheet}" if self.sheet else str(self.number)


class CellGrid(NamedTuple):
    #: What messages call it.
    origin: str
    #: Those that are not blank.
    lines: list[Line]
    #: Empty for a workbook.
    delimiter: str = ""
    #: Whether each line was cut at one of its spaces, so that cells may hold others.
    cut_once: bool = False

    def titles(self, column: int) -> set[str]:
        """What a column may be called, in lower case. Which line is the header is known only once the key is."""
        return {line.cell(column).casefold() for line in self.lines[:_HEADER_LINES]}

    @property
    def width(self) -> int:
        return max((len(line.cells) for line in self.lines), default=0)


def clean(text: str) -> str:
    """macOS and Linux spell an accented letter differently."""
    return unicodedata.normalize("NFC", text.rstrip("\0").strip())


def cell_text(value: object) -> str:
    """A value as a CSV file would hold it. A workbook has only floats, so whole ones are written as integers."""
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_INTEGERS:
        return str(int(value))
    return "" if value is None else clean(str(value))  # for a date that is ISO 8601, however the sheet shows it


def text_lines(text: str) -> list[str]:
    return _LINE_END.split(text)


def cut_lines(text: str, delimiter: str) -> Iterator[Line]:
    """The lines that are not blank."""
    for line, _, _ in cut_text(text, delimiter):
        if any(line.cells):
            yield line


def cut_text(text: str, delimiter: str) -> Iterator[tuple[Line, int, int]]:
    """Every line, and where it starts and stops in the text.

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
        tidy = str.strip if breaks == 1 and row.isascii() and "\0" not in row else clean  # which takes longer
        yield Line(number, list(map(tidy, cells))), start, stop
        start, number = stop, number + breaks


def _cells_with_quotes(text: str, start: int, delimiter: str) -> tuple[list[str], int]:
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
    """One cell, and the delimiter or the line's end after it."""
    between = r"[ \t]++" if delimiter == SPACES else re.escape(delimiter)
    padding = r"[ \t]*+" if delimiter == SPACES else " *+"
    cell = rf'"(?P<quoted>(?:[^"]++|"")*+)"|(?P<plain>(?:(?!{between})[^\r\n])*+)'
    after = rf"{padding}(?P<end>\r\n|\n|\r|\Z)|{'' if delimiter == SPACES else padding}{between}"
    return re.compile(rf"{padding}(?:{cell})(?:{after})")
