"""The same stretch of many local files, read by the kernel with no Python for each."""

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
    return not (source.layers or source.storage.remote or source.partners or source.is_store)


def read_same_range(sources: Sequence[Source], start: int, count: int) -> tuple[Array, Array]:
    """A row of bytes for each plain file, and whether it was read. ``count`` is from 1 to 512 KB."""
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
