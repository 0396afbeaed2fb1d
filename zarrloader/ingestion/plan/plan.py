"""The plan of an ingest: its fields, and which source gives which rows."""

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
    """Where a field's values come from, as ``inspect`` says it."""

    VARIABLE = "variable"
    PLACEHOLDER = "placeholder"
    FOLDERS = "folders"
    FILE_NAMES = "file names"
    VARIABLE_NAMES = "variable names"
    TABLE = "table"
    COUNTING = "counting"
    #: Provenance, and a field of the store that appended files lack.
    NOWHERE = ""


@dataclass(frozen=True)
class PlannedField:
    spec: FieldSpec
    origin: FieldOrigin
    #: The variable as the user knows it, if the field comes from one.
    variable: str = ""
    cast: Cast = field(default_factory=Cast)
    #: Whether appended files may lack it.
    optional: bool = False
    #: For pictures: the fields that must lie on them.
    masks: tuple[str, ...] = ()
    #: Its name in the reading, if it comes from a variable.
    key: str = ""
    #: Whether an append may let the stored field vary along further axes.
    may_widen: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def comes_from(self) -> str:
        return self.variable if self.origin is FieldOrigin.VARIABLE else self.origin.value

    def as_ragged(self) -> PlannedField:
        """Along its first axis, unless another varies already."""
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
    fields: tuple[PlannedField, ...]
    segments: tuple[RowSegment, ...]
    #: The files that the store's record gains: those that rows come from, then their partners.
    sources: tuple[Source, ...]
    recipe: Recipe
    #: The field that holds the splits that the sources declare.
    split_field: str | None
    #: Changes with any cell of the label table that is used.
    labels_digest: str
    #: The columns of the label table that have no value yet, and so make no field.
    empty_columns: tuple[str, ...]
    #: Why variables are left out, by name.
    skipped: Mapping[str, str]
    notices: tuple[str, ...]
    #: Further keys for the store's record, by which appended files are aligned and checked.
    remembered: Mapping[str, Any] = field(default_factory=dict)
    reasons: tuple[Reason, ...] = ()
    #: The URLs of the files that give static variables, and no rows.
    static_files: tuple[str, ...] = ()

    @property
    def specs(self) -> list[FieldSpec]:
        return [planned.spec for planned in self.fields]
