"""The types in which every format describes a file.

A file is read in two steps. First a ``Format`` reads only the header, and returns ``Contents``: a list of ``Variable``
objects, whose ``Data`` says where the values lie. Later, perhaps in another process, ``Data.reader`` reads the values.
``zarrloader.formats`` exports the names that plugins may use.
"""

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

#: A format is recognised from this many first bytes, which is enough for HDF5's signature after a 4 KB user block.
HEAD_BYTES = 4096 + 8

#: Limits on what a header may describe. A file that is past one of them is refused before anything is allocated.
MOST_AXES = 31
MOST_DEPTH = 32
MOST_VARIABLES = 100_000
MOST_ELEMENTS = 5_000_000
MOST_HEADER_BYTES = 256 << 20
MOST_SAMPLE_BYTES = 1 << 30
MOST_STREAMED_BYTES = 1 << 40

#: The values of consecutive samples of a variable. The first axis runs over the samples.
SampleValues = Array | Csr | Ragged
#: Takes ``start`` and ``stop``, and returns the samples from ``start`` on. It may return fewer than were asked for, but
#: at least one. Callers ask for rising ranges, and do not write to the result.
RowReader = Callable[[int, int], SampleValues]
#: Says when ingest takes a variable that no ``--field`` names. "main" is the format's own matrix, a "column" is always
#: taken with it, an "extra" is taken if every file has it, and a "hidden" variable is never taken. For a "plain"
#: variable the format has no opinion, and ingest guesses.
Role = Literal["plain", "main", "column", "extra", "hidden"]


class Access(IntEnum):
    """What it costs to start reading in the middle of an array.

    ``Data.access`` returns one of these. Ingest uses the answer to decide whether several workers can share a file.

    Attributes
    ----------
    RANDOM
        Reading can start at any sample, at no extra cost.
    STREAM
        All earlier samples must be decoded first.
    WHOLE
        The whole array must be decoded to get any sample.
    """

    RANDOM = 0
    STREAM = 1
    WHOLE = 2


class RaggedElements(NamedTuple):
    """Describes an array whose elements are themselves arrays of different sizes, or the bytes of files."""

    #: The shape of one element, with None for each axis whose length varies.
    shape: Shape
    #: An estimate of the number of values in one element.
    mean_values: float
    #: How the elements are decoded, if they are the bytes of images, sounds or other files.
    content: Content | None = None


