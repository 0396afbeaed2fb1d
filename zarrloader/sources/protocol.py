"""What every format gives: named variables whose values are read later, perhaps in another process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from zarrloader.arrays import Array, DType
from zarrloader.rows import Csr, as_rows, concatenate
from zarrloader.sources.file import OpenSource

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

#: Limits on what a header may describe. Past them a file is refused before anything is allocated.
MOST_AXES = 31
MOST_DEPTH = 32
MOST_VARIABLES = 100_000
MOST_ELEMENTS = 5_000_000
MOST_HEADER_BYTES = 256 << 20

#: Consecutive samples of a variable, along the first axis.
Samples = Array | Csr
#: Gives the samples from ``start``, sample-major: at least one, and none from ``stop`` on.
#: Callers move forward, and do not write to what they get.
RowReader = Callable[[int, int], Samples]


class Access(IntEnum):
    """What it costs to start reading in the middle of a variable."""

    RANDOM = 0  # nothing
    STREAM = 1  # decoding all that comes before
    WHOLE = 2  # decoding everything


class Data(ABC):
    """An array in a file. Holds no open handle, so it can be pickled."""

    #: With the axes in the order in which the file's author saw them.
    shape: tuple[int, ...]
    #: In native byte order; ``object`` for text.
    dtype: DType
    #: How many values a sparse matrix stores. Its reader gives ``Csr`` rows.
    nonzeros: int | None = None

    @property
    def serial(self) -> bool:
        """Whether reading it holds a lock, so that only processes can read side by side."""
        return False

    @abstractmethod
    def access(self, axis: int, remote: bool) -> Access: ...

    @abstractmethod
    def reader(self, file: OpenSource, axis: int) -> RowReader: ...

    def share(self) -> float:
        """Its size in the file, as a share of its size in memory."""
        return 1.0


def read_dense(reader: RowReader, start: int, stop: int) -> Array:
    """Exactly the samples from ``start`` to ``stop``, of which there is at least one."""
    parts = []
    while start < stop:
        parts.append(as_rows(reader(start, stop)))
        start += len(parts[-1])
    return concatenate(parts).to_dense()


@dataclass(frozen=True)
class Variable:
    name: str
    data: Data
    #: main: the format's own matrix. column: always comes along. extra: taken by default where every
    #: file has it. hidden: taken only when asked for by name.
    role: Literal["plain", "main", "column", "extra", "hidden"] = "plain"
    #: The default field name, where that is not the last part of ``name``.
    field: str | None = None
    #: The sample axis, where the format fixes it.
    axis: int | None = None
    #: How many leading axes index a MATLAB cell or struct array.
    cell_axes: int = 0
    features: tuple[str, ...] | None = None
    #: For text: the categories that the file declares, or whether it declares these as identifiers.
    categories: tuple[str, ...] | None = None
    identifier: bool = False
    #: Said when the variable is taken.
    note: str | None = None


class Skipped(NamedTuple):
    """Something in the file that cannot be a field."""

    name: str
    reason: str
    #: Set where it is a list of this many samples that cannot be stacked.
    samples: int = 0


@dataclass
class Contents:
    format: str
    variables: list[Variable] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def matlab(self) -> bool:
        return self.format.startswith("mat-")
