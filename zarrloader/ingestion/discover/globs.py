"""Expands a glob such as ``data/*/*.npy`` into files, on a disk or in a bucket."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from typing import Any

from fsspec.utils import glob_translate

from zarrloader.ingestion.discover.kinds import DOCUMENT
from zarrloader.sources.unread import by_name
from zarrloader.storage import ObjectInfo, Storage, open_storage
from zarrloader.storage.local import dead_link


def expand_glob(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, dict[str, ObjectInfo]]:
    """Return the deepest folder before the first wildcard, and the matching files by their keys in that folder.

    If the glob matches a folder, all the files in that folder are returned.
    """
    parts = (location if "://" in location else open_storage(location).url).split("/")
    fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
    # A folder may really have brackets in its name.
    while fixed < len(parts) - 1 and _is_folder("/".join(parts[: fixed + 1]), options):
        fixed += 1
    storage = open_storage("/".join(parts[:fixed]) or "/", options)
    pattern = _with_extension_in_any_case("/".join(parts[fixed:]))
    return storage, _match_in_bucket(storage, pattern) if storage.remote else _match_on_disk(storage, pattern)


def _is_folder(location: str, options: Mapping[str, Any] | None) -> bool:
    if "://" not in location:
        return os.path.isdir(location)
    return not set(location) & set("*?") and bool(open_storage(location, options).list())


def _with_extension_in_any_case(pattern: str) -> str:
    def any_case(extension: re.Match[str]) -> str:
        return "".join(f"[{letter.lower()}{letter.upper()}]" for letter in extension[0])

    return re.sub(r"(?<=\.)\w+$", any_case, pattern)


def _match_on_disk(storage: Storage, pattern: str) -> dict[str, ObjectInfo]:
    found: dict[str, ObjectInfo] = {}
    for key in glob.glob(pattern, root_dir=storage.url, recursive=True):
        if entry := storage.stat(key) or dead_link(storage.name(key)):
            found[key] = entry
        else:
            found |= storage.list(key.rstrip("/"))
    return found | _dead_folders(storage, pattern)


def _dead_folders(storage: Storage, pattern: str) -> dict[str, ObjectInfo]:
    """Find the broken links that stand where the glob expects a folder. Python's ``glob`` skips those in silence."""
    levels = pattern.split("/")
    links = {}
    for depth in range(1, len(levels)):
        for key in glob.iglob("/".join(levels[:depth]), root_dir=storage.url, recursive=True):
            is_a_file = by_name(key) or DOCUMENT.search(key)
            if not is_a_file and (entry := dead_link(storage.name(key))):
                links[key] = entry
    return links


def _match_in_bucket(storage: Storage, pattern: str) -> dict[str, ObjectInfo]:
    wanted = re.compile(glob_translate(pattern))

    def matches(key: str) -> bool:
        itself_and_folders = (key.rsplit("/", up)[0] for up in range(key.count("/") + 1))
        return any(map(wanted.match, itself_and_folders))

    return {key: entry for key, entry in storage.list().items() if matches(key)}
