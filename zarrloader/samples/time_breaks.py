"""Finds the gaps in a store's times, at which sequences and offsets in rows must stop."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import UsageError
from zarrloader.order.sequences import InterleavedSeriesOrder, SeriesOrder
from zarrloader.order.time_steps import REGULAR_SHARE, StepTest, regular_steps, usual_step
from zarrloader.store.calendars import calendar_of
from zarrloader.store.row_times import StoredTimes, recorded_times
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import listing

# The numbers below decide which sequences exist, so they never change.
_SLAB_ROWS = 1 << 20
#: Rows are examined in slabs. A slab with fewer steps than this keeps the usual step size of the slab before.
_FEWEST_STEPS = 1000
_NOT_KNOWN = (
    "No field has the rows' times, and only some of them are recorded, so counting rows could cross a gap. Ingest the "
    "files again with a field for their times, as in --field time=time. To take consecutive rows, pass gaps=True."
)


class _TimeSteps(NamedTuple):
    """What one field of times says about the steps between the consecutive rows of a split."""

    times: StoredTimes
    #: For each place in the series order: whether its time is one step after the time of the place before.
    regular: Array
    #: How many steps go forward, and how many stay at the same time.
    forward: int
    repeats: int
    #: Whether any step changes the time. Otherwise the field is a date that belongs to a whole series.
    moves: bool
    #: A description of the first irregular step, for an error message.
    example: str

    @property
    def is_regular(self) -> bool:
        return int(np.count_nonzero(self.regular)) >= max(1, REGULAR_SHARE * (self.forward + self.repeats))


def crosses_gaps(gaps: Any) -> bool:
    """Check the option ``gaps``."""
    if not isinstance(gaps, bool | np.bool_):
        raise UsageError(f"gaps must be True or False, not {gaps!r}.")
    return bool(gaps)


def time_fields(store: Store, named: Any = None) -> list[Field]:
    """The fields that have one time for each row, or only the field that the option ``time`` names."""
    scalars = (field for field in store.fields.values() if not field.shape)
    fields = {field.name: field for field in scalars if field.kind == "time" or calendar_of(store, field)}
    if named is None:
        return list(fields.values())
    if not isinstance(named, str) or named not in fields:
        others = f"Name one of {listing(fields)}" if fields else "The store has none, so leave time out"
        raise UsageError(f"time must name a field with a date or a duration for each row, not {named!r}. {others}.")
    return [fields[named]]


def holds_dates(field: Field) -> bool:
    """Whether one of the ``time_fields`` holds dates. Otherwise it holds durations."""
    return field.dtype.kind != "m"


def follows_in_time(store: Store, times: list[Field], series_order: SeriesOrder, follows: Array) -> Array | None:
    """Narrow the mask ``follows`` to the places that are one regular time step after the place before.

    Returns None if no field of times moves on. Only the marked places and their predecessors are looked at, so the rows
    of other splits cannot affect the result.
    """
    clocks = [StoredTimes.of_field(store, field) for field in times]
    if not any(map(holds_dates, times)) and (recorded := recorded_times(store)):
        clocks.append(recorded)
    found = [_steps_of(clock, series_order, follows) for clock in clocks]
    if regular := [steps.regular for steps in found if steps.is_regular]:
        return np.logical_and.reduce(regular)
    # A duration that is not regular is a measurement, such as the length of a call.
    for steps in found:
        if steps.moves and (steps.times.field is None or holds_dates(steps.times.field)):
            raise UsageError(_irregular(steps))
    return None


def _steps_of(clock: StoredTimes, series_order: SeriesOrder, follows: Array) -> _TimeSteps:
    """Examine the steps of one field of times, at the places that ``follows`` marks."""
    # Interleaved series can be put in order only with the times of all rows in memory.
    whole = (
        series_order.arranged(clock.read(0, len(follows))) if isinstance(series_order, InterleavedSeriesOrder) else None
    )
    regular = np.zeros(len(follows), bool)
    forward = repeats = backward = 0
    example = ""
    usual: StepTest | None = None
    for start, stop in spans(1, len(follows), _SLAB_ROWS):
        if not follows[start:stop].any():
            continue
        times = clock.read(start - 1, stop) if whole is None else whole[start - 1 : stop]
        places = np.flatnonzero(follows[start:stop] & ~np.isnat(times[:-1]) & ~np.isnat(times[1:]))
        if clock.field is None and len(places) < np.count_nonzero(follows[start:stop]):
            raise UsageError(_NOT_KNOWN)
        if not len(places):
            continue
        earlier, later = times[places], times[places + 1]
        if usual is None or len(places) >= _FEWEST_STEPS:
            usual = usual_step(earlier, later)
        begins_series = (np.diff(places, prepend=-1) > 1) | (later < earlier)
        regular[start + places] = fits = regular_steps(earlier, later, begins_series, usual)
        forward += int(np.count_nonzero(later > earlier))
        repeats += int(np.count_nonzero(later == earlier))
        backward += int(np.count_nonzero(later < earlier))
        if not example and not fits.all():
            before, after = earlier[fits.argmin()], later[fits.argmin()]
            are_dates = clock.field and clock.field.kind == "time"
            example = f"from {before} to {after}" if are_dates else f"on by {after - before}"
    # A step back begins the next series. But where most steps go back, the rows are in no order of time.
    if backward > forward:
        regular[:] = False
    return _TimeSteps(clock, regular, forward, repeats, forward + backward > 0, example)


def _irregular(steps: _TimeSteps) -> str:
    """The error message for times that do not move on by a regular step."""
    name = steps.times.name
    if steps.repeats > steps.forward / 2:
        return (
            f"Counting rows needs {name} to move on by a regular step, and in many rows it is the same as in the row "
            "before. If they belong to different series, name the field that tells them apart: series=FIELD. "
            f"To take consecutive rows all the same, pass gaps=True."
        )
    return (
        f"Counting rows needs {name} to move on by a regular step, and it is irregular: it goes {steps.example}. "
        f"To take consecutive rows all the same, pass gaps=True, and series=FIELD for several series."
    )
