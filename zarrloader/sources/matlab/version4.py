"""Parses MATLAB's version 4 files, in which matrices lie end to end, each after a header of five integers."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import Complex, InMemory, Stored, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.matlab.flatten import flatten
from zarrloader.sources.matlab.nodes import CLASSES, Node, text_node
from zarrloader.sources.protocol import MOST_VARIABLES, Contents, Format, Skipped, Variable
from zarrloader.sources.sparse import MOST_LENGTH, CooSparse

_HEADER_BYTES = 20
#: The four decimal digits of a header's first integer give the byte order, a zero, the stored type and the kind of
#: matrix.
_BYTE_ORDERS = {"<": 0, ">": 1000}
_STORED_TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
_NUMERIC, _TEXT, _SPARSE = 0, 1, 2
#: This includes the closing zero. MATLAB allows 63 characters, and other writers allow a few more.
_MOST_NAME_BYTES = 256


class _MatrixHeader(NamedTuple):
    stored: DType
    kind: int
    shape: tuple[int, int]
    is_complex: bool
    name_size: int


def _parse_header(head: bytes) -> _MatrixHeader | None:
    """The format has no signature, so any bytes that make sense as a header in either byte order count as one."""
    if len(head) < _HEADER_BYTES:
        return None
    for order, thousands in _BYTE_ORDERS.items():
        code, rows, columns, imaginary, name_size = struct.unpack_from(f"{order}5i", head)
        precision, kind = divmod(code - thousands, 10)
        known_type = 0 <= precision < len(_STORED_TYPES) and kind in (_NUMERIC, _TEXT, _SPARSE) and imaginary in (0, 1)
        possible_sizes = rows >= 0 and columns >= 0 and 1 < name_size <= _MOST_NAME_BYTES
        if known_type and possible_sizes:
            stored = np.dtype(order + _STORED_TYPES[precision])
            return _MatrixHeader(stored, kind, (rows, columns), bool(imaginary), name_size)
    return None


def _recognises(head: bytes) -> bool:
    return _parse_header(head) is not None


def _read_header(file: OpenSource) -> Contents:
    found: list[Variable | Skipped] = []
    at = 0
    while at < file.size:
        header = _parse_header(file.bytes(at, _HEADER_BYTES))
        if len(found) > MOST_VARIABLES:
            raise file.unread(
                f"it holds more than the limit of {MOST_VARIABLES:,} matrices. Save them in several files"
            )
        if header is None:
            raise file.damaged(f"what it holds at byte {at:,} is not a MATLAB matrix")
        at += _HEADER_BYTES
        name = file.bytes(at, header.name_size).split(b"\0")[0].decode("latin-1")
        node, at = _matrix(file, header, name, at + header.name_size)
        found += flatten(name, node)
    return Contents.from_found("mat-v4", found, matlab=True)


def _matrix(file: OpenSource, header: _MatrixHeader, name: str, start: int) -> tuple[Node, int]:
    """Parse the matrix whose values begin at ``start``. Return its node, and the offset at which the values end."""

    def part(offset: int) -> Stored:
        # Version 4 has only doubles. Any other stored type just saves space.
        return Stored(file.whole, offset, header.shape, header.stored, fortran=True, dtype=CLASSES["double"])

    rows, columns = header.shape
    part_size = rows * columns * header.stored.itemsize
    parts = 2 if header.is_complex else 1
    end = start + parts * part_size
    file.require_size(end)
    real = part(start)
    if header.kind == _TEXT:
        return text_node(read_small(file, real, name)), end
    if header.kind == _SPARSE:
        return _sparse(file, read_small(file, real, name)), end
    if header.is_complex:
        return Complex(real, part(start + part_size)), end
    return real, end


def _sparse(file: OpenSource, table: Array) -> Node:
    """A sparse matrix is stored as a table of (row, column, real[, imaginary]). Its last row gives the shape."""
    is_table = len(table) > 0 and table.shape[1] in (3, 4)
    if not is_table or not (np.abs(table[:, :2]) < MOST_LENGTH + 1).all():
        raise file.damaged("a sparse matrix is damaged")
    places = table[:, :2].astype(np.int64)
    shape = tuple(places[-1].tolist())
    rows, columns = places[:-1].T - 1  # MATLAB counts from 1
    values = table[:-1, 2:]
    if values.shape[1] == 2:
        values = np.ascontiguousarray(values).view(np.complex128)
    return CooSparse(file, shape, InMemory(values[:, 0]), InMemory(rows), InMemory(columns))


FORMAT = Format("MATLAB 4", (".mat",), _recognises, _read_header)
