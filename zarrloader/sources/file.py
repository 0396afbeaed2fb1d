"""A source, and an open one: checked and buffered reads, and what its readers share."""

from __future__ import annotations

import posixpath
import struct
import tarfile
import tempfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import ChangedSource, DamagedSource, UnreadSource, ZarrloaderError
from zarrloader.sources.extent import Extent, ExtentDecoder, InflateError
from zarrloader.sources.packing.layers import Layer
from zarrloader.sources.packing.streams import LayeredFile
from zarrloader.storage import ByteReader, Storage
from zarrloader.storage.local import REMEDIES, FileReader, disk_error
from zarrloader.storage.spill import Spill

T = TypeVar("T")

#: A remote file up to this size costs less in one request than in several.
SMALL_FILE = 4 << 20
#: Characters of another library's error that a message repeats.
MOST_QUOTED = 200

#: In a source's stamp, this comes before the stamp of each partner.
PARTNER_STAMPS = " with "

#: Small reads are served from pages. A request to a bucket costs far more than a system call, so it fetches more.
_LOCAL_PAGE = 8 << 10
_REMOTE_PAGE = 1 << 20
_MOST_PAGES = 16
#: Larger reads of values go straight into their array, which saves a copy.
_MOST_PAGED_VALUES = 64 << 10
_DOWNLOAD_STEP = 16 << 20
#: Each variable that is read side by side needs a decoder. The one that has rested longest is dropped.
_MOST_DECODERS = 64

#: What parsers and libraries raise when bytes make no sense.
_PARSING_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    OSError,
    LookupError,
    TypeError,
    OverflowError,
    EOFError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    InflateError,
)


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes four times as long to make
class Source:
    """One input file, as it was when it was listed."""

    storage: Storage
    key: str
    #: Relative to the ingest's root, as ``source_file`` shows it.
    name: str
    size: int
    stamp: str
    #: That of the ``Entry`` at ``key``.
    version: int = 0
    #: A folder above ``storage`` within which its links to other files are followed too.
    folder: Storage | None = None
    #: For a member of the archive at ``key``: its path there, and in a tar its place in the order.
    inside: str = ""
    position: int | None = None
    #: The way from the bytes at ``key`` to its own. It is complete once the source is ``unwrapped``.
    layers: tuple[Layer, ...] = ()
    unwrapped: bool = False
    #: The files that are read along with it, such as the barcodes and genes of a 10x matrix.
    partners: tuple[Source, ...] = ()
    #: Why it cannot be read, where listing it has shown that already.
    refusal: DamagedSource | None = None
    #: Whether it is the Zarr store whose metadata is at ``key``. Size, stamp and version are then of all its files.
    is_store: bool = False

    @property
    def url(self) -> str:
        """A member is named as if its archive were a folder."""
        url = self.storage.name(posixpath.dirname(self.key) if self.is_store else self.key)
        return f"{url}/{self.inside}" if self.inside else url

    @property
    def in_one_stream(self) -> bool:
        """Whether it lies in a compressed tar, so that the members before it must be decoded first."""
        return self.position is not None and bool(self.layers) and self.layers[0].coding != "plain"

    def named(self, name: str) -> Source:
        """As ``dataclasses.replace``, which would take a third of the time that listing a file does."""
        # Most names are the key, and then one string serves for both.
        return Source(self.storage, self.key, self.key if name == self.key else name, *_after_name(self))

    def open(self, scratch: str | None = None) -> ByteReader:
        if not self.layers:
            return self.storage.open(self.key)
        own_stamp = self.stamp.partition(PARTNER_STAMPS)[0]
        return LayeredFile(self.storage, self.key, own_stamp, self.layers, scratch).open()


_after_name = attrgetter(*(field.name for field in fields(Source)[3:]))


