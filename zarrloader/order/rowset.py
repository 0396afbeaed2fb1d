"""A set of row numbers that takes one bit for each row. The members of a split are kept as one."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array, spans

#: This many rows are unpacked at a time, which takes 4 MB as a mask and up to 32 MB as numbers.
_SLAB = 1 << 22
#: This many bytes or blocks are counted at a time, which is few enough to stay in the processor's cache.
_COUNTED_BYTES = 1 << 22
_COUNTED_BLOCKS = 1 << 19
#: Up to this many columns, adding them one by one is faster than NumPy's sum along rows.
_FEW_COLUMNS = 8
_ALL_BITS = 0xFF


class RowSet:
    """An immutable set of row numbers. Row ``r`` is bit ``r % 8`` of byte ``r // 8``."""

    def __init__(self, bits: Array) -> None:
        # Without trailing zeros, equal sets have equal bytes and so equal digests.
        self.bits = _without_trailing_zeros(bits)

    @classmethod
    def from_mask(cls, mask: Array) -> RowSet:
        return cls(np.packbits(mask, bitorder="little"))

    @classmethod
    def from_rows(cls, rows: Array) -> RowSet:
        bits = np.zeros(int(rows.max(initial=0)) // 8 + 1, np.uint8)
        np.bitwise_or.at(bits, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        return cls(bits)

    @classmethod
    def from_ranges(cls, ranges: Iterable[tuple[int, int]]) -> RowSet:
        """The set of the rows in some (start, stop) pairs."""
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
        slabs = spans(0, len(self.bits), _COUNTED_BYTES)
        return sum(int(np.bitwise_count(self.bits[start:stop]).sum()) for start, stop in slabs)

    @property
    def end(self) -> int:
        """One more than the last row."""
        if not len(self.bits):
            return 0
        return 8 * (len(self.bits) - 1) + int(self.bits[-1]).bit_length()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.bits).data).hexdigest()

    def _bytes_of(self, start: int, stop: int) -> Array:
        """The bytes that hold the rows from ``start`` to ``stop``, as far as there are any."""
        return self.bits[start // 8 : (stop + 7) // 8]

    def mask(self, start: int, stop: int) -> Array:
        """A boolean for each row from ``start`` to ``stop``, which says whether the set has that row."""
        bits = self._bytes_of(start, stop)
        if not len(bits):
            return np.zeros(stop - start, bool)
        before_start = start % 8
        unpacked = np.unpackbits(bits, count=before_start + stop - start, bitorder="little")
        return unpacked[before_start:].view(bool)

    def from_row(self, first: int) -> RowSet:
        """The set without its rows before ``first``."""
        if first == 0:
            return self
        bits = self.bits.copy()
        bits[: first // 8] = 0
        bits[first // 8 : first // 8 + 1] &= (_ALL_BITS << first % 8) & _ALL_BITS
        return RowSet(bits)

    def without(self, other: RowSet) -> RowSet:
        if not len(other.bits):
            return self
        bits = self.bits.copy()
        bits[: len(other.bits)] &= ~other.bits[: len(bits)]
        return RowSet(bits)

    def intersection(self, other: RowSet) -> RowSet:
        return RowSet(self.bits[: len(other.bits)] & other.bits[: len(self.bits)])

    def contains(self, rows: Array) -> Array:
        if not len(self.bits):
            return np.zeros(len(rows), bool)
        their_bytes = self.bits.take(rows >> 3, mode="clip")
        their_bits = (their_bytes >> (rows & 7).astype(np.uint8)) & 1
        return their_bits.view(bool) & (rows < self.end)  # a row past the end was clipped to the last byte

    def slabs(self) -> Iterator[Array]:
        """Yield the row numbers in ascending order, in arrays of bounded size."""
        for start, stop in spans(0, self.end, _SLAB):
            rows = np.flatnonzero(self.mask(start, stop))
            if len(rows):
                yield rows + start

    def rows(self) -> Array:
        return np.flatnonzero(self.mask(0, self.end)).astype(np.int64, copy=False)

    def ranges(self, most: int) -> list[tuple[int, int]] | None:
        """The set as (start, stop) pairs, or None if that would take more than ``most`` pairs."""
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

    def counted_slabs(self, block_rows: int, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """Count the set's rows in each of the blocks from ``start`` to ``stop``, some blocks at a time.

        Yields the number of a portion's first block and the portion's counts, which are unsigned and may be narrow.
        """
        # Blocks that are not whole bytes are counted unpacked.
        packed = block_rows % 8 == 0
        width = block_rows // 8 if packed else block_rows
        blocks_at_once = max(1, min(_COUNTED_BLOCKS, _COUNTED_BYTES // width))
        for first, end in spans(start, stop, blocks_at_once):
            if packed:
                held = _padded(self.bits[first * width : end * width], (end - first) * width)
            else:
                held = self.mask(first * block_rows, end * block_rows).view(np.uint8)
            yield first, held if block_rows == 1 else _ones_by_row(held.reshape(-1, width))

    def block_counts(self, block_rows: int) -> Array:
        """How many rows each block holds, up to the last block with any. This takes memory for each block."""
        slabs = self.counted_slabs(block_rows, 0, -(-self.end // block_rows))
        return np.concatenate([np.zeros(0, np.int64), *(counts for _, counts in slabs)], dtype=np.int64)

    def counts_in(self, blocks: Array, block_rows: int) -> Array:
        """How many rows each of these blocks holds."""
        counts = np.empty(len(blocks), np.int64)
        packed = self._has_whole_bytes(block_rows)
        bytes_for_each = block_rows // 8 if packed else block_rows * blocks.itemsize
        for start, stop in spans(0, len(blocks), max(1, _COUNTED_BYTES // bytes_for_each)):
            if packed:
                held = self._bytes_of_blocks(blocks[start:stop], block_rows)
            else:
                held = self.contains(whole_blocks(blocks[start:stop], block_rows)).view(np.uint8)
            counts[start:stop] = _ones_by_row(held.reshape(stop - start, -1))
        return counts

    def rows_in(self, blocks: Array, block_rows: int) -> Array:
        """The set's rows in these blocks, one block after the other."""
        if not self._has_whole_bytes(block_rows):
            rows = (blocks[:, None] * block_rows + np.arange(min(block_rows, self.end))).reshape(-1)
            return rows[self.contains(rows)]
        # Fetching whole bytes is faster than asking for each row.
        held = np.unpackbits(self._bytes_of_blocks(blocks, block_rows), bitorder="little")
        return whole_blocks(blocks, block_rows).compress(held.view(bool))

    def _has_whole_bytes(self, block_rows: int) -> bool:
        """Whether blocks are whole bytes, and the bits fill at least one."""
        return block_rows % 8 == 0 and block_rows <= self.end

    def _bytes_of_blocks(self, blocks: Array, block_rows: int) -> Array:
        """The bits of these blocks, as a table with one line of bytes for each block."""
        width = block_rows // 8
        complete = len(self.bits) // width
        held = self.bits[: complete * width].reshape(complete, width).take(blocks, axis=0, mode="clip")
        if blocks.max(initial=0) >= complete:
            held[blocks == complete] = _padded(self.bits[complete * width :], width)
            held[blocks > complete] = 0
        return held

    def overlap(self, other: RowSet) -> int:
        """How many rows are in both sets."""
        return self.intersection(other).count


def whole_blocks(blocks: Array, block_rows: int) -> Array:
    """Every row of each block in turn."""
    return (blocks[:, None] * block_rows + np.arange(block_rows)).reshape(-1)


def _without_trailing_zeros(bits: Array) -> Array:
    for stop in range(len(bits), 0, -_COUNTED_BYTES):
        slab = bits[max(0, stop - _COUNTED_BYTES) : stop]
        if slab.any():
            trailing_zeros = int(np.argmax(slab[::-1] != 0))
            return bits[: stop - trailing_zeros]
    return bits[:0]


def _padded(held: Array, size: int) -> Array:
    if len(held) == size:
        return held
    return np.concatenate([held, np.zeros(size - len(held), np.uint8)])


def _ones_by_row(held: Array) -> Array:
    """How many bits are set in each line of a table of bytes."""
    word_bytes = math.gcd(held.shape[1], 8)
    ones = np.bitwise_count(held.view(f"u{word_bytes}"))
    columns = ones.shape[1]
    if columns == 1:
        return ones[:, 0]
    if columns > _FEW_COLUMNS:
        return ones.sum(axis=1, dtype=np.uint32)
    total = ones[:, 0].astype(np.uint16)
    for column in range(1, columns):
        total += ones[:, column]
    return total
