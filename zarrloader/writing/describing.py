"""Fit what sources say of their axes into a store's description, and refuse rows and fields on another grid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.errors import SourceError
from zarrloader.store.attributes import MOST_ATTRIBUTE_BYTES, NO_ATTRIBUTES, as_text, encode_attributes
from zarrloader.store.description import Description, FieldDescription, Static, scalar_text
from zarrloader.store.schema import RESERVED, Field, dimensions, safe_name
from zarrloader.store.store import Store
from zarrloader.text import format_size, listing
from zarrloader.writing.comparing import are_same_units, are_same_values, contradicts, contrast, places_of
from zarrloader.writing.specs import FieldSpec, Grid, StaticArray

#: What xarray calls an axis that was given no name.
_NAMELESS = re.compile(r"dim_\d+")
#: What we call one, after its field.
_MADE_UP = re.compile(r"(.+)_(?:feature|axis\d+)")
#: A manifest's splits have this name in xarray.
_SPLIT = "split"
_NO_GRID = Grid()


class Describer:
    """A store's description while a write adds to it.

    In Zarr and xarray, fields, dimensions and static arrays share one set of names. Fields keep theirs, and the others
    give way.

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
        self._base, self._where = base, base.storage.url if base else "the first rows"
        self._statics, self._attributes = dict(before.statics), before.attributes
        self._shapes = {name: field.shape for name, field in base.fields.items()} if base else {}
        # Files are compared with a view of the store that lacks the added fields.
        self._fields = {name: known for name, known in before.fields.items() if name in self._shapes}
        #: The fields that have each row's own coordinate along an axis, and so may share its name.
        self._row_coordinates: set[str] = set()
        #: The names of static arrays, and the owners and names of attributes, that rows have differed in.
        self._dropped: set[str | tuple[str | None, str]] = set()
        self.new_values: dict[str, Array] = {}
        self.notices: list[str] = []

    @property
    def description(self) -> Description:
        return Description(dict(self._fields), dict(self._statics), self._attributes)

    @property
    def has_changes(self) -> bool:
        return bool(self.new_values) or self.description != self._before

    def add_fields(self, specs: Sequence[FieldSpec]) -> None:
        """Fields that are new, or that get a new value in every row."""
        specs = [spec for spec in specs if not self._keeps_description(spec)]
        for spec in specs:
            self._forget(spec)
        self._shapes |= {spec.name: spec.shape for spec in specs}
        self._make_room_for(specs)
        self._row_coordinates = {spec.name for spec in specs if spec.is_coordinate and len(spec.shape) == 1}
        # Within one write, grids that differ lie side by side. A later field has to agree with what is there.
        stored = {*self._sizes(), *self._statics}
        placed = [(grid, own, self._place_axes(grid, own, stored)) for grid, own in _by_grid(specs)]
        disputed = _disputed_scalars([grid for grid, _, _ in placed])
        for grid, own, dims in placed:
            self._add_statics(grid, dims, own, stored, disputed)
            self._attributes = self._encoded({**grid.attributes, **json.loads(self._attributes)}, "the data set")
        for spec in specs:
            self._label_features(spec)

    def add_rows(self, specs: Sequence[FieldSpec]) -> None:
        """Further rows of fields, or other values for some of their rows."""
        self._make_room_for([spec for spec in specs if spec.name not in self._shapes])
        for grid, own in _by_grid([spec for spec in specs if spec.name in self._shapes]):
            dims: dict[str, str] = {}
            for spec in own:
                if known := self._fields.get(spec.name):
                    dims |= self._require_same_axes(spec, known, grid)
                    self._require_same_units(spec, known)
                    kept = self._agreeing(known.attributes, spec.attributes, spec.name)
                    self._fields[spec.name] = replace(known, attributes=kept)
                self._compare_columns(spec)
            for given in grid.statics:
                self._compare_static(given, grid, dims)
            self._attributes = self._agreeing(self._attributes, grid.attributes, None)

    def widen(self, spec: FieldSpec) -> None:
        """For a field whose samples have turned out to differ in size. An axis that varies has no coordinate."""
        self._shapes[spec.name] = spec.shape
        if known := self._fields.get(spec.name):
            dims = tuple(dim if size else None for dim, size in zip(known.dims, spec.shape))
            self._fields[spec.name] = replace(known, dims=dims)
            unused = set(known.dims) - {dim for each in self._fields.values() for dim in each.dims}
            for static in [static for static in self._statics.values() if unused.intersection(static.axes)]:
                self._drop(static)

    def agreed(self, specs: Sequence[FieldSpec]) -> list[FieldSpec]:
        """The specs that were first added, without the attributes and scalars that later rows have contradicted."""

        def kept(attributes: Mapping[str, Any], owner: str | None) -> dict[str, Any]:
            return {name: value for name, value in attributes.items() if (owner, name) not in self._dropped}

        grids = {
            grid: Grid(
                tuple(each for each in grid.statics if each.name not in self._dropped),
                kept(grid.attributes, None),
                grid.origin,
            )
            for grid, _ in _by_grid(specs)
        }
        return [
            replace(each, attributes=kept(each.attributes, each.name), grid=each.grid and grids[each.grid])
            for each in specs
        ]

    def axes_of(self, name: str) -> tuple[str | None, ...]:
        return self._fields[name].axes if name in self._fields else ()

    def _keeps_description(self, spec: FieldSpec) -> bool:
        """Values without names of their own are taken to lie where those that they replace did."""
        is_bare = not (any(self._named_axes(spec)) or spec.attributes or spec.feature_columns)
        return is_bare and self._shapes.get(spec.name) == spec.shape and self._keeps_features(spec)

    def _keeps_features(self, spec: FieldSpec) -> bool:
        stored = self._base.features(spec.name) if self._base and spec.name in self._base.fields else None
        return stored is None or not spec.features or tuple(stored.tolist()) == spec.features

    def _forget(self, spec: FieldSpec) -> None:
        """A replaced field takes the coordinates with it that label nothing else."""
        if spec.name not in self._shapes:
            return
        own = set(self._dims_of(spec.name))
        if self._shapes[spec.name] == spec.shape and self._keeps_features(spec):
            own -= set(_usual_dims(spec.name, spec.shape))
        sizes, known = dict(zip(spec.axes, spec.shape)), self._fields.get(spec.name)
        for axis, dim, size in zip(known.axes, known.dims, self._shapes[spec.name]) if known else ():
            labels, coordinate = _labels(spec.grid or _NO_GRID, axis, size, spec), self._coordinate(dim)
            if (
                dim
                and sizes.get(axis) == size
                and not (labels and coordinate and not self._has_values(coordinate, labels))
            ):
                own.discard(dim)
        self._fields.pop(spec.name, None)
        del self._shapes[spec.name]
        own -= {dim for name in self._shapes for dim in self._dims_of(name)}
        own -= {dim for static in self._statics.values() if not static.is_coordinate for dim in static.axes}
        self._statics = {name: static for name, static in self._statics.items() if own.isdisjoint(static.axes)}

    def _make_room_for(self, specs: Sequence[FieldSpec]) -> None:
        """Rename the dimensions and the static arrays whose names these fields need."""
        needed = {name.casefold() for spec in specs for name in (spec.name, *_usual_dims(spec.name, spec.shape))}
        if not needed:
            return
        for old in (dim for dim in self._sizes() if dim.casefold() in needed):
            new = self._free_name(old, also_taken=needed)
            self._say(f"The name {old!r} is taken by a field, so that axis becomes {new} in xarray.")
            for name, known in self._fields.items():
                self._fields[name] = replace(known, dims=tuple(new if dim == old else dim for dim in known.dims))
            for name, static in self._statics.items():
                self._statics[name] = replace(static, axes=tuple(new if dim == old else dim for dim in static.axes))
            if old in self._statics:
                self._rename(old, new)
        for static in list(self._statics.values()):
            if static.name.casefold() in needed and static.axes != (static.name,):
                self._rename(static.name, self._free_name(static.source_name, static.is_column, needed))

    def _rename(self, old: str, new: str) -> None:
        values = self._values(self._statics[old])
        self._keep(replace(self._statics.pop(old), name=new), values)

    def _place_axes(self, grid: Grid, specs: list[FieldSpec], stored: set[str]) -> dict[str, str | None]:
        """Describe the fields of one grid, and return the dimension that each of its axes has become."""
        dims: dict[str, str | None] = {}
        for spec in specs:
            axes, own = self._named_axes(spec), list[str | None]()
            dims |= {name: None for name, axis in zip(spec.axes, axes) if name and not axis}
            attributes = self._encoded(spec.attributes, spec.name, spec.dtype)
            for name, axis, size in zip(spec.axes or axes, axes, spec.shape):
                labels = _labels(grid, name, size, spec) if axis else None
                dim = self._dimension(axis, size, labels, spec.name, stored, own) if axis and size else None
                own.append(dim)
                if name and axis:
                    dims.setdefault(name, dim)
                # At once, so that the next axis finds this one's name taken.
                padded = (*own, *[None] * (len(axes) - len(own)))
                self._fields[spec.name] = FieldDescription(axes, padded)
            known = FieldDescription(axes, tuple(own), attributes, spec.is_coordinate)
            self._fields[spec.name] = known
            if not any(axes) and attributes == NO_ATTRIBUTES and not spec.is_coordinate:
                del self._fields[spec.name]
        return dims

    def _named_axes(self, spec: FieldSpec) -> tuple[str | None, ...]:
        """Names that we or xarray have made up are none, and one that comes again gets a number."""
        axes: list[str | None] = []
        for name in spec.axes if len(spec.axes) == len(spec.shape) else [None] * len(spec.shape):
            is_made_up = name and (made_up := _MADE_UP.fullmatch(name)) and made_up[1] in {spec.name, *self._shapes}
            if not name or is_made_up or (_NAMELESS.fullmatch(name) and not _coordinate(spec.grid or _NO_GRID, name)):
                axes.append(None)
            else:
                axes.append(next(each for each in _numbered(name) if each not in axes))
        return tuple(axes)

    def _dimension(
        self, axis: str, size: int, labels: StaticArray | None, owner: str, stored: set[str], used: Sequence[str | None]
    ) -> str:
        """The first dimension of that name with the same size and coordinate, or else a new one."""
        sizes, taken, other = self._sizes(), self._taken(), None
        for dim in _numbered(safe_name(axis)):
            known = self._coordinate(dim)
            if labels and dim in self._shapes:
                continue  # its coordinate would need that field's place
            if dim in sizes and dim not in used:
                if sizes[dim] == size and not (known and labels and not self._has_values(known, labels)):
                    break
                other = other or (known if labels and dim in stored else None)
            elif dim.casefold() not in taken or (dim in self._row_coordinates and dim not in used):
                if other and labels:
                    raise self._other_grid(owner, labels, other, f"Put it on that grid, or give {axis} another name.")
                if dim != axis and not (labels and labels.may_differ and axis in self._shapes):
                    self._say(f"The name {axis!r} is taken or unsafe, so that axis of {owner} is {dim} in xarray.")
                break
        if labels and not known:
            self._keep_given(replace(labels, is_coordinate=True), dim, (dim,))
        return dim

    def _add_statics(
        self, grid: Grid, dims: dict[str, str | None], specs: list[FieldSpec], stored: set[str], disputed: set[str]
    ) -> None:
        for given in grid.statics:
            if any(dims.get(axis, axis) is None for axis in given.axes) or not given.values.size:
                continue  # it lies along an axis that has no name, or no one size
            own: list[str] = []
            for axis, size in zip(given.axes, given.values.shape):
                dim = dims.get(axis)
                if dim is None or dim in own or self._sizes().get(dim, size) != size:
                    dim = self._dimension(axis, size, _labels(grid, axis, size), given.name, stored, own)
                    dims.setdefault(axis, dim)
                own.append(dim)
            if given.axes == (given.name,):
                continue
            namesakes = self._namesakes(given.name, tuple(own))
            if any(self._has_values(each, given) for each in namesakes):
                continue
            if not given.axes and (
                namesakes or given.name in (*disputed, *self._sizes(), *self._statics, *self._shapes)
            ):
                self._as_attribute(given, specs)
            elif other := next((each for each in namesakes if each.name in stored), None):
                raise self._other_grid(specs[0].name, given, other, f"Leave {given.name} out, or rename it.")
            else:
                self._keep_given(given, self._free_name(given.name, also_taken=own), tuple(own))

    def _as_attribute(self, scalar: StaticArray, specs: list[FieldSpec]) -> None:
        """For a scalar that is true of these fields alone, such as the one that selecting a level leaves."""
        for spec in specs:
            nameless = (None,) * len(spec.shape)
            known = self._fields.get(spec.name, FieldDescription(nameless, nameless))
            attributes = {scalar.name: scalar.values, **json.loads(known.attributes)}
            self._fields[spec.name] = replace(known, attributes=self._encoded(attributes, spec.name))

    def _label_features(self, spec: FieldSpec) -> None:
        if len(spec.shape) != 1 or spec.is_ragged or not spec.feature_columns:
            return
        dims = self._dims_of(spec.name)
        if spec.features and not self._coordinate(dims[0]):
            self._keep_given(StaticArray(dims[0], dims, text_array(spec.features), {}, True), dims[0], dims, True)
        for name, values in spec.feature_columns.items():
            for old in self._namesakes(name, dims):
                del self._statics[old.name]
            self._keep_given(StaticArray(name, dims, values, {}, True), self._free_name(name, True), dims, True)

    def _require_same_axes(self, spec: FieldSpec, known: FieldDescription, grid: Grid) -> dict[str, str]:
        """Return the stored dimension of each of the given axes."""
        axes, dims = self._named_axes(spec), dict[str, str]()
        if len(axes) != len(known.axes):
            return {}  # the shapes differ, which has an error of its own
        for name, axis, stored, dim, size in zip(spec.axes, axes, known.axes, known.dims, spec.shape):
            if not (name and axis and stored):
                continue
            labels, coordinate = _labels(grid, name, size), self._coordinate(dim)
            agree = bool(labels and coordinate and self._has_values(coordinate, labels))
            # Centres differ in what they call an axis, as with lat and latitude. Its coordinate shows that it is one.
            if axis not in (stored, dim) and (axis in known.axes or not agree):
                raise SourceError(
                    f"{spec.name} has the axes {_shown(axes)} in {grid.origin}, and {_shown(known.axes)} in "
                    f"{self._where}. Give them the same names and order, or store these rows in another place."
                )
            if labels and coordinate and not agree:
                self._differs(labels, coordinate, grid)
            if dim:
                dims.setdefault(name, dim)
        return dims

    def _require_same_units(self, spec: FieldSpec, known: FieldDescription) -> None:
        ours, theirs = json.loads(known.attributes).get("units"), spec.attributes.get("units")
        if isinstance(ours, str) and isinstance(theirs, str) and not are_same_units(ours, theirs):
            raise SourceError(
                f"{spec.name} is in {theirs} in {(spec.grid or _NO_GRID).origin}, and in {ours} in {self._where}. "
                f"Convert it, or if those are the same, set its attribute units to {ours!r}."
            )

    def _compare_static(self, given: StaticArray, grid: Grid, dims: Mapping[str, str]) -> None:
        own = tuple(dims.get(axis, axis) for axis in given.axes)
        if given.axes == (given.name,) and given.name in dims and self._coordinate(own[0]):
            return  # it has been compared with its axis
        namesakes = self._namesakes(given.name, own)
        if namesakes and not any(self._has_values(each, given) for each in namesakes):
            self._differs(given, namesakes[0], grid)
        # A new variable on the stored grid holds for the stored rows too. Of a new coordinate, that is not known.
        fits = bool(own) and tuple(map(self._sizes().get, own)) == given.values.shape and len(set(own)) == len(own)
        if not namesakes and fits and not (given.is_coordinate or given.may_differ or given.axes == (given.name,)):
            self._keep_given(given, self._free_name(given.name), own)

    def _compare_columns(self, spec: FieldSpec) -> None:
        """A column such as each gene's count of cells differs between files that have the same genes."""
        if not spec.feature_columns:
            return
        dims = self._dims_of(spec.name)
        labels = self._coordinate(dims[0])
        places = places_of(spec.features, self._values(labels)) if labels and spec.features else None
        for name, values in spec.feature_columns.items():
            for stored in self._namesakes(name, dims):
                if contradicts(values, self._values(stored), places):
                    self._drop(stored)

    def _drop(self, stored: Static) -> None:
        del self._statics[stored.name]
        self._dropped.add(stored.source_name)
        self._say(f"{stored.name} is not the same for all rows, so it is not kept.")

    def _differs(self, given: StaticArray, stored: Static, grid: Grid) -> None:
        if stored.is_column:
            return  # those are compared feature by feature
        if given.axes and not given.may_differ:
            step = "Put the new rows on that grid, as xarray's reindex_like does, or store them in another place."
            if not stored.is_coordinate:
                step = f"Give the stored {given.name} or none, or store the new rows in another place."
            raise self._other_grid(grid.origin, given, stored, step)
        self._drop(stored)

    def _other_grid(self, owner: str, given: StaticArray, stored: Static, step: str) -> SourceError:
        kind = "coordinate" if stored.is_coordinate else "static variable"
        how = contrast(_in_order_of(stored, given), self._values(stored), self._where)
        return SourceError(f"The {kind} {given.name} of {owner} {how}, so it is on another grid. {step}")

    def _agreeing(self, stored: str, given: Mapping[str, Any], owner: str | None) -> str:
        """An attribute that differs would be wrong for some of the rows."""
        if not given or stored == NO_ATTRIBUTES:
            return stored
        ours, theirs = json.loads(stored), json.loads(encode_attributes(given)[0])
        differing = [
            name for name in ours if name != "units" and not _is_same(ours[name], theirs.get(name, ours[name]))
        ]
        if differing:
            self._dropped |= {(owner, name) for name in differing}
            whose = owner or "the data set"
            self._say(f"The rows differ in these attributes of {whose}, which are not kept: {listing(differing)}.")
        return as_text({name: value for name, value in ours.items() if name not in differing})

    def _encoded(self, attributes: Mapping[str, Any], owner: str, dtype: DType | None = None) -> str:
        text, left_out = encode_attributes(attributes, dtype)
        if left_out:
            self._say(
                f"The attributes of {owner} may take {format_size(MOST_ATTRIBUTE_BYTES)}, so these are not kept: "
                f"{listing(left_out)}."
            )
        return text

    def _keep_given(self, given: StaticArray, name: str, dims: tuple[str, ...], is_column: bool = False) -> None:
        values = given.values
        attributes, value = self._encoded(given.attributes, name, values.dtype), None if dims else scalar_text(values)
        if value and len(value) > MOST_ATTRIBUTE_BYTES:
            self._say(f"A scalar may take {format_size(MOST_ATTRIBUTE_BYTES)}, so {given.name} is not kept.")
            return
        parts = values.shape, values.dtype, given.is_coordinate, given.name, attributes, is_column, value
        self._keep(Static(name, dims, *parts), values)

    def _keep(self, static: Static, values: Array) -> None:
        is_stored = (
            self._base and self._before.statics.get(static.name) == static and static.name not in self.new_values
        )
        if not (is_stored and are_same_values(values, self._values(static))):
            self.new_values[static.name] = values
        self._statics[static.name] = static
        if static.name != static.source_name and static.axes != (static.name,):
            self._say(f"The name {static.source_name!r} is taken or unsafe, so that array becomes {static.name}.")

    def _say(self, line: str) -> None:
        if line not in self.notices:
            self.notices.append(line)

    def _values(self, static: Static) -> Array:
        if static.name in self.new_values or self._base is None:
            return self.new_values[static.name]
        return self._base.static(static.name)

    def _has_values(self, static: Static, given: StaticArray) -> bool:
        return are_same_values(_in_order_of(static, given), self._values(static))

    def _coordinate(self, dim: str | None) -> Static | None:
        static = self._statics.get(dim or "")
        return static if static and static.axes == (dim,) else None

    def _namesakes(self, name: str, dims: tuple[str, ...]) -> list[Static]:
        """The arrays that had this name in their sources, and that lie along these dimensions in any order."""
        return [each for each in self._statics.values() if each.source_name == name and set(each.axes) == set(dims)]

    def _dims_of(self, name: str) -> tuple[str, ...]:
        return Description(self._fields).dimensions(Field(name, self._shapes[name], TEXT))[1:]

    def _sizes(self) -> dict[str, int]:
        """Of the dimensions that have names."""
        of_fields = (zip(known.dims, self._shapes[name]) for name, known in self._fields.items())
        of_statics = (zip(static.axes, static.shape) for static in self._statics.values() if not static.is_column)
        return {dim: size for dim, size in chain(*of_fields, *of_statics) if dim}

    def _taken(self) -> set[str]:
        usual = (dim for name, shape in self._shapes.items() for dim in _usual_dims(name, shape))
        return {name.casefold() for name in (*RESERVED, _SPLIT, *self._shapes, *usual, *self._sizes(), *self._statics)}

    def _free_name(self, wanted: str, is_column: bool = False, also_taken: Iterable[str] = ()) -> str:
        """A column is named as AnnData users know it, where the rows have one of the same name."""
        taken, safe = self._taken() | {name.casefold() for name in also_taken}, safe_name(wanted)
        names = chain([safe], _numbered(f"var_{safe}" if is_column else safe))
        return next(name for name in names if name.casefold() not in taken)


