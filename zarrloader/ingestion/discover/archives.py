"""Opens a zip or tar archive as a folder of sources. A zip that is really an ``.npz`` file stays one source."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from enum import Enum, auto
from zipfile import ZipInfo

from zarrloader.errors import DamagedSource
from zarrloader.ingestion.discover.kinds import DOCUMENT, SYSTEM_FILES, ZIP_ENDING
from zarrloader.sources.archives import tars, zips
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.packing.streams import forget_streams

#: If NumPy did not write a zip and it has more arrays than this, they are separate files and not variables.
_MOST_VARIABLES_BY_HAND = 16


class OneFile(Enum):
    """Why something that is named like an archive is read as a single file."""

    #: The zip has the marks of one that NumPy wrote.
    SURELY = auto()
    #: The zip holds a few arrays that are named like variables, so ``numpy.load`` would read it as an .npz.
    PROBABLY = auto()


def open_archive(archive: Source, is_named: Callable[[Source], bool]) -> list[Source] | OneFile:
    """Return the archive's members, or the reason why it is read as one file.

    An archive that cannot be listed is returned as its own only member, with the error in ``refusal``, so that
    ``--on-error skip`` can skip it. ``is_named`` says whether a ``--field`` names a member as a file.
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
    """Free the cached decompression streams when the source's storage is freed, which is when the ingest is over."""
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
    """Whether the members are named like x.npy and y.npy. Separate files lie in folders, or are numbered."""
    names = [entry.filename for entry in entries]
    names = [name for name in names if not (SYSTEM_FILES.search(name) or DOCUMENT.search(name))]
    if not 0 < len(names) <= _MOST_VARIABLES_BY_HAND:
        return False
    flat_arrays = all(name.endswith(".npy") and not re.search(r"[/\\]", name) for name in names)
    return flat_arrays and len({re.sub(r"\d+", "0", name) for name in names}) == len(names)
