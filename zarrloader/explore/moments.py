"""What statistics need to know of some rows, in a form that can be merged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array


@dataclass(frozen=True)
class Moments:
    """One value for each feature. The extremes leave out missing values, and the others infinite ones too."""

    count: Array
    missing: Array
    #: The mean is ``base + rest``. One float64 cannot hold it as finely as the spread of 64-bit values may need.
    base: Array
    rest: Array
    #: The sum of squared deviations from the mean, which stays exact where sums of squares would cancel.
    squares: Array
    low: Array
    high: Array

    def merged(self, other: Moments) -> Moments:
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
