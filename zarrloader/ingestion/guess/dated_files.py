"""Recognises climate archives, which have one file for each variable and period.

``file_pairs`` uses this where the files' names do not show how they pair, so that their contents must tell. ``levels``
uses it to tell folders of years and months from those of classes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.words import names_a_month, only_numbers_differ
from zarrloader.ingestion.patterns import MOST_IN_A_LEVEL, escape
from zarrloader.ingestion.plan.times import as_dates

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


def period_of(file: SourceFile) -> tuple[float, float] | None:
    """Return the first and the last time of a file's rows, in seconds, or None if they have no times."""
    along = (
        each.dimensions[each.axis] for each in file.contents.variables if each.dimensions and each.axis is not None
    )
    return next((each.coordinates.period for each in along if each.coordinates and each.coordinates.period), None)


def first_times(files: Sequence[SourceFile]) -> dict[tuple[str, ...], float | None]:
    """Return the earliest time in each folder. It is empty unless all the files have times.

    The header of a grid at a single time does not give that time, so its folder has None.
    """
    found: dict[tuple[str, ...], float | None] = {}
    for file in files:
        if not (period := period_of(file)) and not any(each.is_time_step for each in file.contents.variables):
            return {}
        earlier = found.get(folder := tuple(file.source.name.split("/")[:-1]))
        found[folder] = min(period[0], earlier or period[0]) if period else None
    return found


def are_dates(starts: Mapping[tuple[str, ...], float | None], level: int) -> bool:
    """Whether the folders of one level are years, months or days. ``starts`` is from ``first_times``.

    Stations may be numbered like years, and classes like months, so the files' times must agree with the names.
    """
    folders = {path[level] for path in starts}
    known = sorted((start, path[level]) for path, start in starts.items() if start is not None)
    if all(map(_DATE.search, folders)) and only_numbers_differ(folders):
        firsts = {folder: start for start, folder in reversed(known)}
        return len(set(firsts.values())) == len(firsts)
    if not all(re.fullmatch(r"(month=|day=)\d\d?|\d{2,3}", folder) for folder in folders):
        return all(map(names_a_month, folders))
    months = as_dates(np.array([start for start, _ in known])).astype("M8[M]").astype(int) % 12 + 1
    are_months = bool(known) and months.tolist() == [int(folder.rpartition("=")[2]) for _, folder in known]
    return are_months or (level > 0 and are_dates(starts, level - 1))


def _quantities(file: SourceFile) -> frozenset[str]:
    """Return the names of the variables whose rows run along a time that has a coordinate."""
    return frozenset(
        each.name
        for each in file.contents.variables
        if each.dimensions and each.axis is not None and not (each.is_coordinate or each.auxiliary)
        if each.dimensions[each.axis].continues and each.dimensions[each.axis].coordinates
    )
