"""Knows which files in a repository's folder we wrote. No other file there is ever deleted or overwritten.

There are two records of that. The catalogue lists the committed arrays. The journal, a file in the staging folder,
lists the arrays that an unfinished write has begun. A write adds its arrays to the journal before it writes their first
shard, and only if no other files are in their way.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from zarrloader.errors import StoreError
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name
from zarrloader.store.catalogue import DOCUMENTS, MANIFESTS, ROOT, UNPUBLISHED, Catalogue, document_key
from zarrloader.store.schema import EDITIONS, shard_folder
from zarrloader.store.staging import JOURNAL, STAGING
from zarrloader.store.zarr_copies import copied_shards

_SHARD = re.compile(r"(.+)/c(/[0-9]+)+")
_SHARD_COPY = re.compile(r"(.+)/c(\.[0-9]+)+")
_DOCUMENT = re.compile(rf"{DOCUMENTS}/[0-9a-f]{{32}}\.json")
#: There is no list of a repository's manifests. Any file with such a name is one of them, to us as to every reader.
_MANIFEST = re.compile(rf"{MANIFESTS}/[^/]+/([0-9]{{6,}}\.json|[0-9a-f]{{32}}\.(members|blocks))")


class ArrayPlace(NamedTuple):
    """An array's path and edition, which together say in which folders its files lie."""

    path: str
    edition: int = 0


@dataclass(frozen=True)
class OwnedFiles:
    """A record of the files that we wrote, or are about to write. The journal is one of these."""

    arrays: frozenset[ArrayPlace] = frozenset()
    #: Whether the manifests are included, as they are for a write that creates or replaces the whole repository.
    manifests: bool = False
    #: The digests of the ``zarr.json`` files that unfinished writes have begun to write.
    metadata: frozenset[str] = frozenset()
    #: During an erase: the key of the new catalogue. The erased rows are still in that catalogue's shards until the
    #: rewritten shards have been moved over them.
    erasing: str | None = None

    @classmethod
    def by(cls, catalogue: Catalogue) -> OwnedFiles:
        scalars = (ArrayPlace(name) for name, static in catalogue.description.statics.items() if not static.shape)
        return cls(frozenset({*scalars, *(ArrayPlace(spec.path, spec.edition) for spec in catalogue.every_array)}))

    def __or__(self, other: OwnedFiles) -> OwnedFiles:
        metadata, erasing = self.metadata | other.metadata, other.erasing or self.erasing
        return OwnedFiles(self.arrays | other.arrays, self.manifests or other.manifests, metadata, erasing)

    @cached_property
    def names(self) -> set[str]:
        """The names of the folders, directly in the repository, that hold the arrays."""
        return {_top(place.path) for place in self.arrays}

    @cached_property
    def shard_folders(self) -> set[str]:
        return {shard_folder(*place) for place in self.arrays}

    @cached_property
    def _copy_folders(self) -> set[str]:
        return {place.path for place in self.arrays if place.edition}

    @cached_property
    def _metadata_keys(self) -> set[str]:
        nodes = {*self.names, *(place.path for place in self.arrays), *([EDITIONS] if self._copy_folders else [])}
        return {ROOT, *(f"{node}/{ROOT}" for node in (*nodes, MANIFESTS, DOCUMENTS))} if self.arrays else set()

    def has(self, key: str) -> bool:
        """Whether the record covers this key. The temporary file for a covered key is covered too."""
        name = final_name(key)
        if shard := _SHARD.fullmatch(name):
            return shard[1] in self.shard_folders
        if copy := _SHARD_COPY.fullmatch(name):
            return copy[1] in self._copy_folders
        if name == UNPUBLISHED or _DOCUMENT.fullmatch(name):
            return name != key or (name == UNPUBLISHED and self.manifests)
        return name in self._metadata_keys or (self.manifests and bool(_MANIFEST.fullmatch(name)))


def _top(key: str) -> str:
    return key.partition("/")[0]


def _with_parents(keys: Iterable[str]) -> set[str]:
    return {key.rsplit("/", up)[0] for key in keys for up in range(key.count("/") + 1)}


def metadata_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def keys_of(catalogue: Catalogue) -> set[str]:
    """The keys of all files that belong to a committed state, apart from its manifests."""
    return {
        *(spec.key(number) for spec in catalogue.every_array for number in range(len(spec.shards))),
        *(spec.copy_key(number) for spec, number in copied_shards(catalogue)),
        *(earlier.key for earlier in catalogue.earlier),
        *catalogue.metadata(),
        catalogue.key,
        catalogue.sources,
    }


