"""Checks on the members of an archive, which ``zips`` and ``tars`` share."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.errors import UnreadSource
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import MOST_ELEMENTS


def member_path(archive: OpenSource, written: str) -> str:
    """A member's path without ``./`` or a leading slash.

    A path with ``..`` is refused, as it could leave the archive.
    """
    parts = [part for part in written.split("/") if part not in ("", ".")]
    if ".." in parts or not parts:
        raise archive.unread(
            f"the path of its member {written!r} leads out of it. Unpack it first, with a tool that refuses such paths"
        )
    return "/".join(parts)


def check_count(archive: OpenSource, count: int) -> None:
    if count > MOST_ELEMENTS:
        raise archive.unread(
            f"it has more than the limit of {MOST_ELEMENTS:,} members. Divide it into smaller archives"
        )


def with_refusal(member: Source, cause: str) -> Source:
    """Mark a member as unreadable. The error is raised only if the ingest wants that member."""
    return replace(member, refusal=UnreadSource(member.url, cause))
