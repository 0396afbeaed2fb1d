"""Parses the header of classic NetCDF: CDF-1, CDF-2 with 64-bit offsets, and CDF-5 with 64-bit sizes.

SciPy's reader is not used, because it needs the whole file mapped or in memory, and cannot read CDF-5.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import DType
from zarrloader.sources.attributes import MOST_ATTRIBUTE_BYTES, OF_THE_FILE, as_shared_json
from zarrloader.sources.dense import Stored
from zarrloader.sources.file import OpenSource
from zarrloader.sources.netcdf.conventions import DeclaredVariable, interpret
from zarrloader.sources.netcdf.fill_values import with_default_fill
from zarrloader.sources.netcdf.records import RecordVariable
from zarrloader.sources.protocol import MOST_AXES, MOST_VARIABLES, Contents, Data, Format, Variable
from zarrloader.sources.values import byte_count

_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
#: The tags that begin the header's three kinds of list. An empty list may have the tag 0 instead.
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_TYPES = dict(enumerate(map(np.dtype, ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")), 1))
#: Names, attributes and each variable's values are padded to a multiple of this.
_ALIGNMENT = 4
#: A longer name is taken as a sign of damage.
_MOST_TEXT_BYTES = 4096
#: NumPy's strings cannot be much wider.
_MOST_STRING_BYTES = 1 << 30


class _HeaderDimension(NamedTuple):
    name: str
    #: The length is 0 for the unlimited dimension.
    length: int


class _HeaderVariable(NamedTuple):
    """A variable as the header lists it."""

    name: str
    dimensions: tuple[_HeaderDimension, ...]
    attributes: dict[str, Any]
    stored: DType
    offset: int

    @property
    def has_records(self) -> bool:
        """Whether the variable runs along the unlimited dimension. Each index of that dimension is called a record."""
        return bool(self.dimensions) and self.dimensions[0].length == 0

    @property
    def size(self) -> int:
        """The bytes of the variable, or of one record if it has records. The size in the header overflows at 4 GB."""
        return byte_count(tuple(each.length for each in self.dimensions if each.length), self.stored)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class _ClassicHeader:
    """Reads a header from its start to its end, when the object is made."""

    def __init__(self, file: OpenSource) -> None:
        self._file = file
        self._at = 0
        version = self._take(4)[-1]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        records = self._count()
        still_streaming = records == 256**self._count_bytes - 1
        self.records = None if still_streaming else records
        self.dimensions = [_HeaderDimension(self._name(), self._count()) for _ in self._items(_DIMENSIONS)]
        self.attributes = self._attributes()
        self.entries = [self._entry() for _ in self._items(_VARIABLES)]
        if any(entry.offset < self._at for entry in self.entries):
            raise file.damaged("its header places a variable inside the header")

    def _take(self, count: int) -> bytes:
        data = self._file.bytes(self._at, count)
        self._at += _padded(count)
        return data

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "big")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _name(self) -> str:
        length = self._count()
        if not 0 < length <= _MOST_TEXT_BYTES:
            raise self._file.damaged(f"its header has a name of {length:,} bytes")
        return self._take(length).decode("utf-8", "backslashreplace")

    def _items(self, tag: int) -> Iterator[int]:
        found, count = self._number(4), self._count()
        if found != tag and (found or count):
            raise self._file.damaged("its header is not laid out as NetCDF's")
        if count > MOST_VARIABLES:
            raise self._file.unread(
                f"its header lists more than the limit of {MOST_VARIABLES:,} dimensions, variables or attributes. "
                "Save them in several files"
            )
        return iter(range(count))

    def _type(self) -> DType:
        code = self._number(4)
        if code not in _TYPES:
            raise self._file.damaged(f"its header has the unknown type {code}")
        return _TYPES[code]

    def _attributes(self) -> dict[str, Any]:
        found = {}
        for _ in self._items(_ATTRIBUTES):
            name, stored = self._name(), self._type()
            size = self._count() * stored.itemsize
            if size <= MOST_ATTRIBUTE_BYTES:
                found[name] = _attribute_value(self._take(size), stored)
            else:
                self._at += _padded(size)
        return found

    def _entry(self) -> _HeaderVariable:
        name, rank = self._name(), self._count()
        if rank > MOST_AXES:
            raise self._file.unread(f"{name} has more than the limit of {MOST_AXES} axes. Save it with fewer")
        dimensions = tuple(self.dimensions[self._count()] for _ in range(rank))
        if not all(each.length for each in dimensions[1:]):
            raise self._file.damaged(f"the unlimited dimension of {name} is not its first")
        attributes, stored = self._attributes(), self._type()
        self._count()  # skip the variable's size
        return _HeaderVariable(name, dimensions, attributes, stored, self._number(self._offset_bytes))


def _attribute_value(raw: bytes, stored: DType) -> Any:
    if stored.kind == "S":
        return raw.rstrip(b"\0").decode("utf-8", "backslashreplace")
    values = np.frombuffer(raw, stored).astype(stored.newbyteorder("="))
    return values[0] if len(values) == 1 else values


def _read_header(file: OpenSource) -> Contents:
    header = _ClassicHeader(file)
    with_records = [entry for entry in header.entries if entry.has_records]
    sizes = [entry.size for entry in with_records]
    stride = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))  # a lone variable's records are not padded
    records = header.records
    if records is None:
        records = max(0, file.size - with_records[0].offset) // stride if with_records else 0
    declared = [with_default_fill(_declare(file, entry, records, stride)) for entry in header.entries]
    unlimited = {each.name for each in header.dimensions if not each.length}
    attributes = {OF_THE_FILE: header.attributes} | {entry.name: entry.attributes for entry in header.entries}
    return Contents("netcdf3", interpret(file, declared, unlimited), attributes=as_shared_json(attributes))


def _declare(file: OpenSource, entry: _HeaderVariable, records: int, stride: int) -> DeclaredVariable:
    """Describe where a variable's values lie. ``stride`` is the number of bytes from one record to the next."""
    dimensions, stored = entry.dimensions, entry.stored
    if stored.kind == "S" and dimensions and 0 < dimensions[-1].length <= _MOST_STRING_BYTES:
        stored = np.dtype(f"S{dimensions[-1].length}")  # the last dimension runs over the characters of a text
        dimensions = dimensions[:-1]
    shape = tuple(each.length or records for each in dimensions)

    data: Data = Stored(file.whole, entry.offset, shape, stored)
    if not entry.has_records:
        file.require_size(entry.offset + entry.size)
    elif records:
        file.require_size(entry.offset + (records - 1) * stride + entry.size)
        if stride > entry.size:
            data = RecordVariable(entry.offset, stride, shape, stored)
    return DeclaredVariable(Variable(entry.name, data), tuple(each.name for each in dimensions), entry.attributes)


FORMAT = Format("classic NetCDF", (".nc", ".netcdf"), lambda head: head.startswith(_SIGNATURES), _read_header)
