"""Stored numbers to what they stand for, by xarray's CF decoding."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import Derived
from zarrloader.sources.file import MOST_QUOTED, OpenSource
from zarrloader.sources.netcdf.encoding import PACKING, Encoding
from zarrloader.sources.protocol import Data, RowReader, Variable

_TIME, _DURATION = np.dtype("M8[ns]"), np.dtype("m8[ns]")
#: Asking xarray takes a millisecond, and the answer depends only on the types involved.
_known_dtypes: dict[str, DType] = {}


class _Undecodable(ValueError):
    pass


def decoded(variable: Variable) -> Variable:
    """The variable as xarray reads it. What is left of its encoding is what could not be applied."""
    encoding = variable.encoding
    if encoding is None or variable.data.nonzeros is not None:
        return variable
    keys = (*PACKING, "units", "calendar") if encoding.converts_to_times else PACKING
    applied = {key: value for key, value in encoding.attributes.items() if key in keys}
    if not applied:
        return variable
    if encoding.converts_to_times:
        dtype = _TIME if encoding.is_time else _DURATION
    else:
        dtype = _unpacked_dtype(variable.data.dtype, applied)
    left = {key: value for key, value in encoding.attributes.items() if key not in keys}
    return replace(variable, data=_Decoded(variable.name, variable.data, applied, dtype), encoding=Encoding.of(left))


def _unpacked_dtype(stored: DType, attributes: Mapping[str, Any]) -> DType:
    kinds = {key: value if isinstance(value, str) else np.asarray(value).dtype for key, value in attributes.items()}
    question = f"{stored} {kinds}"
    if question not in _known_dtypes:
        try:
            _known_dtypes[question] = _decode(np.zeros(1, stored), attributes, durations=False).dtype
        except _Undecodable:
            return stored  # said by name if the variable is read
    return _known_dtypes[question]


def _decode(values: Array, attributes: Mapping[str, Any], durations: bool) -> Array:
    import xarray

    dataset = xarray.Dataset({"values": ("flat", values.reshape(-1), dict(attributes))})
    try:
        with warnings.catch_warnings(action="ignore"):
            flat = xarray.decode_cf(dataset, decode_timedelta=durations)["values"].to_numpy()
    except (ValueError, TypeError, OverflowError, ImportError) as error:
        raise _Undecodable(str(error)[:MOST_QUOTED]) from error
    return flat.reshape(values.shape)


class _Decoded(Derived):
    def __init__(self, name: str, stored: Data, attributes: Mapping[str, Any], dtype: DType) -> None:
        super().__init__([stored], dtype)
        self._name = name
        self._attributes = attributes

    @property
    def serial(self) -> bool:
        return self.parts[0].serial

    def combine(self, *values: Array) -> Array:
        out = _decode(values[0], self._attributes, durations=self.dtype == _DURATION)
        if out.dtype.kind != self.dtype.kind:
            raise _Undecodable("its times lie outside the years 1678 to 2261")
        return out.astype(self.dtype, copy=False)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_decoded = super().reader(file, axis)

        def read(start: int, stop: int) -> Any:
            try:
                return read_decoded(start, stop)
            except _Undecodable as error:
                raise file.unread(
                    f"xarray cannot decode {self._name} ({error}). Leave out --decode, or choose other variables "
                    "with --field"
                ) from None

        return read
