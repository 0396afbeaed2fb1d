"""Pieces: the intermediate files that the tasks of a write leave in ``_staging/pieces``.

A piece holds the values that a task could not yet write as final shards. Its existence also marks the task's work as
done, which is how a write resumes.

A piece begins with frames, each of which is some consecutive entries of one array, compressed. Then comes the receipt,
which says in JSON what the task has written, and then the receipt's checksum and length.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from zarrloader.arrays import TEXT, Array, DType, as_bytes, text_array
from zarrloader.errors import StoreError
from zarrloader.rows import as_rows
from zarrloader.storage import Storage
from zarrloader.storage.base import Write
from zarrloader.store.codecs import LZ4, decompress
from zarrloader.store.schema import Shard

_FRAME_BYTES = 2 << 20
_CHECKSUM = struct.Struct("<I")
_TRAILER = struct.Struct("<II")
#: Reading this many bytes from a piece's end usually gets the whole receipt in one request.
_TAIL_BYTES = 4096


class PieceFrame(NamedTuple):
    """Where some consecutive entries of one array lie in a piece."""

    offset: int
    size: int
    entries: int
    #: The total length of the entries, if they are text.
    characters: int = 0


@dataclass(frozen=True)
class Receipt:
    """What a task has written."""

    #: By the path of each array: the final shard that the task has written, or the frames that it put in this piece.
    shards: Mapping[str, Shard]
    frames: Mapping[str, list[PieceFrame]] = field(default_factory=dict)
    #: The distinct texts of each field that may become categorical, unless they are too many.
    texts: Mapping[str, list[str]] = field(default_factory=dict)
    #: A pair for each source whose first row the task has written: its ``source_file`` code, and the hash of that row.
    first_rows: Sequence[Sequence[int]] = ()

    def entries(self, path: str) -> int:
        return sum(frame.entries for frame in self.frames.get(path, ()))


class PieceWriter:
    """Takes entries of several arrays in any amounts, and writes them to a piece as frames of about 2 MB."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._size = 0
        self._frames: dict[str, list[PieceFrame]] = {}
        self._held: dict[str, list[Array]] = {}
        self._held_bytes: dict[str, int] = {}

    def add(self, path: str, values: Array) -> None:
        # The values are copied, because a view would keep its whole slab in memory, and a generator may reuse its
        # arrays.
        self._held.setdefault(path, []).append(values.copy())
        self._held_bytes[path] = self._held_bytes.get(path, 0) + as_rows(values).nbytes
        if self._held_bytes[path] >= _FRAME_BYTES:
            self._flush(path)

    def add_runs(self, path: str, runs: Iterable[Array]) -> None:
        """Like ``add``, for flat arrays that may be large. They are cut so that frames stay small."""
        for run in runs:
            for part in np.array_split(run, 1 + run.nbytes // (2 * _FRAME_BYTES)):
                self.add(path, part)

    def finish(
        self, shards: Mapping[str, Shard], texts: Mapping[str, list[str]], first_rows: Sequence[Sequence[int]] = ()
    ) -> Receipt:
        for path in list(self._held):
            self._flush(path)
        receipt = Receipt(shards, self._frames, texts, first_rows)
        encoded = json.dumps(vars(receipt)).encode()
        self._write([encoded, _TRAILER.pack(crc32c(encoded), len(encoded))])
        return receipt

    def _flush(self, path: str) -> None:
        held = self._held.pop(path)
        size = self._held_bytes.pop(path)
        values = held[0] if len(held) == 1 else np.concatenate(held)
        # A slab of long texts may be far larger than a frame, and encoding copies it twice.
        frames = max(1, min(len(values), size // _FRAME_BYTES)) if values.dtype == TEXT else 1
        for part in np.array_split(values, frames):
            data = encode_frame(part)
            self._write([data])
            self._frames.setdefault(path, []).append(PieceFrame(self._size, len(data), len(part), characters(part)))
            self._size += len(data)


def characters(values: Array) -> int:
    return sum(map(len, filter(None, values.flat))) if values.dtype == TEXT else 0


def read_receipt(storage: Storage, key: str, size: int) -> Receipt | None:
    """The receipt of a piece of ``size`` bytes, or None if the piece is damaged, as it may be after a power cut."""
    end = size - _TRAILER.size
    with storage.open(key) as reader:
        tail = reader.read(max(0, size - _TAIL_BYTES), min(size, _TAIL_BYTES))
        if len(tail) < _TRAILER.size:
            return None
        checksum, length = _TRAILER.unpack(tail[-_TRAILER.size :])
        if not 0 < length <= end:
            return None
        encoded = tail[: -_TRAILER.size][-length:]
        if len(encoded) < length:
            encoded = reader.read(end - length, length)
    if crc32c(encoded) != checksum:
        return None
    found = json.loads(encoded)
    shards = {path: Shard(*shard) for path, shard in found["shards"].items()}
    frames = {path: [PieceFrame(*frame) for frame in listed] for path, listed in found["frames"].items()}
    return Receipt(shards, frames, found["texts"], found.get("first_rows", ()))


def encode_frame(values: Array) -> bytes:
    if not values.size:
        return b""
    if values.dtype == TEXT:
        data = LZ4.encode(json.dumps(values.tolist()).encode(), 1)
    else:
        data = LZ4.encode(as_bytes(values), values.dtype.itemsize)
    return data + _CHECKSUM.pack(crc32c(data))


def decode_frame(frame: Any, dtype: DType, shape: tuple[int, ...], origin: str) -> Array:
    if not len(frame):
        return np.zeros((0, *shape), dtype)
    data = memoryview(frame)[: -_CHECKSUM.size]
    if crc32c(data) != int.from_bytes(frame[-_CHECKSUM.size :], "little"):
        raise damaged_piece(origin)
    raw = decompress(data)
    return text_array(json.loads(raw)) if dtype == TEXT else np.frombuffer(raw, dtype).reshape(-1, *shape)


def damaged_piece(origin: str) -> StoreError:
    return StoreError(f"The intermediate file {origin} is damaged. Delete it and run the ingest again.")
