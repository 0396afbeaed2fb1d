"""The class ``Samples``, in which each sample is one row. Every other kind of sample is a subclass.

``loader/options.py`` picks the kind. The order, the reader and the collation ask it which rows a sample needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import Outdated, StoreError, UsageError
from zarrloader.manifest.conditions import fields_of, matching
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
    #: Only patches depend on these two. `open_source` has turned `fields` into a tuple of names by then.
    fields: Any = None
    shuffle: bool | None = None


class LengthMeasure(NamedTuple):
    """How the length of a sample is measured, for ``max_tokens`` and ``group_by_length``."""

    fields: tuple[str, ...]
    max_length: int | None
    #: Padded lengths are rounded up to a multiple of this. It is None if rows are not padded.
    pad_multiple: int | None


class Samples(SplitView):
    """The samples of a split that remain after ``where`` and ``limit``. The manifest itself is not changed.

    A sample's id is the number of one row, which batches give as ``_row``. ``members`` has the ids, and ``rows`` counts
    them. A subclass whose samples have several rows sets ``rows_in_sample`` in ``choose``, and defines ``rows_of``.
    """

    # What messages call one sample.
    noun = "row"
    #: How many rows a sample needs. It is None where a sample is a single row.
    rows_in_sample: int | None = None
    #: For patches: how each key is cut. A key that is not listed comes whole.
    cuts: Mapping[str, PatchCut] = {}

    def __init__(self, split: SplitView, options: SampleOptions, as_in_format_2: bool = False) -> None:
        """With ``as_in_format_2``, the options mean what they did for a run from a state of format 1 or 2."""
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
        """The rows of each sample, as a table with a line for each sample and ``rows_in_sample`` columns."""
        return ids[:, None]

    def settings(self) -> dict[str, Any]:
        """The kind's options that are not at their defaults, for messages."""
        return {}

    # A subclass overrides these three if it adds keys to the batch, or if a key has only some of a sample's rows.

    @classmethod
    def own_keys(cls, options: SampleOptions) -> dict[str, str]:
        """The keys that the kind adds to a batch, each with the name of its field."""
        return {}

    def columns_of(self, key: str) -> tuple[int, ...] | int | None:
        """Which columns of ``rows_of`` a key takes.

        None means all of them, and a plain int gives the key no new axis.
        """
        return None

    def added_axis(self, key: str) -> tuple[str | None, Array | None] | None:
        """The name and the labels of the axis that a key gains, if it gains one."""
        return None if self.rows_for(key) is None else (None, None)

    # A subclass overrides the following if a row has several samples. The order then shuffles sample numbers, which
    # these methods turn into ids.

    def for_order(self, shuffle: bool) -> Self:
        """The samples for a shuffled or an unshuffled order. Patches differ between the two."""
        return self

    def ids_of(self, numbers: Array) -> Array:
        return numbers

    def with_ids(self, epoch: Epoch, seed: str) -> Epoch:
        """The epoch with ids in place of sample numbers. ``seed`` differs from epoch to epoch."""
        return epoch

    def row_numbers(self, ids: Array) -> Array:
        """The row of each sample, which batches give as ``_row``."""
        return ids

    def origins(self, ids: Array) -> Array:
        return np.zeros((len(ids), 0), np.int64)

    @property
    def origin_axes(self) -> int:
        return 0

    def box_reader(self, key: str) -> BoxReader:
        raise KeyError(key)

    # A subclass overrides the following if it supplies the values of some keys itself, as a table of patches does.

    @classmethod
    def listed_keys(cls, options: SampleOptions) -> list[str]:
        """The names that the option ``fields`` may include although the store has no such field."""
        return []

    @cached_property
    def own_fields(self) -> Mapping[str, Field]:
        return {}

    def own_values(self, key: str, ids: Array, origins: Array) -> Array:
        raise KeyError(key)

    def categories(self, key: str, only_used: bool = False) -> list[str]:
        """The texts of a categorical key in the order of their codes.

        With ``only_used``, just those that a sample has.
        """
        if not only_used:
            return self.store.categories(self.field_of(key)).tolist()
        labels = read_labels(self.store, self.field_of(key))
        return [text for text in labels.values[labels.sizes(self.used_rows) > 0].tolist() if text is not None]

    # These methods follow from the ones above. A subclass may override them with faster ones.

    def rows_to_read(self, ids: Array) -> tuple[Array, Array]:
        """The distinct rows that these samples need, and the places of each sample's rows among them."""
        wanted = self.rows_of(ids)
        rows, places = np.unique(wanted, return_inverse=True)
        return rows, places.reshape(wanted.shape)

    def rows_by_sample(self, key: str, read: Rows, places: Array) -> Rows:
        """Pick one key's rows for each sample in turn out of the rows that were read. Shared rows are repeated."""
        return read[_columns(places, self.columns_of(key)).reshape(-1)]

    def rows_read_for_a_sample(self, ranks_in_a_block: int) -> float:
        """The average number of stored rows that are read for one sample. Samples of one window may share rows."""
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
        """A digest for saved states.

        It is equal for two objects that give the same samples in the same order for one seed.
        """
        return (
            self.split.identity
            if self._is_whole
            else derive(self.split.identity, self._ids.digest, *self.identity_parts)
        )

    @property
    def identity_parts(self) -> tuple[int | str, ...]:
        """The settings that decide which rows a sample has, besides its id. They are part of ``identity``."""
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
        """Whether the samples are exactly the split's rows."""
        return not (self._conditions or self.options.limit or self.rows_in_sample)

    def __str__(self) -> str:
        settings = {"where": " and ".join(self._conditions) or None, **self.settings(), "limit": self.options.limit}
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)

    def in_version(self, split: SplitView, as_in_format_2: bool) -> Self:
        """The samples that the same options choose in ``split``, which may be another version of this split."""
        is_unchanged = split is self.split and as_in_format_2 == self.as_in_format_2
        return self if is_unchanged else type(self)(split, self.options, as_in_format_2)

    def shuffled(self, epoch: int, seed: int | None = None) -> ShuffledEpoch:
        """A shuffled epoch. It is checked against the manifest's record only if the samples are the whole split."""
        return super().shuffled(epoch, seed) if self._is_whole else self.planner.shuffled(epoch, seed)

    def lengths(self, measure: LengthMeasure) -> Array:
        """An array, indexed by id, of the length that each sample takes in a batch.

        The longest measured field counts.
        """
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
        for name in set(fields_of(self._conditions)).intersection(self.listed_keys(self.options)):
            if name not in self.store.fields:
                raise UsageError(
                    f"where chooses stored rows, and {name} is a column of the table in at=. Filter that table "
                    f"instead, as in Patches(shape, at=table[table[{name!r}] == ...])."
                )
        mask = matching(self.store, self._conditions, 0, members.end, True, whole_periods=not self.as_in_format_2)
        mask &= members.mask(0, members.end)
        if not mask.any():
            raise UsageError(
                f"No row of {self.name!r} meets where={' and '.join(self._conditions)!r}. Loosen the condition."
            )
        return RowSet.from_mask(mask)

    def require_none_erased(self) -> None:
        """Refuse to go on if rows of these samples have been erased.

        Memory and caches might still hold their values.
        """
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
