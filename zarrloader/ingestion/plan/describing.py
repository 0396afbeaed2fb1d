"""Adds to the planned fields what their files say about them, so that xarray can show a labelled dataset.

That is the names of their axes, their attributes, the coordinates and static variables of their grid, and the columns
that describe their features. ``conventions`` calls ``with_descriptions`` once the plan is made.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zarrloader.arrays import Array
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.plan.attributes import CommonAttributes
from zarrloader.ingestion.plan.feature_columns import MatrixInFile, read_feature_columns
from zarrloader.ingestion.plan.features import has_feature_names
from zarrloader.ingestion.plan.grids import GridCollector, require_one_grid
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.plan import Plan, PlannedField
from zarrloader.ingestion.plan.segments import StackedChannels
from zarrloader.ingestion.plan.static_candidates import FieldInFile, FileOnGrid, cuts_of, listed_coordinates
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.attributes import OF_THE_FILE, Attributes
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Variable
from zarrloader.store.store import Store
from zarrloader.writing.comparing import are_same_values
from zarrloader.writing.specs import DatasetGrid

_NO_ATTRIBUTES: Mapping[str, Attributes] = {}


def with_descriptions(
    plan: Plan,
    interpretation: Interpretation,
    inventory: Inventory,
    static_files: Sequence[SourceFile],
    request: IngestRequest,
    base: Store | None,
) -> Plan:
    """Return the plan with all the descriptions.

    It lists those of the ``static_files`` that it takes variables from.
    """
    fields = {planned.key: planned for planned in plan.fields if planned.key}
    examples = [choice.example.variable for cohort in interpretation.cohorts for choice in cohort.choices.values()]
    changes: dict[str, dict[str, Any]] = {key: {} for key in fields}
    notices: list[str] = []
    if request.sources and any(variable.feature_columns for variable in examples):
        columns, notices = _feature_columns(plan, interpretation, fields)
        earlier: list[tuple[object, dict[str, Array]]] = []
        for key, planned in fields.items():
            own = columns.get(planned.name, {})
            # AnnData's layers have the same genes as the main matrix, so the columns are stored only once.
            if not any(names == planned.spec.features and _are_alike(own, other) for names, other in earlier):
                changes[key]["feature_columns"] = own
                earlier.append((planned.spec.features, own))
    if inventory.attributes or any(variable.named_axes for variable in examples):
        survey = _DescriptionCollector(interpretation, fields, inventory, request, base)
        taken = [file.source.url for file in static_files if survey.add_static_file(file)]
        for key, described in survey.descriptions():
            changes[key] |= described
        notices += [line for grid in survey.grids for line in grid.notices]
        kept = {path for grid in survey.grids for path in grid.kept_paths}
        skipped = {name: why for name, why in plan.skipped.items() if name not in kept}
        plan = replace(plan, skipped=skipped, static_files=tuple(taken))
    described_fields = tuple(each.with_spec(**changes[each.key]) if each.key else each for each in plan.fields)
    return replace(plan, fields=described_fields, notices=(*plan.notices, *dict.fromkeys(notices)))


def _are_alike(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> bool:
    return ours.keys() == theirs.keys() and all(are_same_values(ours[name], theirs[name]) for name in ours)


def _feature_columns(
    plan: Plan, interpretation: Interpretation, fields: Mapping[str, PlannedField]
) -> tuple[dict[str, dict[str, Array]], list[str]]:
    segments = {segment.source.url: segment for segment in plan.segments}
    files: dict[str, tuple[Source, list[MatrixInFile]]] = {}
    for group, cohort in interpretation.groups:
        for key, choice in cohort.choices.items():
            if key not in fields:  # a variable that the repository has no field for
                continue
            variable, spec = choice.select(group).variable, fields[key].spec
            if variable.feature_columns and has_feature_names(variable, choice.axis) and spec.features:
                source, extract = group.source_of(key), segments[group.source.url].extracts[spec.name]
                files.setdefault(source.url, (source, []))[1].append((spec.name, variable, extract))
    return read_feature_columns(list(files.values()))


class _DescriptionCollector:
    """Goes through every file, and collects each field's attributes and grid.

    Fields share a grid if they come from the same files, and their NumPy indexes cut its dimensions in the same way.
    """

    def __init__(
        self,
        interpretation: Interpretation,
        fields: Mapping[str, PlannedField],
        inventory: Inventory,
        request: IngestRequest,
        base: Store | None,
    ) -> None:
        self._fields, self._inventory, self._request, self._base = fields, inventory, request, base
        self._attributes = {key: CommonAttributes() for key in fields}
        self._of_files = CommonAttributes()
        self._indices = interpretation.recipe.series, interpretation.recipe.steps
        #: Each field as it is in the first file that names its axes, or else in the first file that has it.
        self._first: dict[str, tuple[Source, FieldInFile]] = {}
        self._grid_of: dict[str, GridCollector] = {}
        self.grids: list[GridCollector] = []
        on_grids = self._look_at(interpretation)
        for grid in self.grids:
            grid.read([file for file in on_grids if file.grid is grid])

    def _look_at(self, interpretation: Interpretation) -> list[FileOnGrid]:
        files = {file.source.url: file for file in self._inventory.files}
        on_grids: dict[tuple[Any, ...], FileOnGrid] = {}
        taken: dict[str, list[FieldInFile]] = {}
        for group, cohort in interpretation.groups:
            is_a_sample = cohort.choices[interpretation.variable_fields[0]].axis is None
            for key, choice in cohort.choices.items():
                if key not in self._fields:  # the store that is appended to lacks it
                    continue
                source, placed = (
                    group.source_of(key),
                    FieldInFile(choice.select(group), choice.axis, self._fields[key].spec),
                )
                variable, attributes = (
                    placed.selected.variable,
                    self._inventory.attributes.get(source.url, _NO_ATTRIBUTES),
                )
                self._attributes[key].add(attributes.get(variable.path, ()) if variable.path else ())
                self._of_files.add(attributes.get(OF_THE_FILE, ()))
                if key not in self._first or (variable.named_axes and not self._first[key][1].axes):
                    self._first[key] = source, placed
                taken.setdefault(source.url, []).append(placed)
                if variable.named_axes:
                    grid, folder = self._grid_for(key), variable.path.rpartition("/")[0]
                    blank = FileOnGrid(grid, files[source.url], attributes, folder, taken[source.url], is_a_sample)
                    on_grids.setdefault((id(grid), source.url, folder), blank).add(placed, self._first[key][1].axes)
        return list(on_grids.values())

    def _grid_for(self, key: str) -> GridCollector:
        if key not in self._grid_of:
            source, placed = self._first[key]
            cuts = cuts_of(placed, placed.axes)
            grid = next((each for each in self.grids if each.can_take_field(source, cuts)), None)
            if grid is None:
                self.grids.append(grid := GridCollector(source, self._request, self._base))
            grid.add_field(placed, cuts)
            self._grid_of[key] = grid
        return self._grid_of[key]

    def add_static_file(self, file: SourceFile) -> bool:
        """Add a static file's variables to the grids that they fit, and return whether any did.

        A file that fits no grid is an error, unless the user has named the fields.
        """
        if self._base and not any(any(field.axes) for field in self._base.fields.values()):
            return False  # the store has no named axes, so it has no grid
        attributes = self._inventory.attributes.get(file.source.url, _NO_ATTRIBUTES)
        names = [planned.name for planned in self._fields.values()]
        misfits = [grid.add_static_file(file, attributes, names) for grid in self.grids]
        if all(misfits) and misfits and not self._request.recipe.fields:
            raise next(filter(None, misfits))
        return not all(misfits)

    def descriptions(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each field's key, with the changes to make to its ``FieldSpec``."""
        of_files, odd_scalars = self._of_files.of_a_file(), self._take_out_scalar_fields()
        grids = {grid: DatasetGrid(grid.statics(), of_files, grid.origin.name) for grid in self.grids}
        require_one_grid(grids.values())
        bare = DatasetGrid((), of_files, next(iter(self._first.values()))[0].name)
        for key, (source, placed) in self._first.items():
            variable, grid = placed.selected.variable, self._grid_of.get(key)
            listed = listed_coordinates(self._inventory.attributes.get(source.url, _NO_ATTRIBUTES))
            is_disputed = any(placed.spec.name in own for own in odd_scalars.values())
            described: dict[str, Any] = {
                "axes": placed.axes_of_a_sample,
                "attributes": self._attributes[key].of_values(variable) | (odd_scalars[grid] if grid else {}),
                "is_coordinate": key in self._indices or (_labels_rows(variable, listed) and not is_disputed),
                "grid": grids[grid] if grid else bare,
            }
            if (
                isinstance(variable.data, StackedChannels)
                and len(units := set(variable.data.units)) == 1
                and all(units)
            ):
                described["attributes"] |= {"units": units.pop()}
            yield key, described

    def _take_out_scalar_fields(self) -> dict[GridCollector, dict[str, Array]]:
        """Remove the static scalars that are stored as fields. Those fields have the values of the first paired file.

        Return, for each grid, its own values of the scalars on which the paired files disagree. They become attributes.
        """
        names = {planned.name for planned in self._fields.values()}
        scalars = {grid: grid.take_out_scalars(names) for grid in self.grids}
        first = {name: value for own in reversed(scalars.values()) for name, value in own.items()}
        odd = {name for own in scalars.values() for name in own if not are_same_values(own[name], first[name])}
        return {grid: {name: own[name] for name in own.keys() & odd} for grid, own in scalars.items()}


def _labels_rows(variable: Variable, listed: Collection[str]) -> bool:
    """Whether a variable is a coordinate of the rows: it has its dimension's name, or is ``listed`` as a coordinate.

    The dimension of folded rows has the names of both folded dimensions, separated by a comma.
    """
    along = variable.dimensions[0].name.split(",") if len(variable.dimensions) == 1 else []
    return bool(variable.path) and (variable.path in along or variable.path.rpartition("/")[2] in listed)
