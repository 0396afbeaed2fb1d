"""Classifies the cells of a text table: which types could each cell be read as?

The answer for a cell is two sets of flags. ``PossibleTypes`` is combined over a column with AND, since a type must fit
every cell. ``CellTraits`` is combined with OR. The result is a ``CellSurvey``, from which ``cell_formats`` chooses the
column's type. In this package a "value" is a number or a time, a "word" is other text, and a "gap" is a missing value.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from enum import IntFlag, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import Array
from zarrloader.sources.values import EXACT_INTEGERS


class PossibleTypes(IntFlag):
    """The ways in which a cell can be read. A missing cell fits all of them."""

    #: True or false.
    FLAG = auto()
    INT64 = auto()
    UINT64 = auto()
    #: An integer that float64 holds exactly.
    EXACT = auto()
    #: A plain number with a decimal point or none, as a program writes it.
    NUMBER = auto()
    #: A number with a decimal point, or with a decimal comma. It may have separators between its thousands.
    POINT = auto()
    COMMA = auto()
    #: An ISO 8601 time that this unit holds exactly.
    DAY = auto()
    SECOND = auto()
    MICROSECOND = auto()
    NANOSECOND = auto()
    #: An ISO 8601 time without a time zone, or with one.
    NAIVE = auto()
    ZONED = auto()
    #: A date such as 3/4/2021, read with the day first or with the month first.
    DAY_FIRST = auto()
    MONTH_FIRST = auto()
    #: A date of that form in any order, whose year may also have only two digits.
    LOCAL_DATE = auto()


class CellTraits(IntFlag):
    """What has been seen in at least one cell of a column."""

    #: A missing cell, and a cell that is not missing.
    GAP = auto()
    VALUE = auto()
    #: A number that is not a plain integer.
    FRACTION = auto()
    #: A point, or a comma, in a cell that begins like a number.
    POINT = auto()
    COMMA = auto()
    #: A date with a time of day.
    CLOCK = auto()
    #: The word None. It is missing among numbers, but a real answer in a column of text.
    NONE = auto()
    #: A number with a leading zero, as identifiers have.
    PADDED = auto()
    #: A word that is not one of the ``PLACEHOLDERS``.
    WORD = auto()
    #: Text that looks equal to other text but is not, such as text with a space at its end.
    UNTIDY = auto()
    #: NA without quotes, a code such as DE, and a word that is unlike such codes.
    BARE_NA = auto()
    CODE = auto()
    NO_CODE = auto()


_ANYTHING = (1 << len(PossibleTypes)) - 1
ISO_TIMES = PossibleTypes.DAY | PossibleTypes.SECOND | PossibleTypes.MICROSECOND | PossibleTypes.NANOSECOND
#: R writes a missing value as NA, but that is Namibia's code too. The parser drops quotes, so a "NA" that has them is
#: first rewritten as ``QUOTED_NA``.
NA, QUOTED_NA = "NA", "NA\x1e"
#: These cells are missing in a column whose other cells are numbers, times or flags.
NO_VALUE = ["", NA, QUOTED_NA, "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "<NA>", "NaT", "\\N"]
NO_VALUE += ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#NV", "#WERT!", "#ZAHL!", "#BEZUG!"]
#: These often stand for a missing value too, in any letter case, but only the user can say so.
PLACEHOLDERS = ["?", "??", "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", ":"]
PLACEHOLDERS += ["*" * count for count in range(1, 6)]
PLACEHOLDERS += ["na", "n/a", "n.a.", "n.a", "nd", "n.d.", "nan", "null", "none", "nil", "missing", "unknown", "k.a."]
#: True and false, in the languages in which spreadsheets most often save them.
TRUE, _FALSE = r"^(?i:true|wahr|vrai|verdadero)$", r"^(?i:false|falsch|faux|falso)$"

#: Neither pattern matches a leading zero, which marks an identifier. So does a plus before as many digits as a
#: telephone number has.
_INTEGER = r"^(0|[1-9][0-9]*|-[0-9]+|\+[0-9]{1,7})$"
_NUMBER = r"(?i)^([+-]?(0|[1-9][0-9]*|)(\.[0-9]*|)(e[+-]?[0-9]+)?|[+-][0-9]+\.[0-9]*|[+-]?(inf|infinity|nan))$"
#: A number that may also have leading zeros or a plus.
ANY_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
_HAS_DIGIT_OR_WORD = r"(?i)^[+-]?(\.?[0-9]|inf|nan)"
_GAPS_IN_THOUSANDS = r" '\x{a0}\x{202f}\x{2019}"
_POINT = rf"^[+-]?[1-9][0-9]{{0,2}}([,{_GAPS_IN_THOUSANDS}][0-9]{{3}}){{1,4}}(\.[0-9]+)?$"
_COMMA = (
    rf"(?i)^[+-]?([1-9][0-9]{{0,2}}([.{_GAPS_IN_THOUSANDS}][0-9]{{3}}){{1,4}}(,[0-9]+)?"
    r"|(0|[1-9][0-9]*),[0-9]+(e[+-]?[0-9]+)?)$"
)
#: For each decimal mark, the characters that may separate the thousands.
THOUSANDS = {PossibleTypes.POINT: f"[,{_GAPS_IN_THOUSANDS}]", PossibleTypes.COMMA: f"[.{_GAPS_IN_THOUSANDS}]"}
_DAY = r"^[0-9]{4}[-/][01][0-9][-/][0-3][0-9]"
_CLOCK, _ZONE = r"[T ][0-2][0-9]:[0-5][0-9]", r"(Z| UTC|[+-][0-2][0-9](:?[0-5][0-9])?)"
LOCAL_DATE = (
    r"^(?P<first>[0-9]{1,2})[-/.](?P<second>[0-9]{1,2})[-/.](?P<year>[0-9]{4}|[0-9]{2})"
    r"(?:,? (?P<hour>[0-2]?[0-9]):(?P<minute>[0-5][0-9])(?::(?P<seconds>[0-5][0-9]))?(?: ?(?P<half>[AP]M))?)?$"
)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, "sept", *(month[:3] for month in _MONTHS)])
#: As in 25 Mar 2021, 25-MAR-2021 and March 25, 2021.
_NAMED_DATE = (
    rf"(?i)^(?:([0-3]?[0-9])\.?[- /]({_MONTH})\.?|({_MONTH})\.?[- /]([0-3]?[0-9])),?[- /]([0-9]{{4}})"
    r"(?:,? ([0-2]?[0-9])(:[0-5][0-9](?::[0-5][0-9])?)(?: ?([AP]M))?)?$"
)
_UP_TO_12 = r"(0?[1-9]|1[0-2])"
_NUMBER_TYPES = PossibleTypes.NUMBER | PossibleTypes.POINT | PossibleTypes.COMMA
_FINER_THAN_SECONDS = PossibleTypes.MICROSECOND | PossibleTypes.NANOSECOND

#: Patterns for the cells that are not plain numbers. A cell that matches one gets its possible types and its traits.
_OTHER_PATTERNS = (
    (f"{TRUE}|{_FALSE}", PossibleTypes.FLAG, CellTraits(0)),
    (_POINT, PossibleTypes.POINT, CellTraits.FRACTION),
    (rf"{_DAY}$", ISO_TIMES | PossibleTypes.NAIVE, CellTraits(0)),
    (rf"{_DAY}{_CLOCK}(:[0-5][0-9])?{_ZONE}?$", PossibleTypes.SECOND | _FINER_THAN_SECONDS, CellTraits.CLOCK),
    (rf"{_DAY}{_CLOCK}:[0-5][0-9]\.[0-9]{{1,6}}{_ZONE}?$", _FINER_THAN_SECONDS, CellTraits.CLOCK),
    (rf"{_DAY}{_CLOCK}:[0-5][0-9]\.[0-9]{{7,9}}{_ZONE}?$", PossibleTypes.NANOSECOND, CellTraits.CLOCK),
    (rf"{_DAY}{_CLOCK}[:.0-9]*$", PossibleTypes.NAIVE, CellTraits(0)),
    (rf"{_DAY}{_CLOCK}[:.0-9]*{_ZONE}$", PossibleTypes.ZONED, CellTraits(0)),
    (LOCAL_DATE, PossibleTypes.LOCAL_DATE, CellTraits(0)),
    (rf"^[0-9]{{1,2}}[-/.]{_UP_TO_12}[-/.][0-9]{{4}}", PossibleTypes.DAY_FIRST, CellTraits(0)),
    (
        rf"^{_UP_TO_12}[-/][0-9]{{1,2}}[-/][0-9]{{4}}",
        PossibleTypes.MONTH_FIRST,
        CellTraits(0),
    ),  # nobody writes 12.31.2021
    (r"^[-/.0-9]{6,10},? [0-9]", PossibleTypes(0), CellTraits.CLOCK),
)
#: A longer cell is always text. An integer with at most so many digits always fits a float64 exactly.
_LONGEST_VALUE, _SURELY_EXACT_DIGITS = 400, 15
_DIGITS = 20
#: A number with a typographic minus, a minus at its end, an accountant's brackets, or full-width digits.
_ODDLY_SPELT = re.compile(
    r"[\u2212\u2013][0-9.,]*[0-9]([eE][-+\u2212]?[0-9]+)?|[0-9][0-9.,]*-|\([0-9][0-9.,]*\)"
    r"|[-\u2212\uff0d]?[\uff10-\uff19][\uff10-\uff19.,\uff0e\uff0c]*"
)
_FEW_WORDS, _FEW_WORDS_SHARE, MOST_EXAMPLES = 3, 0.05, 6
_VALUE_TYPES = _NUMBER_TYPES | ISO_TIMES | PossibleTypes.DAY_FIRST | PossibleTypes.MONTH_FIRST


class WordExample(NamedTuple):
    """A cell that is neither a number nor a time, kept for messages."""

    text: str
    #: Where the cell is, such as "data.csv, line 7".
    place: str


class CellSurvey(NamedTuple):
    """What has been learnt about a column from some of its cells."""

    #: The ``PossibleTypes`` that fit every cell.
    fits: int = _ANYTHING
    #: The ``CellTraits`` that any cell has.
    seen: int = 0
    #: How many cells are numbers or times, and how many are other text.
    values: int = 0
    words: int = 0
    #: The first few different words.
    examples: tuple[WordExample, ...] = ()

    def joined(self, other: CellSurvey) -> CellSurvey:
        """Combine this with the survey of further cells of the same column."""
        new = (word for word in other.examples if all(word.text != known.text for known in self.examples))
        examples = (*self.examples, *new)[:MOST_EXAMPLES] if other.examples else self.examples
        counts = self.values + other.values, self.words + other.words
        return CellSurvey(self.fits & other.fits, self.seen | other.seen, *counts, examples)

    @property
    def has_oddly_spelt_numbers(self) -> bool:
        """Whether a person would read the column's words as numbers, so that they are neither classes nor missing."""
        return bool(self.examples) and all(_ODDLY_SPELT.fullmatch(word.text) for word in self.examples)

    @property
    def has_stray_words(self) -> bool:
        """Whether the column holds numbers or times, apart from cells that look like mistakes or missing values."""
        if not (self.values and self.words) or self.seen & CellTraits.PADDED:
            return False
        if not self.seen & CellTraits.WORD or self.has_oddly_spelt_numbers:
            return True
        # Among integers, frequent words are classes or identifiers, as in 1, 2, 3+.
        are_few = self.words <= max(_FEW_WORDS, _FEW_WORDS_SHARE * self.values)
        return self.values > self.words and (are_few or bool(self.seen & CellTraits.FRACTION))

    @property
    def may_be_codes(self) -> bool:
        """Whether nothing rules out a column of codes such as DE or EMEA, among which NA could be a code too."""
        return not (self.values or self.seen & (CellTraits.NO_CODE | CellTraits.PADDED))

    @property
    def is_surely_text(self) -> bool:
        """Whether the column is text whatever its further cells hold, so that they need not be surveyed."""
        is_wordy = self.seen & CellTraits.WORD and self.words > max(_FEW_WORDS, self.values)
        return not self.fits and bool(is_wordy or self.seen & CellTraits.PADDED)


