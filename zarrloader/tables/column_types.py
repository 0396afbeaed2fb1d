"""Chooses the type of each column, from the surveys of all the tables that are read together.

It also makes the errors and notices about cells that could be meant in another way, such as 1,234 or 3/4/2021.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, DType
from zarrloader.tables import cell_formats
from zarrloader.tables.arrow_columns import ArrowSurvey
from zarrloader.tables.cell_formats import AS_INTEGERS, AS_NUMBERS, AS_TEXT, CellFormat
from zarrloader.tables.cells import MOST_EXAMPLES, NA, CellSurvey, CellTraits, PossibleTypes
from zarrloader.tables.table import RecordedChoices, RequestedTypes, SuggestedOptions, TableFile, UnclearTable
from zarrloader.text import listing, plural

#: The key under which the store records the decimal mark.
_DECIMAL_MARK = "decimal mark"
_MOST_ODD_CELLS = 5
#: A number with a currency, a per cent sign or a unit, or a measurement such as <0.5.
_NUMBER_WITH_SIGN = re.compile(r"[-+(<>$£¥€ ]*[0-9][0-9., ]*(e[+-]?[0-9]+)?[ %$£¥€);]*( [a-zµ°/]{1,4})?", re.IGNORECASE)


class TextColumns(NamedTuple):
    """Takes the place of a ``TableFile`` for a table whose cells are in memory."""

    columns: Mapping[str, CellSurvey]
    delimiter: str
    rows: int = 1
    indexes: tuple[str, ...] = ()


class ColumnTypes:
    """The types of the columns of some tables.

    ``named`` has the tables by the names of their files, and ``earlier`` has what the store recorded of earlier tables.
    The type of a text column is a ``CellFormat``, and that of any other column is its joined ``ArrowSurvey``.
    """

    def __init__(
        self, named: Mapping[str, TableFile | TextColumns], requested: RequestedTypes, earlier: RecordedChoices
    ) -> None:
        self._tables, self._requested, self._earlier = named, requested, earlier
        tables = [table for table in named.values() if table.rows] or list(named.values())[:1]
        counts = Counter(name for table in tables for name in table.columns)
        #: The names of all the columns, in the order in which they first occur.
        self.names = list(counts)
        self.indexes = {name for table in tables for name in table.indexes}
        self._only_in_some = [name for name, count in counts.items() if count < len(tables)]
        self._cell_surveys: dict[str, CellSurvey] = {}
        self._arrow_surveys: dict[str, ArrowSurvey] = {}
        self._join(tables)
        self._delimiters = {table.delimiter for table in tables}
        marks = PossibleTypes.__members__
        #: The decimal mark of ``--decimal``, or else that which the cells show, or that of the store's earlier tables.
        self._mark = (
            marks.get((requested.decimal or "").upper())
            or cell_formats.decimal_mark(self._cell_surveys.values())
            or marks.get(earlier.get(_DECIMAL_MARK, ""))
        )
        self._chosen = {
            name: self._choose_format(name) if name in self._cell_surveys else self._arrow_type(name) for name in counts
        }
        #: The formats of the columns that the tables spell in different ways, by column and table, and then
        #: each table with the types that it has by itself.
        self._own_formats: dict[str, dict[int, CellFormat]] = {}
        self._alone: list[tuple[TableFile | TextColumns, ColumnTypes]] = []
        self._read_apart({name: table for name, table in named.items() if table.rows and table.delimiter is not None})

    def _read_apart(self, tables: Mapping[str, TableFile | TextColumns]) -> None:
        """Let each table keep its own decimal mark or form of dates, where no one format suits them all."""
        marks = {cell_formats.decimal_mark(table.columns.values()) for table in tables.values()} - {None}
        names = [
            name
            for name, cells in self._cell_surveys.items()
            if not (cells.words or cells.seen & CellTraits.PADDED or name in self._requested.texts)
            and (not cells.fits or (len(marks) > 1 and cells.seen & CellTraits.FRACTION))
        ]
        if not names or len(tables) < 2:
            return
        self._alone = [(table, ColumnTypes({url: table}, self._requested, {})) for url, table in tables.items()]
        for name in names:
            filled = [each for each in self._alone if each[0].columns.get(name, CellSurvey()).seen & CellTraits.VALUE]
            own = {id(table): types.cell_format(name) for table, types in filled}
            if cell_formats.can_be_joined(own.values()):
                dtype = np.result_type(*(how.dtype for how in own.values()))
                self._chosen[name] = next(how for how in own.values() if how.dtype == dtype)
                self._own_formats[name] = {table: how._replace(dtype=dtype) for table, how in own.items()}

    def _join(self, tables: Sequence[TableFile | TextColumns]) -> None:
        """Combine the surveys of each column. A column that some tables lack has missing values in their rows."""
        for table in tables:
            joined: dict[str, Any] = self._arrow_surveys if table.delimiter is None else self._cell_surveys
            for name, found in table.columns.items():
                joined[name] = joined[name].joined(found) if name in joined else found
        for name in self._only_in_some:
            if name in self._cell_surveys:
                self._cell_surveys[name] = self._cell_surveys[name].joined(CellSurvey(seen=CellTraits.GAP))
            if name in self._arrow_surveys:
                self._arrow_surveys[name] = self._arrow_surveys[name].joined(ArrowSurvey(has_gaps=True))

    def _choose_format(self, name: str) -> CellFormat:
        """Choose how a text column is read, from its cells, ``--dtype`` and the type that the store has for it."""
        cells, stored = self._cell_surveys[name], self._requested.stored.get(name)
        is_text_elsewhere = self._arrow_surveys.get(name, ArrowSurvey()).element == TEXT
        if name in self._requested.texts or (is_text_elsewhere and not cells.seen & CellTraits.VALUE):
            return AS_TEXT
        if not cells.seen & CellTraits.VALUE and stored is not None and stored.kind == "M":
            return CellFormat(stored, PossibleTypes.LOCAL_DATE | PossibleTypes.DAY_FIRST)
        if cell_formats.has_doubtful_dates(cells) and (first := self._earlier.get(_dates_of(name))):
            cells = cells._replace(fits=cells.fits & (PossibleTypes.LOCAL_DATE | PossibleTypes[first]))
        mark = self._mark_for(cells)
        # 192.168.100.200 is a number only in a table that has decimal commas.
        is_dotted = cell_formats.has_only_dotted_groups(cells) and mark is not PossibleTypes.COMMA
        chosen = AS_TEXT if is_dotted else cell_formats.format_of(cells, mark)
        if chosen is AS_TEXT and name in self._requested.numbers:
            return AS_NUMBERS
        is_padded_number = chosen is AS_TEXT and cells.seen & CellTraits.PADDED and not cells.words
        if is_padded_number and stored is not None and stored.kind in "iuf":
            return AS_NUMBERS if stored.kind == "f" or cells.seen & (CellTraits.GAP | CellTraits.POINT) else AS_INTEGERS
        return chosen

    def cell_format(self, name: str) -> CellFormat:
        """The format of a column of delimited text."""
        how = self._chosen[name]
        assert isinstance(how, CellFormat)
        if how is not AS_TEXT:
            return how
        cells, dtype = self._cell_surveys[name], self._requested.dtypes.get(name)
        are_codes = cells.may_be_codes and cells.seen & CellTraits.CODE
        are_words = not (cells.values or cells.seen & CellTraits.PADDED)
        if _na_in(name) in self._earlier or (dtype == "text" and are_words) or (dtype == "category" and are_codes):
            return how._replace(bare_na="text")
        return how._replace(bare_na="unexpected") if are_codes else how

    def _require_clear_na(self, taken: Collection[str]) -> None:
        with_na = (name for name, cells in self._cell_surveys.items() if cells.seen & CellTraits.BARE_NA)
        if names := tuple(name for name in with_na if name in taken and self.cell_format(name).bare_na == "unexpected"):
            raise UnclearTable(
                f"In {listing(names, 4)}, NA stands among codes of two letters. It could be a code too, such as "
                "Namibia's, or a missing value.",
                [
                    SuggestedOptions("If it is a code", categories=names),
                    SuggestedOptions("If it is missing", missing=(NA,)),
                ],
            )

    def require_no_stray_words(self, taken: Collection[str]) -> None:
        """Stop if a few odd cells would turn a column of numbers into classes, or if NA may be a code."""
        texts = (name for name in self._cell_surveys if name in taken and self._chosen[name] is AS_TEXT)
        stray = {name: self._cell_surveys[name] for name in texts if name not in self._requested.texts}
        stray = {name: cells for name, cells in stray.items() if cells.has_stray_words and cells.examples}
        if not stray:
            return self._require_clear_na(taken)
        (name, cells), *others = stray.items()
        first, more = cells.examples[0], f" The same holds for {listing(dict(others), 4)}." if others else ""
        cause = (
            f"{first.place}: {first.text[:40]!r} is not a plain number or date. {name} has "
            f"{plural(cells.values, 'cell')} with such a value, and {cells.words:,} with other text.{more}"
        )
        # To call these cells missing would throw away values, such as all the negative ones.
        odd = tuple(name for name, cells in stray.items() if cells.has_oddly_spelt_numbers)
        if odd:
            cause += f" To get numbers in {listing(odd, 4)}, save them with plain digits and signs, as in -1.5."
        rest = {name: cells for name, cells in stray.items() if name not in odd}
        wordy = tuple(name for name, cells in rest.items() if cells.seen & CellTraits.WORD)
        ways = _suggestions_for_words(rest, wordy) if rest else [SuggestedOptions("To keep such a column as text")]
        raise UnclearTable(cause, [way._replace(texts=(*way.texts, *odd)) for way in ways])

    def require_clear_commas(self, taken: Collection[str]) -> None:
        """Stop if nothing tells whether 1,234 is over a thousand. A stored column is read as it was before."""
        for _, types in self._alone:
            types.require_clear_commas(self._own_formats.keys() & taken)
        taken = set(taken) - self._own_formats.keys()
        if self._mark or ";" in self._delimiters:
            return
        unclear = [
            name
            for name, cells in self._cell_surveys.items()
            if name in taken and name not in self._requested.stored and self._chosen[name] is not AS_TEXT
            if cells.seen & CellTraits.COMMA and cell_formats.fits_either_mark(cells)
        ]
        if unclear:
            raise UnclearTable(
                f"{next(iter(self._tables))}: {listing(unclear, 4)} has numbers such as 1,234, and no other cell shows "
                "what their comma means.",
                [
                    SuggestedOptions("If it separates thousands", decimal="point"),
                    SuggestedOptions("If it marks decimals", decimal="comma"),
                ],
            )

    def _mark_for(self, cells: CellSurvey) -> PossibleTypes:
        """Choose the decimal mark for a column whose cells fit both marks."""
        if cells.fits & PossibleTypes.NUMBER and not self._requested.decimal:
            # Between commas, a quoted "1,2" is too weak a sign to turn 1.234 into a thousand.
            return (
                PossibleTypes.COMMA
                if self._mark is PossibleTypes.COMMA and "," not in self._delimiters
                else PossibleTypes.POINT
            )
        return self._mark or (PossibleTypes.COMMA if ";" in self._delimiters else PossibleTypes.POINT)

    def _arrow_type(self, name: str) -> ArrowSurvey:
        """The joined survey of a column of Arrow values, adjusted to the options and to the store's type."""
        found, stored = self._arrow_surveys[name], self._requested.stored.get(name)
        if stored is None and name in self._cell_surveys:
            stored = self._chosen[name].dtype
        if found.element is None and stored is not None and stored.kind in "OmM":
            return replace(found, element=stored)
        if name in self._requested.ragged and found.element == TEXT and not found.lengths:
            return replace(found, content=found.content or "bytes")
        if name in self._requested.ragged and found.lengths and None not in found.lengths:
            return replace(found, is_ragged=True)
        return found

    def of(self, table: TableFile, name: str) -> CellFormat | ArrowSurvey:
        """How one table's column is to be read."""
        if how := self._own_formats.get(name, {}).get(id(table)):
            return how
        own = table.columns.get(name)
        if not isinstance(own, ArrowSurvey) or name not in self._arrow_surveys:
            return self.cell_format(name) if name in self._cell_surveys else self._chosen[name]
        everywhere = self._arrow_type(name)
        # Each table keeps the type of its own values. The planner checks later that the types can be joined.
        element = everywhere.element if own.element is None else own.element
        return replace(everywhere, element=element, categories=own.categories)

    def refusal(self, name: str) -> str | None:
        """Say why a column cannot be a field, or return None if it can."""
        found = self._arrow_surveys.get(name, ArrowSurvey())
        is_blank = found.is_ragged and not found.values and name not in self._requested.ragged
        return found.refusal or ("its lists are all empty" if is_blank else None)

    def scalar_dtype(self, name: str) -> DType | None:
        """The type of a column with one value in each row.

        It is None for a column of arrays, or one that is refused.
        """
        return None if self._chosen[name].shape or self.refusal(name) else self._chosen[name].dtype

    @cached_property
    def numeric(self) -> list[str]:
        """The columns that have one number or flag in each row."""
        return [name for name in self.names if (dtype := self.scalar_dtype(name)) is not None and dtype.kind in "biuf"]

    def example_of_text(self, name: str) -> str:
        """A remark such as " (such as 'n/a')", to follow the name of a column that is not numbers in a message."""
        examples = self._cell_surveys[name].examples if name in self._cell_surveys else ()
        return f" (such as {examples[0].text[:40]!r})" if examples else ""

    @property
    def formats(self) -> RecordedChoices:
        """The decimal mark, the order of dates and the meaning of NA. The store records them, so appends read alike."""
        found = {}
        for name, cells in self._cell_surveys.items():
            if name in self._own_formats:
                continue
            how = self.cell_format(name)
            if how.bare_na == "text":
                found[_na_in(name)] = "text"
            if how.fits & PossibleTypes.LOCAL_DATE and cells.seen & CellTraits.VALUE:
                found[_dates_of(name)] = "DAY_FIRST" if how.fits & PossibleTypes.DAY_FIRST else "MONTH_FIRST"
            if cells.seen & (CellTraits.POINT | CellTraits.COMMA) and how.fits in (
                PossibleTypes.NUMBER,
                PossibleTypes.POINT,
                PossibleTypes.COMMA,
            ):
                found[_DECIMAL_MARK] = "COMMA" if how.fits == PossibleTypes.COMMA else found.get(_DECIMAL_MARK, "POINT")
        return found

    def notices(self, taken: Collection[str]) -> Iterator[str]:
        """Yield notices about the taken columns whose cells could be meant in another way than they are read."""
        cells = {
            name: each
            for name, each in self._cell_surveys.items()
            if name in taken and name not in self._requested.texts
        }
        texts = {name: each for name, each in cells.items() if self._chosen[name] is AS_TEXT}
        if dates := [name for name, each in texts.items() if cell_formats.has_doubtful_dates(each)]:
            yield (
                f"The dates in {listing(dates, 4)} are ambiguous: either the day or the month could come first, or the "
                "century is missing. They stay text. To get times, save them as 2021-03-04."
            )
        apart = self._own_formats.keys() & cells.keys()
        alike = cells.keys() - texts.keys() - apart
        if not self._requested.decimal:
            yield from self._about_marks({name: each for name, each in cells.items() if name in alike})
        yield from dict.fromkeys(line for _, types in self._alone for line in types.notices(apart))
        for name in [name for name, each in texts.items() if _has_numbers_with_signs(each)][:_MOST_ODD_CELLS]:
            yield (
                f"{name} stays text, because {texts[name].examples[0].text[:40]!r} is not a plain number. "
                "To get numbers, save them without signs and units."
            )
        if untidy := [name for name, each in texts.items() if each.seen & CellTraits.UNTIDY]:
            yield (
                f"Some cells of {listing(untidy, 4)} have spaces around them, no-break spaces, or accents as separate "
                "characters. They are kept as they are, so they differ from the same text without."
            )
        if forced := [
            name + self.example_of_text(name)
            for name, each in cells.items()
            if self._chosen[name] is AS_NUMBERS and each.words
        ]:
            yield f"As --dtype asks, cells that are not numbers become missing in {listing(forced, 4)}."
        if lacking := [name for name in self._only_in_some if name in taken]:
            example = next(name for name, table in self._tables.items() if lacking[0] not in table.columns)
            yield f"Some tables, such as {example}, lack {listing(lacking, 4)}. Their rows get missing values."

    def _about_marks(self, cells: dict[str, CellSurvey]) -> Iterator[str]:
        """Yield notices about the columns in which the decimal mark had to be guessed."""
        doubtful: dict[str, list[str]] = {}
        for name, each in cells.items():
            if not cell_formats.fits_either_mark(each):
                is_quoted_pair = each.fits == PossibleTypes.COMMA and "," in self._delimiters
                reading = "1,2 are taken for 1.2" if is_quoted_pair else None
            elif each.seen & CellTraits.COMMA:
                meaning = "decimals" if self._mark_for(each) is PossibleTypes.COMMA else "thousands"
                reading = None if self._mark else f"1,234 have a comma that is taken to mark {meaning}"
            else:
                could_be_thousands = self._mark is PossibleTypes.COMMA or (
                    self._mark is None and ";" in self._delimiters
                )
                is_decimal = each.seen & CellTraits.POINT and self._mark_for(each) is PossibleTypes.POINT
                reading = (
                    "1.234 have a point that is taken to mark decimals" if could_be_thousands and is_decimal else None
                )
            if reading:
                doubtful.setdefault(reading, []).append(name)
        for reading, names in doubtful.items():
            yield (
                f"In {listing(names, 4)}, numbers such as {reading}. If that is wrong, name the decimal mark with "
                "--decimal, or keep them as they are with --dtype FIELD=text."
            )


