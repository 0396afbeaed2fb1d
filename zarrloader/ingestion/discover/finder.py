"""Find the sources that a store has recorded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from zarrloader.ingestion.discover.names import parent_storage
from zarrloader.sources.file import Source
from zarrloader.storage import Entry, Storage


class SourceFinder:
    """Lists each folder of a bucket once, which is much cheaper than asking for every file."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = storage_options
        self._folders: dict[str, tuple[Storage, dict[str, Entry] | None]] = {}

    def find(self, url: str, name: str) -> Source | None:
        folder, _, key = url.rpartition("/")
        if folder not in self._folders:
            storage, _ = parent_storage(url, self._options)
            self._folders[folder] = storage, storage.list() if storage.remote else None
        storage, listed = self._folders[folder]
        entry = storage.stat(key) if listed is None else listed.get(key)
        return Source(storage, key, name, entry.size, entry.stamp) if entry else None
