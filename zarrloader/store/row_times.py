"""Finds the time of each row, for sequences, for splits by time and for the check against repeated times.

Usually a field has the times. If no single field does, the ingest records each file's times in the list of sources, and
they are reconstructed from there.
"""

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
#: The most points that are recorded for a file, which keeps the list of sources small. If a file's time step changes
#: more often, its later rows have no known time.
_MOST_RECORDED = 4000


class StoredTimes(NamedTuple):
    name: str
    #: A function that gives the times of the rows from ``start`` to ``stop``.
    read: Callable[[int, int], Array]
    #: The field that has the times, or None if they come from the list of sources.
    field: Field | None = None

    @classmethod
    def of_field(cls, store: Store, field: Field) -> StoredTimes:
        return cls(field.name, partial(read_times, store, field), field)


def read_times(store: Store, field: Field, start: int, stop: int) -> Array:
    """A field's times. Those of a model's calendar are mapped to NumPy times that are the same distance apart."""
    values, calendar = store.slice(field, start, stop).to_dense(), calendar_of(store, field)
    return calendar.seconds(values).astype("M8[s]") if calendar else values


def row_times(store: Store) -> StoredTimes | None:
    """The times that the list of sources records. Without those, the store's field of dates, if it has exactly one."""
    dates = [field for field in store.fields.values() if field.dtype.kind == "M" and not field.shape]
    return recorded_times(store) or (StoredTimes.of_field(store, dates[0]) if len(dates) == 1 else None)


def times_to_record(times: Array) -> tuple[tuple[int, int], ...]:
    """Compress a file's times to pairs of a row number and a time.

    The pairs are for the first row, the last row, and each row at which the time step changes.
    """
    ticks = times.view(np.int64)
    rows = np.unique([0, *(1 + np.flatnonzero(np.diff(ticks, 2)))[:_MOST_RECORDED], len(ticks) - 1])[:_MOST_RECORDED]
    return tuple(zip(rows.tolist(), ticks[rows].tolist()))


def recorded_times(store: Store) -> StoredTimes | None:
    """The times in the list of sources, or None if it has none. A row whose time is not known gets NaT."""
    recorded = [source.get("times", ()) for source in store.sources()["sources"]]
    if not any(recorded):
        return None
    # The rows of all files are numbered consecutively, so that one interpolation serves them all.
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
