"""``RemoteStorage``, the ``Storage`` for a prefix in a bucket or on a web server. It works through fsspec."""

from __future__ import annotations

import copy
import datetime
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from zarrloader.errors import CannotList, Refused, StorageError
from zarrloader.storage.base import ByteRange, ByteReader, ObjectInfo, Storage, Write
from zarrloader.storage.connection import Connection, family_of
from zarrloader.storage.local import disk_error
from zarrloader.storage.locations import WEB_PROTOCOLS, protocol_of, public
from zarrloader.storage.parallel import parallel_map
from zarrloader.storage.ranges import RangeReader
from zarrloader.storage.requests import Client

#: A file is uploaded in parts of this size. One part at a time is in memory.
_UPLOAD_PART = 16 << 20
#: A request's time limit grows with its size. These sizes are assumed where the real one is not known beforehand.
_ASSUMED_READ_BYTES = 64 << 20
_ASSUMED_COPY_BYTES = 128 << 20
_ASSUMED_LISTING_BYTES = 1 << 30


def _entry(info: dict[str, Any]) -> ObjectInfo:
    """Convert fsspec's description of an object. Each driver has its own keys for the time and the version."""
    changed = next(filter(None, map(info.get, ("mtime", "LastModified", "last_modified", "created"))), None)
    modified = changed.timestamp() if isinstance(changed, datetime.datetime) else 0.0
    # Azure quotes an object's tag, but not in a listing.
    stamp = info.get("generation") or info.get("ETag") or (info.get("etag") or "").strip('"') or changed or ""
    encoding = info.get("contentEncoding")
    return ObjectInfo(int(info["size"]), str(stamp), modified, encoding=None if encoding == "identity" else encoding)


def encoded_in_transit(entry: ObjectInfo) -> str:
    """The explanation, for an error message, of why an object that has a ``Content-Encoding`` cannot be read."""
    return (
        f"it is stored with Content-Encoding: {entry.encoding}, as `gcloud storage cp -Z` does, and such an object "
        "cannot be read in parts. Download it, or upload it again without -z or -Z"
    )


def _without_placeholders(entries: dict[str, ObjectInfo]) -> dict[str, ObjectInfo]:
    """Drop the objects that only stand for folders.

    Cloud consoles, Hadoop and gcsfuse mark a folder with an empty object that has the folder's name, sometimes followed
    by ``/`` or ``_$folder$``.
    """
    parents = {key.rpartition("/")[0] for key in entries}
    folders = {parent.rsplit("/", up)[0] for parent in parents for up in range(parent.count("/") + 1)}
    return {
        key: entry
        for key, entry in entries.items()
        if key and not key.endswith(("/", "_$folder$")) and not (entry.size == 0 and key in folders)
    }


class _ObjectReader(ByteReader):
    def __init__(self, client: Client, url: str) -> None:
        self._client = client
        self._url = url

    def read(self, start: int, count: int) -> bytes:
        if count <= 0:
            return b""
        return self._client.call("cat_file", self._url, start=start, end=start + count, size=count)


class RemoteStorage(Storage):
    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        # A password or a signature in the URL reaches the file system, but no message, catalogue or manifest.
        self.url = public(url).rstrip("/")
        connection = Connection(url, options)
        self._client, self._ranges = Client(connection), RangeReader(url, options, connection)
        self._upload_options: dict[str, Any] = {}
        if family_of(url) == "gcs":
            # Public objects are otherwise served stale for an hour.
            self._upload_options["fixed_key_metadata"] = {"cache_control": "no-store"}

    def open(self, key: str) -> ByteReader:
        return _ObjectReader(self._client, self.name(key))

    def read(self, key: str) -> bytes:
        return self._client.call("cat_file", self.name(key), size=_ASSUMED_READ_BYTES)

    def try_ranges(self, ranges: Sequence[ByteRange]) -> Sequence[Any]:
        return self._ranges.read([ByteRange(self.name(key), start, stop) for key, start, stop in ranges])

    def stat(self, key: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError):
            info = self._client.call("info", self.name(key))
            return _entry(info) if info["type"] == "file" else None
        return None

    def list(self, folder: str = "") -> dict[str, ObjectInfo]:
        # Other drivers may use fsspec's generic listing, which by default treats a folder that fails as an empty one.
        strict: dict[str, Any] = {} if family_of(self.url) else {"on_error": "raise"}
        try:
            found = self._client.call("find", self.name(folder), detail=True, size=_ASSUMED_LISTING_BYTES, **strict)
        except FileNotFoundError:
            return {}
        except Refused as error:
            raise CannotList(str(error)) from None
        root = self._client.path(self.url).rstrip("/") + "/"
        below = f"{root}{folder}/" if folder else root
        objects = ((path, info) for path, info in found.items() if info["type"] == "file" and path.startswith(below))
        return _without_placeholders({path.removeprefix(root): _entry(info) for path, info in objects})

    def child(self, folder: str) -> Storage:
        child = copy.copy(self)
        child.url = self.name(folder)
        return child

    def is_empty(self, ignoring: str) -> bool:
        if any(not key.startswith(f"{ignoring}/") for key in self.list()):
            return False
        itself = self.stat("")
        return itself is None or itself.size == 0  # an empty object stands for a folder

    def require_writable(self) -> None:
        if protocol_of(self.url) in WEB_PROTOCOLS:
            raise StorageError(
                f"Cannot write {self.url}: http(s):// is for reading only. Use a bucket's URL or a path."
            )

    def _upload(self, method: str, key: str, *args: Any, **kwargs: Any) -> None:
        self.require_writable()
        try:
            self._client.call(method, self.name(key), *args, **kwargs, **self._upload_options)
        except FileNotFoundError:
            raise StorageError(
                f"Cannot write {self.name(key)}: the bucket does not exist. Check its name, or create it."
            ) from None

    @contextmanager
    def writer(self, key: str) -> Iterator[Write]:
        # The object goes to a temporary file first. That keeps it out of memory, and lets a failed upload start again.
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
            # If the reply to our first attempt was lost, the retry finds the object that we created ourselves.
            return self.read(key) == data
        except StorageError:
            with suppress(FileNotFoundError, StorageError):  # the request may have arrived although its reply did not
                return self.read(key) == data
            raise
        return True

    def delete(self, keys: Iterable[str]) -> None:
        list(parallel_map(self._delete, keys, self.threads))

    def _delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._client.call("rm_file", self.name(key))

    def move(self, pairs: Iterable[tuple[str, str]]) -> None:
        list(parallel_map(self._move, pairs, self.threads))

    def _move(self, pair: tuple[str, str]) -> None:
        old, new = pair
        target = self._client.path(self.name(new))
        self._client.call("cp_file", self.name(old), target, size=_ASSUMED_COPY_BYTES)
        self._delete(old)
