"""Lets zarr-python read a source through our ``Storage``, which has the user's credentials and retries requests."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import AsyncIterator, Iterable
from typing import Any

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import MOST_HEADER_BYTES
from zarrloader.sources.zarr.folder import METADATA, folder_storage
from zarrloader.storage import Storage


class _Folder(Store):
    """A read-only zarr-python store over a ``Storage``. It cannot list keys, because ``ZarrTree`` does that itself."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, storage: Storage) -> None:
        super().__init__(read_only=True)
        self._storage = storage

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, wanted: Any) -> bytes | None:
        if posixpath.basename(key) in (*METADATA, ".zattrs"):
            entry = self._storage.stat(key)
            if entry and entry.size > MOST_HEADER_BYTES:
                raise ValueError(f"{key} is larger than the limit of {MOST_HEADER_BYTES >> 20} MB")
            return entry and self._storage.read(key)
        try:
            if wanted is None:
                return self._storage.read(key)
            if isinstance(wanted, RangeByteRequest):
                start, stop = wanted.start, wanted.end
            elif entry := self._storage.stat(key):
                start = wanted.offset if isinstance(wanted, OffsetByteRequest) else max(0, entry.size - wanted.suffix)
                stop = entry.size
            else:
                return None
            with self._storage.open(key) as reader:
                return reader.read(start, stop - start)
        except FileNotFoundError:
            return None

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._storage.stat, key) is not None

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError("Nodes are found in our own listing.")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.list()

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.list()


def open_node(file: OpenSource, path: str, is_array: bool | None = None) -> Any:
    """Open an array or a group. Consolidated metadata may be out of date, so it is not used."""
    store = file.shared(("zarr",), lambda: _Folder(folder_storage(file.source)))
    version: Any = 3 if file.source.key.endswith(METADATA[0]) else 2
    if is_array:
        return zarr.open_array(store, path=path, mode="r", zarr_format=version)
    return zarr.open_group(store, path=path, mode="r", zarr_format=version, use_consolidated=False)
