"""``BatchSource``, which is all that an adapter may use of a loader, and a base class for adapters."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # Lightning's callback imports this module in programs that have no loader
    from zarrloader.batches.spec import BatchSpec
    from zarrloader.loader.position import LoaderPosition
    from zarrloader.loader.ranks import RankChoice
    from zarrloader.loader.sampler import Sampler


class BatchSource(Protocol):
    """A loader as adapters see it. ``BatchStream`` implements this protocol."""

    #: The batches that the user asked for. An adapter derives its own from it, with a ``finish``.
    spec: BatchSpec
    #: Passes move the position by themselves. An adapter reports to it only what a framework knows better, such as the
    #: batches that were trained on.
    position: LoaderPosition
    rank_choice: RankChoice

    @property
    def sampler(self) -> Sampler: ...

    @property
    def fixed_batch_size(self) -> int | None:
        """The rows in every batch before the transform, or None if the last may differ."""

    def pass_length(self, start: int = 0) -> int:
        """The number of batches in a pass that begins ``start`` samples into an epoch."""

    def iterate(self, spec: BatchSpec) -> Generator[Any, None, None]:
        """Begin a pass. The spec's ``finish`` runs on the loader's threads, ahead of the consumer."""

    def example(self, spec: BatchSpec) -> Any:
        """One batch, read apart from any pass, to learn the types and shapes that a transform gives."""

    def set_epoch(self, epoch: int) -> None: ...

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class Adapter:
    """Passes the loader's controls through, so that only one object needs to be kept."""

    _source: BatchSource

    @property
    def source(self) -> BatchSource:
        """The loader behind this adapter, for trainers that find the adapter in their data."""
        return self._source

    def __len__(self) -> int:
        return self._source.pass_length()

    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return self._source.state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)

    def close(self) -> None:
        self._source.close()
