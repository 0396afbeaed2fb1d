"""Samples that are cut into tiles although they are small."""

import numpy as np

from zarrloader.store import tiles
from zarrloader.writing import ragged_tiles


def use_small_tiles(setattr=setattr):
    """Samples of 1 KB or more get tiles of at most a few hundred values."""
    setattr(tiles, "LEAST_SAMPLE_BYTES", 1024)
    setattr(tiles, "_SHORT", 4)
    setattr(tiles, "_EDGES", ((128,), (8, 16), (4, 4, 8)))
    setattr(tiles, "_LEAST_VALUES", 32)
    setattr(ragged_tiles, "_MOST_VALUES_IN_SMALL_ENTRY", 16)


def volume(row, shape, dtype):
    """Mostly values that name their row and place, with a corner of zeros."""
    values = (np.arange(np.prod(shape)).reshape(shape) % 97 + 100 * row + 1).astype(dtype)
    values[..., :6, :9] = 0
    return values


def volumes(start, stop):
    """``mask`` is too small beside ``image`` to be written in the first pass. Every seventh ``scan`` is empty."""
    rows = range(start, stop)
    return {
        "image": np.stack([volume(row, (4, 9, 11, 13), "f4") for row in rows]),
        "mask": np.stack([volume(row, (9, 11, 13), "i8") % 3 for row in rows]).astype("u1"),
        "scan": [volume(row, (row % 7 and 9 + row % 5, 10 + row % 3, 17), "i2") for row in rows],
        "video": [volume(row, (5 + row % 6, 12, 15), "f4") for row in rows],
        "number": np.array(rows),
    }


def write_volumes(folder, start, stop):
    """A file for each row."""
    folder.mkdir(parents=True)
    for row in range(start, stop):
        np.savez(folder / f"case_{row}.npz", **{name: rows[0] for name, rows in volumes(row, row + 1).items()})
