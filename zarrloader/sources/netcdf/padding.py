"""NetCDF4 stores a variable only as far as it was written, and gives fill values up to its dimensions' lengths."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.sources.file import OpenSource
from zarrloader.sources.netcdf.conventions import Declared
from zarrloader.sources.protocol import Access, Data, RowReader, Skipped, Unwritten, read_dense

#: NetCDF's own, for a variable without a _FillValue.
_DEFAULT_FILLS = {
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


def pad_to_dimensions(declared: Sequence[Declared], unlimited: Collection[str]) -> tuple[list[Declared], list[Skipped]]:
    """The variables at their full lengths, and those that would be nothing but fill values."""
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


def _padded(declared: Declared, shape: tuple[int, ...]) -> Declared:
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
    return declared._replace(variable=replace(variable, data=_Padded(variable.data, shape, fill), unwritten=unwritten))


def _fill_value(declared: Declared) -> Any:
    dtype, chosen = declared.variable.data.dtype, declared.attributes.get("_FillValue")
    if dtype == TEXT:
        return chosen if isinstance(chosen, str) else ""
    fill = _DEFAULT_FILLS.get(dtype.name, 0) if chosen is None else chosen
    return np.ravel(fill).astype(dtype)[0]


class _Padded(Data):
    """An array with fill values after the end of some of its axes."""

    def __init__(self, written: Data, shape: tuple[int, ...], fill: Any) -> None:
        self.shape = shape
        self.dtype = written.dtype
        self._written = written
        self._fill = fill

    @property
    def serial(self) -> bool:
        return self._written.serial

    def share(self) -> float:
        return self._written.share()

    def access(self, axis: int, remote: bool) -> Access:
        return self._written.access(axis, remote)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_written, written_rows = self._written.reader(file, axis), self._written.shape[axis]
        sample_shape = (*self.shape[:axis], *self.shape[axis + 1 :])

        def read(start: int, stop: int) -> Array:
            out = np.full((stop - start, *sample_shape), self._fill, self.dtype)
            if start < written_rows:
                values = read_dense(read_written, start, min(stop, written_rows))
                out[tuple(map(slice, values.shape))] = values
            return out

        return read
