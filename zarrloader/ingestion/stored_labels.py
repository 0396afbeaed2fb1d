"""Checks label tables against the rows that are stored already.

``job`` and ``repeated_ingest`` call this when a command brings ``--labels`` and no new file. Such a command changes no
stored row, so it must stop if the tables now say something else. Otherwise the user would believe that a corrected
table had been applied.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.labels.join import EarlierLabels, JoinedLabels, join_tables
from zarrloader.ingestion.labels.one_table import TableJoiner
from zarrloader.ingestion.labels.samples import KeyField, SampleFields, SampleLookup
from zarrloader.ingestion.labels.splits import split_in
from zarrloader.ingestion.labels.table import LabelTable, read_tables
from zarrloader.ingestion.labels.tags import multihot
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.ingestion.plan.label_fields import as_lists
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.recipe import MULTIHOT, Recipe
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.rows import Ragged
from zarrloader.storage.locations import public
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, Field
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.tables.parsing import parse_columns
from zarrloader.text import listing, notice, plural
from zarrloader.writing.row_hashes import as_first_written


def require_stored_labels(given: Listing, request: IngestRequest, store: Store) -> None:
    """Raise ``SourceError`` unless the request's label tables agree with the stored rows of the ``given`` sources."""
    record = SourceRecord.of(store)
    wanted = {relative(source.url, record.root) for source in given.sources}
    codes = [code for code, source in enumerate(record.sources) if source.path in wanted]
    tables = read_tables(request.recipe.labels, request.storage_options, request.recipe.encoding)
    locations = {table.location for table in tables}
    join = partial(_joined, tables, request, store, record, store.arrays[SOURCE_FILE].slice())
    writes = [
        list(together)
        for number, together in groupby(codes, lambda code: record.sources[code].recipe)
        if set(record.recipes[number].labels) == locations
    ]
    if joined := _joined_to_all_or_some(join, codes, writes, store):
        for each in joined:
            _require_equal(each, request, store)
        notice(f"The labels in {listing(sorted(locations), 3)} are those that are stored.")


class _LabelsOfFiles(NamedTuple):
    """The label tables, joined to some of the stored files."""

    labels: JoinedLabels
    #: The names of the files.
    names: list[str]
    #: The numbers of those files' stored rows.
    rows: Array
    #: For each of those rows, the position of its file in ``names``.
    file_of_row: Array


def _joined_to_all_or_some(
    join: Callable[[list[int]], _LabelsOfFiles | None], codes: list[int], writes: list[list[int]], store: Store
) -> list[_LabelsOfFiles]:
    """Join the tables to all the sources. If that fails, join them to the sources of each write that used them.

    A table may be rewritten every week and name only that week's files, so it is enough if it fits some of the writes.
    """
    for attempts in ([codes], writes):
        fitting = []
        for attempt in attempts:
            with suppress(SourceError):
                joined = join(attempt)
                if joined and all(_field_of(column, joined.labels, store) for column in joined.labels.columns):
                    fitting.append(joined)
        if fitting:
            return fitting
    return list(filter(None, [join(codes)]))  # so that the error is about all the files


def _joined(
    tables: Sequence[LabelTable],
    request: IngestRequest,
    store: Store,
    record: SourceRecord,
    code_of_row: Array,
    codes: list[int],
) -> _LabelsOfFiles | None:
    """Join the tables to the stored rows of the sources with these codes. None if those sources have no rows."""
    rows = np.setdiff1d(np.flatnonzero(np.isin(code_of_row, codes)), store.erased, assume_unique=True)
    if not len(rows):
        return None
    with_rows, firsts, file_of_row = np.unique(code_of_row[rows], return_index=True, return_inverse=True)
    names = [record.sources[code].path for code in with_rows]
    recipe, fields = request.recipe, key_fields(store, rows)
    tags = [name for name, dtype in recipe.dtypes.items() if dtype == MULTIHOT]
    from_paths = _from_paths(store, recipe, names, rows[firsts])

    def join_without(left_out: Collection[str]) -> _LabelsOfFiles:
        keys = SampleFields(file_of_row, [field for field in fields if field.name.casefold() not in left_out])
        stored = [source.path for source in record.sources]
        joiner = TableJoiner(SampleLookup(names, lambda: keys), record.root, stored, tags, recipe.label_columns)
        return _LabelsOfFiles(
            join_tables(tables, joiner, from_paths, EarlierLabels.of(store, recipe)), names, rows, file_of_row
        )

    # A field that came from one of the tables' columns is to be compared, so it must not serve as the key.
    given = {name.casefold() for name in recipe.label_columns}
    with suppress(SourceError):
        if not given:  # formats 1 and 2 do not record those columns, so go by the names
            return join_without(set().union(*(table.titles() for table in tables)))
    return join_without(given)


