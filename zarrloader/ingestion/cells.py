"""The text of table cells and folder names, as numbers where that is what it means."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array, text_array
from zarrloader.errors import SourceError

INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
DECIMAL = re.compile(r"[+-]?(([0-9]{1,15}([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,. '\xa0\u202f][0-9]{3})+([.,][0-9]+)?")
_NOT_A_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


def typed(cells: Sequence[str], origin: str, as_text: bool, decimals: bool = True) -> Array:
    """Integers or floats if every cell is one, else text. An empty cell is missing."""
    different = set(cells)
    given = {cell for cell in different if cell.lower() not in _NOT_A_NUMBER} if decimals else different
    if given and not as_text:
        if all(INTEGER.fullmatch(cell) for cell in given):
            if len({int(cell) for cell in given}) < len(given):  # 01 and 1 are different names
                return typed(cells, origin, True)
            if given == different:
                return np.array([int(cell) for cell in cells], np.int64)
        if decimals and _are_numbers(sorted(given), origin):
            return np.array([float(c.replace(",", ".")) if c in given else np.nan for c in cells])
        if decimals and {cell.lower() for cell in different} <= {"true", "false"}:
            return np.array([cell.lower() == "true" for cell in cells])
    return text_array([cell or None for cell in cells])


def _are_numbers(values: list[str], origin: str) -> bool:
    """Refuses a column of measurements that one odd cell would otherwise turn into classes."""
    numbers = [value for value in values if DECIMAL.fullmatch(value)]
    others = [value for value in values if not DECIMAL.fullmatch(value)]
    commas = [value for value in numbers if "," in value]
    measured = 2 * len(numbers) > len(values) and not all(map(INTEGER.fullmatch, numbers))
    if others and (measured or all(map(_GROUPED.fullmatch, others))):
        cause = f"{others[0]!r} is not a plain number"
    elif not others and commas and (all(map(_GROUPED.fullmatch, commas)) or any("." in value for value in numbers)):
        cause = f"the comma in {commas[0]!r} may mark decimals or thousands"
    else:
        return not others
    raise SourceError(
        f"{origin}: {cause}. Save the numbers without thousands separators and with a decimal point, "
        "leave missing ones empty, or keep the column as text with --dtype NAME=category."
    )
