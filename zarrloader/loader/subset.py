"""A split as a loader sees it under ``where``, ``sequence`` and ``limit``. Nothing is committed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.default_series import default_series, require_one_file
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.series import lined_up
from zarrloader.loader.times import follows_in_time, time_fields
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.choice import from_all_over, from_few_blocks
from zarrloader.sampling.keys import derive
from zarrloader.sampling.order import Shuffled
from zarrloader.sampling.rowset import RowSet
from zarrloader.sampling.sequences import Lineup, Runs, blocks_for
from zarrloader.text import notice, optional_number, plural, whole_number


@dataclass(frozen=True)
class Selection:
    """The loader's arguments of these names, checked."""

    where: tuple[str, ...] = ()
    sequence: int | None = None
    stride: int = 1
    #: None leaves the fields to the manifest and to ingest. Without any, all rows are one series.
    series: tuple[str, ...] | None = None
    gaps: bool = False
    limit: int | None = None
    #: Whether ``where`` and ``limit`` choose the rows that they did for states of formats 1 and 2.
    as_in_format_2: bool = False

    @classmethod
    def of(cls, request: LoaderRequest) -> Selection:
        where, sequence, stride, series = request.where, request.sequence, request.stride, request.series
        conditions = () if where is None else tuple(where) if isinstance(where, list | tuple) else (where,)
        texts = tuple(condition for condition in conditions if isinstance(condition, str))
        if len(texts) < len(conditions):
            raise UsageError(
                'where takes a condition such as "site=north", or a list of them. '
                "To choose rows by a mask, store it with repo.add_fields and name that field."
            )
        if not isinstance(request.gaps, bool | np.bool_):
            raise UsageError(f"gaps must be True or False, not {request.gaps!r}.")
        if sequence is None and (stride != 1 or series is not None or request.gaps):
            raise UsageError("stride, series and gaps need sequence, the number of rows in a sample.")
        return cls(
            texts,
            optional_number(sequence, "sequence", 1),
            whole_number(stride, "stride", 1),
            _series_fields(series),
            bool(request.gaps),
            optional_number(request.limit, "limit", 1),
        )

    def in_format_2(self) -> Selection:
        """What the same arguments meant then: only ``series`` ended a sequence."""
        return replace(self, series=self.series or (), gaps=True, as_in_format_2=True)

    def __str__(self) -> str:
        usual = Selection().in_format_2() if self.as_in_format_2 else Selection()
        words = {"where": " and ".join(self.where), "series": " and ".join(self.series or ()) or False}
        return ", ".join(
            f"{name}={words.get(name, value)}" for name, value in vars(self).items() if value != getattr(usual, name)
        )

    def within(self, split: SplitView) -> SplitView:
        return Subset(split, self) if self.where or self.sequence or self.limit else split


def _series_fields(series: Any) -> tuple[str, ...] | None:
    if series is None:
        return None
    names = () if series is False else tuple(series) if isinstance(series, list | tuple) else (series,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"series must be a field's name, a list of names or False, not {series!r}.")
    return tuple(dict.fromkeys(names))