def _from_paths(store: Store, recipe: Recipe, names: Sequence[str], rows: Array) -> dict[str, list[str]]:
    """Recover the split and the class that each file's path gave, before any table filled in the rest.

    ``rows`` has one stored row of each file in ``names``.
    """

    def where_in_path(field: str) -> list[str]:
        values = _as_text(store, store.fields[field], rows)
        return [value if value and value in name else "" for value, name in zip(values, names)]

    found: dict[str, list[str]] = {}
    if SPLIT in store.fields:
        in_paths = (next(filter(None, map(split_in, name.split("/"))), "") for name in names)
        splits = [own or other for own, other in zip(where_in_path(SPLIT), in_paths)]
        found |= {SPLIT: splits} if all(splits) else {}
    patterns = " ".join([*recipe.fields.values(), *(f"{{{level}" for level in recipe.path_fields or ())])
    if LABEL in store.fields and f"{{{LABEL}" in patterns:
        found[LABEL] = where_in_path(LABEL)
    return found


def _require_equal(joined: _LabelsOfFiles, request: IngestRequest, store: Store) -> None:
    labels, names, rows, file_of_row = joined
    for column, cells in labels.columns.items():
        field = _field_of(column, labels, store)
        if field is None:
            raise _refusal(f"{labels.origin} has the column {column}, which {store.storage.url} lacks", request)
        if not labels.by_row:
            cells = [cells[number] for number in file_of_row.tolist()]
        origin = f"{labels.origin}, column {column}"
        differs = differs_from_stored(store, field, rows, cells, origin, request.recipe)
        # The field was corrected with ``add_fields``, so a table that has the original values is right too.
        if field.name in store.catalogue.added:
            for earlier, start, stop in as_first_written(store, rows):
                if first_field := earlier.fields.get(field.name):
                    at = slice(start, stop)
                    differs[at] &= differs_from_stored(
                        earlier, first_field, rows[at], cells[at], origin, request.recipe
                    )
        if len(differing := np.flatnonzero(differs)):
            first = differing[0]
            raise _refusal(
                f"{labels.origin} differs from the stored {field.name} in {plural(len(differing), 'row')}, "
                f"first with {cells[first]!r} for row {rows[first]}, from {names[file_of_row[first]]}",
                request,
            )


def _refusal(problem: str, request: IngestRequest) -> SourceError:
    adding = ["zarrloader", "add-fields", public(request.to), public(request.recipe.labels[0]), "--replace"]
    return SourceError(
        f"{problem}. An append adds only new files, and there is none, so nothing was changed. To give the "
        f"stored rows this table's values:\n  {shlex.join(adding)}\n"
        f"To ingest these sources again with it, which discards the manifests and any other sources' rows:\n"
        f"  {replace(request, mode=Mode.OVERWRITE).command()}"
    )


def key_fields(store: Store, rows: Array) -> list[KeyField]:
    """Return the stored fields by which a table could identify these rows: single texts or integers, texts first."""
    scalars = [field for field in store.fields.values() if not field.shape and field.name not in PROVENANCE]
    keys = sorted((field for field in scalars if field.dtype.kind in "Oiu"), key=lambda field: field.kind != "text")
    return [KeyField(field.name, cache(partial(_as_text, store, field, rows))) for field in keys]


def _as_text(store: Store, field: Field, rows: Array) -> list[str | None]:
    values = store.decode(field, store.dense(field, rows))
    return [None if value is None else str(value) for value in values.tolist()]


def _field_of(column: str, labels: JoinedLabels, store: Store) -> Field | None:
    """Find the stored field that came from a column. If the name was taken, the field got a number, as in label_1."""
    pattern = re.compile(rf"{re.escape(FieldNamer().claim(column))}(_[0-9]+)?", re.IGNORECASE)
    others = labels.columns.keys() - {column}
    found = [field for name, field in store.fields.items() if pattern.fullmatch(name) and name not in others]
    return found[-1] if found else None


def differs_from_stored(
    store: Store, field: Field, rows: Array, cells: list[str], origin: str, recipe: Recipe
) -> Array:
    """Return a mask of the ``rows`` whose stored value differs from their cell."""
    if field.layout == "ragged":
        lists, held = as_lists(cells, origin, field.dtype), store.take(field, rows)
        if lists is None or not isinstance(held, Ragged):
            return np.ones(len(rows), bool)
        pairs = zip(lists.flat_rows(), held.flat_rows())
        return np.array([not np.array_equal(new.astype(old.dtype), old, equal_nan=True) for new, old in pairs])
    if field.shape:
        tags = store.features(field.name)
        if tags is None:
            return np.ones(len(rows), bool)
        return (store.dense(field, rows) != multihot(cells, origin, tags.tolist())[1]).any(axis=1)
    stored = store.decode(field, store.dense(field, rows))
    wanted = field.dtype if field.kind in ("number", "time") else TEXT
    parsed = parse_columns(
        {field.name: cells}, origin, {field.name: wanted}, missing=recipe.missing_cells, decimal=recipe.decimal
    )
    given = parsed.values[field.name]
    if (given.dtype.kind == "M") != (stored.dtype.kind == "M"):
        return np.ones(len(rows), bool)
    if given.dtype.kind == stored.dtype.kind == "f":
        given = given.astype(stored.dtype)  # --dtype may have rounded them
    if wanted == TEXT:  # --dtype may have kept NA
        given = np.where(stored == np.array(cells, TEXT), stored, given)
    both_missing = (given != given) & (stored != stored)
    return (given != stored) & ~both_missing
