"""What every format gives: named variables whose values are read later, perhaps in another process."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple

from zarrloader.arrays import Array, Box, DType, Shape, spans
from zarrloader.errors import UsageError
from zarrloader.media import Content
from zarrloader.rows import Csr, Ragged, as_rows, concatenate
from zarrloader.rows.streamed import is_large, run_values
from zarrloader.sources.attributes import Attributes
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.file import OpenSource, Source

if TYPE_CHECKING:
    from zarrloader.tables.table import TableFile

#: How much of a file a format is shown to recognise it: enough for HDF5's signature after a 4 KB user block.
HEAD_BYTES = 4096 + 8

#: Limits on what a header may describe. Past them a file is refused before anything is allocated.
MOST_AXES = 31
MOST_DEPTH = 32
MOST_VARIABLES = 100_000
MOST_ELEMENTS = 5_000_000
MOST_HEADER_BYTES = 256 << 20
MOST_SAMPLE_BYTES = 1 << 30
MOST_STREAMED_BYTES = 1 << 40

#: Consecutive samples of a variable, along the first axis.
SampleValues = Array | Csr | Ragged
#: Gives the samples from ``start``, sample-major: at least one, and none from ``stop`` on.
#: Callers move forward, and do not write to what they get.
RowReader = Callable[[int, int], SampleValues]
#: main: the format's own matrix. column: always comes along. extra: taken by default where every
#: file has it. hidden: taken only when asked for by name.
Role = Literal["plain", "main", "column", "extra", "hidden"]


class Access(IntEnum):
    """What it costs to start reading in the middle of a variable."""

    RANDOM = 0  # nothing
    STREAM = 1  # decoding all that comes before
    WHOLE = 2  # decoding everything


class RaggedElements(NamedTuple):
    """Describes the elements of an array that are arrays themselves, of different sizes."""

    shape: Shape
    #: An estimate of the values in each.
    mean_values: float
    content: Content | None = None


class Data(ABC):
    """An array in a file. Holds no open handle, so it can be pickled.

    A subclass sets ``shape`` and ``dtype``, and implements ``access`` and ``reader``.
    """

    #: With the axes in the order in which the file's author saw them.
    shape: tuple[int, ...]
    #: In native byte order; ``object`` for text.
    dtype: DType
    #: How many values a sparse matrix stores. Its reader gives ``Csr`` rows.
    nonzeros: int | None = None
    #: Where this is set, ``dtype`` is that of the elements' values, and the reader gives ``Ragged`` rows.
    elements: RaggedElements | None = None

    @property
    def value_count(self) -> int:
        return math.ceil(math.prod(self.shape) * (self.elements.mean_values if self.elements else 1))

    @property
    def holds_lock(self) -> bool:
        """Whether reading it holds a lock, so that only processes can read side by side."""
        return False

    @property
    def text_width(self) -> int:
        """The bytes of each text in the file, where all are padded to one length."""
        return 0

    @property
    def is_forward_only(self) -> bool:
        """Whether ``read_runs`` decodes all that lies before a box."""
        return False

    @abstractmethod
    def access(self, axis: int, remote: bool) -> Access:
        """What it costs to start in the middle of ``axis``. ``remote`` says that the file is in a bucket."""

    @abstractmethod
    def reader(self, file: OpenSource, axis: int) -> RowReader:
        """A function of ``start`` and ``stop`` that gives samples along ``axis``, with that axis first.

        It gives the samples from ``start`` on: at least one, and none from ``stop`` on.
        """

    def decodes_per_value(self, axis: int | None) -> int | None:
        """How often ``read_runs`` decodes each value if it is given every sample in turn, or None if it has no way."""
        is_dense = self.dtype.kind in "biufcmM" and self.nonzeros is None and self.elements is None
        if axis is not None or not is_dense or not self.shape or self.access(0, False) is Access.WHOLE:
            return None
        return None if is_large(math.prod(self.shape[1:]) * self.dtype.itemsize) else 1

    def read_runs(self, file: OpenSource, box: Box) -> Iterator[Array]:
        """The values of a box in C order, a few MB at a time."""
        read, step = self.reader(file, 0), max(1, run_values() // math.prod(self.shape[1:]))
        for start, stop in spans(box[0].start, box[0].stop, step):
            yield read_dense(read, start, stop)[(slice(None), *box[1:])]

    def nearest_start(self, row: int) -> int:
        """Where its access is ``STREAM``: the nearest sample up to this one at which decoding can begin."""
        return 0

    def stored_fraction(self) -> float:
        """Its size in the file, as a share of its size in memory."""
        return 1.0


def read_dense(reader: RowReader, start: int, stop: int) -> Array:
    """Exactly the samples from ``start`` to ``stop``, of which there is at least one."""
    parts = []
    while start < stop:
        parts.append(as_rows(reader(start, stop)))
        start += len(parts[-1])
    return concatenate(parts).to_dense()


class ExternalArray(NamedTuple):
    """An array of another file from which a variable takes values."""

    file: Source
    #: Empty where the file is raw bytes.
    path: str

    @property
    def url(self) -> str:
        return self.file.url

    @property
    def stamp(self) -> str:
        """Changes whenever that file does."""
        return f"{self.file.size} {self.file.stamp}"


class Unwritten(NamedTuple):
    """What a file lacks of a variable, and gives a fill value for."""

    #: Such as "4 of its 12 chunks".
    how_much: str
    fill: str
    #: Set where it looks as if its writer stopped early: how many of its rows were written.
    rows: int | None


@dataclass(frozen=True, slots=True)
class Variable:
    """A named array of a file, with what the format knows about it."""

    name: str
    data: Data
    role: Role = "plain"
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
    #: One for each axis, where the file names them. ``axis`` is then only a default.
    dimensions: tuple[Dimension, ...] = ()
    #: Whether it holds the positions along a dimension, as ``lat`` does.
    is_coordinate: bool = False
    #: What its numbers stand for, where that is not themselves.
    encoding: CfEncoding | None = None
    parts: tuple[ExternalArray, ...] = ()
    unwritten: Unwritten | None = None
    #: Whether it is a grid at the one time that its file has, so that none of its axes runs over samples.
    is_time_step: bool = False
    #: Its name within its group, if it is a further coordinate, as ``station_name`` is of ``station``.
    auxiliary: str | None = None
    #: In place of ``dimensions``, where HDF5 gives only labels, or scales for only some axes. Guessing ignores them.
    #: An axis without either has an empty name.
    labelled: tuple[Dimension, ...] = ()
    #: Its name in a file that has attributes. ``name`` may be replaced by a field's.
    path: str = ""
    #: Reads the columns that describe its features, by their names. They stay in the file, since they are long.
    feature_columns: Callable[[OpenSource], dict[str, Array]] | None = None

    @property
    def named_axes(self) -> tuple[Dimension, ...]:
        return self.dimensions or self.labelled


class Skipped(NamedTuple):
    """Something in the file that cannot be a field."""

    name: str
    reason: str
    #: Set where it is a list of this many samples that cannot be stacked.
    samples: int = 0
    #: Its shape and about its size in bytes, where the header tells. They say how much would be left out.
    shape: tuple[int, ...] | None = None
    nbytes: int = 0
    #: Whether it is probably inputs or labels, so that only naming other fields goes on without it.
    needed: bool = False


@dataclass(frozen=True, slots=True)
class Contents:
    """What a file's header says that it holds."""

    #: As ``inspect`` shows it, such as ``npz`` or ``mat-v7.3``.
    format: str
    variables: list[Variable] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    #: Whether MATLAB's conventions hold: every array has at least two axes, and samples may lie along any.
    matlab: bool = False
    #: Set for a table, whose variables are made once all the tables have been seen.
    table: TableFile | None = None
    #: Where it is set, every file of the same size that begins with these bytes has the same contents.
    header: bytes = b""
    #: By each variable's ``path``. An ``Inventory`` takes them over, so that files can still share their contents.
    attributes: Mapping[str, Attributes] = field(default_factory=dict)

    @classmethod
    def from_found(cls, format: str, found: Iterable[Variable | Skipped], matlab: bool = False) -> Contents:
        """From variables and skipped things as they come."""
        variables, skipped = [], []
        for item in found:
            if isinstance(item, Variable):
                variables.append(item)
            else:
                skipped.append(item)
        return cls(format, variables, skipped, matlab=matlab)


@dataclass(frozen=True)
class Format:
    """A kind of input file.

    Parameters
    ----------
    name : str
        What messages call it.
    extensions : tuple of str
        The endings, in lower case and with their dot, by which its files are found in a folder.
    recognises : callable
        Says whether a file is of this format, from its first 4,104 bytes or as many as it has.
    read_header : callable
        Describes an ``OpenSource`` as ``Contents``, and leaves the values in the file.
    """

    name: str
    extensions: tuple[str, ...]
    recognises: Callable[[bytes], bool]
    read_header: Callable[[OpenSource], Contents]

    def __post_init__(self) -> None:
        if not isinstance(self.extensions, tuple) or not all(map(_is_extension, self.extensions)):
            raise UsageError(
                f"The format {self.name} has the extensions {self.extensions!r}. "
                "Give a tuple of endings in lower case, each with its dot, such as ('.npy',)"
            )


def _is_extension(text: object) -> bool:
    return isinstance(text, str) and len(text) > 1 and text.startswith(".") and text == text.lower()
