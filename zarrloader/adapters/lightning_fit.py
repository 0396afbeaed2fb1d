"""Keeps the training loaders of one ``Trainer.fit`` in step with Lightning. This module does not import Lightning.

To place a loader is to move it to the position at which Lightning will train next. That has to happen before the loader
is read. Lightning makes its first iterator before it calls any hook that could see the data, and a ``DataLoader``'s
workers then read at once. But Lightning asks for the length first, so ``TorchDataset`` notifies the running fit
whenever it is measured, pickled or iterated.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from zarrloader.adapters import lightning_checkpoint as checkpoints
from zarrloader.adapters.lightning_checkpoint import FitProgress, SavedLoader
from zarrloader.adapters.lightning_counting import TrainedBatchCounter, has_state
from zarrloader.adapters.protocol import BatchSource
from zarrloader.adapters.states import from_fixed_keys
from zarrloader.adapters.wrappers import flattened, is_data_loader, sources_in
from zarrloader.errors import StateError, UsageError
from zarrloader.loader.position import EpochPosition
from zarrloader.text import plural

#: The fits that are running, by their callbacks. A hook may run a second Trainer, whose fit is then the last entry.
running_fits: dict[object, LightningFit] = {}


def training_fit() -> LightningFit | None:
    """The fit that is under way, unless it is validating."""
    fit = next(reversed(running_fits.values()), None)
    return fit if fit is not None and fit.trainer.training else None


class LightningFit:
    """Places the loaders when a fit begins or resumes, moves them on with each epoch, and saves their states."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._progress = FitProgress(0)
        self._saved: list[SavedLoader] = []
        self._is_resumed = False
        #: Whether the Trainer goes on from an earlier call of ``fit``. It then throws its first iterator away.
        self._is_later_fit = False
        #: Whether Lightning made its iterator before it read the checkpoint, as some strategies let it.
        self._data_came_first = False
        #: Whether Lightning set up the data too early to give them their states, as `estimated_stepping_batches` makes
        #: it do.
        self._misses_states = False
        #: The loaders that have been put in place, for the first epoch or a later one.
        self._placed: list[BatchSource] = []
        #: A loader that feeds the training from where ``sources_in`` cannot see it, such as a closure.
        self._hidden: BatchSource | None = None
        self._counters: list[TrainedBatchCounter] = []
        self._has_started = False
        self._first_epoch: int | None = None
        self._epochs_ended = 0
        self._steps_started = 0
        self._epoch_of_last_step = -1

    # What the callback reports

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoints.take_saved(checkpoint)
        if self._saved and -1 not in (self.trainer.max_steps, self.trainer.max_epochs):
            checkpoints.reopen_epoch(checkpoint, self.trainer.max_epochs)
        self._progress = checkpoints.progress_in(checkpoint, has_max_steps=self.trainer.max_steps != -1)
        self._is_resumed = self._progress != FitProgress(0)
        self._data_came_first = self._is_resumed and self.trainer.train_dataloader is not None
        self._placed = []

    def save(self, checkpoint: dict[str, Any]) -> None:
        if not self._counters:
            if self._saved and not self._has_started:
                checkpoints.put_saved(checkpoint, self._saved)
            return
        checkpoints.count_as_started(checkpoint, self._epoch_of_last_step)
        is_step_open = self._steps_started > checkpoints.steps_done(checkpoint)
        checkpoints.put_saved(checkpoint, [counter.saved(is_step_open) for counter in self._counters])
        # Lightning has taken states too, and would load them over ours.
        states = checkpoints.lightnings_states(checkpoint)
        for number, data in zip(range(len(states)), filter(has_state, self._data())):
            if any(counter.data is data and not counter.has_users_state for counter in self._counters):
                states[number] = {}

    def end_setup(self) -> None:
        self._misses_states = self.trainer.train_dataloader is not None

    def start(self) -> None:
        self._is_later_fit = self.trainer.current_epoch > 0 and self.trainer.ckpt_path is None
        self._make_counters()
        for number, counter in enumerate(self._counters):
            self._require_wrappers_state(counter)
            if self._is_later_fit:  # the first iterator may have fetched an epoch's only batch
                counter.source.position.jump(counter.source.position.origin)
            if not counter.reads_ahead:  # nothing is read yet, and a hook may have moved the loader
                self._place(counter.source, number, len(self._counters))
            elif self._is_resumed and counter.source not in self._placed:
                raise _read_too_early()
        self._has_started = True
        self._placed = [counter.source for counter in self._counters]
        self._first_epoch = min((source.position.origin.epoch for source in self._placed), default=None)
        if len(self._counters) == 1:
            self._require_room_for_the_rest(self._counters[0])

    def start_epoch(self) -> None:
        self._steps_started = 0
        self._place_all(again=self._epochs_ended > 0)

    def start_step(self, index: int) -> None:
        is_first = not (self._steps_started or self._epochs_ended)
        if is_first and self._is_resumed and any(source not in self._placed for source, _ in self._found()):
            raise _read_too_early()  # Lightning has reloaded the data, and called no hook since
        self._steps_started, self._epoch_of_last_step = index + 1, self.trainer.current_epoch
        for counter in self._counters:
            counter.count_step()

    def end_epoch(self) -> None:
        self._epochs_ended += 1

    def start_validation(self) -> None:
        """Do not warn of restarted validation loaders, since ``limit_val_batches`` cuts every pass short on purpose."""
        for source in sources_in(self.trainer.val_dataloaders) if self._counters else ():
            source.position.reset_restarts()

    # What a dataset reports and asks

    def place_new_loaders(self) -> None:
        """Place any training loader that has not been placed. A dataset calls this when it is measured or pickled."""
        if self._has_started or not self._data_came_first:
            self._place_all(again=False)

    def begin_pass(self, source: BatchSource, in_worker: bool) -> None:
        """A dataset calls this when it is iterated, which is the last chance to place its loader."""
        if in_worker:  # this object is a copy, so the Trainer's process would not learn of a change
            if self._is_resumed and not self._has_started and self._data() and source not in self._placed:
                raise _read_too_early()
            return
        is_hidden = not self._steps_started and source not in self._placed and self._may_hide_loader()
        if is_hidden:
            self._hidden = source
        self.place_new_loaders()
        if is_hidden and not self._epochs_ended:
            self._first_epoch = source.position.origin.epoch

    def trains_on(self, source: BatchSource) -> bool:
        return self._has_started and source in self._placed

    def wants_no_batch(self, source: BatchSource) -> bool:
        """Whether the loader must yield nothing, because only the hooks of a resumed epoch are left to run.

        Lightning would train on any batch that it could get, even then.
        """
        # The position tells when that epoch is over, because a persistent worker has an old copy of this object.
        start = source.position.origin.start
        return self._progress.has_only_hooks_left and start > 0 and source.pass_length(start) == 0

    # Finding the loaders

    def _data(self) -> list[Any]:
        """The iterables that Lightning trains on, once it has them."""
        return flattened(self.trainer.train_dataloader)

    def _found(self) -> list[tuple[BatchSource, Any]]:
        """Each of our loaders in the training data, with the iterable that Lightning sees around it."""
        found = [(source, data) for data in self._data() for source in sources_in(data)]
        return found or [(self._hidden, data) for data in self._data()[:1] if self._hidden is not None]

    def _may_hide_loader(self) -> bool:
        datasets = [data.dataset if is_data_loader(data) else data for data in self._data()]
        return len(datasets) == 1 and hasattr(datasets[0], "__iter__") and not sources_in(datasets[0])

    def _make_counters(self) -> None:
        has_length = self.trainer.num_training_batches != float("inf")
        self._counters = [TrainedBatchCounter(source, data, has_length) for source, data in self._found()]
        for counter in self._counters:
            self._require_epoch_to_outlast_worker(counter)

    # Placing the loaders

    def _place_all(self, again: bool) -> None:
        sources = [source for source, _ in self._found()]
        for number, source in enumerate(sources):
            if again or source not in self._placed:
                self._place(source, number, len(sources))
        has_changed, self._placed = again or sources != self._placed, sources
        if has_changed and self._has_started:
            self._make_counters()

    def _place(self, source: BatchSource, number: int, count: int) -> None:
        if self._epochs_ended:
            if source not in self._placed:  # it was made anew for this epoch
                self._keep_version(source)
            is_known = self._first_epoch is not None
            epoch = (self._first_epoch or 0) + self._epochs_ended if is_known else self.trainer.current_epoch
            self._go_to_start(source, epoch)
        elif count == len(self._saved):
            self._resume(source, self._saved[number])
        else:
            self._place_by_count(source)

    def _resume(self, source: BatchSource, saved: SavedLoader) -> None:
        """Load a loader's saved state, and then move it on if Lightning will not go on from exactly that position."""
        progress, state = self._progress, from_fixed_keys(saved.state)
        is_left_to_wrapper = progress.is_inside_epoch and saved.resumer == "wrapper"
        if is_left_to_wrapper and _has_loaded_state(source):
            return
        if progress.is_inside_epoch and saved.resumer == "nobody":
            raise StateError(
                "The checkpoint is from inside an epoch, where a wrapper around the loader hid how many of its batches "
                "were trained on. Resume from the end of an epoch. For later runs, pass loader.to_torch() itself and "
                "do the wrapper's work in a transform, or give the wrapper __len__, state_dict and load_state_dict."
            )
        try:
            source.load_state_dict(state)
        except (StateError, UsageError):
            # Between epochs, a run may go on with other data. A mix is the exception, since its state already allows
            # for other sources and weights.
            if progress.is_inside_epoch or ("mix" in state and source.spec.is_mix):
                raise
            self._place_by_count(source)
            return
        # A state at position 0 is from a pass that had ended. A loader that was started again is in a later epoch.
        epoch = max(-1, min(each.state["epoch"] - (each.state["position"] == 0) for each in self._saved))
        if progress.is_after_states:
            self._go_to_start(source, epoch + 1)
        elif is_left_to_wrapper:
            self._go_to_start(source, max(epoch, 0))
        elif progress.has_only_hooks_left:
            _go_to_end(source, max(epoch, 0))
        elif progress.steps and state["position"] == 0 and state["epoch"] > 0:
            _go_to_end(source, state["epoch"] - 1)

    def _place_by_count(self, source: BatchSource) -> None:
        """Place a loader that has no saved state, going only by Lightning's count of epochs and steps."""
        if _has_loaded_state(source):
            return
        self._keep_version(source)
        progress = self._progress if self._is_resumed else FitProgress(self.trainer.current_epoch)
        self._go_to_start(source, progress.epoch)
        if progress.has_only_hooks_left:
            _go_to_end(source, source.position.origin.epoch)
        elif progress.steps:
            source.load_state_dict(source.state_dict(consumed=min(progress.steps, source.pass_length())))

    def _keep_version(self, source: BatchSource) -> None:
        """Move a new loader to the checkpoint's manifest version.

        On a later one, the run could train on its own test rows.
        """
        for saved in self._saved:
            state = from_fixed_keys(saved.state)
            with suppress(StateError, UsageError):
                if _versions(state) != _versions(source.state_dict()):
                    source.load_state_dict(state)
                    return

    def _go_to_start(self, source: BatchSource, epoch: int) -> None:
        source.position.jump(EpochPosition(0 if self.trainer.overfit_batches else epoch, 0))

    # What is refused

    def _require_wrappers_state(self, counter: TrainedBatchCounter) -> None:
        if self._misses_states and self._progress.is_inside_epoch and counter.has_users_state:
            raise StateError(
                "Lightning does not load the state of your wrapper around the loader, because the training data was "
                "set up early, as trainer.estimated_stepping_batches does. Work that number out from len(dataset) and "
                "max_epochs, or resume from the end of an epoch."
            )

    def _require_epoch_to_outlast_worker(self, counter: TrainedBatchCounter) -> None:
        """Refuse an epoch so short that a worker reads all of it ahead, if Lightning is going to discard that iterator.

        The discarded iterator's worker keeps running, so the loader could not be moved back safely.
        """
        if counter.read_by_worker_at_once and (self._is_later_fit or self.trainer.reload_dataloaders_every_n_epochs):
            done = self._progress.steps if self._misses_states and self._progress.is_inside_epoch else 0
            if (left := counter.source.pass_length() - done) <= counter.read_by_worker_at_once:
                raise UsageError(
                    "Lightning makes two iterators for one epoch when it reloads the data or fits again. The first "
                    f"one's worker would use up this epoch's {plural(left, 'step')}, and the second would get the next "
                    "epoch. Use num_workers=0, since workers add no speed."
                )

    def _require_room_for_the_rest(self, counter: TrainedBatchCounter) -> None:
        """Refuse a resume after which the epoch has more steps left than Lightning's own count allows for."""
        source, steps = counter.source, self._progress.steps
        is_whole_epoch = self.trainer.num_training_batches == source.pass_length()  # not with limit_train_batches
        if counter.is_wrapped or not (self._progress.is_inside_epoch and is_whole_epoch):
            return
        lost = source.pass_length(source.position.origin.start) - max(0, source.pass_length() - steps)
        if lost > 0:
            raise StateError(
                f"Lightning goes on counting the saved run's batches, so it would leave out {plural(lost, 'step')} of "
                "this epoch. Resume with the same batch_size times world size, or from the end of an epoch."
            )


def _versions(state: dict[str, Any]) -> list[Any]:
    """The manifest version of a loader's state, or those of a mix's sources."""
    return list(map(_versions, state["sources"].values())) if "sources" in state else [state["manifest"]]


def _has_loaded_state(source: BatchSource) -> bool:
    """Whether a state has put the loader inside an epoch, and no pass has gone on from there yet."""
    return source.position.origin.start > 0 and source.position.pass_length is None


def _go_to_end(source: BatchSource, epoch: int) -> None:
    source.position.jump(EpochPosition(epoch, 0))
    source.position.jump(EpochPosition(epoch, source.state_dict(consumed=source.pass_length())["position"]))


def _read_too_early() -> StateError:
    return StateError(
        "Lightning began to read the training data before the loader could be put where the checkpoint left it. "
        "Use num_workers=0, since workers add no speed. A wrapper must keep loader.to_torch() in an attribute."
    )
