"""The interface of a loader's order stage, and the order that regroups another one by length.

The package ``order`` has the algorithms. The classes here apply them to samples, and save and check states.
"""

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
#: The next steps in the errors for a state that does not fit the loader, and for one that is damaged.
AS_IT_WAS = "Make the loader as it was then."
LOAD_ANOTHER = "Load another checkpoint, or start an epoch with set_epoch."


class OrderStage(ABC):
    """Gives the ids of the samples in each epoch. It knows neither the batch size nor the ranks, and never changes."""

    #: The samples of each store that is read.
    samples: Sequence[Samples]
    #: In a mix, the name of each source.
    names: Sequence[str] = ()
    size: int
    seed: int
    shuffle: bool
    #: Positions that are equal modulo this come from the same blocks, so a rank that takes them reads only its share.
    lanes: int
    #: For messages: a name for the samples, such as 'train', and a description of their order.
    title: str
    description: str
    #: Whether every epoch is the same, and whether a rank takes one slice of each step.
    repeats = False
    is_sliced = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached properties out of a pickle, since they may be large and can be computed again."""
        kind = type(self)
        return {key: own for key, own in vars(self).items() if not isinstance(getattr(kind, key, 0), cached_property)}

    @abstractmethod
    def epoch(self, number: int) -> Epoch: ...

    def size_of(self, epoch: int) -> int:
        """The samples in one epoch.

        It differs from ``size`` only in an epoch in which a mix resumed with other sources.
        """
        return self.size

    @abstractmethod
    def rows(self, ids: Array) -> Array:
        """The row number of each id, which batches give as ``_row``."""

    @abstractmethod
    def lengths(self, ids: Array, measure: LengthMeasure) -> Array: ...

    @abstractmethod
    def state(self, place: EpochPosition) -> State:
        """The JSON data that saves this order at a position."""

    @abstractmethod
    def resumed(self, state: Any) -> tuple[OrderStage, EpochPosition]:
        """The order that a state was saved on, and its position.

        Raises ``StateError`` if the state does not fit this loader.
        """

    @property
    def ungrouped(self) -> OrderStage:
        """This order without ``group_by_length``."""
        return self


class GroupedByLength(OrderStage):
    """Reorders each window of another order, so that the samples of a batch have similar lengths."""

    def __init__(self, inner: OrderStage, measure: LengthMeasure, by_lanes: bool = True) -> None:
        """``by_lanes`` is False only for a run that began with ``length-1``, which sorts each window as a whole."""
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
        """A digest for saved states, which is equal for two loaders that measure the same lengths."""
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
