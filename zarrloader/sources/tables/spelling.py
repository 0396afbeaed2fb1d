"""How a column of a text table is read, once all its cells have had their say."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.sources.tables.cells import (
    ISO_TIMES,
    LOCAL_DATE,
    MISSING,
    NO_VALUE,
    THOUSANDS,
    TRUE,
    Cells,
    Fits,
    Shows,
    as_mask,
    trimmed,
)

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
_UNITS = {Fits.DAY: "D", Fits.SECOND: "s", Fits.MICROSECOND: "us", Fits.NANOSECOND: "ns"}
_ANY_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
_EITHER_FIRST = Fits.DAY_FIRST | Fits.MONTH_FIRST
_EITHER_MARK = Fits.POINT | Fits.COMMA


class Spelling(NamedTuple):
    dtype: DType
    #: What every cell must fit. Nothing, for text.
    fits: int = 0
    shape: tuple[int, ...] = ()

    def allows(self, cells: Cells) -> bool:
        return cells.fits & self.fits == self.fits and not (cells.shows & Shows.GAP and self.dtype.kind in "biu")

    @property
    def is_plain_number(self) -> bool:
        """Whether Arrow's own parser reads it."""
        return self.fits in (Fits.INT64, Fits.UINT64, Fits.EXACT, Fits.NUMBER)


AS_TEXT = Spelling(TEXT)
#: Whatever is no number is missing.
AS_NUMBERS = Spelling(_FLOAT)


def decimal_mark(columns: Iterable[Cells]) -> Fits | None:
    """``POINT`` or ``COMMA``, if the columns that can be read in only one way agree."""
    telling = (each for each in columns if each.shows & Shows.FRACTION and not has_only_dotted_groups(each))
    marks = {each.fits & _EITHER_MARK for each in telling} - {0, _EITHER_MARK}
    return Fits(marks.pop()) if len(marks) == 1 else None


def fits_either_mark(cells: Cells) -> bool:
    """As 1,234 and 1.234 do."""
    return cells.fits & _EITHER_MARK == _EITHER_MARK


def has_only_dotted_groups(cells: Cells) -> bool:
    """As in 1.234.567."""
    return cells.fits & _EITHER_MARK == Fits.COMMA and not cells.shows & Shows.COMMA


def has_doubtful_dates(cells: Cells) -> bool:
    return bool(cells.shows & Shows.VALUE and cells.fits & Fits.LOCAL_DATE) and spelling_of(cells) is AS_TEXT


def spelling_of(cells: Cells, mark: Fits = Fits.POINT) -> Spelling:
    """``mark`` decides where a number could have either decimal mark."""
    fits, has_gaps = cells.fits, bool(cells.shows & Shows.GAP)
    if not cells.shows & Shows.VALUE:
        return AS_TEXT if cells.shows & Shows.NONE else Spelling(_FLOAT, Fits.EXACT)
    if fits & Fits.FLAG:
        return Spelling(_FLOAT if has_gaps else np.dtype(bool), Fits.FLAG)
    if fits & _EITHER_MARK:
        return _fractions(cells, mark) if cells.shows & Shows.FRACTION else _integers(fits, has_gaps)
    if fits & ISO_TIMES and (zone := fits & (Fits.NAIVE | Fits.ZONED)):
        precision = next(each for each in _UNITS if fits & each)
        return Spelling(np.dtype(f"M8[{_UNITS[precision]}]"), precision | zone)
    if fits & Fits.LOCAL_DATE and (first := fits & _EITHER_FIRST) not in (0, _EITHER_FIRST):
        return Spelling(np.dtype("M8[s]" if cells.shows & Shows.CLOCK else "M8[D]"), Fits.LOCAL_DATE | first)
    return AS_TEXT


def _integers(fits: int, has_gaps: bool) -> Spelling:
    """Those that no number type holds exactly are identifiers."""
    if has_gaps:
        return Spelling(_FLOAT, Fits.EXACT) if fits & Fits.EXACT else AS_TEXT
    if fits & Fits.INT64:
        return Spelling(_INTEGER, Fits.INT64)
    return Spelling(np.dtype(np.uint64), Fits.UINT64) if fits & Fits.UINT64 else AS_TEXT


def _fractions(cells: Cells, preferred: Fits) -> Spelling:
    mark = preferred if cells.fits & preferred else Fits(cells.fits & _EITHER_MARK)
    if mark is Fits.POINT and cells.fits & Fits.NUMBER:
        return Spelling(_FLOAT, Fits.NUMBER)
    has_decimals = cells.shows & (Shows.POINT if mark is Fits.POINT else Shows.COMMA)
    return Spelling(_FLOAT if has_decimals or cells.shows & Shows.GAP else _INTEGER, mark)


def without_impossible_times(cells: Cells, strings: Any) -> Cells:
    """The 30th of February looks like a date."""
    if cells.shows & Shows.VALUE and (spelling := spelling_of(cells)).dtype.kind == "M":
        try:
            convert(strings, spelling)
        except ValueError:
            cells = cells._replace(fits=0)
    return cells


def convert(strings: Any, spelling: Spelling) -> Array:
    """Of cells that it allows. Raises ``ValueError`` for a time that does not exist."""
    fits = spelling.fits
    if spelling == AS_NUMBERS:
        cells = trimmed(strings)
        numbers = pc.if_else(pc.match_substring_regex(cells, _ANY_NUMBER), cells, None)
        return pc.ascii_ltrim(numbers, "+").cast(pa.float64()).to_numpy(zero_copy_only=False)
    if not fits:
        return _without(strings, MISSING).to_numpy(zero_copy_only=False)
    cells = _without(trimmed(strings), NO_VALUE)
    if fits & Fits.LOCAL_DATE:
        return _local_times(cells, day_first=bool(fits & Fits.DAY_FIRST)).astype(spelling.dtype)
    if fits & ISO_TIMES:
        cells = pc.replace_substring(pc.replace_substring(cells, "/", "-"), " UTC", "Z")
        unit = np.datetime_data(spelling.dtype)[0]
        typed = cells.cast(pa.date32() if unit == "D" else pa.timestamp(unit, "UTC" if fits & Fits.ZONED else None))
    elif fits == Fits.FLAG:
        typed = pc.match_substring_regex(cells, TRUE).cast(pa.from_numpy_dtype(spelling.dtype))
    else:
        if fits in THOUSANDS:
            cells = pc.replace_substring(pc.replace_substring_regex(cells, THOUSANDS[Fits(fits)], ""), ",", ".")
        typed = pc.ascii_ltrim(cells, "+").cast(pa.from_numpy_dtype(spelling.dtype))
    return typed.to_numpy(zero_copy_only=False).astype(spelling.dtype, copy=False)


def _without(strings: Any, words: list[str]) -> Any:
    return pc.if_else(pc.is_in(strings, pa.array(words)), None, strings)


def _local_times(cells: Any, day_first: bool) -> Array:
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
