"""The interface that local and remote storage share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_intdigest

from zarrloader.storage.parallel import REQUESTS_IN_FLIGHT

#: Appends buffers to the object that is being written.
Write = Callable[[Sequence[Any]], None]


class ObjectInfo(NamedTuple):
    size: int
    #: Changes whenever the object does, unless someone sets its time back. Empty where a server does not tell.
    stamp: str
    modified: float
    #: For a symbolic link that leads nowhere: its target.
    dead_link: str | None = None
    #: The ctime of a local file, which nobody can set back. A copy has another, so no store records it.
    touched: int = 0
    #: A ``Content-Encoding``, under which the size is not that of what a download gives.
    encoding: str | None = None

    @property
    def version(self) -> int:
        """Tells whether an object has changed during one run."""
        return xxh3_64_intdigest(f"{self.size} {self.stamp} {self.touched}".encode())


class ByteRange(NamedTuple):
    key: str
    start: int
    stop: int


class ByteReader(ABC):
    """Byte ranges of one object. A range past the end comes back short."""

    @abstractmethod
    def read(self, start: int, count: int) -> bytes: ...

    def read_into(self, start: int, buffers: Sequence[Any]) -> int:
        """Fill byte buffers in turn, and return how many bytes there were."""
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

    #: The root, free of credentials.
    url: str
    #: Whether a request has a network's latency.
    remote: bool

    @property
    def threads(self) -> int:
        """How many small requests are worth making at once."""
        return REQUESTS_IN_FLIGHT if self.remote else 1

    def name(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key}" if key else self.url

    @abstractmethod
    def open(self, key: str) -> ByteReader: ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    def try_ranges(self, ranges: Sequence[ByteRange]) -> Sequence[Any]:
        """A buffer for each range, where there is a quick way to get many. Where it is None, ask a ``ByteReader``."""
        return [None] * len(ranges)

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """The entry of an object; None for a folder or a missing key."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, ObjectInfo]:
        """Every object below a folder, by its key from the root. May raise ``CannotList``."""

    def keys_without_following(self, folder: str = "") -> Sequence[str]:
        """The keys that ``list`` gives, except that a link to a folder is not entered. Its key ends in a slash."""
        return [*self.list(folder)]

    @abstractmethod
    def is_empty(self, ignoring: str) -> bool:
        """Whether nothing is at the root, apart from one folder."""

    @abstractmethod
    def child(self, folder: str) -> Storage: ...

    @abstractmethod
    def writer(self, key: str) -> AbstractContextManager[Write]:
        """Stream an object. It appears whole when the block ends, or not at all."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace a small object atomically."""

    def write_unflushed(self, key: str, buffers: Sequence[Any]) -> None:
        """Replace an object atomically, without waiting for a disk. A power cut may lose or damage it."""
        with self.writer(key) as write:
            write(buffers)

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless the key exists. Return whether the key now holds ``data``."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects. Missing ones are fine."""

    @abstractmethod
    def move(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Rename objects. After a crash each is under its old key, its new key, or both."""

    def require_writable(self) -> None:  # noqa: B027
        """Raise if it is of a kind that can only be read."""

    def scratch(self) -> str | None:
        """The folder for large temporary files; None for the system's."""
        return None
