"""Chooses how a column of text cells is read, from the survey of its cells, and converts the cells accordingly."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.tables.cells import (
    ISO_TIMES,
    LOCAL_DATE,
    MOST_EXAMPLES,
    NA,
    NO_VALUE,
    QUOTED_NA,
    THOUSANDS,
    TRUE,
    CellSurvey,
    CellTraits,
    PossibleTypes,
    WordExample,
    as_floats,
    as_mask,
    classify,
    trimmed,
    with_numbered_months,
)

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
_UNITS = {
    PossibleTypes.DAY: "D",
    PossibleTypes.SECOND: "s",
    PossibleTypes.MICROSECOND: "us",
    PossibleTypes.NANOSECOND: "ns",
}
#: Text with a space at either end, a no-break space or a separate accent. Only short cells count, since longer ones are
#: seldom classes.
_UNTIDY = r"^ \S.{0,40}$|^.{0,40}(\S $|\x{a0}|[a-zA-Z][\x{300}-\x{36f}])"
_EITHER_FIRST = PossibleTypes.DAY_FIRST | PossibleTypes.MONTH_FIRST
_EITHER_MARK = PossibleTypes.POINT | PossibleTypes.COMMA


class CellFormat(NamedTuple):
    """How the cells of one column are read."""

    dtype: DType
    #: The ``PossibleTypes`` that every cell must fit. It is 0 for text.
    fits: int = 0
    #: This is always empty. It lets callers treat a ``CellFormat`` and an ``ArrowSurvey`` alike.
    shape: tuple[int, ...] = ()
    #: What an NA without quotes is in a column of text. It is unexpected among codes whose survey found none.
    bare_na: Literal["missing", "text", "unexpected"] = "missing"

    def allows(self, cells: CellSurvey) -> bool:
        """Whether the surveyed cells can all be read in this format."""
        return cells.fits & self.fits == self.fits and not (cells.seen & CellTraits.GAP and self.dtype.kind in "biu")

    @property
    def is_plain_number(self) -> bool:
        """Whether Arrow's CSV parser can convert such cells itself."""
        return self.fits in (PossibleTypes.INT64, PossibleTypes.UINT64, PossibleTypes.EXACT, PossibleTypes.NUMBER)


AS_TEXT = CellFormat(TEXT)
#: For a column that ``--dtype`` makes numbers. Any cell that is not a number becomes missing.
AS_NUMBERS = CellFormat(_FLOAT)
#: For integers with leading zeros, if the store has numbers for them.
AS_INTEGERS = CellFormat(_INTEGER)


def decimal_mark(columns: Iterable[CellSurvey]) -> PossibleTypes | None:
    """The table's decimal mark, ``POINT`` or ``COMMA``, if the columns that fit only one mark agree. Otherwise None."""
    telling = (each for each in columns if each.seen & CellTraits.FRACTION and not has_only_dotted_groups(each))
    marks = {each.fits & _EITHER_MARK for each in telling} - {0, _EITHER_MARK}
    return PossibleTypes(marks.pop()) if len(marks) == 1 else None


def fits_either_mark(cells: CellSurvey) -> bool:
    """Whether the cells can be read with either decimal mark, as 1,234 and 1.234 can."""
    return cells.fits & _EITHER_MARK == _EITHER_MARK


def has_only_dotted_groups(cells: CellSurvey) -> bool:
    """Whether the cells are numbers only if their points separate thousands, as in 1.234.567."""
    return cells.fits & _EITHER_MARK == PossibleTypes.COMMA and not cells.seen & CellTraits.COMMA


def has_doubtful_dates(cells: CellSurvey) -> bool:
    """Whether the cells are dates that stay text, because the order of day and month or the century is unknown."""
    return bool(cells.seen & CellTraits.VALUE and cells.fits & PossibleTypes.LOCAL_DATE) and format_of(cells) is AS_TEXT


