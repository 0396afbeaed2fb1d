"""Finds the lines below a delimited table's last row, such as totals, page numbers and notes.

A line is dropped only if it is certainly no row. If it could be either, ingest stops and asks for ``--footer``.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from zarrloader.arrays import Array
from zarrloader.tables.dialect import TextLine
from zarrloader.tables.line_sample import EMPTY, NUMBER, WORD, LineSample
from zarrloader.tables.table import SuggestedOptions, UnclearTable

#: A footer is looked for in this many last lines.
SEARCHED_LINES = 40
_TOTAL = re.compile(
    r"((grand|sub|overall)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|average|mean|mittelwert)"
    r"( ?[:(].*| général| general| result| [\d.,]+( \w+)?)?",
    re.IGNORECASE,
)
#: Spreadsheets put a group's name before or after the word.
_TOTAL_OF_A_GROUP = re.compile(r".{1,40} (sub-?)?total|(sub-?)?total .{1,40}", re.IGNORECASE)
_NOTE = re.compile(
    r"(page|seite) \d+( ?(of|von|/) ?\d+)?$|(sources?|notes?|quelle|footnotes?|data from database|last updated) ?:|"
    r"(generated|exported|printed|created|downloaded|retrieved) ?(:|(on|at|by|from|with) )|end of |©|copyright |"
    r"\*+ ?\w|\(?\d+ (rows?|records?)\b|[-=_*`]{3,}",
    re.IGNORECASE,
)
#: The relative error that a sum may have, because a spreadsheet saves it rounded as it is shown.
_SUM_TOLERANCE = 1e-3


class _LastLine(Enum):
    """What one of a table's last lines is judged to be."""

    FOOTER = auto()
    ROW = auto()
    UNCLEAR = auto()


def is_plainly_a_row(line: TextLine, head: LineSample) -> bool:
    """A quick test that the last line of most tables passes. Such a table has no footer, and needs no closer look."""
    if len(line.cells) != head.width or not line.cells[0] or _TOTAL.fullmatch(line.cells[0]) or _is_a_note(line):
        return False
    return any(line.cells[column].lstrip("-")[:1].isdigit() for column in np.flatnonzero(head.column_kinds(0) > WORD))


def _is_a_note(line: TextLine) -> bool:
    return bool(_NOTE.match(line.text.lstrip(' "')) or _NOTE.match(line.filled[0]))


def refuse_subtotals(head: LineSample, rows: int, names: Sequence[str], has_dtype: Sequence[bool], url: str) -> None:
    """Stop if one of the first ``rows`` lines is called a total, and has the sums of the lines since the last such.

    A total in a column that has a ``--dtype`` is one of its classes.
    """
    start = 0
    for number, line in enumerate(head.lines[:rows]):
        words = (at for at in np.flatnonzero(head.kinds[number] == WORD).tolist() if not has_dtype[at])
        totals = [at for at in words if _TOTAL.fullmatch(line.cells[at]) or _TOTAL_OF_A_GROUP.fullmatch(line.cells[at])]
        if not totals:
            continue
        values, above = head.numbers[number], head.numbers[start:number]
        is_sum = np.isclose(values, np.nansum(above, axis=0), rtol=_SUM_TOLERANCE)[np.isfinite(values) & (values != 0)]
        if len(above) > 1 and is_sum.any() and 2 * is_sum.sum() >= len(is_sum):
            raise UnclearTable(
                f"{url}: {line.shown} has the sums of the rows above it. Remove such lines.",
                [SuggestedOptions("If they are rows", categories=(names[totals[0]],), are_columns_of_data=True)],
            )
        start = number + 1


