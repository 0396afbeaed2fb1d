"""The classes in each batch across an epoch, under three orders."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.manifest.labels import Labels
from zarrloader.manifest.manifest import Manifest
from zarrloader.manifest.summary import sampled_scores
from zarrloader.sampling.keys import derive, scatter
from zarrloader.sampling.mixing import mixing_score
from zarrloader.sampling.order import EachBlockOnce

SHOWN_BATCHES = 120
_SCORED_BATCHES = 2000
_MOST_WINDOWS = 12


class Strip(NamedTuple):
    name: str
    #: One row for each batch shown: its class codes, sorted.
    batches: Array
    score: float


def strips(manifest: Manifest, split: str, labels: Labels, batch_size: int) -> list[Strip]:
    members, epoch = manifest._members(split), manifest._epoch(split, 0)
    total, sizes = members.count, labels.sizes(members)
    batch_size = min(batch_size, total)
    visits = EachBlockOnce(members, 64)
    firsts = offsets_of(visits.counts)

    def in_store_order(positions: Array) -> Array:
        blocks, inverse = np.unique(np.searchsorted(firsts, positions, side="right") - 1, return_inverse=True)
        return visits.rows(blocks)[offsets_of(visits.counts[blocks])[inverse] + positions - firsts[blocks][inverse]]

    def spaced(count: int, most: int) -> Array:
        """The positions of evenly spaced batches among ``count`` rows."""
        numbers = np.linspace(0, count // batch_size - 1, min(most, count // batch_size)).astype(np.int64)
        return numbers[:, None] * batch_size + np.arange(batch_size)

    def strip(name: str, codes: Array, score: float | None = None) -> Strip:
        shown = codes[np.linspace(0, len(codes) - 1, min(SHOWN_BATCHES, len(codes))).astype(np.int64)]
        measured = mixing_score([codes.reshape(-1)], sizes, batch_size) if score is None else score
        return Strip(name, np.sort(shown, axis=1), measured)

    def codes_at(positions: Array) -> Array:
        return np.stack([labels.codes[in_store_order(batch)] for batch in positions])

    positions = spaced(total, _SCORED_BATCHES)
    shuffled = scatter(derive("report"), positions.reshape(-1), total).reshape(positions.shape)
    numbers = np.unique(np.linspace(0, epoch.windows - 1, _MOST_WINDOWS).astype(np.int64))
    ours = np.concatenate([labels.codes[epoch.window(int(number))] for number in numbers])
    ours = np.resize(ours, max(len(ours), batch_size))
    return [
        strip("Store order", codes_at(positions)),
        strip(
            "zarrloader's order",
            ours[spaced(len(ours), SHOWN_BATCHES)],
            sampled_scores(epoch, labels, sizes, [batch_size])[0],
        ),
        strip("A true shuffle", codes_at(shuffled)),
    ]
