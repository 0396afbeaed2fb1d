"""The kinds of ``Data`` that formats use for dense arrays, and functions that read a whole array.

``Stored`` describes values that lie end to end in a file, and ``InMemory`` holds values that were read with the header.
``Derived`` arrays are computed from others, and ``Concatenated`` joins several.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from zarrloader.arrays import TEXT, Array, DType, offsets_of, spans
from zarrloader.rows import Ragged
from zarrloader.sources.boxes import BoxAccess, BoxReadable, contiguous_box_access
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import MOST_HEADER_BYTES, Access, Data, RaggedElements, RowReader, Variable, read_dense
from zarrloader.sources.transpose import FilledBox, rows_from_boxes
from zarrloader.sources.values import (
    as_field_dtype,
    as_field_values,
    byte_count,
    padded_width,
    reverse_sample_axes,
    why_unusable,
)

#: If reading some samples takes up to this many separate reads, that is faster than transposing the array through a
#: temporary file.
_MOST_STRIDES = 256


def read_whole(file: OpenSource, data: Data) -> Array:
    """Read a whole array into memory, with its axes in their own order."""
    if not math.prod(data.shape):
        return np.zeros(data.shape, data.dtype)
    if not data.shape:
        return read_dense(data.reader(file, 0), 0, 1).reshape(())
    axis = _cheapest_axis(data)
    rows = read_dense(data.reader(file, axis), 0, data.shape[axis])
    return np.moveaxis(rows, 0, axis) if axis else rows


def _cheapest_axis(data: Data) -> int:
    """The axis along which the array is fastest to read, which is the one that varies slowest in the file."""
    if isinstance(data, Stored) and data.fortran:
        return len(data.shape) - 1
    # On a disk several axes may count as equally cheap, so ask for the costs in a bucket.
    return min(range(len(data.shape)), key=lambda axis: data.access(axis, True))


def read_small(file: OpenSource, data: Data, what: str) -> Array:
    """Read a whole array that a header needs, unless it is too large. ``what`` names the array in the error."""
    if byte_count(data.shape, data.dtype) > MOST_HEADER_BYTES:
        raise file.unread(
            f"{what} is larger than the limit of {MOST_HEADER_BYTES >> 20} MB. Load the file with its own library, "
            "and give the arrays to zl.write"
        )
    return read_whole(file, data)


def feature_names(file: OpenSource, data: Data | str, count: int) -> tuple[str, ...] | None:
    """Read ``count`` names. The result is None if ``data`` is not a vector of that length."""
    if isinstance(data, str) or data.shape not in ((count,), (count, 1)):
        return None
    names = read_small(file, data, "the list of feature names").reshape(-1)
    return tuple(str(name) for name in names.tolist())


def feature_columns(file: OpenSource, columns: Iterable[tuple[str, Data | str]], count: int) -> dict[str, Array]:
    """Read the columns that have one number or text for each of ``count`` features, and leave out the others."""
    return {
        name: read_small(file, data, f"the column {name}").reshape(-1)
        for name, data in columns
        if isinstance(data, Data) and data.shape in ((count,), (count, 1)) and not why_unusable(data.dtype)
    }


class InMemory(Data):
    """An array whose values were read along with the header."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        values = np.moveaxis(np.atleast_1d(self.values), axis, 0)
        return lambda start, stop: values[start:stop]


class _RaggedInMemory(Data):
    def __init__(self, rows: Ragged) -> None:
        self._rows, self.shape, self.dtype = rows, (len(rows),), rows.dtype
        self.elements = RaggedElements((None,), len(rows.values) / len(rows))

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: self._rows[start:stop]


def in_memory(values: Array | Ragged) -> Data:
    return _RaggedInMemory(values) if isinstance(values, Ragged) else InMemory(values)


class _AxesInFile(NamedTuple):
    """An array's lengths in the file's order, divided into the sample axis and the slower and faster axes."""

    slower: tuple[int, ...]
    samples: int
    faster: tuple[int, ...]


