"""Which rows make each batch of this rank, epoch after epoch. No values are read here."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.lengths import read_lengths, require_rows_to_fit, token_budget
from zarrloader.loader.position import Position
from zarrloader.loader.ranks import RankChoice, Ranks
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.shaping import Shaping
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.split_view import SplitView, default_split
from zarrloader.sampling.balance import ClassTable
from zarrloader.sampling.by_length import ByLength
from zarrloader.sampling.keys import derive
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps
from zarrloader.sampling.token_steps import TokenCutter, TokenSteps
from zarrloader.store.schema import PADDING_ROW
from zarrloader.text import notice, one_of, optional_number, plural, whole_number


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


class Traversal:
    """A split, the kind of order that it is gone through in, this rank's share of it, and the position."""

    def __init__(self, manifest: CommittedManifest, request: LoaderRequest, shaping: Shaping) -> None:
        one_of(request.last, "last", ("keep", "drop", "pad"))
        if request.balance is not None and request.shuffle is False:
            raise UsageError("balance draws rows at random, so it cannot go with shuffle=False.")
        name = default_split(manifest) if request.split is None else request.split
        manifest.members(name)  # a damaged split is reported now, not in the first pass
        self._split = SplitView(manifest, name)
        self.batch_size = whole_number(request.batch_size, "batch_size", 1)
        self.last = request.last
        self.balance = request.balance
        if request.shuffle is None:
            self.shuffle = bool(request.balance) or not self._split.for_evaluation
        else:
            self.shuffle = bool(request.shuffle)
        self.rank_choice = RankChoice(request.rank, request.world_size)
        self._class_table: ClassTable | None = None
        self.shaping = shaping
        self.groups_by_length = bool(request.group_by_length)
        self._known_lengths: Array | None = None
        # The latest cutter, with all that it was made for.
        self._cutter: tuple[tuple[int, ...], TokenCutter] | None = None
        self.position = Position(self._split.version, optional_number(request.seed, "seed"))

        # Arguments that are wrong whatever happens later are refused now.
        if self.balance is not None:
            self._classes(self.balance)
        if shaping.max_tokens:
            self._lengths()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("_class_table", "_known_lengths", "_cutter"))

    @property
    def split(self) -> SplitView:
        """In the version that the position names, which a state loaded in another process may have changed."""
        if self._split.version != self.position.version:
            self._split = self._split.at_version(self.position.version)
            self._class_table = self._known_lengths = None
        return self._split

    @property
    def seed(self) -> int:
        seed = self.position.seed
        return self.split.order.seed if seed is None else seed

    @property
    def measures(self) -> bool:
        """Whether the rows of a batch depend on their lengths."""
        return self.groups_by_length or self.shaping.max_tokens is not None

    def ranks(self) -> Ranks:
        return self.rank_choice.resolve()

    def set_epoch(self, epoch: int) -> None:
        self.position.set_epoch(whole_number(epoch, "epoch"))

    def order(self, epoch: int) -> Epoch:
        order = self._ungrouped_order(epoch)
        if not self.groups_by_length:
            return order
        return ByLength(order, self._lengths(), derive(self.seed, epoch) if self.shuffle else "")

    def _lengths(self) -> Array:
        split = self.split
        if self._known_lengths is None:
            lengths = read_lengths(split, self.shaping)
            if self.shaping.max_tokens:
                require_rows_to_fit(split, lengths, self.shaping, token_budget(self.shaping, self.batch_size))
            self._known_lengths = lengths
        return self._known_lengths

    def _lengths_in_order(self, epoch: int) -> Array:
        order, lengths = self.order(epoch), self._lengths()
        return np.concatenate([lengths[order.window(number)] for number in range(order.windows)])

    def _token_cutter(self, world_size: int) -> TokenCutter:
        purpose = (self.position.version, self.seed, world_size, os.getpid())
        if self._cutter is None or self._cutter[0] != purpose:
            budget = token_budget(self.shaping, self.batch_size)
            self._cutter = (
                purpose,
                TokenCutter(self._lengths_in_order, self.shuffle, budget, world_size, self.last == "drop"),
            )
        return self._cutter[1]

    def _ungrouped_order(self, epoch: int) -> Epoch:
        if self.balance is not None:
            return self.split.balanced(self._classes(self.balance), epoch, self.seed)
        if self.shuffle:
            return self.split.shuffled(epoch, self.seed)
        return self.split.in_store_order()

    def _classes(self, field: str) -> ClassTable:
        split = self.split
        if self._class_table is None:
            self._class_table = split.class_table(field)
        return self._class_table

    def steps(self, start: int = 0, epoch: int | None = None) -> Steps:
        """This rank's part of a pass that begins ``start`` rows into an epoch, by default the one that is next."""
        rank, world_size, _ = self.ranks()
        split = self.split
        if self.shaping.max_tokens:
            epoch = self.position.upcoming.epoch if epoch is None else epoch
            cutter = self._token_cutter(world_size)
            return TokenSteps(
                split.rows, start, self.batch_size, rank, world_size, self.last, epoch=epoch, cutter=cutter
            )
        sliced = not self.shuffle and split.slices_store_order
        return Steps(split.rows, start, self.batch_size, rank, world_size, self.last, sliced)

    def current_steps(self) -> Steps:
        epoch, start = self.position.origin
        return self.steps(start, epoch)

    def upcoming_rows(self) -> Iterator[Array]:
        """The row numbers of each batch of the next pass. The position stays where it is."""
        epoch, start = self.position.upcoming
        steps = self.steps(start)
        _warn_of_empty_batches(steps, stacklevel=3)
        windows = steps.shares(self.order(epoch))
        rows = np.zeros(0, np.int64)
        for step in range(steps.count):
            size = steps.edge(step + 1) - steps.edge(step)
            while len(rows) < size:
                rows = np.concatenate([rows, next(windows)])
            batch, rows = rows[:size], rows[size:]
            if self.last == "pad" and not self.shaping.max_tokens:
                batch = np.pad(batch, (0, self.batch_size - size), constant_values=PADDING_ROW)
            yield batch

    def announce(self) -> None:
        """As a pass begins, say what is worth knowing about the ranks. What holds for every pass is said once."""
        _warn_of_empty_batches(self.current_steps(), stacklevel=5)
        rank, world_size, origin = self.ranks()
        if not self.position.claim_announcement():
            return
        split = self.split
        if origin and world_size > 1:
            notice(
                f"This is rank {rank} of {world_size} (from {origin}), so the loader gives its share of "
                f"{split.name!r}. To evaluate on a single rank, pass world_size=1."
            )
        lanes = split.order.lanes
        dealt_into_lanes = self.shuffle and not self.groups_by_length and split.blocks > split.order.window_blocks
        if dealt_into_lanes and lanes % world_size != 0:
            better = world_size * max(1, lanes // world_size)
            warnings.warn(
                f"{world_size} ranks do not divide the manifest's {plural(lanes, 'lane')}. The rows are right, but "
                f"each rank reads more than its share. Set lanes={better}: zarrloader split REPO --lanes {better}",
                ZarrloaderWarning,
                stacklevel=4,
            )
        if self.steps().count == 0:
            warnings.warn(
                f'{split.name!r} has fewer rows than one step takes, so last="drop" leaves no batch. '
                "Use a smaller batch_size.",
                ZarrloaderWarning,
                stacklevel=4,
            )
