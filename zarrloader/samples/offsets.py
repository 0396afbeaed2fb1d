"""The samples of the option ``offsets``, such as a state 6 hours ago, now, and 24 hours ahead.

A sample's rows lie at given offsets from one row, whose number is the sample's id. Each key of ``offsets`` becomes a
key of the batch, with one field's values at some of those offsets.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Mapping, Set, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import read_labels
from zarrloader.order.offsets import NO_ROW, RowsByCount, RowsByTime, blocks_for_offsets, rows_needed_by_block
from zarrloader.order.rowset import RowSet
from zarrloader.order.sequences import SeriesOrder
from zarrloader.samples.base import SampleOptions, Samples
from zarrloader.samples.default_series import default_series, require_one_file
from zarrloader.samples.series import find_series_order, series_fields
from zarrloader.samples.time_breaks import crosses_gaps, follows_in_time, holds_dates, time_fields
from zarrloader.store.row_times import read_times
from zarrloader.store.schema import Field
from zarrloader.text import listing, notice, whole_number

_EXAMPLE = '{"past": ("x", ["-6h", "0h"]), "target": ("x", ["24h"])}'
_MOST_OFFSETS, _FARTHEST_ROWS = 10_000, 1 << 48
#: The usual distances between a sample's rows are measured on this many samples. The result decides the order, so this
#: number must never change.
_SAMPLES_LOOKED_AT = 1024


class Offset(NamedTuple):
    """A distance in rows or in time. At least one of the two numbers is zero."""

    rows: int = 0
    nanoseconds: int = 0

    def __str__(self) -> str:
        units = {"D": 86_400 * 10**9, "h": 3_600 * 10**9, "min": 60 * 10**9, "s": 10**9, "ms": 10**6, "ns": 1}
        unit = next(unit for unit, size in units.items() if self.nanoseconds % size == 0)
        return f"{self.nanoseconds // units[unit]}{unit}" if self.nanoseconds else str(self.rows)


class OffsetSamples(Samples):
    """One sample for each row that has an allowed row at every offset."""

    noun = "sample"
    rows_in_sample: int

    @classmethod
    def own_keys(cls, options: SampleOptions) -> dict[str, str]:
        return {key: field for key, (field, _) in _parsed(options.offsets).items()}

    def choose(self, allowed: RowSet) -> RowSet:
        """Prepare the lookup of the offsets, and return the ids of the samples that have all their rows."""
        options = self.options
        self._by_key = {key: offsets for key, (_, offsets) in _parsed(options.offsets).items()}
        self._offsets = sorted({Offset()}.union(*self._by_key.values()))
        self._columns = {offset: column for column, offset in enumerate(self._offsets)}
        self.rows_in_sample, self._stride = len(self._offsets), whole_number(options.stride, "stride", 1)
        self._series, self._crosses_gaps = series_fields(options.series), crosses_gaps(options.gaps)

        mask, times = allowed.mask(0, self.split.members.end), time_fields(self.store, options.time)
        series = default_series(self.split, mask) if self._series is None else self._series
        series_order: SeriesOrder | RowsByTime = SeriesOrder()
        if any(offset.rows for offset in self._offsets):
            series_order = self._count_rows(mask, series, times)
        elif self._crosses_gaps:
            raise UsageError("gaps is for offsets in rows. Offsets in time pass over a gap already, so leave it out.")
        if any(offset.nanoseconds for offset in self._offsets):
            # A forecast's starting time tells the series apart, and its lead time moves within one.
            moving = [field for field in times if field.name not in series]
            series_order = self._match_times(mask, series, self._the_field_of(moving or times))

        ids = self._complete(mask, series)
        if self._stride > 1:
            ids = _strided(ids, series_order.places_of(ids), self._stride)
        self._fit_blocks(ids[:: -(-len(ids) // _SAMPLES_LOOKED_AT)])
        is_an_id = np.zeros(len(mask), bool)
        is_an_id[ids] = True
        return RowSet.from_mask(is_an_id)

    def _count_rows(self, allowed: Array, series: tuple[str, ...], times: list[Field]) -> SeriesOrder:
        """Prepare the lookup of offsets that are given in rows, and return the order in which rows are counted.

        A row that lies between two offsets is not read, so it may be in any split, as long as the series is unbroken
        there.
        """
        is_there, erased = np.ones_like(allowed), self.store.erased
        is_there[erased[erased < len(allowed)]] = False
        series_order, follows = find_series_order(self.store, is_there, series)
        counts = [offset.rows for offset in self._offsets]
        follows &= _steps_between(series_order.arranged(allowed), max(counts) - min(counts))
        in_time = None if self._crosses_gaps else follows_in_time(self.store, times, series_order, follows)
        has_dates = self._crosses_gaps and any(map(holds_dates, times))
        if self._series is None and not series and not has_dates and in_time is None:
            require_one_file(self.split, allowed)
        self._by_count = RowsByCount(series_order, follows if in_time is None else in_time)
        return series_order

    def _the_field_of(self, times: list[Field]) -> Field:
        """The one field that offsets in time go by. Dates are preferred to durations."""
        dates = [field for field in times if holds_dates(field)] or times
        if not dates:
            raise UsageError(
                "offsets has times, and the store has no field with a date or a duration for each row. "
                "Give the offsets as numbers of rows, such as [-1, 0]."
            )
        if len(dates) > 1:
            names = [field.name for field in dates]
            raise UsageError(f"offsets could go by any of {listing(names)}. Say which, as in time={names[0]!r}.")
        return dates[0]

    def _match_times(self, allowed: Array, series: tuple[str, ...], field: Field) -> RowsByTime:
        """Prepare the lookup of offsets that are given as times.

        Rows without a time are removed from ``allowed``, in place.
        """
        times = read_times(self.store, field, 0, len(allowed))
        if np.datetime_data(times.dtype)[0] in ("Y", "M") and field.dtype.kind == "M":
            times = times.astype("M8[D]")
        allowed &= ~np.isnat(times)
        rows = np.flatnonzero(allowed)
        if not len(rows):
            raise UsageError(
                f"offsets has times, and no row of {self.name!r} has a {field.name}. Give the offsets in rows."
            )
        codes = read_labels(self.store, series).codes[rows] if series else np.zeros(len(rows), np.int8)
        self._by_time = RowsByTime(rows, codes, times[rows].view(np.int64))
        if len(twice := self._by_time.repeated()):
            stored = self.store.dense(field, twice[:1])[0]
            raise UsageError(
                f"The rows {twice[0]:,} and {twice[1]:,} both have the {field.name} {stored}"
                f"{' and the same ' * bool(series)}{' and '.join(series)}, so an offset could mean either. If they "
                "belong to different series, name the fields that tell those apart: series=FIELD. If one is a "
                "repeat, exclude it from the manifest."
            )
        unit, scale = np.datetime_data(times.dtype)
        self._tick = int(np.timedelta64(scale, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
        for offset in (offset for offset in self._offsets if not self._tick or offset.nanoseconds % self._tick):
            raise UsageError(f"{field.name} is {times.dtype}, so no row is {offset} from another. Give other offsets.")
        return self._by_time

    def _rows_at(self, ids: Array, offset: Offset) -> Array:
        if offset.nanoseconds:
            return self._by_time.rows_at(ids, offset.nanoseconds // self._tick)
        return self._by_count.rows_at(ids, offset.rows) if offset.rows else ids

    def _complete(self, allowed: Array, series: tuple[str, ...]) -> Array:
        """The rows that have an allowed row at every offset."""
        ids = np.flatnonzero(allowed)
        rows, of_series = len(ids), f" in one {' and '.join(series)}" if series else ""
        remedy = "If the split was drawn at random, make it with `zarrloader split --ordered`, --holdout or --group"
        if series and self._series is None:
            remedy += f". To let a sample cross values of {' and '.join(series)}, pass series=False"
        for offset in self._offsets:
            found = self._rows_at(ids, offset)
            if not len(ids := ids[(found != NO_ROW) & allowed[found]]):
                exactly = "Times must match exactly, so give the offsets in rows if the clock jitters. "
                raise UsageError(
                    f"No row of {self.name!r} has a row at the offset {offset} and at all the others{of_series}. "
                    f"{exactly * bool(offset.nanoseconds)}{remedy}. Or give other offsets."
                )
        if 2 * len(ids) < rows:
            notice(
                f"Only {len(ids):,} of the {rows:,} rows of {self.name!r} have a row at every offset{of_series}, "
                f"and are samples. {remedy}."
            )
        return ids

    def _fit_blocks(self, some_ids: Array) -> None:
        """Resize the order's blocks and windows for the distances between the rows of these samples."""
        distances = np.sort(self.rows_of(some_ids) - some_ids[:, None], axis=0)
        unusual = len(distances) // 10
        self._distances = list(zip(distances[unusual].tolist(), distances[-1 - unusual].tolist()))
        block_rows, window_blocks = blocks_for_offsets(self.order.block_rows, self.order.window_blocks, self._distances)
        self.order = self.order.model_copy(update={"block_rows": block_rows, "window_blocks": window_blocks})

    def rows_of(self, ids: Array) -> Array:
        return np.stack([self._rows_at(ids, offset) for offset in self._offsets], axis=1)

    def columns_of(self, key: str) -> tuple[int, ...] | int:
        if key not in self._by_key:
            return self._columns[Offset()]
        return tuple(self._columns[offset] for offset in self._by_key[key])

    def added_axis(self, key: str) -> tuple[str, Array | None] | None:
        """The name and labels of a key's axis of offsets. If the key mixes rows and times, the axis has no labels."""
        if key not in self._by_key:
            return None
        rows, nanoseconds = np.array(self._by_key[key]).T
        if rows.any():
            return f"{key}_offset", None if nanoseconds.any() else rows
        are_times = any(offset.nanoseconds for offset in self._offsets)
        return f"{key}_offset", nanoseconds.astype("m8[ns]") if are_times else rows

    def settings(self) -> dict[str, Any]:
        return {
            "offsets": f"[{listing(self._offsets)}]",
            "stride": self._stride if self._stride > 1 else None,
            "series": None if self._series is None else " and ".join(self._series) or False,
            "time": self.options.time,
            "gaps": self._crosses_gaps or None,
        }

    def rows_read_for_a_sample(self, ranks_in_a_block: int) -> float:
        rows = self.blocks * min(rows_needed_by_block(self.order.block_rows, self._distances), self.used_rows.count)
        return min(self.rows_in_sample, ranks_in_a_block * rows / self.rows)

    @property
    def identity_parts(self) -> tuple[int | str, ...]:
        return *map(str, self._offsets), self.order.block_rows, self.order.window_blocks


