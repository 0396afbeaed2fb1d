"""Pairs files when ``--field`` names variables that lie in separate files, such as one for each variable and year.

No pattern says how those files pair. So each file gets a key, from its name or its times, and files with equal keys
give the same rows. ``matches`` asks for the keys.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import file_patterns, split_index
from zarrloader.ingestion.plan.groups import whole_file
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.netcdf.meaning import coordinate_name
from zarrloader.sources.protocol import Variable
from zarrloader.text import suggest

#: The key of each file that holds one variable, by the file's name. None marks a file that pairs with all the others.
Keys = dict[str, str | None]
#: One named variable as each file that holds it has it, by the file's name.
_Holders = dict[str, Variable]
_YEAR_OR_DATE = re.compile(r"\d{4}(?:[-_]?\d\d){0,4}")


def file_keys(names: Sequence[str], inventory: Inventory) -> list[Keys] | None:
    """Return the files' keys for each of the named variables. None if some file has all of them, so that none pair."""
    if (holders := _holders_of(names, inventory)) is None:
        return None
    holders = _with_coordinates_beside_data(holders)
    has_times = any(_times(variable) for own in holders for variable in own.values())
    shared = [len(own) == 1 and has_times and is_static(*own.values()) for own in holders]
    keys = _best_keys([own for own, is_shared in zip(holders, shared) if not is_shared], inventory)
    return [{file: None if is_shared else keys[file] for file in own} for own, is_shared in zip(holders, shared)]


def _holders_of(names: Sequence[str], inventory: Inventory) -> list[_Holders] | None:
    """Find the files that hold each variable.

    None if one file has all the variables, or if some variable is in none.
    """
    holders: list[_Holders] = [{} for _ in names]
    for file in inventory.files if len(set(names)) > 1 else ():
        variables = by_any_name(file)
        if all(name in variables for name in names):
            return None
        for name, own in zip(names, holders):
            if name in variables:
                own[file.source.name] = variables[name]
    if not all(holders) and any(holders) and not set.intersection(*(set(own) for own in holders if own)):
        known = {each.name for file in inventory.files for each in file.contents.variables}
        unknown = names[holders.index({})]
        raise SourceError(f"None of the files has a variable {unknown!r}. {suggest(unknown, sorted(known))}")
    return holders if all(holders) else None


def _with_coordinates_beside_data(holders: list[_Holders]) -> list[_Holders]:
    """Take a named coordinate only from the files of one data variable, since every file has the coordinates."""
    of_data = [own for own in holders if not any(map(coordinate_name, own.values()))]
    beside = (own if own in of_data else next((d for d in of_data if d.keys() <= own.keys()), own) for own in holders)
    return [{file: own[file] for file in files} for own, files in zip(holders, beside)]


def _best_keys(paired: list[_Holders], inventory: Inventory) -> dict[str, str]:
    """Return the keys that leave the fewest files unpaired.

    The first choice is a file's path without the variable's name. The others are its times, and the dates in its name.
    """
    wanted = {file.source.name for file in inventory.files if file.source.url not in inventory.already_stored}
    by_name = _by_name(paired)
    by_times = {file: key for own in paired for file, variable in own.items() if (key := _times(variable))}
    # Dates still pair two files if one lacks a day. A wrong pair would show later, when the rows are joined by time.
    by_dates = {file: " ".join(_YEAR_OR_DATE.findall(file)) for file in by_times}

    def unpaired(keys: dict[str, str]) -> float:
        of_variables = [{keys[file] for file in own} for own in paired]
        if keys is not by_name and any(len(distinct) < len(own) for distinct, own in zip(of_variables, paired)):
            return math.inf
        return sum(key not in each for file, key in keys.items() if file in wanted for each in of_variables)

    return min(by_name, by_times, by_dates, key=unpaired) if by_times.keys() == by_name.keys() else by_name


def by_any_name(file: SourceFile) -> dict[str, Variable]:
    """Return a file's variables both by their paths and by the names that their fields would have."""
    return {**whole_file(file).variables, **{each.name: each for each in file.contents.variables}}


def _by_name(holders: Sequence[_Holders]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for own in holders:
        for file, variable in own.items():
            key = keys.get(file, file)
            keys[file] = key if coordinate_name(variable) else _word(variable).sub("*", key)
    return keys


def _times(variable: Variable) -> str:
    """Return a digest of the coordinate along the variable's samples, or an empty text if there is
    no such coordinate.
    """
    along = variable.dimensions[variable.axis] if variable.dimensions and variable.axis is not None else None
    return along.coordinates.digest if along and along.coordinates else ""


def is_static(variable: Variable) -> bool:
    return bool(variable.dimensions) and variable.axis is None


def without_other_variables(inventory: Inventory, recipe: Recipe) -> Inventory:
    """Drop the files that hold none of the named variables, if it is clear that each file is for one variable.

    The store's recipe may say so. Otherwise every such file must be named after a variable that it holds, because it
    could also be a part of the data whose variables have other names.
    """
    if not (recipe.channel_keys or recipe.shared_files is not None) or file_patterns(recipe.fields):
        return inventory
    names = [split_index(where)[0] for where in recipe.fields.values()]
    wanted, others = list[SourceFile](), list[SourceFile]()
    for file in inventory.files:
        own = by_any_name(file)
        has_one = any(name in own and not coordinate_name(own[name]) for name in names)  # all have the coordinates
        (wanted if has_one else others).append(file)
    are_named_so = all(
        any(_word(each).search(file.source.name) for each in file.contents.variables if not coordinate_name(each))
        for file in others
    )
    if others and (recipe.shared_files is not None or (wanted and are_named_so)):
        return replace(inventory, files=tuple(wanted))
    return inventory


def _word(variable: Variable) -> re.Pattern[str]:
    """Return a regular expression that finds the variable's name in a path."""
    return re.compile(rf"(?<![a-z0-9]){re.escape(variable.name.rpartition('/')[2])}(?![a-z])", re.IGNORECASE)
