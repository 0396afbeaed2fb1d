"""Works out from the calls that Keras makes where its passes begin. This module does not import Keras.

Before training, Keras peeks at a batch or two to learn their shapes, and then drops its iterator without saying so. But
it asks for the number of batches for each new iterator, and it calls an epoch hook around each. Both signals together
mean a new pass. The hooks alone, as with ``steps_per_epoch``, mean that the pass goes on.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from zarrloader.adapters.protocol import BatchSource
from zarrloader.batches.spec import BatchSpec
from zarrloader.loader.position import EpochPosition


class _Hook(Enum):
    """The epoch hooks of a ``PyDataset``."""

    EPOCH_BEGIN = auto()
    EPOCH_END = auto()


class _Phase(Enum):
    """How far Keras has come in a fit."""

    #: Before the ``on_epoch_end`` with which every fit starts. Whatever Keras fetches now is a peek.
    BUILDING = auto()
    RUNNING = auto()


@dataclass
class _Signals:
    """What Keras has done since it last fetched a batch."""

    made_iterator: bool = False
    last_hook: _Hook | None = None


@dataclass
class _OpenPass:
    """The pass that Keras is fetching from, and how many batches it has left."""

    batches: Generator[Any, None, None]
    left: int
    #: While the pass is taken to be a peek, the position at which it began. Otherwise None.
    peeked_at: EpochPosition | None


class KerasPasses:
    """Gives Keras its next batch, and starts a new pass of the loader whenever Keras has started one."""

    def __init__(self, source: BatchSource, spec: BatchSpec) -> None:
        self._source = source
        self._spec = spec
        self._position = source.position
        self._phase = _Phase.BUILDING
        self._signals = _Signals()
        self._open: _OpenPass | None = None
        #: Whether a callback will confirm the batches that were trained on.
        self.training_is_confirmed = False

    def upcoming(self) -> EpochPosition:
        """Where the next pass begins.

        An epoch without batches left is skipped, because Keras cannot run an empty one.
        """
        epoch, start = self._position.upcoming
        if start and self._source.pass_length(start) == 0:
            self._position.jump(EpochPosition(epoch + 1, 0))
        return self._position.upcoming

    @property
    def is_peeking(self) -> bool:
        return self._open is not None and self._open.peeked_at is not None

    def count_batches(self) -> int:
        self._signals.made_iterator = True
        # Keras keeps its first answer for every epoch. So the shorter length of a resumed pass is given only as that
        # pass starts.
        if self._signals.last_hook is _Hook.EPOCH_BEGIN:
            return self._source.pass_length(self.upcoming().start)
        return self._source.pass_length()

    def epoch_begins(self) -> None:
        self._end_peek()
        self._signals.last_hook = _Hook.EPOCH_BEGIN

    def epoch_ends(self) -> None:
        self._end_peek()
        self._signals.last_hook = _Hook.EPOCH_END
        self._phase = _Phase.RUNNING

    def next_batch(self) -> Any:
        current = self._open
        dropped = self._signals.made_iterator and self._signals.last_hook is not None
        if current is None or current.left == 0 or dropped:
            current = self._open_pass()
        self._signals = _Signals()
        try:
            batch = next(current.batches)
        except BaseException:
            # The pass is over. Asked again, it would raise StopIteration, which Keras takes for the epoch's end.
            self._open = None
            raise
        current.left -= 1
        if current.left == 0:
            next(current.batches, None)  # ends the pass, which Keras would never ask for
        return batch

    def _open_pass(self) -> _OpenPass:
        is_peek = self._starts_a_peek()
        self._end_peek()
        if self._open is not None:
            self._open.batches.close()
        place = self.upcoming()
        self._position.reset_restarts()
        batches = self._source.iterate(self._spec)
        self._open = _OpenPass(batches, self._source.pass_length(place.start), place if is_peek else None)
        if self.training_is_confirmed:
            self._position.await_training()
        return self._open

    def _starts_a_peek(self) -> bool:
        if self.is_peeking and self._position.pass_length == 1:
            return True  # a peek at two batches, where only one was left
        inside_epoch = self._phase is _Phase.RUNNING and self._signals.last_hook is _Hook.EPOCH_BEGIN
        return self._signals.made_iterator and not inside_epoch

    def _end_peek(self) -> None:
        if self._open is None or self._open.peeked_at is None:
            return
        if self._position.handed_all:  # a peek that saw a whole short epoch does not end it
            self._position.jump(self._open.peeked_at)
        self._open.peeked_at = None