def _steps_between(marked: Array, most: int) -> Array:
    """For each place: whether the step to it lies between two marked places that are at most so far apart."""
    places = np.flatnonzero(marked)
    distances = np.diff(places)
    steps = np.zeros(len(marked), bool)
    steps[places[0] + 1 : places[-1] + 1] = np.repeat(distances <= most, distances)
    return steps


def _strided(ids: Array, places: Array, stride: int) -> Array:
    """Every ``stride``-th of the ids. The count starts again after each break in their places."""
    order = np.argsort(places)
    places = places[order]
    firsts = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, places, 0))
    return np.sort(ids[order][(places - firsts) % stride == 0])


def _parsed(offsets: Any) -> dict[str, tuple[str, tuple[Offset, ...]]]:
    """Check the option ``offsets``. For each key, return the name of its field and its offsets."""
    if not isinstance(offsets, Mapping) or not offsets:
        raise UsageError(f"offsets must be a dict that gives each key a field and its offsets, such as {_EXAMPLE}.")
    parsed = {}
    for key, entry in offsets.items():
        if not isinstance(key, str) or not key or key.startswith("_"):
            raise UsageError(f"offsets has the key {key!r}. Use a name that does not begin with an underscore.")
        field, given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (None, None)
        if not isinstance(field, str) or not isinstance(given, Iterable) or isinstance(given, str | Set | Mapping):
            raise UsageError(f"The entry {key!r} of offsets must be a field and a list of offsets, as in {_EXAMPLE}.")
        if not isinstance(given, Sized) or not 0 < len(given) <= _MOST_OFFSETS:
            raise UsageError(f"The entry {key!r} of offsets needs a list of 1 to {_MOST_OFFSETS:,} offsets.")
        parsed[key] = field, tuple(_offset(key, value) for value in given)
    return parsed


def _offset(key: str, value: Any) -> Offset:
    if isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64):
        return Offset(rows=max(-_FARTHEST_ROWS, min(int(value), _FARTHEST_ROWS)))
    # pandas would take a text without a unit for nanoseconds, and some of its versions take M for minutes.
    is_text = isinstance(value, str) and re.search(r"[A-Za-z:]", value) and not re.search(r"\d\s*(M|MS|Y|y)$", value)
    if is_text or isinstance(value, datetime.timedelta | np.timedelta64):
        import pandas as pd

        with suppress(ValueError, OverflowError):
            if (time := pd.Timedelta(value)) is not pd.NaT:
                return Offset(nanoseconds=time.value)
    raise UsageError(
        f'The entry {key!r} of offsets has {value!r}. An offset is a whole number of rows, or a time such as "-6h" or '
        '"2D". Months and years have no fixed length, so count those in rows.'
    )
