"""Works a recipe out in full, as an ``Interpretation``.

Given the patterns and folder levels that the user or a proposal has set, it pairs the files, decides which variables
are fields and along which axes, and joins the label tables. ``guesser`` calls it for each proposal, and once for an
append.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.axes import SizedCohort, choose_axis, guess_main_axes
from zarrloader.ingestion.guess.candidates import FieldCandidates, find_candidates, size_of
from zarrloader.ingestion.guess.cell_names import with_one_field_of_names
from zarrloader.ingestion.guess.folder_label import without_false_label
from zarrloader.ingestion.guess.folding import fold_groups
from zarrloader.ingestion.guess.label_tables import open_tables, with_labels
from zarrloader.ingestion.guess.levels import DEEPER, FolderFields, read_folders
from zarrloader.ingestion.guess.other_variables import ChoiceByCohort, LeftOut, find_sample_axes, refuse_list_for_all
from zarrloader.ingestion.guess.rules import LIKELY, UNSURE, GuessRule, decide
from zarrloader.ingestion.guess.sample_or_batch import SAMPLE, SAMPLE_OR_BATCH, ArrayFacts
from zarrloader.ingestion.guess.split_variables import find_split_variables, make_groups
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.table_paths import has_partitions, with_table_names
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import CohortChoices, Interpretation
from zarrloader.ingestion.plan.pairing import Pairing, pair_fields
from zarrloader.ingestion.plan.times import joined_by_time
from zarrloader.ingestion.plan.volumes import with_equal_axes
from zarrloader.ingestion.recipe import MAIN, Axis, Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import format_shape, listing, plural, suggest

_MOST_NOTICES = 20


class NoRows(SourceError):
    """Every source is empty. An append takes this to mean that there is nothing new."""


def complete(
    inventory: Inventory,
    request: IngestRequest,
    base: Store | None,
    tentative: bool = False,
    pairing: Pairing | None = None,
    levels_are_proposed: bool = False,
) -> Interpretation:
    """Interpret the inventory with the request's recipe, and guess the axes and folder levels that it leaves open.

    With ``tentative``, the fields are only proposed, so one that does not fit is left out and is no error. A caller
    that has already paired the request's fields can pass the result as ``pairing``. ``levels_are_proposed`` says that
    the recipe's folder levels are a guess, and not the user's.
    """
    recipe = request.recipe
    pairing = pairing or pair_fields(recipe, inventory, request.skip_damaged)
    files = pairing.files if pairing else inventory.files
    names_files = pairing is not None and pairing.names_files
    folders = _folders_of(files, inventory, recipe, base, names_files)
    tables = open_tables(files, request, base)
    if pairing:
        groups, gaps = joined_by_time(pairing.groups, inventory, recipe)
        pairing, named = replace(pairing, notices=(*pairing.notices, *gaps)), {} if tentative else pairing.expressions
    else:
        groups, named = _groups_in_files(files, folders, recipe, base), recipe.fields
        groups, recipe = with_one_field_of_names(groups, recipe, is_append=base is not None)
    if recipe.folds:
        from_paths = [*folders.values, *(pairing.placeholders if pairing else ())]
        groups, named, recipe = fold_groups(groups, named, request, base, from_paths)
    request = replace(request, recipe=recipe)

    # a file's label counts only if the file is one group
    of_files = pairing is None or (len(groups) == len(files) and len(recipe.fields) == 1)
    arrays = ArrayFacts(
        find_candidates(groups, named),
        in_class_folders=of_files and LABEL in folders.values,
        named_by_table=of_files and bool(tables and tables.name_files),
        patterns=recipe.fields if pairing else {},
        placeholders=[*pairing.placeholders, *folders.values] if pairing else (),
        settled=recipe.axes,
    )
    interpretation = _read_variables(files, groups, arrays, request.with_recipe(fields={}) if tentative else request)
    anchors = inventory.anchors if names_files or DEEPER in folders.levels else ("",)
    interpretation = replace(
        interpretation,
        recipe=replace(interpretation.recipe, fields=recipe.fields, path_fields=folders.levels, anchors=anchors),
        folders=folders.values,
        notices=(*folders.notices, *interpretation.notices),
        reasons=folders.reasons + interpretation.reasons,
    )
    interpretation = _with_partners(interpretation, pairing, inventory, base) if pairing else interpretation
    interpretation = with_labels(with_equal_axes(interpretation, base), tables, base)
    are_guessed = base is None and (recipe.path_fields is None or levels_are_proposed)
    return without_false_label(interpretation) if are_guessed else interpretation


def _groups_in_files(
    files: Sequence[SourceFile], folders: FolderFields, recipe: Recipe, base: Store | None
) -> list[VariableGroup]:
    """Make one group for each file, or one for each split if the variables have names such as X_train and X_test."""
    may_name_splits = not (recipe.fields or SPLIT in folders.values or files[0].contents.table)
    has_splits = base is not None and SPLIT in base.fields
    return make_groups(files, find_split_variables(files, has_splits) if may_name_splits else {})


def _with_partners(
    interpretation: Interpretation, pairing: Pairing, inventory: Inventory, base: Store | None
) -> Interpretation:
    """Add what the pairing found: the files that give values to other files' rows, and those that were left out."""
    if base is None:
        refuse_list_for_all(interpretation)
    recorded = set(base.categories(SOURCE_FILE).tolist()) if base and inventory.already_stored else set()
    return replace(
        interpretation,
        recipe=replace(interpretation.recipe, shared_files=pairing.shared_files),
        partners=tuple(source for source in pairing.partners if source.name not in recorded),
        left_out=pairing.left_out,
        notices=(*pairing.notices[:_MOST_NOTICES], *interpretation.notices),
    )


