"""The option ``features``, which chooses entries along the axes of a field by label, position, slice or mask.

``select`` turns a field's entry in ``features`` into a ``FeatureSelection``. The loader and ``Repository.stats`` both
cut rows with that, so they agree on every axis and label.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, offsets_of
from zarrloader.errors import UsageError
from zarrloader.rows import Csr, Dense, Ragged, Rows
from zarrloader.samples.patch_axes import PatchCut
from zarrloader.store.axes import axes_in_words, axis_number, is_whole_number
from zarrloader.store.schema import Field, field_type
from zarrloader.store.store import Store
from zarrloader.text import format_shape, listing, suggest


@dataclass(frozen=True, eq=False)
class SelectedAxis:
    """One axis of a sample, after ``features`` has chosen along it."""

    #: The index of this axis among the stored axes of a sample.
    number: int
    name: str | None
    #: The size after choosing, or None if it differs from sample to sample.
    size: int | None
    labels: Array | None = None
    #: The chosen positions along the stored axis, or None if the whole axis is taken.
    chosen: tuple[int, ...] | None = None
    #: Whether the axis is gone from batches. Choosing a single label removes its axis, as in xarray's `sel`.
    is_dropped: bool = False
    #: Whether the user gave `slice(None)`, which lets the sources of a mix have different labels along this axis.
    takes_any_labels: bool = False
    #: Whether patches are cut along this axis, so that each sample begins at a different place on it.
    is_patched: bool = False

    @property
    def title(self) -> str:
        return f"axis {self.number}" if self.name is None else self.name

    @property
    def positions(self) -> Array:
        return np.arange(self.size or 0) if self.chosen is None else np.array(self.chosen)

    def narrowed(self, places: Sequence[int]) -> SelectedAxis:
        """The axis with only the entries at these indices, which count among the entries that it has now."""
        labels = None if self.labels is None else self.labels[list(places)]
        return replace(self, size=len(places), labels=labels, chosen=tuple(self.positions[list(places)].tolist()))


@dataclass(frozen=True, eq=False)
class FeatureSelection:
    """A stored field, and what is taken along each of its axes."""

    field: Field
    axes: tuple[SelectedAxis, ...]

    @cached_property
    def given(self) -> tuple[SelectedAxis, ...]:
        """The axes that a row has in a batch."""
        return tuple(axis for axis in self.axes if not axis.is_dropped)

    @property
    def field_in_batch(self) -> Field:
        """The field with the shape and axes that a row has in a batch."""
        shape, names = tuple(axis.size for axis in self.given), tuple(axis.name for axis in self.given)
        return replace(self.field, shape=shape, axes=names, layout=self.field.layout if shape else "dense")

    def in_patches(self, cut: PatchCut) -> FeatureSelection:
        """The same selection for patches of the field. An axis along which patches move loses its labels."""
        axes = list(self.axes or (SelectedAxis(number, name, None) for number, name in enumerate(cut.field.axes)))
        for number, (axis, size) in enumerate(zip(axes, cut.field.shape)):
            if number in cut.moving and axis.chosen:
                raise UsageError(
                    f"features chooses along {axis.title} of {self.field.name}, and patch cuts along it too. "
                    "To keep patches within a region, list them with Patches(at=...)."
                )
            if number in cut.moving:
                axes[number] = replace(axis, size=size, labels=None, is_patched=True)
            elif axis.size is None:
                axes[number] = replace(axis, size=size)
        return FeatureSelection(cut.field, tuple(axes))

    def of(self, rows: Rows, keeps_indices_sorted: bool = False) -> Rows:
        """Apply the selection to rows as they are stored."""
        if not self._takes:
            return rows
        if isinstance(rows, Csr):
            chosen = self._of_sparse(rows, keeps_indices_sorted)
            return chosen if self.given else Dense(chosen.to_dense()[:, 0])
        if not isinstance(rows, Ragged):
            return rows.converted(self._of_array)
        if None in self.field.shape[1:]:
            return Ragged.of([self._of_array(row[None])[0] for row in rows.samples()], rows.dtype, len(self.given))
        entries = rows.values.reshape(1, -1, *self.field.shape[1:])
        return Ragged.of_entries(self._of_array(entries)[0], offsets_of(rows.shapes[:, 0]))

    @cached_property
    def _takes(self) -> list[tuple[int, Array]]:
        return [(axis.number + 1, axis.positions) for axis in self.axes if axis.chosen]

    def _of_array(self, values: Array) -> Array:
        for axis, positions in self._takes:
            values = values.take(positions, axis)
        return values.squeeze(tuple(axis.number + 1 for axis in self.axes if axis.is_dropped))

    @cached_property
    def _sparse_tables(self) -> tuple[Array, Array, bool]:
        """For each stored column, whether it is chosen and its new number.

        Then whether the columns change their order.
        """
        ((_, numbers),), (width,) = self._takes, self.field.shape
        new_numbers = np.zeros(width, np.int32)
        new_numbers[numbers] = np.arange(len(numbers))
        return np.isin(np.arange(width), numbers), new_numbers, bool((np.diff(numbers) < 0).any())

    def _of_sparse(self, rows: Csr, keeps_indices_sorted: bool) -> Csr:
        """Choose columns of sparse rows without making the rows dense."""
        marks, new_numbers, is_reordered = self._sparse_tables
        places = kernel.marked_places(rows.indices, marks)
        indices, width = new_numbers.take(rows.indices.take(places)), self.axes[0].size or 0
        chosen = Csr(rows.data.take(places), indices, np.searchsorted(places, rows.indptr), width)
        return chosen.transposed().transposed() if keeps_indices_sorted and is_reordered else chosen


def select_all(store: Store, field: Field) -> FeatureSelection:
    """The selection that takes every entry of a field, with the labels of its axes."""

    def labels(number: int) -> Array | None:
        if field.name in store.fields:
            return None if field.shape[number] is None else store.axis_labels(field, number)
        name = field.axes[number] or ""
        return store.static(name) if name in store.statics and store.statics[name].axes == (name,) else None

    described = enumerate(zip(field.axes, field.shape))
    return FeatureSelection(
        field, tuple(SelectedAxis(number, name, size, labels(number)) for number, (name, size) in described)
    )


def select(store: Store, field: Field, wanted: Any) -> FeatureSelection:
    """Resolve ``wanted``, this field's entry in ``features``: a dict by axis, or the columns of a 2-D field."""
    if field.layout == "ragged" and field.kind not in ("number", "time"):
        raise UsageError(
            f"features is for arrays, and {field.name} holds {field_type(field)}. Choose from it in a transform."
        )
    axes = list(select_all(store, field).axes)
    if not isinstance(wanted, Mapping):
        if field.layout == "ragged" or len(axes) != 1:
            fixed = [axis.number if axis.name is None else axis.name for axis in axes if axis.size]
            example = f"Name an axis, as in features={{{field.name!r}: {{{(fixed or [0])[0]!r}: [...]}}}}."
            raise UsageError(
                f"A list of features is for a field with one axis of columns, and a sample of {field.name} is "
                f"{format_shape(field.shape)}. {example if fixed else 'Choose from it in a transform.'}"
            )
        return FeatureSelection(field, (axes[0].narrowed(_columns(field.name, axes[0], wanted)),))
    named = set()
    for key, own in wanted.items():
        if (number := axis_number(field, key)) is None:
            raise UsageError(f"{field.name} has no axis {key!r} for features. {axes_in_words([field], key)}")
        if number in named:
            raise UsageError(f"features names {axes[number].title} of {field.name} twice. Keep one.")
        named.add(number)
        axes[number] = _along(f"{axes[number].title} of {field.name}", axes[number], own)
    return FeatureSelection(field, tuple(axes))


