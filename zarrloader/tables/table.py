"""Defines ``TableFile``, which every table format's reader returns, and the options and errors that readers share."""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from zarrloader.arrays import DType
from zarrloader.errors import SourceError

if TYPE_CHECKING:
    from zarrloader.sources.file import OpenSource

MOST_COLUMNS = 100_000
#: The most lines that ``--header`` or ``--footer`` may skip.
MOST_HEADER_LINES = 1000
#: The choices that a store records about its first tables, such as their decimal mark, so that appended tables are read
#: alike.
RecordedChoices = dict[str, str]


class TableOptions(NamedTuple):
    """The options of an ingest that affect how a table is surveyed."""

    encoding: str | None = None
    #: Whether the types may be taken from a large table's first rows. Every value is still checked when it is read, and
    #: one that does not fit raises ``NeedsFullSurvey``.
    quick_survey: bool = False
    #: How many lines of a text table come before its first row, and after its last. With None, the reader finds out.
    header: int | None = None
    footer: int | None = None
    #: The texts that ``--missing`` declares to be missing values.
    missing: tuple[str, ...] = ()
    #: The columns that have a ``--dtype``. A word in such a column is no reason to stop.
    with_dtype: frozenset[str] = frozenset()
    #: Whether NA is missing in delimited text even in quotes or among codes.
    na_is_missing: bool = False
    refuses_subtotals: bool = True


@dataclass(frozen=True)
class RequestedTypes:
    """What the options, and the store that is appended to, require of the tables' columns."""

    #: The columns and matrices that ``--field`` names.
    named: frozenset[str] = frozenset()
    #: The columns that stay text, and those that become numbers whatever else they hold.
    texts: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    #: For each column that the store has already, the type of its field.
    stored: Mapping[str, DType] = field(default_factory=dict)
    #: The columns that must be ragged, or bytes, even if these tables alone would not make them so.
    ragged: frozenset[str] = frozenset()
    #: The ``--dtype`` of each column that has one.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    #: The columns and matrices for which the store has a field of single values.
    scalars: frozenset[str] = frozenset()
    #: The value of ``--decimal``.
    decimal: str | None = None


class SuggestedOptions(NamedTuple):
    """Options that would settle what is unclear about a table, for the error to suggest."""

    #: When they are the right ones, such as "If it is a row".
    condition: str
    header: int | None = None
    footer: int | None = None
    missing: tuple[str, ...] = ()
    #: The columns to keep as text, and those to take as numbers.
    texts: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    decimal: str | None = None
    #: Whether those columns are a data table's, and not a label table's.
    are_columns_of_data: bool = False

    @property
    def dtypes(self) -> dict[str, str]:
        columns = {"text": self.texts, "float64": self.numbers, "category": self.categories}
        return {name: dtype for dtype, names in columns.items() for name in names}

    def arguments(self) -> list[str]:
        words = [] if self.header is None else ["--header", str(self.header or "none")]
        words += [] if self.footer is None else ["--footer", str(self.footer)]
        words += [word for text in self.missing for word in ("--missing", text)]
        words += ["--decimal", self.decimal] if self.decimal else []
        return words + [word for name, dtype in self.dtypes.items() for word in ("--dtype", f"{name}={dtype}")]


class UnclearTable(SourceError):
    """A healthy table could be read in several ways. ``ways`` has the options for each, with the likeliest first."""

    def __init__(self, cause: str, ways: Sequence[SuggestedOptions]) -> None:
        super().__init__(cause, ways)
        self.cause, self.ways = cause, ways

    def __str__(self) -> str:
        return " ".join([self.cause, *(f"{way.condition}, pass {shlex.join(way.arguments())}." for way in self.ways)])


class NeedsFullSurvey(SourceError):
    """A value does not fit the type that a quick survey gave its column. Ingest starts again and surveys all rows."""


class TableRows(NamedTuple):
    """The rows from ``start`` to ``stop`` of some columns. Each column is an array or a ``Ragged``."""

    start: int
    stop: int
    columns: Mapping[str, Any]


class TableFile(ABC):
    """One surveyed table file. It holds no open handle, so it can be pickled and sent to workers."""

    rows: int
    #: The survey of each column, in the file's order: a ``CellSurvey`` for delimited text, and otherwise an
    #: ``ArrowSurvey``.
    columns: dict[str, Any]
    #: Whether the surveys cover all the rows.
    is_fully_surveyed: bool = True
    #: The columns that hold a data frame's index.
    indexes: tuple[str, ...] = ()
    #: The delimiter of delimited text, or None for any other format.
    delimiter: str | None = None
    #: Whether the columns have names of their own.
    has_header: bool = True
    #: In a table without a header, the first or last column if it looks like classes.
    class_columns: tuple[str, ...] = ()
    #: For ``--header`` and ``--footer``: a description of a skipped line that looks like a row, or None if the skipped
    #: lines do not.
    skipped_by_option: Mapping[str, str | None] = MappingProxyType({})
    #: For some columns, a number such as -999 that probably stands for a missing value.
    sentinels: Mapping[str, str] = MappingProxyType({})
    notices: list[str]

    @abstractmethod
    def nearest_start(self, row: int) -> int:
        """The last row at or before this one at which reading can begin."""

    @abstractmethod
    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        """Yield the wanted columns a few MB at a time, from ``row`` or an earlier row to the table's end.

        ``wanted`` has the ``CellFormat`` or the ``ArrowSurvey`` of each column to read.
        """
