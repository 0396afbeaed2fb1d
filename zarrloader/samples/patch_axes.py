"""Works out which axes a patch's shape refers to, and which other fields are cut at the same place.

The shape refers to the loader's largest field. A mask or a static variable on the same grid is cut with it, and any
other field comes whole. A column is the index of an axis among the patch's own axes, as in a table of origins.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array, Shape
from zarrloader.errors import UsageError
from zarrloader.store.axes import axes_in_words, axis_number
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.boxes import RowBoxes
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import format_shape, plural

#: A field that `map` has made from patches has an axis of this name, with an entry for each patch of a row.
PATCH_AXIS = "patch"
_CUT_KINDS = ("number", "time", "image", "audio")
#: The most values in one patch. Without a limit, a mistyped size would show only when the memory runs out.
_MOST_VALUES = 1 << 32
#: A first axis that a patch would pad to so many times its size is likely to be one of channels.
_PADDING_OF_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class PatchCut:
    """How patches are cut from one field or static variable."""

    #: The field, with the shape of a patch in place of the shape of a row.
    field: Field
    #: For each axis of the field that is cut, the column of the patch's origin that applies to it.
    columns: Mapping[int, int]
    #: The axes along which the origin can vary. Along the other axes in `columns`, the patch is as large as every row.
    moving: tuple[int, ...]

    def starts(self, origins: Array) -> Array:
        """The first corner of each patch, along all the axes of this field."""
        starts = np.zeros((len(origins), len(self.field.shape)), np.int64)
        starts[:, list(self.columns)] = origins[:, list(self.columns.values())]
        return starts

    def boxes(self, reader: BoxReader, rows: Array, origins: Array) -> RowBoxes:
        return reader.boxes(rows, self.starts(origins), np.array(self.field.shape))


def has_axes(field: Field) -> bool:
    return field.kind in _CUT_KINDS and bool(field.shape)


def resolve_axes(store: Store, readers: Sequence[BoxReader], shape: Any, rows: Array) -> PatchAxes:
    """Choose the field that the patch's shape refers to. That is normally the largest."""
    largest, *others = sorted(readers, key=lambda reader: (reader.axes[0] == PATCH_AXIS, -reader.mean_values))
    original = next((reader for reader in others if reader.stored.name not in store.catalogue.added), None)
    # An added field, such as scores for each class, may be larger than its image. Adding it must not change what
    # `patch` means in an existing script, so an ingested field is preferred.
    if original and largest.stored.name in store.catalogue.added:
        with suppress(UsageError):
            if (axes := PatchAxes(store, original, shape, rows)).cut_of_field(largest):
                return axes
    return PatchAxes(store, largest, shape, rows)


