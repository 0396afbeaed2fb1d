"""A source, and an open one: buffered reads, compressed streams and scratch space."""

from __future__ import annotations

import io
import struct
import tempfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple, TypeVar

import numpy as np
from isal import isal_zlib

from zarrloader.arrays import Array, spans
from zarrloader.errors import DamagedSource, SourceError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.local import FileReader, disk_error

T = TypeVar("T")
InflateError: Any = isal_zlib.error
_MOST_STREAMS = 64
SMALL_FILE = 4 << 20
#: Deflate cannot shrink anything further than this.
MOST_DEFLATE = 1040
_PARSING_ERRORS: tuple[type[Exception], ...] = (
    *(ValueError, OSError, LookupError, TypeError, OverflowError, EOFError, RuntimeError, SyntaxError),
    *(struct.error, zipfile.BadZipFile, InflateError),
)


@dataclass(frozen=True)
class Source:
    storage: Storage
    key: str
    #: Relative to the ingest's root, as ``source_file`` shows it.
    name: str
    size: int
    stamp: str

    @property
    def url(self) -> str:
        return self.storage.name(self.key)


class Extent(NamedTuple):
    """A stretch of a file that holds ``size`` bytes once it is decoded."""

    offset: int
    stored: int
    size: int
    coding: Literal["plain", "zlib", "deflate"] = "plain"
    crc32: int | None = None

    @property
    def seekable(self) -> bool:
        # A checksum covers the whole extent, so checking it takes a pass from the start.
        return self.coding == "plain" and self.crc32 is None


