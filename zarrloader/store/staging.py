"""The names in the folder for unfinished work. Anything else in that folder is somebody else's."""

from __future__ import annotations

from contextlib import suppress

from zarrloader.errors import CannotList
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name

STAGING = "_staging"
LEASES = f"{STAGING}/claims"
#: Finished work that a rerun can build on.
PIECES = f"{STAGING}/pieces"
#: What calls of ``map`` have computed and not committed. They write there without the lease.
RESULTS = f"{STAGING}/results"
#: Where an overwrite builds the new repository, and an erase its new shards.
REPLACEMENT = f"{STAGING}/new"
#: Says what unfinished writes may have put outside this folder.
JOURNAL = f"{STAGING}/journal.json"
#: Is there from when a change begins to rewrite the arrays' metadata.
PUBLISHING = f"{STAGING}/publishing"
#: Names the command and the catalogue that it is about to commit.
COMMITTING = f"{STAGING}/done.json"
#: Lists a new repository's keys, and is there for as long as they are being moved.
MOVING = f"{STAGING}/moving.json"


def is_work(key: str) -> bool:
    """Whether a key is one that a writer uses for its unfinished work."""
    in_folders = key.startswith((f"{PIECES}/", f"{REPLACEMENT}/"))
    return in_folders or final_name(key) in (JOURNAL, PUBLISHING, COMMITTING, MOVING)


def has_unfinished_work(storage: Storage) -> bool:
    """Whether a writer has begun to change anything. A reader that may not list cannot tell."""
    with suppress(CannotList):
        return any(map(is_work, storage.list(STAGING)))
    return False


def is_being_written(storage: Storage) -> bool:
    """Whether a writer is there, or was and did not finish, even if it has only taken the lease."""
    with suppress(CannotList):
        return any(is_work(key) or key.startswith(f"{LEASES}/") for key in storage.list(STAGING))
    return False
