"""Tells from a file's name what kind of file it is: data, a table, an archive, a document and so on.

It also recognises litter, which means files such as READMEs, logs and previews that are never part of the data.
"""

from __future__ import annotations

import posixpath
import re
from contextlib import closing, suppress
from enum import Enum, auto

from zarrloader.errors import DamagedSource, DeadLink, Refused, UnreadSource
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.unread import by_name
from zarrloader.sources.whole_files import MEDIA_ENDINGS
from zarrloader.storage import ObjectInfo, Storage
from zarrloader.storage.remote import encoded_in_transit
from zarrloader.tables.formats import COLUMNAR_ENDINGS, TEXT_ENDINGS

#: What operating systems and editors leave in folders. These files are dropped from every listing.
SYSTEM_FILES = re.compile(r"(^|/)(\.[^/]+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|~\$[^/]*)(/|$)")
#: Text files that people keep beside their data.
DOCUMENT = re.compile(r"(^|/)(readme|license|licence)[^/]*$|\.(md|txt|csv|tsv|json|pdf|py|m|ipynb)$", re.IGNORECASE)
PICTURE_WORDS = "preview|thumb|thumbnail|plot|fig|figure|overview|montage|teaser|logo|banner|screenshot"
#: Names of files that are neither samples, labels nor splits, even if their text mentions the samples.
_LITTER_NAMES = re.compile(
    "|".join([
        r"(^|/)read[-_]?me[^/]*$",
        r"(^|/)(licen[cs]es?|copying|notice|authors|citation|changelog|makefile|requirements)(-[^/]*|\.txt)?$",
        r"\.(md|rst|pdf|html?|docx?|pptx?|bib|cff|tex|svg|css|lock|names)$|(^|/)index$",
        r"\.(py|pyc|ipynb|m|r|rmd|jl|sh|bat|ps1|sbatch|slurm|c|cpp|h|js|pl|sql)$",
        r"\.(log(\.[0-9]+)?|out|err)$|tfevents|(^|/)(wandb|mlruns|lightning_logs)/",
        r"(^|[-_./])logs?([-_]?[0-9][^/]*)?(/[^/]*)?\.(txt|csv|tsv|jsonl?)$",
        r"(^|[-_./])(checksums?|(md5|sha[0-9]+)(sums?)?)(\.(txt|csv|tsv|json))?$",
        rf"(?<![a-z])({PICTURE_WORDS})s?(?![a-z]).*\.(png|jpe?g|gif|webp|mp4)$",
        r"(model|checkpoint|ckpt|weights|epoch|best|last).*\.(pth?|safetensors|pkl|joblib)$|\.ckpt$",
        r"(^|/)((sample|gender)_?submission[^/]*|_SUCCESS|_(common_)?metadata|_(committed|started)_[0-9]+)$",
        r"(^|/)(_delta_log|_spark_metadata|_temporary)/",
    ]),
    re.IGNORECASE,
)  # fmt: skip
_SPLIT = r"(train|test|val|valid|validation)"
_LABEL_FILE = re.compile(rf"(^|/)({_SPLIT}[-_]?)?(y|labels?|targets?)([-_]?{_SPLIT})?\.[^/]+$", re.IGNORECASE)
_NUMBERS = re.compile(r"([-+.,;|?\s0-9]|(?<=[0-9.])e|nan|inf)+", re.IGNORECASE)
_NUMBERS_BYTES = 64 << 10

