"""Selects the variable that a field comes from in a group, and the part of it that a NumPy index picks.

A selector is either ``ByDefaultName``, for a field that was guessed, or ``ByExpression``, for one that ``--field``
names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Shape
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.expressions import WHOLE, NumpyIndex, parse_expression
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.recipe import Axis
from zarrloader.sources.dense import RecordMember, read_whole
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, Variable
from zarrloader.tables.features import OTHER_NUMBERS
from zarrloader.text import format_shape, listing, suggest


class SelectedVariable(NamedTuple):
    """A variable, with the index that was written after its name.

    The index is empty, or has an entry for every axis.
    """

    variable: Variable
    pick: NumpyIndex = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.data.shape

    @property
    def possible_axes(self) -> list[int]:
        """The axes that could be the sample axis, which are those that the index leaves whole."""
        count = self.variable.cell_axes or len(self.shape)
        return [axis for axis in range(count) if not self.pick or self.pick[axis] == WHOLE]

    def sample_shape(self, sample_axis: Axis) -> Shape:
        """Return the shape of one sample.

        A sample of a single value has no axes, even if the array has some of length 1. The matrix that ``*`` makes
        is a matrix however few columns it matches.
        """
        shape = self.full_sample_shape(sample_axis)
        is_matrix = self.variable.name == OTHER_NUMBERS and self.variable.features and not self.pick
        return () if all(size == 1 for size in shape) and not is_matrix else shape

    def full_sample_shape(self, sample_axis: Axis) -> Shape:
        """Return the shape of one sample, with its axes of length 1."""
        elements = self.variable.data.elements
        return elements.shape if elements else self._lengths(sample_axis)

    def is_nested(self, sample_axis: Axis) -> bool:
        """Whether a sample would be several arrays of different sizes."""
        return self.variable.data.elements is not None and math.prod(self._lengths(sample_axis)) != 1

    def _lengths(self, sample_axis: Axis) -> tuple[int, ...]:
        lengths = []
        for axis, length in enumerate(self.shape):
            index = self.pick[axis] if self.pick else WHOLE
            # MATLAB stores a list of cells as 1 x N, but that 1 is not an axis of a sample.
            is_cell_padding = axis < self.variable.cell_axes and length == 1
            if axis != sample_axis and not isinstance(index, int) and not is_cell_padding:
                lengths.append(len(range(length)[index] if isinstance(index, slice) else index))
        return tuple(lengths)

    def sample_pick(self, sample_axis: Axis) -> NumpyIndex:
        """Return the index without the sample axis, to apply to one sample."""
        return tuple(index for axis, index in enumerate(self.pick) if axis != sample_axis)

    def with_axes(self, count: int) -> SelectedVariable:
        """Add trailing axes of length 1, up to ``count`` axes.

        MATLAB drops those, so a file of one sample needs them back.
        """
        if len(self.shape) >= count or self.variable.data.elements:
            return self
        return self._replace(variable=replace(self.variable, data=_WithTrailingAxes(self.variable.data, count)))

    def describe(self) -> str:
        return f"{self.variable.name} ({format_shape(self.shape)})"


class _WithTrailingAxes(Data):
    """An array with further axes of length 1 at its end. It is read as one sample along the last."""

    def __init__(self, inner: Data, axes: int) -> None:
        self.inner, self.dtype = inner, inner.dtype
        self.shape = inner.shape + (1,) * (axes - len(inner.shape))

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: read_whole(file, self.inner).reshape(1, *self.shape[:-1])


@dataclass(frozen=True)
class ByDefaultName:
    """Selects a variable by its key in ``VariableGroup.variables``."""

    name: str
    pick: NumpyIndex = ()

    def select(self, group: VariableGroup) -> SelectedVariable:
        return SelectedVariable(group.variables[self.name], self.pick)


@dataclass(frozen=True)
class ByExpression:
    """Selects a variable by the text of a ``--field``, such as ``X[:, :80]`` or ``f0..f79``."""

    text: str

    def select(self, group: VariableGroup) -> SelectedVariable:
        by_name = {**group.variables, **{variable.name: variable for variable in group.variables.values()}}
        name, pick = (self.text, ()) if self.text in by_name else parse_expression(self.text)
        variable = by_name.get(name) or by_name.get(name.lstrip("/")) or _run_of_members(group, name)
        if variable is None and group.contents.matlab:
            variable = by_name.get(name.replace("/", "."))
        if variable is None:
            raise _no_such_variable(group, name)
        if not pick:
            return SelectedVariable(variable)
        if variable.data.elements:
            raise SourceError(f"{group.source.url}: the samples of {name} differ in size, so take it without an index.")
        spelt_out = _spell_out(pick, variable.data.shape)
        if spelt_out is None:
            raise SourceError(
                f"{group.source.url}: the index in {self.text} does not fit the shape "
                f"{format_shape(variable.data.shape)}, or picks nothing. Correct the index, which counts from 0."
            )
        return SelectedVariable(variable, spelt_out)


Selector = ByDefaultName | ByExpression


def _no_such_variable(group: VariableGroup, name: str) -> SourceError:
    for skipped in group.contents.skipped:
        if skipped.name == name:
            return SourceError(f"{group.source.url}: cannot take {name}: {skipped.reason}.")
    if table := group.contents.table:
        return SourceError(
            f"{group.source.url} has no column {name!r}. {suggest(name, table.columns)} If its values are not known "
            "yet, add it to the file as an empty column."
        )
    names = [variable.name for variable in group.variables.values()]
    return SourceError(f"{group.source.url} has no variable {name!r}. {suggest(name, names)}")


def _spell_out(pick: NumpyIndex, shape: tuple[int, ...]) -> NumpyIndex | None:
    """Expand an index to one entry for each axis. Return None if it does not fit the shape, or picks nothing."""
    if ... in pick:
        at = pick.index(...)
        pick = pick[:at] + (WHOLE,) * (len(shape) - len(pick) + 1) + pick[at + 1 :]
    if len(pick) > len(shape):
        return None
    try:
        if not all(np.size(np.broadcast_to(0, length)[index]) for length, index in zip(shape, pick) if index != WHOLE):
            return None
    except IndexError:
        return None
    return pick + (WHOLE,) * (len(shape) - len(pick))


def _run_of_members(group: VariableGroup, text: str) -> Variable | None:
    """Select a range such as ``f0..f79`` of a structured array's members, as one matrix.

    None if it is no such range.
    """
    members: dict[str, RecordMember] = {}
    for key, variable in group.variables.items():
        if isinstance(variable.data, RecordMember):
            members.setdefault(variable.name, variable.data)
            members[key] = variable.data
    first_name, _, last_name = text.partition("..")
    first, last = members.get(first_name), members.get(last_name)
    if first is None or last is None or first.parts[0] is not last.parts[0]:
        return None
    records = first.parts[0]
    names = list(records.dtype.names or ())
    run = names[names.index(str(first.names)) : names.index(str(last.names)) + 1]
    dtypes = {records.dtype[name].newbyteorder("=") for name in run}
    if len(dtypes) != 1 or any(dtype.shape or dtype.kind not in "biufc" for dtype in dtypes):
        raise SourceError(
            f"{group.source.url}: {text} must run forwards over numbers of one type, "
            f"but covers {listing(sorted(map(str, dtypes)))}. Make a field of each type."
        )
    return Variable(text, RecordMember(records, run), features=tuple(run))
