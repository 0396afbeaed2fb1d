"""Finds the chunks of an HDF5 dataset, and decodes the common ones without h5py.

h5py holds a global lock while it decodes. So chunks that are plain, deflated, or shuffled and deflated, are decoded
here, where threads can work side by side.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from zarrloader.arrays import Array, Box, DType, as_bytes
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.handles import open_root
from zarrloader.sources.hdf5_signature import SIGNATURE

#: The index of a chunk's first value.
Corner = tuple[int, ...]
#: The offset and size of each chunk in the file.
ChunkTable = dict[Corner, tuple[int, int]]
#: Returns a chunk's filter mask and its stored bytes. Bit n of the mask is set if filter n was not applied to the
#: chunk.
Fetch = Callable[[Corner], tuple[int, Any]]

_DEFLATE = h5py.h5z.FILTER_DEFLATE
_SHUFFLE = h5py.h5z.FILTER_SHUFFLE
_DECODED_HERE = ((), (_DEFLATE,), (_SHUFFLE, _DEFLATE))
#: A table of chunks is kept with its file's header, so it is made only for up to this many chunks.
_MOST_LISTED = 64


class Chunking(NamedTuple):
    """The shape of a dataset's chunks, and what is needed to decode them here."""

    shape: tuple[int, ...]
    #: HDF5's filter codes, in the order in which they were applied. None if only HDF5 can decode the chunks.
    filters: tuple[int, ...] | None = None
    #: Where each chunk lies. If this is set, the dataset is read without h5py.
    table: ChunkTable | None = None


def read_chunking(file: OpenSource, dataset: Any, settings: Any, shape: tuple[int, ...], raw: bool) -> Chunking:
    """Describe a dataset's chunks. ``raw`` says that NumPy can use the decoded bytes as they are."""
    chunk_shape = settings.get_chunk()
    filters = tuple(settings.get_filter(number)[0] for number in range(settings.get_nfilters()))
    if not raw or filters not in _DECODED_HERE:
        return Chunking(chunk_shape)
    chunking = Chunking(chunk_shape, filters)
    return chunking._replace(table=_list_chunks(file, dataset, shape, chunking))


