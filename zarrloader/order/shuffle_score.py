"""The mixing score: how far batches' class shares stray, relative to a true shuffle."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from zarrloader.arrays import Array

#: A score above this gets a recommendation.
POOR = 1.25


def shuffled_distance(sizes: Array, batch_size: int) -> float:
    """The expected total-variation distance of a batch drawn without replacement.

    This is the hypergeometric distribution's mean absolute deviation, in closed form.
    """
    from scipy.special import gammaln

    def log_choose(n: Array | float, k: Array | float) -> Array:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    total = float(sizes.sum())
    size = sizes[sizes > 0].astype(np.float64)
    # For each class: the first count in a batch that is above its mean, and the chance of just that count.
    above = np.floor(batch_size * size / total) + 1
    log_ways = log_choose(size, above) + log_choose(total - size, batch_size - above)
    chance = np.exp(log_ways - log_choose(total, batch_size))
    expected_surplus = above * (total - size - batch_size + above) / total * chance
    return float(expected_surplus.sum() / batch_size)


def mixing_score(windows: Iterable[Array], sizes: Array, batch_size: int) -> float:
    """Score the class codes of an order, given in portions, against the class sizes of its split."""
    total, classes = int(sizes.sum()), len(sizes)
    if batch_size >= total or np.count_nonzero(sizes) < 2:
        return 1.0
    shares = sizes / total
    distance, batches = 0.0, 0
    rest = np.zeros(0, np.int64)
    for window in windows:
        codes = np.concatenate([rest, window])
        whole = len(codes) // batch_size
        codes, rest = codes[: whole * batch_size], codes[whole * batch_size :]
        batch_of = np.arange(len(codes)) // batch_size
        cells, counts = np.unique(batch_of * classes + codes, return_counts=True)
        # Surpluses and shortfalls are equal, and only classes that are present can be in surplus.
        surplus = counts / batch_size - shares[cells % classes]
        distance += float(np.maximum(surplus, 0).sum())
        batches += whole
    return distance / batches / shuffled_distance(sizes, batch_size)
