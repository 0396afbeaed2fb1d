"""Keeps the manifests in step with the store when rows are appended or fields are added.

The writer commits a new version of every manifest first, and the store's root last. Until the root is written those
versions are unpublished: readers skip them, because the root does not have their data. A marker file holds their data
id, so that the next writer can delete them if this one is killed in between.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from zarrloader.errors import Outdated
from zarrloader.manifest.commit import commit, commit_unpublished, draft_for_new_data
from zarrloader.manifest.history import is_behind, unpublished_id
from zarrloader.manifest.model import Rule
from zarrloader.manifest.parent_splits import parents_first
from zarrloader.manifest.versions import DEFAULT, Versions
from zarrloader.storage import Storage
from zarrloader.store.catalogue import UNPUBLISHED, read_catalogue
from zarrloader.store.lease import LEASE_SECONDS, LeaseTaken, take_lease
from zarrloader.store.staging import is_being_written
from zarrloader.store.store import Store

_POLL_SECONDS = 0.2
_MOST_APPENDS_BETWEEN = 20

_Result = TypeVar("_Result")


def write_unpublished_versions(store: Store, rules_for_default: Sequence[Rule] = ()) -> None:
    """Extend every manifest to ``store``, the state that is about to be committed. The caller must hold the lease."""
    store.storage.write(UNPUBLISHED, store.id.encode())
    versions = Versions.of(store)
    for name in sorted(versions.list(), key=parents_first):
        commit_unpublished(
            store, versions, name, draft_for_new_data(store, rules_for_default if name == DEFAULT else ())
        )


def reconcile_manifests(storage: Storage) -> None:
    """Delete unpublished versions whose data was never committed, and extend the manifests that lag behind.

    The caller must hold the lease. Calling this again changes nothing.
    """
    versions = Versions(storage)
    if never_committed := unpublished_id(storage):
        for name, numbers in versions.list().items():
            if versions.load(name, max(numbers)).data.id == never_committed:
                versions.discard(name, max(numbers))
    storage.delete([UNPUBLISHED])
    _catch_up(Store(storage, read_catalogue(storage)))


def _catch_up(store: Store) -> None:
    """Extend each manifest that lags behind the store.

    Such a manifest was made during an append, or was left behind by a killed append of format 1.
    """
    versions = Versions.of(store)
    listed = versions.list()
    for name in sorted(listed, key=parents_first):
        if is_behind(store, versions.load(name, max(listed[name]))):
            commit(store, versions, name, draft_for_new_data(store))


def edit_newest(store: Store, edit: Callable[[Store], _Result]) -> _Result:
    """Call ``edit`` with the newest state of the store, and call it again if an append commits in the meantime."""
    for _ in range(_MOST_APPENDS_BETWEEN):
        with suppress(Outdated):
            return edit(_ready_for_edits(store))
    return edit(_ready_for_edits(store))


def _ready_for_edits(store: Store) -> Store:
    """The store's newest state, after waiting for a committing append or cleaning up after a killed one."""
    storage = store.storage
    patience = time.monotonic() + 2 * LEASE_SECONDS
    while unpublished_id(storage):
        try:
            lease = take_lease(storage)
        except LeaseTaken:
            if time.monotonic() > patience:
                raise
            time.sleep(_POLL_SECONDS)
            continue
        try:
            reconcile_manifests(storage)
        finally:
            lease.release()
    store = store.newest()
    if is_being_written(storage):
        _catch_up(store)
    return store
