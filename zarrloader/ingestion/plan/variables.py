"""Plans the fields that come from variables, and makes the segments that say where their values lie.

``planner`` calls ``plan_variables``. ``agreement`` settles each field's shape and type, and ``features`` lines up its
columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from zarrloader.arrays import TEXT
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.ingestion.plan.agreement import agree_on_field
from zarrloader.ingestion.plan.appending import spelt_as_in
from zarrloader.ingestion.plan.features import FeatureAligner
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.plan.segments import FieldExtract, RowSegment
from zarrloader.ingestion.recipe import Recipe
from zarrloader.manifest.labels import LABEL_NAMES
from zarrloader.sources.dense import MissingTexts
from zarrloader.sources.protocol import Variable
from zarrloader.sources.whole_files import AUDIO, sample_rate_of
from zarrloader.store.store import Store
from zarrloader.text import format_shape, listing, natural_key
from zarrloader.writing.specs import TextAs

_NO_CONSTANTS: Mapping[str, Any] = {}


@dataclass(frozen=True)
class PlannedVariables:
    fields: tuple[PlannedField, ...]
    segments: tuple[RowSegment, ...]
    notices: tuple[str, ...]


class _FieldCollector:
    """Collects what one field's variables declare in all the files: their categories and their feature names."""

    def __init__(self, planned: PlannedField, interpretation: Interpretation, base: Store | None) -> None:
        self.planned = planned
        self.declared_categories: set[tuple[str, ...]] = set()
        has_columns = len(planned.spec.shape) == 1 and not planned.spec.is_ragged
        self.aligner = FeatureAligner(planned.name, interpretation.recipe, base) if has_columns else None

    def finish(self, segments: Sequence[RowSegment]) -> tuple[PlannedField, list[str]]:
        """Return the field with its declared categories and estimates of its size, and notices."""
        planned, notices = self.planned, []
        if self.declared_categories:
            planned = planned.with_spec(text_as=TextAs.CATEGORY, categories=_merged(self.declared_categories))
        if lacking := [segment.source.name for segment in segments if planned.name not in segment.extracts]:
            notices.append(f"{planned.name} is missing in {listing(lacking, 3)}; those rows get missing values.")
        return _with_source_estimates(planned, segments), notices


def plan_variables(interpretation: Interpretation, namer: FieldNamer, base: Store | None) -> PlannedVariables:
    agreed = [agree_on_field(interpretation, key, namer, base) for key in interpretation.variable_fields]
    agreed = [_as_index(planned, interpretation.recipe) for planned in agreed]
    if base is not None:
        agreed = spelt_as_in(base, agreed)
    collectors = {
        key: _FieldCollector(planned, interpretation, base)
        for key, planned in zip(interpretation.variable_fields, agreed)
    }
    segments: Sequence[RowSegment] = _make_segments(interpretation, collectors)
    fields, notices = [], list(_about_sizes(interpretation, agreed))
    for collector in collectors.values():
        if collector.aligner:
            collector.planned, segments, said = collector.aligner.align(collector.planned, segments)
            notices += said
        planned, said = collector.finish(segments)
        fields.append(planned)
        notices += said
    return PlannedVariables(tuple(fields), tuple(segments), tuple(notices))


def _as_index(planned: PlannedField, recipe: Recipe) -> PlannedField:
    """Mark the fields for the series and the step of ``--sample-axis 0,1``, which no appended file may lack."""
    if planned.name not in (recipe.series, recipe.steps):
        return planned
    is_counted = planned.name == recipe.series and recipe.numbers_series
    return replace(planned, optional=False, origin=FieldOrigin.COUNTING if is_counted else planned.origin)


