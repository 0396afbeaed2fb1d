"""A subclass of Hugging Face's ``Trainer`` that lets a loader do the batching, the sharding and the resuming."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from zarrloader.adapters.protocol import BatchSource
from zarrloader.adapters.wrappers import source_of, sources_in
from zarrloader.errors import UsageError, needs_extra
from zarrloader.loader.ranks import Ranks

with needs_extra("transformers"):
    import torch
    import transformers
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.utils import find_batch_size, recursively_apply
    from torch.utils.data import DataLoader

    from zarrloader.adapters.transformers_inputs import ModelInputs

__all__ = ["Trainer"]

#: Where a checkpoint's trainer_state.json has the loader's state, among its ``stateful_callbacks``.
_STATE = "zarrloader"


class Trainer(transformers.Trainer):
    """Hugging Face's ``Trainer``, which also takes ``loader.to_torch()`` as a dataset.

    The loader batches and shards, and its state goes into every checkpoint. Other datasets are treated as before.
    To use another kind of trainer, derive a class from both: ``class Mine(Trainer, Seq2SeqTrainer)``.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.add_callback(_Checkpoints())

    def get_train_dataloader(self) -> Any:
        source = source_of(self.train_dataset)
        if source is None:
            if sources_in(self.train_dataset):
                raise UsageError(
                    "The training dataset is a wrapper around a loader, so the Trainer could neither shard nor resume "
                    "it. Pass loader.to_torch() itself, and do the wrapper's work in the loader's transform."
                )
            return super().get_train_dataloader()
        if source.spec.pad_to and not source.spec.is_transformed:
            raise UsageError('The Trainer would train on the padding of last="pad". Leave last out, or use "drop".')
        self._require_fitting(self.train_dataset, source)
        return _TrainingBatches(self.train_dataset, source, ModelInputs(self, source.spec))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _TrainingBatches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.go_on_after(num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        source = source_of(data)
        if source is None:
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_batches(data, source)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        source = source_of(test_dataset)
        if source is None:
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_batches(test_dataset, source)

    def _evaluation_batches(self, data: Any, source: BatchSource) -> _EvaluationBatches:
        if source.spec.pad_to:
            raise UsageError('The Trainer would count the padding of last="pad" in its metrics. Leave last out.')
        if self.is_in_train and source is source_of(self.train_dataset):
            raise UsageError("Evaluating would move the loader that is being trained on. Make a second loader for it.")
        self._require_fitting(data, source)
        return _EvaluationBatches(data, source, ModelInputs(self, source.spec), self.accelerator)

    def _require_fitting(self, data: Any, source: BatchSource) -> None:
        if isinstance(data, DataLoader) and data.batch_size is not None:
            raise UsageError("The dataset yields whole batches. Pass it bare, or give its DataLoader batch_size=None.")
        source.rank_choice.follow(Ranks(self.args.process_index, self.args.world_size, "the Trainer"))
        replicas = self.args.world_size // (self.get_tp_size() * self.get_cp_size())
        world_size = source.rank_choice.resolve().world_size
        if replicas < self.args.world_size and world_size > replicas:
            raise UsageError(
                f"The loader has {world_size} ranks, but the processes hold only {replicas} copies of the model. "
                "Give the loader the rank and world_size of the device mesh's data axis."
            )

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **options)
        usual: Any = self.gather_function  # type: ignore[has-type]
        self.gather_function = dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.gather_function = usual
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **options)
        batches = self.callback_handler.eval_dataloader
        if isinstance(batches, _EvaluationBatches):
            batches.loss_is_next = loss is not None
        return loss, logits, labels


class _Batches:
    """What the Trainer gets in place of a ``DataLoader``: a loader's batches, as the arguments of the model."""

    def __init__(self, data: Any, source: BatchSource, model_inputs: Callable[[Any], dict[str, Any]]) -> None:
        self._data = data
        self._source = source
        self._model_inputs = model_inputs

    def __len__(self) -> int:
        return self._source.pass_length()