class Subset(SplitView):
    """Its rows are the samples: under ``sequence``, the first row of each."""

    def __init__(self, whole: SplitView, selection: Selection) -> None:
        super().__init__(whole.manifest, whole.name)
        self.whole = whole
        self._selection = selection
        self._lineup = Lineup()
        self._lined_up_rows = whole.members.end
        members = self._meeting(selection.where) if selection.where else whole.members
        if selection.sequence is not None:
            members = self._first_rows(members.mask(0, self._lined_up_rows), selection.sequence)
            reach = (selection.sequence - 1) * self._lineup.spacing
            sizes = blocks_for(self.order.block_rows, self.order.window_blocks, reach)
            self.order = self.order.model_copy(update=dict(zip(("block_rows", "window_blocks"), sizes)))
        if selection.limit is not None:
            choose = from_few_blocks if selection.as_in_format_2 else from_all_over
            members = choose(members, whole.order.block_rows, selection.limit, derive(self.order.seed, self.name))
        self._members = members
        self.rows = members.count

    def _meeting(self, conditions: tuple[str, ...]) -> RowSet:
        members = self.whole.members
        whole_periods = not self._selection.as_in_format_2
        mask = matching(self.store, list(conditions), 0, members.end, strict=True, whole_periods=whole_periods)
        mask &= members.mask(0, members.end)
        if not mask.any():
            raise UsageError(f"No row of {self.name!r} meets where={' and '.join(conditions)!r}. Widen it.")
        return RowSet.from_mask(mask)

    def _first_rows(self, allowed: Array, length: int) -> RowSet:
        selection, store = self._selection, self.store
        # A sequence of one row crosses nothing.
        finds_series = selection.series is None and length > 1
        series = default_series(self.whole, allowed) if finds_series else selection.series or ()
        self._lineup, follows = lined_up(store, allowed, series)
        own = self._lineup.lined_up(allowed)
        runs = Runs.of(own, follows)

        remedy = "If the split was drawn at random, make it with `zarrloader split --ordered` or --group"
        if finds_series and series:
            remedy += f". To let a sequence cross values of {' and '.join(series)}, pass series=False"
        self._require_a_run(runs, f" of one {' and '.join(series)}" if series else "", remedy)
        in_time = None if selection.gaps or length == 1 else follows_in_time(store, self._lineup, follows)
        if in_time is not None:
            rows_before, runs = _rows_in_samples(runs, length), Runs.of(own, in_time)
            if 2 * _rows_in_samples(runs, length) < rows_before:
                remedy = "Breaks in the times end those stretches. To let a sequence cross them, pass gaps=True"
            self._require_a_run(runs, "", remedy)
        has_time = (
            any(field.dtype.kind == "M" for field in time_fields(store)) if selection.gaps else in_time is not None
        )
        if finds_series and not series and not has_time:
            require_one_file(self.whole, allowed)

        rows = int(np.count_nonzero(allowed))
        if 2 * (lost := rows - _rows_in_samples(runs, length)) > rows:
            notice(
                f"{lost:,} of the {rows:,} rows of {self.name!r} lie in stretches that are "
                f"shorter than sequence={length:,}, and are in no sample. {remedy}."
            )
        return self._lineup.in_store_order(runs.first_rows(length, selection.stride))

    def _require_a_run(self, runs: Runs, of_series: str, remedy: str) -> None:
        length, longest = self._selection.sequence or 1, int(runs.lengths.max())
        if longest < length:
            raise UsageError(
                f"sequence is {length:,}, but the longest stretch of consecutive rows{of_series} in {self.name!r} "
                f"has {plural(longest, 'row')}. {remedy}. Or use a shorter sequence."
            )

    @property
    def members(self) -> RowSet:
        return self._members

    @cached_property
    def covered(self) -> RowSet:
        """All the rows that its samples have."""
        length = self._selection.sequence
        return (
            self._members if length is None else self._lineup.rows_covered(self._members, length, self._lined_up_rows)
        )

    @property
    def lineup(self) -> Lineup:
        return self._lineup

    @property
    def identity(self) -> str:
        return derive(self.whole.identity, self._members.digest, self._selection.sequence or 0, self._lineup.spacing)

    def shuffled(self, epoch: int, seed: int | None = None) -> Shuffled:
        """The manifest's records are of the whole split."""
        return self.planner.shuffled(epoch, seed)


def _rows_in_samples(runs: Runs, length: int) -> int:
    return int(runs.lengths[runs.lengths >= length].sum())


def whole_of(split: SplitView) -> SplitView:
    return split.whole if isinstance(split, Subset) else split


def rows_read(split: SplitView) -> RowSet:
    return split.covered if isinstance(split, Subset) else split.members


def lineup_of(split: SplitView) -> Lineup:
    return split.lineup if isinstance(split, Subset) else Lineup()
