"""Looks up the groups, arrays and attributes of a Zarr store by path."""

from __future__ import annotations

import json
import posixpath
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from zarrloader.sources.anndata import SPARSE_FORMS
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import MOST_AXES, MOST_DEPTH, MOST_VARIABLES, Data
from zarrloader.sources.sparse import CompressedSparse
from zarrloader.sources.zarr.array import ZarrArray
from zarrloader.sources.zarr.folder import METADATA, folder_storage
from zarrloader.sources.zarr.store_adapter import open_node
from zarrloader.storage.parallel import parallel_map
from zarrloader.text import natural_key

#: An array with one of these codecs is never opened, since decoding some of them would run the file's code.
_OBJECT_CODECS = ("pickle", "json", "msgpack", "vlen-array", "vlen-bytes")


class ZarrTree:
    """Opens every node of a store at once. It implements ``anndata.GroupTree``."""

    def __init__(self, file: OpenSource) -> None:
        self.file = file
        self._storage = folder_storage(file.source)
        listed = self._storage.list()
        own = METADATA[:1] if file.source.key.endswith(METADATA[0]) else METADATA[1:]
        keys = sorted((key for key in listed if posixpath.basename(key) in own), key=natural_key)
        if len(keys) > MOST_VARIABLES or any(key.count("/") > MOST_DEPTH for key in keys):
            raise file.unread(
                f"it is past the limits of {MOST_DEPTH} levels and {MOST_VARIABLES:,} objects. Name one of its groups"
            )
        #: For each path: a group, an array, or a text that says why it is not opened.
        self._nodes = dict(zip(map(posixpath.dirname, keys), parallel_map(self._open, keys, self._storage.threads)))
        self._children: dict[str, list[str]] = {}
        for path in filter(None, self._nodes):
            self._children.setdefault(posixpath.dirname(path), []).append(posixpath.basename(path))
        self._stored_bytes: Counter[str] = Counter()
        for key, entry in listed.items():
            while key and (key := posixpath.dirname(key)) not in self._nodes:
                pass
            self._stored_bytes[key] += entry.size

    def _open(self, key: str) -> Any:
        document = json.loads(self._storage.read(key))
        is_array = key.endswith(".zarray") or document.get("node_type") == "array"
        codecs = json.dumps([document.get(part) for part in ("filters", "compressor", "codecs")])
        if any(name in codecs for name in _OBJECT_CODECS):
            return "it holds Python objects or bytes of any length, which are never loaded"
        try:
            with warnings.catch_warnings(action="ignore"):  # about types that have no specification yet
                return open_node(self.file, posixpath.dirname(key), is_array)
        except (ValueError, KeyError, TypeError) as error:
            if not is_array:
                raise
            raise self.file.unread(
                f"zarr-python cannot open {key} ({str(error)[:200]}). Install its codec, or save it again"
            ) from None

    def has(self, path: str) -> bool:
        return path in self._nodes

    def is_group(self, path: str) -> bool:
        return self.has(path) and not isinstance(self._nodes[path], str) and not hasattr(self._nodes[path], "shape")

    def holds_records(self, path: str) -> bool:
        return bool(getattr(getattr(self._nodes.get(path), "dtype", None), "names", None))

    def names(self, path: str) -> list[str]:
        return self._children.get(path, [])

    def attributes(self, path: str) -> dict[str, Any]:
        return dict(getattr(self._nodes.get(path), "attrs", {}))

    def attribute(self, path: str, name: str) -> Any:
        return self.attributes(path).get(name)

    def dimensions(self, path: str) -> tuple[str, ...]:
        """The path of each axis's dimension, or "" for an axis without one.

        The result is empty if no axis has a name.
        """
        array = self._nodes[path]
        names = getattr(array.metadata, "dimension_names", None) or self.attribute(path, "_ARRAY_DIMENSIONS") or ()
        if len(names) != len(getattr(array, "shape", ())) or not any(isinstance(name, str) for name in names):
            return ()
        return tuple(posixpath.join(posixpath.dirname(path), name) if isinstance(name, str) else "" for name in names)

    def fill_value(self, path: str) -> Any:
        return getattr(self._nodes[path].metadata, "fill_value", None)

    def referred(self, path: str, reference: Any) -> Data | str:
        return self.required(posixpath.join(posixpath.dirname(path), reference))

    def array(self, path: str) -> Data | str:
        node = self._nodes.get(path, "it is missing")
        if isinstance(node, str):
            return node
        if not self.is_group(path):
            return ZarrArray(path, node, self._stored_bytes[path]) if node.ndim <= MOST_AXES else "it has too many axes"
        if (major := self._sparse_major(path)) is None:
            return "it is not an array"
        parts = (self.required(f"{path}/{name}".lstrip("/")) for name in ("data", "indices", "indptr"))
        return CompressedSparse(self.file, tuple(map(int, self.attribute(path, "shape"))), major, *parts)

    def required(self, path: str) -> Data:
        data = self.array(path)
        if isinstance(data, str):
            raise self.file.unread(
                f"{path} cannot be read: {data}. Load the store with its own library, and use zl.write"
            )
        return data

    def _sparse_major(self, path: str) -> int | None:
        return SPARSE_FORMS.get(str(self.attribute(path, "encoding-type")))

    def walk(self, path: str = "") -> Iterator[str]:
        """Yield the path of every array and sparse matrix."""
        if not self.is_group(path) or self._sparse_major(path) is not None:
            yield path
            return
        for name in self.names(path):
            yield from self.walk(posixpath.join(path, name))