def _folders_of(
    files: Sequence[SourceFile], inventory: Inventory, recipe: Recipe, base: Store | None, names_files: bool
) -> FolderFields:
    """Return the fields that come from folders.

    With ``names_files``, patterns cover the folders, so none is guessed.
    """
    if recipe.path_fields is None and (names_files or (inventory.of_tables and has_partitions(files))):
        recipe = replace(recipe, path_fields=())
    folders = read_folders(files, recipe, inventory.anchors)
    return with_table_names(folders, files, base) if inventory.of_tables and not names_files else folders


def _read_variables(
    files: Sequence[SourceFile], groups: list[VariableGroup], arrays: ArrayFacts, request: IngestRequest
) -> Interpretation:
    """Choose the variables and their sample axes. The result has no fields from folders or label tables yet."""
    found, given = arrays.found, request.recipe.axes
    sized, rule, notices = _count_rows(arrays, request)
    filled = [each for each in sized if each.rows]
    if not filled:
        raise NoRows(
            f"The sources hold no rows: {sized[0].main.example.describe()} in {groups[0].source.url} is empty."
        )
    if not request.recipe.fields:
        _refuse_to_leave_out_samples(filled)
    placed, skipped = _place_fields(found.names, filled, request)
    interpretations = {}
    for each in filled:
        choices = {name: by_cohort[each] for name, by_cohort in placed.items() if each in by_cohort}
        interpretations[each.cohort] = CohortChoices(each.cohort.example, each.rows, choices)

    # The axis is recorded so that an append uses the same one, unless each file's format declares its own.
    used = {each.main.axis for each in sized}
    format_has_a_say = any(each.axis is not None for each in arrays.mains) and not (rule and rule.answer == SAMPLE)
    recorded = given if len(used) > 1 or format_has_a_say else {**given, MAIN: used.pop()}
    notices = [*found.notices, *notices, *_notes_of_formats(files, list(interpretations.values()), request)]
    return Interpretation(
        recipe=replace(request.recipe, axes=recorded),
        sources=tuple(file.source for file in files),
        partners=(),
        variable_fields=tuple(placed),
        groups=tuple(
            (group, interpretations[own])
            for group, own in zip(groups, found.cohort_of_group)
            if own and own in interpretations
        ),
        folders={},
        skipped=skipped,
        notices=tuple(notices[:_MOST_NOTICES]),
        reasons=(rule.about("each file" if len(groups) == len(files) else "each group"),) if rule else (),
    )


