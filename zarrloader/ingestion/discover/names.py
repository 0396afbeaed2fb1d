"""Converts between a source's URL and its name, which is its path from the root folder of all the store's sources.

The name is what ``source_file`` holds and what patterns match. Sources are ingested in the natural order of their
names.
"""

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
    """Split a URL into its scheme, such as ``gs://``, and an absolute path. A local path has an empty scheme."""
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
    """Return the name for a URL. It has ``..`` for a file outside the root, and is the URL itself for other storage."""
    if url.startswith(root + "/"):
        return url[len(root) + 1 :]
    scheme, path = _split(url)
    root_scheme, root_path = _split(root)
    return posixpath.relpath(path, root_path) if scheme == root_scheme else url


def anchors_from(root: str, folders: Iterable[str]) -> tuple[str, ...]:
    """Return the folders as prefixes of sources' names. The root is always included, as the empty prefix."""
    prefixes = (f"{relative(folder, root)}/" for folder in folders if folder.rstrip("/") != root.rstrip("/"))
    return ("", *sorted(set(prefixes)))


def absolute(name: str, root: str) -> str:
    """Return the URL for a source's name."""
    if "://" in name or name.startswith("/"):
        return name
    scheme, path = _split(root)
    return _join(scheme, posixpath.normpath(posixpath.join(path, name)))


def named_from(root: str, sources: Iterable[Source]) -> tuple[Source, ...]:
    """Give the sources their names, and sort them in natural order. The members of a tar stay in the tar's order."""
    named = [source.named(relative(source.url, root)) for source in sources]
    return tuple(sorted(named, key=_sort_key))


def _sort_key(source: Source) -> bytes:
    """Return a source's sort key."""
    name = source.name
    if source.position is not None:
        name = f"{name.removesuffix(source.inside)}{source.position}"
    folder, slash, file = name.rpartition("/")
    return _folder_sort_key(folder) + natural_bytes(file) if slash else natural_bytes(file)


@lru_cache(1024)
def _folder_sort_key(folder: str) -> bytes:
    return b"".join(natural_bytes(level) + b"\0" for level in folder.split("/"))


def parent_storage(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, str]:
    """Return the storage of the folder that a file is in, and the file's key there."""
    location, query = split_query(checked(location))
    folder, name = posixpath.split(location.rstrip("/") if "://" in location else open_storage(location).url)
    return open_storage(folder + query, options), name
