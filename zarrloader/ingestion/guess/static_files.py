"""Finds the files that hold only static variables, such as an orography beside years of weather.

These files give no rows. ``adding`` sets them apart before the guess, and ``plan.grids`` stores their variables.
"""

from __future__ import annotations

import math
import posixpath
from collections import Counter
from collections.abc import Collection, Sequence

from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.words import names_what_is_static
from zarrloader.ingestion.patterns import file_patterns, listed_parts, match_below, outline, split_index
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.netcdf.meaning import usual_name
from zarrloader.sources.protocol import Variable

#: A variable's name with its dimensions other than time. The name alone is not enough, since ERA5 uses z for two
#: things.
_Quantity = tuple[str, frozenset[str]]


def find_static_files(
    inventory: Inventory, unnamed: Sequence[SourceFile], recipe: Recipe, known: Collection[str] | None
) -> list[SourceFile]:
    """Return the static files among the inventory's files and the ``unnamed`` ones, which no pattern matches.

    A file is static if it has at most one time step, is named as static or has a variable of its own, and shares a
    dimension with the other files, which must form a series. ``known`` names the static files of the store that is
    appended to, and is None if there is no such store.
    """
    timeless = [file for file in (*inventory.files, *unnamed) if _steps(file) <= 1 and _quantities(file)]
    if not timeless:
        return []
    known_names = set(map(posixpath.basename, known or ()))
    again = [file for file in timeless if posixpath.basename(file.source.name) in known_names]
    files = _without(inventory.files, again)
    named, unique = _named_or_unique([*files, *unnamed])
    found = [file for file in _without(timeless, again) if file.source.url in named or file.source.url in unique]
    if not (others := _without(files, found)):  # an append may bring nothing else
        found = [file for file in files if known is not None and file.source.url in named]
    elif found and _are_a_series(others, recipe, is_continued=known is not None):
        found = _on_the_grid(found, others, recipe)
    else:
        found = []
    return [*again, *(file for file in found if not _is_a_field(file, others, recipe, inventory.anchors))]


def _without(files: Sequence[SourceFile], others: Sequence[SourceFile]) -> list[SourceFile]:
    urls = {file.source.url for file in others}
    return [file for file in files if file.source.url not in urls]


def _named_or_unique(files: Sequence[SourceFile]) -> tuple[set[str], set[str]]:
    """Return the URLs of the files that are named as static, and of those that have a variable that
    no other file has.
    """
    counts = Counter(quantity for file in files for quantity in _quantities(file))
    outlines = Counter(outline(posixpath.basename(file.source.name)) for file in files)
    named, unique = set(), set()
    for file in files:
        name, own = posixpath.basename(file.source.name), _quantities(file)
        if names_what_is_static(name) and outlines[outline(name)] == 1:
            named.add(file.source.url)
        repeated = [variable for quantity, variable in own.items() if counts[quantity] > 1]
        if len(repeated) < len(own) and not any(map(_has_rows, repeated)):
            unique.add(file.source.url)
    return named, unique


def _on_the_grid(found: list[SourceFile], others: list[SourceFile], recipe: Recipe) -> list[SourceFile]:
    """Keep those of the ``found`` files that share a dimension with the files that give rows."""
    grid = {name for file in others for _, names in _quantities(file) for name in names}
    folded = {name for file in others for name in _folded_dimensions(file, recipe)}
    dimensions = ({name for _, names in _quantities(file) for name in names} for file in found)
    return [file for file, own in zip(found, dimensions) if own & grid and not own & folded]


def _quantities(file: SourceFile) -> dict[_Quantity, Variable]:
    found = {}
    for variable in file.contents.variables:
        names = frozenset(usual_name(each.name) for each in variable.named_axes if not each.continues)
        if names and all(names) and not variable.is_coordinate and not variable.auxiliary:
            found[variable.name, names] = variable
    return found


def _steps(file: SourceFile) -> int:
    """Return a file's length along time, or along any other axis that the file declares as its sample axis."""
    return max(
        (
            length
            for variable in file.contents.variables
            for axis, (dimension, length) in enumerate(zip(variable.named_axes, variable.data.shape))
            if dimension.continues or axis == variable.axis
        ),
        default=1,
    )


def _has_rows(variable: Variable) -> bool:
    has_samples = bool(variable.dimensions) and variable.axis is not None
    return has_samples or variable.is_time_step or any(each.continues for each in variable.named_axes)


def _are_a_series(files: Sequence[SourceFile], recipe: Recipe, is_continued: bool) -> bool:
    """Whether every file's rows run along time or a declared sample axis, and there is more than one row in all."""
    steps: Counter[str] = Counter()
    for file in files:
        timed = (each for each in file.contents.variables if _has_rows(each))
        main = max(timed, key=lambda each: math.prod(each.data.shape), default=None)
        if main is None:
            return False
        axis = None if recipe.folds else recipe.axes.get(MAIN, main.axis)
        times = [number for number, each in enumerate(main.named_axes) if each.continues]
        if axis not in (None, main.axis, *times):
            return False
        steps[main.name] += _steps(file)
    return is_continued or max(steps.values()) > 1


def _folded_dimensions(file: SourceFile, recipe: Recipe) -> list[str]:
    """Return the two dimensions of ``--sample-axis 0,1``. A file that varies along one of them is not static."""
    axes = max(file.contents.variables, key=lambda each: math.prod(each.data.shape)).named_axes
    numbers = (axis for axis in recipe.folds.get(MAIN, ()) if axis is not None and -len(axes) <= axis < len(axes))
    return [usual_name(axes[axis].name) for axis in numbers]


def _is_a_field(file: SourceFile, others: Sequence[SourceFile], recipe: Recipe, anchors: Collection[str]) -> bool:
    """Whether a ``--field`` names this file, or a variable that only this file has."""
    for pattern in file_patterns(recipe.fields):
        fits = (match_below(pattern, each.source.name, anchors) for each in others)
        if match_below(pattern, file.source.name, anchors) and not any(fits):
            return True
    named = {split_index(part)[0] for where in recipe.fields.values() for part in listed_parts(where)}
    named &= {each.name for each in file.contents.variables}
    return bool(named - {each.name for other in others for each in other.contents.variables})
