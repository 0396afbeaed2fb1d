"""Samples that are one row each, and what every other kind of sample builds on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import Outdated, StoreError, UsageError
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.order.epochs import Epoch, ShuffledEpoch
from zarrloader.order.limit import choose_from_all_over, choose_from_few_blocks
from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.rows import Rows
from zarrloader.samples.patch_axes import PatchCut
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.catalogue import read_root
from zarrloader.store.schema import Field
from zarrloader.store.sizes import length_slabs
from zarrloader.text import optional_number, plural

_LONGEST = np.iinfo(np.int32).max


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The arguments of ``Repository.loader`` that say which samples there are. Each kind checks its own."""

    where: Any = None
    limit: int | None = None
    sequence: int | None = None
    offsets: Any = None
    patch: Any = None
    stride: int = 1
    series: Any = None
    time: str | None = None
    gaps: bool = False
    #: Patches depend on these two as well. By the time that they are made, ``fields`` is a tuple of names.
    fields: Any = None
    shuffle: bool | None = None


class LengthMeasure(NamedTuple):
    """How the length of a sample is taken."""

    fields: tuple[str, ...]
    max_length: int | None
    #: What a padded length is a multiple of. It is None where rows are not padded.
    pad_multiple: int | None


class Samples(SplitView):
    """A split under ``where`` and ``limit``. Nothing is committed.

    A sample's id is the number of one row, which batches give as ``_row``. ``members`` has the ids, and ``rows``
    counts them. A kind whose samples have several rows sets ``rows_in_sample`` in ``choose``, and defines ``rows_of``.
    """

    noun = "row"
    #: How many rows a sample needs. It is None where a sample is a single row.
    rows_in_sample: int | None = None
    #: Where samples are parts of rows: how each key is cut, unless it comes whole.
    cuts: Mapping[str, PatchCut] = {}

    def __init__(self, split: SplitView, options: SampleOptions, as_in_format_2: bool = False) -> None:
        """A run that began with a state of format 1 or 2 keeps the samples that its options meant then."""
        super().__init__(split.manifest, split.name)
        self.split, self.as_in_format_2 = split, as_in_format_2
        self.options = SampleOptions(**{each.name: getattr(options, each.name) for each in fields(SampleOptions)})
        self._conditions = _conditions(options.where)
        self._lengths: dict[LengthMeasure, Array] = {}
        ids = self.choose(self._meeting_conditions())
        if self.rows_in_sample and not ids.count:
            raise UsageError(f"{self.name!r} has no {self.noun} with {self.settings()}. Choose other settings.")
        if limit := optional_number(options.limit, "limit", 1):
            some_of = choose_from_few_blocks if as_in_format_2 else choose_from_all_over
            ids = some_of(
                ids, (self if self.cuts else split).order.block_rows, limit, derive(self.order.seed, self.name)
            )
        self._ids, self.rows = ids, ids.count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lengths": {}}

    # What a kind of sample defines

    def choose(self, allowed: RowSet) -> RowSet:
        """The ids of the samples that can be made from the allowed rows."""
        return allowed

    def rows_of(self, ids: Array) -> Array:
        """A line of ``rows_in_sample`` row numbers for each sample."""
        return ids[:, None]

    def settings(self) -> dict[str, Any]:
        """The kind's options that are not at their defaults, for messages."""
        return {}

    # A kind overrides these if a batch has other keys than the fields, or not every row of a sample under each key.

    @classmethod
    def own_keys(cls, options: SampleOptions) -> dict[str, str]:
        """The keys that the kind adds to a batch, each with the name of its field."""
        return {}

    def columns_of(self, key: str) -> tuple[int, ...] | int | None:
        """Which columns of ``rows_of`` a key has along its new axis. A single one gives no axis, and None is all."""
        return None

    def added_axis(self, key: str) -> tuple[str | None, Array | None] | None:
        """The name and the labels of the axis that a key gains, if it gains one."""
        return None if self.rows_for(key) is None else (None, None)

    # A kind overrides these if a row has several samples. The order then deals numbers, which are not yet their ids.

    def for_order(self, shuffle: bool) -> Self:
        return self

    def ids_of(self, numbers: Array) -> Array:
        return numbers

    def with_ids(self, epoch: Epoch, seed: str) -> Epoch:
        """``seed`` is another for each epoch."""
        return epoch

    def row_numbers(self, ids: Array) -> Array:
        """What batches give as ``_row``."""
        return ids

    def origins(self, ids: Array) -> Array:
        return np.zeros((len(ids), 0), np.int64)

    @property
    def origin_axes(self) -> int:
        return 0

    def box_reader(self, key: str) -> BoxReader:
        raise KeyError(key)

    # And these if some keys have values that it makes itself, and that are not read from rows.

    @classmethod
    def listed_keys(cls, options: SampleOptions) -> list[str]:
        """Names that ``fields`` may have although the store has not."""
        return []

    @cached_property
    def own_fields(self) -> Mapping[str, Field]:
        return {}

    def own_values(self, key: str, ids: Array, origins: Array) -> Array:
        raise KeyError(key)

    def categories(self, key: str, only_used: bool = False) -> list[str]:
        """By their codes, or ``only_used`` those that some sample has."""
        if not only_used:
            return self.store.categories(self.field_of(key)).tolist()
        labels = read_labels(self.store, self.field_of(key))
        return [text for text in labels.values[labels.sizes(self.used_rows) > 0].tolist() if text is not None]

    # What follows from that. A kind may override these with faster ways.

    def rows_to_read(self, ids: Array) -> tuple[Array, Array]:
        """The distinct rows of some samples, and for each sample what ``unfolded`` needs to find its own."""
        wanted = self.rows_of(ids)
        rows, places = np.unique(wanted, return_inverse=True)
        return rows, places.reshape(wanted.shape)

    def unfolded(self, key: str, read: Rows, places: Array) -> Rows:
        """The rows that each sample in turn has under a key, out of those that were read."""
        return read[_columns(places, self.columns_of(key)).reshape(-1)]

    def rows_read_for_a_sample(self, ranks_in_a_block: int) -> float:
        """On average. Samples that are read together may share rows."""
        return self.rows_in_sample or 1

    @cached_property
    def used_rows(self) -> RowSet:
        """Every row that is part of some sample."""
        if self.rows_in_sample is None:
            return self._ids
        used = np.zeros(self.split.members.end, bool)
        for _, rows in self._slabs():
            used[rows] = True
        return RowSet.from_mask(used)

    @property
    def identity(self) -> str:
        """Equal for two that give the same samples in the same order, given the same seed."""
        return self.split.identity if self._is_whole else derive(self.split.identity, self._ids.digest, *self.layout)

    @property
    def layout(self) -> tuple[int | str, ...]:
        """What decides the rows of a sample, besides its id."""
        return (0, 1) if self.rows_in_sample is None else (str(self.settings()),)

    # What all kinds share

    @cached_property
    def _field_names(self) -> dict[str, str]:
        return self.own_keys(self.options)

    def field_of(self, key: str) -> str:
        return self._field_names.get(key, key)

    def rows_for(self, key: str) -> int | None:
        """The length of the axis that a key gains, or None if it has a single row."""
        columns = self.columns_of(key)
        return self.rows_in_sample if columns is None else None if isinstance(columns, int) else len(columns)

    @property
    def members(self) -> RowSet:
        return self._ids

    @property
    def numbers(self) -> RowSet:
        return self._ids

    @property
    def _is_whole(self) -> bool:
        return not (self._conditions or self.options.limit or self.rows_in_sample)

    def __str__(self) -> str:
        settings = {"where": " and ".join(self._conditions) or None, **self.settings(), "limit": self.options.limit}
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)

    def of(self, split: SplitView, as_in_format_2: bool) -> Self:
        """What the same options choose in some version of the split."""
        is_unchanged = split is self.split and as_in_format_2 == self.as_in_format_2
        return self if is_unchanged else type(self)(split, self.options, as_in_format_2)

    def shuffled(self, epoch: int, seed: int | None = None) -> ShuffledEpoch:
        """The manifest has records to check only for the whole split."""
        return super().shuffled(epoch, seed) if self._is_whole else self.planner.shuffled(epoch, seed)

    def lengths(self, measure: LengthMeasure) -> Array:
        """By id: the room that a sample takes in a batch, for the longest of the measured fields."""
        if measure not in self._lengths:
            by_columns: dict[Any, list[str]] = {}
            for key in measure.fields:
                by_columns.setdefault(self.columns_of(key), []).append(self.field_of(key))
            lengths = (self._lengths_of(names, columns, measure) for columns, names in by_columns.items())
            self._lengths[measure] = reduce(np.maximum, lengths)
        return self._lengths[measure]

    def _lengths_of(self, names: list[str], columns: tuple[int, ...] | int | None, measure: LengthMeasure) -> Array:
        of_rows = np.zeros(self.used_rows.end, np.int32)
        most = min(_LONGEST, measure.max_length or _LONGEST)
        for field in self.store.pick(names):
            for rows, slab in length_slabs(self.store, field, 0, len(of_rows)):
                of_rows[rows] = np.maximum(of_rows[rows], np.minimum(slab, most))
        if self.rows_in_sample is None:
            return of_rows
        lengths, multiple = np.zeros(self._ids.end, np.int32), measure.pad_multiple
        for ids, lines in self._slabs():
            own = of_rows[_columns(lines, columns)].astype(np.int64)
            room = -(-own.max(axis=1, initial=1) // multiple) * multiple * own.shape[1] if multiple else own.sum(axis=1)
            lengths[ids] = np.minimum(room, _LONGEST)
        return lengths

    def _slabs(self) -> Iterator[tuple[Array, Array]]:
        for slab in self._ids.slabs():
            for ids in np.array_split(slab, self.rows_in_sample or 1):
                yield ids, self.rows_of(ids)

    def _meeting_conditions(self) -> RowSet:
        members = self.split.members
        if not self._conditions:
            return members
        mask = matching(self.store, self._conditions, 0, members.end, True, whole_periods=not self.as_in_format_2)
        mask &= members.mask(0, members.end)
        if not mask.any():
            raise UsageError(f"No row of {self.name!r} meets where={' and '.join(self._conditions)!r}. Widen it.")
        return RowSet.from_mask(mask)

    def require_none_erased(self) -> None:
        """Memory and caches may still hold rows that were erased after the repository was opened."""
        opened = self.manifest.opened
        erased = opened.erased
        with suppress(StoreError):  # whatever else has become of the repository, a read reports it
            root = read_root(opened.storage)
            if root and root.get("catalogue") != opened.catalogue.key:
                erased = opened.newest().erased
        if len(erased) and (count := int(self.used_rows.contains(erased).sum())):
            raise Outdated(
                f"{plural(count, 'row')} of {self.name!r} in {opened.storage.url} got erased after it was opened. "
                "Open it again, and make a new loader."
            )


def _columns(lines: Array, columns: tuple[int, ...] | int | None) -> Array:
    return lines if columns is None else lines[:, np.atleast_1d(columns)]


def _conditions(where: Any) -> list[str]:
    conditions = [] if where is None else list(where) if isinstance(where, list | tuple) else [where]
    if not all(isinstance(condition, str) for condition in conditions):
        raise UsageError(
            'where takes a condition such as "site=north", or a list of them. '
            "To choose rows by a mask, store it with repo.add_fields and name that field."
        )
    return conditions
