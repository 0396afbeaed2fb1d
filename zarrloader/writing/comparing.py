"""Compares the coordinates and units of two sources, and words the difference for error messages."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.text import format_shape
from zarrloader.writing.row_hashes import is_missing

_USUAL_UNITS = {
    "kelvin": "k",
    "degk": "k",
    "celsius": "degc",
    "degreec": "degc",
    "degreesc": "degc",
    "degreecelsius": "degc",
    "degreescelsius": "degc",
    "°c": "degc",
    "meter": "m",
    "meters": "m",
    "metre": "m",
    "metres": "m",
    "m/s": "ms-1",
    "percent": "%",
    "millibars": "hpa",
    "mbar": "hpa",
}


def are_same_units(ours: str, theirs: str) -> bool:
    """Whether two spellings, such as "m s**-1" and "m s-1", mean the same units. An empty text matches any."""
    spelt = (re.sub(r"[\s_*^.]", "", units.lower()) for units in (ours, theirs))
    return len({_USUAL_UNITS.get(units, units) for units in spelt if units}) < 2


def are_same_values(given: Array, stored: Array) -> bool:
    """Compare two arrays, allowing for floats that two files have rounded differently."""
    return given is stored or (given.shape == stored.shape and not _differences(given, stored).any())


def places_of(given: Sequence[str], stored: Array) -> Array | None:
    """The position of each given feature among the stored ones, or -1. The result is None if both lists are equal."""
    if tuple(given) == tuple(stored.tolist()):
        return None
    place = {name: number for number, name in enumerate(stored.tolist())}
    return np.array([place.get(name, -1) for name in given])


def contradicts(given: Array, stored: Array, places: Array | None) -> bool:
    """Whether two columns that describe features disagree. ``places`` is from ``places_of``. Missing entries agree."""
    if places is not None:
        given, stored = given[places >= 0], stored[places[places >= 0]]
    if given.shape != stored.shape:
        return False  # the fields' shapes differ too, which is reported elsewhere
    known = ~(is_missing(given) | is_missing(stored))
    return not are_same_values(given[known], stored[known])


def _differences(given: Array, stored: Array) -> Array:
    kinds = {given.dtype.kind, stored.dtype.kind}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        return np.ones(given.shape, bool)
    if kinds == {"f"}:  # one file may have a grid in float32, and the next in float64
        narrower = min(given.dtype, stored.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            given, stored = given.astype(narrower, copy=False), stored.astype(narrower, copy=False)
    differs = np.asarray((given != stored) & ((given == given) | (stored == stored)))
    if kinds == {"f"} and differs.any():  # np.arange and np.linspace round differently
        largest = np.abs(stored[np.isfinite(stored)]).max(initial=0)
        with np.errstate(invalid="ignore", over="ignore"):
            differs = differs & ~(np.abs(given - stored) <= 1e-13 * largest)
    return differs


def contrast(given: Array, stored: Array, where: str) -> str:
    """Words for how two arrays differ. They complete the sentence "The coordinate lat of a.nc ..."."""
    if given.shape != stored.shape:
        return f"has {format_shape(given.shape)} values, and {format_shape(stored.shape)} in {where}"
    place = int(np.argmax(_differences(given, stored)))
    return f"has {given.flat[place]!s:.60} at position {place:,}, and {stored.flat[place]!s:.60} in {where}"
