"""Reads a box of a large chunked array in C order and in bounded memory, whatever the shape of the chunks.

Sources, ``zl.write`` and exports use this to stream a row that is too large to hold. If the chunks do not lie in a
suitable order, the values are sorted through a temporary file.
"""

from __future__ import annotations

import math
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType, as_bytes, lengths_of, whole_box
from zarrloader.rows import streamed
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.storage.spill import Spill
from zarrloader.store.codecs import LZ4, decompress


class ChunkedArray(NamedTuple):
    """An array in a file, in a store or in another library's object. Its axes are in the order of its storage."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    dtype: DType
    #: Reads a box. It is asked only for boxes of whole chunks, and in C order.
    read: Callable[[Box], Array]
    #: Whether the caller sees the axes in the opposite order, as in Fortran.
    reverse: bool = False

    def transposed(self, order: Sequence[int]) -> ChunkedArray:
        def read(box: Box) -> Array:
            return self.read(tuple(box[axis] for axis in np.argsort(order))).transpose(order)

        shape, chunk = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.chunk))
        return self._replace(shape=shape, chunk=chunk, read=read)

    def parts(self, box: Box, most_bytes: int) -> Iterator[tuple[Box, Array]]:
        """Read a box in parts of at most ``most_bytes``. Each part comes with its position within the box.

        The box, the positions and the values all have the array's own order of axes.
        """
        outer = tuple(
            slice(part.start - part.start % step, min(length, part.stop + -part.stop % step))
            for part, step, length in zip(box, self.chunk, self.shape)
        )
        for chunks in cut_box(outer, self.chunk, most_bytes // self.dtype.itemsize):
            stop_if_abandoned()
            wanted = _overlap(chunks, box)
            yield _within(wanted, box), self.read(chunks)[_within(wanted, chunks)]

    def runs(self, box: Box, scratch: str | None = None) -> Iterator[Array]:
        """The values of a box as flat arrays. The box, and the C order of the values, go by the caller's order of axes.

        If a temporary file is needed, it is made in the folder ``scratch``.
        """
        for slab in self._slabs(box[::-1] if self.reverse else box, scratch):
            yield from streamed.runs_of(slab.T if self.reverse else slab)
            del slab  # frees the memory before the next slab is read

    def _slabs(self, box: Box, scratch: str | None) -> Iterator[Array]:
        shape, most_bytes = lengths_of(box), streamed.MOST_HELD_BYTES
        if not self.reverse and self._band_bytes(shape) <= most_bytes:
            yield from (values for _, values in self.parts(box, max(most_bytes // 4, self._band_bytes(shape))))
        elif math.prod(shape) * self.dtype.itemsize <= most_bytes:
            yield self.gathered(box)
        else:
            with tempfile.TemporaryFile(dir=scratch) as file:
                slabs = _SpilledSlabs(Spill(file, scratch), shape, self.dtype, self.reverse)
                for place, values in self.parts(box, most_bytes // 2):
                    slabs.add(place, values)
                del values
                yield from slabs

    def _band_bytes(self, shape: tuple[int, ...]) -> int:
        """The size of the smallest group of whole chunks whose values in a box of this shape are consecutive in C
        order.
        """
        axis = next((axis for axis, step in enumerate(self.chunk) if min(step, shape[axis]) > 1), len(shape) - 1)
        later = zip(shape[axis + 1 :], self.chunk[axis + 1 :], self.shape[axis + 1 :])
        # A box that does not begin at the edge of a chunk may reach into one more chunk.
        lengths = (min(length, (size + 2 * step - 2) // step * step) for size, step, length in later)
        return math.prod((*self.chunk[: axis + 1], *lengths)) * self.dtype.itemsize

    def gathered(self, box: Box) -> Array:
        out = np.empty(lengths_of(box), self.dtype)
        for place, values in self.parts(box, streamed.MOST_HELD_BYTES // 2):
            out[place] = values
        return out


def cut_box(box: Box, chunk: tuple[int, ...], most_values: int) -> Iterator[Box]:
    """Cut a box into parts of at most ``most_values``, but at least one chunk. Chunks count from the box's corner."""
    steps = _steps(lengths_of(box), chunk, most_values)
    for corner in product(*(range(part.start, part.stop, step) for part, step in zip(box, steps))):
        yield tuple(slice(start, min(part.stop, start + step)) for start, step, part in zip(corner, steps, box))


def _steps(shape: tuple[int, ...], chunk: tuple[int, ...], most_values: int) -> list[int]:
    """The shape of a part. It grows along the last axis first, since values are contiguous along that axis."""
    steps = [max(1, min(step, length)) for step, length in zip(chunk, shape)]
    for axis in reversed(range(len(steps))):
        steps[axis] = max(1, min(shape[axis], steps[axis] * max(1, most_values // math.prod(steps))))
    return steps


def _overlap(first: Box, second: Box) -> Box:
    return tuple(slice(max(one.start, other.start), min(one.stop, other.stop)) for one, other in zip(first, second))


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(part.start - around.start, part.stop - around.start) for part, around in zip(inner, outer))


class _SpilledSlabs:
    """Takes the parts of an array in any order, keeps them in a file, and gives them back in C or Fortran order."""

    def __init__(self, spill: Spill, shape: tuple[int, ...], dtype: DType, reverse: bool) -> None:
        self._spill, self._whole, self._dtype, self._order = spill, whole_box(shape), dtype, -1 if reverse else 1
        most_values = streamed.MOST_HELD_BYTES // dtype.itemsize
        self._steps = _steps(shape[:: self._order], (1,) * len(shape), most_values)[:: self._order]
        self._places: list[Box] = []
        #: For each slab, by its corner: three numbers for each of its pieces. They are the number of the part that the
        #: piece was cut from, and the piece's offset and size in the file.
        self._pieces: dict[tuple[int, ...], array[int]] = defaultdict(lambda: array("q"))

    def add(self, place: Box, values: Array) -> None:
        starts = (range(part.start - part.start % step, part.stop, step) for part, step in zip(place, self._steps))
        for corner in product(*starts):
            piece = values[_within(_overlap(self._slab(corner), place), place)]
            # Pieces are compressed, because a mask that is mostly zero would otherwise fill the disk.
            data = LZ4.encode(as_bytes(piece), self._dtype.itemsize)
            self._pieces[corner].extend([len(self._places), self._spill.put(data), len(data)])
        self._places.append(place)

    def _slab(self, corner: tuple[int, ...]) -> Box:
        return _overlap(tuple(slice(start, start + step) for start, step in zip(corner, self._steps)), self._whole)

    def __iter__(self) -> Iterator[Array]:
        return map(self._load, sorted(self._pieces, key=lambda corner: corner[:: self._order]))

    def _load(self, corner: tuple[int, ...]) -> Array:
        slab = self._slab(corner)
        out = np.empty(lengths_of(slab), self._dtype)
        for number, offset, size in np.reshape(self._pieces[corner], (-1, 3)).tolist():
            piece = out[_within(_overlap(slab, self._places[number]), slab)]
            piece[...] = np.frombuffer(decompress(self._spill.get(offset, size)), self._dtype).reshape(piece.shape)
        return out
