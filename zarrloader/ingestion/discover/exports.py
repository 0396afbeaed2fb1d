"""Recognises files among the sources that ``zarrloader export`` wrote.

An export repeats rows of the other files, so ingesting it along with them would store those rows twice.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing, suppress

from zarrloader.errors import StorageError
from zarrloader.ingestion.discover.kinds import FileKind, is_litter, kind_of, names_labels
from zarrloader.ingestion.discover.media import FEW_PICTURES
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.patterns import Pattern, outline
from zarrloader.sources import nifti
from zarrloader.sources.file import Source
from zarrloader.sources.zarr.folder import is_a_repository
from zarrloader.storage import marks
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.schema import ROW

_ENDINGS = (".parquet", ".npz", ".h5ad", ".nc", ".csv", *nifti.FORMAT.extensions)
_START_OF_CSV = f"{ROW},".encode()
#: How much of a file's end is searched for the export's mark. It suffices for Parquet with 5,000 columns.
_TAIL_BYTES = 16 << 10
#: If more files than this differ only in the numbers in their paths, the last is opened first. The others are opened
#: only if that one is an export.
_MOST_OPENED_OF_A_SERIES = 100


def exports_among(
    files: Sequence[Source], stored: Collection[str], patterns: Collection[Pattern], extensions: tuple[str, ...]
) -> set[Source]:
    """Return the exports to leave out of one listing. None is left out if there is no other data.

    Exports also stay if a pattern asks for them, or if they are among the repository's ``stored`` sources.
    """
    new = (file for file in files if _may_be_an_export(file) and file.key not in stored and file.url not in stored)
    series = grouped(new if len(files) > 1 else (), lambda file: outline(file.key))
    suspects = [
        file
        for alike in series.values()
        if len(alike) <= _MOST_OPENED_OF_A_SERIES or _is_an_export(alike[-1])
        for file in alike
    ]
    threads = suspects[0].storage.threads if suspects and suspects[0].storage.remote else 1
    exports = {file for file, is_one in zip(suspects, parallel_map(_is_an_export, suspects, threads)) if is_one}
    others = [file for file in files if file not in exports] if exports else []
    for pattern in patterns if exports else ():
        if all(pattern.match(file.key) is None for file in others):  # this pattern matches nothing but exports
            exports = {file for file in exports if pattern.match(file.key) is None}
    return exports if _have_other_data(others, extensions) else set()


def _have_other_data(files: Sequence[Source], extensions: tuple[str, ...]) -> bool:
    pictures = 0
    for file in (file for file in files if not is_litter(file.key) and not names_labels(file.key)):
        kind = kind_of(file, extensions)
        pictures += kind is FileKind.MEDIA
        is_data = kind not in (FileKind.MEDIA, FileKind.DOCUMENT, FileKind.UNKNOWN) and not is_a_repository(file)
        if pictures > FEW_PICTURES or (is_data and not _is_an_export(file)):
            return True
    return False


def _may_be_an_export(file: Source) -> bool:
    return file.key.lower().endswith(_ENDINGS) and not file.inside and not file.refusal and file.size > len(ROW)


def _is_an_export(file: Source) -> bool:
    """Whether the file has the mark of an export, or is a CSV file whose first column is ``_row``."""
    if _may_be_an_export(file):
        # these errors are reported later, when the header is read
        with suppress(OSError, StorageError), closing(file.open()) as reader:
            if file.key.lower().endswith(".csv"):
                return reader.read(0, len(_START_OF_CSV)) == _START_OF_CSV
            if file.key.lower().endswith(nifti.FORMAT.extensions):
                # People make new data with the header of an old file, so only an unchanged one counts.
                is_marked = marks.LABEL in reader.read(0, min(file.size, marks.HEAD_BYTES))
                return is_marked and marks.is_unchanged_export(reader.read, file.size)
            count = min(file.size, _TAIL_BYTES)
            return marks.LABEL in reader.read(file.size - count, count)
    return False
