"""Wraps an ``OpenSource`` as a seekable Python file, for libraries such as zipfile, h5py and pyarrow."""

from __future__ import annotations

import io
from typing import Any

from zarrloader.sources.file import OpenSource


class FileObject(io.RawIOBase):
    def __init__(self, file: OpenSource) -> None:
        self._file = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._file.size}
        at = origins[whence] + offset
        if at < 0:
            raise OSError("seek before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._at
        if left <= 0:
            return b""
        count = left if size < 0 else min(size, left)
        data = self._file.bytes(self._at, count)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)
