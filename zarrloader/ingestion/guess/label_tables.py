"""Connects the ``labels`` package to the guess: opens the tables of ``--labels``, and joins them to the sources.

It tells ``labels`` what a table could identify samples by, which may mean reading a variable of identifiers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.labels.join import EarlierLabels, JoinedLabels, join_tables
from zarrloader.ingestion.labels.one_table import TableJoiner
from zarrloader.ingestion.labels.proposing import LabelSuggestion, propose
from zarrloader.ingestion.labels.samples import KeyField, SampleFields, SampleLookup
from zarrloader.ingestion.labels.table import LabelTable, read_tables
from zarrloader.ingestion.labels.tags import example_of_tags
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.plan import FieldOrigin, Plan, PlannedField
from zarrloader.ingestion.plan.portion import FieldToRead, SourcePortion
from zarrloader.ingestion.plan.variables import PlannedVariables, plan_variables
from zarrloader.ingestion.recipe import MULTIHOT
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.writing.geometry import laid_out
from zarrloader.writing.specs import TextAs

_READING_MEMORY = 256 << 20
#: In a column with such a name, the cell 1,2 is more likely two tags than a decimal number.
_NAMED_LIKE_TAGS = re.compile(r".*(tags?|labels?|class(es)?|categories)", re.IGNORECASE)


class OpenedLabelTables:
    """The label tables of an ingest.

    They are opened early, because a line for each file shows that a file is a sample.
    """

    def __init__(self, sources: Sequence[Source], request: IngestRequest, base: Store | None) -> None:
        recipe = request.recipe
        self.tables = read_tables(recipe.labels, request.storage_options, recipe.encoding)
        #: This must be set before a table is joined to samples.
        self.interpretation: Interpretation
        names = [source.name for source in sources]
        self.joiner = TableJoiner(
            SampleLookup(names, lambda: _sample_fields(names, self.interpretation, base)),
            root=base.sources()["root"] if base else sources[0].url.removesuffix(names[0]).rstrip("/"),
            stored=base.categories(SOURCE_FILE).tolist() if base else (),
            tags=[name for name, dtype in recipe.dtypes.items() if dtype == MULTIHOT],
            known_columns=recipe.label_columns,
        )

    @property
    def name_files(self) -> bool:
        """Whether there are several files, and some table has one line for each."""
        return len(self.joiner.samples.names) > 1 and any(map(self.joiner.names_files, self.tables))


def open_tables(files: Sequence[SourceFile], request: IngestRequest, base: Store | None) -> OpenedLabelTables | None:
    return OpenedLabelTables([file.source for file in files], request, base) if request.recipe.labels else None


def with_labels(interpretation: Interpretation, opened: OpenedLabelTables | None, base: Store | None) -> Interpretation:
    """Join the tables, and return the interpretation with their columns."""
    if opened is None:
        return interpretation
    opened.interpretation, recipe = interpretation, interpretation.recipe
    from_paths = _from_paths(opened.joiner.samples.names, interpretation)
    labels = join_tables(opened.tables, opened.joiner, from_paths, EarlierLabels.of(base, recipe))
    # An append may have inherited its encoding from an earlier table, so it always says which one was used.
    if recipe.encoding is None or base is not None:
        said = [table.encoding_notice for table in opened.tables if table.encoding_notice][:1]
        labels = replace(labels, notices=(*said, *labels.notices))
    recipe = replace(
        recipe,
        labels=tuple(dict.fromkeys(table.location for table in opened.tables)),
        label_columns=tuple(dict.fromkeys([*recipe.label_columns, *labels.columns])),
        unlabelled=tuple(sorted({*recipe.unlabelled, *labels.unlabelled})),
    )
    return replace(_without_path_fields(interpretation, labels.completed), labels=labels, recipe=recipe)


def propose_labels(
    passed_over: Sequence[Source], interpretation: Interpretation, request: IngestRequest
) -> list[LabelSuggestion]:
    """Return the values of ``--labels`` that would use some of the files that were passed over, the best first."""
    if not passed_over:
        return []
    opened = OpenedLabelTables(interpretation.sources, request, None)
    opened.interpretation, joiner = interpretation, opened.joiner
    from_paths = cache(partial(_from_paths, joiner.samples.names, interpretation))
    rows = sum(cohort.rows for _, cohort in interpretation.groups)

    def join(tables: Sequence[LabelTable]) -> JoinedLabels:
        return join_tables(tables, joiner, from_paths(), EarlierLabels())

    return propose(passed_over, opened.tables, joiner, rows, join, request)


def _from_paths(names: Sequence[str], interpretation: Interpretation) -> dict[str, Sequence[str]]:
    """Return each file's split and class, as far as folders or placeholders give them."""
    found: dict[str, Sequence[str]] = {
        name: interpretation.folders[name] for name in (SPLIT, LABEL) if name in interpretation.folders
    }
    for name in {SPLIT, LABEL} & set(interpretation.groups[0][0].placeholders or ()):
        pairs = {(group.source.name, (group.placeholders or {})[name]) for group, _ in interpretation.groups}
        if len(of_file := dict(pairs)) == len(pairs):
            found[name] = [of_file.get(file) or "" for file in names]
    return found


