"""Runs of Hugging Face's Trainer that check themselves, on one rank or as one of several."""

import numpy as np
import torch
import transformers

from tests.adapters.lightning_runs import EPOCHS, GLOBAL_BATCH, WRAPS, planned
from zarrloader.adapters.transformers import Trainer

transformers.logging.set_verbosity_error()


class Model(torch.nn.Module):
    """It predicts each row's number, and its loss is their mean."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained = []

    def forward(self, _row, labels):
        if self.training:
            self.trained.append(_row.tolist())
        return {"loss": _row.double().mean().float() + 0 * self.weight, "logits": _row[:, None]}


class Runs:
    def __init__(self, repo, folder, wrap, rank=0, world_size=1):
        self.repo, self.folder, self.wrap = repo, folder, WRAPS[wrap]
        self.batch_size = GLOBAL_BATCH // world_size
        self.steps = planned(repo, "train", self.batch_size, EPOCHS, rank, world_size)

    def data(self, split, batch_size, **options):
        return self.wrap(self.repo.loader(split, batch_size, return_rows=True, **options).to_torch())

    def trainer(self, kind=Trainer, train=None, compute_metrics=None, **options):
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        options = quiet | {"num_train_epochs": EPOCHS, "save_strategy": "no"} | options
        trainer = kind(
            Model(),
            transformers.TrainingArguments(self.folder, **options),
            train_dataset=self.data("train", self.batch_size) if train is None else train,
            eval_dataset=self.data("test", 50),
            compute_metrics=compute_metrics,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def train(self, step=None, **options):
        trainer = self.trainer(**options)
        trainer.train(step and str(self.folder / f"checkpoint-{step}"))
        return trainer

    def check_training_and_resumes(self):
        trainer = self.train(save_strategy="steps", save_steps=1, eval_strategy="steps", eval_steps=4)
        assert trainer.model.trained == self.steps
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert len(losses) >= 3
        np.testing.assert_allclose(losses, self.repo.manifest().rows("test").mean(), rtol=1e-5)
        for step in (7, 9, 10):
            assert self.train(step).model.trained == self.steps[step:], step

    def check_accumulation(self):
        """An epoch's five batches make three updates."""
        options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
        assert self.train(max_steps=4, **options).model.trained == self.steps[:7]
        for step, batches in [(3, 5), (4, 7)]:
            assert self.train(step, gradient_accumulation_steps=2).model.trained == self.steps[batches:], step

    def check_evaluation(self, repo):
        """``repo`` has an odd number of test rows, so that two ranks' last batches differ."""
        rows, labels = repo.manifest().rows("test"), repo.categories("label")
        assert len(rows) % 2
        for options in ({}, {"world_size": 1}):
            output = self.trainer().predict(self.wrap(repo.loader("test", 50, return_rows=True, **options).to_torch()))
            assert output.predictions[:, 0].tolist() == rows.tolist()
            assert [labels[code] for code in output.label_ids] == repo.read(rows)["label"].tolist()
            np.testing.assert_allclose(output.metrics["test_loss"], rows.mean(), rtol=1e-5)

        seen = []

        def count(batch, compute_result):
            seen.extend(batch.predictions[:, 0].tolist())
            return {"rows": len(seen)} if compute_result else {}

        trainer = self.trainer(compute_metrics=count, batch_eval_metrics=True)
        data = self.wrap(repo.loader("test", 50, return_rows=True).to_torch())
        assert trainer.evaluate({"odd": data})["eval_odd_rows"] == len(rows) and seen == rows.tolist()
