"""A way to read the sources, with nothing left open. Guessing makes one, and the planner follows it."""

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

#: The field whose values become the splits of the first manifest, and the one that class folders give.
SPLIT, LABEL = "split", "label"


class Reason(NamedTuple):
    """A rule's answer, as ``inspect`` shows it."""

    about: str
    answer: str
    confidence: str
    because: str


@dataclass(frozen=True)
class FieldChoice:
    """A field's variable and sample axis, in groups that are alike."""

    selector: Selector
    #: What the selector finds in the first of those groups.
    example: SelectedVariable
    axis: Axis

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.example.sample_shape(self.axis)

    def select(self, group: VariableGroup) -> SelectedVariable:
        return self.selector.select(group).with_axes(len(self.example.shape))


@dataclass(frozen=True, eq=False)
class CohortChoices:
    """How to read a cohort: the groups whose variables have the same names, shapes and types."""

    example: VariableGroup
    #: In each group.
    rows: int
    choices: Mapping[str, FieldChoice]


@dataclass(frozen=True)
class Interpretation:
    #: The options, guesses included, that read further files the same way.
    recipe: Recipe
    #: The files that rows are said to come from, and the other files that give values to them.
    sources: tuple[Source, ...]
    partners: tuple[Source, ...]
    #: The fields that come from variables, the main one first.
    variable_fields: tuple[str, ...]
    #: Each group that has rows, in order.
    groups: tuple[tuple[VariableGroup, CohortChoices], ...]
    #: For each folder level that is a field, every source's folder.
    folders: Mapping[str, list[str]]
    labels: JoinedLabels | None = None
    #: Why variables are left out, by name.
    skipped: Mapping[str, str] = field(default_factory=dict)
    #: The cause for each file that is left out for want of a partner, by URL.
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