class PatchAxes:
    """A patch's shape, resolved against the largest of some fields.

    Attributes
    ----------
    numbers, size : arrays
        The largest field's axes along which patches are cut, in ascending order, and the patch's size along each.
    """

    def __init__(self, store: Store, largest: BoxReader, shape: Any, rows: Array) -> None:
        """``rows`` are the rows that patches will be cut from."""
        self.largest, self._rows, self._every_row = largest, rows, np.arange(store.rows)
        sizes = _sizes_by_axis(largest, shape)
        self.numbers, self.size = np.array(sorted(sizes.items())).T
        all_sizes = self.sizes(self._every_row)
        is_whole = (all_sizes[all_sizes.all(axis=1)] == self.size).all(axis=0)
        self.moving = [column for column in range(len(self.size)) if not is_whole[column]]

    def sizes(self, rows: Array) -> Array:
        """The size of each of these rows along the patch's axes."""
        return self.largest.shapes(rows)[:, self.numbers]

    def title(self, column: int) -> str:
        number = int(self.numbers[column])
        return self.largest.axes[number] or f"axis{number}"

    def cut_of_field(self, reader: BoxReader) -> PatchCut | None:
        """How another field is cut, or None if its shapes do not match the largest field's, so that it comes whole."""
        ours, theirs = self.sizes(self._every_row), reader.shapes(self._every_row)
        are_present = ours.all(axis=1) & theirs.all(axis=1)
        for columns in self._alignments(reader.axes, is_largest=reader is self.largest):
            are_alike = (theirs[:, list(columns)] == ours[:, list(columns.values())]).all(axis=1)
            # A few rows may match by chance, as a list of events may be as long as a short recording. That does not
            # happen along several axes whose sizes vary.
            varying_axes = sum(reader.shape[axis] is None for axis in columns)
            by_chance = 0 if varying_axes > 1 else np.count_nonzero(are_present) / 2
            if reader is self.largest or np.count_nonzero(are_alike & are_present) > by_chance:
                self._require_alike(reader, self._rows[(are_present & ~are_alike)[self._rows]])
                return self._cut(reader.field, self._shape_of_others(reader, columns), columns)
        return None

    def cut_of_static(self, static: Field) -> PatchCut | None:
        ours = self.sizes(self._rows)
        for columns in self._alignments(static.axes, is_largest=False):
            if (np.array(static.shape)[list(columns)] == ours[ours.all(axis=1)][:, list(columns.values())]).all():
                return self._cut(static, static.shape, columns)
        return None

    def _alignments(self, axes: Sequence[str | None], is_largest: bool) -> Iterator[dict[int, int]]:
        """Yield the ways in which another field's axes could correspond to the patch's, the likeliest first."""
        own_axes, numbers = self.largest.axes, self.numbers.tolist()
        if is_largest:
            yield dict(zip(numbers, range(len(numbers))))
            return
        # A mask need not have the axis of channels that the patch takes whole.
        for columns in filter(None, (list(range(len(numbers))), self.moving)):
            names = [own_axes[numbers[column]] for column in columns]
            if all(name is not None and name in axes for name in names):
                yield {axes.index(name): column for name, column in zip(names, columns)}
                return
            shifts = dict.fromkeys([0, len(axes) - len(own_axes), *range(-len(own_axes), len(axes))])
            for places in ([numbers[column] + shift for column in columns] for shift in shifts):
                if places[0] >= 0 and places[-1] < len(axes):
                    others = (axes[place] for place, name in zip(places, names) if axes[place] not in (None, name))
                    if not any(name in own_axes for name in others):
                        yield dict(zip(places, columns))
        # Only their names can tell that a field, such as a weight for each latitude, has some of the axes.
        names = [own_axes[number] for number in numbers]
        if shared := {axes.index(name): column for column, name in enumerate(names) if name and name in axes}:
            yield shared

    def _require_alike(self, reader: BoxReader, differing: Array) -> None:
        if len(differing):
            name, largest = reader.stored.name, self.largest.stored.name
            shapes = (format_shape(each.shapes(differing[:1])[0].tolist()) for each in (reader, self.largest))
            raise UsageError(
                f"In row {differing[0]:,}, {name} is {next(shapes)} and {largest} is {next(shapes)}, so they cannot be "
                f"cut alike as in the other rows. Exclude that row, or leave {name} out of fields."
            )

    def _shape_of_others(self, reader: BoxReader, columns: Mapping[int, int]) -> Shape:
        """The field's shape, with the one size that the rows have along each axis that is not cut."""
        shapes, found = reader.shapes(self._rows), list(reader.shape)
        if not shapes.all(axis=1).any():  # as the masks of a test set, which are all missing
            shapes = reader.shapes(self._every_row)
        for axis in (axis for axis, size in enumerate(found) if size is None and axis not in columns):
            sizes = np.unique(shapes[shapes.all(axis=1), axis])
            if len(sizes) > 1:
                raise UsageError(
                    f"The rows of {reader.stored.name} have from {sizes[0]:,} to {sizes[-1]:,} entries along "
                    f"{reader.axes[axis] or f'axis {axis}'}, so their patches would differ in shape. Give patch a "
                    "size for that axis too."
                )
            found[axis] = int(sizes.max(initial=1))
        return tuple(found)

    def _cut(self, field: Field, shape: Shape, columns: Mapping[int, int]) -> PatchCut:
        shape = tuple(int(self.size[columns[axis]]) if axis in columns else size for axis, size in enumerate(shape))
        if np.prod(shape, dtype=float) > _MOST_VALUES:
            raise UsageError(
                f"A patch of {field.name} would be {format_shape(shape)}, and may have {_MOST_VALUES:,} values at most."
            )
        moving = tuple(axis for axis, column in columns.items() if column in self.moving)
        return PatchCut(replace(field, shape=shape, layout="dense"), columns, moving)


def _refuse_patch_over_channels(field: Field, shape: Sequence[int]) -> None:
    """A tuple gives the leading axes, which for a picture with its channels first would pad those channels."""
    skipped, first = len(field.shape) - len(shape), field.shape[0]
    fits_at_the_end = all(size is None or size >= wanted for size, wanted in zip(field.shape[skipped:], shape))
    if skipped and fits_at_the_end and first is not None and first * _PADDING_OF_CHANNELS <= shape[0]:
        raise UsageError(
            f"patch={shape} gives the leading axes of {field.name}, whose samples are {format_shape(field.shape)}, so "
            f"axis 0 would be padded from {first} to {shape[0]}. To cut the last axes, give "
            f"{dict(enumerate(shape, skipped))}. To pad, give {dict(enumerate(shape))}."
        )


def _sizes_by_axis(largest: BoxReader, shape: Any) -> dict[int, int]:
    field = Field(largest.stored.name, largest.shape, largest.stored.dtype, axes=largest.axes)
    if not isinstance(shape, Mapping):
        if len(shape) > len(field.shape):
            raise UsageError(
                f"patch={shape} has {plural(len(shape), 'size')}, which is more axes than {field.name} has: a sample "
                f"of it is {format_shape(field.shape)}. Give a size for each leading axis, without the batch's."
            )
        _refuse_patch_over_channels(field, shape)
        return dict(enumerate(shape))
    sizes: dict[int, int] = {}
    for key, size in shape.items():
        if (number := axis_number(field, key)) is None:
            raise UsageError(f"{field.name} has no axis {key!r} for patch. {axes_in_words([field], key)}")
        if number in sizes:
            raise UsageError(f"patch names the axis {key!r} of {field.name} twice. Keep one.")
        sizes[number] = size
    return sizes