def format_of(cells: CellSurvey, mark: PossibleTypes = PossibleTypes.POINT) -> CellFormat:
    """Choose a column's format from its survey. ``mark`` is the decimal mark for numbers that fit both marks."""
    fits, has_gaps = cells.fits, bool(cells.seen & CellTraits.GAP)
    if not cells.seen & CellTraits.VALUE:
        return AS_TEXT if cells.seen & CellTraits.NONE else CellFormat(_FLOAT, PossibleTypes.EXACT)
    if fits & PossibleTypes.FLAG:
        return CellFormat(_FLOAT if has_gaps else np.dtype(bool), PossibleTypes.FLAG)
    if fits & _EITHER_MARK:
        return _fractions(cells, mark) if cells.seen & CellTraits.FRACTION else _integers(fits, has_gaps)
    if fits & ISO_TIMES and (zone := fits & (PossibleTypes.NAIVE | PossibleTypes.ZONED)):
        precision = next(each for each in _UNITS if fits & each)
        return CellFormat(np.dtype(f"M8[{_UNITS[precision]}]"), precision | zone)
    if fits & PossibleTypes.LOCAL_DATE and (first := fits & _EITHER_FIRST) not in (0, _EITHER_FIRST):
        return CellFormat(
            np.dtype("M8[s]" if cells.seen & CellTraits.CLOCK else "M8[D]"), PossibleTypes.LOCAL_DATE | first
        )
    return AS_TEXT


def _integers(fits: int, has_gaps: bool) -> CellFormat:
    """Choose the type for integers. If no numeric type holds them exactly, they are identifiers, and stay text."""
    if has_gaps:
        return CellFormat(_FLOAT, PossibleTypes.EXACT) if fits & PossibleTypes.EXACT else AS_TEXT
    if fits & PossibleTypes.INT64:
        return CellFormat(_INTEGER, PossibleTypes.INT64)
    return CellFormat(np.dtype(np.uint64), PossibleTypes.UINT64) if fits & PossibleTypes.UINT64 else AS_TEXT


def _fractions(cells: CellSurvey, preferred: PossibleTypes) -> CellFormat:
    mark = preferred if cells.fits & preferred else PossibleTypes(cells.fits & _EITHER_MARK)
    if mark is PossibleTypes.POINT and cells.fits & PossibleTypes.NUMBER:
        return CellFormat(_FLOAT, PossibleTypes.NUMBER)
    has_decimals = cells.seen & (CellTraits.POINT if mark is PossibleTypes.POINT else CellTraits.COMMA)
    return CellFormat(_FLOAT if has_decimals or cells.seen & CellTraits.GAP else _INTEGER, mark)


def can_be_joined(formats: Collection[CellFormat]) -> bool:
    """Whether the formats give numbers, of which some are fractions, or else times that agree on having a zone."""
    kinds = {(how.dtype.kind, how.fits & PossibleTypes.ZONED) for how in formats}
    return kinds - {("i", 0)} == {("f", 0)} or (len(kinds) == 1 and min(kinds)[0] == "M")


def extend_surveys(
    earlier: Mapping[str, CellSurvey], strings: Mapping[str, Any], place: Callable[[int], str]
) -> dict[str, CellSurvey]:
    """Add further cells to the ``earlier`` survey of each column. ``place`` describes a row's position for messages."""
    if not any(map(len, strings.values())):
        return {name: earlier[name] for name in strings}
    classified, examined = classify(list(strings.values())), {}
    is_word = classified.is_word
    for number, ((name, column), new) in enumerate(zip(strings.items(), classified.columns())):
        found = earlier[name].joined(new)
        rows = np.flatnonzero(is_word[number])
        if not (found.fits or found.words) and found.seen & CellTraits.POINT and found.seen & CellTraits.COMMA:
            # All are numbers, but not with one decimal mark. The first that differs counts as a word.
            rows = np.flatnonzero(np.bitwise_and.accumulate(classified.fits[number]) & earlier[name].fits == 0)[:1]
            found = found._replace(words=len(rows), seen=found.seen | CellTraits.WORD)
        if len(rows) and len(found.examples) < MOST_EXAMPLES:
            words = trimmed(column.take(rows))
            firsts = {text: int(rows[words.index(text).as_py()]) for text in words.unique()[:MOST_EXAMPLES].to_pylist()}
            found = found.joined(
                CellSurvey(examples=tuple(WordExample(text[:200], place(row)) for text, row in firsts.items()))
            )
        if new.words and pc.any(pc.match_substring_regex(column, _UNTIDY)).as_py():
            found = found._replace(seen=found.seen | CellTraits.UNTIDY)
        is_time = found.fits & (ISO_TIMES | PossibleTypes.LOCAL_DATE)
        examined[name] = without_impossible_times(found, column) if is_time else found
    return examined


