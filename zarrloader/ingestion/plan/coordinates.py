"""Refuses to join files in which the same stored number means different things.

A variable's ``Meaning`` is its scale, fill values, units, time encoding, dimensions and coordinates. ``conventions``
runs ``MeaningCheck`` after the guess. It compares only what the headers say, which for coordinates is a digest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.names import absolute, relative
from zarrloader.ingestion.patterns import FILES_END
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.taken import TakenVariable, named_fields, taken_in
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.netcdf.meaning import Meaning, contrast, coordinate_name, positions
from zarrloader.sources.protocol import Variable
from zarrloader.storage import open_storage
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing
from zarrloader.writing.comparing import are_same_units


class MeaningCheck:
    """Compares each field's meaning in every group with that in the first, or with the ``recorded``
    one in an append.
    """

    def __init__(
        self,
        interpretation: Interpretation,
        request: IngestRequest,
        base: Store | None,
        recorded: Mapping[str, Meaning],
    ) -> None:
        self._interpretation = interpretation
        self._request = request
        self._base = base
        self._recorded = recorded
        #: For each field, the meaning that the groups are compared with.
        self._first = {key: _without_what_is_stored(key, meaning, base) for key, meaning in recorded.items()}
        self._notices: dict[str, str] = {}

    def to_record(self) -> dict[str, Any]:
        known = self._recorded
        return {name: known.get(name, each).completed_by(each).to_record() for name, each in self._first.items()}

    def run(self) -> list[str]:
        """Check every group, and return notices. Raise ``SourceError`` for a difference that would give wrong data."""
        groups = self._interpretation.groups
        described = (v.named_axes or v.encoding for group, _ in groups for v in group.variables.values())
        if not self._first and not any(described):
            return []
        for group, cohort in groups:
            taken = list(taken_in(group, cohort))
            if group.partners:
                self._check_partners(taken)
            for each in taken:
                self._compare(each, taken, group)
        for field, variable, _, _ in taken_in(*groups[0]):
            if variable.encoding and variable.encoding.is_time and not variable.encoding.converts_to_times:
                self._notices[field] = f"{field} stays numbers, since NumPy has no {variable.encoding.timing()}."
        return list(self._notices.values())

    def _check_partners(self, taken: list[TakenVariable]) -> None:
        """Check that the variables of paired files lie at the same times and places."""
        stored = {(each.source.url, coordinate_name(each.variable)) for each in taken}
        located = [(each, position) for each in taken for position in positions(each.variable, each.axis)]
        for (other, theirs), (each, ours) in combinations(located, 2):
            if ours.kind != theirs.kind or ours.values.key == theirs.values.key or other.source.url == each.source.url:
                continue
            how = contrast(theirs.values, other.source.url, ours.values, each.source.url)
            problem = f"{other.field} and {each.field} cannot be fields of the same rows: {ours.name} has {how}."
            if ours.is_of_samples or theirs.is_of_samples:
                raise SourceError(f"{problem} Align the files, or pair others.")
            # Grids of different sizes are meant to differ if the user named the fields, as for a coarse input and a
            # fine target.
            is_meant = ours.length != theirs.length and bool(self._request.recipe.fields)
            if not is_meant and not {(each.source.url, ours.name), (other.source.url, theirs.name)} <= stored:
                files = {
                    name: where.partition(FILES_END)[0] for name, where in named_fields(self._interpretation).items()
                }
                grids = ((each.field, position.name) for each, position in located if not position.is_of_samples)
                storing = self._advice_to_store(
                    {f"{field}_{name}": files[field] + FILES_END + name for field, name in grids if field in files}
                )
                raise SourceError(f"{problem} Put them on one grid, as xarray's interp_like does{storing}")

    def _key(self, field: str) -> str:
        """Return the key of a field's meaning. A lone variable is appended to the only field, whatever its name."""
        lone = len(self._interpretation.variable_fields) == len(self._first) == 1
        return next(iter(self._first)) if lone else field_key(field, self._interpretation.variable_fields)

    def _compare(self, taken: TakenVariable, beside: list[TakenVariable], group: VariableGroup) -> None:
        this = Meaning.of(taken.variable, taken.axis, taken.source.name)
        key = self._key(taken.field)
        first = self._first.setdefault(key, this)
        if this[1:] == first[1:]:
            return
        for old, new in ((first.packing, this.packing), (first.timing, this.timing)):
            if old.key != new.key:
                plain = "plain numbers"
                how = f"{old.shown or plain} in {first.origin}, and {new.shown or plain} in {this.origin}"
                raise self._differently_stored(taken, how, is_timing=old is first.timing)
        if not are_same_units(first.units, this.units):
            raise SourceError(
                f"{taken.field} is in {first.units} in {first.origin}, and in {this.units} in {this.origin}. Units are "
                "never converted: convert one, or if they are the same, give both the same attribute units."
            )
        self._compare_axes(taken, first, this, beside, group)
        self._first[key] = first.completed_by(this)

    def _compare_axes(
        self, taken: TakenVariable, first: Meaning, this: Meaning, beside: list[TakenVariable], group: VariableGroup
    ) -> None:
        if first.has_moved_dimensions(this):
            raise SourceError(
                f"{taken.field} has the dimensions {listing(filter(None, first.dimensions))} in {first.origin}, and "
                f"{listing(filter(None, this.dimensions))} in {this.origin}. Give them the same names and order, or "
                "the same --sample-axis."
            )
        differing = first.differences_in_place(this, group.contents.variables, [each.variable for each in beside])
        if not differing:
            return
        (_, name, new), old = differing[0]
        problem = f"The coordinates {name} of {taken.field} differ: {contrast(old, first.origin, new, this.origin)}."
        if taken.axis is None:  # whole-file samples may lie in different places, as tiles of a map do
            self._notices.setdefault(f"coordinates {name}", f"{problem} They are not stored.")
            return
        if names := self._differing_names(first, taken.field, group):
            raise SourceError(
                f"{problem} Give every file the same {listing(names)} in the same order, as xarray's reindex does, "
                "or ingest them apart."
            )
        keeping = self._advice_to_keep_coordinates(taken, group) if self._has_one_shape(taken.field) else "."
        raise SourceError(f"{problem} Make the files agree or ingest them apart{keeping}")

    def _differing_names(self, first: Meaning, field: str, group: VariableGroup) -> list[str]:
        """Return the coordinates of text, such as stations' names, that differ in any file.

        A row could not store those.
        """
        texts = {coordinate_name(variable) for variable in group.contents.variables if not _fits_a_row(variable)}
        everywhere = (each for pair in self._interpretation.groups for each in taken_in(*pair) if each.field == field)
        meanings = (Meaning.of(each.variable, each.axis, each.source.name) for each in everywhere)
        differing = (new.name for meaning in meanings for new, _ in first.differences(meaning))
        return [name for name in dict.fromkeys(differing) if name in texts]

    def _has_one_shape(self, field: str) -> bool:
        shapes = {
            cohort.choices[field].sample_shape for cohort in self._interpretation.cohorts if field in cohort.choices
        }
        if self._base and field in self._base.fields:
            shapes.add(self._base.fields[field].shape)
        return len(shapes) == 1

    def _advice_to_keep_coordinates(self, taken: TakenVariable, group: VariableGroup) -> str:
        """Return the end of an error message, with the command that stores the coordinates with every row."""
        dimensions = enumerate(taken.variable.named_axes)
        wanted = {each.name for axis, each in dimensions if axis != taken.axis and not each.continues}
        coordinates = {
            key: variable.name
            for key, variable in group.variables.items()
            if coordinate_name(variable) and _fits_a_row(variable) and variable.dimensions[0].name in wanted
        }
        return self._advice_to_store(coordinates)

    def _advice_to_store(self, coordinates: dict[str, str]) -> str:
        fields = named_fields(self._interpretation)
        coordinates = {key: where for key, where in coordinates.items() if key not in fields}
        if not coordinates:
            return ". To store the coordinates with every row, name them with --field and --sample-axis FIELD=none."
        axes = {**self._request.recipe.axes, **dict.fromkeys(coordinates)}
        command = self._request_to_suggest().with_recipe(fields=fields | coordinates, axes=axes).command()
        return f", or store the coordinates with every row:\n    {command}"

    def _differently_stored(self, taken: TakenVariable, how: str, is_timing: bool) -> SourceError:
        problem = f"The same number of {taken.field} stands for different values: it is stored as {how}."
        encoding, afresh = taken.variable.encoding, self._request_to_suggest()
        if is_timing and encoding and encoding.timing_key() and not encoding.converts_to_times:
            fields = {name: where for name, where in named_fields(self._interpretation).items() if name != taken.field}
            without = f", or go without it:\n    {afresh.with_recipe(fields=fields).command()}" if fields else "."
            return SourceError(f"{problem} Decoding cannot convert these units. Make the files agree{without}")
        if self._request.recipe.decode is not False and self._base is None:
            return SourceError(f"{problem} Decoding cannot convert these. Make the files agree.")
        step = "Decode each file" if self._base is None else "Ingest the old and the new files again, and decode each"
        return SourceError(f"{problem} {step}:\n    {afresh.with_recipe(decode=True).command()}")

    def _request_to_suggest(self) -> IngestRequest:
        """Return the request to suggest. For an append, that is an overwrite from both the old and the new files."""
        request = self._request
        if self._base is None:
            return request
        record = self._base.sources()
        places = [open_storage(source, request.storage_options).url for source in request.sources]
        old = (absolute(source["path"], record["root"]) for source in record["sources"])
        elsewhere = [url for url in old if all(relative(url, place).startswith("../") for place in places)]
        sources = (*elsewhere, *places) if elsewhere else request.sources
        return replace(request, sources=sources, mode=Mode.OVERWRITE)


def _without_what_is_stored(key: str, recorded: Meaning, base: Store | None) -> Meaning:
    """Drop the coordinates and units that the store holds in full from a recorded meaning.

    ``writing`` compares new rows with those itself. The recorded digests are needed only for the rest.
    """
    field = next((field for name, field in base.fields.items() if key in (name, name.lower())), None) if base else None
    if base is None or field is None:
        return recorded
    labelled = {axis for axis in field.axes if axis and base.axis_labels(field, axis) is not None}
    stored = {static.source_name for static in base.statics.values() if static.axes}
    return recorded._replace(
        units="" if "units" in base.attributes(field.name) else recorded.units,
        axes=tuple(axis._replace(coordinates=None) if axis.name in labelled else axis for axis in recorded.axes),
        auxiliary=tuple(each for each in recorded.auxiliary if each.name not in stored),
    )


def field_key(field: str, fields: Sequence[str]) -> str:
    """Return the key for a field's meaning: its name in lower case, unless that would merge two
    fields such as T and t.
    """
    return field if sum(other.lower() == field.lower() for other in fields) > 1 else field.lower()


def _fits_a_row(variable: Variable) -> bool:
    return variable.data.dtype != TEXT or variable.data.value_count == 1
