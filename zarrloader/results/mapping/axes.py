"""Gives the results of ``map`` the names and coordinates of the input axes that they correspond to.

If a function turns (lat, lon) into a result of the same sizes, that result lies on the same grid in xarray.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

from zarrloader.arrays import Array, Shape
from zarrloader.batches.source import StoreSource
from zarrloader.results.mapping.inputs import InputBatches
from zarrloader.store.schema import SAMPLE, is_encoded
from zarrloader.store.store import Store
from zarrloader.writing.comparing import are_same_values
from zarrloader.writing.specs import DatasetGrid, FieldSpec, StaticSpec

#: A result takes its last axes from an input's only if at least this many match. A single axis could easily be as long
#: as an embedding by chance.
_FEWEST_TRAILING_AXES = 2


class _ResultAxis(NamedTuple):
    name: str | None
    size: int | None
    labels: Array | None = None
    #: Whether this is the store's dimension of that name, complete and in its stored order.
    is_stored: bool = False
    #: Whether this is an axis of offsets of which none lies ahead. A forecast of as many steps must not get its labels.
    is_past: bool = False

    def equals(self, other: _ResultAxis) -> bool:
        if self.labels is None or other.labels is None:
            return self.labels is other.labels and self == other
        return self.name == other.name and are_same_values(self.labels, other.labels)


def with_axes(
    specs: Sequence[FieldSpec], inputs: InputBatches, store: Store, tell: Callable[[str], None]
) -> list[FieldSpec]:
    """The specs with their axes named. ``store`` is the state that the results will be added to.

    ``tell`` gets a notice for each result that has an axis whose name is in doubt.
    """
    source = inputs.source
    # Batches include added fields by default. Those are consulted last, so that they do not make the axes ambiguous.
    unasked = [key for key in source.fields if key in store.catalogue.added and key not in inputs.spec.needed]
    entries = [axes for key in source.fields if key not in unasked for axes in _axes_in_batch(source, key)]
    others = [axes for key in unasked for axes in _axes_in_batch(source, key)]

    def axes_of(spec: FieldSpec) -> list[_ResultAxis]:
        if spec.axes:
            return _own_axes(spec, entries)
        found = _inferred(spec.shape, alike := _alike(spec.shape, entries))
        if not any(axis.name for axis in found):
            found = _inferred(spec.shape, alike := _alike(spec.shape, entries + others))
        if choices := _other_choices(found, alike):
            tell(
                f"The shape of the result {spec.name!r} does not show what all its axes mean, so not all are labelled. "
                f"For an input's labels, return {' or '.join(choices)}, and for others a DataArray. "
                "Pass replace=True to label a stored result."
            )
        return found

    return [_placed(spec, axes_of(spec), store) for spec in specs]


def names_in_batch(source: StoreSource, key: str) -> dict[int, str | None]:
    """The name of each axis that a key has in a batch, by the axis's stored number.

    It is the dimension's name, if any.
    """
    field, given = source.fields[key], source.selection(key).given
    if key in source.samples.own_fields or is_encoded(field):
        return {axis.number: axis.name for axis in given}
    dims = source.samples.store.dimensions(field)[1:]
    return {axis.number: dims[axis.number] if axis.name and field.shape[axis.number] else axis.name for axis in given}


def _axes_in_batch(source: StoreSource, key: str) -> list[list[_ResultAxis]]:
    """The axes that a key has in one sample. If a sample has several rows, the axes of one row are listed too."""
    row = []
    for axis, name in zip(source.selection(key).given, names_in_batch(source, key).values()):
        row.append(_ResultAxis(name, axis.size, axis.labels if name else None, is_stored=axis.chosen is None))
    if added := source.samples.added_axis(key):
        name, offsets = added
        is_past = offsets is not None and bool(offsets.astype(int).max() <= 0)
        return [[_ResultAxis(name, source.samples.rows_for(key), offsets, is_past=is_past), *row], row]
    return [row]


def _alike(shape: Shape, entries: list[list[_ResultAxis]]) -> list[list[_ResultAxis]]:
    """The axes of the inputs that have a result's shape, or else the last axes of those that match it best."""

    def ending_like(length: int) -> list[list[_ResultAxis]]:
        endings = (axes[len(axes) - length :] for axes in entries if len(axes) >= length)
        return [axes for axes in endings if tuple(axis.size for axis in axes) == shape[len(shape) - length :]]

    alike = [axes for axes in entries if tuple(axis.size for axis in axes) == shape]
    for length in range(len(shape), _FEWEST_TRAILING_AXES - 1, -1):
        alike = alike or ending_like(length)
    return alike


