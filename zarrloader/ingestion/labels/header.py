"""The names of a table's columns, among titles, units and rows about other files."""

from __future__ import annotations

import re
from collections import Counter

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.cells import DECIMAL, INTEGER
from zarrloader.ingestion.labels.matching import without_extension
from zarrloader.ingestion.labels.table import KeyedTable, Line


def column_names(table: KeyedTable, used: list[Line]) -> dict[int, str]:
    """By position, the columns that have values in the lines that are used, apart from the key."""
    header = _find_header(table, first_used=min(line.number for line in used))
    if header and _lacks_name_of_key(table, header, used):
        header = ["", *header]
    width = max(len(line.cells) for line in used)
    columns = [i for i in range(width) if i != table.key_column and any(line.cell(i) for line in used)]
    if not header:
        return {i: "label" if i == columns[0] else f"column{i + 1}" for i in columns}

    for line in used:
        if any(line.cells[len(header) :]):
            raise SourceError(
                f"{table.origin}, line {line.number} has more cells than the header. "
                f"Quote values with {table.delimiter!r}."
            )
    if not header[0]:  # a data frame's index
        columns = [i for i in columns if i > 0]
    names = {i: header[i] or f"column{i + 1}" for i in columns}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise SourceError(f"{table.origin} has two columns named {repeated[0]!r}. Rename one.")
    return names


def _find_header(table: KeyedTable, first_used: int) -> list[str]:
    """The last line before the first used one that is no title, line of units or line about some other file."""
    above = [line for line in table.lines if line.number < first_used]
    data = table.lines[len(above) :]
    key_outlines = {_outline(line.cell(table.key_column)) for line in data}
    known_values = {value for line in data for value in _values(table, line)}
    for place in reversed(range(len(above))):
        line = above[place]
        key, values = line.cell(table.key_column), _values(table, line)
        key_like_data = key and (_outline(key) in key_outlines or key != without_extension(key))
        values_like_data = all(value in known_values or DECIMAL.fullmatch(value[1]) for value in values)
        previous = above[place - 1].cells if place else []
        units = key in ("", "-") and len(previous) == len(line.cells) and all(previous)
        if not (key_like_data or values_like_data or units):
            return line.cells
    return []


def _values(table: KeyedTable, line: Line) -> list[tuple[int, str]]:
    return [(i, cell) for i, cell in enumerate(line.cells) if cell and i != table.key_column]


def _outline(text: str) -> str:
    """Equal for names that differ only in their numbers."""
    return re.sub(r"[0-9]+", "0", text)


def _lacks_name_of_key(table: KeyedTable, header: list[str], used: list[Line]) -> bool:
    """R leaves out the name of its row names. An unquoted decimal comma looks much the same."""
    one_short = table.key_column == 0 and all(len(line.cells) > len(header) and line.cells[-1] for line in used)
    split_decimals = any(all(map(INTEGER.fullmatch, line.cells[-2:])) for line in used)
    return one_short and not split_decimals
