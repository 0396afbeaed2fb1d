"""Checks that the source files still give the rows that are stored. ``verify`` calls this to compare with sources.

The files are planned again with the recipes that the store has recorded, and the hashes of their rows are compared with
those of the stored rows. Nothing is written. A source's "code" is its value in the field ``source_file``.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.discover.names import absolute
from zarrloader.ingestion.discover.static_digests import digest_of, header_of, recorded_digests
from zarrloader.ingestion.plan.segments import RowSegment
from zarrloader.ingestion.planned_files import among, hash_files, planned_files
from zarrloader.ingestion.prepare import PreparedIngest, prepare
from zarrloader.ingestion.record import RecordedSource, SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.progress import progress
from zarrloader.rows import Text
from zarrloader.sources.file import Source
from zarrloader.storage import open_storage
from zarrloader.store.erasure import is_hidden
from zarrloader.store.large_rows import slabs_of_rows
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing, notice, plural
from zarrloader.writing.executors import Executors
from zarrloader.writing.stream import slab_rows

_READING_MEMORY = 1 << 30


class _Mismatch(NamedTuple):
    #: The source's ``source_file`` code.
    code: int
    #: Completes "The source does not match: ...".
    how: str


def verify_sources(store: Store, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Return one message for each source that is missing, or that does not give the stored rows."""
    record, finder = SourceRecord.of(store), SourceFinder(storage_options)
    if not all(recorded.is_a_file for recorded in record.sources):
        notice("The rows that came from zarrloader.write have no file to be compared with.")
    if store.catalogue.added:
        notice(f"The sources are not compared with what add_fields has written: {listing(store.catalogue.added)}.")
    if not record.root:
        return []
    root = open_storage(record.root, storage_options)
    missing, sources = [], {}
    for code, recorded in enumerate(record.sources):
        if not recorded.is_a_file or is_hidden(recorded.path):
            continue
        url = absolute(recorded.path, record.root)
        if source := finder.find(url, recorded.path):
            sources[code] = replace(source, folder=root)
        else:
            missing.append(code)
    # A missing file is no problem if it is recorded again under a new name, or was only a copy of another file.
    renamed = {part.code for code in sources for part in record.sources[code].parts}
    missing = [code for code in missing if code not in renamed and not _is_a_copy(record.sources[code])]
    problems = [f"The source {absolute(record.sources[code].path, record.root)} is missing." for code in missing]
    problems += _changed_static_files(store, record, finder)
    found = find_differences(store, sources, storage_options)
    differing = sorted(found.keys() & sources.keys())
    return problems + [f"The source {sources[code].url} does not match: {found[code]}." for code in differing]


def _changed_static_files(store: Store, record: SourceRecord, finder: SourceFinder) -> Iterator[str]:
    for name, digest in recorded_digests(store).items():
        url = absolute(name, record.root)
        if (source := finder.find(url, name)) is None:
            yield f"The source {url} is missing."
            continue
        try:
            if digest_of(header_of(source)) != digest:
                yield f"The source {url} does not match: its static variables differ."
        except DamagedSource as error:
            yield f"The source {url} does not match: {error.cause}."


def _is_a_copy(source: RecordedSource) -> bool:
    return bool(source.parts) and not source.rows


def find_differences(
    store: Store, sources: Mapping[int, Source], storage_options: Mapping[str, Any] | None
) -> dict[int, str]:
    """Say how each source differs from the rows stored from it. ``sources`` and the result are keyed by code."""
    stored = StoredSources(store)
    found: dict[int, str] = {}
    comparer = _SourceComparer(stored, sources, storage_options)
    for number in range(len(stored.record.recipes)):
        found.update(comparer.compare(number))
    return found


def _without_added_fields(stored: StoredSources) -> Store:
    """Return the store as the source files gave it, without what ``add_fields`` has written since.

    If a field that identifies rows has been corrected, its original values are put back.
    """
    store, catalogue = stored.store, stored.store.catalogue
    if not catalogue.added:
        return store
    first = store.as_of(catalogue.history[0].id).catalogue
    fields = {name: field for name, field in catalogue.fields.items() if name not in catalogue.added}
    corrected = {name: first.fields[name] for name in stored.hasher.fields if name not in fields}
    arrays = first.arrays | catalogue.arrays
    arrays |= {role.path: first.arrays[role.path] for field in corrected.values() for role in layout_of(field).arrays}
    fields = {name: corrected.get(name) or fields[name] for name in catalogue.fields if name in fields | corrected}
    return Store(store.storage, replace(catalogue, fields=fields, arrays=arrays))


