"""What stands between a healthy dataset and its values."""

from __future__ import annotations

from zarrloader.arrays import DType
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader


class StoppingReason(str):
    """Why something cannot be read that is probably part of the data, so that it must not be passed over."""


class UnfollowedLink(str):
    """Why a link is not followed. Nothing is known of what it leads to."""


class UnreadableArray(Data):
    """An array of known shape that is refused only if it is taken. ``cause`` is as for ``OpenSource.unread``."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, cause: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.cause = cause

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        raise file.unread(self.cause)
