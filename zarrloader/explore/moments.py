"""The count, mean, spread and extremes of some rows, in a form that can be merged with those of further rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array


@dataclass(frozen=True)
class Moments:
    """Each array has one entry for each feature.

    All leave out missing values, and all but the extremes infinities too.
    """

    count: Array
    missing: Array
    #: The mean is ``base + rest``. For 64-bit values with a small spread, a single float64 would not be precise enough.
    base: Array
    rest: Array
    #: The sum of the squared deviations from the mean. A plain sum of squares would lose precision.
    squares: Array
    low: Array
    high: Array

    def merged(self, other: Moments) -> Moments:
        """The moments of both sets of rows together."""
        count = self.count + other.count
        weight = other.count / np.maximum(count, 1)
        base = np.where(self.count > 0, self.base, other.base)
        shift = (other.base - base) + (other.rest - self.rest)
        shift[other.count == 0] = 0
        return Moments(
            count=count,
            missing=self.missing + other.missing,
            base=base,
            rest=self.rest + shift * weight,
            squares=self.squares + (other.squares + shift * shift * self.count * weight),
            low=np.fmin(self.low, other.low),
            high=np.fmax(self.high, other.high),
        )
