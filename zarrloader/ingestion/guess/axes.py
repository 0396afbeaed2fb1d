"""Which axes of a variable can run over the samples."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.candidates import Cohort
from zarrloader.ingestion.guess.words import looks_like_label
from zarrloader.ingestion.plan.reading import Choice
from zarrloader.ingestion.plan.selection import Selected
from zarrloader.ingestion.recipe import Axis
from zarrloader.text import listing

#: Labels that are this close in number to the samples are wrong labels, not something else.
NEARLY = 0.8


def fitting_axes(selected: Selected, rows: int, preferred: Axis = None) -> list[int]:
    """The axes along which a variable has one entry for each sample; only one, unless it is in doubt."""
    fixed = selected.variable.axis
    fitting = [axis for axis in selected.possible_axes if selected.shape[axis] == rows and fixed in (None, axis)]
    if preferred is not None and preferred in fitting:
        return [preferred]
    return fitting[:1] if rows == 1 else fitting


def companion_axes(selected: Selected, main: Choice, rows: int) -> list[int]:
    """The same beside the main field. Where both have dimensions, an equal length may be an accident."""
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


def choose_axis(name: str, cohort: Cohort, axis: Axis, everywhere: Sequence[Cohort], appending: bool) -> Choice:
    """A field's variable along an axis that may count from the end, if it has such an axis."""
    selector, selected = cohort.candidates[name]
    if axis is None:
        return Choice(selector, selected, None)
    axis_count = len(selected.shape)
    matlab = cohort.example.contents.matlab
    if matlab and not selected.variable.cell_axes:
        # MATLAB drops trailing axes of length 1, so other files show how many there really are.
        axis_count = max(len(other.candidates[name].selected.shape) for other in everywhere if name in other.candidates)
    from_start = axis + axis_count if axis < 0 else axis
    if matlab and appending:  # an append may bring only such files, with no longer one to show the axis
        axis_count += 1

    is_empty = bool(selected.shape) and not any(selected.shape)
    if from_start < axis_count and not selected.pick and any(selected.shape):
        selected = selected.with_axes(from_start + 1)
    if from_start not in selected.possible_axes and not is_empty:
        raise SourceError(
            f"{cohort.example.source.url}: axis {axis} of {selected.describe()} cannot run over the samples. "
            f"The axes that can are {listing(selected.possible_axes)}, counted from 0; an index must leave it whole."
        )
    return Choice(selector, selected, from_start)
