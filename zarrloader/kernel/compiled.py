"""The functions of ``plain.py``, implemented by the C extension. See that module for what each one does."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numcodecs import blosc

from zarrloader.arrays import Array, aligned, as_bytes, nonzero_bits
from zarrloader.kernel import plain
from zarrloader.kernel.plan import LENGTH, Job, KernelThreads, Outcome

native: Any = import_module("zarrloader.kernel.native")

# These must equal the constants in c/kernel.h.
_PAGE_BYTES = 4096
_READ_BYTES = 512 << 10
_MOST_THREADS = 256
_SLACK_BYTES = 64
#: A direct read must be aligned to pages, so it needs this many pages beyond the bytes that are wanted.
_SPARE_PAGES = 4
#: The most reads in flight, once reads have to wait for a disk.
_DEPTH = 32
#: Opening this many files takes about as long as one read of ``_READ_BYTES``.
_FILES_FOR_A_READ = 32

_Decompress = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _decompress_in_python(stored_at: int, decoded_at: int, size: int, threads: int) -> int:
    """The fallback for Blosc's C function, which takes the GIL for each chunk. The kernel has checked the header."""
    stored_size = ctypes.c_uint32.from_address(stored_at + plain.BLOSC_STORED_SIZE_AT).value
    stored = (ctypes.c_ubyte * stored_size).from_address(stored_at)
    decoded = (ctypes.c_ubyte * size).from_address(decoded_at)
    try:
        blosc.decompress(stored, decoded)
    except RuntimeError:
        return -1
    return size


THROUGH_NUMCODECS = _Decompress(_decompress_in_python)


@cache
def decompressor() -> int:
    """The address of Blosc's C function if numcodecs exports it, and otherwise that of the fallback."""
    function = getattr(ctypes.CDLL(blosc.__file__), "blosc_decompress_ctx", THROUGH_NUMCODECS)
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


