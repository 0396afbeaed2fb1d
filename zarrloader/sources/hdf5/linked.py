"""Other files that an HDF5 file refers to. They are found and opened here, so HDF5 itself never leaves a file."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from zarrloader.errors import DamagedSource
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnfollowedLink
from zarrloader.sources.protocol import Access, Data, RowReader, SampleValues
from zarrloader.storage import Storage

#: What HDF5 replaces by the folder of the referring file.
_ORIGIN = "${ORIGIN}/"


def find_target(source: Source, written: str) -> Source | str:
    """The file that ``source`` calls ``written``, or the rest of a sentence about why it is not read."""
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
    """Writers often record an absolute path, or one from their working directory."""
    if posixpath.isabs(written):
        yield posixpath.join(here, posixpath.basename(written))  # as HDF5 does
        return
    while here != "/" and not written.startswith("../"):
        here = posixpath.dirname(here)
        yield posixpath.normpath(posixpath.join(here, written))


def _through_real_folder(path: str, folder: str) -> str:
    """The source folder may have been named through a symbolic link."""
    real = os.path.realpath(folder).rstrip("/") + "/"
    return folder + path.removeprefix(real) if path.startswith(real) else path


@contextmanager
def reporting_as_error_of(file: OpenSource, target: Source) -> Iterator[None]:
    """A fault of a target is one of the file that refers to it, which is the one that could be skipped."""
    try:
        yield
    except DamagedSource as error:
        raise type(error)(file.source.url, f"it refers to {target.url}, where {error.cause}") from None


class LinkedArray(Data):
    """An array in another file."""

    def __init__(self, target: Source, inner: Data) -> None:
        self.target = target
        self.inner = inner
        self.shape = inner.shape
        self.dtype = inner.dtype
        self.nonzeros = inner.nonzeros

    @property
    def holds_lock(self) -> bool:
        return self.inner.holds_lock

    @property
    def text_width(self) -> int:
        return self.inner.text_width

    def stored_fraction(self) -> float:
        return self.inner.stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        return self.inner.access(axis, remote)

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
