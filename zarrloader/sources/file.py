"""``Source`` names an input file, and ``OpenSource`` reads its bytes.

Formats read through ``OpenSource``, so they need not know whether a file is on a disk, in a bucket or inside an
archive. It checks every read against the file's size, and buffers small reads.
"""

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

#: A remote file of up to this size is fetched whole, because one request costs less than several.
SMALL_FILE = 4 << 20
#: A message repeats at most this many characters of another library's error.
MOST_QUOTED = 200

#: The stamp of a source with partners is its own stamp and theirs, joined by this text.
PARTNER_STAMPS = " with "

#: Small reads are served from cached pages of this size. Pages are larger for a bucket, where a request costs far more
#: than a system call.
_LOCAL_PAGE = 8 << 10
_REMOTE_PAGE = 1 << 20
_MOST_PAGES = 16
#: Larger reads of values go straight into their array, which saves a copy.
_MOST_PAGED_VALUES = 64 << 10
_DOWNLOAD_STEP = 16 << 20
#: Compressed variables that are read in turn need a decoder each. Beyond this number, the least recently used decoder
#: is dropped.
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
    """One input file or Zarr store, as it was when it was listed. The object is picklable, and opens nothing."""

    storage: Storage
    key: str
    #: The path relative to the ingest's root folder, as the field ``source_file`` shows it.
    name: str
    size: int
    #: A text that changes whenever the file changes. The store records it, so that an append knows the file again.
    stamp: str
    #: ``Entry.version`` of the object at ``key``, which shows whether the file changes during the ingest.
    version: int = 0
    #: Links to other files are followed within ``storage``, and also within this higher folder if it is set.
    folder: Storage | None = None
    #: For a member of the archive at ``key``: the member's path, and for a tar also its number in the archive.
    inside: str = ""
    position: int | None = None
    #: The slices and decompressions that lead from the bytes at ``key`` to the source's own bytes. The list is complete
    #: once ``archives.unwrap`` has set ``unwrapped``.
    layers: tuple[Layer, ...] = ()
    unwrapped: bool = False
    #: The files that are read along with it, such as the barcodes and genes of a 10x matrix.
    partners: tuple[Source, ...] = ()
    #: The error to raise when the source is read, if listing has already shown that it cannot be read.
    refusal: DamagedSource | None = None
    #: Whether the source is the Zarr store whose metadata file is at ``key``. The size, stamp and version then cover
    #: all the files of the store.
    is_store: bool = False

    @property
    def url(self) -> str:
        """The path or URL for messages. A member of an archive is named as if the archive were a folder."""
        url = self.storage.name(posixpath.dirname(self.key) if self.is_store else self.key)
        return f"{url}/{self.inside}" if self.inside else url

    @property
    def in_one_stream(self) -> bool:
        """Whether the source lies in a compressed tar, so that the members before it must be decoded first."""
        return self.position is not None and bool(self.layers) and self.layers[0].coding != "plain"

    def named(self, name: str) -> Source:
        """A copy with another name.

        ``dataclasses.replace`` would take a third of the time that listing a file takes.
        """
        # Most names are the key, and then one string serves for both.
        return Source(self.storage, self.key, self.key if name == self.key else name, *_after_name(self))

    def open(self, scratch: str | None = None) -> ByteReader:
        if not self.layers:
            return self.storage.open(self.key)
        own_stamp = self.stamp.partition(PARTNER_STAMPS)[0]
        return LayeredFile(self.storage, self.key, own_stamp, self.layers, scratch).open()


_after_name = attrgetter(*(field.name for field in fields(Source)[3:]))


