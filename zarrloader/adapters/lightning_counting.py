"""Counts how many of a loader's batches Lightning has trained on, so that a checkpoint neither repeats nor skips any.

The loader has often handed over more than that, because Lightning, a ``DataLoader``'s workers or a user's wrapper may
all fetch ahead.
"""

from __future__ import annotations

from typing import Any

from zarrloader.adapters.lightning_checkpoint import SavedLoader, is_loader_state
from zarrloader.adapters.protocol import BatchSource
from zarrloader.adapters.wrappers import is_data_loader, source_of


def has_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def _holds_loader_state(state: Any) -> bool:
    return is_loader_state(state) or (isinstance(state, dict) and any(map(_holds_loader_state, state.values())))


class TrainedBatchCounter:
    """The count for one loader in one epoch.

    ``data`` is what Lightning iterates: the loader, or something around it.
    """

    def __init__(self, source: BatchSource, data: Any, has_length: bool) -> None:
        self.source = source
        self.data = data
        self.is_wrapped = source_of(data) is not source
        self._dataset = data.dataset if is_data_loader(data) else data
        self._has_workers = is_data_loader(data) and data.num_workers > 0
        #: Lightning fetches one batch ahead from data without a length.
        self._ahead = 0 if has_length else 1
        self._batches_in_step = (data.batch_size or 1) if is_data_loader(data) and not self.is_wrapped else 1
        #: Whether Lightning's steps are known to match the loader's batches. A wrapper may split, drop or hold back
        #: batches, and inside a worker that cannot be observed.
        self._matches_steps = not (self._has_workers and self.is_wrapped)
        self._origin = source.position.origin
        self._before_step = self._after_step = 0

    @property
    def reads_ahead(self) -> bool:
        return self._has_workers or self._ahead > 0

    @property
    def read_by_worker_at_once(self) -> int:
        """How many batches a ``DataLoader``'s worker reads as soon as Lightning makes an iterator."""
        return (self.data.prefetch_factor + self._ahead) * self._batches_in_step if self._has_workers else 0

    @property
    def has_users_state(self) -> bool:
        """Whether the state that Lightning takes from ``data`` comes from the user's code."""
        if not has_state(self.data):
            return False
        is_known = self.data.state_dict.__module__.startswith(("zarrloader.", "torchdata."))
        return not is_known or (self.is_wrapped and has_state(self._dataset))

    def count_step(self) -> None:
        """Count a step that is starting, and check that the loader has handed over as many batches as expected."""
        position = self.source.position
        if position.origin != self._origin:  # a CombinedLoader starts a short loader again within an epoch
            self._origin, self._after_step = position.origin, 0
        length = position.pass_length or 0
        self._before_step, self._after_step = self._after_step, min(self._after_step + self._batches_in_step, length)
        if not self._has_workers:
            expected = min(self._after_step + self._ahead, length)
            self._matches_steps &= position.pass_length is not None and position.used == expected
        elif not self.is_wrapped:
            position.confirm_trained(self._batches_in_step)  # for users who call state_dict themselves

    def saved(self, is_step_open: bool) -> SavedLoader:
        """The loader's entry for a checkpoint.

        With ``is_step_open``, the last step has not ended, so its batch comes again.
        """
        resumes_itself = self.is_wrapped and self.has_users_state
        # A wrapper whose state lacks ours skips batches by itself, so the loader must not skip them too.
        if self._matches_steps and (not resumes_itself or _holds_loader_state(self.data.state_dict())):
            trained = self._before_step if is_step_open else self._after_step
            return SavedLoader(self.source.state_dict(trained if self.source.position.origin == self._origin else 0))
        if not (self.is_wrapped or self.reads_ahead):  # the step takes its own batches, from dataloader_iter
            return SavedLoader(self.source.state_dict())
        return SavedLoader(self.source.state_dict(), "wrapper" if resumes_itself and not self._ahead else "nobody")
