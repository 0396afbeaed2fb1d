"""Interprets times in the calendars of climate models, such as the one with 360 days in a year.

NumPy has no type for such dates, so a store keeps the numbers that the files had, along with their attributes ``units``
and ``calendar``. Conditions, splits and sequences use this module to make sense of those numbers.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

_NO_LEAP = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_ALL_LEAP = (31, 29, *_NO_LEAP[2:])
_MONTHS = {"noleap": _NO_LEAP, "365_day": _NO_LEAP, "all_leap": _ALL_LEAP, "366_day": _ALL_LEAP, "360_day": (30,) * 12}
_SECONDS_IN = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
_UNITS = re.compile(r"\s*(day|hour|minute|second)s? since\s+(.*?)\s*(?:Z|UTC)?\s*", re.IGNORECASE)
_DATE = re.compile(
    r"(\d{4}|\d{1,3}(?=-))(?:-(\d\d?)(?:-(\d\d?)(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.0*)?)?)?)?)?)?"
)


class Calendar(NamedTuple):
    """A calendar in which every year has the same length, and the meaning of a field's numbers in it."""

    days_in_months: tuple[int, ...]
    #: The seconds that the stored number 1 stands for.
    unit: int
    #: The time of the stored number 0, in seconds from the start of the year 0.
    origin: int = 0

    def period(self, text: str) -> tuple[int, int] | None:
        """The period that a year, month, day or time names: its first second, and the first second after it.

        Both count from the origin. The result is None if the text is no date of this calendar.
        """
        if not (found := _DATE.fullmatch(text.strip())):
            return None
        given = [int(part) for part in found.groups() if part is not None]
        year, month, day, hour, minute, second = given + [0, 1, 1, 0, 0, 0][len(given) :]
        months = self.days_in_months
        if not (1 <= month <= 12 and 1 <= day <= months[month - 1] and hour < 24 and max(minute, second) < 60):
            return None
        days = year * sum(months) + sum(months[: month - 1]) + day - 1
        start = ((days * 24 + hour) * 60 + minute) * 60 + second - self.origin
        whole_days = {1: sum(months), 2: months[month - 1], 3: 1}.get(len(given), 0)
        return start, start + (whole_days * _SECONDS_IN["day"] or 1)

    def seconds(self, stored: Array) -> Array:
        """Convert stored numbers to whole seconds from the origin. The result is floats, so that NaN stays NaN."""
        return np.round(stored.astype(np.float64) * self.unit)


def calendar_of(store: Store, field: Field) -> Calendar | None:
    """The field's calendar, or None unless each of its rows has one time in a model's calendar."""
    if field.kind != "number" or field.shape:
        return None
    attributes = store.attributes(field.name)
    months = _MONTHS.get(str(attributes.get("calendar")).lower())
    units = _UNITS.fullmatch(str(attributes.get("units")))
    if not months or not units or attributes.keys() & {"scale_factor", "add_offset"}:
        return None
    calendar = Calendar(months, _SECONDS_IN[units[1].lower()])
    origin = calendar.period(units[2])
    return calendar._replace(origin=origin[0]) if origin else None