class _SourceComparer:
    """Compares the ``tested`` sources, which are keyed by code, with the rows that were stored from them."""

    def __init__(self, stored: StoredSources, tested: Mapping[int, Source], options: Mapping[str, Any] | None) -> None:
        self._stored, self._store, self._record = stored, _without_added_fields(stored), stored.record
        self._tested, self._options = tested, options
        stored.look_up(tested.keys())
        #: Each source's ``source_file`` code, by URL.
        self._codes = {source.url: code for code, source in tested.items()}

    def compare(self, recipe_number: int) -> Iterator[_Mismatch]:
        """Compare the sources of one ingest or append, all of which were read with the same recipe."""
        record, recipe = self._record, self._record.recipes[recipe_number]
        own = [code for code, recorded in enumerate(record.sources) if recorded.recipe == recipe_number]
        sources = [self._tested[code] for code in own if code in self._tested]
        if not sources:
            return
        partners: frozenset[str] = frozenset()
        if recipe.pairs_files:
            sources = list(self._with_partners(recipe_number))
            with_rows = {code for code in own if record.sources[code].has_rows}
            partners = frozenset(source.url for source in sources if self._codes[source.url] not in with_rows)
        # The files are planned as an append would plan them, because that gives the store's fields in its types.
        request = IngestRequest((), "REPO", recipe, mode=Mode.APPEND, skip_damaged=True, storage_options=self._options)
        with Executors() as executors:
            found = Listing(record.root, tuple(sources), anchors=recipe.anchors, already_stored=partners)
            inventory = read_headers(found, request, executors)
        yield from self._unreadable(inventory)
        yield from self._compare_files(replace(inventory, damaged={}), request)

    def _with_partners(self, recipe_number: int) -> Iterator[Source]:
        """Yield the sources of one recipe, and the files of other ingests that they may be paired with."""
        record, finder = self._record, SourceFinder(self._options)
        recipe = record.recipes[recipe_number]
        have_grown = any(each.parts and each.rows for each in record.sources if each.recipe == recipe_number)
        for code, recorded in enumerate(record.sources):
            earlier = recorded.recipe < recipe_number and recipe.serves_several(recorded.path, recipe.anchors)
            if recorded.recipe == recipe_number or earlier or (have_grown and recorded.recipe > recipe_number):
                source = self._tested.get(code) or finder.find(absolute(recorded.path, record.root), recorded.path)
                if source is not None:
                    self._codes[source.url] = code
                    yield source

    def _unreadable(self, inventory: Inventory) -> Iterator[_Mismatch]:
        return (_Mismatch(self._codes[url], cause) for url, cause in inventory.damaged.items())

    def _compare_files(self, inventory: Inventory, request: IngestRequest) -> Iterator[_Mismatch]:
        """Plan the files together, and compare first their numbers of rows and then their values."""
        partners = [file for file in inventory.files if file.source.url in inventory.already_stored]
        files = [file for file in inventory.files if file.source.url not in inventory.already_stored]
        if not files:
            return
        try:
            prepared = prepare(inventory, request, self._store)
        except SourceError as error:
            code, middle = self._codes[files[0].source.url], len(files) // 2
            if middle:  # try each half, until the files that cannot be planned are found
                for half in (files[:middle], files[middle:]):
                    yield from self._compare_files(replace(inventory, files=(*half, *partners)), request)
            elif self._record.sources[code].has_rows:
                yield _Mismatch(code, str(error).rstrip("."))
            return

        yield from self._unreadable(prepared.inventory)
        readable = (file.source.url for file in files if file.source.url not in prepared.inventory.damaged)
        rows_now: Counter[int] = Counter({self._codes[url]: 0 for url in readable})
        affected = set()
        for segment in prepared.plan.segments:
            rows_now[code := self._codes[segment.source.url]] += segment.rows
            if any(self._codes[source.url] in self._tested for source in segment.sources):
                affected.add(code)
        self._stored.look_up(rows_now)
        unordered = set()
        for code, count in rows_now.items():
            stored = len(self._stored.rows(code))
            if self._record.sources[code].parts or (count != stored and self._record.erased):
                unordered.add(code)
            elif count != stored:
                affected.discard(code)
                yield _Mismatch(code, f"it has {plural(count, 'row')}, and the store has {stored:,} from it")
        yield from self._compare_values(prepared, affected - unordered)
        yield from self._compare_in_any_order(prepared, affected & unordered)

    def _compare_in_any_order(self, prepared: PreparedIngest, codes: set[int]) -> Iterator[_Mismatch]:
        """Compare sets of rows. This is for copied files, and for files whose rows have moved by growing or erasing."""
        if not codes:
            return
        files = [file for file in planned_files(prepared) if self._codes[file.source.url] in codes]
        try:
            hashed = hash_files(prepared, files, self._stored, _READING_MEMORY)
        except DamagedSource as error:
            yield _Mismatch(self._codes[error.url], error.cause)
            return
        stored = self._stored.hashed_rows(sorted(codes), self._stored.hasher)
        for file, ours in hashed.items():
            theirs = stored[code := self._codes[file.source.url]].hashes
            shared = int(among(ours.values, theirs).sum())
            if shared < len(theirs):
                yield _Mismatch(code, f"it lacks {len(theirs) - shared:,} of the {len(theirs):,} rows stored from it")
            elif shared < len(ours.values):
                yield _Mismatch(code, f"it has {plural(len(ours.values) - shared, 'row')} that the store lacks")

    def _compare_values(self, prepared: PreparedIngest, codes: set[int]) -> Iterator[_Mismatch]:
        fields = [field for field in self._store.fields.values() if self._is_compared(field.name)]
        rows = np.sort(np.concatenate([np.zeros(0, np.int64), *map(self._stored.rows, codes)]))
        stored = _StoredHashes(self._store, fields, rows)
        segments = prepared.plan.segments
        with progress("Comparing", len(segments)) as show:
            for number, segment in enumerate(segments):
                show(number)
                if self._codes[segment.source.url] in codes:
                    yield from self._compare_segment(prepared, number, stored)

    def _compare_segment(self, prepared: PreparedIngest, number: int, stored: _StoredHashes) -> Iterator[_Mismatch]:
        """Compare one segment of the plan row by row, and stop at the first slab that differs."""
        segment = prepared.plan.segments[number]
        code, at = self._codes[segment.source.url], segment.first_row
        fields = [field for field in prepared.geometry.fields if self._is_compared(field.name)]
        own_rows = self._stored.rows(code)
        start, stop = prepared.stream.offsets[number : number + 2].tolist()
        try:
            with closing(prepared.stream.portion(fields, start, stop, _READING_MEMORY).slabs()) as slabs:
                for slab in slabs:
                    rows = own_rows[at : at + slab_rows(slab)]
                    unequal = {name: values.hashes() != stored.of(name, rows) for name, values in slab.items()}
                    by_source: dict[int, list[str]] = {}
                    for name in (name for name, mask in unequal.items() if mask.any()):
                        for culprit in self._culprits(segment, name):
                            by_source.setdefault(culprit, []).append(name)
                    for culprit, names in by_source.items():
                        first = int(np.argmax(unequal[names[0]]))
                        how = f"its row {at + first} differs from stored row {rows[first]} in {listing(names)}"
                        yield _Mismatch(culprit, how)
                    if by_source:
                        return
                    at += len(rows)
        except DamagedSource as error:
            yield _Mismatch(self._codes.get(error.url, code), error.cause)
        except SourceError as error:
            yield _Mismatch(code, str(error).rstrip("."))

    def _culprits(self, segment: RowSegment, field: str) -> list[int]:
        """Return the codes of the files to blame if a field differs.

        A field's channels may come from several files. Then the files that have changed since the ingest are blamed, or
        all of them if none has.
        """
        arrays = segment.extracts[field].arrays if field in segment.extracts else []
        files = [segment.source_of(field), *(each.partner for each in arrays if each.partner)]
        stamps = {self._codes[file.url]: file.stamp for file in files}
        return [code for code, stamp in stamps.items() if stamp != self._record.sources[code].stamp] or list(stamps)

    def _is_compared(self, name: str) -> bool:
        return name not in PROVENANCE and name not in self._store.catalogue.added


class _StoredHashes:
    """The hash of every field's value in some stored rows, whose numbers must be sorted.

    The rows are read once and in store order, which keeps the comparison fast for a shuffled store too.
    """

    def __init__(self, store: Store, fields: Sequence[Field], rows: Array) -> None:
        self._rows = rows
        self._hashes = {field.name: np.empty(len(rows), np.uint64) for field in fields}
        for field in fields:
            for place, stored in slabs_of_rows(store, field, rows):
                values = Text(store.decode(field, stored.to_dense())) if field.kind == "category" else stored
                self._hashes[field.name][place] = values.hashes()

    def of(self, name: str, rows: Array) -> Array:
        return self._hashes[name][np.searchsorted(self._rows, rows)]
