"""Sort the files of each location into those that are read and those that are passed over."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from zarrloader.ingestion.discover import later_formats
from zarrloader.ingestion.discover.archives import OneFile, forget_streams_after, open_archive
from zarrloader.ingestion.discover.kinds import DOCUMENT, LITTER, Kind, is_archive, kind_of, path_of
from zarrloader.ingestion.discover.media import FEW_PICTURES
from zarrloader.ingestion.discover.tenx_folders import PartnerFinder
from zarrloader.ingestion.patterns import files_part
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.raw import RAW_EXTENSIONS
from zarrloader.sources.registry import extensions
from zarrloader.sources.zarr.folder import METADATA
from zarrloader.storage.parallel import parallel_map

#: Each archive that is being listed from a bucket holds some tens of MB.
_MOST_ARCHIVES_AT_ONCE = 4


@dataclass
class Sorted:
    """Files by their URL."""

    data: dict[str, Source] = field(default_factory=dict)
    #: Links that lead nowhere, and archives that cannot be listed. Nobody can tell what is missing with them.
    lost: dict[str, Source] = field(default_factory=dict)
    #: Archives, compressed files and 10x matrices that lie beside ordinary data files, or in another archive.
    packed: dict[str, Source] = field(default_factory=dict)
    unknown: dict[str, Source] = field(default_factory=dict)
    documents: dict[str, Source] = field(default_factory=dict)
    #: The URLs of the archives that are read like folders, and of those that are only guessed to be an .npz.
    archives: list[str] = field(default_factory=list)
    taken_for_npz: list[str] = field(default_factory=list)
    #: Zarr stores and tables, of which some are taken if there is no other data.
    stores: dict[str, Source] = field(default_factory=dict)
    tables: dict[str, Source] = field(default_factory=dict)
    #: Images and sounds, which are data unless they only illustrate other data.
    media: dict[str, Source] = field(default_factory=dict)
    #: The URLs of the archives that hold a Zarr store.
    packed_stores: list[str] = field(default_factory=list)


class Sorter:
    def __init__(self, recipe: Recipe) -> None:
        self.sorted = Sorted()
        self.extensions = extensions() + (RAW_EXTENSIONS if recipe.raw else ())
        self._patterns = [pattern for where in recipe.fields.values() if (pattern := files_part(where))]
        self._partners = PartnerFinder()

    def add_named(self, files: list[Source], alone: bool) -> None:
        """Files whose extension the user spelt out, so that any will do. A document is data only if it is ``alone``."""
        if not alone:
            files = self._without_later_formats(files)
        kinds = self._by_kind(files if alone else _without_litter(files))
        _put(self.sorted.data if alone else self.sorted.documents, kinds.pop(Kind.DOCUMENT, []))
        _put(self.sorted.data if alone else self.sorted.media, kinds.pop(Kind.MEDIA, []))
        _put(self.sorted.lost, kinds.pop(Kind.LOST, []))
        _put(self.sorted.data, map(self._partners.with_partners, kinds.pop(Kind.MATRIX_MARKET, [])))
        self._add_archives(kinds.pop(Kind.ARCHIVE, []))
        for others in kinds.values():
            _put(self.sorted.data, others)

    def add_member(self, member: Source) -> str:
        """A file of an archive that the user has named, as messages do. Return the archive's URL."""
        archive = member.storage.name(member.key)
        if archive not in self.sorted.archives:
            self.sorted.archives.append(archive)
        _put(self.sorted.packed if is_archive(member.inside) else self.sorted.data, [member])
        return archive

    def add_folder(self, files: list[Source], in_archive: bool = False) -> None:
        """What is packed is often the download that the other files came from, so it is read only without them."""
        if in_archive and any(posixpath.basename(file.inside) in METADATA for file in files):
            self.sorted.packed_stores.append(files[0].storage.name(files[0].key))
        kinds = self._by_kind(_without_litter(self._without_later_formats(files)))
        _put(self.sorted.documents, kinds[Kind.DOCUMENT])
        _put(self.sorted.lost, kinds[Kind.LOST])
        _put(self.sorted.unknown, kinds[Kind.UNKNOWN])
        _put(self.sorted.media, kinds[Kind.MEDIA])
        if in_archive and kinds[Kind.MATRIX_MARKET]:
            self._partners.add(kinds[Kind.DOCUMENT])
        matrices = list(map(self._partners.with_partners, kinds[Kind.MATRIX_MARKET]))
        _put(self.sorted.unknown, (matrix for matrix in matrices if not matrix.partners))
        tenx = [matrix for matrix in matrices if matrix.partners]
        compressed, archives = kinds[Kind.COMPRESSED_DATA], kinds[Kind.ARCHIVE]

        if kinds[Kind.DATA]:
            _put(self.sorted.data, kinds[Kind.DATA])
            _put(self.sorted.packed, [*tenx, *compressed, *archives])
        elif tenx:
            self._add_tenx(matrices)
            _put(self.sorted.packed, [*compressed, *archives])
        else:
            _put(self.sorted.data, compressed)
            if in_archive or len(kinds[Kind.MEDIA]) > FEW_PICTURES:
                _put(self.sorted.packed, archives)
            else:
                self._add_archives(archives)

    def _without_later_formats(self, files: list[Source]) -> list[Source]:
        """Text tables stay among the documents too, since they may be the lists of a 10x matrix."""
        stores, files = later_formats.gather_stores(files, self.extensions)
        _put(self.sorted.stores, _without_litter(stores))
        rest = []
        for file in files:
            if file.key.lower().endswith(self.extensions):
                rest.append(file)
            elif later_formats.is_a_table(file) and not path_of(file).lower().endswith(self.extensions):
                _put(self.sorted.tables, _without_litter([file]))
                rest += [file] if DOCUMENT.search(without_compression(path_of(file))) else []
            elif not later_formats.is_bookkeeping(file):
                rest.append(file)
        return rest

    def _add_tenx(self, matrices: list[Source]) -> None:
        """Each sample once. One that lacks a list is taken too, so that it is reported and not lost."""
        seen = set()
        for matrix in sorted(matrices, key=lambda matrix: matrix.url):
            lists = tuple(partner.url for partner in matrix.partners)
            if lists in seen:
                self.sorted.packed[matrix.url] = matrix
            elif lists:
                seen.add(lists)
                self.sorted.data[matrix.url] = matrix
            elif "matrix" in matrix.url.rpartition("/")[2].lower():
                self.sorted.data[matrix.url] = self.sorted.unknown.pop(matrix.url)

    def _by_kind(self, files: list[Source]) -> dict[Kind, list[Source]]:
        kinds = defaultdict(list)
        for file in files:
            kinds[kind_of(file, self.extensions)].append(file)
        if kinds.keys() & {Kind.COMPRESSED_DATA, Kind.MATRIX_MARKET}:
            forget_streams_after(files[0])
        return kinds

    def _add_archives(self, archives: list[Source]) -> None:
        if not archives:
            return
        threads = min(archives[0].storage.threads, _MOST_ARCHIVES_AT_ONCE, len(archives))
        opened = parallel_map(lambda archive: open_archive(archive, self._is_named), archives, threads)
        for archive, members in zip(archives, list(opened)):
            if isinstance(members, OneFile):
                self.sorted.data[archive.url] = archive
                if members is OneFile.PROBABLY:
                    self.sorted.taken_for_npz.append(archive.url)
            elif members and not members[0].inside:
                _put(self.sorted.lost, members)
            else:
                self.sorted.archives.append(archive.url)
                self.add_folder(members, in_archive=True)

    def _is_named(self, member: Source) -> bool:
        return any(pattern.match(member.inside) is not None for pattern in self._patterns)


def _without_litter(files: list[Source]) -> list[Source]:
    return [file for file in files if not LITTER.search(path_of(file))]


def _put(pile: dict[str, Source], files: Iterable[Source]) -> None:
    pile.update((file.url, file) for file in files)
