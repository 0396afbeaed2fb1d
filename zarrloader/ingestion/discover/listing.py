"""From the files, folders and globs that were given, to sources in natural order."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.globs import expand_glob
from zarrloader.ingestion.discover.names import anchors_from, common_root, named_from, parent_storage
from zarrloader.ingestion.discover.picking import pick_by_patterns
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.sources.registry import extensions
from zarrloader.storage import Entry, Storage, open_storage
from zarrloader.text import listing, plural

#: What operating systems and editors leave in folders.
_LITTER = re.compile(r"(^|/)(\.[^/]+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|~\$[^/]*)(/|$)")
#: What people keep beside their data. It is passed over without a word.
_DOCUMENT = re.compile(r"(^|/)(readme|license|licence)[^/]*$|\.(md|txt|csv|tsv|json|pdf|py|m|ipynb)$", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    root: str
    sources: tuple[Source, ...]
    notices: tuple[str, ...] = ()
    #: The folders from which patterns start, as prefixes of the sources' names.
    anchors: tuple[str, ...] = ("",)
    #: The URLs of sources that a store holds already. They are listed only as partners for new ones.
    held: frozenset[str] = frozenset()


class _Expansion(NamedTuple):
    """What one location stands for."""

    storage: Storage
    entries: dict[str, Entry]
    #: Whether the location spelt out the files' extension, so that any will do.
    names_extension: bool


def list_sources(request: IngestRequest) -> Listing:
    repository, known_extensions = open_storage(request.to).url, extensions()
    sources: dict[str, Source] = {}
    unknown: dict[str, Source] = {}
    folders = []
    for location in request.sources:
        storage, entries, names_extension = _expand(location, request.storage_options)
        folders.append(storage.url)
        only_source = names_extension and len(request.sources) == len(entries) == 1
        for key, entry in entries.items():
            if _LITTER.search(key) and not only_source:
                continue
            url = storage.name(key)
            is_no_data = _DOCUMENT.search(key) or url.startswith(repository + "/")
            if only_source or key.lower().endswith(known_extensions) or (names_extension and not is_no_data):
                sources[url] = Source(storage, key, "", entry.size, entry.stamp)
            elif not is_no_data:
                unknown[url] = Source(storage, key, "", entry.size, entry.stamp)
    root = common_root(folders)
    anchors = anchors_from(root, folders)
    picked = pick_by_patterns(list(sources.values()), list(unknown.values()), request.recipe.fields, root, anchors)
    if not picked.sources:
        raise SourceError(
            f"No data file was found in {listing(folders, 3)}. Folders are searched for {', '.join(known_extensions)}; "
            "a file with another extension is read when it is named outright or by a glob such as '*.dat'."
        )
    notices = []
    for passed, why in ((picked.unknown, "of unknown type"), (picked.unmatched, "that no --field names")):
        if passed:
            keys = sorted(source.key for source in passed)
            notices.append(f"Passed over {plural(len(keys), 'file')} {why}: {listing(keys, 3)}.")
    return Listing(root, named_from(root, picked.sources), tuple(notices), anchors)


def _expand(location: str, options: Mapping[str, Any] | None) -> _Expansion:
    storage = open_storage(location, options)
    surely_a_glob = storage.remote and "*" in location  # a bucket would be asked in vain
    if not surely_a_glob:
        if entry := storage.stat(""):
            parent, name = parent_storage(location, options)
            return _Expansion(parent, {name: entry}, names_extension=True)
        if entries := storage.list():
            return _Expansion(storage, entries, names_extension=False)
    if glob.has_magic(location):
        storage, entries = expand_glob(location, options)
        if entries:
            return _Expansion(storage, entries, names_extension=bool(re.search(r"\.\w+$", location)))
    where = "the spelling, and that the bucket exists" if storage.remote else "the spelling"
    raise SourceError(f"No file was found at {open_storage(location).url}. Check {where}.")
