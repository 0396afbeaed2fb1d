"""From the files, folders and globs that were given, to sources in natural order."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from zarrloader.errors import CannotList, SourceError, StoreError
from zarrloader.ingestion.discover import passed_over
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.globs import expand_glob
from zarrloader.ingestion.discover.kinds import is_archive, listed_source
from zarrloader.ingestion.discover.names import anchors_from, common_root, named_from, parent_storage
from zarrloader.ingestion.discover.picking import pick_by_patterns
from zarrloader.ingestion.discover.sorting import Sorter
from zarrloader.ingestion.discover.tenx_folders import refuse_raw_beside_filtered
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.sources.registry import extensions
from zarrloader.storage import Entry, Storage, open_storage
from zarrloader.storage.local import dead_link
from zarrloader.storage.locations import public
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode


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
    sorter = Sorter(_recipe_for_listing(request))
    finder = SourceFinder(request.storage_options)
    folders = [_sort_location(location, request, sorter, finder) for location in request.sources]
    found = sorter.sorted
    root = common_root(folders)
    anchors = anchors_from(root, [*folders, *found.archives])
    others = [*found.unknown.values(), *found.packed.values()]
    picked = pick_by_patterns(list(found.data.values()), others, request.recipe.fields, root, anchors)
    needed = [] if request.recipe.fields else passed_over.needed(found)
    taken = {source.url: source for source in (*picked.sources, *found.lost.values(), *needed)}
    if not taken:
        raise passed_over.nothing_to_read(found, folders, sorter.extensions)
    unknown = [source for source in picked.unknown if source.url not in taken]
    notices = tuple(passed_over.notices(found, taken, unknown, picked.unmatched))
    unnamed = list(taken.values())
    del sorter, found, picked, taken  # their URLs take as much memory as the sources
    sources = named_from(root, unnamed)
    refuse_raw_beside_filtered(sources)
    if len(request.sources) > 1:
        passed_over.refuse_packed_copies(sources)
    return Listing(root, sources, notices, anchors)


def _recipe_for_listing(request: IngestRequest) -> Recipe:
    """An append must take the same files for data as the ingest before it."""
    if request.mode is not Mode.APPEND:
        return request.recipe
    storage = open_storage(request.to, request.storage_options)
    try:
        earlier = Store(storage, read_catalogue(storage)).sources()["recipes"]
    except StoreError:  # the transaction knows better what to say
        return request.recipe
    return request.recipe.completed_by(Recipe.from_record(earlier[-1])) if earlier else request.recipe


def _sort_location(location: str, request: IngestRequest, sorter: Sorter, finder: SourceFinder) -> str:
    """Hand its files to the sorter, and return the folder or archive from which they are named."""
    may_be_a_member = any(map(is_archive, public(location).split("/")[:-1]))
    if may_be_a_member and (member := finder.find_member(open_storage(location, request.storage_options).url)):
        return sorter.add_member(member)
    storage, entries, names_extension = _expand(location, request.storage_options)
    alone = names_extension and len(request.sources) == len(entries) == 1
    ours = open_storage(request.to).url + "/"
    files = [listed_source(storage, key, entries.pop(key)) for key in list(entries)]  # never both in memory
    if not alone:  # the repository may lie among the sources
        files = [file for file in files if file.key.lower().endswith(extensions()) or not file.url.startswith(ours)]
    if names_extension:
        sorter.add_named(files, alone)
    else:
        sorter.add_folder(files)
    itself = open_storage(location).url
    return itself if itself in sorter.sorted.archives[-1:] else storage.url


def _holds_files(storage: Storage) -> bool:
    with suppress(CannotList):
        return bool(storage.list())
    return False


def _expand(location: str, options: Mapping[str, Any] | None) -> _Expansion:
    storage = open_storage(location, options)
    surely_a_glob = storage.remote and "*" in storage.url  # a bucket would be asked in vain
    if not surely_a_glob:
        entry = storage.stat("") or (None if storage.remote else dead_link(storage.url))
        may_be_a_placeholder = entry and storage.remote and entry.size == 0
        if entry and not (may_be_a_placeholder and _holds_files(storage)):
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
