"""Finishes the header of a MATLAB file by loading its string, categorical, datetime and table objects.

A file keeps the properties of all such objects in one undocumented store, which the library mat-io can read. The
parsers of versions 5 and 7.3 leave an ``Unloaded`` node for each object, and then call ``describe``.
"""

from __future__ import annotations

import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from zarrloader.errors import MissingExtra, ZarrloaderError, needs_extra
from zarrloader.sources.dense import InMemory
from zarrloader.sources.file import MOST_QUOTED, OpenSource
from zarrloader.sources.matlab.eeglab import refuse_external_signal
from zarrloader.sources.matlab.flatten import flatten
from zarrloader.sources.matlab.nodes import Cell, Node, Struct, Unloaded
from zarrloader.sources.matlab.object_values import Categorical, to_node
from zarrloader.sources.protocol import Access, Contents, Data, RowReader, Skipped
from zarrloader.sources.values import byte_count

#: This limits the memory, because mat-io loads all the objects of a file, and the whole of each variable that holds
#: one.
MOST_LOADED_BYTES = 256 << 20
#: Larger values are dropped, and loaded again when they are read, because the headers of all files stay in memory.
_MOST_KEPT_BYTES = 64 << 10
_SAVE_PLAINLY = "save it with cellstr, double or table2struct(T, 'ToScalar', true)"
_LABEL = re.compile(r"(.*[_.])?(y|labels?|lbls?|targets?|class|category)([_.].*)?", re.IGNORECASE)

#: Loads the named variables through mat-io, with each object as its raw properties.
Load = Callable[[OpenSource, list[str]], Mapping[str, Any]]
#: The way from a variable to a value inside it. Each step has the name of a struct's field, or None for a cell, and the
#: number of an element.
Path = tuple[tuple[str | None, int], ...]

#: Loading changes the warning filters and pandas' options, which all threads share.
_one_at_a_time = threading.Lock()


def describe(
    file: OpenSource, format: str, nodes: dict[str, Node], load: Load, store_bytes: Callable[[], int]
) -> Contents:
    """Turn a file's parsed variables into its contents. ``store_bytes`` returns the size of the file's object store."""
    without_objects = _flattened(format, nodes)
    refuse_external_signal(file, without_objects)
    holders = {name: node for name, node in nodes.items() if any(isinstance(leaf, Unloaded) for leaf in leaves(node))}
    if not holders:
        return without_objects
    in_store = 0
    try:
        in_store = store_bytes()
        if in_store + sum(map(node_bytes, holders.values())) > MOST_LOADED_BYTES:
            limit = f"the limit of {MOST_LOADED_BYTES >> 20} MB for objects and the variables that hold them"
            return _with_reason(without_objects, f"the file is past {limit}; {_SAVE_PLAINLY}", in_store)
        loaded = _load(file, load, list(holders))
        filled = {name: _ObjectInserter(load, name).fill(node, loaded[name], ()) for name, node in holders.items()}
    except MissingExtra:
        return _with_reason(without_objects, "reading it needs mat-io. Run: pip install 'zarrloader[matlab]'", in_store)
    except ZarrloaderError:
        raise
    except Exception as error:  # mat-io raises all kinds, also for healthy objects of other versions of MATLAB
        return _with_reason(
            without_objects, f"mat-io cannot load it ({str(error)[:MOST_QUOTED]}); {_SAVE_PLAINLY}", in_store
        )
    return _with_roles(_flattened(format, nodes | filled), without_objects)


def _flattened(format: str, nodes: dict[str, Node]) -> Contents:
    found = (item for name, node in nodes.items() for item in flatten(name, node))
    return Contents.from_found(format, found, matlab=True)


def leaves(node: Node) -> Iterator[Data | str]:
    """Yield the arrays and the reasons inside a node, however deeply they are nested."""
    if isinstance(node, Data | str):
        yield node
        return
    for items in [node.items] if isinstance(node, Cell) else node.fields.values():
        for item in items:
            yield from leaves(item)


def node_bytes(node: Node) -> int:
    return sum(byte_count(leaf.shape, leaf.dtype) for leaf in leaves(node) if isinstance(leaf, Data))