def trimmed(strings: Any) -> Any:
    return pc.ascii_trim(strings, " \t")


def as_mask(flags: Any) -> Array:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def null_where_missing(strings: Any, missing: Collection[str]) -> Any:
    """Replace the cells that ``--missing`` names by nulls. Numbers match by value, so -200 also matches -200,0."""
    if not missing:
        return strings
    cells = trimmed(strings)
    is_missing = as_mask(pc.is_in(cells, pa.array(list(missing), pa.string())))
    if numbers := numbers_among(missing):
        matches = np.isin(as_floats(pc.replace_substring(cells, ",", ".")), numbers)
        # A column with three decimals has a comma in every number. In any other, 999,000 is not 999.
        if np.isfinite(as_floats(cells)).any():
            matches &= ~as_mask(pc.match_substring_regex(cells, _POINT))
        is_missing |= matches
    return pc.if_else(is_missing, None, strings)


def numbers_among(texts: Collection[str]) -> list[float]:
    return [float(number) for text in texts if re.match(ANY_NUMBER, number := text.replace(",", "."))]


def as_floats(cells: Any) -> Array:
    """Parse strings as floats. Any string that is not a number becomes NaN."""
    numbers = pc.if_else(pc.match_substring_regex(cells, ANY_NUMBER), cells, None)
    return pc.ascii_ltrim(numbers, "+").cast(pa.float64()).to_numpy(zero_copy_only=False)


