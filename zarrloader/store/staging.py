"""The names of the files in ``_staging``, the folder in which writers keep their unfinished work.

A file with any other name in that folder is not ours, and is left alone.
"""

from __future__ import annotations

from contextlib import suppress

from zarrloader.errors import CannotList
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name

STAGING = "_staging"
LEASES = f"{STAGING}/claims"
#: The intermediate files of a write. A rerun resumes from them.
PIECES = f"{STAGING}/pieces"
#: The results that calls of ``map`` have computed but not committed. Those calls write here without the lease.
RESULTS = f"{STAGING}/results"
#: Where an overwrite builds the new repository, and an erase its new shards.
REPLACEMENT = f"{STAGING}/new"
#: The journal, which lists what unfinished writes may have put outside the staging folder.
JOURNAL = f"{STAGING}/journal.json"
#: Exists from the moment that a change begins to rewrite the arrays' ``zarr.json`` files.
PUBLISHING = f"{STAGING}/publishing"
#: Names the command that is committing, and its catalogue. With it, a rerun can tell that the work is done.
COMMITTING = f"{STAGING}/done.json"
#: Lists the keys of an overwrite's new repository. It exists while those files are being moved into place.
MOVING = f"{STAGING}/moving.json"


def is_work(key: str) -> bool:
    """Whether a key is one that a writer uses for its unfinished work."""
    in_folders = key.startswith((f"{PIECES}/", f"{REPLACEMENT}/"))
    return in_folders or final_name(key) in (JOURNAL, PUBLISHING, COMMITTING, MOVING)


def has_unfinished_work(storage: Storage) -> bool:
    """Whether a writer has begun to change anything. The answer is False if we are not allowed to list the folder."""
    with suppress(CannotList):
        return any(map(is_work, storage.list(STAGING)))
    return False


def is_being_written(storage: Storage) -> bool:
    """Whether a writer is at work or was interrupted, even one that has done no more than take the lease."""
    with suppress(CannotList):
        return any(is_work(key) or key.startswith(f"{LEASES}/") for key in storage.list(STAGING))
    return False
