"""MATLAB's version 4 files: matrices end to end, each after a header of five integers."""

from __future__ import annotations

import struct

import numpy as np

from zarrloader.sources.dense import Complex, Inline, Stored, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.matlab import Node, add_node, text_node
from zarrloader.sources.protocol import MOST_VARIABLES, Contents
from zarrloader.sources.sparse import Coordinates

_TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
_DOUBLE = np.dtype("f8")
_TEXT, _SPARSE = 1, 2


def parse_header(head: bytes) -> tuple[np.dtype, int, tuple[int, int], bool, int] | None:
    """Stored type, kind, shape, whether complex, and name length. The format has no signature."""
    for machine, order in enumerate("<>" if len(head) >= 20 else ""):
        code, rows, columns, imaginary, name_size = struct.unpack_from(f"{order}5i", head)
        precision, kind = divmod(code - 1000 * machine, 10)
        sound = 0 <= precision < len(_TYPES) and kind <= _SPARSE and imaginary in (0, 1)
        if sound and min(rows, columns) >= 0 and 1 < name_size <= 256:
            return np.dtype(order + _TYPES[precision]), kind, (rows, columns), bool(imaginary), name_size
    return None


def inspect(file: OpenSource) -> Contents:
    contents, at = Contents("mat-v4"), 0
    while at < file.size:
        header = parse_header(file.bytes(at, 20))
        if header is None or len(contents.variables) + len(contents.skipped) > MOST_VARIABLES:
            raise file.damaged(f"what it holds at byte {at:,} is not a MATLAB matrix")
        stored, kind, shape, imaginary, name_size = header
        name = file.bytes(at + 20, name_size).split(b"\0")[0].decode("latin-1")
        start, size = at + 20 + name_size, shape[0] * shape[1] * stored.itemsize
        at = start + size * (1 + imaginary)
        file.bytes(at, 0)  # raises if the file ends sooner
        # Version 4 has only doubles. Any other stored type just saves space.
        real = Stored(file.whole, start, shape, stored, True, _DOUBLE)
        node: Node = real
        if kind == _TEXT:
            node = text_node(read_small(file, real, name))
        elif kind == _SPARSE:
            node = _sparse(file, read_small(file, real, name))
        elif imaginary:
            node = Complex(real, Stored(file.whole, start + size, shape, stored, True, _DOUBLE))
        add_node(contents, name, node)
    return contents


def _sparse(file: OpenSource, table: np.ndarray) -> Node:
    """Rows of (row, column, real[, imaginary]) counted from 1; the last gives the shape."""
    if table.shape[1] not in (3, 4) or not len(table) or not (np.abs(table[:, :2]) < 2**31).all():
        raise file.damaged("a sparse matrix is damaged")
    places = table[:, :2].astype(np.int64)
    values = table[:-1, 2] if table.shape[1] == 3 else np.ascontiguousarray(table[:-1, 2:]).view("c16")[:, 0]
    return Coordinates(file, tuple(places[-1].tolist()), Inline(values), *map(Inline, places[:-1].T - 1))
