"""The groups and datasets of an HDF5 file, as every dialect looks at them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import h5py

from zarrloader.sources.dense import read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.describe import describe
from zarrloader.sources.hdf5.handles import attribute, open_root, root_group
from zarrloader.sources.protocol import MOST_DEPTH, MOST_VARIABLES, Data
from zarrloader.sources.sparse import BY_COLUMN, BY_ROW, Compressed

#: What h5sparse and AnnData call a group that holds a sparse matrix.
_SPARSE_FORMS = {"csr": BY_ROW, "csr_matrix": BY_ROW, "csc": BY_COLUMN, "csc_matrix": BY_COLUMN}


def _check_links(file: OpenSource) -> list[bytes]:
    """Refuse links that leave the file or loop, before any is followed. Return the top-level names."""
    root = h5py.h5g.open(open_root(file), b"/")
    top: list[bytes] = []
    soft: list[bytes] = []
    foreign: list[bytes] = []

    def visit(name: bytes, info: Any) -> None:
        if b"/" not in name:
            top.append(name)
        if info.type == h5py.h5l.TYPE_SOFT:
            soft.append(name)
        elif info.type != h5py.h5l.TYPE_HARD:
            foreign.append(name)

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
    """The objects of one file, by path. Making one checks the file's links."""

    def __init__(self, file: OpenSource) -> None:
        self.file = file
        self.top_names = _check_links(file)

    @cached_property
    def root(self) -> Any:
        # Made on first use: MATLAB files, which may come by the ten thousand, never need it.
        return root_group(self.file)

    def names(self, path: str) -> list[str]:
        """What a group holds, without links to nothing. Empty if there is no such group."""
        group = self.root.get(path)
        if not isinstance(group, h5py.Group):
            return []
        return [name for name in group if group.get(name) is not None]

    def attribute(self, path: str, name: str) -> Any:
        return attribute(self.root[path].id, name.encode())

    def is_group(self, path: str) -> bool:
        return isinstance(self.root.get(path), h5py.Group)

    def array(self, path: str) -> Data | str:
        """The dataset or sparse matrix at a path, or the reason why there is none."""
        found = self.root.get(path)
        if isinstance(found, h5py.Dataset):
            return describe(self.file, found.id, (path,))
        major = self._sparse_major(path)
        if major is None:
            return "it is not an array"
        shape = self.attribute(path, "shape" if "shape" in found.attrs else "h5sparse_shape")
        return self.sparse(path, tuple(int(length) for length in shape), major)

    def required(self, path: str) -> Data:
        data = self.array(path)
        if isinstance(data, str):
            raise self.file.damaged(f"{path} cannot be read: {data}")
        return data

    def _sparse_major(self, path: str) -> int | None:
        """The major axis of the sparse matrix at a path; None for anything else."""
        if not self.is_group(path):
            return None
        form = self.attribute(path, "encoding-type") or self.attribute(path, "h5sparse_format")
        return _SPARSE_FORMS.get(form) if isinstance(form, str) else None

    def sparse(self, path: str, shape: tuple[int, ...], major: int) -> Data:
        parts = (self.required(f"{path}/{name}") for name in ("data", "indices", "indptr"))
        return Compressed(self.file, shape, major, *parts)

    def feature_names(self, data: Data | str, count: int) -> tuple[str, ...] | None:
        if isinstance(data, str) or data.shape not in ((count,), (count, 1)):
            return None
        names = read_small(self.file, data, "the list of feature names").reshape(-1)
        return tuple(str(name) for name in names.tolist())

    def walk(self) -> Iterator[str]:
        """The path of every dataset and sparse matrix, each once."""
        return self._walk(self.root, "", above=frozenset({self.root.id}), seen=set())

    def _walk(self, group: Any, prefix: str, above: frozenset[Any], seen: set[Any]) -> Iterator[str]:
        # Soft links come last, so that an object is known by its own name.
        is_soft = {name: isinstance(group.get(name, getlink=True), h5py.SoftLink) for name in group}
        for name in sorted(is_soft, key=lambda name: is_soft[name]):
            path = prefix + name
            found = group.get(name)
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
            if isinstance(found, h5py.Group) and self._sparse_major(path) is None:
                yield from self._walk(found, f"{path}/", above | {found.id}, seen)
            else:
                yield path
