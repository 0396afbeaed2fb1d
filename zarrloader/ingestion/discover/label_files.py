"""Finds the files that ``--labels`` names, by a path or a glob, on a disk, in a bucket or in an archive."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from fsspec.utils import glob_translate

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.archives import OneFile, open_archive
from zarrloader.ingestion.discover.globs import expand_glob
from zarrloader.ingestion.discover.kinds import SYSTEM_FILES, is_archive, listed_source
from zarrloader.ingestion.discover.names import parent_storage
from zarrloader.sources.file import Source
from zarrloader.storage import open_storage
from zarrloader.storage.locations import public
from zarrloader.tables.workbook import SHEET_MARK
from zarrloader.text import natural_key


def without_sheet(location: str) -> tuple[str, str | None]:
    """Split a location such as ``labels.xlsx::Sheet1`` into the path and the sheet's name, which may be None."""
    # Chained URLs have the same mark, but a sheet's name never holds a slash.
    if SHEET_MARK not in location.rpartition("/")[2]:
        return location, None
    path, _, sheet = location.rpartition(SHEET_MARK)
    return path, sheet


def label_files(location: str, options: Mapping[str, Any] | None) -> list[Source]:
    path = without_sheet(location)[0]
    files = _files(path, options) or _members(path, options)
    if not files:
        raise SourceError(f"The label table {open_storage(path, options).url} does not exist. Check its path.")
    return files


def label_urls(locations: Iterable[str], options: Mapping[str, Any] | None) -> set[str]:
    """Return the URLs of the label files that exist.

    A missing table is no error here. It is reported when it is read, and an append without new files may not need it.
    """
    urls = set()
    for location in locations:
        with suppress(SourceError):
            urls |= {file.url for file in label_files(location, options)}
    return urls


def _files(path: str, options: Mapping[str, Any] | None) -> list[Source]:
    if "*" not in path:
        storage, key = parent_storage(path, options)
        if entry := storage.stat(key):
            return [listed_source(storage, key, entry)]
    if not glob.has_magic(public(path)):
        return []
    storage, entries = expand_glob(path, options)
    keys = sorted((key for key in entries if not SYSTEM_FILES.search(key)), key=natural_key)
    return [listed_source(storage, key, entries[key]) for key in keys]


def _members(path: str, options: Mapping[str, Any] | None) -> list[Source]:
    """Find the files of a path that leads into an archive, such as ``data.zip/labels.csv``."""
    levels = path.split("/")
    found = []
    for depth in (depth for depth in range(1, len(levels)) if is_archive(levels[depth - 1])):
        inside = "/".join(levels[depth:])
        wanted = re.compile(glob_translate(inside))
        for archive in _files("/".join(levels[:depth]), options):
            members = open_archive(archive, lambda member: True)
            if not isinstance(members, OneFile):
                found += [each for each in members if each.inside == inside or wanted.match(each.inside)]
    return [member for member in found if not SYSTEM_FILES.search(member.inside)]
