"""Reads the names, coordinates and attributes of xarray objects, and the columns that describe an AnnData's genes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import GivenColumn, column_of
from zarrloader.ingestion.objects.python_values import is_a, is_missing
from zarrloader.rows import as_rows
from zarrloader.sources.values import as_field_dtype, as_field_values, why_unusable
from zarrloader.store.schema import PROVENANCE, SAMPLE, SOURCE_ROW
from zarrloader.text import format_size
from zarrloader.writing.specs import MOST_STATIC_BYTES, DatasetGrid, FieldSpec, StaticSpec

#: ``to_xarray`` adds these attributes. They are true only of the repository that it shows, so they are not stored.
_OF_A_MANIFEST = frozenset({"manifest", "manifest_id"})


def row_dimension(dataset: Any) -> Hashable:
    """Rows run along ``sample``, or else along the first dimension of the largest variable."""
    largest = max(dataset.data_vars.values(), key=lambda variable: variable.size, default=None)
    if largest is None or not largest.dims:
        raise SourceError("The Dataset has no variable with a dimension. Give it one that runs over the samples.")
    return SAMPLE if SAMPLE in dataset.dims else largest.dims[0]


def dataset_columns(dataset: Any, along: Hashable) -> list[GivenColumn]:
    """A column for each variable and coordinate that has the dimension ``along``. The others become static arrays."""
    attributes = dict(dataset.attrs)
    if attributes.keys() >= _OF_A_MANIFEST:
        attributes = {name: value for name, value in attributes.items() if name not in _OF_A_MANIFEST}
    names = [name for name in (*dataset.data_vars, *dataset.coords) if not _is_stacked(dataset, name)]
    grid = DatasetGrid(_statics(dataset.variables, names, dataset.coords, along), attributes)
    columns = []
    for name in (name for name in names if along in dataset.variables[name].dims):
        variable = _with_first(dataset.variables[name], along)
        columns.append(_column(str(name), variable, dataset.coords, grid, name in dataset.coords))
    return columns


def array_column(name: str, array: Any) -> GivenColumn:
    """The column for a ``DataArray``, whose rows run along its first dimension."""
    if not array.dims:
        return column_of(name, array)
    names = [each for each in array.coords if not _is_stacked(array, each)]
    grid = DatasetGrid(_statics(array.coords.variables, names, array.coords, array.dims[0]))
    return _column(name, array.variable, array.coords, grid)


def row_coordinates(entries: Mapping[Any, Any], columns: Sequence[GivenColumn]) -> list[GivenColumn]:
    """Columns for the coordinates along the rows of a dict's DataArrays.

    ``columns`` has one for each of ``entries``.
    """
    found: dict[Hashable, GivenColumn] = {}
    for array, column in zip(entries.values(), columns):
        if not is_a(array, "xarray", "DataArray") or column.rows != columns[0].rows:
            continue
        # The coordinates that `to_xarray` adds describe the rows' places in another repository, so they are left out.
        unwanted = {*entries, *found, *(("split", *PROVENANCE) if SOURCE_ROW in array.coords else ())}
        for name, variable in array.coords.variables.items():
            only_counts = name == SAMPLE and variable.dtype.kind in "iu"
            if array.dims[0] in variable.dims and not (name in unwanted or only_counts or _is_stacked(array, name)):
                # A coordinate that cannot be a field, such as text with two axes, is left out.
                with suppress(SourceError):
                    rows_first = _with_first(variable, array.dims[0])
                    found[name] = _column(str(name), rows_first, array.coords, column.spec.grid, True)
    return [column._replace(is_optional=True) for column in found.values()]


def _is_stacked(owner: Any, name: Hashable) -> bool:
    """Whether a coordinate is a MultiIndex. It is not stored, since its levels are coordinates themselves."""
    return name in owner.dims and is_a(owner.indexes.get(name), "pandas", "MultiIndex")


def _without_zone(variable: Any) -> Any:
    """Convert times with a zone to UTC, as is done for a Series."""
    if getattr(variable.dtype, "tz", None) is None:
        return variable
    return variable.to_base_variable().copy(data=variable.to_index().tz_convert(None).to_numpy())


def _with_first(variable: Any, along: Hashable) -> Any:
    return variable if variable.dims[0] == along else variable.transpose(along, ...)


def _column(
    name: str, variable: Any, coordinates: Any, grid: DatasetGrid | None, is_coordinate: bool = False
) -> GivenColumn:
    try:
        column = column_of(name, _without_zone(variable))
    except SourceError:
        if not is_coordinate or variable.dtype != TEXT:
            raise
        column = column_of(name, _plain_values(name, variable.values))  # such as the cftime dates of a model's calendar
    axes, statics = tuple(map(str, variable.dims[1:])), grid.statics if grid else ()
    along_features = {each.name: each.values for each in statics if each.axes == axes != (each.name,)}
    titles = coordinates.variables.get(variable.dims[1]) if variable.ndim == 2 else None
    return column.with_spec(
        features=tuple(map(str, titles.values.tolist())) if titles is not None and titles.dtype.kind in "OUT" else None,
        axes=axes,
        attributes=dict(variable.attrs),
        is_coordinate=is_coordinate,
        grid=grid,
        # Static arrays along our default name for an unnamed axis came from `to_xarray`, and so describe features.
        feature_columns=along_features if axes == (f"{name}_feature",) else {},
    )


def _statics(
    variables: Mapping[Hashable, Any], names: Iterable[Hashable], coordinates: Any, along: Hashable
) -> tuple[StaticSpec, ...]:
    statics = []
    for name in (name for name in names if along not in variables[name].dims):
        variable = variables[name]
        if variable.nbytes > MOST_STATIC_BYTES:
            raise SourceError(
                f"{name} lacks the dimension {along} and takes {format_size(variable.nbytes)}, but a static variable "
                f"may take at most {format_size(MOST_STATIC_BYTES)}. Leave it out with drop_vars."
            )
        values = _plain_values(str(name), np.asarray(_without_zone(variable).values))
        axes = tuple(map(str, variable.dims))
        statics.append(StaticSpec(str(name), axes, values, dict(variable.attrs), name in coordinates))
    return tuple(statics)


def _plain_values(name: str, values: Array) -> Array:
    """A copy of a static array in a dtype that can be stored. Objects such as intervals become text.

    It is a copy because a generator may reuse its arrays.
    """
    if values.dtype == TEXT and values.size:
        flat = values.ravel().tolist()
        with suppress(SourceError):
            if not (column := column_of(name, flat)).spec.shape:
                return column.read(0, column.rows).to_dense().reshape(values.shape)
        values = text_array([None if is_missing(each) else str(each) for each in flat]).reshape(values.shape)
    dtype = TEXT if values.dtype.kind == "T" else as_field_dtype(values.dtype)
    if reason := why_unusable(dtype):
        raise SourceError(f"Cannot take {name}: {reason}. Convert it to plain numbers, or leave it out.")
    return np.array(as_field_values(values, dtype))


def feature_columns(frame: Any) -> dict[str, Array]:
    """The columns of a data frame that has a row for each feature, such as an AnnData's ``var``."""
    columns = {}
    for title, series in frame.items():
        try:
            column = column_of(str(title), series)
        except SourceError:
            column = None
        if column is None or column.spec.shape:
            columns[str(title)] = _plain_values(str(title), series.to_numpy(object))
        else:
            columns[str(title)] = column.read(0, column.rows).to_dense()
    return columns


