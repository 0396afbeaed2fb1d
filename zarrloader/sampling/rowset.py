"""A set of row numbers, held as one bit a row."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array, spans

_SLAB = 1 << 22


class RowSet:
    """Row ``r`` is bit ``r % 8`` of byte ``r // 8``."""

    def __init__(self, bits: Array) -> None:
        used = len(bits) - int(np.argmax(bits[::-1] != 0)) if bits.any() else 0
        self.bits = bits[:used]
        self._counts: dict[int, Array] = {}

    @classmethod
    def from_mask(cls, mask: Array) -> RowSet:
        return cls(np.packbits(mask, bitorder="little"))

    @classmethod
    def from_ranges(cls, ranges: Iterable[tuple[int, int]]) -> RowSet:
        """From (start, stop) pairs."""
        ranges = list(ranges)
        bits = np.zeros(max((stop for _, stop in ranges), default=0) // 8 + 1, np.uint8)
        for start, stop in ranges:
            head, tail = 0xFF << start % 8 & 0xFF, (1 << stop % 8) - 1
            if start // 8 == stop // 8:
                bits[start // 8] |= head & tail
            else:
                bits[start // 8] |= head
                bits[start // 8 + 1 : stop // 8] = 0xFF
                bits[stop // 8] |= tail
        return cls(bits)

    @cached_property
    def count(self) -> int:
        return int(np.bitwise_count(self.bits).sum(dtype=np.int64))

    @property
    def end(self) -> int:
        """One more than the last row."""
        return 8 * (len(self.bits) - 1) + int(self.bits[-1]).bit_length() if len(self.bits) else 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.bits.tobytes()).hexdigest()

    def mask(self, start: int, stop: int) -> Array:
        bits = self.bits[start // 8 : -(-stop // 8)]
        if not len(bits):
            return np.zeros(stop - start, bool)
        return np.unpackbits(bits, count=stop - start // 8 * 8, bitorder="little")[start % 8 :].view(bool)

    def contains(self, rows: Array) -> Array:
        if not len(self.bits):
            return np.zeros(len(rows), bool)
        held = self.bits.take(rows >> 3, mode="clip") >> (rows & 7).astype(np.uint8)
        return (held & 1).view(bool) & (rows < self.end)

    def slabs(self) -> Iterator[Array]:
        """The rows in ascending order, in bounded portions."""
        for start, stop in spans(0, self.end, _SLAB):
            if len(rows := np.flatnonzero(self.mask(start, stop))):
                yield rows + start

    def rows(self) -> Array:
        return np.flatnonzero(self.mask(0, self.end)).astype(np.int64, copy=False)

    def ranges(self, most: int) -> list[tuple[int, int]] | None:
        """The (start, stop) pairs, or None if there are more than ``most``."""
        edges: list[int] = []
        previous = False
        for start, stop in spans(0, self.end + 1, _SLAB):
            mask = self.mask(start, stop)
            changes = np.flatnonzero(np.diff(mask, prepend=previous))
            if len(edges) + len(changes) > 2 * most:
                return None
            edges += (changes + start).tolist()
            previous = bool(mask[-1])
        return list(zip(edges[::2], edges[1::2]))

    def block_counts(self, block_rows: int) -> Array:
        """How many rows each block holds, up to the last block with any."""
        if block_rows not in self._counts:
            counts = [np.zeros(0, np.int64)]
            for start, stop in spans(0, self.end, max(1, _SLAB // block_rows) * block_rows):
                if block_rows % 8:
                    ones, step = self.mask(start, stop).view(np.uint8), block_rows
                else:
                    ones, step = np.bitwise_count(self.bits[start // 8 : -(-stop // 8)]), block_rows // 8
                counts.append(np.add.reduceat(ones, np.arange(0, len(ones), step), dtype=np.int64))
            self._counts[block_rows] = np.concatenate(counts)
        return self._counts[block_rows]

    def rows_in(self, blocks: Array, block_rows: int) -> Array:
        """The rows of each block in turn."""
        rows = (blocks[:, None] * block_rows + np.arange(min(block_rows, self.end))).reshape(-1)
        if self.block_counts(block_rows)[blocks].sum() == len(rows):
            return rows
        if block_rows % 8 or block_rows > self.end:
            return rows[self.contains(rows)]
        places = (blocks[:, None] * (block_rows // 8) + np.arange(block_rows // 8)).reshape(-1)
        held = self.bits.take(places, mode="clip") * (places < len(self.bits))
        return rows.compress(np.unpackbits(held, bitorder="little").view(bool))

    def overlap(self, other: RowSet) -> int:
        size = min(len(self.bits), len(other.bits))
        return RowSet(self.bits[:size] & other.bits[:size]).count
