"""Turns stored numbers into the values that they stand for, by applying a variable's ``CfEncoding``.

xarray does the scaling and the times. This module adds the missing values that the netCDF4 library masks and xarray
does not: default fill values, and values outside the valid range.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType
from zarrloader.errors import ReadAgain
from zarrloader.sources.dense import shared_reader
from zarrloader.sources.encoding import DEFAULT_FILL, PACKING, VALIDITY, CfEncoding
from zarrloader.sources.file import MOST_QUOTED, OpenSource
from zarrloader.sources.protocol import RowReader, Variable, read_dense
from zarrloader.sources.values import EXACT_INTEGERS
from zarrloader.sources.views import DataView

_TIME, _DURATION = np.dtype("M8[ns]"), np.dtype("m8[ns]")
#: A cache of the types that xarray decodes to. Asking takes a millisecond, and the answer depends only on the types
#: involved.
_known_dtypes: dict[str, DType] = {}


class _CfDecodingError(ValueError):
    pass


class _Validity(NamedTuple):
    """Which stored numbers are missing, besides those that ``_FillValue`` and ``missing_value`` name."""

    default_fill: Any = None
    least: Any = None
    most: Any = None
    is_unsigned: bool = False

    def missing(self, stored: Array) -> Array:
        missing = np.zeros(stored.shape, bool) if self.default_fill is None else stored == self.default_fill
        numbers = _unsigned(stored) if self.is_unsigned else stored
        if self.least is not None:
            missing |= numbers < self.least
        if self.most is not None:
            missing |= numbers > self.most
        return missing


def decoded(variable: Variable, masks_invalid: bool, with_gaps: Collection[str]) -> Variable:
    """Return the variable with its attributes applied. Its new ``encoding`` has what could not be applied.

    With ``masks_invalid``, default fill values and values outside the valid range become missing. Integers then need
    floats to hold NaN, but most integer variables have no such value. So only the variables named in ``with_gaps``
    become floats. The reader of any other raises ``ReadAgain`` at its first missing value, and the ingest starts again.
    """
    encoding, stored = variable.encoding, variable.data
    if encoding is None or stored.nonzeros is not None or stored.elements:
        return variable
    keys = (*PACKING, "units", "calendar") if encoding.converts_to_times else PACKING
    applied = {key: value for key, value in encoding.attributes.items() if key in keys}
    validity = _validity(encoding.attributes, stored.dtype) if masks_invalid else None
    if not applied and validity is None:
        return variable
    if encoding.converts_to_times:
        dtype = _TIME if encoding.is_time else _DURATION
    else:
        dtype = _unpacked_dtype(stored.dtype, applied) if applied else stored.dtype
    if dtype.kind in "iu" and variable.name in with_gaps:
        dtype = np.result_type(dtype, np.float32)
    left = {key: value for key, value in encoding.attributes.items() if key not in (*keys, *VALIDITY, DEFAULT_FILL)}
    return replace(variable, data=_CfDecoded(variable, applied, validity, dtype), encoding=CfEncoding.of(left))


def _validity(attributes: Mapping[str, Any], stored: DType) -> _Validity | None:
    """Work out which stored numbers are invalid. The result is None if all are valid."""
    is_unsigned = stored.kind == "i" and attributes.get("_Unsigned", "").lower() == "true"
    is_packed = stored.kind in "iu" and ("scale_factor" in attributes or "add_offset" in attributes)

    def limits(key: str, count: int) -> Any:
        """Read the limits in one attribute. As netCDF4 does, ignore a limit that the stored type cannot hold."""
        given = np.ravel(attributes.get(key, []))
        with np.errstate(all="ignore"):
            cast = given.astype(stored)
        # Float limits on packed integers are in unpacked units. As limits on the integers, they would mask nearly all.
        if len(given) != count or (cast != given).any() or (is_packed and given.dtype.kind == "f"):
            return []
        return list(_unsigned(cast) if is_unsigned else cast)

    (least,), (most,) = (limits(key, 1) or [None] for key in ("valid_min", "valid_max"))
    least, most = limits("valid_range", 2) or (least, most)
    default_fill = None if is_unsigned else attributes.get(DEFAULT_FILL)
    if default_fill is None and least is None and most is None:
        return None
    return _Validity(default_fill, least, most, is_unsigned)


def _unsigned(values: Array) -> Array:
    return values.view(f"u{values.dtype.itemsize}")


def _unpacked_dtype(stored: DType, attributes: Mapping[str, Any]) -> DType:
    """The type that xarray decodes such numbers to."""
    kinds = {key: value if isinstance(value, str) else np.asarray(value).dtype for key, value in attributes.items()}
    question = f"{stored} {kinds}"
    if question not in _known_dtypes:
        try:
            _known_dtypes[question] = _decode(np.zeros(1, stored), attributes, durations=False).dtype
        except _CfDecodingError:
            return stored  # the reader reports the error with the variable's name, if a field takes it
    return _known_dtypes[question]


def _decode(values: Array, attributes: Mapping[str, Any], durations: bool) -> Array:
    import xarray

    dataset = xarray.Dataset({"values": ("flat", values.reshape(-1), dict(attributes))})
    try:
        with warnings.catch_warnings(action="ignore"):
            flat = xarray.decode_cf(dataset, decode_timedelta=durations)["values"].to_numpy()
    except (ValueError, TypeError, OverflowError, ImportError) as error:
        raise _CfDecodingError(str(error)[:MOST_QUOTED]) from error
    return flat.reshape(values.shape)


class _CfDecoded(DataView):
    """Decodes the values of another array as they are read."""

    def __init__(
        self, variable: Variable, attributes: Mapping[str, Any], validity: _Validity | None, dtype: DType
    ) -> None:
        super().__init__(variable.data, variable.data.shape)
        self.dtype = dtype
        self._name, self._attributes, self._validity = variable.name, attributes, validity

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_stored = shared_reader(file, self.inner, axis)
        return lambda start, stop: self._decoded(read_dense(read_stored, start, stop), file)

    @property
    def is_forward_only(self) -> bool:
        return self.inner.is_forward_only

    def decodes_per_value(self, axis: int | None) -> int | None:
        return self.inner.decodes_per_value(axis)

    def read_runs(self, file: OpenSource, box: Box) -> Iterator[Array]:
        return (self._decoded(run, file) for run in self.inner.read_runs(file, box))

    def _decoded(self, stored: Array, file: OpenSource) -> Array:
        try:
            return self._masked(stored, file)
        except _CfDecodingError as error:
            raise file.unread(
                f"{self._name} cannot be decoded ({error}). Keep the stored numbers with --no-decode, or choose "
                "other variables with --field"
            ) from None

    def _masked(self, stored: Array, file: OpenSource) -> Array:
        missing = self._validity.missing(stored) if self._validity else None
        if missing is None or not missing.any():
            return self._unpacked(stored)
        if self.dtype.kind in "iu":
            raise ReadAgain(f"{self._name} has missing values in {file.source.url}.", with_gaps=(self._name,))
        out = np.full(stored.shape, None, self.dtype)
        if not missing.all():
            out[~missing] = self._unpacked(stored[~missing])
        return out

    def _unpacked(self, stored: Array) -> Array:
        out = _decode(stored, self._attributes, self.dtype == _DURATION) if self._attributes else stored
        if self.dtype.kind in "mM" and out.dtype.kind != self.dtype.kind:
            raise _CfDecodingError("its times lie outside the years 1678 to 2261")
        out = out.astype(self.dtype, copy=False)
        is_scaled = "scale_factor" in self._attributes or "add_offset" in self._attributes
        may_round = stored.dtype in (np.int64, np.uint64) and out.dtype.kind == "f" and not is_scaled
        if may_round and (abs(out) >= EXACT_INTEGERS).any():
            raise _CfDecodingError("it needs floats for its missing values, and those would round its large integers")
        return out