def labels_in_words(labels: Array) -> str:
    if labels.dtype.kind in "mM":
        import pandas as pd

        return listing(pd.Index(labels).astype(str))
    return listing(labels)


def places_among(known: Array, wanted: Array) -> Array:
    """The index in ``known`` of each wanted label, or -1.

    Labels match whether they were saved as float32 or float64.
    """
    if known.dtype.kind == wanted.dtype.kind == "f":
        narrower = min(known.dtype, wanted.dtype, key=lambda dtype: dtype.itemsize)
        known, wanted = known.astype(narrower), wanted.astype(narrower)
    if known.dtype.kind == wanted.dtype.kind and known.dtype.kind in "mM":
        finer = np.result_type(known, wanted)
        known, wanted = known.astype(finer), wanted.astype(finer)
    if known.tolist() == wanted.tolist() or (known.dtype == wanted.dtype and known.tobytes() == wanted.tobytes()):
        return np.arange(len(known))  # even if labels repeat
    places = {label: place for place, label in enumerate(known.tolist())}
    return np.array([places.get(label, -1) for label in wanted.tolist()], np.int64)


def _along(title: str, axis: SelectedAxis, wanted: Any) -> SelectedAxis:
    """Resolve the entry for one axis in a dict of features. ``title`` names the axis in errors."""
    if isinstance(wanted, slice) and all(part is None for part in (wanted.start, wanted.stop, wanted.step)):
        return replace(axis, takes_any_labels=True)
    if axis.size is None:
        raise UsageError(
            f"features cannot choose along {title}, whose size differs from sample to sample. "
            "Use max_length, or a sample_transform."
        )
    if isinstance(wanted, slice) and axis.labels is not None:
        if not (positions := _sel(title, axis.labels, wanted).tolist()):
            raise UsageError(
                f"features chooses nothing along {title} with {wanted}. A slice runs in the order of the labels, "
                f"which are: {labels_in_words(axis.labels)}."
            )
        return axis.narrowed(positions)
    items = _items(title, axis, wanted)
    if (mask := _masked(title, axis, items)) is not None:
        return axis.narrowed(mask)
    is_single = not isinstance(wanted, slice) and np.array(wanted, object).ndim == 0
    if axis.labels is None:
        positions = [_in_range(title, axis, item) for item in items]
    elif is_single:
        found = _sel(title, axis.labels, items[0])
        if found.ndim:  # a month among days, or a label that repeats
            return axis.narrowed(found.tolist())
        positions = [int(found)]
    else:
        positions = _by_label(title, axis.labels, items)
    return replace(axis.narrowed(_once_each(title, items, positions)), is_dropped=is_single)


