import logging
import pickle

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters.lightning_runs import USERS_WRAPS, WRAPS, Model, Runs, SizedWrapper, in_closure, planned
from tests.support import rows_of, run
from zarrloader.errors import ManifestError

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore", "error::zarrloader.ZarrloaderWarning")]


@pytest.fixture(params=["bare", "wrapped"])
def runs(request, built, tmp_path):
    return Runs(built[0], tmp_path, request.param)


@pytest.mark.parametrize("wrap", WRAPS)
def test_fit_validates_and_resumes_from_every_kind_of_checkpoint(built, tmp_path, wrap):
    Runs(built[0], tmp_path, wrap).check_fit_and_resumes()


def test_a_run_that_max_steps_ended_goes_on(runs):
    runs.check_runs_that_max_steps_ended()


def test_a_step_that_failed_is_repeated(runs):
    runs.check_a_step_that_failed()


def test_validate_test_and_predict(runs):
    runs.check_test_and_predict()


@pytest.mark.parametrize("wrap", ["bare", "wrapped"])
def test_short_epochs_and_validation_inside_them(built, tmp_path, wrap):
    runs, options = Runs(built[0], tmp_path, wrap), {"max_epochs": 3, "limit_train_batches": 4, "val_check_interval": 2}
    expected = [rows for step, rows in enumerate(runs.steps) if step % 5 < 4]
    assert runs.fit(runs.saver("validated", save_on_train_epoch_end=False), **options).trained == expected
    for step in (4, 6):
        assert runs.fit(checkpoint=f"validated{step}", **options).trained == expected[step:]


@pytest.mark.parametrize("wrap", ["bare", "workers", *USERS_WRAPS])
def test_a_run_goes_on_from_an_epochs_end_with_its_own_split(repo, tmp_path, wrap):
    runs = Runs(repo, tmp_path, wrap)
    runs.fit(runs.saver("end", save_on_train_epoch_end=True), max_epochs=1)
    repo.split({"train": 0.8, "test": 0.2}, seed=3, replace=True)
    with pytest.raises(ManifestError, match="manifest='default@2'"):
        runs.fit(checkpoint="end5")
    model, checkpoint = Model(), tmp_path / "end5.ckpt"
    runs.trainer(max_epochs=3, limit_val_batches=0).fit(model, runs.data("train"), ckpt_path=checkpoint)
    assert model.trained == runs.steps[5:]


def test_a_resume_with_larger_batches_is_refused_inside_an_epoch(built, tmp_path):
    runs = Runs(built[0], tmp_path, "bare")
    runs.fit(runs.saver("step", every_n_train_steps=2), max_steps=2)
    runs.batch_size = 320
    with pytest.raises(zl.ZarrloaderError, match="leave out 1 step"):
        runs.fit(checkpoint="step2", max_epochs=1)


def test_a_data_loader_is_still_one_after_a_fit(built, tmp_path):
    runs = Runs(built[0], tmp_path, "wrapped")
    data = runs.data("train")
    runs.trainer(max_epochs=1).fit(Model(), data)
    copied = pickle.loads(pickle.dumps(data))
    assert type(copied) is type(data) is DataLoader
    assert rows_of(copied) == rows_of(data) == built[0].manifest().order("train", 1).tolist()


@pytest.mark.parametrize("wrap", ["bare", "wrapped"])
def test_a_mix_goes_on_from_an_epochs_end_with_other_weights_and_a_new_source(built, tmp_path, wrap):
    runs = Runs(built[0], tmp_path, wrap)

    def mixed(**weights):
        splits = {"a": "train", "b": "test", "new": "test"}
        loaders = {name: built[0].loader(splits[name], fields="x", return_rows=True) for name in weights}
        return zl.mix(loaders, weights, 200)

    runs.data = lambda split: runs.wrap(mixed(a=1, b=3).to_torch())
    runs.fit(runs.saver("end"), max_epochs=1)
    runs.data = lambda split: runs.wrap(mixed(new=0, a=1, b=0).to_torch())
    resumed = sum(runs.fit(checkpoint="end6", max_epochs=2).trained, [])
    order = [row for epoch in (0, 1) for row in built[0].manifest().order("train", epoch)]
    assert resumed == order[300 : 300 + 1440]


def test_data_that_is_reloaded_keeps_the_resumed_runs_split(repo, tmp_path):
    runs = Runs(repo, tmp_path, "wrapped")
    runs.fit(runs.saver("end", save_on_train_epoch_end=True), max_epochs=1)
    repo.split({"train": 0.8, "test": 0.2}, seed=3, replace=True)

    class Reloading(Model):
        def train_dataloader(self):
            return runs.data("train")

    model = Reloading()
    trainer = runs.trainer(max_epochs=3, limit_val_batches=0, reload_dataloaders_every_n_epochs=1)
    trainer.fit(model, ckpt_path=tmp_path / "end5.ckpt")
    assert model.trained == runs.steps[5:]


