"""The text of table cells and folder names, as numbers where that is what it means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array, text_array
from zarrloader.errors import SourceError

INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
DECIMAL = re.compile(r"[+-]?(([0-9]{1,15}([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)
_WITH_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([,. '\xa0\u202f][0-9]{3})+([.,][0-9]+)?")
_NOT_A_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_FLAGS = {"true": 1.0, "false": 0.0}


def clean(text: str) -> str:
    """macOS and Linux spell an accented letter differently."""
    return unicodedata.normalize("NFC", text.rstrip("\0").strip())


def as_text(cells: Sequence[str]) -> Array:
    """An empty cell is missing."""
    return text_array([cell or None for cell in cells])


def as_names(cells: Sequence[str]) -> Array:
    """Integers if every name is one, else text."""
    distinct = set(cells)
    if all(map(INTEGER.fullmatch, distinct)) and not _differ_only_in_form(distinct):
        return np.array([int(cell) for cell in cells], np.int64)
    return as_text(cells)


def as_partitions(cells: Sequence[str]) -> Array:
    """The values of ``key=value`` folders. Months such as 01 are numbers, and longer runs after a zero are not."""
    given = set(cells) - {""}
    if any(re.fullmatch("0[0-9]{2,}", cell) for cell in given) or not given:
        return as_text(cells)
    if "" in cells and all(re.fullmatch("-?[0-9]{1,15}", cell) for cell in given):
        return np.array([float(cell or "nan") for cell in cells])
    return as_names(cells)


def as_values(cells: Sequence[str], origin: str) -> Array:
    """Integers, floats or booleans if every cell is one, else text."""
    distinct = set(cells)
    given = {cell for cell in distinct if cell.lower() not in _NOT_A_NUMBER}
    if not given:
        return as_text(cells)
    if all(map(INTEGER.fullmatch, given)) and (given == distinct or _differ_only_in_form(given)):
        return as_names(cells)
    if _are_numbers(sorted(given), origin):
        return np.array([float(cell.replace(",", ".")) if cell in given else np.nan for cell in cells])
    if {cell.lower() for cell in distinct} <= _FLAGS.keys():
        return np.array([cell.lower() == "true" for cell in cells])
    return as_text(cells)


def as_numbers(cells: Sequence[str], origin: str) -> Array:
    """The same for a field that is stored as numbers or flags, where no cell or only flags may be filled."""
    if {cell.lower() for cell in set(cells)} - _NOT_A_NUMBER <= _FLAGS.keys():
        flags = np.array([_FLAGS.get(cell.lower(), np.nan) for cell in cells])
        return flags if np.isnan(flags).any() else flags.astype(bool)
    return as_values(cells, origin)


def _differ_only_in_form(integers: set[str]) -> bool:
    """01 and 1 are different names."""
    return len({int(cell) for cell in integers}) < len(integers)


def _are_numbers(values: list[str], origin: str) -> bool:
    """Refuses a column of measurements that one odd cell would otherwise turn into classes."""
    numbers = [value for value in values if DECIMAL.fullmatch(value)]
    others = [value for value in values if not DECIMAL.fullmatch(value)]
    if others:
        measurements = len(numbers) > len(others) and not all(map(INTEGER.fullmatch, numbers))
        if measurements or all(map(_WITH_THOUSANDS.fullmatch, others)):
            raise _unclear_numbers(origin, f"{others[0]!r} is not a plain number")
        return False
    with_comma = [value for value in numbers if "," in value]
    with_point = [value for value in numbers if "." in value]
    if with_comma and (with_point or all(map(_WITH_THOUSANDS.fullmatch, with_comma))):
        raise _unclear_numbers(origin, f"the comma in {with_comma[0]!r} may mark decimals or thousands")
    return True


def _unclear_numbers(origin: str, cause: str) -> SourceError:
    return SourceError(
        f"{origin}: {cause}. Save the numbers without thousands separators and with a decimal point, "
        "leave missing ones empty, or keep the column as text with --dtype NAME=category. "
        "If its cells list several tags, pass --dtype NAME=multihot."
    )
