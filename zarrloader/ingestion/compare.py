"""Compare stored rows with the files that they came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans
from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.discover.names import absolute
from zarrloader.ingestion.prepare import Prepared, prepare
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.progress import progress
from zarrloader.rows import Text
from zarrloader.sources.file import Source
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, SOURCE_ROW, Field
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing, plural
from zarrloader.writing.executors import Executors
from zarrloader.writing.stream import slab_rows

_READING_MEMORY = 1 << 30


class Difference(NamedTuple):
    #: The source's ``source_file`` code.
    code: int
    how: str


def verify_sources(store: Store, storage_options: Mapping[str, Any] | None) -> list[str]:
    """One line for each source that is missing, or does not give the stored rows."""
    record, finder = SourceRecord.of(store), SourceFinder(storage_options)
    problems, sources = [], {}
    for code, recorded in enumerate(record.sources):
        url = absolute(recorded.path, record.root)
        if source := finder.find(url, recorded.path):
            sources[code] = source
        else:
            problems.append(f"The source {url} is missing.")
    found = find_differences(store, sources, storage_options)
    return problems + [f"The source {sources[code].url} does not match: {found[code]}." for code in sorted(found)]


def find_differences(
    store: Store, sources: Mapping[int, Source], storage_options: Mapping[str, Any] | None
) -> dict[int, str]:
    """How each source differs that does not give the stored rows. Both are by ``source_file`` code."""
    record = SourceRecord.of(store)
    comparer = _Comparer(store, record.root, {source.url: code for code, source in sources.items()})
    found: dict[int, str] = {}
    for number, recipe in enumerate(record.recipes):
        read_so = tuple(source for code, source in sources.items() if record.sources[code].recipe == number)
        # Read as for an append, the files give the store's fields in the store's types.
        request = IngestRequest((), "REPO", recipe, mode=Mode.APPEND, storage_options=storage_options)
        found.update(comparer.compare(read_so, request))
    return found


class _Comparer:
    def __init__(self, store: Store, root: str, codes: Mapping[str, int]) -> None:
        """``codes`` has each source's ``source_file`` code, by URL."""
        self._store, self._root, self._codes = store, root, codes
        file_of_row = store.arrays[SOURCE_FILE].slice()
        self._counts = np.bincount(file_of_row, minlength=len(store.categories(SOURCE_FILE)))
        # The store's rows, file by file and within a file in its own order, whether or not they were shuffled.
        self._rows = np.lexsort((store.arrays[SOURCE_ROW].slice(), file_of_row))
        self._firsts = offsets_of(self._counts)

    def compare(self, sources: tuple[Source, ...], request: IngestRequest) -> Iterator[Difference]:
        with Executors() as executors:
            inventory = read_headers(Listing(self._root, sources), replace(request, skip_damaged=True), executors)
        for url, cause in inventory.damaged.items():
            yield Difference(self._codes[url], cause)
        if inventory.files:
            yield from self._compare_files(inventory.files, request)

    def _compare_files(self, files: tuple[SourceFile, ...], request: IngestRequest) -> Iterator[Difference]:
        try:
            prepared = prepare(Inventory(self._root, files), request, self._store)
        except SourceError as error:
            code, half = self._codes[files[0].source.url], len(files) // 2
            if half:  # halve until the files at fault stand alone
                yield from self._compare_files(files[:half], request)
                yield from self._compare_files(files[half:], request)
            elif self._counts[code]:
                yield Difference(code, str(error).rstrip("."))
            return

        rows_now: Counter[int] = Counter({self._codes[file.source.url]: 0 for file in files})
        for segment in prepared.plan.segments:
            rows_now[self._codes[segment.source.url]] += segment.rows
        same_count = [code for code, count in rows_now.items() if count == self._counts[code]]
        for code in rows_now.keys() - same_count:
            how = f"it has {plural(rows_now[code], 'row')}, and the store has {self._counts[code]:,} from it"
            yield Difference(code, how)
        yield from self._compare_values(prepared, same_count)

    def _compare_values(self, prepared: Prepared, codes: Sequence[int]) -> Iterator[Difference]:
        fields = [field for field in self._store.fields.values() if field.name not in PROVENANCE]
        rows = np.sort(np.concatenate([np.zeros(0, np.int64), *map(self._rows_of, codes)]))
        stored = _StoredHashes(self._store, fields, rows)
        wanted, segments = set(codes), prepared.plan.segments
        with progress("Comparing", len(segments)) as show:
            for number, segment in enumerate(segments):
                show(number)
                code = self._codes[segment.source.url]
                if code in wanted and (how := self._compare_segment(prepared, number, code, stored)):
                    yield Difference(code, how)

    def _compare_segment(self, prepared: Prepared, number: int, code: int, stored: _StoredHashes) -> str | None:
        fields = [field for field in prepared.geometry.fields if field.name not in PROVENANCE]
        start, stop = prepared.stream.offsets[number : number + 2].tolist()
        at = prepared.plan.segments[number].first_row
        try:
            with closing(prepared.stream.portion(fields, start, stop, _READING_MEMORY).slabs()) as slabs:
                for slab in slabs:
                    rows = self._rows_of(code)[at : at + slab_rows(slab)]
                    unequal = {name: values.hashes() != stored.of(name, rows) for name, values in slab.items()}
                    if names := [name for name, mask in unequal.items() if mask.any()]:
                        first = int(np.argmax(unequal[names[0]]))
                        return f"its row {at + first} differs from stored row {rows[first]} in {listing(names)}"
                    at += len(rows)
        except DamagedSource as error:
            return error.cause
        except SourceError as error:
            return str(error).rstrip(".")
        return None

    def _rows_of(self, code: int) -> Array:
        return self._rows[self._firsts[code] : self._firsts[code + 1]]


class _StoredHashes:
    """A hash of each field in some sorted rows. They are read once and in order, also from a shuffled store."""

    def __init__(self, store: Store, fields: Sequence[Field], rows: Array) -> None:
        self._rows = rows
        self._hashes = {field.name: np.empty(len(rows), np.uint64) for field in fields}
        for field in fields:
            for low, high in spans(0, len(rows), store.slab_rows(field)):
                values = store.take(field, rows[low:high])
                if field.kind == "category":
                    values = Text(store.decode(field, values.to_dense()))
                self._hashes[field.name][low:high] = values.hashes()

    def of(self, name: str, rows: Array) -> Array:
        return self._hashes[name][np.searchsorted(self._rows, rows)]
