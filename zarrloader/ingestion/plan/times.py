"""Works with the times of rows, for files whose samples run along a time coordinate.

``joined_by_time`` matches the rows of paired files by time, so that a day which one file lacks does not shift the rest.
``timed_rows`` gives an append the time of each row, so that it can recognise rows that are stored already.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from functools import reduce
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.taken import TakenVariable, read_from_source, taken_in
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.dense import InMemory
from zarrloader.sources.dimensions import CoordinateSummary, Dimension, comparable
from zarrloader.sources.file import Source
from zarrloader.sources.netcdf.meaning import usual_name
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import WithMissingRows
from zarrloader.store.row_times import RECORDED_TIME
from zarrloader.text import listing, plural

#: A file that lacks this share of the times, or more, does not have gaps. It has another time step or period.
_MOST_LACKING = 0.5
#: Stands in place of a digest for the union of the times of a group's files.
_JOINED = "joined"
_SECONDS_TO_1970 = date(1970, 1, 1).toordinal() * 86_400


def joined_by_time(
    groups: list[VariableGroup], inventory: Inventory, recipe: Recipe
) -> tuple[list[VariableGroup], list[str]]:
    """Give each group a row for every time that any of its files has. Return the groups, and notices about the gaps."""
    files: dict[str, SourceFile] = {}
    joined, notices = [], list[str]()
    for group in groups:
        along = _time_dimensions(group, recipe) if group.partners and not recipe.folds else {}
        if len({each.coordinates.digest for each in along.values() if each.coordinates}) < 2:
            joined.append(group)
            continue
        files = files or {file.source.url: file for file in inventory.files}
        joined.append(_joined(group, along, files, notices))
    return joined, notices


class TimedRows(NamedTuple):
    """Consecutive rows of one file, with their times."""

    source: Source
    #: The position of the first row in the plan's stream.
    start: int
    times: Array
    #: For each field, the ``scale_factor`` that its values were packed with, or 0.
    scales: Mapping[str, float]


def timed_rows(interpretation: Interpretation, inventory: Inventory, plan: Plan) -> list[TimedRows]:
    """Return the times of every group's rows. The list is empty unless all rows run along a coordinate of dates."""
    if not (coordinates := _time_coordinates(interpretation)):
        return []
    files = {file.source.url: file for file in inventory.files}
    starts = offsets_of([segment.rows for segment in plan.segments]).tolist()
    start_of = {(segment.source.url, segment.first_row): start for segment, start in zip(plan.segments, starts)}
    timed, rows_before, by_digest = [], Counter[str](), dict[str, Array]()
    for (group, cohort), own in zip(interpretation.groups, coordinates):
        taken, url = list(taken_in(group, cohort)), group.source.url
        if own.digest == _JOINED or own.digest not in by_digest:
            by_digest[own.digest] = _times_along(own, taken, files)
        if len(times := by_digest[own.digest]) != cohort.rows or np.isnat(times).any():
            return []
        scales = {each.field: _scale(files[each.source.url], each.variable) for each in taken}
        timed.append(TimedRows(group.source, start_of[url, rows_before[url]], times, scales))
        rows_before[url] += cohort.rows
    return timed


def periods_overlap(interpretation: Interpretation) -> bool:
    """Whether the periods of any two groups overlap. The headers show this, so nothing is read."""
    periods = sorted(sorted(each.period) for each in _time_coordinates(interpretation) if each.period)
    return any(later[0] <= earlier[1] for earlier, later in pairwise(periods))


def _time_coordinates(interpretation: Interpretation) -> list[CoordinateSummary]:
    """Return the coordinate along each group's rows, or an empty list unless all of them are dates."""
    found = []
    for group, cohort in interpretation.groups:
        _, variable, axis, _ = next(taken_in(group, cohort))
        coordinates = variable.named_axes[axis].coordinates if axis is not None and variable.named_axes else None
        if not coordinates or not coordinates.period:
            return []
        found.append(coordinates)
    return found