def _inferred(shape: Shape, alike: list[list[_ResultAxis]]) -> list[_ResultAxis]:
    """A result's axes, named wherever the inputs that are like it leave no doubt."""
    named = []
    for axes in zip(*alike):
        # An input that has no name for an axis does not contradict the others.
        first, *others = [axis for axis in axes if axis.name] or axes[:1]
        named.append(first if all(map(first.equals, others)) and not first.is_past else _ResultAxis(None, first.size))
    return [*(_ResultAxis(None, size) for size in shape[: len(shape) - len(named)]), *named]


def _other_choices(found: list[_ResultAxis], alike: list[list[_ResultAxis]]) -> list[str]:
    """What the function would return to get the axes of each input that has a name which ``found`` lacks."""
    choices = []
    for axes in alike:
        names = [None] * (len(found) - len(axes)) + [axis.name for axis in axes]
        if any(name and not axis.name for name, axis in zip(names, found)):
            dims = (name or axis.name or f"dim_{number}" for number, (name, axis) in enumerate(zip(names, found), 1))
            choices.append(f"({(SAMPLE, *dims)}, values)")
    return list(dict.fromkeys(choices))


def _own_axes(spec: FieldSpec, entries: list[list[_ResultAxis]]) -> list[_ResultAxis]:
    """The axes of a result that names them. An axis without a coordinate gets the one that it has in the batch."""
    statics = spec.grid.statics if spec.grid else ()
    coordinates = {each.name: each.values for each in statics if each.axes == (each.name,)}
    axes = []
    for name, size in zip(spec.axes, spec.shape):
        alike = [axis for axis in chain(*entries) if name and (axis.name, axis.size) == (name, size)]
        if name in coordinates:
            axes.append(_ResultAxis(name, size, coordinates[name]))
        elif alike:
            axes.append(alike[0] if all(map(alike[0].equals, alike)) else _ResultAxis(name, size))
        else:
            axes.append(_ResultAxis(name, size, is_stored=True))
    return axes


def _placed(spec: FieldSpec, axes: list[_ResultAxis], store: Store) -> FieldSpec:
    names = [_name_in(store, axis, spec.name) for axis in axes]
    if not any(names):
        return spec
    grid = spec.grid or DatasetGrid()
    renamed = {old: new for old, new in zip(spec.axes, names) if old and new}
    statics = [
        replace(
            each,
            name=renamed.get(each.name, each.name),
            axes=tuple(renamed.get(axis, axis) for axis in each.axes),
        )
        for each in grid.statics
    ]
    for name, axis in zip(names, axes):
        if name and axis.labels is not None and not axis.is_stored and all(each.name != name for each in statics):
            attributes = store.attributes(axis.name) if axis.name in store.statics else {}
            statics.append(StaticSpec(name, (name,), axis.labels, attributes, is_coordinate=True))
    return replace(spec, axes=tuple(names), grid=DatasetGrid(tuple(statics), grid.attributes, "the function's result"))


def _name_in(store: Store, axis: _ResultAxis, key: str) -> str | None:
    """The name under which to store an axis. If the store's axis of that name has other labels, it gets a number."""
    if axis.name is None or axis.size is None or axis.is_stored:
        return axis.name
    others = [field for field in store.fields.values() if field.name != key]
    sizes = {dim: size for field in others for dim, size in zip(store.dimensions(field)[1:], field.shape)}
    for static in (static for static in store.statics.values() if not static.is_coordinate):
        sizes |= zip(static.axes, static.shape)

    def fits(name: str) -> bool:
        if name not in sizes:
            return True
        if name in store.statics:
            return axis.labels is not None and are_same_values(axis.labels, store.static(name))
        return sizes[name] == axis.size and axis.labels is not None

    return next(filter(fits, chain([axis.name], (f"{axis.name}_{number}" for number in count(1)))))
