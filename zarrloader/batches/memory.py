"""Allocates the memory of batches, and reuses it once the caller has let go of it.

The operating system has to zero fresh memory, which costs about as much as filling it with rows.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from zarrloader.arrays import Array, DType

#: A function that allocates a number of bytes as a uint8 array.
Allocator = Callable[[int], Array]

#: Below this size, the C library's allocator reuses memory well enough by itself.
_SMALL = 128 << 10
#: Requests above the usual size vary, so each gets one spare byte for this many, which lets later requests reuse it.
_BYTES_PER_SPARE = 16
#: An allocation that is larger than needed by more than this factor is not reused.
_MOST_EXCESS = 1.25
_HUGE_PAGE = 2 << 20


def map_pages(size: int) -> Array:
    """Allocate whole pages.

    JAX takes those without a copy, and they go back to the system as soon as they are dropped.
    """
    # Linux gives a mapping nothing but huge pages only if its size is a multiple of theirs.
    spare = -size % _HUGE_PAGE
    pages = mmap.mmap(-1, size + (spare if spare * _BYTES_PER_SPARE <= size else 0), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def touch_pages(memory: Array) -> Array:
    """Write to every page of the memory, so that the system provides the pages now and not on first use."""
    memory[:: mmap.PAGESIZE] = 0
    return memory


class MemoryPool:
    """Hands out memory of about a ``usual`` size. An allocation returns to the pool when no view of it is left."""

    def __init__(self, usual: int, most_idle_bytes: int, allocate: Allocator = map_pages) -> None:
        self._usual = usual
        self._allocate = allocate
        # The idle memory is bounded, because a caller that has collected many batches gives them all back at once.
        self._idle: deque[Array] = deque(maxlen=most_idle_bytes // max(usual, _SMALL) + 2)

    def footprint(self, size: int) -> int:
        """How many bytes ``take(size)`` really occupies."""
        if size < _SMALL:
            return size
        return self._usual if size <= self._usual else size + size // _BYTES_PER_SPARE

    def take(self, size: int) -> Array:
        if size < _SMALL:
            return np.empty(size, np.uint8)
        memory = self._reused(size)
        if memory is None:
            memory = self._allocate(self.footprint(size))
        # Through a memoryview, so that NumPy makes `owner`, not `memory`, the base of every view.
        owner = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(owner, self._idle.append, memory).atexit = False
        return owner

    def preallocate(self) -> None:
        """Add one allocation of the usual size to the pool, with its pages in place."""
        if self._usual >= _SMALL:
            self._idle.append(touch_pages(self._allocate(self._usual)))

    def _reused(self, size: int) -> Array | None:
        """An idle allocation that fits, or None.

        Unfit ones are freed on the way, up to the size that will replace them.
        """
        footprint = self.footprint(size)
        dropped = 0
        with suppress(IndexError):
            while dropped < footprint:
                memory = self._idle.pop()
                if size <= len(memory) <= _MOST_EXCESS * footprint:
                    return memory
                dropped += len(memory)
        return None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