class Stored(BoxReadable):
    """An array whose values lie end to end in a file, in C or Fortran order.

    This is the ``Data`` that most formats need. It reads the samples along any axis, within the memory budget.

    Parameters
    ----------
    extent : Extent
        The part of the file that holds the array. A plugin passes ``file.whole``.
    offset : int
        The position of the first value within the extent, in bytes.
    shape : tuple of int
        The shape of the whole array.
    stored : numpy.dtype
        The type of the values in the file, with its byte order. Fixed-width strings become text.
    fortran : bool, default False
        Whether the first axis varies fastest in the file.
    dtype : numpy.dtype, optional
        The type to convert the values to. The default is ``stored`` in the native byte order.
    """

    def __init__(
        self,
        extent: Extent,
        offset: int,
        shape: tuple[int, ...],
        stored: DType,
        fortran: bool = False,
        dtype: DType | None = None,
    ) -> None:
        self.extent = extent
        self.offset = offset
        self.shape = shape
        self.stored = stored
        self.fortran = fortran
        self.dtype = as_field_dtype(stored) if dtype is None else dtype

    @property
    def text_width(self) -> int:
        return padded_width(self.stored)

    @property
    def nbytes(self) -> int:
        """The size of the values in the file, after any decompression."""
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def is_bare(self) -> bool:
        """Whether the values are numbers or times that can be copied from the file without decoding or a checksum."""
        return self.extent.seekable and self.dtype.kind in "biufcmM" and self.nbytes > 0

    def from_bytes(self, raw: Array) -> Array:
        """Interpret each row of ``raw`` as the bytes of an array like this one, and stack the arrays."""
        values = raw.view(self.stored).reshape(len(raw), *(self.shape[::-1] if self.fortran else self.shape))
        return as_field_values(reverse_sample_axes(values) if self.fortran else values, self.dtype)

    def stored_fraction(self) -> float:
        compression = min(1.0, self.extent.stored / max(1, self.extent.size))
        if self.dtype == TEXT:
            return compression
        # A narrower stored type is compression too.
        return self.stored.itemsize / max(1, self.dtype.itemsize) * compression

    def boxes(self) -> BoxAccess:
        shape = self.shape[::-1] if self.fortran else self.shape
        return contiguous_box_access(self.extent, self.offset, shape, self.stored)._replace(reverse=self.fortran)

    def axes_in_file(self, axis: int) -> _AxesInFile:
        shape = self.shape or (1,)
        before, after = shape[:axis], shape[axis + 1 :]
        if self.fortran:
            return _AxesInFile(after[::-1], shape[axis], before[::-1])
        return _AxesInFile(before, shape[axis], after)

    def access(self, axis: int, remote: bool) -> Access:
        strides = math.prod(self.axes_in_file(axis).slower)
        most_strides = 1 if remote else _MOST_STRIDES
        if self.extent.seekable and strides <= most_strides:
            return Access.RANDOM
        return Access.STREAM if strides == 1 else Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        axes = self.axes_in_file(axis)
        strided = _StridedArray(file, self, axes)
        read_rows: Any = strided.read_strided
        if self.access(axis, file.remote) == Access.WHOLE:
            read_rows = rows_from_boxes(
                file, strided.filled_boxes, (strided.samples, strided.strides, strided.width), self.stored
            )

        def read(start: int, stop: int) -> Array:
            rows = read_rows(start, stop)
            rows = rows.reshape(len(rows), *axes.slower, *axes.faster)
            if self.fortran:
                rows = reverse_sample_axes(rows)
            return as_field_values(rows, self.dtype)

        return read


