"""Reads the coordinates and static variables of a grid, and keeps those that are the same in all the files.

A grid is the set of dimensions that some fields' samples have, such as latitude and longitude. ``describing`` makes one
``GridCollector`` for each, and ``static_candidates`` says which variables of a file to consider.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import numpy as np

from zarrloader.arrays import Array, text_array
from zarrloader.casting import Cast
from zarrloader.errors import SourceError, UnreadSource
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.plan.attributes import CommonAttributes
from zarrloader.ingestion.plan.segments import CHANNEL, StackedChannels, picked_dense
from zarrloader.ingestion.plan.static_candidates import DimensionCut, FieldInFile, FileOnGrid, StaticCandidate
from zarrloader.ingestion.recipe import EVERY_FLOAT
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.attributes import Attributes
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.netcdf.meaning import ComparedValue, contrast, usual_name
from zarrloader.sources.values import byte_count
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.store import Store
from zarrloader.text import format_size, listing
from zarrloader.writing import comparing
from zarrloader.writing.specs import MOST_STATIC_BYTES, DatasetGrid, StaticSpec

_UNITS = f"{CHANNEL}_units"
_ONE_GRID = "Put them on one grid, as xarray's interp_like does"
#: An array's values, or a text that says why they are not read. None means that there is no need to read them.
_Read = Array | str | None


@dataclass(eq=False)
class _StaticVariable:
    """A static variable as the first file has it, and what the other files have shown of it so far."""

    first: StaticCandidate
    origin: Source
    values: Array
    attributes: CommonAttributes = field(default_factory=CommonAttributes)
    #: How many files have the variable.
    files: int = 0
    #: The first file that has other values for it, with those values.
    other: tuple[Source, Array] | None = None

    def array(self, name: str) -> StaticSpec:
        first, attributes = self.first, self.attributes.of_values(self.first.variable)
        return StaticSpec(name, first.axes, self.values, attributes, first.is_coordinate, first.may_differ)


class GridCollector:
    """Collects the static variables of one grid. ``origin`` is the first file of the grid's fields."""

    def __init__(self, origin: Source, request: IngestRequest, base: Store | None) -> None:
        self.origin, self._request, self._base = origin, request, base
        #: What the fields keep of each of the grid's dimensions.
        self._cuts: dict[str, DimensionCut] = {}
        self._found: dict[str, _StaticVariable] = {}
        self._statics: dict[str, StaticSpec] = {}
        self._left_out: set[str] = set()
        #: Whether a field's channels lie in several files. A scalar such as the level then holds only for the first
        #: file.
        self._spans_files = False
        #: The paths of the variables that are stored, so that they are not reported as skipped.
        self.kept_paths: list[str] = []
        self.notices: list[str] = []

    def statics(self) -> tuple[StaticSpec, ...]:
        return tuple(map(self._in_asked_type, self._statics.values()))

    def _in_asked_type(self, array: StaticSpec) -> StaticSpec:
        """Apply the type for all floats to a static map. Coordinates and their bounds keep their precision."""
        wanted = self._request.recipe.dtypes.get(EVERY_FLOAT)
        known = self._found.get(array.name)
        is_exact = array.is_coordinate or not array.axes or (known and (known.first.is_bounds or known.first.locates))
        if not wanted or is_exact or array.values.dtype.kind != "f":
            return array
        rounding = Cast(may_round=True, advice=": it would overflow. Choose a wider --dtype.")
        return replace(array, values=rounding.apply(array.values, np.dtype(wanted), f"In {array.name}"))

    def take_out_scalars(self, names: Collection[str]) -> dict[str, Array]:
        """Remove the static scalars that have these names, and return their values."""
        scalars = [each.name for each in self.statics() if each.name in names and not each.axes]
        return {name: self._statics.pop(name).values for name in scalars}

    def can_take_field(self, source: Source, cuts: Mapping[str, DimensionCut]) -> bool:
        """Whether a field can share this grid: it starts in the same file, and cuts no dimension differently."""
        ours = {cut.name: cut for cut in self._cuts.values()}
        return source.url == self.origin.url and all(ours.get(cut.name, cut) == cut for cut in cuts.values())

    def add_field(self, placed: FieldInFile, cuts: Mapping[str, DimensionCut]) -> None:
        self._cuts = {**cuts, **self._cuts}
        if isinstance(stacked := placed.selected.variable.data, StackedChannels):
            self._spans_files |= any(part.extract.partner for part in stacked.parts)
            names = text_array([part.name for part in stacked.parts])
            self._statics[CHANNEL] = StaticSpec(CHANNEL, (CHANNEL,), names, {}, True)
            # An append may spell units otherwise, and each channel's have been compared with the recorded ones.
            if any(stacked.units) and self._base is None:
                self._statics[_UNITS] = StaticSpec(_UNITS, (CHANNEL,), text_array(stacked.units), {}, True)

    def read(self, files: Sequence[FileOnGrid]) -> None:
        """Read the candidates of all the files, and decide which to store."""
        threads = self.origin.storage.threads
        first = [self._read(file) for file in files[:1]]  # alone, so that the others need not read what has its digest
        self._add(files[0], first[0])
        for file, found in zip(files[1:], parallel_map(self._read, files[1:], threads, threads)):
            self._add(file, found)
        stored = {static.source_name: static.name for static in self._base.statics.values()} if self._base else {}
        for name, static in self._found.items():
            if name in self._left_out or (not static.first.axes and static.files < len(files) and not static.other):
                continue
            if self._spans_files and static.first.is_coordinate and not static.first.axes:
                continue
            if self._base is not None:
                self._keep_for_an_append(name, static, self._base, stored.get(name))
            elif static.other is None:
                self._statics[name] = static.array(name)
                self.kept_paths.append(static.first.variable.path)
            elif static.first.axes and not static.first.is_coordinate:
                self.notices.append(
                    f"{name} differs between {static.origin.name} and {static.other[0].name}, so it is not "
                    f"stored. To store each file's with its rows, make it a field, with --sample-axis {name}=none."
                )

    def _keep_for_an_append(self, name: str, static: _StaticVariable, base: Store, stored: str | None) -> None:
        """Pass a static variable on to ``writing``, which compares it with the stored one.

        If the new files disagree, the values that differ from the store's are passed on. A variable that the store
        lacks is marked ``may_differ``, since it may have differed among the old files.
        """
        array = static.array(name)
        if stored is None:
            array = replace(array, may_differ=True)
        elif static.other and comparing.are_same_values(array.values, base.static(stored)):
            array = replace(array, values=static.other[1])
        if stored is not None or not static.other:
            self._statics[name] = array
            self.kept_paths.append(static.first.variable.path)

    def _read(self, file: FileOnGrid) -> list[tuple[StaticCandidate, _Read]]:
        """Read a file's candidates. The file is opened only if its header does not show that the values are known."""
        found: list[tuple[StaticCandidate, _Read]] = []
        with ExitStack() as stack:
            opened = None
            for each in file.candidates(bool(self._request.recipe.fields)):
                known = self._found.get(each.name)
                is_known = known is not None and each.digest is not None and each.digest == known.first.digest
                if is_known or each.name in self._left_out or (known and known.other):
                    found.append((each, None))
                else:
                    opened = opened or stack.enter_context(closing(OpenSource(file.file.source)))
                    found.append((each, _values(opened, each)))
        return found

    def _add(self, file: FileOnGrid, found: list[tuple[StaticCandidate, _Read]]) -> None:
        """Compare one file's values with the first file's.

        Raise ``SourceError`` if they put the rows in other places.
        """
        source = file.file.source
        for candidate, values in found:
            name = candidate.name
            if isinstance(values, str):
                self._left_out.add(name)
                self.notices.append(f"{name} of {source.name} is not stored: {values}.")
            if name in self._left_out or isinstance(values, str):
                continue
            if values is not None and name not in self._found:
                self._found[name] = _StaticVariable(candidate, source, values)
            static = self._found[name]
            static.files += 1
            static.attributes.add(file.attributes.get(candidate.variable.path, ()))
            if values is None or static.other:
                continue
            if candidate.axes != static.first.axes or not comparing.are_same_values(values, static.values):
                if candidate.locates:
                    how = _contrast(values, static.values, static.origin.name)
                    raise SourceError(
                        f"The coordinate {name} of {source.name} {how}. {_ONE_GRID}, or store it with every row: make "
                        f"it a field, with --sample-axis {name}=none."
                    )
                static.other = source, values

    def add_static_file(
        self, file: SourceFile, attributes: Mapping[str, Attributes], fields: Collection[str]
    ) -> SourceError | None:
        """Add a static file's variables to the grid. If they do not lie on it, return the error and add nothing."""
        ours, cuts = {usual_name(cut.name): cut for cut in self._cuts.values()}, {}
        for variable in file.contents.variables:
            for dimension, length in zip(variable.named_axes, variable.data.shape):
                if not dimension.continues and (cut := ours.get(usual_name(dimension.name))):
                    cuts[dimension.name] = theirs = cut._replace(dimension=dimension, length=length)
                    if how := self._difference(cut, theirs, file.source):
                        return self._misfit(file.source, f"{cut.name} has {how}")
        on_grid = FileOnGrid(self, file, attributes, "", cuts=cuts)
        candidates = [each for each in on_grid.candidates(False) if each.axes]
        if not cuts or not candidates:
            return self._misfit(file.source, f"it has none of the dimensions {listing(ours)}")
        with closing(OpenSource(file.source)) as opened:
            found = [(each, _values(opened, each)) for each in candidates]
        arrays = []
        for each, values in found:
            if isinstance(values, str):
                raise SourceError(f"{file.source.url}: cannot take {each.name}: {values}. Leave it out with --ignore.")
            static = _StaticVariable(each, file.source, values)
            static.attributes.add(attributes.get(each.variable.path, ()))
            array = self._in_our_order(replace(static.array(each.name), may_differ=False))
            if (known := self._statics.get(each.name)) is None:
                arrays.append(array)
            elif not comparing.are_same_values(array.values, known.values) and not each.is_bounds:
                if each.is_coordinate or each.locates:
                    how = _contrast(array.values, known.values, self.origin.name)
                    return self._misfit(file.source, f"its {each.name} {how}")
                arrays.append(array)
        self._keep_from(file.source, arrays, fields)
        return None

    def _keep_from(self, source: Source, arrays: list[StaticSpec], fields: Collection[str]) -> None:
        """Keep a static file's arrays.

        One whose name is taken is named after its file, as ERA5's orography z must be.
        """
        stem = posixpath.basename(source.name).partition(".")[0]
        is_alone = sum(not array.is_coordinate for array in arrays) == 1
        for array in arrays:
            name = array.name
            if not array.is_coordinate and (name in fields or name in self._statics):
                name = stem if is_alone and stem not in (*fields, *self._statics) else f"{stem}_{name}"
                self.notices.append(f"The name {array.name} is taken, so that of {source.name} becomes {name}.")
            self._statics[name] = replace(array, name=name)

    def _in_our_order(self, array: StaticSpec) -> StaticSpec:
        """Transpose an array to the grid's order of dimensions, since users will line it up with
        samples by position.
        """
        places = {cut.name: place for place, cut in enumerate(self._cuts.values())}
        ours = iter(sorted((name for name in array.axes if name in places), key=places.__getitem__))
        order = [array.axes.index(next(ours)) if name in places else axis for axis, name in enumerate(array.axes)]
        if len(set(order)) < len(order):  # it has one dimension twice
            return array
        return replace(array, axes=tuple(array.axes[axis] for axis in order), values=array.values.transpose(order))

    def _difference(self, ours: DimensionCut, theirs: DimensionCut, source: Source) -> str | None:
        first, second = ours.dimension.coordinates, theirs.dimension.coordinates
        if first and second and first.digest != second.digest:
            return contrast(
                ComparedValue("", first.summary), self.origin.name, ComparedValue("", second.summary), source.name
            )
        if ours.length != theirs.length:
            return f"{ours.length:,} values in {self.origin.name}, and {theirs.length:,} in {source.name}"
        return None

    def _misfit(self, source: Source, cause: str) -> SourceError:
        return SourceError(
            f"{source.url} holds static variables on another grid than the rows: {cause}. {_ONE_GRID}, or leave the "
            "file out with --ignore."
        )


