"""Names and deletes the files in which calls of ``map`` keep their results until they commit them.

Each call has a folder of its own under ``_staging/results``, named by a random token. ``results/mapping`` writes the
files. This module is in ``store`` because an erase or an overwrite has to delete them.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.lease import LeaseHolder
from zarrloader.store.staging import RESULTS

#: Describes the call. This file is written first and deleted last, and proves that the folder is ours. It holds no
#: value of any row.
RECORD = "call.json"
#: The call's ``LeaseHolder``, which it renews while it runs. A call that fails deletes this file, so a stale one means
#: that the call was killed.
HOLDER = "holder.json"
#: A call keeps rewriting ``PROGRESS`` while it computes. Another call writes ``COMMITTED`` once it has committed this
#: call's results.
PROGRESS, COMMITTED = "progress", "committed"
_NAMES = (RECORD, HOLDER, PROGRESS, COMMITTED)
#: A part, which has the results for the samples from one position in the pass up to another.
PART = re.compile(r"([0-9]{1,18})-([0-9]{1,18})\.part")


def key_of(token: str, name: str) -> str:
    return f"{RESULTS}/{token}/{name}"


def part_key(token: str, start: int, stop: int) -> str:
    return key_of(token, f"{start}-{stop}.part")


def files_by_call(storage: Storage) -> dict[str, list[str]]:
    """The names of the files in each call's folder, by token. A folder is ours only if it has a ``RECORD``."""
    found = defaultdict(list)
    for key in storage.keys_without_following(RESULTS):
        token, _, name = key.removeprefix(f"{RESULTS}/").partition("/")
        if name:
            found[token].append(name)
    return found


def write_record(storage: Storage, token: str, about: Mapping[str, Any]) -> None:
    storage.write(key_of(token, RECORD), json.dumps({"zarrloader": {"token": token, "about": about}}).encode())


def read_record(storage: Storage, token: str) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        ours = json.loads(storage.read(key_of(token, RECORD)))["zarrloader"]
        return dict(ours["about"]) if ours["token"] == token else None
    return None


def read_holder(storage: Storage, token: str) -> LeaseHolder | None:
    with suppress(FileNotFoundError):
        return LeaseHolder.decode(storage.read(key_of(token, HOLDER)))
    return None


def delete_files(storage: Storage, token: str, names: list[str], only_parts: bool = False) -> None:
    """Delete a call's files, once its record has shown that the folder is ours. Files of other names are left alone."""
    if only_parts:  # the call is running, and may be about to give a temporary file its name
        storage.delete(key_of(token, name) for name in names if PART.fullmatch(name))
        return
    ours = (name for name in names if final_name(name) in _NAMES or PART.fullmatch(final_name(name)))
    storage.delete(key_of(token, name) for name in ours if name != RECORD)
    storage.delete([key_of(token, RECORD)])


def discard_all_results(storage: Storage) -> None:
    """Delete the results of all calls.

    A running call keeps its record, because it may write more parts before it notices that the repository has changed.
    """

    def discard(item: tuple[str, list[str]]) -> None:
        token, names = item
        if read_record(storage, token) is not None:
            holder = read_holder(storage, token)
            delete_files(storage, token, names, only_parts=holder is not None and holder.alive)

    list(parallel_map(discard, files_by_call(storage).items(), storage.threads))
