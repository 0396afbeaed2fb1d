"""Turns the files, folders and globs that the user gave into a ``Listing`` of sources, in natural order.

This is the first step of every ingest. ``sorting`` classifies the files that are found, and ``choosing`` picks the
data.
"""

from __future__ import annotations

import glob
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zarrloader.errors import CannotList, SourceError, StoreError
from zarrloader.ingestion.discover.choosing import choose_data_files, nothing_to_read, pick_by_patterns
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.globs import expand_glob
from zarrloader.ingestion.discover.kinds import FileKind, is_archive, listed_source
from zarrloader.ingestion.discover.label_files import label_urls
from zarrloader.ingestion.discover.names import absolute, anchors_from, common_root, named_from, parent_storage
from zarrloader.ingestion.discover.sorting import FileSorter
from zarrloader.ingestion.discover.tenx_folders import refuse_raw_beside_filtered
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.registry import extensions
from zarrloader.storage import ObjectInfo, Storage, open_storage
from zarrloader.storage.local import dead_link
from zarrloader.storage.locations import public
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing, plural, printable


@dataclass(frozen=True)
class Listing:
    """The files that an ingest will read, and those that it will leave out. No header has been parsed yet."""

    #: The deepest folder that holds all the sources. Their names are relative to it.
    root: str
    sources: tuple[Source, ...]
    notices: tuple[str, ...] = ()
    #: The folders at which patterns start, as prefixes of the sources' names. Each given folder or archive is one.
    anchors: tuple[str, ...] = ("",)
    #: The URLs of sources that the store holds already. They are listed only to be paired with new files.
    already_stored: frozenset[str] = frozenset()
    #: Whether the sources are zarrloader repositories.
    of_repositories: bool = False
    #: The files that are not read, for the audit. Hidden files, ignored files and label tables are not among them.
    passed_over: tuple[Source, ...] = ()
    #: Whether the data set's own metadata says that the sources' folders are splits, whatever they are called.
    folders_are_splits: bool = False


class _Expansion(NamedTuple):
    """The files that one location stands for, by their keys in ``storage``."""

    storage: Storage
    entries: dict[str, ObjectInfo]
    #: Whether the location spelt out the files' extension. Such files are read even if the extension is unknown.
    names_extension: bool


def list_sources(request: IngestRequest) -> Listing:
    stored = _stored_sources(request)
    earlier = [Recipe.from_record(recipe) for recipe in stored.get("recipes", ())]
    recipe = request.recipe.completed_by(earlier[-1]) if earlier else request.recipe
    if request.mode is not Mode.APPEND:  # a repeated ingest inherits only --ignore from the store
        recipe = replace(request.recipe, ignore=recipe.ignore)
    found = FileSorter(recipe, request.storage_options, _names_and_urls(stored))
    finder = SourceFinder(request.storage_options)
    folders = [_sort_location(location, request, found, finder) for location in request.sources]
    _refuse_removed_files(found.tables.live, stored, request)
    root = common_root(folders)
    anchors = anchors_from(root, [*folders, *found.archives])
    for url in label_urls({table for each in (recipe, *earlier) for table in each.labels}, request.storage_options):
        for by_url in (found.data, *found.others.values()):
            by_url.pop(url, None)
    of_repositories = choose_data_files(found, bool(recipe.fields))
    pick_by_patterns(found, request.recipe.fields, root, anchors)
    unnamed = [*found.data.values(), *found.others.pop(FileKind.LOST, {}).values()]
    if not unnamed:
        raise nothing_to_read(found, folders)
    notices = tuple(_notices(found, request.recipe))
    if of_repositories:  # they are joined in the order in which they were given
        return Listing(root, tuple(unnamed), notices, anchors, of_repositories=True)
    read = found.data.keys() | {partner.url for source in unnamed for partner in source.partners}
    rest = [file for by_url in found.others.values() for url, file in by_url.items() if url not in read]
    splits = found.tables.split_folders
    are_splits = len(splits) > 1 and all(posixpath.dirname(url) in splits for url in found.data)
    del found, read  # their URLs take as much memory as the sources
    sources = named_from(root, unnamed)
    refuse_raw_beside_filtered(sources)
    if len(request.sources) > 1:
        _refuse_packed_copies(sources)
    return Listing(root, sources, notices, anchors, passed_over=named_from(root, rest), folders_are_splits=are_splits)


