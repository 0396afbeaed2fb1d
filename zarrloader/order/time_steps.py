"""Decides whether one time follows another by a regular step, so that a sequence does not run across a gap.

``samples/time_breaks.py`` calls it with pairs of times, given as the two arrays ``earlier`` and ``later``.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from zarrloader.arrays import Array

#: A function that says for each pair of an earlier and a later time whether they are exactly one step apart.
StepTest = Callable[[Array, Array], Array]

# The numbers below decide which sequences exist, so they never change.
#: A series of times counts as regular if at least this share of its steps is regular.
REGULAR_SHARE = 0.6
#: A step may be off by this share, because clocks jitter and a day on which they change has 23 or 25 hours.
_TOLERANCE = 0.05
_DAYS_IN_A_MONTH = 30.44
#: Months differ in length, and their first and last business days differ more.
_MONTH_TOLERANCE_DAYS = 5
#: A series needs this many steps to get a step size of its own. Fewer steps could be alike by chance.
_FEWEST_OWN_STEPS = 16


def usual_step(earlier: Array, later: Array) -> StepTest:
    """The test that the most of these pairs pass: a fixed duration, some calendar months, or one business day."""
    forward = later > earlier
    earlier, later = earlier[forward], later[forward]
    if not len(earlier):
        return lambda earlier, later: np.zeros(len(earlier), bool)
    steps = [_fixed_step(_median(_ticks(earlier, later)))]
    if earlier.dtype.kind == "M":
        days = _median(_days(earlier, later))
        if days >= _DAYS_IN_A_MONTH - _MONTH_TOLERANCE_DAYS:
            steps.append(_step_of_months(round(days / _DAYS_IN_A_MONTH)))
        elif days >= 1 - _TOLERANCE and _are_business_days(earlier) and _are_business_days(later):
            steps.append(_is_next_business_day)
    return max(steps, key=lambda step: np.count_nonzero(step(earlier, later)))


def regular_steps(earlier: Array, later: Array, begins_series: Array, usual: StepTest) -> Array:
    """Which pairs are one step apart. A series that the test ``usual`` does not fit may get a step size of its own."""
    regular = usual(earlier, later)
    edges = np.flatnonzero(np.concatenate([[True], begins_series[1:], [True]]))
    sizes, fitting = np.diff(edges), np.add.reduceat(regular, edges[:-1], dtype=np.int64)
    differing = (sizes >= _FEWEST_OWN_STEPS) & (fitting < REGULAR_SHARE * sizes)
    for number in np.flatnonzero(differing):
        start, stop = edges[number : number + 2]
        pairs = earlier[start:stop], later[start:stop]
        own = usual_step(*pairs)(*pairs)
        if own.mean() >= REGULAR_SHARE:
            regular[start:stop] = own
    return regular


def _fixed_step(ticks: float) -> StepTest:
    return lambda earlier, later: abs(_ticks(earlier, later) - ticks) <= _TOLERANCE * ticks


def _step_of_months(months: int) -> StepTest:
    return lambda earlier, later: abs(_days(earlier, later) - months * _DAYS_IN_A_MONTH) <= _MONTH_TOLERANCE_DAYS


def _is_next_business_day(earlier: Array, later: Array) -> Array:
    first, second = earlier.astype("M8[D]"), later.astype("M8[D]")
    same_time_of_day = abs(_days(earlier, later) - _ticks(first, second)) <= _TOLERANCE
    return same_time_of_day & (np.busday_offset(first, 1, roll="backward") == second)


def _are_business_days(times: Array) -> bool:
    return bool(np.is_busday(times.astype("M8[D]")).all())


def _ticks(earlier: Array, later: Array) -> Array:
    """The differences of the times, in their own unit."""
    return (later - earlier).astype(np.float64)


def _days(earlier: Array, later: Array) -> Array:
    return (later.astype("M8[s]") - earlier.astype("M8[s]")) / np.timedelta64(1, "D")


def _median(values: Array) -> float:
    """The median, taking the lower of two middle values, because the upper one may be a gap."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])