def _without_path_fields(interpretation: Interpretation, names: Sequence[str]) -> Interpretation:
    """Drop these fields from the folders and placeholders, because completed columns of the tables replace them."""
    groups = interpretation.groups
    if set(names) & set(groups[0][0].placeholders or ()):
        kept = ({k: v for k, v in (group.placeholders or {}).items() if k not in names} for group, _ in groups)
        groups = tuple((replace(group, placeholders=own), cohort) for (group, cohort), own in zip(groups, kept))
    folders = {name: cells for name, cells in interpretation.folders.items() if name not in names}
    return replace(interpretation, folders=folders, groups=groups)


def tag_hints(labels: JoinedLabels | None, plan: Plan, request: IngestRequest) -> Iterator[str]:
    """Yield a hint with a command for each column of a label table that seems to list several tags in a cell."""
    for planned in plan.fields:
        if labels is None or planned.origin is not FieldOrigin.TABLE or planned.name in (SPLIT, *request.recipe.dtypes):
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


def _sample_fields(names: Sequence[str], interpretation: Interpretation, base: Store | None) -> SampleFields:
    """Return the fields that a table could identify samples by. Their values are read only when they are needed."""
    placeholders = interpretation.groups[0][0].placeholders or {}
    namer = FieldNamer()
    for name in (*placeholders, *interpretation.folders):  # the planner does the same, so the key gets its final name
        namer.claim(name)
    variables = plan_variables(interpretation, namer, base)
    keys = [planned for planned in variables.fields if not planned.spec.shape and planned.spec.dtype.kind in "Oiu"]
    fields = [KeyField(name, cache(partial(_placeholder_values, name, interpretation))) for name in placeholders]
    fields += [
        KeyField(key.name, cache(partial(_read_as_text, key, variables)), _is_declared_identifier(key))
        for key in sorted(keys, key=_likeliest_first)
    ]
    numbers = {name: number for number, name in enumerate(names)}
    file_of_group = [numbers[group.source.name] for group, _ in interpretation.groups]
    return SampleFields(np.repeat(file_of_group, [cohort.rows for _, cohort in interpretation.groups]), fields)


def _placeholder_values(name: str, interpretation: Interpretation) -> list[str | None]:
    return [(group.placeholders or {})[name] for group, cohort in interpretation.groups for _ in range(cohort.rows)]


def _is_declared_identifier(planned: PlannedField) -> bool:
    return planned.spec.text_as is TextAs.STRINGS


def _likeliest_first(planned: PlannedField) -> tuple[bool, bool]:
    return not _is_declared_identifier(planned), planned.spec.dtype != TEXT


def _read_as_text(planned: PlannedField, variables: PlannedVariables) -> list[str | None]:
    rows = sum(segment.rows for segment in variables.segments)
    portion = SourcePortion(
        [FieldToRead(planned, laid_out(planned.spec))], variables.segments, 0, rows, _READING_MEMORY
    )
    values = (value for slab in portion.slabs() for value in slab[planned.name].to_dense().tolist())
    return [None if value is None else str(value) for value in values]
