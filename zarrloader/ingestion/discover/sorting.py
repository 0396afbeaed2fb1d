"""Sorts the files that a listing finds into those that are surely data, and the rest by their kind.

On the way it opens archives, merges the files of each Zarr store into one source, and drops hidden and ignored files.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from zarrloader.ingestion.discover import media
from zarrloader.ingestion.discover.archives import OneFile, forget_streams_after, open_archive
from zarrloader.ingestion.discover.exports import exports_among
from zarrloader.ingestion.discover.ignoring import matching
from zarrloader.ingestion.discover.kinds import SYSTEM_FILES, FileKind, is_archive, kind_of, path_of
from zarrloader.ingestion.discover.table_folders import TableFolders
from zarrloader.ingestion.discover.tenx_folders import PartnerFinder
from zarrloader.ingestion.patterns import file_patterns
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.sources.raw import RAW_EXTENSIONS
from zarrloader.sources.registry import extensions
from zarrloader.sources.zarr.folder import METADATA, as_one_source
from zarrloader.storage.parallel import parallel_map
from zarrloader.text import natural_key

#: Each archive that is being listed from a bucket holds some tens of MB.
_MOST_ARCHIVES_AT_ONCE = 4


class FileSorter:
    """Collects the files of each location in turn. ``choosing`` then moves more files from ``others`` to ``data``."""

    def __init__(self, recipe: Recipe, storage_options: Mapping[str, Any] | None, stored: Collection[str]) -> None:
        """``stored`` has the names and the URLs of the sources that the repository has already."""
        #: The files that will be read, by URL.
        self.data: dict[str, Source] = {}
        #: The other files, by kind and then by URL.
        self.others: dict[FileKind, dict[str, Source]] = defaultdict(dict)
        #: The URLs of the archives that are read like folders.
        self.archives: list[str] = []
        #: The URLs of the zip files that are only guessed to be .npz files.
        self.taken_for_npz: list[str] = []
        #: How many files each glob of ``--ignore`` has left out.
        self.ignored = dict.fromkeys(recipe.ignore, 0)
        #: The files that ``export`` wrote, and that are left out because they lie among other data.
        self.exports: list[Source] = []
        #: The URLs of the tables that the user has named, or that the repository has already.
        self.wanted_tables = set(stored)
        self._stored = stored
        self.tables = TableFolders(storage_options)
        self.extensions = extensions() + (RAW_EXTENSIONS if recipe.raw else ())
        self._patterns = file_patterns(recipe.fields)
        self._partners = PartnerFinder()

    def take(self, files: Iterable[Source]) -> None:
        """Move these files to ``data``."""
        for file in list(files):
            self.data[url := file.url] = file
            for by_url in self.others.values():
                by_url.pop(url, None)

    def add_named(self, files: list[Source], alone: bool) -> None:
        """Add files whose extension the user spelt out, which are read even if that extension is unknown.

        Documents, images, tables and stores are taken at once only if the file is ``alone``, which means the only
        source.
        """
        kinds = self._by_kind(files if alone else self._wanted(files, is_whole=False))
        self._add_archives(kinds.pop(FileKind.ARCHIVE, []))
        kinds[FileKind.MATRIX_MARKET] = list(map(self._partners.with_partners, kinds[FileKind.MATRIX_MARKET]))
        self.wanted_tables.update(file.url for file in kinds[FileKind.TABLE])
        undecided = () if alone else (FileKind.DOCUMENT, FileKind.MEDIA, FileKind.TABLE, FileKind.STORE)
        for kind, alike in kinds.items():
            _put(self.others[kind] if kind in (*undecided, FileKind.LOST) else self.data, alike)

    def add_member(self, member: Source) -> str:
        """Add one member of an archive, named by a path such as ``data.zip/a.npy``. Return the archive's URL."""
        archive = member.storage.name(member.key)
        if archive not in self.archives:
            self.archives.append(archive)
        _put(self.others[FileKind.ARCHIVE] if is_archive(member.inside) else self.data, [member])
        return archive

    def add_folder(self, files: list[Source], is_whole: bool = True) -> None:
        """Add the files of a folder or archive. ``is_whole`` is False if a glob has picked only some of them.

        Archives and compressed files are read only if the folder has no other data. They are often the download that
        the other files were unpacked from.
        """
        in_archive = bool(files and files[0].inside)
        kinds = self._by_kind(self._wanted(files, is_whole))
        if in_archive and kinds[FileKind.MATRIX_MARKET]:
            self._partners.add([*kinds[FileKind.DOCUMENT], *kinds[FileKind.TABLE]])
        kinds[FileKind.MATRIX_MARKET] = matrices = list(
            map(self._partners.with_partners, kinds[FileKind.MATRIX_MARKET])
        )
        if kinds[FileKind.DATA]:
            urls = {file.url for file in kinds[FileKind.DATA]}
            unpacked = {url + ".gz" for url in urls if url + ".gz" in urls}  # as a.nii.gz is beside a.nii
            _put(self.data, (file for file in kinds.pop(FileKind.DATA) if file.url not in unpacked))
        elif any(matrix.partners for matrix in matrices):
            self._add_tenx(matrices)
        else:
            _put(self.data, kinds.pop(FileKind.COMPRESSED_DATA, []))
            if not in_archive and len(kinds[FileKind.MEDIA]) <= media.FEW_PICTURES:
                self._add_archives(kinds.pop(FileKind.ARCHIVE, []))
        for kind, alike in kinds.items():
            _put(self.others[kind], (file for file in alike if file.url not in self.data))

    def _wanted(self, files: list[Source], is_whole: bool) -> list[Source]:
        """Merge each Zarr store into one source, and drop the files that are hidden, ignored, exported or outdated."""
        # The hidden metadata of a Zarr store in an archive is kept, so that the error can say to unpack the store.
        listed = _with_stores(files, self.extensions)
        wanted = [file for file in listed if not SYSTEM_FILES.search(path_of(file)) or file.inside.endswith(METADATA)]
        for glob in self.ignored:
            if urls := matching(glob, wanted):
                self.ignored[glob] += len(urls)
                wanted = [file for file in wanted if file.url not in urls]
        if exports := exports_among(wanted, self._stored, self._patterns, self.extensions):
            self.exports += [file for file in wanted if file in exports]
            wanted = [file for file in wanted if file not in exports]
        return self.tables.live_files(files, wanted, is_whole)

    def _add_tenx(self, matrices: list[Source]) -> None:
        """Take each 10x matrix once. A matrix without its barcodes or genes is taken too, so that it gets an error."""
        seen = set()
        for matrix in sorted(matrices, key=lambda matrix: matrix.url):
            lists = tuple(partner.url for partner in matrix.partners)
            if lists not in seen if lists else "matrix" in posixpath.basename(matrix.url).lower():
                self.data[matrix.url] = matrix
            seen.add(lists)

    def _by_kind(self, files: list[Source]) -> dict[FileKind, list[Source]]:
        kinds = defaultdict(list)
        for file in files:
            kinds[kind_of(file, self.extensions)].append(file)
        if kinds.keys() & {FileKind.COMPRESSED_DATA, FileKind.MATRIX_MARKET, FileKind.TABLE}:
            forget_streams_after(files[0])
        return kinds

    def _add_archives(self, archives: list[Source]) -> None:
        if not archives:
            return
        threads = min(archives[0].storage.threads, _MOST_ARCHIVES_AT_ONCE, len(archives))
        opened = parallel_map(lambda archive: open_archive(archive, self._is_named), archives, threads)
        for archive, members in zip(archives, list(opened)):
            if isinstance(members, OneFile):
                self.data[archive.url] = archive
                if members is OneFile.PROBABLY:
                    self.taken_for_npz.append(archive.url)
            elif members and not members[0].inside:
                _put(self.others[FileKind.LOST], members)
            else:
                self.archives.append(archive.url)
                self.add_folder(members)

    def _is_named(self, member: Source) -> bool:
        return any(pattern.match(member.inside) is not None for pattern in self._patterns)


def _with_stores(files: Sequence[Source], data_endings: tuple[str, ...]) -> Sequence[Source]:
    """Replace all the files of each Zarr store in a listing by one source for that store."""
    folders = {posixpath.dirname(file.key) for file in files if file.key.rpartition("/")[2] in METADATA}
    if not folders:
        return files
    inside, others = defaultdict(list), []
    for file in files:
        levels = file.key.split("/")
        top = next((above for depth in range(len(levels)) if (above := "/".join(levels[:depth])) in folders), None)
        if top is not None:
            inside[top].append((file.key, file.size, file.stamp, file.version))
        if top is None or file.key.lower().endswith(data_endings):
            others.append(file)
    return [*(as_one_source(files[0].storage, top, inside[top]) for top in sorted(inside, key=natural_key)), *others]


def _put(by_url: dict[str, Source], files: Iterable[Source]) -> None:
    by_url.update((file.url, file) for file in files)