def _columns(name: str, axis: SelectedAxis, wanted: Any) -> list[int]:
    """Resolve a plain list of features: names, numbers, a slice or a mask. Numbers are positions, and never labels."""
    items = _items(name, axis, wanted)
    if (mask := _masked(name, axis, items)) is not None:
        return mask
    names = [item for item in items if isinstance(item, str)]
    if names and axis.labels is None:
        raise UsageError(f"The columns of {name} have no names, so features cannot name {names[0]!r}. Give numbers.")
    by_name = dict(zip(names, _by_label(name, axis.labels, names))) if names and axis.labels is not None else {}
    numbers = [by_name[item] if isinstance(item, str) else _in_range(name, axis, item) for item in items]
    return _once_each(name, items, numbers)


def _items(title: str, axis: SelectedAxis, wanted: Any) -> list[Any]:
    """Whatever the user gave for one axis, as a list of Python values."""
    if isinstance(wanted, set | frozenset):
        raise UsageError(f"The features of {title} are a set, which has no order. Give a list.")
    if isinstance(wanted, slice):
        if not all(part is None or is_whole_number(part) for part in (wanted.start, wanted.stop, wanted.step)):
            raise UsageError(f"A slice of the features of {title} takes whole numbers. Give names as a list.")
        items = list(range(axis.size or 0)[wanted]) if wanted.step != 0 else []
    elif hasattr(wanted, "__array__"):
        items = list(np.atleast_1d(np.asarray(wanted)))  # as objects, NumPy's times would turn into integers
    else:
        items = list(wanted) if isinstance(wanted, Sequence) and not isinstance(wanted, str | bytes) else [wanted]
    if not items:
        raise UsageError(f"features chooses no column of {title}. Name some, or leave it out.")
    return [item.item() if isinstance(item, np.generic) and item.dtype.kind in "Ubiu" else item for item in items]