class DamageReporter:
    """A context manager that turns the errors of parsers and libraries into a ``DamagedSource`` that names the file.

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
    """An input file that is open for reading, on a disk, in a bucket or inside an archive.

    zarrloader opens and closes the file. Formats from other packages may use the methods ``bytes``, ``require_size``
    and ``damaged``, and the attributes below.

    Attributes
    ----------
    size : int
        The file's length in bytes. For a compressed file such as ``a.npy.gz``, this is the unpacked length.
    whole : Extent
        Stands for all the bytes of the file. Pass it to ``Stored``.
    budget : int
        The number of bytes that the reader of one array may hold in memory.
    """

    def __init__(
        self, source: Source, budget: int = 32 << 20, scratch: str | None = None, is_preview: bool = False
    ) -> None:
        self.source = source
        self.size = source.layers[-1].size if source.layers else source.size
        self.whole = Extent(0, self.size, self.size)
        self.budget = budget
        #: Whether only a few samples will be read, so that readers should not prepare for the rest.
        self.is_preview = is_preview
        self.remote = source.storage.remote
        #: The path of the file or of its download, if either is on a local disk. Otherwise None.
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
        """Open a file that this one refers to, with the same settings. The caller closes the other file."""
        return OpenSource(source, budget or self.budget, self.scratch, self.is_preview)

    def kept_open(self) -> AbstractContextManager[OpenSource]:
        """A context that gives this file, or opens the file again if it has been closed in the meantime."""
        return closing(self.open_other(self.source)) if self._is_closed else nullcontext(self)

    def damaged(self, cause: str) -> DamagedSource:
        """Make the error for a broken file. The caller raises it.

        Parameters
        ----------
        cause : str
            What is wrong. It completes the sentence "Cannot read FILE: ...", as in ``"its header is too short"``.

        Returns
        -------
        DamagedSource
            An error that names the file. With ``--on-error skip``, ingest leaves the file out and goes on.
        """
        return DamagedSource(self.source.url, cause)

    def unread(self, cause: str) -> UnreadSource:
        """Make the error for a healthy file that we do not read.

        ``cause`` says what it is, and what the user can do.
        """
        return UnreadSource(self.source.url, cause)

    def reporting_damage(self) -> DamageReporter:
        """A context in which the errors of parsers and libraries are reported as damage to this file."""
        return DamageReporter(self.source)

    def shared(self, key: tuple[Hashable, ...], make: Callable[[], T]) -> T:
        """Return the object that this file keeps under ``key``. The first caller creates it with ``make``."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def forget_arrays(self) -> None:
        """Drop the shared readers of arrays, to free their memory.

        A format's handles, whose keys begin with text, stay.
        """
        self._shared = {key: kept for key, kept in self._shared.items() if isinstance(key[0], str)}

    def spill(self) -> Spill:
        """Open a temporary file for what a reader cannot hold in memory. It is deleted when the source is closed."""
        file = self.cleanup.enter_context(tempfile.TemporaryFile(dir=self.scratch))  # noqa: SIM115
        return Spill(file, self.scratch)

    def download(self) -> None:
        """Copy a remote or compressed file to a local disk, for a reader that will jump all over it."""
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
        """Check that the file is long enough for what its header describes.

        Parameters
        ----------
        size : int
            The least number of bytes that the file must have.

        Raises
        ------
        DamagedSource
            If the file is shorter.
        """
        self._require_range(size, 0, self.size)

    def _require_range(self, start: int, count: int, size: int) -> None:
        if start < 0 or count < 0 or start + count > size:
            raise self.damaged(
                f"it is truncated, or its header claims more than it holds (byte {start + count:,} of {size:,})"
            )

    def bytes(self, start: int, count: int) -> bytes:
        """Read a range of the file. Small reads are buffered, so a header can be read a few bytes at a time.

        Parameters
        ----------
        start : int
            The offset of the first byte.
        count : int
            The number of bytes.

        Returns
        -------
        bytes
            Exactly ``count`` bytes.

        Raises
        ------
        DamagedSource
            If the range does not lie within the file.
        """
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
        """Read ``count`` bytes of an extent as an array. ``start`` counts the bytes after any decompression."""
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
        """Decode the rest of an extent, so that its checksum is checked."""
        if not extent.seekable:
            self._decoder(extent, extent.size).read(extent.size, 0)

    def _decoder(self, extent: Extent, start: int) -> ExtentDecoder:
        """Find the extent's decoder that has come nearest to ``start`` without passing it, or make a new one."""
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
