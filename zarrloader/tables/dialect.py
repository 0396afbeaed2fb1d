"""Finds the dialect of a delimited table from its first lines: its delimiter, its line ends and its use of quotes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from zarrloader.tables.grid import SPACES, cut_text

COMMENT_MARKS = ("#", "%")
#: If two delimiters fit equally well, the earlier one is taken. A file with semicolons often has commas in its numbers.
_DELIMITERS = ("::", "\t", ";", ",", "|")
#: Arrow needs a delimiter of one character, so this one replaces "::" and the spaces after a path.
_STAND_IN = "\x1f"
_JUDGED_LINES = 200
#: A quoted cell. It must lie between possible delimiters or line ends.
_QUOTED = re.compile(r'(?<![^\t;,| \r\n])"(?:[^"]++|"")*+"(?![^\t;,| \r\n])')
_EXCEL_HINT = re.compile(r'\s*"?sep=([\t -~])"?[,;]*(\r\n|\n|\r)')
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|\d*\.\d*)([eE][-+]?\d+)?|[nN]a[nN]|NA|-?[iI]nf|\?")
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
_PATH_AND_LABEL = re.compile(r"\S.*?\.[A-Za-z]\w{1,4} +\S.*")
#: The spaces after a path, or else after the first word.
_AFTER_PATH = r"(?m)^([^\r\n]*?\.[A-Za-z]\w*|\S+) +"


class TextLine(NamedTuple):
    """One line of a table, cut into its cells."""

    number: int
    cells: list[str]
    #: The line without its line end, and then its range in the text that it was cut from.
    text: str
    start: int
    stop: int

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return [cell for cell in self.cells if cell]

    @property
    def shown(self) -> str:
        """The line's number and beginning, for messages."""
        return f"line {self.number:,} ({self.text.strip()[:60]!r})"


@dataclass(frozen=True)
class Dialect:
    """How the text of a table is cut into lines and cells."""

    delimiter: str
    terminator: str = "\n"
    #: For the delimiter " ": whether any run of spaces and tabs separates two cells.
    is_aligned: bool = False
    #: For the delimiter " ": whether each line is a path and a label, so that only the spaces after the path separate
    #: cells.
    is_list: bool = False
    #: Whether a cell may be quoted.
    has_quotes: bool = True
    #: Whether a space follows every delimiter, as in "a, b, c". That space is not part of the cell.
    is_spaced: bool = False

    @property
    def separator(self) -> str:
        """The single character between the cells of a ``normalised`` text."""
        return _STAND_IN if self.is_list or len(self.delimiter) > 1 else self.delimiter

    def with_spacing_of(self, rows: Sequence[TextLine]) -> Dialect:
        """The same dialect, with ``is_spaced`` set from these rows."""
        text, mark = _QUOTED.sub('""', "\n".join(row.text for row in rows)), re.escape(self.delimiter)
        is_spaced = self.delimiter != SPACES and f"{self.delimiter} " in text and not re.search(f'{mark}[^ "\n]', text)
        return replace(self, is_spaced=is_spaced)

    def lines(self, text: str, first_number: int = 1) -> Iterator[TextLine]:
        """Cut a text into lines and cells. Blank lines are left out."""
        single_spaces = self.delimiter == " " and not self.is_aligned and not self.is_list
        # To cut_text, a space means any run of them. The stand-in has the same length, so places stay as they are.
        cut = cut_text(text.replace(" ", _STAND_IN), _STAND_IN) if single_spaces else cut_text(text, self.delimiter)
        for line, start, stop in cut:
            row = text[start:stop].rstrip("\r\n")
            cells = [cell.replace(_STAND_IN, " ") for cell in line.cells] if single_spaces else line.cells
            if self.is_list:
                cells = re.sub(_AFTER_PATH, rf"\1{_STAND_IN}", row.strip()).split(_STAND_IN)
            if any(cells) and row.strip("\x1a"):
                yield TextLine(line.number + first_number - 1, cells, row, start, stop)

    def normalised(self, text: bytes) -> bytes:
        """Rewrite whole lines for Arrow's parser, with one ``separator`` between their cells."""
        if self.is_list:
            return re.sub(_AFTER_PATH.encode(), rf"\1{_STAND_IN}".encode(), text)
        if self.is_aligned:
            return _with_single_spaces(text)
        if self.is_spaced and self.has_quotes and b' "' in text:  # Arrow sees a quote only right after the delimiter
            quoted = rb'(?:\A|(?<=[%b\r\n])) *+("(?:[^"]++|"")*+")' % re.escape(self.delimiter).encode()
            return re.sub(quoted, rb"\1", text)
        return text.replace(self.delimiter.encode(), _STAND_IN.encode()) if len(self.delimiter) > 1 else text


def _with_single_spaces(text: bytes) -> bytes:
    """Replace each run of spaces and tabs between cells by one space, and remove those at the ends of lines."""
    characters = np.frombuffer(b"\n" + text + b"\n", np.uint8)
    is_space = (characters == ord(" ")) | (characters == ord("\t"))
    if b'"' in text:
        is_space &= ~np.bitwise_xor.accumulate(characters == ord('"'))
    if b"\t" in text:
        characters = np.where(is_space, np.uint8(ord(" ")), characters)
    if (repeats := is_space[1:] & is_space[:-1]).any():
        characters = characters[np.append(True, ~repeats)]
    single = characters.tobytes().replace(b"\n ", b"\n").replace(b" \n", b"\n")
    return (single.replace(b"\r ", b"\r").replace(b" \r", b"\r") if b"\r" in single else single)[1:-1]


