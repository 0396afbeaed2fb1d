"""Parses conditions such as ``label=cat,dog`` and ``age>=18``, and finds the rows that meet them.

Rules and the loader's option ``where`` both use them. A condition is never evaluated as code.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.labels import scalar_field, scalar_slabs
from zarrloader.store.calendars import Calendar, calendar_of
from zarrloader.store.schema import Field
from zarrloader.store.sizes import LENGTH, length_slabs
from zarrloader.store.store import Store
from zarrloader.text import natural_key, suggest

_CONDITION = re.compile(r"\s*(.+?)\s*(!=|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_DATE = re.compile(r"\d{4}-\d\d")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_Test = Callable[[Array], Array]


def matching(
    store: Store, conditions: list[str], start: int, stop: int, strict: bool, whole_periods: bool = True
) -> Array:
    """Which rows from ``start`` to ``stop`` meet every condition.

    ``strict`` refuses a category that does not exist, since that is nearly always a typing mistake.
    Without ``whole_periods`` a year, month or day is its first instant, as in the rules of formats 1 and 2.
    """
    mask = np.ones(stop - start, bool)
    for condition in conditions:
        field, test = _parse(store, condition, strict, whole_periods)
        slabs = length_slabs if field.layout == "ragged" else scalar_slabs
        for rows, values in slabs(store, field, start, stop):
            mask[rows.start - start : rows.stop - start] &= test(values)
    return mask


def _parse(store: Store, condition: str, strict: bool, whole_periods: bool) -> tuple[Field, _Test]:
    """The field that a condition names, and a function that tests an array of that field's values."""
    parts = _CONDITION.fullmatch(condition)
    if not parts:
        raise UsageError(f"{condition!r} is not a condition. Write FIELD=VALUE[,VALUE...], or use !=, <, <=, > or >=.")
    name, sign, right = parts.groups()
    measured = store.fields.get(name.removesuffix(LENGTH))
    if measured and measured.layout == "ragged" and name not in store.fields:
        return measured, _number_test(Field(name, (), np.dtype(np.int64)), sign, right, condition)
    field = scalar_field(store, name)
    if field.kind == "category":
        names = store.categories(name)
        test = _text_test(sign, right, names if strict else None, condition)
        # Each name is tested once. None comes last, where the missing code, -1, finds it.
        verdicts = test(np.append(names, np.array([None])))
        return field, verdicts.take
    if field.kind == "text":
        return field, _text_test(sign, right, None, condition)
    # A number that is no year, such as 58400 or 1500.0, is compared with the stored numbers.
    if whole_periods and re.match(r"\d{4}($|[-,])", right) and (calendar := calendar_of(store, field)):
        return field, _calendar_test(calendar, sign, right, condition)
    return field, _number_test(field, sign, right, condition, whole_periods)


def _calendar_test(calendar: Calendar, sign: str, right: str, condition: str) -> _Test:
    """A test for times that are stored as numbers in a special calendar, such as a climate model's 360 days."""
    periods = []
    for text in [right] if sign in _ORDERINGS else right.split(","):
        if (period := calendar.period(text)) is None:
            raise UsageError(
                f"In {condition!r}, {text!r} is no date in a calendar of {sum(calendar.days_in_months)} days. "
                "Write a time like 2019, 2019-06, 2019-06-30 or 2019-06-30T18:00."
            )
        periods.append(period)

    def test(values: Array) -> Array:
        seconds = calendar.seconds(values)
        if sign in _ORDERINGS:
            start, stop = periods[0]
            return _ORDERINGS[sign](seconds, start if sign in ("<", ">=") else stop - 1)
        found = np.logical_or.reduce([(start <= seconds) & (seconds < stop) for start, stop in periods])
        return ~found if sign == "!=" else found

    return test


def _text_test(sign: str, right: str, known: Array | None, condition: str) -> _Test:
    """A test for texts. If ``known`` is given, a value that matches no text is refused with a suggestion from it."""
    if sign in _ORDERINGS:
        compare, bound = _ORDERINGS[sign], natural_key(right)
        return lambda values: np.array([v is not None and compare(natural_key(v), bound) for v in values], bool)

    def test(values: Array) -> Array:
        texts = [value or "" for value in values.tolist()]  # an empty value asks for the missing
        present = set(texts) | {""}
        # A name that holds a comma is first taken as it stands.
        items = [right] if right in present else [item.strip() for item in right.split(",")]
        wanted: set[str] = set()
        for item in items:
            named = _texts_named(item, present)
            if not named and known is not None:
                raise ManifestError(f"In {condition!r}, {item!r} matches no rows. {suggest(item, known)}")
            wanted |= named
        found = np.array([text in wanted for text in texts], bool)
        return ~found if sign == "!=" else found

    return test


def _texts_named(item: str, present: set[str]) -> set[str]:
    """The text that equals ``item``, or else those that it matches as a glob."""
    if item in present:
        return {item}
    if not set(item) & set("*?["):
        return set()
    return {text for text in present if text and fnmatchcase(text, item)}


def _number_test(field: Field, sign: str, right: str, condition: str, whole_periods: bool = False) -> _Test:
    """A test for numbers, booleans, dates or durations."""

    def parse(text: str) -> Any:
        text = text.strip()
        try:
            if field.kind == "time":
                if whole_periods and field.dtype.kind == "M" and re.fullmatch(r"\d{5,}", text):
                    raise ValueError  # NumPy would take 20190101 for a year
                return np.array(text).astype(field.dtype.kind + "8")
            if text.lower() in ("true", "false"):
                return text.lower() == "true"
            return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text or "nan")
        except ValueError:
            step = "Give numbers, or a range with >= and <."
            if field.dtype.kind == "M":
                step = "Write a time like 2019, 2019-06, 2019-06-30 or 2019-06-30T18:00."
            elif _DATE.match(text):
                step = "Give numbers. If the files count it in units of time, ingest them with --decode to get dates."
            raise UsageError(
                f"In {condition!r}, {text!r} is not a value of {field.name}, which holds {field.dtype}. {step}"
            ) from None

    def as_coarse_as(bound: Any, values: Array) -> Array:
        """Times rounded down to the year, month or day, if the bound is one."""
        if whole_periods and field.dtype.kind == "M" and np.datetime_data(bound.dtype)[0] in ("Y", "M", "D"):
            return values.astype(bound.dtype)
        return values

    if sign in _ORDERINGS:
        bound = parse(right)
        return lambda values: _ORDERINGS[sign](as_coarse_as(bound, values), bound)
    wanted = [parse(item) for item in right.split(",")]

    def test(values: Array) -> Array:
        found = np.zeros(len(values), bool)
        for value in wanted:
            if value != value:  # NaN and NaT equal nothing, not even themselves
                found |= values != values
            else:
                found |= as_coarse_as(value, values) == value
        return ~found if sign == "!=" else found

    return test


def fields_of(conditions: list[str]) -> list[str]:
    """The names of the fields that conditions may depend on.

    For ``x_length``, those are both ``x_length`` and ``x``.
    """
    names = [parts[1] for condition in conditions if (parts := _CONDITION.fullmatch(condition))]
    return list(dict.fromkeys(each for name in names for each in (name, name.removesuffix(LENGTH))))