def _suggestions_for_words(stray: Mapping[str, CellSurvey], wordy: tuple[str, ...]) -> Iterator[SuggestedOptions]:
    """Yield the options that would settle stray words, with the likeliest first.

    ``wordy`` names the columns that have other words than those which often stand for a missing value.
    """

    def words_in(names: Collection[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(word.text for name in names for word in stray[name].examples))

    placeholders = words_in([name for name in stray if name not in wordy])
    if placeholders and wordy:
        yield SuggestedOptions(
            f"If {listing(wordy, 4)} is text, and the rest are missing values", missing=placeholders, texts=wordy
        )
    as_text = SuggestedOptions("To keep such a column as text", texts=tuple(stray))
    as_missing = SuggestedOptions("If such cells are missing values", missing=words_in(stray))
    if any(len(cells.examples) == MOST_EXAMPLES for cells in stray.values()):  # too many words to list
        as_missing = as_missing._replace(missing=placeholders, numbers=wordy or tuple(stray))
    # Identifiers are integers, so words among fractions are likelier to be remarks such as "below limit".
    is_text_likelier = any(not stray[name].seen & CellTraits.FRACTION for name in wordy)
    yield from (as_text, as_missing) if is_text_likelier else (as_missing, as_text)


def _has_numbers_with_signs(cells: CellSurvey) -> bool:
    has_signs = bool(cells.examples) and all(_NUMBER_WITH_SIGN.fullmatch(word.text) for word in cells.examples)
    return has_signs or cells.has_oddly_spelt_numbers


def _dates_of(column: str) -> str:
    return f"dates of {column}"


def _na_in(column: str) -> str:
    return f"NA in {column}"