class Data(ABC):
    """Describes one array of a file, and makes the function that reads it.

    Use ``Stored`` for values that lie end to end. For values that need decoding, write a subclass that sets ``shape``
    and ``dtype``, and implements ``access`` and ``reader``. The object is pickled and sent to worker processes, so it
    must not hold an open file.

    Attributes
    ----------
    shape : tuple of int
        The shape of the whole array, with the axes in the order in which the file's author saw them.
    dtype : numpy.dtype
        The type of the values that the reader returns. It has the native byte order, and is ``object`` for text.
    """

    shape: tuple[int, ...]
    dtype: DType
    #: For a sparse matrix, the number of stored values. The reader then returns ``Csr`` rows.
    nonzeros: int | None = None
    #: Set for an array of arrays. ``dtype`` is then the type of the inner values, and the reader returns ``Ragged``
    #: rows.
    elements: RaggedElements | None = None

    @property
    def value_count(self) -> int:
        return math.ceil(math.prod(self.shape) * (self.elements.mean_values if self.elements else 1))

    @property
    def holds_lock(self) -> bool:
        """Whether reading holds a global lock, as h5py does.

        Ingest then needs processes, because threads would wait.
        """
        return False

    @property
    def text_width(self) -> int:
        """The number of bytes to which the file pads each text, or 0 if it does not pad them."""
        return 0

    @property
    def is_forward_only(self) -> bool:
        """Whether ``read_runs`` has to decode all the values that lie before the box that it is asked for."""
        return False

    @abstractmethod
    def access(self, axis: int, remote: bool) -> Access:
        """Say what it costs to start reading in the middle of an axis.

        Parameters
        ----------
        axis : int
            The axis that runs over the samples.
        remote : bool
            Whether the file is in a bucket, where each separate read costs a request.

        Returns
        -------
        Access
        """

    @abstractmethod
    def reader(self, file: OpenSource, axis: int) -> RowReader:
        """Make the function that reads this array's samples.

        Parameters
        ----------
        file : OpenSource
            The open file. It stays open for as long as the function is used.
        axis : int
            The axis that runs over the samples.

        Returns
        -------
        callable
            ``read(start, stop)`` returns an array of the samples from ``start`` on, with ``axis`` moved to the front.
            It may return fewer than ``stop - start`` samples, but must return at least one.
        """

    def decodes_per_value(self, axis: int | None) -> int | None:
        """How often ``read_runs`` decodes each value if it is asked for every sample along ``axis`` in turn.

        Without an axis, the whole array is one sample. The result is None if the array cannot be read in parts.
        """
        is_dense = self.dtype.kind in "biufcmM" and self.nonzeros is None and self.elements is None
        if axis is not None or not is_dense or not self.shape or self.access(0, False) is Access.WHOLE:
            return None
        return None if is_large(math.prod(self.shape[1:]) * self.dtype.itemsize) else 1

    def read_runs(self, file: OpenSource, box: Box) -> Iterator[Array]:
        """Yield the values of a box in C order, a few MB at a time. This is how a very large sample is read."""
        read, step = self.reader(file, 0), max(1, run_values() // math.prod(self.shape[1:]))
        for start, stop in spans(box[0].start, box[0].stop, step):
            yield read_dense(read, start, stop)[(slice(None), *box[1:])]

    def nearest_start(self, row: int) -> int:
        """For ``Access.STREAM``: the last sample at or before ``row`` at which decoding can begin."""
        return 0

    def stored_fraction(self) -> float:
        """The array's size in the file divided by its size in memory. Ingest estimates the store's size from this."""
        return 1.0


def read_dense(reader: RowReader, start: int, stop: int) -> Array:
    """Call a reader until it has given all the samples from ``start`` to ``stop``. The range must not be empty."""
    parts = []
    while start < stop:
        parts.append(as_rows(reader(start, stop)))
        start += len(parts[-1])
    return concatenate(parts).to_dense()


class ExternalArray(NamedTuple):
    """An array in another file from which a variable takes values, as through an HDF5 link."""

    file: Source
    #: The array's path within that file. It is empty if the file holds only raw bytes.
    path: str

    @property
    def url(self) -> str:
        return self.file.url

    @property
    def stamp(self) -> str:
        """A text that changes whenever the other file changes."""
        return f"{self.file.size} {self.file.stamp}"


class Unwritten(NamedTuple):
    """Describes the part of a variable that was never written, and that reads as a fill value."""

    #: A description for messages, such as "4 of its 12 chunks".
    how_much: str
    fill: str
    #: The number of rows that were written, if it looks as if the writer stopped early. Otherwise None.
    rows: int | None


@dataclass(frozen=True, slots=True)
class Variable:
    """A named array of a file, which can become a field.

    Pass ``field``, ``axis`` and ``features`` by keyword. The other attributes are for the built-in formats.

    Parameters
    ----------
    name : str
        The name that ``inspect`` shows and that ``--field`` takes.
    data : Data
        The array's shape and type, and the way to read it.
    field : str, optional
        The default name of the field. Without it, the last part of ``name`` is used.
    axis : int, optional
        The axis that runs over the samples, if the format fixes it. Without it, ingest guesses the axis.
    features : tuple of str, optional
        For a matrix of samples by features, the name of each feature.
    """

    name: str
    data: Data
    role: Role = "plain"
    field: str | None = None
    axis: int | None = None
    #: How many leading axes index a MATLAB cell or struct array.
    cell_axes: int = 0
    features: tuple[str, ...] | None = None
    #: For text: the categories that the file declares, in its order.
    categories: tuple[str, ...] | None = None
    #: Whether the file declares the values to be the samples' names, such as cell barcodes, and not classes.
    identifier: bool = False
    #: A notice that is printed if the variable is taken.
    note: str | None = None
    #: The name and coordinates of each axis, if the file names them all. ``axis`` is then only a default.
    dimensions: tuple[Dimension, ...] = ()
    #: Whether the variable holds the positions along a dimension, as ``lat`` does.
    is_coordinate: bool = False
    #: The attributes that turn the stored numbers into values, such as a scale or time units.
    encoding: CfEncoding | None = None
    #: The arrays of other files that hold some of its values.
    parts: tuple[ExternalArray, ...] = ()
    unwritten: Unwritten | None = None
    #: Whether the variable is a grid in a file that has a single time, so that no axis of it runs over samples.
    is_time_step: bool = False
    #: For an auxiliary coordinate, as ``station_name`` is along ``station``: its name without its group's path.
    auxiliary: str | None = None
    #: Takes the place of ``dimensions`` if the file only labels the axes, or names only some of them. An axis without a
    #: name has an empty one. The store keeps these names, but guessing ignores them.
    labelled: tuple[Dimension, ...] = ()
    #: The variable's key in ``Contents.attributes``. It stays the same when ``name`` is replaced by a field's name.
    path: str = ""
    #: A function that reads the columns which describe the features, such as gene ids. The columns are too long to keep
    #: with every file's header.
    feature_columns: Callable[[OpenSource], dict[str, Array]] | None = None

    @property
    def named_axes(self) -> tuple[Dimension, ...]:
        return self.dimensions or self.labelled


class Skipped(NamedTuple):
    """Something in a file that cannot become a field, with the reason. Ingest reports it, or stops for it."""

    name: str
    reason: str
    #: If it is a list of samples that cannot be stacked: their number.
    samples: int = 0
    #: Its shape and approximate size, if the header gives them. They show how much data would be left out.
    shape: tuple[int, ...] | None = None
    nbytes: int = 0
    #: Whether it probably holds inputs or labels. Ingest then stops, unless ``--field`` chooses other variables.
    needed: bool = False


@dataclass(frozen=True, slots=True)
class Contents:
    """What a file holds, according to its header. ``Format.read_header`` returns this.

    Pass ``notices`` by keyword. The other attributes are for the built-in formats.

    Parameters
    ----------
    format : str
        The short name that ``inspect`` shows, such as ``"npz"``.
    variables : list of Variable
        The arrays in the file.
    notices : list of str, optional
        Sentences about the file that are printed for the user.
    """

    format: str
    variables: list[Variable] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    #: Whether MATLAB's conventions hold: every array has at least two axes, and samples may lie along any.
    matlab: bool = False
    #: Set for a table. Its ``variables`` stay empty until all tables have been seen, because they share their types.
    table: TableFile | None = None
    #: If this is not empty, any file of the same size that begins with these bytes has the same contents.
    header: bytes = b""
    #: The attributes of each variable, by its ``path``. Ingest moves them elsewhere, so that files which differ only in
    #: their attributes can share one ``Contents``.
    attributes: Mapping[str, Attributes] = field(default_factory=dict)

    @property
    def holds_cells(self) -> bool:
        """Whether the file has a matrix of cells by genes, as AnnData, loom and 10x files do."""
        return any(variable.feature_columns for variable in self.variables)

    @classmethod
    def from_found(cls, format: str, found: Iterable[Variable | Skipped], matlab: bool = False) -> Contents:
        """Sort a mixed sequence into the variables and the skipped items."""
        variables, skipped = [], []
        for item in found:
            if isinstance(item, Variable):
                variables.append(item)
            else:
                skipped.append(item)
        return cls(format, variables, skipped, matlab=matlab)


@dataclass(frozen=True)
class Format:
    """A kind of input file: how to recognise it, and how to read its header.

    A package adds a format by naming such an object in the entry point group ``zarrloader.formats``.

    Parameters
    ----------
    name : str
        What messages call the format.
    extensions : tuple of str
        The endings by which its files are found in a folder, in lower case and with their dots, such as ``(".grid",)``.
    recognises : callable
        ``recognises(head)`` says whether a file has this format. It gets the file's first 4,104 bytes, or all the bytes
        of a shorter file.
    read_header : callable
        ``read_header(file)`` gets an ``OpenSource`` and returns ``Contents``. It should not read the values.

    Raises
    ------
    UsageError
        If ``extensions`` is not a tuple of such endings.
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
