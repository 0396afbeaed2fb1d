"""The ways to say that a healthy HDF5 dataset cannot be read.

A lookup returns a plain ``str`` for something that ingest may skip. The two subclasses of ``str`` mark the reasons for
which it may have to stop.
"""

from __future__ import annotations

from zarrloader.arrays import DType
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader


class StoppingReason(str):
    """The reason why something that is probably part of the data cannot be read. Ingest must not just skip it."""


class UnfollowedLink(str):
    """The reason why a link is not followed.

    Whether ingest stops depends on the link's name and the other variables.
    """


class UnreadableArray(Data):
    """An array whose shape is known, and that raises ``OpenSource.unread(cause)`` only if a field takes it."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, cause: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.cause = cause

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        raise file.unread(self.cause)
