"""Where a write gets its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from zarrloader.rows import Rows, Streamed, concatenate
from zarrloader.store.codecs import NONE, Codec
from zarrloader.store.layouts import Layout
from zarrloader.writing.specs import FieldSpec

#: The same few MB of consecutive rows of every field, by name.
Slab = dict[str, Rows]
#: Small enough to stay in the processor's cache from reading to writing.
SLAB_BYTES = 4 << 20
#: A slab takes at most this share of a task's memory, since it is copied as it is converted and encoded.
SLAB_SHARE = 1 / 16
#: How long texts and ragged rows are shows only as they are read, so a slab has no more of them than this.
MOST_UNEVEN_ROWS = 1024
SAMPLING_MEMORY = 64 << 20


@dataclass(frozen=True)
class StoredField:
    """A field with the way in which it will be stored. A stream gives its rows as ``layout.adopt`` does."""

    spec: FieldSpec
    layout: Layout
    #: Whether row tasks write its shards at once, with ``codec``. Other fields wait in pieces.
    direct: bool = False
    codec: Codec = NONE
    #: Estimates: a row's entries in the layout's first array, and the stored share of the decoded size.
    entries_per_row: float = 0.0
    stored_share: float = 1.0
    #: For a field of one shape that is cut into tiles. A ragged field's are chosen once all its shapes are known.
    tile: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_staged_flat(self) -> bool:
        """Whether its values wait in pieces as flat runs, because one entry may be too large to hold."""
        return bool(self.tile) or self.spec.is_ragged

    @property
    def row_bytes(self) -> float:
        return self.layout.row_bytes(self.entries_per_row)


@dataclass(frozen=True)
class Workload:
    """What reading a stream asks of the workers."""

    #: Whether it mostly waits for a network.
    remote: bool = False
    #: The memory of one row as it is read, which may be more than the fields take.
    row_bytes: float = 0
    #: What stays in memory to describe the sources.
    header_bytes: int = 0
    #: An estimate of the reading for which threads would take turns at a lock, so that only processes can share it.
    locked_seconds: float = 0


class Portion(Protocol):
    """The recipe for some consecutive rows. It can be pickled, and read any number of times."""

    def slabs(self) -> Generator[Slab, None, None]: ...


@dataclass(frozen=True)
class JoinedPortion:
    portions: Sequence[Portion]

    def slabs(self) -> Generator[Slab, None, None]:
        for portion in self.portions:
            yield from portion.slabs()


class RowStream(ABC):
    """Rows in order. A stream is either seekable or sequential."""

    @abstractmethod
    def samples(self, fields: Sequence[StoredField], count: int) -> Iterable[Slab]:
        """Up to ``count`` consecutive rows from each of a few places, always the same ones."""


class SequentialStream(RowStream):
    """Rows that come once, and whose number is known only at their end. They are written by the calling thread."""

    @abstractmethod
    def slabs(self, fields: Sequence[StoredField]) -> Generator[Slab, None, None]: ...


class SeekableStream(RowStream):
    """A known number of rows, counted from 0. They are written side by side, and a write can be resumed."""

    @property
    @abstractmethod
    def rows(self) -> int: ...

    @property
    @abstractmethod
    def workload(self) -> Workload: ...

    @property
    @abstractmethod
    def shuffle_barriers(self) -> list[int]:
        """Rows before which a shuffle stops and begins anew, such as the first row of a second split."""

    @abstractmethod
    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> Portion:
        """Reading it takes at most ``memory`` bytes. Temporary files go to ``scratch``, or the system's folder."""

    @abstractmethod
    def fingerprint(self, start: int, stop: int) -> str:
        """Changes whenever these rows may have."""

    def seek_cost(self, row: int) -> int:
        """How many rows are decoded in vain by a portion that starts at this one."""
        return 0

    def samples(self, fields: Sequence[StoredField], count: int) -> Iterator[Slab]:
        """From the start, the middle and the end."""
        for start in sorted({0, self.rows // 2, max(0, self.rows - count)}):
            portion = self.portion(fields, start, min(self.rows, start + count), SAMPLING_MEMORY, None)
            yield join_slabs(list(portion.slabs()))


def slab_rows(slab: Slab) -> int:
    return len(next(iter(slab.values())))


def is_streamed(slab: Slab) -> bool:
    return any(isinstance(rows, Streamed) for rows in slab.values())


def join_slabs(slabs: list[Slab]) -> Slab:
    """Empties the slabs as it goes, so that only one field at a time is in memory twice."""
    return {name: concatenate([slab.pop(name) for slab in slabs]) for name in list(slabs[0])}


class SlabCutter:
    """Hands out slabs so that they end where the caller's units do."""

    def __init__(self, slabs: Iterator[Slab]) -> None:
        self._slabs = slabs
        self._next: Slab | None = None

    def has_more(self) -> bool:
        if self._next is None:
            self._next = next(self._slabs, None)
        return self._next is not None

    def take(self, count: int) -> Iterator[Slab]:
        """Slabs of ``count`` rows in all, or of fewer at the stream's end."""
        while count and self.has_more():
            slab, self._next = self._next, None
            assert slab is not None
            if slab_rows(slab) > count:
                self._next = {name: rows[count:] for name, rows in slab.items()}
                slab = {name: rows[:count] for name, rows in slab.items()}
            count -= slab_rows(slab)
            yield slab

    def take_exactly(self, count: int) -> Iterator[Slab]:
        """The same for rows that a stream has promised. Too few must never be written as if they were all."""
        for slab in self.take(count):
            count -= slab_rows(slab)
            yield slab
        if count:
            raise RuntimeError(f"A row stream ended {count:,} rows early.")
