"""The loader that users iterate."""

from __future__ import annotations

import atexit
import warnings
import weakref
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from zarrloader import views
from zarrloader.errors import ZarrloaderWarning, needs_extra
from zarrloader.loader.batches import ROW, Batch, Form, Packer
from zarrloader.loader.cursor import DONE, ENDED, EPOCH, GENERATION, RESTARTS, SEED, START, STEPS, VERSION
from zarrloader.loader.pipeline import Pipeline
from zarrloader.loader.sampler import Sampler
from zarrloader.machine import usable_cores
from zarrloader.rows import Dense
from zarrloader.store.schema import field_type
from zarrloader.text import format_shape, plural, whole_number

if TYPE_CHECKING:
    from zarrloader.adapters.protocol import Keys


_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for loader in list(_loaders):
        loader.close()


class Loader:
    """Batches of one split. One pass is one epoch. Get one from ``Repository.loader``.

    Attributes
    ----------
    sampler : Sampler
        Yields each batch's row numbers without reading data.
    """

    def __init__(self, sampler: Sampler, form: Form, threads: int | None) -> None:
        # Each live pipeline, with the pass that it has run ahead into, or None while it is in use.
        self._pipelines: dict[Pipeline, Any] = {}
        self.sampler, self._form = sampler, form
        self._threads = None if threads is None else whole_number(threads, "threads", 1)
        _loaders.add(self)

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.sampler, self._form, self._threads)

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        return len(self.sampler)

    def __iter__(self) -> Generator[Batch, None, None]:
        return self._iterate(self._form)

    def _iterate(self, form: Form) -> Generator[Any, None, None]:
        cursor = self.sampler._cursor
        cursor.begin()
        if cursor.slots[RESTARTS] == 3 and self.sampler._shuffle:
            warnings.warn(
                f"Epoch {cursor.epoch} keeps being restarted, so the same rows come first every time. A pass "
                "that is cut short does not move on: call set_epoch, or keep one iterator and use it up.",
                ZarrloaderWarning,
                stacklevel=3,
            )
        return self._pass(form)

    def _pass(self, form: Form) -> Generator[Any, None, None]:
        sampler, slots = self.sampler, self.sampler._cursor.slots
        sampler._announce()
        epoch, generation, steps = slots[EPOCH], slots[GENERATION], sampler._steps(slots[START])
        count = slots[STEPS] = steps.count
        done = 0
        if count:
            settings = form, slots[SEED], slots[VERSION]
            pipeline = self._resume((epoch, steps, *settings))
            if pipeline is None:
                threads = self._threads or min(8, max(2, usable_cores() // min(steps.world_size, 8)))
                pipeline = Pipeline(sampler._manifest._store, form, sampler._plan, epoch, steps, threads)
            self._pipelines[pipeline] = None
            pipeline.begin_pass()
            try:
                while done < count:
                    for batch in pipeline.take():
                        done += 1
                        if slots[GENERATION] == generation:
                            slots[DONE] = done  # before the yield, or a checkpoint would repeat this batch
                        if done == count and pipeline in self._pipelines:
                            self._pipelines[pipeline] = (epoch + 1, replace(steps, start=0), *settings)
                        yield batch
            except GeneratorExit:
                # A framework that counts batches drops its iterator just as a `break` does.
                if done < count or form.finish is None:
                    self._discard(pipeline)
                raise
            except BaseException:
                self._discard(pipeline)
                raise
        if slots[GENERATION] == generation:
            slots[ENDED] = 1

    def _resume(self, wanted: Any) -> Pipeline | None:
        """The pipeline that has run ahead into this very pass. Any other idle one is closed."""
        for pipeline, ahead in list(self._pipelines.items()):
            if ahead == wanted and pipeline.usable:
                return pipeline
            if ahead is not None or not pipeline.usable:
                self._discard(pipeline)
        return None

    def _discard(self, pipeline: Pipeline) -> None:
        self._pipelines.pop(pipeline, None)
        pipeline.close()

    def _example(self, form: Form) -> Any:
        """One batch, read apart from any pass, to learn the types and shapes that a transform gives."""
        store = self.sampler._manifest._store
        rows = next(self.sampler._manifest._members(self.sampler._split).slabs())[: self.sampler._batch_size]
        part = {field.name: store.take(field, rows) for field in form.fields} | {ROW: Dense(rows)}
        return Packer(store, form, len(rows))([part], [len(rows)])[0]

    @property
    def epoch(self) -> int:
        """The current epoch, which moves on when a pass ends."""
        return self.sampler._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current epoch keeps the position."""
        self.sampler.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position as small JSON data, the same on every rank.

        Parameters
        ----------
        consumed : int, optional
            How many batches of this pass were trained on, where a framework fetches ahead.
            By default, how many were handed over.
        """
        return self.sampler._state(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any world size and batch size.

        Raises
        ------
        ZarrloaderError
            If the state was saved on other data, another split or another kind of order.
        """
        self.sampler._load(state)

    def close(self) -> None:
        """Stop all threads and free the windows. A later pass starts them again."""
        while self._pipelines:
            self._pipelines.popitem()[0].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def to_torch(self, device: Any = None) -> Any:
        """An ``IterableDataset`` of batches of tensors, on ``device`` if one is given.

        Iterate it directly, or through ``DataLoader(dataset, batch_size=None)``.
        """
        with needs_extra("torch"):
            from zarrloader.adapters.torch import TorchDataset
        return TorchDataset(self, device)

    def to_keras(self, x: Keys | None = None, y: Keys | None = None) -> Any:
        """A ``keras.utils.PyDataset`` for ``fit``, ``evaluate`` and ``predict`` on any backend.

        Parameters
        ----------
        x, y : str, list of str or dict
            The fields that are inputs and targets. A dict maps the model's names to fields.
            ``x`` defaults to the first field. Leave ``y`` out to predict.
        """
        with needs_extra("keras"):
            from zarrloader.adapters.keras import KerasDataset
        return KerasDataset(self, x, y)

    def to_tf(self, x: Keys | None = None, y: Keys | None = None) -> Any:
        """A ``tf.data.Dataset`` of ``(x, y)`` as in ``to_keras``, or of dicts if both are left out."""
        with needs_extra("tensorflow"):
            from zarrloader.adapters.tensorflow import make_dataset
        return make_dataset(self, x, y)

    def to_jax(self, sharding: Any = None) -> Any:
        """An iterable of batches of JAX arrays, prefetched to a ``jax.sharding.Sharding`` or a device."""
        with needs_extra("jax"):
            from zarrloader.adapters.jax import JaxBatches
        return JaxBatches(self, sharding)

    def _view(self) -> views.View:
        sampler = self.sampler
        manifest, (rank, world_size, _) = sampler._manifest, sampler._ranks()
        order = f"balanced by {sampler._balanced}" if sampler._balanced else "shuffled"
        note = (
            f"{plural(manifest.splits[sampler._split], 'row')} in batches of {sampler._batch_size}, "
            f"{order if sampler._shuffle else 'in store order'}, epoch {self.epoch}"
        ) + (f", rank {rank} of {world_size}" if world_size > 1 else "")
        rows = [
            [
                field.name,
                format_shape((sampler._batch_size, *field.shape)),
                "int64 codes" if field.kind == "category" else field_type(field),
            ]
            for field in self._form.fields
        ]
        return views.View(
            f"Loader of {sampler._split} in {manifest._document.ref}", note, ["field", "batch", "type"], rows
        )

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()
