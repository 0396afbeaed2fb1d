"""Lists the variables that an interpretation takes from each group.

The plan mostly looks at one group of each cohort. The checks of coordinates and units must see every file, and use
this.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from zarrloader.arrays import Array
from zarrloader.ingestion.patterns import SPLIT_WORD, escape
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import CohortChoices, Interpretation
from zarrloader.ingestion.recipe import Axis
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Data, Variable


class TakenVariable(NamedTuple):
    """A field's variable in one group, with its sample axis and the file that it lies in."""

    field: str
    variable: Variable
    axis: Axis
    source: Source


def taken_in(group: VariableGroup, cohort: CohortChoices) -> Iterator[TakenVariable]:
    for field, choice in cohort.choices.items():
        yield TakenVariable(field, choice.select(group).variable, choice.axis, group.source_of(field))


def read_from_source(source: Source, data: Data) -> Array:
    """Open a source and read all of one array. This is for the few that planning needs, such as times and ids."""
    with closing(OpenSource(source)) as file, file.reporting_damage():
        return read_whole(file, data)


def named_fields(interpretation: Interpretation) -> dict[str, str]:
    """Return the ``--field`` values that would take the same variables, for a command in a message."""
    if interpretation.recipe.fields:
        return dict(interpretation.recipe.fields)
    fields = {}
    for key in interpretation.variable_fields:
        variables = [cohort.choices[key].example.variable for cohort in interpretation.cohorts if key in cohort.choices]
        if variables[0].role == "column":
            continue
        names = [escape(variable.name) for variable in variables]
        fields[key] = names[0]
        if interpretation.splits_in_variable_names:
            placeholder = "{split}" if all(re.search(SPLIT_WORD, name) for name in names) else "{split?}"
            fields[key] = re.sub(SPLIT_WORD, placeholder, max(names, key=len), count=1)
    return fields