class _StridedArray:
    """Reads a ``Stored`` array whose samples may be scattered over the file.

    Whatever its shape, the array lies in the file as (strides, samples, width). ``strides`` is the product of the axes
    that vary slower than the sample axis, and ``width`` that of the faster ones. Both ways of reading return arrays of
    (samples, strides, width).
    """

    def __init__(self, file: OpenSource, data: Stored, axes: _AxesInFile) -> None:
        self.strides = math.prod(axes.slower)
        self.samples = axes.samples
        self.width = math.prod(axes.faster)
        self._file = file
        self._data = data
        self._width_bytes = self.width * data.stored.itemsize

    def _read_values(self, stride: int, sample: int, count: int) -> Array:
        """Read ``count`` times ``width`` consecutive values, from one sample of one stride on, as a flat array."""
        data = self._data
        start = data.offset + (stride * self.samples + sample) * self._width_bytes
        raw = self._file.read(data.extent, start, count * self._width_bytes)
        if not data.stored.itemsize:  # strings of no width
            return np.zeros(count * self.width, data.stored)
        return raw.view(data.stored)

    def read_strided(self, start: int, stop: int) -> Array:
        """Read some samples, with one read for each stride."""
        count = stop - start
        parts = [self._read_values(stride, start, count).reshape(count, self.width) for stride in range(self.strides)]
        return parts[0] if self.strides == 1 else np.stack(parts, axis=1)

    def filled_boxes(self) -> Iterator[FilledBox]:
        """Yield the whole array in the file's order.

        Each box is whole strides or a part of one, so it takes one read.
        """
        most_widths = max(1, self._file.budget // 2 // max(1, self._width_bytes))
        strides_per_box = max(1, most_widths // self.samples)
        for low, high in spans(0, self.strides, strides_per_box):
            for start, stop in spans(0, self.samples, most_widths):
                values = self._read_values(low, start, (high - low) * (stop - start))
                values = values.reshape(high - low, -1, self.width)
                yield (slice(start, stop), slice(low, high)), values.swapaxes(0, 1)


class Derived(Data):
    """An array that is computed, sample by sample, from the arrays in ``parts``. Subclasses implement ``combine``.

    Its shape is that of the first part, followed by the further axes in ``tail``.
    """

    def __init__(self, parts: Sequence[Data], dtype: DType, tail: tuple[int, ...] = ()) -> None:
        self.parts = parts
        self.dtype = dtype
        self.shape = (*parts[0].shape, *tail)

    def combine(self, *values: Array) -> Array:
        """Compute some samples from the same samples of each part."""
        raise NotImplementedError

    def _in_tail(self, axis: int) -> bool:
        """Whether only the result has this axis, so that the parts cannot be read along it."""
        return axis >= max(1, len(self.parts[0].shape))

    def stored_fraction(self) -> float:
        return self.parts[0].stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        if self._in_tail(axis):
            return Access.WHOLE
        return max(part.access(axis, remote) for part in self.parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if self._in_tail(axis):
            return InMemory(read_small(file, self, "an array inside a record")).reader(file, axis)
        readers = [shared_reader(file, part, axis) for part in self.parts]

        def read(start: int, stop: int) -> Array:
            values = [read_dense(reader, start, stop) for reader in readers]
            return self.combine(*values)

        return read


class MissingTexts(Derived):
    """An array of texts in which one text, such as "nan", is replaced by None."""

    def __init__(self, texts: Data, missing: str) -> None:
        super().__init__([texts], TEXT)
        self._missing = missing

    def combine(self, *values: Array) -> Array:
        texts = values[0].copy()
        texts[texts == self._missing] = None
        return texts


def shared_reader(file: OpenSource, data: Data, axis: int) -> RowReader:
    """The one reader of an array in this file.

    It keeps its last result, so fields cut from the array decode it once.
    """
    return file.shared((data, axis), lambda: _CachingReader(data.reader(file, axis)))


class _CachingReader:
    def __init__(self, inner: RowReader) -> None:
        self._inner = inner
        self._start = self._stop = 0
        self._held: Any = None

    def __call__(self, start: int, stop: int) -> Any:
        if not self._start <= start < self._stop:
            self._held = None  # freed before the next answer is allocated
            self._held = self._inner(start, stop)
            self._start, self._stop = start, start + len(self._held)
        return self._held[start - self._start : stop - self._start]


class RecordMember(Derived):
    """One member of an array of records, or several members of one type along a new last axis."""

    def __init__(self, records: Data, names: str | list[str]) -> None:
        if isinstance(names, str):
            member = records.dtype[names]
            tail = member.shape
        else:
            member = records.dtype[names[0]]
            tail = (len(names),)
        super().__init__([records], as_field_dtype(member.base), tail)
        self.names = names

    @property
    def text_width(self) -> int:
        return self.parts[0].dtype.itemsize if self.dtype == TEXT else 0

    def combine(self, *values: Array) -> Array:
        picked = values[0][self.names]
        if not isinstance(self.names, str):
            picked = structured_to_unstructured(picked)
        return as_field_values(picked, self.dtype)


def members(records: Data, prefix: str = "") -> Iterator[tuple[str, Data]]:
    """Yield the name and the data of each member of an array of records. Nested members are named ``outer.inner``."""
    for name in records.dtype.names or ():
        member = RecordMember(records, name)
        if member.dtype.names:
            yield from members(member, f"{prefix}{name}.")
        else:
            yield prefix + name, member


def variables_of(name: str, data: Data, field: str | None = None, bare: bool = False) -> list[Variable]:
    """Make one variable of an array, or one for each member if the array holds records.

    A member's variable is named ``name.member``, or with ``bare`` just ``member``.
    """
    if not data.dtype.names:
        return [Variable(name, data, field=field)]
    prefix = "" if bare else f"{name}."
    return [Variable(prefix + member, part, field=member) for member, part in members(data)]


class Complex(Derived):
    """Complex numbers whose real and imaginary parts are stored apart."""

    def __init__(self, real: Data, imaginary: Data) -> None:
        super().__init__([real, imaginary], np.result_type(real.dtype, np.complex64))

    def combine(self, *values: Array) -> Array:
        out = np.empty(values[0].shape, self.dtype)
        out.real, out.imag = values
        return out


class Concatenated(Data):
    """Several arrays joined along their first axis. With ``stacked``, each array is one index of a new first axis."""

    def __init__(self, parts: Sequence[Data], stacked: bool) -> None:
        self.parts = parts
        self.stacked = stacked
        self.dtype = parts[0].dtype
        if stacked:
            lengths, sample_shape = [1] * len(parts), parts[0].shape
        else:
            lengths, sample_shape = [part.shape[0] for part in parts], parts[0].shape[1:]
        self.offsets = offsets_of(lengths)
        self.shape = (int(self.offsets[-1]), *sample_shape)

    def access(self, axis: int, remote: bool) -> Access:
        if axis:
            return Access.WHOLE
        return max(part.access(0, remote) for part in self.parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis:
            return InMemory(read_small(file, self, "a joined array that is read across")).reader(file, axis)
        current: dict[int, RowReader] = {}  # the reader of the latest part only

        def read(start: int, stop: int) -> Any:
            if self.stacked:
                return np.stack([read_whole(file, part) for part in self.parts[start:stop]])
            number = int(np.searchsorted(self.offsets, start, side="right")) - 1
            if number not in current:
                current.clear()
                current[number] = self.parts[number].reader(file, 0)
            first, end = self.offsets[number : number + 2].tolist()
            return current[number](start - first, min(stop, end) - first)

        return read
