"""What every loader promises, whichever rows it gives."""

import itertools
import json

import numpy as np


def keys_of(batch):
    """Each sample's row, and in a mix its source first. Padding is left out."""
    keys = zip(batch["_source"].tolist(), batch["_row"].tolist()) if "_source" in batch else batch["_row"].tolist()
    return list(itertools.compress(keys, batch["_row"] >= 0))


def epoch_of(loader):
    return [key for batch in loader for key in keys_of(batch)]


def steps_of(loaders):
    """The samples of each step, over all ranks."""
    lengths = {len(loader) for loader in loaders}
    assert len(lengths) == 1
    return [sorted(key for batch in step for key in keys_of(batch)) for step in zip(*loaders, strict=True)]


def check_ranks_and_resume(make, worlds, batch_size, stop):
    """``make(batch_size, rank, world_size)`` gives a loader. Returns the samples of its first two epochs, in order."""
    alone = make(batch_size, 0, 1)
    planned = np.concatenate(list(alone.sampler))
    first, second = epoch_of(alone), epoch_of(alone)
    assert planned[planned >= 0].tolist() == [key[1] if isinstance(key, tuple) else key for key in first]
    assert epoch_of(make(batch_size + 3, 0, 1)) == first

    before, after = ([make(batch_size, rank, world) for rank in range(world)] for world in worlds)
    stop = min(stop, len(before[0]))
    steps = [list(itertools.islice(loader, stop)) for loader in before]
    seen = [key for batches in steps for batch in batches for key in keys_of(batch)]
    assert sorted(seen) == sorted(first[: len(seen)])

    (state,) = {json.dumps(loader.state_dict()) for loader in before}
    assert len(state) < 1000 * len(json.loads(state).get("sources", "1"))
    for loader in after:
        loader.load_state_dict(json.loads(state))
    for expected in (first[len(seen) :], second):
        found = steps_of(after)
        edges = [0, *itertools.accumulate(map(len, found))]
        assert found == [sorted(expected[low:high]) for low, high in itertools.pairwise(edges)]
        assert edges[-1] == len(expected)
    assert len(found) == len(after[0])
    return first, second
