"""Pairs files by their times where their names do not pair them, as for daily files beside monthly ones.

The times are cut wherever some field moves on to another file, and each part becomes a group. ``pairing`` calls
``pair_by_time``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise, permutations
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.plan import times
from zarrloader.ingestion.plan.matches import VariableMatch
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.netcdf.meaning import usual_name
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import RowRange

#: The matches of one file or group, by the position of the field's option.
Matches = dict[int, VariableMatch]
#: A file that is shorter than this needs no partner. A longer one without is more likely a download that failed.
_DAY = np.timedelta64(1, "D")


class PairedByTime(NamedTuple):
    #: For each group, the position of the field whose file its rows are said to come from, and its matches.
    groups: list[tuple[int, Matches]]
    #: The matches of the files that have no partner, each with the position of a field that it lacks.
    unpaired: list[tuple[VariableMatch, int]]
    notices: list[str]


class _TimedFile(NamedTuple):
    matches: Matches
    times: Array

    @property
    def file(self) -> SourceFile:
        return next(iter(self.matches.values())).file


class _Series:
    """The files of some fields, in the order of their times."""

    def __init__(self, files: Sequence[_TimedFile]) -> None:
        self.files = sorted(files, key=lambda each: each.times[0])
        self.times = np.concatenate([each.times for each in self.files])
        self.field, self.name = min(files[0].matches), self.files[0].file.source.name
        if len(files) > 1:
            self.name = f"{files[0].matches[self.field].variable.name} ({self.name} and {len(files) - 1:,} more)"

    def file_numbers(self, wanted: Array) -> Array:
        """Return the position of the file that has each of the times, or -1."""
        numbers = np.searchsorted([each.times[0] for each in self.files], wanted, "right") - 1
        return np.where(np.isin(wanted, self.times), numbers, -1)

    def is_partner_of(self, other: _TimedFile) -> bool:
        first, last = other.times[[0, -1]]
        if last - first < _DAY and self.times[0] < first and last < self.times[-1]:
            return True
        nearest = np.searchsorted(self.times, other.times).clip(max=len(self.times) - 1)
        return bool((self.times[nearest] == other.times).any())


def pair_by_time(
    matches: Sequence[list[VariableMatch]], recipe: Recipe, already_stored: frozenset[str], unpaired: int
) -> PairedByTime | None:
    """Pair the fields' matches by time. Return None if that is impossible, or no better than pairing by name.

    ``unpaired`` is the number of files that their names have left without a partner.
    """
    if not _samples_run_along_time(matches, recipe) or not (divided := _timed_and_shared(matches, recipe)):
        return None
    timed, shared = divided
    coordinates = [[each for file in own if (each := _coordinate_of(file))] for own in timed]
    # Files are finer if they have at most half as many times as another field's, as days have beside months.
    longest = [max(each.data.shape[0] for each in own) for own in coordinates]
    are_finer = [2 * length <= max(longest) for length in longest]
    differ_in_length = any(are_finer) and len(set(map(len, timed))) > 1
    kinds = {(usual_name(each.name), times.timing(each)) for own in coordinates for each in own}
    if len(timed) < 2 or len(kinds) > 1 or not (unpaired or differ_in_length):
        return None
    # The longest files come first and so give the rows their source, which keeps ``source_row`` their own row number.
    series = [_Series(list(map(_with_times, timed[number]))) for number in np.argsort(are_finer, kind="stable")]
    if not all((each.times[1:] > each.times[:-1]).all() for each in series):
        return None
    try:
        paired = _paired(series, shared, already_stored)
    except SourceError:
        if differ_in_length:
            raise
        return None
    return paired if differ_in_length or len(paired.unpaired) < unpaired else None


def _samples_run_along_time(matches: Sequence[list[VariableMatch]], recipe: Recipe) -> bool:
    """Whether every field has files, one of them has a time axis, and no option names another sample axis."""
    main = next((own[0].variable for own in matches if _time_of(own[0].variable)), None) if all(matches) else None
    return main is not None and not recipe.folds and recipe.axes.get(MAIN, main.axis) == main.axis


def _timed_and_shared(
    matches: Sequence[list[VariableMatch]], recipe: Recipe
) -> tuple[list[list[Matches]], Matches] | None:
    """Divide the fields into those whose files run along a time, and those with one file that serves all times.

    Timed fields that lie in the same files share one list of those files. Return None if a field is of neither kind.
    """
    shared, timed = Matches(), list[list[Matches]]()
    for numbers in grouped(range(len(matches)), lambda n: tuple(each.file.source.url for each in matches[n])).values():
        files = [dict(zip(numbers, own)) for own in zip(*(matches[number] for number in numbers))]
        if all(map(_coordinate_of, files)) and all(_has_usual_axis(each, recipe) for each in files[0].values()):
            timed.append(files)
        elif len(files) == 1 and not _coordinate_of(files[0]):
            shared |= files[0]
        else:
            return None
    return timed, shared


def _time_of(variable: Variable) -> Dimension | None:
    along = variable.dimensions[variable.axis] if variable.dimensions and variable.axis is not None else None
    return along if along and along.coordinates and along.coordinates.period else None


def _has_usual_axis(match: VariableMatch, recipe: Recipe) -> bool:
    return recipe.axes.get(match.variable.name, match.variable.axis) == match.variable.axis


def _coordinate_of(matches: Matches) -> Variable | None:
    """Return the coordinate of the time along which a file's matches run, if there is exactly one."""
    names = {along.name for each in matches.values() if (along := _time_of(each.variable))}
    return times.coordinate_in(next(iter(matches.values())).file, *names) if len(names) == 1 else None


