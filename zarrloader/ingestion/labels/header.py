"""Finds the header of a label table, once its key is known.

Above the first line that names a sample there may be a title, a header, a line of units, and lines about other files.
The header is the last of those that does not look like data or units.
"""

from __future__ import annotations

import re
from collections import Counter

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.matching import AnyExtensionMatcher, without_any_extension, without_extension
from zarrloader.ingestion.labels.table import KeyedTable
from zarrloader.ingestion.patterns import outline
from zarrloader.tables.grid import Line

_NUMBER = re.compile(r"[+-]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)


def column_names(table: KeyedTable, header: list[str], used: list[Line]) -> dict[int, str]:
    """Return the name of each column that has a value in the ``used`` lines, by position. The key is left out."""
    origin = table.grid.origin
    width = max(len(line.cells) for line in used)
    columns = [i for i in range(width) if i not in table.key_columns and any(line.cell(i) for line in used)]
    if not header:
        return {i: "label" if i == columns[0] else f"column{i + 1}" for i in columns}

    for line in used:
        if any(line.cells[len(header) :]):
            advice = f"Quote values with {table.grid.delimiter!r}" if table.grid.delimiter else "Name every column"
            raise SourceError(f"{origin}, line {line.place} has more cells than the header. {advice}.")
    if table.grid.cut_once and any(" " in name for name in header):
        raise SourceError(
            f"{origin}: its lines have different numbers of words, so it is not clear where the columns "
            f"{' '.join(header)!r} end. Set them apart with tabs or commas, or quote values with spaces."
        )
    if not header[0]:  # a data frame's index
        columns = [i for i in columns if i > 0]
    names = {i: header[i] or f"column{i + 1}" for i in columns}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise SourceError(f"{origin} has two columns named {repeated[0]!r}. Rename one.")
    return names


def empty_columns(header: list[str], used: list[Line]) -> list[str]:
    """Return the names of the columns that have no value in the ``used`` lines."""
    return [name for i, name in enumerate(header) if name and not any(line.cell(i) for line in used)]


def header_of(table: KeyedTable, used: list[Line]) -> list[str]:
    """Return the header's cells, or an empty list if there is none.

    ``used`` are the lines that name an item, in order.
    """
    header = _find_header(table, first_used=table.grid.lines.index(used[0]))
    return ["", *header] if header and _lacks_name_of_key(table, header, used) else header


def _find_header(table: KeyedTable, first_used: int) -> list[str]:
    """The last line before the first used one that is no title, line of units or line about some other file."""
    above, data = table.grid.lines[:first_used], table.grid.lines[first_used:]
    key_outlines = {(i, outline(line.cell(i))) for line in data for i in table.key_columns}
    known_values = {value for line in data for value in _values(table, line)}
    for place in reversed(range(len(above))):
        line = above[place]
        key, values = table.key(line), _values(table, line)
        key_like_data = any(
            cell and ((i, outline(cell)) in key_outlines or _is_a_name(table, line, i))
            for i, cell in zip(table.key_columns, key)
        )
        values_like_data = all(value in known_values or _NUMBER.fullmatch(value[1]) for value in values)
        previous = above[place - 1].cells if place else []
        units = set(key) <= {"", "-"} and len(previous) == len(line.cells) and all(previous)
        if not (key_like_data or values_like_data or units):
            return line.cells
    return []


def _is_a_name(table: KeyedTable, line: Line, column: int) -> bool:
    """Whether a cell in a key column is data: a file's name, or a value that other lines have too."""
    cell = line.cell(column)
    if len(table.key_columns) > 1:
        if any(other.cell(column) == cell and other.cells != line.cells for other in table.grid.lines):
            return True
    elif not isinstance(table.matcher, AnyExtensionMatcher):
        return cell != without_extension(cell) or bool(table.matcher.match(without_any_extension(cell)))
    extension = cell.removeprefix(without_any_extension(cell))  # R's columns have names such as file.name
    return bool(extension) and table.grid.lines[-1].cell(column).endswith(extension)


def _values(table: KeyedTable, line: Line) -> list[tuple[int, str]]:
    return [(i, cell) for i, cell in enumerate(line.cells) if cell and i not in table.key_columns]


def _lacks_name_of_key(table: KeyedTable, header: list[str], used: list[Line]) -> bool:
    """Whether the header is one cell short because R wrote it without a name for the row names.

    An unquoted decimal comma also makes lines longer than the header, so that case is ruled out.
    """
    one_short = table.key_columns == (0,) and all(len(line.cells) > len(header) and line.cells[-1] for line in used)
    split_decimals = any(re.fullmatch("[+-]?[0-9]+,[0-9]+", ",".join(line.cells[-2:])) for line in used)
    return one_short and not (split_decimals and table.grid.delimiter == ",")
