"""Makes sure that no source changed while it was being ingested. ``job`` checks this just before it commits.

A file never returns to an earlier version, so one check after the last read covers every read since the file was
listed. Rows from a changed file are never committed. A rerun does not reuse them either, because the names of
intermediate files depend on the versions of their sources.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import attrgetter

from zarrloader.errors import CannotList, ChangedSource, DamagedSource, SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.sources.file import Source
from zarrloader.sources.zarr.folder import look_again
from zarrloader.storage import ObjectInfo, Storage
from zarrloader.storage.parallel import parallel_map

#: In a bucket, more files than this are checked with one listing, and not with a request for each.
_FEW_FILES = 32


def is_replaced(source: Source) -> bool:
    """Whether the source's name now belongs to another version of the file."""
    return any(entry is not None for _, entry in _changed(source.storage, [source]))


def require_unchanged(inventory: Inventory) -> None:
    """Raise ``ChangedSource`` if any source has changed or been deleted since it was listed."""
    for error in _errors(inventory, also_deleted=True):
        raise error


@contextmanager
def blaming_changes(inventory: Inventory) -> Iterator[None]:
    """Replace a ``SourceError`` by ``ChangedSource`` if a source has changed since its header was read.

    New bytes under an old header look like damage, or like values that do not fit, which would be the wrong message.
    """
    try:
        yield
    except SourceError as error:
        if isinstance(error, DamagedSource):
            files = tuple(file for file in (*inventory.files, *inventory.static_files) if file.source.url == error.url)
            inventory = Inventory(inventory.root, files)
        for change in _errors(inventory, also_deleted=False):
            raise change from None
        raise


def _errors(inventory: Inventory, also_deleted: bool) -> Iterator[ChangedSource]:
    by_storage: dict[str, list[Source]] = defaultdict(list)
    files = (*inventory.files, *inventory.static_files)
    for file in files:
        for source in _read_for(file):
            by_storage[source.storage.url].append(source)
    for sources in by_storage.values():
        for source, entry in _changed(sources[0].storage, sources):
            if entry is not None or also_deleted:
                owner = next(file.source for file in files if any(source is s for s in _read_for(file)))
                subject = "it" if owner is source else source.url
                yield ChangedSource(owner.url, f"{subject} {'changed' if entry else 'was deleted'} during the ingest")


def _read_for(file: SourceFile) -> list[Source]:
    """Return every file that is read for this source: itself, its companion files and the files that it links to."""
    parts = [part.file for variable in file.contents.variables for part in variable.parts]
    return [file.source, *file.source.partners, *parts]


def _changed(storage: Storage, sources: list[Source]) -> Iterator[tuple[Source, ObjectInfo | None]]:
    """Yield each source that has changed, with what is at its place now. An archive is checked once for all members."""
    yield from _changed_stores([source for source in sources if source.is_store])
    files = (source for source in sources if not source.is_store)
    suspects = [next(same_file) for _, same_file in groupby(files, attrgetter("key", "version"))]
    if storage.remote and len(suspects) > _FEW_FILES:
        suspects = _not_as_listed(storage, suspects)
    entries = parallel_map(storage.stat, [source.key for source in suspects], storage.threads)
    changed = [(source, entry) for source, entry in zip(suspects, entries) if not _is_at(source, entry)]
    if changed and storage.remote:  # some drivers describe an object in one way when listing, and in another alone
        surely = set(map(id, _not_as_listed(storage, [source for source, _ in changed])))
        changed = [pair for pair in changed if id(pair[0]) in surely]
    yield from changed


def _changed_stores(stores: list[Source]) -> Iterator[tuple[Source, ObjectInfo | None]]:
    for store in stores:
        now = look_again(store.storage, posixpath.dirname(store.key))
        if now is None or now.version != store.version:
            yield store, store.storage.stat(store.key)


def _not_as_listed(storage: Storage, sources: list[Source]) -> list[Source]:
    """Keep the sources whose version differs in a fresh listing, or all of them if the storage cannot be listed."""
    with suppress(CannotList):
        listed = storage.list()
        return [source for source in sources if not _is_at(source, listed.get(source.key))]
    return sources


def _is_at(source: Source, entry: ObjectInfo | None) -> bool:
    return entry is not None and entry.version == source.version