def _with_times(matches: Matches) -> _TimedFile:
    coordinate = _coordinate_of(matches)
    assert coordinate is not None
    return _TimedFile(matches, times.dates_in(next(iter(matches.values())).file, coordinate.name))


def _paired(series: list[_Series], shared: Matches, already_stored: frozenset[str]) -> PairedByTime:
    if max(each.times[0] for each in series) <= min(each.times[-1] for each in series):
        times.require_shared_times({each.name: each.times for each in series})
    given = {each.file.source.url: (each.matches[own.field], own) for own in series for each in own.files}
    lacks = {url: next(other.field for other in series if other is not own) for url, (_, own) in given.items()}
    # A file that is left out may have been the only partner of another.
    while series and (alone := dict(_without_partner(series))):
        lacks |= alone
        kept = [[each for each in own.files if each.file.source.url not in alone] for own in series]
        series = list(map(_Series, kept)) if all(kept) else []

    groups, new_times = [], []
    for lead, matches, own in _parts(series) if series else ():
        if matches[lead].file.source.url not in already_stored:
            groups.append((lead, dict(sorted((matches | shared).items()))))
            new_times.append(own)
    used = already_stored | {each.file.source.url for _, matches in groups for each in matches.values()}
    new = np.concatenate(new_times) if groups else None
    notices = [] if new is None else times.about_gaps({each.name: np.intersect1d(each.times, new) for each in series})
    return PairedByTime(groups, [(match, lacks[url]) for url, (match, _) in given.items() if url not in used], notices)


def _without_partner(series: list[_Series]) -> Iterator[tuple[str, int]]:
    for own, other in permutations(series, 2):
        yield from ((each.file.source.url, other.field) for each in own.files if not other.is_partner_of(each))


def _parts(series: list[_Series]) -> Iterator[tuple[int, Matches, Array]]:
    """Yield each run of times that lie in the same files: a field that has them, all the matches, and the times."""
    union = reduce(np.union1d, (each.times for each in series))
    numbers = np.array([each.file_numbers(union) for each in series])
    # Where a field has no file, its previous one gives the shape and type of the missing values.
    previous = np.maximum.accumulate(numbers, axis=1).clip(0)
    for start, stop in pairwise([0, *(1 + np.flatnonzero(np.diff(numbers).any(axis=0))), len(union)]):
        wanted, first = union[start:stop], int(np.argmax(numbers[:, start] >= 0))
        files = [each.files[number] for each, number in zip(series, previous[:, start])]
        matches = {
            field: _at_times(match, own, files[first], wanted) for own in files for field, match in own.matches.items()
        }
        yield series[first].field, matches, wanted


def _at_times(match: VariableMatch, own: _TimedFile, complete: _TimedFile, wanted: Array) -> VariableMatch:
    """Cut a match to times of which its ``own`` file has all or none. The file ``complete`` has them all."""
    variable = match.variable
    if not _time_of(variable):
        return match
    if wanted[0] not in own.times and variable.is_coordinate:
        own, variable = complete, _coordinate_of(complete.matches) or variable
    axis = variable.axis
    assert axis is not None
    if wanted[0] not in own.times:
        variable = times.at_all_times(variable, wanted[:0], wanted, own.file.source.url)
    elif len(wanted) < len(own.times):
        first = int(np.searchsorted(own.times, wanted[0]))
        variable = replace(variable, data=RowRange(variable.data, axis, first, len(wanted)))
    return VariableMatch(own.file, times.along_joined_times(variable, times.period_between(wanted)), match.values)
