"""Checks the arguments of ``zarrloader.mix``, and builds one chain from the chains of its loaders.

A mix within a mix is flattened: its stores become sources of the outer mix.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zarrloader.batches.conversions import checked_categories
from zarrloader.batches.mix_fields import common_value
from zarrloader.batches.one_by_one import TransformByStore
from zarrloader.batches.source import StoreSource
from zarrloader.batches.spec import MixedLoader
from zarrloader.errors import UsageError
from zarrloader.loader.chain import Chain
from zarrloader.loader.loader import Loader
from zarrloader.loader.mixed_order import MixedOrder
from zarrloader.loader.options import LoaderRequest, batch_spec, chain_of
from zarrloader.loader.ranks import RankChoice
from zarrloader.loader.stream import BatchStream
from zarrloader.order.interleaving import MOST_SOURCES, integer_weights
from zarrloader.text import listing, notice


def open_mix(loaders: Any, weights: Any, **given: Any) -> BatchStream:
    """``given`` has the other options of ``mix``. For each that is None, the loaders' common value is used."""
    streams = _streams(loaders)
    chains = {name: stream.chain for name, stream in streams.items()}
    ranks = given.pop("rank"), given.pop("world_size")
    if ranks == (None, None):
        asked = {name: stream.rank_choice.asked for name, stream in streams.items()}
        ranks = common_value("rank and world_size", asked, "Give them to mix.")
    sources = _sources(chains, given.pop("categories"))
    request, mixed_loaders = _request(chains, given)
    named = {name for chain in chains.values() for name in chain.spec.needed}
    needed = tuple(name for name in next(iter(sources.values())).names if name in named)
    spec = replace(batch_spec(request, sources, needed), loaders=mixed_loaders)
    orders: list[Any] = [
        own for chain in chains.values() for own in (chain.mix.sources if chain.mix else [chain.order.ungrouped])
    ]
    order = MixedOrder(dict(zip(sources, orders)), _weights(weights, chains), bool(request.group_by_length))
    resources = [own for chain in chains.values() for own in chain.own_resources]
    return BatchStream(chain_of(request, sources, resources, order, spec), RankChoice(*ranks))


def _streams(loaders: Any) -> dict[str, BatchStream]:
    if not isinstance(loaders, Mapping) or not loaders or not all(isinstance(name, str) for name in loaders):
        raise UsageError('mix takes loaders by name, such as {"web": a, "books": b}. Its state goes by those names.')
    for name, loader in loaders.items():
        if not isinstance(loader, Loader):
            raise UsageError(
                f"{name!r} is a {type(loader).__name__}. Give mix what repo.loader() returns, and convert the result."
            )
        if loader.__stream__().position.upcoming != (0, 0):
            notice(
                f"The mix takes {name!r} from its beginning, not from where that loader stands. To add sources to a "
                "run later, make it a mix of one from the start, and load the mix's own state."
            )
    return {name: loader.__stream__() for name, loader in loaders.items()}


def _sources(chains: Mapping[str, Chain], categories: Any) -> dict[str, StoreSource]:
    """The source of every store, cut down to the fields that all have. In an inner mix, its name is ``outer/inner``."""
    own = {name: [field.name for field in chain.spec.fields] for name, chain in chains.items()}
    shared = tuple(field for field in next(iter(own.values())) if all(field in fields for fields in own.values()))
    for name, chain in chains.items():
        others = [field for field in own[name] if field not in shared]
        if others and (chain.spec.needed or not shared):
            raise UsageError(
                f"The loader {name!r} has {listing(others)}, which not all the others have. Give them the same "
                "fields, and store one that is lacking with add_fields."
            )
        if others:
            notice(f"The mix leaves out {listing(others)} of {name!r}, which not all its loaders have.")
    sources = {}
    for outer, chain in chains.items():
        lists = checked_categories(categories, [field for field in chain.spec.fields if field.name in shared])
        for inner, source in chain.sources.items():
            if (name := f"{outer}/{inner}" if chain.mix else outer) in sources:
                raise UsageError(f"Two of the mix's sources are called {name!r}. Give one another name.")
            listed = {field: source.conversion(field)._replace(categories=texts) for field, texts in lists.items()}
            sources[name] = replace(source, names=shared, conversions={**source.conversions, **listed})
    if len(sources) > MOST_SOURCES:
        raise UsageError(f"A mix takes up to {MOST_SOURCES} loaders. Ingest them into one store, and use weights.")
    return sources


def _request(chains: Mapping[str, Chain], given: dict[str, Any]) -> tuple[LoaderRequest, tuple[MixedLoader, ...]]:
    """Divide the options into those for the mix's whole batches, and each loader's functions for its own samples."""
    own = {
        name: {"batch_size": chain.batching.batch_size, "last": chain.batching.last, "sparse": chain.spec.sparse}
        | {"group_by_length": chain.is_grouped, **vars(chain.spec.shaping)}
        for name, chain in chains.items()
    }
    options = dict(given)
    for option in ("batch_size", "last", "group_by_length", "max_tokens"):
        if given[option] is None:
            options[option] = common_value(
                option, {name: each[option] for name, each in own.items()}, f"Give {option} to mix."
            )
    for option in ("ragged", "max_length", "pad_multiple", "image_size", "sparse"):
        options[option] = common_value(option, {name: each[option] for name, each in own.items()})

    specs = [chain.spec for chain in chains.values()]
    loaders = [
        MixedLoader(len(chain.sources), spec.transform, spec.augment, spec.loaders, spec.key_fields)
        for chain, spec in zip(chains.values(), specs)
    ]
    # A function that all loaders share runs once on the whole batch, which is quicker. That is done only if it does not
    # change the order in which the functions run.
    for function in ("augment", "transform"):
        first = getattr(specs[0], function)
        is_shared = all(getattr(spec, function) == first and not spec.loaders for spec in specs)
        if not is_shared or (first is not None and (given["transform"] is not None or given[function] is not None)):
            break
        options[function] = given[function] if first is None else first
        without: dict[str, Any] = {function: None}
        loaders = [loader._replace(**without) for loader in loaders]
    by_store = tuple(
        function
        for chain in chains.values()
        for own in [chain.spec.sample_transform]
        for function in (own.functions if isinstance(own, TransformByStore) else [own] * len(chain.sources))
    )
    options["sample_transform"] = TransformByStore(by_store) if any(each is not None for each in by_store) else None
    return LoaderRequest(return_rows=any(spec.return_rows for spec in specs), **options), tuple(loaders)


def _weights(weights: Any, chains: Mapping[str, Chain]) -> tuple[int, ...] | None:
    """Check ``weights``, and return an integer weight for every store. None means that each is weighted by its size."""
    if weights is None:
        if not any(chain.mix and chain.mix.weights for chain in chains.values()):
            return None
        weights = {name: chain.order.size for name, chain in chains.items()}
    if not isinstance(weights, Mapping) or weights.keys() != chains.keys():
        raise UsageError(f"weights must be a dict with a number for each of {listing(chains)}, and for no other name.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"The weight of {name!r} is {weight!r}. Give a number of 0 or more.")
    if not any(weights.values()):
        raise UsageError("Every weight is 0, so no source can be drawn from. Give at least one a weight above 0.")
    shares = {name: chain.mix.shares if chain.mix else [1.0] for name, chain in chains.items()}
    return integer_weights([float(weights[name]) * share for name in chains for share in shares[name]])
