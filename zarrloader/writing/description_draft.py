"""``DescriptionDraft``, the state behind a ``Describer``, with the lookups that naming and comparing axes both need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.errors import SourceError
from zarrloader.store.attributes import MOST_ATTRIBUTE_BYTES, encode_attributes
from zarrloader.store.description import Description, Static, scalar_text
from zarrloader.store.schema import RESERVED, Field, dimensions, safe_name
from zarrloader.store.store import Store
from zarrloader.text import format_size, listing
from zarrloader.writing.comparing import are_same_values, contrast
from zarrloader.writing.specs import DatasetGrid, FieldSpec, StaticSpec

#: The name that xarray gives an axis that has none.
_NAMELESS = re.compile(r"dim_\d+")
#: The name that we give such an axis, after its field.
_MADE_UP = re.compile(r"(.+)_(?:feature|axis\d+)")
#: ``to_xarray`` uses this name for a manifest's splits, so no static array may take it.
_SPLIT = "split"
NO_GRID = DatasetGrid()


class DescriptionDraft:
    """A store's description while a write adds to it.

    In Zarr and xarray, fields, dimensions and static arrays share one set of names. If two want the same name, a field
    keeps it, and the dimension or static array is renamed.

    Attributes
    ----------
    new_values : dict
        The values of the static arrays that the store does not have yet.
    notices : list of str
        For the write to say once it is sure to commit.
    """

    def __init__(self, base: Store | None) -> None:
        before = base.catalogue.description if base else Description()
        self._before = before
        self.base, self.where = base, base.storage.url if base else "the first rows"
        self.statics, self.attributes = dict(before.statics), before.attributes
        self.shapes = {name: field.shape for name, field in base.fields.items()} if base else {}
        # When files are compared with a store, `base` is a view that lacks the added fields.
        self.fields = {name: known for name, known in before.fields.items() if name in self.shapes}
        #: The fields that hold each row's own coordinate along an axis. Such a field may have the same name as the
        #: axis.
        self.row_coordinates: set[str] = set()
        #: What was dropped because rows differed in it: names of static arrays, and pairs of an owner and an attribute.
        self.dropped: set[str | tuple[str | None, str]] = set()
        self.new_values: dict[str, Array] = {}
        self.notices: list[str] = []

    @property
    def description(self) -> Description:
        return Description(dict(self.fields), dict(self.statics), self.attributes)

    @property
    def has_changes(self) -> bool:
        return bool(self.new_values) or self.description != self._before

    def named_axes(self, spec: FieldSpec) -> tuple[str | None, ...]:
        """The names of a field's axes.

        A name that we or xarray made up becomes None, and a repeated name gets a number.
        """
        axes: list[str | None] = []
        for name in spec.axes if len(spec.axes) == len(spec.shape) else [None] * len(spec.shape):
            is_made_up = name and (made_up := _MADE_UP.fullmatch(name)) and made_up[1] in {spec.name, *self.shapes}
            if (
                not name
                or is_made_up
                or (_NAMELESS.fullmatch(name) and not given_coordinate(spec.grid or NO_GRID, name))
            ):
                axes.append(None)
            else:
                axes.append(next(each for each in numbered(name) if each not in axes))
        return tuple(axes)

    def drop(self, stored: Static) -> None:
        del self.statics[stored.name]
        self.dropped.add(stored.source_name)
        self.add_notice(f"{stored.name} is not the same for all rows, so it is not kept.")

    def other_grid_error(self, owner: str, given: StaticSpec, stored: Static, step: str) -> SourceError:
        kind = "coordinate" if stored.is_coordinate else "static variable"
        how = contrast(_in_order_of(stored, given), self.values(stored), self.where)
        return SourceError(f"The {kind} {given.name} of {owner} {how}, so it is on another grid. {step}")

    def encoded(self, attributes: Mapping[str, Any], owner: str, dtype: DType | None = None) -> str:
        text, left_out = encode_attributes(attributes, dtype)
        if left_out:
            self.add_notice(
                f"The attributes of {owner} may take at most {format_size(MOST_ATTRIBUTE_BYTES)}, "
                f"so these are not kept: {listing(left_out)}."
            )
        return text

    def keep_given(self, given: StaticSpec, name: str, dims: tuple[str, ...], is_column: bool = False) -> None:
        values = given.values
        attributes, value = self.encoded(given.attributes, name, values.dtype), None if dims else scalar_text(values)
        if value and len(value) > MOST_ATTRIBUTE_BYTES:
            self.add_notice(
                f"A scalar may take at most {format_size(MOST_ATTRIBUTE_BYTES)}, so {given.name} is not kept."
            )
            return
        parts = values.shape, values.dtype, given.is_coordinate, given.name, attributes, is_column, value
        self.keep(Static(name, dims, *parts), values)

    def keep(self, static: Static, values: Array) -> None:
        is_stored = self.base and self._before.statics.get(static.name) == static and static.name not in self.new_values
        if not (is_stored and are_same_values(values, self.values(static))):
            self.new_values[static.name] = values
        self.statics[static.name] = static
        if static.name != static.source_name and static.axes != (static.name,):
            self.add_notice(f"The name {static.source_name!r} is taken or unsafe, so that array becomes {static.name}.")

    def add_notice(self, line: str) -> None:
        if line not in self.notices:
            self.notices.append(line)

    def values(self, static: Static) -> Array:
        if static.name in self.new_values or self.base is None:
            return self.new_values[static.name]
        return self.base.static(static.name)

    def has_values(self, static: Static, given: StaticSpec) -> bool:
        return are_same_values(_in_order_of(static, given), self.values(static))

    def coordinate(self, dim: str | None) -> Static | None:
        static = self.statics.get(dim or "")
        return static if static and static.axes == (dim,) else None

    def namesakes(self, name: str, dims: tuple[str, ...]) -> list[Static]:
        """The static arrays that had this name in their sources, and that have these dimensions in any order."""
        return [each for each in self.statics.values() if each.source_name == name and set(each.axes) == set(dims)]

    def dims_of(self, name: str) -> tuple[str, ...]:
        return Description(self.fields).dimensions(Field(name, self.shapes[name], TEXT))[1:]

    def sizes(self) -> dict[str, int]:
        """The size of each dimension that has a name."""
        of_fields = (zip(known.dims, self.shapes[name]) for name, known in self.fields.items())
        of_statics = (zip(static.axes, static.shape) for static in self.statics.values() if not static.is_column)
        return {dim: size for dim, size in chain(*of_fields, *of_statics) if dim}

    def taken(self) -> set[str]:
        usual = (dim for name, shape in self.shapes.items() for dim in usual_dims(name, shape))
        return {name.casefold() for name in (*RESERVED, _SPLIT, *self.shapes, *usual, *self.sizes(), *self.statics)}

    def free_name(self, wanted: str, is_column: bool = False, also_taken: Iterable[str] = ()) -> str:
        """A name like ``wanted`` that is not taken. A column of features tries the prefix ``var_``, as in AnnData."""
        taken, safe = self.taken() | {name.casefold() for name in also_taken}, safe_name(wanted)
        names = chain([safe], numbered(f"var_{safe}" if is_column else safe))
        return next(name for name in names if name.casefold() not in taken)


def by_grid(specs: Sequence[FieldSpec]) -> list[tuple[DatasetGrid, list[FieldSpec]]]:
    groups: dict[DatasetGrid, list[FieldSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.grid or NO_GRID, []).append(spec)
    return list(groups.items())


def given_coordinate(grid: DatasetGrid, axis: str | None) -> StaticSpec | None:
    return next((given for given in grid.statics if given.axes == (axis,) == (given.name,)), None)


def given_labels(
    grid: DatasetGrid, axis: str | None, size: int | None, spec: FieldSpec | None = None
) -> StaticSpec | None:
    """The coordinate that a source gives for an axis. Without one, the feature names of ``spec`` serve as that."""
    given = given_coordinate(grid, axis)
    if given and given.values.shape == (size,):
        return given
    if axis and spec and spec.features and spec.shape == (len(spec.features),):
        return StaticSpec(axis, (axis,), text_array(spec.features))
    return None


def _in_order_of(static: Static, given: StaticSpec) -> Array:
    is_transposed = given.axes != static.axes and sorted(given.axes) == sorted(static.axes)
    return given.values.transpose([given.axes.index(dim) for dim in static.axes]) if is_transposed else given.values


def usual_dims(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return dimensions(Field(name, shape, TEXT))[1:]


def numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(1)))
