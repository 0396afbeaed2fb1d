"""The samples of the option ``sequence``: several consecutive rows of one series. A sample's id is its first row."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarrloader.arrays import Array, expand_ranges
from zarrloader.errors import UsageError
from zarrloader.order.rowset import RowSet
from zarrloader.order.sequences import Runs, blocks_for_sequences
from zarrloader.rows import Dense, Rows
from zarrloader.samples.base import Samples
from zarrloader.samples.default_series import default_series, require_one_file
from zarrloader.samples.series import find_series_order, series_fields
from zarrloader.samples.time_breaks import crosses_gaps, follows_in_time, holds_dates, time_fields
from zarrloader.text import notice, plural, whole_number


class SequenceSamples(Samples):
    """Sequences that cross no edge of the split, no change of series, and no gap in time."""

    noun = "sequence"
    rows_in_sample: int

    def choose(self, allowed: RowSet) -> RowSet:
        options = self.options
        self.rows_in_sample = whole_number(options.sequence, "sequence", 1)
        self._stride = whole_number(options.stride, "stride", 1)
        #: If `_series` is None, `default_series` chooses the fields. If it is empty, all rows are one series.
        self._series, self._crosses_gaps = series_fields(options.series), crosses_gaps(options.gaps)
        if self.as_in_format_2:  # only `series` ended a sequence then
            self._series, self._crosses_gaps = self._series or (), True
        runs = self._runs(allowed.mask(0, self.split.members.end))
        reach = (self.rows_in_sample - 1) * self._series_order.spacing
        block_rows, window_blocks = blocks_for_sequences(self.order.block_rows, self.order.window_blocks, reach)
        self.order = self.order.model_copy(update={"block_rows": block_rows, "window_blocks": window_blocks})
        return self._series_order.in_store_order(runs.first_rows(self.rows_in_sample, self._stride))

    def _runs(self, allowed: Array) -> Runs:
        """The ranges of rows that a sequence may run through. Raises if no range is long enough."""
        length, store = self.rows_in_sample, self.store
        # A sequence of one row crosses nothing.
        finds_series = self._series is None and length > 1
        series = default_series(self.split, allowed) if finds_series else self._series or ()
        self._series_order, follows = find_series_order(store, allowed, series)
        own = self._series_order.arranged(allowed)
        runs = Runs.of(own, follows)

        remedy = "If the split was drawn at random, make it with `zarrloader split --ordered` or --group"
        if finds_series and series:
            remedy += f". To let a sequence cross values of {' and '.join(series)}, pass series=False"
        self._require_a_run(runs, f" of one {' and '.join(series)}" if series else "", remedy)
        times = time_fields(store, self.options.time)
        in_time = (
            None if self._crosses_gaps or length == 1 else follows_in_time(store, times, self._series_order, follows)
        )
        if in_time is not None:
            rows_before, runs = self._rows_in(runs), Runs.of(own, in_time)
            if 2 * self._rows_in(runs) < rows_before:
                remedy = "Breaks in the times end those stretches. To let a sequence cross them, pass gaps=True"
            self._require_a_run(runs, "", remedy)
        has_dates = self._crosses_gaps and any(map(holds_dates, times))
        if finds_series and not series and not has_dates and in_time is None:
            require_one_file(self.split, allowed)

        rows = int(np.count_nonzero(allowed))
        if 2 * (lost := rows - self._rows_in(runs)) > rows:
            notice(
                f"{lost:,} of the {rows:,} rows of {self.name!r} lie in stretches that are "
                f"shorter than sequence={length:,}, and are in no sample. {remedy}."
            )
        return runs

    def _rows_in(self, runs: Runs) -> int:
        """How many rows lie in runs that are long enough for a sequence."""
        return int(runs.lengths[runs.lengths >= self.rows_in_sample].sum())

    def _require_a_run(self, runs: Runs, of_series: str, remedy: str) -> None:
        if (longest := int(runs.lengths.max())) < self.rows_in_sample:
            raise UsageError(
                f"sequence is {self.rows_in_sample:,}, but the longest stretch of consecutive rows{of_series} in "
                f"{self.name!r} has {plural(longest, 'row')}. {remedy}. Or use a shorter sequence."
            )

    def rows_of(self, ids: Array) -> Array:
        return self._series_order.rows_from(ids, self.rows_in_sample)

    def settings(self) -> dict[str, Any]:
        is_series_usual = self._series == (() if self.as_in_format_2 else None)
        return {
            "sequence": self.rows_in_sample,
            "stride": self._stride if self._stride > 1 else None,
            "series": None if is_series_usual else " and ".join(self._series or ()) or False,
            "time": self.options.time,
            "gaps": True if self._crosses_gaps and not self.as_in_format_2 else None,
        }

    # Neighbouring sequences share nearly all their rows, so these methods avoid listing the rows of each sequence.

    def rows_to_read(self, ids: Array) -> tuple[Array, Array]:
        return self._series_order.distinct_rows(ids, self.rows_in_sample)

    def rows_by_sample(self, key: str, read: Rows, places: Array) -> Rows:
        length = self.rows_in_sample
        if type(read) is not Dense:
            return read[expand_ranges(places, np.full(len(places), length))]
        # View the rows of each sequence as one flat item, so that NumPy copies a sequence in one piece.
        values = np.ascontiguousarray(read.values)
        shape, strides = (len(values) - length + 1, length * values[0].size), (values.strides[0], values.itemsize)
        return Dense(as_strided(values, shape, strides)[places].reshape(-1, *values.shape[1:]))

    def rows_read_for_a_sample(self, ranks_in_a_block: int) -> float:
        beyond_the_block = self.rows_in_sample * self._series_order.spacing / self.order.block_rows
        return min(self.rows_in_sample, ranks_in_a_block * (self.used_rows.count / self.rows + beyond_the_block))

    @cached_property
    def used_rows(self) -> RowSet:
        return self._series_order.rows_covered(self.members, self.rows_in_sample, self.split.members.end)

    @property
    def identity_parts(self) -> tuple[int, ...]:
        return self.rows_in_sample, self._series_order.spacing
