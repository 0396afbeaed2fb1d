"""``PendingArray``, which reads the new entries of one array back from the pieces, for the assembly."""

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
    """A frame together with the key of its piece."""

    key: str
    frame: PieceFrame
    #: A number to add to every entry. It turns offsets that count within the piece into offsets in the store.
    shift: int = 0

    def __len__(self) -> int:
        return self.frame.entries


@dataclass(frozen=True)
class PendingArray:
    """The new entries of an array, in ``parts`` that are either frames or arrays in memory.

    The first of them becomes entry ``start`` of the stored array.
    """

    storage: Storage
    start: int
    parts: list[StagedFrame | Array]
    dtype: DType
    shape: tuple[int, ...] = ()
    #: If this is set, the parts hold text, which is turned into category codes as it is read.
    coder: CategoryCoder | None = None
    #: Whether the parts hold flat values and not whole entries, so that one entry may span several parts. ``lacking``
    #: is then the number of values of entry ``start`` that come before the first part.
    is_flat: bool = False
    lacking: int = 0

    @property
    def in_entry(self) -> int:
        """The number of items that one entry takes in the parts."""
        return math.prod(self.shape) if self.is_flat else 1

    @property
    def stop(self) -> int:
        return self.start + (self.lacking + sum(map(len, self.parts))) // self.in_entry

    @property
    def characters(self) -> int:
        return sum(part.frame.characters if isinstance(part, StagedFrame) else characters(part) for part in self.parts)

    def around(self, start: int, stop: int) -> PendingArray:
        """The same array, with only the parts that hold the entries from ``start`` to ``stop``."""
        return self._around(start * self.in_entry, stop * self.in_entry)

    def _around(self, start: int, stop: int) -> PendingArray:
        offsets = self.start * self.in_entry + self.lacking + offsets_of([len(part) for part in self.parts])
        first = int(np.searchsorted(offsets[1:], start, "right"))
        last = int(np.searchsorted(offsets[1:], stop))
        entry, lacking = divmod(int(offsets[first]), self.in_entry)
        return replace(self, start=entry, lacking=lacking, parts=self.parts[first : last + 1])

    def runs(self, start: int, stop: int) -> Iterator[Array]:
        """A range of the parts' items, one part at a time.

        The items are values if ``is_flat``, and otherwise entries.
        """
        near = self._around(start, stop)
        at = near.start * self.in_entry + near.lacking
        for part in near.parts:
            values = self._load(part)[max(0, start - at) : stop - at]
            at += len(part)
            yield values if self.coder is None else self.coder.codes_of(values)

    def read(self, start: int, stop: int) -> Iterator[Array]:
        """A range of entries in their stored shape, about one part at a time."""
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
