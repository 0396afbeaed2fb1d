"""Patches of random stores under random options, against NumPy's slices. A failure prints the seed's options."""

import json
import math
import os
from collections import Counter
from itertools import islice, product

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.loader.model import pick
from tests.support import same_bits, small_write

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")
SEEDS = int(os.environ.get("ZARRLOADER_MODEL_SEEDS", 48))
ROWS = 9


@pytest.fixture
def small_tiles(monkeypatch):
    for name, value in {"LEAST_SAMPLE_BYTES": 1, "_SHORT": 2, "_LEAST_VALUES": 1, "_MOST_PADDED_SHARE": 99}.items():
        monkeypatch.setattr(f"zarrloader.store.tiles.{name}", value)
    monkeypatch.setattr("zarrloader.store.tiles._EDGES", ((7,), (4, 5), (2, 3, 4)))


class Volumes:
    """Rows of an image, which may have channels before or after the other axes, and a mask, which has none."""

    def __init__(self, rng, path):
        axes = int(rng.integers(1, 5))
        self.size = rng.integers(1, [20, 9, 6, 4][axes - 1], axes)
        low, high = np.maximum(self.size - 2, 1), 2 * self.size + 4
        varies = pick(rng, [np.zeros(axes, bool), np.arange(axes) == 0, np.ones(axes, bool)])
        self.shapes = np.where(varies, rng.integers(low, high, (ROWS, axes)), rng.integers(low, high))
        self.before, after = pick(rng, [((), ()), ((), (3,)), ((2,), ())])
        dtype = pick(rng, ["int16", "float32", "uint8", "float64"])
        self.images = [rng.integers(1, 200, (*self.before, *shape, *after)).astype(dtype) for shape in self.shapes]
        self.masks = [(rng.random(shape) < pick(rng, [0, 0.02, 0.3])).astype("uint8") for shape in self.shapes]
        joined = list if varies.any() else np.stack
        data = {"image": joined(self.images), "mask": joined(self.masks), "label": np.arange(ROWS) // 7}
        self.repo = small_write(data, path, chunk_bytes=pick(rng, [1, 1, 4096]), codec=pick(rng, ["lz4", "none"]))
        self.repo.split({"train": 0.7, "test": 0.3})
        self.axes = [len(self.before) + axis for axis in range(axes)]
        self.shape = dict(zip(self.axes, self.size.tolist())) if self.before else tuple(self.size.tolist())

    def patch(self, values, origin, before=0):
        for axis, (start, size) in enumerate(zip(origin, self.size), before):
            values = np.pad(values, [(0, size * (each == axis)) for each in range(values.ndim)])
            values = values.take(range(start, start + size), axis)
        return values

    def grid(self, row, overlap):
        steps = [max(1, size - round(size * overlap)) for size in self.size.tolist()]
        lasts = np.maximum(self.shapes[row] - self.size, 0).tolist()
        return list(product(*([*range(0, last, step), last] for last, step in zip(lasts, steps))))

    def checked_keys(self, batch):
        """The row and the origin of each patch."""
        keys = []
        for place in np.flatnonzero(batch["_row"] >= 0):
            row, origin = int(batch["_row"][place]), batch["_origin"][place]
            same_bits(batch["image"][place], self.patch(self.images[row], origin, len(self.before)))
            same_bits(batch["mask"][place], self.patch(self.masks[row], origin))
            assert batch["label"][place] == row // 7
            keys.append((row, tuple(origin.tolist())))
        return keys


def in_ranks_and_runs(make, volumes, rng, epoch):
    """The keys of each step, in one run that is cut short and another that resumes it on another world size."""
    state, steps = None, []
    for most_steps in (pick(rng, [1, 2]), None):
        world_size, batch_size, ranks = pick(rng, [1, 2, 3]), pick(rng, [1, 4, 32]), []
        for rank in range(world_size):
            with make(batch_size, rank=rank, world_size=world_size, last="pad") as loader:
                loader.set_epoch(epoch)
                if state:
                    loader.load_state_dict(json.loads(state))
                ranks.append(list(map(volumes.checked_keys, islice(loader, most_steps))))
                saved = loader.state_dict()
        steps += [sum(step, []) for step in zip(*ranks, strict=True)]
        if saved["epoch"] != epoch:
            break
        state = json.dumps(saved)
    return steps


@pytest.mark.parametrize("seed", range(SEEDS))
def test_patches(seed, tmp_path, request):
    rng = np.random.default_rng([3, seed])
    if seed % 2:
        request.getfixturevalue("small_tiles")
    volumes, split = Volumes(rng, tmp_path / "repo"), pick(rng, ["train", "train", "test"])
    rows = volumes.repo.manifest().rows(split).tolist()
    listed = [(row, tuple(rng.integers(volumes.shapes[row]).tolist())) for row in rng.integers(ROWS, size=40).tolist()]
    table = pd.DataFrame([(row, *at) for row, at in listed], columns=["_row", *(f"axis{n}" for n in volumes.axes)])
    given = {"per_row": pick(rng, [None, 5]), "prefer": pick(rng, [None, {"mask": 1}]), "overlap": pick(rng, [0, 0.3])}
    given = pick(rng, [given, given, {"at": table}])
    options = pick(rng, [{}, {}, {"shuffle": True, "seed": 4}, {"sample_transform": lambda sample, rng: sample}])
    options |= {"patch": zl.Patches(volumes.shape, **given), "return_rows": True, "memory": pick(rng, [None, "50KB"])}
    is_mixed, epoch = rng.random() < 0.25, int(rng.integers(3))
    print(volumes.repo.fields, split, options, f"{is_mixed=}")

    def make(batch_size, **more):
        if is_mixed:
            return zl.mix({"only": volumes.repo.loader(split, **options)}, None, batch_size, **more)
        return volumes.repo.loader(split, batch_size, **options, **more)

    with make(1000) as alone:
        alone.set_epoch(epoch)
        assert len(sampled := np.concatenate(list(alone.sampler)))
        keys = [key for batch in alone for key in volumes.checked_keys(batch)]
    assert sampled.tolist() == [row for row, _ in keys]
    position = 0
    for step in in_ranks_and_runs(make, volumes, rng, epoch):
        assert sorted(step) == sorted(keys[position : (position := position + len(step))])
    assert position == len(keys)

    is_shuffled = options.get("shuffle", split == "train")
    if "at" in given:
        expected = [key for key in listed if key[0] in rows]
        assert (sorted(keys) == sorted(expected)) if is_shuffled else (keys == expected)
    elif not is_shuffled:
        assert keys == [(row, origin) for row in rows for origin in volumes.grid(row, given["overlap"])]
    else:
        tiling = {row: math.prod(-(-volumes.shapes[row] // volumes.size)) for row in rows}
        assert Counter(row for row, _ in keys) == {row: given["per_row"] or tiling[row] for row in rows}
        for row, origin in keys:
            lasts = np.maximum(volumes.shapes[row] - volumes.size, 0)
            assert ((np.array(origin) >= 0) & (origin <= lasts)).all()
            if given["prefer"]:
                check_foreground(volumes.masks[row], volumes.patch(volumes.masks[row], np.array(origin)), lasts)


def check_foreground(mask, patch, last_origins):
    """It is at the centre if any patch within the row can have it there, and else somewhere in the patch."""
    centre = np.array(patch.shape) // 2
    assert patch.any() == mask.any()
    if mask[tuple(map(slice, centre, centre + last_origins + 1))].any():
        assert patch[tuple(centre)]