def _about_sizes(interpretation: Interpretation, agreed: Sequence[PlannedField]) -> Iterator[str]:
    """Yield notices that name examples if samples differ in size, or sounds in rate, since one odd file may be the
    cause.
    """
    for key, planned in zip(interpretation.variable_fields, agreed):
        cohorts = [cohort for cohort in interpretation.cohorts if key in cohort.choices]
        shapes = {cohort.choices[key].sample_shape: cohort.example.source_of(key).name for cohort in cohorts}
        if planned.spec.is_ragged and len(shapes) > 1:
            places = " in {}" if len(set(shapes.values())) > 1 else ""
            examples = listing((format_shape(shape) + places.format(name) for shape, name in shapes.items()), 3)
            yield f"The samples of {planned.name} differ in size ({examples}), so it is a ragged field."
    sounds = (group for group, _ in interpretation.groups if group.contents.format == AUDIO)
    rates = {sample_rate_of(group.contents): group.source.name for group in sounds}
    if len(rates) > 1:
        examples = listing((f"{rate:,} Hz in {name}" for rate, name in rates.items()), 3)
        yield f"The sounds differ in sample rate ({examples}). They are not resampled."


def _make_segments(interpretation: Interpretation, collectors: Mapping[str, _FieldCollector]) -> list[RowSegment]:
    segments: list[RowSegment] = []
    rows_before: dict[str, int] = {}
    # Consecutive files mostly share one description of their variables, and can then share their extracts too.
    for (cohort, _), alike in groupby(interpretation.groups, lambda pair: (pair[1], id(pair[0].variables))):
        groups = [group for group, _ in alike]
        shared, found = {}, []
        for key, choice in cohort.choices.items():
            collector, selected = collectors[key], choice.select(groups[0])
            data, categories = selected.variable.data, selected.variable.categories
            if interpretation.recipe.masks_empty_labels and _is_a_text_label(key, selected.variable, groups[0]):
                data, categories = MissingTexts(data, ""), categories and tuple(filter(None, categories))
            extract = FieldExtract(data, choice.axis, selected.sample_pick(choice.axis))
            if collector.aligner:
                collector.aligner.add_source(extract, selected.variable, groups[0].source_of(key).url, len(groups))
            if categories is not None:
                collector.declared_categories.add(categories)
            shared[collector.planned.name] = extract
            found.append((key, collector.planned.name, extract[:3]))
        for group in groups:
            extracts = shared
            if partners := group.partners:
                extracts = shared | {
                    name: FieldExtract(*how, partners[key]) for key, name, how in found if key in partners
                }
            first_row = rows_before.get(group.source.name, 0)
            rows_before[group.source.name] = first_row + cohort.rows
            constants = {SPLIT: group.split} if group.split else _NO_CONSTANTS
            segments.append(RowSegment(group.source, cohort.rows, extracts, constants, first_row))
    return segments


def _is_a_text_label(key: str, variable: Variable, group: VariableGroup) -> bool:
    """Whether an empty text in this variable means "no label". Tables have their own missing values."""
    is_label = (variable.role == "column" or key.lower() in LABEL_NAMES) and not variable.identifier
    return is_label and variable.data.dtype == TEXT and not group.contents.table


def _merged(declared: set[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the categories in the files' own order if all files agree on it, and otherwise in natural order."""
    if len(declared) == 1:
        return tuple(dict.fromkeys(*declared))
    return tuple(sorted(set().union(*declared), key=natural_key))


def _with_source_estimates(planned: PlannedField, segments: Sequence[RowSegment]) -> PlannedField:
    """Add what the headers say about the field's size and sparsity. ``writing`` chooses a layout by that."""
    if planned.spec.is_ragged:
        values = sum(
            each.extracts[planned.name].values(each.rows) for each in segments if planned.name in each.extracts
        )
        return planned.with_spec(mean_values=values / sum(segment.rows for segment in segments))
    arrays = [segment.extracts[planned.name].data for segment in segments if planned.name in segment.extracts]
    counts = [array.nonzeros for array in arrays if array.nonzeros is not None]
    all_sparse = len(counts) == len(segments)
    nonzeros = sum(counts) / sum(segment.rows for segment in segments) if all_sparse else None
    return planned.with_spec(source_nonzeros=nonzeros, source_share=arrays[0].stored_fraction())
