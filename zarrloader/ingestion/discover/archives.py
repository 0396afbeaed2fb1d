"""An archive as the files in it."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from enum import Enum, auto
from zipfile import ZipInfo

from zarrloader.errors import DamagedSource
from zarrloader.ingestion.discover.kinds import DOCUMENT, LITTER, ZIP_ENDING
from zarrloader.sources.archives import tars, zips
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.packing.streams import forget_streams

#: More arrays than this in a zip that NumPy did not write are files, and not the variables of one file.
_MOST_VARIABLES_BY_HAND = 16


class OneFile(Enum):
    """Why something that is named like an archive is read as a single file."""

    #: Its content says so.
    SURELY = auto()
    #: It is a few arrays with names like those of variables, which ``numpy.load`` reads as an .npz.
    PROBABLY = auto()


def open_archive(archive: Source, is_named: Callable[[Source], bool]) -> list[Source] | OneFile:
    """Its members. One that cannot be listed stands for them itself, with its refusal, so that it can be skipped.

    ``is_named`` says whether the user has named a member as a file.
    """
    if archive.refusal:
        return [archive]
    forget_streams_after(archive)
    try:
        with closing(OpenSource(archive)) as file, file.reporting_damage():
            if archive.key.lower().endswith(ZIP_ENDING):
                return _open_zip(file, is_named)
            return tars.list_members(file)
    except DamagedSource as error:
        return [replace(archive, refusal=type(error)(archive.url, error.cause))]


def forget_streams_after(source: Source) -> None:
    """An ingest is over when its sources are gone, and their storage with them."""
    weakref.finalize(source.storage, forget_streams)


def _open_zip(file: OpenSource, is_named: Callable[[Source], bool]) -> list[Source] | OneFile:
    entries = zips.read_directory(file)
    if zips.written_by_numpy(file, entries):
        return OneFile.SURELY
    members = zips.list_members(file, entries)
    if _look_like_variables(entries) and not any(map(is_named, members)):
        return OneFile.PROBABLY
    return members


def _look_like_variables(entries: list[ZipInfo]) -> bool:
    """As x.npy and y.npy do. Files lie in folders, or have names that differ only in a number."""
    names = [entry.filename for entry in entries]
    names = [name for name in names if not (LITTER.search(name) or DOCUMENT.search(name))]
    if not 0 < len(names) <= _MOST_VARIABLES_BY_HAND:
        return False
    flat_arrays = all(name.endswith(".npy") and not re.search(r"[/\\]", name) for name in names)
    return flat_arrays and len({re.sub(r"\d+", "0", name) for name in names}) == len(names)
