"""The kernel in NumPy. It is used where the C was not compiled, and tests compare the C with it."""

from __future__ import annotations

import errno
import os
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import blosc

from zarrloader.arrays import Array, as_bytes, distinct, expand_ranges, nonzero_bits, offsets_of, spans
from zarrloader.kernel.plan import (
    CHECKSUM_BYTES,
    NUMBER,
    BoxTable,
    Job,
    KernelThreads,
    Outcome,
    Placement,
    Status,
    Widening,
)

BLOSC_STORED_SIZE_AT = 12
_BLOSC_HEADER = struct.Struct("<4xI4xI")

#: Chunks are decoded in bundles of this many bytes. Each bundle is then copied with one NumPy call for each target.
_BUNDLE_BYTES = 8 << 20
#: Rows are expanded this many bytes at a time, so that the memory that was just zeroed is still in the CPU's cache.
_EXPANDED_BYTES = 4 << 20
_WIDENINGS = {Widening.UINT16_TO_INT32: (np.uint16, np.int32), Widening.INT32_TO_INT64: (np.int32, np.int64)}
#: Columns are turned into rows this many bytes at a time, which stay in the CPU's cache.
_TILE_BYTES, _SHORTEST_TILE = 256 << 10, 8


def run(jobs: Sequence[Job], pool: KernelThreads) -> Outcome:
    """Read, check and decode the jobs' chunks, and copy the wanted entries to their places."""
    statuses = [np.full(len(job.chunks), Status.NOT_RUN, np.int32) for job in jobs]
    bundles = []
    for job, own in zip(jobs, statuses):
        for low, high in spans(0, len(own), max(1, _BUNDLE_BYTES // job.encoding.chunk_bytes)):
            bundles.append((job._replace(chunks=job.chunks[low:high]), own[low:high]))

    def run_bundle(bundle: tuple[Job, Array]) -> tuple[float, float]:
        return (0, 0) if pool.stopped else _run_bundle(*bundle)

    largest = max((job.encoding.chunk_bytes for job in jobs), default=1)
    threads = min(pool.threads, len(bundles), pool.scratch_bytes // max(largest, _BUNDLE_BYTES))
    if threads > 1:
        with ThreadPoolExecutor(threads, "zarrloader") as executor:
            seconds = list(executor.map(run_bundle, bundles))
    else:
        seconds = list(map(run_bundle, bundles))
    reading = sum(reading for reading, _ in seconds)
    decoding = sum(decoding for _, decoding in seconds)
    return Outcome(statuses, reading, decoding, direct_refused=any(job.direct for job in jobs))


def _run_bundle(job: Job, statuses: Array) -> tuple[float, float]:
    """Run a job of a few chunks. Return the seconds that were spent on reading, and on everything else."""
    began = time.perf_counter()
    reading = 0.0
    decoded = np.empty((len(job.chunks), job.encoding.chunk_bytes), np.uint8)
    ranges = job.placement.ranges
    for i, (file, offset, length, checksum, number) in enumerate(job.chunks.tolist()):
        if ranges.boxes and np.ptp(np.searchsorted(ranges.starts, [number, number + 1])) == 0:
            statuses[i] = Status.DONE  # no box overlaps this chunk
            continue
        asked = time.perf_counter()
        try:
            stored = stored_chunk(job.source, file, offset, length)
        except OSError as error:
            statuses[i] = error.errno
            continue
        reading += time.perf_counter() - asked
        statuses[i] = _decode(job, stored, checksum, decoded[i]) if len(stored) == length else Status.MISMATCH

    good = statuses == Status.DONE
    _scatter(job, job.chunks[good, NUMBER], decoded if good.all() else decoded[good])
    return reading, time.perf_counter() - began - reading


def stored_chunk(source: Any, file: int, offset: int, length: int) -> memoryview:
    if not isinstance(source, tuple):
        return memoryview(source[file])[offset : offset + length]
    with open(source[file], "rb", buffering=0) as opened:
        return memoryview(os.pread(opened.fileno(), length, offset))


def create_files(paths: Sequence[bytes], sizes: Sequence[int]) -> list[int]:
    """Create files of zeros, unless they exist. Return the ``errno`` for each, or 0 for success."""
    return [_changed(path, "xb", os.ftruncate, size) for path, size in zip(paths, sizes)]


def write_in_files(paths: Sequence[bytes], offsets: Sequence[int], buffers: Sequence[Any]) -> list[int]:
    """Write each buffer at an offset in an existing file. Return the ``errno`` for each, or 0 for success."""
    return [_changed(path, "r+b", os.pwrite, data, offset) for path, offset, data in zip(paths, offsets, buffers)]


def _changed(path: bytes, mode: str, change: Callable[..., Any], *arguments: Any) -> int:
    try:
        with open(path, mode, buffering=0) as file:
            change(file.fileno(), *arguments)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def without_checksum(stored: memoryview, checksum: int) -> memoryview | None:
    """A stored chunk without its trailing checksum, or None unless both the content and that checksum match."""
    content, ending = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    intact = ending == checksum.to_bytes(CHECKSUM_BYTES, "little") and crc32c(content) == checksum
    return content if intact else None


def _decode(job: Job, stored: memoryview, checksum: int, out: Array) -> Status:
    content = without_checksum(stored, checksum) if job.encoding.checksummed else stored
    if content is None:
        return Status.MISMATCH
    if not job.encoding.compressed:
        if len(content) != len(out):
            return Status.UNDECODABLE
        out[:] = content
        return Status.DONE
    # Blosc trusts a chunk's header, and would read or write as far as the header says.
    if len(content) < _BLOSC_HEADER.size or _BLOSC_HEADER.unpack_from(content) != (len(out), len(content)):
        return Status.UNDECODABLE
    try:
        blosc.decompress(content, out)
    except RuntimeError:
        return Status.UNDECODABLE
    return Status.DONE


def _scatter(job: Job, numbers: Array, decoded: Array) -> None:
    if not len(numbers):
        return
    (starts, stops, places, boxes), flat_targets, widening = job.placement
    if boxes:
        _scatter_to_boxes(job.placement, boxes, numbers, decoded)
        return
    if widening != Widening.AS_STORED:
        narrow, wide = _WIDENINGS[widening]
        decoded = decoded.view(narrow).astype(wide).view(np.uint8)
    chunk_entries = job.encoding.chunk_entries
    entries = decoded.reshape(len(numbers) * chunk_entries, -1)
    targets = [target.reshape(-1, entries.shape[1]) for target in flat_targets]
    edges = offsets_of([len(target) for target in targets])

    # Pair each range with each chunk that it touches.
    firsts = numbers * chunk_entries
    low = np.searchsorted(starts, firsts) if stops is None else np.searchsorted(stops, firsts, side="right")
    counts = np.searchsorted(starts, firsts + chunk_entries) - low
    ranges = expand_ranges(low, counts)
    chunks = np.repeat(np.arange(len(numbers)), counts)
    # For each such pair, find its first entry, that entry's position in `entries`, and its destination.
    begins = np.maximum(starts[ranges], firsts[chunks])
    sources = begins - firsts[chunks] + chunks * chunk_entries
    destinations = places[ranges] + begins - starts[ranges]
    owners = np.searchsorted(edges, destinations, side="right") - 1
    destinations -= edges[owners]

    if stops is None:
        for owner in distinct(owners):
            own = owners == owner
            targets[owner][destinations[own]] = entries.take(sources[own], axis=0)
        return
    sizes = np.minimum(stops[ranges], firsts[chunks] + chunk_entries) - begins
    for owner, destination, source, size in np.stack([owners, destinations, sources, sizes], 1)[sizes > 0].tolist():
        targets[owner][destination : destination + size] = entries[source : source + size]


def _scatter_to_boxes(placement: Placement, boxes: BoxTable, numbers: Array, decoded: Array) -> None:
    chunks, owners, targets = placement.ranges.starts, placement.ranges.places, placement.targets
    edges = offsets_of([len(target) for target in targets])
    for number, content in zip(numbers.tolist(), decoded.reshape(-1, *boxes.tile)):
        for line in boxes.lines[owners[slice(*np.searchsorted(chunks, [number, number + 1]))]]:
            (first, place), (grid, start, size, room) = line[:2], line[2:].reshape(4, -1)
            corner = np.unravel_index(number - first, grid) * boxes.tile
            low, high = np.maximum(corner, start), np.minimum(corner + boxes.tile, start + size)
            target = np.searchsorted(edges, place, side="right") - 1
            box = targets[target][place - edges[target] :][: room.prod()].reshape(room)
            box[*map(slice, low - start, high - start)] = content[*map(slice, low - corner, high - corner)]


def expand(values: Array, columns: Array, offsets: Array, out: Array) -> None:
    """Write compressed sparse rows into the C-contiguous matrix ``out``, zeros included."""
    rows, width = out.shape
    for start, stop in spans(0, rows, max(1, _EXPANDED_BYTES // max(1, width * out.itemsize))):
        own = slice(offsets[start], offsets[stop])
        as_bytes(out[start:stop]).fill(0)  # NumPy uses memset only for arrays of bytes
        row_of = np.repeat(np.arange(start, stop), np.diff(offsets[start : stop + 1]))
        out[row_of, columns[own]] = values[own]


def sparsify(dense: Array) -> tuple[Array, Array, Array]:
    """The values, columns and offsets that ``expand`` takes. A value is kept if any of its bits is set, as in -0.0."""
    rows, width = dense.shape
    dense = np.ascontiguousarray(dense)
    found = np.flatnonzero(nonzero_bits(dense))
    starts = np.arange(rows + 1) * width
    offsets = np.searchsorted(found, starts)
    columns = found - np.repeat(starts[:-1], np.diff(offsets))
    return dense.reshape(-1).take(found), columns.astype(np.int32), offsets


def marked_places(columns: Array, marks: Array) -> Array:
    """The positions of those ``columns`` for which ``marks`` is True."""
    return np.flatnonzero(marks.take(columns))


def interleave(columns: Sequence[Array], out: Array) -> None:
    """Write columns of numbers into the C-contiguous matrix ``out``. They must have its dtype."""
    by_column = np.stack(columns)
    for start, stop in spans(0, len(out), max(_SHORTEST_TILE, _TILE_BYTES // (len(columns) * out.itemsize))):
        out[start:stop] = by_column[:, start:stop].T


def pad_rows(values: Array, starts: Array, counts: Array, out: Array) -> None:
    """Write ``counts[i]`` values from ``starts[i]`` on as row i of the C-contiguous ``out``, followed by zeros."""
    as_bytes(out).fill(0)
    for row, start, count in zip(out, starts.tolist(), counts.tolist()):
        row.reshape(-1)[:count] = values[start : start + count]


def resize(pixels: Array, height: int, width: int) -> Array:
    """Resize a grey or RGB picture of uint8 bilinearly with antialiasing, first across and then down."""
    from PIL import Image

    across = Image.fromarray(pixels).resize((width, len(pixels)), Image.Resampling.BILINEAR)
    return np.array(across.resize((width, height), Image.Resampling.BILINEAR))


def sort_with_places(values: Array) -> tuple[Array, Array]:
    """The values in ascending order, and the position that each one had."""
    places = np.argsort(values, kind="stable")
    return values[places].astype(np.int64, copy=False), places


def list_chunks(starts: Array, stops: Array | None, chunk_entries: int) -> Array:
    """The numbers of the chunks that some ascending ranges touch. Without ``stops``, each range is one entry."""
    if stops is None:
        return distinct(starts // chunk_entries)
    filled = stops > starts
    first = starts[filled] // chunk_entries
    last = (stops[filled] - 1) // chunk_entries
    return distinct(expand_ranges(first, last - first + 1))


def mix_lanes(rows: Array, keys: Array, lanes: int, start: int) -> Array:
    """Shuffle a window's rows within their lanes, for the positions from ``start`` on.

    ``rows`` has the rows of one lane after another. Each lane's rows are sorted by their ``keys``, and fill the
    positions that equal the lane's number modulo ``lanes``. docs/format.md specifies this.
    """
    out = np.empty(len(rows), np.int64)
    used = 0
    for lane in range(lanes):
        places = out[(lane - start) % lanes :: lanes]
        own = slice(used, used + len(places))
        position_bits = np.uint64(max(len(places) - 1, 0).bit_length())
        places[:] = rows[own][np.argsort(keys[own] >> position_bits, kind="stable")]
        used = own.stop
    return out
