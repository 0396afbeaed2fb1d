"""A split as a loader sees it under ``where``, ``sequence`` and ``limit``. Nothing is committed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.series import runs_in, uneven_times
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.choice import limited
from zarrloader.sampling.keys import derive
from zarrloader.sampling.order import Shuffled
from zarrloader.sampling.rowset import RowSet
from zarrloader.sampling.sequences import Lineup, blocks_for
from zarrloader.text import notice, optional_number, plural, whole_number


@dataclass(frozen=True)
class Selection:
    """The loader's arguments of these names, checked."""

    where: tuple[str, ...] = ()
    sequence: int | None = None
    stride: int = 1
    series: str | None = None
    limit: int | None = None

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
        if sequence is None and (stride != 1 or series is not None):
            raise UsageError("stride and series need sequence, the number of rows in a sample.")
        if not isinstance(series, str | None):
            raise UsageError(f"series must be the name of one field, not {series!r}.")
        sequence, limit = optional_number(sequence, "sequence", 1), optional_number(request.limit, "limit", 1)
        return cls(texts, sequence, whole_number(stride, "stride", 1), series, limit)

    def __str__(self) -> str:
        usual = vars(Selection())
        return ", ".join(
            f"{name}={' and '.join(value) if name == 'where' else value}"
            for name, value in vars(self).items()
            if value != usual[name]
        )

    def within(self, split: SplitView) -> SplitView:
        return split if self == Selection() else Subset(split, self)


class Subset(SplitView):
    """Its rows are the samples: under ``sequence``, the first row of each."""

    def __init__(self, whole: SplitView, selection: Selection) -> None:
        super().__init__(whole.manifest, whole.name)
        self._whole = whole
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
            members = limited(members, whole.order.block_rows, selection.limit, derive(self.order.seed, self.name))
        self._members = members
        self.rows = members.count

    def _meeting(self, conditions: tuple[str, ...]) -> RowSet:
        members = self._whole.members
        mask = matching(self.store, list(conditions), 0, members.end, strict=True) & members.mask(0, members.end)
        if not mask.any():
            raise UsageError(f"No row of {self.name!r} meets where={' and '.join(conditions)!r}. Widen it.")
        return RowSet.from_mask(mask)

    def _first_rows(self, allowed: Array, length: int) -> RowSet:
        series = self._selection.series
        self._lineup, runs = runs_in(self.store, allowed, series)
        lengths = runs.lengths
        remedy = "If the split was drawn at random, make it with `zarrloader split --ordered` or --group"
        if lengths.max() < length:
            of_series = "" if series is None else f" of one {series}"
            raise UsageError(
                f"sequence is {length:,}, but the longest stretch of consecutive rows{of_series} in {self.name!r} "
                f"has {plural(int(lengths.max()), 'row')}. {remedy}. Or use a shorter sequence."
            )
        lost = int(lengths[lengths < length].sum())
        if 2 * lost > np.count_nonzero(allowed):
            notice(
                f"{lost:,} of the {np.count_nonzero(allowed):,} rows of {self.name!r} lie in stretches that are "
                f"shorter than sequence={length:,}, and are in no sample. {remedy}."
            )
        if uneven := uneven_times(self.store, self._lineup, runs, len(allowed)):
            notice(uneven)
        return self._lineup.in_store_order(runs.first_rows(length, self._selection.stride))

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
        return derive(self._whole.identity, self._members.digest, self._selection.sequence or 0, self._lineup.spacing)

    def at_version(self, version: int) -> SplitView:
        return Subset(self._whole.at_version(version), self._selection)

    def stand_in(self, ref: str) -> SplitView | None:
        other = self._whole.stand_in(ref)
        return None if other is None else Subset(other, self._selection)

    def shuffled(self, epoch: int, seed: int | None = None) -> Shuffled:
        """The manifest's records are of the whole split."""
        return self.planner.shuffled(epoch, seed)


def rows_read(split: SplitView) -> RowSet:
    return split.covered if isinstance(split, Subset) else split.members


def lineup_of(split: SplitView) -> Lineup:
    return split.lineup if isinstance(split, Subset) else Lineup()
