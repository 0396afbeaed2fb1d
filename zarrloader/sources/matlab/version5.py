"""Parses MATLAB's files of versions 5 and 7. They consist of nested elements, and version 7 compresses each variable.

SciPy's reader loads whole variables, and drops either the class or the imaginary part. This parser only finds where the
values lie, and leaves them in the file.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import Complex, InMemory, Stored, read_small
from zarrloader.sources.extent import MOST_DEFLATE, Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5_signature import SIGNATURE as HDF5_SIGNATURE
from zarrloader.sources.matlab.nodes import CLASSES, OPAQUE, Cell, Node, Struct, object_node, text_node
from zarrloader.sources.matlab.objects import describe
from zarrloader.sources.protocol import (
    MOST_AXES,
    MOST_DEPTH,
    MOST_ELEMENTS,
    MOST_HEADER_BYTES,
    Contents,
    Data,
    Format,
)
from zarrloader.sources.sparse import BY_COLUMN, CompressedSparse

#: A file begins with a text of this size. Its last four bytes are the version and the letters "MI", whose order shows
#: the byte order.
_HEADER_BYTES = 128
_BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
#: Version 7.3 begins with a similar header, and HDF5's signature follows at this offset.
_USER_BLOCK_BYTES = 512

#: An element is a tag and then its data, which is padded to a multiple of the tag's size.
_TAG_BYTES = 8
#: Data of up to this size may be stored in the second half of its tag.
_PACKED_BYTES = 4

#: The types of elements, which MathWorks' "MAT-File Format" calls miINT8 and so on.
_UINT8, _MATRIX, _COMPRESSED, _UTF8, _UTF16, _UTF32 = 2, 14, 15, 16, 17, 18
_STORED = {1: "i1", _UINT8: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STORED |= {_UTF8: "u1", _UTF16: "u2", _UTF32: "u4"}

#: The classes of arrays, which that document calls mxCELL_CLASS and so on.
_CELL, _STRUCT, _CHAR, _SPARSE, _OBJECT = 1, 2, 4, 5, 17
_NUMERIC = {6: "double", 7: "single", 8: "int8", 9: "uint8", 10: "int16", 11: "uint16"}
_NUMERIC |= {12: "int32", 13: "uint32", 14: "int64", 15: "uint64"}

#: The bits of an array's flags.
_CLASS_BITS, _LOGICAL, _COMPLEX = 0xFF, 0x200, 0x800

#: Limits on the elements that are read along with the header.
_FLAGS_BYTES = 8
_INT32_BYTES = 4
_MOST_NAME_BYTES = 4096
_MOST_FIELD_NAMES_BYTES = 16 << 20


def _byte_order(head: bytes) -> str | None:
    return _BYTE_ORDERS.get(head[_HEADER_BYTES - 4 : _HEADER_BYTES])


_PAST_LIMITS = (
    f"it is past the limits of {MOST_DEPTH} levels and {MOST_ELEMENTS:,} elements. Save its contents as plain arrays"
)


class _Element(NamedTuple):
    """The type of an element, and where its data lies."""

    type: int
    start: int
    size: int
    end: int  # where the next one begins


class _Version5Parser:
    """Parses the elements in ``extent``, which is the whole file or one compressed variable.

    In every method, ``at`` is the offset of the next element, and ``limit`` is where the enclosing element ends.
    """

    def __init__(self, file: OpenSource, order: str) -> None:
        self.file = file
        self.order = order
        self.extent = file.whole
        self.count = 0

    def element(self, at: int, limit: int) -> _Element:
        kind, size = struct.unpack(f"{self.order}II", self.file.read(self.extent, at, _TAG_BYTES).data)
        tag_end = at + _TAG_BYTES
        packed_size = kind >> 16
        if packed_size:
            found = _Element(kind & 0xFFFF, tag_end - _PACKED_BYTES, min(packed_size, _PACKED_BYTES), tag_end)
        else:
            padding = -size % _TAG_BYTES
            found = _Element(kind, tag_end, size, tag_end + size + padding)
        if found.start + found.size > limit:
            raise self.file.damaged("it is truncated, or an element claims more than it holds")
        return found

    def enter_compressed(self, outer: _Element) -> _Element:
        """Make a compressed element the current extent, and return the one element that it holds."""
        # The unpacked size is in the first unpacked bytes. Until they are read, assume the most that deflate allows.
        self.extent = Extent(outer.start, outer.size, outer.size * MOST_DEFLATE, "zlib")
        inner = self.element(0, self.extent.size)
        self.extent = self.extent._replace(size=inner.start + inner.size)
        return inner

    def dtype(self, element: _Element) -> DType:
        if element.type not in _STORED:
            raise self.file.damaged(f"it holds data of the unknown type {element.type}")
        return np.dtype(self.order + _STORED[element.type])

    def values(self, element: _Element, most: int) -> Array:
        """Read an element's values now, if they take at most ``most`` bytes."""
        if element.size > most:
            raise self.file.unread(
                f"a name, shape or text has {element.size:,} bytes, past the limit of {most:,}. "
                "Save the file without that variable"
            )
        return self.file.read(self.extent, element.start, element.size).view(self.dtype(element))

    def stored(self, element: _Element, shape: tuple[int, ...] | None, dtype: DType | None) -> Stored:
        """Describe an element's values without reading them. Without a shape, they are a vector."""
        stored = self.dtype(element)
        if shape is None:
            shape = (element.size // stored.itemsize,)
        if math.prod(shape) * stored.itemsize != element.size:
            raise self.file.damaged(f"an array of shape {shape} holds {element.size:,} bytes")
        return Stored(self.extent, element.start, shape, stored, fortran=True, dtype=dtype)

    def matrix(self, outer: _Element, depth: int) -> tuple[str, Node]:
        """Parse an array of any class into its name and its node.

        Its elements are the flags, shape, name and content.
        """
        self.count += 1
        if depth > MOST_DEPTH or self.count > MOST_ELEMENTS:
            raise self.file.unread(_PAST_LIMITS)
        if outer.type != _MATRIX:
            raise self.file.damaged(f"an element of type {outer.type} stands where an array should")
        if not outer.size:
            return "", InMemory(np.zeros((0, 0)))
        limit = outer.start + outer.size
        element = self.element(outer.start, limit)
        flags = int(self.values(element, _FLAGS_BYTES)[0])
        shape: tuple[int, ...] = (1, 1)
        if flags & _CLASS_BITS != _OBJECT:  # an object has no shape of its own
            element = self.element(element.end, limit)
            shape = tuple(int(length) for length in self.values(element, _INT32_BYTES * MOST_AXES))
        if len(shape) < 2 or min(shape) < 0:
            raise self.file.damaged(f"an array has the impossible shape {shape}")
        element = self.element(element.end, limit)
        name = self.values(element, _MOST_NAME_BYTES).tobytes().decode("latin-1")
        return name, self._content(flags, shape, element.end, limit, depth)

    def _content(self, flags: int, shape: tuple[int, ...], at: int, limit: int, depth: int) -> Node:
        kind = flags & _CLASS_BITS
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
            return self._struct(at, limit, shape, depth)
        if kind == _OBJECT:  # the name of its type system, and then that of its class
            class_name = self.element(self.element(at, limit).end, limit)
            return object_node(self.values(class_name, _MOST_NAME_BYTES).tobytes().decode("latin-1"))
        return OPAQUE

    def _struct(self, at: int, limit: int, shape: tuple[int, ...], depth: int) -> Struct:
        """A struct holds the width of a field's name, the names, and then every field of each element in turn."""
        width_element = self.element(at, limit)
        width = int(self.values(width_element, _INT32_BYTES)[0])
        names_element = self.element(width_element.end, limit)
        packed = self.values(names_element, _MOST_FIELD_NAMES_BYTES).tobytes()
        padded = [packed[start : start + width] for start in range(0, len(packed), width or 1)]
        names = [name.split(b"\0")[0].decode("latin-1") for name in padded]
        items = self._children(names_element.end, limit, math.prod(shape) * len(names), depth)
        return Struct(shape, {name: items[number :: len(names)] for number, name in enumerate(names)})

    def _children(self, at: int, limit: int, count: int, depth: int) -> list[Node]:
        if count > (limit - at) // _TAG_BYTES:
            raise self.file.damaged(f"a cell or struct claims {count:,} elements, which are too many for its size")
        if count > MOST_ELEMENTS:
            raise self.file.unread(_PAST_LIMITS)
        items = []
        for _ in range(count):
            element = self.element(at, limit)
            _, node = self.matrix(element, depth + 1)
            items.append(node)
            at = element.end
        return items

    def _numbers(self, first: _Element, limit: int, flags: int, shape: tuple[int, ...] | None, dtype: DType) -> Data:
        real = self.stored(first, shape, dtype)
        if not flags & _COMPLEX:
            return real
        imaginary = self.stored(self.element(first.end, limit), real.shape, dtype)
        return Complex(real, imaginary)

    def _text(self, element: _Element, shape: tuple[int, ...]) -> Node:
        codes = self.values(element, MOST_HEADER_BYTES)
        if element.type == _UTF8:
            text = codes.tobytes().decode("utf-8", "replace")
            # MATLAB counts UTF-16 units in the shape, and SciPy counts characters.
            if len(text) == math.prod(shape):
                codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
            else:
                codes = np.frombuffer(text.encode("utf-16-le"), "<u2")
        one_row = len(shape) == 2 and shape[0] == 1
        if one_row or not codes.size:
            return text_node(codes.reshape(1, -1))
        return text_node(codes.reshape(shape, order="F"))

    def _sparse(self, at: int, limit: int, flags: int, shape: tuple[int, ...]) -> Data:
        rows = self.element(at, limit)
        columns = self.element(rows.end, limit)
        offsets = read_small(self.file, self.stored(columns, None, None), "a sparse matrix's offsets")
        numbers = self.element(columns.end, limit)
        indices = self.stored(rows, None, None)
        logical = flags & _LOGICAL
        if logical and len(offsets):
            # MATLAB may tag the single bytes of a logical matrix as doubles. The element is then too short for doubles.
            tagged_size = offsets[-1].item() * self.dtype(numbers).itemsize
            if numbers.size < tagged_size:
                numbers = numbers._replace(type=_UINT8)
        values = self._numbers(numbers, limit, flags, None, CLASSES["logical" if logical else "double"])
        return CompressedSparse(self.file, shape, BY_COLUMN, values, indices, InMemory(offsets))


def _recognises(head: bytes) -> bool:
    return _byte_order(head) is not None and not head.startswith(HDF5_SIGNATURE, _USER_BLOCK_BYTES)


def _read_header(file: OpenSource) -> Contents:
    parser = _Version5Parser(file, _byte_order(file.bytes(0, _HEADER_BYTES)) or "<")
    format = "mat-v5"
    nodes: dict[str, Node] = {}
    store_bytes = 0
    at = _HEADER_BYTES
    while at < file.size:
        parser.extent = file.whole
        element = parser.element(at, file.size)
        at = element.start + element.size  # compressed elements are not padded
        if element.type == _COMPRESSED:
            format = "mat-v7"
            element = parser.enter_compressed(element)
        name, node = parser.matrix(element, 0)
        if not isinstance(node, Stored | str):
            file.drain(parser.extent)  # a later read may stop short of the checksum
        if name:
            nodes[name] = node
        else:  # the variable without a name is MATLAB's object store
            store_bytes += element.size
    return describe(file, format, nodes, _load_objects, lambda: store_bytes)


def _load_objects(file: OpenSource, names: list[str]) -> Mapping[str, Any]:
    import matio

    file.download()  # mat-io needs a path
    return matio.load_from_mat(file.path, variable_names=names, raw_data=True)


FORMAT = Format("MATLAB 5 and 7", (".mat",), _recognises, _read_header)
