"""The attributes of the CF (Climate and Forecast) conventions that say what a variable's stored numbers stand for.

They give a scale, an offset, fill values and time units. This module compares and describes them, and
``netcdf.decoding`` applies them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np

#: The attributes by which NetCDF's readers would change the stored numbers.
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
#: The attributes that limit which stored numbers are valid.
VALIDITY = ("valid_range", "valid_min", "valid_max")
#: All the attributes that a ``CfEncoding`` is made from. xarray marks its durations with ``dtype``.
ENCODING_ATTRIBUTES = (*PACKING, *VALIDITY, "units", "calendar", "dtype")
#: Our NetCDF readers add this attribute, which no file has. It holds the format's default fill value for the variable's
#: type.
DEFAULT_FILL = "default fill"

#: The values with which these attributes change nothing.
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
_SECONDS_IN = {
    "day": 86400,
    "hour": 3600,
    "minute": 60,
    "second": 1,
    "millisecond": 1e-3,
    "microsecond": 1e-6,
    "nanosecond": 1e-9,
}
_SINCE = re.compile(r"\s*(?P<unit>\w+) since ", re.IGNORECASE)
_ORIGIN = re.compile(
    r"\s*(\d{1,4})-(\d\d?)-(\d\d?)(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?\s*(?:Z|UTC|[+-]?0+:?0*)?\s*"
)
_CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
#: Before this day, the standard calendar is the Julian one.
_GREGORIAN_REFORM = date(1582, 10, 15)


class TimeUnits(NamedTuple):
    """Units such as "hours since 2000-01-01", as two numbers that do not depend on the spelling."""

    #: The length of one unit, in seconds.
    step: float
    #: The date after "since", in seconds from a fixed day just before the year 1.
    origin: float


@dataclass(frozen=True, eq=False)
class CfEncoding:
    """Those attributes of one variable that affect its values."""

    #: Numbers keep their NumPy type, because it decides the type of the decoded values.
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> CfEncoding | None:
        """Pick the relevant attributes from all of a variable's. The result is None if there are none."""
        known = (key for key in (*ENCODING_ATTRIBUTES, DEFAULT_FILL) if key in attributes)
        kept = {key: attributes[key] for key in known if _has_effect(key, attributes[key])}
        return cls(kept) if kept else None

    @property
    def units(self) -> str:
        return self.attributes.get("units", "")

    @property
    def is_time(self) -> bool:
        return bool(_SINCE.match(self.units))

    @property
    def step(self) -> float | None:
        """The seconds in one unit of a time or a duration. It is None for months and years, which vary in length."""
        since = _SINCE.match(self.units)
        unit = since["unit"] if since else self.units
        return _SECONDS_IN.get(unit.strip().lower().removesuffix("s"))

    @property
    def clock(self) -> TimeUnits | None:
        """The parsed time units, or None if the variable holds no times or its units cannot be parsed."""
        since = _SINCE.match(self.units)
        origin = since and _ORIGIN.fullmatch(self.units, since.end())
        if not origin or self.step is None:
            return None
        year, month, day, hour, minute, second = (float(part or 0) for part in origin.groups())
        try:
            days = date(int(year), int(month), int(day)).toordinal()
        except ValueError:
            return None
        return TimeUnits(self.step, days * _SECONDS_IN["day"] + hour * _SECONDS_IN["hour"] + minute * 60 + second)

    @property
    def calendar(self) -> str:
        name = self.attributes.get("calendar", "standard").lower()
        return _CALENDAR_ALIASES.get(name, name)

    @property
    def converts_to_times(self) -> bool:
        """Whether NumPy has a type for these times or durations."""
        if self.step is None:
            return False
        if self.is_time:
            return self.calendar in ("standard", "proleptic_gregorian")
        return self.attributes.get("dtype", "").startswith("timedelta64")

    def packing(self) -> str:
        """Describe the scale, offset and fill values for a message."""
        return ", ".join(f"{key}={_shown(self.attributes[key])}" for key in PACKING if key in self.attributes)

    def timing(self) -> str:
        """Describe the units and calendar of a time or a duration for a message."""
        if self.is_time:
            return self.units if self.calendar == "standard" else f"{self.units} ({self.calendar})"
        return self.units if self.step else ""

    def packing_key(self) -> str:
        """A text that is equal for two encodings if they unpack every stored number to the same value."""
        scaling = [
            f"{key}={float(np.ravel(self.attributes[key])[0])!r}"
            for key, neutral in _NEUTRAL.items()
            if np.any(self.attributes.get(key, neutral) != neutral)
        ]
        fills = {
            _shown(value, digits=17 if np.asarray(value).dtype.kind in "iu" else 7)
            for key in ("_FillValue", "missing_value")
            for value in np.ravel(self.attributes.get(key, []))
        }
        sign = [f"unsigned={self.attributes['_Unsigned'].lower()}"] if "_Unsigned" in self.attributes else []
        return " ".join([*scaling, *sorted(fills), *sign])

    def timing_key(self) -> str:
        """A text that is equal for two encodings if every number means the same time or duration in both."""
        clock, calendar = self.clock, self.calendar
        if clock is None:
            return self.timing() if self.is_time else str(self.step or "")
        after_reform = clock.origin >= _GREGORIAN_REFORM.toordinal() * _SECONDS_IN["day"]
        if calendar == "proleptic_gregorian" and after_reform:
            calendar = "standard"
        return f"{clock.step} {clock.origin} {calendar}"


def _has_effect(key: str, value: Any) -> bool:
    if key in ("units", "calendar", "dtype", "_Unsigned"):
        return isinstance(value, str) and bool(value)
    # A fill value of NaN changes nothing about how values read.
    return np.asarray(value).dtype.kind in "iuf" and not np.isnan(value).all()


def _shown(value: Any, digits: int = 7) -> str:
    if isinstance(value, str):
        return value
    numbers = np.ravel(value).tolist()
    return " ".join(str(number) if isinstance(number, int) else f"{number:.{digits}g}" for number in numbers)
