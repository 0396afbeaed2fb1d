"""Recognises climate archives, which have one file for each variable and period.

``file_pairs`` uses this where the files' names do not show how they pair, so that their contents must tell.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.patterns import MOST_IN_A_LEVEL, escape

#: A year, perhaps with month, day and hour, as in 2018, 201801, 2018-01-31 and 2018/01.
_DATE = re.compile(r"(?<!\d)(?:1[6-9]|2[0-3])\d\d(?:\d\d){0,4}(?!\d)(?:[-_./T]\d\d(?![^\W_]))*")


def by_quantities(files: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
    """Group the files by the physical quantities that they hold, each group under the name of one of its variables.

    The result is empty unless there are several groups, and each has quantities that no other has.
    """
    kinds: dict[frozenset[str], list[SourceFile]] = {}
    for file in files:
        if not (quantities := _quantities(file)):
            return {}
        kinds.setdefault(quantities, []).append(file)
    everywhere = frozenset.intersection(*kinds)  # such as the bounds of the times
    own = [quantities - everywhere for quantities in kinds]
    if not all(own) or sum(map(len, own)) > len(frozenset().union(*own)):
        return {}
    return {min(quantities): alike for quantities, alike in zip(own, kinds.values())}


def dated_pattern(files: Sequence[SourceFile]) -> str | None:
    """Return one pattern for files whose paths differ only in dates, or None.

    It will match later periods' files too.
    """
    patterns = {_DATE.sub(lambda date: re.sub(r"\d+", "{_}", date[0]), escape(file.source.name)) for file in files}
    pattern = patterns.pop()
    is_possible = all(level.count("{_}") <= MOST_IN_A_LEVEL for level in pattern.split("/"))
    return pattern if is_possible and not patterns else None


def _quantities(file: SourceFile) -> frozenset[str]:
    """Return the names of the variables whose rows run along a time that has a coordinate."""
    return frozenset(
        each.name
        for each in file.contents.variables
        if each.dimensions and each.axis is not None and not (each.is_coordinate or each.auxiliary)
        if each.dimensions[each.axis].continues and each.dimensions[each.axis].coordinates
    )
