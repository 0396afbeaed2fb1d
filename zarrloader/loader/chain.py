"""``Chain``, which holds a loader's stages, and the stage that cuts an order into steps.

A chain never changes. Loading a state builds another chain, on the manifest version that the state names.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.batches.mix_fields import mixed_field, mixed_form, mixed_key_fields
from zarrloader.batches.source import StoreSource
from zarrloader.batches.spec import BatchSpec, RaggedForm
from zarrloader.batches.standardising import Standardiser
from zarrloader.errors import StateError, UsageError
from zarrloader.loader.mix_categories import MixCategories
from zarrloader.loader.mixed_order import MixedOrder
from zarrloader.loader.order import AS_IT_WAS, GROUPING, OrderStage, State
from zarrloader.loader.position import EpochPosition
from zarrloader.loader.ranks import Ranks
from zarrloader.loader.split_order import SplitOrder, require_fields
from zarrloader.order.steps import Last, Steps
from zarrloader.order.token_steps import TokenBudget, TokenCutter, TokenSteps
from zarrloader.reading.mix import MixReader, MixSource
from zarrloader.reading.reader import SampleReader, StoreReader
from zarrloader.reading.setup import ResourceOptions
from zarrloader.store.schema import Field
from zarrloader.text import listing, suggest


class FixedBatching:
    """The batching stage for a fixed ``batch_size``. It says where steps end, and which part of each a rank takes."""

    def __init__(self, order: OrderStage, spec: BatchSpec, batch_size: int, last: Last) -> None:
        self._order, self.batch_size, self.last = order, batch_size, last

    def steps(self, ranks: Ranks, place: EpochPosition, size: int) -> Steps:
        rank, world_size, _ = ranks
        return Steps(
            size, place.start, self.batch_size, rank, world_size, self.last, self._order.is_sliced, place.epoch
        )


class TokenBatching(FixedBatching):
    """The batching stage for ``max_tokens``, in which a step has as many samples as fit the budget."""

    def __init__(self, order: OrderStage, spec: BatchSpec, batch_size: int, last: Last) -> None:
        super().__init__(order, spec, batch_size, last)
        shaping, self._measure = spec.shaping, spec.shaping.measure
        self._budget = TokenBudget(shaping.max_tokens or 0, batch_size, shaping.ragged == "pad", shaping.pad_multiple)
        #: The cached cutter. Its key has the world size, and also the process id, since a forked child must not use its
        #: parent's lock.
        self._cutters: dict[tuple[int, int], TokenCutter] = {}
        self._require_samples_to_fit()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cutters": {}}

    def _require_samples_to_fit(self) -> None:
        tokens, longest, multiple = self._budget.tokens, self._budget.longest_row, self._budget.multiple
        if longest == 0:
            raise UsageError(f"max_tokens={tokens} is less than pad_multiple={multiple}, so no row fits.")
        for samples in self._order.samples:
            lengths = samples.lengths(self._measure)
            if len(too_long := np.flatnonzero((lengths > longest) & samples.members.mask(0, len(lengths)))):
                worst = too_long[lengths[too_long].argmax()]
                most_rows = max(samples.rows_for(key) or 1 for key in self._measure.fields)
                fitting = longest // most_rows // multiple * multiple
                raise UsageError(
                    f"{samples.noun.title()} {worst:,} has the length {lengths[worst]:,} in "
                    f"{listing(self._measure.fields)}, which does not fit max_tokens={tokens:,}. In all, "
                    f"{len(too_long):,} are too long. Raise max_tokens, or cut long rows with max_length={fitting}."
                )

    def _lengths_in(self, number: int) -> Array:
        order, epoch = self._order, self._order.epoch(number)
        return np.concatenate([order.lengths(epoch.window(window), self._measure) for window in range(epoch.windows)])

    def steps(self, ranks: Ranks, place: EpochPosition, size: int) -> Steps:
        rank, world_size, _ = ranks
        if (key := (world_size, os.getpid())) not in self._cutters:
            varies, drops = not self._order.repeats, self.last == "drop"
            self._cutters = {key: TokenCutter(self._lengths_in, varies, self._budget, world_size, drops)}
        settings = (size, place.start, self.batch_size, rank, world_size, self.last)
        return TokenSteps(*settings, epoch=place.epoch, cutter=self._cutters[key])


def batch_fields(
    sources: Mapping[str, StoreSource], names: Sequence[str], image_size: tuple[int, int] | None, sparse: bool
) -> tuple[tuple[Field, ...], tuple[RaggedForm, ...]]:
    """The fields as batches have them, and the forms of the ragged ones. A field that some source lacks is left out."""
    first, *others = sources.values()
    names = [name for name in names if all(name in source.fields for source in sources.values())]
    fields = tuple(mixed_field(name, sources, sparse) if others else first.field_in_batch(name) for name in names)
    ragged = [field.name for field in fields if field.layout == "ragged"]
    return fields, tuple(mixed_form([source.form(name, image_size) for source in sources.values()]) for name in ragged)


def with_key_fields(spec: BatchSpec, sources: Sequence[StoreSource]) -> BatchSpec:
    """The spec with its ``key_fields`` filled in.

    That reads labels, so it is done only if ``standardise`` could need them.
    """
    is_unusual = any(
        own.chosen or own.samples.cuts or any(key != field.name for key, field in own.fields.items()) for own in sources
    )
    if not (is_unusual or spec.is_transformed):
        return spec
    key_fields = mixed_key_fields(sources)
    first = spec.sample_transform or (None if spec.has_functions_by_loader else spec.transform)
    if isinstance(first, Standardiser):  # refuse statistics that do not fit now, and not in the first pass
        first.scalings_by_key(key_fields.by_key, key_fields)
    return replace(spec, key_fields=key_fields)


class Chain:
    """The five stages of a loader.

    ``sources`` has each store's samples, ``order`` puts them in order, ``batching`` cuts that order into steps,
    ``reader`` reads the rows, and ``spec`` tells the collation what to make of them.
    """

    def __init__(
        self,
        sources: Mapping[str, StoreSource],
        resources: Sequence[ResourceOptions],
        order: OrderStage,
        spec: BatchSpec,
        batch_size: int,
        last: Last,
    ) -> None:
        """``sources`` is by name, and a plain loader has one. ``resources`` has an entry for each source."""
        sources = {name: own.with_samples(new) for (name, own), new in zip(sources.items(), order.samples)}
        self.sources, self.own_resources, self.order = sources, resources, order
        self.spec = with_key_fields(spec, list(sources.values()))
        by_tokens = spec.shaping.max_tokens is not None
        self.batching = (TokenBatching if by_tokens else FixedBatching)(order, spec, batch_size, last)
        self.is_grouped = order.ungrouped is not order
        self.mix = order.ungrouped if isinstance(order.ungrouped, MixedOrder) else None
        self._mix_categories: dict[str, MixCategories] = {}
        self.resources = ResourceOptions(
            max(each.threads or 0 for each in resources) or None, processes=max(each.processes for each in resources)
        )
        self.reader = self._mix_reader(self.mix) if self.mix else self._store_reader()
        for source in sources.values():
            source.new_codes  # noqa: B018 (it refuses a list that lacks a category now, and not in the first pass)

    def _store_reader(self) -> SampleReader:
        (source,), (resources,) = self.sources.values(), self.own_resources
        return StoreReader(source, resources, self.order.shuffle or self.is_grouped)

    def _mix_reader(self, mix: MixedOrder) -> SampleReader:
        for name in (field.name for field in self.spec.fields if field.kind == "category"):
            self._mix_categories[name] = MixCategories(name, self.sources, mix.histories.get(name, ()))
        readers = []
        for source, resources, order, share in zip(self.sources.values(), self.own_resources, mix.sources, mix.shares):
            reader = StoreReader(self._in_common_types(source), resources, order.shuffle or self.is_grouped)
            readers.append(MixSource(reader, order.epoch, share))
        return MixReader(readers, self.resources)

    def _in_common_types(self, source: StoreSource) -> StoreSource:
        """A source of a mix, with the conversions that give it the mix's category codes and number types.

        Dense values need none for their type, because they are cast as they are copied into their batch.
        """
        conversions = dict(source.conversions)
        for field in self.spec.fields:
            if field.name in self._mix_categories:
                conversions[field.name] = source.conversion(field.name)._replace(categories=self.categories(field.name))
            elif field.layout != "dense" and source.field_in_batch(field.name).dtype != field.dtype:
                conversions[field.name] = source.conversion(field.name)._replace(dtype=field.dtype)
        return replace(source, conversions=conversions)

    def categories(self, field: str) -> tuple[str, ...]:
        if self.mix is None:
            return tuple(next(iter(self.sources.values())).categories(field))
        if field not in self._mix_categories:
            raise UsageError(f"The mix has no categorical field {field!r}. {suggest(field, self._mix_categories)}")
        return self._mix_categories[field].texts

    def feature_names(self) -> dict[str, list[str]]:
        """The column names of each 2-D field that has any, after ``features`` has chosen among them."""
        source, found = next(iter(self.sources.values())), {}
        for name in source.fields:
            axes = source.selection(name).given
            if len(axes) == 1 and axes[0].labels is not None:
                found[name] = list(map(str, axes[0].labels))
        return found

    def unshuffled_by_default(self) -> Chain:
        """A copy that reads a split in store order, unless the user has asked for shuffling or drawing."""
        order = self.order
        if isinstance(order, SplitOrder) and order.options.shuffle is None:
            order = SplitOrder(order.split, order.options, order.seed, shuffle=False)
        return Chain(self.sources, self.own_resources, order, self.spec, self.batching.batch_size, self.batching.last)

    def steps(self, ranks: Ranks, place: EpochPosition) -> Steps:
        """This rank's part of a pass that begins at a place."""
        return self.batching.steps(ranks, place, self.order.size_of(place.epoch))

    def state(self, place: EpochPosition) -> State:
        histories = {name: list(map(list, each.history)) for name, each in self._mix_categories.items()}
        return self.order.state(place) | ({"categories": histories} if self.mix else {})

    def resumed(self, state: Any) -> tuple[Chain, EpochPosition]:
        """The chain that a state was saved on, which may be this one, and the position at which to go on."""
        if isinstance(state, dict) and "position" in state and (GROUPING in state) != self.is_grouped:
            raise StateError(f"The state was saved with {GROUPING}={not self.is_grouped}. {AS_IT_WAS}")
        order, place = self.order.resumed(state)
        if order is self.order:
            return self, place
        shaping = self.spec.shaping
        for samples in order.samples if self.is_grouped or shaping.max_tokens else ():
            require_fields(samples, shaping.measured)
        sources = {name: own.with_samples(new) for (name, own), new in zip(self.sources.items(), order.samples)}
        fields, forms = batch_fields(sources, next(iter(sources.values())).names, shaping.image_size, self.spec.sparse)
        spec, batching = replace(self.spec, fields=fields, forms=forms), self.batching
        return Chain(sources, self.own_resources, order, spec, batching.batch_size, batching.last), place

    def fitted(self, spec: BatchSpec) -> BatchSpec:
        """Update an adapter's spec for this chain, since a loaded state may have led to a version with other fields."""
        for samples in self.order.samples:
            require_fields(samples, spec.needed)
        names = {field.name for field in spec.fields}
        own = self.spec.with_only(tuple(field for field in self.spec.fields if field.name in names))
        return replace(spec, fields=own.fields, forms=own.forms, key_fields=own.key_fields)