#: Text files that may be tables.
PLAIN_ENDINGS = (".txt", ".dat", ".tab", ".data", ".train", ".test")
ZIP_ENDING = ".zip"
_ARCHIVE_ENDINGS = (ZIP_ENDING, ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MATRIX_ENDING = ".mtx"
#: What remains of a class's archive, such as 3.zip or class_3.zip, without its number and extension.
_NUMBERED_CLASS = re.compile(r"(class|label|digit)?[-_ ]?", re.IGNORECASE)


class FileKind(Enum):
    #: A file in one of the registered formats of arrays, such as .npy or .h5.
    DATA = auto()
    #: The same, compressed, as in a.npy.gz.
    COMPRESSED_DATA = auto()
    #: An image or a sound.
    MEDIA = auto()
    MATRIX_MARKET = auto()
    ARCHIVE = auto()
    #: A Zarr store, which may be a zarrloader repository.
    STORE = auto()
    TABLE = auto()
    DOCUMENT = auto()
    #: A broken link, or an archive that cannot be listed. It may stand for any amount of data, so it is reported.
    LOST = auto()
    UNKNOWN = auto()


def path_of(source: Source) -> str:
    """Return the source's path within the folder or archive that was listed."""
    return posixpath.dirname(source.key) if source.is_store else source.inside or source.key


def is_litter(path: str) -> bool:
    """Whether a file is named like a document, a script, a log, a list of checksums, a preview or a model."""
    return bool(_LITTER_NAMES.search(without_compression(path)))


def names_labels(path: str) -> bool:
    """Whether a file is named like one that holds only labels, as y.npy and train_labels.csv are."""
    return bool(_LABEL_FILE.search(without_compression(path)))


def holds_numbers(text: str) -> bool:
    """Whether the first lines of a text hold nothing but numbers. The very first line may be a header."""
    lines = [line for line in text[:_NUMBERS_BYTES].splitlines() if line.strip()]
    return bool(lines) and all(map(_NUMBERS.fullmatch, lines[1:5] or lines))


def head_of(source: Source, most: int) -> bytes:
    """Return at most ``most`` bytes from the start of a file, decompressed.

    The result is empty if it cannot be read.
    """
    with suppress(DamagedSource, Refused), closing(OpenSource(unwrapped(source))) as file, file.reporting_damage():
        return file.bytes(0, min(file.size, most))
    return b""


def is_archive(path: str) -> bool:
    return path.lower().endswith(_ARCHIVE_ENDINGS)


def without_archive_ending(folder: str) -> str:
    """Name an archive in a path like the folder that it unpacks to, so that train.zip becomes train."""
    return without_compression(folder).rpartition(".")[0] if is_archive(folder) else folder


def as_folders(level: set[str]) -> set[str]:
    """Return the distinct folder names in one level of many paths.

    Numbered archives, such as shard-0.tar and shard-1.tar, count as one folder, so that they are not taken for classes.
    """
    names = set(map(without_archive_ending, level))
    outlines = {re.sub(r"\d+", "", name) for name in names}
    numbered_parts = len(outlines) == 1 and not any(map(_NUMBERED_CLASS.fullmatch, outlines))
    return outlines if numbered_parts and len(names) > 1 and all(map(is_archive, level)) else names


def kind_of(source: Source, extensions: tuple[str, ...]) -> FileKind:
    """Classify a source by its name. ``extensions`` are those that count as data."""
    if source.is_store:
        return FileKind.STORE
    path = path_of(source).lower()
    if path.endswith(extensions):
        return FileKind.DATA
    if is_archive(path):
        return FileKind.ARCHIVE
    unpacked = without_compression(path)
    if unpacked.endswith(extensions):
        return FileKind.COMPRESSED_DATA
    if unpacked.endswith(MEDIA_ENDINGS):
        return FileKind.MEDIA
    if unpacked.endswith(_MATRIX_ENDING):
        return FileKind.MATRIX_MARKET
    if unpacked.endswith((*COLUMNAR_ENDINGS, *TEXT_ENDINGS)):
        return FileKind.TABLE
    if DOCUMENT.search(unpacked):
        return FileKind.DOCUMENT
    return FileKind.LOST if isinstance(source.refusal, DeadLink) and not by_name(path) else FileKind.UNKNOWN


def listed_source(storage: Storage, key: str, entry: ObjectInfo) -> Source:
    """Make a source of an entry in a listing. Its name is set later, once the root of all sources is known."""
    return Source(storage, key, "", entry.size, entry.stamp, entry.version, refusal=_refusal(storage, key, entry))


def _refusal(storage: Storage, key: str, entry: ObjectInfo) -> DamagedSource | None:
    if entry.dead_link is not None:
        return DeadLink(storage.name(key), f"it is a link to {entry.dead_link}, which does not exist or is not mounted")
    if entry.encoding is not None:
        return UnreadSource(storage.name(key), encoded_in_transit(entry))
    return None
