"""The batches of one split."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.loader import options
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.cutting import load_rows
from zarrloader.loader.gathering import Part, read_part
from zarrloader.loader.loads import LoadPlanner
from zarrloader.loader.prefetch import Loads
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.shaping import forms_of
from zarrloader.loader.split_traversal import SplitTraversal
from zarrloader.loader.state import load_state, require_fields, save_state
from zarrloader.loader.stream import BatchStream, Pass
from zarrloader.loader.supply import Resources, Supply
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import ALL
from zarrloader.text import plural


class SplitStream(BatchStream):
    traversal: SplitTraversal

    def __init__(self, traversal: SplitTraversal, spec: BatchSpec, resources: Resources) -> None:
        # The latest supply, with all that it was made for.
        self._supply: tuple[tuple[Any, ...], Supply] | None = None
        super().__init__(traversal, spec, resources)

    @classmethod
    def open(cls, manifest: CommittedManifest, request: LoaderRequest) -> SplitStream:
        spec = options.batch_spec(request, manifest.store)
        return cls(SplitTraversal(manifest, request, spec.shaping), spec, options.resources(request, manifest.store))

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitStream, (self.traversal, self.spec, self.resources)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return save_state(self.traversal, consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_state(self.traversal, state, self.spec.needed)

    def categories(self, field: str) -> list[str]:
        return self.traversal.split.store.categories(field).tolist()

    def require_order_for_predictions(self, call: str) -> None:
        traversal = self.traversal
        if traversal.split.name == ALL and not traversal.shuffle_was_given:
            raise UsageError(
                f"{call} without y is what predict takes, and the split {ALL!r} is shuffled, so predictions would not "
                "be in the order of the rows. Make the loader with shuffle=False, or with shuffle=True to train on it."
            )

    def close(self) -> None:
        super().close()
        self._supply = None

    def in_this_version(self, spec: BatchSpec) -> BatchSpec:
        split = self.traversal.split
        require_fields(split, spec.needed)
        stored = split.store.fields
        fields = tuple(stored[field.name] for field in spec.fields if field.name in stored)
        if fields == spec.fields:
            return spec
        return replace(spec, fields=fields, forms=forms_of(split.store, fields, spec.shaping))

    def example_part(self, spec: BatchSpec) -> Part:
        split = self.traversal.split
        rows = next(split.members.slabs())[: self.traversal.batch_size]
        if spec.shaping.max_tokens:
            rows = next(self.traversal.upcoming_rows(), rows[:1])
        return read_part(split, spec, rows)

    def _loads(self, wanted: Pass) -> Loads:
        supply = self.supply_for(wanted.spec)
        rows = load_rows(self.traversal.order, wanted.epoch, wanted.steps, supply.budget)
        return LoadPlanner(supply, wanted.spec, rows, self.timings)

    def supply_for(self, spec: BatchSpec) -> Supply:
        traversal = self.traversal
        world_size = traversal.ranks().world_size
        samples = self.position.version, self.position.defaults
        purpose = (spec.fields, spec.keys, spec.sparse, spec.is_transformed, world_size, samples)
        if self._supply is None or self._supply[0] != purpose or self._supply[1].inherited:
            self._supply = None  # its memory is freed before more is taken
            reordered = traversal.shuffle or traversal.groups_by_length
            supply = Supply(traversal.split, spec, self.resources, traversal.batch_size, world_size, reordered)
            self._supply = (purpose, supply)
            self._say(supply.notices())
        return self._supply[1]

    def _description(self) -> tuple[str, str, str]:
        traversal = self.traversal
        split = traversal.split
        if not traversal.shuffle:
            order = "in store order"
        elif traversal.balance:
            order = f"balanced by {traversal.balance}"
        else:
            order = "shuffled" if traversal.weights is None else "drawn by weight"
        if traversal.groups_by_length:
            order += ", grouped by length"
        rows = plural(split.rows, "sequence" if self.spec.sequence else "row")
        if selection := str(traversal.selection):
            rows += f" ({selection})"
        return f"Loader of {split.name} in {split.manifest.title}", rows, order
