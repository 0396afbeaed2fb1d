"""Memory for batches, reused once the caller has let go of it.

A fresh large allocation is a fresh mapping, and the kernel's page faults cost more than the gather.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np

from zarrloader.arrays import Array, DType

#: Below this size, the allocator reuses memory by itself.
_SMALL = 128 << 10
#: About as many as can be ready at once. More would only hold memory.
_MOST_KEPT = 16
#: Groups differ a little in size, so each allocation gets one spare byte for so many.
_BYTES_PER_SPARE = 8
_ALIGNMENT = 64  # JAX takes an aligned array without a copy


def aligned(size: int) -> Array:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size]


class Recycler:
    """Hands out arrays of similar sizes. An array's memory comes back when no view of it is left."""

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = aligned(size + size // _BYTES_PER_SPARE)
        # Through a memoryview, so that NumPy makes `owner`, not `memory`, the base of every view.
        owner = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(owner, self._free.append, memory).atexit = False
        return owner.view(dtype).reshape(shape)
