"""Suggestions, which are commands that a message offers the user, and the error that asks to choose among them.

It also makes the most common suggestion: reading each array as one sample in place of many, or the other way round.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.ingestion.plan.interpretation import FieldChoice, Interpretation
from zarrloader.ingestion.plan.volumes import is_of_volumes
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest

#: An array with more values than this is not offered as one sample.
_MOST_SAMPLE_VALUES = 1 << 24
#: Files that are parts of one array have at most two lengths, as only the last is shorter. Sequences have more.
_LENGTHS_OF_SHARDS = 2


class Suggestion(NamedTuple):
    """A request that the user could run instead, with a few words on what it does."""

    description: str
    request: IngestRequest

    @property
    def has_splits(self) -> bool:
        recipe = self.request.recipe
        return SPLIT in (recipe.path_fields or ()) or any(f"{{{SPLIT}}}" in where for where in recipe.fields.values())

    def lines(self, already_written: bool) -> list[str]:
        command = self.request.command_to_redo() if already_written else self.request.command()
        return [f"  {self.description}:", f"    {command}"]


def offer(heading: str, suggestions: Iterable[Suggestion], already_written: bool) -> str:
    """Format a message with a command for each suggestion. With ``already_written``, the commands have --overwrite."""
    return "\n".join([heading, *(line for suggestion in suggestions for line in suggestion.lines(already_written))])


class Undecided(SourceError):
    """The ingest cannot go on until the user chooses one of the suggested commands."""

    def __init__(self, heading: str, suggestions: Iterable[Suggestion] = ()) -> None:
        self.heading, self.suggestions = heading, list(suggestions)
        super().__init__(offer(heading, self.suggestions, already_written=False))


def spelt_out(request: IngestRequest, interpretation: Interpretation) -> IngestRequest:
    """Return the request with the interpretation's sample axes and folder levels as explicit options."""
    levels = interpretation.recipe.path_fields or request.recipe.path_fields
    return request.with_recipe(axes=interpretation.recipe.axes, path_fields=levels)


def scalars_left_out(interpretation: Interpretation) -> list[str]:
    """Return the field names of the variables that were left out and have one value in each group."""
    groups = [cohort.example for cohort in interpretation.cohorts]
    return [
        key
        for key, variable in groups[0].variables.items()
        if variable.name in interpretation.skipped
        and all(key in group.variables and math.prod(group.variables[key].data.shape) == 1 for group in groups)
    ]


def with_other_sample_axis(request: IngestRequest, interpretation: Interpretation) -> Suggestion | None:
    """Suggest batches if each group is read as one sample, and the reverse.

    None if the shapes or the format forbid it.
    """
    main_key = interpretation.variable_fields[0]
    choices = interpretation.cohorts[0].choices
    main, companions = choices[main_key], {key: each for key, each in choices.items() if key != main_key}
    variable = main.example.variable
    is_fixed = variable.axis is not None or is_of_volumes(interpretation)
    if is_fixed or variable.cell_axes or variable.data.elements or main.example.pick:
        return None
    axes = _as_batches(main, companions) if main.axis is None else _as_samples(main, companions, interpretation)
    if axes is None:
        return None
    description = "each array as many samples" if main.axis is None else "each array as one sample"
    return Suggestion(description, spelt_out(request, interpretation).with_recipe(axes=axes))


def _as_batches(main: FieldChoice, companions: dict[str, FieldChoice]) -> dict[str, Axis] | None:
    shape = main.example.shape
    if not shape or shape[0] == 1:
        return None
    axes: dict[str, Axis] = {MAIN: 0}
    for key, choice in companions.items():
        if choice.example.shape[:1] != shape[:1]:
            axes[key] = None
    return axes


def _as_samples(
    main: FieldChoice, companions: dict[str, FieldChoice], interpretation: Interpretation
) -> dict[str, Axis] | None:
    shape = main.example.shape
    if len(interpretation.groups) == 1 or all(cohort.rows == 1 for cohort in interpretation.cohorts):
        return None
    if 1 < len(interpretation.cohorts) <= _LENGTHS_OF_SHARDS:
        return None
    for choice in companions.values():
        one_value_a_row = choice.axis is not None and not choice.sample_shape
        if one_value_a_row and (main.sample_shape or choice.example.variable.data.dtype == TEXT):
            return None
    return {MAIN: None} if math.prod(shape) <= _MOST_SAMPLE_VALUES else None
