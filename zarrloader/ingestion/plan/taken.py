"""The variables that a reading takes, for the checks that must see every file and not one of each cohort."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from zarrloader.ingestion.plan.groups import Group
from zarrloader.ingestion.plan.reading import CohortReading, Reading
from zarrloader.ingestion.recipe import Axis
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Variable


class Taken(NamedTuple):
    field: str
    variable: Variable
    axis: Axis
    source: Source


def taken_in(group: Group, cohort: CohortReading) -> Iterator[Taken]:
    for field, choice in cohort.choices.items():
        yield Taken(field, choice.select(group).variable, choice.axis, group.source_of(field))


def named_fields(reading: Reading) -> dict[str, str]:
    """The ``--field`` options that take the same variables."""
    if reading.recipe.fields:
        return dict(reading.recipe.fields)
    variables = {field: choice.example.variable for field, choice in reading.cohorts[0].choices.items()}
    return {field: variable.name for field, variable in variables.items() if variable.role != "column"}
