"""The chunk-aware sampler: which rows make each batch of each rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import StateError, UsageError, ZarrloaderWarning
from zarrloader.loader import ranks
from zarrloader.loader.cursor import DONE, ENDED, EPOCH, SEED, START, STEPS, TOLD, TRAINED, VERSION, Cursor
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.manifest import Manifest
from zarrloader.sampling import balance
from zarrloader.sampling.keys import derive
from zarrloader.sampling.order import EachBlockOnce, Epoch, Spread, StoreOrder
from zarrloader.sampling.steps import Last, Steps
from zarrloader.text import EVALUATION_NAMES, notice, one_of, whole_number

STATE_FORMAT = 1


class Sampler:
    """Yields the row numbers of each batch of a loader's next pass, without reading data.

    Iterating it does not move the loader; ``set_epoch`` moves both.
    """

    def __init__(
        self,
        manifest: Manifest,
        split: str,
        batch_size: int,
        shuffle: bool | None,
        seed: int | None,
        last: Last,
        balanced: str | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        one_of(last, "last", ("keep", "drop", "pad"))
        if balanced is not None and shuffle is False:
            raise UsageError("balance draws rows at random, so it cannot go with shuffle=False.")
        manifest._members(split)
        self._current, self._split, self._last, self._balanced = manifest, split, last, balanced
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._shuffle = bool(balanced or split.lower() not in EVALUATION_NAMES if shuffle is None else shuffle)
        self._rank = None if rank is None else whole_number(rank, "rank")
        self._world_size = None if world_size is None else whole_number(world_size, "world_size", 1)
        self._found: ranks.Ranks | None = None
        self._cursor = Cursor(-1 if seed is None else whole_number(seed, "seed"), manifest.version)
        self._table: balance.ClassTable | None = None
        if rank is not None and world_size is not None:
            self._ranks()
        if balanced is not None:
            self._class_table()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker is in no process group, so it inherits what this process sees.
        return self.__dict__ | {"_found": self._found or ranks.detect(), "_table": None}

    @property
    def _manifest(self) -> Manifest:
        if self._current.version != self._cursor.slots[VERSION]:  # a loaded state, perhaps in another process
            self._current, self._table = self._at_version(self._cursor.slots[VERSION]), None
        return self._current

    def _at_version(self, version: int) -> Manifest:
        current = self._current
        return Manifest(current._store, current._versions.resolve(f"{current.name}@{version}"), current._pinned)

    @property
    def _seed(self) -> int:
        seed = self._cursor.slots[SEED]
        return self._manifest._document.order.seed if seed < 0 else seed

    def _class_table(self) -> balance.ClassTable:
        manifest = self._manifest
        if self._table is None:
            labels = read_labels(manifest._store, self._balanced or "")
            members, block_rows = manifest._members(self._split), manifest._document.order.block_rows
            # Numbered among those present, so that classes that an append adds change nothing.
            numbers = (np.cumsum(labels.sizes(members) > 0) - 1).astype(labels.codes.dtype)
            codes = numbers[labels.codes[: members.end]]
            self._table = balance.ClassTable(members, block_rows, codes, len(labels))
        return self._table

    def _plan(self, epoch: int) -> Epoch:
        manifest, order = self._manifest, self._manifest._document.order
        if self._balanced is not None:
            seed = derive(balance.ALGORITHM, self._seed, self._split, epoch)
            return Spread(balance.BalancedVisits(self._class_table(), seed), seed, order.window_blocks, order.lanes)
        if self._shuffle:
            return manifest._epoch(self._split, epoch, self._seed)
        # Store order gains nothing from a large window.
        visits = EachBlockOnce(manifest._members(self._split), order.block_rows)
        return StoreOrder(visits, max(1, order.window_blocks // 4))

    def _ranks(self) -> ranks.Ranks:
        return ranks.resolve(self._rank, self._world_size, self._found)

    def _steps(self, start: int) -> Steps:
        rank, world_size, _ = self._ranks()
        return Steps(self._manifest.splits[self._split], start, self._batch_size, rank, world_size, self._last)

    def _announce(self) -> None:
        """Say, once, what is worth knowing about the ranks."""
        rank, world_size, origin = self._ranks()
        if self._cursor.slots[TOLD]:
            return
        self._cursor.slots[TOLD] = 1
        if origin and world_size > 1:
            notice(
                f"This is rank {rank} of {world_size} (from {origin}), so the loader gives its share of "
                f"{self._split!r}. To evaluate on a single rank, pass world_size=1."
            )
        order, members = self._manifest._document.order, self._manifest._members(self._split)
        blocks = np.count_nonzero(members.block_counts(order.block_rows))
        if self._shuffle and blocks > order.window_blocks and order.lanes % world_size:
            lanes = world_size * max(1, order.lanes // world_size)
            warnings.warn(
                f"{world_size} ranks do not divide the manifest's {order.lanes} lanes. The rows are right, but "
                f"each rank reads more than its share. Set lanes={lanes}: zarrloader split REPO --lanes {lanes}",
                ZarrloaderWarning,
                stacklevel=4,
            )
        if not len(self):
            warnings.warn(
                f'{self._split!r} has fewer rows than one step takes, so last="drop" leaves no batch. '
                "Use a smaller batch_size.",
                ZarrloaderWarning,
                stacklevel=4,
            )

    def __len__(self) -> int:
        return self._steps(0).count

    def __iter__(self) -> Iterator[Array]:
        epoch, start = self._cursor.upcoming()
        steps = self._steps(start)
        shares, rows = steps.shares(self._plan(epoch)), np.zeros(0, np.int64)
        for step in range(steps.count):
            size = steps.edge(step + 1) - steps.edge(step)
            while len(rows) < size:
                rows = np.concatenate([rows, next(shares)])
            batch, rows = rows[:size], rows[size:]
            yield (
                np.append(batch, [-1] * (self._batch_size - size)).astype(np.int64) if self._last == "pad" else batch
            )

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current epoch keeps the position."""
        self._cursor.set_epoch(whole_number(epoch, "epoch"))

    def _identity(self, manifest: Manifest) -> str:
        """Equal for two manifests when they give this split the same rows in the same order."""
        document = manifest._document
        order = document.order.plain() | {"seed": 0}
        return derive(document.splits[self._split].sha256, self._split, *order.values())

    def _state(self, consumed: int | None) -> dict[str, Any]:
        slots, document = self._cursor.slots, self._manifest._document
        steps = self._steps(slots[START])
        if consumed is None:
            consumed = slots[DONE] if slots[TRAINED] < 0 else slots[TRAINED]
        elif whole_number(consumed, "consumed") > steps.count:
            raise UsageError(f"consumed is {consumed}, but this pass has {steps.count} batches. Count per pass.")
        over = slots[ENDED] and consumed >= slots[STEPS]
        return {
            "format": STATE_FORMAT,
            "data": document.data.id,
            "manifest": document.ref,
            "split": self._split[:40],
            "order": self._identity(self._manifest),
            "shuffle": self._shuffle,
            "balance": None if self._balanced is None else f"{balance.ALGORITHM}:{self._balanced[:40]}",
            "seed": self._seed,
            "epoch": slots[EPOCH] + bool(over),
            "position": 0 if over else steps.position(consumed) if consumed else steps.start,
        }

    def _load(self, state: dict[str, Any]) -> None:
        ours, manifest = self._state(None), self._manifest
        if isinstance(state, dict) and state.get("format", STATE_FORMAT) != STATE_FORMAT:
            raise StateError(f"The state has format {state['format']}; this release reads 1. Upgrade zarrloader.")
        if not isinstance(state, dict) or ours.keys() - state.keys():
            raise StateError("This is not a loader's state. Pass what loader.state_dict() returned.")
        if state["data"] not in [snapshot.id for snapshot in manifest._store.catalogue.history]:
            raise StateError(
                f"The state was saved on other data (id {state['data']}) than {manifest._store.storage.url} "
                f"holds (id {manifest._store.id}). Open the repository that it was saved from."
            )
        for key in ("split", "shuffle", "balance"):
            if state[key] != ours[key]:
                raise StateError(
                    f"The state was saved with {key}={state[key]!r}, and this loader has {key}={ours[key]!r}. "
                    "Make the loader as it was then."
                )
        name, _, version = str(state["manifest"]).partition("@")
        other_version = name == manifest.name and version.isdigit() and int(version) != manifest.version
        if other_version and not manifest._pinned and int(version) in manifest._versions.list(name)[name]:
            saved = self._at_version(int(version))
            if self._split in saved.splits and self._identity(saved) == state["order"]:
                notice(f"Resuming on {state['manifest']}, where the state was saved, not on {ours['manifest']}.")
                manifest = saved
        if self._identity(manifest) != state["order"]:
            raise StateError(
                f"The state was saved on {state['manifest']}, where {self._split!r} had other rows or another "
                f"order than in {ours['manifest']} here. Make the loader with manifest={state['manifest']!r}."
            )
        numbers = [state[key] for key in ("seed", "epoch", "position")]
        if not all(type(n) is int and 0 <= n < 2**63 for n in numbers) or numbers[2] > manifest.splits[self._split]:
            raise StateError(f"The state's seed, epoch or position is out of range: {numbers}. It is damaged.")
        self._cursor.slots[VERSION], self._cursor.slots[SEED] = manifest.version, state["seed"]
        self._cursor.seek(state["epoch"], state["position"])
