"""A table's text, and the column of it that names what it labels."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.names import parent_storage
from zarrloader.ingestion.labels.cells import clean
from zarrloader.ingestion.labels.matching import Matcher

_DELIMITERS = ",;\t|"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class KeyedTable:
    """A table's lines that are not blank, and which of its columns holds names."""

    origin: str
    delimiter: str
    lines: list[Line]
    key_column: int
    #: How many items that column names.
    matched: int
    #: Whether most names occur again and again, as when files are named after the classes in a column.
    repeats: bool

    @property
    def keyed_by_row_numbers(self) -> bool:
        """A nameless first column is a data frame's index."""
        return self.key_column == 0 and not self.lines[0].cell(0)


@dataclass(frozen=True)
class Table:
    origin: str
    text: str

    def keyed_by(self, matcher: Matcher) -> KeyedTable | None:
        """The delimiter and column under which the most items are named."""
        best = None
        for candidate in self._candidates(matcher):
            if best is None or _is_better(candidate, best):
                best = candidate
        return best

    def _candidates(self, matcher: Matcher) -> Iterator[KeyedTable]:
        for delimiter in _DELIMITERS:
            lines = self._lines(delimiter) if delimiter in self.text else []
            for column in range(max((len(line.cells) for line in lines), default=0)):
                keys = {line.cells[column] for line in lines if len(line.cells) > max(1, column)}
                matched = {item for key in keys if key for item in matcher.match(key)}
                if matched:
                    repeats = len(lines) > 2 * len(keys)
                    yield KeyedTable(self.origin, delimiter, lines, column, len(matched), repeats)

    def _lines(self, delimiter: str) -> list[Line]:
        reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [Line(reader.line_num, [clean(cell) for cell in row]) for row in reader]
        except csv.Error:
            return []
        return [line for line in lines if any(line.cells)]


def _is_better(candidate: KeyedTable, best: KeyedTable) -> bool:
    if candidate.matched != best.matched:
        return candidate.matched > best.matched
    # Row numbers can pass for the names 0, 1, 2...; a later column that does as well is likelier.
    return candidate.delimiter == best.delimiter and best.keyed_by_row_numbers


def read_table(location: str, storage_options: Mapping[str, Any] | None) -> Table:
    storage, key = parent_storage(location, storage_options)
    origin = storage.name(key)
    if storage.stat(key) is None:
        raise SourceError(f"The label table {origin} does not exist. Check the path of --labels.")
    data = storage.read(key)
    if data.startswith(_WORKBOOK_MAGICS):
        raise SourceError(f"{origin} is a workbook, not a text table. Save the sheet as CSV.")
    text = _decode(data)
    if not text.strip():
        raise SourceError(f"{origin} is empty, or is not text. Save the table as CSV in UTF-8.")
    return Table(origin, text)


def _decode(data: bytes) -> str:
    import charset_normalizer

    try:
        return data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError:
        return str(charset_normalizer.from_bytes(data, cp_isolation=["cp1252"], threshold=1).best() or "")
