"""The ``Interpretation``: how to read the sources, with nothing left open. The guess makes it, and the planner follows
it.

The sources are divided into groups of variables that describe the same rows, usually one group for each file. Groups
whose variables have the same names, shapes and types form a "cohort", and the choices are made once for each cohort.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.selection import SelectedVariable, Selector
from zarrloader.ingestion.recipe import Axis, Recipe
from zarrloader.sources.file import Source


class Reason(NamedTuple):
    """The answer of one guessing rule, as ``inspect`` shows it."""

    about: str
    answer: str
    confidence: str
    because: str


@dataclass(frozen=True)
class FieldChoice:
    """The variable that a field comes from in one cohort, and that variable's sample axis."""

    #: Finds the variable in any group of the cohort.
    selector: Selector
    #: What the selector finds in the cohort's first group.
    example: SelectedVariable
    axis: Axis

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.example.sample_shape(self.axis)

    def select(self, group: VariableGroup) -> SelectedVariable:
        return self.selector.select(group).with_axes(len(self.example.shape))


@dataclass(frozen=True, eq=False)
class CohortChoices:
    """How to read each group of one cohort."""

    #: The cohort's first group.
    example: VariableGroup
    #: The number of rows in each group.
    rows: int
    #: The choice for each field that the cohort has.
    choices: Mapping[str, FieldChoice]


@dataclass(frozen=True)
class Interpretation:
    #: The options, with the guesses filled in, that would read further files the same way.
    recipe: Recipe
    #: The files that the rows are said to come from.
    sources: tuple[Source, ...]
    #: The other files that give values to those rows, as masks do to their images.
    partners: tuple[Source, ...]
    #: The names of the fields that come from variables. The main field is the first.
    variable_fields: tuple[str, ...]
    #: Each group that has rows, in order, with the choices of its cohort.
    groups: tuple[tuple[VariableGroup, CohortChoices], ...]
    #: For each folder level that is a field, the folder of each of the ``sources``.
    folders: Mapping[str, list[str]]
    labels: JoinedLabels | None = None
    #: For each variable that is left out, by name, the reason.
    skipped: Mapping[str, str] = field(default_factory=dict)
    #: For each file that is left out because it has no partner, by URL, the cause.
    left_out: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    reasons: tuple[Reason, ...] = ()
    #: The fields of image files that are stored as arrays of their pixels.
    image_arrays: tuple[str, ...] = ()

    @cached_property
    def cohorts(self) -> list[CohortChoices]:
        return list(dict.fromkeys(cohort for _, cohort in self.groups))

    @property
    def splits_in_variable_names(self) -> bool:
        return any(group.split for group, _ in self.groups)
