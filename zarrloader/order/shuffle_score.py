"""Measures how well an order mixes the classes, for a manifest's summary and for choosing the default block size.

The mixing score is the average distance between a batch's class shares and the split's, divided by the distance that a
true shuffle would have. So 1 is a true shuffle, and more is worse.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from zarrloader.arrays import Array
from zarrloader.order.epochs import Epoch

#: If the mixing score is above this, the summary advises how to improve it.
POOR_MIXING = 1.25
#: The same threshold for `drift_score`, which is lower because that score has little noise.
POOR_DRIFT = 1.1
#: Batches of `_LONG_BATCH` rows show a slow drift that batches of the usual size hide. They are made smaller if a
#: window would have fewer than `_BATCHES_IN_WINDOW` of them.
_LONG_BATCH, _BATCHES_IN_WINDOW = 8192, 16
#: The drift is measured on the first windows, until either of these limits is reached.
_MOST_WINDOWS, _ENOUGH_ROWS = 8, 1 << 20


def shuffled_distance(sizes: Array, batch_size: int) -> float:
    """The expected total-variation distance of a batch drawn without replacement.

    This is the hypergeometric distribution's mean absolute deviation, in closed form.
    """
    # SciPy has this, and takes a fifth of a second to import.
    log_factorial = np.vectorize(lambda n: math.lgamma(n + 1) if n >= 0 else math.inf, [np.float64])

    def log_choose(n: Array | float, k: Array | float) -> Array:
        return log_factorial(n) - log_factorial(k) - log_factorial(n - k)

    total = float(sizes.sum())
    size = sizes[sizes > 0].astype(np.float64)
    # For each class: the first count in a batch that is above its mean, and the chance of just that count.
    above = np.floor(batch_size * size / total) + 1
    log_ways = log_choose(size, above) + log_choose(total - size, batch_size - above)
    chance = np.exp(log_ways - log_choose(total, batch_size))
    expected_surplus = above * (total - size - batch_size + above) / total * chance
    return float(expected_surplus.sum() / batch_size)


def mixing_score(windows: Iterable[Array], sizes: Array, batch_size: int) -> float:
    """The mixing score of an order.

    ``windows`` gives its class codes, and ``sizes`` has the split's rows in each class.
    """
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


def drift_score(epoch: Epoch, codes: Array, sizes: Array) -> float:
    """A mixing score over long batches, which shows whether whole windows lack the split's class shares.

    There are two ways to measure that. The mixing score itself is noisy if there are few classes, and an estimate from
    the windows' class shares is too high if there are rare classes. This returns the lower of the two.
    """
    window_rows = epoch.size // epoch.windows
    count = min(epoch.windows, _MOST_WINDOWS, -(-_ENOUGH_ROWS // window_rows))
    windows = [codes[rows] for rows in map(epoch.window, range(count)) if len(rows)]
    batch_size, present = max(1, min(_LONG_BATCH, window_rows // _BATCHES_IN_WINDOW)), sizes > 0
    shares = sizes[present] / sizes.sum()
    errors = [np.bincount(own, minlength=len(sizes))[present] / len(own) - shares for own in windows]
    variance = 1 + batch_size * np.mean(np.square(errors) / shares) - batch_size / window_rows
    return min(float(np.sqrt(variance)), mixing_score(windows, sizes, batch_size))
