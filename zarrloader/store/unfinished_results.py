"""The files in which calls of ``map`` keep their results until they commit them. Each call has a folder of its own."""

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

#: A call writes it first, and it is deleted last. It vouches for the other files, and holds no value of any row.
RECORD = "call.json"
#: The call's ``LeaseHolder``, which it renews as it goes. A call that has failed deletes it, and a killed one cannot.
HOLDER = "holder.json"
#: A call writes the first again while it computes. Another writes the second once it has committed this one's results.
PROGRESS, COMMITTED = "progress", "committed"
_NAMES = (RECORD, HOLDER, PROGRESS, COMMITTED)
#: The results from one position in the pass up to another.
PART = re.compile(r"([0-9]{1,18})-([0-9]{1,18})\.part")


def key_of(token: str, name: str) -> str:
    return f"{RESULTS}/{token}/{name}"


def part_key(token: str, start: int, stop: int) -> str:
    return key_of(token, f"{start}-{stop}.part")


def files_by_call(storage: Storage) -> dict[str, list[str]]:
    """The names in each folder, by its name. Only a folder that has a record is ours."""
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
    """Of a call whose record has been read or written. A file of any other name in its folder is not ours."""
    if only_parts:  # the call is running, and may be about to give a temporary file its name
        storage.delete(key_of(token, name) for name in names if PART.fullmatch(name))
        return
    ours = (name for name in names if final_name(name) in _NAMES or PART.fullmatch(final_name(name)))
    storage.delete(key_of(token, name) for name in ours if name != RECORD)
    storage.delete([key_of(token, RECORD)])


def discard_all_results(storage: Storage) -> None:
    """A call that is running keeps its record, for what it may write before it sees that the repository has changed."""

    def discard(item: tuple[str, list[str]]) -> None:
        token, names = item
        if read_record(storage, token) is not None:
            holder = read_holder(storage, token)
            delete_files(storage, token, names, only_parts=holder is not None and holder.alive)

    list(parallel_map(discard, files_by_call(storage).items(), storage.threads))
