"""``DraftFile``, a file that a library may seek in while it writes, and that gets its name only once it is complete.

Exports are written through it, to a disk or to a bucket.
"""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from typing import IO, Self

from zarrloader.storage.base import Storage
from zarrloader.storage.durable import flush_folder, make_folder
from zarrloader.storage.exclusive import temporary_beside
from zarrloader.storage.local import disk_error

_COPIED_BYTES = 8 << 20
_DESCRIPTORS = "/proc/self/fd"


class DraftFile:
    """A context manager whose ``file`` becomes the object ``key`` if ``publish`` is called, and is discarded otherwise.

    On Linux the file has no name at all until then, so even a killed process leaves nothing behind.
    """

    file: IO[bytes]

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage, self._key, self._path = storage, key, storage.name(key)
        self._temporary = temporary_beside(self._path)
        self._has_a_name = False

    def __enter__(self) -> Self:
        try:
            self.file = tempfile.TemporaryFile(prefix="zarrloader-") if self._storage.remote else self._open_locally()
        except OSError as error:
            raise self._failure(error) from error
        return self

    def _open_locally(self) -> IO[bytes]:
        folder = os.path.dirname(self._path)
        make_folder(folder)
        if os.path.isdir(_DESCRIPTORS):
            with suppress(AttributeError, OSError):  # not every system and mount supports files without a name
                return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
        file = open(self._temporary, "x+b")  # noqa: SIM115
        self._has_a_name = True
        return file

    def publish(self) -> None:
        self.file.flush()
        if self._storage.remote or not (self._has_a_name or self._take_a_name()):
            self.file.seek(0)
            with self._storage.writer(self._key) as write:
                while data := self.file.read(_COPIED_BYTES):
                    write([data])
            return
        os.fsync(self.file.fileno())
        self.file.close()  # SMB renames no file that is open
        os.replace(self._temporary, self._path)
        flush_folder(os.path.dirname(self._path))

    def _take_a_name(self) -> bool:
        """Link the nameless file to its temporary name, and return whether the file system allowed that.

        It cannot be linked straight to its final name, because a link cannot replace an existing file.
        """
        os.fsync(self.file.fileno())  # done first, so that the temporary name exists only for a moment
        descriptors = os.open(_DESCRIPTORS, os.O_RDONLY)
        with suppress(OSError):
            # Python follows the link in /proc that stands for the file only if it is given a folder's descriptor.
            os.link(str(self.file.fileno()), self._temporary, src_dir_fd=descriptors)
            self._has_a_name = True
        os.close(descriptors)
        return self._has_a_name

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):
            self.file.close()
        if self._has_a_name:
            with suppress(OSError):
                os.unlink(self._temporary)
        if isinstance(error, OSError) and error.errno:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> Exception:
        if self._storage.remote:
            return disk_error("write a temporary file in", tempfile.gettempdir(), error)
        return disk_error("write", self._path, error)
