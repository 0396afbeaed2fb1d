"""Decides whether a file that an ingest passes over could hold samples, labels or splits.

A file is a "suspect" if it has the samples' format, shares their stems, mentions their names, has as many rows as they
do, or outweighs them. The rules know nothing of particular data sets. ``stopping`` calls ``suspects_among``.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from zarrloader.ingestion.audit.preview import MOST_BYTES, MOST_BYTES_OF_A_FILE, FilePreview, members_of, preview_of
from zarrloader.ingestion.discover.kinds import (
    PLAIN_ENDINGS,
    FileKind,
    holds_numbers,
    is_archive,
    is_litter,
    kind_of,
    names_labels,
)
from zarrloader.ingestion.discover.media import FEW_PICTURES
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.patterns import SPLIT_NAMES, outline
from zarrloader.sources import unread
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.whole_files import NOTE_ENDINGS, ending_of

#: The reasons for suspecting a file, in the words that come before the files' names in the message.
FORMAT, STEMS, NAMES = "in the format of the samples", "with the stems of the samples", "naming the samples"
THE_DATA, UNREADABLE = "more like the data than what would be stored", "named like labels or splits, and not readable"
#: Stands in place of a reason for a file whose content shows it to be harmless, such as checksums or a manifest.
LITTER = ""

#: The most files that are opened in all, and of any set of files whose paths differ only in numbers.
MOST_OPENED, _MOST_OF_A_SERIES = 200, 3
#: A file that mentions this many of the samples does not do so by accident.
_MANY_NAMES = 20
_ESTIMATE_ERROR = 0.2
_WORD = re.compile(r"""[^\s,;|"'<>:=()\[\]{}/\\]+""")
_CELL = re.compile(r"""[^\t\r\n,;|"<>/\\]+""")
_NUMBER = re.compile("[0-9]+")
_LOG_TABLE = re.compile(r"[-_]log\.[ct]sv$", re.IGNORECASE)
_SPLITS = "|".join([*sorted(SPLIT_NAMES), "splits?", "folds?"])
_SPLIT_FILE = re.compile(rf"(?<![a-z])({_SPLITS})(?![a-z])[^/]*$", re.IGNORECASE)
_LABELS_OR_SPLITS = re.compile(
    r"(?<![a-z])(y|labels?|targets?|annotations?|splits?|folds?)(?![a-z]|.?(enc|map|name|bin))[^/]*$", re.IGNORECASE
)


@dataclass(frozen=True)
class PlannedSamples:
    """What the ingest would store, for comparison with the other files. Properties are computed only if a rule asks."""

    files: Sequence[Source]
    #: Numbers of rows, each with the words for what has that many, such as "the split train".
    counts: Mapping[int, str]
    #: Reads some of the texts that identify rows.
    read_identifiers: Callable[[], set[str]] = set

    @cached_property
    def file_names(self) -> list[str]:
        return [without_compression(file.name.rpartition("/")[2]) for file in self.files]

    @cached_property
    def endings(self) -> set[str]:
        return {name[name.rfind(".") :].lower() for name in self.file_names if "." in name}

    @cached_property
    def stems(self) -> set[str]:
        return set(map(_stem, self.file_names))

    @cached_property
    def numbers(self) -> set[tuple[int, ...]]:
        return set(map(_numbers, self.stems)) - {()}

    @cached_property
    def names(self) -> set[str]:
        """The names that a table would use for the files: their stems, or their folders if the stems repeat
        (sub-01/eeg.npy).
        """
        folders = {file.name.rpartition("/")[0] for file in self.files}
        by_folder = len(folders) > len(self.stems) and not self.numbers
        names = {level for folder in folders for level in folder.split("/")} if by_folder else self.stems
        whole = self.file_names if len(self.stems) <= _MANY_NAMES else ()
        return {name for name in (*names, *whole) if name.lower() not in SPLIT_NAMES}

    @cached_property
    def identifiers(self) -> set[str]:
        return self.read_identifiers()

    @cached_property
    def are_tables(self) -> bool:
        return kind_of(self.files[0], ()) is FileKind.TABLE or self.endings <= set(PLAIN_ENDINGS)


def could_matter(file: Source) -> bool:
    """Whether a file needs auditing.

    Litter does not, except for a table like driving_log.csv, which may hold labels.
    """
    return not is_litter(file.name) or bool(_LOG_TABLE.search(file.name))


def without_packed_copies(files: list[Source], used: Sequence[Source]) -> list[Source]:
    """Drop a.npy.gz if a.npy is there too, and drop the members of archives that also lie unpacked
    among the sources.
    """
    if not any(file.inside or without_compression(file.url) != file.url for file in files):
        return files
    loose = {file.url: file.size for file in (*used, *files) if not file.inside}
    unpacked = {(url.rpartition("/")[2], size) for url, size in loose.items()}
    return [
        file
        for file in files
        if (file.inside.rpartition("/")[2], file.size) not in unpacked
        and (without_compression(file.url) == file.url or without_compression(file.url) not in loose)
    ]


