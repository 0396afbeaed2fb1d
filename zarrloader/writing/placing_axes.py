"""Adds new fields to a store's description, and gives their axes and static arrays names that are free.

``Describer.add_fields`` is the only way in. Two axes share a dimension if they have the same name, size and coordinate.
Otherwise the later one gets a number, as in ``lat_1``.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from zarrloader.arrays import Array, text_array
from zarrloader.store.attributes import NO_ATTRIBUTES
from zarrloader.store.description import FieldDescription
from zarrloader.store.schema import safe_name
from zarrloader.writing.comparing import are_same_values
from zarrloader.writing.description_draft import NO_GRID, DescriptionDraft, by_grid, given_labels, numbered, usual_dims
from zarrloader.writing.specs import DatasetGrid, FieldSpec, StaticSpec


def place_fields(draft: DescriptionDraft, specs: Sequence[FieldSpec]) -> None:
    """Describe fields that are new, or that get a new value in every row."""
    specs = [spec for spec in specs if not _keeps_description(draft, spec)]
    for spec in specs:
        _forget(draft, spec)
    draft.shapes |= {spec.name: spec.shape for spec in specs}
    make_room_for(draft, specs)
    draft.row_coordinates = {spec.name for spec in specs if spec.is_coordinate and len(spec.shape) == 1}
    # Fields of one write may lie on different grids, which then get different dimensions. But a field must agree with
    # the dimensions that were stored before this write.
    stored = {*draft.sizes(), *draft.statics}
    placed = [(grid, own, _place_axes(draft, grid, own, stored)) for grid, own in by_grid(specs)]
    disputed = _disputed_scalars([grid for grid, _, _ in placed])
    for grid, own, dims in placed:
        _add_statics(draft, grid, dims, own, stored, disputed)
        draft.attributes = draft.encoded({**grid.attributes, **json.loads(draft.attributes)}, "the data set")
    for spec in specs:
        _label_features(draft, spec)


def _keeps_description(draft: DescriptionDraft, spec: FieldSpec) -> bool:
    """Whether a replaced field keeps its description. It does if the new values bring none, and have the old shape."""
    is_bare = not (any(draft.named_axes(spec)) or spec.attributes or spec.feature_columns)
    return is_bare and draft.shapes.get(spec.name) == spec.shape and _keeps_features(draft, spec)


def _keeps_features(draft: DescriptionDraft, spec: FieldSpec) -> bool:
    stored = draft.base.features(spec.name) if draft.base and spec.name in draft.base.fields else None
    return stored is None or not spec.features or tuple(stored.tolist()) == spec.features


def _forget(draft: DescriptionDraft, spec: FieldSpec) -> None:
    """Remove a replaced field from the description, along with the coordinates that nothing else uses."""
    if spec.name not in draft.shapes:
        return
    own = set(draft.dims_of(spec.name))
    if draft.shapes[spec.name] == spec.shape and _keeps_features(draft, spec):
        own -= set(usual_dims(spec.name, spec.shape))
    sizes, known = dict(zip(spec.axes, spec.shape)), draft.fields.get(spec.name)
    for axis, dim, size in zip(known.axes, known.dims, draft.shapes[spec.name]) if known else ():
        labels, coordinate = given_labels(spec.grid or NO_GRID, axis, size, spec), draft.coordinate(dim)
        if dim and sizes.get(axis) == size and not (labels and coordinate and not draft.has_values(coordinate, labels)):
            own.discard(dim)
    draft.fields.pop(spec.name, None)
    del draft.shapes[spec.name]
    own -= {dim for name in draft.shapes for dim in draft.dims_of(name)}
    own -= {dim for static in draft.statics.values() if not static.is_coordinate for dim in static.axes}
    draft.statics = {name: static for name, static in draft.statics.items() if own.isdisjoint(static.axes)}


def make_room_for(draft: DescriptionDraft, specs: Sequence[FieldSpec]) -> None:
    """Rename the dimensions and the static arrays whose names these fields need."""
    needed = {name.casefold() for spec in specs for name in (spec.name, *usual_dims(spec.name, spec.shape))}
    if not needed:
        return
    for old in (dim for dim in draft.sizes() if dim.casefold() in needed):
        new = draft.free_name(old, also_taken=needed)
        draft.add_notice(f"The name {old!r} is taken by a field, so that axis becomes {new} in xarray.")
        for name, known in draft.fields.items():
            draft.fields[name] = replace(known, dims=tuple(new if dim == old else dim for dim in known.dims))
        for name, static in draft.statics.items():
            draft.statics[name] = replace(static, axes=tuple(new if dim == old else dim for dim in static.axes))
        if old in draft.statics:
            _rename(draft, old, new)
    for static in list(draft.statics.values()):
        if static.name.casefold() in needed and static.axes != (static.name,):
            _rename(draft, static.name, draft.free_name(static.source_name, static.is_column, needed))


def _rename(draft: DescriptionDraft, old: str, new: str) -> None:
    values = draft.values(draft.statics[old])
    draft.keep(replace(draft.statics.pop(old), name=new), values)


def _place_axes(
    draft: DescriptionDraft, grid: DatasetGrid, specs: list[FieldSpec], stored: set[str]
) -> dict[str, str | None]:
    """Describe the fields of one grid, and return the dimension that each of its axes has become."""
    dims: dict[str, str | None] = {}
    for spec in specs:
        axes, own = draft.named_axes(spec), list[str | None]()
        dims |= {name: None for name, axis in zip(spec.axes, axes) if name and not axis}
        attributes = draft.encoded(spec.attributes, spec.name, spec.dtype)
        for name, axis, size in zip(spec.axes or axes, axes, spec.shape):
            labels = given_labels(grid, name, size, spec) if axis else None
            dim = _dimension(draft, axis, size, labels, spec.name, stored, own) if axis and size else None
            own.append(dim)
            if name and axis:
                dims.setdefault(name, dim)
            # The field is recorded after every axis, so that its next axis finds this one's name taken.
            padded = (*own, *[None] * (len(axes) - len(own)))
            draft.fields[spec.name] = FieldDescription(axes, padded)
        known = FieldDescription(axes, tuple(own), attributes, spec.is_coordinate)
        draft.fields[spec.name] = known
        if not any(axes) and attributes == NO_ATTRIBUTES and not spec.is_coordinate:
            del draft.fields[spec.name]
    return dims


def _dimension(
    draft: DescriptionDraft,
    axis: str,
    size: int,
    labels: StaticSpec | None,
    owner: str,
    stored: set[str],
    used: Sequence[str | None],
) -> str:
    """The dimension for an axis: the first of that name that has the same size and coordinate, or else a new one."""
    sizes, taken, other = draft.sizes(), draft.taken(), None
    for dim in numbered(safe_name(axis)):
        known = draft.coordinate(dim)
        if labels and dim in draft.shapes:
            continue  # the coordinate would need the folder that a field of this name has
        if dim in sizes and dim not in used:
            if sizes[dim] == size and not (known and labels and not draft.has_values(known, labels)):
                break
            other = other or (known if labels and dim in stored else None)
        elif dim.casefold() not in taken or (dim in draft.row_coordinates and dim not in used):
            if other and labels:
                raise draft.other_grid_error(owner, labels, other, f"Put it on that grid, or give {axis} another name.")
            if dim != axis and not (labels and labels.may_differ and axis in draft.shapes):
                draft.add_notice(f"The name {axis!r} is taken or unsafe, so that axis of {owner} is {dim} in xarray.")
            break
    if labels and not known:
        draft.keep_given(replace(labels, is_coordinate=True), dim, (dim,))
    return dim


def _add_statics(
    draft: DescriptionDraft,
    grid: DatasetGrid,
    dims: dict[str, str | None],
    specs: list[FieldSpec],
    stored: set[str],
    disputed: set[str],
) -> None:
    for given in grid.statics:
        if any(dims.get(axis, axis) is None for axis in given.axes) or not given.values.size:
            continue  # the array is empty, or lies along an axis that has no name or varies in size
        own: list[str] = []
        for axis, size in zip(given.axes, given.values.shape):
            dim = dims.get(axis)
            if dim is None or dim in own or draft.sizes().get(dim, size) != size:
                dim = _dimension(draft, axis, size, given_labels(grid, axis, size), given.name, stored, own)
                dims.setdefault(axis, dim)
            own.append(dim)
        if given.axes == (given.name,):
            continue
        namesakes = draft.namesakes(given.name, tuple(own))
        if any(draft.has_values(each, given) for each in namesakes):
            continue
        if not given.axes and (namesakes or given.name in (*disputed, *draft.sizes(), *draft.statics, *draft.shapes)):
            _as_attribute(draft, given, specs)
        elif other := next((each for each in namesakes if each.name in stored), None):
            raise draft.other_grid_error(specs[0].name, given, other, f"Leave {given.name} out, or rename it.")
        else:
            draft.keep_given(given, draft.free_name(given.name, also_taken=own), tuple(own))


def _as_attribute(draft: DescriptionDraft, scalar: StaticSpec, specs: list[FieldSpec]) -> None:
    """Keep a scalar as an attribute of these fields, because it is true only of them.

    An example is the level that is left when one level is selected in xarray.
    """
    for spec in specs:
        nameless = (None,) * len(spec.shape)
        known = draft.fields.get(spec.name, FieldDescription(nameless, nameless))
        attributes = {scalar.name: scalar.values, **json.loads(known.attributes)}
        draft.fields[spec.name] = replace(known, attributes=draft.encoded(attributes, spec.name))


def _label_features(draft: DescriptionDraft, spec: FieldSpec) -> None:
    if len(spec.shape) != 1 or spec.is_ragged or not spec.feature_columns:
        return
    dims = draft.dims_of(spec.name)
    if spec.features and not draft.coordinate(dims[0]):
        draft.keep_given(StaticSpec(dims[0], dims, text_array(spec.features), {}, True), dims[0], dims, True)
    for name, values in spec.feature_columns.items():
        for old in draft.namesakes(name, dims):
            del draft.statics[old.name]
        draft.keep_given(StaticSpec(name, dims, values, {}, True), draft.free_name(name, True), dims, True)


def _disputed_scalars(grids: Sequence[DatasetGrid]) -> set[str]:
    """The names of the scalars in which the grids differ, such as ``height`` for a temperature at 2 m and a wind at 10
    m.
    """
    first: dict[str, Array] = {}
    scalars = (given for grid in grids for given in grid.statics if not given.axes)
    return {each.name for each in scalars if not are_same_values(each.values, first.setdefault(each.name, each.values))}
