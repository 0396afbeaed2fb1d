"""The values of a MATLAB file, in the form in which the parser of every file version returns them.

A value is called a node. It is an array, a ``Cell`` or ``Struct`` of further nodes, or a text that says why the value
cannot be read.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.sources.dense import InMemory
from zarrloader.sources.protocol import Data
from zarrloader.sources.values import as_field_values

#: The NumPy type of each of MATLAB's numeric classes.
CLASSES: dict[str, DType] = {
    "double": np.dtype("float64"),
    "single": np.dtype("float32"),
    "logical": np.dtype("bool"),
    "int8": np.dtype("int8"),
    "int16": np.dtype("int16"),
    "int32": np.dtype("int32"),
    "int64": np.dtype("int64"),
    "uint8": np.dtype("uint8"),
    "uint16": np.dtype("uint16"),
    "uint32": np.dtype("uint32"),
    "uint64": np.dtype("uint64"),
}
OPAQUE = "it is a MATLAB object of a class that is not read; save it with cellstr, double or struct instead"
#: The classes of objects that ``objects`` loads through the library mat-io.
_CLASSES_OF_MATIO = ("string", "categorical", "datetime", "duration", "table", "timetable")
_LAST_UTF16_UNIT = 0xFFFF


@dataclass(frozen=True)
class Cell:
    shape: tuple[int, ...]
    items: list[Node]  # in column-major order


@dataclass(frozen=True)
class Struct:
    """A struct or a struct array. Each field has one node for each element, in column-major order."""

    shape: tuple[int, ...]
    fields: dict[str, list[Node]]


class Unloaded(str):
    """Takes the place of an object until mat-io has loaded it. If loading fails, it is the reason for skipping it."""


def object_node(kind: object) -> str:
    """The node for an object of the named class."""
    return Unloaded(f"it is a MATLAB {kind}") if kind in _CLASSES_OF_MATIO else OPAQUE


Node = Data | Cell | Struct | str


def text_node(codes: Array) -> Node:
    """Turn a char array into a column with one text for each row. ``codes`` has UTF-16 units or code points."""
    if codes.ndim > 2:
        return "it is a char array of more than two axes"
    if not codes.size:
        return InMemory(text_array([""]).reshape(1, 1))
    if codes.max() > _LAST_UTF16_UNIT:
        encoding, unit = "utf-32-le", "<u4"
    else:
        encoding, unit = "utf-16-le", "<u2"
    rows = [row.tobytes().decode(encoding, "backslashreplace") for row in np.ascontiguousarray(codes, unit)]
    if len(rows) > 1:  # only a matrix is padded with spaces
        rows = [row.rstrip(" ") for row in rows]
    texts = as_field_values(text_array(rows), TEXT)
    return InMemory(texts[:, None])
