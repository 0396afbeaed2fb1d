"""``Storage``, the interface that local folders and buckets share, and the types that its methods take and give."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_intdigest

from zarrloader.storage.parallel import REQUESTS_IN_FLIGHT

#: A function that appends some buffers to the object that is being written.
Write = Callable[[Sequence[Any]], None]


class ObjectInfo(NamedTuple):
    """What a listing says about one object, which is a file on a disk or an object in a bucket."""

    size: int
    #: A text that changes whenever the object does, unless someone sets the object's time back. It is empty if the
    #: server gives no such information.
    stamp: str
    modified: float
    #: If the object is a symbolic link that leads nowhere, this is the link's target.
    dead_link: str | None = None
    #: The ctime of a local file, which nobody can set back. Stores do not record it, because copying changes it.
    touched: int = 0
    #: The object's ``Content-Encoding``. If it has one, ``size`` is not the size of what a download gives.
    encoding: str | None = None

    @property
    def version(self) -> int:
        """A number by which to notice, within one run, that the object has changed. It is never stored."""
        return xxh3_64_intdigest(f"{self.size} {self.stamp} {self.touched}".encode())


class ByteRange(NamedTuple):
    key: str
    start: int
    stop: int


class ByteReader(ABC):
    """Reads byte ranges of one object. A range that reaches past the object's end gives fewer bytes."""

    @abstractmethod
    def read(self, start: int, count: int) -> bytes: ...

    def read_into(self, start: int, buffers: Sequence[Any]) -> int:
        """Fill the buffers one after another with the bytes from ``start`` on, and return how many bytes were read."""
        data = memoryview(self.read(start, sum(map(len, buffers))))
        at = 0
        for buffer in buffers:
            part = data[at : at + len(buffer)]
            memoryview(buffer)[: len(part)] = part
            at += len(part)
        return at

    def close(self) -> None:  # noqa: B027
        """Release the handle, if there is one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()


class Storage(ABC):
    """Objects under one root, named by ``/``-separated keys. Instances can be pickled.

    A missing key raises ``FileNotFoundError``; any other failure raises ``StorageError``.
    Whatever a method has changed survives a power cut once it returns.
    """

    #: The path or URL of the root, without any credentials.
    url: str
    #: Whether requests go over a network, and so have its latency.
    remote: bool

    @property
    def threads(self) -> int:
        """How many small requests are worth making at once."""
        return REQUESTS_IN_FLIGHT if self.remote else 1

    def name(self, key: str) -> str:
        """The full path or URL of a key, for messages and for libraries that open files themselves."""
        return f"{self.url.rstrip('/')}/{key}" if key else self.url

    @abstractmethod
    def open(self, key: str) -> ByteReader: ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    def try_ranges(self, ranges: Sequence[ByteRange]) -> Sequence[Any]:
        """Try to fetch many ranges at once.

        The result has a buffer for each range, or None if this storage has no quick way or the quick way failed. The
        caller then reads that range with ``open``.
        """
        return [None] * len(ranges)

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """The size and time of an object. The result is None if the key is missing or names a folder."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, ObjectInfo]:
        """Every object below a folder, by its key from the root. May raise ``CannotList``."""

    def keys_without_following(self, folder: str = "") -> Sequence[str]:
        """The keys that ``list`` gives, except that a link to a folder is not entered. Its key ends in a slash."""
        return [*self.list(folder)]

    @abstractmethod
    def is_empty(self, ignoring: str) -> bool:
        """Whether the root holds nothing, apart from the folder named ``ignoring``."""

    @abstractmethod
    def child(self, folder: str) -> Storage: ...

    @abstractmethod
    def writer(self, key: str) -> AbstractContextManager[Write]:
        """Write an object piece by piece. The object appears whole when the ``with`` block ends, or not at all."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace a small object atomically."""

    def write_unflushed(self, key: str, buffers: Sequence[Any]) -> None:
        """Replace an object atomically, without waiting for the disk. A power cut may lose or damage the object."""
        with self.writer(key) as write:
            write(buffers)

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless the key exists. Return whether the key now holds ``data``."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects. It is no error if some are missing."""

    @abstractmethod
    def move(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Rename objects. After a crash, each object is under its old key, its new key, or both."""

    def require_writable(self) -> None:  # noqa: B027
        """Raise an error if this kind of storage can only be read, as a web server can."""

    def scratch(self) -> str | None:
        """The folder for large temporary files, or None if they should go to the system's temporary folder."""
        return None
