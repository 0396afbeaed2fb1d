"""The times of a store's rows. Where no one field has them, the list of sources keeps those of the files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.store.calendars import calendar_of
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store

RECORDED_TIME = np.dtype("M8[ms]")
#: The list of sources stays small. In a file whose step changes more often, the later rows have no known time.
_MOST_RECORDED = 4000


class StoredTimes(NamedTuple):
    name: str
    #: Gives the times of the rows from a start to a stop.
    read: Callable[[int, int], Array]
    #: None for the times that the list of sources has.
    field: Field | None = None

    @classmethod
    def of_field(cls, store: Store, field: Field) -> StoredTimes:
        return cls(field.name, partial(read_times, store, field), field)


def read_times(store: Store, field: Field, start: int, stop: int) -> Array:
    """For a model's calendar these are not its dates, but they lie as far apart as those."""
    values, calendar = store.slice(field, start, stop).to_dense(), calendar_of(store, field)
    return calendar.seconds(values).astype("M8[s]") if calendar else values


def row_times(store: Store) -> StoredTimes | None:
    """The recorded times, or else those of the one field of dates, if there is just one."""
    dates = [field for field in store.fields.values() if field.dtype.kind == "M" and not field.shape]
    return recorded_times(store) or (StoredTimes.of_field(store, dates[0]) if len(dates) == 1 else None)


def times_to_record(times: Array) -> tuple[tuple[int, int], ...]:
    """Of a file's rows: the number and the time of the first, of the last, and of each at which the step changes."""
    ticks = times.view(np.int64)
    rows = np.unique([0, *(1 + np.flatnonzero(np.diff(ticks, 2)))[:_MOST_RECORDED], len(ticks) - 1])[:_MOST_RECORDED]
    return tuple(zip(rows.tolist(), ticks[rows].tolist()))


def recorded_times(store: Store) -> StoredTimes | None:
    """None if no source has any. A row whose time is not known gets NaT."""
    recorded = [source.get("times", ()) for source in store.sources()["sources"]]
    if not any(recorded):
        return None
    # With the files' rows counted through, one interpolation serves them all.
    known_rows = np.array([own[-1][0] + 1 if own else 0 for own in recorded])
    firsts = offsets_of(known_rows)
    points = [(first + row, tick) for first, own in zip(firsts, recorded) for row, tick in own]
    places, ticks = np.ascontiguousarray(np.transpose(points), float)

    def read(start: int, stop: int) -> Array:
        codes, numbers = (store.slice(field, start, stop).to_dense() for field in store.pick(PROVENANCE))
        times: Array = np.interp(firsts[codes] + numbers, places, ticks).round().astype(np.int64).view(RECORDED_TIME)
        times[numbers >= known_rows[codes]] = "NaT"
        return times

    return StoredTimes("the files' time", read)
