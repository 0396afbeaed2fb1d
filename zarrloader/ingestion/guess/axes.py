"""Finds the sample axis of a variable, which is the axis that runs over the samples.

``completion`` first settles the main field's axis, which gives the number of rows. The other variables must then have
an axis of that length. The work is done once for each ``Cohort`` of files that have the same shapes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.candidates import Cohort
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.words import describes_features, looks_like_label
from zarrloader.ingestion.plan.interpretation import FieldChoice
from zarrloader.ingestion.plan.selection import SelectedVariable
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest
from zarrloader.text import listing

_NEARLY = 0.8


@dataclass(frozen=True, eq=False)
class SizedCohort:
    """A cohort whose main field has its sample axis, so that the number of rows in each of its groups is known."""

    cohort: Cohort
    main: FieldChoice

    @property
    def rows(self) -> int:
        shape = self.main.example.shape
        if self.main.axis is None:
            return 1
        return shape[self.main.axis] if any(shape) else 0


def is_nearly(length: int, rows: int) -> bool:
    """Whether a length is close to the number of rows.

    Labels of such a length are faulty, and not something unrelated.
    """
    return _NEARLY * rows <= length <= rows / _NEARLY


def fitting_axes(selected: SelectedVariable, rows: int, preferred: Axis = None) -> list[int]:
    """Return the axes along which a variable has ``rows`` entries. More than one means that the user must choose."""
    fixed = selected.variable.axis
    fitting = [axis for axis in selected.possible_axes if selected.shape[axis] == rows and fixed in (None, axis)]
    if preferred is not None and preferred in fitting:
        return [preferred]
    return fitting[:1] if rows == 1 else fitting


def axes_beside_main(selected: SelectedVariable, main: FieldChoice, rows: int) -> list[int]:
    """Return the axes along which a variable lines up with the main field's samples.

    If the file names its dimensions, the names decide, since two lengths may be equal by accident.
    """
    variable, main_variable = selected.variable, main.example.variable
    if not variable.dimensions:
        return fitting_axes(selected, rows, main.axis)
    main_names = [dimension.name for dimension in main_variable.dimensions]
    names = {axis: variable.dimensions[axis].name for axis in selected.possible_axes if selected.shape[axis] == rows}
    along = main_names[main.axis] if main_names and main.axis is not None else None
    fitting = [axis for axis, name in names.items() if name == along]
    # Some writers give each variable dimensions of its own, so that only their lengths can tell.
    by_length = main_variable.axis is None or variable.axis is not None or looks_like_label(variable.name)
    if not fitting and by_length and not (variable.is_coordinate and main_names):
        fitting = [axis for axis, name in names.items() if name not in main_names]
    preferred = [axis for axis in (variable.axis, main.axis) if axis is not None and axis in fitting]
    return preferred[:1] or (fitting[:1] if rows == 1 else fitting)


def choose_axis(name: str, cohort: Cohort, axis: Axis, everywhere: Sequence[Cohort], appending: bool) -> FieldChoice:
    """Check that the field's variable has the given axis, which may be negative, and return that choice.

    ``everywhere`` has all the cohorts, which show how many axes a MATLAB variable really has.
    """
    selector, selected = cohort.candidates[name]
    if axis is None:
        return FieldChoice(selector, selected, None)
    axis_count = len(selected.shape)
    matlab = cohort.example.contents.matlab
    if matlab and not selected.variable.cell_axes:
        # MATLAB drops trailing axes of length 1, so other files show how many there really are.
        axis_count = max(len(other.candidates[name].selected.shape) for other in everywhere if name in other.candidates)
    from_start = axis + axis_count if axis < 0 else axis
    if matlab and appending:  # in an append, every new file may have lost its last axis
        axis_count += 1

    is_empty = bool(selected.shape) and not any(selected.shape)
    if from_start < axis_count and not selected.pick and any(selected.shape):
        selected = selected.with_axes(from_start + 1)
    if from_start not in selected.possible_axes and not is_empty:
        raise SourceError(
            f"{cohort.example.source.url}: axis {axis} of {selected.describe()} cannot run over the samples. "
            f"The axes that can are {listing(selected.possible_axes)}, counted from 0; an index must leave it whole."
        )
    return FieldChoice(selector, selected, from_start)


def guess_main_axes(cohorts: list[Cohort], main: str, request: IngestRequest) -> tuple[dict[Cohort, Axis], list[str]]:
    """Return the main field's sample axis in each cohort, and notices.

    If the format declares the axis, that counts. Otherwise one guess serves all MATLAB files, and one all other files.
    """
    axes: dict[Cohort, Axis] = {}
    guesses: dict[bool, int] = {}
    notices = []
    # The largest file decides, since the lengths in a small file are more often equal by accident.
    for cohort in sorted(cohorts, key=lambda cohort: -math.prod(cohort.candidates[main].selected.shape)):
        selected, matlab = cohort.candidates[main].selected, cohort.example.contents.matlab
        if not selected.shape:
            axes[cohort] = None
        elif selected.variable.axis is not None:
            axes[cohort] = selected.variable.axis
        elif matlab in guesses:
            axes[cohort] = guesses[matlab]
        else:
            axes[cohort] = guesses[matlab] = axis = _agreed_axis(cohort, main, request)
            # MATLAB users often keep samples along the last axis, so for them even axis 0 gets a notice.
            if axis != 0 or (matlab and len(selected.shape) > 2):
                notices.append(
                    f"Samples are taken along axis {axis} of {selected.describe()}. Choose another with --sample-axis."
                )
    return axes, notices


def _agreed_axis(cohort: Cohort, main: str, request: IngestRequest) -> int:
    """Return the axis whose length the other variables share, preferring 0. Raise ``Undecided`` if
    that is ambiguous.
    """
    selected = cohort.candidates[main].selected
    axes = [axis for axis in selected.possible_axes if selected.shape[axis] > 1]
    if selected.variable.cell_axes and len(axes) == 1:
        return axes[0]

    # The shapes of variables whose axes were given are no evidence.
    companions = [each.selected for name, each in cohort.candidates.items() if name not in (main, *request.recipe.axes)]
    if request.recipe.fields:
        needed = max(1, len(companions))  # every field that was asked for must fit
    else:
        needed = 1
        companions = [other for other in companions if not describes_features(other.variable.name)]
    support = {axis: [other for other in companions if fitting_axes(other, selected.shape[axis])] for axis in axes}
    agreed = {axis: others for axis, others in support.items() if len(others) >= needed}

    if len(agreed) > 1 and cohort.example.contents.matlab:
        agreed = _narrowed_for_matlab(selected, agreed)
    elif 0 in agreed:
        return 0
    if len(agreed) > 1:
        suggestions = [
            Suggestion(
                f"{selected.shape[axis]:,} samples, with {listing((other.variable.name for other in others), 4)}",
                request.with_recipe(axes={**request.recipe.axes, MAIN: axis}),
            )
            for axis, others in agreed.items()
        ]
        raise Undecided(
            f"{cohort.example.source.url}: {selected.describe()} can be read in more than one way.", suggestions
        )
    return next(iter(agreed or selected.possible_axes), 0)


def _narrowed_for_matlab(
    main: SelectedVariable, agreed: dict[int, list[SelectedVariable]]
) -> dict[int, list[SelectedVariable]]:
    """Drop the less likely of several axes that fit, for MATLAB files, in which samples often run
    along the last one.
    """
    with_labels = {
        axis: others for axis, others in agreed.items() if any(looks_like_label(each.variable.name) for each in others)
    }
    agreed = with_labels or agreed
    # If all variables have equally many rows, this is MATLAB's usual table of samples along axis 0.
    lined_up = all(other.shape[0] == main.shape[0] for others in agreed.values() for other in others)
    # But stacks of pictures and masks also share their first length, and their samples run along the last axis.
    stacked = any(
        len(main.shape) > len(other.shape) > 2
        and (*other.shape[:2], other.shape[-1]) == (*main.shape[:2], main.shape[-1])
        for others in agreed.values()
        for other in others
    )
    return {0: agreed[0]} if 0 in agreed and lined_up and not stacked else agreed