def with_numbered_months(cells: Any) -> Any:
    """Rewrite the dates that name their month, such as 25 Mar 2021, in ISO 8601."""
    if not pc.any(pc.match_substring_regex(cells, "[a-zA-Z]{3}[-/ .,0-9]*[0-9]{4}")).as_py():
        return cells
    is_named = pc.match_substring_regex(cells, _NAMED_DATE).fill_null(False)
    if not pc.any(is_named).as_py():
        return cells
    dates = cells.filter(is_named).dictionary_encode()
    return pc.replace_with_mask(
        cells, is_named, pa.array(map(_as_iso, dates.dictionary.to_pylist())).take(dates.indices)
    )


def _as_iso(date: str) -> str:
    parts = re.match(_NAMED_DATE, date, re.ASCII)
    if parts is None:
        return date
    day, month, earlier_month, later_day, year, hour, minutes, half = parts.groups()
    number = [name[:3] for name in _MONTHS].index((month or earlier_month)[:3].lower()) + 1
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour or 0)
    return f"{year}-{number:02}-{int(day or later_day):02}" + (f" {hours:02}{minutes}" if hour else "")


class ClassifiedCells(NamedTuple):
    """The ``PossibleTypes`` and the ``CellTraits`` of each cell, as two arrays of columns by rows."""

    fits: Array
    seen: Array

    @property
    def is_filled(self) -> Array:
        return self.seen & CellTraits.VALUE != 0

    @property
    def is_value(self) -> Array:
        """Whether each cell is a number or a time."""
        return self.is_filled & (self.fits & _VALUE_TYPES != 0)

    @property
    def is_word(self) -> Array:
        return self.is_filled & (self.fits & _VALUE_TYPES == 0) & (self.seen & CellTraits.PADDED == 0)

    def columns(self) -> list[CellSurvey]:
        fits, seen = np.bitwise_and.reduce(self.fits, 1), np.bitwise_or.reduce(self.seen, 1)
        return list(
            map(CellSurvey, *(each.tolist() for each in (fits, seen, self.is_value.sum(1), self.is_word.sum(1))))
        )


