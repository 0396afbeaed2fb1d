"""HDF5 datasets as ``Data``, for all the formats that are built on HDF5.

h5py holds a global lock and costs tens of microseconds a call, so it is asked where the values
lie, and they are then read and inflated outside it wherever their layout allows.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import deflate
import h5py
import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and other filters)
import numpy as np

from zarrloader.arrays import Array, DType, spans
from zarrloader.sources.dense import Inline, Stored
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import HDF5_SIGNATURE, MOST_AXES, Access, Data, RowReader
from zarrloader.sources.transpose import Tile, banded, even_bands, from_tiles
from zarrloader.sources.values import byte_count, plain, plain_dtype

#: A path, then for a MATLAB cell the index of a reference in that dataset, and so on.
Place = tuple[str | int, ...]

_INLINE_BYTES = 256
_LISTED_CHUNKS = 64
_BAND_BYTES = 4 << 20
#: A band of chunks larger than this is not worth reading for the few rows that start a task.
_RANDOM_BAND_BYTES = 32 << 20
#: No filter shrinks data further; a larger dataset was declared and never written.
_MOST_RATIO = 20_000
_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE

_ACCESS = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
_ACCESS.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
_ACCESS.set_file_locking(False, True)


def open_root(file: OpenSource) -> Any:
    """The low-level id of the file, opened once."""

    def make() -> Any:
        if file.path is None:
            root = file.cleanup.enter_context(h5py.File(file.file_object(), "r")).id
        else:
            try:
                root = h5py.h5f.open(os.fsencode(file.path), h5py.h5f.ACC_RDONLY, _ACCESS)
                file.cleanup.callback(root.close)
            except OSError:  # HDF5 refuses a file that this process has open with other settings
                root = file.cleanup.enter_context(h5py.File(file.file_object(), "r")).id
        return root

    return file.shared(("hdf5", file.path), make)


def attribute(owner: Any, name: bytes) -> Any:
    """A small attribute of a low-level object, with text decoded; None if it has none."""
    if not h5py.h5a.exists(owner, name):
        return None
    handle = h5py.h5a.open(owner, name)
    shape = handle.shape
    if shape is None or math.prod(shape) > 1 << 20:
        return None
    values = np.empty(shape, handle.dtype)
    handle.read(values)
    if values.dtype.kind in "SO" and not h5py.check_ref_dtype(values.dtype):
        values = plain(values, np.dtype(object))
    return values.item() if values.size == 1 else values


def describe(
    file: OpenSource, dataset: Any, place: Place, reverse: bool = False, dtype: DType | None = None
) -> Data | str:
    """A low-level dataset as ``Data``, or the reason why it cannot be. ``reverse`` gives MATLAB's axes."""
    shape, kind, settings = dataset.shape, dataset.get_type(), dataset.get_create_plist()
    layout = settings.get_layout()
    if layout == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise file.damaged(f"{place[0]} keeps its values in other files, which are never followed. Ingest those")
    if shape is None or len(shape) > MOST_AXES:
        return "it is empty"
    try:
        stored = kind.dtype
    except (TypeError, ValueError):
        return "NumPy has no type for it"
    if stored.shape or not all(_is_value(stored[name].base) for name in stored.names or ()) or not _is_value(stored):
        return "it holds references or values of varying length"
    size, held = byte_count(shape, stored), dataset.get_storage_size()
    if size > max(256 << 20, _MOST_RATIO * min(held, file.size)):
        raise file.damaged(f"{place[0]} claims {size:,} bytes, far more than the {held:,} that the file holds for it")
    dtype = plain_dtype(stored) if dtype is None else dtype
    if size <= _INLINE_BYTES or layout == h5py.h5d.COMPACT:
        values = np.asarray(h5py.Dataset(dataset)[...])
        return Inline(
            (values if dtype.names else plain(values, dtype)).transpose(None if reverse else range(len(shape)))
        )
    raw = stored.kind in "biufc" and _is_standard(kind, stored)
    if raw and layout == h5py.h5d.CONTIGUOUS and held == size:
        offset = dataset.get_offset()
        file.bytes(offset + size, 0)  # raises if the file ends sooner
        return Stored(file.whole, offset, shape[::-1] if reverse else shape, stored, reverse, dtype)
    data = Dataset(place, shape, stored, dtype, reverse, held / size)
    if layout == h5py.h5d.CHUNKED:
        data.chunks = settings.get_chunk()
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        if raw and filters in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE]):
            data.filters = filters
            count = math.prod(-(-length // step) for length, step in zip(shape, data.chunks))
            if count <= _LISTED_CHUNKS and hasattr(dataset, "chunk_iter"):
                listed: list[Any] = []
                dataset.chunk_iter(listed.append)
                if len(listed) == count and not any(chunk.filter_mask for chunk in listed):
                    base = _chunk_base(file, dataset, listed[0])
                    data.table = {c.chunk_offset: (base + c.byte_offset, c.size) for c in listed}
    return data


def _is_value(dtype: DType) -> bool:
    return dtype.kind != "O" or h5py.check_string_dtype(dtype) is not None


_standard: dict[DType, Any] = {}


def _is_standard(kind: Any, stored: DType) -> bool:
    """Whether the bytes in the file are exactly NumPy's, without odd precision or padding."""
    if stored not in _standard:
        _standard[stored] = h5py.h5t.py_create(stored, logical=True)
    return kind.equal(_standard[stored])


_counts_user_block: list[bool] = []


def _chunk_base(file: OpenSource, dataset: Any, chunk: Any) -> int:
    """What to add to a chunk's address. HDF5 releases differ on whether it includes the user block."""
    if file.bytes(0, 8) == HDF5_SIGNATURE or _counts_user_block == [True]:
        return 0
    if not _counts_user_block:
        same = dataset.read_direct_chunk(chunk.chunk_offset)[1] == file.bytes(chunk.byte_offset, chunk.size)
        _counts_user_block[:] = [same]
    return 0 if _counts_user_block[0] else open_root(file).get_create_plist().get_userblock()


class Dataset(Data):
    """A dataset that is chunked, or whose bytes only HDF5 can interpret."""

    chunks: tuple[int, ...] | None = None
    #: Set when the chunks can be decoded here, and then, if they are few, where each lies.
    filters: list[int] | None = None
    table: dict[tuple[int, ...], tuple[int, int]] | None = None

    def __init__(
        self, place: Place, extent: tuple[int, ...], stored: DType, dtype: DType, reverse: bool, ratio: float
    ) -> None:
        self.place, self.extent, self.stored, self.dtype = place, extent, stored, dtype
        self.reverse, self.ratio = reverse, ratio
        self.shape = extent[::-1] if reverse else extent

    @property
    def serial(self) -> bool:
        return self.table is None

    def share(self) -> float:
        return min(1.0, self.ratio)

    def _band(self, axis: int) -> tuple[int, int, int]:
        """The axis as HDF5 counts it, and the rows and bytes of the thinnest slab that wastes no decoding."""
        axis = len(self.shape) - 1 - axis if self.reverse else axis
        rows = min(self.chunks[axis], self.extent[axis]) if self.chunks else self.extent[axis] if axis else 1
        return axis, rows, rows * byte_count(self.extent, self.stored) // self.extent[axis]

    def access(self, axis: int, remote: bool) -> Access:
        if not self.shape:
            return Access.RANDOM
        axis, _, size = self._band(axis)
        return Access.WHOLE if size > _RANDOM_BAND_BYTES or (remote and axis) else Access.RANDOM

    def _open(self, file: OpenSource) -> Any:
        found = root = file.shared(("group", file.path), lambda: h5py.Group(h5py.h5g.open(open_root(file), b"/")))
        for step in self.place:
            found = found[step] if isinstance(step, str) else root[found[np.unravel_index(step, found.shape)]]
        return found

    def _box_reader(self, file: OpenSource) -> Callable[[tuple[slice, ...]], Array]:
        """Reads a box whose corner is a chunk's."""
        if self.table is not None:
            table = self.table
            return lambda box: self._assemble(box, lambda corner: (0, file.bytes(*table[corner])))
        dataset = self._open(file)

        def read(box: tuple[slice, ...]) -> Array:
            # A chunk that was never written, or that is damaged, is left to HDF5 to fill or to refuse.
            with suppress(RuntimeError, OSError):
                if self.filters is not None:
                    return self._assemble(box, dataset.id.read_direct_chunk)
            return dataset[box]

        return read

    def _assemble(self, box: tuple[slice, ...], fetch: Callable[[tuple[int, ...]], tuple[int, Any]]) -> Array:
        chunks, filters, width = self.chunks or (), self.filters or [], self.stored.itemsize
        corners = [range(part.start, part.stop, step) for part, step in zip(box, chunks)]
        size, parts = math.prod(chunks) * width, []
        for corner in itertools.product(*corners):
            skipped, data = fetch(corner)
            if filters and not skipped >> (len(filters) - 1) & 1:
                try:
                    data = deflate.zlib_decompress(data, size)
                except deflate.DeflateError:
                    raise ValueError(f"a chunk of {self.place[0]} does not inflate") from None
            if len(filters) == 2 and not skipped & 1:
                data = _unshuffled(data, width)
            parts.append(data)
        grid, axes = [len(corner) for corner in corners], range(len(chunks))
        values = np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), self.stored).reshape(*grid, *chunks)
        values = values.transpose([i for axis in axes for i in (axis, axis + len(chunks))])
        values = values.reshape([count * step for count, step in zip(grid, chunks)])
        return values[tuple(slice(part.stop - part.start) for part in box)]

    def _tiles(self, read: Callable[[tuple[slice, ...]], Array], axis: int, budget: int) -> Iterator[Tile]:
        steps = list(self.chunks or [1] * len(self.extent))
        for number in reversed(range(len(steps))):
            times = max(1, budget // byte_count(tuple(steps), self.stored))
            steps[number] = min(self.extent[number], steps[number] * times)
        for corners in itertools.product(*(spans(0, length, step) for length, step in zip(self.extent, steps))):
            box = tuple(slice(*pair) for pair in corners)
            yield (box[axis], *box[:axis], *box[axis + 1 :]), np.moveaxis(read(box), axis, 0)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if not self.shape:
            value = np.asarray(self._open(file)[...])
            return Inline(value if self.dtype.names else plain(value, self.dtype)).reader(file, 0)
        axis, step, size = self._band(axis)
        if axis and file.size > file.budget // 4:
            file.download()
        read, count = self._box_reader(file), self.extent[axis]

        def band(start: int, stop: int) -> Array:
            box = tuple(slice(start, stop) if i == axis else slice(0, n) for i, n in enumerate(self.extent))
            return np.moveaxis(read(box), axis, 0) if axis else read(box)

        inner: Any
        if size > max(file.budget, _RANDOM_BAND_BYTES) and byte_count(self.chunks or (1,), self.stored) < size:
            shape = (count, *self.extent[:axis], *self.extent[axis + 1 :])
            inner = from_tiles(file, lambda: self._tiles(read, axis, file.budget // 3), shape, self.stored)
        else:
            inner = banded(band, even_bands(step * max(1, min(_BAND_BYTES, file.budget) // size), count))

        def rows(start: int, stop: int) -> Array:
            values = inner(start, stop)
            if self.reverse:
                values = values.transpose(0, *range(values.ndim - 1, 0, -1))
            return values if self.dtype.names else plain(values, self.dtype)

        return rows


def _unshuffled(data: bytes, width: int) -> Any:
    from numcodecs import Shuffle

    return Shuffle(width).decode(data) if width > 1 else data
