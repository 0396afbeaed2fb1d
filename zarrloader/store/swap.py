"""Moves files from the staging folder into their places, which is the last step of an overwrite or an erase.

The step for an overwrite is called the swap. If either is interrupted, the next write continues it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

from zarrloader.errors import NotFlushed, StorageError, StoreError
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name
from zarrloader.store.catalogue import ROOT, Catalogue
from zarrloader.store.ownership import OwnedFiles, RepositoryFiles, keys_of, read_journal
from zarrloader.store.staging import MOVING, REPLACEMENT
from zarrloader.store.unfinished_results import discard_all_results
from zarrloader.store.zarr_copies import refresh_copies

_ATTEMPTS = 3


def begin_swap(storage: Storage) -> None:
    """Commit an overwrite by deleting the old root, so that nobody opens a mixture of two repositories."""
    storage.write(MOVING, json.dumps(sorted(storage.child(REPLACEMENT).list())).encode())
    storage.delete([ROOT])


def is_swapping(storage: Storage) -> bool:
    return storage.stat(MOVING) is not None and storage.stat(ROOT) is None


def finish_swap(storage: Storage) -> None:
    """Move the new repository into place. Nobody can open it until that is done, so a failure is retried."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return _move_repository(storage)
        except StorageError as error:
            if not attempts_left:
                raise StoreError(
                    f"The overwrite of {storage.url} is committed, but its files are not all in place. {error} "
                    "The repository can be opened once that, or any other write, has put them there."
                ) from error


def _move_repository(storage: Storage) -> None:
    if not is_swapping(storage):
        return
    new_keys = set(json.loads(storage.read(MOVING)))
    with suppress(NotFlushed):
        RepositoryFiles(storage).delete(read_journal(storage) or OwnedFiles(), keep=new_keys)
    _move(storage, storage.child(REPLACEMENT).list().keys() - {ROOT})
    _move(storage, [ROOT])


def finish_erasing(storage: Storage, catalogue: Catalogue) -> None:
    """Move the rewritten shards into place, and delete every other file that may hold the erased rows' values."""
    _move(storage, (key for key in storage.child(REPLACEMENT).list() if key == final_name(key)))
    RepositoryFiles(storage).delete(OwnedFiles.by(catalogue), keep=keys_of(catalogue))
    refresh_copies(storage, catalogue)
    discard_all_results(storage)


def _move(storage: Storage, keys: Iterable[str]) -> None:
    with suppress(NotFlushed):
        storage.move((f"{REPLACEMENT}/{key}", key) for key in sorted(keys))
