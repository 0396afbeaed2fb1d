"""Finds and reads the other files that an HDF5 file refers to.

HDF5 itself is never allowed to follow a link, because it would follow one to any file on the machine, and cannot follow
one in a bucket. We follow links only within the source folder.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from zarrloader.errors import DamagedSource
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnfollowedLink
from zarrloader.sources.protocol import Data, RowReader, SampleValues
from zarrloader.sources.views import DataView
from zarrloader.storage import Storage

#: In a link's path, HDF5 replaces this prefix by the folder of the file that has the link.
_ORIGIN = "${ORIGIN}/"


def find_target(source: Source, written: str) -> Source | str:
    """Find the file that ``source`` refers to by the path ``written``.

    If that file is not read, the result is a text that names it and says why. The text can follow "it is a link to".
    """
    if source.layers:
        return StoppingReason(
            f"{written}, and links from a file in an archive or a compressed one are not followed. Unpack it"
        )
    found = _find_in(source.storage, source, written)
    return _find_in(source.folder, source, written) if isinstance(found, str) and source.folder else found


def _find_in(storage: Storage, source: Source, written: str) -> Source | str:
    remote = storage.remote
    folder = _path_of(storage.url).rstrip("/") + "/"
    here = posixpath.dirname(_path_of(source.url))
    written = written.removeprefix(_ORIGIN)
    stated = posixpath.normpath(posixpath.join(here, written))
    exists_as_stated = not remote and os.path.exists(stated)

    for path in [stated] if exists_as_stated else [stated, *_places_after_a_move(here, written)]:
        if not remote and not path.startswith(folder):
            path = _through_real_folder(path, folder)
        key = path.removeprefix(folder)
        if path.startswith(folder) and (entry := storage.stat(key)):
            return replace(
                source, storage=storage, key=key, name=key, size=entry.size, stamp=entry.stamp, version=entry.version
            )
    if stated.startswith(folder):
        return StoppingReason(f"{written}, which is missing. Restore that file")
    return UnfollowedLink(
        f"{written}, which is outside the source folder and so is not followed. Name a folder that holds both files"
    )


def _path_of(url: str) -> str:
    return "/" + url.rpartition("://")[2].lstrip("/")


def _places_after_a_move(here: str, written: str) -> Iterator[str]:
    """Yield the other paths at which a linked file may be.

    Writers often record an absolute path, or a path from their working directory, and the files are moved later.
    """
    if posixpath.isabs(written):
        yield posixpath.join(here, posixpath.basename(written))  # as HDF5 does
        return
    while here != "/" and not written.startswith("../"):
        here = posixpath.dirname(here)
        yield posixpath.normpath(posixpath.join(here, written))


def _through_real_folder(path: str, folder: str) -> str:
    """Spell a path as if it lay in ``folder``, in case that folder was named through a symbolic link."""
    real = os.path.realpath(folder).rstrip("/") + "/"
    return folder + path.removeprefix(real) if path.startswith(real) else path


@contextmanager
def reporting_as_error_of(file: OpenSource, target: Source) -> Iterator[None]:
    """Report damage to ``target`` as an error of the file that links to it, which ``--on-error`` can skip."""
    try:
        yield
    except DamagedSource as error:
        raise type(error)(file.source.url, f"it refers to {target.url}, where {error.cause}") from None


class LinkedArray(DataView):
    """An array that lies in the file ``target``. Its reader opens that file."""

    def __init__(self, target: Source, inner: Data) -> None:
        super().__init__(inner, inner.shape)
        self.target, self.nonzeros = target, inner.nonzeros

    @property
    def text_width(self) -> int:
        return self.inner.text_width

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        def open_target() -> OpenSource:
            return file.cleanup.enter_context(closing(file.open_other(self.target)))

        with reporting_as_error_of(file, self.target):
            other = file.shared(("linked", self.target.url), open_target)
            with other.reporting_damage():
                read_there = self.inner.reader(other, axis)

        def read(start: int, stop: int) -> SampleValues:
            with reporting_as_error_of(file, self.target), other.reporting_damage():
                return read_there(start, stop)

        return read
