"""Converts Python's numbers, times and lists to NumPy arrays, and refuses any value that this would change."""

from __future__ import annotations

import datetime
import decimal
import numbers
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import SourceError
from zarrloader.sources.values import EXACT_INTEGERS, as_field_values

FLOAT = np.dtype(np.float64)
BESIDE_NAN = Cast(advice=" exactly, which it needs for missing values or fractions. Give the column as text.")
_BESIDE_OTHERS = Cast(advice=" exactly, which it needs beside the other values. Give them all in one type.")


def is_a(value: object, module: str, *classes: str) -> bool:
    """``isinstance`` for classes of an optional library.

    It imports nothing, since a library that was never imported has no objects.
    """
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))


def as_numpy(values: Any) -> Any:
    if is_a(values, "torch", "Tensor"):
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    array = np.asanyarray(values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def as_one_array(name: str, values: list[Any]) -> Array:
    """Convert a list of single values, none of which is missing, to one array."""
    kinds = set(map(type, values))

    def all_are(wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    if all_are(str | os.PathLike):
        return _texts(name, values)
    if all_are(datetime.date | np.datetime64) or all_are(datetime.timedelta | np.timedelta64):
        return _times(name, values)
    if np.timedelta64 not in kinds:  # NumPy counts timedelta64 among the integers
        if all_are(numbers.Integral | np.bool_):
            return _integers(name, values, are_flags=all_are(bool | np.bool_))
        if all_are(numbers.Number | np.bool_):
            if whole := [value for value in values if isinstance(value, numbers.Integral)]:
                BESIDE_NAN.apply(_integers(name, whole, are_flags=False), FLOAT, f"In {name}")
            return np.array([_float(name, v) if isinstance(v, decimal.Decimal | Fraction) else v for v in values])
    found = " and ".join(sorted(kind.__name__ for kind in kinds)[:3])
    raise SourceError(
        f"{name} holds objects of {found}. Make them all numbers, all text, all times, all bytes or all arrays."
    )


def _texts(name: str, values: list[Any]) -> Array:
    if padded := next((value for value in values if isinstance(value, str) and value.endswith("\0")), None):
        raise SourceError(
            f"In {name}, the text {padded[-40:]!r} ends in a NUL character, which would be lost. "
            "Strip that, or give the field as bytes."
        )
    return as_field_values(text_array(values), TEXT)


def _integers(name: str, values: list[Any], are_flags: bool) -> Array:
    whole = [int(value) for value in values]
    try:
        return np.array(whole, bool if are_flags else np.int64 if max(whole) < 2**63 else np.uint64)
    except OverflowError:
        raise SourceError(f"{name} has integers that do not fit 64 bits. Give them as text.") from None


def _float(name: str, value: decimal.Decimal | Fraction) -> float:
    """A float that equals the value, or that prints with the same digits, as 0.1 does. Any other value is an error."""
    with suppress(OverflowError, ValueError):
        near = float(value)
        if near != near or near == value or decimal.Decimal(repr(near)) == value:
            return near
    raise SourceError(
        f"In {name}, the value {value} does not fit float64 exactly. Round it with float(), or give it as int or text."
    )


def _times(name: str, values: list[Any]) -> Array:
    """Convert times or durations. The unit is microseconds, as in Python, unless a value needs a finer one."""
    times = [_as_numpy_time(value) for value in values]
    places: dict[DType, list[int]] = {}
    for place, time in enumerate(times):
        places.setdefault(time.dtype, []).append(place)
    parts = [np.array([times[place] for place in each], dtype) for dtype, each in places.items()]
    dtype = np.dtype(f"{parts[0].dtype.kind}8[us]")
    if any(part.dtype.kind == "m" and np.datetime_data(part.dtype)[0] in ("Y", "M", "generic") for part in parts):
        raise SourceError(f"{name} has durations in years, in months or without a unit. Give them in days or less.")
    finer = [part.dtype for part in parts if not np.can_cast(part.dtype, dtype) and (part.astype(dtype) != part).any()]
    out = np.empty(len(times), np.result_type(dtype, *finer))
    for part, each in zip(parts, places.values()):
        out[each] = _BESIDE_OTHERS.apply(part, out.dtype, f"In {name}")
    return out


def _as_numpy_time(value: Any) -> Any:
    """Convert one time or duration. A time with a zone becomes UTC."""
    if is_a(value, "pandas", "Timestamp", "Timedelta"):
        return value.to_numpy()
    if isinstance(value, datetime.datetime) and (offset := value.utcoffset()) is not None:
        return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset)
    if isinstance(value, datetime.timedelta):
        # NumPy's microseconds would wrap around where a duration is longer than 290,000 years.
        return np.timedelta64(value) if abs(value.days) < 10**8 else np.timedelta64(value.days, "D")
    return np.datetime64(value) if isinstance(value, datetime.date) else value


def is_an_array(kind: type) -> bool:
    return issubclass(kind, list | tuple) or (hasattr(kind, "__array__") and not issubclass(kind, np.generic))


def as_arrays(name: str, values: list[Any]) -> list[Array]:
    """Convert each entry to an array, all of one dtype. An empty list has no dtype of its own, and is left as it is."""
    try:
        arrays = [as_numpy(value) for value in values]
    except (ValueError, TypeError) as error:
        raise SourceError(f"An entry of {name} is no array of numbers: {error}. Convert it to one.") from None
    for number, (value, array) in enumerate(zip(values, arrays)):
        if array.dtype.kind not in "biufcmM":
            raise SourceError(f"Entry {number} of {name} is no array of numbers. Give one text, or use NaN for None.")
        # NumPy turns a list's integers into floats if the list has floats too, or if no integer type holds them all.
        # That may round huge integers, so such a list is converted with checks.
        if isinstance(value, list | tuple) and array.dtype.kind in "fc" and _has_huge(array):
            items = [each.item() if hasattr(each, "item") else each for each in np.array(value, object).flat]
            arrays[number] = as_one_array(name, items).reshape(array.shape)
    dtype = _common_type(name, [array for array in arrays if array.shape != (0,)] or arrays)
    return [each if each.dtype == dtype or each.shape == (0,) else _in_type(name, each, dtype) for each in arrays]


def _has_huge(array: Array) -> bool:
    return bool(array.size and np.fmax.reduce(abs(array), axis=None) >= np.float64(EXACT_INTEGERS))


def _common_type(name: str, arrays: Sequence[Array]) -> DType:
    dtypes = {array.dtype for array in arrays}
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= NUMBER_KINDS:
        raise SourceError(f"The entries of {name} are {' and '.join(sorted(map(str, dtypes)))}. Give them one type.")
    common = np.result_type(*dtypes)
    if kinds <= set("biu") and common.kind == "f":  # NumPy's common type for uint64 and a signed type is float64
        return np.dtype(np.uint64 if any(int(array.max(initial=0)) >= 2**63 for array in arrays) else np.int64)
    return common


def _in_type(name: str, array: Array, dtype: DType) -> Array:
    if not np.ma.is_masked(array):
        return _BESIDE_OTHERS.apply(np.asarray(array), dtype, f"In {name}")
    filled = np.where(np.ma.getmask(array), np.zeros((), array.dtype), np.asarray(array))
    return np.ma.array(_BESIDE_OTHERS.apply(filled, dtype, f"In {name}"), mask=np.ma.getmask(array))
