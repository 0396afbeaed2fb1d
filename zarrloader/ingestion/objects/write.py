"""Runs ``zl.write`` from start to finish.

It first finds out what is left to do, since the same call may have run before or may be running in another process. It
then streams the remaining rows to ``writing``. If a later batch changes a field's type or shape, the rows so far are
converted within the same transaction.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from zarrloader.errors import AlreadyExists, Outdated, SourceError, StorageError, StoreError, UsageError
from zarrloader.ingestion.objects.earlier_writes import StoredPrefix, stored_prefix, without_erased, without_stored
from zarrloader.ingestion.objects.given_batches import GivenBatches
from zarrloader.ingestion.objects.written_fields import WrittenFields, slabs_of
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.record import WRITTEN, RecordedSource, SourceRecord
from zarrloader.ingestion.repositories.stream import RepositoryStream, SourceRepository, StoreRange
from zarrloader.ingestion.stored.erased_rows import about_erased
from zarrloader.ingestion.stored.existing import guard_overwrite, mode_here, other_settings
from zarrloader.ingestion.stored.identified_rows import identified_rows
from zarrloader.ingestion.stored.retyping import in_type, with_types_of
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.order.randomness import derive
from zarrloader.rows.streamed import held_bytes
from zarrloader.storage import Storage
from zarrloader.store.catalogue import Catalogue, Snapshot, read_catalogue, read_root
from zarrloader.store.lease import clear_ended_leases
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE
from zarrloader.store.staging import COMMITTING, STAGING, is_being_written
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.text import listing, notice, plural
from zarrloader.writing.budget import require_room_for_a_row
from zarrloader.writing.commit import begin_write, commit_rows
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import choose_geometry, laid_out
from zarrloader.writing.in_process import InProcessStream, IterableStream
from zarrloader.writing.row_hashes import RowHasher
from zarrloader.writing.shards import WrittenShards, write_shards
from zarrloader.writing.specs import WriteSettings
from zarrloader.writing.spool import Spool
from zarrloader.writing.stream import Slab, slab_rows

#: The share of the memory for the batches that wait to be shuffled.
_SPOOL_SHARE = 1 / 8


@dataclass(frozen=True)
class WriteRequest:
    storage: Storage
    mode: Mode
    settings: WriteSettings
    dtypes: Mapping[str, str]
    force: bool = False


def run_write(data: Any, request: WriteRequest) -> Store:
    storage, was_overtaken = request.storage, False
    with Executors() as executors, ExitStack() as cleanup:
        given = GivenBatches(data, cleanup)
        purpose = _purpose(given)
        while True:
            if done := _made_by(given, request, was_overtaken):
                _finish_killed_write(storage, purpose)
                return done
            try:
                transaction = Transaction(storage, mode_here(storage, request.mode), purpose=purpose)
            except (AlreadyExists, Outdated):
                was_overtaken = True
                continue
            stored = StoredSources(transaction.base) if transaction.base else None
            if transaction.replaces:
                guard_overwrite(storage, request.force)
            prefix = _stored_prefix(given, request, stored) if stored and not request.force else StoredPrefix()
            if stored and prefix.is_all:
                _finish_killed_write(storage, purpose)
                return stored.store
            fields = _fields(given, request, stored)
            require_room_for_a_row(request.settings.memory, sum(held_bytes(spec.row_bytes) for spec in fields.specs))
            with ExitStack() as writing:
                try:
                    writing.enter_context(begin_write(transaction))
                except Outdated:  # another writer has committed, so we decide again what is left to do
                    was_overtaken = True
                    continue
                _Write(request, fields, stored, prefix.rows, transaction, executors).run(given, writing)
            return transaction.committed or Store(storage, read_catalogue(storage))


def _purpose(given: GivenBatches) -> str:
    """A digest of the first row. Two calls that begin alike may be the same call, so one waits for the other."""
    return derive("write", *(int(column.read(0, 1).hashes()[0]) for column in given.first.columns))


def _finish_killed_write(storage: Storage, purpose: str) -> None:
    """Clean up after the call that stored these rows, in case it was killed between its commit and its end."""
    with suppress(StoreError, StorageError):  # a writer that is at work will clean up, and so will the next one
        if storage.stat(COMMITTING) is not None:
            with begin_write(Transaction(storage, Mode.APPEND, purpose=purpose)):
                pass  # entering and leaving the transaction does the cleaning
        elif is_being_written(storage):
            clear_ended_leases(storage)


def _fields(given: GivenBatches, request: WriteRequest, stored: StoredSources | None) -> WrittenFields:
    earlier = stored.record.recipes[-1].dtypes if stored else {}
    return WrittenFields(given.first, request.dtypes, earlier, stored.store if stored else None)


def _made_by(given: GivenBatches, request: WriteRequest, was_overtaken: bool) -> Store | None:
    """The existing repository, if this very call has made it.

    If another call has made it, this raises, unless the request is to append or to overwrite.
    """
    storage, may_replace = request.storage, request.mode is Mode.OVERWRITE
    if request.mode is Mode.APPEND or (may_replace and not was_overtaken) or read_root(storage) is None:
        return None
    stored = StoredSources(Store(storage, read_catalogue(storage)))
    try:
        cause = _difference(given, request, stored, again_later=may_replace)
    except (SourceError, UsageError) as error:
        if may_replace:
            raise
        raise _exists(storage, f"the data does not fit its fields. {str(error).rstrip('.')}") from error
    if cause is None:
        notice(f"{storage.url} has these values already, so nothing is written.")
    elif not may_replace:
        raise _exists(storage, cause)
    return None if cause else stored.store


def _difference(given: GivenBatches, request: WriteRequest, stored: StoredSources, again_later: bool) -> str | None:
    store, record = stored.store, stored.record
    if record.sources[0].is_a_file or record.sources[0].rows != store.catalogue.history[0].rows:
        return "it was not made by one write"
    if (dtypes := dict(record.recipes[0].dtypes)) != request.dtypes:
        return f"it was made with dtype={dtypes}, and this call has dtype={request.dtypes}"
    if cause := other_settings(store, record, request.settings):
        return cause
    fields = WrittenFields(given.first, request.dtypes, {}, store.as_of(store.catalogue.history[0].id))
    if not stored_prefix(fields.slabs(given.batches(again_later)), stored, [0]).is_all:
        return "it was made from other values"
    return None


def _exists(storage: Storage, cause: str) -> StoreError:
    return StoreError(
        f"{storage.url} already exists, and {cause}. Add the rows with append=True, replace it and its manifests "
        "with overwrite=True, or choose another place. To use it as it is, open it."
    )


def _stored_prefix(given: GivenBatches, request: WriteRequest, stored: StoredSources) -> StoredPrefix:
    sources, fields = stored.record.sources, _fields(given, request, stored)
    writes = [code for code, source in enumerate(sources) if not source.is_a_file]
    if given.is_whole and not stored.record.erased:
        writes = [code for code in writes if sources[code].rows <= given.first.rows]
    found = stored_prefix(fields.slabs(given.batches(again_later=True)), stored, writes)
    if found.is_all:
        notice(
            f"The repository has these rows already, as {listing(sources[code].path for code in found.codes)}, so "
            "there is nothing new to append. To add them again, give force=True."
        )
    return found


@dataclass(frozen=True)
class _Write:
    """The part of a write that runs under the lease: it writes the rows that are new, and commits them."""

    request: WriteRequest
    fields: WrittenFields
    #: The sources of the store that is appended to, if any.
    stored: StoredSources | None
    #: How many of the data's first rows repeat earlier writes, and so are skipped.
    repeated_rows: int
    transaction: Transaction
    executors: Executors

    def run(self, given: GivenBatches, cleanup: ExitStack) -> None:
        for line in self.fields.notices:
            notice(line)
        settings, base = self.request.settings, self.transaction.base
        empty = SourceRecord("", optional=self.fields.optional, options=settings.options())
        record = self.stored.completed_record() if self.stored else empty
        written, first_rows, erased, repeated = None, dict[int, int](), list[int](), list[int]()
        for stream in self._streams(given, erased, repeated, cleanup):
            specs = self.fields.specs
            # A field's shape has changed in a new repository, so all rows are written again.
            if written is not None and base is None:
                assert isinstance(stream, IterableStream)
                stream, record = self._from_the_start(written, stream, cleanup), replace(record, hasher=None)
            # A field's type or shape has changed in an append. The rows so far count as the store's, and the rest is
            # appended to them.
            elif written is not None:
                assert base is not None
                history = (*base.catalogue.history, Snapshot(written.rows, ""))
                catalogue = replace(base.catalogue, fields=written.fields, arrays=written.arrays, history=history)
                base = Store(base.storage, catalogue)
                specs = [replace(spec, categories=()) if spec.name == SOURCE_FILE else spec for spec in specs]
            if base is not None:
                base = with_types_of(specs, base, self.transaction, self.executors)
            geometry = choose_geometry(specs, stream, settings, base)
            own = (each.layout.field for each in geometry.fields if each.name not in PROVENANCE)
            record = replace(record, hasher=record.hasher or RowHasher.of_fields(own))
            geometry = replace(geometry, hasher=record.hasher, describer=self.fields.describer)
            written = write_shards(self.transaction, geometry, stream, self.executors)
            first_rows |= written.first_rows
        if any(erased):
            notice(about_erased(sum(erased)))
        if any(repeated):
            notice(
                f"Left out {plural(sum(repeated), 'row')} that the repository has already. force=True adds them too."
            )
        if written is not None:
            commit_rows(self.transaction, written, self._document(record, written.rows, first_rows))

    def _from_the_start(self, written: WrittenShards, rest: IterableStream, cleanup: ExitStack) -> IterableStream:
        """A stream of the rows written so far, and then of the rest. The former are moved to a temporary file first."""
        history = (Snapshot(written.rows, ""),)
        catalogue = Catalogue(written.fields, written.arrays, written.chunk_rows, written.shard_rows, history, "")
        store = Store(self.transaction.target, catalogue)
        so_far = RepositoryStream([SourceRepository(store, 0)], [[StoreRange(0, 0, written.rows)]], "")
        fields = [laid_out(spec, "sparse" if spec.source_nonzeros else "dense") for spec in self.fields.specs]
        memory = self.request.settings.memory
        held = self._spooled([so_far.portion(fields, 0, written.rows, memory, None).slabs()], cleanup)
        self.transaction.start_over()
        return IterableStream(chain(held.portion(fields, 0, held.rows, memory, None).slabs(), rest.slabs(fields)))

    def _streams(
        self, given: GivenBatches, erased: list[int], repeated: list[int], cleanup: ExitStack
    ) -> Iterator[InProcessStream | IterableStream]:
        """A stream for each run of rows in which no field changes its type or shape.

        The numbers of the rows that are left out are added to the lists ``erased`` and ``repeated``.
        """
        has_erased = self.stored is not None and bool(self.stored.record.erased)
        known = identified_rows(self.stored) if self.stored and not self.request.force else None
        if given.is_whole and not has_erased and not self.repeated_rows:
            columns = self.fields.columns(*next(given.batches()), first_row=0)
            keys = [column for column in columns if known and column.spec.name in known.key.fields]
            if not known or all(
                (known.rows_with(known.key.hashes(slab)) < 0).all() for slab in slabs_of(keys, 0, given.first.rows)
            ):
                yield InProcessStream(given.first.rows, partial(slabs_of, columns))
                return
        slabs = self.fields.slabs(given.batches())
        if self.stored and has_erased:
            slabs = without_erased(slabs, self.stored, erased)
        slabs = without_stored(slabs, self.repeated_rows, known, repeated)
        runs = (run for _, run in groupby(slabs, lambda _: [(each.dtype, each.shape) for each in self.fields.specs]))
        if not self.request.settings.shuffle:
            yield from map(IterableStream, runs)
        elif (held := self._spooled(runs, cleanup)).rows:
            yield held

    def _spooled(self, runs: Iterable[Iterable[Slab]], cleanup: ExitStack) -> InProcessStream:
        """Read all the rows into spools. A shuffle needs that, because a row's new position depends on their number."""
        scratch, memory = self.request.storage.child(STAGING).scratch(), self.request.settings.memory
        spools, rows = [], 0
        for run in runs:
            spool, first = cleanup.enter_context(Spool(int(memory * _SPOOL_SHARE), scratch)), rows
            for slab in run:
                spool.add(rows + np.arange(slab_rows(slab)), slab)
                rows += slab_rows(slab)
            spool.finish()
            spools.append((first, rows, spool))
        specs = self.fields.specs

        def read(start: int, stop: int) -> Iterator[Slab]:
            for first, end, spool in spools:
                for _, _, part in spool.between(max(start, first), min(stop, end)):
                    if part:
                        yield {spec.name: in_type(part.slab[spec.name], spec) for spec in specs}

        return InProcessStream(rows, read)

    def _document(self, old: SourceRecord, rows: int, first_rows: Mapping[int, int]) -> dict[str, Any]:
        """The new list of sources.

        It repeats the last recipe, so that files are later appended as the last ones were.
        """
        base = self.transaction.base
        source = RecordedSource(self.fields.source, 0, rows - (base.rows if base else 0), WRITTEN, len(old.recipes))
        recipe = old.recipes[-1] if old.recipes else Recipe()
        recipe = replace(recipe, dtypes={**recipe.dtypes, **self.request.dtypes})
        new = replace(old, sources=(*old.sources, source), recipes=(*old.recipes, recipe)).with_first_rows(first_rows)
        return (base.sources() if base else {}) | new.encode()
