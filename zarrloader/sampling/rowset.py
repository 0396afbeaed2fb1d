"""A set of row numbers, held as one bit a row."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array, spans

#: Rows that are unpacked at a time: 4 MB as a mask, and up to 32 MB as numbers.
_SLAB = 1 << 22
_ALL_BITS = 0xFF


class RowSet:
    """Row ``r`` is bit ``r % 8`` of byte ``r // 8``."""

    def __init__(self, bits: Array) -> None:
        # Without trailing zeros, equal sets have equal bytes and so equal digests.
        trailing_zeros = int(np.argmax(bits[::-1] != 0)) if bits.any() else len(bits)
        self.bits = bits[: len(bits) - trailing_zeros]
        self._counts: dict[int, Array] = {}

    @classmethod
    def from_mask(cls, mask: Array) -> RowSet:
        return cls(np.packbits(mask, bitorder="little"))

    @classmethod
    def from_ranges(cls, ranges: Iterable[tuple[int, int]]) -> RowSet:
        """From (start, stop) pairs."""
        ranges = list(ranges)
        end = max((stop for _, stop in ranges), default=0)
        bits = np.zeros(end // 8 + 1, np.uint8)
        for start, stop in ranges:
            first_byte, first_bit = divmod(start, 8)
            last_byte, stop_bit = divmod(stop, 8)
            from_start = (_ALL_BITS << first_bit) & _ALL_BITS
            before_stop = (1 << stop_bit) - 1
            if first_byte == last_byte:
                bits[first_byte] |= from_start & before_stop
            else:
                bits[first_byte] |= from_start
                bits[first_byte + 1 : last_byte] = _ALL_BITS
                bits[last_byte] |= before_stop
        return cls(bits)

    @classmethod
    def union(cls, sets: Iterable[RowSet]) -> RowSet:
        parts = [each.bits for each in sets]
        bits = np.zeros(max(map(len, parts), default=0), np.uint8)
        for part in parts:
            bits[: len(part)] |= part
        return cls(bits)

    @cached_property
    def count(self) -> int:
        return int(np.bitwise_count(self.bits).sum(dtype=np.int64))

    @property
    def end(self) -> int:
        """One more than the last row."""
        if not len(self.bits):
            return 0
        return 8 * (len(self.bits) - 1) + int(self.bits[-1]).bit_length()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.bits.tobytes()).hexdigest()

    def _bytes_of(self, start: int, stop: int) -> Array:
        """The bytes that hold the rows from ``start`` to ``stop``, as far as there are any."""
        return self.bits[start // 8 : (stop + 7) // 8]

    def mask(self, start: int, stop: int) -> Array:
        bits = self._bytes_of(start, stop)
        if not len(bits):
            return np.zeros(stop - start, bool)
        before_start = start % 8
        unpacked = np.unpackbits(bits, count=before_start + stop - start, bitorder="little")
        return unpacked[before_start:].view(bool)

    def contains(self, rows: Array) -> Array:
        if not len(self.bits):
            return np.zeros(len(rows), bool)
        their_bytes = self.bits.take(rows >> 3, mode="clip")
        their_bits = (their_bytes >> (rows & 7).astype(np.uint8)) & 1
        return their_bits.view(bool) & (rows < self.end)  # a row past the end was clipped to the last byte

    def slabs(self) -> Iterator[Array]:
        """The rows in ascending order, in bounded portions."""
        for start, stop in spans(0, self.end, _SLAB):
            rows = np.flatnonzero(self.mask(start, stop))
            if len(rows):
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
            blocks_at_once = max(1, _SLAB // block_rows)
            for start, stop in spans(0, self.end, blocks_at_once * block_rows):
                counts.append(self._count_blocks(start, stop, block_rows))
            self._counts[block_rows] = np.concatenate(counts)
        return self._counts[block_rows]

    def _count_blocks(self, start: int, stop: int, block_rows: int) -> Array:
        if block_rows % 8 == 0:  # blocks are whole bytes, which need no unpacking
            ones = np.bitwise_count(self._bytes_of(start, stop))
            step = block_rows // 8
        else:
            ones = self.mask(start, stop).view(np.uint8)
            step = block_rows
        return np.add.reduceat(ones, np.arange(0, len(ones), step), dtype=np.int64)

    def rows_in(self, blocks: Array, block_rows: int) -> Array:
        """The rows of each block in turn."""
        within_block = np.arange(min(block_rows, self.end))
        rows = (blocks[:, None] * block_rows + within_block).reshape(-1)
        all_are_members = self.block_counts(block_rows)[blocks].sum() == len(rows)
        if all_are_members:
            return rows
        if block_rows % 8 or block_rows > self.end:
            return rows[self.contains(rows)]
        # Blocks are whole bytes, and fetching those is faster than asking for each row.
        block_bytes = block_rows // 8
        places = (blocks[:, None] * block_bytes + np.arange(block_bytes)).reshape(-1)
        held = self.bits.take(places, mode="clip")
        held[places >= len(self.bits)] = 0
        return rows.compress(np.unpackbits(held, bitorder="little").view(bool))

    def overlap(self, other: RowSet) -> int:
        size = min(len(self.bits), len(other.bits))
        return RowSet(self.bits[:size] & other.bits[:size]).count