def without_impossible_times(cells: CellSurvey, strings: Any) -> CellSurvey:
    """Rule out reading a column as times if a cell only looks like one, as the 30th of February does."""
    if cells.seen & CellTraits.VALUE and (format := format_of(cells)).dtype.kind == "M":
        try:
            convert(strings, format)
        except ValueError:
            cells = cells._replace(fits=0)
    return cells


def convert(strings: Any, format: CellFormat) -> Array:
    """Convert Arrow strings that the format ``allows``. Raises ``ValueError`` for a time that does not exist."""
    fits = format.fits
    if format == AS_NUMBERS:
        return as_floats(trimmed(strings))
    if format == AS_INTEGERS:
        return pc.ascii_ltrim(trimmed(strings), "+").cast(pa.int64()).to_numpy()
    if not fits:
        if format.bare_na == "unexpected" and pc.any(pc.equal(strings, NA)).as_py():
            raise ValueError("NA may be a code")
        texts = _without(strings, [""] if format.bare_na == "text" else ["", NA])
        return pc.if_else(pc.equal(texts, QUOTED_NA), NA, texts).to_numpy(zero_copy_only=False)
    cells = _without(trimmed(strings), NO_VALUE)
    if fits & PossibleTypes.LOCAL_DATE:
        return _local_times(cells, day_first=bool(fits & PossibleTypes.DAY_FIRST)).astype(format.dtype)
    if fits & ISO_TIMES:
        cells = pc.replace_substring(pc.replace_substring(with_numbered_months(cells), "/", "-"), " UTC", "Z")
        unit = np.datetime_data(format.dtype)[0]
        typed = cells.cast(
            pa.date32() if unit == "D" else pa.timestamp(unit, "UTC" if fits & PossibleTypes.ZONED else None)
        )
    elif fits == PossibleTypes.FLAG:
        typed = pc.match_substring_regex(cells, TRUE).cast(pa.from_numpy_dtype(format.dtype))
    else:
        if fits in THOUSANDS:
            cells = pc.replace_substring(
                pc.replace_substring_regex(cells, THOUSANDS[PossibleTypes(fits)], ""), ",", "."
            )
        typed = pc.ascii_ltrim(cells, "+").cast(pa.from_numpy_dtype(format.dtype))
    return typed.to_numpy(zero_copy_only=False).astype(format.dtype, copy=False)


def _without(strings: Any, words: list[str]) -> Any:
    return pc.if_else(pc.is_in(strings, pa.array(words)), None, strings)


def _local_times(cells: Any, day_first: bool) -> Array:
    """Convert dates such as 3/4/2021, which may have a time of day."""
    is_gap = as_mask(cells.is_null())
    parts = pc.extract_regex(cells.fill_null("1/1/1970"), LOCAL_DATE)

    def number(name: str) -> Array:
        return pc.ascii_lpad(parts.field(name), 1, "0").cast(pa.int64()).to_numpy()

    day, month = (number("first"), number("second")) if day_first else (number("second"), number("first"))
    months = ((number("year") - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    hour, half = number("hour"), parts.field("half").to_numpy(zero_copy_only=False)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "PM"))
    if (days.astype("M8[M]") != months).any() or (hour > 23).any():
        raise ValueError("a date does not exist")
    times = days.astype("M8[s]") + (hour * 60 + number("minute")) * 60 + number("seconds")
    times[is_gap] = None
    return times
