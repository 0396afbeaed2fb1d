"""Makes the ``Plan`` for an ``Interpretation``. It reads no values from the sources, and writes nothing.

It gathers the fields from variables, paths and label tables, applies ``--dtype``, fits the fields to the store in an
append, and adds ``source_file`` and ``source_row``. ``prepare`` calls it, and the guess does to test its proposals.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import UsageError
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.ingestion.plan.agreement import described
from zarrloader.ingestion.plan.appending import fit_to_store
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.label_fields import from_table
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.path_fields import (
    from_folders,
    from_placeholders,
    from_recording_names,
    from_variable_names,
)
from zarrloader.ingestion.plan.plan import FieldOrigin, Plan, PlannedField
from zarrloader.ingestion.plan.segments import FieldExtract, RowSegment, SegmentConstants
from zarrloader.ingestion.plan.variables import plan_variables
from zarrloader.ingestion.recipe import ARRAY, EVERY_FLOAT, MULTIHOT, RAGGED
from zarrloader.media import CONTENTS
from zarrloader.order.randomness import derive
from zarrloader.rows import Ragged
from zarrloader.sources.dense import in_memory
from zarrloader.sources.file import Source
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import format_shape, suggest
from zarrloader.writing.specs import TextAs, provenance_specs

_TEXT_AS = {"category": TextAs.CATEGORY, "text": TextAs.STRINGS}


def make_plan(
    interpretation: Interpretation, base: Store | None, shuffle: bool = False, complete: Collection[str] = ()
) -> Plan:
    """Make the plan. With ``shuffle``, the rows of each declared split are put together, to be shuffled separately.

    In an append, the ``complete`` fields are known to have no missing value, so they keep their stored integer types.
    """
    namer = FieldNamer()
    # Fields from paths claim their names first, so that beside class folders it is a variable called label that is
    # renamed.
    metadata = [
        from_placeholders(interpretation, namer, base),
        from_folders(interpretation, namer, base),
        from_variable_names(interpretation, namer),
    ]
    variables = plan_variables(interpretation, namer, base)
    if interpretation.labels:
        metadata.append(from_table(interpretation.labels, interpretation, namer, base))
    metadata.insert(0, from_recording_names(interpretation, namer, base))

    annotated = [planned for each in metadata for planned in each.fields]
    split_field = SPLIT if any(planned.name == SPLIT for planned in annotated) else None
    if split_field is None and interpretation.labels and interpretation.labels.split_column:
        split_field = next(
            each.name for each in metadata[-1].fields if each.variable == interpretation.labels.split_column
        )
    fields = with_asked_types([*variables.fields, *annotated], interpretation.recipe.dtypes)
    skipped = dict(interpretation.skipped)
    notices = [*interpretation.notices, *namer.notices, *variables.notices]
    notices += [line for each in metadata for line in each.notices]
    if base is not None:
        fitted = fit_to_store(base, fields, variables.segments[0], complete)
        fields = fitted.fields
        skipped |= fitted.skipped
        notices += fitted.notices

    first_code = len(base.categories(SOURCE_FILE)) if base else 0
    of_sources = _in_field_types(fields, [each.of_sources for each in metadata])
    of_groups = _in_field_types(fields, [each.of_groups for each in metadata])
    of_sources[SOURCE_FILE] = first_code + np.arange(len(interpretation.sources))
    of_rows = {name: values for each in metadata for name, values in each.of_rows.items()}
    segments = _with_metadata(variables.segments, interpretation.sources, of_sources, of_groups, of_rows)
    if shuffle and split_field:
        segments = _split_by_split(segments)

    sources = (*interpretation.sources, *interpretation.partners)
    return Plan(
        fields=(*fields, *_provenance(sources)),
        segments=tuple(segments),
        sources=sources,
        recipe=interpretation.recipe,
        split_field=split_field,
        labels_digest=derive(json.dumps(interpretation.labels.columns)) if interpretation.labels else "",
        empty_columns=interpretation.labels.empty if interpretation.labels else (),
        skipped=skipped,
        notices=tuple(notices),
        reasons=interpretation.reasons,
    )


def with_asked_types(fields: Sequence[PlannedField], dtypes: Mapping[str, str]) -> list[PlannedField]:
    """Apply ``--dtype`` to the fields."""
    by_name = {planned.name: planned for planned in fields}
    floats = (name for name, planned in by_name.items() if planned.spec.dtype.kind == "f" and EVERY_FLOAT in dtypes)
    asked = {name: dtypes[EVERY_FLOAT] for name in floats} | dict(dtypes)
    asked.pop(EVERY_FLOAT, None)
    for name, wanted in asked.items():
        if name not in by_name:
            raise UsageError(f"--dtype names no field {name!r}. {suggest(name, by_name)}")
        by_name[name] = _with_type(by_name[name], wanted)
    return list(by_name.values())


def _with_type(planned: PlannedField, wanted: str) -> PlannedField:
    option, spec = f"--dtype {planned.name}={wanted}", planned.spec
    if wanted == MULTIHOT:
        if planned.origin is not FieldOrigin.TABLE:
            raise UsageError(f"{option} is for a column of a label table. Give the tags in one, with --labels.")
        return planned
    if wanted in _TEXT_AS:
        if spec.shape:
            raise UsageError(
                f"{option} needs one value in each sample, and a sample is {format_shape(spec.shape)}. "
                "Leave the option out, or pick one value with an index, as in --field y=X[:,0]."
            )
        return planned.with_spec(dtype=TEXT, text_as=_TEXT_AS[wanted])
    if wanted in CONTENTS:
        if spec.dtype != np.uint8 or len(spec.shape) != 1:
            raise UsageError(f"{option} is for the bytes of files, and a sample of this field is {described(spec)}.")
        return planned.as_ragged().with_spec(content=wanted, content_is_asked=True)
    if wanted == ARRAY:
        if spec.content or not spec.shape:
            raise UsageError(f"{option} is for an ingest of image files. Decode others, and give arrays to zl.write.")
        return planned
    if wanted == RAGGED:
        if not spec.shape:
            raise UsageError(f"{option} needs an array in each sample. If each file is one, give --sample-axis none.")
        return planned.as_ragged()
    if spec.content:
        raise UsageError(f"{option}: the field is {described(spec)}, which stays encoded. Cast it in a transform.")
    if spec.dtype.kind not in NUMBER_KINDS:
        raise UsageError(f"{option}: only numbers can be cast, and this field holds none. Leave the option out.")
    rounding = Cast(may_round=True, advice=": it would overflow or lose a fraction. Choose a wider --dtype.")
    return replace(planned.with_spec(dtype=np.dtype(wanted)), cast=rounding)


def _in_field_types(fields: Sequence[PlannedField], columns: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Cast the values of metadata fields to those fields' final types, and drop the values of
    fields that are not kept.
    """
    found = {name: values for each in columns for name, values in each.items()}
    return {
        planned.name: planned.cast.apply(found[planned.name], planned.spec.dtype, f"In {planned.name}")
        for planned in fields
        if planned.name in found
    }


