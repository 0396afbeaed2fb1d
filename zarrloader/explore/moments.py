"""What statistics need to know of some rows, in a form that can be merged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array


@dataclass(frozen=True)
class Moments:
    """One value for each feature, over its values that are not NaN."""

    count: Array
    mean: Array
    #: The sum of squared deviations from the mean, which stays exact where sums of squares would cancel.
    squares: Array
    low: Array
    high: Array

    def of_no_rows(self) -> Moments:
        """Where merging starts. Its extremes are these ones, as an integer dtype has no neutral value."""
        zeros = np.zeros(len(self.count))
        return Moments(np.zeros_like(self.count), zeros, zeros, self.low, self.high)

    def merged(self, other: Moments) -> Moments:
        count = self.count + other.count
        weight = other.count / np.maximum(count, 1)
        shift = np.where(other.count > 0, other.mean - self.mean, 0)
        return Moments(
            count=count,
            mean=self.mean + shift * weight,
            squares=self.squares + (other.squares + shift * shift * self.count * weight),
            low=np.fmin(self.low, other.low),
            high=np.fmax(self.high, other.high),
        )
