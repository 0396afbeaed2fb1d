"""Reads the batches that ``map`` gives the function. They are the same whatever the rank and the world size."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.batches.spec import Batch
from zarrloader.errors import UsageError
from zarrloader.loader.chain import Chain, FixedBatching
from zarrloader.loader.options import LoaderRequest, open_chain
from zarrloader.loader.position import EpochPosition
from zarrloader.loader.ranks import RankChoice, Ranks
from zarrloader.loader.sampler import PassRows
from zarrloader.loader.stream import BatchStream
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.order.steps import Steps
from zarrloader.order.token_steps import TokenSteps
from zarrloader.reading.setup import ResourceOptions
from zarrloader.samples.patches import PatchSamples
from zarrloader.store.schema import sample_bytes
from zarrloader.text import optional_number, suggest

_ALONE = Ranks(0, 1)
#: The default batch size. A batch of patches has at most ``_VALUES_IN_PATCHES`` values, or two patches of 96 cubed.
_BATCH_SIZE, _VALUES_IN_PATCHES = 256, 2 << 20
#: A model is slower than reading patches is, so little needs to be read ahead.
_MEMORY_FOR_PATCHES, _BATCHES_IN_MEMORY = 64 << 20, 6
_IN_ORDER, _ONCE = "reads in store order", "takes each sample once"
#: The loader options that have no meaning for ``map``: the values that are harmless, and what ``map`` does instead.
_WITHOUT_MEANING: Mapping[str, tuple[tuple[Any, ...], str]] = {
    "shuffle": ((None, False), _IN_ORDER),
    "group_by_length": ((None, False), _IN_ORDER),
    "balance": ((None,), _ONCE),
    "weights": ((None,), _ONCE),
    "last": (("keep",), _ONCE),
}


def checked_request(options: Mapping[str, Any]) -> LoaderRequest:
    known = [each.name for each in fields(LoaderRequest)]
    for name, value in options.items():
        if name not in known:
            choices = [each for each in (*known, "manifest", "replace") if each not in _WITHOUT_MEANING]
            raise UsageError(f"map has no option {name!r}. {suggest(name, choices)}")
        harmless, instead = _WITHOUT_MEANING.get(name, ((), ""))
        if instead and not (isinstance(value, str | bool | None) and value in harmless):
            raise UsageError(f"map {instead}, so {name} has no meaning for it. Leave {name} out.")
    if options.get("patch") is not None and options.get("limit") is not None:
        raise UsageError("limit counts patches, so it would leave rows unfinished. For map, choose rows with where.")
    return LoaderRequest(**{**options, "shuffle": False})


@dataclass(frozen=True, kw_only=True)
class _GivenSteps(TokenSteps):
    """Steps that begin and end at given positions. ``TokenSteps`` is used because its steps may be uneven."""

    edges: Array

    @property
    def _edges(self) -> Array:
        return self.edges


class _SomeBatches(FixedBatching):
    """Makes a loader's pass consist of only some consecutive batches of the whole."""

    #: The positions at which those batches begin, followed by the position at which the last one ends.
    edges: Array

    def steps(self, ranks: Ranks, place: EpochPosition, size: int) -> Steps:
        # A loader may read ahead into its next epoch, which is wasted here. So later epochs get just one batch.
        edges = self.edges[-2:] if place.epoch else self.edges
        return _steps_between(edges, self.batch_size, place.epoch)


def _steps_between(edges: Array, batch_size: int, epoch: int = 0) -> Steps:
    settings = (int(edges[-1]), int(edges[0]), batch_size, 0, 1)
    return _GivenSteps(*settings, "keep", epoch=epoch, cutter=None, edges=edges)  # type: ignore[arg-type]


def _chain_for(manifest: CommittedManifest, request: LoaderRequest) -> Chain:
    is_sized = request.batch_size is not None
    chain = open_chain(manifest, request if is_sized else replace(request, batch_size=_BATCH_SIZE))
    (source,) = chain.sources.values()
    if not isinstance(samples := source.samples, PatchSamples):
        return chain
    fitting = min(max(1, _VALUES_IN_PATCHES // math.prod(samples.cuts[samples.largest].field.shape)), _BATCH_SIZE)
    size = request.batch_size if is_sized else fitting
    request = replace(request, patch=samples.in_row_order, batch_size=size)
    if request.memory is None:
        cut = (field for field in chain.spec.fields if field.name in samples.cuts)
        batch_bytes = size * sum(sample_bytes(field.shape, field.dtype) for field in cut)
        request = replace(request, memory=max(_MEMORY_FOR_PATCHES, _BATCHES_IN_MEMORY * batch_bytes))
    return open_chain(manifest, request)


class InputBatches:
    """The batches of one pass in store order. Any range of them can be read by number.

    Attributes
    ----------
    edges : array
        The position in the pass at which each batch begins, and that at which the last ends.
    """

    def __init__(self, manifest: CommittedManifest, request: LoaderRequest) -> None:
        self.ranks = RankChoice(request.rank, request.world_size).resolve()
        # The loader runs as if there were no other ranks, but it must still share the cores with them.
        threads = ResourceOptions(optional_number(request.threads, "threads", 1)).thread_count(self.ranks.world_size)
        self._chain = _chain_for(manifest, replace(request, threads=threads))
        (self.source,) = self._chain.sources.values()
        self.samples, self.spec = self.source.samples, self._chain.spec
        if not self.samples.rows:
            raise UsageError(f"The split {self.samples.name!r} has no rows to map. Choose another.")
        whole = self._chain.steps(_ALONE, EpochPosition(0, 0))
        self.edges = np.append(offsets_of(whole.sizes(0, whole.count - 1)), whole.total)
        self.count = whole.count
        self._batching = _SomeBatches(self._chain.order, self.spec, whole.batch_size, "keep")
        self._chain.batching = self._batching
        self._stream = BatchStream(self._chain, RankChoice(0, 1))

    def rows(self, first: int, stop: int) -> Iterator[Array]:
        """For each batch from ``first`` up to ``stop``, the rows that its results belong to."""
        steps = _steps_between(self.edges[first : stop + 1], self._batching.batch_size)
        return PassRows(self._chain.order, steps).batches()

    def batches(self, first: int, stop: int) -> Generator[Batch, None, None]:
        self._batching.edges = self.edges[first : stop + 1]
        self._stream.position.jump(EpochPosition(0, int(self.edges[first])))
        return self._stream.iterate(self.spec)

    def within(self, stretches: list[tuple[int, int]]) -> Array:
        """A mask of the batches that lie completely within some ranges of positions.

        The ranges may touch or overlap.
        """
        joined: list[list[int]] = []
        for start, stop in sorted(stretches):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        found = np.zeros(self.count, bool)
        for start, stop in joined:
            found[np.searchsorted(self.edges, start) : np.searchsorted(self.edges, stop, "right") - 1] = True
        return found

    def close(self) -> None:
        """Free the loader's threads and memory. Batches can still be read afterwards."""
        self._stream.close()
