"""Lists the members of a plain or compressed tar archive as sources, in one pass over the archive."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from zarrloader.arrays import spans
from zarrloader.sources.archives.members import check_count, member_path, with_refusal
from zarrloader.sources.archives.unwrap import measure_layer
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.packing.layers import BLOCK_BYTES, SIGNATURE_BYTES, Layer, coding_of

#: tarfile reads a long name or an extended header whole, whatever size it claims.
_MOST_HEADER_BYTES = 1 << 20
_MOST_LINKS_IN_A_ROW = 8


def list_members(file: OpenSource) -> list[Source]:
    """The members in the archive's order. If several have the same path, the last one counts, as in unpacking."""
    source = file.source
    coding = coding_of(file.bytes(0, min(file.size, SIGNATURE_BYTES)))
    if coding != "plain":
        source = replace(source, layers=(measure_layer(source, Layer(coding, 0, file.size, 0)),))
    members: dict[str, Source] = {}
    links: dict[str, str] = {}
    with closing(OpenSource(source)) as archive:
        for position, entry in enumerate(_entries(archive)):
            check_count(archive, position)
            if entry.isfile() or entry.issym() or entry.islnk():
                member = _member(archive, entry, position, members)
                members[member.inside] = member
                links.pop(member.inside, None)
                if entry.issym():
                    folder = posixpath.dirname(member.inside)
                    links[member.inside] = posixpath.normpath(posixpath.join(folder, entry.linkname))
    return [_followed(member, members, links) for member in members.values()]


class _HeaderReader(FileObject):
    """The file that tarfile reads. It refuses reads that are too large for a header."""

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise ValueError(f"a header claims {size:,} bytes, and the limit is {_MOST_HEADER_BYTES:,}")
        return super().read(size)


def _entries(archive: OpenSource) -> Iterator[tarfile.TarInfo]:
    opened: Any = tarfile.TarFile(fileobj=_HeaderReader(archive), encoding="utf-8")
    end = 0
    while entry := opened.next():
        if entry.size < 0 or opened.offset <= end:
            raise archive.damaged(f"its member {entry.name} has an impossible size")
        end = opened.offset
        opened.members.clear()  # tarfile would otherwise keep every entry in memory
        yield entry
    # tarfile takes a broken or missing header for the end, which would lose the members after it in silence.
    archive.require_size(end + tarfile.BLOCKSIZE)
    for start, stop in spans(end, archive.size, BLOCK_BYTES):
        if archive.bytes(start, stop - start).strip(b"\0"):
            raise archive.damaged(f"what follows byte {end:,} is neither a member nor the end of a tar archive")


def _member(archive: OpenSource, entry: tarfile.TarInfo, position: int, earlier: dict[str, Source]) -> Source:
    member = replace(archive.source, inside=member_path(archive, entry.name), size=entry.size, position=position)
    if entry.issparse():
        return with_refusal(member, "it is stored as a sparse file, which is not read. Unpack the archive first")
    if entry.isfile():
        return replace(member, layers=(*member.layers, Layer("plain", entry.offset_data, entry.size, entry.size)))
    if entry.islnk() and (target := earlier.get(posixpath.normpath(entry.linkname).lstrip("/"))):
        return replace(target, inside=member.inside, position=position)
    cause = f"it is a link to {entry.linkname}, which is no file in the archive. Unpack the archive first"
    return with_refusal(member, cause)


def _followed(member: Source, members: dict[str, Source], links: dict[str, str]) -> Source:
    """Replace a symbolic link by the member that it leads to. Any other member, or a link to nothing, is unchanged."""
    path = member.inside
    for _ in range(_MOST_LINKS_IN_A_ROW):
        path = links.get(path, path)
    if path == member.inside or path in links or path not in members:
        return member
    return replace(members[path], inside=member.inside, position=member.position)