def _count_rows(
    arrays: ArrayFacts, request: IngestRequest
) -> tuple[list[SizedCohort], GuessRule[ArrayFacts] | None, list[str]]:
    """Settle the main field's sample axis in each cohort.

    Also return the rule that decided, if one had to, and notices.
    """
    found, given, main = arrays.found, request.recipe.axes, arrays.found.names[0]
    if unknown := sorted(given.keys() - {MAIN, *found.names}):
        raise UsageError(f"--sample-axis names no field {unknown[0]!r}. {suggest(unknown[0], found.names)}")
    rule = None if MAIN in given or main in given else decide(SAMPLE_OR_BATCH, arrays)
    if rule and rule.confidence is UNSURE and arrays.in_class_folders:
        raise _samples_or_batches(found, rule.reason, request)
    if rule is None or rule.answer == SAMPLE:
        axes, notices = dict.fromkeys(found.cohorts, given.get(MAIN, given.get(main))), []
        if rule and rule.confidence is LIKELY and not arrays.partners:
            notices.append("Each file is taken as one sample. If it holds many, pass --sample-axis 0.")
    else:
        axes, notices = guess_main_axes(found.cohorts, main, request)
    appending = request.mode is Mode.APPEND
    sized = [SizedCohort(each, choose_axis(main, each, axes[each], found.cohorts, appending)) for each in found.cohorts]
    return sized, rule, notices


def _samples_or_batches(found: FieldCandidates, reason: str, request: IngestRequest) -> Undecided:
    examples = listing(
        f"{cohort.example.source.name} is {format_shape(cohort.candidates[found.names[0]].selected.shape)}"
        for cohort in found.cohorts[:2]
    )
    ways: dict[str, Axis] = {"many samples in each file": 0, "one sample in each file": None}
    return Undecided(
        f"Files in class folders are usually one sample each, but these look like batches: {reason} ({examples}).",
        [Suggestion(way, request.with_recipe(axes={**request.recipe.axes, MAIN: axis})) for way, axis in ways.items()],
    )


def _place_fields(
    names: Sequence[str], filled: list[SizedCohort], request: IngestRequest
) -> tuple[dict[str, ChoiceByCohort], dict[str, str]]:
    """Return the sample axes of the variables that become fields, and why each of the others is left out."""
    main, *others = names
    placed = {main: {sized: sized.main for sized in filled}}
    examples = [sized.cohort.example for sized in filled]
    skipped = {} if request.recipe.fields else {s.name: s.reason for group in examples for s in group.unreadable}
    for name in others:
        if any(name in sized.cohort.candidates for sized in filled):
            outcome = find_sample_axes(name, filled, request)
            if isinstance(outcome, LeftOut):
                skipped[outcome.variable] = outcome.reason
            else:
                placed[name] = outcome
    return placed, skipped | _outside_every_split(examples)


def _refuse_to_leave_out_samples(filled: list[SizedCohort]) -> None:
    """Stop if a variable that cannot be read is a list of samples. It is the data itself, so it cannot be left out."""
    for sized in filled:
        group = sized.cohort.example
        nothing_else = size_of(sized.main.example.variable) <= 1
        for skipped in group.unreadable:
            if skipped.samples > 1 and (skipped.samples == sized.rows or nothing_else):
                raise SourceError(
                    f"{group.source.url}: cannot take {skipped.name}: {skipped.reason}. Correct that, "
                    "or choose other variables with --field."
                )


def _outside_every_split(groups: list[VariableGroup]) -> dict[str, str]:
    grouped = {variable.name for group in groups for variable in group.variables.values()}
    in_files = (variable.name for group in groups if group.split for variable in group.contents.variables)
    return {name: "its name puts it in no split" for name in in_files if name not in grouped}


def _notes_of_formats(files: Sequence[SourceFile], cohorts: list[CohortChoices], request: IngestRequest) -> list[str]:
    """Collect the notices that the files' readers gave, with one line for a notice that many files share."""
    telling = (file for file in files if file.contents.table or not request.recipe.fields)
    alike: dict[str, dict[str, None]] = defaultdict(dict)
    for source, contents in telling:
        for note in contents.notices:
            alike[note.removeprefix(source.url).partition(":")[0]][note] = None
    notes = [
        f"{first} The same holds for {plural(len(others), 'other file')}." if others else first
        for first, *others in alike.values()
    ]
    taken = (choice.example.variable for cohort in cohorts for choice in cohort.choices.values())
    return list(dict.fromkeys([*notes, *(variable.note for variable in taken if variable.note)]))