def _by_grid(specs: Sequence[FieldSpec]) -> list[tuple[Grid, list[FieldSpec]]]:
    groups: dict[Grid, list[FieldSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.grid or _NO_GRID, []).append(spec)
    return list(groups.items())


def _disputed_scalars(grids: Sequence[Grid]) -> set[str]:
    """Those that the grids differ in, as they do in the heights of a temperature and a wind."""
    first: dict[str, Array] = {}
    scalars = (given for grid in grids for given in grid.statics if not given.axes)
    return {each.name for each in scalars if not are_same_values(each.values, first.setdefault(each.name, each.values))}


def _coordinate(grid: Grid, axis: str | None) -> StaticArray | None:
    return next((given for given in grid.statics if given.axes == (axis,) == (given.name,)), None)


def _labels(grid: Grid, axis: str | None, size: int | None, spec: FieldSpec | None = None) -> StaticArray | None:
    """The coordinate of an axis, for which the names of a field's features can stand in."""
    given = _coordinate(grid, axis)
    if given and given.values.shape == (size,):
        return given
    if axis and spec and spec.features and spec.shape == (len(spec.features),):
        return StaticArray(axis, (axis,), text_array(spec.features))
    return None


def _in_order_of(static: Static, given: StaticArray) -> Array:
    is_transposed = given.axes != static.axes and sorted(given.axes) == sorted(static.axes)
    return given.values.transpose([given.axes.index(dim) for dim in static.axes]) if is_transposed else given.values


def _usual_dims(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return dimensions(Field(name, shape, TEXT))[1:]


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(1)))


def _shown(axes: Sequence[str | None]) -> str:
    return f"({', '.join(axis or 'no name' for axis in axes)})"


def _is_same(ours: Any, theirs: Any) -> bool:
    """Of attributes, which one file may have in float32 and the next in float64."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return bool(np.isclose(ours, theirs, 1e-6, 0, equal_nan=True))
    return bool(ours == theirs) or as_text(ours) == as_text(theirs)
