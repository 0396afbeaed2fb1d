"""``zarrloader.write`` from start to finish."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.objects.columns import Column
from zarrloader.ingestion.objects.containers import Batch, batches_of, is_one_batch
from zarrloader.ingestion.objects.fitting import converted, fitted, require_same_fields, with_declared_categories
from zarrloader.ingestion.objects.lookahead import with_settled_shapes
from zarrloader.ingestion.plan.appending import may_be_lacking, stored_spec
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import Origin, PlannedField
from zarrloader.ingestion.plan.planner import with_asked_types
from zarrloader.ingestion.recipe import MULTIHOT, RAGGED
from zarrloader.ingestion.record import record_write
from zarrloader.rows import Dense
from zarrloader.storage import Storage
from zarrloader.store.catalogue import STAGING
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import CODES, PROVENANCE, SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.text import listing, notice
from zarrloader.writing.batches import HeldRows, IterableStream, slab_spans
from zarrloader.writing.budget import require_room_for_a_row
from zarrloader.writing.commit import begun, commit_rows
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import choose_geometry
from zarrloader.writing.shards import write_shards
from zarrloader.writing.specs import FieldSpec, WriteSettings, provenance_specs
from zarrloader.writing.spool import Spool
from zarrloader.writing.stream import Slab, slab_rows

#: The share of the memory in which batches wait that are to be shuffled.
_SPOOL_SHARE = 1 / 8


@dataclass(frozen=True)
class WriteRequest:
    storage: Storage
    mode: Mode
    settings: WriteSettings
    dtypes: Mapping[str, str]


def run_write(data: Any, request: WriteRequest) -> None:
    transaction = Transaction(request.storage, request.mode)
    base, batches = transaction.base, with_settled_shapes(batches_of(data))
    first = next(batches, None)
    if first is None:
        raise SourceError("There are no rows to write. Give at least one.")
    fields = _Fields(first[1], request.dtypes, base)
    require_room_for_a_row(request.settings.memory, sum(spec.row_bytes for spec in fields.specs))
    with Executors() as executors, begun(transaction), ExitStack() as cleanup:
        stream: HeldRows | IterableStream
        if is_one_batch(data):
            stream = HeldRows(first[1].rows, partial(_slabs, fields.columns(*first, first_row=0)))
        else:
            slabs = _slabs_of_all(fields, chain([first], batches))
            stream = _spooled(slabs, request, cleanup) if request.settings.shuffle else IterableStream(slabs)
        del first
        geometry = choose_geometry(fields.specs, stream, request.settings, base)
        written = write_shards(transaction, geometry, stream, executors)
        commit_rows(transaction, written, record_write(fields.source, written.rows, request.dtypes, base))


class _Fields:
    """The fields of a write, which its first batch sets unless there is a store."""

    def __init__(self, first: Batch, dtypes: Mapping[str, str], base: Store | None) -> None:
        namer = Namer()
        self._names = {each.spec.name: namer.claim(each.spec.name, each.spec.shape) for each in first.columns}
        recipes = base.sources()["recipes"] if base else []
        earlier = recipes[-1]["dtypes"] if recipes else {}
        self._dtypes = {name: earlier[name] for name in self._names.values() if earlier.get(name, MULTIHOT) != MULTIHOT}
        self._dtypes |= dtypes
        self._base = base
        self._model = "the first batch" if base is None else base.storage.url
        self._source_code = len(base.categories(SOURCE_FILE)) if base else 0
        #: What ``source_file`` says of these rows.
        self.source = f"<write {len(recipes) + 1}>"
        given = self._as_asked(first, "The data")
        # Which axes vary is settled now.
        self._dtypes = {name: wanted for name, wanted in self._dtypes.items() if wanted != RAGGED}
        own = [column.spec for column in given.values()] if base is None else _specs_in(base, given)
        self._own = own
        self.specs = [*own, *provenance_specs((self.source,))]
        for line in (*first.notices, *namer.notices):
            notice(line)

    def _as_asked(self, batch: Batch, title: str) -> dict[str, Column]:
        """Under the fields' names, and in the types that ``dtype`` asks for."""
        columns = [column.with_spec(name=self._names[column.spec.name]) for column in batch.columns]
        asked = with_asked_types([PlannedField(column.spec, Origin.VARIABLE) for column in columns], self._dtypes)
        return {
            planned.name: converted(column, planned.spec, planned.cast, f"{title}: in {planned.name}")
            for column, planned in zip(columns, asked)
        }

    def columns(self, title: str, batch: Batch, first_row: int) -> list[Column]:
        """One for each of ``specs``."""
        require_same_fields(title, [column.spec.name for column in batch.columns], list(self._names))
        given, rows = self._as_asked(batch, title), batch.rows
        own = [
            fitted(given[spec.name], spec, title, self._model) if spec.name in given else self._lacking(spec, rows)
            for spec in self._own
        ]
        file, row = self.specs[-2:]
        return [
            *own,
            Column(file, rows, lambda start, stop: Dense(np.full(stop - start, self._source_code, CODES))),
            Column(row, rows, lambda start, stop: Dense(first_row + np.arange(start, stop))),
        ]

    def _lacking(self, spec: FieldSpec, rows: int) -> Column:
        assert self._base is not None
        layout = layout_of(self._base.fields[spec.name])
        return Column(spec, rows, lambda start, stop: layout.missing(stop - start))


def _specs_in(base: Store, given: Mapping[str, Column]) -> list[FieldSpec]:
    stored = [field for field in base.fields.values() if field.name not in PROVENANCE]
    if unknown := [name for name in given if name not in base.fields]:
        raise UsageError(
            f"{base.storage.url} has no field {listing(unknown)}; it has {listing(field.name for field in stored)}. "
            "Leave that out, or give it to the old rows first with add_fields."
        )
    for field in stored:
        if field.name not in given:
            notice(may_be_lacking(base, field, f"the data gives only {listing(given)}"))
    specs = with_declared_categories([stored_spec(base, field) for field in stored], given)
    return [spec if spec.dtype == TEXT else replace(spec, categories=()) for spec in specs]


def _slabs(columns: Sequence[Column], start: int, stop: int) -> Iterator[Slab]:
    for low, high in slab_spans([column.spec for column in columns], start, stop):
        yield {column.spec.name: column.read(low, high) for column in columns}


def _slabs_of_all(fields: _Fields, batches: Iterable[tuple[str, Batch]]) -> Iterator[Slab]:
    rows = 0
    for title, batch in batches:
        yield from _slabs(fields.columns(title, batch, rows), 0, batch.rows)
        rows += batch.rows


def _spooled(slabs: Iterable[Slab], request: WriteRequest, cleanup: ExitStack) -> HeldRows:
    """A row's place in a shuffle depends on how many there are, so all must have come first."""
    scratch = request.storage.child(STAGING).scratch()
    spool = cleanup.enter_context(Spool(int(request.settings.memory * _SPOOL_SHARE), scratch))
    rows = 0
    for slab in slabs:
        spool.add(rows + np.arange(slab_rows(slab)), slab)
        rows += slab_rows(slab)
    spool.finish()
    return HeldRows(rows, lambda start, stop: (part.slab for _, _, part in spool.between(start, stop) if part))
