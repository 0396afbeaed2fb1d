"""Join a label table to the files that are being read, or to their samples."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.labels.keys import KeyField, Samples, join_by_name, key_by_file
from zarrloader.ingestion.labels.matching import FileMatcher
from zarrloader.ingestion.labels.table import KeyedTable, Table, read_table
from zarrloader.ingestion.labels.tags import example_of_tags
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import Origin, Plan, PlannedField
from zarrloader.ingestion.plan.portion import SourcePortion, Wanted
from zarrloader.ingestion.plan.reading import SPLIT, Reading
from zarrloader.ingestion.plan.variables import PlannedVariables, plan_variables
from zarrloader.ingestion.recipe import MULTIHOT
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.store.store import Store
from zarrloader.writing.geometry import laid_out
from zarrloader.writing.specs import TextAs

_READING_MEMORY = 256 << 20
#: In such a column, 1,2 is likelier two tags than a decimal.
_NAMED_LIKE_TAGS = re.compile(r".*(tags?|labels?|class(es)?|categories)", re.IGNORECASE)


class LabelTables(NamedTuple):
    table: Table
    files: FileMatcher
    by_file: KeyedTable | None

    @property
    def name_files(self) -> bool:
        return bool(self.by_file and not self.by_file.repeats and len(self.files.items) > 1)


class LabelWay(NamedTuple):
    description: str
    #: The whole value of ``--labels``.
    labels: tuple[str, ...]
    #: The URLs of the files that it takes.
    used: frozenset[str]


def propose_labels(passed_over: Sequence[Source], reading: Reading, request: IngestRequest) -> list[LabelWay]:
    return []


def open_tables(files: Sequence[SourceFile], request: IngestRequest, base: Store | None) -> LabelTables | None:
    if not request.recipe.labels:
        return None
    table = read_table(request.recipe.labels[0], request.storage_options, request.recipe.encoding)
    matcher = FileMatcher([file.source.name for file in files])
    return LabelTables(table, matcher, key_by_file(table, matcher))


def with_labels(reading: Reading, tables: LabelTables | None, base: Store | None) -> Reading:
    if tables is None:
        return reading
    labels = _join_table(*tables, reading, base)
    return replace(reading, labels=labels, recipe=replace(reading.recipe, labels=(tables.table.origin,)))


def _join_table(
    table: Table, files: FileMatcher, by_file: KeyedTable | None, reading: Reading, base: Store | None
) -> JoinedLabels:
    """``by_file`` is the table as it names the files, if it does at all."""
    has_tags = MULTIHOT in reading.recipe.dtypes.values()
    labels = join_by_name(
        table, files, by_file, partial(_samples, files, reading, base), has_tags, base.fields if base else ()
    )
    # An append may have its encoding from an earlier table, which the user should hear of.
    if table.encoding_notice and (reading.recipe.encoding is None or base is not None):
        return replace(labels, notices=(table.encoding_notice, *labels.notices))
    return labels


def tag_hints(labels: JoinedLabels | None, plan: Plan, request: IngestRequest) -> Iterator[str]:
    """For a new store: the command for each column that seems to list several tags."""
    for planned in plan.fields:
        if labels is None or planned.origin is not Origin.TABLE or planned.name in (SPLIT, *request.recipe.dtypes):
            continue
        cells = labels.columns[planned.variable]
        if planned.spec.dtype == TEXT:
            example = example_of_tags(cells)
        else:
            example = next((cell for cell in cells if "," in cell and _NAMED_LIKE_TAGS.fullmatch(planned.name)), None)
        if example:
            as_tags = request.with_recipe(dtypes={**request.recipe.dtypes, planned.name: MULTIHOT})
            yield (
                f"{planned.name} seems to list several tags, as in {example!r}, but each cell is taken as one value. "
                f"For a column of 0 and 1 for each tag:\n  {as_tags.command_to_redo()}"
            )


def _samples(files: FileMatcher, reading: Reading, base: Store | None) -> Samples:
    placeholders = reading.groups[0][0].placeholders or {}
    namer = Namer()
    for name in (*placeholders, *reading.folders):  # as the planner will, so that the key has its final name
        namer.claim(name)
    variables = plan_variables(reading, namer, base)
    keys = [planned for planned in variables.fields if not planned.spec.shape and planned.spec.dtype.kind in "Oiu"]
    fields = [KeyField(name, cache(partial(_placeholder_values, name, reading))) for name in placeholders]
    fields += [
        KeyField(key.name, cache(partial(_read_as_text, key, variables)), _is_declared_identifier(key))
        for key in sorted(keys, key=_likeliest_first)
    ]
    numbers = {name: number for number, name in enumerate(files.items)}
    file_of_group = [numbers[group.source.name] for group, _ in reading.groups]
    return Samples(np.repeat(file_of_group, [cohort.rows for _, cohort in reading.groups]), fields)


def _placeholder_values(name: str, reading: Reading) -> list[str | None]:
    return [(group.placeholders or {})[name] for group, cohort in reading.groups for _ in range(cohort.rows)]


def _is_declared_identifier(planned: PlannedField) -> bool:
    return planned.spec.text_as is TextAs.STRINGS


def _likeliest_first(planned: PlannedField) -> tuple[bool, bool]:
    return not _is_declared_identifier(planned), planned.spec.dtype != TEXT


def _read_as_text(planned: PlannedField, variables: PlannedVariables) -> list[str | None]:
    rows = sum(segment.rows for segment in variables.segments)
    portion = SourcePortion([Wanted(planned, laid_out(planned.spec))], variables.segments, 0, rows, _READING_MEMORY)
    values = (value for slab in portion.slabs() for value in slab[planned.name].to_dense().tolist())
    return [None if value is None else str(value) for value in values]
