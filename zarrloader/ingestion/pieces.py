"""Intermediate files under ``_staging``.

A piece holds what a row task could not write as final shards, and its presence marks the task's
rows as done. It is a series of frames, then a JSON footer, then the footer's length.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from zarrloader.arrays import TEXT, Array, DType, as_bytes, text_array
from zarrloader.errors import StoreError
from zarrloader.storage import Storage
from zarrloader.storage.base import Write
from zarrloader.store.catalogue import STAGING
from zarrloader.store.codecs import LZ4, decompress

PIECES = f"{STAGING}/pieces"
_FRAME_BYTES = 2 << 20


def encode_frame(values: Array) -> bytes:
    if not values.size:
        return b""
    raw = json.dumps(values.tolist()).encode() if values.dtype == TEXT else as_bytes(values)
    data = LZ4.encode(raw, 1 if values.dtype == TEXT else values.dtype.itemsize)
    return data + struct.pack("<I", crc32c(data))


def decode_frame(data: Any, dtype: DType, shape: tuple[int, ...], origin: str) -> Array:
    if not len(data):
        return np.zeros((0, *shape), dtype)
    data = memoryview(data)
    if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise damaged_piece(origin)
    raw = decompress(data[:-4])
    return text_array(json.loads(raw)) if dtype == TEXT else np.frombuffer(raw, dtype).reshape(-1, *shape)


def damaged_piece(origin: str) -> StoreError:
    return StoreError(f"The intermediate file {origin} is damaged. Delete it and run the ingest again.")


class Frame(NamedTuple):
    """Some consecutive values of one array."""

    key: str
    offset: int
    size: int
    length: int
    #: Added to every value, to turn a piece's sparse offsets into the store's.
    base: int = 0


class PieceWriter:
    def __init__(self, write: Write) -> None:
        self._write, self._size = write, 0
        self._held: dict[str, list[Array]] = {}
        self.footer: dict[str, Any] = {"frames": {}}

    def add(self, path: str, values: Array) -> None:
        held = self._held.setdefault(path, [])
        held.append(values if values.base is None else values.copy())  # a view would keep its whole slab alive
        if sum(part.nbytes for part in held) * (8 if values.dtype == TEXT else 1) >= _FRAME_BYTES:
            self._flush(path)

    def _flush(self, path: str) -> None:
        held = self._held.pop(path)
        values = held[0] if len(held) == 1 else np.concatenate(held)
        data = encode_frame(values)
        self._write([data])
        self.footer["frames"].setdefault(path, []).append([self._size, len(data), len(values)])
        self._size += len(data)

    def _finish(self) -> None:
        for path in list(self._held):
            self._flush(path)
        footer = json.dumps(self.footer).encode()
        self._write([footer, struct.pack("<II", crc32c(footer), len(footer))])


@contextmanager
def write_piece(storage: Storage, key: str) -> Iterator[PieceWriter]:
    with storage.writer(key) as write:
        piece = PieceWriter(write)
        yield piece
        piece._finish()


def read_footer(storage: Storage, key: str, size: int) -> dict[str, Any] | None:
    """None if the piece is damaged, as after a power cut."""
    with storage.open(key) as reader:
        tail = reader.read(max(0, size - 4096), min(size, 4096))
        if len(tail) < 8:
            return None
        checksum, length = struct.unpack("<II", tail[-8:])
        if length + 8 > size:
            return None
        footer = tail[-8 - length : -8] if length + 8 <= len(tail) else reader.read(size - 8 - length, length)
    return json.loads(footer) if length and crc32c(footer) == checksum else None