class OpenSource:
    """``budget`` is the most memory that one array's reader may hold.

    With ``glance``, only a few samples will be read, so readers do not prepare for the rest.
    """

    def __init__(
        self, source: Source, budget: int = 32 << 20, scratch: str | None = None, glance: bool = False
    ) -> None:
        self.source, self.size, self.remote = source, source.size, source.storage.remote
        self.budget, self.glance, self._scratch = budget, glance, scratch
        self.path = None if self.remote else source.url
        self.cleanup = ExitStack()
        self._block = 1 << 20 if self.remote else 8 << 10
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._streams: list[_Stream] = []
        self._shared: dict[Hashable, Any] = {}
        with self.explained():
            self._reader = self.cleanup.enter_context(source.storage.open(source.key))
        self.whole = Extent(0, self.size, self.size)

    def close(self) -> None:
        self._shared.clear()
        self._streams.clear()
        self.cleanup.close()

    def damaged(self, cause: str) -> DamagedSource:
        return DamagedSource(self.source.url, cause)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Whatever goes wrong while bytes are interpreted is a fault of this file."""
        try:
            yield
        except ZarrloaderError:
            raise
        except FileNotFoundError:
            raise self.damaged("it does not exist, or is a link to nothing") from None
        except _PARSING_ERRORS as error:
            raise self.damaged(f"it is damaged or truncated ({str(error)[:200]})") from error

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """One object for all the readers of this file that ask with the same key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def spill(self) -> Spill:
        file = self.cleanup.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        return Spill(file, self._scratch)

    def download(self) -> None:
        """Fetch a remote file once, for a reader that will jump all over it."""
        if self.path is None:
            copy = self.cleanup.enter_context(tempfile.NamedTemporaryFile(dir=self._scratch))  # noqa: SIM115
            spill = Spill(copy.file, self._scratch)
            for start, stop in spans(0, self.size, 16 << 20):
                spill.put(self.bytes(start, stop - start))
            self.path = copy.name
            self._reader = self.cleanup.enter_context(FileReader(copy.name))

    def prefetch(self) -> None:
        """Fetch a small remote file in one request."""
        if self.remote and self.size <= SMALL_FILE:
            self._block = max(self._block, self.size)
            with self.explained():
                self._cached(0)

    def _require(self, start: int, count: int, size: int) -> None:
        if start < 0 or count < 0 or start + count > size:
            raise self.damaged(
                f"it is truncated, or its header claims more than it holds (byte {start + count:,} of {size:,})"
            )

    def _changed(self) -> SourceError:
        return SourceError(f"{self.source.url} changed while it was being read. Run the ingest again.")

    def bytes(self, start: int, count: int) -> bytes:
        self._require(start, count, self.size)
        if count > self._block:
            data = self._reader.read(start, count)
        else:
            step = self._block
            parts = [self._cached(a // step)[a % step : a % step + b - a] for a, b in spans(start, start + count, step)]
            data = b"".join(parts)
        if len(data) != count:
            raise self._changed()
        return data

    def _cached(self, number: int) -> Any:
        if number not in self._blocks:
            start = number * self._block
            self._blocks[number] = self._reader.read(start, min(self._block, self.size - start))
            if len(self._blocks) > 16:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(number)
        return self._blocks[number]

    def read(self, extent: Extent, start: int, count: int) -> Array:
        """Decoded bytes of an extent."""
        self._require(start, count, extent.size)
        if not extent.seekable:
            return self._stream(extent, start).read(start, count)
        if count <= min(self._block, 64 << 10) or (self.size <= self._block and self._blocks):
            return np.frombuffer(self.bytes(extent.offset + start, count), np.uint8)
        self._require(extent.offset + start, count, self.size)
        out = np.empty(count, np.uint8)
        if self._reader.read_into(extent.offset + start, [out.data]) != count:
            raise self._changed()
        return out

    def drain(self, extent: Extent) -> None:
        """Decode the rest of an extent, which checks its checksum."""
        if not extent.seekable:
            self._stream(extent, extent.size).read(extent.size, 0)

    def _stream(self, extent: Extent, start: int) -> _Stream:
        behind = [s for s in self._streams if s.extent.offset == extent.offset and s.start <= start]
        stream = max(behind, key=lambda s: s.start, default=None) or _Stream(self, extent)
        stream.extent = extent
        self._streams = [*(s for s in self._streams[1 - _MOST_STREAMS :] if s is not stream), stream]
        return stream

    def file_object(self) -> io.RawIOBase:
        return _FileObject(self)


class _Stream:
    """Decodes an extent forwards. ``held`` is the latest output, which begins at ``start``."""

    def __init__(self, file: OpenSource, extent: Extent) -> None:
        self._file, self.extent = file, extent
        self.start, self._held = 0, memoryview(b"")
        self._fed = self._crc = 0
        self._inflater: Any = None
        if extent.coding != "plain":
            self._inflater = isal_zlib.decompressobj(15 if extent.coding == "zlib" else -15)
        self._checked = False

    def read(self, start: int, count: int) -> Array:
        out, stop = np.empty(count, np.uint8), start + count
        while True:
            low, high = max(start, self.start), min(stop, self.start + len(self._held))
            if low < high:
                out.data[low - start : high - start] = self._held[low - self.start : high - self.start]
            if self.start + len(self._held) >= stop:
                break
            self.start += len(self._held)
            self._held = memoryview(self._more(min(max(stop - self.start, 4096, self.start), 1 << 20)))
            if not self._held:
                raise self._file.damaged("its compressed data ends early, so it is truncated or damaged")
        if self.extent.size - stop < 8 and not self._checked:  # only padding is left
            self._check()
        return out

    def _input(self, count: int) -> bytes:
        data = self._file.bytes(self.extent.offset + self._fed, min(count, self.extent.stored - self._fed))
        self._fed += len(data)
        return data

    def _more(self, most: int) -> bytes:
        if self._inflater is None:
            data = self._input(most)
        else:
            data = b""
            while not data and not self._inflater.eof:
                feed = self._inflater.unconsumed_tail or self._input(min(most, 256 << 10))
                data = self._inflater.decompress(feed, most)
                if not feed:
                    break
        if self.extent.crc32 is not None:
            self._crc = isal_zlib.crc32(data, self._crc)
        return data

    def _check(self) -> None:
        self._checked = True
        rest = b""
        while len(rest) < 4096 and (more := self._more(4096)):
            rest += more
        self._held = memoryview(bytes(self._held) + rest) if rest else self._held
        ended = self._inflater is None or self._inflater.eof
        if not ended or self.extent.crc32 not in (None, self._crc):
            raise self._file.damaged("its data fails the file's own checksum, so it is damaged")


class _FileObject(io.RawIOBase):
    def __init__(self, file: OpenSource) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._file.size)[whence]) < 0:
            raise OSError("seek before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._at)
        data = self._file.bytes(self._at, left if size < 0 else min(size, left)) if left else b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)


class Spill:
    """A temporary file that is appended to and read by position."""

    def __init__(self, file: IO[bytes], folder: str | None) -> None:
        self._file, self._folder = file, folder or tempfile.gettempdir()
        self.size = 0

    def put(self, data: Any) -> int:
        """Append bytes and return where they start."""
        start = self.size
        try:
            self._file.seek(start)
            self.size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise disk_error("write a temporary file in", self._folder, error) from error
        return start

    def get(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)
