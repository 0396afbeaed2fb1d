"""Where a loader stands, as a few integers that an adapter can move into shared memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from zarrloader.arrays import Array

# EPOCH and START say where the next or current pass begins. GENERATION counts their changes by hand.
# STEPS is the current pass's length (-1 before one begins), DONE its batches handed over, and
# TRAINED (unless -1) the smaller count that a framework has confirmed. ENDED: the pass ran out.
(EPOCH, START, GENERATION, STEPS, DONE, TRAINED, ENDED, RESTARTS, SEED, VERSION, TOLD) = range(11)


class Cursor:
    def __init__(self, seed: int, version: int) -> None:
        self.share(np.zeros(TOLD + 1, np.int64))
        self.slots[SEED], self.slots[VERSION] = seed, version
        self.seek(0, 0)

    def share(self, owner: Any) -> None:
        """Live in an array or a tensor from now on."""
        self.owner = owner
        self.values: Array = np.asarray(owner)
        self.slots = self.values.data  # a memoryview is several times cheaper to index, every batch

    def __getstate__(self) -> Any:
        return (self.owner,)

    def __setstate__(self, state: Any) -> None:
        self.share(*state)

    @property
    def handed_all(self) -> bool:
        return 0 <= self.slots[STEPS] <= self.slots[DONE]

    @property
    def epoch(self) -> int:
        """The epoch that the loader is in; the next one as soon as a pass has run out."""
        return self.slots[EPOCH] + self.slots[ENDED]

    def upcoming(self) -> tuple[int, int]:
        """The epoch and position at which a new pass would begin."""
        # Lightning and Keras count batches and never ask for the one after the last.
        return (self.slots[EPOCH] + 1, 0) if self.handed_all else (self.slots[EPOCH], self.slots[START])

    def seek(self, epoch: int, position: int) -> None:
        self.values[[EPOCH, START, STEPS, DONE, TRAINED, ENDED, RESTARTS]] = epoch, position, -1, 0, -1, 0, 0
        self.slots[GENERATION] += 1

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.slots[EPOCH] or self.handed_all:
            self.seek(epoch, 0)
        self.slots[RESTARTS] = 0

    def begin(self) -> None:
        """Start a pass: the next epoch after a finished one, else the current one again."""
        if self.handed_all:
            self.seek(*self.upcoming())
        self.slots[RESTARTS] += self.slots[DONE] > 0
        self.slots[DONE], self.slots[TRAINED] = 0, -1
