"""MATLAB's version 5 and 7 files: nested tagged elements, each variable compressed in version 7.

SciPy's reader loads whole variables and drops either the class or the imaginary part, so this
one finds where the values lie and leaves them there.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import Complex, Inline, Stored, read_small
from zarrloader.sources.file import MOST_DEFLATE, Extent, OpenSource
from zarrloader.sources.matlab import CLASSES, OPAQUE, Cell, Node, Struct, add_node, text_node
from zarrloader.sources.protocol import MOST_AXES, MOST_DEPTH, MOST_ELEMENTS, MOST_HEADER_BYTES, Contents, Data
from zarrloader.sources.sparse import Compressed

_STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STORED |= {16: "u1", 17: "u2", 18: "u4"}
_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
_CELL, _STRUCT, _CHAR, _SPARSE, _OBJECT = 1, 2, 4, 5, 17
_NUMERIC = dict(enumerate("double single int8 uint8 int16 uint16 int32 uint32 int64 uint64".split(), 6))  # noqa: SIM905
_COMPLEX, _LOGICAL = 0x800, 0x200


def byte_order(head: bytes) -> str | None:
    return {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}.get(head[124:128])


class _Element(NamedTuple):
    type: int
    start: int
    size: int
    end: int  # where the next one begins


class _Parser:
    def __init__(self, file: OpenSource, order: str) -> None:
        self.file, self.order, self.extent = file, order, file.whole
        self.count = 0

    def element(self, at: int, limit: int) -> _Element:
        kind, size = struct.unpack(f"{self.order}II", self.file.read(self.extent, at, 8).data)
        if kind >> 16:  # up to four bytes, packed into the tag
            found = _Element(kind & 0xFFFF, at + 4, min(kind >> 16, 4), at + 8)
        else:
            found = _Element(kind, at + 8, size, at + 8 + -(-size // 8) * 8)
        if found.start + found.size > limit:
            raise self.file.damaged("it is truncated, or an element claims more than it holds")
        return found

    def dtype(self, element: _Element) -> DType:
        if element.type not in _STORED:
            raise self.file.damaged(f"it holds data of the unknown type {element.type}")
        return np.dtype(self.order + _STORED[element.type])

    def values(self, element: _Element, most: int) -> Array:
        if element.size > most:
            raise self.file.damaged(f"a name, shape or text claims {element.size:,} bytes, past the limit of {most:,}")
        return self.file.read(self.extent, element.start, element.size).view(self.dtype(element))

    def stored(self, element: _Element, shape: tuple[int, ...] | None, dtype: DType | None) -> Stored:
        stored = self.dtype(element)
        shape = (element.size // stored.itemsize,) if shape is None else shape
        if math.prod(shape) * stored.itemsize != element.size:
            raise self.file.damaged(f"an array of shape {shape} holds {element.size:,} bytes")
        return Stored(self.extent, element.start, shape, stored, True, dtype)

    def matrix(self, outer: _Element, depth: int) -> tuple[str, Node]:
        self.count += 1
        if depth > MOST_DEPTH or self.count > MOST_ELEMENTS:
            raise self.file.damaged(f"it is past the limits of {MOST_DEPTH} levels and {MOST_ELEMENTS:,} elements")
        if outer.type != _MATRIX:
            raise self.file.damaged(f"an element of type {outer.type} stands where an array should")
        if not outer.size:
            return "", Inline(np.zeros((0, 0)))
        limit = outer.start + outer.size
        element = self.element(outer.start, limit)
        flags = int(self.values(element, 8)[0])
        kind, shape = flags & 0xFF, (1, 1)
        if kind != _OBJECT:
            element = self.element(element.end, limit)
            shape = tuple(int(length) for length in self.values(element, 4 * MOST_AXES))  # type: ignore[assignment]
        if len(shape) < 2 or min(shape) < 0:
            raise self.file.damaged(f"an array has the impossible shape {shape}")
        element = self.element(element.end, limit)
        name = self.values(element, 4096).tobytes().decode("latin-1")
        return name, self._content(kind, flags, shape, element.end, limit, depth)

    def _content(self, kind: int, flags: int, shape: tuple[int, ...], at: int, limit: int, depth: int) -> Node:
        if kind in _NUMERIC:
            dtype = CLASSES["logical" if flags & _LOGICAL else _NUMERIC[kind]]
            return self._numbers(self.element(at, limit), limit, flags, shape, dtype)
        if kind == _CHAR:
            return self._text(self.element(at, limit), shape)
        if kind == _SPARSE:
            return self._sparse(at, limit, flags, shape)
        if kind == _CELL:
            return Cell(shape, self._children(at, limit, math.prod(shape), depth))
        if kind == _STRUCT:
            first = self.element(at, limit)
            width = int(self.values(first, 4)[0])
            second = self.element(first.end, limit)
            packed = self.values(second, 16 << 20).tobytes()
            names = [packed[i : i + width].split(b"\0")[0].decode("latin-1") for i in range(0, len(packed), width or 1)]
            items = self._children(second.end, limit, math.prod(shape) * len(names), depth)
            return Struct(shape, {name: items[i :: len(names)] for i, name in enumerate(names)})
        return OPAQUE

    def _children(self, at: int, limit: int, count: int, depth: int) -> list[Node]:
        if count > min(MOST_ELEMENTS, (limit - at) // 8):
            raise self.file.damaged(f"a cell or struct claims {count:,} elements: too many for it, or past the limit")
        items = []
        for _ in range(count):
            element = self.element(at, limit)
            items.append(self.matrix(element, depth + 1)[1])
            at = element.end
        return items

    def _numbers(self, first: _Element, limit: int, flags: int, shape: tuple[int, ...] | None, dtype: DType) -> Data:
        real = self.stored(first, shape, dtype)
        return (
            Complex(real, self.stored(self.element(first.end, limit), real.shape, dtype)) if flags & _COMPLEX else real
        )

    def _text(self, element: _Element, shape: tuple[int, ...]) -> Node:
        codes = self.values(element, MOST_HEADER_BYTES)
        if element.type == _UTF8:
            text = codes.tobytes().decode("utf-8", "replace")
            # MATLAB counts UTF-16 units in the shape, and SciPy counts characters.
            wide = len(text) == math.prod(shape)
            codes = np.frombuffer(text.encode("utf-32-le" if wide else "utf-16-le"), "<u4" if wide else "<u2")
        if not codes.size or (shape[0] == 1 and len(shape) == 2):
            return text_node(codes.reshape(1, -1))
        return text_node(codes.reshape(shape, order="F"))

    def _sparse(self, at: int, limit: int, flags: int, shape: tuple[int, ...]) -> Data:
        rows = self.element(at, limit)
        columns = self.element(rows.end, limit)
        indptr = Inline(read_small(self.file, self.stored(columns, None, None), "a sparse matrix's offsets"))
        first, indices = self.element(columns.end, limit), self.stored(rows, None, None)
        # MATLAB tags a logical matrix's bytes as doubles.
        if flags & _LOGICAL and indptr.shape[0] and first.size < indptr.values[-1].item() * self.dtype(first).itemsize:
            first = first._replace(type=2)
        values = self._numbers(first, limit, flags, None, CLASSES["logical" if flags & _LOGICAL else "double"])
        return Compressed(self.file, shape, 1, values, indices, indptr)


def inspect(file: OpenSource) -> Contents:
    contents = Contents("mat-v5")
    parser = _Parser(file, byte_order(file.bytes(0, 128)) or "<")
    at = 128
    while at < file.size:
        parser.extent = file.whole
        element = parser.element(at, file.size)
        at = element.start + element.size
        if element.type == _COMPRESSED:
            contents.format = "mat-v7"
            parser.extent = Extent(element.start, element.size, element.size * MOST_DEFLATE, "zlib")
            element = parser.element(0, parser.extent.size)
            parser.extent = parser.extent._replace(size=element.start + element.size)
        name, node = parser.matrix(element, 0)
        if not isinstance(node, Stored | str):
            file.drain(parser.extent)  # a later read may stop short of the checksum
        if name:  # the nameless one is MATLAB's own store of objects
            add_node(contents, name, node)
    return contents
