"""A layer is one step from a file's bytes towards those of a file inside it: a slice, a decompression, or both.

For example, ``a.npy`` in ``data.tar.gz`` has two layers. The first inflates the archive, and the second is the slice of
the result that holds ``a.npy``.
"""

from __future__ import annotations

import bz2
import io
import lzma
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from isal import igzip, isal_zlib

from zarrloader.sources.extent import MOST_DEFLATE
from zarrloader.storage import ByteReader
from zarrloader.storage.parallel import stop_if_abandoned

Coding = Literal["plain", "deflate", "gzip", "bzip2", "xz"]

#: The endings of compressed files, and how such files begin.
COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz")
_SIGNATURES: dict[bytes, Coding] = {b"\x1f\x8b\x08": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz"}
SIGNATURE_BYTES = max(map(len, _SIGNATURES))

#: Decoded bytes come in blocks of this size.
BLOCK_BYTES = 256 << 10
#: The number of stored bytes that are fetched at a time. A request to a bucket costs far more than a system call.
_LOCAL_STEP, _REMOTE_STEP = 128 << 10, 2 << 20
#: A guard against decompression bombs. Any file may unpack to this size, and beyond it only by the ratio that deflate
#: can reach.
_ALWAYS_UNPACKED = 256 << 20
TOO_LARGE_UNPACKED = (
    f"it unpacks to over {_ALWAYS_UNPACKED >> 20} MB and over {MOST_DEFLATE:,} times its size, which is the limit. "
    "If you trust it, unpack it first"
)


class Layer(NamedTuple):
    """The ``stored`` bytes at ``offset`` in the previous layer, which become ``size`` bytes when they are decoded."""

    coding: Coding
    offset: int
    stored: int
    size: int
    crc32: int | None = None


def coding_of(head: bytes) -> Coding:
    """Tell a compressed file's coding from its first bytes."""
    return next((coding for start, coding in _SIGNATURES.items() if head.startswith(start)), "plain")


def most_unpacked(stored: int) -> int:
    """The largest size to which so many stored bytes may unpack."""
    return max(_ALWAYS_UNPACKED, MOST_DEFLATE * stored)


def without_compression(name: str) -> str:
    """Strip .gz, .bz2 or .xz from a name."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name


def decoded_blocks(beneath: ByteReader, layer: Layer, remote: bool) -> Iterator[bytes]:
    """Decode a layer from its start, in blocks of ``BLOCK_BYTES``. A coding's own checksum is checked at the end."""
    step = min(_REMOTE_STEP if remote else _LOCAL_STEP, max(1, layer.stored))
    stored = io.BufferedReader(_ByteRangeFile(beneath, layer.offset, layer.stored), step)
    stream = _DECODERS[layer.coding](stored)
    try:
        while block := stream.read(BLOCK_BYTES):
            stop_if_abandoned()
            yield block
    except lzma.LZMAError as error:
        raise ValueError(str(error)) from error


class _ByteRangeFile(io.RawIOBase):
    def __init__(self, reader: ByteReader, offset: int, count: int) -> None:
        self._reader = reader
        self._at = offset
        self._stop = offset + count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read(self._at, min(len(buffer), self._stop - self._at))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class _Inflater:
    """A readable file over raw deflate data, as zip stores it. No library offers one."""

    def __init__(self, stored: io.BufferedReader) -> None:
        self._stored = stored
        self._inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)

    def read(self, count: int) -> bytes:
        parts = []
        while count and not self._inflater.eof:
            compressed = self._inflater.unconsumed_tail or self._stored.read(_LOCAL_STEP)
            part = self._inflater.decompress(compressed, count)
            if not (compressed or part or self._inflater.eof):
                raise EOFError("its compressed data ends early")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)


_DECODERS: dict[Coding, Any] = {
    "plain": lambda stored: stored,
    "deflate": _Inflater,
    "gzip": lambda stored: igzip.IGzipFile(fileobj=stored, mode="rb"),
    "bzip2": bz2.BZ2File,
    "xz": lzma.LZMAFile,
}
