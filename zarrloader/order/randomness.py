"""Seeds, random keys and permutations that are the same on every machine and in every NumPy release.

NumPy promises a stable stream only for ``SeedSequence`` and ``PCG64.random_raw``, so this module derives everything
else from those with integer arithmetic. All orders and all draws of splits take their randomness from here.
"""

from __future__ import annotations

import hashlib
import json

import numpy as np

from zarrloader.arrays import Array, spans

#: For arrays with a length between these two, a radix pass before the sort saves time. See `_sort`.
_RADIX_ABOVE = 512
_RADIX_BELOW = 1 << 16
#: NumPy's stable sort is a radix sort for integers of up to this width.
_RADIX_BITS = 16
#: `scatter` works on this many items at a time, which is few enough to stay in the processor's cache.
_SCATTER_STEP = 1 << 14

# The numbers below decide the results, so they never change.
_FEISTEL_ROUNDS = 8
#: A Feistel network over fewer bits permutes unevenly.
_FEISTEL_LEAST_BITS = 6
#: The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_MIX_SHIFT = np.uint64(31)


def derive(*parts: int | str) -> str:
    """Hash some numbers and texts into a seed of 32 hexadecimal digits. Different parts give unrelated seeds."""
    text = json.dumps(parts, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def raw_keys(seed: str, count: int, skipped: int = 0) -> Array:
    """``count`` random 64-bit integers from the seed's stream, after skipping the first ``skipped``."""
    generator = np.random.PCG64(np.random.SeedSequence(int(seed, 16)))
    return (generator.advance(skipped) if skipped else generator).random_raw(count)


def sort_order(keys: Array) -> Array:
    """Positions along the last axis in the order of their keys, which are overwritten.

    Each key's low bits are replaced by its position. That breaks ties, and lets a plain sort,
    which is much faster than an argsort, carry the positions along.
    """
    count = keys.shape[-1]
    position_bits = max(count - 1, 0).bit_length()
    position_mask = np.uint64((1 << position_bits) - 1)
    keys &= ~position_mask
    keys |= np.arange(count, dtype=np.uint64)
    keys = _sort(keys)
    keys &= position_mask
    return keys.view(np.int64)


def _sort(keys: Array) -> Array:
    """Sort along the last axis, perhaps in place."""
    if keys.ndim == 1 and _RADIX_ABOVE < len(keys) < _RADIX_BELOW:
        # The same result, four times as fast where NumPy's AVX-512 sort is slow (AMD Zen 4): a radix sort
        # of the top bits leaves Timsort almost nothing to do.
        top_bits = (keys >> np.uint64(64 - _RADIX_BITS)).astype(np.uint16)
        keys = keys.take(top_bits.argsort(kind="stable"))
        keys.sort(kind="stable")
    else:
        keys.sort(axis=-1)
    return keys


def permutation(seed: str, count: int) -> Array:
    return sort_order(raw_keys(seed, count))


def scatter(seed: str, items: Array, sizes: Array | int, streams: Array | int = 0) -> Array:
    """Where each item lands in a permutation of ``range(size)``, without building the permutation.

    A Feistel network permutes the next power of two, and results outside the range go round again.
    Items with different ``streams`` get unrelated permutations.
    """
    keys = raw_keys(seed, _FEISTEL_ROUNDS)
    limit = np.broadcast_to(sizes, items.shape).astype(np.uint64)
    salt = np.broadcast_to(streams, items.shape).astype(np.uint64) * _GOLDEN_GAMMA
    largest = (limit - np.uint64(1)).astype(np.float64)
    _, bit_lengths = np.frexp(largest)
    bits = np.maximum(bit_lengths, _FEISTEL_LEAST_BITS).astype(np.uint64)
    out = items.astype(np.uint64)
    for start, stop in spans(0, len(out), _SCATTER_STEP):
        todo = np.arange(start, stop)
        while len(todo):
            landed = _feistel(keys, out[todo], bits[todo], salt[todo])
            out[todo] = landed
            todo = todo[landed >= limit[todo]]
    return out.view(np.int64)


def split_mix(seeds: Array, number: int) -> Array:
    """For each seed, the top 63 bits of SplitMix64's output with this number, counted from 0."""
    values = seeds.astype(np.uint64) + np.uint64((number + 1) * int(_GOLDEN_GAMMA) % 2**64)
    values = (values ^ values >> np.uint64(30)) * _FIRST_MULTIPLIER
    values = (values ^ values >> np.uint64(27)) * _SECOND_MULTIPLIER
    return ((values ^ values >> _MIX_SHIFT) >> np.uint64(1)).view(np.int64)


def _feistel(keys: Array, values: Array, bits: Array, salt: Array) -> Array:
    """Permute values of ``bits`` bits. Each round changes one half by a hash of the other."""
    low_bits = bits >> np.uint64(1)
    high_bits = bits - low_bits
    high = values >> low_bits
    low = values - (high << low_bits)
    # A half takes the top bits of the hash, which are its best.
    high_shift = np.uint64(64) - high_bits
    low_shift = np.uint64(64) - low_bits
    for high_key, low_key in zip(keys[::2], keys[1::2]):
        high ^= _hash(low + salt, high_key, high_shift)
        low ^= _hash(high + salt, low_key, low_shift)
    return (high << low_bits) | low


def _hash(values: Array, key: np.uint64, shift: Array) -> Array:
    """Mix the bits of ``values`` with a key, in place, and keep the top bits."""
    values ^= key
    values *= _FIRST_MULTIPLIER
    values ^= values >> _MIX_SHIFT
    values *= _SECOND_MULTIPLIER
    values >>= shift
    return values
