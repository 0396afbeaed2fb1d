"""The orders of docs/format.md, followed to the letter in plain Python, for the split "train" and the seed 0."""

import hashlib
import itertools
import json
import math

import numpy as np


def name(*parts):
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]


def keys(seed, count):
    return np.random.PCG64(np.random.SeedSequence(int(seed, 16))).random_raw(count).tolist()


def order(keys):
    return sorted(range(len(keys)), key=lambda i: (keys[i] >> (len(keys) - 1).bit_length(), i))


def listed_blocks(rows, block_rows):
    """Step 1. A block is the list of its rows."""
    return [list(block) for _, block in itertools.groupby(rows, lambda row: row // block_rows)]


def deal(items, seed, hands):
    """Step 2."""
    runs = math.ceil(len(items) / hands)
    all_keys = keys(name(seed, "deal"), runs * hands)
    orders = [order(all_keys[r * hands : (r + 1) * hands]) for r in range(runs)]
    numbers = [[r * hands + orders[r][hand] for r in range(runs)] for hand in range(hands)]
    return [[items[number] for number in hand if number < len(items)] for hand in numbers]


def fill(epoch, blocks, seed, windows, lanes, stride):
    """Steps 2 to 4, which add to the epoch so far."""
    for w, mine in enumerate(deal(blocks, seed, windows)):
        size = sum(map(len, mine))
        *mix, turn = keys(name(seed, "window", w), size + 1)
        lane_of = [(j * stride + turn) % lanes for j in range(len(mine))]
        lined = [row for lane in range(lanes) for j, block in enumerate(mine) if lane_of[j] == lane for row in block]
        window, used = [None] * size, 0
        for lane in range(lanes):
            places = [p for p in range(size) if (len(epoch) + p) % lanes == lane]
            for place, i in zip(places, order(mix[used : used + len(places)])):
                window[place] = lined[used + i]
            used += len(places)
        epoch += window
    return epoch


def spread_1(rows, block_rows, window_blocks, lanes, epoch):
    blocks = listed_blocks(rows, block_rows)
    windows = math.ceil(len(blocks) / window_blocks)
    return fill([], blocks, name("spread-1", 0, "train", epoch), windows, lanes if windows > 1 else 1, stride=1)


def spread_2(rows, block_rows, window_blocks, lanes, epoch, segment_limit=2**19):
    seed, blocks = name("spread-2", 0, "train", epoch), listed_blocks(rows, block_rows)
    stride = next(s for s in itertools.count(618 * lanes // 1000) if math.gcd(s, lanes) == 1)
    most = max(segment_limit, window_blocks)
    length = next(2**power for power in itertools.count() if len(blocks) <= 2**power * most)
    if length == 1:
        windows = math.ceil(len(blocks) / window_blocks)
        return fill([], blocks, seed, windows, lanes if windows > 1 else 1, stride)
    segments = [blocks[first : first + length] for first in range(0, len(blocks), length)]
    out = []
    for g, group in enumerate(deal(segments, seed, math.ceil(len(segments) / window_blocks))):
        its_blocks = [block for segment in group for block in segment]
        fill(out, its_blocks, name(seed, "group", g), length, lanes, stride)
    return out