def classify(columns: Sequence[Any]) -> ClassifiedCells:
    """Classify Arrow arrays of strings that have one length. They are joined first, as a wide table has very many."""
    return ClassifiedCells(
        *(each.reshape(len(columns), len(columns[0])) for each in _classify(trimmed(pa.concat_arrays(columns))))
    )


def survey(columns: Sequence[Any]) -> list[CellSurvey]:
    """Survey each of some Arrow arrays of strings that have one length."""
    return classify(columns).columns() if columns and len(columns[0]) else [CellSurvey()] * len(columns)


def _classify(cells: Any) -> tuple[Array, Array]:
    """Return the possible types and the traits of each string. Each step looks only at the cells that are left."""
    is_gap = as_mask(pc.is_in(cells, pa.array(NO_VALUE))) | as_mask(cells.is_null())
    fits = np.where(is_gap, _ANYTHING, 0).astype(np.uint32)
    seen = np.where(is_gap, CellTraits.GAP, CellTraits.VALUE).astype(np.uint16)
    seen[as_mask(pc.equal(cells, "None"))] |= np.uint16(CellTraits.NONE)
    seen[as_mask(pc.equal(cells, NA))] |= np.uint16(CellTraits.BARE_NA)
    lengths = pc.binary_length(cells).fill_null(0).to_numpy()

    def matching(pattern: str, among: Array) -> Array:
        chosen = cells if len(among) == len(cells) else cells.take(among)
        return as_mask(pc.match_substring_regex(chosen, pattern)) if len(among) else np.zeros(0, bool)

    rest = np.flatnonzero(~is_gap & (lengths <= _LONGEST_VALUE))
    is_integer = matching(_INTEGER, rest)
    integers, rest = rest[is_integer], rest[~is_integer]
    fits[integers] = _NUMBER_TYPES | _integer_types(cells.take(integers), lengths[integers])

    is_number = matching(_NUMBER, rest)
    is_number[is_number] = matching(_HAS_DIGIT_OR_WORD, rest[is_number])
    is_number[is_number] = ~matching(r"^\+[0-9]+$", rest[is_number])
    numbers, others = rest[is_number], rest[~is_number]
    fits[numbers] = PossibleTypes.NUMBER | PossibleTypes.POINT
    seen[numbers] |= np.uint16(CellTraits.FRACTION | CellTraits.POINT)

    with_comma = rest[matching(_COMMA, rest)]
    fits[with_comma] |= np.uint32(PossibleTypes.COMMA)
    seen[with_comma] |= np.uint16(CellTraits.FRACTION)
    # Each pattern takes long to compile, so a short one first finds the cells that need them.
    others = others[matching(f"[0-9]|{TRUE}|{_FALSE}", others)]
    cells = with_numbered_months(cells) if len(others) else cells
    padded = others[matching(ANY_NUMBER, others)]
    seen[padded] |= np.uint16(CellTraits.PADDED)
    seen[padded[matching("[.eE]", padded)]] |= np.uint16(CellTraits.POINT)
    others = others[matching(f"^[+-]?[0-9]|{TRUE}|{_FALSE}", others)]
    for pattern, ways, signs in (*_OTHER_PATTERNS, (r"\.", 0, CellTraits.POINT), (",", 0, CellTraits.COMMA)):
        found = others[matching(pattern, others)]
        fits[found] |= np.uint32(ways)
        seen[found] |= np.uint16(signs)
    words = np.flatnonzero(ClassifiedCells(fits, seen).is_word)
    is_placeholder = as_mask(pc.is_in(pc.ascii_lower(cells.take(words)), pa.array(PLACEHOLDERS)))
    words = words[~is_placeholder]
    seen[words] |= np.uint16(CellTraits.WORD)
    seen[words[matching("^([A-MO-Z][A-Z]|N[A-NP-Z])$", words)]] |= np.uint16(CellTraits.CODE)  # NO is mostly an answer
    seen[words[~matching("^([A-Z]{2,5}|(?i:others?))$", words)]] |= np.uint16(CellTraits.NO_CODE)
    return fits, seen


def _integer_types(cells: Any, lengths: Array) -> Array:
    """Find which of int64, uint64 and float64 hold each integer exactly. Long integers are compared as padded text."""
    is_negative = as_mask(pc.starts_with(cells, "-"))
    types = np.where(
        is_negative,
        PossibleTypes.INT64 | PossibleTypes.EXACT,
        PossibleTypes.INT64 | PossibleTypes.EXACT | PossibleTypes.UINT64,
    ).astype(np.uint32)
    long = np.flatnonzero(lengths > _SURELY_EXACT_DIGITS)
    digits = pc.ascii_lpad(pc.ascii_ltrim(cells.take(long), "-"), _DIGITS, "0")

    def beyond(most: int) -> Array:
        return as_mask(pc.greater(digits, f"{most:0{_DIGITS}}")) | (lengths[long] - is_negative[long] > _DIGITS)

    types[long[beyond(EXACT_INTEGERS)]] &= ~np.uint32(PossibleTypes.EXACT)
    types[long[np.where(is_negative[long], beyond(2**63), beyond(2**63 - 1))]] &= ~np.uint32(PossibleTypes.INT64)
    types[long[beyond(2**64 - 1)]] &= ~np.uint32(PossibleTypes.UINT64)
    return types