def listed_by_root(storage: Storage) -> OwnedFiles:
    """The arrays that the root ``zarr.json`` lists. This serves when the catalogue cannot be read."""
    nodes = json.loads(storage.read(ROOT)).get("consolidated_metadata", {}).get("metadata", {})
    return OwnedFiles(frozenset(ArrayPlace(path) for path, node in nodes.items() if node.get("node_type") == "array"))


def read_journal(storage: Storage) -> OwnedFiles | None:
    try:
        ours = json.loads(storage.read(JOURNAL))["zarrloader"]
        arrays = frozenset(ArrayPlace(*place) for place in ours["arrays"])
        return OwnedFiles(arrays, ours["manifests"], frozenset(ours["metadata"]), ours["erasing"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise in_the_way(storage, JOURNAL) from None


def write_journal(storage: Storage, owned: OwnedFiles) -> None:
    content = {
        "arrays": sorted(owned.arrays),
        "manifests": owned.manifests,
        "metadata": sorted(owned.metadata),
        "erasing": owned.erasing,
    }
    storage.write(JOURNAL, json.dumps({"zarrloader": content}).encode())


def still_ours(storage: Storage, journal: OwnedFiles, committed: OwnedFiles) -> OwnedFiles:
    """The journal of a killed write, without the names under which someone else has since put a Zarr array."""
    taken = set()
    for name in journal.names - committed.names:
        with suppress(FileNotFoundError):
            if metadata_digest(storage.read(f"{name}/{ROOT}")) not in journal.metadata:
                taken.add(name)
    return replace(journal, arrays=frozenset(place for place in journal.arrays if _top(place.path) not in taken))


def in_the_way(storage: Storage, key: str, field: str | None = None) -> StoreError:
    what = "is a link, and zarrloader changes nothing through one" if key.endswith("/") else "is not zarrloader's"
    needs, other_way = (f"the field {field}", ", or give the field another name") if field else ("this write", "")
    return StoreError(
        f"{storage.name(key.rstrip('/'))} {what}, but {needs} needs that place. Nothing was changed. "
        f"Move it out of the way{other_way}."
    )


class RepositoryFiles:
    """A listing of a repository's files at one moment. It does not include what lies behind a link to a folder."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._keys = sorted(key for key in storage.keys_without_following() if _top(key) != STAGING)

    def require_free(self, wanted: OwnedFiles, ours: OwnedFiles) -> None:
        """Raise if the ``wanted`` arrays would overwrite someone else's file, share its folder, or follow a link."""
        new_fields = {name for name in wanted.names - ours.names if not name.startswith("_")}
        shards = tuple(f"{folder}/c/" for folder in wanted.shard_folders)
        paths = (place.path for place in wanted.arrays)
        folders = _with_parents([*shards, *paths, DOCUMENTS, *([MANIFESTS] if wanted.manifests else [])])
        for key in self._keys:
            if ours.has(key):
                continue
            is_link = key.endswith("/")
            links_inside = is_link and (key.startswith(shards) or (wanted.manifests and _top(key) == MANIFESTS))
            if _top(key) in new_fields or wanted.has(key) or key.rstrip("/") in folders or links_inside:
                is_field = _top(key) in wanted.names and not key.startswith("_")
                raise in_the_way(self._storage, key, _top(key) if is_field else None)

    def not_behind_links(self, documents: Mapping[str, bytes]) -> dict[str, bytes]:
        links = tuple(key for key in self._keys if key.endswith("/"))
        return {key: data for key, data in documents.items() if not key.startswith(links)}

    def delete(self, owned: OwnedFiles, keep: Collection[str] = (), documents: bool = True) -> None:
        """Delete the files that ``owned`` covers, and with ``documents`` also catalogues and lists of sources.

        The keys in ``keep`` are spared.
        """
        others = (key for key in self._keys if key not in keep)
        self._storage.delete(key for key in others if owned.has(key) or (documents and self._is_document(key)))

    def _is_document(self, key: str) -> bool:
        """Whether this is one of our catalogues or lists of sources.

        Its name proves that, being its content's digest.
        """
        with suppress(FileNotFoundError):
            return bool(_DOCUMENT.fullmatch(key)) and document_key(self._storage.read(key)) == key
        return False


def remove_empty_folders(storage: Storage, folders: Iterable[str]) -> None:
    """Remove the empty folders that unfinished shards have left.

    Only ``folders``, their subfolders and their parents are considered.
    """
    if storage.remote:
        return
    root = os.path.realpath(storage.url)
    for folder in folders:
        path = os.path.join(root, folder)
        if os.path.realpath(path) != path:
            continue
        inner = [found for found, _, _ in os.walk(path, topdown=False)]
        parents = [os.path.join(root, folder.rsplit("/", up)[0]) for up in range(1, folder.count("/") + 1)]
        for each in (*inner, *parents):
            with suppress(OSError):
                os.rmdir(each)
