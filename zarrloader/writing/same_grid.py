"""Compares further rows with a store's axes, units and static arrays, and refuses rows that lie on another grid.

``Describer.add_rows`` is the only way in.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from zarrloader.errors import SourceError
from zarrloader.store.description import FieldDescription, Static
from zarrloader.writing.comparing import are_same_units, contradicts, places_of
from zarrloader.writing.description_draft import NO_GRID, DescriptionDraft, given_labels
from zarrloader.writing.specs import DatasetGrid, FieldSpec, StaticSpec


def require_same_axes(
    draft: DescriptionDraft, spec: FieldSpec, known: FieldDescription, grid: DatasetGrid
) -> dict[str, str]:
    """Raise unless the field's axes are the stored ones. Return the stored dimension for each given axis."""
    axes, dims = draft.named_axes(spec), dict[str, str]()
    if len(axes) != len(known.axes):
        return {}  # the shapes differ, which is reported elsewhere
    for name, axis, stored, dim, size in zip(spec.axes, axes, known.axes, known.dims, spec.shape):
        if not (name and axis and stored):
            continue
        labels, coordinate = given_labels(grid, name, size), draft.coordinate(dim)
        agree = bool(labels and coordinate and draft.has_values(coordinate, labels))
        # Data providers name the same axis differently, as with lat and latitude. If the coordinates are equal, it is
        # the same axis.
        if axis not in (stored, dim) and (axis in known.axes or not agree):
            raise SourceError(
                f"{spec.name} has the axes {_shown(axes)} in {grid.origin}, and {_shown(known.axes)} in "
                f"{draft.where}. Give them the same names and order, or store these rows in another place."
            )
        if labels and coordinate and not agree:
            _differs(draft, labels, coordinate, grid)
        if dim:
            dims.setdefault(name, dim)
    return dims


def require_same_units(draft: DescriptionDraft, spec: FieldSpec, known: FieldDescription) -> None:
    ours, theirs = json.loads(known.attributes).get("units"), spec.attributes.get("units")
    if isinstance(ours, str) and isinstance(theirs, str) and not are_same_units(ours, theirs):
        raise SourceError(
            f"{spec.name} is in {theirs} in {(spec.grid or NO_GRID).origin}, and in {ours} in {draft.where}. "
            f"Convert it, or if those are the same, set its attribute units to {ours!r}."
        )


def compare_static(draft: DescriptionDraft, given: StaticSpec, grid: DatasetGrid, dims: Mapping[str, str]) -> None:
    own = tuple(dims.get(axis, axis) for axis in given.axes)
    if given.axes == (given.name,) and given.name in dims and draft.coordinate(own[0]):
        return  # a coordinate, which `require_same_axes` has compared
    namesakes = draft.namesakes(given.name, own)
    if namesakes and not any(draft.has_values(each, given) for each in namesakes):
        _differs(draft, given, namesakes[0], grid)
    # A new static variable on the stored grid is true of the stored rows too, so it is kept. We cannot know that of a
    # new coordinate.
    fits = bool(own) and tuple(map(draft.sizes().get, own)) == given.values.shape and len(set(own)) == len(own)
    if not namesakes and fits and not (given.is_coordinate or given.may_differ or given.axes == (given.name,)):
        draft.keep_given(given, draft.free_name(given.name), own)


def compare_columns(draft: DescriptionDraft, spec: FieldSpec) -> None:
    """Drop the stored columns about features that the new rows contradict.

    That is no error. A column such as each gene's count of cells differs between files that have the same genes.
    """
    if not spec.feature_columns:
        return
    dims = draft.dims_of(spec.name)
    labels = draft.coordinate(dims[0])
    places = places_of(spec.features, draft.values(labels)) if labels and spec.features else None
    for name, values in spec.feature_columns.items():
        for stored in draft.namesakes(name, dims):
            if contradicts(values, draft.values(stored), places):
                draft.drop(stored)


def _differs(draft: DescriptionDraft, given: StaticSpec, stored: Static, grid: DatasetGrid) -> None:
    if stored.is_column:
        return  # `compare_columns` compares these feature by feature
    if given.axes and not given.may_differ:
        step = "Put the new rows on that grid, as xarray's reindex_like does, or store them in another place."
        if not stored.is_coordinate:
            step = f"Give the stored {given.name} or none, or store the new rows in another place."
        raise draft.other_grid_error(grid.origin, given, stored, step)
    draft.drop(stored)


def _shown(axes: Sequence[str | None]) -> str:
    return f"({', '.join(axis or 'no name' for axis in axes)})"
