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


def split_mix(seed, j):
    z = (seed + (j + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) >> 1


def last_origins(shape, patch):
    return [max(n - p, 0) for n, p in zip(shape, patch)]


def grid(shape, patch, overlap=0):
    """Step 1 of patches-1, for a patch along the leading axes."""
    steps = [max(1, p - round(p * overlap)) for p in patch]
    along = ([min(i * s, e) for i in range(math.ceil(e / s) + 1)] for s, e in zip(steps, last_origins(shape, patch)))
    return list(itertools.product(*along)) if all(shape[: len(patch)]) else []


def random_patches(shapes, patch, lanes, epoch, per_row=None, prefer=()):
    """Each position's row and origin. ``shapes`` go by row. ``prefer`` has each mask's share, tile and rows."""
    rows = [row for row, shape in shapes.items() if all(shape) for _ in range(per_row or len(grid(shape, patch)))]
    values = math.prod(patch) * math.prod(shapes[rows[0]][len(patch) :])
    numbers = spread_2(range(len(rows)), max(1, 32768 // values), 1024, lanes, epoch)
    b = rows[-1].bit_length()
    for number, key in zip(numbers, keys(name("patches-1", name(0, "train", epoch)), len(rows))):
        row = rows[number]
        u = [split_mix(key >> (b + 1) << b | row, j) for j in range(3 + len(patch))]
        last = last_origins(shapes[row], patch)
        origin = [u[3 + a] % (e + 1) for a, e in enumerate(last)]
        sums = itertools.accumulate(share for share, _, _ in prefer)
        for _, tile, masks in [each for each, total in zip(prefer, sums) if total > (u[0] >> 10) / 2**53][:1]:
            if (found := centre(masks[row], tile or masks[row].shape, patch, u)) is not None:
                origin = [min(max(c - p // 2, 0), e) for c, p, e in zip(found, patch, last)]
        yield row, tuple(origin)


def centre(mask, tile, patch, u):
    """Steps 4 and 5."""
    foreground, region = (mask != 0) & (mask == mask), np.zeros(mask.shape, bool)
    sizes = zip(mask.shape, patch, last_origins(mask.shape, patch))
    region[*(slice(p // 2, e + p // 2 + 1) if n > p // 2 else slice(None) for n, p, e in sizes)] = True
    if not foreground.any():
        return None
    if not (foreground & region).any():
        region[...] = True
    corners = list(itertools.product(*(range(0, n, edge) for n, edge in zip(mask.shape, tile))))
    boxes = [tuple(slice(start, start + edge) for start, edge in zip(corner, tile)) for corner in corners]
    sums = list(itertools.accumulate(int(foreground[box].sum() * region[box].sum()) for box in boxes))
    first = next(number for number, total in enumerate(sums) if total > u[1] % sums[-1])
    for number in [*range(first, len(boxes)), *range(first)]:
        if len(places := np.argwhere(foreground[boxes[number]] & region[boxes[number]])):
            return (places[u[2] % len(places)] + corners[number]).tolist()
