"""The end of a shard: Zarr's index, and before it the bytes that tie the shard to its catalogue entry.

    chunks | ancestors (8 bytes each) | checksums (4n) | ancestor count, checksum (8) | index (16n + 4)

Two uncompressed shards have equal indexes, so only the table of chunk checksums tells them apart.
Zarr readers go by the index and never see the rest.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from xxhash import xxh3_64_hexdigest

from zarrloader.arrays import Array, offsets_of
from zarrloader.storage import Reader


class Index(NamedTuple):
    offsets: Array  # chunk i, with its trailing checksum, lies between offsets i and i + 1
    checksums: Array
    digest: str
    size: int
    ancestors: tuple[str, ...] = ()  # digests of the shorter shards that appends replaced with this one


def footer_size(shard_chunks: int) -> int:
    return 20 * shard_chunks + 12


def build_footer(
    lengths: list[int], checksums: list[int], shard_chunks: int, ancestors: tuple[str, ...]
) -> tuple[bytes, str]:
    """The bytes that follow the chunks, and the shard's digest."""
    index = np.full((shard_chunks, 2), 2**64 - 1, "<u8")
    index[: len(lengths), 0] = offsets_of(lengths)[:-1]
    index[: len(lengths), 1] = lengths
    table = np.zeros(shard_chunks, "<u4")
    table[: len(checksums)] = checksums
    lineage, pairs = bytes.fromhex("".join(ancestors)), index.tobytes()
    footer = b"".join(
        [table.tobytes(), struct.pack("<II", len(ancestors), crc32c(lineage)), pairs, struct.pack("<I", crc32c(pairs))]
    )
    return lineage + footer, xxh3_64_hexdigest(footer)


def parse_footer(footer: Any, shard_chunks: int, size: int) -> Index | None:
    """The index in a shard's last bytes, or None if they are not a footer."""
    if len(footer) != footer_size(shard_chunks):
        return None
    pairs = footer[4 * shard_chunks + 8 : -4]
    if crc32c(pairs) != int.from_bytes(footer[-4:], "little"):
        return None
    lengths = np.frombuffer(pairs, "<i8")[1::2]
    lengths = lengths[lengths >= 0]
    checksums = np.frombuffer(footer, "<u4", len(lengths)).copy()
    return Index(offsets_of(lengths), checksums, xxh3_64_hexdigest(footer), size)


def read_whole_footer(reader: Reader, shard_chunks: int, size: int) -> Index | None:
    """Like ``parse_footer``, with the ancestors."""
    start = size - footer_size(shard_chunks)
    footer = reader.read(start, size - start) if start >= 0 else b""
    index = parse_footer(footer, shard_chunks, size)
    if index is None:
        return None
    count, checksum = struct.unpack_from("<II", footer, 4 * shard_chunks)
    if index.offsets[-1] + 8 * count != start:
        return None
    lineage = reader.read(start - 8 * count, 8 * count)
    if crc32c(lineage) != checksum:
        return None
    return index._replace(ancestors=tuple(lineage[i : i + 8].hex() for i in range(0, len(lineage), 8)))
