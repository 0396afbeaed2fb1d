"""What the first lines of a delimited table say: its delimiter, where it begins, and the names of its columns."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

import pyarrow as pa

from zarrloader.tables import cells
from zarrloader.tables.cells import PossibleTypes, Seen
from zarrloader.tables.spelling import AS_TEXT, spelling_of
from zarrloader.text import listing

#: Of two that fit as well, the first is taken: a file with semicolons has commas in its numbers.
_DELIMITERS = "\t;,|"
_MOST_LINES, _MOST_CELLS, _MOST_TITLE_LINES = 200, 100_000, 10
#: A quoted cell counts as one only between delimiters, whichever they are.
_QUOTED = r'(?<![^\t;,| \r\n])"(?:[^"]++|"")*+"(?![^\t;,| \r\n])'
_LINE = re.compile(rf"((?:{_QUOTED}|[^\r\n])*+)(\r\n|\n|\r|\Z)")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?')
_NUMBERS_WITH_SPACES = re.compile(r"[-+.\deE]+( [-+.\deE]+)+")
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
#: Columns may be named by years or wavelengths. Such names are at least so many, and so large.
_LEAST_NUMBERED, _LEAST_NUMBER = 3, 100
_LONGEST_CELL = 1000


@dataclass
class Dialect:
    delimiter: str
    terminator: str
    #: The text before the first row.
    preamble: str
    #: Empty for a column without one.
    names: list[str]
    #: Whether a space follows every delimiter.
    is_spaced: bool = False
    #: Each completes a sentence that begins with the file's name.
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Line:
    text: str
    start: int
    end: int

    def width(self, delimiter: str) -> int:
        return 1 + re.sub(_QUOTED, "", self.text).count(delimiter)

    def cells(self, delimiter: str) -> list[str]:
        """Long ones are cut short."""
        text = re.sub(_QUOTED, lambda cell: cell[0] if len(cell[0]) < _LONGEST_CELL else "text", self.text)
        try:
            return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter), [""])]
        except csv.Error:
            return [cell[:_LONGEST_CELL] for cell in text.split(delimiter)]


def find_dialect(text: str, is_whole: bool) -> Dialect | None:
    """From a file's beginning. None if that has no cell."""
    lines = [_Line(line[1], *line.span()) for line, _ in zip(_LINE.finditer(text), range(_MOST_LINES))]
    if not is_whole and len(lines) > 2:
        lines = [line for line in lines if line.end < len(text)]
    lines = [line for line in lines if line.text.strip(f"{_DELIMITERS} \x1a")]
    hint = _EXCEL_HINT.fullmatch(lines[0].text) if lines else None
    if len(lines) <= bool(hint):
        return None
    delimiter = hint[1] if hint and hint[1].isascii() else _choose_delimiter(lines)
    lines = lines[1:] if hint else lines
    width = Counter(line.width(delimiter) for line in lines[::-1]).most_common(1)[0][0]
    titles = _count_titles(lines, delimiter, width)
    remarks = [f"begins with {lines[0].text[:60]!r}, which is taken for a title and passed over."] if titles else []
    lines = lines[titles:]

    first = replace(lines[0], text=lines[0].text.removeprefix("# "))  # NumPy writes its header as a comment
    names = first.cells(delimiter)
    if _lacks_name_of_first(first, delimiter, width):
        names = ["", *names]
    elif len(names) == width - 1 and all(line.text.endswith(delimiter) for line in lines[1:]):
        names = [*names, ""]
    body = [row for line in lines[1 : 2 + _MOST_CELLS // width] if len(row := line.cells(delimiter)) == len(names)]
    is_header, doubt = _judge(names, body)
    spaced = re.compile(rf"[^{re.escape(delimiter)}]*+(?:{re.escape(delimiter)} [^{re.escape(delimiter)}]*+)+")
    is_spaced = all(spaced.fullmatch(line.text) for line in lines)
    return Dialect(
        delimiter,
        "\r" if text[first.end - 1 : first.end] == "\r" else "\n",
        text[: first.end if is_header else lines[0].start],
        names if is_header else [f"column{number}" for number in range(1, len(names) + 1)],
        is_spaced,
        [*remarks, *([doubt] if doubt else [])],
    )


def _choose_delimiter(lines: list[_Line]) -> str:
    def agreeing(delimiter: str) -> int:
        width, lines_with_it = Counter(line.width(delimiter) for line in lines).most_common(1)[0]
        return lines_with_it if width > 1 else 0

    best = max(_DELIMITERS, key=agreeing)
    if lines[1:] and lines[0].width(best) == 1 and all(_DECIMAL_COMMA.fullmatch(line.text) for line in lines[1:]):
        return ";"  # of which a single column has none
    if agreeing(best):
        return best
    is_from_r = lines[0].text.startswith('"') and '" "' in lines[0].text
    if (is_from_r or _NUMBERS_WITH_SPACES.fullmatch(lines[-1].text)) and 2 * agreeing(" ") > len(lines):
        return " "
    return max(",\t;|", key=lines[0].width)


def _lacks_name_of_first(header: _Line, delimiter: str, width: int) -> bool:
    """R gives its row names no column name."""
    return header.width(delimiter) == width - 1 and (delimiter == "\t" or header.text.startswith('"'))


def _count_titles(lines: list[_Line], delimiter: str, width: int) -> int:
    """Comments, and lines with a single text or few cells above a line of names."""
    for number, line in enumerate(lines[:-1]):
        filled = [cell for cell in line.cells(delimiter) if cell]
        is_comment = line.text.startswith("#") and line.text.removeprefix("# ").count(delimiter) != width - 1
        is_alone = len(filled) == 1 and (width > 2 or (width == 2 and line.cells(delimiter)[1:2] != filled))
        is_short = line.width(delimiter) < width and not any(_are_values(lines[number + 1].cells(delimiter)[:1]))
        is_short = is_short and not _lacks_name_of_first(line, delimiter, width)
        is_title = (is_alone or is_short) and number < _MOST_TITLE_LINES and not any(_are_values(filled[:1]))
        if not (is_comment or is_title):
            all_are_comments = all(earlier.text.startswith("#") for earlier in lines[:number])
            return number if all_are_comments or not any(_are_values(filled)) else 0
    return 0


def _survey(columns: list[list[str]]) -> list[cells.Cells]:
    return cells.survey([pa.array(column, pa.string()) for column in columns])


def _are_values(row: list[str]) -> list[bool]:
    """For each cell, whether it is a number, a flag or a date."""
    return [bool(each.seen & Seen.VALUE and each.fits) for each in _survey([[cell] for cell in row])]


def _judge(first: list[str], body: list[list[str]]) -> tuple[bool, str | None]:
    """Whether the first line is a header, and what to say where that is a guess."""
    columns = [[row[number] for row in body] for number in range(len(first))]
    below = _survey(columns)
    typed = [number for number, each in enumerate(below) if each.seen & Seen.VALUE and each.fits]
    own = _survey([[cell] for cell in first])
    if any(not _is_like(own[number], below[number]) for number in typed):
        return True, None
    shown = listing(first, 4)
    without = (
        f"has no header: its first line ({shown}) is taken as a row, and the columns are named column1 and so on. "
        "If that line does name them, give them names that no cell below could be."
    )
    if not any(own[number].seen & Seen.VALUE for number in typed):
        recurs = [cell in column for cell, column in zip(first, columns) if cell]
        is_repeated_header = len(first) > 1 and first in body
        is_row = bool(recurs) and 2 * sum(recurs) >= len(recurs) and not is_repeated_header
        is_row = is_row if body else any(_are_values(first))
        return (False, without) if is_row else (True, None)
    if _are_numbered(first, [first[number] for number in typed if first[number]], columns):
        return True, f"has numbers in its first line ({shown}), which is taken as the header. If it is a row, add one."
    return False, without


def _is_like(cell: cells.Cells, column: cells.Cells) -> bool:
    both = cell.joined(column)
    return spelling_of(both) is not AS_TEXT or bool(both.fits & (PossibleTypes.LOCAL_DATE | PossibleTypes.NUMBER))


def _are_numbered(first: list[str], numbers: list[str], columns: list[list[str]]) -> bool:
    """As pandas names columns 0, 1, 2, and as people name them by years or wavelengths beside a column of names."""
    if len(numbers) + (not first[0]) > 1 and all(cell == str(number) for cell, number in zip(numbers, count())):
        return True
    try:
        values = list(map(float, numbers))
    except ValueError:
        return False
    rise = len(values) >= _LEAST_NUMBERED and values[0] >= _LEAST_NUMBER and all(a < b for a, b in pairwise(values))
    outlines = [{re.sub(r"\d+", "0", cell) for cell in column} for column in columns]
    others = [re.sub(r"\d+", "0", cell) in seen for cell, seen in zip(first, outlines) if cell not in numbers]
    return rise and bool(others) and not any(others)
