"""A prefix in a bucket, through fsspec."""

from __future__ import annotations

import copy
import datetime
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from zarrloader.errors import StorageError
from zarrloader.storage.base import Entry, Reader, Storage, Write
from zarrloader.storage.local import disk_error
from zarrloader.storage.parallel import parallel_map
from zarrloader.storage.requests import Client

_UPLOAD_PART = 16 << 20


def _entry(info: dict[str, Any]) -> Entry:
    changed = info.get("mtime") or info.get("LastModified") or info.get("created")
    modified = changed.timestamp() if isinstance(changed, datetime.datetime) else 0.0
    stamp = info.get("generation") or info.get("ETag") or changed
    return Entry(int(info["size"]), str(stamp), modified)


class _ObjectReader(Reader):
    def __init__(self, client: Client, url: str) -> None:
        self._client, self._url = client, url

    def read(self, start: int, count: int) -> bytes:
        if count <= 0:
            return b""
        return self._client.call("cat_file", self._url, start=start, end=start + count, size=count)


class RemoteStorage(Storage):
    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        # A password in the URL reaches the file system, but no message, catalogue or manifest.
        self.url = re.sub(r"(?<=://)[^/]*@", "", url).rstrip("/")
        self._client = Client(url, options)
        protocol = url.split("://")[0]
        # Public objects are otherwise served stale for an hour.
        self._fresh: dict[str, Any] = (
            {"fixed_key_metadata": {"cache_control": "no-store"}} if protocol in ("gs", "gcs") else {}
        )

    def open(self, key: str) -> Reader:
        return _ObjectReader(self._client, self.name(key))

    def read(self, key: str) -> bytes:
        return self._client.call("cat_file", self.name(key), size=64 << 20)

    def stat(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError):
            info = self._client.call("info", self.name(key))
            return _entry(info) if info["type"] == "file" else None
        return None

    def list(self, folder: str = "") -> dict[str, Entry]:
        try:
            found = self._client.call("find", self.name(folder), detail=True, size=1 << 30)
        except FileNotFoundError:
            return {}
        root = self._client.path(self.url).rstrip("/") + "/"
        below = f"{root}{folder}/" if folder else root
        return {
            path.removeprefix(root): _entry(info)
            for path, info in found.items()
            if info["type"] == "file" and path.startswith(below) and not path.endswith("/")
        }

    def child(self, folder: str) -> Storage:
        child = copy.copy(self)
        child.url = self.name(folder)
        return child

    def is_empty(self, ignoring: str) -> bool:
        return all(key.startswith(f"{ignoring}/") for key in self.list()) and self.stat("") is None

    def _upload(self, method: str, key: str, *args: Any, **kwargs: Any) -> None:
        try:
            self._client.call(method, self.name(key), *args, **kwargs, **self._fresh)
        except FileNotFoundError:
            raise StorageError(
                f"Cannot write {self.name(key)}: the bucket does not exist. Check its name, or create it."
            ) from None

    @contextmanager
    def writer(self, key: str) -> Iterator[Write]:
        # Spooling to disk keeps a shard out of memory and lets a failed upload start again.
        with tempfile.TemporaryDirectory(prefix="zarrloader-") as folder:
            path = os.path.join(folder, "upload")
            with open(path, "wb") as spool:

                def write(buffers: Sequence[Any]) -> None:
                    try:
                        spool.writelines(buffers)
                        spool.flush()
                    except OSError as error:
                        raise disk_error("write", path, error) from error

                yield write
                size = spool.tell()
            self._upload("put_file", key, local=path, size=size, chunksize=_UPLOAD_PART)

    def write(self, key: str, data: bytes) -> None:
        self._upload("pipe_file", key, data, size=len(data))

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._upload("pipe_file", key, data, mode="create", size=len(data))
        except FileExistsError:
            # A retry after a lost reply collides with its own first attempt.
            return self.read(key) == data
        return True

    def delete(self, keys: Iterable[str]) -> None:
        list(parallel_map(self._delete, keys, self.threads))

    def _delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._client.call("rm_file", self.name(key))

    def move(self, pairs: Iterable[tuple[str, str]]) -> None:
        def one(pair: tuple[str, str]) -> None:
            target = self._client.path(self.name(pair[1]))
            self._client.call("cp_file", self.name(pair[0]), target, size=128 << 20)
            self._delete(pair[0])

        list(parallel_map(one, pairs, self.threads))
