"""Decides which kind of file is the data, when the sources hold several kinds. ``listing`` calls it after the sorting.

Files of arrays come first. Without any, images and sounds, Zarr stores or tables are taken. The files that are not
taken stay in ``FileSorter.others``, where the audit examines them later.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover import media
from zarrloader.ingestion.discover.kinds import (
    PICTURE_WORDS,
    PLAIN_ENDINGS,
    FileKind,
    head_of,
    holds_numbers,
    is_litter,
    names_labels,
    path_of,
)
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.discover.sorting import FileSorter
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.patterns import files_part, match_below, outline
from zarrloader.media.sounds import ENDINGS as SOUND_ENDINGS
from zarrloader.sources import unread
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.whole_files import ending_of
from zarrloader.sources.zarr.folder import METADATA, is_a_repository
from zarrloader.storage.parallel import parallel_map
from zarrloader.tables.formats import TEXT_ENDINGS
from zarrloader.text import listing

#: pyarrow and Spark skip files and folders that begin with an underscore, except for partitions.
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*(/|$)")
_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}[^/]*\.arrow$")
_PREVIEW_FOLDER = re.compile(r"(^|/)(previews?|thumbnails?)/", re.IGNORECASE)
_PREVIEW_NAME = rf"(^|/)({PICTURE_WORDS})s?[-_]?[0-9]?\.(png|jpe?g|gif|webp)$"
_PREVIEW = re.compile(f"{_PREVIEW_FOLDER.pattern}|{_PREVIEW_NAME}", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(^|/)meta(data)?/")
#: A table that is named like a log is data after all, if it is larger than this and than the other tables.
_MOST_LOG_BYTES = 1 << 20
_FIRST_LINE_BYTES = 200
#: Of the text files whose paths differ only in numbers, one is opened. With more such sets than this, none is.
_MOST_SERIES = 200


def choose_data_files(found: FileSorter, has_fields: bool) -> bool:
    """Move the files that will be read to ``found.data``. Return whether they are zarrloader repositories."""
    threads = next((store.storage.threads for store in found.others[FileKind.STORE].values()), 1)
    stores = list(found.others[FileKind.STORE].values())
    ours = [store for store, is_ours in zip(stores, parallel_map(is_a_repository, stores, threads)) if is_ours]
    for store in ours:
        del found.others[FileKind.STORE][store.url]
    _take_media(found)
    if not found.data:
        found.take(found.others[FileKind.STORE].values() or _tables(found, has_fields))
    elif not has_fields:
        # Compressed files are read along with plain ones only if one of the two kinds holds just the labels.
        are_labels = [names_labels(url) for url in found.data] if found.others[FileKind.COMPRESSED_DATA] else []
        found.take(
            file
            for url, file in found.others[FileKind.COMPRESSED_DATA].items()
            if without_compression(url) not in found.data
            and (all(are_labels) or (names_labels(url) and not any(are_labels)))
        )
    are_repositories = bool(ours) and not found.data
    found.take(ours if are_repositories else ())
    return are_repositories


def _take_media(found: FileSorter) -> None:
    """Take the images and sounds as data, with their text files, unless they only illustrate other data."""
    files = _without_previews(list(found.others[FileKind.MEDIA].values()))
    sounds = [file for file in files if ending_of(file.url) in SOUND_ENDINGS]
    if len(files) - len(sounds) <= media.FEW_PICTURES < len(sounds):
        files = sounds
    packed = [file for file in files if file.inside]
    if packed and len(files) - len(packed) <= media.FEW_PICTURES < len(packed):
        files = packed
    rivals = [*found.others[FileKind.STORE].values(), *found.others[FileKind.TABLE].values()]
    if found.data:
        is_data = bool(files) and media.pair_with_arrays(files, found.data.values())
    else:
        samples = [file for file in files if not is_litter(path_of(file))] if rivals else files
        are_enough = len(samples) > media.FEW_PICTURES or all(is_litter(path_of(each)) for each in rivals)
        is_data = not rivals or (are_enough and _bytes(samples) > _bytes(each for each in rivals if not _is_text(each)))
    found.take(files if is_data else ())
    texts = [*found.others[FileKind.DOCUMENT].values(), *found.others[FileKind.UNKNOWN].values()]
    found.take(media.notes_beside(found.data.values(), texts))


def _without_previews(files: list[Source]) -> list[Source]:
    """Drop pictures that are named like previews or plots.

    A class may be called fig or logo too, so such a picture is dropped only if it lies apart from the other pictures.
    """
    named = [file for file in files if _PREVIEW.search(path_of(file))]
    if not named:
        return files
    rest = [file for file in files if not _PREVIEW.search(path_of(file))]
    folders = {posixpath.dirname(file.url) for file in rest}
    apart = {file for file in named if posixpath.dirname(file.url) not in folders or "preview" in path_of(file).lower()}
    loose = [file for file in apart if not _PREVIEW_FOLDER.search(path_of(file))]
    apart -= set(loose) if len(loose) > media.FEW_PICTURES else set()
    return [file for file in files if file not in apart] if rest else files


def _tables(found: FileSorter, has_fields: bool) -> list[Source]:
    """Choose the tables that are the data.

    Text tables beside others are usually descriptions or copies, so they are taken only if they are named.
    """
    by_url = found.others[FileKind.TABLE]
    unwanted = [
        url for url, table in by_url.items() if _UNDERSCORED.search(path := path_of(table)) or _CACHE.search(path)
    ]
    for url in unwanted if len(unwanted) < len(by_url) else ():
        del by_url[url]
    tables = [
        table
        for url, table in by_url.items()
        if without_compression(url) == url or without_compression(url) not in by_url
    ]
    tables = [table for table in tables if not table.inside] or tables
    if all(is_litter(path_of(table)) for table in tables):
        tables = _tables_in_plain_text(found) or tables
    if stems := {_stem(table) for table in tables if not _is_text(table)}:
        wanted = (table for table in tables if table.url in found.wanted_tables and not is_litter(path_of(table)))
        beside = {table for table in wanted if _stem(table) not in stems}  # a.csv is a copy of a.parquet
        tables = [table for table in tables if not _is_text(table) or table in beside]
    else:
        tables = _without_logs(tables)
    tables = [table for table in tables if not _ABOUT_THE_DATA.search(path_of(table))] or tables
    not_read = [file for url, file in found.others[FileKind.UNKNOWN].items() if unread.by_name(url)]
    not_read = [file for file in not_read if not is_litter(path_of(file))]
    only_describe = all(map(_is_text, tables)) and _bytes(not_read) > _bytes(tables) and not has_fields
    return [] if only_describe else tables


def _tables_in_plain_text(found: FileSorter) -> list[Source]:
    """Find tables such as iris.data and X_train.txt.

    A .txt or .dat file counts only if it holds nothing but numbers.
    """
    files = [*found.others[FileKind.DOCUMENT].values(), *found.others[FileKind.UNKNOWN].values()]
    plain = (file for file in files if ending_of(file.url) in PLAIN_ENDINGS and not is_litter(path_of(file)))
    series = grouped(plain, lambda file: outline(file.url))
    tables = []
    for alike in series.values() if len(series) <= _MOST_SERIES else ():
        head = head_of(alike[0], 64 << 10).decode(errors="replace")
        if holds_numbers(head) or (ending_of(alike[0].url) not in (".txt", ".dat") and head and "\0" not in head):
            tables += alike
    return [] if _bytes(tables) < _bytes(file for file in files if unread.how_to_ask_for(file.url)) else tables


def _without_logs(tables: list[Source]) -> list[Source]:
    """Drop the tables that are named like logs, unless they begin with the same line as the other tables."""
    logs = [table for table in tables if is_litter(path_of(table))]
    others = [table for table in tables if not is_litter(path_of(table))]
    if not (logs and others) or _bytes(logs) > max(_MOST_LOG_BYTES, _bytes(others)):
        return tables
    header = _first_line(others[0])
    return [table for table in tables if table not in logs or _first_line(table) == header]


def _first_line(table: Source) -> list[bytes]:
    return head_of(table, _FIRST_LINE_BYTES).splitlines()[:1]


def _stem(table: Source) -> str:
    return without_compression(table.url).rpartition(".")[0]


def _is_text(table: Source) -> bool:
    return ending_of(path_of(table)) in (*TEXT_ENDINGS, *PLAIN_ENDINGS)


def _bytes(sources: Iterable[Source]) -> int:
    return sum(source.size for source in sources)


def pick_by_patterns(found: FileSorter, fields: Mapping[str, str], root: str, anchors: Sequence[str]) -> None:
    """Take the files that the patterns in ``fields`` match. If every field has such a pattern, take no other file."""
    starts, others = frozenset(anchors), [file for by_url in found.others.values() for file in by_url.values()]
    named: dict[str, Source] = {}
    all_name_files = bool(fields)
    for pattern in map(files_part, fields.values()):
        # A file of another kind is read only if its extension is spelt out.
        files = [*found.data.values(), *(others if pattern.text.rstrip("?")[-1:].isalnum() else ())] if pattern else []
        fitting = {
            file.url: file for file in files if pattern and match_below(pattern, relative(file.url, root), starts)
        }
        named |= fitting
        all_name_files = all_name_files and bool(fitting)
    if all_name_files:
        found.others[FileKind.DATA] |= {url: found.data.pop(url) for url in found.data.keys() - named.keys()}
    found.take(file for url, file in named.items() if url not in found.data)


def nothing_to_read(found: FileSorter, folders: Collection[str]) -> SourceError:
    """Return the error for sources without any data file. It names the commonest format that is not supported."""
    start = f"No data file was found in {listing(folders, 3)}."
    if globs := [glob for glob, count in found.ignored.items() if count]:
        start += f" Files that match {listing(globs)} are left out by --ignore, here or in an earlier ingest."
    for url in (
        url for url in found.others[FileKind.UNKNOWN] | found.others[FileKind.DOCUMENT] if url.endswith(METADATA)
    ):
        return SourceError(f"{start} {posixpath.dirname(url)} is a Zarr store, which is read only unpacked. Unpack it.")
    for url in found.others[FileKind.ARCHIVE]:
        return SourceError(f"{start} {url} is an archive in an archive, which is not read. Unpack the outer one.")
    for kinds in ((FileKind.UNKNOWN, FileKind.MATRIX_MARKET), (FileKind.DOCUMENT,)):
        paths = sorted(path_of(file) for kind in kinds for file in found.others[kind].values())
        if formats := Counter(format for path in paths if (format := unread.by_name(path))):
            format = formats.most_common(1)[0][0]
            example = next(path for path in paths if unread.by_name(path) is format)
            return SourceError(f"{start} {example} is {format.name}, which zarrloader does not read. {format.advice}.")
        for path in paths:
            if advice := unread.how_to_ask_for(path):
                return SourceError(f"{start} There are files such as {path}. {advice}.")
    return SourceError(
        f"{start} Folders are searched for {', '.join(found.extensions)}, tables, images and sounds, for these "
        "compressed or in archives, and for Zarr stores and 10x matrices; a file with another extension is read when "
        "it is named outright or by a glob such as '*.dat'."
    )
