"""Keras 3, on any backend."""

from __future__ import annotations

import threading
import warnings
from typing import Any

import keras

from zarrloader.adapters.protocol import Adapter, Batches, Keys, as_tuples
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.cursor import RESTARTS, START, STEPS, TRAINED


class KerasDataset(Adapter, keras.utils.PyDataset):
    """Gives the loader's next batch whichever index Keras asks for, so Keras's shuffling has no effect.

    Keras never says that it has dropped an iterator, as it does after peeking. But it reads
    ``num_batches`` for each new iterator, and calls an epoch hook around it. Both together mean a new
    pass; the hooks alone, as with ``steps_per_epoch``, mean that the pass goes on.

    Attributes
    ----------
    callback : keras.callbacks.Callback
        Give it to ``fit`` to follow ``initial_epoch``, and to make the state count trained batches.
    """

    def __init__(self, loader: Batches, x: Keys | None, y: Keys | None) -> None:
        super().__init__()
        distribution = keras.distribution.distribution()
        if getattr(distribution, "auto_shard_dataset", False) and getattr(distribution, "num_data_shards", 1) > 1:
            raise UsageError(
                "The loader shards itself, and Keras would shard it again and lose rows. "
                "Set auto_shard_dataset=False on the distribution."
            )
        self._loader, self._form = loader, as_tuples(loader._form, x, y)
        self._cursor = loader.sampler._cursor
        self._lock = threading.RLock()
        self._batches: Any = None
        self._left, self._peeked_at = 0, (0, 0)
        self._counted = self._hooked = self._begun = self._reset = self._peeking = False
        self.callback = _Callback(self)

    @property
    def num_batches(self) -> int:
        self._counted = True
        # Keras keeps the first answer for every epoch, so only a starting pass learns that it is shorter.
        if self._begun and (start := self._upcoming()[1]):
            return self._loader.sampler._steps(start).count
        return len(self)

    def _upcoming(self) -> tuple[int, int]:
        epoch, start = self._cursor.upcoming()
        if start and not self._loader.sampler._steps(start).count:  # Keras cannot run an empty epoch
            self._cursor.seek(epoch + 1, 0)
        return self._cursor.upcoming()

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._end_peek()
            self._hooked = self._begun = True

    def on_epoch_end(self) -> None:
        with self._lock:
            self._end_peek()
            self._hooked, self._begun, self._reset = True, False, True

    def _end_peek(self) -> None:
        if self._peeking and self._cursor.handed_all:  # a peek that saw a whole short epoch does not end it
            self._cursor.seek(*self._peeked_at)
        self._peeking = False

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            if not 0 <= index < len(self):
                raise IndexError(f"There is no batch {index}: an epoch has {len(self)}.")
            if not self._left or (self._counted and self._hooked):
                self._restart()
            self._counted = self._hooked = self._begun = False
            batch = next(self._batches)
            self._left -= 1
            if not self._left:
                next(self._batches, None)  # ends the pass
            return batch

    def _restart(self) -> None:
        wrapped = self._peeking and self._cursor.slots[STEPS] == 1  # a peek at two batches, where only one is left
        self._end_peek()
        if self._batches is not None:
            self._batches.close()
        # Keras peeks outside any epoch, or before the on_epoch_end with which every fit starts.
        self._peeking = wrapped or (self._counted and not (self._begun and self._reset))
        self._peeked_at = self._upcoming()
        self._cursor.slots[RESTARTS] = 0
        self._batches = self._loader._iterate(self._form)
        self._left = self._loader.sampler._steps(self._cursor.slots[START]).count
        if self.callback.active:
            self._cursor.slots[TRAINED] = 0

    def __iter__(self) -> Any:
        return self._loader._iterate(self._form)


class _Callback(keras.callbacks.Callback):
    def __init__(self, data: KerasDataset) -> None:
        super().__init__()
        self._data, self._cursor = data, data._cursor
        self.active = self._first = False
        self._begin = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.active = self._first = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        whole = self.params.get("steps") == len(self._data)  # else Keras's epochs are not the loader's
        if self._first and whole:
            current, position = self._data._upcoming()
            if position and epoch != current:
                warnings.warn(
                    f"The loaded state is in epoch {current}, but fit starts at epoch {epoch}, so its position "
                    f"is dropped. Pass initial_epoch={current} to resume.",
                    ZarrloaderWarning,
                    stacklevel=2,
                )
            if epoch != current:
                self._data.set_epoch(epoch)
        self._first = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        slots = self._cursor.slots
        slots[TRAINED] = min(slots[STEPS], max(0, slots[TRAINED]) + batch - self._begin + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self.active = False

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the batches that have been trained on."""
        return self._data.state_dict()
