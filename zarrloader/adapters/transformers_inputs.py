"""Turns a batch into a model's arguments, as Hugging Face's ``Trainer`` would with the same rows."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from zarrloader.batches.spec import BatchSpec
from zarrloader.errors import UsageError
from zarrloader.store.sizes import LENGTH


class ModelInputs:
    """Drops the keys that the model does not take, and runs the Trainer's collator if it has anything left to do."""

    def __init__(self, trainer: Any, spec: BatchSpec) -> None:
        self._spec = spec
        self._collator = trainer.data_collator
        self._label_names = trainer.label_names
        self._accepted: set[str] | None = None
        if trainer.args.remove_unused_columns:
            model = trainer.model
            inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT wraps the model
            self._accepted = {*inspect.signature(inner.forward).parameters, "label", "label_ids", *self._label_names}

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"The Trainer takes dicts, and the loader's transform gave a {type(batch).__name__}. Return a dict."
            )
        inputs = {name: values for name, values in batch.items() if self._accepted is None or name in self._accepted}
        if not inputs:
            raise UsageError(
                f"The model takes none of the batch's keys, {list(batch)}. Rename them in the loader's transform."
            )
        if self._needs_collator(inputs):
            return dict(self._collator(self._rows(inputs, batch)))
        return self._with_labels(inputs)

    def _needs_collator(self, inputs: dict[str, Any]) -> bool:
        """Whether the collator must run.

        The batch is stacked already, so one that only stacks and pads often need not.
        """
        if type(self._collator) is transformers.DataCollatorWithPadding:
            is_padded_by_user = self._spec.is_transformed and "attention_mask" in inputs
            return self._collator.tokenizer.model_input_names[0] in inputs and not is_padded_by_user
        is_default = self._collator is transformers.default_data_collator
        return not (is_default or type(self._collator) is transformers.DefaultDataCollator)

    def _with_labels(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Rename and cast the label as the default collator does."""
        for name in ("label", "label_ids"):
            if name in inputs and "labels" not in inputs and name not in self._label_names:
                labels = torch.as_tensor(inputs.pop(name))
                are_classes = not labels.is_floating_point() and (labels.ndim == 1 or name == "label_ids")
                inputs["labels"] = labels.long() if are_classes else labels.float()
        return inputs

    def _rows(self, inputs: dict[str, Any], batch: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The samples of a batch, without the loader's padding."""
        spec = self._spec
        columns = {name: list(values) for name, values in inputs.items() if not spec.is_static(name, values)}
        statics = {name: values for name, values in inputs.items() if name not in columns}
        padded = [name for name in inputs if name + LENGTH in batch]
        is_marked = padded or "attention_mask" in inputs or spec.shaping.ragged == "list"
        if spec.varies and (spec.shaping.ragged == "flat" or not is_marked):
            raise UsageError(
                f"The Trainer's {type(self._collator).__name__} needs each row without padding, but the batch does not "
                'say where the rows end. Make the loader with ragged="list", or let a transform that renames a field '
                "rename its _length too. If the transform does the collator's work, pass "
                "data_collator=transformers.default_data_collator."
            )
        for name in padded:
            columns[name] = [row[:length] for row, length in zip(columns[name], batch[name + LENGTH].tolist())]
        return [dict(zip(columns, values)) | statics for values in zip(*columns.values(), strict=True)]
