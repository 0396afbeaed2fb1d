"""Implements ``--field 'x=t2m,u10,v10'``, which stacks several variables on one grid as the channels of one field.

``prepare`` calls it twice. Before the guess, ``with_channel_fields`` gives each channel a field of its own, so that it
is paired and checked like any other. Just before the plan, ``stack_channels`` makes one field of them again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from zarrloader.arrays import DType, text_array
from zarrloader.casting import NUMBER_KINDS, common_dtype
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.patterns import FILES_END, OPTIONAL, compile_pattern, listed_parts, split_index
from zarrloader.ingestion.plan.expressions import WHOLE, NumpyIndex
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import CohortChoices, FieldChoice, Interpretation
from zarrloader.ingestion.plan.segments import CHANNEL, FieldExtract, StackedChannels
from zarrloader.ingestion.plan.selection import ByDefaultName, SelectedVariable
from zarrloader.ingestion.plan.separate_files import by_any_name, is_static
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.dimensions import Dimension, summarise
from zarrloader.sources.protocol import Variable
from zarrloader.text import format_shape, listing

_UNNAMED = Dimension("")
_ONE_GRID = "Put them on one grid, or give each its own --field"


def with_channel_fields(recipe: Recipe, inventory: Inventory) -> Recipe:
    """Split each list of variables in the recipe into a field for each. Lists of a table's columns are left alone."""
    if not (recipe.channel_keys or any("," in where for where in recipe.fields.values())):
        return recipe
    variables: dict[str, Variable] = {}
    for file in {id(file.contents): file for file in inventory.files if not file.contents.table}.values():
        variables |= by_any_name(file)

    def is_known(part: str) -> bool:
        name = split_index(part)[0].lstrip("/")
        return name in variables or ("{" in name and any(map(compile_pattern(name).match, variables)))

    for field, where in recipe.fields.items():
        files, mark, listed = where.rpartition(FILES_END)
        parts = listed_parts(listed)
        if len(parts) > 1 and split_index(listed)[0] not in variables and any(map(is_known, parts)):
            recipe = recipe.with_channels(field, [files + mark + part for part in parts])
    for keys in () if recipe.folds else recipe.channel_keys.values():
        recipe = _along_time(recipe, keys, variables)
    return recipe


def _along_time(recipe: Recipe, keys: Sequence[str], variables: Mapping[str, Variable]) -> Recipe:
    """Add a field for the channels' times, and mark a channel without time, such as the orography, to be repeated."""
    names = {key: split_index(where.rpartition(FILES_END)[2])[0] for key, where in recipe.fields.items()}
    channels = {key: variables[names[key]] for key in keys if names[key] in variables}
    key, timed = next(((key, each) for key, each in channels.items() if each.axis is not None), ("", None))
    if timed is None or not timed.dimensions or timed.axis is None:
        return recipe
    axes = dict.fromkeys(key for key, each in channels.items() if is_static(each)) | dict(recipe.axes)
    time = timed.dimensions[timed.axis].name
    has_coordinate = time in variables and variables[time].is_coordinate
    runs_along_it = axes.get(key, axes.get(MAIN, timed.axis)) == timed.axis
    if not has_coordinate or not runs_along_it or time in (*names, *names.values()):
        return replace(recipe, axes=axes)
    files, mark, _ = recipe.fields[key].rpartition(FILES_END)
    return replace(recipe, axes=axes, fields={**recipe.fields, time.rpartition("/")[2]: files + mark + time})


def stack_channels(interpretation: Interpretation, request: IngestRequest) -> Interpretation:
    for field, keys in interpretation.recipe.channel_keys.items():
        interpretation = _ChannelStacker(interpretation, field, keys, request).stacked()
    return interpretation


class _AxisInSample(NamedTuple):
    """One axis that a channel's samples have."""

    #: The axis's number in the variable.
    axis: int
    length: int
    #: What the user's NumPy index takes of this axis.
    index: Any
    dimension: Dimension


