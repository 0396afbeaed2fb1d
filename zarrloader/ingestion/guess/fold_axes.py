"""For ``--sample-axis 0,1``: finds which of the two sample axes each of the other variables has.

The main variable has an axis of series, such as trajectories, and an axis of their steps. Another variable may have
both, one or neither, and a ``Fold`` says where. ``folding`` calls ``choose_fold`` for each field.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.words import looks_like_label
from zarrloader.ingestion.plan.selection import SelectedVariable
from zarrloader.ingestion.recipe import Fold, fold_text
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.protocol import Variable

NEITHER: Fold = (None, None)
#: An axis no longer than this holds components, and those hardly ever come with a vector of coordinates.
_MOST_CHANNELS = 4
#: The words for a fold in messages, by whether it has the axis of series and whether it has the axis of steps.
_MEANINGS = {
    (True, True): "an entry for each step of each trajectory",
    (True, False): "an entry for each trajectory",
    (False, True): "an entry for each step",
    (False, False): "the same for all rows",
}
#: If the lengths are ambiguous, a variable's name may say which axes it has. The keys are as in ``_MEANINGS``.
_NAMES = {
    (False, True): re.compile(r"(t|ts|times?|(time_?)?steps?)([-_]?(coord\w*|grid|values))?", re.IGNORECASE),
    (False, False): re.compile(r"([xyzr]|lat|lon|theta|phi)([-_]?(coord\w*|grid))?|grid|mask", re.IGNORECASE),
    (True, False): re.compile(r"param\w*|seeds?|(\w+_)?ids?", re.IGNORECASE),
}


class MainAxes(NamedTuple):
    """The main variable of one cohort, with the numbers of its axis of series and its axis of steps."""

    main: Variable
    axes: tuple[int, int]

    @property
    def lengths(self) -> tuple[int, int]:
        series, steps = (self.main.data.shape[axis] for axis in self.axes)
        return series, steps

    def fits(self, variable: Variable, axes: Fold) -> bool:
        """Whether the variable has the main variable's lengths along these axes."""
        shape = variable.data.shape
        if axes == (0, None) and math.prod(shape) == 1:  # one value for the whole file
            return True
        return all(axis is None or shape[axis : axis + 1] == (length,) for axis, length in zip(axes, self.lengths))

    def by_dimensions(self, variable: Variable) -> Fold | None:
        """Find the variable's fold from the names of its dimensions. None if the names do not tell."""
        ours, names = ([each.name for each in own.named_axes] for own in (self.main, variable))
        if not (ours and names and all(names)):
            return None
        series, steps = (ours[axis] for axis in self.axes)
        if not (series and steps) and not set(names) <= set(ours):
            return None
        return names.index(series) if series in names else None, names.index(steps) if steps in names else None

    def by_lengths(self, variable: Variable) -> dict[Fold, float]:
        """Return each fold that the variable's shape fits, with a score of about how many of its axes that fold
        explains.
        """
        shape, data = variable.data.shape, variable.data
        if math.prod(shape) == 1:
            # A single value is often the parameter in which the files differ. In NetCDF, though, it describes the grid.
            return {NEITHER if self.main.dimensions else (0, None): 0}
        ways: dict[Fold, float] = {}
        for axes in self._places(len(shape)):
            is_foldable = None in axes or (data.nonzeros is None and data.elements is None)
            if is_foldable and self.fits(variable, axes):
                others = [length for axis, length in enumerate(shape) if axis not in axes]
                ways[axes] = len(shape) - len(others) + self._on_the_grid(others, axes == NEITHER)
        # A MATLAB column vector fits in two ways that mean the same, so only the best fold of each kind is kept.
        best = {_kind(axes): axes for axes in sorted(ways, key=lambda axes: ways[axes])}
        return {axes: ways[axes] for axes in best.values()}

    def likeliest_fold(self, variable: Variable) -> Fold:
        """Guess the fold of a variable that does not become a field.

        A wrong guess is harmless there, so nobody is asked.
        """
        ways = self.by_lengths(variable)
        return self.by_dimensions(variable) or max(ways, key=lambda axes: ways[axes])

    def _places(self, rank: int) -> list[Fold]:
        """List the folds that a variable with ``rank`` axes could have, the likeliest last."""
        (series, steps), main_rank = self.axes, len(self.main.data.shape)
        in_order = (0, 1) if series < steps else (1, 0)

        def places(axis: int, other: int) -> list[int]:
            """The positions to try for one axis alone: an end, or where the main variable has it without the other
            axis.
            """
            ends = [rank - 1, 0] if rank == 2 or axis >= main_rank - 2 else [0]
            return [*ends, axis - (other < axis)]

        both = [in_order, (series - main_rank + rank, steps - main_rank + rank), (series, steps)]
        if min(series, steps) == 0:  # counting from the end would take a part of the grid
            del both[1]
        ways: list[Fold] = [NEITHER, *both]
        ways += [(axis, None) for axis in places(series, steps)]
        ways += [(None, axis) for axis in places(steps, series)]
        return [axes for axes in ways if all(axis is None or 0 <= axis < rank for axis in axes)]

    def _on_the_grid(self, lengths: list[int], may_be_a_coordinate: bool) -> float:
        """Count how many of these lengths equal those of the first axes of a main sample.

        If only the first of several axes matches, that counts a little less than 1, since it may be chance.
        """
        grid = [length for axis, length in enumerate(self.main.data.shape) if axis not in self.axes and length != 1]
        lengths = [length for length in lengths if length != 1]
        if may_be_a_coordinate and len(lengths) == 1:
            return float(lengths[0] in grid and lengths[0] > _MOST_CHANNELS)
        shared = next((n for n, (ours, theirs) in enumerate(zip(lengths, grid)) if ours != theirs), None)
        shared = min(len(lengths), len(grid)) if shared is None else shared
        return 0.9 if shared == 1 < len(grid) else shared


