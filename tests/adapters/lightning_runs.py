"""Lightning runs that check themselves, on one rank or as one of several."""

import logging
from contextlib import suppress

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

#: Of the 960 training rows, a step takes 200 on any number of ranks, and the fifth the last 160.
GLOBAL_BATCH, STEPS_IN_EPOCH, EPOCHS = 200, 5, 3


class Wrapper(IterableDataset):
    """A user's own dataset around ours."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class SizedWrapper(Wrapper):
    def __len__(self):
        return len(self.inner)


def in_closure(dataset):
    class Hiding(IterableDataset):
        def __iter__(self):
            yield from dataset

    return Hiding()


WRAPS = {
    "bare": lambda dataset: dataset,
    "wrapped": lambda dataset: DataLoader(dataset, None),
    "workers": lambda dataset: DataLoader(dataset, None, num_workers=1),
    "stateful": lambda dataset: StatefulDataLoader(dataset, None),
}


class Interrupted(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, fails_at=None, estimates=False):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)
        self.fails_at, self.estimates = fails_at, estimates
        self.trained, self.validated, self.tested = [], [], []

    def training_step(self, batch, index):
        if self.global_step == self.fails_at:
            raise Interrupted
        self.trained.append(batch["_row"].tolist())
        return self.layer(batch["x"]).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, index):
        self.validated[-1].append(batch["_row"].tolist())

    def test_step(self, batch, index):
        self.tested.append(batch["_row"].tolist())

    def predict_step(self, batch, index):
        return batch["_row"].tolist()

    def configure_optimizers(self):
        if self.estimates:  # as for a schedule of learning rates
            assert self.trainer.estimated_stepping_batches == EPOCHS * STEPS_IN_EPOCH
        return torch.optim.SGD(self.parameters(), 0.01)


USERS_WRAPS = {
    "unsized": Wrapper,
    "sized": lambda dataset: DataLoader(SizedWrapper(dataset), None),
    "closure": in_closure,
}


def planned(repo, split, batch_size, epochs, rank=0, world_size=1):
    """Each step's rows, from a loader that no framework touches."""
    loader = repo.loader(split, batch_size, return_rows=True, rank=rank, world_size=world_size)
    return [batch["_row"].tolist() for _ in range(epochs) for batch in loader]


class Runs:
    """``make_strategy`` gives the Trainer's arguments for these ranks."""

    def __init__(self, repo, folder, wrap, rank=0, world_size=1, make_strategy=dict):
        self.repo, self.folder, self.wrap, self.make_strategy = repo, folder, (WRAPS | USERS_WRAPS)[wrap], make_strategy
        self.batch_size = GLOBAL_BATCH // world_size
        self.steps = planned(repo, "train", self.batch_size, EPOCHS, rank, world_size)
        self.test_steps = planned(repo, "test", self.batch_size // 2, 1, rank, world_size)

    def data(self, split):
        batch_size = self.batch_size if split == "train" else self.batch_size // 2
        return self.wrap(self.repo.loader(split, batch_size, fields=["x"], return_rows=True).to_torch())

    def trainer(self, *callbacks, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        options = quiet | {"enable_checkpointing": bool(callbacks)} | self.make_strategy() | options
        return lightning.Trainer(callbacks=list(callbacks), default_root_dir=self.folder, **options)

    def saver(self, name, **when):
        return ModelCheckpoint(self.folder, name + "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)

    def fit(self, *callbacks, checkpoint=None, model=None, **options):
        model, path = model or Model(), checkpoint and self.folder / f"{checkpoint}.ckpt"
        options = options or {"max_epochs": EPOCHS}
        trainer = self.trainer(*callbacks, **options)
        try:
            trainer.fit(model, self.data("train"), self.data("test"), ckpt_path=path)
        finally:
            trainer.fit_loop.teardown()  # after an error, workers that are left to the collector take 5 s to end
        return model

    def check_fit_and_resumes(self):
        model = self.fit(
            self.saver("step", every_n_train_steps=1),
            self.saver("epoch", every_n_epochs=1, save_on_train_epoch_end=True),
            self.saver("validated", every_n_epochs=2, save_on_train_epoch_end=False),
        )
        assert model.trained == self.steps
        assert model.validated == [self.test_steps[:2]] + [self.test_steps] * EPOCHS  # a sanity check comes first
        for kind, step in [("step", 7), ("step", 9), ("step", 10), ("epoch", 10), ("validated", 10)]:
            model = self.fit(checkpoint=f"{kind}{step}")
            assert model.trained == self.steps[step:], (kind, step)
            assert model.validated[-1] == self.test_steps, (kind, step)
        assert self.fit(checkpoint="step7", model=Model(estimates=True)).trained == self.steps[7:]

    def check_runs_that_max_steps_ended(self):
        """Each goes on from the one before, inside an epoch or at its end."""
        done = 0
        for stop in (2, 7, 10, 15):
            saver = self.saver("ended", save_on_train_epoch_end=True)
            model = self.fit(saver, checkpoint=f"ended{done}" if done else None, max_steps=stop)
            assert model.trained == self.steps[done:stop], stop
            done = stop

    def check_a_step_that_failed(self):
        with suppress(Interrupted):
            self.fit(OnExceptionCheckpoint(self.folder, "failed"), model=Model(fails_at=7))
        assert self.fit(checkpoint="failed").trained == self.steps[7:]

    def check_test_and_predict(self):
        model, trainer, data = Model(), self.trainer(), self.data("test")
        trainer.validate(model, data, verbose=False)
        trainer.test(model, data, verbose=False)
        assert model.validated == [self.test_steps] and model.tested == self.test_steps
        assert trainer.predict(model, data) == self.test_steps