class _ChannelVariable(NamedTuple):
    """The variable that gives one channel, in one group."""

    name: str
    choice: FieldChoice
    selected: SelectedVariable
    url: str

    @property
    def variable(self) -> Variable:
        return self.selected.variable

    @property
    def axes(self) -> list[_AxisInSample]:
        """The axes that are left in a sample. A sample of a single value has none."""
        shape, pick, dimensions = self.selected.shape, self.selected.pick, self.variable.named_axes
        every = (
            _AxisInSample(axis, length, pick[axis] if pick else WHOLE, dimensions[axis] if dimensions else _UNNAMED)
            for axis, length in enumerate(shape)
            if axis != self.choice.axis and not (axis < self.variable.cell_axes and length == 1)
        )
        return [each for each in every if self.choice.sample_shape and not isinstance(each.index, int)]

    def describe(self) -> str:
        names = [each.dimension.name for each in self.axes if each.dimension.name]
        along = f" along {', '.join(names)}" if names else ""
        return f"{self.name} ({format_shape(self.choice.sample_shape)}{along})"


class _ChannelStacker:
    """Replaces the fields ``keys`` of an interpretation by the one stacked ``field``."""

    def __init__(self, interpretation: Interpretation, field: str, keys: Sequence[str], request: IngestRequest) -> None:
        self._interpretation, self._field, self._keys, self._request = interpretation, field, keys, request
        texts = [interpretation.recipe.fields[key] for key in keys]
        if any(text.endswith(OPTIONAL) for text in texts):
            raise UsageError(f"The channels of {field} cannot end in '?', since every row needs all. Leave it out.")
        names = [text.rpartition(FILES_END)[2] for text in texts]
        self._names = names if len(set(names)) == len(names) else texts
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise UsageError(f"--field {field} has {twice[0]} twice. Remove one.")

    def stacked(self) -> Interpretation:
        interpretation, field = self._interpretation, self._field
        cohorts: dict[CohortChoices, CohortChoices] = {}
        groups, latest = [], None
        for old, cohort in interpretation.groups:
            # Consecutive files mostly share one description of their variables, and can then share the stacked one too.
            if latest is None or old.partners or latest[0].variables is not old.variables:
                variable, pick = self._variable(old, cohort)
                latest = old, {**old.variables, variable.name: variable}
            group = replace(old, variables=latest[1])
            groups.append((group, cohort))
            if cohort not in cohorts:
                selector = ByDefaultName(variable.name, pick)
                has_rows = any(cohort.choices[key].axis is not None for key in self._keys)
                choices = {key: each for key, each in cohort.choices.items() if key not in self._keys[1:]}
                choices[field] = FieldChoice(selector, selector.select(group), 0 if has_rows else None)
                cohorts[cohort] = CohortChoices(group, cohort.rows, choices)
        return replace(
            interpretation,
            variable_fields=tuple(key for key in interpretation.variable_fields if key not in self._keys[1:]),
            groups=tuple((group, cohorts[cohort]) for group, cohort in groups),
        )

    def _variable(self, group: VariableGroup, cohort: CohortChoices) -> tuple[Variable, NumpyIndex]:
        """Make a group's stacked variable, of rows x channels x grid, and the index that picks the
        wanted part of it.
        """
        channels = []
        for name, key in zip(self._names, self._keys):
            if key not in cohort.choices:
                raise self._refusal(f"{name} has no entry for each row of {group.source.url}. Give it its own --field")
            choice = cohort.choices[key]
            channels.append(_ChannelVariable(name, choice, choice.select(group), group.source_of(key).url))
        first, dtype = channels[0], self._dtype(channels)
        # If the axes have names, slices are applied after the stacking, so that the coordinates are cut with the
        # values.
        are_named = all(each.variable.named_axes for each in channels)
        parts = []
        for key, channel in zip(self._keys, channels):
            order = self._order(first, channel, are_named)
            pick = channel.selected.sample_pick(channel.choice.axis)
            pick = tuple(index if isinstance(index, int) or not (are_named and order) else WHOLE for index in pick)
            shape = tuple(each.length for each in channel.axes) if are_named else channel.choice.sample_shape
            partner = None if group.source_of(key) is group.source_of(self._field) else group.source_of(key)
            extract = FieldExtract(channel.variable.data, channel.choice.axis, pick, partner)
            units = channel.variable.encoding.units if channel.variable.encoding else ""
            parts.append(StackedChannels.StackedPart(channel.name, extract, shape, order, units))

        with_rows = [each for each in channels if each.choice.axis is not None]
        rows, grid = _UNNAMED, [_UNNAMED] * len(parts[0].shape)
        if are_named:
            rows = next((each.variable.named_axes[each.choice.axis or 0] for each in with_rows), _UNNAMED)
            grid = [each.dimension for each in first.axes]
        # The channels' names are the dimension's coordinates, which tell it from the channels of another field.
        dimension = Dimension(CHANNEL, coordinates=summarise(text_array(self._names), None))
        variable = Variable(
            ",".join(self._names),
            StackedChannels(parts, cohort.rows if with_rows else 1, dtype),
            axis=0 if with_rows else None,
            features=tuple(self._names),
            labelled=(rows, dimension, *grid),
        )
        indices = [each.index if are_named else WHOLE for each in first.axes]
        pick = (WHOLE if with_rows else 0, WHOLE, *indices)
        return variable, pick if any(index != WHOLE for index in pick) else ()

    def _dtype(self, channels: Sequence[_ChannelVariable]) -> DType:
        for channel in channels:
            data = channel.variable.data
            if data.dtype.kind not in NUMBER_KINDS or data.elements or data.nonzeros is not None:
                raise self._refusal(f"{channel.name} is not a dense array of numbers. Give it its own --field")
        # A field has one record of what its numbers stand for, so its channels cannot each keep a scale.
        if len({each.variable.encoding.packing_key() if each.variable.encoding else "" for each in channels}) > 1:
            raise SourceError(
                f"{listing(self._names, 4)} have different scales or fill values, and {self._field} can have only "
                f"one. Decode them:\n    {self._request.with_recipe(decode=True).command()}"
            )
        dtypes = (each.variable.data.dtype for each in channels)
        return reduce(lambda both, dtype: common_dtype(both, dtype) or both, dtypes)

    def _order(self, first: _ChannelVariable, other: _ChannelVariable, are_named: bool) -> tuple[int, ...]:
        """Return how to transpose the other channel's samples to match the first's. Raise if their grids differ."""
        ours, theirs = first.axes, other.axes
        order = list(range(len(theirs)))
        names = [[each.dimension.name for each in axes if each.dimension.name] for axes in (ours, theirs)]
        if are_named and sorted(names[0]) == sorted(names[1]) and len(set(names[1])) == len(order):
            order = [names[1].index(name) for name in names[0]]
        problem = f"{first.describe()} and {other.describe()} lie on different grids"
        if len(ours) != len(theirs):
            raise self._refusal(f"{problem}. Pick one level with an index, as in z[:, 0], or give each its own --field")
        if first.choice.sample_shape != tuple(other.choice.sample_shape[axis] for axis in order):
            raise self._refusal(f"{problem}. {_ONE_GRID}")
        for one, two in zip(ours, (theirs[axis] for axis in order)) if are_named else ():
            if not _is_one_axis(one, two):
                name = one.dimension.name or f"axis {one.axis}"
                where = first.url if first.url == other.url else f"{first.url} and {other.url}"
                raise self._refusal(f"{problem}, which differ along {name} in {where}. {_ONE_GRID}")
        return tuple(order)

    def _refusal(self, cause: str) -> SourceError:
        return SourceError(f"Cannot stack the channels of {self._field}: {cause}.")


def _is_one_axis(one: _AxisInSample, two: _AxisInSample) -> bool:
    """Compare two axes by their coordinates if both have them, so that lat may be latitude, and otherwise by name."""
    if (one.length, one.index) != (two.length, two.index):
        return False
    if one.dimension.coordinates and two.dimension.coordinates:
        return one.dimension.coordinates.digest == two.dimension.coordinates.digest
    return one.dimension.name.rpartition("/")[2] == two.dimension.name.rpartition("/")[2]