@pytest.mark.parametrize("wrap", ["bare", "workers", "stateful"])
def test_a_checkpoint_that_was_written_without_the_callback(built, tmp_path, wrap):
    """It has a loader's state in Lightning's own list, whatever the dataset was inside."""
    runs = Runs(built[0], tmp_path, wrap)
    runs.fit(runs.saver("step", every_n_train_steps=7), max_epochs=2)
    checkpoint = torch.load(tmp_path / "step7.ckpt")
    states = [saved["state"] for saved in checkpoint.pop("zarrloader")]
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states
    torch.save(checkpoint, tmp_path / "earlier.ckpt")
    assert runs.fit(checkpoint="earlier").trained == runs.steps[7:]


@pytest.mark.parametrize("wrap", USERS_WRAPS)
def test_a_wrapper_that_passes_each_batch_on_resumes_inside_an_epoch(built, tmp_path, wrap):
    runs = Runs(built[0], tmp_path, wrap)
    assert runs.fit(runs.saver("step", every_n_train_steps=7)).trained == runs.steps
    assert runs.fit(checkpoint="step7").trained == runs.steps[7:]


class Halving(SizedWrapper):
    def __len__(self):
        return 2 * len(self.inner)

    def __iter__(self):
        for batch in self.inner:
            yield {name: values[::2] for name, values in batch.items()}
            yield {name: values[1::2] for name, values in batch.items()}


class HalvingWithState(Halving):
    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def test_a_wrapper_that_regroups_batches_needs_a_state_to_resume_inside_an_epoch(built, tmp_path):
    runs = Runs(built[0], tmp_path, "bare")
    runs.wrap = Halving
    runs.fit(runs.saver("without", every_n_train_steps=12), max_epochs=2)
    with pytest.raises(zl.ZarrloaderError, match="Resume from the end of an epoch"):
        runs.fit(checkpoint="without12")
    runs.wrap = HalvingWithState
    whole = runs.fit(runs.saver("with", every_n_train_steps=12)).trained
    assert runs.fit(checkpoint="with12").trained == whole[12:]


def test_a_wrappers_state_that_lightning_would_not_load_is_refused(built, tmp_path):
    class Estimating(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 20
            return super().configure_optimizers()

    runs, options = Runs(built[0], tmp_path, "bare"), {"max_epochs": 2, "limit_val_batches": 0}
    runs.wrap = HalvingWithState
    whole = runs.fit(runs.saver("step", every_n_train_steps=2), runs.saver("end"), **options).trained
    with pytest.raises(zl.ZarrloaderError, match="estimated_stepping_batches"):
        runs.fit(checkpoint="step4", model=Estimating(), **options)
    assert runs.fit(checkpoint="end10", model=Estimating(), **options).trained == whole[10:]


@pytest.mark.parametrize("limits", [{}, {"max_steps": 99}], ids=["epochs", "both"])
def test_a_run_that_resumed_from_an_epochs_last_step_resumes_again(built, tmp_path, limits):
    runs, options = Runs(built[0], tmp_path, "bare"), {"max_epochs": 3, "limit_val_batches": 0, **limits}
    runs.fit(runs.saver("first", every_n_train_steps=5), **options)
    runs.fit(runs.saver("step", every_n_train_steps=1), runs.saver("end"), checkpoint="first5", **options)
    for kind, step in [("step", 7), ("step", 10), ("end", 10)]:
        assert runs.fit(checkpoint=f"{kind}{step}", **options).trained == runs.steps[step:], (kind, step)


def fit_twice(runs):
    model, trainer = Model(), runs.trainer(max_epochs=1, limit_val_batches=0)
    try:
        trainer.fit(model, runs.data("train"))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, runs.data("train"))
    finally:
        trainer.fit_loop.teardown()
    return model.trained


def test_a_worker_that_would_use_up_a_short_epoch_is_refused(built, tmp_path):
    runs, options = Runs(built[0], tmp_path, "workers"), {"max_epochs": 2, "limit_val_batches": 0}
    runs.batch_size = 480
    assert runs.fit(**options).trained == planned(built[0], "train", 480, 2)
    with pytest.raises(zl.ZarrloaderError, match="this epoch's 2 steps"):
        runs.fit(reload_dataloaders_every_n_epochs=1, **options)
    with pytest.raises(zl.ZarrloaderError, match="this epoch's 2 steps"):
        fit_twice(runs)


