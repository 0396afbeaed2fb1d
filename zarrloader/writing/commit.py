"""Publish written shards, with the manifests that a store must have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from zarrloader.manifest.appending import settle, write_ahead
from zarrloader.manifest.commit import commit_first
from zarrloader.manifest.versions import Versions
from zarrloader.storage import Storage
from zarrloader.store.catalogue import Catalogue, Snapshot, data_id, document_key, encode_long_json
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.text import listing, notice, plural
from zarrloader.writing.shards import Written

_NO_SOURCES: Mapping[str, Any] = {"root": "", "sources": [], "skipped": [], "recipes": [], "optional": []}
_MOST_MANIFESTS_NAMED = 100


def commit(
    transaction: Transaction,
    written: Written,
    sources: Mapping[str, Any] | None = None,
    split_field: str | None = None,
) -> None:
    """Make the written rows the repository's.

    ``sources`` is the catalogue's list of sources; by default it stays as it is. ``split_field`` names
    each row's split, for the first manifest of a new store.
    """
    base = transaction.base
    if sources is None:
        sources = base.sources() if base else _NO_SOURCES
    listed = encode_long_json(sources)
    earlier = base.catalogue.history if base else ()
    history = (*earlier, Snapshot(written.rows, data_id(written.fields, written.arrays)))
    catalogue = Catalogue(
        written.fields, written.arrays, written.chunk_rows, written.shard_rows, history, document_key(listed)
    )

    def prepare(store: Store) -> None:
        if base is None:
            commit_first(store, Versions(store.storage), split_field)
        else:
            settle(store.storage)
            write_ahead(store)
        if transaction.replaces:
            _name_discarded_manifests(transaction.storage)

    transaction.commit(catalogue, listed, prepare)
    if base is not None:
        settle(transaction.storage)


def _name_discarded_manifests(storage: Storage) -> None:
    old = (f"{name} ({plural(len(numbers), 'version')})" for name, numbers in Versions(storage).list().items())
    notice(f"Replacing {storage.url}, which discards its manifests: {listing(old, _MOST_MANIFESTS_NAMED)}.")