def _values(file: OpenSource, candidate: StaticCandidate) -> Array | str:
    """Read the part of a variable that lies on the stored grid, or return a text that says why it cannot be read."""
    data = candidate.variable.data
    if byte_count(data.shape, data.dtype) > MOST_STATIC_BYTES:
        return f"it is larger than the limit of {format_size(MOST_STATIC_BYTES)} for a static variable"
    try:
        with file.reporting_damage():
            whole = read_whole(file, data)
    except UnreadSource as error:
        return error.cause
    return np.array(picked_dense(whole[None], tuple(cut.index for cut in candidate.cuts))[0], data.dtype, order="C")


def _contrast(given: Array, known: Array, where: str) -> str:
    if comparing.are_same_values(given, known):
        return f"has other dimensions than in {where}"
    return comparing.contrast(given, known, where)


def require_one_grid(grids: Iterable[DatasetGrid]) -> None:
    """Check that paired files have the same 2-D coordinates.

    ``coordinates`` compares only the coordinates of single dimensions, and a curved grid has none of those.
    """
    first: dict[tuple[object, ...], tuple[DatasetGrid, StaticSpec]] = {}
    for grid in grids:
        for array in grid.statics:
            if array.is_coordinate and len(array.axes) > 1 and not array.may_differ:
                earlier, known = first.setdefault((array.name, array.axes, array.values.shape), (grid, array))
                if earlier.origin != grid.origin and not comparing.are_same_values(array.values, known.values):
                    how = comparing.contrast(array.values, known.values, earlier.origin)
                    raise SourceError(
                        f"The coordinate {array.name} of {grid.origin} {how}, so their variables cannot be fields of "
                        f"the same rows. {_ONE_GRID}, or rename the coordinate in one."
                    )
