"""A source's name, which is its path from the root that all sources of a store share."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.sources.file import Source
from zarrloader.storage import Storage, open_storage
from zarrloader.storage.locations import checked, split_query
from zarrloader.text import natural_bytes


def _split(url: str) -> tuple[str, str]:
    """A scheme such as ``gs://``, which is empty for a local path, and the rest as an absolute path."""
    scheme, mark, path = url.rpartition("://")
    return scheme + mark, "/" + path.lstrip("/")


def _join(scheme: str, path: str) -> str:
    return scheme + path.lstrip("/") if scheme else path


def common_root(folders: Iterable[str]) -> str:
    schemes, paths = zip(*map(_split, folders))
    if len(set(schemes)) > 1:
        raise UsageError("The sources are on different kinds of storage. Ingest one kind, then --append the other.")
    return _join(schemes[0], posixpath.commonpath(paths))


def relative(url: str, root: str) -> str:
    """A source's name. It leaves the root with ``..``, or stays a URL if it is on other storage."""
    if url.startswith(root + "/"):
        return url[len(root) + 1 :]
    scheme, path = _split(url)
    root_scheme, root_path = _split(root)
    return posixpath.relpath(path, root_path) if scheme == root_scheme else url


def anchors_from(root: str, folders: Iterable[str]) -> tuple[str, ...]:
    """Folders as prefixes of sources' names. The root's own is empty, and always among them."""
    prefixes = (f"{relative(folder, root)}/" for folder in folders if folder.rstrip("/") != root.rstrip("/"))
    return ("", *sorted(set(prefixes)))


def absolute(name: str, root: str) -> str:
    if "://" in name or name.startswith("/"):
        return name
    scheme, path = _split(root)
    return _join(scheme, posixpath.normpath(posixpath.join(path, name)))


def named_from(root: str, sources: Iterable[Source]) -> tuple[Source, ...]:
    """The sources with their names, in natural order. The members of a tar keep its order."""
    named = [source.named(relative(source.url, root)) for source in sources]
    return tuple(sorted(named, key=_place))


def _place(source: Source) -> bytes:
    name = source.name
    if source.position is not None:
        name = f"{name.removesuffix(source.inside)}{source.position}"
    folder, slash, file = name.rpartition("/")
    return _folder_place(folder) + natural_bytes(file) if slash else natural_bytes(file)


@lru_cache(1024)
def _folder_place(folder: str) -> bytes:
    return b"".join(natural_bytes(level) + b"\0" for level in folder.split("/"))


def parent_storage(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, str]:
    """The folder that a file is in, and its key there."""
    location, query = split_query(checked(location))
    folder, name = posixpath.split(location.rstrip("/") if "://" in location else open_storage(location).url)
    return open_storage(folder + query, options), name
