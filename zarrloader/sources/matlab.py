"""MATLAB's values, whatever the file version: how cells, structs and text become variables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, spans, text_array
from zarrloader.sources.dense import Inline, read_whole
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Contents, Data, RowReader, Skipped, Variable
from zarrloader.sources.transpose import Tile, from_tiles
from zarrloader.sources.values import byte_count, plain
from zarrloader.text import format_shape

CLASSES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("int8", "int16", "int32", "int64")},
    **{name: np.dtype(name) for name in ("uint8", "uint16", "uint32", "uint64")},
    **{"double": np.dtype("f8"), "single": np.dtype("f4"), "logical": np.dtype(bool)},
}
OPAQUE = (
    "it is a MATLAB object (such as a string, categorical or table); "
    "save it with cellstr, double or table2struct instead"
)


@dataclass
class Cell:
    shape: tuple[int, ...]
    items: list[Node]  # in column-major order


@dataclass
class Struct:
    shape: tuple[int, ...]
    fields: dict[str, list[Node]]


#: A parsed value. A ``str`` is the reason why a value cannot be read.
Node = Data | Cell | Struct | str


def text_node(codes: Array) -> Node:
    """A char array, from its UTF-16 code units: one text for each row."""
    if codes.ndim > 2:
        return "it is a char array of more than two axes"
    if not codes.size:
        return Inline(text_array([""]).reshape(1, 1))
    wide = "utf-32-le" if codes.max() > 0xFFFF else "utf-16-le"
    units = np.ascontiguousarray(codes, "<u4" if wide == "utf-32-le" else "<u2")
    rows = [row.tobytes().decode(wide, "backslashreplace") for row in units]
    # Only a matrix is padded with spaces.
    return Inline(plain(text_array([row.rstrip(" ") for row in rows] if len(rows) > 1 else rows), TEXT)[:, None])


class Cells(Data):
    """A cell or struct array of equal-sized matrices: its own axes, then theirs."""

    def __init__(self, outer: tuple[int, ...], items: list[Data], dtype: np.dtype[Any]) -> None:
        self.outer, self.items, self.dtype = outer, items, dtype
        self.shape = (*outer, *items[0].shape)

    def share(self) -> float:
        return self.items[0].share()

    def access(self, axis: int, remote: bool) -> Access:
        if math.prod(self.outer[axis + 1 :]) > 1:
            return Access.WHOLE
        first = self.items[0]
        return min(Access.STREAM, first.access(len(first.shape) - 1, False))

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        numbers = np.arange(len(self.items)).reshape(self.outer, order="F")
        numbers, inner = np.moveaxis(numbers, axis, 0), self.items[0].shape

        def load(wanted: Array) -> Array:
            out = np.empty((*wanted.shape, *inner), self.dtype)
            flat = wanted.reshape(-1)
            for place in np.argsort(flat).tolist():  # in file order
                out.reshape(-1, *inner)[place] = read_whole(file, self.items[flat[place]])
            return out

        def tiles() -> Iterator[Tile]:
            step = max(1, file.budget // 2 // byte_count(inner, self.dtype))
            for backwards in np.ndindex(*numbers.shape[:0:-1]):
                for start, stop in spans(0, len(numbers), step):
                    box = (slice(start, stop), *(slice(i, i + 1) for i in backwards[::-1]))
                    yield box, load(numbers[box])

        if self.access(axis, file.remote) == Access.WHOLE:
            return from_tiles(file, tiles, (*numbers.shape, *inner), self.dtype)
        return lambda start, stop: load(numbers[start:stop])


def add_node(contents: Contents, name: str, node: Node) -> None:
    if isinstance(node, str):
        contents.skipped.append(Skipped(name, node))
    elif isinstance(node, Data):
        contents.variables.append(Variable(name, node))
    elif isinstance(node, Struct):
        for field, items in node.fields.items():
            add_node(contents, f"{name}.{field}", items[0] if len(items) == 1 else Cell(node.shape, items))
    else:
        _add_cell(contents, name, node)


def _add_cell(contents: Contents, name: str, cell: Cell) -> None:
    structs = [item for item in cell.items if isinstance(item, Struct) and math.prod(item.shape) == 1]
    if structs and len(structs) == len(cell.items):
        for field in structs[0].fields:
            items = [struct.fields.get(field, ["some elements lack it"])[0] for struct in structs]
            _add_cell(contents, f"{name}.{field}", Cell(cell.shape, items))
        return
    # `c{i} = {'text'}` is a common slip that means the text itself.
    nodes = [item.items[0] if isinstance(item, Cell) and len(item.items) == 1 else item for item in cell.items]
    arrays = [item for item in nodes if isinstance(item, Data)]
    if not nodes or len(arrays) < len(nodes):
        reasons = [item for item in nodes if isinstance(item, str)]
        reason = reasons[0] if reasons else "it holds nested cells or structs" if nodes else "it is empty"
        contents.skipped.append(Skipped(name, reason))
        return
    texts = [
        a.values.item() if isinstance(a, Inline) and a.dtype == TEXT and a.shape == (1, 1) else None for a in arrays
    ]
    if any(text is not None for text in texts) and all(t is not None or 0 in a.shape for t, a in zip(texts, arrays)):
        contents.variables.append(Variable(name, Inline(text_array(texts).reshape(cell.shape, order="F"))))
        return
    dtypes = {array.dtype for array in arrays}
    odd = next((number for number, array in enumerate(arrays) if array.shape != arrays[0].shape), None)
    if odd is not None:
        shapes = " and ".join(f"element {i + 1} is {format_shape(arrays[i].shape)}" for i in (0, odd))
        contents.skipped.append(Skipped(name, f"its elements differ in shape: {shapes}", len(arrays)))
    elif TEXT in dtypes or (len(dtypes) > 1 and any(d.kind in "iu" and d.itemsize == 8 for d in dtypes)):
        contents.skipped.append(Skipped(name, "its elements differ in type", len(arrays)))
    else:
        data = Cells(cell.shape, arrays, np.result_type(*dtypes))
        contents.variables.append(Variable(name, data, cell_axes=len(cell.shape)))
