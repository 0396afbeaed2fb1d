"""``ShardWriter``, which compresses rows into the chunks of one shard, and streams them to storage."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from xxhash import xxh3_128

from zarrloader.arrays import TEXT, Array, as_bytes
from zarrloader.storage import Storage
from zarrloader.storage.base import Write
from zarrloader.store.bands import TileCutter, bands_of
from zarrloader.store.codecs import encode_text
from zarrloader.store.footer import build_footer
from zarrloader.store.schema import TEXT_RUN_ROWS, ArraySpec, Shard
from zarrloader.store.tiles import is_foreground

#: The size of the count at the start of a chunk of text, and of the length at the start of each text.
_COUNT_BYTES = 4


class ShardWriter:
    """Takes a shard's rows in arrays of any length. The shard's bytes do not depend on how the rows are divided.

    If a dense field is cut into tiles, ``append`` also takes flat arrays of its values, which may end inside a row. If
    a ragged field is cut into tiles, the caller cuts them, and ``append`` takes the tiles.
    """

    #: Set once the shard is complete.
    shard: Shard

    def __init__(self, spec: ArraySpec, write: Write) -> None:
        self._spec, self._write = spec.as_tiles, write
        self._cutter: TileCutter | None = None
        if spec.tile and not spec.ragged_tiles:
            self._cutter = TileCutter(bands_of(repeat(spec.shape[1:], spec.shard_rows), spec.tile), spec.tile)
        # One number for each chunk. There may be a million chunks, so these are compact arrays and not lists.
        self._lengths, self._checksums, self._foreground = array("q"), array("q"), array("q")
        self._values = xxh3_128()
        self._text_run = min(spec.shard_rows, TEXT_RUN_ROWS)
        self._partial: list[Array] = []
        self._held = 0

    def append(self, rows: Array) -> None:
        if self._cutter:
            self._values.update(as_bytes(rows).data)
            for tiles in self._cutter.add(rows.reshape(-1)):
                self._emit(tiles, len(tiles))
            return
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
            for number, raw in enumerate(raws, len(self._lengths)):
                self._digest_text(number * spec.chunk_rows, memoryview(raw)[_COUNT_BYTES:])
        else:
            flat = as_bytes(rows).data
            raws = [flat[i : i + spec.chunk_bytes] for i in range(0, len(flat), spec.chunk_bytes)]
            if not self._cutter:
                self._values.update(flat[: real * spec.row_bytes])
        if spec.holds_tiles:
            self._foreground.extend(map(np.count_nonzero, is_foreground(rows).reshape(len(rows), -1)))
        buffers = []
        for raw in raws:
            encoded = spec.codec.encode(raw, spec.typesize)
            checksum = crc32c(encoded)
            buffers += [encoded, checksum.to_bytes(4, "little")]
            self._lengths.append(len(encoded) + 4)
            self._checksums.append(checksum)
        self._write(buffers)

    def _digest_text(self, first_row: int, entries: Any) -> None:
        """Add texts to the digest as if chunks had their usual length, so that shorter chunks give the same data id."""
        if first_row % self._text_run == 0:
            self._values.update(self._text_run.to_bytes(_COUNT_BYTES, "little"))
        self._values.update(entries)

    def finish(self, ancestors: tuple[str, ...]) -> None:
        if self._held:
            self._flush()
        if self._spec.dtype == TEXT:
            empty_texts = -len(self._lengths) * self._spec.chunk_rows % self._text_run
            self._values.update(bytes(_COUNT_BYTES * empty_texts))
        footer, digest = build_footer(self._spec, self._lengths, self._checksums, self._foreground, ancestors)
        self._write([footer])
        self.shard = Shard(sum(self._lengths) + len(footer), digest, self._values.hexdigest())


def digest_of_values(runs: Iterable[Array]) -> str:
    """The digest that ``Shard.values`` has for a shard of these numbers."""
    digest = xxh3_128()
    for run in runs:
        digest.update(as_bytes(run).data)
    return digest.hexdigest()


@contextmanager
def write_shard(storage: Storage, key: str, spec: ArraySpec, ancestors: tuple[str, ...] = ()) -> Iterator[ShardWriter]:
    """Give a writer for one shard. The shard appears in storage when the ``with`` block ends without an error."""
    with storage.writer(key) as write:
        writer = ShardWriter(spec, write)
        yield writer
        writer.finish(ancestors)