def hint_length(text: str) -> int:
    """The length of a first line such as ``sep=;``, which tells Excel the delimiter. It is 0 without such a line."""
    return hint.end() if (hint := _EXCEL_HINT.match(text)) else 0


def find_dialect(text: str, is_named_csv: bool) -> Dialect:
    """Find the dialect from the text of a file's first whole lines."""
    text_without_quoted = _QUOTED.sub('""', text)
    terminator = "\r" if re.match(r"[^\r\n]*\r++(?!\n)", text_without_quoted) else "\n"
    if hint := _EXCEL_HINT.match(text):
        return Dialect(hint[1], terminator)
    filled = [row[0] for row in re.finditer(r"[^\r\n]+", text_without_quoted) if row[0].strip("\t;,| \x1a")]
    rows = list(islice((row for row in filled if not row.startswith(COMMENT_MARKS)), _JUDGED_LINES)) or filled
    dialect = _choose(rows or [""], is_named_csv)
    return replace(dialect, terminator=terminator, has_quotes=dialect.separator != _STAND_IN)


def _agreeing(widths: list[int]) -> int:
    """Count the lines that have the commonest number of cells.

    If that number is 1, no delimiter was found: return 0.
    """
    counts = Counter(widths)
    width, lines = max(counts.items(), key=lambda item: (item[1], item[0] == widths[-1]))
    return lines if width > 1 else 0


def _choose(rows: list[str], is_named_csv: bool) -> Dialect:
    """Choose the delimiter on whose number of cells the most lines agree, with exceptions for look-alikes."""
    agreeing = {delimiter: _agreeing([row.count(delimiter) + 1 for row in rows]) for delimiter in _DELIMITERS}
    if is_named_csv or not re.match(r"\w+::", rows[-1]):  # "::" also occurs in C++ names and IPv6 addresses
        agreeing["::"] *= agreeing["::"] > max(agreeing[each] for each in _DELIMITERS[1:])
    best = max(_DELIMITERS, key=agreeing.__getitem__)
    if agreeing[best] and rows[0].count(best) == 1 and rows[0].rstrip().endswith(best) and rows[0].count(",") > 1:
        best = "," if agreeing[","] >= agreeing[best] else best  # the other one only ends each line
    if best == "," and agreeing["|"] >= agreeing[","] > 0 and rows[0].count("|") > rows[0].count(","):
        best = "|"
    if rows[1:] and best not in rows[0] and all(map(_DECIMAL_COMMA.fullmatch, rows[1:])):
        return Dialect(";")  # one column of numbers with decimal commas, so no delimiter occurs
    spaced = _set_apart_by_spaces(rows, best if agreeing[best] else None, agreeing[best], is_named_csv)
    if spaced or agreeing[best]:
        return spaced or Dialect(best)
    # With a title or a footer, a short table may have more lines without its delimiter than with it.
    return Dialect(max(",\t;|", key=lambda each: max(row.count(each) for row in rows[:1])))


def _set_apart_by_spaces(rows: list[str], other: str | None, with_other: int, is_named_csv: bool) -> Dialect | None:
    """The dialect of a table whose cells are separated by spaces, or None if they are not.

    ``other`` is the best of the other delimiters, if there is one, and ``with_other`` lines agree on it.
    """
    widths = [len(row.split()) for row in rows]
    agreeing, middle = _agreeing(widths), rows[len(rows) // 2]
    words = middle.split()
    numbers = sum(bool(_NUMBER.fullmatch(word)) for word in words[:100]) / max(1, len(words[:100]))
    are_paths = not other and not is_named_csv and all(map(_PATH_AND_LABEL.fullmatch, rows[len(rows) > 1 :]))
    if are_paths and agreeing < len(rows):
        return Dialect(SPACES, is_list=True)
    if other == "\t":  # aligned with both, or with more than one tab where a number is short
        is_mixed = bool(re.search(r"\d  +-?\d", middle)) and agreeing >= with_other
        fits = numbers >= 1 / 2 and (is_mixed or (agreeing == len(rows) and with_other < agreeing))
    elif other:  # the commas may be decimal marks
        fits = other == "," and numbers == 1 and all("," in word for word in words) and agreeing >= with_other
    else:
        has_one_title = widths[0] == 1 and numbers < 1 and len(words) == 2  # as a column of Room 1, Room 2 has
        has_numbers = (numbers > 1 / 2 if is_named_csv else numbers > 0) and not has_one_title
        is_prose = numbers < 1 / 2 and agreeing < 0.9 * len(rows)
        is_even = not is_named_csv and len(words) > 2 and agreeing >= max(5, 0.9 * len(rows))
        fits = (has_numbers and not is_prose) or is_even or are_paths or rows[0].startswith('"" ""')
    if not fits or (2 * agreeing <= len(rows) and numbers < 1) or not agreeing:
        return None
    # Between single spaces, pandas writes nothing for a missing value.
    has_empty_cells = _agreeing([row.count(" ") + 1 for row in rows]) == len(rows) > agreeing
    return Dialect(SPACES, is_aligned=not has_empty_cells or len(set(map(len, rows))) == 1)
