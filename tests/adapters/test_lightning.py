import pickle

import pytest
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters.lightning_runs import WRAPS, Model, Runs
from tests.support import rows_of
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


@pytest.mark.parametrize("wrap", ["bare", "wrapped"])
def test_a_run_goes_on_from_an_epochs_end_with_its_own_split(repo, tmp_path, wrap):
    runs = Runs(repo, tmp_path, wrap)
    runs.fit(runs.saver("end", save_on_train_epoch_end=True), max_epochs=1)
    repo.split({"train": 0.8, "test": 0.2}, seed=3, replace=True)
    with pytest.raises(ManifestError, match="manifest='default@2'"):
        runs.fit(checkpoint="end5")
    model, checkpoint = Model(), tmp_path / "end5.ckpt"
    runs.trainer(max_epochs=3, limit_val_batches=0).fit(model, runs.data("train"), ckpt_path=checkpoint)
    assert model.trained == runs.steps[5:]


def test_a_resume_with_larger_batches_says_what_it_leaves_out(built, tmp_path):
    runs = Runs(built[0], tmp_path, "bare")
    runs.fit(runs.saver("step", every_n_train_steps=2), max_steps=2)
    runs.batch_size = 320
    with pytest.warns(zl.ZarrloaderWarning, match="leave out 1 step"):
        runs.fit(checkpoint="step2", max_epochs=1)


def test_a_data_loader_is_still_one_after_a_fit(built, tmp_path):
    runs = Runs(built[0], tmp_path, "wrapped")
    data = runs.data("train")
    runs.trainer(max_epochs=1).fit(Model(), data)
    copied = pickle.loads(pickle.dumps(data))
    assert type(copied) is DataLoader and isinstance(data, DataLoader)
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
