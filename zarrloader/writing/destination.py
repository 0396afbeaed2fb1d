"""``Destination``, which tells a write's tasks where to put shards and pieces, and finds out what they have done."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from zarrloader.errors import StoreError
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import ArraySpec
from zarrloader.store.staging import PIECES
from zarrloader.store.tiled_reader import TiledReader
from zarrloader.store.writer import ShardWriter, write_shard
from zarrloader.writing.pieces import Receipt, read_receipt


class ExpectedPiece(NamedTuple):
    """The key of a piece that a task will write, and the shards that must exist if that piece is to count as done."""

    key: str
    arrays: Mapping[str, ArraySpec]
    shard: int


@dataclass(frozen=True)
class Destination:
    #: The storage for the pieces.
    repository: Storage
    #: The storage for the shards. It is the repository, or during an overwrite a folder inside it.
    target: Storage
    #: The arrays as they were before this append. It is empty if the write is not an append.
    old_arrays: Mapping[str, ArraySpec]

    def old_length(self, path: str) -> int:
        return self.old_arrays[path].shape[0] if path in self.old_arrays else 0

    def for_arrays(self, paths: Mapping[str, object]) -> Destination:
        """A copy with only what a task needs to write these arrays, so that the task is quick to pickle."""
        return replace(self, old_arrays={path: self.old_arrays[path] for path in paths if path in self.old_arrays})

    @contextmanager
    def shard_writer(self, spec: ArraySpec, number: int) -> Iterator[ShardWriter]:
        """Give a writer for a shard. If an append continues the shard, the writer has been given its old rows."""
        old = self.old_arrays.get(spec.path)
        if old is None or number >= len(old.shards):
            with write_shard(self.target, spec.key(number), spec) as writer:
                yield writer
            return
        has_tiles_to_cut = old.tile and not old.ragged_tiles
        reader = TiledReader(self.target, old, None) if has_tiles_to_cut else ArrayReader(self.target, old.as_tiles)
        index = reader.reload(number)
        # An interrupted append may have replaced the committed shard with a longer one, which is no ancestor of ours.
        lineage = (*index.ancestors, index.digest)
        ancestors = lineage[: lineage.index(old.shards[number].digest) + 1]
        with write_shard(self.target, spec.key(number), spec, ancestors) as writer:
            first = number * reader.spec.shard_rows
            for values in reader.runs(first, len(reader)) if isinstance(reader, TiledReader) else reader.slabs(first):
                writer.append(values)
            yield writer

    def receipts(self, expected: list[ExpectedPiece]) -> dict[str, Receipt]:
        """The receipts of the expected pieces that exist, and whose shards exist too, with the recorded sizes."""
        pieces = self.repository.list(PIECES) if expected else {}
        present = [item for item in expected if item.key in pieces]
        shards = self.target.list() if present else {}

        def check(item: ExpectedPiece) -> Receipt | None:
            receipt = read_receipt(self.repository, item.key, pieces[item.key].size)
            if receipt is None:
                return None
            for path, spec in item.arrays.items():
                entry = shards.get(spec.key(item.shard))
                if entry is None or entry.size != receipt.shards[path].size:
                    return None
            return receipt

        found = list(parallel_map(check, present, self.repository.threads))
        return {item.key: receipt for item, receipt in zip(present, found) if receipt is not None}

    def required_receipts(self, expected: list[ExpectedPiece]) -> dict[str, Receipt]:
        """The receipts of tasks that have just run. It is an error if one is missing."""
        found = self.receipts(expected)
        if len(found) < len(expected):
            raise StoreError(
                f"Some of what was just written to {self.repository.url} is not there. With --scheduler, every "
                "worker must see the same storage. Run the same command again to resume."
            )
        return found
