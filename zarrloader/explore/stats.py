"""Computes the mean, spread and extremes of fields in one pass over a split, for ``repo.stats`` and the report.

The rows are read in slabs of a few MB, whose ``Moments`` are then merged. An axis of a sample is either kept, so that
each index has its own statistics, or pooled together with the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, is_long_integer, spans, whole_box
from zarrloader.batches.features import FeatureSelection, SelectedAxis, select, select_all
from zarrloader.batches.scaling import Scaling
from zarrloader.batches.standardising import Standardiser
from zarrloader.errors import UsageError
from zarrloader.explore.layouts import dense, functions_for
from zarrloader.explore.moments import Moments
from zarrloader.machine import free_memory, usable_cores
from zarrloader.manifest.split_view import SplitView
from zarrloader.media import as_values
from zarrloader.rows import Dense, Ragged, Rows
from zarrloader.rows.streamed import is_large
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.axes import axes_in_words, axis_number, static_field
from zarrloader.store.large_rows import large_rows_apart, row_in_chunks, shape_if_large, take_or_stream
from zarrloader.store.schema import Field, content_of, field_type, is_encoded, sample_bytes
from zarrloader.store.sizes import decoded_size
from zarrloader.store.store import Store
from zarrloader.text import listing, suggest

_SLAB_BYTES = 4 << 20
_MOST_THREADS = 8
#: The memory that all threads may hold together, unless a single slab needs more.
_MOST_BYTES = 256 << 20
#: The memory that one feature takes while a slab's moments are computed and merged.
_FEATURE_BYTES = 160


class Stats(dict[str, Any]):
    """The statistics of one field. Each is available as a key and as an attribute.

    Attributes
    ----------
    mean, std : numpy.ndarray
        The mean and the standard deviation of the finite values, with one entry for each index of the kept axes.
    min, max : numpy.ndarray
        The extremes, which leave out missing values.
    nan_count : numpy.ndarray
        The number of missing values.
    rows : int
        The number of rows that were read.
    standardise : callable
        A ``transform`` for a loader, which brings the field to mean 0 and standard deviation 1.
    restore : callable
        The inverse of ``standardise``.
    """

    def __init__(self, values: Mapping[str, Any], scaling: Scaling) -> None:
        super().__init__(values)
        self.standardise = Standardiser((scaling,))
        self.restore = Standardiser((scaling,), restores=True)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, name: str) -> Stats:
        """Let ``stats["x"]`` return these statistics of x, so that code written for several fields works for one."""
        if name != self.standardise.scalings[0].name:
            raise KeyError(name)
        return self


class StatsByField(dict[str, Stats]):
    """Each field's ``Stats``, with ``standardise`` and ``restore`` for all of them."""

    def __init__(self, by_field: Mapping[str, Stats]) -> None:
        super().__init__(by_field)
        scalings = tuple(own.standardise.scalings[0] for own in by_field.values())
        self.standardise = Standardiser(scalings)
        self.restore = Standardiser(scalings, restores=True)

    def __getattr__(self, name: str) -> Any:
        first = next(iter(self), None)
        if first is None or name not in self[first]:
            raise AttributeError(name)
        if len(self) > 1:
            raise AttributeError(f"Each of {listing(self)} has its own {name}. Use stats[{first!r}].{name}.")
        return self[first][name]


class _PartialStats(NamedTuple):
    """The moments of some of the rows."""

    rows: int
    #: This is None if the rows have no values.
    moments: Moments | None

    def merged(self, other: _PartialStats) -> _PartialStats:
        both = self.moments.merged(other.moments) if self.moments and other.moments else self.moments or other.moments
        return _PartialStats(self.rows + other.rows, both)


_NO_ROWS = _PartialStats(0, None)


