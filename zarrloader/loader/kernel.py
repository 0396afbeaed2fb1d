"""Reads as plain arrays, and the code that runs them. It knows chunks and buffers, and nothing of fields."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.store.reader import ArrayReader, Job


class Read(NamedTuple):
    """Chunks of one stored array to read, check and decode: about one turn of a thread."""

    #: The array's path in the store.
    array: str
    #: One row for each run of adjacent chunks: its shard, its first chunk within the shard, how many
    #: chunks it has, and how many chunks of ``out`` come before it.
    runs: Array
    #: Where the values go. It may have a wider dtype than the stored one, if the runs fill it without gaps.
    out: Array


def plan_chunks(reader: ArrayReader, chunks: Array, out: Array) -> list[Read]:
    """The reads that decode ascending ``chunks`` end to end into ``out``."""
    reads = []
    for jobs in reader.bundles(chunks):
        runs = [(job.shard, *run) for job in jobs for run in job.runs]
        reads.append(Read(reader.spec.path, np.array(runs), out))
    return reads


def plan_scatter(reader: ArrayReader, chunks: Array, out: Array) -> Read:
    """The read that decodes ``chunks``, which may be in any order, into ``out`` in that order."""
    places = np.argsort(chunks)
    runs = np.ones((len(chunks), 4), np.int64)
    runs[:, 0], runs[:, 1] = np.divmod(chunks[places], reader.spec.shard_chunks)
    runs[:, 3] = places
    return Read(reader.spec.path, runs, out)


def run(reader: ArrayReader, read: Read) -> None:
    widens = read.out.dtype != reader.spec.dtype
    for job in _jobs(read):
        if widens:
            _run_widening(reader, job, read.out)
        else:
            reader.run(job, read.out)


def read_ahead(reader: ArrayReader, read: Read) -> None:
    """Tell the operating system that the read is coming."""
    reader.read_ahead(_jobs(read))


def _jobs(read: Read) -> list[Job]:
    runs_by_shard: dict[int, list[list[int]]] = {}
    for row in read.runs.tolist():
        runs_by_shard.setdefault(row[0], []).append(row[1:])
    return [Job(shard, runs) for shard, runs in runs_by_shard.items()]


def _run_widening(reader: ArrayReader, job: Job, out: Array) -> None:
    """Widen each job's values while they are still in the processor's cache."""
    first_place = job.runs[0][2]
    narrow = reader.allocate(sum(count for _, count, _ in job.runs))
    runs = [[chunk, count, place - first_place] for chunk, count, place in job.runs]
    reader.run(Job(job.shard, runs), narrow)
    start = first_place * reader.spec.chunk_rows
    out[start : start + len(narrow)] = narrow