def suspects_among(files: Sequence[Source], samples: PlannedSamples) -> dict[Source, str]:
    """Return the reason for each file that must stop the ingest, and ``LITTER`` for each that is surely harmless."""
    archives = [file for file in files if is_archive(file.url)]
    found = _Auditor(samples).reasons([file for file in files if not is_archive(file.url)])
    for archive in archives[:MOST_OPENED]:
        members = members_of(archive)
        further = without_packed_copies(members, [*samples.files, *files])
        if len(further) < len(members):  # the other files were unpacked from this archive
            further = [each for each in further if ending_of(each.inside) in samples.endings]
        for reason in filter(None, _Auditor(samples, MOST_OPENED // len(archives)).reasons(further).values()):
            found.setdefault(archive, f"with members {reason}")
    return found


class _Auditor:
    """Judges files by their contents and by their names, within a budget of files opened and bytes read."""

    def __init__(self, samples: PlannedSamples, most_opened: int = MOST_OPENED) -> None:
        self._samples, self._files_left = samples, most_opened
        self._bytes_left = MOST_BYTES * most_opened // MOST_OPENED

    def reasons(self, files: Sequence[Source]) -> dict[Source, str]:
        found: dict[Source, str] = {}
        by_ending: dict[str, list[Source]] = defaultdict(list)
        series = grouped(files, lambda file: outline(file.url)).values()
        for alike in sorted(series, key=lambda alike: kind_of(alike[0], ()) not in (FileKind.TABLE, FileKind.DOCUMENT)):
            previews = list(self._previews(alike))
            if any(preview.is_litter for _, preview in previews):
                found |= dict.fromkeys(alike, LITTER)
            elif is_litter(alike[0].name):
                named = (name for _, preview in previews for name in _mentioned(preview.text, self._samples.names))
                found |= dict.fromkeys(alike, LITTER if all(map(_is_a_plain_number, named)) else NAMES)
            else:
                by_ending[ending_of(alike[0].url)] += alike
                if reason := next(filter(None, (_by_content(*each, self._samples) for each in previews)), None):
                    found |= dict.fromkeys(alike, reason)
        for alike in by_ending.values():
            for file, reason in _by_names(alike, self._samples).items():
                found[file] = NAMES if found.get(file) == NAMES and reason != FORMAT else reason
        return found

    def _previews(self, alike: list[Source]) -> Iterator[tuple[Source, FilePreview]]:
        for file in alike[:_MOST_OF_A_SERIES]:
            if self._files_left and self._bytes_left > 0:
                yield file, preview_of(file, min(self._bytes_left, MOST_BYTES_OF_A_FILE))
                self._files_left -= 1
                self._bytes_left -= min(file.size, MOST_BYTES_OF_A_FILE) * (kind_of(file, ()) is not FileKind.MEDIA)


def _by_content(file: Source, preview: FilePreview, samples: PlannedSamples) -> str | None:
    """Return the reason to suspect a file that its preview shows, if any."""
    if preview.text and (_names_files(preview, samples) or _names_rows(file, preview, samples)):
        return NAMES
    for count, what in samples.counts.items():
        if count > 1 and any(
            abs(rows - count) <= preview.is_estimate * _ESTIMATE_ERROR * count for rows in preview.rows
        ):
            return f"with {'about ' * preview.is_estimate}as many rows as {what}"
    if preview.text and samples.are_tables and ending_of(file.url) in samples.endings and holds_numbers(preview.text):
        return FORMAT
    if (
        not (preview.text or preview.rows)
        and _LABELS_OR_SPLITS.search(file.url)
        and kind_of(file, ()) is not FileKind.MEDIA
    ):
        return UNREADABLE
    return None


def _by_names(files: list[Source], samples: PlannedSamples) -> dict[Source, str]:
    """Return the reasons to suspect files that their names and sizes show. All the files have one extension."""
    ending, kind = ending_of(files[0].url), kind_of(files[0], ())
    could_be_data = kind is not FileKind.DOCUMENT and bool(kind is not FileKind.UNKNOWN or unread.by_name(files[0].url))
    if (ending in samples.endings and ending not in NOTE_ENDINGS) or (kind is FileKind.TABLE and samples.are_tables):
        return dict.fromkeys(files, FORMAT)
    found = {}
    if could_be_data and (len(files) > FEW_PICTURES or kind is not FileKind.MEDIA) and _outweigh(files, samples):
        found = dict.fromkeys(files, THE_DATA)
    for alike in (files, *(series := grouped(files, lambda file: outline(file.url)).values())):
        # A few unrelated notes can be as many as a small split by chance.
        if len(alike) in samples.counts and len(alike) > (_MANY_NAMES if alike is files else 2):
            found = dict.fromkeys(alike, f"as many as the rows of {samples.counts[len(alike)]}") | found
    for alike in series:
        stems = [_stem(without_compression(file.url.rpartition("/")[2])) for file in alike]
        # gt_7.txt belongs to img_7.png, but one numbered file is no evidence.
        numbered = len(alike) > 2 and 2 * sum(_numbers(stem) in samples.numbers for stem in stems) > len(alike)
        if numbered or any(not samples.stems.isdisjoint(_beginnings(stem)) for stem in stems):
            found |= dict.fromkeys(alike, STEMS)
    return found


def _outweigh(files: list[Source], samples: PlannedSamples) -> bool:
    """Whether these files look more like the data: only labels would be stored, or they are many and larger in all."""
    if all(names_labels(file.name) for file in samples.files):
        return True
    return len(files) > FEW_PICTURES and sum(file.size for file in files) > sum(each.size for each in samples.files)


def _names_files(preview: FilePreview, samples: PlannedSamples) -> bool:
    """Whether a text mentions enough of the source files to be a table or a list of them."""
    names, lines = samples.names, preview.lines
    if len(samples.files) < 2:
        return False
    mentioned = _mentioned(preview.text, names)
    if all(map(_is_a_plain_number, mentioned)):
        return _first_cells_are_names(lines, names, samples)
    is_markup = preview.text.lstrip()[:1] in "[{<" or not preview.rows
    if is_markup and len(samples.files) < max(samples.counts, default=0):
        return False  # a description of the data set may list its shards
    naming = sum(bool(_mentioned(line, names)) for line in lines[:_MANY_NAMES])
    # Words such as cat may be mentioned by chance. Names with numbers are not, and a table may be about one split.
    enough = len(names) // (10 if all(map(_NUMBER.search, mentioned)) else 2)
    return 2 * naming >= len(lines[:_MANY_NAMES]) > 0 or len(mentioned) >= max(2, min(_MANY_NAMES, enough))


def _first_cells_are_names(lines: list[str], names: set[str], samples: PlannedSamples) -> bool:
    """Whether the first column lists the files, when those have plain numbers for names, such as 1.jpg.

    Any table has such numbers somewhere, so mere mentions prove nothing. A list of classes that counts up does not
    count.
    """
    cells = [_stem(word[0]) for line in lines if (word := _WORD.search(line))]
    if len(cells) > _MANY_NAMES and cells[-1].isdigit():  # 7 may also stand for img_007.jpg
        names = names | {str(numbers[-1]) for numbers in samples.numbers}
    fitting = [cell for cell in cells if cell in names]
    if not fitting or len(set(fitting)) < len(cells) - 1:
        return False
    counts_up = fitting in ([str(number + start) for number in range(len(fitting))] for start in (0, 1))
    return not (counts_up and len(_WORD.findall(lines[-1])) > 1 and 2 * len(fitting) <= len(names))


def _names_rows(file: Source, preview: FilePreview, samples: PlannedSamples) -> bool:
    """Whether a text lists rows: by their numbers if it is named like a split, or else by their identifiers."""
    if _SPLIT_FILE.search(file.url):
        cells = [word for word in _WORD.findall(preview.text) if not word.isalpha()]
        if len(set(cells)) == len(cells) > 1 and all(map(str.isdigit, cells)) and preview.rows:
            return True  # the numbers of a split's rows
    known = samples.identifiers
    return bool(known) and len(_mentioned(preview.text, known)) >= max(2, min(_MANY_NAMES, len(known) // 10))


def _mentioned(text: str, names: set[str]) -> set[str]:
    """Return the ``names`` that occur in a text. One that has an extension there keeps it, so it is no plain number."""
    words = {*_WORD.findall(text), *(cell.strip() for cell in _CELL.findall(text) if " " in cell)}
    with_ending = (word for word in words if _stem(word) in names and not word.rpartition(".")[2].isdigit())
    return {*(words & names), *with_ending}


def _is_a_plain_number(name: str) -> bool:
    return name.isdigit() and (name == "0" or not name.startswith("0")) and len(name) < len("1000000")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _numbers(stem: str) -> tuple[int, ...]:
    return tuple(int(number[:19]) for number in _NUMBER.findall(stem))


def _beginnings(stem: str) -> Iterator[str]:
    """Yield a stem, and its beginnings that could be a sample's stem, such as a7 of a7_mask or of a7.jpg.

    A plain word, such as train in train_config, is not yielded, since it could begin any name.
    """
    yield stem
    for mark in re.finditer("[-_.]", stem):
        if mark[0] == "." or _NUMBER.search(stem[: mark.start()]):
            yield stem[: mark.start()]
