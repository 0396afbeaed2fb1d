"""Text tables: delimited ones, and lists of ``path label`` lines."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.cells import clean
from zarrloader.ingestion.labels.grid import Grid, Line
from zarrloader.sources.tables.decoding import ADVICE, MOST_NUL_SHARE, assume_encoding, encoding_notice

_DELIMITERS = ",;\t|"
#: Where paths or labels hold spaces, a line is cut once: after an extension, its first word, or before its last.
_CUTS = (re.compile(r"(.*?\.[A-Za-z]\w*) +(.*)"), re.compile(r"(\S+) +(.*)"), re.compile(r"(.*\S) +(\S+)"))


class Decoded(NamedTuple):
    text: str
    #: Says which encoding was used, unless that was UTF-8.
    notice: str | None


def decode(data: bytes, encoding: str | None, origin: str) -> Decoded:
    text, used = _as_told(data, encoding, origin) if encoding else assume_encoding(data)
    if used is None or text.count("\0") > MOST_NUL_SHARE * len(text):
        raise SourceError(
            f"{origin} is not text in {encoding or 'UTF-8 or Windows-1252'}. Name its encoding, {ADVICE}."
        )
    if not text.strip():
        raise SourceError(f"{origin} is empty. Check its path.")
    return Decoded(text, encoding_notice(origin, text, used, was_told=bool(encoding)))


def _as_told(data: bytes, encoding: str, origin: str) -> tuple[str, str]:
    try:
        return data.decode(encoding).removeprefix("\ufeff"), encoding
    except UnicodeError as error:
        raise SourceError(f"{origin} is not {encoding} text: {error}. Give another --encoding.") from None


def delimited_grids(text: str, origin: str) -> Iterator[Grid]:
    for delimiter in _DELIMITERS:
        if delimiter in text:
            yield Grid(origin, _parsed(text, delimiter), delimiter)


def spaced_grids(text: str, origin: str) -> Iterator[Grid]:
    """The ways to read a list whose columns are set apart by spaces, likeliest first."""
    # NumPy's savetxt writes its header as a comment.
    rows = [row.strip().removeprefix("# ") for row in io.StringIO(text.replace("\t", "  "), newline=None)]
    words = _parsed("\n".join(rows), " ")
    aligned = _lines([re.split(" {2,}", row) for row in rows])
    for lines in (words, aligned):
        if len({len(line.cells) for line in lines if len(line.cells) > 1}) == 1:
            yield Grid(origin, lines, " ")
    for cut in _CUTS:
        cells = [parts.groups() if (parts := cut.fullmatch(row)) else row.split(" ", 1) for row in rows]
        yield Grid(origin, _lines([list(row) for row in cells]), " ", cut_once=True)


def _parsed(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [Line(reader.line_num, [clean(cell) for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [line for line in lines if any(line.cells)]


def _lines(rows: list[list[str]]) -> list[Line]:
    return [Line(number, [clean(cell) for cell in row]) for number, row in enumerate(rows, 1) if any(row)]
