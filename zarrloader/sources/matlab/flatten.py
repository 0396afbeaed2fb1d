"""Turns MATLAB's nested cells and structs into a flat list of variables, for every file version."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, common_shape, spans, text_array
from zarrloader.rows import Ragged
from zarrloader.sources.dense import InMemory, read_whole
from zarrloader.sources.file import OpenSource
from zarrloader.sources.matlab.nodes import Cell, Node, Struct
from zarrloader.sources.protocol import Access, Data, RaggedElements, RowReader, Skipped, Variable
from zarrloader.sources.transpose import FilledBox, rows_from_boxes
from zarrloader.sources.values import byte_count
from zarrloader.text import format_shape


def flatten(name: str, node: Node) -> Iterator[Variable | Skipped]:
    """Yield the variables in a parsed value. A struct's fields are named ``name.field``."""
    if isinstance(node, str):
        yield Skipped(name, node)
    elif isinstance(node, Data):
        yield Variable(name, node)
    elif isinstance(node, Struct):
        for field, items in node.fields.items():
            # A field of a struct array has a value for each element, so it is treated as a cell array.
            value = items[0] if len(items) == 1 else Cell(node.shape, items)
            yield from flatten(f"{name}.{field}", value)
    else:
        yield from _flatten_cell(name, node)


def _flatten_cell(name: str, cell: Cell) -> Iterator[Variable | Skipped]:
    """A cell array of structs gives a variable for each of their fields. Any other cell array is one variable."""
    structs = [item for item in cell.items if _is_single_struct(item)]
    if not structs or len(structs) < len(cell.items):
        yield _cell_variable(name, cell)
        return
    for field in structs[0].fields:
        items = [struct.fields[field][0] if field in struct.fields else "some elements lack it" for struct in structs]
        yield from _flatten_cell(f"{name}.{field}", Cell(cell.shape, items))


def _is_single_struct(node: Node) -> TypeGuard[Struct]:
    return isinstance(node, Struct) and math.prod(node.shape) == 1


def _cell_variable(name: str, cell: Cell) -> Variable | Skipped:
    """Make one variable of a cell array of texts or of matrices, or say why that cannot be done."""
    if not cell.items:
        return Skipped(name, "it is empty")
    nodes = [_unwrapped(item) for item in cell.items]
    arrays = [node for node in nodes if isinstance(node, Data)]
    if len(arrays) < len(nodes):
        reasons = (node for node in nodes if isinstance(node, str))
        return Skipped(name, next(reasons, "it holds nested cells or structs"))
    if texts := _as_texts(arrays):
        return Variable(name, InMemory(text_array(texts).reshape(cell.shape, order="F")))
    is_ragged = len({array.shape for array in arrays}) > 1
    # An empty [] is always a double, so its type is ignored.
    filled = [array for array in arrays if math.prod(array.shape)] or arrays
    if reason := _why_not_a_variable(cell, filled, is_ragged):
        return Skipped(name, reason, samples=len(arrays))
    dtype = np.result_type(*{array.dtype for array in filled})
    data = (_RaggedCells if is_ragged else _StackedCells)(cell.shape, arrays, dtype)
    return Variable(name, data, cell_axes=len(cell.shape))


def _unwrapped(node: Node) -> Node:
    # `c{i} = {'text'}` is a common slip that means the text itself.
    if isinstance(node, Cell) and len(node.items) == 1:
        return node.items[0]
    return node


def _as_texts(arrays: list[Data]) -> list[str | None] | None:
    """The text in each array, or None if the arrays are not texts. An empty array among texts is a missing text."""
    texts = []
    for array in arrays:
        text = _single_text(array)
        if text is None and 0 not in array.shape:
            return None
        texts.append(text)
    return texts if any(text is not None for text in texts) else None


def _single_text(array: Data) -> str | None:
    if isinstance(array, InMemory) and array.dtype == TEXT and array.shape == (1, 1):
        return array.values.item()
    return None


