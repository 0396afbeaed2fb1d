"""Describes the data frames and series in a ``pandas.HDFStore``, in its fixed and table formats. Nothing is unpickled.

In pandas' terms, a key is the group that holds one frame, and a block is a 2-D array of its columns of one type.
"""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.anndata import categorical
from zarrloader.sources.dense import Derived, InMemory, MissingTexts, RecordMember, read_small
from zarrloader.sources.hdf5.pickle_literals import Opaque, read_literal
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.hdf5.unreadable import StoppingReason
from zarrloader.sources.protocol import MOST_HEADER_BYTES, Contents, Data, Skipped, Variable

#: A block with more numeric columns than this becomes one 2-D field, which loads much faster than a field for each.
_MOST_COLUMN_FIELDS = 100
#: How PyTables writes None.
_PICKLED_NONE = "N."
_ADVICE = "If you trust the file, load it with pandas.read_hdf, and save its columns as numbers or str with numpy.savez"

_Found = Iterator[Variable | Skipped]


class _UnreadPandasFeature(Exception):
    """Names a feature of a key or block that is not read. The message completes "pandas stored it with ..."."""


def recognises(tree: Hdf5Tree) -> bool:
    return tree.attribute("/", "PYTABLES_FORMAT_VERSION") is not None and bool(_keys(tree))


def read_header(tree: Hdf5Tree) -> Contents:
    keys = _keys(tree)
    found: list[Variable | Skipped] = []
    for key in keys:
        try:
            found += list(_read_key(tree, key))
        except _UnreadPandasFeature as unread:
            found.append(_skipped(key, unread))
    # PyTables can keep ordinary arrays in the same file.
    for path in tree.walk():
        if not path.startswith(tuple(f"{key}/" for key in keys)):
            data = tree.array(path)
            found.append(Skipped(path, data) if isinstance(data, str) else Variable(path, data))
    return Contents.from_found("pandas", found)


def _keys(tree: Hdf5Tree) -> list[str]:
    """The groups that hold a frame or a series. A series inside another key holds categories, and is left out."""
    groups = dict.fromkeys(posixpath.dirname(path) for path in tree.walk())
    marked = [group for group in groups if group and tree.attribute(group, "pandas_type")]
    return [group for group in marked if not (group.endswith("/meta") and group.rpartition("/meta/")[0] in marked)]


def _skipped(name: str, unread: _UnreadPandasFeature) -> Skipped:
    return Skipped(name, StoppingReason(f"pandas stored it with {unread}, which is not read. {_ADVICE}"))


def _read_key(tree: Hdf5Tree, key: str) -> _Found:
    kind, encoding = tree.attribute(key, "pandas_type"), tree.attribute(key, "encoding")
    if str(encoding).lower() not in ("utf-8", "utf8", "none", _PICKLED_NONE.lower()):
        raise _UnreadPandasFeature(f"the encoding {encoding}")
    if kind in ("frame", "series"):
        return _fixed(tree, key, kind)
    if kind in ("frame_table", "series_table"):
        return _table(tree, key)
    raise _UnreadPandasFeature(f"the type {kind}")


def _fixed(tree: Hdf5Tree, key: str, kind: str) -> _Found:
    """Yield the columns and the index of a key in the fixed format, which has a dataset for each block."""
    if kind == "series":
        name = tree.attribute(key, "name")
        is_plain_name = isinstance(name, str) and not name.endswith(".")  # a pickle ends with a full stop
        blocks = {f"{key}/values": [name if is_plain_name else posixpath.basename(key)]}
    else:
        if tree.attribute(key, "axis0_variety") != "regular":
            raise _UnreadPandasFeature("several levels of column names")
        numbers = range(int(tree.attribute(key, "nblocks")))
        blocks = {f"{key}/block{n}_values": _labels(tree, f"{key}/block{n}_items") for n in numbers}
    for path, names in blocks.items():
        try:
            yield from _columns(key, names, _fixed_values(tree, path, len(names)))
        except _UnreadPandasFeature as unread:
            yield from (_skipped(f"{key}/{name}", unread) for name in names)

    index = "index" if kind == "series" else "axis1"
    if tree.attribute(key, f"{index}_variety") != "regular":
        yield _skipped(f"{key}/index", _UnreadPandasFeature("several levels"))
        return
    path = f"{key}/{index}"
    try:
        data = _typed(_fixed_values(tree, path, 1), str(tree.attribute(path, "kind")))
        yield _index(key, tree.attribute(path, "name"), data, tree.attribute(path, "kind"))
    except _UnreadPandasFeature as unread:
        yield _skipped(f"{key}/index", unread)


def _labels(tree: Hdf5Tree, path: str) -> list[str]:
    data = _typed(_fixed_values(tree, path, 1), str(tree.attribute(path, "kind")))
    return [str(label) for label in read_small(tree.file, data, "the list of columns").reshape(-1)]


def _fixed_values(tree: Hdf5Tree, path: str, columns: int) -> Data:
    if tree.attribute(path, "shape") is not None:  # the dataset is only a stand-in
        raise _UnreadPandasFeature("no rows")
    if tree.attribute(path, "PSEUDOATOM") is not None:
        texts = _pickled_texts(tree, path)
        return InMemory(texts.reshape(-1, columns) if columns > 1 else texts)
    if not tree.attribute(path, "transposed"):
        raise _UnreadPandasFeature("the layout of an early version")
    is_boolean = tree.get(path).id.get_type().get_class() == h5py.h5t.BITFIELD
    return _typed(tree.required(path), "bool" if is_boolean else str(tree.attribute(path, "value_type")))


