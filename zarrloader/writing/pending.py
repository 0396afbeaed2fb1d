"""The new entries of one array, while they wait in pieces for their shards."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import Array, DType, offsets_of
from zarrloader.storage import Storage
from zarrloader.writing.category_coder import CategoryCoder
from zarrloader.writing.pieces import PieceFrame, characters, decode_frame


@dataclass(frozen=True)
class StagedFrame:
    key: str
    frame: PieceFrame
    #: Added to every entry, to turn a piece's offsets into the store's.
    shift: int = 0

    def __len__(self) -> int:
        return self.frame.entries


@dataclass(frozen=True)
class PendingArray:
    """``parts`` are frames, or entries that are at hand. The first of them becomes entry ``start`` of the array."""

    storage: Storage
    start: int
    parts: list[StagedFrame | Array]
    dtype: DType
    shape: tuple[int, ...] = ()
    #: Turns text into codes.
    coder: CategoryCoder | None = None
    #: Whether the parts have single values, so that an entry may span several. The first part then lacks
    #: ``lacking`` values of entry ``start``.
    is_flat: bool = False
    lacking: int = 0

    @property
    def in_entry(self) -> int:
        """What an entry counts for in the parts."""
        return math.prod(self.shape) if self.is_flat else 1

    @property
    def stop(self) -> int:
        return self.start + (self.lacking + sum(map(len, self.parts))) // self.in_entry

    @property
    def characters(self) -> int:
        return sum(part.frame.characters if isinstance(part, StagedFrame) else characters(part) for part in self.parts)

    def around(self, start: int, stop: int) -> PendingArray:
        """The same array, with only the parts that hold a range of entries."""
        return self._around(start * self.in_entry, stop * self.in_entry)

    def _around(self, start: int, stop: int) -> PendingArray:
        offsets = self.start * self.in_entry + self.lacking + offsets_of([len(part) for part in self.parts])
        first = int(np.searchsorted(offsets[1:], start, "right"))
        last = int(np.searchsorted(offsets[1:], stop))
        entry, lacking = divmod(int(offsets[first]), self.in_entry)
        return replace(self, start=entry, lacking=lacking, parts=self.parts[first : last + 1])

    def runs(self, start: int, stop: int) -> Iterator[Array]:
        """A range of what the parts count, a part at a time."""
        near = self._around(start, stop)
        at = near.start * self.in_entry + near.lacking
        for part in near.parts:
            values = self._load(part)[max(0, start - at) : stop - at]
            at += len(part)
            yield values if self.coder is None else self.coder.codes_of(values)

    def read(self, start: int, stop: int) -> Iterator[Array]:
        """A range of entries as they are stored, about a part at a time."""
        runs = self.runs(start * self.in_entry, stop * self.in_entry)
        return _in_entries(runs, self.shape) if self.is_flat else runs

    def _load(self, part: StagedFrame | Array) -> Array:
        if not isinstance(part, StagedFrame):
            return part
        with self.storage.open(part.key) as reader:
            data = reader.read(part.frame.offset, part.frame.size)
        values = decode_frame(data, self.dtype, () if self.is_flat else self.shape, self.storage.name(part.key))
        return values + part.shift if part.shift else values


def _in_entries(runs: Iterator[Array], shape: tuple[int, ...]) -> Iterator[Array]:
    held: list[Array] = []
    for run in runs:
        held.append(run)
        if whole := sum(map(len, held)) // math.prod(shape) * math.prod(shape):
            values = np.concatenate(held) if len(held) > 1 else run
            held = [values[whole:]] if whole < len(values) else []
            yield values[:whole].reshape(-1, *shape)
