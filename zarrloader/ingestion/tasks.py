"""The tasks that write shards. Each can be pickled, and gives the same bytes however often it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.ingestion.bridge import sparse_paths
from zarrloader.ingestion.feed import Feed, Slab
from zarrloader.ingestion.pieces import Frame, PieceWriter, decode_frame, write_piece
from zarrloader.ingestion.shuffle import Gathered
from zarrloader.rows import Csr
from zarrloader.storage import Storage
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import CODES, SOURCE_ROW, ArraySpec
from zarrloader.store.writer import ShardWriter, write_shard

#: Text with more distinct values than this is stored as strings, unless it is declared to be categories.
MOST_CATEGORIES = 1 << 16


@contextmanager
def continue_shard(target: Storage, spec: ArraySpec, number: int, old: ArraySpec | None) -> Iterator[ShardWriter]:
    """A shard's writer, which already holds whatever rows the shard had before an append."""
    if old is None or number >= len(old.shards):
        with write_shard(target, spec.key(number), spec) as writer:
            yield writer
        return
    reader, digest = ArrayReader(target, old), old.shards[number].digest
    index = reader.reload(number)
    lineage = (*index.ancestors, index.digest)  # longer than needed if an earlier append was interrupted
    with write_shard(target, spec.key(number), spec, lineage[: lineage.index(digest) + 1]) as writer:
        for rows in reader.slabs(number * spec.shard_rows):
            writer.append(rows)
        yield writer


@dataclass(frozen=True)
class RowTask:
    """Consecutive shards' worth of rows: the large dense fields go to their shards, the rest to pieces."""

    storage: Storage
    target: Storage
    rows: Feed | Gathered
    shard_rows: int
    specs: dict[str, ArraySpec]
    old: dict[str, ArraySpec]
    units: list[tuple[int, int, str]]

    def __call__(self) -> None:
        slabs: Any = self.rows.slabs(self.units[0][0], self.units[-1][1], self.shard_rows)
        with closing(slabs):
            for start, stop, key in self.units:
                with write_piece(self.storage, key) as piece:
                    self._unit(slabs, start, stop, piece)

    def _unit(self, slabs: Iterator[Slab], start: int, stop: int, piece: PieceWriter) -> None:
        fields, number = self.rows.fields, start // self.shard_rows
        nonzeros = {field.name: 0 for field in fields if field.layout == "sparse"}
        texts: dict[str, set[str | None]] = {f.name: set() for f in fields if f.dtype == TEXT and f.kind != "text"}
        with ExitStack() as stack:
            writers = {
                name: stack.enter_context(continue_shard(self.target, spec, number, self.old.get(name)))
                for name, spec in self.specs.items()
            }
            while start < stop:
                slab = next(slabs)
                start += len(slab[SOURCE_ROW])
                for field in fields:
                    name, values = field.name, slab[field.name]
                    if name in writers:
                        writers[name].append(values)
                    elif isinstance(values, Csr):
                        ends = values.indptr[1:].astype(np.int64) + nonzeros[name]
                        for path, array in zip(
                            sparse_paths(name), (values.data, values.indices.astype(field.index_dtype), ends)
                        ):
                            piece.add(path, array)
                        nonzeros[name] += len(values.data)
                    else:
                        piece.add(name, values)
                        if name in texts and (field.kind or len(texts[name]) <= MOST_CATEGORIES + 1):
                            texts[name].update(values.tolist())
        piece.footer["shards"] = {name: writer.shard for name, writer in writers.items()}
        piece.footer["nonzeros"] = nonzeros
        piece.footer["texts"] = {
            name: sorted(text for text in found if text is not None) for name, found in texts.items()
        }


@dataclass(frozen=True)
class Stream:
    """The new values of one array, which begin at ``start``: frames of pieces, or values at hand."""

    storage: Storage
    start: int
    parts: list[Frame | Array]
    dtype: DType
    shape: tuple[int, ...] = ()
    #: Turns text into codes.
    vocabulary: tuple[str, ...] | None = None

    @property
    def stop(self) -> int:
        return self.start + sum(map(_count, self.parts))

    def within(self, start: int, stop: int) -> Stream:
        """The same stream, with only the parts that hold a range."""
        ends = self.start + np.cumsum([_count(part) for part in self.parts])
        low, high = int(np.searchsorted(ends, start, "right")), int(np.searchsorted(ends, stop)) + 1
        first = int(ends[low - 1]) if low else self.start
        return Stream(self.storage, first, self.parts[low:high], self.dtype, self.shape, self.vocabulary)

    def read(self, start: int, stop: int) -> Iterator[Array]:
        codes = (
            None if self.vocabulary is None else {text: code for code, text in enumerate(self.vocabulary)} | {None: -1}
        )
        near = self.within(start, stop)
        at = near.start
        for part in near.parts:
            values = (self._load(part) if isinstance(part, Frame) else part)[max(0, start - at) : stop - at]
            at += _count(part)
            yield (
                values if codes is None else np.fromiter(map(codes.__getitem__, values.tolist()), CODES, len(values))
            )

    def _load(self, frame: Frame) -> Array:
        with self.storage.open(frame.key) as reader:
            data = reader.read(frame.offset, frame.size)
        values = decode_frame(data, self.dtype, self.shape, self.storage.name(frame.key))
        return values + frame.base if frame.base else values


def _count(part: Frame | Array) -> int:
    return part.length if isinstance(part, Frame) else len(part)


@dataclass(frozen=True)
class PackTask:
    """One shard of an array whose shards do not line up with the row tasks."""

    target: Storage
    stream: Stream
    spec: ArraySpec
    number: int
    old: ArraySpec | None
    key: str

    def __call__(self) -> None:
        start = max(self.number * self.spec.shard_rows, self.old.shape[0] if self.old else 0)
        with continue_shard(self.target, self.spec, self.number, self.old) as writer:
            for values in self.stream.read(start, min(self.spec.shape[0], (self.number + 1) * self.spec.shard_rows)):
                writer.append(values)
        with write_piece(self.stream.storage, self.key) as piece:
            piece.footer["shards"] = {self.spec.path: writer.shard}
