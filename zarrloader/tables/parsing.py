"""Gives types to text cells that are in memory, by the same rules as for a data table.

Label tables and the names of folders are parsed here. In every function, ``wanted`` is the type that ``--dtype`` or an
existing store gives a column, if either does. With ``TEXT`` the cells stay as they are, and with a numeric type 007
becomes 7. The caller casts the result to that type.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.tables.table import RequestedTypes, UnclearTable

#: Text without a match cannot be a number, a time or a flag. So most folder names are typed without importing pyarrow.
_MAY_BE_A_VALUE = re.compile(r"[0-9]|^(true|false|wahr|falsch|vrai|faux|verdadero|falso)$", re.IGNORECASE)


class ParsedColumns(NamedTuple):
    values: dict[str, Array]
    notices: list[str]


def as_text(cells: Sequence[str]) -> Array:
    """Keep cells as text. An empty cell becomes a missing value."""
    return text_array([cell or None for cell in cells])


def parse_columns(
    columns: Mapping[str, Sequence[str]],
    origin: str,
    wanted: Mapping[str, DType | None] | None = None,
    *,
    missing: Collection[str] = (),
    delimiter: str = "",
    places: Sequence[str] = (),
    dtypes: Mapping[str, str] | None = None,
    decimal: str | None = None,
) -> ParsedColumns:
    """Parse the columns of one table together, so that one column can show the decimal mark of another.

    ``missing`` has further spellings of a missing value, and ``places`` has the ``Line.place`` of each row. A stray
    word among numbers raises ``UnclearTable``, even if numbers are wanted. So does NA among codes, unless ``dtypes``
    settles it. A caller that has no ``--dtype`` leaves that out, and such an NA is then a code.
    """
    import pyarrow as pa

    from zarrloader.tables import cell_formats, cells
    from zarrloader.tables.column_types import ColumnTypes, TextColumns

    def place(row: int) -> str:
        return f"{origin}, line {places[row]}" if places else origin

    strings = {
        name: cells.null_where_missing(pa.array(list(each), pa.string()), missing) for name, each in columns.items()
    }
    surveyed = cell_formats.extend_surveys(dict.fromkeys(strings, cells.CellSurvey()), strings, place)
    stored = {name: dtype for name, dtype in (wanted or {}).items() if dtype is not None}
    texts = frozenset(name for name, dtype in stored.items() if dtype == TEXT)
    dtypes = dict.fromkeys(columns, "category") if dtypes is None else dtypes
    requested = RequestedTypes(texts=texts, stored=stored, dtypes=dtypes, decimal=decimal)
    types = ColumnTypes({origin: TextColumns(surveyed, delimiter)}, requested, {})
    types.require_no_stray_words(columns)
    if delimiter:  # names in paths have no option that could settle it
        types.require_clear_commas(columns)
    values = {name: cell_formats.convert(column, types.cell_format(name)) for name, column in strings.items()}
    return ParsedColumns(values, list(types.notices(columns)))


def parse_cells(cells: Sequence[str], origin: str, wanted: DType | None = None) -> Array:
    """Parse a single column."""
    return parse_columns({"its values": cells}, origin, {"its values": wanted}).values["its values"]


def parse_names(names: Sequence[str], wanted: DType | None = None) -> Array:
    """Parse the values that come from paths: the names of folders, and what a pattern's placeholders match.

    A name such as NA is never missing, and one name that is a word makes all the names text.
    """
    distinct = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if wanted == TEXT or not distinct or not all(_MAY_BE_A_VALUE.search(name) for name in distinct if name):
        return as_text(names)
    try:
        values = parse_cells(list(distinct), "", wanted)
    except UnclearTable:
        return as_text(names)
    # Two names, such as 1.1 and 1.10, must not become one value.
    if values.dtype == TEXT or len(np.unique(values)) < len(distinct) or not any(distinct):
        return as_text(names)
    return values[[distinct[name] for name in names]]


def parse_partitions(names: Sequence[str], wanted: DType | None = None) -> Array:
    """Parse the values of ``key=value`` folders. A month such as 01 is a number, but 007 stays text."""
    if not all(re.fullmatch("([+-]?[1-9][0-9]*|0[0-9]?)?", name) for name in set(names)) and wanted is None:
        return as_text(names)
    return parse_names(names, np.dtype(np.int64) if wanted is None else wanted)