def _with_metadata(
    segments: Sequence[RowSegment],
    sources: Sequence[Source],
    of_sources: Mapping[str, Array],
    of_groups: Mapping[str, Array],
    of_rows: Mapping[str, Array | Ragged],
) -> list[RowSegment]:
    """Give each segment its values of the fields that come from paths and label tables."""
    numbers = {source.name: number for number, source in enumerate(sources)}
    annotated, start = [], 0
    for place, segment in enumerate(segments):
        stop = start + segment.rows
        constants = SegmentConstants(segment.constants, of_sources, numbers[segment.source.name], of_groups, place)
        extracts = segment.extracts
        if of_rows:
            extracts = {
                **extracts,
                **{name: FieldExtract(in_memory(values[start:stop]), 0) for name, values in of_rows.items()},
            }
        annotated.append(RowSegment(segment.source, segment.rows, extracts, constants, segment.first_row))
        start = stop
    return annotated


def _split_by_split(segments: list[RowSegment]) -> list[RowSegment]:
    """Sort the segments by their split, with the splits in the order in which they first occur."""
    by_split = grouped(segments, lambda segment: segment.constants.get(SPLIT))
    return [segment for together in by_split.values() for segment in together]


def _provenance(sources: Sequence[Source]) -> list[PlannedField]:
    given = (source.name for source in sources)
    names = tuple(name if name.isascii() else name.encode(errors="backslashreplace").decode() for name in given)
    return [PlannedField(spec, FieldOrigin.NOWHERE) for spec in provenance_specs(names)]
