"""From the files, folders and globs that were given, to sources in natural order."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from zarrloader.errors import SourceError, UsageError
from zarrloader.sources.file import Source
from zarrloader.sources.registry import extensions
from zarrloader.storage import Entry, Storage, open_storage
from zarrloader.text import listing, natural_key, plural

_LITTER = re.compile(r"(^|/)(\.[^/]+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|~\$[^/]*)(/|$)")
_DOCUMENT = re.compile(r"(^|/)(readme|license|licence)[^/]*$|\.(md|txt|csv|tsv|json|pdf|py|m|ipynb)$", re.IGNORECASE)


class Found(NamedTuple):
    root: str
    sources: list[Source]
    notices: list[str]


def _split(url: str) -> tuple[str, str]:
    head, mark, path = url.rpartition("://")
    return head + mark, "/" + path.lstrip("/")


def relative(url: str, root: str) -> str:
    """A source's name. It leaves the root with ``..``, or stays a URL if it is on other storage."""
    if url.startswith(root + "/"):
        return url[len(root) + 1 :]
    (scheme, path), (root_scheme, root_path) = _split(url), _split(root)
    return posixpath.relpath(path, root_path) if scheme == root_scheme else url


def absolute(name: str, root: str) -> str:
    if "://" in name or name.startswith("/"):
        return name
    scheme, path = _split(root)
    path = posixpath.normpath(posixpath.join(path, name))
    return scheme + path.lstrip("/") if scheme else path


def parent_storage(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, str]:
    folder, name = posixpath.split(location.rstrip("/") if "://" in location else open_storage(location).url)
    return open_storage(folder, options), name


def _matches(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, dict[str, Entry]]:
    """What a glob matches, with folders expanded, below the last folder that it names outright."""
    parts = (location if "://" in location else open_storage(location).url).split("/")
    fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
    # A folder may really have brackets in its name.
    while fixed < len(parts) - 1 and _is_folder("/".join(parts[: fixed + 1]), options):
        fixed += 1
    storage = open_storage("/".join(parts[:fixed]) or "/", options)
    pattern = re.sub(r"(?<=\.)\w+$", _in_any_case, "/".join(parts[fixed:]))
    if storage.remote:
        wanted = re.compile(glob_translate(pattern))
        return storage, {
            key: entry
            for key, entry in storage.list().items()
            if any(wanted.match(key.rsplit("/", up)[0]) for up in range(key.count("/") + 1))
        }
    found: dict[str, Entry] = {}
    for key in glob.glob(pattern, root_dir=storage.url, recursive=True):
        entry = storage.stat(key)
        found |= {key: entry} if entry else storage.list(key.rstrip("/"))
    return storage, found


def _is_folder(location: str, options: Mapping[str, Any] | None) -> bool:
    if "://" not in location:
        return os.path.isdir(location)
    return not set(location) & set("*?") and bool(open_storage(location, options).list())


def _in_any_case(extension: re.Match[str]) -> str:
    return "".join(f"[{letter.lower()}{letter.upper()}]" for letter in extension[0])


def _expand(location: str, options: Mapping[str, Any] | None) -> tuple[Storage, dict[str, Entry], bool]:
    """The storage, its entries, and whether their extension was spelt out."""
    storage = open_storage(location, options)
    if not (storage.remote and "*" in location):
        if entry := storage.stat(""):
            parent, name = parent_storage(location, options)
            return parent, {name: entry}, True
        if entries := storage.list():
            return storage, entries, False
    if glob.has_magic(location):
        storage, entries = _matches(location, options)
        if entries:
            return storage, entries, bool(re.search(r"\.\w+$", location))
    shown = open_storage(location).url
    where = "the spelling, and that the bucket exists" if storage.remote else "the spelling"
    raise SourceError(f"No file was found at {shown}. Check {where}.")


def discover(locations: tuple[str, ...], options: Mapping[str, Any] | None, repository: str) -> Found:
    sources: dict[str, Source] = {}
    folders, passed = [], []
    for location in locations:
        storage, entries, named = _expand(location, options)
        folders.append(storage.url)
        alone = named and len(locations) == len(entries) == 1
        for key, entry in entries.items():
            url = storage.name(key)
            if not alone and _LITTER.search(key):
                continue
            ignorable = _DOCUMENT.search(key) or url.startswith(repository + "/")
            if alone or key.lower().endswith(extensions()) or (named and not ignorable):
                sources[url] = Source(storage, key, "", entry.size, entry.stamp)
            elif not ignorable:
                passed.append(key)
    if not sources:
        raise SourceError(
            f"No data file was found in {listing(folders, 3)}. Folders are searched for {', '.join(extensions())}; "
            "a file with another extension is read when it is named outright or by a glob such as '*.dat'."
        )
    schemes = {_split(folder)[0] for folder in folders}
    if len(schemes) > 1:
        raise UsageError("The sources are on different kinds of storage. Ingest one kind, then --append the other.")
    path = posixpath.commonpath([_split(folder)[1] for folder in folders])
    root = scheme + path.lstrip("/") if (scheme := schemes.pop()) else path
    notice = f"Passed over {plural(len(passed), 'file')} of unknown type: {listing(sorted(passed), 3)}."
    return Found(root, renamed(list(sources.values()), root), [notice] if passed else [])


def renamed(sources: list[Source], root: str) -> list[Source]:
    named = [replace(source, name=relative(source.url, root)) for source in sources]
    return sorted(named, key=lambda source: [natural_key(part) for part in source.name.split("/")])
