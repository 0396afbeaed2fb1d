"""Finds the variables of one file that could be static, which means that they do not run along the samples.

It works from the header alone. If a field's NumPy index cuts a dimension, the same cut is noted for those variables, so
that coordinates still line up with the values. ``grids`` then reads the candidates and compares them between files.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.plan.expressions import WHOLE
from zarrloader.ingestion.plan.selection import SelectedVariable
from zarrloader.ingestion.recipe import Axis
from zarrloader.sources.attributes import Attributes, variables_listed_in
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.protocol import Variable
from zarrloader.tables.features import OTHER_NUMBERS
from zarrloader.writing.specs import FieldSpec

#: Names of a curved grid's positions, which some models write without declaring them as coordinates.
_POSITIONS = re.compile(r"(nav_|x|geo)?(lat|latitude|lon|long|longitude)(_[a-z]+)?", re.IGNORECASE)


class FieldInFile(NamedTuple):
    """A field's variable and sample axis in one file."""

    selected: SelectedVariable
    axis: Axis
    spec: FieldSpec

    @property
    def axes(self) -> tuple[str, ...]:
        """The name of each of the variable's axes apart from the sample axis.

        An axis without a name has an empty one.
        """
        names = (_leaf(dimension.name) for dimension, _, _ in self.within())
        return tuple("" if name == OTHER_NUMBERS else name for name in names)

    @property
    def axes_of_a_sample(self) -> tuple[str | None, ...]:
        """The names of the axes that are left in a stored sample, or nothing if they do not match its shape."""
        kept = [name or None for name, (_, _, index) in zip(self.axes, self.within()) if not isinstance(index, int)]
        return tuple(kept) if len(kept) == len(self.spec.shape) else ()

    def within(self) -> Iterator[tuple[Dimension, int, Any]]:
        """Yield each axis apart from the sample axis, with its length and the index that is applied to it.

        If a sample is a single value, every index is an integer.
        """
        variable, pick = self.selected
        for axis, (dimension, length) in enumerate(zip(variable.named_axes, variable.data.shape)):
            index = pick[axis] if pick else WHOLE
            if not self.spec.shape and length and not isinstance(index, int):
                index = range(length)[index][0] if isinstance(index, slice) else index[0]
            if axis != self.axis:
                yield dimension, length, index


class DimensionCut(NamedTuple):
    """The part of one of a file's dimensions that is stored. If ``index`` is an integer, no axis is left of it."""

    name: str
    index: Any
    dimension: Dimension
    length: int


def cuts_of(placed: FieldInFile, names: Sequence[str]) -> dict[str, DimensionCut]:
    """Return the cut of each of a field's dimensions, by the dimension's path.

    ``names`` are the first file's names for them.
    """
    names = names if len(names) == len(placed.axes) else placed.axes
    cuts = (
        DimensionCut(name, index, dimension, length) for name, (dimension, length, index) in zip(names, placed.within())
    )
    found: dict[str, DimensionCut] = {}
    for cut in cuts:
        if cut.name and cut.dimension.name:
            found.setdefault(cut.dimension.name, cut)
    return found


class StaticCandidate(NamedTuple):
    """A variable that is static as far as its own file shows."""

    name: str
    variable: Variable
    #: A cut for each of its axes.
    cuts: tuple[DimensionCut, ...]
    is_coordinate: bool
    #: Whether it says where the samples lie, and no earlier check has compared it. If so, all files must agree on it.
    locates: bool
    is_bounds: bool
    #: Whether appended files may have other values for it without an error.
    may_differ: bool

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(cut.name for cut in self.cuts if not isinstance(cut.index, int))

    @property
    def digest(self) -> str | None:
        """A digest of the values if the header has one, so that two files can be compared without reading them."""
        coordinates = self.cuts[0].dimension.coordinates if self.variable.is_coordinate else None
        return coordinates.digest if coordinates else None


