"""Replace a repository with one that was built beside it. After a crash, the swap goes on where it was."""

from __future__ import annotations

import json

from zarrloader.storage import Storage
from zarrloader.store.catalogue import ROOT, STAGING
from zarrloader.store.leftovers import ANY_OF_OURS, sweep

#: Where an overwrite builds the new repository.
REPLACEMENT = f"{STAGING}/new"
#: Lists the new repository's keys, and is there for as long as they are being moved.
_MOVING = f"{STAGING}/moving.json"


def swap(storage: Storage) -> None:
    storage.write(_MOVING, json.dumps(sorted(storage.child(REPLACEMENT).list())).encode())
    finish_swap(storage)


def is_swapping(storage: Storage) -> bool:
    return storage.stat(_MOVING) is not None


def finish_swap(storage: Storage) -> None:
    """The old root goes first and the new one comes last, so that nobody opens a mixture."""
    new_keys = set(json.loads(storage.read(_MOVING)))
    unmoved = storage.child(REPLACEMENT).list()
    if ROOT in unmoved:
        storage.delete([ROOT])
        sweep(storage, ANY_OF_OURS, keep=new_keys)
        storage.move((f"{REPLACEMENT}/{key}", key) for key in unmoved if key != ROOT)
        storage.move([(f"{REPLACEMENT}/{ROOT}", ROOT)])
    storage.delete([_MOVING])