def chunk_grid(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many chunks lie along each axis."""
    return tuple(-(-length // step) for length, step in zip(shape, chunk_shape))


def read_stored_chunk(dataset: Any, corner: tuple[int, ...]) -> tuple[int, bytes]:
    """The mask of the filters that a chunk skipped, and its bytes as they lie in the file."""
    # Unlike h5py's other calls, this one does not take the lock that keeps two threads out of HDF5.
    with h5py.h5d.phil:
        return dataset.read_direct_chunk(corner)


def lists_chunks_rightly(dataset: Any) -> bool:
    """Whether ``chunk_iter`` can be trusted.

    Older HDF5 libraries lack it, and 1.14 gives wrong corners if the only unlimited axis is not the first.
    """
    limits = dataset.get_space().get_simple_extent_dims(True)
    unlimited = [axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED]
    return hasattr(dataset, "chunk_iter") and (len(unlimited) != 1 or unlimited == [0])


def missing_filter(dataset: Any, settings: Any) -> str | None:
    """The name of a filter that the chunks need and that is not installed, or None."""
    for number in range(settings.get_nfilters()):
        code, _, _, name = settings.get_filter(number)
        if code in (_DEFLATE, _SHUFFLE) or h5py.h5z.filter_avail(code) or not dataset.get_num_chunks():
            continue
        writer_lacked_it_too = dataset.get_chunk_info(0).filter_mask & 1 << number
        if not writer_lacked_it_too:
            return f"{code} ({name.decode('utf-8', 'replace')})" if name else str(code)
    return None


def _list_chunks(file: OpenSource, dataset: Any, shape: tuple[int, ...], chunking: Chunking) -> ChunkTable | None:
    """List where the chunks lie. The result is None if they are many, or if any is unwritten or skipped a filter."""
    if math.prod(chunk_grid(shape, chunking.shape)) > _MOST_LISTED or not lists_chunks_rightly(dataset):
        return None
    chunks: list[Any] = []
    dataset.chunk_iter(chunks.append)
    corners = itertools.product(*(range(0, length, step) for length, step in zip(shape, chunking.shape)))
    if sorted(chunk.chunk_offset for chunk in chunks) != list(corners) or any(chunk.filter_mask for chunk in chunks):
        return None
    unfiltered_size = math.prod(chunking.shape) * dataset.get_type().get_size()
    if chunking.filters and any(chunk.size == unfiltered_size for chunk in chunks):
        return None  # the chunk may be unfiltered; see ChunkDecoder._decode
    base = _address_base(file, dataset, chunks[0])
    return {chunk.chunk_offset: (base + chunk.byte_offset, chunk.size) for chunk in chunks}


#: HDF5 releases differ on whether a chunk's address counts the user block at the start of a file. The first file with a
#: user block shows what this release does.
_addresses_include_user_block: bool | None = None


def _address_base(file: OpenSource, dataset: Any, chunk: Any) -> int:
    """What to add to a chunk's address to find it in the file."""
    global _addresses_include_user_block
    has_user_block = file.bytes(0, len(SIGNATURE)) != SIGNATURE
    if not has_user_block:
        return 0
    if _addresses_include_user_block is None:
        _, expected = read_stored_chunk(dataset, chunk.chunk_offset)
        _addresses_include_user_block = expected == file.bytes(chunk.byte_offset, chunk.size)
    if _addresses_include_user_block:
        return 0
    return open_root(file).get_create_plist().get_userblock()


class ChunkDecoder:
    """Reads boxes of a dataset whose filters are at most shuffle and deflate."""

    def __init__(self, name: str, chunking: Chunking, stored: DType, fetch: Fetch) -> None:
        self._name = name
        self._shape = chunking.shape
        self._stored = stored
        self._fetch = fetch
        self._size = math.prod(chunking.shape) * stored.itemsize
        #: Each filter's bit in a chunk's mask, with the last to be applied first.
        self._filters = [(1 << number, code) for number, code in enumerate(chunking.filters or ())][::-1]

    def read(self, box: Box) -> Array:
        """Read a box that begins at the corner of a chunk."""
        starts = [range(part.start, part.stop, step) for part, step in zip(box, self._shape)]
        grid, corners = [len(along_axis) for along_axis in starts], list(itertools.product(*starts))
        if len(corners) == 1:
            data = self._decode(corners[0])
        else:
            # Each chunk is copied while it is in the processor's cache, and the next one takes its memory.
            data, size = np.empty(len(corners) * self._size, np.uint8).data, self._size
            for at, corner in zip(itertools.count(0, size), corners):
                data[at : at + size] = self._decode(corner)
        values = np.frombuffer(data, self._stored).reshape(*grid, *self._shape)
        # Put each axis of the grid before the same axis of a chunk, and merge the two.
        rank = len(grid)
        pairs = [(axis, rank + axis) for axis in range(rank)]
        values = values.transpose([axis for pair in pairs for axis in pair])
        values = values.reshape([count * step for count, step in zip(grid, self._shape)])
        # Chunks at the edge reach past the dataset.
        return values[tuple(slice(part.stop - part.start) for part in box)]

    def _decode(self, corner: Corner) -> Any:
        skipped, data = self._fetch(corner)
        if self._filters and not skipped and len(data) == self._size:
            # A writer may ask that chunks at the edge stay unfiltered, and then their masks do not say so.
            raise RuntimeError("only HDF5 knows whether this chunk is filtered")
        for bit, code in self._filters:
            if not skipped & bit:
                data = self._inflate(data) if code == _DEFLATE else self._unshuffle(data)
        return data

    def _inflate(self, data: Any) -> Any:
        try:
            return deflate.zlib_decompress(data, self._size)
        except deflate.DeflateError:
            raise ValueError(f"a chunk of {self._name} does not inflate") from None

    def _unshuffle(self, data: Any) -> Any:
        from numcodecs import Shuffle

        width = self._stored.itemsize
        return as_bytes(Shuffle(width).decode(data)) if width > 1 else data
