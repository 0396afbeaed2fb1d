"""Parses MATLAB's version 7.3 files into the values of ``matlab.nodes``.

They are HDF5 files in which the axes are reversed, and an attribute gives each value's MATLAB class.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from zarrloader.sources.dense import Complex, InMemory, RecordMember, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.hdf5.dataset import ObjectPath
from zarrloader.sources.hdf5.describe import describe
from zarrloader.sources.hdf5.handles import attribute, open_root
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.matlab import objects
from zarrloader.sources.matlab.nodes import CLASSES, OPAQUE, Cell, Node, Struct, object_node, text_node
from zarrloader.sources.protocol import MOST_AXES, MOST_DEPTH, MOST_ELEMENTS, Contents, Data
from zarrloader.sources.sparse import BY_COLUMN, CompressedSparse

_HEADER_TEXT = b"MATLAB"
#: If a file lacks that text, this many of its top names are searched for a MATLAB class. The first two may be MATLAB's
#: own groups, which have no class.
_NAMES_PROBED = 4
_OBJECT_STORE = "#subsystem#/MCOS"


def recognises(tree: Hdf5Tree) -> bool:
    if tree.file.bytes(0, len(_HEADER_TEXT)) == _HEADER_TEXT:
        return True
    return any(tree.attribute(name, "MATLAB_class") for name in tree.names("/")[:_NAMES_PROBED])


def read_header(tree: Hdf5Tree) -> Contents:
    if tree.has_external_links:
        raise tree.file.unread(
            "it is a MATLAB file with links to other files, which are not followed. Ingest those files"
        )
    parser = _Version73Parser(tree.file)
    nodes: dict[str, Node] = {}
    for key in tree.top_names:
        if key.startswith(b"#"):  # MATLAB's own: what cells refer to, and its store of objects
            continue
        name = key.decode()
        nodes[name] = parser.node(h5py.h5o.open(parser.root, key), (name,))
    return objects.describe(tree.file, "mat-v7.3", nodes, _load_objects, parser.store_bytes)


def _load_objects(file: OpenSource, names: list[str]) -> Mapping[str, Any]:
    """Load the named variables through mat-io, for ``matlab.objects``."""
    from matio.v7 import loadmat7

    # HDF5 refuses a path that is open with other settings, as ours is.
    return loadmat7(FileObject(file), "<", names, raw_data=True, add_table_attrs=False)


class _Version73Parser:
    """Turns HDF5 objects into nodes. It uses h5py's low-level objects, as a cell may have many thousands of items."""

    def __init__(self, file: OpenSource) -> None:
        self.file = file
        self.root = open_root(file)
        self.count = 0

    def node(self, item: Any, place: ObjectPath) -> Node:
        self.count += 1
        # A level of a struct array takes two steps: the field, and the element.
        if len(place) > 2 * MOST_DEPTH or self.count > MOST_ELEMENTS:
            raise self.file.unread(
                f"{place[0]} loops, or is past the limits of {MOST_DEPTH} levels and {MOST_ELEMENTS:,} elements. "
                "Save its contents as plain arrays"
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
            return object_node(kind)
        data = self._array(item, place, kind, reverse=True)
        if kind == "char" and isinstance(data, Data):
            return text_node(read_small(self.file, data, str(place[0])))
        return data

    def store_bytes(self) -> int:
        """The size of the file's object store, which has the properties of all its MATLAB objects."""
        store = h5py.h5o.open(self.root, _OBJECT_STORE.encode())
        return objects.node_bytes(Cell((), self._referenced(store, (_OBJECT_STORE,))))

    def _array(self, item: Any, place: ObjectPath, kind: str | None, reverse: bool) -> Data | str:
        dtype = CLASSES["logical"] if kind == "logical" else None  # stored as uint8
        data = describe(self.file, item, place, reverse, dtype)
        if isinstance(data, Data) and data.dtype.names == ("real", "imag"):
            return Complex(RecordMember(data, "real"), RecordMember(data, "imag"))
        return data

    def _empty(self, item: Any, kind: str | None) -> Node:
        """Make the node of an empty array, whose dataset holds only its shape."""
        if kind == "char":
            return text_node(np.zeros((0, 0)))
        shape: tuple[int, ...] = ()
        if len(item.shape) == 1:
            shape = tuple(h5py.Dataset(item)[:MOST_AXES].reshape(-1).tolist())
        if 0 not in shape:
            shape = (0, 0)
        dtype = CLASSES.get(kind or "double", CLASSES["double"])
        return InMemory(np.zeros(shape, dtype))

    def _referenced(self, item: Any, place: ObjectPath) -> list[Node]:
        """Parse the values that a dataset of references points to, as the items of a cell do."""
        if math.prod(item.shape) > MOST_ELEMENTS:
            raise self.file.unread(
                f"{place[0]} has more than the limit of {MOST_ELEMENTS:,} elements. Save it in parts"
            )
        references = h5py.Dataset(item)[...].reshape(-1).tolist()
        nodes = []
        for number, reference in enumerate(references):
            target = h5py.h5r.dereference(reference, self.root)
            nodes.append(self.node(target, (*place, number)))
        return nodes

    def _struct(self, group: Any, place: ObjectPath) -> Struct:
        shape = (1, 1)
        fields = {}
        for key in group:
            name = key.decode()
            item = h5py.h5o.open(group, key)
            if _is_field_of_struct_array(item):
                shape = item.shape[::-1]
                fields[name] = self._referenced(item, (*place, name))
            else:
                fields[name] = [self.node(item, (*place, name))]
        return Struct(shape, fields)

    def _sparse(self, group: Any, place: ObjectPath, rows: int, kind: str) -> Node:
        def part(name: str, otherwise: Any, kind: str | None = None) -> Data:
            if name.encode() not in group:  # an all-zero matrix has only its offsets
                return InMemory(np.zeros(0, otherwise))
            data = self._array(h5py.h5o.open(group, name.encode()), (*place, name), kind, reverse=False)
            if isinstance(data, str):
                raise self.file.unread(f"the sparse matrix {place[0]} cannot be read: {data}. Save it again with -v7")
            return data

        indptr = part("jc", np.int64)
        values = part("data", CLASSES.get(kind), kind)
        indices = part("ir", np.int64)
        columns = indptr.shape[0] - 1
        return CompressedSparse(self.file, (rows, columns), BY_COLUMN, values, indices, indptr)


def _is_field_of_struct_array(item: Any) -> bool:
    """A struct array keeps each field as references without a class of their own."""
    if isinstance(item, h5py.h5g.GroupID) or h5py.h5a.exists(item, b"MATLAB_class"):
        return False
    return bool(h5py.check_ref_dtype(item.dtype))
