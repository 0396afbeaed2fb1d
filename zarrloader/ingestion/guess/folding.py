"""Implements ``--sample-axis 0,1``, which "folds" an axis of series and an axis of steps into one axis of rows.

``completion`` calls ``fold_groups``, which replaces each variable by a folded view, and adds a field for the series and
one for the step. The rest of the ingest then sees ordinary batches of samples along axis 0.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.guess.candidates import find_candidates
from zarrloader.ingestion.guess.fold_axes import NEITHER, MainAxes, choose_fold
from zarrloader.ingestion.patterns import split_index
from zarrloader.ingestion.plan.expressions import WHOLE, index_text
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.selection import ByExpression, SelectedVariable
from zarrloader.ingestion.recipe import MAIN, Fold, Recipe, fold_text
from zarrloader.ingestion.request import IngestRequest
from zarrloader.manifest.labels import scalar_slabs
from zarrloader.sources.dense import InMemory
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.merged_axes import RepeatedRows, merge_axes
from zarrloader.sources.netcdf.meaning import coordinate_name
from zarrloader.sources.protocol import Variable
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import suggest

#: The names of the fields for the series and the step, if the sources do not name those axes.
_DEFAULT_NAMES = ("trajectory", "step")


class FoldedGroups(NamedTuple):
    groups: list[VariableGroup]
    #: The ``--field`` values, with their NumPy indexes rewritten to fit the folded variables.
    named: Mapping[str, str]
    #: The recipe, with what an append needs in order to fold its files the same way.
    recipe: Recipe


def fold_groups(
    groups: Sequence[VariableGroup],
    named: Mapping[str, str],
    request: IngestRequest,
    base: Store | None,
    taken: Collection[str],
) -> FoldedGroups:
    """Fold every group. ``named`` has the ``--field`` values, and ``taken`` has the names of the fields from paths."""
    recipe, found = request.recipe, find_candidates(groups, named)
    if unknown := sorted(recipe.folds.keys() - {MAIN, *found.names}):
        raise UsageError(f"--sample-axis names no field {unknown[0]!r}. {suggest(unknown[0], found.names)}")
    key = next(name for name, axes in sorted(recipe.folds.items()) if None not in axes)
    main = key or found.names[0]
    main_axes = {}
    for cohort in found.cohorts:
        if main not in cohort.candidates:
            raise SourceError(f"{cohort.example.source.url} has no {main}. Choose the variables with --field.")
        main_axes[cohort] = _main_axes(cohort.candidates[main].selected, recipe.folds[key], cohort.example)

    of_cohorts = {cohort: dict[str, Fold]({main: main_axes[cohort].axes}) for cohort in found.cohorts}
    settled = dict(recipe.settled_folds)
    for name in (name for name in found.names if name != main):
        cohorts = [cohort for cohort in found.cohorts if name in cohort.candidates]
        seen = [(cohort.candidates[name].variable, main_axes[cohort]) for cohort in cohorts]
        folds, is_by_length = choose_fold(name, seen, request)
        for cohort, axes in zip(cohorts, folds):
            of_cohorts[cohort][name] = axes
        if is_by_length and len(set(folds)) == 1:
            settled[name] = folds[0]

    numbers, folded, indices = _SeriesNumbers(base), [], list[_IndexField]()
    for group, alike in zip(groups, found.cohort_of_group):
        if alike is not None:
            chosen = {name: each.selector.select(group).variable for name, each in alike.candidates.items()}
            group, indices = _GroupFolder(group, chosen, main, main_axes[alike], taken).folded(
                of_cohorts[alike], numbers
            )
        folded.append(group)

    examples = {name: (each.example, own[name]) for each, own in of_cohorts.items() for name in own}
    texts = {
        name: _with_folded_index(text, *examples[name]) if name in examples else text for name, text in named.items()
    }
    recipe = replace(
        recipe,
        axes={MAIN: 0, **recipe.axes},
        settled_folds=settled,
        series=indices[0].field,
        numbers_series=not indices[0].has_coordinate,
        steps=indices[1].field,
    )
    return FoldedGroups(folded, texts, recipe)


def _main_axes(main: SelectedVariable, asked: Fold, group: VariableGroup) -> MainAxes:
    """Check that the main variable has the two axes that were asked for."""
    option, rank = f"--sample-axis {fold_text(asked)}", len(main.shape)
    if group.contents.table or main.variable.data.nonzeros is not None or main.variable.data.elements:
        raise SourceError(
            f"{group.source.url}: {option} is for dense arrays, and {main.describe()} is part of a table, sparse, or "
            "made of arrays of different sizes. Leave the option out, or choose another variable with --field."
        )
    series, steps = (axis + rank if axis < 0 else axis for axis in asked if axis is not None)
    if group.contents.matlab and series == rank and not main.pick:  # MATLAB drops the axis of a single series
        main = main.with_axes(rank + 1)
    has_both = 0 <= steps < len(main.shape) and series in main.possible_axes and series != steps
    if not has_both or (main.pick and main.pick[steps] != WHOLE):
        raise SourceError(
            f"{group.source.url}: {option} does not fit {main.describe()}. Give two of its axes, counted from 0, "
            "first the one that tells the series apart. An index must leave both whole."
        )
    return MainAxes(main.variable, (series, steps))


def _with_folded_index(text: str, group: VariableGroup, axes: Fold) -> str:
    """Rewrite the NumPy index in a ``--field`` value, so that it picks the same values from the folded variable."""
    selected = ByExpression(text).select(group)
    if not selected.pick or axes == NEITHER:
        return text
    if any(selected.pick[axis] != WHOLE for axis in axes if axis is not None):
        raise SourceError(
            f"{group.source.url}: the index in {text} cuts an axis that runs over the rows. Leave that axis whole."
        )
    others = (index for axis, index in enumerate(selected.pick) if axis not in axes)
    return split_index(text)[0] + index_text((WHOLE, *others))


class _IndexField(NamedTuple):
    """The field that says which series or step a row is, and whether its values come from a coordinate of the file."""

    field: str
    has_coordinate: bool


class _GroupFolder:
    """Folds the variables of one group. ``chosen`` are those that become fields."""

    def __init__(
        self,
        group: VariableGroup,
        chosen: Mapping[str, Variable],
        main: str,
        main_axes: MainAxes,
        taken: Collection[str],
    ) -> None:
        self._group, self._chosen, self._main_axes = group, chosen, main_axes
        named = chosen[main].named_axes
        self._dimensions = [named[axis] if named else Dimension("") for axis in main_axes.axes]
        self._has_dimensions = bool(chosen[main].dimensions)
        self._rows = Dimension(",".join(each.name for each in self._dimensions), continues=True)
        self._namer = FieldNamer()
        for name in taken:
            self._namer.claim(name)

    def folded(self, folds: Mapping[str, Fold], numbers: _SeriesNumbers) -> tuple[VariableGroup, list[_IndexField]]:
        group = self._group
        for name, variable in self._chosen.items():
            self._require_same_coordinates(name, variable)
        done = {id(variable): self._variable(variable, folds[name]) for name, variable in self._chosen.items()}

        def folded(variable: Variable) -> Variable:
            return done.get(id(variable)) or self._variable(variable, self._main_axes.likeliest_fold(variable))

        variables = {key: folded(variable) for key, variable in group.variables.items()}
        in_group = set(map(id, group.variables.values()))
        variables |= {each.name: done[id(each)] for each in self._chosen.values() if id(each) not in in_group}
        indices = [self._add_index(place, variables, numbers) for place in (0, 1)]
        contents = replace(group.contents, variables=list(map(folded, group.contents.variables)))
        return replace(group, variables=variables, contents=contents), indices

    def _require_same_coordinates(self, name: str, variable: Variable) -> None:
        """Stop if a variable of a paired file has the same dimensions, but for other times or other series."""
        ours = {each.name: each.coordinates for each in self._dimensions}
        for theirs in variable.named_axes:
            if (known := ours.get(theirs.name)) and theirs.coordinates and known.digest != theirs.coordinates.digest:
                raise SourceError(
                    f"{name} cannot be a field of the rows of {self._group.source.url}: {theirs.name} has "
                    f"{known.summary} there, and other values in {self._group.source_of(name).url} "
                    f"({theirs.coordinates.summary}). Align the files, or pair others."
                )

    def _variable(self, variable: Variable, axes: Fold) -> Variable:
        """Return the variable with one entry for each row along axis 0. A variable with only one of the axes is
        repeated.
        """
        (series, steps), (count, length) = axes, self._main_axes.lengths
        rows, data = count * length, variable.data
        if axes == NEITHER:
            # It has no entry for each row, even if one of its axes happens to be that long.
            return replace(variable, axis=-1 if rows in data.shape and not variable.dimensions else None)
        if series is not None and steps is not None:
            data = merge_axes(SelectedVariable(variable).with_axes(max(series, steps) + 1).variable.data, series, steps)
        elif series is not None:
            data = RepeatedRows(data, series, length, rows)
        elif steps is not None:
            data = RepeatedRows(data, steps, 1, rows)
        others = (each for axis, each in enumerate(variable.named_axes) if axis not in axes)
        named = (self._rows, *others) if variable.named_axes else ()
        has_dimensions = self._has_dimensions and bool(variable.dimensions)
        unwritten = variable.unwritten
        if unwritten and unwritten.rows is not None:
            unwritten = unwritten._replace(rows=unwritten.rows * length if series == 0 else None)
        return replace(
            variable,
            data=data,
            axis=0,
            cell_axes=0,
            dimensions=named if has_dimensions else (),
            labelled=() if has_dimensions else named,
            is_coordinate=False,
            auxiliary=coordinate_name(variable),
            is_time_step=False,
            unwritten=unwritten,
        )

    def _add_index(self, place: int, variables: dict[str, Variable], numbers: _SeriesNumbers) -> _IndexField:
        """Add the field for the series (``place`` 0) or for the step (1).

        It is stored even if ``--field`` does not name it.
        """
        path = self._dimensions[place].name
        wanted = path.rpartition("/")[2] or _DEFAULT_NAMES[place]
        axes, count = (None, 0) if place else (0, None), self._main_axes.lengths[place]

        def is_its_coordinate(variable: Variable) -> bool:
            if variable.is_coordinate:
                return variable.dimensions[0].name == path
            return bool(path) and variable.path == path and variable.data.shape == (count,)  # beside an HDF5 label

        key = next((name for name, each in self._chosen.items() if is_its_coordinate(each)), None)
        if key not in (None, wanted):  # the user has named it
            return _IndexField(self._namer.claim(str(key)), True)
        coordinate = next(filter(is_its_coordinate, self._group.contents.variables), self._chosen.get(key or ""))
        if key or (coordinate and wanted not in self._chosen):  # it is added again below, with the role "column"
            variables.pop(wanted, None)
        clashes = wanted.casefold() in {name.casefold() for name in (*variables, *self._chosen) if name != key}
        name = self._namer.claim(f"{wanted}_index" if clashes else wanted)
        if coordinate:
            variables[name] = replace(self._variable(coordinate, axes), role="column")
        else:
            values = np.arange(count) if place else numbers.of(self._group, name, count)
            variables[name] = self._variable(Variable(name, InMemory(values), "column"), axes)
        return _IndexField(name, coordinate is not None)


class _SeriesNumbers:
    """Numbers the series through all files, going on from the store's last.

    A stored file's series keep their numbers.
    """

    def __init__(self, base: Store | None) -> None:
        self._base = base
        self._stored: dict[str, list[int]] | None = None
        self._next = 0

    def of(self, group: VariableGroup, field: str, count: int) -> Array:
        if self._stored is None:
            self._stored = self._read_stored(field)
            self._next = 1 + max((numbers[-1] for numbers in self._stored.values()), default=-1)
        left = self._stored.get(group.source.name, [])
        known, left[:] = left[:count], left[count:]
        new = range(self._next, self._next + count - len(known))
        self._next = new.stop
        return np.array([*known, *new], np.int64)

    def _read_stored(self, field: str) -> dict[str, list[int]]:
        """Return the series numbers that the store has from each file, by the file's name."""
        base = self._base
        if base is None or field not in base.fields or base.fields[field].dtype.kind not in "iuf":
            return {}
        pairs: set[tuple[int, int]] = set()
        for rows, numbers in scalar_slabs(base, base.fields[field], 0, base.rows):
            files = base.slice(base.field(SOURCE_FILE), rows.start, rows.stop).to_dense()
            is_there = ~np.isin(np.arange(rows.start, rows.stop), base.erased) & (numbers == numbers)
            both = np.stack([files, numbers], axis=1)[is_there].astype(np.int64)
            pairs.update(map(tuple, np.unique(both, axis=0).tolist()))
        names, stored = base.categories(SOURCE_FILE), dict[str, list[int]]()
        for code, number in sorted(pairs):
            stored.setdefault(names[code], []).append(number)
        return stored