def run(jobs: Sequence[Job], pool: KernelThreads) -> Outcome:
    statuses = [np.empty(len(job.chunks), np.int32) for job in jobs]
    stored_room = _whole_pages(max(map(_stored_bytes, jobs), default=0))
    decoded = (job.encoding.chunk_bytes + _SLACK_BYTES for job in jobs if job.encoding.compressed)
    decoded_room = _whole_pages(max(decoded, default=0))
    room = max(_PAGE_BYTES, stored_room + decoded_room)

    wanted = max(pool.threads, _DEPTH) if stored_room else pool.threads
    depth = max(1, min(wanted, sum(map(len, statuses)), pool.scratch_bytes // room, _MOST_THREADS))
    # A thread is worth starting only if it has at least one whole read to do.
    reads = sum(len(job.chunks) * job.encoding.chunk_bytes for job in jobs) // _READ_BYTES
    files = sum(min(len(job.source), len(job.chunks)) for job in jobs if isinstance(job.source, tuple))
    threads = max(1, min(pool.threads, depth, reads + files // _FILES_FOR_A_READ))

    scratch = _scratch(pool, depth * room)
    flat_jobs = tuple(map(_flattened, jobs, statuses))
    reading, decoding, waited, refused = native.run(
        flat_jobs, decompressor(), threads, depth, scratch, stored_room, decoded_room, pool.stop_flag
    )
    pool.idle_scratch.append(scratch)
    return Outcome(statuses, reading, decoding, bool(waited), bool(refused))


def _stored_bytes(job: Job) -> int:
    if not isinstance(job.source, tuple):
        return 0
    # Only a compressed chunk has to be read whole.
    longest = int(job.chunks[:, LENGTH].max(initial=0)) if job.encoding.compressed else 0
    possible = job.encoding.chunk_bytes + _PAGE_BYTES  # Blosc adds only a header to data that it cannot compress
    return max(min(longest, possible), _READ_BYTES) + _SPARE_PAGES * _PAGE_BYTES


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _scratch(pool: KernelThreads, size: int) -> Array:
    try:
        scratch = pool.idle_scratch.pop()
    except IndexError:
        return aligned(size, _PAGE_BYTES)
    return scratch if len(scratch) >= size else aligned(size, _PAGE_BYTES)


def _flattened(job: Job, statuses: Array) -> tuple[Any, ...]:
    ranges, targets, widening = job.placement
    entry_bytes, chunk_entries, checksummed, compressed = job.encoding
    starts, stops, places, boxes = ranges
    arrays = (job.source, job.chunks, statuses, starts, stops, places, *(boxes or (None, None)), targets)
    return (*arrays, entry_bytes, chunk_entries, widening, checksummed, compressed, job.direct)


def create_files(paths: Sequence[bytes], sizes: Sequence[int]) -> list[int]:
    return _write_files(paths, sizes, None)


def write_in_files(paths: Sequence[bytes], offsets: Sequence[int], buffers: Sequence[Any]) -> list[int]:
    return _write_files(paths, offsets, list(buffers))


def _write_files(paths: Sequence[bytes], numbers: Sequence[int], buffers: list[Any] | None) -> list[int]:
    errors = np.empty(len(paths), np.int64)
    native.write_files(tuple(paths), np.array(numbers, np.int64), buffers, errors)
    return list(errors.tolist())


def expand(values: Array, columns: Array, offsets: Array, out: Array) -> None:
    if not out.size:
        return
    columns = np.ascontiguousarray(columns, np.int32)
    if not native.expand(as_bytes(values), columns, _int64(offsets), out.itemsize, out.shape[1], as_bytes(out)):
        raise IndexError("A sparse row names a column or a value that does not exist.")


def sparsify(dense: Array) -> tuple[Array, Array, Array]:
    if not dense.size:
        return plain.sparsify(dense)
    by_column = dense.strides[0] < dense.strides[1]
    in_memory_order = np.ascontiguousarray(dense.T if by_column else dense)
    kept = nonzero_bits(in_memory_order)
    count = np.count_nonzero(kept)
    values, columns = np.empty(count, dense.dtype), np.empty(count, np.int32)
    offsets, marks = np.empty(len(dense) + 1, np.int64), np.packbits(kept, bitorder="little")
    native.sparsify(as_bytes(in_memory_order), marks, dense.itemsize, by_column, as_bytes(values), columns, offsets)
    return values, columns, offsets


def marked_places(columns: Array, marks: Array) -> Array:
    places = np.empty(len(columns), np.int64)
    columns = np.ascontiguousarray(columns, np.uint16 if columns.dtype == np.uint16 else np.int32)
    count = native.marked_places(columns, columns.itemsize, as_bytes(marks), places)
    if count < 0:
        raise IndexError("A sparse row names a column that does not exist.")
    return places[:count]


def interleave(columns: Sequence[Array], out: Array) -> None:
    if out.size:
        native.interleave(tuple(map(np.ascontiguousarray, columns)), out.itemsize, out)


def pad_rows(values: Array, starts: Array, counts: Array, out: Array) -> None:
    if out.size and not native.pad_rows(as_bytes(values), _int64(starts), _int64(counts), out.itemsize, as_bytes(out)):
        raise IndexError("A ragged row lies outside its values, or is longer than its room.")


def resize(pixels: Array, height: int, width: int) -> Array:
    out = np.empty((height, width, *pixels.shape[2:]), np.uint8)
    native.resize(np.atleast_3d(np.ascontiguousarray(pixels)), np.atleast_3d(out))
    return out


def sort_with_places(values: Array) -> tuple[Array, Array]:
    ascending, places = np.empty((2, len(values)), np.int64)
    if native.sort_with_places(_int64(values), ascending, places):
        return ascending, places
    return plain.sort_with_places(values)


def list_chunks(starts: Array, stops: Array | None, chunk_entries: int) -> Array:
    return np.frombuffer(native.list_chunks(starts, stops, chunk_entries), np.int64)


def mix_lanes(rows: Array, keys: Array, lanes: int, start: int) -> Array:
    out = np.empty(len(rows), np.int64)
    native.mix_lanes(_int64(rows), keys[: len(rows)], lanes, start, out)
    return out


def _int64(values: Array) -> Array:
    return np.ascontiguousarray(values, np.int64)
