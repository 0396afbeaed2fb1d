"""Reads byte ranges of a compressed layer, in a total time that is linear in the layer's size.

A compressed stream can only be decoded from its start. So each thread keeps its decoders from one archive member and
one task to the next, and continues where it stopped. If reads jump back too often, the layer is decoded once more, into
a temporary file that serves all later reads.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import NamedTuple

from zarrloader.arrays import spans
from zarrloader.sources.packing.layers import BLOCK_BYTES, Layer, decoded_blocks
from zarrloader.storage import ByteReader, Storage
from zarrloader.storage.spill import Spill

#: A decoder keeps this many of its latest blocks, so that a reader may jump about within a small member.
_BLOCKS_KEPT = 8
#: The number of decoders for one layer. Several places may be read in turn, such as the folders of images and of masks.
_MOST_DECODERS = 4
#: The number of layers for which a thread keeps its decoders.
_MOST_RECENT_STREAMS = 8
#: The decoder of a smaller layer with a single source is not kept, because starting again is cheap.
_SMALL_LAYER = 4 << 20
#: Reading in order takes one pass for the headers, one for sampling rows, and at most one for each decoder. More
#: decoding than that means that reads jump back.
_MOST_PASSES = 2 + _MOST_DECODERS


class LayeredFile(NamedTuple):
    """A file in a storage, and the layers that lead to a file inside it."""

    storage: Storage
    key: str
    stamp: str
    layers: tuple[Layer, ...]
    #: The folder for temporary files, or None for the system's.
    scratch: str | None = None

    def open(self, shared: bool = False) -> ByteReader:
        """Open a reader of the innermost layer. ``shared`` says that other sources lie in that layer too."""
        if not self.layers:
            return self.storage.open(self.key)
        layer = self.layers[-1]
        if layer.coding == "plain":
            return _SliceReader(self.beneath.open(shared=True), layer)
        return _StreamReader(self, keep=shared or layer.size > _SMALL_LAYER)

    @property
    def beneath(self) -> LayeredFile:
        """The same file without its innermost layer."""
        return self._replace(layers=self.layers[:-1])

    @property
    def identity(self) -> tuple[object, ...]:
        return self.storage.name(self.key), self.stamp, self.layers


class _SliceReader(ByteReader):
    def __init__(self, beneath: ByteReader, layer: Layer) -> None:
        self._beneath = beneath
        self._layer = layer

    def read(self, start: int, count: int) -> bytes:
        count = max(0, min(count, self._layer.size - start))
        return self._beneath.read(self._layer.offset + start, count)

    def close(self) -> None:
        self._beneath.close()


class _StreamReader(ByteReader):
    def __init__(self, packed: LayeredFile, keep: bool) -> None:
        self._packed = packed
        self._keep = keep
        self._stream: _LayerStream | None = None

    def read(self, start: int, count: int) -> bytes:
        if self._stream is None:  # chosen at the first read, because another thread may have opened the reader
            self._stream = _recent_streams.stream(self._packed) if self._keep else _LayerStream(self._packed)
        stop = min(start + count, self._packed.layers[-1].size)
        return self._stream.read(start, stop) if start < stop else b""

    def close(self) -> None:
        self._stream = None


class _BlockDecoder:
    """Decodes a layer block by block, and remembers the latest blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._held: deque[bytes] = deque(maxlen=_BLOCKS_KEPT)
        #: The number of the next block.
        self.next = 0

    def can_reach(self, number: int) -> bool:
        return number >= self.next - len(self._held)

    def block(self, number: int) -> bytes:
        while self.next <= number:
            block = next(self._blocks, None)
            if block is None:
                raise EOFError("its compressed data ends early")
            self._held.append(block)
            self.next += 1
        return self._held[number - self.next]


class _LayerStream:
    """One thread's decoders for one compressed layer. It switches to a ``_DecodedCopy`` if they waste too much work."""

    def __init__(self, packed: LayeredFile) -> None:
        self._packed = packed
        self._beneath = packed.beneath.open()
        weakref.finalize(self, self._beneath.close)
        self._decoders: deque[_BlockDecoder] = deque(maxlen=_MOST_DECODERS)
        self._blocks_left = _MOST_PASSES * (1 + packed.layers[-1].size // BLOCK_BYTES)
        self._copy: _DecodedCopy | None = None

    def read(self, start: int, stop: int) -> bytes:
        if self._copy is None and self._blocks_left < 0:
            self._decoders.clear()
            self._copy = _shared_copy(self._packed, self._from_the_start())
        if self._copy is not None:
            return self._copy.read(start, stop)
        parts = []
        for low, high in spans(start, stop, BLOCK_BYTES):
            number, within = divmod(low, BLOCK_BYTES)
            parts.append(self._block(number)[within : within + high - low])
        return b"".join(parts)

    def _from_the_start(self) -> Iterator[bytes]:
        return decoded_blocks(self._beneath, self._packed.layers[-1], self._packed.storage.remote)

    def _block(self, number: int) -> bytes:
        if behind := [decoder for decoder in self._decoders if decoder.can_reach(number)]:
            decoder = max(behind, key=lambda decoder: decoder.next)
            self._decoders.remove(decoder)  # so that a decoder which fails is not used again
        else:
            decoder = _BlockDecoder(self._from_the_start())
        self._blocks_left -= max(0, number + 1 - decoder.next)
        block = decoder.block(number)
        self._decoders.append(decoder)
        return block


class _DecodedCopy:
    """A decoded layer in a temporary file. The file is deleted when no thread refers to this object any more."""

    def __init__(self, blocks: Iterator[bytes], scratch: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        spill = Spill(self._file, scratch)
        for block in blocks:
            spill.put(block)

    def read(self, start: int, stop: int) -> bytes:
        pieces = spans(start, stop, BLOCK_BYTES)
        return b"".join(os.pread(self._file.fileno(), high - low, low) for low, high in pieces)


_copies: weakref.WeakValueDictionary[object, _DecodedCopy] = weakref.WeakValueDictionary()
#: The lock is reentrant, because copying one layer may need a copy of the layer beneath it.
_copying = threading.RLock()


def _shared_copy(packed: LayeredFile, blocks: Iterator[bytes]) -> _DecodedCopy:
    with _copying:
        copy = _copies.get(packed.identity)
        if copy is None:
            copy = _copies[packed.identity] = _DecodedCopy(blocks, packed.scratch)
        return copy


class _RecentStreams(threading.local):
    """The streams that this thread has read most recently. They are freed when the thread ends."""

    def __init__(self) -> None:
        self.streams: OrderedDict[object, _LayerStream] = OrderedDict()

    def stream(self, packed: LayeredFile) -> _LayerStream:
        stream = self.streams.pop(packed.identity, None) or _LayerStream(packed)
        self.streams[packed.identity] = stream
        if len(self.streams) > _MOST_RECENT_STREAMS:
            self.streams.popitem(last=False)
        return stream


_recent_streams = _RecentStreams()


def forget_streams() -> None:
    """Free this thread's decoders and temporary files. Ingest calls this at its end, as the user's thread lives on."""
    _recent_streams.streams.clear()
