"""Joins the axes, coordinates and attributes of several repositories."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from zarrloader.store.description import Description
from zarrloader.store.store import Store
from zarrloader.writing.describing import Describer
from zarrloader.writing.specs import DatasetGrid, FieldSpec, StaticSpec


def join_grids(specs: Sequence[FieldSpec], stores: Sequence[Store], base: Store | None) -> Describer:
    """The first repository that has a field sets its axes. The others must lie on the same grid."""
    describer = Describer(base)
    # We read through copies, because a store caches the static arrays that it reads, and the stream's stores are
    # pickled for every task.
    copies = [Store(store.storage, store.catalogue) for store in stores]
    if base is None:
        firsts = ((spec, next(store for store in copies if spec.name in store.fields)) for spec in specs)
        describer.add_fields([_described(spec, store) for spec, store in firsts])
    for store in copies if base else copies[1:]:
        describer.add_rows([_described(spec, store) for spec in specs if spec.name in store.fields])
    return describer


def _described(spec: FieldSpec, store: Store) -> FieldSpec:
    """``spec`` with the axes, attributes and static arrays that the store has for that field."""
    if store.catalogue.description == Description():
        return spec
    field = store.fields[spec.name]
    own = {dim: axis for dim, axis in zip(store.dimensions(field)[1:], field.axes) if axis}
    # If the store has two grids, the other grid's static arrays belong only to the fields that lie on it.
    named = (pair for known in store.catalogue.description.fields.values() for pair in zip(known.dims, known.axes))
    elsewhere = {dim for dim, axis in named if axis and (dim != axis or axis in field.axes)} - own.keys()
    statics = []
    for static in store.statics.values():
        if not static.is_column and elsewhere.isdisjoint(static.axes):
            axes = tuple(own.get(dim, dim) for dim in static.axes)
            name = axes[0] if static.axes == (static.name,) else static.source_name
            values, attributes = store.static(static.name), store.attributes(static.name)
            statics.append(StaticSpec(name, axes, values, attributes, static.is_coordinate))
    return replace(
        spec,
        axes=field.axes,
        attributes=store.attributes(field.name),
        is_coordinate=store.is_coordinate(field),
        grid=DatasetGrid(tuple(statics), store.attributes(), store.storage.url),
        feature_columns=store.feature_columns(field, columns_only=True),
    )