def _times_along(coordinates: CoordinateSummary, taken: list[TakenVariable], files: dict[str, SourceFile]) -> Array:
    axes = ((each.source.url, axis) for each in taken for axis in each.variable.named_axes)
    places = dict.fromkeys((url, axis.name) for url, axis in axes if axis.coordinates == coordinates)
    times = (dates_in(files[url], name) for url, name in places)
    if coordinates.digest != _JOINED:
        return next(times)
    union, (first, last) = reduce(np.union1d, times), as_dates(np.array(coordinates.period))
    return union[(first <= union) & (union <= last)]


def dates_in(file: SourceFile, dimension: str) -> Array:
    """Read a time coordinate as dates.

    For a model's own calendar the dates are wrong, but their differences are right.
    """
    coordinate = coordinate_in(file, dimension)
    summary = coordinate.dimensions[0].coordinates
    if summary and summary.period and coordinate.data.shape == (1,):  # which saves opening each daily file
        return as_dates(np.array(summary.period[:1]))
    values = read_from_source(file.source, coordinate.data)
    if values.dtype.kind == "M":
        return (values + np.timedelta64(500, "us")).astype(RECORDED_TIME)
    return as_dates(comparable(values, coordinate.encoding))


def period_between(dates: Array) -> tuple[float, float]:
    """Return the first and the last of some dates, as the ``period`` of a coordinate counts them."""
    first, last = dates[[0, -1]].astype(np.int64) / 1000 + _SECONDS_TO_1970
    return float(first), float(last)


def as_dates(seconds: Array) -> Array:
    """Convert seconds, as the ``period`` of a coordinate counts them."""
    with np.errstate(invalid="ignore"):
        return np.round(1000 * (seconds - _SECONDS_TO_1970)).astype(RECORDED_TIME)


def _scale(file: SourceFile, decoded: Variable) -> float:
    stored = next((each for each in file.contents.variables if each.name == decoded.name), decoded)
    if stored.encoding and stored.data.dtype.kind in "iu" and decoded.data.dtype.kind == "f":
        return abs(float(np.ravel(stored.encoding.attributes.get("scale_factor", 0))[0]))
    return 0


def _time_dimensions(group: VariableGroup, recipe: Recipe) -> dict[str, Dimension]:
    """Return the time dimension of each variable whose rows run along the same kind of time as the first one's.

    A time with another name is left out. It may be that of a forecast's target, which is meant to differ.
    """
    found: dict[str, Dimension] = {}
    for number, (key, variable) in enumerate(group.variables.items()):
        axis = variable.axis
        asked = recipe.axes.get(key, axis if number else recipe.axes.get(MAIN, axis))
        if not number and asked != axis:
            break
        if axis is not None and asked == axis and variable.dimensions:
            found[key] = variable.dimensions[axis]
    found = {key: each for key, each in found.items() if each.continues and each.coordinates}
    kinds = [usual_name(each.name) for each in found.values()]
    return {key: each for (key, each), kind in zip(found.items(), kinds) if kind == kinds[0]}


def _joined(
    group: VariableGroup, along: dict[str, Dimension], files: dict[str, SourceFile], notices: list[str]
) -> VariableGroup:
    """Spread each variable of a group over the union of the files' times, and add notices about the gaps."""
    places = {key: (group.source_of(key).url, dimension.name) for key, dimension in along.items()}
    coordinates = {place: coordinate_in(files[place[0]], place[1]) for place in places.values()}
    urls = [url for url, _ in coordinates]
    if len({(each.data.dtype.kind in "iuf", timing(each)) for each in coordinates.values()}) > 1:
        raise _not_joined(urls, "they differ in their times, and count those in other units or calendars")
    times = {place: read_from_source(files[place[0]].source, variable.data) for place, variable in coordinates.items()}
    union = reduce(np.union1d, times.values())
    for (url, _), own in times.items():
        if not (own[1:] > own[:-1]).all():
            raise _not_joined(urls, f"the times of {url} repeat, or do not rise")
    notices += about_gaps({files[url].source.name: own for (url, _), own in times.items()})

    periods = [each.coordinates.period for each in along.values() if each.coordinates and each.coordinates.period]
    period = (min(periods)[0], max(end for _, end in periods)) if len(periods) == len(along) else None
    variables = dict(group.variables)
    for key, place in places.items():
        variables[key] = along_joined_times(at_all_times(variables[key], times[place], union, place[0]), period)
    return replace(group, variables=variables)


