"""The traversal of one split: shuffled, in store order or drawn, and perhaps batched by length."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.lengths import read_lengths, require_rows_to_fit, token_budget
from zarrloader.loader.position import Defaults, Place, Position
from zarrloader.loader.ranks import RankChoice
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.shaping import Shaping
from zarrloader.loader.subset import Selection, whole_of
from zarrloader.loader.traversal import Traversal
from zarrloader.loader.weights import checked_weights, weight_table
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.split_view import SplitView, default_split
from zarrloader.sampling.balance import ClassTable
from zarrloader.sampling.by_length import ByLength
from zarrloader.sampling.keys import derive
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.steps import Steps
from zarrloader.sampling.token_steps import TokenCutter, TokenSteps
from zarrloader.sampling.weights import WeightTable
from zarrloader.text import optional_number, plural


def _asked_shuffle(request: LoaderRequest) -> bool | None:
    """None if the arguments leave it open."""
    if not isinstance(request.balance, str | None):
        raise UsageError(
            f"balance must be the name of one field, not {request.balance!r}. "
            "To balance combinations, store them with repo.add_fields."
        )
    drawn_by = [option for option in ("balance", "weights") if getattr(request, option) is not None]
    if len(drawn_by) > 1:
        raise UsageError("balance and weights both say how often a row is drawn. Give one of them.")
    if drawn_by and request.shuffle is not None and not request.shuffle:
        raise UsageError(f"With {drawn_by[0]}, rows are drawn at random, so it cannot go with shuffle=False.")
    if drawn_by:
        return True
    return None if request.shuffle is None else bool(request.shuffle)


class SplitTraversal(Traversal):
    def __init__(self, manifest: CommittedManifest, request: LoaderRequest, shaping: Shaping) -> None:
        super().__init__(request.batch_size, request.last, RankChoice(request.rank, request.world_size))
        name = default_split(manifest) if request.split is None else request.split
        whole = SplitView(manifest, name)
        manifest.members(name)  # a damaged split is reported now, not in the first pass
        self.title = repr(name)
        self._selection = Selection.of(request)
        self._split = self._selection.within(whole)
        # Those that `_split` was made under.
        self._defaults = Defaults.CURRENT
        self._asked_shuffle = _asked_shuffle(request)
        self._for_evaluation = whole.for_evaluation
        self.shuffle_was_given = request.shuffle is not None
        self.balance = request.balance
        self.weights = checked_weights(request.weights, self._split)
        self.shaping = shaping
        self.has_token_budget = shaping.max_tokens is not None
        self.groups_by_length = bool(request.group_by_length)
        self._class_table: ClassTable | None = None
        self._weight_table: WeightTable | None = None
        self._known_lengths: Array | None = None
        # The latest cutter, with all that it was made for.
        self._cutter: tuple[tuple[int, ...], TokenCutter] | None = None
        self.position = Position(self._split.version, optional_number(request.seed, "seed"))

        # Arguments that are wrong whatever happens later are refused now.
        if self.balance is not None:
            self._classes(self.balance)
        self.weight_table()
        if shaping.max_tokens:
            self._lengths()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("_class_table", "_weight_table", "_known_lengths", "_cutter"))

    def apart(self, batch_size: int, rank_choice: RankChoice) -> SplitTraversal:
        """The same orders, with a position of its own."""
        other = copy.copy(self)
        own = self.position
        other.position = Position(own.version, own.seed)
        other.position.restore(own.version, own.seed, Place(0, 0), own.defaults)
        other.batch_size, other.rank_choice = batch_size, rank_choice
        return other

    @property
    def split(self) -> SplitView:
        """The samples as the position has them, which a state that was loaded in another process may have changed."""
        version, defaults = self.position.version, self.position.defaults
        if (self._split.version, self._defaults) != (version, defaults):
            whole = whole_of(self._split)
            self._split = self.samples_of(whole if whole.version == version else whole.at_version(version), defaults)
            self._defaults = defaults
            self._class_table = self._weight_table = self._known_lengths = None
        return self._split

    @property
    def splits(self) -> list[SplitView]:
        return [self.split]

    def samples_of(self, whole: SplitView, defaults: Defaults) -> SplitView:
        """What this loader would select of a version of its split."""
        if whole is whole_of(self._split) and defaults is self._defaults:
            return self._split
        return self.selection_under(defaults).within(whole)

    def selection_under(self, defaults: Defaults) -> Selection:
        return self._selection if defaults is Defaults.CURRENT else self._selection.in_format_2()

    @property
    def selection(self) -> Selection:
        return self.selection_under(self.position.defaults)

    def shuffle_under(self, defaults: Defaults) -> bool:
        if self._asked_shuffle is not None:
            return self._asked_shuffle
        return not self._for_evaluation if defaults is Defaults.CURRENT else defaults is Defaults.FORMAT_2_SHUFFLED

    @property
    def shuffle(self) -> bool:
        return self.shuffle_under(self.position.defaults)

    @property
    def seed(self) -> int:
        seed = self.position.seed
        return self.split.order.seed if seed is None else seed

    @property
    def measures(self) -> bool:
        """Whether the rows of a batch depend on their lengths."""
        return self.groups_by_length or self.shaping.max_tokens is not None

    @property
    def order_key(self) -> Hashable:
        return self.position.seed, self.position.version, self.position.defaults

    def own_rows(self, epoch: int, steps: Steps) -> Iterator[Array]:
        return steps.shares(self.order(epoch))

    def order(self, epoch: int) -> Epoch:
        self.split.manifest.require_unseen_by_resumed_run(self.split.name)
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
        purpose = (self.position.version, self.position.defaults, self.seed, world_size, os.getpid())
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
        if table := self.weight_table():
            return self.split.planner.weighted(table, epoch, self.seed)
        if self.shuffle:
            return self.split.shuffled(epoch, self.seed)
        return self.split.in_store_order()

    def weight_table(self) -> WeightTable | None:
        split = self.split
        if self._weight_table is None and self.weights is not None:
            self._weight_table = weight_table(split, self.weights)
        return self._weight_table

    def _classes(self, field: str) -> ClassTable:
        split = self.split
        if self._class_table is None:
            self._class_table = split.class_table(field, self.position.defaults is not Defaults.CURRENT)
        return self._class_table

    def steps(self, start: int = 0, epoch: int | None = None) -> Steps:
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

    def _advice_on_ranks(self, world_size: int) -> str | None:
        split = self.split
        lanes = split.order.lanes
        dealt_into_lanes = self.shuffle and not self.groups_by_length and split.blocks > split.order.window_blocks
        if not dealt_into_lanes or lanes % world_size == 0:
            return None
        better = world_size * max(1, lanes // world_size)
        return (
            f"{world_size} ranks do not divide the manifest's {plural(lanes, 'lane')}. The rows are right, but "
            f"each rank reads more than its share. Set lanes={better}: zarrloader split REPO --lanes {better}"
        )