class DamageReporter:
    """Whatever goes wrong while bytes are interpreted is a fault of this source.

    It is entered several times for each file, and a class costs less than a generator.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, ZarrloaderError):
            return
        if isinstance(error, FileNotFoundError):
            raise DamagedSource(self._source.url, "it does not exist, or is a link to nothing") from None
        if isinstance(error, OSError) and error.errno in REMEDIES:
            raise disk_error("read", self._source.url, error) from error
        if isinstance(error, _PARSING_ERRORS):
            cause = f"it is damaged or truncated ({str(error)[:MOST_QUOTED]})"
            raise DamagedSource(self._source.url, cause) from error


class OpenSource:
    """An input file that is open for reading, on a disk or in a bucket.

    Formats from other packages may rely on ``bytes``, ``require_size``, ``damaged`` and the attributes below.

    Attributes
    ----------
    size : int
        The file's length in bytes.
    whole : Extent
        All of the file, for ``Stored``.
    budget : int
        The most memory that one array's reader may hold.
    """

    def __init__(
        self, source: Source, budget: int = 32 << 20, scratch: str | None = None, is_preview: bool = False
    ) -> None:
        self.source = source
        self.size = source.layers[-1].size if source.layers else source.size
        self.whole = Extent(0, self.size, self.size)
        self.budget = budget
        #: Only a few samples will be read, so readers do not prepare for the rest.
        self.is_preview = is_preview
        self.remote = source.storage.remote
        #: Where the file or its download lies on a local disk.
        self.path = None if self.remote or source.layers else source.url
        #: Closes the handles and temporary files that readers open.
        self.cleanup = ExitStack()
        #: The folder for temporary files, or None for the system's.
        self.scratch = scratch
        self._is_closed = False
        self._page_size = _REMOTE_PAGE if self.remote and not source.in_one_stream else _LOCAL_PAGE
        self._pages: OrderedDict[int, bytes] = OrderedDict()
        self._decoders: list[ExtentDecoder] = []
        self._shared: dict[tuple[Hashable, ...], Any] = {}
        with self.reporting_damage():
            self._reader = self.cleanup.enter_context(source.open(scratch))

    def close(self) -> None:
        self._is_closed = True
        self._shared.clear()
        self._decoders.clear()
        self.cleanup.close()

    def open_other(self, source: Source, budget: int | None = None) -> OpenSource:
        """A file that this one refers to, to be read in the same way. The caller closes it."""
        return OpenSource(source, budget or self.budget, self.scratch, self.is_preview)

    def kept_open(self) -> AbstractContextManager[OpenSource]:
        """This file with its decoders, or if it has been closed meanwhile, the same file opened again."""
        return closing(self.open_other(self.source)) if self._is_closed else nullcontext(self)

    def damaged(self, cause: str) -> DamagedSource:
        """The error to raise for a broken file. ``cause`` completes "Cannot read FILE: ..."."""
        return DamagedSource(self.source.url, cause)

    def unread(self, cause: str) -> UnreadSource:
        """The error to raise for a healthy file that is not read. ``cause`` says what it is, and names a way in."""
        return UnreadSource(self.source.url, cause)

    def reporting_damage(self) -> DamageReporter:
        """Whatever goes wrong while bytes are interpreted is a fault of this file."""
        return DamageReporter(self.source)

    def shared(self, key: tuple[Hashable, ...], make: Callable[[], T]) -> T:
        """One object for all the readers of this file that ask with the same key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def forget_arrays(self) -> None:
        """Let go of what readers of arrays have shared, and keep the format's handles. Their keys begin with text."""
        self._shared = {key: kept for key, kept in self._shared.items() if isinstance(key[0], str)}

    def spill(self) -> Spill:
        """A temporary file that lasts until this one is closed."""
        file = self.cleanup.enter_context(tempfile.TemporaryFile(dir=self.scratch))  # noqa: SIM115
        return Spill(file, self.scratch)

    def download(self) -> None:
        """Copy a remote or packed file to a local disk once, for a reader that will jump all over it."""
        if self.path is not None:
            return
        copy = self.cleanup.enter_context(tempfile.NamedTemporaryFile(dir=self.scratch))  # noqa: SIM115
        spill = Spill(copy.file, self.scratch)
        for start, stop in spans(0, self.size, _DOWNLOAD_STEP):
            spill.put(self.bytes(start, stop - start))
        self.path = copy.name
        self._reader = self.cleanup.enter_context(FileReader(copy.name))

    def prefetch(self) -> None:
        """Fetch a small remote file in one request."""
        if self.remote and self.size <= SMALL_FILE and not self.source.in_one_stream:
            self._page_size = max(self._page_size, self.size)
            with self.reporting_damage():
                self._page(0)

    def require_size(self, size: int) -> None:
        """Raise ``DamagedSource`` if the file has fewer than ``size`` bytes."""
        self._require_range(size, 0, self.size)

    def _require_range(self, start: int, count: int, size: int) -> None:
        if start < 0 or count < 0 or start + count > size:
            raise self.damaged(
                f"it is truncated, or its header claims more than it holds (byte {start + count:,} of {size:,})"
            )

    def bytes(self, start: int, count: int) -> bytes:
        """Exactly ``count`` bytes from ``start``. Raises ``DamagedSource`` if the file ends sooner."""
        self._require_range(start, count, self.size)
        if count > self._page_size:
            data = self._reader.read(start, count)
        else:
            parts = []
            for low, high in spans(start, start + count, self._page_size):
                number, within = divmod(low, self._page_size)
                parts.append(self._page(number)[within : within + high - low])
            data = b"".join(parts)
        if len(data) != count:
            raise ChangedSource(self.source.url)
        return data

    def _page(self, number: int) -> Any:
        if number not in self._pages:
            start = number * self._page_size
            self._pages[number] = self._reader.read(start, min(self._page_size, self.size - start))
            if len(self._pages) > _MOST_PAGES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(number)
        return self._pages[number]

    def read(self, extent: Extent, start: int, count: int) -> Array:
        """Decoded bytes of an extent."""
        self._require_range(start, count, extent.size)
        if not extent.seekable:
            return self._decoder(extent, start).read(start, count)
        offset = extent.offset + start
        small = count <= min(self._page_size, _MOST_PAGED_VALUES)
        all_in_memory = self.size <= self._page_size and bool(self._pages)
        if small or all_in_memory:
            return np.frombuffer(self.bytes(offset, count), np.uint8)
        self._require_range(offset, count, self.size)
        out = np.empty(count, np.uint8)
        if self._reader.read_into(offset, [out.data]) != count:
            raise ChangedSource(self.source.url)
        return out

    def drain(self, extent: Extent) -> None:
        """Decode the rest of an extent, which checks its checksum."""
        if not extent.seekable:
            self._decoder(extent, extent.size).read(extent.size, 0)

    def _decoder(self, extent: Extent, start: int) -> ExtentDecoder:
        """The decoder of an extent that has come nearest to ``start`` without passing it, or a new one."""
        behind = [known for known in self._decoders if known.extent.offset == extent.offset and known.start <= start]
        if behind:
            decoder = max(behind, key=lambda known: known.start)
            decoder.extent = extent  # a MATLAB variable's size is known only once its start has been decoded
        else:
            decoder = ExtentDecoder(self, extent)
        recent = self._decoders[-(_MOST_DECODERS - 1) :]
        self._decoders = [known for known in recent if known is not decoder]
        self._decoders.append(decoder)
        return decoder
