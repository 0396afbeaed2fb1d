"""The ``Plan`` of an ingest: its fields, and which source gives which rows.

``planner`` makes it, and ``stream`` reads it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from zarrloader.casting import Cast
from zarrloader.ingestion.plan.interpretation import Reason
from zarrloader.ingestion.plan.segments import RowSegment
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.writing.specs import FieldSpec


class FieldOrigin(Enum):
    """Where a field's values come from, in the words that ``inspect`` prints."""

    VARIABLE = "variable"
    PLACEHOLDER = "placeholder"
    FOLDERS = "folders"
    FILE_NAMES = "file names"
    VARIABLE_NAMES = "variable names"
    TABLE = "table"
    #: The numbers that ingest gives to the series of ``--sample-axis 0,1``.
    COUNTING = "counting"
    #: For ``source_file`` and ``source_row``, and for a stored field that the appended files lack.
    NOWHERE = ""


@dataclass(frozen=True)
class PlannedField:
    """A field as ``writing`` will get it, with where its values come from and how they are converted."""

    spec: FieldSpec
    origin: FieldOrigin
    #: The variable or the label table's column that the field comes from, as the user knows it.
    variable: str = ""
    #: Converts the sources' values to the field's type, and checks that none is lost.
    cast: Cast = field(default_factory=Cast)
    #: Whether appended files may lack the field.
    optional: bool = False
    #: For a field of pictures, the fields of masks that must line up with them.
    masks: tuple[str, ...] = ()
    #: The field's name in the interpretation, if it comes from a variable. Its final name may differ.
    key: str = ""
    #: Whether an append may make the stored field ragged along further axes, as for volumes of a new size.
    may_widen: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def comes_from(self) -> str:
        return self.variable if self.origin is FieldOrigin.VARIABLE else self.origin.value

    def as_ragged(self) -> PlannedField:
        """Return the field with a first axis that may vary in length, unless it is ragged already."""
        spec = self.spec
        if spec.is_ragged:
            return self
        return self.with_spec(
            shape=(None, *spec.shape[1:]), mean_values=math.prod(spec.shape), features=None, source_nonzeros=None
        )

    def with_spec(self, **changes: Any) -> PlannedField:
        return replace(self, spec=replace(self.spec, **changes))


@dataclass(frozen=True)
class Plan:
    """What an ingest will write. Making one reads headers and little else."""

    fields: tuple[PlannedField, ...]
    #: The rows, in order.
    segments: tuple[RowSegment, ...]
    #: The files to add to the store's record: first those that rows come from, and then their partners.
    sources: tuple[Source, ...]
    #: The recipe to record, with the guesses filled in.
    recipe: Recipe
    #: The field that holds the splits that the sources declare.
    split_field: str | None
    #: A digest of the label tables' cells, so that an interrupted ingest is not resumed with other labels.
    labels_digest: str
    #: The columns of the label tables that have no value yet, and so make no field.
    empty_columns: tuple[str, ...]
    #: For each variable that is left out, by name, the reason.
    skipped: Mapping[str, str]
    notices: tuple[str, ...]
    #: Further entries for the store's record, which later appends are aligned with and checked against.
    remembered: Mapping[str, Any] = field(default_factory=dict)
    reasons: tuple[Reason, ...] = ()
    #: The URLs of the files that give static variables, and no rows.
    static_files: tuple[str, ...] = ()

    @property
    def specs(self) -> list[FieldSpec]:
        return [planned.spec for planned in self.fields]
