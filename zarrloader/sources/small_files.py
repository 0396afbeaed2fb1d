"""Reads the same range of bytes from many small local files in one call to the kernel.

With thousands of small .npy files, opening each one in Python would take most of an ingest's time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array
from zarrloader.kernel import plan
from zarrloader.sources.file import Source

#: The kernel adds threads while reads wait for a disk, as far as this memory allows.
_THREADS, _SCRATCH_BYTES = 2, 8 << 20


def is_a_plain_file(source: Source) -> bool:
    """Whether a source is one uncompressed file on a local disk, as ``read_same_range`` requires."""
    return not (source.layers or source.storage.remote or source.partners or source.is_store)


def read_same_range(sources: Sequence[Source], start: int, count: int) -> tuple[Array, Array]:
    """Return a row of ``count`` bytes for each file, and whether each read succeeded. ``count`` is 1 byte to 512 KB."""
    out, numbers = np.empty((len(sources), count), np.uint8), np.arange(len(sources))
    chunks = np.zeros((len(sources), plan.CHUNK_COLUMNS), np.int64)
    chunks[:, plan.FILE] = chunks[:, plan.NUMBER] = numbers
    chunks[:, plan.OFFSET], chunks[:, plan.LENGTH] = start, count
    job = plan.Job(
        tuple([os.fsencode(source.url) for source in sources]),
        chunks,
        plan.ChunkEncoding(count, 1, checksummed=False, compressed=False),
        plan.Placement(plan.Ranges(numbers, None, numbers), (out.reshape(-1),)),
    )
    (statuses,) = kernel.run([job], plan.KernelThreads(_THREADS, _SCRATCH_BYTES)).statuses
    return out, statuses == plan.Status.DONE
