"""The types in which callers describe work for the kernel, and in which it reports back.

A ``Job`` says where an array's chunks are stored, how they are encoded, and in a ``Placement``, which of their entries
go where in memory. c/kernel.h has the same types in C.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType

#: The columns of a table of chunks. ``FILE`` is an index into the job's paths or buffers, and ``NUMBER`` is the chunk's
#: number in its array.
FILE, OFFSET, LENGTH, CHECKSUM, NUMBER = range(5)
CHUNK_COLUMNS = 5
#: A stored chunk ends in its checksum. ``LENGTH`` includes those bytes.
CHECKSUM_BYTES = 4
#: The default for the working memory of all the threads of one ``run`` together.
SCRATCH_BYTES = 64 << 20


class Status(IntEnum):
    """The outcome for one chunk. A status may also be a positive number, which is an ``errno``."""

    DONE = 0
    NOT_RUN = -1
    #: The chunk fails its checksum, or its file or buffer ends too early.
    MISMATCH = -2
    UNDECODABLE = -3
    #: The job asks for something outside its arrays, which is a bug in the caller.
    OUT_OF_BOUNDS = -4


class Widening(IntEnum):
    """A conversion to a wider integer type, which the kernel can make while it copies."""

    AS_STORED = 0
    UINT16_TO_INT32 = 1
    INT32_TO_INT64 = 2

    @classmethod
    def between(cls, stored: DType, wanted: DType) -> Widening:
        return cls.AS_STORED if stored == wanted else cls[f"{stored.name}_TO_{wanted.name}".upper()]


class BoxTable(NamedTuple):
    """Boxes to cut from grids of chunks. All numbers are int64, and along the last axis they count bytes."""

    #: The shape of a chunk.
    tile: Array
    #: A line for each box. It begins with the number of the first chunk of the box's grid, and the box's byte offset in
    #: the targets, taken end to end. Then come four shapes: the grid in chunks, the box's start in that grid, the box's
    #: size, and the shape of the C-contiguous array that the box is copied to.
    lines: Array

    @property
    def wanted_bytes(self) -> int:
        return int(self.lines[:, -2 * len(self.tile) : -len(self.tile)].prod(axis=1).sum())


class Ranges(NamedTuple):
    """The wanted entries of an array, and their places. An entry is one step along the array's first axis.

    All arrays are int64. The ranges are in ascending order. Two of them may be equal, but must not overlap otherwise.
    """

    starts: Array
    #: None if each range is one entry.
    stops: Array | None
    #: Where each range goes, counted in entries through all targets end to end. A range must lie within one target.
    places: Array
    #: If this is set, each of ``starts`` is a chunk's number, and each of ``places`` is a box that overlaps that chunk.
    boxes: BoxTable | None = None


class Placement(NamedTuple):
    """The wanted entries, together with the memory that they are copied to."""

    ranges: Ranges
    #: The memory to fill, as flat uint8 arrays.
    targets: tuple[Array, ...]
    widening: Widening = Widening.AS_STORED


class ChunkEncoding(NamedTuple):
    """How an array's chunks are stored."""

    entry_bytes: int
    chunk_entries: int
    checksummed: bool
    #: Whether the chunks are compressed with Blosc.
    compressed: bool

    @property
    def chunk_bytes(self) -> int:
        return self.entry_bytes * self.chunk_entries


class Job(NamedTuple):
    """Some chunks of one array to read, and where the wanted entries go."""

    #: What the chunks are read from: a tuple of paths as bytes, or a list of buffers.
    source: Any
    chunks: Array
    encoding: ChunkEncoding
    placement: Placement
    #: Whether to bypass the page cache when reading files.
    direct: bool = False


class Outcome(NamedTuple):
    #: For each job, the status of each chunk. The targets hold the right values only if all are ``DONE``.
    statuses: Sequence[Array]
    #: Both times are summed over the threads. Decoding includes checking and copying.
    reading_seconds: float
    decoding_seconds: float
    waited_for_disk: bool = False
    direct_refused: bool = False


class KernelThreads:
    """The threads and the memory that a ``run`` may use, and the flag that cancels it. Several runs may share this."""

    def __init__(self, threads: int, scratch_bytes: int = SCRATCH_BYTES) -> None:
        self.threads = threads
        #: The limit for the threads' working memory. If chunks are very large, fewer threads are used to stay within
        #: it.
        self.scratch_bytes = scratch_bytes
        self.stop_flag = np.zeros(1, np.uint8)
        #: Working memory is kept from one run to the next, because fresh memory costs page faults.
        self.idle_scratch: list[Array] = []

    def stop(self) -> None:
        self.stop_flag[0] = 1

    @property
    def stopped(self) -> bool:
        return bool(self.stop_flag[0])
