"""Makes one ``Source`` of all the files of a Zarr store. Its stamp changes if any of those files does."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable
from contextlib import suppress

from xxhash import xxh3_64, xxh3_64_hexdigest

from zarrloader.sources.file import Source
from zarrloader.storage import Storage

#: The files that mark the top folder of a store. The source's key is the first of them that exists.
METADATA = ("zarr.json", ".zgroup", ".zarray")


def as_one_source(storage: Storage, folder: str, files: Iterable[tuple[str, int, str, int]]) -> Source:
    """Make the source from the key, size, stamp and version of every file below the store's folder."""
    size, stamps, versions, own = 0, xxh3_64(), xxh3_64(), set()
    for key, file_size, stamp, version in sorted(files):
        inside = key[len(folder) :].lstrip("/")
        size += file_size
        stamps.update(xxh3_64_hexdigest(f"{inside} {file_size} {stamp}".encode(errors="surrogateescape")).encode())
        versions.update(version.to_bytes(8, "little"))
        own.update({inside} & set(METADATA))
    key = posixpath.join(folder, min(own, key=METADATA.index, default=METADATA[0]))
    return Source(storage, key, "", size, stamps.hexdigest(), versions.intdigest(), is_store=True)


def look_again(storage: Storage, folder: str) -> Source | None:
    """List a folder afresh, and return the store that is there now, or None."""
    if not any(storage.stat(posixpath.join(folder, name)) for name in METADATA):
        return None
    listed = storage.list(folder).items()
    return as_one_source(storage, folder, ((key, entry.size, entry.stamp, entry.version) for key, entry in listed))


def folder_storage(source: Source) -> Storage:
    folder = posixpath.dirname(source.key)
    return source.storage.child(folder) if folder else source.storage


def is_a_repository(source: Source) -> bool:
    """Whether the store is one of zarrloader's own, which ingest reads in another way."""
    with suppress(ValueError, KeyError, TypeError, FileNotFoundError):
        return (
            source.key.endswith(METADATA[0])
            and "zarrloader" in json.loads(source.storage.read(source.key))["attributes"]
        )
    return False
