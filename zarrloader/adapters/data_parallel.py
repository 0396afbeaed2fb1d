"""Sets a loader's ranks from a JAX sharding or a Keras distribution. Neither library is imported here.

Under model parallelism several processes need the same rows, so the loader treats them as one rank.
"""

from __future__ import annotations

import sys
from typing import Any

from zarrloader.adapters.conversion import has_one_length
from zarrloader.adapters.protocol import BatchSource
from zarrloader.batches.spec import BatchSpec
from zarrloader.errors import UsageError
from zarrloader.loader.ranks import Ranks
from zarrloader.text import plural


def follow_sharding(source: BatchSource, sharding: Any) -> int | None:
    """Give the loader the sharding's ranks, and return their number.

    Return None if the sharding spans only this process.
    """
    if getattr(sharding, "is_fully_addressable", True):
        source.rank_choice.follow(None)
        return None
    if not hasattr(sharding, "mesh"):
        raise UsageError(f"A {type(sharding).__name__} across processes names no batch axis. Use a NamedSharding.")
    if not sharding.addressable_devices:
        raise UsageError("This process has no device in the sharding's mesh. Load only in the processes that have one.")
    own_process = next(iter(sharding.addressable_devices)).process_index
    shares = _shares_of_rows(sharding)
    distinct = sorted(set(shares.values()))
    _require_a_partition(distinct)
    ranks = Ranks(distinct.index(shares[own_process]), len(distinct), "the sharding")
    _follow(source, ranks, own_process, len(shares))
    return ranks.world_size


def _shares_of_rows(sharding: Any) -> dict[int, tuple[int, ...]]:
    """For each process, the starts of the slices of the batch axis that its devices hold."""
    shape = (sharding.mesh.size,) * max(1, len(sharding.spec))  # which every sharding of this mesh divides
    starts: dict[int, set[int]] = {}
    for device, (rows, *_) in sharding.devices_indices_map(shape).items():
        starts.setdefault(device.process_index, set()).add(rows.start or 0)
    return {process: tuple(sorted(own)) for process, own in starts.items()}


def _require_a_partition(shares: list[tuple[int, ...]]) -> None:
    slices = [start for share in shares for start in share]
    overlap = len(slices) > len(set(slices))
    if overlap or len({len(share) for share in shares}) > 1:
        fault = "share some of their rows but not all" if overlap else "hold different numbers of rows"
        raise UsageError(
            f"Under this sharding, processes {fault}, so no share of a batch fits them. Arrange the mesh so that "
            "each process has equally many slices of the batch axis, and any two have the same ones or none in common."
        )


def _follow(source: BatchSource, ranks: Ranks, own_process: int, processes: int) -> None:
    """Give the loader these ranks, unless they contradict the ``rank`` and ``world_size`` that the user gave."""
    rank, world_size = source.rank_choice.asked
    # Where no two processes share rows, it does not matter which of them takes which.
    fitting_ranks = (None, ranks.rank, own_process) if ranks.world_size == processes else (None, ranks.rank)
    if rank not in fitting_ranks or world_size not in (None, ranks.world_size):
        raise UsageError(
            f"The loader has rank={rank} and world_size={world_size}, but {ranks.origin} makes this process rank "
            f"{ranks.rank} of {ranks.world_size} along the batch axis. Leave rank and world_size out."
        )
    source.rank_choice.follow(ranks)


def shards_datasets(distribution: Any) -> bool:
    """Whether Keras gives each process only a part of what a dataset yields."""
    return distribution is not None and distribution.auto_shard_dataset and distribution.num_data_shards > 1


def follow_distribution(source: BatchSource, spec: BatchSpec, distribution: Any) -> None:
    """Give the loader the ranks of a Keras distribution, if there is one."""
    if distribution is None:
        return
    if shards_datasets(distribution):
        raise UsageError(
            "The loader shards itself, and Keras would shard it again and lose rows. "
            "Set auto_shard_dataset=False on the distribution."
        )
    if distribution.num_processes == 1:
        source.rank_choice.follow(Ranks(0, 1))
    elif sys.modules["keras"].backend.backend() == "jax":
        # The distribution's data_shard_id is not used, because it is wrong if the batch axis is not the mesh's first.
        if follow_sharding(source, distribution.get_data_layout((None,)).backend_layout):
            require_equal_parts(source, spec)
    else:
        ranks = Ranks(distribution.data_shard_id, distribution.num_data_shards, "the Keras distribution")
        _follow(source, ranks, ranks.rank, distribution.num_processes)


def require_equal_parts(source: BatchSource, spec: BatchSpec) -> None:
    """Refuse a pass in which the ranks' batches could differ in shape, since JAX assumes that they never do.

    Every process comes to the same result here, so that none is left waiting for the others.
    """
    world_size = source.rank_choice.resolve().world_size
    if world_size == 1:
        return
    _require_one_sample_shape(spec)
    if source.fixed_batch_size is not None:
        return
    start = source.position.origin.start
    steps = source.pass_length(start)
    # A pass that has ended, and so was checked, gives a state at position 0.
    rows = max(0, source.state_dict(consumed=steps)["position"] - start)
    if rows % world_size:
        raise UsageError(
            f"The pass has {plural(rows, 'row')} for {world_size} ranks, so their last batches differ in size and "
            'make no global batch. Use last="pad" or last="drop".'
        )


def _require_one_sample_shape(spec: BatchSpec) -> None:
    shaping = spec.shaping
    is_fixed = shaping.ragged == "pad" and has_one_length(spec)
    left_to_vary = [
        form
        for form in spec.forms
        if form.content != "bytes" and form.shape.count(None) > (is_fixed and form.name in shaping.measured)
    ]
    if shaping.max_tokens or (left_to_vary and not spec.is_transformed):
        raise UsageError(
            "A sharding across processes needs batches of one shape on all of them. Leave max_tokens out, and set "
            "max_length and pad_multiple to the same number, or for images, image_size."
        )
