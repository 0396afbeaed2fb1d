"""Applies and checks what HDF5, NetCDF and NIfTI files declare about their values: scales, units and coordinates.

``prepare`` calls it before and after the guess. What the files declared is recorded in the store, so that appended
files can be checked against it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover import linked_files, static_digests
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.names import absolute
from zarrloader.ingestion.plan.coordinates import MeaningCheck, field_key
from zarrloader.ingestion.plan.describing import with_descriptions
from zarrloader.ingestion.plan.incomplete_files import check_unwritten_values, refuse_unreadable_variables
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.taken import taken_in
from zarrloader.ingestion.plan.volumes import check_volumes, require_valid_affines
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.netcdf.alignment import Aligner
from zarrloader.sources.netcdf.decoding import decoded
from zarrloader.sources.netcdf.meaning import Meaning
from zarrloader.store.store import Store

#: The key in a store's record of sources.
_RECORD_KEY = "conventions"


class Conventions:
    """Serves one attempt at a plan. Call ``align`` before the guess, ``check`` after it, and ``describe`` last."""

    def __init__(self, request: IngestRequest, base: Store | None) -> None:
        self._request = request
        self._base = base
        self._recorded: dict[str, Any] = base.sources().get(_RECORD_KEY, {}) if base else {}
        #: True if the request only compares stored rows with their files. Then nothing is checked or learnt.
        self._comparing = not request.sources
        self._aligner = Aligner(self._recorded, learns=not self._comparing)
        #: The store's first source. It stands in for the record in a store that has none.
        self._old_file: SourceFile | None = None
        self._notices: list[str] = []
        self._static_files: list[SourceFile] = []
        #: The entries to add to the store's record of sources.
        self.remembered: dict[str, Any] = {}

    def align(self, inventory: Inventory) -> Inventory:
        """Return the inventory with every variable decoded, and with its dimensions in the order that earlier files
        have.
        """
        described = (v.named_axes or v.encoding for file in inventory.files for v in file.contents.variables)
        if self._base and not self._recorded and not self._comparing and any(described):
            self._recall_from_first_source(self._base)
        files = tuple(self._aligned(file, self._request.recipe) for file in inventory.files)
        self._aligner.stop_learning()
        self._static_files = [self._aligned(file, self._request.recipe) for file in inventory.static_files]
        return replace(inventory, files=files)

    def describe(self, plan: Plan, interpretation: Interpretation, inventory: Inventory) -> Plan:
        """Add the names of axes, attributes, static variables and the entries for the store's record to the plan."""
        plan = with_descriptions(plan, interpretation, inventory, self._static_files, self._request, self._base)
        taken = (file for file in inventory.static_files if file.source.url in plan.static_files)
        digests = {file.source.name: static_digests.digest_of(file) for file in taken}
        if digests := static_digests.recorded_digests(self._base) | digests:
            self.remembered[static_digests.RECORD_KEY] = digests
        return replace(plan, remembered=self.remembered)

    def _aligned(self, file: SourceFile, recipe: Recipe) -> SourceFile:
        variables = file.contents.variables
        if not any(variable.named_axes or variable.encoding for variable in variables):
            return file
        variables = self._aligner.align(variables, file.source.name)
        if recipe.decode is not False:
            variables = [decoded(variable, recipe.masks_invalid, recipe.with_gaps) for variable in variables]
        return file._replace(contents=replace(file.contents, variables=variables))

    def _recall_from_first_source(self, base: Store) -> None:
        """Learn the conventions from the store's first source, since the store has not recorded any.

        That happens if the store has an earlier format, or if its files declared nothing.
        """
        record = SourceRecord.of(base)
        name = next((source.path for source in record.sources if source.is_a_file), None)
        if name is None:
            return
        url = absolute(name, record.root)
        with suppress(SourceError):
            if source := SourceFinder(self._request.storage_options).find(url, name):
                self._old_file = static_digests.header_of(source)
        if self._old_file is None:
            self._notices.append(f"{url} cannot be read, so its scales and coordinates are not compared with the new.")
        else:
            self._old_file = self._aligned(self._old_file, record.recipes[0])

    def check(self, inventory: Inventory, interpretation: Interpretation) -> Interpretation:
        """Raise ``SourceError`` if the interpretation would give a wrong store.

        Otherwise return it with more notices.
        """
        if self._comparing:
            return interpretation
        refuse_unreadable_variables(inventory, interpretation, self._request)
        check_volumes(interpretation, self._request, self._base)
        require_valid_affines(interpretation, inventory, self._request)
        meanings = MeaningCheck(interpretation, self._request, self._base, self._earlier_meanings(interpretation))
        notices = [
            *self._notices,
            *self._aligner.notices,
            *meanings.run(),
            *check_unwritten_values(interpretation, self._request),
        ]
        if fields := meanings.to_record():
            self.remembered[_RECORD_KEY] = {**self._aligner.to_record(), "fields": fields}
        if reached := linked_files.linked_datasets(inventory, self._base):
            self.remembered[linked_files.RECORD_KEY] = reached
        return replace(interpretation, notices=(*notices, *interpretation.notices))

    def _earlier_meanings(self, interpretation: Interpretation) -> dict[str, Meaning]:
        """Return, by field, what the numbers that are already stored stand for."""
        if self._old_file is None:
            return {name: Meaning.from_record(each) for name, each in self._recorded.get("fields", {}).items()}
        source, contents = self._old_file
        old = {variable.name: variable for variable in contents.variables}
        return {
            field_key(taken.field, interpretation.variable_fields): Meaning.of(
                old[taken.variable.name], taken.axis, source.name
            )
            for taken in taken_in(*interpretation.groups[0])
            if taken.variable.name in old
        }