def _notices(found: FileSorter, asked: Recipe) -> Iterator[str]:
    for text, count in found.ignored.items():
        if count or text in asked.ignore:
            yield f"--ignore {printable(text)} leaves out {plural(count, 'file')}."
    if exports := [printable(file.key) for file in found.exports if file.url not in found.data]:
        yield (
            f"Passed over {plural(len(exports), 'export')} among the sources: {listing(exports, 3)}. "
            "To ingest one, name it as a source."
        )
    if found.taken_for_npz:
        yield (
            f"{listing(found.taken_for_npz, 3)} is read as an .npz, with a variable for each array. "
            "If they are files of one field, pass --field 'x={name}.npy'."
        )


def _stored_sources(request: IngestRequest) -> Mapping[str, Any]:
    """Read the destination's record of sources, if it has one. An append or a repeat must choose the same files."""
    if request.mode is not Mode.OVERWRITE:
        storage = open_storage(request.to, request.storage_options)
        with suppress(StoreError):  # the transaction reports this later, with a better message
            return Store(storage, read_catalogue(storage)).sources()
    return {}


def _names_and_urls(stored: Mapping[str, Any]) -> set[str]:
    names = [source["path"] for source in stored.get("sources", ())]
    return {*names, *(absolute(name, stored["root"]) for name in names)}


def _refuse_removed_files(live: Mapping[str, set[str]], stored: Mapping[str, Any], request: IngestRequest) -> None:
    """Stop if a Delta or Hugging Face table has dropped a file whose rows are stored.

    When such a table rewrites a file, it puts the remaining rows into a new one, and an append would store them again.
    """
    for source in stored.get("sources", ()) if live else ():
        url = absolute(source["path"], stored["root"])
        for folder, urls in live.items():
            if source["rows"] and url.startswith(f"{folder}/") and url not in urls:
                raise SourceError(
                    f"{request.to} has the rows of {url}, which its table has since deleted, updated or rewritten. An "
                    "append never changes a stored row. To replace the repository and its manifests:\n"
                    f"  {replace(request, mode=Mode.OVERWRITE).command()}"
                )


def _refuse_packed_copies(sources: Sequence[Source]) -> None:
    """Stop if an archive or compressed file was named beside its unpacked copy, as a shell's ``data/*`` does."""
    loose = {source.url: source for source in sources if not source.inside}
    for source in sources:
        unpacked = without_compression(source.key)
        folders = (posixpath.dirname(source.key), posixpath.splitext(unpacked)[0])
        keys = [posixpath.join(folder, source.inside) for folder in folders] if source.inside else [unpacked]
        for copy in (loose.get(source.storage.name(key)) for key in keys if key != source.key):
            if copy and (not source.inside or copy.size == source.size):
                raise SourceError(
                    f"{source.url} seems to be a packed copy of {copy.url}, so its rows would be stored twice. "
                    "Name only one of the two. If they differ, move one to another folder."
                )


def _sort_location(location: str, request: IngestRequest, sorter: FileSorter, finder: SourceFinder) -> str:
    """Hand one location's files to the sorter. Return the folder or archive that their names start from."""
    may_be_a_member = any(map(is_archive, public(location).split("/")[:-1]))
    if may_be_a_member and (member := finder.find_member(open_storage(location, request.storage_options).url)):
        return sorter.add_member(member)
    storage, entries, names_extension = _expand(location, request.storage_options)
    alone = names_extension and len(request.sources) == len(entries) == 1
    ours = open_storage(request.to).url + "/"
    files = [listed_source(storage, key, entries.pop(key)) for key in list(entries)]  # frees each entry on the way
    if not alone and storage.url + "/" != ours:  # the repository may lie among the sources
        files = [file for file in files if file.key.lower().endswith(extensions()) or not file.url.startswith(ours)]
    if names_extension:
        sorter.add_named(files, alone)
    else:
        sorter.add_folder(files, is_whole=storage.url == open_storage(location).url)
    itself = open_storage(location).url
    if storage.url in sorter.others[FileKind.STORE]:  # a store is named from the folder above it, as a file is
        return parent_storage(storage.url, request.storage_options)[0].url
    return itself if itself in sorter.archives[-1:] else storage.url


def _holds_files(storage: Storage) -> bool:
    with suppress(CannotList):
        return bool(storage.list())
    return False


def _expand(location: str, options: Mapping[str, Any] | None) -> _Expansion:
    storage = open_storage(location, options)
    surely_a_glob = storage.remote and "*" in storage.url  # this saves two requests to the bucket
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
