"""Plans an ingest whose sources are repositories. Nothing is written here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.repositories.fields import join_fields
from zarrloader.ingestion.repositories.grids import join_grids
from zarrloader.ingestion.repositories.provenance import Provenance, join_provenance
from zarrloader.ingestion.repositories.splits import KeptSplits
from zarrloader.ingestion.repositories.stream import RepositoryStream, SourceRepository
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.zarr.folder import folder_storage
from zarrloader.storage import Storage
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store
from zarrloader.text import listing, plural
from zarrloader.writing.geometry import Geometry, choose_geometry
from zarrloader.writing.shards import WrittenShards
from zarrloader.writing.specs import provenance_specs


@dataclass(frozen=True)
class JoinPlan:
    """Everything that is needed to write and commit the joined rows."""

    stream: RepositoryStream
    geometry: Geometry
    provenance: Provenance
    splits: KeptSplits
    notices: tuple[str, ...]
    origins: tuple[SourceRepository, ...]

    def erased_rows(self, storage: Storage, written: WrittenShards) -> Array:
        """The new numbers of the sources' erased rows.

        They are found by ``source_file`` and ``source_row``, which works after a shuffle too.
        """
        theirs = {
            pair
            for store, shift in self.origins
            for pair in zip(
                (store.arrays[SOURCE_FILE].take(store.erased) + shift).tolist(),
                store.arrays[SOURCE_ROW].take(store.erased).tolist(),
            )
        }
        if not theirs:
            return np.zeros(0, np.int64)
        files, rows = (ArrayReader(storage, written.arrays[name]).slice() for name in PROVENANCE)
        near = np.flatnonzero(np.isin(files, [code for code, _ in theirs]) & np.isin(rows, [row for _, row in theirs]))
        return near[[pair in theirs for pair in zip(files[near].tolist(), rows[near].tolist())]]


def open_repositories(found: Listing, request: IngestRequest) -> list[Store]:
    """Open the sources if they are repositories. If they are files, the list is empty."""
    if not found.of_repositories:
        return []
    if options := [word for word in request.recipe.arguments() if word.startswith("--")]:
        raise UsageError(
            f"{listing(dict.fromkeys(options))} is for files, and a repository is taken as it is. Leave that out. "
            "To change its fields, give a loader's batches to zarrloader.write."
        )
    storages = map(folder_storage, found.sources)
    return [Store(storage, read_catalogue(storage)) for storage in storages]


def plan_joining(stores: Sequence[Store], request: IngestRequest, base: Store | None) -> JoinPlan | None:
    """Plan the join. The result is None if ``base`` already holds all of ``stores``."""
    stores = _new_among(stores, base)
    if not stores:
        return None
    specs, notices = join_fields(stores, base)
    _refuse_erased_rows(stores, base)
    provenance = join_provenance(stores, base, request.settings.options())
    specs += provenance_specs(provenance.names)
    splits = KeptSplits(stores, request.settings.shuffle, base)
    origins = tuple(map(SourceRepository, stores, provenance.shifts))
    stream = RepositoryStream(origins, splits.runs(), splits.fingerprint)
    geometry = replace(
        choose_geometry(specs, stream, request.settings, base), describer=join_grids(specs, stores, base)
    )
    return JoinPlan(stream, geometry, provenance, splits, (*notices, *splits.notices), origins)


def _refuse_erased_rows(stores: Sequence[Store], base: Store | None) -> None:
    for eraser in (base, *stores) if base else stores:
        for erased, store in product(SourceRecord.of(eraser).erased, stores):
            if store is not eraser:
                rows = np.setdiff1d(np.arange(store.rows), store.erased, assume_unique=True)
                if len(back := rows[erased.has(erased.hasher.stored_hashes(store, rows))]):
                    raise SourceError(
                        f"{store.storage.url} has {plural(len(back), 'row')} with the values of rows that were erased "
                        f"from {eraser.storage.url}: {listing(map(str, back.tolist()), 5)}. Erase them there too."
                    )


def _lineage(store: Store) -> set[str]:
    """The data ids of all the states and repositories whose rows this store holds."""
    return {*(snapshot.id for snapshot in store.catalogue.history), *SourceRecord.of(store).repositories}


def _new_among(stores: Sequence[Store], base: Store | None) -> list[Store]:
    holders = dict.fromkeys(_lineage(base), base) if base else {}
    new = []
    for store in stores:
        if base is not None and holders.get(store.id) is base:
            continue
        lineage = _lineage(store)
        if shared := sorted(lineage & holders.keys()):
            raise SourceError(
                f"{store.storage.url} and {holders[shared[0]].storage.url} have rows in common, which would be there "
                "twice. Take only one of them, or append the new files themselves."
            )
        holders |= dict.fromkeys(lineage, store)
        new.append(store)
    return new
