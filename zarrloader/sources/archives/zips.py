"""Lists the members of a zip archive as sources, from the archive's directory."""

from __future__ import annotations

import stat
import struct
import zipfile
from dataclasses import replace

from zarrloader.sources.archives.members import check_count, member_path, with_refusal
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.packing.layers import Coding, Layer

ENTRY_MAGIC = b"PK\x03\x04"
EMPTY_ARCHIVE_MAGIC = b"PK\x05\x06"
#: The header before an entry's data: the magic, 22 bytes that the directory repeats, and the sizes of the entry's name
#: and extra fields.
ENTRY_HEADER = struct.Struct("<4s22xHH")
#: Bits of an entry's flags.
ENCRYPTED = 0x1
UTF8_NAME = 0x800

_CODINGS: dict[int, Coding] = {zipfile.ZIP_STORED: "plain", zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2"}
#: NumPy gives its entries no date, and marks each as zip64 however small it is.
_NO_DATE = (1980, 1, 1, 0, 0, 0)
_ZIP64_EXTRA = b"\x01\x00"
#: The upper half of an entry's attributes is its Unix mode.
_MODE_SHIFT = 16


def read_directory(archive: OpenSource) -> list[zipfile.ZipInfo]:
    with zipfile.ZipFile(FileObject(archive)) as opened:
        return [entry for entry in opened.infolist() if not entry.filename.endswith(("/", "\\"))]


def written_by_numpy(archive: OpenSource, entries: list[zipfile.ZipInfo]) -> bool:
    """Whether the archive is really an .npz file, which is one source and not a folder of sources."""
    if not entries or not all(entry.filename.endswith(".npy") and entry.date_time == _NO_DATE for entry in entries):
        return False
    start = entries[0].header_offset
    _, name_size, extra_size = ENTRY_HEADER.unpack(archive.bytes(start, ENTRY_HEADER.size))
    return archive.bytes(start + ENTRY_HEADER.size + name_size, extra_size).startswith(_ZIP64_EXTRA)


def list_members(archive: OpenSource, entries: list[zipfile.ZipInfo]) -> list[Source]:
    """Make a source of each entry. Its layer begins at the entry's header, until ``unwrap`` has read that header."""
    check_count(archive, len(entries))
    # In a zip bomb, many entries share the same bytes.
    if sum(entry.compress_size for entry in entries) > archive.size:
        raise archive.damaged("its members overlap, or claim more bytes than it holds")
    members: dict[str, Source] = {}
    for entry in entries:
        member = _member(archive, entry)
        if members.setdefault(member.inside, member) is not member:
            raise archive.unread(f"it holds {member.inside} twice. Unpack it first, and keep the right one")
    return list(members.values())


def _member(archive: OpenSource, entry: zipfile.ZipInfo) -> Source:
    path = member_path(archive, _spelt_name(entry))
    # With its own checksum as its stamp, a member counts as unchanged when the archive grows.
    member = replace(archive.source, inside=path, size=entry.file_size, stamp=f"crc32:{entry.CRC:08x}")
    if entry.flag_bits & ENCRYPTED:
        return with_refusal(member, "it is encrypted. Unpack the archive with its password first")
    if entry.compress_type not in _CODINGS:
        method = zipfile.compressor_names.get(entry.compress_type, f"method {entry.compress_type}")  # type: ignore[attr-defined]
        return with_refusal(member, f"it is compressed with {method}, which is not read. Unpack the archive first")
    if stat.S_ISLNK(entry.external_attr >> _MODE_SHIFT):
        return with_refusal(
            member, "it is a link, and links in a zip archive are not followed. Unpack the archive first"
        )
    layer = Layer(_CODINGS[entry.compress_type], entry.header_offset, entry.compress_size, entry.file_size, entry.CRC)
    return replace(member, layers=(layer,))


def _spelt_name(entry: zipfile.ZipInfo) -> str:
    """The entry's name as its author meant it. Many tools write UTF-8 without saying so, and some write backslashes."""
    name = entry.filename
    if not entry.flag_bits & UTF8_NAME:
        try:
            name = name.encode("cp437").decode("utf-8")
        except UnicodeError:
            name = entry.filename
    return name.replace("\\", "/")
