"""Lets exactly one of several processes create a file or hold a lock.

Everything here also works on mounts that have no hard links or no locks, such as gcsfuse and SMB.
"""

from __future__ import annotations

import errno
import fcntl
import os
import random
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

#: The errors with which various mounts say that they do not support a system call.
_UNSUPPORTED = {
    *(errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.EINVAL, errno.ENOLCK, errno.EMLINK, errno.EXDEV),
}
_TEMPORARY = re.compile(r"(^|/)\.([^/]+)\.[0-9a-f]{12}\.tmp$")
_LONGEST_PAUSE_SECONDS = 0.02
#: A lock file that is older than this was left by a process that died.
_STALE_SECONDS = 10


def is_unsupported(error: OSError) -> bool:
    return error.errno in _UNSUPPORTED


def temporary_beside(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")


def final_name(path: str) -> str:
    """The path that a file from ``temporary_beside`` was going to get. Any other path is returned as it is."""
    return _TEMPORARY.sub(r"\1\2", path)


def name_unless_taken(temporary: str, path: str) -> None:
    """Give a finished temporary file its final name, unless a file has that name already.

    If two processes try at the same moment, both may fail and leave the name unused. The caller then tries again.
    """
    try:
        os.link(temporary, path)
    except (FileExistsError, FileNotFoundError):
        pass
    except OSError as error:
        if not is_unsupported(error):
            raise
        _rename_unless_taken(temporary, path)


def _rename_unless_taken(temporary: str, path: str) -> None:
    """Without hard links: delete other processes' temporary files, check that the name is free, and then rename.

    Of two competing processes, the one that lists the folder later sees the other's file. It either deletes that file
    before the file is renamed, or finds the name taken. This needs no lock, which a killed process could leave behind.
    """
    folder, name = os.path.split(path)
    for other in os.listdir(folder):
        if final_name(other) == name and other not in (name, os.path.basename(temporary)):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, other))
    if name not in os.listdir(folder):  # a mount may remember for seconds that `stat` found nothing
        with suppress(FileNotFoundError):
            os.replace(temporary, path)


def pause(longest_seconds: float = _LONGEST_PAUSE_SECONDS) -> None:
    """Sleep for a random time, so that competing processes do not try again at the same moment."""
    time.sleep(random.Random().uniform(0, longest_seconds))


def has_hard_links(path: str) -> bool:
    """Whether the file system supports hard links. ``path`` is an existing file to try it on."""
    second_name = temporary_beside(path)
    try:
        os.link(path, second_name)
    except OSError as error:
        if is_unsupported(error):
            return False
        raise
    os.unlink(second_name)
    return True


@contextmanager
def locked(path: str) -> Iterator[int]:
    """Open a file and give its descriptor, while no other process can do the same. Meant for short tasks."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError as error:
        os.close(fd)
        if not is_unsupported(error):
            raise
        # The file is opened again under the lock, because such mounts fetch a file's content when it is opened.
        with _lock_file(f"{path}.lock"), open(path, "r+b", buffering=0) as file:
            yield file.fileno()
        return
    try:
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # if we only closed the file, a forked child would keep the lock
        os.close(fd)


@contextmanager
def _lock_file(path: str) -> Iterator[None]:
    while True:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            break
        with suppress(FileNotFoundError):
            if abs(time.time() - os.stat(path).st_mtime) > _STALE_SECONDS:
                os.unlink(path)
        pause()
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
