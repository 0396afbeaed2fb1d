"""What a listed file is, going by its name."""

from __future__ import annotations

import posixpath
import re
from enum import Enum, auto

from zarrloader.errors import DamagedSource, DeadLink, UnreadSource
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.unread import by_name
from zarrloader.sources.whole_files import MEDIA_ENDINGS
from zarrloader.storage import Entry, Storage
from zarrloader.storage.remote import encoded_in_transit

#: What operating systems and editors leave in folders.
LITTER = re.compile(r"(^|/)(\.[^/]+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|~\$[^/]*)(/|$)")
#: What people keep beside their data. It is passed over without a word.
DOCUMENT = re.compile(r"(^|/)(readme|license|licence)[^/]*$|\.(md|txt|csv|tsv|json|pdf|py|m|ipynb)$", re.IGNORECASE)

ZIP_ENDING = ".zip"
_ARCHIVE_ENDINGS = (ZIP_ENDING, ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MATRIX_ENDING = ".mtx"
#: What is left of 3.zip or class_3.zip without the number.
_NUMBERED_CLASS = re.compile(r"(class|label|digit)?[-_ ]?", re.IGNORECASE)


class Kind(Enum):
    DATA = auto()
    COMPRESSED_DATA = auto()
    MEDIA = auto()
    MATRIX_MARKET = auto()
    ARCHIVE = auto()
    DOCUMENT = auto()
    #: A link that cannot be followed, and that may stand for a folder.
    LOST = auto()
    UNKNOWN = auto()


def path_of(source: Source) -> str:
    """From the folder or archive that was listed."""
    return posixpath.dirname(source.key) if source.is_store else source.inside or source.key


def is_archive(path: str) -> bool:
    return path.lower().endswith(_ARCHIVE_ENDINGS)


def without_archive_ending(folder: str) -> str:
    """An archive as a level of a path is like the folder that it unpacks to: train.zip is train."""
    return without_compression(folder).rpartition(".")[0] if is_archive(folder) else folder


def as_folders(level: set[str]) -> set[str]:
    """The names in one level of many paths. Archives such as shard-0.tar and shard-1.tar are parts of one folder."""
    names = set(map(without_archive_ending, level))
    outlines = {re.sub(r"\d+", "", name) for name in names}
    numbered_parts = len(outlines) == 1 and not any(map(_NUMBERED_CLASS.fullmatch, outlines))
    return outlines if numbered_parts and len(names) > 1 and all(map(is_archive, level)) else names


def kind_of(source: Source, extensions: tuple[str, ...]) -> Kind:
    path = path_of(source).lower()
    if path.endswith(extensions):
        return Kind.DATA
    if is_archive(path):
        return Kind.ARCHIVE
    unpacked = without_compression(path)
    if unpacked.endswith(extensions):
        return Kind.COMPRESSED_DATA
    if unpacked.endswith(MEDIA_ENDINGS):
        return Kind.MEDIA
    if unpacked.endswith(_MATRIX_ENDING):
        return Kind.MATRIX_MARKET
    if DOCUMENT.search(unpacked):
        return Kind.DOCUMENT
    return Kind.LOST if isinstance(source.refusal, DeadLink) and not by_name(path) else Kind.UNKNOWN


def listed_source(storage: Storage, key: str, entry: Entry) -> Source:
    return Source(storage, key, "", entry.size, entry.stamp, entry.version, refusal=_refusal(storage.name(key), entry))


def _refusal(url: str, entry: Entry) -> DamagedSource | None:
    if entry.dead_link is not None:
        return DeadLink(url, f"it is a link to {entry.dead_link}, which does not exist or is not mounted")
    if entry.encoding is not None:
        return UnreadSource(url, encoded_in_transit(entry))
    return None
