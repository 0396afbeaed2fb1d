"""The system calls that make a local file, and its name, survive a power cut."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from zarrloader.storage.exclusive import is_unsupported


def make_folder(folder: str) -> None:
    """Create a folder and any missing parents, and flush each parent once it has the new entry."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        flush_folder(parent)


def flush_folder(folder: str) -> None:
    """Flush a folder. Until then, a power cut may undo the creation, renaming or deletion of a file in it."""
    try:
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if not (is_unsupported(error) or error.errno in (errno.EBADF, errno.ENOENT)):
            raise


def start_write_back(fd: int, start: int, count: int) -> None:
    """Ask the system to start writing a range to the disk, without waiting for it.

    Python has no ``sync_file_range``. ``POSIX_FADV_DONTNEED`` starts the same writes, and keeps the pages that are
    still dirty.
    """
    with suppress(AttributeError, OSError):
        os.posix_fadvise(fd, start, count, os.POSIX_FADV_DONTNEED)
