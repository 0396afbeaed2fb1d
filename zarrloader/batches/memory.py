"""Memory for batches, reused once the caller has let go of it.

Fresh memory has to be zeroed by the operating system, which costs about as much as filling it.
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

#: Gives so many bytes as a uint8 array.
Allocator = Callable[[int], Array]

#: Below this size, the allocator reuses memory by itself.
_SMALL = 128 << 10
#: Allocations above the usual size differ, so each gets one spare byte for so many.
_BYTES_PER_SPARE = 16
#: An allocation that is larger than needed by more than this factor is not reused.
_MOST_EXCESS = 1.25
_HUGE_PAGE = 2 << 20


def map_pages(size: int) -> Array:
    """Whole pages, which JAX takes without a copy, and which go back to the system as soon as they are dropped."""
    # Linux gives a mapping nothing but huge pages only if its size is a multiple of theirs.
    spare = -size % _HUGE_PAGE
    pages = mmap.mmap(-1, size + (spare if spare * _BYTES_PER_SPARE <= size else 0), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def touch_pages(memory: Array) -> Array:
    """The same memory, with its pages in place."""
    memory[:: mmap.PAGESIZE] = 0
    return memory


class MemoryPool:
    """Hands out memory of about a ``usual`` size. It comes back when no view of it is left."""

    def __init__(self, usual: int, most_idle_bytes: int, allocate: Allocator = map_pages) -> None:
        self._usual = usual
        self._allocate = allocate
        # A caller that has collected many batches gives them all back at once.
        self._idle: deque[Array] = deque(maxlen=most_idle_bytes // max(usual, _SMALL) + 2)

    def footprint(self, size: int) -> int:
        """What ``take(size)`` sets aside."""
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
        """Have one more usual allocation ready, with its pages in place."""
        if self._usual >= _SMALL:
            self._idle.append(touch_pages(self._allocate(self._usual)))

    def _reused(self, size: int) -> Array | None:
        """What does not fit is dropped, as much as will be allocated in its place."""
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
