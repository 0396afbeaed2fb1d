"""An ``Extent`` is a range of a file's bytes that may be compressed, such as one array of an .npz file.

``OpenSource.read`` reads extents. It uses an ``ExtentDecoder`` for one that is compressed or has a checksum.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from isal import isal_zlib

from zarrloader.arrays import Array

InflateError: Any = isal_zlib.error
#: An upper bound on deflate's compression ratio, whose exact limit is 1,032 to 1.
MOST_DEFLATE = 1040

#: zlib's ``wbits`` for the largest window, with the header and checksum of zlib, of gzip, or of neither.
WINDOW_BITS = {"zlib": 15, "gzip": 31, "deflate": -15}
#: A decoder takes small steps at first, because only a header may be wanted. The steps grow as it goes on.
_LEAST_STEP = 4096
_MOST_STEP = 1 << 20
#: Compressed bytes that are fetched at a time.
_MOST_INPUT = 256 << 10
#: MATLAB pads values to a multiple of this, so a reader may never ask for the last few bytes.
_ALIGNMENT = 8


class Extent(NamedTuple):
    """The ``stored`` bytes from ``offset`` in a file, which become ``size`` bytes when they are decoded."""

    offset: int
    stored: int
    size: int
    coding: Literal["plain", "zlib", "gzip", "deflate"] = "plain"
    crc32: int | None = None

    @property
    def seekable(self) -> bool:
        """Whether any part of the extent can be read without the bytes before it."""
        # A checksum covers the whole extent, so checking it takes a pass from the start.
        return self.coding == "plain" and self.crc32 is None


class _ByteSource(Protocol):
    """The methods of ``OpenSource`` that a decoder needs.

    That class cannot be imported here, as it imports this module.
    """

    def bytes(self, start: int, count: int) -> bytes: ...

    def damaged(self, cause: str) -> Exception: ...


class ExtentDecoder:
    """Decodes an extent from its start to its end. It holds only its latest output, which begins at byte ``start``."""

    def __init__(self, file: _ByteSource, extent: Extent) -> None:
        self.extent = extent
        self.start = 0
        self._file = file
        self._held = memoryview(b"")
        self._fed = 0
        self._crc = 0
        self._checked = False
        self._inflater: Any = None
        if extent.coding != "plain":
            self._inflater = isal_zlib.decompressobj(WINDOW_BITS[extent.coding])

    def read(self, start: int, count: int) -> Array:
        out = np.empty(count, np.uint8)
        stop = start + count
        while True:
            held_stop = self.start + len(self._held)
            low, high = max(start, self.start), min(stop, held_stop)
            if low < high:
                out.data[low - start : high - start] = self._held[low - self.start : high - self.start]
            if held_stop >= stop:
                break
            self._advance(stop)
        only_padding_left = self.extent.size - stop < _ALIGNMENT
        if only_padding_left and not self._checked:
            self._check_end()
        return out

    def _advance(self, stop: int) -> None:
        """Drop the output that is held, and decode the next step towards ``stop``."""
        self.start += len(self._held)
        step = max(stop - self.start, _LEAST_STEP, self.start)
        self._held = memoryview(self._decode(min(step, _MOST_STEP)))
        if not self._held:
            raise self._file.damaged("its compressed data ends early, so it is truncated or damaged")

    def _input(self, count: int) -> bytes:
        left = self.extent.stored - self._fed
        data = self._file.bytes(self.extent.offset + self._fed, min(count, left))
        self._fed += len(data)
        return data

    def _decode(self, most: int) -> bytes:
        """Decode up to ``most`` further bytes. The result is empty only at the end."""
        data = self._input(most) if self._inflater is None else self._inflate(most)
        if self.extent.crc32 is not None:
            self._crc = isal_zlib.crc32(data, self._crc)
        return data

    def _inflate(self, most: int) -> bytes:
        data = b""
        while not data:
            if not self._inflater.eof:
                compressed = self._inflater.unconsumed_tail or self._input(min(most, _MOST_INPUT))
            elif not (compressed := self._next_member()):
                break
            data = self._inflater.decompress(compressed, most)
            if not compressed:
                break
        return data

    def _next_member(self) -> bytes:
        """A gzip file may be several streams joined together.

        Begin the next one, and return its first bytes, if any.
        """
        if self.extent.coding != "gzip":
            return b""
        rest = self._inflater.unused_data.lstrip(b"\0") or self._input(_MOST_INPUT).lstrip(b"\0")
        if rest:
            self._inflater = isal_zlib.decompressobj(WINDOW_BITS["gzip"])
        return rest

    def _check_end(self) -> None:
        """Decode the padding, after which the stream must end and its checksum must match."""
        self._checked = True
        rest = b""
        while len(rest) < _LEAST_STEP and (more := self._decode(_LEAST_STEP)):
            rest += more
        if rest:
            self._held = memoryview(bytes(self._held) + rest)
        while self.extent.coding == "gzip" and self._decode(_MOST_STEP):
            pass  # a gzip extent's size comes from the header inside it, and more bytes may follow the values
        ended = self._inflater is None or self._inflater.eof
        matches = self.extent.crc32 is None or self.extent.crc32 == self._crc
        if not (ended and matches):
            raise self._file.damaged("its data fails the file's own checksum, so it is damaged")
