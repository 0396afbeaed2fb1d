"""The loader that users iterate."""

from __future__ import annotations

import copy
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self

from zarrloader.batches.spec import Batch
from zarrloader.errors import UsageError, needs_extra
from zarrloader.loader.split_order import SplitOrder
from zarrloader.loader.stream import BatchStream
from zarrloader.manifest.model import ALL
from zarrloader.store.schema import field_type
from zarrloader.text import format_shape, plural
from zarrloader.views import Table, View

if TYPE_CHECKING:
    from zarrloader.adapters.conversion import Keys


class Loader:
    """Batches of one split, or of a mix. ``Repository.loader`` and ``mix`` return one.

    Each ``for`` loop over a loader gives one epoch, and ``len(loader)`` counts that epoch's batches. A loader is also
    a context manager that closes it. What ``to_torch``, ``to_keras`` and ``to_jax`` return has ``len``, ``set_epoch``,
    ``state_dict``, ``load_state_dict`` and ``close`` too.

    Attributes
    ----------
    sampler : Sampler
        Yields the row numbers of each batch of the next epoch, without reading data. It has ``len`` and ``set_epoch``.
    """

    def __init__(self, stream: BatchStream) -> None:
        self._stream = stream
        self.sampler = stream.sampler

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self._stream,)

    def __stream__(self) -> BatchStream:
        """Lets ``mix`` reach the stream of a loader that a user passes in, as ``__fspath__`` does for a path."""
        return self._stream

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        return self._stream.pass_length()

    def __iter__(self) -> Generator[Batch, None, None]:
        return self._stream.iterate(self._stream.spec)

    @property
    def epoch(self) -> int:
        """The current epoch, which moves on when a pass ends."""
        return self._stream.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current epoch keeps the position."""
        self._stream.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Save the position in the epoch, as a small dict of JSON data that is the same on every rank.

        Parameters
        ----------
        consumed : int, optional
            How many batches of this loop were trained on, if a framework fetches ahead. The default is the number of
            batches that the loader has handed over. It is needed inside an epoch that a ``DataLoader``'s worker reads.
        """
        if consumed is None:
            self._stream.position.require_no_worker_ahead()
        return self._stream.state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a saved position, with any world size and batch size.

        Raises
        ------
        ZarrloaderError
            If the state was saved on other data, another split or another kind of order.
        """
        self._stream.load_state_dict(state)

    def categories(self, field: str) -> list[str]:
        """The texts of a categorical field, in the order of its codes. A mix has one list for all its loaders."""
        return list(self._stream.chain.categories(field))

    def timings(self) -> dict[str, float]:
        """Where the time has gone since the loader was made, in seconds.

        Returns
        -------
        dict
            ``planning``, ``reading``, ``decoding`` and ``transforming`` are summed over the loader's threads.
            ``waited`` is how long the training loop has waited for batches.
        """
        return self._stream.timings.seconds()

    def close(self) -> None:
        """Stop all threads and free the loader's memory. Iterating again starts new threads."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def to_torch(self, device: Any = None) -> Any:
        """An ``IterableDataset`` of batches of tensors, on ``device`` if one is given.

        Iterate it directly or through ``DataLoader(dataset, batch_size=None)``, or give it to Lightning or to
        ``zarrloader.adapters.transformers.Trainer``. ``"cuda"`` is the GPU that is current when a pass starts.
        """
        with needs_extra("torch"):
            from zarrloader.adapters.torch import TorchDataset
        return TorchDataset(self._stream, device)

    def to_keras(self, x: Keys | None = None, y: Keys | None = None) -> Any:
        """A ``keras.utils.PyDataset`` for ``fit``, ``evaluate`` and ``predict`` on any backend.

        Parameters
        ----------
        x, y : str, list of str or dict
            The fields that are inputs and targets. A dict maps the model's names to fields. ``x`` defaults to the
            first field. Leave ``y`` out to predict. A loader of the split ``all`` must then be given ``shuffle``.
        """
        if y is None:
            self._require_order_for_predictions("to_keras")
        with needs_extra("keras"):
            from zarrloader.adapters.keras import KerasDataset
        return KerasDataset(self._stream, x, y)

    def to_tf(self, x: Keys | None = None, y: Keys | None = None) -> Any:
        """A ``tf.data.Dataset`` of ``(x, y)`` as in ``to_keras``, or of dicts if both are left out."""
        if x is not None and y is None:
            self._require_order_for_predictions("to_tf")
        with needs_extra("tensorflow"):
            from zarrloader.adapters.tensorflow import make_dataset
        return make_dataset(self._stream, x, y)

    def to_jax(self, sharding: Any = None) -> Any:
        """An iterable of batches of JAX arrays, prefetched to a ``jax.sharding.Sharding`` or a device.

        A sharding across processes sets the loader's ranks: processes that hold the same rows are one rank.
        """
        with needs_extra("jax"):
            from zarrloader.adapters.jax import JaxBatches
        return JaxBatches(self._stream, sharding)

    def to_xgboost(self, x: Keys | None = None, y: Keys | None = None, *, cache_prefix: Any = None) -> Any:
        """An ``xgboost.DataIter`` that gives the same epoch on each reading, and does not move this loader.

        Trees need no shuffling, so a split comes in store order unless the loader was told to shuffle or to draw.
        Predictions are then in the order of the split's rows.

        Parameters
        ----------
        x, y : str or list of str
            The fields that are features and labels, side by side. ``x`` defaults to the first field.
        cache_prefix : path, optional
            Where ``ExtMemQuantileDMatrix`` keeps its pages.
        """
        with needs_extra("xgboost"):
            from zarrloader.adapters.xgboost import XGBoostBatches
        chain = self._stream.chain.unshuffled_by_default()
        own = BatchStream(chain, copy.copy(self._stream.rank_choice))
        own.set_epoch(self._stream.position.upcoming.epoch)
        return XGBoostBatches(own, x, y, chain.feature_names(), cache_prefix and os.fspath(cache_prefix))

    def _require_order_for_predictions(self, call: str) -> None:
        order = self._stream.chain.order.ungrouped
        if isinstance(order, SplitOrder) and order.split.name == ALL and order.options.shuffle is None:
            raise UsageError(
                f"{call} without y is what predict takes, and the split {ALL!r} is shuffled, so predictions would not "
                "be in the order of the rows. Make the loader with shuffle=False, or with shuffle=True to train on it."
            )

    def _view(self) -> View:
        chain = self._stream.chain
        order, first, tokens = chain.order, chain.order.samples[0], chain.spec.shaping.max_tokens
        title, samples = f"Mix of {plural(len(chain.spec.loaders), 'loader')}", plural(order.size, first.noun)
        if not chain.mix:
            title = f"Loader of {first.name} in {first.manifest.title}"
            samples += f" ({first})" if str(first) else ""
        size = f"up to {tokens:,} tokens" if tokens else chain.batching.batch_size
        note = f"{samples} in batches of {size}, {order.description}, epoch {self.epoch}"
        rank, world_size, _ = self._stream.rank_choice.resolve()
        note += f", rank {rank} of {world_size}" if world_size > 1 else ""
        shapes = {form.name: (*filter(None, [form.rows_in_sample]), *form.shape) for form in chain.spec.forms}
        lines = [
            [
                field.name,
                format_shape((None if tokens else chain.batching.batch_size, *shapes.get(field.name, field.shape))),
                f"{field.dtype} codes" if field.kind == "category" else field_type(field),
            ]
            for field in chain.spec.fields
        ]
        lines += [[name, format_shape(values.shape), values.dtype.name] for name, values in chain.spec.statics.items()]
        return View(title, note, Table(["field", "batch", "type"], lines))

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()
