"""Converts MATLAB's objects to nodes, from the raw properties that the library mat-io loads for them.

mat-io's own conversions are not used. They split a matrix in a table into single columns, and overflow for dates after
2262.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.dense import InMemory
from zarrloader.sources.matlab.flatten import flatten
from zarrloader.sources.matlab.nodes import OPAQUE, Cell, Node, Struct
from zarrloader.sources.protocol import Variable
from zarrloader.sources.values import as_field_values

Properties = Mapping[str, Any]

_STRING_VERSION = 1
_MISSING_STRING = 2**64 - 1
_UTF16_UNIT_BYTES = 2
_MOST_MILLISECONDS = 2**63 // 1000


class Categorical(InMemory):
    """The texts of a categorical array, together with its declared categories."""

    def __init__(self, values: Array, categories: tuple[str, ...]) -> None:
        super().__init__(values)
        self.categories = categories


def to_node(value: Any) -> Node:
    """Convert an object, or a column of a table, as mat-io has loaded it."""
    if isinstance(getattr(value, "properties", None), Mapping):
        convert = _CONVERTERS.get(value.classname)
        return convert(value.properties) if convert else OPAQUE
    if type(value) is not np.ndarray:
        return OPAQUE
    if value.dtype.kind in "biufc":
        return InMemory(as_field_values(value, value.dtype.newbyteorder("=")))
    if value.dtype.kind == "U":  # one text for each row of a char array
        texts = [text.rstrip(" ") for text in value.reshape(-1).tolist()]
        return InMemory(as_field_values(text_array(texts or [""]), TEXT)[:, None])
    if value.dtype.kind == "O":
        cell = Cell(value.shape, [to_node(item) for item in value.ravel("F")])
        # A cell of texts becomes one array, because ``objects`` can drop a large array from memory, but not a cell.
        arrays = [item.data for item in flatten("", cell) if isinstance(item, Variable)]
        return arrays[0] if len(arrays) == 1 and arrays[0].dtype == TEXT else cell
    return "it holds structs inside a table"


def _string(properties: Properties) -> Node:
    """A string array is one list of numbers: a version, the rank, the shape, the texts' lengths, and their UTF-16."""
    numbers = properties["any"].reshape(-1)
    version, rank = numbers[:2].tolist()
    if version != _STRING_VERSION:
        return OPAQUE
    shape = numbers[2 : 2 + rank].tolist()
    texts_at = 2 + rank + math.prod(shape)
    lengths = numbers[2 + rank : texts_at].tolist()
    packed = numbers[texts_at:].astype("<u8").tobytes()
    bounds = [0, *accumulate(0 if length == _MISSING_STRING else length * _UTF16_UNIT_BYTES for length in lengths)]
    if bounds[-1] > len(packed):
        raise ValueError("a string is longer than what holds it")
    texts = [
        None if length == _MISSING_STRING else packed[start:stop].decode("utf-16-le", "backslashreplace")
        for length, start, stop in zip(lengths, bounds, bounds[1:])
    ]
    return InMemory(text_array(texts).reshape(shape, order="F"))


def _names(cell: Array) -> list[str]:
    return [name.item() for name in cell.reshape(-1)]


def _categorical(properties: Properties) -> Node:
    """MATLAB's codes count from 1, and the code 0 is an undefined value."""
    categories = _names(properties["categoryNames"])
    return Categorical(text_array([None, *categories])[properties["codes"].astype(np.uint32)], tuple(categories))


def _times(milliseconds: Array, dtype: str) -> Node:
    """Convert milliseconds to microseconds. MATLAB keeps what a double rounds off in an imaginary part."""
    missing = np.isnan(milliseconds.real)
    known = np.where(missing, 0, milliseconds)
    if (np.abs(known.real) >= _MOST_MILLISECONDS).any():
        return "it holds infinite times"
    fraction, whole = np.modf(known.real)
    microseconds = whole.astype(np.int64) * 1000 + np.rint((fraction + known.imag) * 1000).astype(np.int64)
    times = microseconds.astype(dtype)
    times[missing] = "NaT"
    return InMemory(times)


def _columns(names: Array, values: Array) -> dict[str, list[Node]]:
    return {name: [to_node(value)] for name, value in zip(_names(names), values.reshape(-1), strict=True)}


def _table(properties: Properties) -> Node:
    """A table becomes a struct with a field for each of its columns."""
    columns = _columns(properties["varnames"], properties["data"])
    if properties["rownames"].size:
        columns.setdefault("Row", [InMemory(text_array(_names(properties["rownames"]))[:, None])])
    return Struct((1, 1), columns)


def _timetable(properties: Properties) -> Node:
    parts = properties["any"][0, 0]
    columns = _columns(parts["varNames"], parts["data"])
    is_regular = isinstance(parts["rowTimes"], np.ndarray)
    times = "its times are given only as a start and a step" if is_regular else to_node(parts["rowTimes"])
    columns.setdefault(_names(parts["dimNames"])[0], [times])
    return Struct((1, 1), columns)


_CONVERTERS: dict[str, Callable[[Properties], Node]] = {
    "string": _string,
    "categorical": _categorical,
    "datetime": lambda properties: _times(properties["data"], "datetime64[us]"),
    "duration": lambda properties: _times(properties["millis"], "timedelta64[us]"),
    "table": _table,
    "timetable": _timetable,
}
