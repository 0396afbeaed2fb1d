"""An append that brings a label table and no new file. It changes no stored row, so the table must agree with them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.labels.cells import as_numbers, as_text
from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.labels.keys import KeyField, Samples, join_by_name, key_by_file
from zarrloader.ingestion.labels.matching import FileMatcher
from zarrloader.ingestion.labels.table import Table, read_table
from zarrloader.ingestion.labels.tags import multihot
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.recipe import MULTIHOT
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.storage.locations import public
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, Field
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import notice, plural
from zarrloader.writing.row_hashes import as_first_written


def require_stored_labels(given: Listing, request: IngestRequest, store: Store) -> None:
    """``given`` are the sources that were named, all of which the store holds. ``request`` has a table."""
    record = SourceRecord.of(store)
    wanted = {relative(source.url, record.root) for source in given.sources}
    codes = [code for code, source in enumerate(record.sources) if source.path in wanted]
    table = read_table(request.recipe.labels[0], request.storage_options, request.recipe.encoding)
    join = partial(_joined, table, request, store, record, store.arrays[SOURCE_FILE].slice())
    writes = [
        list(together)
        for number, together in groupby(codes, lambda code: record.sources[code].recipe)
        if record.recipes[number].labels == (table.origin,)
    ]
    if joined := _joined_to_all_or_some(join, codes, writes, store):
        for each in joined:
            _require_equal(each, request, store)
        notice(f"The labels in {table.origin} are those that are stored.")


class _Joined(NamedTuple):
    labels: JoinedLabels
    #: Some files' names, their rows, and each row's file among them.
    names: list[str]
    rows: Array
    file_of_row: Array


def _joined_to_all_or_some(
    join: Callable[[list[int]], _Joined | None], codes: list[int], writes: list[list[int]], store: Store
) -> list[_Joined]:
    """Each week's table may name only that week's files, so it is enough if it fits some of the writes that used it."""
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
    table: Table, request: IngestRequest, store: Store, record: SourceRecord, code_of_row: Array, codes: list[int]
) -> _Joined | None:
    """None if these sources have no rows."""
    rows = np.setdiff1d(np.flatnonzero(np.isin(code_of_row, codes)), store.erased, assume_unique=True)
    if not len(rows):
        return None
    with_rows, file_of_row = np.unique(code_of_row[rows], return_inverse=True)
    names = [record.sources[code].path for code in with_rows]
    labels = _join(table, request, names, stored_samples(store, rows, file_of_row), store)
    return _Joined(labels, names, rows, file_of_row)


def _require_equal(joined: _Joined, request: IngestRequest, store: Store) -> None:
    labels, names, rows, file_of_row = joined
    for column, cells in labels.columns.items():
        field = _field_of(column, labels, store)
        if field is None:
            raise _refusal(f"{labels.origin} has the column {column}, which {store.storage.url} lacks", request)
        if labels.key_field is None:
            cells = [cells[number] for number in file_of_row.tolist()]
        origin = f"{labels.origin}, column {column}"
        differs = differs_from_stored(store, field, rows, cells, origin)
        if field.name in store.catalogue.added:  # a correction leaves the table as it was
            for earlier, start, stop in as_first_written(store, rows):
                if first_field := earlier.fields.get(field.name):
                    at = slice(start, stop)
                    differs[at] &= differs_from_stored(earlier, first_field, rows[at], cells[at], origin)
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


def _join(table: Table, request: IngestRequest, names: list[str], samples: Samples, store: Store) -> JoinedLabels:
    files = FileMatcher(names)
    by_file, has_tags = key_by_file(table, files), MULTIHOT in request.recipe.dtypes.values()
    # A stored field that is called like a column probably came from it, so it is the key only if no other is.
    titles = table.titles()
    others = replace(samples, fields=[field for field in samples.fields if field.name.casefold() not in titles])
    try:
        return join_by_name(table, files, by_file, lambda: others, has_tags, store.fields)
    except SourceError:
        return join_by_name(table, files, by_file, lambda: samples, has_tags, store.fields)


def stored_samples(store: Store, rows: Array, file_of_row: Array) -> Samples:
    def read(field: Field) -> list[str | None]:
        values = store.decode(field, store.dense(field, rows))
        return [None if value is None else str(value) for value in values.tolist()]

    scalars = [field for field in store.fields.values() if not field.shape and field.name not in PROVENANCE]
    keys = sorted((field for field in scalars if field.dtype.kind in "Oiu"), key=lambda field: field.kind != "text")
    return Samples(file_of_row, [KeyField(field.name, cache(partial(read, field))) for field in keys])


def _field_of(column: str, labels: JoinedLabels, store: Store) -> Field | None:
    """A column whose name was taken got a number, as in label_1."""
    pattern = re.compile(rf"{re.escape(Namer().claim(column))}(_[0-9]+)?", re.IGNORECASE)
    others = labels.columns.keys() - {column}
    found = [field for name, field in store.fields.items() if pattern.fullmatch(name) and name not in others]
    return found[-1] if found else None


def differs_from_stored(store: Store, field: Field, rows: Array, cells: list[str], origin: str) -> Array:
    """For each row."""
    if field.shape:
        tags = store.features(field.name)
        if tags is None:
            return np.ones(len(rows), bool)
        return (store.dense(field, rows) != multihot(cells, origin, tags.tolist())[1]).any(axis=1)
    stored = store.decode(field, store.dense(field, rows))
    given = as_numbers(cells, origin) if field.kind == "number" else as_text(cells)
    if given.dtype.kind == stored.dtype.kind == "f":
        given = given.astype(stored.dtype)  # --dtype may have rounded them
    both_missing = (given != given) & (stored != stored)
    return (given != stored) & ~both_missing
