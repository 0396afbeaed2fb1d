"""Reads a table, such as a CSV file, as the data for ``add_fields`` or ``zarrloader add-fields``.

Each line is matched to stored rows: by row number, by file name, by a field of identifiers, or by times or several
columns together. The other columns then become new fields, or correct existing ones.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.casting import Cast
from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.header import column_names, header_of
from zarrloader.ingestion.labels.keys import find_key, key_by_file
from zarrloader.ingestion.labels.matching import IdentifierMatcher
from zarrloader.ingestion.labels.one_table import lines_of_items
from zarrloader.ingestion.labels.samples import KeyField, SampleFields, SampleLookup
from zarrloader.ingestion.labels.table import KeyedTable, LabelTable, read_tables
from zarrloader.ingestion.labels.tags import multihot, near_duplicates
from zarrloader.ingestion.objects.columns import column_of
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.row_keys import find_key as find_row_key
from zarrloader.ingestion.objects.row_labels import StoredLabels, labels_of, may_identify_rows
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.recipe import Recipe, parse_encoding
from zarrloader.ingestion.stored_labels import differs_from_stored, key_fields
from zarrloader.store.erasure import hidden_name
from zarrloader.store.schema import PADDING_ROW, PROVENANCE, ROW, SOURCE_FILE, SOURCE_ROW, Field
from zarrloader.store.store import Store
from zarrloader.tables.formulas import as_exported
from zarrloader.tables.grid import CellGrid, Line, clean
from zarrloader.tables.parsing import as_text, parse_cells, parse_columns
from zarrloader.tables.table import UnclearTable
from zarrloader.text import listing, notice, plural


class _CellsForRows(NamedTuple):
    """A table's cells, matched to stored rows."""

    #: What the table identifies rows by, in words for a message.
    key: str
    rows: Array
    #: For each column, one cell for each of ``rows``.
    columns: Mapping[str, list[str]]
    delimiter: str


def read_field_table(
    location: str, store: Store, may_replace: bool, encoding: str | None, storage_options: Mapping[str, Any] | None
) -> dict[str, Array]:
    """Return the table's values by field name, with the numbers of the stored rows that they belong to in ``_row``."""
    if location.lower().endswith((".h5ad", ".nc", ".npz", ".npy")):
        raise SourceError(f"{location} is not a table. Open it with anndata, xarray or NumPy, and pass its values.")
    tables = read_tables([location], storage_options, encoding and parse_encoding(encoding))
    source = listing((table.origin for table in tables), 3)
    for said in [table.encoding_notice for table in tables if table.encoding_notice][:1]:
        notice(said)
    joined = _stacked([_by_number(table, store) or _by_name(table, store) for table in tables])
    namer, data, repeated, new = FieldNamer(), {}, {}, {}
    for title, cells in joined.columns.items():
        if title in PROVENANCE or not any(cells):
            continue
        title, cells = _before_export(store, title, joined.rows, cells)
        name = title if title in store.fields else namer.claim(title)
        origin = f"{source}, column {title}"
        if name in store.fields and may_replace:
            data[name] = _corrections(store, store.fields[name], joined.rows, cells, origin)
        elif name not in store.fields or not _is_as_stored(store, store.fields[name], joined.rows, cells, origin):
            data[name], new[name] = as_text(cells), cells
        else:
            repeated[name] = store.fields[name]
    try:
        data |= parse_columns(new, source, delimiter=joined.delimiter).values
    except UnclearTable as error:  # the options that it suggests are those of ingest
        raise SourceError(
            f"{error.cause} Save plain numbers, or read it with pandas and pass the data frame."
        ) from None
    # If every column equals a stored field, the call is a repeat. Returning those values lets the caller see that.
    data = data or {name: store.decode(field, store.dense(field, joined.rows)) for name, field in repeated.items()}
    if not data:
        raise SourceError(f"{source} names rows by {joined.key}, and has no new values for them. Add a column.")
    gives = f"gives {listing(data)} for {plural(len(joined.rows), 'row')}"
    for line in (*namer.notices, f"{source} is joined by {joined.key}, and {gives}."):
        notice(line)
    return {ROW: joined.rows, **data}


