"""Decides for each variable other than the main one whether it has an entry for each sample, and along which axis.

``completion`` calls it. A variable that does not fit is left out with a reason, unless the user asked for it or it
looks like a faulty field, and then the ingest stops.
"""

from __future__ import annotations

from typing import NamedTuple

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.axes import SizedCohort, axes_beside_main, choose_axis, is_nearly
from zarrloader.ingestion.guess.candidates import Cohort, missing_variable_error
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.words import looks_like_label
from zarrloader.ingestion.plan.interpretation import FieldChoice, Interpretation
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.nifti import AFFINE, NIFTI
from zarrloader.store.transaction import Mode
from zarrloader.text import format_shape

#: One field's variable and sample axis, in each cohort that has the variable.
ChoiceByCohort = dict[SizedCohort, FieldChoice]
#: With fewer files than this, a shared array may be as long as the number of files by chance.
_FILES_BEYOND_CHANCE = 8


class LeftOut(NamedTuple):
    """A variable that does not become a field, and why."""

    variable: str
    reason: str


def find_sample_axes(name: str, filled: list[SizedCohort], request: IngestRequest) -> ChoiceByCohort | LeftOut:
    """Return a variable's sample axis in each cohort that has it, or the reason why it is left out.

    ``filled`` are the cohorts that have rows. At least one of them must have the variable.
    """
    present = [sized for sized in filled if name in sized.cohort.candidates]
    everywhere = [sized.cohort for sized in present]
    placed: ChoiceByCohort = {}
    for sized in present:
        if choice := _fit(name, sized, everywhere, request, fits_elsewhere=bool(placed)):
            placed[sized] = choice

    variable = present[0].cohort.candidates[name].variable
    asked = name in request.recipe.fields or name in request.recipe.axes
    if misfits := [sized for sized in present if sized not in placed]:
        if asked or (not variable.is_coordinate and _is_meant_to_fit(name, variable.name, misfits, placed)):
            raise _wrong_count(name, misfits[0], placed)
        shape = misfits[0].cohort.candidates[name].selected.shape
        if along := " x ".join(dimension.name for dimension in variable.dimensions):
            return LeftOut(variable.name, f"it runs along {along}, not along the samples")
        return LeftOut(variable.name, f"it is {format_shape(shape)}, not one entry for each sample")

    if len(present) < len(filled) and variable.role != "column":
        lacking = next(sized.cohort for sized in filled if sized not in placed)
        files_hold_batches = present[0].main.axis is not None
        if variable.role == "plain" and (files_hold_batches or looks_like_label(name)):
            raise missing_variable_error(name, present[0].cohort, lacking)
        return LeftOut(variable.name, f"{lacking.example.source.name} does not have it")

    shapes = [choice.sample_shape for choice in placed.values()]
    if not asked and variable.data.dtype == TEXT and any(shapes):
        return LeftOut(variable.name, "it has several texts for each sample")
    if not asked and any(choice.example.is_nested(choice.axis) for choice in placed.values()):
        return LeftOut(variable.name, "it has several arrays of different sizes for each sample")
    are_empty = [0 in shape for shape in shapes]
    if not asked and (all(are_empty) if present[0].main.axis is None else any(are_empty)):
        return LeftOut(variable.name, "it is empty")
    return placed


def _fit(
    name: str, sized: SizedCohort, everywhere: list[Cohort], request: IngestRequest, fits_elsewhere: bool
) -> FieldChoice | None:
    """Return the variable's sample axis in one cohort, or None if it has no entry for each sample there."""
    recipe = request.recipe
    selector, selected = sized.cohort.candidates[name]
    is_an_affine = sized.cohort.example.contents.format == NIFTI and selected.variable.path == AFFINE
    if name in recipe.axes or sized.main.axis is None or is_an_affine:
        choice = choose_axis(name, sized.cohort, recipe.axes.get(name), everywhere, request.mode is Mode.APPEND)
        fits = choice.axis is None or choice.example.shape[choice.axis] == sized.rows
        return choice if fits else None

    axes = axes_beside_main(selected, sized.main, sized.rows)
    if len(axes) > 1:
        suggestions = [
            Suggestion(f"axis {axis}", request.with_recipe(axes={**recipe.axes, name: axis})) for axis in axes
        ]
        problem = f"several axes of {selected.describe()} have {sized.rows:,} entries"
        raise Undecided(f"{sized.cohort.example.source.url}: {problem}. Choose one:", suggestions)
    if axes:
        return FieldChoice(selector, selected, axes[0])
    if sized.rows == 1 and (name in recipe.fields or fits_elsewhere):
        return FieldChoice(selector, selected, None)
    return None


def _is_meant_to_fit(name: str, variable: str, misfits: list[SizedCohort], placed: ChoiceByCohort) -> bool:
    """Whether a variable that does not fit in some files is a faulty field, which must not be dropped in silence."""
    if placed:
        # With a single row anything fits, so that is no evidence.
        fitting_groups = sum(sized.cohort.size for sized in placed if sized.rows > 1)
        return looks_like_label(variable) or fitting_groups >= sum(sized.cohort.size for sized in misfits)
    rows, shape = misfits[0].rows, misfits[0].cohort.candidates[name].selected.shape
    return looks_like_label(variable) and any(is_nearly(length, rows) for length in shape)


def _wrong_count(name: str, misfit: SizedCohort, placed: ChoiceByCohort) -> SourceError:
    selected = misfit.cohort.candidates[name].selected
    elsewhere = f", as it has in {next(iter(placed)).cohort.example.source_of(name).url}" if placed else ""
    group = misfit.cohort.example
    partner = f" in {group.source_of(name).url}" if group.source_of(name) is not group.source else ""
    return SourceError(
        f"{group.source.url}: {misfit.main.example.describe()} has {misfit.rows:,} samples, "
        f"but {selected.describe()}{partner} does not have one entry for each{elsewhere}. Correct the file, choose "
        f"variables with --field, or repeat one value for the whole file with --sample-axis {name}=none. "
        "If each array is one sample, give --sample-axis none."
    )


def refuse_list_for_all(interpretation: Interpretation) -> None:
    """Stop if one array, with an entry for each file, is paired with every file.

    The user probably expects its entries to go to the files in order, but every sample would get the whole array.
    """
    count, (group, cohort) = len(interpretation.groups), interpretation.groups[0]
    for name, choice in cohort.choices.items() if count >= _FILES_BEYOND_CHANCE else ():
        source, lengths = group.source_of(name), [length for length in choice.example.shape if length > 1]
        is_a_list = choice.axis is None and lengths[:1] == [count] and name not in interpretation.recipe.axes
        if is_a_list and all(other.source_of(name) is source is not other.source for other, _ in interpretation.groups):
            raise SourceError(
                f"{source.url} has an entry for each of the {count:,} files, but no names to join them by. Ingest the "
                "files without it, and give it to add_fields with rows=slice(None) if it is in their order. To give "
                f"every sample the whole array, pass --sample-axis {name}=none."
            )
