"""A mix's position as the JSON data of a checkpoint, and back. It holds a loader's state for each source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, NonNegativeInt, StrictInt, ValidationError

from zarrloader.errors import StateError
from zarrloader.loader.mixing.traversal import MixTraversal, Standing
from zarrloader.loader.mixing.vocabulary import History
from zarrloader.loader.position import Place
from zarrloader.loader.split_traversal import SplitTraversal
from zarrloader.loader.state import FORMAT, checked_split, defaults_of, require_in_range, state_at
from zarrloader.sampling.interleaving import ALGORITHM
from zarrloader.text import listing, notice

#: Counts of rows stay so far below the end of int64 that sums of them do too.
_MOST_ROWS = 2**60


class _Saved(BaseModel):
    epoch: StrictInt
    position: StrictInt
    sources: dict[str, dict[str, Any]]
    categories: dict[str, list[tuple[str, NonNegativeInt]]]


def save_state(mix: MixTraversal, histories: Mapping[str, History], consumed: int | None) -> dict[str, Any]:
    place = mix.checkpoint(consumed)
    return {
        "format": FORMAT,
        "mix": ALGORITHM,
        "epoch": place.epoch,
        "position": place.start,
        "sources": dict(zip(mix.names, map(state_at, mix.sources, mix.places_of_sources(place)))),
        "categories": {field: list(map(list, history)) for field, history in histories.items()},
    }


def parsed(state: Any, mix: MixTraversal) -> _Saved:
    if not isinstance(state, dict) or "mix" not in state:
        raise StateError("This is not the state of a mix. Pass what its state_dict() returned.")
    if state.get("format") not in range(2, FORMAT + 1) or state["mix"] != ALGORITHM:
        raise StateError(
            f"The state has format {state.get('format')} and the order {state['mix']}, which this release does not "
            "read. Upgrade zarrloader."
        )
    try:
        saved = _Saved.model_validate(state)
    except ValidationError as error:
        raise StateError(f"The state is damaged at {'.'.join(map(str, error.errors()[0]['loc']))}.") from None
    named = {*saved.sources, *(source for history in saved.categories.values() for source, _ in history)}
    if lacking := sorted(named.difference(mix.names)):
        raise StateError(
            f"The state was saved with {listing(map(repr, lacking))}, which this mix lacks. Use the same names. "
            "To stop drawing from a source, keep it with the weight 0."
        )
    return saved


def restore(mix: MixTraversal, saved: _Saved, needed: tuple[str, ...], histories: Mapping[str, History]) -> None:
    """Nothing changes unless the whole state can be taken."""
    standings, sizes = [], []
    for name, source in zip(mix.names, mix.sources):
        if name in saved.sources:
            standing, rows = _resumed(name, source, saved.sources[name], needed)
        else:
            notice(f"The state has no {name!r}, so that source starts at its beginning.")
            standing = Standing(source.position.version, source.seed, source.position.defaults, 0)
            rows = source.split.rows
        standings.append(standing)
        sizes.append(rows)
    require_in_range([saved.epoch, saved.position], sum(sizes))
    if max(saved.epoch * sum(sizes), *(abs(standing.lead) for standing in standings)) > _MOST_ROWS:
        raise StateError("The state's epochs are out of range. It is damaged.")
    # An epoch that was over stays so, though a further source makes epochs longer.
    was_over = saved.position == sum(size for name, size in zip(mix.names, sizes) if name in saved.sources)
    mix.restore(Place(saved.epoch, sum(sizes) if was_over else saved.position), standings, histories)


def _resumed(name: str, source: SplitTraversal, state: dict[str, Any], needed: tuple[str, ...]) -> tuple[Standing, int]:
    """Its standing, with all the rows that it has given as its lead; and the rows that it has."""
    epoch: Any = state.get("epoch")
    try:
        # It is below 0 where the mix was sent back to before the source joined.
        split = checked_split(source, state | {"epoch": abs(epoch)} if type(epoch) is int else state, needed)
    except StateError as error:
        raise StateError(f"For the source {name!r}: {error}") from None
    return Standing(
        split.version, state["seed"], defaults_of(state), epoch * split.rows + state["position"]
    ), split.rows