def _before_export(store: Store, title: str, rows: Array, cells: list[str]) -> tuple[str, list[str]]:
    """Remove the apostrophes that ``export`` puts before stored texts that a spreadsheet would take for formulas."""
    if title not in store.fields and title[1:] in store.fields and as_exported(title[1:]) == title:
        title = title[1:]
    field = store.fields.get(title)
    marked = [line for line, cell in enumerate(cells) if cell.startswith("'") and 0 <= rows[line] < store.rows]
    if field is None or field.kind not in ("text", "category") or not marked:
        return title, cells
    stored = dict(zip(marked, store.decode(field, store.dense(field, rows[marked])).tolist()))
    originals = {
        line: text for line, text in stored.items() if text and _as_a_cell(as_exported(text)) == _as_a_cell(cells[line])
    }
    return title, [originals.get(line, cell) for line, cell in enumerate(cells)]


def _stacked(parts: Sequence[_CellsForRows]) -> _CellsForRows:
    """Concatenate the tables that one glob names. A table that lacks a column gets empty cells in it."""
    titles = dict.fromkeys(title for part in parts for title in part.columns)
    columns = {
        title: [cell for part in parts for cell in part.columns.get(title, [""] * len(part.rows))] for title in titles
    }
    return _CellsForRows(parts[0].key, np.concatenate([part.rows for part in parts]), columns, parts[0].delimiter)


def _by_number(table: LabelTable, store: Store) -> _CellsForRows | None:
    """Match lines to rows by a column ``_row``, or by ``source_file`` and ``source_row``. None if those are absent."""
    for grid in (grid for grids in table.grids() for grid in grids):
        for place, header in enumerate(grid.lines[:1] if len(grid.lines) > 1 else []):
            if ROW in header.cells or set(PROVENANCE) <= set(header.cells):
                columns = _columns(grid, header, grid.lines[place + 1 :])
                if ROW in columns:
                    key, rows = ROW, _numbers(columns.pop(ROW), f"{grid.origin}: {ROW}")
                else:
                    key, rows = " and ".join(PROVENANCE), _from_provenance(store, columns, grid.origin)
                return _CellsForRows(key, rows, columns, grid.delimiter)
    return None


def _columns(grid: CellGrid, header: Line, lines: list[Line]) -> dict[str, list[str]]:
    if repeated := [title for title, count in Counter(header.cells).items() if title and count > 1]:
        raise SourceError(f"{grid.origin} has two columns named {repeated[0]!r}. Rename one.")
    if long := next((line for line in lines if any(line.cells[len(header.cells) :])), None):
        raise SourceError(f"{grid.origin}, line {long.place} has more cells than the header. Quote its values.")
    return {title: [line.cell(number) for line in lines] for number, title in enumerate(header.cells) if title}


def _numbers(cells: Sequence[str], what: str) -> Array:
    if (odd := next((cell for cell in cells if not re.fullmatch(r"\+?[0-9]{1,18}", cell)), None)) is not None:
        raise SourceError(f"{what} has {odd!r}, which is not a row number. Correct it.")
    return np.array([int(cell) for cell in cells], np.int64)


def _from_provenance(store: Store, columns: Mapping[str, list[str]], origin: str) -> Array:
    """Return the number of the stored row that has each line's ``source_file`` and ``source_row``."""
    code_of = {name: code for code, name in enumerate(store.categories(SOURCE_FILE).tolist())}
    codes = np.array(
        [code_of[cell] if cell in code_of else code_of.get(hidden_name(cell), -1) for cell in columns[SOURCE_FILE]]
    )
    within = _numbers(columns[SOURCE_ROW], f"{origin}: {SOURCE_ROW}")
    stored_within = store.arrays[SOURCE_ROW].slice()
    stride = int(stored_within.max()) + 1
    stored = store.arrays[SOURCE_FILE].slice().astype(np.int64) * stride + stored_within
    order, wanted = np.argsort(stored), codes * stride + within
    rows = order[np.minimum(np.searchsorted(stored, wanted, sorter=order), len(order) - 1)]
    if len(unknown := np.flatnonzero((stored[rows] != wanted) | (within >= stride))):
        named = f"row {within[unknown[0]]} of {columns[SOURCE_FILE][unknown[0]]}"
        raise SourceError(f"{origin} names {named}, which {store.storage.url} does not hold. Correct it.")
    return rows


