"""The batches of a mix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zarrloader.errors import UsageError
from zarrloader.loader.batch_spec import PLACE, BatchSpec
from zarrloader.loader.cutting import load_rows
from zarrloader.loader.gathering import Gatherer, Part
from zarrloader.loader.loads import LoadPlanner
from zarrloader.loader.mixing import state as states
from zarrloader.loader.mixing.agreement import mixed_fields
from zarrloader.loader.mixing.feed import Feed, source_rows
from zarrloader.loader.mixing.landing import Landing, LandingPlanner, landing_sources
from zarrloader.loader.mixing.merging import Merger, MixLoads, mix_budget
from zarrloader.loader.mixing.traversal import MixTraversal
from zarrloader.loader.mixing.vocabulary import History, Vocabulary
from zarrloader.loader.prefetch import Loads
from zarrloader.loader.split_stream import SplitStream
from zarrloader.loader.stream import BatchStream, Pass
from zarrloader.loader.supply import Resources
from zarrloader.sampling.interleaving import Sources
from zarrloader.text import listing, plural, suggest


class MixStream(BatchStream):
    traversal: MixTraversal

    def __init__(
        self,
        traversal: MixTraversal,
        spec: BatchSpec,
        own_settings: Sequence[tuple[BatchSpec, Resources]],
    ) -> None:
        """``own_settings`` are those of each source's loader."""
        self._own_settings = own_settings
        self._vocabularies: dict[tuple[Any, ...], Vocabulary] = {}
        self._sources = {
            name: SplitStream(source, *settings)
            for name, source, settings in zip(traversal.names, traversal.sources, own_settings)
        }
        threads = max(resources.threads or 0 for _, resources in own_settings) or None
        processes = max(resources.processes for _, resources in own_settings)
        super().__init__(traversal, spec, Resources(threads, processes=processes))

    def __reduce__(self) -> tuple[Any, ...]:
        return MixStream, (self.traversal, self.spec, self._own_settings)

    def close(self) -> None:
        super().close()
        for source in self._sources.values():
            source.close()

    # Categories

    @property
    def _categorical(self) -> list[str]:
        return [field.name for field in self.in_this_version(self.spec).fields if field.kind == "category"]

    def _vocabulary(self, field: str) -> Vocabulary:
        key = (field, self.traversal.order_key)
        if key not in self._vocabularies:
            self._vocabularies[key] = self._vocabulary_after(field, self.traversal.histories.get(field, []))
        return self._vocabularies[key]

    def _vocabulary_after(self, field: str, earlier: History) -> Vocabulary:
        sources = zip(self.traversal.names, self.traversal.sources)
        return Vocabulary({name: source.split.store.categories(field) for name, source in sources}, earlier)

    def categories(self, field: str) -> list[str]:
        if field not in self._categorical:
            raise UsageError(f"The mix has no categorical field {field!r}. {suggest(field, self._categorical)}")
        return self._vocabulary(field).texts

    # States

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        histories = {field: self._vocabulary(field).history for field in self._categorical}
        return states.save_state(self.traversal, histories, consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = states.parsed(state, self.traversal)
        # A history that changes no code is dropped, since the position has little room for them.
        histories = {
            field: history
            for field, history in saved.categories.items()
            if field in self._categorical
            and self._vocabulary_after(field, history).texts != self._vocabulary_after(field, []).texts
        }
        states.restore(self.traversal, saved, self.spec.needed, histories)
        self._vocabularies.clear()

    # Passes

    def in_this_version(self, spec: BatchSpec) -> BatchSpec:
        versions = [source.split.store.fields for source in self.traversal.sources]
        as_opened = [own.fields for own, _ in self._own_settings]
        if all(stored.get(field.name) == field for stored, fields in zip(versions, as_opened) for field in fields):
            return spec
        fields, forms = mixed_fields(self._sources, [field.name for field in spec.fields])
        return replace(spec, fields=fields, forms=forms)

    def _spec_of(self, source: SplitStream, mixed: BatchSpec) -> BatchSpec:
        """What is read from it. The mix makes the batches, so this says that nothing is expanded."""
        own = source.in_this_version(source.spec)
        names = {field.name for field in mixed.fields}
        fields = tuple(field for field in own.fields if field.name in names)
        return BatchSpec(
            fields, mixed.return_rows, True, None, None, conversions=own.conversions, sequence=own.sequence
        )

    def _merger(self, mixed: BatchSpec, landing: Landing) -> Merger:
        categorical = [field.name for field in mixed.fields if field.kind == "category"]
        gatherers = [
            Gatherer(
                replace(self._spec_of(source, mixed), sparse=mixed.sparse),
                {field: self._vocabulary(field).codes_for(name) for field in categorical},
            )
            for name, source in self._sources.items()
        ]
        return Merger(mixed, gatherers, landing)

    def example_part(self, spec: BatchSpec) -> Part:
        source = next(iter(self._sources.values()))
        part = content, _, rows = source.example_part(self._spec_of(source, spec))
        merged = self._merger(spec, Landing(spec, rows, 0)).merged(np.zeros(rows, int), [[part]], 0, 0)
        return merged | {PLACE: content[PLACE]}, 0, rows

    def _loads(self, wanted: Pass) -> Loads:
        mix, spec, steps = self.traversal, wanted.spec, wanted.steps
        threads = self.resources.collating_threads(steps.world_size)
        uneven = [field.name for field in spec.fields if field.layout != "dense" or field.kind == "text"]
        stores = [source.split.store for source in mix.sources]
        uneven_bytes = max(sum(map(store.row_bytes, store.pick(uneven))) for store in stores)
        budget = mix_budget(spec, uneven_bytes, steps, threads)
        landing, feeds = self._feeds(wanted, min(budget.piece_rows, steps.total))
        sources = load_rows(partial(Sources, mix.interleaving), wanted.epoch, steps, budget)
        return MixLoads(spec, budget, threads, sources, feeds, self._merger(spec, landing), self.timings)

    def _feeds(self, wanted: Pass, piece_rows: int) -> tuple[Landing, list[Feed]]:
        specs = [self._spec_of(source, wanted.spec) for source in self._sources.values()]
        supplies = [source.supply_for(own) for source, own in zip(self._sources.values(), specs)]
        ahead_bytes = [supply.budget.ahead_bytes for supply in supplies]
        landing = Landing(wanted.spec, piece_rows, sum(ahead_bytes))
        direct = landing_sources(self.traversal.interleaving.shares, ahead_bytes)
        feeds = []
        for number, (spec, supply) in enumerate(zip(specs, supplies)):
            arguments = supply, spec, source_rows(self.traversal, number, wanted, supply.budget), self.timings
            planner = LandingPlanner(*arguments, landing) if number in direct else LoadPlanner(*arguments)
            feeds.append(Feed(planner, self.timings))
        return landing, feeds

    def _description(self) -> tuple[str, str, str]:
        interleaving = self.traversal.interleaving
        order = listing(f"{share:.0%} from {name}" for name, share in zip(self.traversal.names, interleaving.shares))
        return f"Mix of {plural(len(self._sources), 'loader')}", plural(interleaving.epoch_rows, "row"), order
