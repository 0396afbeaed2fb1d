"""The order stage of a mix, and its saved state, which holds one state for each source.

``order/interleaving.py`` has the algorithm, and explains turns and units.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, Json, StrictInt, ValidationError

from zarrloader.arrays import Array, power_of_two
from zarrloader.errors import StateError
from zarrloader.loader.order import LOAD_ANOTHER, STATE_FORMAT, OrderStage, State
from zarrloader.loader.position import EpochPosition
from zarrloader.loader.split_order import SplitOrder, require_in_range
from zarrloader.manifest.order_defaults import training_row_bytes
from zarrloader.order.epochs import Epoch
from zarrloader.order.interleaving import (
    LAYERS_IN_CYCLE,
    MIX_1,
    MIX_2,
    STRETCH,
    Interleaving,
    MixedEpoch,
    SourceCursor,
    turns_of,
)
from zarrloader.order.randomness import derive
from zarrloader.samples.base import LengthMeasure
from zarrloader.text import listing, notice

_SEED_DIGITS = 15
#: The most samples that a state may count. An id must hold such a count and the source's number in an int64.
_MOST_SAMPLES = 1 << 53
_MOST_LANES = 1024
#: A source that is smaller than this has no say in the mix's lanes, since each rank can cheaply read all of it.
_LEAST_BYTES_FOR_LANES = 1 << 20
_SMALLEST_WINDOW = 1024

_Count = Annotated[StrictInt, Field(ge=0, le=_MOST_SAMPLES)]


class _SavedPlan(BaseModel):
    """The settings that a state needs to reproduce the unit in which it was saved."""

    weights: list[tuple[str, _Count]]
    seed: Annotated[StrictInt, Field(ge=0)]
    lanes: Annotated[StrictInt, Field(ge=1, le=_MOST_LANES)]
    window: Annotated[StrictInt, Field(ge=1, le=STRETCH)]


class _SavedMix(BaseModel):
    """The checked state of a mix.

    The PyTorch adapter saves the nested parts as JSON text, so both forms are accepted.
    """

    epoch: StrictInt
    position: StrictInt
    sources: Json[dict[str, State]] | dict[str, State]
    categories: Json[dict[str, list[tuple[str, _Count]]]] | dict[str, list[tuple[str, _Count]]]
    plan: Json[_SavedPlan | None] | _SavedPlan | None = None


class _WeightChange(NamedTuple):
    """After a resume with other weights or sources, the ``earlier`` interleaving holds up to this position."""

    epoch: int
    position: int
    earlier: Interleaving


class MixedOrder(OrderStage):
    """Interleaves the orders of several splits. An epoch has as many samples as all the sources together."""

    title = "the mix"

    def __init__(self, sources: Mapping[str, SplitOrder], weights: Sequence[int] | None, is_grouped: bool) -> None:
        """Without ``weights``, each source is weighted by its size.

        ``is_grouped`` says that ``group_by_length`` is on.
        """
        self.names, self.sources = list(sources), list(sources.values())
        self.samples = [source.split for source in self.sources]
        self.weights, self._is_grouped = weights, is_grouped
        sizes = tuple(source.size for source in self.sources)
        self.size, self.shuffle = sum(sizes), any(source.shuffle for source in self.sources)
        self.shares = [weight / sum(weights or sizes) for weight in weights or sizes]
        self.description = listing(f"{share:.0%} from {name}" for name, share in zip(self.names, self.shares))
        #: How each categorical field's codes came about, if a state said so. See ``MixCategories``.
        self.histories: Mapping[str, Sequence[tuple[str, int]]] = {}
        self._change: _WeightChange | None = None
        seed = int(derive(MIX_1, *(source.seed for source in self.sources))[:_SEED_DIGITS], 16)
        self._plan = Interleaving(tuple(weights or sizes), sizes, self.size, seed)
        self._set_interleaving(seed, self._best_lanes(), self._best_window())

    def _best_lanes(self) -> int:
        """A number of lanes that every large source's own lanes divide, so that each rank reads only its share."""
        large = (
            each for each in self.sources if each.size * training_row_bytes(each.split.store) >= _LEAST_BYTES_FOR_LANES
        )
        lanes = [1, *(source.lanes for source in large)]
        return math.lcm(*lanes) if math.lcm(*lanes) <= _MOST_LANES else min(max(lanes), _MOST_LANES)

    def _best_window(self) -> int:
        """The positions in a window.

        One that is sorted by length is held in memory, so it is no larger than a source's.
        """
        own = min(each.order.block_rows * each.order.window_blocks for each in self.samples)
        return min(STRETCH, max(_SMALLEST_WINDOW, own)) if self._is_grouped else STRETCH

    def _set_interleaving(self, seed: int, lanes: int, window: int) -> None:
        """Set the interleaving's seed and lanes, and round its window and unit to whole cycles of layers."""
        cycle = 1 if lanes == 1 else lanes * LAYERS_IN_CYCLE
        window = power_of_two(window) if lanes == 1 else max(1, window // cycle) * cycle
        unit = window if self._is_grouped else cycle
        self._plan = replace(self._plan, seed=seed, lanes=lanes, window=window, unit=unit)
        self.seed, self.lanes = seed, lanes

    def epoch(self, number: int) -> Epoch:
        change = self._change
        if change is None or change.epoch != number:
            return MixedEpoch(self._plan, number)
        if change.position == change.earlier.size:
            return MixedEpoch(change.earlier, number)
        return MixedEpoch(self._plan, number, change.earlier, change.position)

    def size_of(self, epoch: int) -> int:
        return self.epoch(epoch).size

    @cached_property
    def _cursors(self) -> list[SourceCursor]:
        return [SourceCursor(source.epoch, source.size) for source in self.sources]

    def _by_source(self, ids: Array, values_of: Callable[[SplitOrder, Array], Array]) -> Array:
        """A value for each id of the mix, from calling ``values_of`` with each source and that source's own ids."""
        values = np.empty(len(ids), np.int64)
        for number, (source, cursor) in enumerate(zip(self.sources, self._cursors)):
            for _, own, places in cursor.parts(*turns_of(number, ids)):
                values[places] = values_of(source, own)
        return values

    def rows(self, ids: Array) -> Array:
        return self._by_source(ids, SplitOrder.rows)

    def lengths(self, ids: Array, measure: LengthMeasure) -> Array:
        return self._by_source(ids, lambda source, own: source.lengths(own, measure))

    def state(self, place: EpochPosition) -> State:
        change = self._change
        is_before_change = change is not None and change.epoch == place.epoch and place.start <= change.position
        plan = change.earlier if change and is_before_change else self._plan
        turns = plan.turns_at(place.epoch, plan.unit_around(place.start)[0]).tolist()
        places = (EpochPosition(*divmod(own, source.size)) for own, source in zip(turns, self.sources))
        state = {
            "format": STATE_FORMAT,
            "mix": MIX_1 if plan.lanes == 1 else MIX_2,
            "epoch": place.epoch,
            "position": place.start,
            "sources": dict(zip(self.names, map(SplitOrder.state, self.sources, places))),
        }
        weights = [[self.names[source], plan.weights[source]] for source in plan.sources]
        saved = {"weights": weights, "seed": plan.seed, "lanes": plan.lanes, "window": plan.window}
        return state | ({"plan": saved} if plan.unit > 1 else {})

    def resumed(self, state: Any) -> tuple[MixedOrder, EpochPosition]:
        saved = self._parsed(state)
        sources, turns = dict(zip(self.names, self.sources)), dict.fromkeys(self.names, 0)
        for name in self.names:
            if name in saved.sources:
                sources[name], turns[name] = _resumed(name, sources[name], saved.sources[name])
            else:
                notice(f"The state has no {name!r}, so that source starts at its beginning.")
        order = MixedOrder(sources, self.weights, self._is_grouped)
        order.histories = saved.categories
        return order, order._continue_from(saved, list(turns.values()))  # noqa: SLF001

    def _continue_from(self, saved: _SavedMix, turns: list[int]) -> EpochPosition:
        """Make this new order continue a saved state, and return the position at which to go on.

        ``turns`` says how many samples each source had supplied at the start of the unit in which the state was saved.
        """
        epoch, position, plan = saved.epoch, saved.position, saved.plan
        names = [name for name, _ in plan.weights] if plan else list(saved.sources)
        size = sum(source.size for name, source in zip(self.names, self.sources) if name in names)
        require_in_range([epoch, position], size if plan else self.size)
        if max(epoch * self.size, *map(abs, turns)) > _MOST_SAMPLES:
            raise StateError(f"The state's epochs are out of range, so it is damaged. {LOAD_ANOTHER}")
        self._set_interleaving(*((plan.seed, plan.lanes, plan.window) if plan else (self.seed, 1, STRETCH)))
        change = position
        if plan:
            weights = tuple(dict(plan.weights).get(name, 0) for name in self.names)
            earlier = replace(self._plan, weights=weights, size=size, listed=tuple(map(self.names.index, names)))
            start, change = earlier.unit_around(position)
            earlier = earlier.continued_from(epoch, start, turns)
            if self._plan.is_like(earlier):
                self._plan = earlier
                return EpochPosition(epoch, position)
            # Within a unit, a source's samples come out of order. New weights begin only at the unit's end, or some
            # samples would be lost or repeated.
            change = size if change > self._plan.last_unit else change
            if self._is_grouped and change > position:
                notice(f"The new weights hold after the {change - position:,} rows that were grouped before the save.")
            self._change, turns = _WeightChange(epoch, change, earlier), earlier.turns_at(epoch, change).tolist()
        # If the saved epoch had ended, it stays ended, even if an added source has made epochs longer.
        self._plan = self._plan.continued_from(epoch, self.size if change == size else change, turns)
        return EpochPosition(epoch, self.size if position == size and not plan else position)

    def _parsed(self, state: Any) -> _SavedMix:
        if not isinstance(state, dict) or "mix" not in state:
            raise StateError("This is not the state of a mix. Pass what its state_dict() returned.")
        if state.get("format") not in range(2, STATE_FORMAT + 1) or state["mix"] not in (MIX_1, MIX_2):
            raise StateError(
                f"The state has format {state.get('format')} and the order {state['mix']}, which this release does "
                "not read. Upgrade zarrloader."
            )
        try:
            saved = _SavedMix.model_validate(state)
        except ValidationError as error:
            raise StateError(f"The state is damaged at {error.errors()[0]['loc'][0]}. {LOAD_ANOTHER}") from None
        weights = dict(saved.plan.weights) if saved.plan else {}
        is_whole = saved.plan and any(weights.values()) and len(weights) == len(saved.plan.weights)
        if (saved.plan or state["mix"] == MIX_2 or self._is_grouped) and not is_whole:
            raise StateError(f"The state is damaged at plan. {LOAD_ANOTHER}")
        named = {*saved.sources, *weights, *(source for history in saved.categories.values() for source, _ in history)}
        if lacking := sorted(named.difference(self.names)):
            raise StateError(
                f"The state was saved with {listing(map(repr, lacking))}, which this mix lacks. Use the same names. "
                "To stop drawing from a source, keep it with the weight 0."
            )
        return saved


def _resumed(name: str, source: SplitOrder, state: State) -> tuple[SplitOrder, int]:
    """Resume one source's order from its state. Also return how many samples the source has supplied."""
    epoch: Any = state.get("epoch")
    try:
        # The epoch is negative if the mix was sent back to a time before this source joined.
        order, place = source.resumed(state | {"epoch": abs(epoch)} if type(epoch) is int else state)
    except StateError as error:
        raise StateError(f"For the source {name!r}: {error}") from None
    return order, epoch * order.size + place.start
