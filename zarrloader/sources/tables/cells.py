"""What the cells of a text table could mean. The answers of many cells are joined bit by bit."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import Array
from zarrloader.sources.values import EXACT_INTEGERS


class Fits(IntFlag):
    """The ways to read a cell."""

    FLAG = auto()
    INT64 = auto()
    UINT64 = auto()
    #: An integer that float64 holds exactly.
    EXACT = auto()
    NUMBER = auto()
    #: A number with a decimal point, or a decimal comma, whose thousands may be set apart.
    POINT = auto()
    COMMA = auto()
    #: ISO 8601, from coarse to fine, and without a time zone or with one.
    DAY = auto()
    SECOND = auto()
    MICROSECOND = auto()
    NANOSECOND = auto()
    NAIVE = auto()
    ZONED = auto()
    #: A date such as 3/4/2021.
    DAY_FIRST = auto()
    MONTH_FIRST = auto()
    #: The same with any length of year.
    LOCAL_DATE = auto()


class Shows(IntFlag):
    """What some cell of a column is or has."""

    GAP = auto()
    VALUE = auto()
    #: A number that is no plain integer.
    FRACTION = auto()
    POINT = auto()
    COMMA = auto()
    CLOCK = auto()
    #: The word None, which is an answer where no cell is a number.
    NONE = auto()


_ANYTHING = (1 << len(Fits)) - 1
ISO_TIMES = Fits.DAY | Fits.SECOND | Fits.MICROSECOND | Fits.NANOSECOND
#: Missing in any column, and in one that is otherwise not text.
MISSING = ["", "NA"]
NO_VALUE = [*MISSING, "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "<NA>", "NaT", "\\N"]
NO_VALUE += ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#NV", "#WERT!", "#ZAHL!", "#BEZUG!"]
#: In the languages in which spreadsheets most often save them.
TRUE, _FALSE = r"^(?i:true|wahr|vrai|verdadero)$", r"^(?i:false|falsch|faux|falso)$"

#: A leading zero marks an identifier, and so does a plus before as many digits as a telephone number has.
_INTEGER = r"^(0|[1-9][0-9]*|-[0-9]+|\+[0-9]{1,7})$"
_NUMBER = r"(?i)^([+-]?(0|[1-9][0-9]*|)(\.[0-9]*|)(e[+-]?[0-9]+)?|[+-][0-9]+\.[0-9]*|[+-]?(inf|infinity|nan))$"
_HAS_DIGIT_OR_WORD = r"(?i)^[+-]?(\.?[0-9]|inf|nan)"
_GAPS_IN_THOUSANDS = r" '\x{a0}\x{202f}\x{2019}"
_POINT = rf"^[+-]?[1-9][0-9]{{0,2}}([,{_GAPS_IN_THOUSANDS}][0-9]{{3}}){{1,4}}(\.[0-9]+)?$"
_COMMA = (
    rf"(?i)^[+-]?([1-9][0-9]{{0,2}}([.{_GAPS_IN_THOUSANDS}][0-9]{{3}}){{1,4}}(,[0-9]+)?"
    r"|(0|[1-9][0-9]*),[0-9]+(e[+-]?[0-9]+)?)$"
)
THOUSANDS = {Fits.POINT: f"[,{_GAPS_IN_THOUSANDS}]", Fits.COMMA: f"[.{_GAPS_IN_THOUSANDS}]"}
_DAY = r"^[0-9]{4}[-/][01][0-9][-/][0-3][0-9]"
_CLOCK, _ZONE = r"[T ][0-2][0-9]:[0-5][0-9]", r"(Z| UTC|[+-][0-2][0-9](:?[0-5][0-9])?)"
LOCAL_DATE = (
    r"^(?P<first>[0-9]{1,2})[-/.](?P<second>[0-9]{1,2})[-/.](?P<year>[0-9]{4}|[0-9]{2})"
    r"(?:,? (?P<hour>[0-2]?[0-9]):(?P<minute>[0-5][0-9])(?::(?P<seconds>[0-5][0-9]))?(?: ?(?P<half>[AP]M))?)?$"
)
_UP_TO_12 = r"(0?[1-9]|1[0-2])"
_ANY_NUMBER = Fits.NUMBER | Fits.POINT | Fits.COMMA
_FINER = Fits.MICROSECOND | Fits.NANOSECOND

#: For cells that are no plain numbers. Each pattern adds its ways of reading.
_OTHER_PATTERNS = (
    (f"{TRUE}|{_FALSE}", Fits.FLAG, Shows(0)),
    (_POINT, Fits.POINT, Shows.FRACTION),
    (rf"{_DAY}$", ISO_TIMES | Fits.NAIVE, Shows(0)),
    (rf"{_DAY}{_CLOCK}(:[0-5][0-9])?{_ZONE}?$", Fits.SECOND | _FINER, Shows.CLOCK),
    (rf"{_DAY}{_CLOCK}:[0-5][0-9]\.[0-9]{{1,6}}{_ZONE}?$", _FINER, Shows.CLOCK),
    (rf"{_DAY}{_CLOCK}:[0-5][0-9]\.[0-9]{{7,9}}{_ZONE}?$", Fits.NANOSECOND, Shows.CLOCK),
    (rf"{_DAY}{_CLOCK}[:.0-9]*$", Fits.NAIVE, Shows(0)),
    (rf"{_DAY}{_CLOCK}[:.0-9]*{_ZONE}$", Fits.ZONED, Shows(0)),
    (LOCAL_DATE, Fits.LOCAL_DATE, Shows(0)),
    (rf"^[0-9]{{1,2}}[-/.]{_UP_TO_12}[-/.][0-9]{{4}}", Fits.DAY_FIRST, Shows(0)),
    (rf"^{_UP_TO_12}[-/][0-9]{{1,2}}[-/][0-9]{{4}}", Fits.MONTH_FIRST, Shows(0)),  # nobody writes 12.31.2021
    (r"^[-/.0-9]{6,10},? [0-9]", Fits(0), Shows.CLOCK),
)
#: No longer cell is anything but text, and none with fewer digits is too large for a float.
_LONGEST_VALUE, _SURELY_EXACT_DIGITS = 400, 15
_DIGITS = 20


class Cells(NamedTuple):
    """What some cells of a column have in common."""

    fits: int = _ANYTHING
    shows: int = 0

    def joined(self, other: Cells) -> Cells:
        return Cells(self.fits & other.fits, self.shows | other.shows)


def trimmed(strings: Any) -> Any:
    return pc.ascii_trim(strings, " \t")


def as_mask(flags: Any) -> Array:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def survey(columns: Sequence[Any]) -> list[Cells]:
    """Of arrays of strings of one length. A wide table would take too many calls if each came by itself."""
    if not columns or not len(columns[0]):
        return [Cells()] * len(columns)
    fits, shows = (each.reshape(len(columns), -1) for each in _classify(trimmed(pa.concat_arrays(columns))))
    return list(map(Cells, np.bitwise_and.reduce(fits, 1).tolist(), np.bitwise_or.reduce(shows, 1).tolist()))


def _classify(cells: Any) -> tuple[Array, Array]:
    is_gap = as_mask(pc.is_in(cells, pa.array(NO_VALUE))) | as_mask(cells.is_null())
    fits = np.where(is_gap, _ANYTHING, 0).astype(np.uint32)
    shows = np.where(is_gap, Shows.GAP, Shows.VALUE).astype(np.uint8)
    shows[as_mask(pc.equal(cells, "None"))] |= np.uint8(Shows.NONE)
    lengths = pc.binary_length(cells).fill_null(0).to_numpy()

    def matching(pattern: str, among: Array) -> Array:
        chosen = cells if len(among) == len(cells) else cells.take(among)
        return as_mask(pc.match_substring_regex(chosen, pattern)) if len(among) else np.zeros(0, bool)

    rest = np.flatnonzero(~is_gap & (lengths <= _LONGEST_VALUE))
    is_integer = matching(_INTEGER, rest)
    integers, rest = rest[is_integer], rest[~is_integer]
    fits[integers] = _ANY_NUMBER | _integer_types(cells.take(integers), lengths[integers])

    is_number = matching(_NUMBER, rest)
    is_number[is_number] = matching(_HAS_DIGIT_OR_WORD, rest[is_number])
    is_number[is_number] = ~matching(r"^\+[0-9]+$", rest[is_number])
    numbers, others = rest[is_number], rest[~is_number]
    fits[numbers] = Fits.NUMBER | Fits.POINT
    shows[numbers] |= np.uint8(Shows.FRACTION | Shows.POINT)

    with_comma = rest[matching(_COMMA, rest)]
    fits[with_comma] |= np.uint32(Fits.COMMA)
    shows[with_comma] |= np.uint8(Shows.FRACTION)
    others = others[matching(f"^[+-]?[0-9]|{TRUE}|{_FALSE}", others)]
    for pattern, ways, signs in (*_OTHER_PATTERNS, (r"\.", 0, Shows.POINT), (",", 0, Shows.COMMA)):
        found = others[matching(pattern, others)]
        fits[found] |= np.uint32(ways)
        shows[found] |= np.uint8(signs)
    return fits, shows


def _integer_types(cells: Any, lengths: Array) -> Array:
    is_negative = as_mask(pc.starts_with(cells, "-"))
    types = np.where(is_negative, Fits.INT64 | Fits.EXACT, Fits.INT64 | Fits.EXACT | Fits.UINT64).astype(np.uint32)
    long = np.flatnonzero(lengths > _SURELY_EXACT_DIGITS)
    digits = pc.ascii_lpad(pc.ascii_ltrim(cells.take(long), "-"), _DIGITS, "0")

    def beyond(most: int) -> Array:
        return as_mask(pc.greater(digits, f"{most:0{_DIGITS}}")) | (lengths[long] - is_negative[long] > _DIGITS)

    types[long[beyond(EXACT_INTEGERS)]] &= ~np.uint32(Fits.EXACT)
    types[long[np.where(is_negative[long], beyond(2**63), beyond(2**63 - 1))]] &= ~np.uint32(Fits.INT64)
    types[long[beyond(2**64 - 1)]] &= ~np.uint32(Fits.UINT64)
    return types
