"""Say which files are not read, and stop where the rest would be a wrong store without them."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from zarrloader.errors import SourceError, UnreadSource
from zarrloader.ingestion.discover.kinds import is_archive, path_of
from zarrloader.ingestion.discover.media import FEW_PICTURES
from zarrloader.ingestion.discover.sorting import Sorted
from zarrloader.sources import unread
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.whole_files import MEDIA_ENDINGS, ending_of
from zarrloader.tables.formats import COLUMNAR_ENDINGS
from zarrloader.text import listing, plural

_NAMED = 3
_SPLIT = r"(train|test|val|valid|validation)"
_LABEL_FILE = re.compile(rf"(^|/)({_SPLIT}[-_]?)?(y|labels?|targets?)([-_]?{_SPLIT})?\.[^/]+$", re.IGNORECASE)
#: Formats in which labels are saved instead of in an .npy.
_LABEL_FORMATS = (unread.PICKLE, unread.TORCH)
_PACKED_ADVICE = "Such a file is read when it is named outright, and an archive in another once that is unpacked."


def notices(found: Sorted, taken: Collection[str], unknown: list[Source], unmatched: list[Source]) -> Iterator[str]:
    """``taken`` are the URLs of the files that are read."""
    if packed := [file for url, file in found.packed.items() if url not in taken]:
        yield f"{_passed_over(packed, 'with packed data, beside other data files')} {_PACKED_ADVICE}"
    by_format: dict[unread.Unread | None, list[Source]] = {}
    for file in unknown:
        if file.url not in found.packed:
            by_format.setdefault(unread.by_name(path_of(file)), []).append(file)
    for format, files in by_format.items():
        yield _passed_over(files, f"of a kind that is not read ({format.name})" if format else "of unknown type")
    if media := [file for url, file in found.media.items() if url not in taken]:
        example = f"--field 'x={{name}}{ending_of(media[0].url)}'"
        yield f"{_passed_over(media, 'with images or sounds')} To take such files, name them, as in {example}."
    describing = [table for url, table in found.tables.items() if url in found.documents and url not in taken]
    if describing and any(ending_of(url) in MEDIA_ENDINGS for url in taken):
        yield f"{_passed_over(describing, 'with a table')} If one labels the files, give it with --labels."
    are_tables = any(url in taken for url in found.documents) or any(
        url.lower().endswith(COLUMNAR_ENDINGS) for url in taken
    )
    tables = (table for url, table in found.tables.items() if are_tables or url not in found.documents)
    if later := [source for source in (*found.stores.values(), *tables) if source.url not in taken]:
        names = listing(sorted(source.url for source in later), _NAMED)
        yield f"Passed over {names}, beside other data. Tables and Zarr stores are read where they are the only source."
    if unmatched:
        yield _passed_over(unmatched, "that no --field names")
    if found.taken_for_npz:
        yield (
            f"{listing(found.taken_for_npz, _NAMED)} is read as an .npz, with a variable for each array. "
            "If they are files of one field, pass --field 'x={name}.npy'."
        )


def _passed_over(files: list[Source], why: str) -> str:
    return f"Passed over {plural(len(files), 'file')} {why}: {listing(sorted(map(path_of, files)), _NAMED)}."


def nothing_to_read(found: Sorted, folders: Sequence[str], extensions: Sequence[str]) -> SourceError:
    """Name the format that has the most files."""
    start = f"No data file was found in {listing(folders, _NAMED)}."
    if found.packed_stores:
        return SourceError(
            f"{start} {found.packed_stores[0]} holds a Zarr store, which is read only unpacked. Unpack it."
        )
    if found.packed:
        inner = next(iter(found.packed))
        return SourceError(f"{start} {inner} is an archive in an archive, which is not read. Unpack the outer one.")
    for files in (found.unknown, found.documents):
        paths = list(map(path_of, files.values()))
        if formats := Counter(format for path in paths if (format := unread.by_name(path))):
            format = formats.most_common(1)[0][0]
            example = min(path for path in paths if unread.by_name(path) is format)
            return SourceError(f"{start} {example} is {format.name}, which zarrloader does not read. {format.way_in}.")
        for path in sorted(paths):
            if advice := unread.how_to_ask_for(path):
                return SourceError(f"{start} There are files such as {path}. {advice}.")
    return SourceError(
        f"{start} Folders are searched for {', '.join(extensions)}, tables, images and sounds, for these "
        "compressed or in archives, and for Zarr stores and 10x matrices; a file with another extension is read when "
        "it is named outright or by a glob such as '*.dat'."
    )


def needed(found: Sorted) -> list[Source]:
    """Files without which a guess would store only labels, or no labels. Those that are not read have a refusal."""
    if not (found.packed or found.unknown or found.media):
        return []
    labels = [bool(_LABEL_FILE.search(without_compression(url))) for url in found.data]
    others = [*found.packed.values(), *found.unknown.values()]
    if labels and all(labels) and len(found.media) > FEW_PICTURES:
        cause = "only labels would be stored without it, and they do not name their files. Put them in a table with"
        return [_refused(next(iter(found.media.values())), f"{cause} the files' names, and give that with --labels")]
    if labels and all(labels):
        wanted = (_needed(file, found, "Only labels would be stored without it") for file in others)
    elif labels and not any(labels):
        label_files = [file for file in others if _LABEL_FILE.search(without_compression(file.url))]
        arrays = [file for file in label_files if unread.by_name(file.url) in (None, *_LABEL_FORMATS)]
        wanted = (_needed(file, found, "The labels would be missing without it") for file in arrays)
    else:
        return []
    return [file for file in wanted if file]


def _needed(file: Source, found: Sorted, loss: str) -> Source | None:
    if file.url not in found.packed:
        format = unread.by_name(file.url)
        return _refused(file, f"{format.cause}. {loss}") if format else None
    if is_archive(file.url):
        return _refused(file, f"it is an archive beside other data files. {loss}. Name it outright, or unpack it")
    return None if without_compression(file.url) in found.data else file


def _refused(file: Source, cause: str) -> Source:
    return replace(file, refusal=UnreadSource(file.url, cause))


def refuse_packed_copies(sources: Sequence[Source]) -> None:
    """A shell's ``data/*`` names the download along with what came out of it, which would store each row twice."""
    loose = {source.url: source for source in sources if not source.inside}
    for source in sources:
        for url in _where_it_unpacks(source):
            if url in loose and (not source.inside or loose[url].size == source.size):
                raise SourceError(
                    f"{source.url} seems to be a packed copy of {url}, so its rows would be stored twice. "
                    "Name only one of the two. If they differ, move one to another folder."
                )


def _where_it_unpacks(source: Source) -> list[str]:
    if not source.inside:
        unpacked = without_compression(source.key)
        return [] if unpacked == source.key else [source.storage.name(unpacked)]
    own_folder = posixpath.splitext(without_compression(source.key))[0]
    folders = (posixpath.dirname(source.key), own_folder)
    return [source.storage.name(posixpath.join(folder, source.inside)) for folder in folders]
