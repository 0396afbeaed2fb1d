"""What the kernel is given and what it gives back. c/kernel.h has the same in C."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType

#: The columns of a table of chunks. ``FILE`` counts the job's paths or buffers, and ``NUMBER`` the array's chunks.
FILE, OFFSET, LENGTH, CHECKSUM, NUMBER = range(5)
CHUNK_COLUMNS = 5
#: A stored chunk ends in its checksum, which its length includes.
CHECKSUM_BYTES = 4
#: What a run's threads may use, by default, for chunks on their way.
SCRATCH_BYTES = 64 << 20


class Status(IntEnum):
    """What became of a chunk. A positive number is an ``errno``."""

    DONE = 0
    NOT_RUN = -1
    #: It fails its checksum, or the source ends before it does.
    MISMATCH = -2
    UNDECODABLE = -3
    #: The plan is wrong.
    OUT_OF_BOUNDS = -4


class Widening(IntEnum):
    AS_STORED = 0
    UINT16_TO_INT32 = 1
    INT32_TO_INT64 = 2

    @classmethod
    def between(cls, stored: DType, wanted: DType) -> Widening:
        return cls.AS_STORED if stored == wanted else cls[f"{stored.name}_TO_{wanted.name}".upper()]


class BoxTable(NamedTuple):
    """Boxes that are cut from grids of chunks. The last axis counts bytes, and all numbers are int64."""

    #: The shape of a chunk.
    tile: Array
    #: A line for each box: the number of its grid's first chunk, and its place in bytes over all targets end to end.
    #: Then four shapes: its grid in chunks, its start in that grid, its size, and the C-contiguous array that it fills.
    lines: Array

    @property
    def wanted_bytes(self) -> int:
        return int(self.lines[:, -2 * len(self.tile) : -len(self.tile)].prod(axis=1).sum())


class Ranges(NamedTuple):
    """Entries that are wanted, where an entry is one step along an array's first axis. All are int64.

    The ranges ascend. Two may be the same, but do not otherwise overlap.
    """

    starts: Array
    #: None if each range is one entry.
    stops: Array | None
    #: Where each range goes, counted in entries over all targets end to end. It lies within one target.
    places: Array
    #: With these, ``starts`` are the numbers of chunks, and ``places`` the boxes that have values in them.
    boxes: BoxTable | None = None


class Placement(NamedTuple):
    ranges: Ranges
    #: Flat uint8 arrays.
    targets: tuple[Array, ...]
    widening: Widening = Widening.AS_STORED


class ChunkEncoding(NamedTuple):
    entry_bytes: int
    chunk_entries: int
    checksummed: bool
    #: With Blosc.
    compressed: bool

    @property
    def chunk_bytes(self) -> int:
        return self.entry_bytes * self.chunk_entries


class Job(NamedTuple):
    """Chunks of one array, and the places of what is wanted from them."""

    #: A tuple of paths as bytes, or a list of buffers.
    source: Any
    chunks: Array
    encoding: ChunkEncoding
    placement: Placement
    #: Whether to read files past the page cache.
    direct: bool = False


class Outcome(NamedTuple):
    #: For each job, the status of each chunk. The targets are good only if all are ``DONE``.
    statuses: Sequence[Array]
    #: Both are summed over the threads. Decoding includes checking and scattering.
    reading_seconds: float
    decoding_seconds: float
    waited_for_disk: bool = False
    direct_refused: bool = False


class KernelThreads:
    """What runs may use, and the way to call them off. Several may share it at a time."""

    def __init__(self, threads: int, scratch_bytes: int = SCRATCH_BYTES) -> None:
        self.threads = threads
        #: Where chunks are so large that the threads would need more than this, fewer are used.
        self.scratch_bytes = scratch_bytes
        self.stop_flag = np.zeros(1, np.uint8)
        #: Kept from run to run, because fresh memory costs page faults.
        self.idle_scratch: list[Array] = []

    def stop(self) -> None:
        self.stop_flag[0] = 1

    @property
    def stopped(self) -> bool:
        return bool(self.stop_flag[0])
