"""A table cut into lines and cells, in one of the ways in which it may be meant."""

from __future__ import annotations

from typing import NamedTuple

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


class Grid(NamedTuple):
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