class FooterFinder:
    """Compares a table's last lines, in ``tail``, with its first rows, in ``head``.

    ``sums_above`` gives the sum of each column over the rows above a line. Those sums are complete only if the table
    has a single page, which ``is_whole`` says.
    """

    def __init__(
        self, head: LineSample, tail: LineSample, sums_above: Callable[[TextLine], Array], is_whole: bool
    ) -> None:
        self._head, self._tail, self._sums_above, self._is_whole = head, tail, sums_above, is_whole
        self._kinds = head.column_kinds(0)

    def first_line(self, url: str, has_dtype: Sequence[bool]) -> TextLine | None:
        """The footer's first line, or None if there is no footer. Raises ``UnclearTable`` if the lines do not tell.

        ``has_dtype`` marks the columns that have a ``--dtype``. The user expects words in those, so a word is no sign
        there.
        """
        lines, verdicts = self._tail.lines, []
        for number in reversed(range(len(lines))):
            if (verdict := self._judge(number)) is _LastLine.ROW:
                break
            verdicts.append(verdict)
        first = len(lines) - len(verdicts)
        if not verdicts or (first == 0 and self._is_whole):
            return None
        # Whatever follows the certain beginning of a footer is part of it.
        if verdicts[-1] is _LastLine.FOOTER:
            return lines[first]
        certain = next((first + at for at, each in enumerate(verdicts[::-1]) if each is _LastLine.FOOTER), len(lines))
        misplaced = (self._kinds > WORD) & (self._tail.kinds[first] == WORD)
        if misplaced.any() and np.array(has_dtype)[misplaced].all() and len(lines[first].cells) == self._tail.width:
            return lines[certain] if certain < len(lines) else None
        ways = [SuggestedOptions("If it begins a footer", footer=_count(lines[first:]))]
        if len(lines[first].cells) == self._tail.width:
            ways.append(SuggestedOptions("If it is a row", footer=_count(lines[certain:])))
        raise UnclearTable(f"{url}: {lines[first].shown} is unlike the rows above it.", ways)

    def row_from(self, first_line: int) -> str | None:
        """Describe the first line that ``--footer`` would skip, if it looks like a row. Otherwise return None."""
        for number, line in enumerate(self._tail.lines):
            if line.number >= first_line:
                is_row = len(line.cells) == self._tail.width and self._judge(number) is _LastLine.ROW
                return line.shown if is_row else None
        return None

    def _judge(self, number: int) -> _LastLine:
        """Judge one line of ``tail``. A word is "misplaced" if it stands in a column of numbers, times or flags."""
        line, own, typed = self._tail.lines[number], self._tail.kinds[number], self._kinds > WORD
        column = next(at for at, cell in enumerate(line.cells) if cell)
        is_whole, label = len(line.cells) == self._tail.width, line.cells[column]
        is_misplaced = column < len(own) and typed[column] and own[column] == WORD
        has_values = bool((own[typed] > WORD).any())
        if _TOTAL.fullmatch(label) and not self._recurs(label, column, line):
            is_certain = is_misplaced or not is_whole or self._is_sum(number, True) is _LastLine.FOOTER
            return _LastLine.FOOTER if is_certain else _LastLine.UNCLEAR if has_values else _LastLine.ROW
        is_alone = len(line.filled) == 1 and self._tail.width > 1
        is_set_apart = number > 0 and self._is_after_blank_line(number)
        lacks_values = not has_values and (is_set_apart or (own[typed] == WORD).any())
        if _is_a_note(line) and (is_misplaced or is_alone or lacks_values or not is_whole):
            return _LastLine.FOOTER
        if has_values:
            lacks_key = is_whole and column > 0 and (self._head.kinds[:-1, 0] != EMPTY).sum() >= self._rows_above(line)
            return self._is_sum(number) if lacks_key and not (own == WORD).any() else _LastLine.ROW
        if self._tail.width == 1 or not re.search(r"[^\W\d]{2}", label) or own.max() == EMPTY:
            return _LastLine.ROW
        if len(line.filled) == 1 and (is_misplaced and column == 0 or is_set_apart):
            return _LastLine.FOOTER
        if is_whole:
            return _LastLine.UNCLEAR if is_misplaced else _LastLine.ROW
        return _LastLine.FOOTER if is_set_apart and typed.any() else _LastLine.UNCLEAR

    def _rows_above(self, line: TextLine) -> int:
        return sum(row.number < line.number for row in self._head.lines[:-1])

    def _is_after_blank_line(self, number: int) -> bool:
        """Whether a blank line comes before this line, although there is none between the two lines above it."""
        steps = np.diff([line.number for line in self._tail.lines[max(0, number - 2) : number + 1]])
        return bool(steps[-1] > 1 and (len(steps) == 1 or steps[0] == 1))

    def _recurs(self, label: str, column: int, line: TextLine) -> bool:
        """Whether a label such as "total" also occurs higher up in its column.

        It is then one of the column's classes.
        """
        earlier = (each for each in (*self._head.lines, *self._tail.lines) if each.number < line.number)
        return any(each.cells[column : column + 1] == [label] for each in earlier)

    def _is_sum(self, number: int, is_labelled: bool = False) -> _LastLine:
        """Judge a line by whether its numbers are the sums of their columns.

        ``is_labelled`` says that it is called a total.
        """
        line = self._tail.lines[number]
        values = np.where(self._kinds == NUMBER, self._tail.numbers[number], np.nan)
        given, sums = np.isfinite(values) & (values != 0), self._sums_above(line)
        if not given.any() or self._rows_above(line) < 2:
            return _LastLine.ROW
        if not self._is_whole:
            return _LastLine.UNCLEAR if (np.abs(values) >= np.abs(sums))[given].all() else _LastLine.ROW
        is_equal = np.isclose(values, sums, rtol=_SUM_TOLERANCE)[given]
        if is_labelled and is_equal.any():
            return _LastLine.FOOTER
        return _LastLine.UNCLEAR if is_equal.all() else _LastLine.ROW


def _count(lines: Sequence[TextLine]) -> int:
    """The value of ``--footer`` that skips these lines, which counts the blank lines between them too."""
    return lines[-1].number - lines[0].number + 1 if lines else 0
