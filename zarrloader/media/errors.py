"""The errors for an image or a sound that gives no values. Any other ``ValueError`` from ``media`` means damage."""

from __future__ import annotations


class NotRead(ValueError):
    """The file may be healthy, but we do not read it. The message says what it is, and what the user can do."""


class UndecodableRow(ValueError):
    """One of several rows cannot be decoded.

    ``row`` is its place among those rows. The caller replaces the word FIELD in ``cause`` by the field's name.
    ``is_healthy`` is true if the file is of a kind that we do not read, and false if it is damaged.
    """

    def __init__(self, row: int, cause: str, is_healthy: bool) -> None:
        super().__init__(row, cause, is_healthy)
        self.row, self.cause, self.is_healthy = row, cause, is_healthy
