"""Randomness that is the same on every machine and in every NumPy release.

NumPy promises a stable stream for ``SeedSequence`` and ``PCG64.random_raw`` only, so everything
else is derived from those with integer arithmetic.
"""

from __future__ import annotations

import hashlib
import json

import numpy as np

from zarrloader.arrays import Array


def derive(*parts: int | str) -> str:
    """A seed of 32 hexadecimal digits for one purpose."""
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]


def raw_keys(seed: str, count: int) -> Array:
    return np.random.PCG64(np.random.SeedSequence(int(seed, 16))).random_raw(count)


def sort_order(keys: Array) -> Array:
    """Positions along the last axis in the order of their keys, which are overwritten.

    Each key's low bits are replaced by its position. That breaks ties, and lets a plain sort,
    which is much faster than an argsort, carry the positions along.
    """
    count = keys.shape[-1]
    low = np.uint64((1 << max(count - 1, 0).bit_length()) - 1)
    keys &= ~low
    keys |= np.arange(count, dtype=np.uint64)
    if keys.ndim == 1 and 512 < count < 1 << 16:
        # The same result, four times as fast where NumPy's AVX-512 sort is slow (AMD Zen 4): a radix sort
        # of the top bits leaves Timsort almost nothing to do.
        keys = keys.take((keys >> np.uint64(48)).astype(np.uint16).argsort(kind="stable"))
        keys.sort(kind="stable")
    else:
        keys.sort(axis=-1)
    keys &= low
    return keys.view(np.int64)


def permutation(seed: str, count: int) -> Array:
    return sort_order(raw_keys(seed, count))


def scatter(seed: str, items: Array, sizes: Array | int, streams: Array | int = 0) -> Array:
    """Where each item lands in a permutation of ``range(size)``, without building the permutation.

    A Feistel network permutes the next power of two, and results outside the range go round again.
    Items with different ``streams`` get unrelated permutations.
    """
    keys = raw_keys(seed, 8)
    limit = np.broadcast_to(sizes, items.shape).astype(np.uint64)
    salt = np.broadcast_to(streams, items.shape).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.maximum(np.frexp((limit - np.uint64(1)).astype(np.float64))[1], 6).astype(np.uint64)
    out = items.astype(np.uint64)
    for start in range(0, len(out), 1 << 14):  # small enough to stay in the processor's cache
        todo = np.arange(start, min(len(out), start + (1 << 14)))
        while len(todo):
            landed = _feistel(keys, out[todo], bits[todo], salt[todo])
            out[todo] = landed
            todo = todo[landed >= limit[todo]]
    return out.view(np.int64)


def _feistel(keys: Array, values: Array, bits: Array, salt: Array) -> Array:
    low_bits = bits >> np.uint64(1)
    high = values >> low_bits
    halves = [high, values - (high << low_bits)]
    shifts = [np.uint64(64) - (bits - low_bits), np.uint64(64) - low_bits]
    for turn, key in enumerate(keys):
        mixed = halves[1 - turn % 2] + salt
        mixed ^= key
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> np.uint64(31)
        mixed *= np.uint64(0x94D049BB133111EB)
        mixed >>= shifts[turn % 2]
        halves[turn % 2] ^= mixed
    return (halves[0] << low_bits) | halves[1]
