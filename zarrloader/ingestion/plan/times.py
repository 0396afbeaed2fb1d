"""The times of files' rows. Paired files are joined by them, so that a day that one of them lacks shifts nothing."""

from __future__ import annotations

import shlex
from contextlib import closing
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import FILES_END
from zarrloader.ingestion.plan.groups import Group
from zarrloader.ingestion.plan.reading import Reading
from zarrloader.ingestion.plan.taken import taken_in
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.dense import Inline, read_whole
from zarrloader.sources.dimensions import Coordinates, Dimension
from zarrloader.sources.file import OpenSource
from zarrloader.sources.netcdf.meaning import usual_name
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import Spread
from zarrloader.text import listing, plural

#: A file that lacks this share of the times, or more, has another step or period, and no gap.
_MOST_LACKING = 0.5


def joined_by_time(groups: list[Group], inventory: Inventory, recipe: Recipe) -> tuple[list[Group], list[str]]:
    """The groups with a row for every time that any of their files has, and notices."""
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


def time_notices(reading: Reading) -> list[str]:
    """Where the rows' times are not stored, or where files of one grid do not follow one another in time."""
    periods = []
    for group, cohort in reading.groups:
        field, variable, axis, source = next(taken_in(group, cohort))
        if axis is None or not variable.named_axes:
            return []
        time = variable.named_axes[axis]
        if not time.coordinates or not time.coordinates.period:
            return []
        periods.append((time.coordinates.period, source.name))
    taken = (each.variable for each in taken_in(*reading.groups[-1]))
    if not any(each.named_axes == (time,) and each.name == time.name for each in taken):
        files, mark, _ = reading.recipe.fields.get(field, "").rpartition(FILES_END)
        option = shlex.join(["--field", f"{time.name.rpartition('/')[2]}={files}{mark}{time.name}"])
        return [
            f"No field has the rows' times, so gaps go unseen and dates choose nothing. To keep them, add {option}."
        ]
    # Stations and the members of an ensemble have the same times by design.
    is_a_grid = len(variable.named_axes) > 2
    if not is_a_grid or reading.folders or group.placeholders or len(dict(periods)) < len(periods):
        return []
    for ((_, end), earlier), ((start, _), later) in pairwise(sorted(periods)):
        if start <= end:
            return [
                f"{earlier} and {later} overlap in time, and the rows of both are stored. If they are one series, "
                "cut one of them, or else a split may hold out a row that it also trains on."
            ]
    for (first, earlier), (second, later) in pairwise(periods):
        if second < first:
            return [f"{later} has earlier times than {earlier}, and is stored after it. Number the files to sort them."]
    return []


def _time_dimensions(group: Group, recipe: Recipe) -> dict[str, Dimension]:
    """Of the variables whose rows run along times. Times of another name may be a target's, and differ by design."""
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


def _joined(group: Group, along: dict[str, Dimension], files: dict[str, SourceFile], notices: list[str]) -> Group:
    places = {key: (group.source_of(key).url, dimension.name) for key, dimension in along.items()}
    coordinates = {place: _coordinate(files[place[0]], place[1]) for place in places.values()}
    urls = [url for url, _ in coordinates]
    if len({(each.data.dtype.kind in "iuf", _timing(each)) for each in coordinates.values()}) > 1:
        raise _not_joined(urls, "they differ in their times, and count those in other units or calendars")
    times = {place: _read(files[place[0]], variable) for place, variable in coordinates.items()}
    union = reduce(np.union1d, times.values())
    for (url, _), own in times.items():
        if not (own[1:] > own[:-1]).all():
            raise _not_joined(urls, f"the times of {url} repeat, or do not rise")
        if len(own) <= (1 - _MOST_LACKING) * len(union):
            raise _not_joined(urls, f"{url} has only {len(own):,} of the {len(union):,} times that they have together")
        if lacking := len(union) - len(own):
            first = np.setdiff1d(union, own)[0]
            shown = np.datetime_as_string(first, "auto") if union.dtype.kind == "M" else first
            notices.append(
                f"{files[url].source.name} lacks {plural(lacking, 'time')} that other files have, from {shown} on. "
                "The rows are matched by time, and get missing values there."
            )

    variables, shared = dict(group.variables), Coordinates("joined", "joined", "the times of all the files")
    for key, place in places.items():
        variable = variables[key]
        dimensions = tuple(d._replace(coordinates=shared) if d is along[key] else d for d in variable.dimensions)
        variables[key] = replace(_at_all_times(variable, times[place], union, place[0]), dimensions=dimensions)
    return replace(group, variables=variables)


def _coordinate(file: SourceFile, dimension: str) -> Variable:
    return next(each for each in file.contents.variables if each.is_coordinate and each.name == dimension)


def _timing(variable: Variable) -> tuple[str, str]:
    """Of times that stay numbers."""
    encoding = variable.encoding
    return (encoding.timing_key(), encoding.packing_key()) if encoding else ("", "")


def _read(file: SourceFile, variable: Variable) -> Array:
    with closing(OpenSource(file.source)) as opened, opened.explained():
        return read_whole(opened, variable.data)


def _not_joined(urls: list[str], cause: str) -> SourceError:
    return SourceError(
        f"{listing(dict.fromkeys(urls), 4)} cannot be fields of the same rows: {cause}. Give them the same times, as "
        "xarray's reindex does, or pair others."
    )


def _at_all_times(variable: Variable, own: Array, union: Array, url: str) -> Variable:
    if len(own) == len(union):
        return variable
    if variable.is_coordinate:
        return replace(variable, data=Inline(union))
    data = variable.data
    if (variable.encoding and variable.encoding.packing_key()) or data.elements or data.nonzeros is not None:
        raise SourceError(
            f"{url} lacks times that other files have, and {variable.name} cannot have missing values as it is stored. "
            "Decode it with --decode, or give the files the same times, as xarray's reindex does."
        )
    assert variable.axis is not None
    return replace(variable, data=Spread(data, variable.axis, np.searchsorted(union, own), len(union)))
