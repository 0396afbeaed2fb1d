"""``RowStream``, the interface through which a write gets its rows.

Rows travel in slabs, which are a few MB of consecutive rows of every field. To write rows from a new kind of origin,
subclass ``SeekableStream`` if they can be read in any order, and otherwise ``SequentialStream``.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from zarrloader.rows import Rows, Streamed, concatenate
from zarrloader.store.codecs import NONE, Codec
from zarrloader.store.layouts import Layout
from zarrloader.writing.specs import FieldSpec

#: The same consecutive rows of every field, by the field's name. A slab usually has a few MB.
Slab = dict[str, Rows]
#: A slab of this size stays in the processor's cache from when it is read until it is written.
SLAB_BYTES = 4 << 20
#: A slab takes at most this share of a task's memory, because converting and encoding it makes copies.
SLAB_SHARE = 1 / 16
#: The most rows in a slab that has text or ragged fields, whose sizes are not known until they have been read.
MOST_UNEVEN_ROWS = 1024
SAMPLING_MEMORY = 64 << 20


@dataclass(frozen=True)
class StoredField:
    """A field, and how it will be stored. A stream must give its rows in the container that ``layout.adopt`` gives."""

    spec: FieldSpec
    layout: Layout
    #: Whether the first pass writes the field's shards directly, with ``codec``. Other fields go to pieces first.
    direct: bool = False
    codec: Codec = NONE
    #: Estimates of a row's entries in the layout's first array, and of the stored size divided by the decoded size.
    entries_per_row: float = 0.0
    stored_share: float = 1.0
    #: The shape of a tile, if the field is dense and has tiles. A ragged field's tile is chosen in the assembly.
    tile: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_staged_flat(self) -> bool:
        """Whether the field's values go to pieces as flat arrays, because one entry may be too large to hold."""
        return bool(self.tile) or self.spec.is_ragged

    @property
    def row_bytes(self) -> float:
        return self.layout.row_bytes(self.entries_per_row)


@dataclass(frozen=True)
class Workload:
    """What it takes to read a stream. The number and the kind of workers are chosen from this."""

    #: Whether reading mostly waits for a network.
    remote: bool = False
    #: The memory of one row while it is read. That may be more than its fields take.
    row_bytes: float = 0
    #: The memory that the sources' headers take throughout the write.
    header_bytes: int = 0
    #: The estimated time for which reading holds a lock, such as h5py's or the GIL. Only processes can share that work.
    locked_seconds: float = 0


class Portion(Protocol):
    """Some consecutive rows of a stream that have not been read yet.

    A portion can be pickled and sent to a worker, and can be read any number of times.
    """

    def slabs(self) -> Generator[Slab, None, None]: ...


@dataclass(frozen=True)
class JoinedPortion:
    """Several portions, one after another."""

    portions: Sequence[Portion]

    def slabs(self) -> Generator[Slab, None, None]:
        for portion in self.portions:
            yield from portion.slabs()


class RowStream(ABC):
    """Rows in order. Every stream is either a ``SeekableStream`` or a ``SequentialStream``."""

    @abstractmethod
    def samples(self, fields: Sequence[StoredField], count: int) -> Iterable[Slab]:
        """Up to ``count`` consecutive rows from each of a few places. The same stream always gives the same ones."""


class SequentialStream(RowStream):
    """Rows that can be read only once, and whose number is known only at the end. The calling thread writes them."""

    @abstractmethod
    def slabs(self, fields: Sequence[StoredField]) -> Generator[Slab, None, None]: ...


class SeekableStream(RowStream):
    """A known number of rows, of which any range can be read. They are written in parallel, and can be resumed."""

    @property
    @abstractmethod
    def rows(self) -> int: ...

    @property
    @abstractmethod
    def workload(self) -> Workload: ...

    @property
    @abstractmethod
    def shuffle_barriers(self) -> list[int]:
        """The rows at which a shuffle begins anew, such as the first row of a second split. No row crosses one."""

    @abstractmethod
    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> Portion:
        """The rows from ``start`` to ``stop``, which must be readable within ``memory`` bytes.

        Temporary files go to the folder ``scratch``, or to the system's if that is None.
        """

    @abstractmethod
    def fingerprint(self, start: int, stop: int) -> str:
        """A digest that changes whenever these rows may have changed. A rerun reuses work only if it is the same."""

    def seek_cost(self, row: int) -> int:
        """How many rows a portion that starts at this row has to decode only to skip them, as in a compressed file."""
        return 0

    def samples(self, fields: Sequence[StoredField], count: int) -> Iterator[Slab]:
        """Rows from the start, the middle and the end."""
        for start in sorted({0, self.rows // 2, max(0, self.rows - count)}):
            portion = self.portion(fields, start, min(self.rows, start + count), SAMPLING_MEMORY, None)
            yield join_slabs(list(portion.slabs()))


def slab_rows(slab: Slab) -> int:
    return len(next(iter(slab.values())))


def is_streamed(slab: Slab) -> bool:
    return any(isinstance(rows, Streamed) for rows in slab.values())


def join_slabs(slabs: list[Slab]) -> Slab:
    """Join slabs into one. The given slabs are emptied, so that only one field at a time is in memory twice."""
    return {name: concatenate([slab.pop(name) for slab in slabs]) for name in list(slabs[0])}


class SlabCutter:
    """Cuts a series of slabs so that the caller can take an exact number of rows, such as those of one shard."""

    def __init__(self, slabs: Iterator[Slab]) -> None:
        self._slabs = slabs
        self._next: Slab | None = None

    def has_more(self) -> bool:
        if self._next is None:
            self._next = next(self._slabs, None)
        return self._next is not None

    def take(self, count: int) -> Iterator[Slab]:
        """Slabs with ``count`` rows in all, or with fewer if the stream ends."""
        while count and self.has_more():
            slab, self._next = self._next, None
            assert slab is not None
            if slab_rows(slab) > count:
                self._next = {name: rows[count:] for name, rows in slab.items()}
                slab = {name: rows[:count] for name, rows in slab.items()}
            count -= slab_rows(slab)
            yield slab

    def take_exactly(self, count: int) -> Iterator[Slab]:
        """Like ``take``, but raise if the stream ends early. Too few rows must never be written as if they were all."""
        for slab in self.take(count):
            count -= slab_rows(slab)
            yield slab
        if count:
            raise RuntimeError(f"A row stream ended {count:,} rows early.")
