import gc
import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters.lightning_runs import SizedWrapper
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
    with pytest.raises(zl.ZarrloaderError, match="from zarrloader.adapters.transformers import Trainer"):
        runs.train(kind=transformers.Trainer)
    for data, words in [
        (runs.data("train", 50, last="pad"), "train on the padding"),
        (SizedWrapper(runs.data("train", 50)), "wrapper around a loader"),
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


class Recorder(torch.nn.Linear):
    def forward(self, input_ids, attention_mask=None, labels=None):
        self.seen = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
        return {"loss": self.weight.sum()}


def model_inputs(dataset, folder, collator=None):
    """What the model gets in one step over the whole dataset, as comparable data."""
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, max_steps=1, train_sampling_strategy="sequential", **quiet)
    model = Recorder(1, 1)
    Trainer(model, arguments, train_dataset=dataset, data_collator=collator).train()
    return {name: (values.dtype, values.tolist()) for name, values in model.seen.items() if values is not None}


@pytest.fixture(scope="module")
def tokenizer():
    """As in RoBERTa, 0 is a token and 1 pads."""
    words = tokenizers.models.WordLevel({"<s>": 0, "<pad>": 1, "a": 2}, unk_token="<s>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>")


@pytest.mark.parametrize(
    "labels", [np.arange(4, dtype="u1"), np.arange(4.0), np.eye(4, dtype="i4")], ids=["classes", "numbers", "tags"]
)
def test_labels_are_cast_as_the_default_collator_casts_them(tmp_path, labels):
    ids = np.ones((4, 3), "i8")
    dataset = zl.write({"input_ids": ids, "label": labels}, tmp_path / "r").loader(shuffle=False).to_torch()
    rows = [{"input_ids": row, "label": label.tolist()} for row, label in zip(ids, labels)]
    assert model_inputs(dataset, tmp_path) == model_inputs(rows, tmp_path)


@pytest.mark.parametrize(
    "make_collator",
    [
        transformers.DataCollatorWithPadding,
        lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    ],
)
def test_a_collator_gets_the_rows_without_the_loaders_padding(tmp_path, tokenizer, make_collator):
    ids = [np.full(length, 2, "u2") for length in (1, 3, 5, 2)]
    dataset = zl.write({"input_ids": ids}, tmp_path / "r").loader(shuffle=False).to_torch()
    rows, collator = [{"input_ids": row.tolist()} for row in ids], make_collator(tokenizer)
    assert model_inputs(dataset, tmp_path, collator) == model_inputs(rows, tmp_path, collator)


def test_a_transform_that_drops_the_lengths_must_make_the_mask(tmp_path, tokenizer):
    repo = zl.write({"tokens": [np.full(length, 2) for length in (1, 2)]}, tmp_path / "r")

    def inputs(transform):
        dataset = repo.loader(shuffle=False, transform=transform).to_torch()
        return model_inputs(dataset, tmp_path, transformers.DataCollatorWithPadding(tokenizer))

    with pytest.raises(zl.ZarrloaderError, match="where the rows end"):
        inputs(lambda batch: {"input_ids": batch["tokens"]})
    masked = inputs(lambda batch: {"input_ids": batch["tokens"], "attention_mask": batch["tokens"] > 0})
    assert masked["attention_mask"] == (torch.bool, [[True, False], [True, True]])
