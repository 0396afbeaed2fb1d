"""Ask each recogniser in turn, and put their answers together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.candidates import find_candidates, size_of
from zarrloader.ingestion.guess.companions import LeftOut, place_companion
from zarrloader.ingestion.guess.folders import Folders, read_folders
from zarrloader.ingestion.guess.main_axis import OneSampleEach, SizedCohort, guess_main_axes
from zarrloader.ingestion.guess.split_variables import find_split_variables, make_groups
from zarrloader.ingestion.guess.table_key import join_table
from zarrloader.ingestion.labels.matching import FileMatcher
from zarrloader.ingestion.labels.table import read_table
from zarrloader.ingestion.plan.groups import Group
from zarrloader.ingestion.plan.reading import LABEL, SPLIT, CohortReading, Reading
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.store import Store

_MOST_NOTICES = 20


def guess_reading(files: Sequence[SourceFile], request: IngestRequest, base: Store | None) -> Reading:
    """``base`` is the store that is appended to."""
    sources = [file.source for file in files]
    folders = read_folders(sources, request.recipe)
    one_each = OneSampleEach.CLASS_FOLDERS if LABEL in folders.values else None
    if request.recipe.labels is None:
        return _read_variables(files, request, base, folders, one_each)

    table = read_table(request.recipe.labels, request.storage_options)
    matcher = FileMatcher([source.name for source in sources])
    by_file = table.keyed_by(matcher)
    if one_each is None and by_file and not by_file.repeats and len(files) > 1:
        one_each = OneSampleEach.LABEL_TABLE
    reading = _read_variables(files, request, base, folders, one_each)
    labels = join_table(table, matcher, by_file, reading, base)
    return replace(reading, labels=labels, recipe=replace(reading.recipe, labels=table.origin))


def _read_variables(
    files: Sequence[SourceFile],
    request: IngestRequest,
    base: Store | None,
    folders: Folders,
    one_each: OneSampleEach | None,
) -> Reading:
    recipe = request.recipe
    split_variables = {}
    if not recipe.fields and SPLIT not in folders.values:
        split_variables = find_split_variables(files, store_has_splits=base is not None and SPLIT in base.fields)
    groups = make_groups(files, split_variables)
    found = find_candidates(groups, recipe.fields)
    axes = guess_main_axes(found, request, one_each)

    filled = [sized for sized in axes.sized if sized.rows]
    if not filled:
        raise SourceError(f"The sources hold no rows: {axes.sized[0].main.example.describe()} is empty.")
    if not recipe.fields:
        _refuse_to_leave_out_samples(filled)

    main, *others = found.names
    placed = {main: {sized: sized.main for sized in filled}}
    skipped = {} if recipe.fields else _unreadable(filled)
    for name in others:
        if any(name in sized.cohort.candidates for sized in filled):
            outcome = place_companion(name, filled, request)
            if isinstance(outcome, LeftOut):
                skipped[outcome.variable] = outcome.reason
            else:
                placed[name] = outcome
    skipped |= _outside_every_split([sized.cohort.example for sized in filled])

    readings = {}
    for sized in filled:
        choices = {name: by_cohort[sized] for name, by_cohort in placed.items() if sized in by_cohort}
        readings[sized.cohort] = CohortReading(sized.cohort.example, sized.rows, choices)
    notices = [*found.notices, *axes.notices, *_notes_of_formats(files, list(readings.values()), request)]
    return Reading(
        recipe=replace(recipe, axes=axes.recorded, path_fields=folders.levels),
        sources=tuple(file.source for file in files),
        variable_fields=tuple(placed),
        groups=tuple(
            (group, readings[cohort])
            for group, cohort in zip(groups, found.cohort_of_group)
            if cohort is not None and cohort in readings
        ),
        folders=folders.values,
        skipped=skipped,
        notices=(*folders.notices, *notices[:_MOST_NOTICES]),
    )


def _refuse_to_leave_out_samples(filled: list[SizedCohort]) -> None:
    """A list of unequal samples is the data itself, so leaving it out would make a useless store."""
    for sized in filled:
        group = sized.cohort.example
        nothing_else = size_of(sized.main.example.variable) <= 1
        for skipped in group.contents.skipped:
            if skipped.samples > 1 and (skipped.samples == sized.rows or nothing_else):
                raise SourceError(
                    f"{group.source.url}: cannot take {skipped.name}: {skipped.reason}. Pad or crop the "
                    "samples to one shape, or choose other variables with --field."
                )


def _unreadable(filled: list[SizedCohort]) -> dict[str, str]:
    return {item.name: item.reason for sized in filled for item in sized.cohort.example.contents.skipped}


def _outside_every_split(groups: list[Group]) -> dict[str, str]:
    grouped = {variable.name for group in groups for variable in group.variables.values()}
    in_files = (variable.name for group in groups if group.split for variable in group.contents.variables)
    return {name: "its name puts it in no split" for name in in_files if name not in grouped}


def _notes_of_formats(files: Sequence[SourceFile], cohorts: list[CohortReading], request: IngestRequest) -> list[str]:
    notes = [] if request.recipe.fields else [note for file in files for note in file.contents.notices]
    taken = (choice.example.variable for cohort in cohorts for choice in cohort.choices.values())
    return list(dict.fromkeys([*notes, *(variable.note for variable in taken if variable.note)]))
