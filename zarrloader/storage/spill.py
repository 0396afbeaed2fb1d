"""``Spill``, a temporary file for data that does not fit in memory."""

from __future__ import annotations

import tempfile
from typing import IO, Any

from zarrloader.storage.local import disk_error


class Spill:
    """A temporary file that is appended to and read by position."""

    def __init__(self, file: IO[bytes], folder: str | None) -> None:
        self._file = file
        self._folder = folder or tempfile.gettempdir()
        self.size = 0

    def put(self, data: Any) -> int:
        """Append bytes and return where they start."""
        start = self.size
        try:
            self._file.seek(start)
            self.size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise disk_error("write a temporary file in", self._folder, error) from error
        return start

    def get(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)
