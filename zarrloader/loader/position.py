"""Where a loader stands, and every way in which that can change."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import StateError
from zarrloader.order.steps import Steps

# A position is one array of integers, so that it can live in memory that DataLoader workers share.
_EPOCH = 0  # with _START: where the current pass began, or where the next one begins
_START = 1
_JUMPS = 2  # how often those two were set; a pass that began before the last jump no longer counts
_STEPS = 3  # the length of the current pass
_HANDED = 4  # its batches that were handed over
_TRAINED = 5  # those that a framework has confirmed, where one does
_ENDED = 6  # 1 once the consumer has asked for the batch after the last
_RESTARTS = 7  # passes from this place that were cut short
_ANNOUNCED = 8
_STATES = 9  # how many states have been loaded. The latest follows the cells, as text
_CELLS = 10

_UNSET = -1


class EpochPosition(NamedTuple):
    epoch: int
    #: How many rows of the epoch come before it, over all ranks.
    start: int


class LoaderPosition:
    """The only code that changes where a loader stands.

    A pass goes through ``request_pass``, ``start_pass``, ``hand_over`` for each batch, and ``end_pass``.
    It may be dropped after any of them: the next pass then repeats it, unless every batch was handed over.
    """

    def __init__(self, state_bytes: int = 0) -> None:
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
        """The array or tensor that the position lives in. Only for telling what kind of memory that is."""
        return self._memory

    def move_to(self, memory: Any) -> None:
        """Live in ``memory`` from now on: an int64 array or tensor as long as the present one."""
        np.asarray(memory)[:] = self._cells
        self._live_in(memory)

    # What it says

    @property
    def states_loaded(self) -> int:
        return self._cells[_STATES]

    @property
    def loaded_state(self) -> bytes:
        """The latest, in whichever of the processes that share the position it was loaded."""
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
        """The batches of the current pass that a framework has confirmed, or else those that were handed over."""
        cells = self._cells
        return cells[_HANDED] if cells[_TRAINED] == _UNSET else cells[_TRAINED]

    def checkpoint(self, steps: Steps, consumed: int | None = None) -> EpochPosition:
        """Where to resume after ``consumed`` of the current pass's ``steps``: by default, all that were used."""
        cells = self._cells
        if consumed is None:
            consumed = self.used
        if cells[_ENDED] and consumed >= cells[_STEPS]:
            return EpochPosition(self.origin.epoch + 1, 0)
        if consumed == 0:
            return self.origin
        return EpochPosition(self.origin.epoch, steps.position(consumed))

    # Jumps

    def jump(self, place: EpochPosition) -> None:
        """Make the next pass begin at ``place``, and disown any that is under way."""
        cells = self._cells
        cells[_EPOCH], cells[_START] = place
        cells[_STEPS] = _UNSET
        cells[_HANDED] = 0
        cells[_TRAINED] = _UNSET
        cells[_ENDED] = 0
        cells[_RESTARTS] = 0
        cells[_JUMPS] += 1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming an unfinished current one keeps the place, as a resume needs."""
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
        """An iterator was made: for the next epoch after a finished pass, else for the same place again."""
        cells = self._cells
        if self.handed_all:
            self.jump(self.upcoming)
        if cells[_HANDED] > 0:
            cells[_RESTARTS] += 1
        cells[_HANDED] = 0
        cells[_TRAINED] = _UNSET

    def start_pass(self, length: int) -> int:
        """The first batch was asked for. Returns the ticket with which the pass reports its progress."""
        self._cells[_STEPS] = length
        return self._cells[_JUMPS]

    def hand_over(self, ticket: int, handed: int) -> None:
        """Call it before the consumer gets the batch, or a checkpoint would repeat that batch."""
        if self._cells[_JUMPS] == ticket:
            self._cells[_HANDED] = handed

    def end_pass(self, ticket: int) -> None:
        if self._cells[_JUMPS] == ticket:
            self._cells[_ENDED] = 1

    # What frameworks add

    def end_if_handed_all(self) -> None:
        """For a consumer that will not come back after the last batch."""
        self._cells[_ENDED] = int(self.handed_all)

    def reset_restarts(self) -> None:
        """The restarts so far were meant, so they are no reason for a warning."""
        self._cells[_RESTARTS] = 0

    def await_training(self) -> None:
        """For the rest of this pass, a checkpoint counts only what ``confirm_trained`` reports."""
        self._cells[_TRAINED] = 0

    def confirm_trained(self, batches: int) -> None:
        cells = self._cells
        so_far = 0 if cells[_TRAINED] == _UNSET else cells[_TRAINED]
        cells[_TRAINED] = min(cells[_STEPS], so_far + batches)

    def claim_announcement(self) -> bool:
        """True only the first time, in whichever of the processes that share the position."""
        first = not self._cells[_ANNOUNCED]
        self._cells[_ANNOUNCED] = 1
        return first