def _why_not_a_variable(cell: Cell, arrays: list[Data], is_ragged: bool) -> str | None:
    if is_ragged and max(cell.shape) < len(cell.items):
        return f"it is a {format_shape(cell.shape)} grid of arrays that differ in shape. Save it as one row of cells"
    if is_ragged and not any(math.prod(array.shape) for array in arrays):
        return "it is empty"
    dtypes = {array.dtype for array in arrays}
    # A common type may be float64, which does not hold every 64-bit integer.
    may_lose_digits = len(dtypes) > 1 and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    if TEXT in dtypes or may_lose_digits:
        return "its elements differ in type"
    return None


class _StackedCells(Data):
    """A cell array of matrices of one size, as one array.

    The cell array's axes come first, and then the matrices' axes.
    """

    def __init__(self, outer: tuple[int, ...], items: list[Data], dtype: DType) -> None:
        self.outer = outer
        self.items = items
        self.dtype = dtype
        self.shape = (*outer, *items[0].shape)

    def stored_fraction(self) -> float:
        return self.items[0].stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        # Items lie in column-major order, so later axes scatter a sample's items over the file.
        if math.prod(self.outer[axis + 1 :]) > 1:
            return Access.WHOLE
        first = self.items[0]
        last_axis = len(first.shape) - 1
        return min(Access.STREAM, first.access(last_axis, False))

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        numbers = np.arange(len(self.items)).reshape(self.outer, order="F")
        numbers = np.moveaxis(numbers, axis, 0)
        if self.access(axis, file.remote) == Access.WHOLE:
            shape = (*numbers.shape, *self.items[0].shape)
            return rows_from_boxes(file, lambda: self._filled_boxes(file, numbers), shape, self.dtype)
        return lambda start, stop: self._load(file, numbers[start:stop])

    def _load(self, file: OpenSource, numbers: Array) -> Array:
        """Read the items with these numbers, into an array whose first axes have the shape of ``numbers``."""
        item_shape = self.items[0].shape
        out = np.empty((*numbers.shape, *item_shape), self.dtype)
        flat = numbers.reshape(-1)
        for place in np.argsort(flat).tolist():  # in file order
            out.reshape(-1, *item_shape)[place] = read_whole(file, self.items[flat[place]])
        return out

    def _filled_boxes(self, file: OpenSource, numbers: Array) -> Iterator[FilledBox]:
        step = max(1, file.budget // 2 // byte_count(self.items[0].shape, self.dtype))
        other_axes = numbers.shape[1:]
        for backwards in np.ndindex(*reversed(other_axes)):  # in column-major order
            place = [slice(index, index + 1) for index in reversed(backwards)]
            for start, stop in spans(0, len(numbers), step):
                box = (slice(start, stop), *place)
                yield box, self._load(file, numbers[box])


class _RaggedCells(Data):
    """A row or column of cells whose matrices differ in size. An empty cell is a missing sample."""

    def __init__(self, outer: tuple[int, ...], items: list[Data], dtype: DType) -> None:
        self.shape, self.dtype = outer, dtype
        self._items = items
        self._axes = max(len(item.shape) for item in items)
        shape = common_shape(self._full_shape(item) for item in items if math.prod(item.shape))
        if None not in shape:  # only the empty cells differ, and they need an axis that may have the length 0
            longest = shape.index(max(shape)) if shape[0] == 1 else 0
            shape = (*shape[:longest], None, *shape[longest + 1 :])
        self._sample_shape = shape
        self.elements = RaggedElements(shape, sum(math.prod(item.shape) for item in items) / len(items))

    def _full_shape(self, item: Data) -> tuple[int, ...]:
        """MATLAB drops trailing axes of length 1, so they are put back."""
        return item.shape + (1,) * (self._axes - len(item.shape))

    def access(self, axis: int, remote: bool) -> Access:
        return Access.STREAM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        def sample(item: Data) -> Array | None:
            return read_whole(file, item).reshape(self._full_shape(item)) if math.prod(item.shape) else None

        def read(start: int, stop: int) -> Ragged:
            return Ragged.with_gaps(list(map(sample, self._items[start:stop])), self.dtype, self._sample_shape)

        return read
