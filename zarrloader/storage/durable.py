"""What it takes for a file and its name to survive a power cut."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from zarrloader.storage.exclusive import is_unsupported


def make_folder(folder: str) -> None:
    """With its parents, each of which is flushed once it has its entry."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        flush_folder(parent)


def flush_folder(folder: str) -> None:
    """A new name, or the loss of one, is on the disk only when its folder is."""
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
    """Python has no sync_file_range. This advice starts the same writes, and drops no page that is still dirty."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(fd, start, count, os.POSIX_FADV_DONTNEED)
