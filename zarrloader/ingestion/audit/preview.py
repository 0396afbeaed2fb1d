"""Takes a quick look into a file that is passed over: some of its text, and how many rows it has.

``rules`` judges the file by that. The amount that is read is limited, so the audit stays fast however large the files
are.
"""

from __future__ import annotations

import io
import json
import re
import tarfile
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from zarrloader.errors import UnreadSource, ZarrloaderError
from zarrloader.ingestion.discover.archives import OneFile, open_archive
from zarrloader.ingestion.discover.kinds import SYSTEM_FILES, head_of, is_litter
from zarrloader.ingestion.guess.words import describes_features
from zarrloader.ingestion.plan.volumes import SHORT_SPLITS
from zarrloader.manifest.file_manifest import is_a_manifest
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.registry import read_contents
from zarrloader.sources.whole_files import MEDIA_ENDINGS, ending_of
from zarrloader.tables.formats import COLUMNAR_ENDINGS
from zarrloader.tables.small import read_small_table

#: The most bytes that are read of one file, and of all files together. A longer file's lines are estimated.
MOST_BYTES_OF_A_FILE, MOST_BYTES = 32 << 20, 256 << 20
#: The most bytes of a file that are searched for the samples' names, half from each end of what was read.
MOST_BYTES_SEARCHED = 2 << 20
_FIRST_BYTES = 64 << 10
_TABLES_OF_CELLS = (*COLUMNAR_ENDINGS, ".xlsx", ".xls", ".ods")
#: Formats whose lines are not rows.
_MARKUP = (".json", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_DECATHLON_PATH = re.compile(rf"(?:\./)?(?:images|labels)({'|'.join(SHORT_SPLITS)})/[^/]+")
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64,128}) [ *]\S*\.|(MD5|SHA[0-9]+) \(")


class FilePreview(NamedTuple):
    """What was seen in a file. All of it is empty for a file that cannot be read."""

    text: str = ""
    #: Every number that could be the file's count of rows, such as its lines with and without a header.
    rows: frozenset[int] = frozenset()
    is_estimate: bool = False
    #: Whether the content shows that the file does not matter, as for a list of checksums.
    is_litter: bool = False

    @property
    def lines(self) -> list[str]:
        """The first lines of the text, without blank ones."""
        return [line for line in self.text[:_FIRST_BYTES].splitlines() if line.strip()]


def preview_of(file: Source, most: int) -> FilePreview:
    """Look into a file, reading at most ``most`` bytes besides its header."""
    ending, is_packed = ending_of(file.url), bool(file.layers) or without_compression(file.url) != file.url
    # Opening a compressed file checks all of it, so a large one is not opened.
    if ending in MEDIA_ENDINGS or (is_packed and file.size > most):
        return FilePreview()
    head = b"\0" if file.is_store else head_of(file, _FIRST_BYTES)
    is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    if ending in _TABLES_OF_CELLS or (b"\0" in head and not is_utf16):
        return _preview_of_binary(file, ending in _TABLES_OF_CELLS and file.size <= min(most, MOST_BYTES_SEARCHED))
    data = head if len(head) < _FIRST_BYTES else head_of(file, most)
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if is_a_manifest(head) or _CHECKSUM_LINE.match(text) or (ending == ".json" and _repeats_folders(text)):
        return FilePreview(is_litter=True)
    half = MOST_BYTES_SEARCHED // 2
    searched = text if len(text) <= 2 * half else f"{text[:half]}\n{text[-half:]}"
    if ending in _MARKUP:
        return FilePreview(searched, _lengths_in_json(searched))
    lines = (text.strip().count("\n") or text.strip().count("\r")) + 1
    if len(data) == most:
        return FilePreview(searched, frozenset({lines * max(file.size, most) // most}), is_estimate=True)
    first = FilePreview(searched).lines
    if describes_features(file.url.rpartition("/")[2].partition(".")[0]) and len(set(first)) == len(first):
        return FilePreview(searched)  # it lists classes or columns
    may_have_header = bool(first) and not re.fullmatch(r"[-+.,;\s0-9eE]*", first[0]) and ending != ".jsonl"
    return FilePreview(searched, frozenset({lines, lines - may_have_header}))


def _preview_of_binary(file: Source, is_a_small_table: bool) -> FilePreview:
    with suppress(ZarrloaderError):
        if is_a_small_table:
            with suppress(ZarrloaderError):
                sheets = read_small_table(head_of(file, MOST_BYTES_OF_A_FILE), file.url).sheets
                text = "\n".join("\t".join(line.cells) for sheet in sheets for line in sheet.lines)
                return FilePreview(text, frozenset(len(sheet.lines) - 1 for sheet in sheets))
        contents = read_contents(unwrapped(file))
        shapes = [variable.data.shape for variable in contents.variables]
        lengths = (length for shape in shapes for length in (shape if contents.matlab else shape[:1]))
        return FilePreview(rows=frozenset([contents.table.rows] if contents.table else lengths))
    return FilePreview()


def _repeats_folders(text: str) -> bool:
    """Whether a JSON file is a Decathlon's dataset.json, which only repeats what the folders say about the splits."""

    def lies_in(split: str, entry: object) -> bool:
        paths = entry.values() if isinstance(entry, dict) else [entry]
        folders = [_DECATHLON_PATH.fullmatch(str(path)) for path in paths]
        return all(found and split.startswith(SHORT_SPLITS[found[1]]) for found in folders)

    with suppress(ValueError, RecursionError):
        if isinstance(described := json.loads(text) if _DECATHLON_PATH.search(text) else None, dict):
            lists = {key: each for key, each in described.items() if isinstance(each, list)}
            of_files = {key: each for key, each in lists.items() if _DECATHLON_PATH.search(str(each))}
            return bool(of_files) and all(lies_in(key, entry) for key, each in of_files.items() for entry in each)
    return False


def _lengths_in_json(text: str) -> frozenset[int]:
    """Return the lengths that could count rows: those of the top-level lists, or of an object whose
    keys are numbers.
    """
    with suppress(ValueError, RecursionError):
        found = json.loads(text)
        if isinstance(found, dict) and not all(map(str.isdigit, found)):
            lists = [each for key, each in found.items() if isinstance(each, list) and not describes_features(key)]
            return frozenset({*map(len, lists), sum(map(len, lists))})
        return frozenset([len(found)] if isinstance(found, list | dict) else [])
    return frozenset()


def members_of(archive: Source) -> list[Source]:
    """Return an archive's members, without litter.

    For a large compressed tar, list the first few, which cannot be read.
    """
    if archive.inside or archive.refusal:
        return []
    if archive.size <= MOST_BYTES_OF_A_FILE or archive.key.lower().endswith((".zip", ".tar")):
        opened = open_archive(archive, lambda member: True)
        members = [] if isinstance(opened, OneFile) else opened
    else:
        members, unread = [], replace(archive, refusal=UnreadSource(archive.url, "it is not unpacked"))
        with closing(archive.open()) as reader:
            head = io.BytesIO(reader.read(0, min(archive.size, MOST_BYTES_SEARCHED)))
        with suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=head, mode="r|*") as tar:
            for entry in tar:
                members.append(replace(unread, inside=entry.name.removeprefix("./"), size=entry.size))
    return [
        each
        for each in members
        if each.size and each.inside and not (SYSTEM_FILES.search(each.inside) or is_litter(each.inside))
    ]
