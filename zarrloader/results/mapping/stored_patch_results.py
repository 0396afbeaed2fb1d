"""Compares the results for patches with the whole rows that the store already has."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array, lengths_of
from zarrloader.ingestion.objects.stored_values import difference_from_stored
from zarrloader.ingestion.plan.agreement import fits_into
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.order.rowset import RowSet
from zarrloader.results.mapping.comparing import are_close
from zarrloader.results.mapping.runner import FunctionRunner
from zarrloader.results.mapping.stitching import Stitching
from zarrloader.results.mapping.stored_results import StoredResults
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.store import Store

#: Computed batches are cached up to this size, because the check of a neighbouring batch may need them again.
_KEPT_BYTES = 32 << 20


class StoredPatchResults(StoredResults):
    """Compares one batch at a time, since a whole row may take hours to compute.

    Each patch is compared only in its cell (``Covering.cell``), which few other patches overlap.
    """

    def __init__(self, store: Store, runner: FunctionRunner, stitching: Stitching) -> None:
        self._stitching, self._edges = stitching, runner.inputs.edges
        super().__init__(store, runner, kept_batches=2 + _KEPT_BYTES // (int(self._edges[1]) * stitching.patch_bytes))

    @cached_property
    def _readers(self) -> dict[str, BoxReader]:
        return {name: BoxReader(self._store, self._store.fields[name]) for name in self.names}

    def take_over_types(self, but: Collection[str] = ()) -> None:
        specs = self._stitching.specs
        for name in (name for name in self.names if name not in but):
            if fits_into(specs[name], stored := stored_spec(self._store, self._store.fields[name])):
                specs[name] = replace(specs[name], shape=stored.shape)

    def _have_values(self, name: str, rows: RowSet) -> Iterator[Array]:
        if self._store.fields[name].layout != "ragged":
            return super()._have_values(name, rows)
        return (self._readers[name].shapes(numbers).min(axis=1) > 0 for numbers in rows.slabs())

    def _samples_with_values(self, name: str) -> Iterator[Array]:
        stitching = self._stitching
        found = np.concatenate(list(super()._samples_with_values(name)))
        if difference_from_stored(self._store, stitching.specs[name], []) is None:
            # All shapes are compared, because another list of patches may differ only in rows that no check computes.
            found &= (self._readers[name].shapes(stitching.rows) == stitching.shapes(name)).all(axis=1)
        yield found.repeat(np.diff(stitching.first_positions))

    def _difference(self, name: str, number: int, may_fill: bool = False) -> str | None:
        if difference := difference_from_stored(self._store, self._stitching.specs[name], []):
            return difference
        firsts, (start, stop) = self._stitching.first_positions, self._edges[number : number + 2]
        for place in range(np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop)):
            row = self._stitching.rows[place : place + 1]
            if may_fill and not next(self._have_values(name, RowSet.from_rows(row))).any():
                continue
            patches = range(max(start, firsts[place]) - firsts[place], min(stop, firsts[place + 1]) - firsts[place])
            if not self._has_cells(name, place, patches):
                return f"with other values, as in row {row[0]}"
        return None

    def _has_cells(self, name: str, place: int, patches: range) -> bool:
        covering, reader = self._stitching.covering(name, place), self._readers[name]
        rows = self._stitching.rows[place].repeat(len(patches))
        if tuple(reader.shapes(rows[:1])[0]) != covering.shape:
            return False
        cells = [covering.cell(patch) for patch in patches]
        overlaps = [list(covering.overlaps(cell)) for cell in cells]
        wanted = ((each.patch, cell, each.in_patch) for cell, own in enumerate(overlaps) for each in own)
        values, first = {}, int(self._stitching.first_positions[place])
        for patch, cell, in_patch in sorted(wanted):  # in order of patches, so that each batch is computed once
            values[cell, patch] = self._result(name, first + patch).reshape(covering.patch_shape)[in_patch].copy()
        ours = [
            covering.blend(cells[cell], ((each, values[cell, each.patch]) for each in own))
            for cell, own in enumerate(overlaps)
        ]
        starts = np.array([[each.start for each in cell] for cell in cells])
        theirs = reader.read(rows, reader.boxes(rows, starts, np.array(list(map(lengths_of, cells)))))
        return are_close(np.concatenate(ours, axis=None), theirs, name in self._results.in_bfloat16)

    def _result(self, name: str, position: int) -> Array:
        number = int(np.searchsorted(self._edges, position, "right")) - 1
        return self._batch(number).slab[name].to_dense()[position - self._edges[number], ...]
