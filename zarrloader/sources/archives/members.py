"""What the listers of zip and tar archives share."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.errors import UnreadSource
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import MOST_ELEMENTS


def member_path(archive: OpenSource, written: str) -> str:
    """A member's path without ``./`` or a leading slash. As part of a URL, it must stay below the archive."""
    parts = [part for part in written.split("/") if part not in ("", ".")]
    if ".." in parts or not parts:
        raise archive.unread(f"the path of its member {written!r} leads out of it. Unpack it first, with care")
    return "/".join(parts)


def check_count(archive: OpenSource, count: int) -> None:
    if count > MOST_ELEMENTS:
        raise archive.unread(f"it has more than the limit of {MOST_ELEMENTS:,} members. Divide it into several")


def with_refusal(member: Source, cause: str) -> Source:
    """A member that stops an ingest only if it is wanted."""
    return replace(member, refusal=UnreadSource(member.url, cause))
