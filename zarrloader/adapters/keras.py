"""The adapter behind ``Loader.to_keras``, for Keras 3 on any backend."""

from __future__ import annotations

import threading
from typing import Any

import keras
import numpy as np

from zarrloader.adapters.conversion import Keys, as_tuples, leaves, map_leaves, with_more_padding
from zarrloader.adapters.data_parallel import follow_distribution
from zarrloader.adapters.keras_passes import KerasPasses
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.errors import UsageError


class KerasDataset(Adapter, keras.utils.PyDataset):
    """Gives the loader's next batch whichever index Keras asks for, so Keras's shuffling has no effect.

    Attributes
    ----------
    callback : keras.callbacks.Callback
        Give it to ``fit`` to follow ``initial_epoch``, and to make the state count trained batches.
    """

    def __init__(self, source: BatchSource, x: Keys | None, y: Keys | None) -> None:
        super().__init__()
        if source.spec.varies and source.spec.shaping.ragged == "list" and not source.spec.is_transformed:
            raise UsageError('Keras would take the lists of ragged="list" for several inputs. Use "pad" or "flat".')
        self._source = source
        self._spec = as_tuples(source.spec, x, y)
        self._follow_distribution()
        self._passes = KerasPasses(source, self._spec)
        self._first_peeked: Any = None
        self._lock = threading.RLock()  # some backends fetch on a thread of their own
        self.callback = _Callback(source, self._passes)

    def _follow_distribution(self) -> None:
        follow_distribution(self._source, self._spec, keras.distribution.distribution())

    @property
    def num_batches(self) -> int:
        self._follow_distribution()  # it may have been set after this dataset was made
        return self._passes.count_batches()

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._passes.epoch_begins()

    def on_epoch_end(self) -> None:
        with self._lock:
            self._passes.epoch_ends()

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            if not 0 <= index < len(self):
                raise IndexError(f"There is no batch {index}: an epoch has {len(self)}.")
            batch = self._passes.next_batch()
            if not (self._passes.is_peeking and keras.backend.backend() == "tensorflow"):
                return batch
            first, self._first_peeked = self._first_peeked, batch if index == 0 else None
            return self._padded_to_differ(first, batch) if index == 1 and first is not None else batch

    def _padded_to_differ(self, first: Any, second: Any) -> Any:
        """Pad the second batch that Keras peeks at, so that it differs from the first along every axis that can vary.

        On TensorFlow, Keras takes the size of an axis to be fixed if those two batches agree on it.
        """
        more_padded = with_more_padding(self._spec)
        if more_padded is None:
            return second
        others = zip(*map(leaves, (first, self._source.example(self._spec), self._source.example(more_padded))))

        def padded(value: Any) -> Any:
            earlier, usual, longer = (np.array(np.shape(each)) for each in next(others))
            more = (usual != longer) & (earlier == np.shape(value))
            return np.pad(value, [(0, int(each)) for each in more]) if more.any() else value

        return map_leaves(padded, second)

    def __iter__(self) -> Any:
        return self._source.iterate(self._spec)


class _Callback(keras.callbacks.Callback):
    """Tells the loader at which epoch ``fit`` starts, and how many batches have been trained on."""

    def __init__(self, source: BatchSource, passes: KerasPasses) -> None:
        super().__init__()
        self._source = source
        self._passes = passes
        self._before_first_epoch = False
        self._first_batch_of_step = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._passes.training_is_confirmed = True
        self._before_first_epoch = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        same_epochs = self.params.get("steps") == self._source.pass_length()  # not so with steps_per_epoch
        if self._before_first_epoch and same_epochs:
            self._follow_initial_epoch(epoch)
        self._before_first_epoch = False

    def _follow_initial_epoch(self, epoch: int) -> None:
        place = self._passes.upcoming()
        if epoch == place.epoch:
            return
        if place.start:
            raise UsageError(
                f"The loaded state is in epoch {place.epoch}, but fit starts at epoch {epoch}. Pass "
                f"initial_epoch={place.epoch} to resume, or call set_epoch({epoch}) first to drop the position."
            )
        self._source.set_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch_of_step = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, one pair of hooks spans several batches.
        self._source.position.confirm_trained(batch - self._first_batch_of_step + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self._passes.training_is_confirmed = False

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the batches that have been trained on."""
        return self._source.state_dict()