def _pickled_texts(tree: Hdf5Tree, path: str) -> Array:
    """Read a pickled array of objects as a flat array of texts. Any object but a text or a missing value is refused."""
    dataset = tree.get(path)
    if dataset.is_virtual or dataset.external:
        raise _UnreadPandasFeature("values in other files")
    pickled = dataset[0].tobytes()
    if len(pickled) > MOST_HEADER_BYTES:
        raise _UnreadPandasFeature(f"more than {MOST_HEADER_BYTES >> 20} MB of pickled objects")
    try:
        items = read_literal(pickled).state[-1]
    except (ValueError, AttributeError, TypeError, IndexError):
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) or _is_missing(item) for item in items):
        raise _UnreadPandasFeature("pickled objects other than text")
    return text_array([item if isinstance(item, str) else None for item in items])


def _is_missing(item: Any) -> bool:
    if isinstance(item, Opaque):
        return item.name == "pandas._libs.missing.NA"
    return item is None or (isinstance(item, float) and math.isnan(item))


def _table(tree: Hdf5Tree, key: str) -> _Found:
    """Yield the columns and the index of a key in the table format, which is one dataset of records."""
    path = f"{key}/table"
    records = tree.required(path)
    index, *blocks = records.dtype.names or ("",)
    if not index:
        raise _UnreadPandasFeature("a table that has no columns")
    for block in blocks:
        names = _listed_names(_literal(tree, path, f"{block}_kind"))
        try:
            yield from _columns(key, names, _table_values(tree, key, records, block))
        except _UnreadPandasFeature as unread:
            yield from (_skipped(f"{key}/{name}", unread) for name in names)
    kind = tree.attribute(path, f"{index}_kind")
    details = _literal(tree, key, "info")
    name = details.get(index, {}).get("index_name") if isinstance(details, dict) else None
    yield _index(key, name, _typed(RecordMember(records, index), str(kind)), kind)


def _literal(tree: Hdf5Tree, path: str, attribute: str) -> Any:
    """Read a pickled attribute. The result is None unless it holds plain values."""
    pickled = tree.get(path).attrs.get(attribute)
    try:
        return read_literal(bytes(pickled)) if isinstance(pickled, bytes) else None
    except ValueError:
        return None


def _listed_names(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str | int | float) for name in names):
        raise _UnreadPandasFeature("column names that are pickled objects")
    return [str(name) for name in names]


def _table_values(tree: Hdf5Tree, key: str, records: Data, block: str) -> Data:
    path = f"{key}/table"
    data: Data = RecordMember(records, block)
    if tree.attribute(path, f"{block}_meta") == "category":
        categories = f"{key}/meta/{block}/meta"
        if not tree.has(f"{categories}/table"):
            raise _UnreadPandasFeature("no categories")
        return categorical(tree, data, _table_values(tree, categories, tree.required(f"{categories}/table"), "values"))
    if data.dtype == TEXT:
        # Newer versions of pandas choose a marker for each column that needs one.
        per_column = tree.attribute(key, "data_col_nan_rep")
        marker = tree.attribute(path, f"{block}_nan_rep") if per_column else tree.attribute(key, "nan_rep")
        return data if marker is None else MissingTexts(data, str(marker))
    return _typed(data, str(tree.attribute(path, f"{block}_dtype")))


def _typed(data: Data, declared: str) -> Data:
    """Convert to the type that pandas declares.

    It stores booleans as bytes, and times as integers (in UTC if zoned).
    """
    if declared == "bool":
        return _Retyped([data], np.dtype(bool))
    if declared.startswith(("datetime64", "timedelta64")):
        kind, _, details = declared.partition("[")
        unit = details.rstrip("]").partition(",")[0] or "ns"
        return _Retyped([data], np.dtype(f"{kind}[{unit}]"))
    if declared.startswith("period") or declared == "date":
        raise _UnreadPandasFeature(f"the type {declared}")
    return data


def _columns(key: str, names: Sequence[str], block: Data) -> _Found:
    """Yield a variable for each column of a block, or one for the whole block if it has many numeric columns."""
    if math.prod(block.shape[1:]) != len(names) or len(block.shape) not in (1, 2):
        raise _UnreadPandasFeature("a block that does not match its column names")
    if len(names) > _MOST_COLUMN_FIELDS and block.dtype.kind in "iuf":
        yield Variable(f"{key}/{names[0]}..{names[-1]}", block, field="x", axis=0, features=tuple(names))
        return
    for number, name in enumerate(names):
        data = _BlockColumn(block, number) if len(block.shape) == 2 else block
        yield Variable(f"{key}/{name}", data, field=name, axis=0)


def _index(key: str, name: Any, data: Data, kind: Any) -> Variable:
    """Make the variable for a frame's index. An unnamed index of integers only counts the rows, so it is hidden."""
    is_named = isinstance(name, str) and not name.endswith(".")
    field = name if is_named else "index"
    variable = Variable(f"{key}/{field}", data, field=field, axis=0, identifier=data.dtype == TEXT)
    only_counts_rows = kind == "integer" and not is_named
    return replace(variable, role="hidden") if only_counts_rows else variable


class _Retyped(Derived):
    def combine(self, *values: Array) -> Array:
        return values[0].astype(self.dtype)


class _BlockColumn(Derived):
    def __init__(self, block: Data, number: int) -> None:
        super().__init__([block], block.dtype)
        self.shape = block.shape[:1]
        self._number = number

    def combine(self, *values: Array) -> Array:
        return values[0][:, self._number]
