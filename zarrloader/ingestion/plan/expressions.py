"""Parses a variable's name with a NumPy index after it, as in ``X[:, :80]``. The text is never evaluated."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from zarrloader.errors import UsageError

#: An integer, a slice or a list for each axis. Variables of this type are called ``pick``. An empty one takes
#: everything.
NumpyIndex = tuple[Any, ...]
#: The index that takes all of one axis.
WHOLE = slice(None)
_COMMA_OUTSIDE_A_LIST = re.compile(r",(?![^\[]*\])")


class Expression(NamedTuple):
    variable: str
    pick: NumpyIndex = ()


def parse_expression(text: str) -> Expression:
    match = re.fullmatch(r"([^\[]+)\[(.*)\]", text.strip())
    if not match:
        return Expression(text.strip())
    try:
        pick = tuple(_parse_index(item.strip()) for item in _COMMA_OUTSIDE_A_LIST.split(match[2]))
    except (ValueError, TypeError):
        raise UsageError(
            f"Cannot read the index in {text!r}. Write it like X[:, :80], X[:, 80] or X[:, [1, 5]]."
        ) from None
    return Expression(match[1].strip(), pick)


def _parse_index(text: str) -> Any:
    if text == "...":
        return ...
    if text.startswith("[") and text.endswith("]"):
        return [int(number) for number in text[1:-1].split(",")]
    if ":" not in text:
        return int(text)
    index = slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
    if index.step == 0:
        raise ValueError(text)
    return index


def index_text(pick: NumpyIndex) -> str:
    """Format an index as it is written after a variable's name."""

    def text(index: Any) -> str:
        bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
        return ":".join("" if bound is None else str(bound) for bound in bounds).replace("::", ":", index == WHOLE)

    return f"[{', '.join(map(text, pick))}]"
