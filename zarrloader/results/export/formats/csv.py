"""Exports to CSV in UTF-8. The first column has the row numbers, and each field or feature has a further one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import Array, spans
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.selection import (
    ROW_FIELD,
    ExportedRows,
    as_iso,
    has_complex_numbers,
    has_odd_times,
    is_text,
    varies_in_size,
)
from zarrloader.store.schema import ROW, Field
from zarrloader.tables.formulas import FORMULA_START

#: The number of columns that a spreadsheet has.
_MOST_FEATURES = 16_384
#: A number takes many times its own size as text, so only this many cells are converted at a time.
_CELLS_AT_A_TIME = 1 << 17
_TEXT = pa.large_string()


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    if cause := varies_in_size(field) or has_complex_numbers(field) or has_odd_times(field):
        return cause
    if len(field.shape) > 1:
        return f"its samples have {len(field.shape)} axes"
    return f"it has more than {_MOST_FEATURES:,} columns" if field.shape > (_MOST_FEATURES,) else None


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    fields = [ROW_FIELD, *selection.fields]
    titles = _titles(selection, fields)
    quoted = _quoted(titles).to_pylist()
    header = (title if re.fullmatch(r"\w+", title) else each for title, each in zip(titles, quoted))
    file.write(f"{','.join(header)}\n".encode())
    for slab in selection.slabs(fields, expanded=fields):
        for start, stop in spans(0, len(slab[ROW]), max(1, _CELLS_AT_A_TIME // len(titles))):
            columns = [_cells(selection, each, selection.decoded(each, slab[each.name][start:stop])) for each in fields]
            lines = _joined(columns, ",")
            file.write(("\n".join(lines.to_pylist()) + "\n").encode())


def _titles(selection: ExportedRows, fields: Sequence[Field]) -> list[str]:
    """The header.

    A feature's column has the feature's name, or its field's name too if that alone would be ambiguous.
    """
    own = {field.name: selection.store.features(field.name) for field in fields if field.shape}
    uses = Counter([*(field.name for field in fields), *(name for each in own.values() for name in _listed(each))])
    titles, taken = [], set(uses)
    for field in fields:
        names = _listed(own.get(field.name))
        if not field.shape:
            titles.append(field.name)
        elif names and all(name and uses[name] == 1 for name in names):
            titles += names
        else:
            for ending in names if names and len(set(names)) == len(names) else range(field.shape[0]):
                title = f"{field.name}_{ending}"
                while title in taken:
                    title += "_"
                taken.add(title)
                titles.append(title)
    return titles


def _listed(names: Array | None) -> list[str]:
    return [] if names is None else names.tolist()


def _cells(selection: ExportedRows, field: Field, values: Array) -> Any:
    """The CSV text of a field for each row, with commas between its features. A missing value is an empty cell."""
    flat = values.reshape(-1)
    if is_text(field):
        cells = _quoted(flat)
    elif field.kind == "time":
        cells = pa.array(as_iso(flat, selection.time_unit(field)), _TEXT)
        # Spreadsheets recognise a date and time only with a space between them.
        if flat.dtype.kind == "M":
            cells = pc.replace_substring(cells, "T", " ")
    elif flat.dtype.kind == "f":
        # Readers parse numbers as float64, so a float32 comes back exactly only if it is written with float64's digits.
        digits = pa.array(flat.astype(np.float64), mask=np.isnan(flat)).cast(_TEXT)
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(digits, "-"))
        cells = pc.if_else(is_whole, _joined([digits, pa.scalar(".0", _TEXT)], ""), digits)
    elif flat.dtype.kind == "b":
        cells = pc.if_else(pa.array(flat), "True", "False").cast(_TEXT)
    else:
        cells = pa.array(flat).cast(_TEXT)
    cells = cells.fill_null("")
    if not field.shape:
        return cells
    rows = pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * field.shape[0], cells)
    return pc.binary_join(rows, pa.scalar(",", _TEXT))


def _quoted(texts: Any) -> Any:
    inert = pc.replace_substring_regex(pa.array(texts, _TEXT), FORMULA_START, r"'\0", max_replacements=1)
    quote = pa.scalar('"', _TEXT)
    return _joined([quote, pc.replace_substring(inert, '"', '""'), quote], "")


def _joined(parts: Sequence[Any], separator: str) -> Any:
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, _TEXT))


FORMAT = ExportFormat(_obstacle, _write, has_mark=False)
