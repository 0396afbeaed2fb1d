"""Exports to NetCDF4 with the CF conventions, written with h5py.

A NetCDF4 file is an HDF5 file in which each dimension is a "dimension scale" that the variables are attached to.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.errors import UsageError
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.formats.hdf5 import STRING, new_file, write_dataset
from zarrloader.results.export.selection import (
    ROW_FIELD,
    ExportedRows,
    exact_time_unit,
    has_complex_numbers,
    has_nul,
    has_odd_times,
    is_text,
    varies_in_size,
)
from zarrloader.sources.netcdf.fill_values import DEFAULT_FILLS
from zarrloader.store.description import Static
from zarrloader.store.schema import PROVENANCE, ROW, SAMPLE, Field
from zarrloader.writing.row_hashes import is_missing

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
#: HDF5's dimension scales use these attributes, so ours of the same names get a prefix.
_RESERVED_ATTRIBUTES = ("CLASS", "NAME")
#: CF requires these attributes to have the dtype of their variable.
_IN_OWN_TYPE = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
#: These attributes name another variable, which is then exported too.
_REFERENCES = ("bounds", "grid_mapping")
_UNIT_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_NOT_A_TIME = np.int64(np.iinfo(np.int64).min)
_MOST_LISTED_CATEGORIES = 1000
_CHUNK_BYTES = 1 << 20


class _ExportedVariable(NamedTuple):
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    #: A function that gives the values, some at a time along the first axis.
    portions: Callable[[], Iterable[Array]]
    attributes: Mapping[str, Any]
    is_coordinate: bool
    is_mostly_zeros: bool = False


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    return varies_in_size(field) or has_complex_numbers(field) or has_odd_times(field) or has_nul(selection, field)


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    variables = {variable.name: variable for variable in _variables(selection)}
    sizes = {dim: size for variable in variables.values() for dim, size in zip(variable.dims, variable.shape)}
    auxiliary = [each for each in variables.values() if each.is_coordinate and each.name not in sizes]
    with new_file(file, track_order=True) as root:
        _set_attributes(root, selection.store.attributes())
        for dim, size in sizes.items():
            if dim in variables:
                _write_variable(root, variables[dim]).make_scale(dim)
            else:
                root.create_dataset(dim, (size,), ">f4").make_scale(f"{_ONLY_A_DIMENSION}{size:10}")
        for variable in (each for each in variables.values() if each.name not in sizes):
            dataset = _write_variable(root, variable)
            for axis, dim in enumerate(variable.dims):
                dataset.dims[axis].attach_scale(root[dim])
            own = [each.name for each in auxiliary if set(each.dims) <= set(variable.dims) and " " not in each.name]
            if own and not variable.is_coordinate:
                _set_attributes(dataset, {"coordinates": " ".join(own)})


# Which variables there are


def _variables(selection: ExportedRows) -> Iterator[_ExportedVariable]:
    """The named fields, and along with them the fields and static arrays that label their rows and axes."""
    store = selection.store
    times = _row_times(selection)
    labels = [each for each in store.fields.values() if store.is_coordinate(each) or each == times]
    referred = _referred_to(selection, [field.name for field in (*selection.fields, *labels)])
    further = [*labels, *(each for each in store.fields.values() if each.name in referred)]
    fields = list(dict.fromkeys([*selection.fields, *(each for each in further if not _obstacle(selection, each))]))
    dims = {dim for field in fields for dim in store.dimensions(field)[1:]}
    along = times.name if times and times.name not in dims and _are_distinct(selection, times) else SAMPLE

    for name in [ROW, SAMPLE] if along == SAMPLE else [ROW]:
        numbers = partial(selection.values, ROW_FIELD)
        yield _ExportedVariable(name, (along,), (selection.count,), ROW_FIELD.dtype, numbers, {}, is_coordinate=True)
    for field in fields:
        own_dims, attributes = store.dimensions(field)[1:], store.attributes(field.name)
        if field.kind == "category" and 0 < len(store.categories(field.name)) <= _MOST_LISTED_CATEGORIES:
            attributes |= {} if field.name in PROVENANCE else {"categories": selection.categories(field)[0].tolist()}
        yield _ExportedVariable(
            field.name,
            (along, *own_dims),
            (selection.count, *field.shape),
            TEXT if is_text(field) else field.dtype,
            partial(selection.values, field),
            attributes,
            is_coordinate=field in labels or field.name in PROVENANCE,
            is_mostly_zeros=field.layout == "sparse",
        )
        if (features := store.features(field.name)) is not None and own_dims[0] not in store.statics:
            yield _held(own_dims[0], own_dims, features, {}, is_coordinate=True)
    for static in _statics(selection, fields, dims):
        if static.dtype.kind == "c":
            raise UsageError(
                f"A .nc file cannot hold {static.name}, because it has complex numbers. Name others in fields=."
            )
        values, attributes = store.static(static.name), store.attributes(static.name)
        yield _held(static.name, static.axes, values, attributes, static.is_coordinate)


def _held(name: str, dims: tuple[str, ...], values: Array, attributes: Any, is_coordinate: bool) -> _ExportedVariable:
    return _ExportedVariable(name, dims, values.shape, values.dtype, lambda: [values], attributes, is_coordinate)


def _statics(selection: ExportedRows, fields: list[Field], dims: set[str]) -> list[Static]:
    store = selection.store
    names = {static.name for static in selection.statics}
    dims = dims.union(*(static.axes for static in selection.statics))
    names |= {name for name, static in store.statics.items() if static.is_coordinate and set(static.axes) <= dims}
    names |= _referred_to(selection, [*names, *(field.name for field in fields)])
    return [static for name, static in store.statics.items() if name in names]


def _referred_to(selection: ExportedRows, names: list[str]) -> set[str]:
    described = map(selection.store.attributes, names)
    return {str(attributes[key]) for attributes in described for key in _REFERENCES if key in attributes}


def _row_times(selection: ExportedRows) -> Field | None:
    """The field with the rows' times, if one stands out. It may hold plain numbers, as a simulation's time does."""
    store = selection.store
    scalars = [each for each in store.fields.values() if not each.shape and not has_odd_times(each)]
    dates = [each for each in scalars if each.dtype.kind == "M"]
    choices = (
        [each for each in scalars if each.name == "time" and (each.kind == "time" or store.is_coordinate(each))],
        [each for each in dates if store.is_coordinate(each)],
        [each for each in dates if each.name not in store.catalogue.added],
        dates,
    )
    return next((found[0] for found in choices if len(found) == 1), None)


def _are_distinct(selection: ExportedRows, times: Field) -> bool:
    """Whether every row has another time. If the times rise, as most do, this needs no memory for them all."""
    last, rise = None, True
    for values in selection.values(times):
        if is_text(times) or (values != values).any() or len(np.unique(values)) < len(values):
            return False
        rise = rise and (last is None or values.min() > last)
        last = values.max()
    return rise or len(np.unique(np.concatenate(list(selection.values(times))))) == selection.count


# How they are stored


def _write_variable(root: Any, variable: _ExportedVariable) -> Any:
    dtype, encode, how = _encoding(variable)
    options: dict[str, Any] = {}
    if variable.is_mostly_zeros and all(variable.shape):
        rows = max(1, min(variable.shape[0], _CHUNK_BYTES // (variable.shape[1] * dtype.itemsize)))
        options = {"chunks": (rows, *variable.shape[1:]), "compression": "gzip", "compression_opts": 1}
    portions = map(encode, variable.portions())
    dataset = write_dataset(root, variable.name, variable.shape, dtype, portions, track_order=True, **options)
    is_a_dimension = variable.dims == (variable.name,)
    usual = {"_FillValue": np.nan} if dtype.kind == "f" and not is_a_dimension else {}
    _set_attributes(dataset, usual | dict(variable.attributes) | how, dtype)
    return dataset


def _encoding(variable: _ExportedVariable) -> tuple[DType, Callable[[Array], Array], dict[str, Any]]:
    """How to store a variable: its dtype in the file, the conversion, and the attributes by which xarray undoes it."""
    dtype = variable.dtype
    how: dict[str, Any]
    if dtype == TEXT:
        fill = _unused_text(variable)
        how = {} if fill is None else {"_FillValue": [fill]}
        return TEXT, lambda texts: np.where(is_missing(texts), fill, texts) if how else texts, how  # type: ignore[arg-type]
    if dtype.kind in "mM":
        unit = exact_time_unit(variable.portions())
        if dtype.kind == "M":
            how = {"units": f"{_UNIT_WORDS[unit]} since 1970-01-01 00:00:00", "calendar": "proleptic_gregorian"}
        else:
            how = {"units": _UNIT_WORDS[unit], "dtype": f"timedelta64[{unit}]"}
        if any(np.isnat(times).any() for times in variable.portions()):
            how |= {"_FillValue": _NOT_A_TIME}
        return np.dtype(np.int64), lambda times: times.astype(f"{dtype.kind}8[{unit}]").view(np.int64), how
    if dtype.kind == "b":
        return np.dtype(np.int8), lambda flags: flags.view(np.int8), {"dtype": "bool"}
    wide = _type_for_numbers(variable)
    return wide, lambda numbers: numbers.astype(wide, copy=False), {}


def _type_for_numbers(variable: _ExportedVariable) -> DType:
    """The dtype in the file. Integers are widened if one equals NetCDF's default fill value, which means missing.

    Declaring another ``_FillValue`` would not do, because xarray would then read the integers as floats.
    """
    dtype = variable.dtype
    if dtype.kind == "f" or dtype.itemsize == 1 or "_FillValue" in variable.attributes:
        return np.dtype(np.float32) if dtype == np.float16 else dtype
    fill = DEFAULT_FILLS[dtype.name]
    if not any((numbers == fill).any() for numbers in variable.portions()):
        return dtype
    if dtype.itemsize == np.dtype(np.int64).itemsize:
        raise UsageError(
            f"A .nc file cannot hold {variable.name}, because NetCDF takes its value {fill} for missing. Nothing was "
            "written. Export it to .parquet or .npz, or name the others in fields= (--field)."
        )
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _unused_text(variable: _ExportedVariable) -> str | None:
    """The text that stands for a missing one, or None if none is missing.

    It is the first of "", "NA", "NA_" and so on that no row has.
    """
    has_missing, taken = False, set()
    for texts in variable.portions():
        has_missing |= bool(is_missing(texts).any())
        taken |= {text for text in texts.flat if text is not None and text.rstrip("_") in ("", "NA")}
    fill = ""
    while fill in taken:
        fill = f"{fill}_" if fill else "NA"
    return fill if has_missing else None


def _set_attributes(node: Any, attributes: Mapping[str, Any], dtype: DType | None = None) -> None:
    for name, value in attributes.items():
        stored = _attribute(value)
        if name in _IN_OWN_TYPE and dtype is not None and dtype.kind in "iuf" and stored.dtype.kind in "iuf":
            with np.errstate(invalid="ignore", over="ignore"):
                typed = stored.astype(dtype)
            stored = typed if dtype.kind == "f" or (typed == stored).all() else stored
        node.attrs[f"source_{name}" if name in _RESERVED_ATTRIBUTES or not name else name] = stored


def _attribute(value: Any) -> Any:
    """Convert an attribute. NetCDF has only text, and flat lists of numbers or texts, so anything else becomes JSON."""
    items = value if isinstance(value, list) else [value]
    if items and all(
        isinstance(item, float | np.integer) or (isinstance(item, int) and abs(item) < 2**63) for item in items
    ):
        numbers = np.array(items)
        return numbers.astype(np.int8) if numbers.dtype == bool else numbers
    if value and isinstance(value, list) and all(isinstance(item, str) and "\0" not in item for item in items):
        return np.array(items, STRING)
    text = value if isinstance(value, str) else json.dumps(value)
    return np.bytes_(text.encode()) if text else h5py.Empty("S1")


FORMAT = ExportFormat(_obstacle, _write, holds_statics=True)