def _with_reason(contents: Contents, why: str, in_store: int) -> Contents:
    """Leave the objects skipped, and say why. Only their total size is known, so each gets an equal share of it."""
    count = sum(isinstance(item.reason, Unloaded) for item in contents.skipped)
    skipped = [
        Skipped(item.name, f"{item.reason}, and {why}", nbytes=in_store // count)
        if isinstance(item.reason, Unloaded)
        else item
        for item in contents.skipped
    ]
    return replace(contents, skipped=skipped)


def _with_roles(contents: Contents, without_objects: Contents) -> Contents:
    """Hide the objects that hold a single value, such as a comment or a date.

    They describe the file, and not samples.
    """
    other_names = {variable.name for variable in without_objects.variables}
    has_arrays = any(math.prod(variable.data.shape) > 1 for variable in without_objects.variables)
    variables, hidden = [], []
    for variable in contents.variables:
        categories = getattr(variable.data, "categories", None)
        is_note = math.prod(variable.data.shape) <= 1 and categories is None and not _LABEL.fullmatch(variable.name)
        if is_note and has_arrays and variable.name not in other_names:
            hidden.append(variable.name)
            variable = replace(variable, role="hidden")
        variables.append(replace(variable, categories=categories))
    notices = [f"{name} is a single MATLAB object, which is taken only with --field." for name in hidden]
    return replace(contents, variables=variables, notices=notices)


def _load(file: OpenSource, load: Load, names: list[str]) -> Mapping[str, Any]:
    with _one_at_a_time, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _import_matio()
        return load(file, names)


@cache
def _import_matio() -> None:
    import pandas as pd

    # Importing mat-io sets this option for the whole process. Leaving the context restores the user's setting.
    with pd.option_context("future.infer_string", True), needs_extra("matlab"):
        import matio  # noqa: F401


def _elements(value: Any, field: str | None) -> Any:
    """The elements of a cell, or of one field of a struct, in column-major order as in a node."""
    return (value if field is None else value[field]).ravel("F")


@dataclass(frozen=True)
class _ObjectInserter:
    """Replaces the ``Unloaded`` nodes of one variable by the objects' values. Its other values stay in the file."""

    load: Load
    name: str

    def fill(self, node: Node, value: Any, path: Path) -> Node:
        if isinstance(node, Unloaded):
            return self._without_large_values(to_node(value), path, ())
        if isinstance(node, Data | str) or not any(isinstance(leaf, Unloaded) for leaf in leaves(node)):
            return node

        def filled(field: str | None, items: list[Node]) -> list[Node]:
            values = _elements(value, field)
            return [self.fill(item, values[number], (*path, (field, number))) for number, item in enumerate(items)]

        if isinstance(node, Cell):
            return Cell(node.shape, filled(None, node.items))
        return Struct(node.shape, {field: filled(field, items) for field, items in node.fields.items()})

    def _without_large_values(self, node: Node, path: Path, columns: tuple[str, ...]) -> Node:
        """Replace large arrays by ``_Reloaded``, so that they do not stay in memory."""
        if isinstance(node, Struct):
            fields = node.fields.items()
            return Struct(
                node.shape, {name: [self._without_large_values(one, path, (*columns, name))] for name, (one,) in fields}
            )
        if isinstance(node, InMemory) and byte_count(node.shape, node.dtype) > _MOST_KEPT_BYTES:
            return _Reloaded(self, path, columns, node)
        return node


class _Reloaded(Data):
    """An object, or one column of a table, whose values are loaded from the file again when they are read."""

    def __init__(self, variable: _ObjectInserter, path: Path, columns: tuple[str, ...], like: InMemory) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.categories = like.categories if isinstance(like, Categorical) else None
        self._variable = variable
        self._path = path
        self._columns = columns

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        node: Any = file.shared((self._variable, self._path), lambda: self._object(file))
        for name in self._columns:
            (node,) = node.fields[name]
        return node.reader(file, axis)

    def _object(self, file: OpenSource) -> Node:
        load, name = self._variable.load, self._variable.name
        value = file.shared((self._variable,), lambda: _load(file, load, [name])[name])
        for field, number in self._path:
            value = _elements(value, field)[number]
        return to_node(value)