@dataclass(eq=False)
class FileOnGrid:
    """One file, or one HDF5 group in it, with the dimensions that the fields of one grid have there."""

    #: The ``GridCollector`` that it belongs to.
    grid: object
    file: SourceFile
    attributes: Mapping[str, Attributes]
    #: The path of the HDF5 group that holds the fields' variables. It is empty for the top of the file.
    folder: str
    #: Every field that is taken from the file, on this grid or another.
    taken: Sequence[FieldInFile] = ()
    #: Whether the whole file is one sample.
    is_a_sample: bool = False
    cuts: dict[str, DimensionCut] = field(default_factory=dict)

    def add(self, placed: FieldInFile, names: Sequence[str]) -> None:
        self.cuts = cuts_of(placed, names) | self.cuts

    def candidates(self, fields_are_chosen: bool) -> Iterator[StaticCandidate]:
        variables = [each.selected.variable for each in self.taken]
        # The dimension of folded rows has both names.
        of_fields = {name for variable in variables for each in variable.named_axes for name in each.name.split(",")}
        paths = {variable.path for variable in variables}
        for variable in self.file.contents.variables:
            if (cuts := self._cuts_for(variable, of_fields)) is not None:
                candidate = self._candidate(variable, cuts, is_a_field=variable.path in paths)
                if self._is_wanted(candidate, variable.path in paths, fields_are_chosen):
                    yield candidate

    def _candidate(self, variable: Variable, cuts: tuple[DimensionCut, ...], is_a_field: bool) -> StaticCandidate:
        name = cuts[0].name if variable.is_coordinate else _leaf(variable.path)
        is_coordinate = variable.is_coordinate or name in self._listed
        is_bounds = name in self._bounds or name.endswith(("_bnds", "_bounds"))
        is_off_grid = not any(cut.dimension.name in self.cuts for cut in cuts)
        continues = any(cut.dimension.continues and not isinstance(cut.index, int) for cut in cuts)
        may_differ = is_a_field or self.is_a_sample or is_bounds or is_off_grid or continues
        is_unchecked = len(cuts) > 1 or (variable.is_coordinate and cuts[0].dimension.coordinates is None)
        locates = (is_coordinate or _is_curved(name, cuts)) and is_unchecked and not may_differ
        return StaticCandidate(name, variable, cuts, is_coordinate, locates, is_bounds, may_differ)

    def _is_wanted(self, candidate: StaticCandidate, is_a_field: bool, fields_are_chosen: bool) -> bool:
        """Whether to keep a candidate. If the user named the fields, an array with a further dimension is not kept."""
        on_grid = [cut.dimension.name in self.cuts for cut in candidate.cuts]
        if is_a_field and on_grid:
            return candidate.variable.is_coordinate and all(on_grid) and bool(candidate.axes)
        if fields_are_chosen and on_grid and not any(on_grid):
            return False
        describes_grid = candidate.is_coordinate or candidate.is_bounds or _is_curved(candidate.name, candidate.cuts)
        return describes_grid or not (self.is_a_sample or (fields_are_chosen and not all(on_grid)))

    def _cuts_for(self, variable: Variable, of_fields: set[str]) -> tuple[DimensionCut, ...] | None:
        """Return a cut for each of the variable's axes. None if an axis has no name, or runs along the samples."""
        data, folder = variable.data, variable.path.rpartition("/")[0]
        is_near = f"{self.folder}/".startswith(f"{folder}/") or not folder or variable.path in self.cuts
        is_plain = variable.path and not data.elements and data.nonzeros is None
        if not (is_near and is_plain) or len(variable.named_axes) != len(data.shape) or 0 in data.shape:
            return None
        cuts = []
        for axis, (dimension, length) in enumerate(zip(variable.named_axes, data.shape)):
            if cut := self.cuts.get(dimension.name):
                if cut.length != length:
                    return None
                cuts.append(cut)
            elif not dimension.name or dimension.name in of_fields:
                return None
            elif not dimension.continues and axis != variable.axis:
                cuts.append(DimensionCut(_leaf(dimension.name), WHOLE, dimension, length))
            elif length == 1 and any(each.name in self.cuts for each in variable.named_axes):
                cuts.append(DimensionCut("", 0, dimension, 1))  # ERA5 gives its orography one time
            else:
                return None
        return tuple(cuts)

    @cached_property
    def _listed(self) -> set[str]:
        return listed_coordinates(self.attributes)

    @cached_property
    def _bounds(self) -> set[str]:
        return variables_listed_in(self.attributes.values(), "bounds")


def listed_coordinates(attributes: Mapping[str, Attributes]) -> set[str]:
    """Return the names of the variables that any ``coordinates`` attribute lists."""
    return set(map(_leaf, variables_listed_in(attributes.values(), "coordinates")))


def _is_curved(name: str, cuts: Sequence[DimensionCut]) -> bool:
    return len(cuts) > 1 and bool(_POSITIONS.fullmatch(name))


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]
