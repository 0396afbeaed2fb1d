"""Plain HDF5 and NetCDF4, and the walk over a file that the formats built on HDF5 share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import h5py

from zarrloader.sources.dense import read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.h5data import attribute, describe, open_root
from zarrloader.sources.npy import variables_of
from zarrloader.sources.protocol import MOST_DEPTH, MOST_VARIABLES, Contents, Data, Skipped
from zarrloader.sources.sparse import Compressed


def check_links(file: OpenSource) -> list[bytes]:
    """Refuse links that leave the file or loop, before any is followed. Return the top-level names."""
    root = h5py.h5g.open(open_root(file), b"/")
    top: list[bytes] = []
    soft: list[bytes] = []
    foreign: list[bytes] = []

    def visit(name: bytes, info: Any) -> None:
        if b"/" not in name:
            top.append(name)
        if info.type != h5py.h5l.TYPE_HARD:
            (soft if info.type == h5py.h5l.TYPE_SOFT else foreign).append(name)

    root.links.visit(visit, info=True)
    if foreign:
        raise file.damaged(f"{_text(foreign[0])} is a link to another file, which is never followed. Ingest that file")
    for name in soft:
        try:
            h5py.h5o.open(root, name)
        except (KeyError, RuntimeError, OSError) as error:
            if "too many links" in str(error):
                raise file.damaged(f"the link {_text(name)} loops") from None
    return top


def _text(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")


class Tree:
    """The objects of one file, by path."""

    def __init__(self, file: OpenSource) -> None:
        self.file = file
        self.root = h5py.Group(h5py.h5g.open(open_root(file), b"/"))

    def names(self, path: str) -> list[str]:
        group = self.root.get(path)
        return [name for name in group if group.get(name) is not None] if isinstance(group, h5py.Group) else []

    def attribute(self, path: str, name: str) -> Any:
        return attribute(self.root[path].id, name.encode())

    def is_group(self, path: str) -> bool:
        return isinstance(self.root.get(path), h5py.Group)

    def array(self, path: str) -> Data | str:
        """The dataset or sparse matrix at a path, or the reason why there is none."""
        found = self.root.get(path)
        if isinstance(found, h5py.Dataset):
            return describe(self.file, found.id, (path,))
        form = self.sparse_form(path)
        if form is None:
            return "it is not an array"
        shape = self.attribute(path, "shape" if "shape" in found.attrs else "h5sparse_shape")
        return self.sparse(path, tuple(int(length) for length in shape), int(form == "csc"))

    def required(self, path: str) -> Data:
        data = self.array(path)
        if isinstance(data, str):
            raise self.file.damaged(f"{path} cannot be read: {data}")
        return data

    def sparse_form(self, path: str) -> str | None:
        if not self.is_group(path):
            return None
        form = self.attribute(path, "encoding-type") or self.attribute(path, "h5sparse_format")
        return form[:3] if form in ("csr", "csc", "csr_matrix", "csc_matrix") else None

    def sparse(self, path: str, shape: tuple[int, ...], major: int) -> Data:
        parts = (self.required(f"{path}/{name}") for name in ("data", "indices", "indptr"))
        return Compressed(self.file, shape, major, *parts)

    def feature_names(self, data: Data | str, count: int) -> tuple[str, ...] | None:
        if isinstance(data, str) or data.shape not in ((count,), (count, 1)):
            return None
        return tuple(map(str, read_small(self.file, data, "the list of feature names").reshape(-1).tolist()))

    def walk(self) -> Iterator[str]:
        """The path of every dataset and sparse matrix, each once."""
        seen: set[Any] = set()

        def below(group: Any, prefix: str, above: frozenset[Any]) -> Iterator[str]:
            links = {name: group.get(name, getlink=True) for name in group}
            for name in sorted(links, key=lambda name: isinstance(links[name], h5py.SoftLink)):
                path, found = prefix + name, group.get(name)
                if found is None:
                    continue
                if found.id in above or len(above) > MOST_DEPTH or len(seen) > MOST_VARIABLES:
                    raise self.file.damaged(
                        f"the link {path} loops, or the file is past the limits of {MOST_DEPTH} levels "
                        f"and {MOST_VARIABLES:,} objects"
                    )
                if found.id in seen:
                    continue
                seen.add(found.id)
                if isinstance(found, h5py.Group) and not self.sparse_form(path):
                    yield from below(found, f"{path}/", above | {found.id})
                else:
                    yield path

        return below(self.root, "", frozenset({self.root.id}))


def inspect(tree: Tree) -> Contents:
    contents = Contents("netcdf4" if "_NCProperties" in tree.root.attrs else "hdf5")
    for path in tree.walk():
        if str(tree.attribute(path, "NAME")).startswith("This is a netCDF dimension but not"):
            continue
        data = tree.array(path)
        if isinstance(data, str):
            contents.skipped.append(Skipped(path, data))
            continue
        note = _packing_note(tree, path)
        contents.variables += [replace(variable, note=note) for variable in variables_of(path, data)]
    return contents


def _packing_note(tree: Tree, path: str) -> str | None:
    settings = []
    for key in ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"):
        value = tree.attribute(path, key)
        if str(value) not in ("None", "nan"):  # a fill value of NaN changes nothing about how values read
            settings.append(f"{key}={value:.7g}" if isinstance(value, float) else f"{key}={value}")
    note = f"{path} is kept as stored, not scaled or masked: {', '.join(settings)}. Apply these in a transform."
    return note if settings else None