def _by_name(table: LabelTable, store: Store) -> _CellsForRows:
    """Match lines to rows by file names or identifiers, as ``--labels`` does. If that fails, try ``_by_labels``."""
    file_of_row = store.arrays[SOURCE_FILE].slice()
    try:
        key = _find_key(table, store, file_of_row)
    except SourceError:
        if joined := _by_labels(table, store):
            return joined
        raise
    found = {item: lines[0] for item, lines in lines_of_items(key).items()}
    used = list(found.values())
    header = header_of(key, used)
    if not header:
        raise SourceError(f"{table.origin} has no header. Add a first line that names the fields.")
    _name_unmatched(key, header, used)
    item_of_each = np.array(key.matcher.item_of_each())
    item_of_row = item_of_each if key.fields else item_of_each[file_of_row]
    rows = np.flatnonzero(np.isin(item_of_row, list(found)))
    lines = [found[item] for item in item_of_row[rows].tolist()]
    names = column_names(key, header, used)
    columns = {name: [line.cell(column) for line in lines] for column, name in names.items()}
    return _CellsForRows(" and ".join(key.fields) or "file name", rows, columns, key.grid.delimiter)


def _by_labels(table: LabelTable, store: Store) -> _CellsForRows | None:
    """Match lines to rows as those of a data frame are matched: by times, or by several columns together."""
    stored = StoredLabels(store)
    for grid in (grid for grids in table.grids() for grid in grids if len(grid.lines) > 1):
        if not stored.fields.keys() & set(grid.lines[0].cells):
            continue
        cells = _columns(grid, grid.lines[0], grid.lines[1:])
        batch = GivenBatch([column_of(title, _as_labels(stored, title, each)) for title, each in cells.items()])
        if key := find_row_key(batch, labels_of(batch, stored), stored, may_replace=True):
            *others, numbers = key.numbered(grid.origin, batch).columns
            rows = numbers.read(0, numbers.rows).to_dense()
            lines = np.flatnonzero(rows != PADDING_ROW).tolist()
            columns = {each.spec.name: [cells[each.spec.name][line] for line in lines] for each in others}
            return _CellsForRows(key.name, rows[lines], columns, grid.delimiter)
    return None


def _as_labels(stored: StoredLabels, title: str, cells: list[str]) -> Array:
    """Parse a column in the type of the stored field that has its name. Cells that do not fit that type stay text."""
    field = stored.fields.get(title)
    if field is not None and field.kind in ("number", "time"):
        with suppress(SourceError):
            given = as_text(cells) if field.kind == "time" else parse_cells(cells, title, field.dtype)
            return _in_type_of(np.zeros(0, field.dtype), given, title)
    return as_text(cells)


def _find_key(table: LabelTable, store: Store, file_of_row: Array) -> KeyedTable:
    """Find the columns that identify stored rows, or raise ``SourceError``.

    A few small numbers can match by chance, so a field of numbers is the key only if a column has the field's name.
    """
    stored = key_fields(store, np.arange(store.rows))
    fields = [_without_erased(each, store) for each in stored if may_identify_rows(store, store.fields[each.name])]
    named = [field for field in fields if field.name.casefold() in table.titles()]
    if keys := [keyed for field in named if (keyed := _by_namesake(table, field))]:
        return min(keys, key=lambda keyed: keyed.key_columns)
    texts = [field for field in fields if store.fields[field.name].kind != "number" and field not in named]
    samples = SampleLookup(store.categories(SOURCE_FILE).tolist(), lambda: SampleFields(file_of_row, texts))
    with suppress(SourceError):
        keyed = find_key(table, samples, key_by_file(table, samples))
        if keyed and lines_of_items(keyed) and (keyed.complete or not keyed.by_numbers):
            return keyed
    raise SourceError(
        f"No column of {table.origin} names stored rows. Add one: {ROW} with their numbers, one that is called like "
        f"a field of identifiers, or one with their files (such as {samples.names[0]})."
    )


def _without_erased(field: KeyField, store: Store) -> KeyField:
    """Hide the field's values in erased rows. Those rows hold zeros, which a line's identifier could match."""

    @cache
    def read() -> list[str | None]:
        identifiers = text_array(field.read())
        identifiers[store.erased] = None
        return identifiers.tolist()

    return field._replace(read=read)


