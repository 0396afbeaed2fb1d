"""Finds a source by its URL, such as one that a store has recorded. The URL may lead into an archive."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from zarrloader.errors import CannotList
from zarrloader.ingestion.discover.archives import OneFile, forget_streams_after, open_archive
from zarrloader.ingestion.discover.kinds import FileKind, is_archive, kind_of, listed_source
from zarrloader.ingestion.discover.names import parent_storage
from zarrloader.ingestion.discover.tenx_folders import PartnerFinder
from zarrloader.sources.file import Source
from zarrloader.sources.zarr.folder import look_again
from zarrloader.storage import ObjectInfo, Storage


def _listed(storage: Storage) -> dict[str, ObjectInfo] | None:
    """List a folder of a bucket. Return None on a disk, or if listing is not allowed, so that each
    file is looked up.
    """
    with suppress(CannotList):
        return storage.list() if storage.remote else None
    return None


class SourceFinder:
    """Looks up many sources. It lists each archive and each folder of a bucket once, to save a
    request for each file.
    """

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = storage_options
        self._folders: dict[str, tuple[Storage, dict[str, ObjectInfo] | None]] = {}
        #: The members of each archive, by its URL. None stands for something that is only named like an archive.
        self._archives: dict[str, list[Source] | None] = {}
        self._members: dict[str, Source] = {}
        self._partners = PartnerFinder()

    def find(self, url: str, name: str) -> Source | None:
        """Return the source at ``url`` under the given name, or None if it does not exist."""
        source = self._member(url) or self._file(url)
        if source is None:
            return None
        if kind_of(source, ()) is FileKind.MATRIX_MARKET:
            source = self._partners.with_partners(source)
        return replace(source, name=name)

    def find_member(self, url: str) -> Source | None:
        """Return the archive member at ``url``, or None. Only a path with an archive's name in it causes a listing."""
        return self.find(url, "") if self._member(url) else None

    def _file(self, url: str) -> Source | None:
        folder, _, key = url.rpartition("/")
        is_new = folder not in self._folders
        if is_new:
            storage, _ = parent_storage(url, self._options)
            self._folders[folder] = storage, _listed(storage)
        storage, listed = self._folders[folder]
        entry = storage.stat(key) if listed is None else listed.get(key)
        if entry is None:
            return look_again(storage, key)
        source = listed_source(storage, key, entry)
        if is_new:
            forget_streams_after(source)
        return source

    def _member(self, url: str) -> Source | None:
        parts = url.split("/")
        for depth, part in enumerate(parts[:-1], 1):
            if not is_archive(part):
                continue
            members = self._open("/".join(parts[:depth]))
            if members and not members[0].inside:  # the archive is damaged, so each member gets its error
                return replace(members[0], inside="/".join(parts[depth:]))
        return self._members.get(url)

    def _open(self, url: str) -> list[Source] | None:
        if url not in self._archives:
            archive = self._file(url)
            members = None if archive is None or archive.is_store else open_archive(archive, lambda member: True)
            self._archives[url] = None if isinstance(members, OneFile) else members
            self._members |= {member.url: member for member in self._archives[url] or ()}
            self._partners.add(self._archives[url] or ())
        return self._archives[url]