def along_joined_times(variable: Variable, period: tuple[float, float] | None) -> Variable:
    """Mark a variable's rows as running along the times that its group's files have in this period."""
    shared = CoordinateSummary(_JOINED, _JOINED, "the times of all the files", period)
    dimensions = (
        d._replace(coordinates=shared) if n == variable.axis else d for n, d in enumerate(variable.dimensions)
    )
    return replace(variable, dimensions=tuple(dimensions))


def about_gaps(times: Mapping[str, Array]) -> list[str]:
    """Return a notice for each of the named files that lacks some of the others' times. Raise if it lacks too many."""
    union, notices = reduce(np.union1d, times.values()), []
    require_shared_times(times)
    for name, own in times.items():
        if lacking := len(union) - len(own):
            first = _shown(np.setdiff1d(union, own)[0])
            if lacking >= _MOST_LACKING * len(union):
                raise _not_joined(
                    times,
                    f"{name} has only {len(own):,} of the {len(union):,} times that they have together, and the first "
                    f"that it lacks is {first}",
                )
            notices.append(
                f"{name} lacks {plural(lacking, 'time')} that other files have, from {first} on. "
                "The rows are matched by time, and get missing values there."
            )
    return notices


def require_shared_times(times: Mapping[str, Array]) -> None:
    """Raise if two of the named files have no time in common, as when one stamps its days at noon."""
    for (one, ours), (other, theirs) in combinations(times.items(), 2):
        if not np.isin(ours, theirs).any():
            raise SourceError(
                f"{one} and {other} cannot be fields of the same rows: they share no time. The first begins at "
                f"{_shown(ours[0])}, and the second at {_shown(theirs[0])}. If they mean the same days, save them with "
                "the same time of day, as xarray's ds.assign_coords(time=ds.time.dt.floor('D')) gives."
            )


def _shown(time: np.generic) -> str:
    return str(time.astype("M8[s]") if isinstance(time, np.datetime64) else time).removesuffix(":00")


def coordinate_in(file: SourceFile, dimension: str) -> Variable:
    return next(each for each in file.contents.variables if each.is_coordinate and each.name == dimension)


def timing(variable: Variable) -> tuple[str, str]:
    """Return the units and the packing of times that stay numbers, which must be equal for them to be compared."""
    encoding = variable.encoding
    return (encoding.timing_key(), encoding.packing_key()) if encoding else ("", "")


def _not_joined(urls: Iterable[str], cause: str) -> SourceError:
    return SourceError(
        f"{listing(dict.fromkeys(urls), 4)} cannot be fields of the same rows: {cause}. Give them the same times, as "
        "xarray's sel or resample does, or pair others."
    )


def at_all_times(variable: Variable, own: Array, union: Array, url: str) -> Variable:
    """Return the variable with missing values at the times of ``union`` that are not among its ``own``."""
    if len(own) == len(union):
        return variable
    if variable.is_coordinate:
        return replace(variable, data=InMemory(union))
    data = variable.data
    if (variable.encoding and variable.encoding.packing_key()) or data.elements or data.nonzeros is not None:
        raise SourceError(
            f"{url} lacks times that other files have, and {variable.name} cannot have missing values as it is stored. "
            "Decode it with --decode, or give the files the same times, as xarray's reindex does."
        )
    assert variable.axis is not None
    return replace(variable, data=WithMissingRows(data, variable.axis, np.searchsorted(union, own), len(union)))