def test_a_second_fit_keeps_an_epoch_of_one_batch_that_was_fetched_ahead(built, tmp_path):
    runs = Runs(built[0], tmp_path, "unsized")
    runs.batch_size = 960
    assert fit_twice(runs) == planned(built[0], "train", 960, 2)


def test_workers_that_read_before_the_loader_is_in_place_are_refused(built, tmp_path):
    runs = Runs(built[0], tmp_path, "bare")
    runs.fit(runs.saver("end", save_on_train_epoch_end=True), max_epochs=1)
    runs.wrap = lambda dataset: DataLoader(in_closure(dataset), None, num_workers=1, persistent_workers=True)
    with pytest.raises(zl.ZarrloaderError, match="num_workers=0"):
        runs.fit(checkpoint="end5")


def test_a_data_loader_that_stacks_batches_is_refused(built, tmp_path):
    runs = Runs(built[0], tmp_path, "bare")
    runs.wrap = DataLoader
    with pytest.raises(zl.ZarrloaderError, match="batch_size=None"):
        runs.fit(max_epochs=1, limit_val_batches=0)
    with pytest.raises(zl.ZarrloaderError, match="batch_size=None"):
        runs.trainer().test(Model(), runs.data("test"))


def test_a_step_that_takes_its_own_batches_resumes(built, tmp_path):
    class Taking(Model):
        def training_step(self, dataloader_iter):
            self.trained += [next(dataloader_iter)[0]["_row"].tolist() for _ in range(2)]
            return self.layer.weight.sum()

    runs = Runs(built[0], tmp_path, "bare")
    runs.fit(runs.saver("step", every_n_train_steps=1), model=Taking(), max_steps=1, limit_val_batches=0)
    assert runs.fit(checkpoint="step1", model=Taking(), max_steps=2, limit_val_batches=0).trained == runs.steps[2:4]


def test_overfitting_repeats_the_same_batches(runs):
    assert runs.fit(max_epochs=3, overfit_batches=2).trained == runs.steps[:2] * 3


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle"])
def test_combined_loaders_resume_as_they_would_have_gone_on(built, tmp_path, mode):
    class Both(Model):
        def training_step(self, batches, index):
            self.trained.append([batch and batch["_row"].tolist() for batch in batches])
            return self.layer.weight.sum()

    def fit(*callbacks, checkpoint=None):
        short = built[0].loader("test", 120, shuffle=True, return_rows=True).to_torch()
        model, data = Both(), CombinedLoader([runs.data("train"), DataLoader(short, None)], mode)
        runs.trainer(*callbacks, max_steps=12, limit_val_batches=0).fit(model, data, ckpt_path=checkpoint)
        return model.trained

    runs = Runs(built[0], tmp_path, "bare")
    whole = fit(runs.saver("step", every_n_train_steps=1), runs.saver("end", save_on_train_epoch_end=True))
    for kind, step in [("step", 2), ("step", 3), ("end", 5)]:
        assert fit(checkpoint=tmp_path / f"{kind}{step}.ckpt") == whole[step:], (kind, step)


@pytest.mark.parametrize("wrap", ["bare", "workers", "closure"])
def test_one_device_gets_every_row_whatever_a_launcher_left(built, tmp_path, monkeypatch, wrap):
    runs, model = Runs(built[0], tmp_path, wrap), Model()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    runs.trainer(devices=1).test(model, runs.data("test"), verbose=False)
    assert model.tested == runs.test_steps
    assert len(rows_of(built[0].loader("test", return_rows=True))) == 60  # the Trainer's count ends with its run


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callback_joins_every_trainer_and_leaves_no_trace(tmp_path, caplog, monkeypatch, package):
    lightning = pytest.importorskip(package)

    class Other(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    for name in ("lightning.fabric", "lightning_fabric"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
    trainer = lightning.Trainer(barebones=True, max_epochs=1, accelerator="cpu")
    (callback,) = trainer.callbacks  # if there is none, install the package again for its entry points
    assert type(pickle.loads(pickle.dumps(callback))) is type(callback)
    trainer.fit(Other(), DataLoader(range(4)))
    trainer.save_checkpoint(tmp_path / "other.ckpt")
    assert "zarrloader" not in repr(torch.load(tmp_path / "other.ckpt")).lower()
    assert "zarrloader" not in caplog.text.lower()


def test_the_callback_imports_nothing_heavy():
    imported = run("-c", "import sys, zarrloader.adapters.lightning; print(*sys.modules)").stdout.split()
    assert not {"zarr", "pandas", "pyarrow", "scipy", "pydantic", "fsspec", "torch"} & set(imported)
