"""The arguments of ``mix``, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from zarrloader.errors import UsageError
from zarrloader.loader.loader import Loader
from zarrloader.loader.mixing.agreement import Sources, agreed, mixed_spec
from zarrloader.loader.mixing.stream import MixStream
from zarrloader.loader.mixing.traversal import MixTraversal
from zarrloader.loader.ranks import RankChoice
from zarrloader.loader.split_stream import SplitStream
from zarrloader.sampling.interleaving import whole_weights
from zarrloader.sampling.steps import Last
from zarrloader.text import listing, notice

#: Each has threads and windows of its own.
_MOST_SOURCES = 256


class MixRequest(NamedTuple):
    loaders: Mapping[str, Loader]
    weights: Mapping[str, float] | None
    batch_size: int | None
    last: Last | None
    transform: Any
    augment: Any
    rank: int | None
    world_size: int | None


def open_mix(request: MixRequest) -> MixStream:
    sources = _sources(request.loaders)
    traversals = {name: source.traversal for name, source in sources.items()}

    def setting(option: str, own: Mapping[str, Any]) -> Any:
        given = getattr(request, option)
        return agreed(option, own, f"Give {option} to mix.") if given is None else given

    ranks = request.rank, request.world_size
    if ranks == (None, None):
        asked = {name: each.rank_choice.asked for name, each in traversals.items()}
        ranks = agreed("rank and world_size", asked, "Give them to mix.")
    batch_size = setting("batch_size", {name: each.batch_size for name, each in traversals.items()})
    last = setting("last", {name: each.last for name, each in traversals.items()})
    mix = MixTraversal(traversals, _weights(request.weights, list(sources)), batch_size, last, RankChoice(*ranks))
    spec = mixed_spec(sources, mix.batch_size if last == "pad" else None, request.transform, request.augment)
    return MixStream(mix, spec, [(source.spec, source.resources) for source in sources.values()])


def _sources(loaders: Any) -> Sources:
    if not isinstance(loaders, Mapping) or not loaders or not all(isinstance(name, str) for name in loaders):
        raise UsageError('mix takes loaders by name, such as {"web": a, "books": b}. Its state goes by those names.')
    if len(loaders) > _MOST_SOURCES:
        raise UsageError(f"A mix takes up to {_MOST_SOURCES} loaders. Ingest them into one store, and use weights.")
    sources = {}
    for name, loader in loaders.items():
        if not isinstance(loader, Loader):
            raise UsageError(
                f"{name!r} is a {type(loader).__name__}. Give mix what repo.loader() returns, and convert the result."
            )
        stream = loader.__stream__()
        if not isinstance(stream, SplitStream):
            raise UsageError(f"{name!r} is a mix itself. Give all its loaders to one mix.")
        if stream.position.upcoming != (0, 0):
            notice(
                f"The mix takes {name!r} from its beginning, not from where that loader stands. To add sources to a "
                "run later, make it a mix of one from the start, and load the mix's own state."
            )
        sources[name] = stream
    return sources


def _weights(weights: Any, names: list[str]) -> tuple[int, ...] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping) or weights.keys() != set(names):
        raise UsageError(f"weights must be a dict with a number for each of {listing(names)}, and for no other name.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"The weight of {name!r} is {weight!r}. Give a number of 0 or more.")
    if not any(weights.values()):
        raise UsageError("Every weight is 0, so no source can be drawn from. Give one more.")
    return whole_weights([float(weights[name]) for name in names])