def _kind(axes: Fold) -> tuple[bool, bool]:
    return axes[0] is not None, axes[1] is not None


def choose_fold(
    name: str, seen: Sequence[tuple[Variable, MainAxes]], request: IngestRequest
) -> tuple[list[Fold], bool]:
    """Return a field's fold in each cohort of ``seen``, and whether the fold had to be inferred from lengths.

    The user's option counts first, then the names of dimensions, then what an earlier ingest recorded, and then the
    lengths and the variable's name. If several folds still fit, this raises ``Undecided``.
    """
    recipe = request.recipe
    if asked := NEITHER if recipe.axes.get(name, 0) is None else recipe.folds.get(name):
        return [_as_asked(name, asked, *each) for each in seen], False
    by_dimensions = [main_axes.by_dimensions(variable) for variable, main_axes in seen]
    if all(by_dimensions):
        return [_as_asked(name, axes or NEITHER, *each) for axes, each in zip(by_dimensions, seen)], False
    if earlier := recipe.settled_folds.get(name):
        return [_as_asked(name, earlier, *each) for each in seen], True
    best = _best_by_lengths(seen)
    if len(best) > 1:
        best = _by_name(seen[0][0], best) or best
    if len(best) > 1:
        suggestions = [
            Suggestion(_MEANINGS[_kind(axes)], request.with_recipe(folds={**recipe.folds, name: axes})) for axes in best
        ]
        count, length = seen[0][1].lengths
        raise Undecided(
            f"Beside {count:,} trajectories of {length:,} steps, {SelectedVariable(seen[0][0]).describe()} could have",
            suggestions,
        )
    return [_as_asked(name, best[0], *each) for each in seen], True


def _best_by_lengths(seen: Sequence[tuple[Variable, MainAxes]]) -> list[Fold]:
    """Return those of the folds that fit every file which explain the most axes."""
    ways = [main_axes.by_lengths(variable) for variable, main_axes in seen]
    fitting = [axes for own in ways for axes in own if all(main_axes.fits(each, axes) for each, main_axes in seen)]
    if len({variable.data.shape for variable, _ in seen}) > 1:
        # Its shape differs between files, so it cannot be a static variable. A file in which it does not fit is faulty.
        likeliest = [max(own, key=lambda axes: own[axes]) for own in ways]
        fitting = [axes for axes in fitting if axes != NEITHER] or [axes for axes in likeliest if axes != NEITHER][:1]
    scores = {axes: sum(own.get(axes, 0) for own in ways) for axes in fitting or [NEITHER]}
    return [axes for axes, score in scores.items() if math.isclose(score, max(scores.values()))]


def _by_name(variable: Variable, ways: list[Fold]) -> list[Fold]:
    leaf = re.split("[/.]", variable.name)[-1]
    kinds = [kind for kind, names in _NAMES.items() if names.fullmatch(leaf)]
    kinds += [(True, False)] if looks_like_label(variable.name) else []
    return next((named for kind in kinds if (named := [axes for axes in ways if _kind(axes) == kind])), [])


def _as_asked(name: str, asked: Fold, variable: Variable, main_axes: MainAxes) -> Fold:
    """Check that the variable fits the fold ``asked``, and return that fold with its axes counted from the start."""
    series, steps = (axis + len(variable.data.shape) if axis is not None and axis < 0 else axis for axis in asked)
    is_dense = variable.data.nonzeros is None and variable.data.elements is None
    if not main_axes.fits(variable, (series, steps)) or (None not in asked and not is_dense):
        count, length = main_axes.lengths
        raise SourceError(
            f"{name} should have {_MEANINGS[_kind(asked)]} (axes {fold_text(asked)}). But in a file with {count:,} "
            f"trajectories of {length:,} steps, {SelectedVariable(variable).describe()} does not fit that, or is not "
            "a dense array. Correct the file, choose variables with --field, or give other axes with "
            f"--sample-axis {name}=N,N."
        )
    return series, steps
