"""The parts that a plan's rows are made of. A ``RowSegment`` is the consecutive rows that one group of variables gives.

It has a ``FieldExtract`` for each field that is read from an array, and constants for fields such as the folder's
class.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType
from zarrloader.casting import Cast
from zarrloader.ingestion.plan.expressions import WHOLE, NumpyIndex
from zarrloader.ingestion.recipe import Axis
from zarrloader.rows import Csr, Ragged, Streamed
from zarrloader.rows.streamed import held_bytes, is_large
from zarrloader.sources.dense import read_whole, shared_reader
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Access, Data, RowReader, SampleValues, read_dense
from zarrloader.sources.values import byte_count

#: The name of the axis along which variables are stacked.
CHANNEL = "channel"
#: The memory for one stored value of a sparse array: a float64 and its index.
_SPARSE_ENTRY_BYTES = 12
_EXACT = Cast(advice=" exactly, which the channels share. Give it a field of its own with --field.")


class FieldExtract(NamedTuple):
    """Where a field's values lie in one source: an array, its sample axis, and an index that is
    applied to each sample.
    """

    data: Data
    axis: Axis
    pick: NumpyIndex = ()
    #: The file that holds the array, if that is not the segment's own source.
    partner: Source | None = None

    def access(self, remote: bool) -> Access:
        return Access.RANDOM if self.axis is None else self.data.access(self.axis, remote)

    @property
    def arrays(self) -> list[FieldExtract]:
        """This extract, followed by those of its channels if it stacks several."""
        return [self, *(part.extract for part in self.data.parts)] if isinstance(self.data, StackedChannels) else [self]

    def row_bytes(self) -> float:
        """Estimate the memory that one sample takes while it is read."""
        data = self.data
        dense = byte_count((data.value_count,), data.dtype) + math.prod(data.shape) * data.text_width
        if self.axis is None:
            return dense
        size = dense if data.nonzeros is None else data.nonzeros * _SPARSE_ENTRY_BYTES
        return 1 + size / max(1, data.shape[self.axis])

    @property
    def is_streamed(self) -> bool:
        """Whether a sample is so large that it is passed on in pieces, and never held whole.

        If streaming would decode the array several times, a sample must be that many times larger.
        """
        if not is_large(size := self.row_bytes()):
            return False
        is_box = all(isinstance(each, int) or getattr(each, "step", 0) in (None, 1) for each in self.pick)
        passes = self.data.decodes_per_value(self.axis) if is_box else None
        return passes is not None and is_large(size / max(1, passes))

    def held_bytes(self) -> float:
        return held_bytes(self.row_bytes()) if self.is_streamed else self.row_bytes()

    def streamed(self, file: OpenSource, row: int) -> Streamed:
        """Return one large sample as an object that reads its values in pieces, on demand."""
        pick: list[Any] = list(self.pick) or [WHOLE] * (len(self.data.shape) - (self.axis is not None))
        if self.axis is not None:
            pick.insert(self.axis, row)
        # Each axis of the array gets a range, or a single index if the sample does not have that axis.
        chosen = [range(length)[index] for length, index in zip(self.data.shape, pick)]

        def read_box(box: Box) -> Iterator[Array]:
            parts = iter(box)
            ranges = (range(each, each + 1) if isinstance(each, int) else each[next(parts)] for each in chosen)
            with file.kept_open() as opened, opened.reporting_damage():
                yield from self.data.read_runs(opened, tuple(slice(each.start, each.stop) for each in ranges))

        shape = tuple(len(each) for each in chosen if isinstance(each, range))
        return Streamed.of_boxes(shape, self.data.dtype, read_box)

    def values(self, rows: int) -> int:
        """Estimate how many values the extract gives to a segment of so many rows."""
        return self.data.value_count * (rows if self.axis is None else 1)

    def reader(self, file: OpenSource) -> RowReader:
        """Return a function that reads a range of rows. An array without a sample axis is repeated for every row."""
        if self.axis is None and self.data.elements:
            only = self.data.reader(file, 0)(0, 1)
            return lambda start, stop: only if stop - start == 1 else only[np.zeros(stop - start, np.int64)]
        if self.axis is None:
            whole = file.shared((self.data, None), lambda: read_whole(file, self.data))
            return _repeating(picked_dense(whole[None], self.pick))
        read = shared_reader(file, self.data, self.axis)
        if not self.pick:
            return read
        return lambda start, stop: _picked(read(start, stop), self.pick)


class StackedChannels(Data):
    """Several variables seen as one array of rows x channels x grid. It can be read only along its rows."""

    class StackedPart(NamedTuple):
        """One channel."""

        name: str
        #: The channel's values. Its ``partner`` is set if they lie in another file than the first channel's.
        extract: FieldExtract
        #: The shape of one of the channel's samples.
        shape: tuple[int, ...]
        #: How to transpose such a sample, so that its axes are in the first channel's order.
        order: tuple[int, ...]
        units: str

    def __init__(self, parts: Sequence[StackedPart], rows: int, dtype: DType) -> None:
        self.parts, self.dtype = parts, dtype
        self.shape = (rows, len(parts), *parts[0].shape)
        self.units = [part.units for part in parts]

    @property
    def holds_lock(self) -> bool:
        return any(part.extract.data.holds_lock for part in self.parts)

    def stored_fraction(self) -> float:
        in_files = sum(part.extract.data.stored_fraction() * part.extract.data.dtype.itemsize for part in self.parts)
        return in_files / (len(self.parts) * self.dtype.itemsize)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if axis else max(part.extract.access(remote) for part in self.parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == 0
        files = [_opened(part.extract.partner, file) for part in self.parts]
        readers = []
        for part, own in zip(self.parts, files):
            with own.reporting_damage():
                readers.append(part.extract.reader(own))

        def read(start: int, stop: int) -> Array:
            out = np.empty((stop - start, *self.shape[1:]), self.dtype)
            for number, (part, own, reader) in enumerate(zip(self.parts, files, readers)):
                with own.reporting_damage():
                    values = read_dense(reader, start, stop).reshape(stop - start, *part.shape)
                values = _EXACT.apply(values, self.dtype, f"{own.source.url}: in {part.name}")
                out[:, number] = values.transpose(0, *(1 + each for each in part.order))
            return out

        return read


def _opened(partner: Source | None, file: OpenSource) -> OpenSource:
    if partner is None:
        return file
    return file.shared(("channels", partner.url), lambda: file.cleanup.enter_context(closing(file.open_other(partner))))


def _repeating(row: Array) -> RowReader:
    def read(start: int, stop: int) -> Array:
        return row if stop - start == 1 else np.broadcast_to(row, (stop - start, *row.shape[1:]))

    return read


def _picked(samples: SampleValues, pick: NumpyIndex) -> SampleValues:
    if isinstance(samples, Csr):
        return samples.columns(np.atleast_1d(np.arange(samples.width)[pick[0]]))
    assert not isinstance(samples, Ragged)
    return picked_dense(samples, pick)


def picked_dense(samples: Array, pick: NumpyIndex) -> Array:
    """Apply an index to each of the samples, which run along the first axis."""
    # One axis at a time, because NumPy would pair up two lists.
    for axis in reversed(range(len(pick))):
        samples = samples[(WHOLE,) * (axis + 1) + (pick[axis],)]
    return samples


@dataclass(slots=True, eq=False)
class SegmentConstants(Mapping[str, Any]):
    """The fields that have one value for all the rows of a segment.

    The values are looked up in arrays that all segments share, since a dict for each would take five times the memory.
    It is pickled as a dict, so that a task carries only its own values.
    """

    own: Mapping[str, Any]
    of_sources: Mapping[str, Array]
    source: int
    of_groups: Mapping[str, Array]
    group: int

    def __getitem__(self, name: str) -> Any:
        if name in self.of_groups:
            return self.of_groups[name][self.group]
        return self.of_sources[name][self.source] if name in self.of_sources else self.own[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self.own, **self.of_sources, **self.of_groups})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class RowSegment(NamedTuple):
    """The consecutive rows that come from one group of variables."""

    source: Source
    rows: int
    extracts: Mapping[str, FieldExtract]
    #: The fields that have one value for all the rows. A field that is neither here nor in ``extracts`` is missing.
    constants: Mapping[str, Any]
    #: The ``source_row`` of the first row.
    first_row: int = 0

    def source_of(self, field: str) -> Source:
        extract = self.extracts.get(field)
        return extract.partner if extract and extract.partner else self.source

    @property
    def sources(self) -> list[Source]:
        """The segment's own source, and then each other file that it reads."""
        arrays = (each for extract in self.extracts.values() for each in extract.arrays)
        partners = {each.partner.name: each.partner for each in arrays if each.partner}
        partners.pop(self.source.name, None)
        return [self.source, *partners.values()]
