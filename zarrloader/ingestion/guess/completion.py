"""Complete a recipe to a reading: which variables are fields, along which axes, with which folders and labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.candidates import Candidates, find_candidates, size_of
from zarrloader.ingestion.guess.companions import LeftOut, Placed, place_companion
from zarrloader.ingestion.guess.folders import DEEPER, Folders, read_folders
from zarrloader.ingestion.guess.grain import (
    Holds,
    cannot_be_batches,
    has_graphs,
    has_picture_and_mask,
    has_scalar_label,
    has_time_steps,
    has_whole_files,
    what_pairs_hold,
)
from zarrloader.ingestion.guess.main_axis import OneSampleEach, SizedCohort, guess_main_axes
from zarrloader.ingestion.guess.split_variables import find_split_variables, make_groups
from zarrloader.ingestion.guess.table_key import open_tables, with_labels
from zarrloader.ingestion.guess.table_names import has_partitions, with_table_names
from zarrloader.ingestion.plan.groups import Group
from zarrloader.ingestion.plan.pairing import Pairing, pair_fields
from zarrloader.ingestion.plan.reading import LABEL, SPLIT, CohortReading, Reading
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources import whole_files
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store

_MOST_NOTICES = 20


class NoRows(SourceError):
    """Every source is empty. For an append that only means that there is nothing new."""


@dataclass(frozen=True)
class Completed:
    reading: Reading
    #: Set where groups that patterns have paired could be samples as well as batches, and were taken as batches.
    in_doubt: bool = False


def complete(inventory: Inventory, request: IngestRequest, base: Store | None, tentative: bool = False) -> Completed:
    """``base`` is the store that is appended to. ``tentative`` fields are left out where they do not fit."""
    recipe = request.recipe
    pairing = pair_fields(recipe.fields, inventory, request.skip_damaged)
    files = pairing.files if pairing else inventory.files
    names_files = pairing is not None and pairing.names_files
    folders = _folders_of(files, inventory, recipe, base, names_files)
    one_each = OneSampleEach.CLASS_FOLDERS if LABEL in folders.values else None

    tables = open_tables(files, request, base)
    if one_each is None and tables and tables.name_files:
        one_each = OneSampleEach.LABEL_TABLE

    if pairing:
        groups = pairing.groups
        found = find_candidates(groups, {} if tentative else pairing.expressions)
        holds = what_pairs_hold(found, [*pairing.placeholders, *folders.values], recipe.fields)
        if len(groups) > len(files) or len(recipe.fields) > 1:
            one_each = None  # the shapes of what is paired say more
        if holds is Holds.ONE_SAMPLE:
            one_each = OneSampleEach.PAIRS
    else:
        groups, holds = _plain_groups(files, request, base, folders), None
        found = find_candidates(groups, recipe.fields)
        one_each = _suggested_by_variables(found, one_each)
    if inventory.of_tables:
        holds, one_each = None, None
    elif settled := _settled_by_arrays(found, files, pairing, one_each):
        holds, one_each = Holds.ONE_SAMPLE, settled

    asked = request.with_recipe(fields={}) if tentative else request
    reading = _read_variables(files, groups, found, asked, folders, one_each)
    uses_anchors = names_files or DEEPER in folders.levels
    recipe = replace(reading.recipe, fields=recipe.fields, anchors=inventory.anchors if uses_anchors else ("",))
    reading = replace(reading, recipe=recipe)
    if pairing:
        reading = _with_pairing(reading, pairing, inventory, base)
    reading = with_labels(reading, tables, base)
    return Completed(reading, in_doubt=holds is Holds.EITHER and not request.recipe.axes)


def _folders_of(
    files: Sequence[SourceFile], inventory: Inventory, recipe: Recipe, base: Store | None, names_files: bool
) -> Folders:
    """With ``names_files``, patterns have said what the folders mean."""
    if recipe.path_fields is None and (names_files or (inventory.of_tables and has_partitions(files))):
        recipe = replace(recipe, path_fields=())
    folders = read_folders([file.source for file in files], recipe, inventory.anchors)
    if inventory.of_tables and not names_files:
        return with_table_names(folders, files, base)
    return folders


def _suggested_by_variables(found: Candidates, so_far: OneSampleEach | None) -> OneSampleEach | None:
    if has_picture_and_mask(found):
        return OneSampleEach.PAIRS
    if so_far is None and has_scalar_label(found):
        return OneSampleEach.SCALAR_LABEL
    return so_far


def _settled_by_arrays(
    found: Candidates, files: Sequence[SourceFile], pairing: Pairing | None, so_far: OneSampleEach | None
) -> OneSampleEach | None:
    """Why each group is one sample whatever names and folders suggest, if it is."""
    if has_whole_files(found) and (pairing or files[0].contents.format in whole_files.FORMATS):
        return OneSampleEach.PAIRS
    if cannot_be_batches(found) or has_graphs(found):
        return OneSampleEach.SIZES
    if so_far is not OneSampleEach.PAIRS and has_time_steps(found):
        return OneSampleEach.TIME_STEP
    return None


def _plain_groups(
    files: Sequence[SourceFile], request: IngestRequest, base: Store | None, folders: Folders
) -> list[Group]:
    if request.recipe.fields or SPLIT in folders.values or files[0].contents.table:
        return make_groups(files, {})
    return make_groups(files, find_split_variables(files, store_has_splits=base is not None and SPLIT in base.fields))


def _with_pairing(reading: Reading, pairing: Pairing, inventory: Inventory, base: Store | None) -> Reading:
    recorded = set(base.categories(SOURCE_FILE).tolist()) if base and inventory.held else set()
    return replace(
        reading,
        partners=tuple(source for source in pairing.partners if source.name not in recorded),
        left_out=pairing.left_out,
        notices=(*pairing.notices[:_MOST_NOTICES], *reading.notices),
    )


def _read_variables(
    files: Sequence[SourceFile],
    groups: list[Group],
    found: Candidates,
    request: IngestRequest,
    folders: Folders,
    one_each: OneSampleEach | None,
) -> Reading:
    recipe = request.recipe
    axes = guess_main_axes(found, request, one_each)
    filled = [sized for sized in axes.sized if sized.rows]
    if not filled:
        empty = f"{axes.sized[0].main.example.describe()} in {groups[0].source.url}"
        raise NoRows(f"The sources hold no rows: {empty} is empty.")
    if not recipe.fields:
        _refuse_to_leave_out_samples(filled)
    placed, skipped = _place_fields(found.names, filled, request)

    readings = {}
    for sized in filled:
        choices = {name: by_cohort[sized] for name, by_cohort in placed.items() if sized in by_cohort}
        readings[sized.cohort] = CohortReading(sized.cohort.example, sized.rows, choices)
    notices = [*found.notices, *axes.notices, *_notes_of_formats(files, list(readings.values()), request)]
    return Reading(
        recipe=replace(recipe, axes=axes.recorded, path_fields=folders.levels),
        sources=tuple(file.source for file in files),
        partners=(),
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


def _place_fields(
    names: Sequence[str], filled: list[SizedCohort], request: IngestRequest
) -> tuple[dict[str, Placed], dict[str, str]]:
    """The fields that are taken, and why other variables are not."""
    main, *others = names
    placed = {main: {sized: sized.main for sized in filled}}
    examples = [sized.cohort.example for sized in filled]
    skipped = {} if request.recipe.fields else {s.name: s.reason for group in examples for s in group.unreadable}
    for name in others:
        if any(name in sized.cohort.candidates for sized in filled):
            outcome = place_companion(name, filled, request)
            if isinstance(outcome, LeftOut):
                skipped[outcome.variable] = outcome.reason
            else:
                placed[name] = outcome
    return placed, skipped | _outside_every_split(examples)


def _refuse_to_leave_out_samples(filled: list[SizedCohort]) -> None:
    """A list of samples that cannot be read is the data itself, so leaving it out would make a useless store."""
    for sized in filled:
        group = sized.cohort.example
        nothing_else = size_of(sized.main.example.variable) <= 1
        for skipped in group.unreadable:
            if skipped.samples > 1 and (skipped.samples == sized.rows or nothing_else):
                raise SourceError(
                    f"{group.source.url}: cannot take {skipped.name}: {skipped.reason}. Correct that, "
                    "or choose other variables with --field."
                )


def _outside_every_split(groups: list[Group]) -> dict[str, str]:
    grouped = {variable.name for group in groups for variable in group.variables.values()}
    in_files = (variable.name for group in groups if group.split for variable in group.contents.variables)
    return {name: "its name puts it in no split" for name in in_files if name not in grouped}


def _notes_of_formats(files: Sequence[SourceFile], cohorts: list[CohortReading], request: IngestRequest) -> list[str]:
    telling = (file for file in files if file.contents.table or not request.recipe.fields)
    notes = [note for file in telling for note in file.contents.notices]
    taken = (choice.example.variable for cohort in cohorts for choice in cohort.choices.values())
    return list(dict.fromkeys([*notes, *(variable.note for variable in taken if variable.note)]))