class _TrainingBatches(_Batches):
    """The loader's passes joined end to end. Each iteration yields as many batches as the Trainer counts to an epoch.

    After a resume with another global batch size, the Trainer's epochs and the loader's no longer end together. Joining
    the passes means that no row is repeated or lost even then.
    """

    def __init__(self, data: Any, source: BatchSource, model_inputs: Callable[[Any], dict[str, Any]]) -> None:
        super().__init__(data, source, model_inputs)
        self._open: Iterator[Any] | None = None
        self._has_state = False

    def begin(self, epoch: int, state: dict[str, Any] | None) -> None:
        self._open = None
        self._has_state = state is not None
        if state is None:
            self._source.set_epoch(epoch)
        else:
            self._source.load_state_dict(state)

    def go_on_after(self, batches: int) -> None:
        """Skip ``batches`` batches, if the checkpoint came from a plain Trainer and so has no state of ours."""
        if not self._has_state:
            self._source.load_state_dict(self._source.state_dict(consumed=batches))

    def state(self) -> dict[str, Any]:
        return self._source.state_dict()

    def end(self) -> None:
        self._open = None

    def __iter__(self) -> Iterator[Any]:
        for _ in range(len(self)):
            batch = self._next()
            self._source.position.confirm_trained(1)  # a DataLoader's workers have fetched more
            yield self._model_inputs(batch)

    def _next(self) -> Any:
        while True:
            if self._open is None:
                self._open = iter(self._data)
            for batch in self._open:
                return batch
            self._open = None


class _Checkpoints(transformers.TrainerCallback):
    """Keeps the loader's state in the Trainer's, so that both are saved in one file."""

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if isinstance(train_dataloader, _TrainingBatches):
            steps_in_epoch = max(1, -(-len(train_dataloader) // args.gradient_accumulation_steps))
            saved = None if args.ignore_data_skip else state.stateful_callbacks.get(_STATE)
            train_dataloader.begin(state.global_step // steps_in_epoch, saved)

    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if isinstance(train_dataloader, _TrainingBatches):
            state.stateful_callbacks[_STATE] = train_dataloader.state()

    def on_train_end(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if isinstance(train_dataloader, _TrainingBatches):
            train_dataloader.end()


class _EvaluationBatches(_Batches, DataLoaderStateMixin):
    """One pass, whose results are gathered although the ranks' batches may differ in size."""

    def __init__(
        self, data: Any, source: BatchSource, model_inputs: Callable[[Any], dict[str, Any]], accelerator: Any
    ) -> None:
        super().__init__(data, source, model_inputs)
        self._accelerator = accelerator
        self.gradient_state = accelerator.gradient_state  # from which batch_eval_metrics learns of the last batch
        # With world_size=1, every process has all the rows already.
        self._is_shared = accelerator.num_processes > 1 and source.rank_choice.resolve().world_size > 1
        self._own_rows = 0
        #: The rows that all ranks together have evaluated so far.
        self.rows = 0
        #: Whether the next call of `gather` is for the loss.
        self.loss_is_next = False

    def __iter__(self) -> Iterator[Any]:
        self.rows = 0
        epoch, start = self._source.position.upcoming
        if start:  # a resumed training has left it inside an epoch
            self._source.set_epoch(epoch + 1)
        steps = len(self)
        self.begin()
        try:
            for step, batch in enumerate(self._data, 1):
                inputs = self._model_inputs(batch)
                self._count(find_batch_size(inputs))
                self.end_of_dataloader = step == steps
                yield inputs
        finally:
            self.end()

    def _count(self, size: int) -> None:
        self._own_rows = size
        self.rows += sum(self._of_every_rank(size)) if self._is_shared else size

    def _of_every_rank(self, number: int) -> list[int]:
        return self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist()

    def gather(self, values: Any) -> Any:
        """Collect the results of all ranks. It replaces the Trainer's function, which assumes batches of equal size."""
        if self.loss_is_next:
            # The Trainer has repeated the batch's mean by its own batch size, which would misweigh a short batch.
            self.loss_is_next = False
            values = values.mean().repeat(self._own_rows)
        return recursively_apply(self._gather_rows, values) if self._is_shared else values

    def _gather_rows(self, own: Any) -> Any:
        if own.ndim == 0:
            return self._accelerator.gather(own)
        lengths = self._of_every_rank(len(own))
        padded = own.new_zeros((max(lengths), *own.shape[1:]))
        padded[: len(own)] = own
        parts = self._accelerator.gather(padded).split(max(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths)])
