"""Rows to one shard, streamed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from xxhash import xxh3_128

from zarrloader.arrays import TEXT, Array, as_bytes
from zarrloader.storage import Storage
from zarrloader.storage.base import Write
from zarrloader.store.codecs import encode_text
from zarrloader.store.footer import build_footer
from zarrloader.store.schema import ArraySpec, Shard


class ShardWriter:
    """Takes a shard's rows in portions of any size; the bytes do not depend on the portions."""

    #: Set once the shard is complete.
    shard: Shard

    def __init__(self, spec: ArraySpec, write: Write) -> None:
        self._spec, self._write = spec, write
        self._lengths: list[int] = []
        self._checksums: list[int] = []
        self._values = xxh3_128()
        self._partial: list[Array] = []
        self._held = 0

    def append(self, rows: Array) -> None:
        step = self._spec.chunk_rows
        if self._held:
            head, rows = rows[: step - self._held], rows[step - self._held :]
            self._hold(head)
            if self._held == step:
                self._flush()
        whole = len(rows) // step * step
        if whole:
            self._emit(rows[:whole], whole)
        self._hold(rows[whole:])

    def _hold(self, rows: Array) -> None:
        if len(rows):
            self._partial.append(rows.copy())
            self._held += len(rows)

    def _flush(self) -> None:
        spec = self._spec
        padding = np.zeros((spec.chunk_rows - self._held, *spec.shape[1:]), spec.dtype)
        if spec.dtype == TEXT:
            padding[:] = ""
        self._emit(np.concatenate([*self._partial, padding]), self._held)
        self._partial, self._held = [], 0

    def _emit(self, rows: Array, real: int) -> None:
        """Write whole chunks, of which the first ``real`` rows are not padding."""
        spec = self._spec
        if rows.dtype != spec.dtype or rows.shape[1:] != spec.shape[1:]:
            raise TypeError(f"{spec.path} was given rows of {rows.dtype}{rows.shape[1:]}")
        raws: list[Any]
        if spec.dtype == TEXT:
            raws = [encode_text(rows[i : i + spec.chunk_rows]) for i in range(0, len(rows), spec.chunk_rows)]
            self._values.update(b"".join(raws))
        else:
            flat = as_bytes(rows).data
            raws = [flat[i : i + spec.chunk_bytes] for i in range(0, len(flat), spec.chunk_bytes)]
            self._values.update(flat[: real * spec.row_bytes])
        buffers = []
        for raw in raws:
            encoded = spec.codec.encode(raw, spec.typesize)
            checksum = crc32c(encoded)
            buffers += [encoded, checksum.to_bytes(4, "little")]
            self._lengths.append(len(encoded) + 4)
            self._checksums.append(checksum)
        self._write(buffers)

    def finish(self, ancestors: tuple[str, ...]) -> None:
        if self._held:
            self._flush()
        footer, digest = build_footer(self._lengths, self._checksums, self._spec.shard_chunks, ancestors)
        self._write([footer])
        self.shard = Shard(sum(self._lengths) + len(footer), digest, self._values.hexdigest())


@contextmanager
def write_shard(storage: Storage, key: str, spec: ArraySpec, ancestors: tuple[str, ...] = ()) -> Iterator[ShardWriter]:
    """The shard appears when the block ends without an error."""
    with storage.writer(key) as write:
        writer = ShardWriter(spec, write)
        yield writer
        writer.finish(ancestors)
