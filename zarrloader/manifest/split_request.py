"""Checks the arguments of ``Repository.split``, and converts them to the keys of a rule."""

from __future__ import annotations

import datetime
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from zarrloader.errors import UsageError
from zarrloader.manifest.parsing import condition_list
from zarrloader.manifest.versions import require_name
from zarrloader.storage import Location
from zarrloader.text import optional_number

FieldsOption = str | Iterable[str] | None
GapOption = int | str | datetime.timedelta | np.timedelta64 | None

#: Each recorded epoch of each split is planned and stored by every commit.
_MOST_RECORDED_EPOCHS = 1000
_METHODS = ("ratios", "holdout", "by", "folds")
_NANOSECONDS = {
    "D": 86_400 * 10**9,
    "h": 3600 * 10**9,
    "min": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}


@dataclass(frozen=True, kw_only=True)
class SplitRequest:
    """The arguments of ``Repository.split``, which documents them."""

    ratios: Mapping[str, float] | str | None
    holdout: str | Iterable[str] | None
    by: str | None
    folds: int | None
    stratify: FieldsOption
    group: FieldsOption | Literal[False]
    key: FieldsOption
    ordered: bool | None
    gap: GapOption
    unit: str
    within: str | None
    replace: bool
    seed: int | None
    name: str
    message: str | None
    epochs: int | None
    window: int | str | None
    lanes: int | None
    out: Location | None
    force: bool

    def __post_init__(self) -> None:
        require_name(self.name, "--name")
        if self.epochs is not None and not 0 <= operator.index(self.epochs) <= _MOST_RECORDED_EPOCHS:
            raise UsageError(
                f"--epochs is {self.epochs}; record 0 to {_MOST_RECORDED_EPOCHS:,}. "
                "Later epochs follow from the order anyway."
            )
        for option, value in (("--within", self.within), ("--by", self.by)):
            if not isinstance(value, str | None):
                raise UsageError(f"{option} takes one name, not {value!r}.")
        self._require_one_method()

    @cached_property
    def order_seed(self) -> int | None:
        return optional_number(self.seed, "--seed")

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The rule's keys that the call gives.

        There are none if only the order changes. ``ordered`` is still a bool here.
        """
        keys = {
            "ratios": None if self.ratios is None else _parse_ratios(self.ratios),
            "holdout": condition_list(self.holdout),
            "by": self.by,
            "folds": optional_number(self.folds, "--folds", 2),
            "within": self.within,
            "stratify": _fields(self.stratify, "--stratify"),
            "group": False if self.group is False else _fields(self.group, "--group"),
            "key": _fields(self.key, "--key"),
            "ordered": None if self.ordered is None else bool(self.ordered),
            "gap": None if self.gap is None else _parse_gap(self.gap),
            "unit": None if self.unit == "row" else self.unit,
        }
        given = {key: value for key, value in keys.items() if value is not None}
        return given if any(given.values()) else {}

    def _require_one_method(self) -> None:
        methods = [f"--{key}" for key in _METHODS if key in self.keys]
        sets_order = any(setting is not None for setting in (self.window, self.lanes, self.order_seed, self.epochs))
        if len(methods) == 1 or (sets_order and not self.keys):
            return
        if self.ordered and not methods:
            raise UsageError("--ordered needs --ratios, with the earliest split first: --ratios train=0.8,test=0.2")
        problem = "Choose one of --ratios, --holdout, --by and --folds"
        if methods:
            problem += f", not {' and '.join(methods)}"
        raise UsageError(f"{problem}. For example: --ratios train=0.8,test=0.1,eval=0.1")


def _fields(given: FieldsOption, option: str) -> str | list[str] | None:
    if given is None or isinstance(given, str):
        return given
    names = list(given) if isinstance(given, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"{option} takes the name of a field, or a list of names. To go by values that are not stored, "
            "store them first with add_fields."
        )
    names = list(dict.fromkeys(names))
    return names[0] if len(names) == 1 else names


def _parse_gap(gap: GapOption) -> int | str:
    """A number of rows, or a time in the largest unit that measures it exactly."""
    import pandas as pd

    if isinstance(gap, str) and gap.strip().isdecimal():
        return int(gap)
    if isinstance(gap, numbers.Integral) and not isinstance(gap, bool | np.timedelta64) and int(gap) >= 0:
        return int(gap)
    try:
        is_time = isinstance(gap, datetime.timedelta | np.timedelta64) or any(map(str.isalpha, str(gap)))
        nanoseconds = pd.Timedelta(gap).value if is_time else -1
    except (ValueError, OverflowError):
        nanoseconds = -1
    if nanoseconds < 0:
        raise UsageError(f"--gap takes a number of rows, or a time of fixed length such as 7D or 12h, not {gap!r}.")
    unit = next(unit for unit, size in _NANOSECONDS.items() if nanoseconds % size == 0)
    return f"{nanoseconds // _NANOSECONDS[unit]}{unit}" if nanoseconds else 0


def _parse_ratios(ratios: str | Mapping[str, float]) -> dict[str, float]:
    try:
        pairs: list[Any]
        pairs = [item.split("=") for item in ratios.split(",")] if isinstance(ratios, str) else list(ratios.items())
        parsed = {name.strip(): _parse_share(str(share)) for name, share in pairs}
    except (ValueError, ZeroDivisionError, AttributeError):
        raise UsageError(f"{ratios!r} is not a list of ratios. Write it like train=0.8,test=0.2.") from None
    if len(parsed) < len(pairs):
        raise UsageError(f"{ratios!r} names a split twice. Give each split one ratio.")
    return parsed


def _parse_share(text: str) -> float:
    """Parse a ratio that is written like ``0.25``, ``1/4`` or ``25%``."""
    numerator, _, denominator = text.replace("%", "/100").partition("/")
    return float(numerator) / float(denominator or 1)
