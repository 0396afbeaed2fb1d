"""Why an image or a sound gives no values. Any other ``ValueError`` of this package means damage."""

from __future__ import annotations


class NotRead(ValueError):
    """The file may well be healthy. The message says what it is, and names a way in."""


class UndecodableRow(ValueError):
    """One of several rows cannot be decoded. ``cause`` has FIELD in place of the field's name."""

    def __init__(self, row: int, cause: str, is_healthy: bool) -> None:
        super().__init__(row, cause, is_healthy)
        self.row, self.cause, self.is_healthy = row, cause, is_healthy
