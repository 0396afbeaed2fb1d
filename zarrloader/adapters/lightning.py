"""The callback that Lightning loads from this package's entry points.

It joins every ``Trainer`` in the environment. So it imports nothing heavy, and without one of our loaders it prints
nothing and adds nothing to a checkpoint.
"""

from __future__ import annotations

import logging
from functools import cache, partial
from importlib import import_module
from typing import Any

from zarrloader.adapters.lightning_fit import LightningFit, running_fits
from zarrloader.adapters.wrappers import flattened, stacks_batches
from zarrloader.errors import UsageError
from zarrloader.loader.ranks import Ranks, running_trainers


def for_lightning() -> Any:
    return _new_callback("lightning.pytorch", "lightning.fabric")


def for_pytorch_lightning() -> Any:
    return _new_callback("pytorch_lightning", "lightning_fabric")


def _new_callback(package: str, fabric: str) -> Any:
    logging.getLogger(f"{fabric}.utilities.registry").addFilter(_is_about_others)
    return _callback_class(package)(package, fabric)


def _is_about_others(record: logging.LogRecord) -> bool:
    """A log filter that drops Lightning's announcement of this callback, which every user of a Trainer would see."""
    return "ZarrloaderCallback" not in record.getMessage()


@cache
def _callback_class(package: str) -> type:
    """Make the callback's class for one of Lightning's two package names, each of which has its own ``Callback``."""
    return type("ZarrloaderCallback", (_Hooks, import_module(package).Callback), {})


def _ranks_of(trainer: Any) -> Ranks:
    """The ranks that Lightning would give a sampler. Under tensor parallelism there are fewer ranks than processes."""
    given = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    return Ranks(given["rank"], given["num_replicas"], "Lightning's strategy")


def _refuse_stacking(data: Any) -> None:
    if any(map(stacks_batches, flattened(data))):
        raise UsageError(
            "The dataset yields whole batches, and its DataLoader would stack them along one more axis. "
            "Give the DataLoader batch_size=None, or pass the dataset itself."
        )


class _Hooks:
    """The callback's methods. They publish the Trainer's ranks, and pass each event of a fit on to ``LightningFit``."""

    def __init__(self, *packages: str) -> None:
        self._packages = packages
        #: The latest fit. It is kept after `fit` returns, because a checkpoint may be saved afterwards.
        self._fit = LightningFit(None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Strategies that spawn processes pickle the Trainer, and pickle cannot find the class by its name.
        return _new_callback, self._packages

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        running_trainers[self] = partial(_ranks_of, trainer)
        if stage == "fit":
            self._fit = running_fits[self] = LightningFit(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def _leave(self) -> None:
        running_trainers.pop(self, None)
        running_fits.pop(self, None)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self in running_fits:
            self._fit.load(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # A state counts the rows of the Trainer's ranks, also when it is saved after the run.
        saving = object()
        running_trainers[saving] = partial(_ranks_of, trainer)
        try:
            self._fit.save(checkpoint)
        finally:
            del running_trainers[saving]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end_setup()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _refuse_stacking(trainer.train_dataloader)
        self._fit.start()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.start_epoch()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.start_step(batch_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end_epoch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _refuse_stacking(trainer.val_dataloaders)
        self._fit.start_validation()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _refuse_stacking(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _refuse_stacking(trainer.predict_dataloaders)