@dataclass(frozen=True)
class _Pooling:
    """Computes one field's statistics, for a choice of features and of kept axes."""

    selection: FeatureSelection
    #: The numbers of the stored axes that are kept, in ascending order.
    kept: tuple[int, ...]
    #: The names of all the store's fields.
    stored_names: frozenset[str]
    is_static: bool = False

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of each statistic, which has only the kept axes."""
        return tuple(self.selection.axes[number].size or 0 for number in self.kept)

    def part_of(self, stored: Rows) -> _PartialStats:
        """The moments of rows that are in memory."""
        field, given = self.selection.field, self.selection.given
        kept = tuple(place for place, axis in enumerate(given) if axis.number in self.kept)
        rows = self.selection.of(stored)
        with np.errstate(all="ignore"):
            if isinstance(rows, Ragged):
                every_axis = tuple(range(len(kept)))
                parts = (_PartialStats(0, dense.moments(Dense(each), every_axis)) for each in self._entries(rows, kept))
                return reduce(_PartialStats.merged, parts, _PartialStats(len(rows), None))
            moments = functions_for(field).moments if given else dense.moments
            return _PartialStats(0 if self.is_static else len(rows), moments(rows, kept) if len(rows) else None)

    def part_in_store(self, store: Store, rows: Array) -> _PartialStats:
        """Read some rows, and return their moments.

        A very large row is read in boxes. Each box spans the whole of every axis that is kept, or along which features
        are chosen.
        """
        field = store.field(self.selection.field.name)
        if len(groups := large_rows_apart(store, [field], rows)) > 1:
            return reduce(_PartialStats.merged, (self.part_in_store(store, group) for group in groups))
        is_large_row = len(rows) == 1 and shape_if_large(store, field, int(rows[0]))
        if not is_large_row or not (row := row_in_chunks(store, field, int(rows[0]))):
            return self.part_of(take_or_stream(store, field, rows).in_memory()) if len(rows) else _NO_ROWS
        is_whole = (axis.number in self.kept or axis.chosen for axis in self.selection.axes)
        chunk = tuple(length if whole else step for whole, length, step in zip(is_whole, row.shape, row.chunk))
        boxes = row._replace(chunk=chunk).parts(whole_box(row.shape), _SLAB_BYTES)
        return reduce(_PartialStats.merged, (self.part_of(Dense(values[None])) for _, values in boxes))._replace(rows=1)

    def _entries(self, rows: Ragged, kept: tuple[int, ...]) -> Iterator[Array]:
        """Yield the values of ragged rows, in arrays that have one pooled axis and then the kept axes."""
        field, last = self.selection.field, range(-len(kept), 0)
        if is_encoded(field):  # a sample at a time, since they grow when decoded
            samples = (as_values(rows[row : row + 1], content_of(field))[0] for row in range(len(rows)))
            for sample in samples:
                if sample is not None and sample.size:
                    yield np.moveaxis(sample, kept, last).reshape(-1, *self.shape)
        elif rows.values.size and [axis - len(self.selection.given) for axis in kept] == list(last):
            yield rows.values.reshape(-1, *self.shape)
        elif rows.values.size:
            yield np.concatenate([np.moveaxis(each, kept, last).reshape(-1, *self.shape) for each in rows.samples()])

    def stats(self, part: _PartialStats) -> Stats:
        """Turn the moments of all the rows into the result."""
        dtype = self.selection.field.dtype
        is_time = dtype.kind in "mM"
        with np.errstate(all="ignore"):
            total = part.moments
            if total is None:
                nothing = np.full((1, math.prod(self.shape)), np.nan).astype(dtype if is_time else float)
                total = dense.moments(Dense(nothing), (0,))
                total = replace(total, missing=total.missing - 1)
            has_values, is_constant = total.count > 0, total.low == total.high
            base, rest = np.where(has_values, total.base, 0), np.where(has_values, total.rest, 0)
            if not is_long_integer(dtype) and (is_exact := is_constant & has_values).any():
                base, rest = np.where(is_exact, total.low, base), np.where(is_exact, 0, rest)
            spread = np.where(has_values & ~is_constant, np.sqrt(total.squares / total.count), 0)
            base, rest, spread = (each.reshape(self.shape) for each in (base, rest, spread))
            scaling = Scaling(self.selection, self.kept, base, rest, spread, self.stored_names, self.is_static)
            mean, std = (np.where(has_values.reshape(self.shape), each, np.nan) for each in (base + rest, spread))
            if is_time:
                shape = [axis.size if axis.number in self.kept else 1 for axis in self.selection.given]
                mean = scaling.restored((mean * 0).reshape(shape)).reshape(self.shape)
                std = np.rint(std).astype(dtype.str.replace("M", "m"))
        counted = {"min": total.low, "max": total.high, "nan_count": total.missing}
        values = {"mean": mean, "std": std} | {key: each.reshape(self.shape) for key, each in counted.items()}
        return Stats(values | {"rows": part.rows}, scaling)


def has_stats(field: Field) -> bool:
    return field.kind == "number" and field.dtype.kind != "c"


def feature_shape(field: Field) -> tuple[int, ...]:
    """The axes that are kept by default: those after the last axis whose length varies."""
    shape = field.shape
    return shape[len(shape) - shape[::-1].index(None) :] if None in shape else shape


def accumulate(store: Store, field: Field, slabs: Iterable[Array]) -> Stats:
    """Compute a field's statistics over some slabs of row numbers, for the report. Very many features are pooled."""
    are_many = is_large(sample_bytes(feature_shape(field), field.dtype))
    pooling = _pooling(store, select_all(store, field), () if are_many else None)
    return pooling.stats(reduce(_PartialStats.merged, (pooling.part_in_store(store, rows) for rows in slabs), _NO_ROWS))


def split_stats(split: SplitView, fields: Any, keep: Any, features: Any) -> Stats | StatsByField:
    """Do the work of ``repo.stats``, whose docstring describes the arguments."""
    store, names = split.store, _names(fields)
    wanted = _features_by_field(store, names, features)
    selections = [_selection(store, name, wanted) for name in names]
    axes = None if keep is None else _kept_axes(keep, [selection.field for selection in selections])
    poolings = [_pooling(store, own, axes) for own in selections]
    found = {name: pooling.stats(_read(split, pooling)) for name, pooling in zip(names, poolings)}
    return found[fields] if isinstance(fields, str) else StatsByField(found)


