"""Keeps a loader in step with a Lightning ``Trainer``. Lightning itself is not imported.

Lightning calls ``sampler.set_epoch`` before each epoch, and checkpoints any loader that has ``state_dict``.
It also counts batches by itself, and a resume is exact only if the loader agrees with that count.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from zarrloader.adapters.callers import caller, is_a
from zarrloader.adapters.protocol import BatchSource
from zarrloader.errors import StateError, UsageError, ZarrloaderWarning
from zarrloader.loader.position import Position
from zarrloader.loader.ranks import Ranks
from zarrloader.text import plural

#: In a state: by how many epochs Lightning's count is ahead of the loader's.
_LEAD = "lightning_lead"


def calling_loop() -> Any:
    """The Lightning loop that has made the present call, or None."""
    return caller("lightning._Loop", "pytorch_lightning._Loop")


def _calling_fit_loop() -> Any:
    loop = calling_loop()
    return loop if is_a(loop, "lightning._FitLoop", "pytorch_lightning._FitLoop") else None


def follow_strategy(source: BatchSource, trainer: Any) -> None:
    """Take the ranks that Lightning would give a sampler. Under tensor parallelism they are not the processes."""
    given = trainer.distributed_sampler_kwargs
    source.rank_choice.follow(Ranks(given["rank"], given["num_replicas"], "Lightning's strategy") if given else None)


def _trained_before_resume(loop: Any) -> int:
    """The batches that Lightning counts as done in the epoch that it is about to run. 0 if it begins a new one."""
    progress = loop.epoch_loop.batch_progress.current
    # Saved in the hook after an epoch's last batch, it goes straight to the next epoch.
    moves_on = progress.completed < progress.processed >= loop.trainer.num_training_batches
    return progress.processed if loop.restarting and not moves_on else 0


class LightningProgress:
    """A loader's controls. They correct for Lightning's count where its fit loop calls them, and only there."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self._lead = 0
        self._loaded: dict[str, Any] | None = None

    def set_epoch(self, epoch: int) -> None:
        loop = _calling_fit_loop()
        if loop is None:
            self._source.set_epoch(epoch)
            return
        self._load_passed_over_state(loop)
        loaded, self._loaded = self._loaded, None
        if not loop.trainer.global_step:
            self._lead = 0
        trained = _trained_before_resume(loop)
        is_finished = trained >= loop.trainer.num_training_batches
        own_epoch = epoch - self._lead
        if trained and loaded is not None:
            has_moved_on = is_finished and loaded["position"] == 0
            own_epoch = loaded["epoch"] - 1 if has_moved_on else loaded["epoch"]
            # Lightning may give a new number to the epoch that it goes on with, as where max_steps ended a run.
            self._lead = max(self._lead, epoch - own_epoch)
            if not has_moved_on and loop.trainer.num_training_batches == self._source.pass_length():
                self._warn_of_lost_batches(trained)
        self._source.set_epoch(own_epoch)

        start = self._source.position.origin.start
        if is_finished:
            # Only the epoch's hooks are left, but Lightning would train on any batch that it could still get.
            self._skip(self._source.pass_length(start))
        elif trained and loaded is None and not start:
            # Lightning loads no state into data that estimated_stepping_batches has set up early.
            self._skip(min(trained, self._source.pass_length()))

    def _load_passed_over_state(self, loop: Any) -> None:
        """At an epoch's end Lightning keeps the saved states to itself.

        The epoch alone does not place a mix. And on a later manifest version, a run could train on its test rows.
        """
        saved = getattr(loop, "_combined_loader_states_to_load", [])
        if self._source.spec.with_sources:
            self._load_own_mix(saved)
            return
        for number, state in enumerate(saved):
            # A state that does not fit is another loader's, or the run goes on with other data on purpose.
            with suppress(StateError, UsageError):
                self.load_state_dict(state)
                saved[number] = {}
                return

    def _load_own_mix(self, saved: list[dict[str, Any]]) -> None:
        names = self._source.state_dict()["sources"].keys()
        of_mixes = [state for state in saved if "mix" in state]
        # Beside other mixes, this one is told by the names of its sources.
        own = next((state for state in of_mixes if len(of_mixes) == 1 or state["sources"].keys() <= names), None)
        if own is not None:
            self.load_state_dict(own)
            saved[saved.index(own)] = {}

    def _warn_of_lost_batches(self, trained: int) -> None:
        expected = max(0, self._source.pass_length() - trained)
        lost = self._source.pass_length(self._source.position.origin.start) - expected
        if lost > 0:
            warnings.warn(
                f"Lightning goes on counting the saved run's batches, so it will leave out {plural(lost, 'step')} of "
                "this epoch. Resume with the same batch_size times world size, or from the end of an epoch.",
                ZarrloaderWarning,
                stacklevel=3,
            )

    def _skip(self, batches: int) -> None:
        self._source.load_state_dict(self._source.state_dict(consumed=batches))

    def state_dict(self, consumed: int | None) -> dict[str, Any]:
        loop = _calling_fit_loop()
        if loop is None:
            return self._source.state_dict(consumed)
        # After an exception in a step, Lightning will want that step's batch again.
        progress = loop.epoch_loop.batch_progress.current
        if progress.ready > progress.processed:
            consumed = max(0, self._source.position.used - 1)
        return self._source.state_dict(consumed) | ({_LEAD: self._lead} if self._lead else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)
        if _calling_fit_loop() is not None:
            self._lead = state.get(_LEAD, 0)
            self._loaded = state


@cache
def _connected_class(original: Any) -> type:
    class ConnectedDataLoader(original):
        """By itself, a ``DataLoader`` passes neither the epoch nor the state to an iterable dataset."""

        def __iter__(self) -> Iterator[Any]:
            # As a generator it starts no worker yet: Lightning makes its first iterator before it sets the epoch.
            for batch in super().__iter__():
                self.loader_position.confirm_trained(1)  # workers have fetched more
                yield batch

        def state_dict(self) -> dict[str, Any]:
            return self.dataset.state_dict()

        def load_state_dict(self, state: dict[str, Any]) -> None:
            if "position" in state:
                self.dataset.load_state_dict(state)
            else:  # a StatefulDataLoader saved it, before it was connected
                super().load_state_dict(state)

        def __reduce__(self) -> tuple[Any, ...]:
            """As the class that the user made, since pickle cannot find this one."""
            return object.__new__, (original,), vars(self)

    return ConnectedDataLoader


def connect(data_loader: Any, position: Position) -> None:
    """Make a ``DataLoader`` look to Lightning as its dataset does, unless it regroups batches or has its own state."""
    if not is_a(data_loader, "zarrloader.ConnectedDataLoader"):
        keeps_state = hasattr(data_loader, "state_dict")
        if keeps_state and not data_loader.state_dict.__module__.startswith("torchdata."):
            return
        if data_loader.batch_size not in (None, 1):
            return
        data_loader.__class__ = _connected_class(data_loader.__class__)
    data_loader.loader_position = position
    data_loader.sampler.set_epoch = data_loader.dataset.set_epoch
