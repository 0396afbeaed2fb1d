"""Builds and parses the footer of a shard: Zarr's index, and before that the bytes that identify the shard.

    chunks | ancestors (8 each) | foreground (4n) | checksums (4n) | ancestor count, checksum (8) | index (16n + 4)

n is the number of chunks in a shard. The checksums are needed because two uncompressed shards have equal indexes, so
nothing else would tell them apart. The counts of foreground values are there only if the chunks are tiles. Other Zarr
readers use the index alone, and never see the rest.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from xxhash import xxh3_64_hexdigest

from zarrloader.arrays import Array, offsets_of
from zarrloader.storage import ByteReader
from zarrloader.store.schema import ArraySpec


class ShardIndex(NamedTuple):
    """A parsed footer. ``digest`` is the footer's own, which the catalogue lists, and ``size`` is that of the shard."""

    offsets: Array  # chunk i, with its trailing checksum, lies between offsets i and i + 1
    checksums: Array
    foreground: Array  # empty unless the chunks are tiles
    digest: str
    size: int
    ancestors: tuple[str, ...] = ()  # digests of the shorter shards that appends replaced with this one


def footer_size(spec: ArraySpec) -> int:
    return _foreground_bytes(spec) + 20 * spec.shard_chunks + 12


def _foreground_bytes(spec: ArraySpec) -> int:
    return 4 * spec.shard_chunks if spec.holds_tiles else 0


def build_footer(
    spec: ArraySpec,
    lengths: Sequence[int],
    checksums: Sequence[int],
    foreground: Sequence[int],
    ancestors: Sequence[str],
) -> tuple[bytes, str]:
    """The bytes that follow the chunks, and the shard's digest."""
    index = np.full((spec.shard_chunks, 2), 2**64 - 1, "<u8")
    index[: len(lengths), 0] = offsets_of(lengths)[:-1]
    index[: len(lengths), 1] = lengths
    counts = np.array(foreground, "<u4").tobytes().ljust(_foreground_bytes(spec), b"\0")
    table = np.array(checksums, "<u4").tobytes().ljust(4 * spec.shard_chunks, b"\0")
    lineage, pairs = bytes.fromhex("".join(ancestors)), index.tobytes()
    about_lineage = struct.pack("<II", len(ancestors), crc32c(lineage + counts))
    footer = b"".join([counts, table, about_lineage, pairs, struct.pack("<I", crc32c(pairs))])
    return lineage + footer, xxh3_64_hexdigest(footer)


def parse_footer(footer: Any, spec: ArraySpec, size: int) -> ShardIndex | None:
    """The index in a shard's last bytes, or None if they are not a footer."""
    if len(footer) != footer_size(spec):
        return None
    pairs = footer[-16 * spec.shard_chunks - 4 : -4]
    if crc32c(pairs) != int.from_bytes(footer[-4:], "little"):
        return None
    lengths = np.frombuffer(pairs, "<i8")[1::2]
    lengths = lengths[lengths >= 0]
    checksums = np.frombuffer(footer, "<u4", len(lengths), _foreground_bytes(spec)).copy()
    counts = np.frombuffer(footer, "<u4", len(lengths) if spec.holds_tiles else 0)
    narrow_counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))  # saves memory in the cache of indexes
    return ShardIndex(offsets_of(lengths), checksums, narrow_counts, xxh3_64_hexdigest(footer), size)


def read_whole_footer(reader: ByteReader, spec: ArraySpec, size: int) -> ShardIndex | None:
    """Read and parse a footer along with its ancestors, which ``parse_footer`` leaves out."""
    start = size - footer_size(spec)
    footer = reader.read(start, size - start) if start >= 0 else b""
    index = parse_footer(footer, spec, size)
    if index is None:
        return None
    count, checksum = struct.unpack_from("<II", footer, _foreground_bytes(spec) + 4 * spec.shard_chunks)
    if index.offsets[-1] + 8 * count != start:
        return None
    lineage = reader.read(start - 8 * count, 8 * count)
    if crc32c(lineage + footer[: _foreground_bytes(spec)]) != checksum:
        return None
    return index._replace(ancestors=tuple(lineage[i : i + 8].hex() for i in range(0, len(lineage), 8)))
