"""Puts the names of cells in one field, although each format has its own word: obs_names, CellID or barcodes."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.arrays import TEXT
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.recipe import Recipe

_OBS_NAMES = "obs_names"


def with_one_field_of_names(
    groups: list[VariableGroup], recipe: Recipe, is_append: bool
) -> tuple[list[VariableGroup], Recipe]:
    """Return the groups with one key for their cells' names, and the recipe that records it for appends.

    Files that agree on a word keep it. An append uses the recorded one, and renames nothing if there is none.
    """
    if not groups[0].contents.holds_cells:
        return groups, recipe
    keys = [_key_of_names(group) for group in groups]
    if not is_append and (found := set(keys) - {None}):
        recipe = replace(recipe, cell_names=found.pop() if len(found) == 1 else _OBS_NAMES)
    if (name := recipe.cell_names) is None:
        return groups, recipe
    return [
        group
        if name in group.variables
        else replace(group, variables={name if key == own else key: each for key, each in group.variables.items()})
        for group, own in zip(groups, keys)
    ], recipe


def _key_of_names(group: VariableGroup) -> str | None:
    return next((key for key, each in group.variables.items() if each.identifier and each.data.dtype == TEXT), None)
