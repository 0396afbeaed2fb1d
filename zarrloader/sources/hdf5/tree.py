"""Looks up the groups, datasets and attributes of an HDF5 file by path, for the modules that know each convention."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import h5py

from zarrloader.sources.anndata import SPARSE_FORMS
from zarrloader.sources.dense import Stored
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.describe import describe
from zarrloader.sources.hdf5.external_values import ArrayLookup, describe_external_values, has_external_values
from zarrloader.sources.hdf5.handles import attribute, open_root, root_group
from zarrloader.sources.hdf5.linked import LinkedArray, find_target, reporting_as_error_of
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnfollowedLink
from zarrloader.sources.hdf5.unwritten import find_unwritten
from zarrloader.sources.protocol import MOST_DEPTH, MOST_VARIABLES, Data, ExternalArray
from zarrloader.sources.sparse import CompressedSparse

#: A longer chain of links or virtual datasets is taken for a loop.
_MOST_HOPS = 8
#: A file may refer to thousands of others, so only this many of them stay open.
_MOST_OPEN_TARGETS = 8


def _check_links(file: OpenSource) -> tuple[list[bytes], bool]:
    """Refuse soft links that loop, before any is followed. Return the top names, and whether any link is external."""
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
    for name in () if foreign else soft:  # a soft link may lead through an external one
        try:
            h5py.h5o.open(root, name)
        except (KeyError, RuntimeError, OSError) as error:
            if "too many links" in str(error):
                raise file.damaged(f"the link {name.decode('utf-8', 'backslashreplace')} loops") from None
    return top, bool(foreign)


class _Location(NamedTuple):
    """Where an object really is, once all external links have been followed."""

    tree: Hdf5Tree
    path: str


class Hdf5Tree:
    """The objects of one HDF5 file, and those that its external links lead to.

    Always look a path up with ``get``, and never in ``root``, because HDF5 would follow an external link to any file.
    ``hops`` is the number of links between files that led to this one.
    """

    def __init__(self, file: OpenSource, hops: int = 0) -> None:
        self.file = file
        self.top_names, self.has_external_links = _check_links(file)
        #: For each path that has been looked up, the arrays of other files that it uses.
        self.parts: dict[str, tuple[ExternalArray, ...]] = {}
        self._hops = hops
        self._targets: dict[str, Hdf5Tree] = {}
        self._sources: dict[str, Source | str] = {}
        self._latest: tuple[str | None, Any] = (None, None)
        file.cleanup.callback(self._close_targets, 0)

    @cached_property
    def root(self) -> Any:
        # Made on first use: MATLAB files, which may come by the ten thousand, never need it.
        return root_group(self.file)

    def get(self, path: str) -> Any:
        """The h5py object at a path, or None.

        Use an object from another file at once, as that file may soon be closed.
        """
        if self.has_external_links:
            location = self._locate(path)
            return location.tree.root.get(location.path) if isinstance(location, _Location) else None
        if self._latest[0] != path:  # several questions about one object come in a row
            self._latest = path, self.root.get(path)
        return self._latest[1]

    def has(self, path: str) -> bool:
        """Whether anything is at a path.

        A link that is not followed counts too, so that it is reported and not overlooked.
        """
        return self._locate(path) is not None if self.has_external_links else self.get(path) is not None

    def is_own(self, path: str) -> bool:
        """Whether the object at a path lies in this file, and not behind an external link."""
        location = self._locate(path)
        return isinstance(location, _Location) and location.tree is self

    def is_group(self, path: str) -> bool:
        return isinstance(self.get(path), h5py.Group)

    def names(self, path: str) -> list[str]:
        """The names in a group, apart from soft links to nothing. The list is empty if there is no such group."""
        group = self.get(path)
        if not isinstance(group, h5py.Group):
            return []
        return [name for name in list(group) if self.has(posixpath.join(path, name))]

    def attribute(self, path: str, name: str) -> Any:
        found = self.get(path)
        return None if found is None else attribute(found.id, name.encode())

    def array(self, path: str) -> Data | str:
        """The dataset or sparse matrix at a path, or the reason why there is none."""
        return self.find(path).data

    def find(self, path: str, check_unwritten: bool = False) -> ArrayLookup:
        """Do what ``array`` does, and also say which other files the array uses.

        With ``check_unwritten``, the result also says whether some of its chunks were never written.
        """
        location = self._locate(path)
        if not isinstance(location, _Location):
            return ArrayLookup(location or "it is not an array")
        if location.tree is self:
            found = self._find_own(location.path, check_unwritten)
        else:
            found = self._find_linked(location, check_unwritten)
        if found.parts:
            self.parts[path] = found.parts
        return found

    def _find_linked(self, location: _Location, check_unwritten: bool) -> ArrayLookup:
        other = location.tree.file
        with reporting_as_error_of(self.file, other.source), other.reporting_damage():
            data, parts, unwritten = location.tree.find(location.path, check_unwritten)
        if isinstance(data, str):
            return ArrayLookup(data)
        return ArrayLookup(
            LinkedArray(other.source, data), (ExternalArray(other.source, location.path), *parts), unwritten
        )

    def _find_own(self, path: str, check_unwritten: bool) -> ArrayLookup:
        item = self.get(path)
        if isinstance(item, h5py.Dataset):
            settings = item.id.get_create_plist()
            if has_external_values(settings):
                return describe_external_values(self.file, item.id, settings, path, self._find_mapped)
            data = describe(self.file, item.id, (path,))
            if not check_unwritten or isinstance(data, str | Stored):
                return ArrayLookup(data)
            return ArrayLookup(data, unwritten=find_unwritten(item.id, settings, data))
        major = self._sparse_major(path)
        if major is None:
            return ArrayLookup("it is not an array")
        shape = self.attribute(path, "shape" if "shape" in item.attrs else "h5sparse_shape")
        return ArrayLookup(self.sparse(path, tuple(int(length) for length in shape), major))

    def _find_mapped(self, source: Source, path: str) -> ArrayLookup:
        """Look up a dataset from which a virtual dataset takes values."""
        tree = self._tree_of(source)
        with reporting_as_error_of(self.file, source), tree.file.reporting_damage():
            return tree.find(path, check_unwritten=True) if tree.has(path) else ArrayLookup("that is missing")

    def required(self, path: str) -> Data:
        """The array at a path. If there is none, the whole file is refused."""
        data = self.array(path)
        if isinstance(data, StoppingReason | UnfollowedLink):
            raise self.file.unread(f"{path} is needed, but {data}")
        if isinstance(data, str):
            raise self.file.unread(f"{path} cannot be read: {data}. Load the file with h5py, and use zl.write")
        return data

    def _sparse_major(self, path: str) -> int | None:
        """The axis that a sparse matrix's ``indptr`` runs along, or None if the path holds no sparse matrix."""
        if not self.is_group(path):
            return None
        form = self.attribute(path, "encoding-type") or self.attribute(path, "h5sparse_format")
        return SPARSE_FORMS.get(form) if isinstance(form, str) else None

    def sparse(self, path: str, shape: tuple[int, ...], major: int) -> Data:
        parts = (self.required(f"{path}/{name}") for name in ("data", "indices", "indptr"))
        return CompressedSparse(self.file, shape, major, *parts)

    def holds_records(self, path: str) -> bool:
        return bool(getattr(getattr(self.get(path), "dtype", None), "names", None))

    def referred(self, path: str, reference: Any) -> Data | str:
        if not self.is_own(path):
            return StoppingReason(
                "its categories are a reference inside another file, which is not followed. Ingest that file"
            )
        return self.required(self.root[reference].name)

    def walk(self) -> Iterator[str]:
        """Yield the path of every dataset, sparse matrix and link that is not followed. Each object comes only once."""
        return self._walk("", above=frozenset({self._identity("/")}), seen=set())

    def _identity(self, path: str) -> Any:
        """A value that is equal for two paths to the same object, even if the object's file was closed in between."""
        if not self.has_external_links:
            return self.get(path).id
        location = self._locate(path)
        if not isinstance(location, _Location):
            return path
        return location.tree.file.source.url, h5py.h5o.get_info(self.get(path).id).addr

    def _walk(self, prefix: str, above: frozenset[Any], seen: set[Any]) -> Iterator[str]:
        group = self.get(prefix or "/")
        # Links come last, so that an object is known by its own name.
        is_link = {name: not isinstance(group.get(name, getlink=True), h5py.HardLink) for name in group}
        for name in sorted(is_link, key=lambda name: is_link[name]):
            path = prefix + name
            if not self.has(path):
                continue
            identity = self._identity(path)
            if identity in above and not self.is_own(path):
                continue  # a linked file that links back to a group above it
            if identity in above or len(above) > MOST_DEPTH or len(seen) > MOST_VARIABLES:
                raise self.file.unread(
                    f"the link {path} loops, or the file is past the limits of {MOST_DEPTH} levels "
                    f"and {MOST_VARIABLES:,} objects. Copy the datasets that you need to new files, as with h5copy"
                )
            if identity in seen:
                continue
            seen.add(identity)
            if self.is_group(path) and self._sparse_major(path) is None:
                yield from self._walk(f"{path}/", above | {identity}, seen)
            else:
                yield path

    def _locate(self, path: str, hops: int = 0) -> _Location | str | None:
        """Follow a path one link at a time.

        The result is None if nothing is there, or a text if a link is not followed.
        """
        if not self.has_external_links:
            return _Location(self, path)
        if hops > _MOST_HOPS:
            raise self.file.damaged(f"the link {path} loops")
        steps = [step for step in path.split("/") if step not in ("", ".")]
        group = self.root
        for number, step in enumerate(steps):
            link = group.get(step, getlink=True) if isinstance(group, h5py.Group) else None
            before, after = steps[:number], steps[number + 1 :]
            if isinstance(link, h5py.SoftLink):
                return self._locate(posixpath.join("/", *before, link.path, *after), hops + 1)
            if isinstance(link, h5py.ExternalLink):
                return self._follow(link, after)
            if link is None:
                return None
            group = group[step]
        return _Location(self, "/".join(steps) or "/")

    def _follow(self, link: Any, rest: list[str]) -> _Location | str | None:
        written = os.fsdecode(link.filename)
        if written not in self._sources:
            self._sources[written] = find_target(self.file.source, written)
        target = self._sources[written]
        if isinstance(target, str):
            return type(target)(f"it is a link to {target}")
        tree = self._tree_of(target)
        if not tree.has(link.path):
            return StoppingReason(f"it is a link to {link.path} in {target.url}, which is missing. Restore that file")
        return tree.locate(posixpath.join(link.path, *rest).strip("/") or "/")

    def locate(self, path: str) -> _Location | str | None:
        """Follow a path in this file on behalf of the tree of another file, which links to it."""
        return self._locate(path) if self.has(path) else None

    def _tree_of(self, source: Source) -> Hdf5Tree:
        if self._hops >= _MOST_HOPS:
            raise self.file.unread(
                f"its links loop, or lead through more than {_MOST_HOPS} files. Ingest the files that they lead to"
            )
        if source.url not in self._targets:
            self._close_targets(keep=_MOST_OPEN_TARGETS - 1)
            with reporting_as_error_of(self.file, source):
                other = self.file.open_other(source)
                try:
                    with other.reporting_damage():
                        self._targets[source.url] = Hdf5Tree(other, self._hops + 1)
                except BaseException:
                    other.close()
                    raise
        return self._targets[source.url]

    def _close_targets(self, keep: int) -> None:
        while len(self._targets) > keep:
            self._targets.pop(next(iter(self._targets))).file.close()
