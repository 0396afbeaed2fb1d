import gc
import json

import pytest
import transformers
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters.trainer_runs import Runs
from zarrloader.adapters.transformers import Trainer

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The Trainer collects garbage on every run, which would go through all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def runs(built, tmp_path):
    return Runs(built[0], tmp_path, "bare")


def flat(steps):
    return [row for rows in steps for row in rows]


@pytest.mark.parametrize("wrap", ["bare", "wrapped"])
def test_it_trains_evaluates_and_resumes(built, odd, tmp_path, wrap):
    runs = Runs(built[0], tmp_path, wrap)
    runs.check_training_and_resumes()
    runs.check_accumulation()
    runs.check_evaluation(odd)


def test_batches_that_a_worker_has_fetched_ahead_do_not_count(built, tmp_path):
    runs = Runs(built[0], tmp_path, "workers")
    runs.train(max_steps=4, save_strategy="steps", save_steps=4)
    assert runs.train(4, max_steps=7).model.trained == runs.steps[4:7]


def test_a_resume_keeps_the_manifest_and_the_seed_and_takes_another_batch_size(repo, tmp_path):
    runs = Runs(repo, tmp_path, "bare")
    expected = flat(repo.manifest().order("train", epoch).tolist() for epoch in range(3))
    runs.train(max_steps=7, save_strategy="steps", save_steps=7)
    repo.split({"train": 0.8, "test": 0.2}, seed=5, replace=True)
    trained = flat(runs.train(7, train=runs.data("train", 160, seed=3), max_steps=17).model.trained)
    assert trained == expected[960 + 400 :]


def test_a_checkpoint_without_the_loaders_state(runs, tmp_path):
    runs.train(max_steps=7, save_strategy="steps", save_steps=7)
    assert runs.train(7, ignore_data_skip=True).model.trained == runs.steps[5:13]  # the Trainer has 8 steps left
    path = tmp_path / "checkpoint-7/trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["zarrloader"]
    path.write_text(json.dumps(state))
    assert runs.train(7).model.trained == runs.steps[7:]


def test_it_mixes_with_other_trainers_and_takes_other_datasets(runs):
    class Other(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs | {"_row": -inputs["_row"]}, **options)

    class Both(Trainer, Other):
        pass

    assert flat(runs.train(kind=Both, max_steps=2).model.trained) == [-row for row in flat(runs.steps[:2])]
    samples = [{"_row": row, "label": 0} for row in range(20)]
    assert sorted(flat(runs.train(train=samples, num_train_epochs=1).model.trained)) == list(range(20))


def test_what_cannot_be_right_is_named(runs):
    with pytest.warns(zl.ZarrloaderWarning, match="from zarrloader.adapters.transformers import Trainer"):
        runs.trainer(transformers.Trainer)
    for data, words in [
        (runs.data("train", 50, last="pad"), "train on the padding"),
        (DataLoader(runs.data("train", 50)), "batch_size=None"),
        (runs.data("train", 50, transform=lambda batch: {"z": batch["x"]}), r"none of the batch's keys, \['z'\]"),
        (runs.data("train", 50, transform=lambda batch: (batch["x"],)), "takes dicts"),
    ]:
        with pytest.raises(zl.ZarrloaderError, match=words):
            runs.train(train=data)
    with pytest.raises(zl.ZarrloaderError, match="count the padding"):
        runs.trainer().evaluate(runs.data("test", 50, last="pad"))
    trainer = runs.trainer(eval_strategy="steps", eval_steps=1)
    trainer.eval_dataset = trainer.train_dataset
    with pytest.raises(zl.ZarrloaderError, match="second loader"):
        trainer.train()
    trainer = runs.trainer()
    trainer.data_collator = list
    with pytest.warns(zl.ZarrloaderWarning, match="data_collator is not used"):
        trainer.evaluate()
