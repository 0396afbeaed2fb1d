"""From the files, folders and globs that were given, to sources in natural order."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from zarrloader.errors import CannotList, SourceError, StoreError
from zarrloader.ingestion.discover import later_formats, media, passed_over
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.globs import expand_glob
from zarrloader.ingestion.discover.kinds import is_archive, listed_source
from zarrloader.ingestion.discover.label_files import label_urls
from zarrloader.ingestion.discover.names import anchors_from, common_root, named_from, parent_storage
from zarrloader.ingestion.discover.picking import pick_by_patterns
from zarrloader.ingestion.discover.sorting import Sorted, Sorter
from zarrloader.ingestion.discover.tenx_folders import refuse_raw_beside_filtered
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.sources.registry import extensions
from zarrloader.sources.unread import by_name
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
    of_repositories: bool = False


class _Expansion(NamedTuple):
    """What one location stands for."""

    storage: Storage
    entries: dict[str, Entry]
    #: Whether the location spelt out the files' extension, so that any will do.
    names_extension: bool


def list_sources(request: IngestRequest) -> Listing:
    recipe = _recipe_for_listing(request)
    sorter = Sorter(recipe)
    finder = SourceFinder(request.storage_options)
    folders = [_sort_location(location, request, sorter, finder) for location in request.sources]
    found = sorter.sorted
    root = common_root(folders)
    anchors = anchors_from(root, [*folders, *found.archives])
    for url in label_urls(recipe.labels, request.storage_options):
        for pile in (found.data, found.tables, found.documents, found.unknown, found.packed):
            pile.pop(url, None)
    _take_media(found)
    of_repositories = _take_later_formats(found, recipe)
    others = [*found.unknown.values(), *found.packed.values(), *found.stores.values(), *found.tables.values()]
    others += [*found.media.values(), *found.documents.values()]
    picked = pick_by_patterns(list(found.data.values()), others, request.recipe.fields, root, anchors)
    needed = [] if request.recipe.fields else passed_over.needed(found)
    taken = {source.url: source for source in (*picked.sources, *found.lost.values(), *needed)}
    if not taken:
        raise passed_over.nothing_to_read(found, folders, sorter.extensions)
    unknown = [source for source in picked.unknown if source.url not in taken and source.url in found.unknown]
    notices = tuple(passed_over.notices(found, taken, unknown, picked.unmatched))
    unnamed = list(taken.values())
    del sorter, found, picked, taken  # their URLs take as much memory as the sources
    if of_repositories:  # they are joined in the order in which they were given
        return Listing(root, tuple(unnamed), notices, anchors, of_repositories=True)
    sources = named_from(root, unnamed)
    refuse_raw_beside_filtered(sources)
    if len(request.sources) > 1:
        passed_over.refuse_packed_copies(sources)
    return Listing(root, sources, notices, anchors)


def _take_media(found: Sorted) -> None:
    """Make images and sounds the data, with the notes beside them, unless they only illustrate other data."""
    files = list(found.media.values())
    packed = [file for file in files if file.inside]
    if packed and len(files) - len(packed) <= media.FEW_PICTURES < len(packed):
        files = packed
    if found.data:
        is_data = bool(files) and media.pair_with_arrays(files, found.data.values())
    elif found.stores or found.tables:
        large = [*found.stores.values(), *(each for each in found.tables.values() if not later_formats.is_text(each))]
        outweigh = later_formats.total_bytes(files) > later_formats.total_bytes(large)
        are_described = bool(media.notes_beside(files, found.tables.values()))
        is_data = outweigh and (len(files) > media.FEW_PICTURES or are_described)
    else:
        is_data = True
    for file in files if is_data else ():
        found.data[file.url] = found.media.pop(file.url)
    for note in media.notes_beside(found.data.values(), [*found.documents.values(), *found.unknown.values()]):
        found.data[note.url] = note
        for pile in (found.documents, found.unknown, found.tables):
            pile.pop(note.url, None)


def _take_later_formats(found: Sorted, recipe: Recipe) -> bool:
    """Make stores or tables the data, if there is no other. Return whether they are repositories."""
    if found.data:
        return False
    choice = later_formats.choose(found.stores, found.tables)
    unread = (file for file in found.unknown.values() if by_name(file.url))
    only_describe = later_formats.total_bytes(unread) > later_formats.total_bytes(choice.taken)
    if not only_describe or recipe.fields or not all(map(later_formats.is_text, choice.taken)):
        for source in choice.taken:
            found.data[source.url] = (found.stores if source.is_store else found.tables).pop(source.url)
    return choice.are_repositories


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
    if not alone and storage.url + "/" != ours:  # the repository may lie among the sources
        files = [file for file in files if file.key.lower().endswith(extensions()) or not file.url.startswith(ours)]
    if names_extension:
        sorter.add_named(files, alone)
    else:
        sorter.add_folder(files)
    itself = open_storage(location).url
    if storage.url in sorter.sorted.stores:  # a store is named from the folder above it, as a file is
        return parent_storage(storage.url, request.storage_options)[0].url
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
