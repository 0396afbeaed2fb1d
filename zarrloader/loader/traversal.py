"""Which positions make each batch of this rank, epoch after epoch. No values are read here."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.position import Place, Position
from zarrloader.loader.ranks import RankChoice, Ranks
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.steps import Last, Steps
from zarrloader.store.schema import PADDING_ROW
from zarrloader.text import notice, one_of, plural, whole_number


def _warn_of_empty_batches(steps: Steps, stacklevel: int) -> None:
    if steps.empty_batches:
        left = steps.world_size - steps.empty_batches
        warnings.warn(
            f"The pass ends with {plural(left, 'row')} left for {steps.world_size} ranks, so "
            f"its last step gives {plural(steps.empty_batches, 'rank')} a batch of zero rows. If the training step "
            'cannot take that, use last="pad".',
            ZarrloaderWarning,
            stacklevel=stacklevel,
        )


class Traversal(ABC):
    """An order of rows, this rank's share of it, and the position."""

    position: Position
    #: What messages call the rows.
    title: str
    #: Whether a token budget decides how many rows a batch has.
    has_token_budget = False

    def __init__(self, batch_size: int, last: Last, rank_choice: RankChoice) -> None:
        one_of(last, "last", ("keep", "drop", "pad"))
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.last = last
        self.rank_choice = rank_choice

    @property
    @abstractmethod
    def shuffle(self) -> bool:
        """Whether the order differs between epochs."""

    @property
    @abstractmethod
    def splits(self) -> list[SplitView]:
        """Where the rows come from. Only a mix has several."""

    @property
    @abstractmethod
    def seed(self) -> int: ...

    @property
    @abstractmethod
    def order_key(self) -> Hashable:
        """All of the order that a loaded state can change."""

    @abstractmethod
    def steps(self, start: int = 0, epoch: int | None = None) -> Steps:
        """This rank's part of a pass that begins ``start`` rows into an epoch, by default the one that is next."""

    @abstractmethod
    def own_rows(self, epoch: int, steps: Steps) -> Iterator[Array]:
        """This rank's row numbers in a pass, some at a time."""

    def ranks(self) -> Ranks:
        return self.rank_choice.resolve()

    def set_epoch(self, epoch: int) -> None:
        self.position.set_epoch(whole_number(epoch, "epoch"))

    def current_steps(self) -> Steps:
        epoch, start = self.position.origin
        return self.steps(start, epoch)

    def checkpoint(self, consumed: int | None) -> Place:
        steps = self.current_steps()
        if consumed is not None and whole_number(consumed, "consumed") > steps.count:
            raise UsageError(f"consumed is {consumed}, but this pass has {steps.count} batches. Count per pass.")
        return self.position.checkpoint(steps, consumed)

    def upcoming_rows(self) -> Iterator[Array]:
        """The row numbers of each batch of the next pass. The position stays where it is."""
        epoch, start = self.position.upcoming
        steps = self.steps(start)
        _warn_of_empty_batches(steps, stacklevel=3)
        windows = self.own_rows(epoch, steps)
        rows = np.zeros(0, np.int64)
        for step in range(steps.count):
            size = steps.edge(step + 1) - steps.edge(step)
            while len(rows) < size:
                rows = np.concatenate([rows, next(windows)])
            batch, rows = rows[:size], rows[size:]
            if self.last == "pad" and not self.has_token_budget:
                batch = np.pad(batch, (0, self.batch_size - size), constant_values=PADDING_ROW)
            yield batch

    def announce(self) -> None:
        """As a pass begins, say what is worth knowing about the ranks. What holds for every pass is said once."""
        _warn_of_empty_batches(self.current_steps(), stacklevel=5)
        rank, world_size, origin = self.ranks()
        if not self.position.claim_announcement():
            return
        if origin and world_size > 1:
            notice(
                f"This is rank {rank} of {world_size} (from {origin}), so the loader gives its share of "
                f"{self.title}. To evaluate on a single rank, pass world_size=1."
            )
        if advice := self._advice_on_ranks(world_size):
            warnings.warn(advice, ZarrloaderWarning, stacklevel=4)
        if self.steps().count == 0:
            warnings.warn(
                f'{self.title} has fewer rows than one step takes, so last="drop" leaves no batch. '
                "Use a smaller batch_size.",
                ZarrloaderWarning,
                stacklevel=4,
            )

    def _advice_on_ranks(self, world_size: int) -> str | None:
        return None