def _read(split: SplitView, pooling: _Pooling) -> _PartialStats:
    """Read a split's rows on several threads, and merge their moments."""
    store, members, name = split.store, split.members, pooling.selection.field.name
    if pooling.is_static:
        return pooling.part_of(Dense(store.static(name)[None]))
    field = store.field(name)

    def part(span: tuple[int, int]) -> _PartialStats:
        return pooling.part_in_store(store, np.flatnonzero(members.mask(*span)) + span[0])

    _require_room(pooling)
    slab_rows = store.slab_rows(field, _SLAB_BYTES)
    held = 3 * slab_rows * store.row_bytes(field) + _FEATURE_BYTES * math.prod(pooling.shape)
    threads = min(usable_cores(), _MOST_THREADS, int(_MOST_BYTES / held), -(-store.rows // slab_rows))
    # The parts are merged in the store's order, so the threads change no bit of the result.
    parts = parallel_map(part, spans(0, store.rows, slab_rows), threads, threads + 1)
    with closing(parts), np.errstate(all="ignore"):
        return reduce(_PartialStats.merged, parts, _NO_ROWS)


def _require_room(pooling: _Pooling) -> None:
    if is_large(size := math.prod(pooling.shape)) and _FEATURE_BYTES * size > free_memory():
        raise UsageError(
            f"Statistics for each of the {size:,} values in a sample of {pooling.selection.field.name} do not fit in "
            "memory. Pool them all with keep=(), or name a short axis in keep."
        )


def _names(fields: Any) -> list[str]:
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"stats takes the name of a field, or a list of names, not {fields!r}.")
    return list(dict.fromkeys(names))


def _features_by_field(store: Store, names: Sequence[str], features: Any) -> Mapping[str, Any]:
    """Turn the argument ``features`` into a dict by field.

    A loader's dict is accepted even if it has further fields.
    """
    if features is None:
        return {}
    variables = {*names, *store.fields, *(name for name, own in store.statics.items() if not own.is_coordinate)}
    if isinstance(features, Mapping):
        # An axis may have the name of another field.
        are_axes = len(names) == 1 and not features.keys().isdisjoint(_field(store, names[0]).axes)
        if (features.keys() <= variables and not are_axes) or (len(names) == 1 and names[0] in features):
            return features
    if len(names) == 1:
        return {names[0]: features}
    odd = [name for name in features if name not in variables] if isinstance(features, Mapping) else []
    cause = f" {odd[0]!r} is not a field. {suggest(str(odd[0]), names)}" if odd else ""
    raise UsageError(f"For several fields, features must be a dict by field, as a loader's is.{cause}")


def _field(store: Store, name: str) -> Field:
    if name not in store.fields and name not in store.statics:
        raise UsageError(f"There is no field {name!r}. {suggest(name, [*store.fields, *store.statics])}")
    return store.field(name) if name in store.fields else static_field(store, name)


def _selection(store: Store, name: str, features: Mapping[str, Any]) -> FeatureSelection:
    """The chosen features of a field. An image or a sound gets the axes that it has once it is decoded."""
    field = _field(store, name)
    if not (has_stats(field) or is_encoded(field) or field.kind == "time"):
        raise UsageError(f"The field {name!r} holds {field_type(field)} values. Statistics need real numbers or times.")
    if name in features:
        return select(store, field, features[name])
    if not is_encoded(field):
        return select_all(store, field)
    shape = decoded_size(store, field).shape or (None,)
    has_channels = field.kind == "audio" or field.decoding == "rgb"
    axes = (*[None] * (len(shape) - 1), "channel" if has_channels else None)
    described = tuple(SelectedAxis(number, *each) for number, each in enumerate(zip(axes, shape)))
    return FeatureSelection(replace(field, shape=shape, axes=axes), described)


def _kept_axes(keep: Any, fields: Sequence[Field]) -> list[Any]:
    keys = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str | bytes) else [keep]
    for key in keys:
        if all(axis_number(field, key) is None for field in fields):
            names = listing(field.name for field in fields)
            raise UsageError(f"keep names {key!r}, which is no axis of {names}. {axes_in_words(fields, key)}")
    return keys


def _pooling(store: Store, selection: FeatureSelection, keep: Sequence[Any] | None) -> _Pooling:
    is_static = selection.field.name not in store.fields
    field = selection.field
    if keep is not None:
        numbers = {axis_number(field, key) for key in keep}
    else:  # a static variable has one value in each place, and so no spread there
        numbers = set() if is_static else set(range(len(field.shape) - len(feature_shape(field)), len(field.shape)))
    kept = [axis for axis in selection.given if axis.number in numbers]
    if (axis := next((each for each in kept if each.size is None), None)) is not None:
        raise UsageError(
            f"keep names {axis.title} of {field.name}, whose size differs from sample to sample. "
            "Keep only axes of one size."
        )
    return _Pooling(selection, tuple(axis.number for axis in kept), frozenset(store.fields), is_static)
