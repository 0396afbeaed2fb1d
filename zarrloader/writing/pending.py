"""The new entries of one array, while they wait in pieces for their shards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import Array, DType, offsets_of
from zarrloader.storage import Storage
from zarrloader.writing.coder import Coder
from zarrloader.writing.pieces import Frame, characters, decode_frame


@dataclass(frozen=True)
class StagedFrame:
    key: str
    frame: Frame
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
    coder: Coder | None = None

    @property
    def stop(self) -> int:
        return self.start + sum(map(len, self.parts))

    @property
    def characters(self) -> int:
        return sum(part.frame.characters if isinstance(part, StagedFrame) else characters(part) for part in self.parts)

    def around(self, start: int, stop: int) -> PendingArray:
        """The same array, with only the parts that hold a range."""
        offsets = self.start + offsets_of([len(part) for part in self.parts])
        first = int(np.searchsorted(offsets[1:], start, "right"))
        last = int(np.searchsorted(offsets[1:], stop))
        return replace(self, start=int(offsets[first]), parts=self.parts[first : last + 1])

    def read(self, start: int, stop: int) -> Iterator[Array]:
        """A range of entries as they are stored, a part at a time."""
        near = self.around(start, stop)
        at = near.start
        for part in near.parts:
            values = self._load(part)[max(0, start - at) : stop - at]
            at += len(part)
            yield values if self.coder is None else self.coder.codes_of(values)

    def _load(self, part: StagedFrame | Array) -> Array:
        if not isinstance(part, StagedFrame):
            return part
        with self.storage.open(part.key) as reader:
            data = reader.read(part.frame.offset, part.frame.size)
        values = decode_frame(data, self.dtype, self.shape, self.storage.name(part.key))
        return values + part.shift if part.shift else values
