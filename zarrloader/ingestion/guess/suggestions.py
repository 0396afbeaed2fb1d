"""A reading as options that say the same, and the options for reading its arrays the other way."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.interpretation import SPLIT, FieldChoice, Interpretation
from zarrloader.ingestion.plan.volumes import is_of_volumes
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest

#: A larger array is hardly one sample.
_MOST_SAMPLE_VALUES = 1 << 24
#: The last shard is usually shorter than the others. Sequences have more lengths than that.
_LENGTHS_OF_SHARDS = 2


class Suggestion(NamedTuple):
    """One way to go on."""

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
    return "\n".join([heading, *(line for suggestion in suggestions for line in suggestion.lines(already_written))])


class Undecided(SourceError):
    """Only the user can choose between these options."""

    def __init__(self, heading: str, suggestions: Iterable[Suggestion] = ()) -> None:
        self.heading, self.suggestions = heading, list(suggestions)
        super().__init__(offer(heading, self.suggestions, already_written=False))


def spelt_out(request: IngestRequest, interpretation: Interpretation) -> IngestRequest:
    """The request with the reading's axes and folder levels."""
    levels = interpretation.recipe.path_fields or request.recipe.path_fields
    return request.with_recipe(axes=interpretation.recipe.axes, path_fields=levels)


def scalars_left_out(interpretation: Interpretation) -> list[str]:
    """The variables that have one value for a whole group, by the names that their fields would have."""
    groups = [cohort.example for cohort in interpretation.cohorts]
    return [
        key
        for key, variable in groups[0].variables.items()
        if variable.name in interpretation.skipped
        and all(key in group.variables and math.prod(group.variables[key].data.shape) == 1 for group in groups)
    ]


def with_other_sample_axis(request: IngestRequest, interpretation: Interpretation) -> Suggestion | None:
    """Batches where the reading has one sample in each group, and the other way round, if the shapes allow."""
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
