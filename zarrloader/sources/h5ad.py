"""AnnData's ``.h5ad``, in the layouts of 0.6, 0.7 and later."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.dense import Derived, members, read_small
from zarrloader.sources.hdf5 import Tree
from zarrloader.sources.protocol import Contents, Data, Skipped, Variable

_FLOAT = np.dtype("f8")


def recognises(names: list[bytes]) -> bool:
    return b"obs" in names and b"var" in names


class _Coded(Derived):
    """Codes into a list of values; -1 is missing."""

    def __init__(self, codes: Data, values: Array) -> None:
        super().__init__([codes], values.dtype)
        self.values = values

    def combine(self, *values: Array) -> Array:
        codes = values[0]
        if codes.size and (codes.min() < -1 or codes.max() >= len(self.values) - 1):
            raise ValueError("a categorical column has a code without a category")
        return self.values[codes]


class _Masked(Derived):
    def combine(self, *values: Array) -> Array:
        out = values[0].astype(self.dtype)
        if values[0].dtype.kind in "iu" and (np.abs(out[values[1] == 0]) >= 2**53).any():
            raise ValueError("a nullable integer column has values too large to keep exactly beside NaN")
        out[values[1] != 0] = None if self.dtype == TEXT else np.nan
        return out


def _categorical(tree: Tree, codes: Data, categories: Data) -> Data:
    values = read_small(tree.file, categories, "a list of categories").reshape(-1)
    if values.dtype == TEXT:
        return _Coded(codes, np.concatenate([values, text_array([None])]))
    missing = (read_small(tree.file, codes, "a categorical column") < 0).any()
    return _Coded(codes, np.append(values.astype(_FLOAT), np.nan) if missing else np.append(values, values[:1]))


def _column(tree: Tree, path: str) -> Data | str:
    if not tree.is_group(path):
        data = tree.array(path)
        reference = tree.attribute(path, "categories")
        if reference is None or isinstance(data, str):
            return data
        return _categorical(tree, data, tree.required(tree.root[reference].name))
    parts = set(tree.names(path))
    if parts == {"codes", "categories"}:
        categories = _column(tree, f"{path}/categories") if path.count("/") < 8 else "it is nested too deeply"
        return (
            categories
            if isinstance(categories, str)
            else _categorical(tree, tree.required(f"{path}/codes"), categories)
        )
    if parts == {"values", "mask"}:
        values, mask = tree.required(f"{path}/values"), tree.required(f"{path}/mask")
        if not read_small(tree.file, mask, "a column's mask").any():
            return values
        return _Masked([values, mask], TEXT if values.dtype == TEXT else _FLOAT)
    return tree.array(path)


def _table(tree: Tree, path: str) -> Iterator[tuple[str, Data | str]]:
    """The columns of a data frame, with its index first."""
    if tree.is_group(path):
        order = tree.attribute(path, "column-order")
        listed = [order] if isinstance(order, str) else [] if order is None else list(order)
        for name in dict.fromkeys([tree.attribute(path, "_index") or "_index", *listed]):
            yield name, _column(tree, f"{path}/{name}") if f"{path}/{name}" in tree.root else "it is missing"
    elif path in tree.root:
        for name, data in members(tree.required(path)):
            listed_at = f"uns/{name}_categories"
            coded = data.dtype.kind == "i" and listed_at in tree.root
            yield name, _categorical(tree, data, tree.required(listed_at)) if coded else data


def inspect(tree: Tree) -> Contents:
    contents = Contents("h5ad")

    def add(path: str, data: Data | str, genes_at: str | None = None, **details: object) -> None:
        if isinstance(data, str):
            contents.skipped.append(Skipped(path, data))
            return
        if genes_at and len(data.shape) == 2:
            details["features"] = tree.feature_names(next(_table(tree, genes_at), ("", ""))[1], data.shape[1])
        if isinstance(data, _Coded) and data.dtype == TEXT:
            details["categories"] = tuple(data.values[:-1])
        contents.variables.append(Variable(path, data, axis=0, **details))  # type: ignore[arg-type]

    if "X" in tree.root:
        add("X", tree.array("X"), "var", role="main", field="x")
    for name in tree.names("layers"):
        add(f"layers/{name}", tree.array(f"layers/{name}"), "var", role="extra", field=name)
    for raw in ("raw/", "raw."):
        if f"{raw}X" in tree.root:
            add("raw/X", tree.array(f"{raw}X"), f"{raw}var", role="extra", field="raw_x")
    embeddings = ((name, tree.array(f"obsm/{name}")) for name in tree.names("obsm"))
    for name, data in embeddings if tree.is_group("obsm") else _table(tree, "obsm"):
        add(f"obsm/{name}", data, role="extra", field=name)
    for number, (name, data) in enumerate(_table(tree, "obs")):
        field = "obs_names" if number == 0 and name in ("_index", "index") else name
        add(f"obs/{name}", data, role="column", field=field, identifier=number == 0)
    return contents