def transposed(column: GivenColumn, axes: tuple[str | None, ...]) -> GivenColumn:
    """The column with its axes in this order. It is unchanged unless its axes have these very names."""
    given = column.spec.axes
    if given == axes or None in axes or set(given) != set(axes) or len(given) != len(axes) or column.spec.is_ragged:
        return column
    order = [given.index(axis) for axis in axes]

    def read(start: int, stop: int) -> Any:
        values = column.read(start, stop).to_dense()
        return as_rows(np.ascontiguousarray(values.transpose(0, *(1 + axis for axis in order))))

    shape = tuple(column.spec.shape[axis] for axis in order)
    return column._replace(spec=replace(column.spec, shape=shape, axes=axes), read=read)


def in_order_of_features(spec: FieldSpec, features: Iterable[str] | None) -> FieldSpec:
    """The spec with its static arrays in the order of ``features``, as the columns of the field itself will be."""
    wanted = tuple(features or ())
    if not spec.grid or not spec.features or wanted == spec.features or sorted(wanted) != sorted(spec.features):
        return spec
    place = {name: number for number, name in enumerate(spec.features)}
    order, (axis,) = [place[name] for name in wanted], spec.axes
    statics = tuple(
        replace(each, values=each.values.take(order, each.axes.index(axis))) if axis in each.axes else each
        for each in spec.grid.statics
    )
    return replace(spec, grid=replace(spec.grid, statics=statics))
