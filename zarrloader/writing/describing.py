"""``Describer``, which builds a store's description from what the sources say about their axes and attributes.

New fields add to the description (``placing_axes.py``). Further rows are compared with it, and are refused if they lie
on another grid (``same_grid.py``).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from zarrloader.writing.agreed_attributes import agreeing_attributes, without_contradicted
from zarrloader.writing.description_draft import DescriptionDraft, by_grid
from zarrloader.writing.placing_axes import make_room_for, place_fields
from zarrloader.writing.same_grid import compare_columns, compare_static, require_same_axes, require_same_units
from zarrloader.writing.specs import FieldSpec


class Describer(DescriptionDraft):
    """A write calls this as its fields and rows arrive. ``description`` is then the description to commit."""

    def add_fields(self, specs: Sequence[FieldSpec]) -> None:
        place_fields(self, specs)

    def add_rows(self, specs: Sequence[FieldSpec]) -> None:
        """Check further rows of some fields, or new values for some of their rows, against the description."""
        make_room_for(self, [spec for spec in specs if spec.name not in self.shapes])
        for grid, own in by_grid([spec for spec in specs if spec.name in self.shapes]):
            dims: dict[str, str] = {}
            for spec in own:
                if known := self.fields.get(spec.name):
                    dims |= require_same_axes(self, spec, known, grid)
                    require_same_units(self, spec, known)
                    kept = agreeing_attributes(self, known.attributes, spec.attributes, spec.name)
                    self.fields[spec.name] = replace(known, attributes=kept)
                compare_columns(self, spec)
            for given in grid.statics:
                compare_static(self, given, grid, dims)
            self.attributes = agreeing_attributes(self, self.attributes, grid.attributes, None)

    def widen(self, spec: FieldSpec) -> None:
        """Update a field whose samples have turned out to differ in size. An axis that varies loses its coordinate."""
        self.shapes[spec.name] = spec.shape
        if known := self.fields.get(spec.name):
            dims = tuple(dim if size else None for dim, size in zip(known.dims, spec.shape))
            self.fields[spec.name] = replace(known, dims=dims)
            unused = set(known.dims) - {dim for each in self.fields.values() for dim in each.dims}
            for static in [static for static in self.statics.values() if unused.intersection(static.axes)]:
                self.drop(static)

    def without_contradicted(self, specs: Sequence[FieldSpec]) -> list[FieldSpec]:
        return without_contradicted(self, specs)

    def axes_of(self, name: str) -> tuple[str | None, ...]:
        return self.fields[name].axes if name in self.fields else ()
