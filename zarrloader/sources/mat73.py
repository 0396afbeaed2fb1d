"""MATLAB's version 7.3 files: HDF5, with reversed axes and MATLAB's classes in attributes."""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np

from zarrloader.sources.dense import Complex, Inline, Member, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.h5data import Place, attribute, describe, open_root
from zarrloader.sources.matlab import CLASSES, OPAQUE, Cell, Node, Struct, add_node, text_node
from zarrloader.sources.protocol import MOST_AXES, MOST_DEPTH, MOST_ELEMENTS, Contents, Data
from zarrloader.sources.sparse import Compressed


class _Parser:
    def __init__(self, file: OpenSource) -> None:
        self.file, self.root, self.count = file, open_root(file), 0

    def node(self, item: Any, place: Place) -> Node:
        self.count += 1
        if len(place) > 2 * MOST_DEPTH or self.count > MOST_ELEMENTS:
            raise self.file.damaged(
                f"{place[0]} loops, or is past the limits of {MOST_DEPTH} levels and {MOST_ELEMENTS:,} elements"
            )
        kind = attribute(item, b"MATLAB_class")
        if isinstance(item, h5py.h5g.GroupID):
            if (rows := attribute(item, b"MATLAB_sparse")) is not None:
                return self._sparse(item, place, int(rows), kind)
            return self._struct(item, place) if kind in ("struct", None) else OPAQUE
        if kind == "canonical empty" or (item.rank == 1 and attribute(item, b"MATLAB_empty")):
            return self._empty(item, kind)
        if kind == "cell":
            return Cell(item.shape[::-1], self._referenced(item, place))
        if kind not in (*CLASSES, "char", None):
            return OPAQUE
        data = self._array(item, place, kind, True)
        return (
            text_node(read_small(self.file, data, str(place[0]))) if kind == "char" and isinstance(data, Data) else data
        )

    def _array(self, item: Any, place: Place, kind: str | None, reverse: bool) -> Data | str:
        data = describe(self.file, item, place, reverse, CLASSES["logical"] if kind == "logical" else None)
        if isinstance(data, Data) and data.dtype.names == ("real", "imag"):
            return Complex(Member(data, "real"), Member(data, "imag"))
        return data

    def _empty(self, item: Any, kind: str | None) -> Node:
        """An empty array is stored as its shape."""
        if kind == "char":
            return text_node(np.zeros((0, 0)))
        shape = tuple(h5py.Dataset(item)[:MOST_AXES].reshape(-1).tolist()) if len(item.shape) == 1 else ()
        return Inline(np.zeros(shape if 0 in shape else (0, 0), CLASSES.get(kind or "", np.dtype("f8"))))

    def _referenced(self, item: Any, place: Place) -> list[Node]:
        if math.prod(item.shape) > MOST_ELEMENTS:
            raise self.file.damaged(f"{place[0]} has more than the limit of {MOST_ELEMENTS:,} elements")
        references = h5py.Dataset(item)[...].reshape(-1).tolist()
        return [self.node(h5py.h5r.dereference(ref, self.root), (*place, i)) for i, ref in enumerate(references)]

    def _struct(self, group: Any, place: Place) -> Struct:
        struct = Struct((1, 1), {})
        for key in group:
            name, item = key.decode(), h5py.h5o.open(group, key)
            # A struct array keeps each field as references without a class of their own.
            plain = isinstance(item, h5py.h5g.GroupID) or h5py.h5a.exists(item, b"MATLAB_class")
            if plain or not h5py.check_ref_dtype(item.dtype):
                struct.fields[name] = [self.node(item, (*place, name))]
            else:
                struct.shape, struct.fields[name] = item.shape[::-1], self._referenced(item, (*place, name))
        return struct

    def _sparse(self, group: Any, place: Place, rows: int, kind: str) -> Node:
        def part(name: str, otherwise: Any, kind: str | None = None) -> Data:
            if name.encode() not in group:  # an all-zero matrix has only its offsets
                return Inline(np.zeros(0, otherwise))
            data = self._array(h5py.h5o.open(group, name.encode()), (*place, name), kind, False)
            if isinstance(data, str):
                raise self.file.damaged(f"the sparse matrix {place[0]} cannot be read: {data}")
            return data

        indptr, values = part("jc", np.int64), part("data", CLASSES.get(kind), kind)
        return Compressed(self.file, (rows, indptr.shape[0] - 1), 1, values, part("ir", np.int64), indptr)


def inspect(file: OpenSource, names: list[bytes]) -> Contents:
    contents, parser = Contents("mat-v7.3"), _Parser(file)
    for key in names:
        if not key.startswith(b"#"):
            name = key.decode()
            add_node(contents, name, parser.node(h5py.h5o.open(parser.root, key), (name,)))
    return contents
