"""What every format of tables gives."""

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
#: Of a header, and of a footer.
MOST_HEADER_LINES = 1000
#: What a store records of its first tables, so that later ones are read alike: their decimal mark, for example.
RecordedChoices = dict[str, str]


class TableOptions(NamedTuple):
    encoding: str | None = None
    #: Whether types may be taken from a large table's first rows. Every value is checked when it is read.
    quick_survey: bool = False
    #: How many lines of a text table come before its first row and after its last. None where that is to be found.
    header: int | None = None
    footer: int | None = None
    #: Further spellings of a missing value.
    missing: tuple[str, ...] = ()
    #: The columns for which ``--dtype`` is given, so that a word in them needs no explanation.
    with_dtype: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RequestedTypes:
    """What the options, and the store that is appended to, ask of some tables' columns."""

    #: The columns and matrices that ``--field`` names.
    named: frozenset[str] = frozenset()
    #: The columns that keep their spelling, and those that are numbers whatever else they hold.
    texts: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    #: For a column, the type of its field in the store.
    stored: Mapping[str, DType] = field(default_factory=dict)
    #: The columns whose lists may differ in length, or whose strings are bytes, whatever these tables show.
    ragged: frozenset[str] = frozenset()


class SuggestedOptions(NamedTuple):
    """Options that settle what is unclear about a table."""

    #: Such as "If it is a row".
    condition: str
    header: int | None = None
    footer: int | None = None
    missing: tuple[str, ...] = ()
    #: The columns to keep as text, and those to take as numbers.
    texts: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()

    def arguments(self) -> list[str]:
        words = [] if self.header is None else ["--header", str(self.header or "none")]
        words += [] if self.footer is None else ["--footer", str(self.footer)]
        words += [word for text in self.missing for word in ("--missing", text)]
        types = [f"{name}=text" for name in self.texts] + [f"{name}=float64" for name in self.numbers]
        return words + [word for each in types for word in ("--dtype", each)]


class UnclearTable(SourceError):
    """A healthy table can be read in several ways. The likeliest of ``ways`` comes first."""

    def __init__(self, cause: str, ways: Sequence[SuggestedOptions]) -> None:
        super().__init__(cause, ways)
        self.cause, self.ways = cause, ways

    def __str__(self) -> str:
        return " ".join([self.cause, *(f"{way.condition}, pass {shlex.join(way.arguments())}." for way in self.ways)])


class NeedsFullSurvey(SourceError):
    """A value does not fit the type that the first rows gave its column, so all rows must be surveyed."""


class TableRows(NamedTuple):
    """Consecutive rows of some columns, each an array or ``Ragged``."""

    start: int
    stop: int
    columns: Mapping[str, Any]


class TableFile(ABC):
    """One file's. Holds no open handle, so it can be pickled."""

    rows: int
    #: What the values of each column have shown, in the file's order: ``Cells`` for text, and else ``Typed``.
    columns: dict[str, Any]
    #: Whether that is from all the rows.
    is_fully_surveyed: bool = True
    #: The columns that only number the rows, as a data frame's index does.
    indexes: tuple[str, ...] = ()
    #: What sets the cells apart, in delimited text.
    delimiter: str | None = None
    #: Without a header, columns are known only by their places. Those at either end may look like classes.
    has_header: bool = True
    class_columns: tuple[str, ...] = ()
    #: By option, for ``--header`` and ``--footer``: a line that it passes over and that looks like a row, if any does.
    skipped_by_option: Mapping[str, str | None] = MappingProxyType({})
    #: By column, a number that probably stands for a missing value.
    sentinels: Mapping[str, str] = MappingProxyType({})
    notices: list[str]

    @abstractmethod
    def nearest_start(self, row: int) -> int:
        """The nearest row up to this one at which reading can begin."""

    @abstractmethod
    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        """From a row or an earlier one. ``wanted`` has a ``Spelling`` or a ``Typed`` for each column to read."""
