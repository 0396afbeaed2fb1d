"""Boxes that are cut from tiles, by both kernels, against NumPy's slices."""

import numpy as np
import pytest

from tests.kernel.plans import CODECS, UNTOUCHED, stored_chunk
from zarrloader.kernel import compiled, plain
from zarrloader.kernel.plan import BoxTable, ChunkEncoding, Job, KernelThreads, Placement, Status
from zarrloader.store.boxes import RowBoxes, TileGrids, in_chunks, tile_grids

#: An array's shape and its tile. Some tiles are longer than the kernel decodes or reads at a time.
SHAPES = [
    ((50,), (8,)),
    ((9, 700), (4, 300)),
    ((40, 30, 70), (16, 16, 32)),
    ((40, 33, 3), (8, 8, 3)),
    ((3, 5, 6, 7, 4), (1, 2, 3, 4, 4)),
    ((300, 1000), (300, 1000)),
]


def random_job(seed):
    """A job, and the bytes that its targets must have afterwards."""
    rng = np.random.default_rng(seed)
    shape, tile = SHAPES[seed % len(SHAPES)]
    values = rng.integers(-100, 100, shape).astype(rng.choice(["u1", "i2", "f4", "c16"]))
    codec, grid = CODECS[rng.integers(len(CODECS))], tile_grids(np.array(shape), tile)
    padded = np.pad(values, [(0, more) for more in grid * tile - shape])
    chunks = [
        stored_chunk(np.ascontiguousarray(padded[*map(slice, at * np.array(tile), (at + 1) * np.array(tile))]), codec)
        for at in map(np.array, np.ndindex(*grid))
    ]

    count = rng.integers(1, 6)
    starts = rng.integers(0, shape, (count, len(shape))) * rng.integers(0, 2, (count, len(shape)))
    sizes = np.where(rng.random(starts.shape) < 0.4, shape - starts, rng.integers(1, shape - starts + 1))
    target_shapes = sizes + rng.integers(0, 2, sizes.shape)
    expected = [np.full(room.prod() * values.itemsize, UNTOUCHED, np.uint8) for room in target_shapes]
    targets = tuple(target.copy() for target in expected)
    for target, start, size, room in zip(expected, starts, sizes, target_shapes):
        target.view(values.dtype).reshape(room)[*map(slice, size)] = values[*map(slice, start, start + size)]

    boxes = RowBoxes(starts, sizes, target_shapes, np.cumsum(target_shapes.prod(axis=1)) - target_shapes.prod(axis=1))
    ranges = in_chunks(boxes, TileGrids(tile, np.full(count, 5), np.tile(grid, (count, 1))), values.itemsize)
    table = [[n, 0, len(chunks[n]), int.from_bytes(chunks[n][-4:], "little"), n + 5] for n in set(ranges.starts - 5)]
    encoding = ChunkEncoding(int(np.prod(tile)) * values.itemsize, 1, checksummed=True, compressed=codec.compresses)
    return Job(chunks, np.array(table), encoding, Placement(ranges, targets)), expected


@pytest.mark.parametrize("kernel", [compiled, plain], ids=["compiled", "numpy"])
def test_boxes_have_the_values_of_their_slices(kernel):
    for seed in range(90):
        job, expected = random_job(seed)
        assert not kernel.run([job], KernelThreads(2)).statuses[0].any(), seed
        assert list(map(bytes, job.placement.targets)) == list(map(bytes, expected)), seed


def test_wrong_boxes_write_nothing_outside_their_targets():
    wild, verdicts = [-(2**63), -1, 0, 1, 2**31, 2**48, 2**62, 2**63 - 1], set()
    for seed in range(24):
        rng, (job, _) = np.random.default_rng(seed), random_job(seed)
        guarded = [np.full(len(target) + 256, UNTOUCHED, np.uint8) for target in job.placement.targets]
        job = job._replace(placement=job.placement._replace(targets=tuple(memory[128:-128] for memory in guarded)))
        ranges = job.placement.ranges
        for array in [ranges.starts, ranges.places, *[ranges.boxes.lines.reshape(-1)] * 12]:
            at = rng.integers(len(array))
            before, array[at] = array[at], rng.choice([*wild, array[at] + 1, array[at] - 1])
            verdicts.update(compiled.run([job], KernelThreads(1)).statuses[0])
            array[at] = before
        assert all((memory[:128] == UNTOUCHED).all() and (memory[-128:] == UNTOUCHED).all() for memory in guarded)
    assert verdicts == {Status.DONE, Status.OUT_OF_BOUNDS}


def test_a_tile_that_is_not_a_chunk_is_refused():
    job, _ = random_job(2)
    tile, lines = job.placement.ranges.boxes
    for wrong in (tile + 1, tile * 0, -tile, tile[:0]):
        ranges = job.placement.ranges._replace(boxes=BoxTable(wrong, lines))
        with pytest.raises(ValueError, match="not a chunk"):
            compiled.run([job._replace(placement=job.placement._replace(ranges=ranges))], KernelThreads(1))
