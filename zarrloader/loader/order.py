"""The stage that puts samples in order: its interface, and the order that groups another by length."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from zarrloader.arrays import Array
from zarrloader.errors import StateError
from zarrloader.loader.position import EpochPosition
from zarrloader.order.by_length import LENGTH_1, LENGTH_2, by_length
from zarrloader.order.epochs import Epoch
from zarrloader.order.randomness import derive
from zarrloader.samples.base import LengthMeasure, Samples

State = dict[str, Any]
STATE_FORMAT = 3
GROUPING = "group_by_length"
AS_IT_WAS = "Make the loader as it was then."


class OrderStage(ABC):
    """The ids of the samples in each epoch. An order knows neither the batch size nor the ranks, and never changes."""

    #: One for each store that is read.
    samples: Sequence[Samples]
    #: In a mix, the name of each.
    names: Sequence[str] = ()
    size: int
    seed: int
    shuffle: bool
    #: Positions that are equal modulo this come from the same blocks, so a rank that takes them reads only its share.
    lanes: int
    #: What messages call the samples, and words for their order.
    title: str
    description: str
    #: Whether every epoch is the same, and whether a rank takes one slice of each step.
    repeats = False
    is_sliced = False

    def __getstate__(self) -> dict[str, Any]:
        """What an order has worked out may be large, so it is left out of a pickle."""
        kind = type(self)
        return {key: own for key, own in vars(self).items() if not isinstance(getattr(kind, key, 0), cached_property)}

    @abstractmethod
    def epoch(self, number: int) -> Epoch: ...

    def size_of(self, epoch: int) -> int:
        return self.size

    @abstractmethod
    def rows(self, ids: Array) -> Array:
        """What batches give as ``_row``."""

    @abstractmethod
    def lengths(self, ids: Array, measure: LengthMeasure) -> Array: ...

    @abstractmethod
    def state(self, place: EpochPosition) -> State: ...

    @abstractmethod
    def resumed(self, state: Any) -> tuple[OrderStage, EpochPosition]:
        """The order that a state was saved on, and its place. Raises ``StateError`` if this one cannot become it."""

    @property
    def ungrouped(self) -> OrderStage:
        return self


class GroupedByLength(OrderStage):
    def __init__(self, inner: OrderStage, measure: LengthMeasure, by_lanes: bool = True) -> None:
        """Only a run that began with ``length-1`` sorts whole windows although they have lanes."""
        self._inner, self._measure = inner, measure
        self.samples, self.size, self.seed, self.shuffle = inner.samples, inner.size, inner.seed, inner.shuffle
        self.lanes, self.repeats, self.is_sliced = inner.lanes if by_lanes else 1, inner.repeats, inner.is_sliced
        self.names, self.title, self.description = inner.names, inner.title, f"{inner.description}, grouped by length"

    def epoch(self, number: int) -> Epoch:
        seed = derive(self.seed, number) if self.shuffle else ""
        return by_length(self._inner.epoch(number), partial(self.lengths, measure=self._measure), seed, self.lanes)

    def size_of(self, epoch: int) -> int:
        return self._inner.size_of(epoch)

    def rows(self, ids: Array) -> Array:
        return self._inner.rows(ids)

    def lengths(self, ids: Array, measure: LengthMeasure) -> Array:
        return self._inner.lengths(ids, measure)

    @property
    def ungrouped(self) -> OrderStage:
        return self._inner

    def _identity(self, samples: Sequence[Samples]) -> str:
        """Equal for two loaders that take the same lengths."""
        fields, max_length, pad_multiple = self._measure
        stored = [(each.store, each.field_of(key)) for each in samples for key in fields]
        editions = {f"{name}@{store.edition(name)}" for store, name in stored if name in store.fields}
        # Only the length of a sample with several rows depends on their padding.
        padding = [pad_multiple or 0] if samples[0].rows_in_sample else []
        return derive(max_length or 0, *sorted(editions), *padding)

    def state(self, place: EpochPosition) -> State:
        algorithm = LENGTH_1 if self.lanes == 1 else LENGTH_2
        return self._inner.state(place) | {GROUPING: f"{algorithm}:{self._identity(self.samples)}"}

    def resumed(self, state: Any) -> tuple[OrderStage, EpochPosition]:
        inner, place = self._inner.resumed(state)
        algorithm, _, identity = str(state[GROUPING]).partition(":")
        if algorithm not in (LENGTH_1, LENGTH_2):
            raise StateError(f"The state has the order {algorithm}, which this release lacks. Upgrade zarrloader.")
        saved_on = [each for name, each in zip(inner.names, inner.samples) if name in state["sources"]] or inner.samples
        if identity != self._identity(saved_on):
            raise StateError(
                "The state was saved with group_by_length on other lengths: another max_length, other fields, or "
                f"fields that have been replaced since. {AS_IT_WAS}"
            )
        resumed = GroupedByLength(inner, self._measure, by_lanes=algorithm == LENGTH_2)
        return self if (inner, resumed.lanes) == (self._inner, self.lanes) else resumed, place
