"""NetCDF's fill values, which stand for values that were masked or never written."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.sources.dense import MissingTexts
from zarrloader.sources.encoding import DEFAULT_FILL
from zarrloader.sources.netcdf.conventions import DeclaredVariable
from zarrloader.sources.protocol import Skipped, Unwritten
from zarrloader.sources.views import FillPadded

#: The fill value that NetCDF gives a variable without a _FillValue attribute, by type.
DEFAULT_FILLS = {
    "int8": -127,
    "uint8": 255,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def with_default_fill(declared: DeclaredVariable) -> DeclaredVariable:
    """Give a variable without a ``_FillValue`` the default one for its type.

    Bytes may use every value of their type, so NetCDF's guide gives them none. They get one only if some of their
    values were never written.
    """
    variable, dtype = declared.variable, declared.variable.data.dtype
    has_none = dtype.name not in DEFAULT_FILLS or (dtype.itemsize == 1 and not variable.unwritten)
    if has_none or "_FillValue" in declared.attributes:
        return declared
    return declared._replace(attributes={**declared.attributes, DEFAULT_FILL: _fill_value(declared)})


def with_missing_texts(declared: DeclaredVariable) -> DeclaredVariable:
    """Make the texts that equal the variable's ``_FillValue`` missing, as xarray does."""
    variable, fill = declared.variable, declared.attributes.get("_FillValue")
    if variable.data.dtype != TEXT or variable.data.elements or not isinstance(fill, str):
        return declared
    return declared._replace(variable=replace(variable, data=MissingTexts(variable.data, fill)))


def pad_to_dimensions(
    declared: Sequence[DeclaredVariable], unlimited: Collection[str]
) -> tuple[list[DeclaredVariable], list[Skipped]]:
    """Pad variables to the length of their unlimited dimensions, since NetCDF4 stores each only as far as it was
    written.

    The second result lists the variables that are skipped, because they would hold nothing but fill values.
    """
    lengths = dict.fromkeys(unlimited, 0)
    for variable, dimensions, _ in declared:
        for name, length in zip(dimensions, variable.data.shape):
            if name in lengths:
                lengths[name] = max(lengths[name], length)

    kept, skipped = [], []
    for each in declared:
        written = each.variable.data.shape
        full = tuple(lengths.get(name, length) for name, length in zip(each.dimensions, written))
        if full == written or not each.dimensions or 0 in full:
            kept.append(each)
        elif 0 in written:
            skipped.append(Skipped(each.variable.name, "none of its values were written"))
        else:
            kept.append(_padded(each, full))
    return kept, skipped


def _padded(declared: DeclaredVariable, shape: tuple[int, ...]) -> DeclaredVariable:
    variable, fill = declared.variable, _fill_value(declared)
    gaps = [
        f"the last {length - written:,} of its {length:,} steps along {name}"
        for name, written, length in zip(declared.dimensions, variable.data.shape, shape)
        if written < length
    ]
    if variable.unwritten:
        gaps.append(variable.unwritten.how_much)
    rows = variable.unwritten.rows if variable.unwritten else None
    unwritten = Unwritten(" and ".join(gaps), str(fill) or "empty values", rows)
    return declared._replace(
        variable=replace(variable, data=FillPadded(variable.data, shape, fill), unwritten=unwritten)
    )


def _fill_value(declared: DeclaredVariable) -> Any:
    dtype, chosen = declared.variable.data.dtype, declared.attributes.get("_FillValue")
    if dtype == TEXT:
        return chosen if isinstance(chosen, str) else ""
    fill = DEFAULT_FILLS.get(dtype.name, 0) if chosen is None else chosen
    return np.ravel(fill).astype(dtype)[0]