def _by_namesake(table: LabelTable, field: KeyField) -> KeyedTable | None:
    """Match lines by the column that is named like ``field``, provided that the field's values are unique."""
    identifiers = field.read()
    given = [identifier for identifier in identifiers if identifier is not None]
    if len(set(given)) < len(given):
        return None
    keyed = table.keyed_by(IdentifierMatcher(identifiers), field.name)
    return replace(keyed, fields=(field.name,)) if keyed and keyed.grid.width > 1 else None


def _name_unmatched(keyed: KeyedTable, header: list[str], used: list[Line]) -> None:
    """Print a notice about the lines that match no stored row."""
    lines, matched = keyed.grid.lines, set(map(id, used))
    first = next((place + 1 for place, line in enumerate(lines) if line.cells in (header, header[1:])), 0)
    if others := [" + ".join(keyed.key(line)) for line in lines[first:] if id(line) not in matched]:
        notice(
            f"Passed over {plural(len(others), 'line')} of {keyed.grid.origin} for no stored row: {listing(others, 5)}."
        )


def _is_as_stored(store: Store, field: Field, rows: Array, cells: list[str], origin: str) -> bool:
    """Whether a column equals the stored field. Tables often repeat a field so that people can read them."""
    with suppress(SourceError):
        if rows.max() < store.rows and field.dtype.kind == "m" and not field.shape:
            return np.array_equal(_durations(cells, origin), store.dense(field, rows), equal_nan=True)
        if rows.max() < store.rows:
            differs = differs_from_stored(store, field, rows, cells, origin, Recipe()) & ~np.isin(rows, store.erased)
            # Reading a cell strips its spaces and may take NA for missing, so the stored texts get the same treatment.
            if field.kind in ("text", "category"):
                texts = store.decode(field, store.dense(field, rows[differs])).tolist()
                return list(map(_as_a_cell, texts)) == [_as_a_cell(cells[n]) for n in np.flatnonzero(differs)]
            return not differs.any()
    return False


def _as_a_cell(text: str | None) -> str:
    return clean(text or "").replace("\r\n", "\n")


def _durations(cells: list[str], origin: str) -> Array:
    import pandas as pd

    try:
        if not any(re.fullmatch(r"[-+.0-9]+", cell) for cell in cells):  # pandas would take those for nanoseconds
            return pd.to_timedelta(cells).to_numpy()
    except (ValueError, OverflowError):
        pass
    raise SourceError(f"{origin} has cells that are not durations. Spell them as in '90 min' or 'PT1H30M'.")


def _corrections(store: Store, field: Field, rows: Array, cells: list[str], origin: str) -> Array:
    """Return the field's values in ``rows``, with those of the filled cells in their place.

    The result has the field's type. Cells that do not fit that type are accepted only if they replace every row.
    """
    filled = np.flatnonzero([bool(cell) for cell in cells])
    given = [cells[number] for number in filled]
    tags = store.features(field.name)
    if tags is not None:
        new = multihot(given, origin, tags.tolist())[1]
    elif field.kind in ("category", "text"):
        new = as_text(given)
        known = store.categories(field.name).tolist() if field.kind == "category" else []
        for line in near_duplicates(field.name, [*known, *given]) if known else ():
            notice(line)
    elif field.dtype.kind == "m":
        new = _durations(given, origin)
    else:
        new = parse_cells(given, origin, field.dtype)
    values = store.decode(field, store.dense(field, np.minimum(rows, store.rows - 1)))
    try:
        values[filled] = _in_type_of(values, new, origin)
    except SourceError:
        if len(filled) < store.rows:
            raise
        return new
    return values


def _in_type_of(stored: Array, new: Array, origin: str) -> Array:
    if stored.dtype.kind == "M" and new.dtype == TEXT:
        with suppress(ValueError):
            new = new.astype("M8")
    if stored.shape[1:] != new.shape[1:] or (stored.dtype == TEXT) != (new.dtype == TEXT):
        raise SourceError(
            f"{origin} does not fit the stored {stored.dtype} values. To change the type, give every row."
        )
    cast = Cast(may_round=new.dtype.kind in "fc", advice=", its stored type. To change that, give every row.")
    return cast.apply(new, stored.dtype, f"In {origin}")