def _masked(title: str, axis: SelectedAxis, items: list[Any]) -> list[int] | None:
    """If the items are a boolean mask, the positions that it chooses. Otherwise None."""
    if not all(isinstance(item, bool) for item in items):
        return None
    if len(items) != axis.size:
        raise UsageError(f"A mask of features needs {axis.size:,} values for {title}, and has {len(items):,}.")
    return _items(title, axis, np.flatnonzero(items))


def _once_each(title: str, items: list[Any], positions: list[int]) -> list[int]:
    counts = Counter(positions)
    if twice := [item for item, position in zip(items, positions) if counts[position] > 1]:
        raise UsageError(f"features has {twice[0]!r} of {title} more than once. Name each once.")
    return positions


def _in_range(title: str, axis: SelectedAxis, item: Any) -> int:
    size = axis.size or 0
    if not is_whole_number(item) or not -size <= item < size:
        advice = f"Give names, or numbers from 0 to {size - 1:,}."
        if axis.labels is None:
            advice = f"It has no labels, so give positions from 0 to {size - 1:,}."
        elif axis.labels.dtype.kind != "O":
            advice = f"A plain list has positions, from 0 to {size - 1:,}. For labels, give {{{axis.name!r}: [...]}}."
        raise UsageError(f"{title} has no feature {item!r}. {advice}")
    return int(item) % size


def _by_label(title: str, labels: Array, items: list[Any]) -> list[int]:
    if labels.dtype.kind in "OU" and all(isinstance(item, str) for item in items):
        return list(_by_text(title, labels, items))
    return _sel(title, labels, items).tolist()


def _by_text(title: str, labels: Array, names: list[str]) -> Iterator[int]:
    """The position of each name.

    Unlike xarray, this accepts an axis on which other names repeat, as those of genes do.
    """
    numbers = {name: number for number, name in enumerate(labels.tolist())}
    if unknown := [name for name in names if name not in numbers]:
        choices = suggest(unknown[0], map(str, numbers))
        raise UsageError(f"{title} has no feature {listing(map(repr, unknown), 5)}. {choices}")
    counts = Counter(labels.tolist())
    for name in names:
        if counts[name] > 1:
            raise UsageError(
                f"The columns {listing(np.flatnonzero(labels == name))} of {title} are all named {name!r}. "
                "Give the number of one in a plain list of features, or give a mask."
            )
        yield numbers[name]


def _sel(title: str, labels: Array, wanted: Any) -> Array:
    """The positions that xarray's ``sel`` takes."""
    import xarray as xr  # it takes a second to import
    from pandas.errors import InvalidIndexError

    index = xr.DataArray(np.arange(len(labels)), {"axis": labels}, "axis")

    def found(key: Any) -> Array | None:
        try:
            return index.sel(axis=key).values
        except InvalidIndexError:
            raise UsageError(f"Labels repeat along {title}, so a list of them is unclear. Give a mask.") from None
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            return None

    if (positions := found(wanted)) is not None and positions.ndim <= 1:
        return positions
    unknown = next((item for item in wanted if found([item]) is None), wanted) if isinstance(wanted, list) else wanted
    raise UsageError(f"{title} has no label {unknown!r}. Its labels are: {labels_in_words(labels)}.")
