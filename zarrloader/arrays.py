"""Array types and small array operations that every layer shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
#: The shape of a sample. An axis whose size differs from sample to sample is None.
Shape = tuple[Any, ...]
#: Where part of an array lies in it.
Box = tuple[slice, ...]

#: Text is held as ``str`` objects, with None for a missing value.
TEXT: DType = np.dtype(object)
#: What a short ``str`` object takes, for estimates of memory.
TEXT_BYTES = 64


def as_bytes(array: Array) -> Array:
    """The array's bytes, flat. A view when the array is C-contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def aligned(size: int, alignment: int) -> Array:
    """Uninitialised bytes whose address is a multiple of ``alignment``."""
    raw = np.empty(size + alignment, np.uint8)
    skip = -raw.ctypes.data % alignment
    return raw[skip : skip + size]


def as_bits(array: Array) -> Array:
    """A view that compares and adds bit for bit, so that -0.0 and NaN payloads survive."""
    size = array.dtype.itemsize
    return array.view(f"u{size}") if size <= 8 else array


def nonzero_bits(array: Array) -> Array:
    if array.dtype.itemsize > 8:
        return (as_bits(array.real) != 0) | (as_bits(array.imag) != 0)
    return as_bits(array) != 0


def object_array(items: Sequence[Any]) -> Array:
    """An array of objects with one axis, even if the items are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """One shape for shapes with the same number of axes. It has None along each axis where they differ."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*set(shapes), strict=True))


def fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(wanted in (None, size) for size, wanted in zip(shape, pattern))


def text_array(values: Sequence[str | None]) -> Array:
    out = np.empty(len(values), TEXT)
    out[:] = values
    return out


def offsets_of(counts: Array | Sequence[int]) -> Array:
    """0 followed by the running total."""
    out = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=out[1:])
    return out


def expand_ranges(starts: Array, counts: Array) -> Array:
    """``arange(start, start + count)`` for each pair, concatenated."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def distinct(values: Array) -> Array:
    """Sorted distinct integers. Several times faster than ``np.unique``, which hashes."""
    if len(values) > 1024 and values.min() >= 0 and (top := int(values.max())) < 32 * len(values):
        seen = np.zeros(top + 1, bool)
        seen[values] = True
        return np.flatnonzero(seen)
    ordered = np.sort(values)
    keep = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=keep[1:])
    return ordered[keep]


def rank_within(keys: Array) -> Array:
    """For each item, how many earlier items have the same key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.repeat(firsts, np.diff(firsts, append=len(keys)))
    return ranks


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range at the multiples of ``step``."""
    while start < stop:
        end = min(stop, (start // step + 1) * step)
        yield start, end
        start = end


def whole_box(shape: Iterable[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def lengths_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def power_of_two(most: float) -> int:
    """The largest power of two up to ``most``, and at least 1."""
    return 1 << max(1, int(most)).bit_length() - 1


def are_exactly_equal(first: Array, second: Array) -> bool:
    """Compare two arrays without any tolerance, but count NaN as equal to NaN, and NaT to NaT."""
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fcmM" and second.dtype.kind in "fcmM")


def is_long_integer(dtype: DType) -> bool:
    """Whether float64 would round some values of this type. Times count as integers."""
    return dtype.kind in "iumM" and dtype.itemsize == 8


def deviations(values: Array, base: Array) -> Array:
    """``values - base`` as float64, for 64-bit integers or times, which are not rounded before they are subtracted."""
    numbers = values.view(np.int64) if values.dtype.kind in "mM" else values
    # Float64 holds each half of a value exactly.
    upper = np.floor(base / 2**32)
    return ((numbers >> 32) - upper) * 2**32 + ((numbers & 0xFFFFFFFF) - (base - upper * 2**32))
