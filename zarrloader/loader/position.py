"""Where a loader stands in its epochs, and every way in which that can change."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import StateError, UsageError
from zarrloader.order.steps import Steps

# A position is one array of integers, so that it can live in memory that DataLoader workers share.
_EPOCH = 0  # with _START: where the current pass began, or where the next one begins
_START = 1
_JUMPS = 2  # how often those two were set; a pass that began before the last jump is ignored
_STEPS = 3  # the length of the current pass
_HANDED = 4  # how many of its batches were handed to the consumer
_TRAINED = 5  # how many of them a framework has confirmed as trained on, or _UNSET
_ENDED = 6  # 1 once the consumer has asked for the batch after the last
_RESTARTS = 7  # how many passes from this place were cut short
_ANNOUNCED = 8  # 1 once the messages for the first pass have been given
_WORKER = 9  # the process id of the DataLoader's worker that runs the current pass, or 0
_STATES = 10  # how many states have been loaded; the text of the latest follows these cells
_CELLS = 11

_UNSET = -1


class EpochPosition(NamedTuple):
    """An epoch, and a position within it. Variables of this type are called ``place``."""

    epoch: int
    #: How many samples of the epoch come before this position, counted over all ranks.
    start: int


class LoaderPosition:
    """Tracks a loader's progress. No other code changes where a loader stands.

    A pass calls ``request_pass``, then ``start_pass``, then ``hand_over`` for each batch, and last ``end_pass``. The
    consumer may drop the pass after any of them. The next pass then starts from the same place again, unless every
    batch was handed over.
    """

    def __init__(self, state_bytes: int = 0) -> None:
        """``state_bytes`` is the room that is kept for the text of a loaded state."""
        self._live_in(np.zeros(_CELLS + state_bytes // 8, np.int64))
        self.jump(EpochPosition(0, 0))

    def _live_in(self, memory: Any) -> None:
        self._memory = memory
        self._cells = np.asarray(memory).data  # a memoryview is several times cheaper to index than an array

    def __getstate__(self) -> tuple[Any]:
        return (self._memory,)

    def __setstate__(self, state: tuple[Any]) -> None:
        self._live_in(*state)

    @property
    def memory(self) -> Any:
        """The array or tensor that holds the position. Adapters look at it only to see whether it is shared memory."""
        return self._memory

    def move_to(self, memory: Any) -> None:
        """Keep the position in ``memory`` from now on, which is an int64 array or tensor as long as the present one."""
        np.asarray(memory)[:] = self._cells
        self._live_in(memory)

    # Reading the position

    @property
    def states_loaded(self) -> int:
        return self._cells[_STATES]

    @property
    def loaded_state(self) -> bytes:
        """The text of the latest state that any of the processes which share the position has loaded."""
        return np.asarray(self._memory)[_CELLS:].tobytes().rstrip(b"\0")

    @property
    def origin(self) -> EpochPosition:
        """Where the current pass began."""
        return EpochPosition(self._cells[_EPOCH], self._cells[_START])

    @property
    def epoch(self) -> int:
        """The epoch that the loader is in; the next one as soon as a pass has ended."""
        return self.origin.epoch + 1 if self._cells[_ENDED] else self.origin.epoch

    @property
    def pass_length(self) -> int | None:
        return None if self._cells[_STEPS] == _UNSET else self._cells[_STEPS]

    @property
    def handed_all(self) -> bool:
        length = self.pass_length
        return length is not None and self._cells[_HANDED] >= length

    @property
    def restarts(self) -> int:
        return self._cells[_RESTARTS]

    @property
    def upcoming(self) -> EpochPosition:
        """Where a new pass would begin."""
        # Not `epoch`, because Lightning and Keras count batches and never ask for the one after the last.
        return EpochPosition(self.origin.epoch + 1, 0) if self.handed_all else self.origin

    @property
    def used(self) -> int:
        """How many batches of the current pass a framework has confirmed, or else how many were handed over."""
        cells = self._cells
        return cells[_HANDED] if cells[_TRAINED] == _UNSET else cells[_TRAINED]

    def checkpoint(self, steps: Steps, consumed: int | None = None) -> EpochPosition:
        """Where to resume after ``consumed`` of the current pass's steps. By default, ``used`` steps are consumed."""
        cells = self._cells
        if consumed is None:
            consumed = self.used
        if cells[_ENDED] and consumed >= cells[_STEPS]:
            return EpochPosition(self.origin.epoch + 1, 0)
        if consumed == 0:
            return self.origin
        return EpochPosition(self.origin.epoch, steps.position(consumed))

    def require_no_worker_ahead(self) -> None:
        """Raise if ``used`` counts batches that another process has fetched, and that may still wait in its queue."""
        cells = self._cells
        is_uncertain = cells[_HANDED] and cells[_TRAINED] == _UNSET and not cells[_ENDED]
        if is_uncertain and cells[_WORKER] not in (0, os.getpid()):
            raise UsageError(
                "The DataLoader's worker has fetched ahead, so the state would skip batches that were not trained on. "
                "Call state_dict(consumed=n) with this pass's steps so far, or use torchdata's StatefulDataLoader, or "
                "num_workers=0."
            )

    # Jumps

    def jump(self, place: EpochPosition) -> None:
        """Make the next pass begin at ``place``. A pass that is under way no longer moves the position."""
        cells = self._cells
        cells[_EPOCH], cells[_START] = place
        cells[_STEPS] = _UNSET
        cells[_HANDED] = 0
        cells[_TRAINED] = _UNSET
        cells[_ENDED] = 0
        cells[_RESTARTS] = 0
        cells[_JUMPS] += 1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Naming the unfinished current epoch keeps the position, as a resumed run needs.
        """
        if epoch != self.origin.epoch or self.handed_all:
            self.jump(EpochPosition(epoch, 0))
        self.reset_restarts()

    def load(self, state: bytes, place: EpochPosition) -> None:
        """Go to the place of a state, and keep its text for the other processes that share the position."""
        room = np.asarray(self._memory)[_CELLS:].view(np.uint8)
        if len(state) > len(room):
            raise StateError(f"The state has {len(state):,} bytes, far more than any of this loader. It is damaged.")
        room[:] = np.frombuffer(state.ljust(len(room), b"\0"), np.uint8)
        self._cells[_STATES] += 1
        self.jump(place)

    # A pass

    def request_pass(self) -> None:
        """Report that an iterator was made.

        It begins the next epoch after a finished pass, and else the same place again.
        """
        cells = self._cells
        if self.handed_all:
            self.jump(self.upcoming)
        if cells[_HANDED] > 0:
            cells[_RESTARTS] += 1
        cells[_HANDED] = cells[_WORKER] = 0
        cells[_TRAINED] = _UNSET

    def start_pass(self, length: int) -> int:
        """Report that the first batch was asked for.

        Returns a ticket, which tells this pass from those before a jump.
        """
        self._cells[_STEPS] = length
        return self._cells[_JUMPS]

    def hand_over(self, ticket: int, handed: int) -> None:
        """Report a batch. Call this before the consumer gets it, or a checkpoint would repeat that batch."""
        if self._cells[_JUMPS] == ticket:
            self._cells[_HANDED] = handed

    def end_pass(self, ticket: int) -> None:
        if self._cells[_JUMPS] == ticket:
            self._cells[_ENDED] = 1

    # What frameworks add

    def run_in_worker(self) -> None:
        """Report that this process is a ``DataLoader``'s worker, and runs the pass that was just requested."""
        self._cells[_WORKER] = os.getpid()

    def end_if_handed_all(self) -> None:
        """End the pass for a consumer that will not ask again after the last batch."""
        self._cells[_ENDED] = int(self.handed_all)

    def reset_restarts(self) -> None:
        """Forget the restarts so far. A framework made them on purpose, so they should not lead to a warning."""
        self._cells[_RESTARTS] = 0

    def await_training(self) -> None:
        """For the rest of this pass, a checkpoint counts only what ``confirm_trained`` reports."""
        self._cells[_TRAINED] = 0

    def confirm_trained(self, batches: int) -> None:
        cells = self._cells
        so_far = 0 if cells[_TRAINED] == _UNSET else cells[_TRAINED]
        cells[_TRAINED] = min(cells[_STEPS], so_far + batches)

    def claim_announcement(self) -> bool:
        """Return True on the first call only, counted over all the processes that share the position."""
        first = not self._cells[_ANNOUNCED]
        self._cells[_ANNOUNCED] = 1
        return first
