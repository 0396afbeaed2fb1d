"""One winner among processes, also on mounts without hard links or locks, such as gcsfuse and SMB."""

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

#: How mounts say that they lack a call.
_UNSUPPORTED = {
    *(errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.EINVAL, errno.ENOLCK, errno.EMLINK, errno.EXDEV),
}
_TEMPORARY = re.compile(r"(^|/)\.([^/]+)\.[0-9a-f]{12}\.tmp$")
_LONGEST_PAUSE_SECONDS = 0.02
#: A lock file that has not gone for this long was left by a process that died.
_STALE_SECONDS = 10


def is_unsupported(error: OSError) -> bool:
    return error.errno in _UNSUPPORTED


def temporary_beside(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")


def final_name(path: str) -> str:
    """The path that a file from ``temporary_beside`` was going to get. Any other path is its own."""
    return _TEMPORARY.sub(r"\1\2", path)


def name_unless_taken(temporary: str, path: str) -> None:
    """Give a whole file its name, and never replace what has it. A rival may make this leave the name unused."""
    try:
        os.link(temporary, path)
    except (FileExistsError, FileNotFoundError):
        pass
    except OSError as error:
        if not is_unsupported(error):
            raise
        _rename_unless_taken(temporary, path)


def _rename_unless_taken(temporary: str, path: str) -> None:
    """Delete the rivals' temporary files, look that the name is free, and only then rename.

    Of two rivals, the one that lists later sees the other's file. It either deletes that before it is renamed, or
    finds the name taken. There is no lock that a killed process could leave behind.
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
    """For a random time, so that rivals drift apart."""
    time.sleep(random.Random().uniform(0, longest_seconds))


def has_hard_links(path: str) -> bool:
    """Tried on an existing file."""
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
    """A file's descriptor, for a moment in which no other process has it."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError as error:
        os.close(fd)
        if not is_unsupported(error):
            raise
        # Opened again under the lock, since that is when such mounts fetch a file's content.
        with _lock_file(f"{path}.lock"), open(path, "r+b", buffering=0) as file:
            yield file.fileno()
        return
    try:
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing alone would leave it held by a forked child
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
