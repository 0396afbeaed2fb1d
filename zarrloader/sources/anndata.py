"""Describes the matrices and cell annotations of an AnnData object, in the layouts of versions 0.6, 0.7 and later.

The layout is the same in HDF5 and in Zarr, so ``hdf5.conventions`` and ``zarr.header`` both call this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.dense import Derived, feature_columns, feature_names, members, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Contents, Data, Role, Skipped, Variable
from zarrloader.sources.sparse import BY_COLUMN, BY_ROW
from zarrloader.sources.values import EXACT_INTEGERS

#: The names by which AnnData and h5sparse mark a group as a sparse matrix, and the axis that its ``indptr`` runs along.
SPARSE_FORMS = {"csr": BY_ROW, "csr_matrix": BY_ROW, "csc": BY_COLUMN, "csc_matrix": BY_COLUMN}
_FLOAT = np.dtype("f8")
#: A column's categories may be a categorical column in turn. A path with this many slashes is taken for a loop.
_MOST_NESTING = 8


class GroupTree(Protocol):
    """The groups and arrays of a file, by path. ``Hdf5Tree`` and ``ZarrTree`` implement this.

    A method that returns ``Data | str`` returns a text in place of an array that cannot be read. The text says why.
    """

    file: OpenSource

    def has(self, path: str) -> bool: ...
    def is_group(self, path: str) -> bool: ...
    def holds_records(self, path: str) -> bool: ...
    def names(self, path: str) -> list[str]: ...
    def attribute(self, path: str, name: str) -> Any: ...
    def array(self, path: str) -> Data | str: ...
    def required(self, path: str) -> Data: ...
    def referred(self, path: str, reference: Any) -> Data | str:
        """The array that ``reference``, an attribute of the array at ``path``, points to."""


def recognises(tree: GroupTree) -> bool:
    return _is_data_frame(tree, "obs") and _is_data_frame(tree, "var")


def _is_data_frame(tree: GroupTree, path: str) -> bool:
    # A data frame is a group since AnnData 0.7, and was an array of records before.
    if tree.is_group(path):
        marks = (tree.attribute(path, name) for name in ("_index", "encoding-type", "column-order"))
        return any(mark is not None for mark in marks) or tree.has(f"{path}/_index")
    return tree.holds_records(path)


def read_header(tree: GroupTree, format: str) -> Contents:
    found = [*_matrices(tree), *_embeddings(tree), *_observations(tree)]
    return Contents.from_found(format, found)


def _matrices(tree: GroupTree) -> Iterator[Variable | Skipped]:
    """Yield the matrices of cells by genes: X, the layers and raw/X."""

    def matrix(name: str, path: str, genes_at: str, role: Role, field: str) -> Variable | Skipped:
        found = _variable(name, tree.array(path), role, field)
        if isinstance(found, Skipped) or len(found.data.shape) != 2:
            return found
        count = found.data.shape[1]
        columns = partial(_gene_columns, type(tree), genes_at, count)
        return replace(found, features=_gene_names(tree, genes_at, count), feature_columns=columns)

    if tree.has("X"):
        yield matrix("X", "X", "var", role="main", field="x")
    for name in tree.names("layers"):
        yield matrix(f"layers/{name}", f"layers/{name}", "var", role="extra", field=name)
    for raw in ("raw/", "raw."):  # version 0.6 writes a dot
        if tree.has(f"{raw}X"):
            yield matrix("raw/X", f"{raw}X", f"{raw}var", role="extra", field="raw_x")


def _gene_names(tree: GroupTree, path: str, count: int) -> tuple[str, ...] | None:
    first_column = next(_data_frame(tree, path), None)
    if first_column is None:
        return None
    _, index = first_column
    return feature_names(tree.file, index, count)


def _gene_columns(
    open_tree: Callable[[OpenSource], GroupTree], path: str, count: int, file: OpenSource
) -> dict[str, Array]:
    """Read the columns of ``var``. The index is left out, because it gives the features their names."""

    def read() -> dict[str, Array]:
        return feature_columns(file, islice(_data_frame(open_tree(file), path), 1, None), count)

    return file.shared(("gene columns", path, count), read)


def _embeddings(tree: GroupTree) -> Iterator[Variable | Skipped]:
    arrays: Iterator[tuple[str, Data | str]]
    if tree.is_group("obsm"):
        arrays = ((name, tree.array(f"obsm/{name}")) for name in tree.names("obsm"))
    else:
        arrays = _data_frame(tree, "obsm")
    for name, data in arrays:
        yield _variable(f"obsm/{name}", data, role="extra", field=name)


def _observations(tree: GroupTree) -> Iterator[Variable | Skipped]:
    for number, (name, data) in enumerate(_data_frame(tree, "obs")):
        is_index = number == 0
        field = "obs_names" if is_index and name in ("_index", "index") else name
        yield _variable(f"obs/{name}", data, role="column", field=field, identifier=is_index)


def _variable(name: str, data: Data | str, role: Role, field: str, identifier: bool = False) -> Variable | Skipped:
    if isinstance(data, str):
        return Skipped(name, data)
    categories = None
    if isinstance(data, _Coded) and data.dtype == TEXT:
        categories = tuple(data.values[:-1])
    return Variable(name, data, role, field, axis=0, categories=categories, identifier=identifier)


def _data_frame(tree: GroupTree, path: str) -> Iterator[tuple[str, Data | str]]:
    """Yield the name and the data of each column of a data frame. The index comes first."""
    if tree.is_group(path):
        for name in _column_names(tree, path):
            present = tree.has(f"{path}/{name}")
            yield name, _column(tree, f"{path}/{name}") if present else "it is missing"
    elif tree.has(path):
        # Version 0.6 stores an array of records, and keeps their categories under uns.
        for name, data in members(tree.required(path)):
            categories_at = f"uns/{name}_categories"
            if data.dtype.kind == "i" and tree.has(categories_at):
                data = categorical(tree, data, tree.required(categories_at))
            yield name, data


def _column_names(tree: GroupTree, path: str) -> list[str]:
    listed = tree.attribute(path, "column-order")
    if listed is None:
        listed = []
    elif isinstance(listed, str):  # an attribute of one value comes without its list
        listed = [listed]
    index = tree.attribute(path, "_index") or "_index"
    return list(dict.fromkeys([index, *listed]))


def _column(tree: GroupTree, path: str) -> Data | str:
    if not tree.is_group(path):
        return _dataset_column(tree, path)
    parts = set(tree.names(path))
    if parts == {"codes", "categories"}:
        return _categorical_column(tree, path)
    if parts == {"values", "mask"}:
        return _nullable_column(tree, path)
    return tree.array(path)


def _dataset_column(tree: GroupTree, path: str) -> Data | str:
    """A column that is one dataset.

    In version 0.7 it may hold codes, with an attribute that points to the categories.
    """
    data = tree.array(path)
    reference = tree.attribute(path, "categories")
    if reference is None or isinstance(data, str):
        return data
    categories = tree.referred(path, reference)
    return categories if isinstance(categories, str) else categorical(tree, data, categories)


def _categorical_column(tree: GroupTree, path: str) -> Data | str:
    if path.count("/") >= _MOST_NESTING:
        return "it is nested too deeply"
    categories = _column(tree, f"{path}/categories")
    if isinstance(categories, str):
        return categories
    return categorical(tree, tree.required(f"{path}/codes"), categories)


def _nullable_column(tree: GroupTree, path: str) -> Data:
    values = tree.required(f"{path}/values")
    mask = tree.required(f"{path}/mask")
    if not read_small(tree.file, mask, "a column's mask").any():
        return values
    return _Masked([values, mask], TEXT if values.dtype == TEXT else _FLOAT)


def categorical(tree: GroupTree, codes: Data, categories: Data) -> Data:
    """An array of the categories that ``codes`` stand for. The code -1 becomes None, or NaN among numbers."""
    values = read_small(tree.file, categories, "a list of categories").reshape(-1)
    if values.dtype == TEXT:
        return _Coded(codes, np.concatenate([values, text_array([None])]))
    any_missing = (read_small(tree.file, codes, "a categorical column") < 0).any()
    if any_missing:
        return _Coded(codes, np.append(values.astype(_FLOAT), np.nan))
    # No code is -1, so the last entry is never used. Repeating a category there avoids NaN, and keeps integers.
    return _Coded(codes, np.append(values, values[:1]))


class _Coded(Derived):
    """Looks each code up in ``values``. The last entry is the missing value, which the code -1 selects."""

    def __init__(self, codes: Data, values: Array) -> None:
        super().__init__([codes], values.dtype)
        self.values = values

    def combine(self, *values: Array) -> Array:
        (codes,) = values
        categories = len(self.values) - 1
        if codes.size and (codes.min() < -1 or codes.max() >= categories):
            raise ValueError("a categorical column has a code without a category")
        return self.values[codes]


class _Masked(Derived):
    """Combines values with a mask. The masked values become None or NaN."""

    def combine(self, *values: Array) -> Array:
        stored, mask = values
        missing = mask != 0
        out = stored.astype(self.dtype)
        if stored.dtype.kind in "iu" and (np.abs(out[~missing]) >= EXACT_INTEGERS).any():
            raise ValueError("a nullable integer column has values too large to keep exactly beside NaN")
        out[missing] = None if self.dtype == TEXT else np.nan
        return out
