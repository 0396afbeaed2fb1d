"""Works out what the results for a row's patches become: one whole array, or a list with an entry for each patch.

A result that has the patch's axes, such as a segmentation, is blended into an array of the row's size. Any other, such
as a class, is stored for each patch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.batches.source import StoreSource
from zarrloader.errors import SourceError
from zarrloader.results.mapping.axes import names_in_batch
from zarrloader.results.mapping.blending import Covering
from zarrloader.results.mapping.values import NOTHING_STORED, ResultType
from zarrloader.samples.patch_axes import PATCH_AXIS
from zarrloader.samples.patches import PatchSamples
from zarrloader.text import format_shape
from zarrloader.writing.specs import FieldSpec


class _PatchResult(NamedTuple):
    #: The spec of the result for one patch.
    spec: FieldSpec
    #: For each axis of the patch that the result has too, its position in the result. If empty, nothing is blended.
    axes: Mapping[int, int]


class Stitching:
    """How the results for patches lie in their rows. The methods name a row by its ``place``, an index into ``rows``.

    Attributes
    ----------
    rows, first_positions : arrays
        The rows that have patches, and the position of each one's first patch, followed by the count of all.
    specs : dict
        By key, the field that the results make.
    patch_bytes : int
        The size of all results for one patch.
    """

    def __init__(self, source: StoreSource, types: Mapping[str, ResultType]) -> None:
        assert isinstance(source.samples, PatchSamples)
        self._source, self.samples, self._types = source, source.samples, types
        self.rows, self.first_positions = self.samples.members.rows(), self.samples.first_positions
        self._sizes = self.samples.axes.sizes(self.rows)
        self._placed = {name: _PatchResult(each.spec, self._find_axes(each.spec)) for name, each in types.items()}
        self.specs = {name: self._row_spec(name) for name in types}
        self.patch_bytes = int(sum(each.spec.row_bytes for each in types.values()))

    def require_unchanged(self, types: Mapping[str, ResultType], row: int) -> None:
        """Raise if a result has changed its type or shape.

        Results for whole rows may do so, but not those for patches.
        """
        for name in (name for name, each in types.items() if each.spec != self._types[name].spec):
            raise SourceError(
                f"The result {name!r} has changed its shape or type for a patch of row {row:,}. With patch, give it "
                f"the same for every patch, and NaN in place of None. {NOTHING_STORED}"
            )

    def shapes(self, name: str) -> Array:
        """The shape of the stitched result in each row."""
        spec, axes = self._placed[name]
        shapes = np.tile(np.array(spec.shape, np.int64), (len(self.rows), 1))
        shapes[:, list(axes.values())] = self._sizes[:, list(axes)]
        return shapes if axes else np.column_stack([np.diff(self.first_positions), shapes])

    def covering(self, name: str, place: int) -> Covering:
        spec, axes = self._placed[name]
        positions = np.arange(*self.first_positions[place : place + 2])
        if not axes:
            return Covering.of([len(positions)], positions[:, None] - positions[0], (0,), (1, *spec.shape), spec.dtype)
        origins = self.samples.origins(self.samples.ids_of(positions))[:, list(axes)]
        return Covering.of(self._sizes[place, list(axes)], origins, tuple(axes.values()), spec.shape, spec.dtype)

    def alike(self, places: Array) -> list[Array]:
        """Split rows into consecutive groups whose patches lie in the same way, so that a group is blended at once."""
        counts = self.first_positions[places + 1] - self.first_positions[places]
        changes = np.diff(np.column_stack([self._sizes[places], counts]), axis=0).any(axis=1)
        return np.split(places, np.flatnonzero(changes) + 1)

    # Which axes of a result are the patch's

    def _find_axes(self, spec: FieldSpec) -> dict[int, int]:
        if spec.dtype == TEXT or spec.is_ragged or spec.source_nonzeros is not None:
            raise SourceError(
                f"The result {spec.name!r} is text, sparse or of varying size. With patch, return numbers of one shape "
                f"for every patch, such as the number of a class. {NOTHING_STORED}"
            )
        if self.samples.patches.at is not None:
            return {}  # patches from a list need not cover their rows, so they are never blended
        # First try all the patch's axes. Then try without those that every patch spans whole, such as the channels.
        for columns in filter(None, (list(range(len(self.samples.axes.size))), self.samples.axes.moving)):
            ways = self._ways_to_place(spec, columns)
            if len(ways) == 1:
                return dict(zip(columns, ways[0]))
            if ways:
                raise SourceError(
                    f"The result {spec.name!r} is {format_shape(spec.shape)} for a patch, which leaves open which of "
                    f"its axes are the patch's. Name them, as in {self._example(spec, columns, ways[-1])}. "
                    f"{NOTHING_STORED}"
                )
        self._refuse_map_of_another_size(spec)
        return {}

    def _ways_to_place(self, spec: FieldSpec, columns: list[int]) -> list[tuple[int, ...]]:
        """All the ways in which the patch's axes could lie among the result's.

        Names decide if there are any. Otherwise a result that has the input's shape has its axes. Otherwise only sizes
        count.
        """
        axes = self.samples.axes
        size, titles = axes.size[columns].tolist(), [axes.title(column) for column in columns]
        if set(titles) <= set(spec.axes):
            ways = [tuple(map(spec.axes.index, titles))]
        elif set(titles) & set(spec.axes) or (spec.axes and all(axes.largest.axes[axes.numbers[at]] for at in columns)):
            ways = []
        elif spec.shape == self._source.field_in_batch(self.samples.largest).shape and self._has_every_axis:
            ways = [tuple(axes.numbers[columns].tolist())]
        else:
            ways = list(combinations(range(len(spec.shape)), len(columns)))
        return [way for way in ways if [spec.shape[axis] for axis in way] == size]

    @property
    def _has_every_axis(self) -> bool:
        return not any(axis.is_dropped for axis in self._source.selection(self.samples.largest).axes)

    def _example(self, spec: FieldSpec, columns: list[int], way: tuple[int, ...]) -> str:
        titles = {axis: self.samples.axes.title(column) for column, axis in zip(columns, way)}
        others = iter(["class", *(f"other{number}" for number in range(1, len(spec.shape)))])
        names = tuple(titles.get(axis) or next(others) for axis in range(len(spec.shape)))
        return f"{{{spec.name!r}: ({('sample', *names)}, values)}}"

    def _refuse_map_of_another_size(self, spec: FieldSpec) -> None:
        """Raise if a result looks like a map of the patch, but has another size. It would be stored patch by patch.

        With a single axis, only the axis's name can tell a map from an embedding.
        """
        axes = self.samples.axes
        titles = [axes.title(column) for column in range(len(axes.size))]
        if len(spec.shape) >= len(axes.moving or titles) > 1 or set(titles) & set(spec.axes):
            raise SourceError(
                f"The result {spec.name!r} is {format_shape(spec.shape)} for a patch of "
                f"{format_shape(axes.size.tolist())}, so it cannot be blended. Pad or resize it to the patch's size "
                f"along {', '.join(titles)}, or flatten it to store an entry for each patch. {NOTHING_STORED}"
            )

    # The field

    def _row_spec(self, name: str) -> FieldSpec:
        (spec, axes), largest = self._placed[name], self.samples.axes.largest
        names = list(spec.axes or (axes and self._names_of_input_like(spec)) or [None] * len(spec.shape))
        shape, of_input = list(spec.shape), names_in_batch(self._source, self.samples.largest)
        for column, axis in axes.items():
            number = int(self.samples.axes.numbers[column])
            shape[axis] = largest.shape[number]
            is_placeholder = names[axis] == self.samples.axes.title(column)
            names[axis] = of_input.get(number) if is_placeholder or not names[axis] else names[axis]
        grid = spec.grid
        if grid:  # the coordinates of one patch are not those of the row
            patched = {spec.axes[axis] for axis in axes.values()}
            grid = replace(grid, statics=tuple(each for each in grid.statics if patched.isdisjoint(each.axes)))
        return replace(
            spec,
            shape=tuple(shape) if axes else (None, *shape),
            axes=tuple(names) if axes else (PATCH_AXIS, *names),
            mean_values=float(self.shapes(name).prod(axis=1).mean()),
            features=None,
            grid=grid,
        )

    def _names_of_input_like(self, spec: FieldSpec) -> list[str | None]:
        source = self._source
        keys = (key for key in (self.samples.largest, *source.fields) if key in self.samples.cuts)
        alike = next((key for key in keys if source.field_in_batch(key).shape == spec.shape), None)
        return list(names_in_batch(source, alike).values()) if alike else []
