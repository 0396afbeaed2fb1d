"""Which axes of a variable can run over the samples."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.candidates import Cohort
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
