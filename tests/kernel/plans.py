"""Random arrays stored as chunks, random plans over them, and the values that those must give."""

import copy
import functools
import os
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from zarrloader.kernel import plain
from zarrloader.kernel.plan import CHUNK_COLUMNS, FILE, OFFSET, ChunkEncoding, Job, Placement, Ranges, Widening
from zarrloader.store.codecs import BY_BIT, LZ4, NONE, Codec

CODECS = [NONE, NONE, LZ4, Codec("zstd"), Codec("lz4hc", BY_BIT)]
TYPES = {
    Widening.AS_STORED: (np.uint8, np.uint8),
    Widening.UINT16_TO_INT32: (np.uint16, np.int32),
    Widening.INT32_TO_INT64: (np.int32, np.int64),
}
#: Values in an entry, and entries in a chunk. These cover every way of copying, and chunks larger than a read.
SHAPES = [(1, 700), (2, 64), (4, 5), (8, 300), (63, 9), (345, 128), (1380, 40), (70_001, 2), (600_004, 1)]
UNTOUCHED = 0xA5


class Case(NamedTuple):
    job: Job
    expected: bytes
    #: The bytes of each file, and the paths that they were written to, if they were.
    files: list[bytearray]

    def result(self):
        return b"".join(target.tobytes() for target in self.job.placement.targets)

    def reset(self):
        for target in self.job.placement.targets:
            target[:] = UNTOUCHED


def stored_chunk(values, codec):
    encoded = bytes(codec.encode(values.tobytes(), values.itemsize))
    return encoded + crc32c(encoded).to_bytes(4, "little")


def random_ranges(rng, entries):
    """Random ranges, in the order in which they are wanted. Some come twice, and some are empty."""
    if rng.random() < 0.5:
        starts = rng.integers(0, entries, rng.integers(0, 2 * entries))
        return starts, None
    edges = np.sort(rng.integers(0, entries + 1, rng.integers(2, 40)))
    picked = rng.integers(0, len(edges) - 1, len(edges))
    return edges[picked], edges[picked + 1]


def random_case(seed, folder):
    """The caller's own copy, with its files written."""
    case = copy.deepcopy(_unsaved_case(seed))
    if isinstance(case.job.source, tuple):
        paths = tuple(os.fsencode(folder / name) for name in case.job.source)
        case = case._replace(job=case.job._replace(source=paths))
    save(case)
    return case


@functools.lru_cache(maxsize=60)  # many tests go through the same seeds, and making a case takes longer than running it
def _unsaved_case(seed):
    rng = np.random.default_rng(seed)
    widening = Widening(rng.integers(3))
    narrow, wide = TYPES[widening]
    width, chunk_entries = SHAPES[rng.integers(len(SHAPES))]
    codec = CODECS[rng.integers(len(CODECS))]
    chunks = int(rng.integers(1, 4 if width > 100_000 else 12))
    values = rng.integers(-100, 100, (chunks * chunk_entries, width), np.int8).astype(narrow)

    in_memory = rng.random() < 0.3
    files, table = [], np.zeros((chunks, CHUNK_COLUMNS), np.int64)
    for number, chunk in enumerate(np.split(values, chunks)):
        if not files or (not in_memory and rng.random() < 0.3):
            files.append(bytearray(int(rng.integers(0, 5000))))
        stored = stored_chunk(chunk, codec)
        table[number] = len(files) - 1, len(files[-1]), len(stored), int.from_bytes(stored[-4:], "little"), number
        files[-1] += stored

    starts, stops = random_ranges(rng, len(values))
    ends = starts + 1 if stops is None else stops
    offsets = np.append(0, np.cumsum(ends - starts))
    order = np.lexsort((ends, starts))
    ranges = Ranges(starts[order], None if stops is None else stops[order], offsets[order])
    edges = [0, *np.sort(rng.choice(offsets, rng.integers(0, 6))), offsets[-1]]
    wide_bytes = width * np.dtype(wide).itemsize
    targets = tuple(np.full(entries * wide_bytes, UNTOUCHED, np.uint8) for entries in np.diff(edges))
    wanted_entries = [entry for start, end in zip(starts.tolist(), ends.tolist()) for entry in range(start, end)]
    expected = values[wanted_entries].astype(wide).tobytes()

    names = tuple(f"shard-é-{number}" for number in range(len(files)))
    encoding = ChunkEncoding(values[0].nbytes, chunk_entries, checksummed=True, compressed=codec.compresses)
    wanted = table[plain.list_chunks(ranges.starts, ranges.stops, chunk_entries)]
    placement = Placement(ranges, targets, widening)
    return Case(Job(files if in_memory else names, wanted, encoding, placement, rng.random() < 0.5), expected, files)


def save(case):
    if isinstance(case.job.source, tuple):
        for path, content in zip(case.job.source, case.files):
            with open(path, "wb") as file:
                file.write(content)


def place_of(case, chunk):
    """The file that holds a chunk of the job, and where in it the chunk starts."""
    return case.files[case.job.chunks[chunk, FILE]], int(case.job.chunks[chunk, OFFSET])
