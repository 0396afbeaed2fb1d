"""The adapter behind ``Loader.to_tf``, which wraps a loader in a ``tf.data.Dataset``."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from zarrloader.adapters.conversion import (
    Keys,
    as_tuples,
    is_sparse,
    is_text,
    leaves,
    map_leaves,
    times_as_integers,
    with_more_padding,
)
from zarrloader.adapters.data_parallel import follow_distribution, shards_datasets
from zarrloader.adapters.protocol import BatchSource
from zarrloader.arrays import common_shape, fits
from zarrloader.batches.spec import Batch, BatchSpec
from zarrloader.errors import UsageError
from zarrloader.loader.ranks import from_tf_config


def _ragged_tensor(samples: list[Any], rank: int, tail: tuple[int, ...]) -> Any:
    """Join samples whose first ``rank`` axes vary in size, and whose other axes have the shape ``tail``."""
    shapes = np.array([sample.shape for sample in samples], np.int64).reshape(len(samples), -1 if samples else rank)
    lengths = [np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) for axis in range(rank)]
    values = np.concatenate([sample.reshape(-1, *tail) for sample in samples] or [np.zeros((0, *tail))])
    return tf.RaggedTensor.from_nested_row_lengths(times_as_integers(values), lengths, validate=False)


def _with_ragged_tensors(batch: Any, spec: BatchSpec) -> Any:
    """Turn the lists of ``ragged="list"`` into ragged tensors, since a dataset's elements need a fixed structure."""
    if spec.shaping.ragged != "list" or not isinstance(batch, dict):
        return batch
    shapes = {form.name: form.shape for form in spec.forms}

    def converted(name: str, samples: list[Any]) -> Any:
        stored = shapes.get(name, ())
        is_as_stored = None in stored and all(fits(sample.shape, stored) for sample in samples)
        rank = len(stored) - stored[::-1].index(None) if is_as_stored else samples[0].ndim
        return _ragged_tensor(samples, rank, stored[rank:] if is_as_stored else ())

    return {name: converted(name, value) if isinstance(value, list) else value for name, value in batch.items()}


def _leaf(value: Any) -> Any:
    """Convert one value of a batch into something that TensorFlow accepts."""
    if isinstance(value, tf.RaggedTensor):
        return value
    if is_sparse(value):
        entries = value.tocoo()
        indices = np.stack([entries.row, entries.col], axis=1).astype(np.int64)
        return tf.SparseTensor(indices, entries.data, entries.shape)
    value = np.asarray(value)
    if is_text(value):
        texts = [text or "" for text in value.reshape(-1).tolist()]  # a tensor cannot hold None
        return np.array(texts, object).reshape(value.shape)
    return times_as_integers(value)


def _tensor_spec(batch_size: int | None, value: Any, longer: Any) -> Any:
    """The type and shape of one value.

    ``longer`` is the same value with more padding, which shows the axes that vary.
    """
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec((batch_size, *value.shape[1:]), value.dtype, value.ragged_rank)
    shape = (batch_size, *common_shape([tuple(value.shape[1:]), tuple(longer.shape[1:])])) if len(value.shape) else ()
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, value.dtype)
    return tf.TensorSpec(shape, tf.string if value.dtype == object else value.dtype)


def _elements(spec: BatchSpec, x: Keys | None, y: Keys | None) -> BatchSpec:
    """A spec whose batches are dicts, the inputs alone, or tuples as Keras takes them."""
    if x is not None or y is not None:
        spec = as_tuples(spec, x, y)
    to_tuple = spec.finish

    def finish(batch: Batch) -> Any:
        element = batch = _with_ragged_tensors(batch, spec)
        if to_tuple is not None:
            element = to_tuple(batch)[0] if y is None else to_tuple(batch)
        return map_leaves(_leaf, element)

    return replace(spec, finish=finish, finish_is_quick=False)


def _follow_frameworks(source: BatchSource, spec: BatchSpec) -> None:
    """Set the loader's ranks from ``TF_CONFIG`` or from Keras's distribution.

    That has to happen now. Keras shows its distribution only to the thread that set it, so the threads of tf.data
    cannot look it up later.
    """
    if workers := from_tf_config():
        source.rank_choice.follow(workers)
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "distribution"):
        return
    distribution, asked = keras.distribution.distribution(), source.rank_choice.asked
    if asked[1] == 1 and shards_datasets(distribution):  # the user leaves the sharding to Keras
        return
    follow_distribution(source, spec, distribution)
    _, world_size, origin = source.rank_choice.resolve()
    if distribution is None and world_size > 1 and origin == f"{keras.backend.backend()}.distributed":
        raise UsageError(
            "Keras runs on several processes and has no distribution yet. One that is set later could shard the "
            "dataset again and lose rows. Call to_tf() after setting it. If there will be none, give the loader "
            "rank and world_size."
        )


class _PassGenerator:
    """The generator function behind ``repeat().take(steps)``. Each call is one pass of the loader.

    The dataset needs a known length, but a resumed pass is shorter, which ``assert_cardinality`` would refuse.
    ``repeat().take(steps)`` reports the same length, and ends early if a call yields nothing. So after a short pass,
    the next call is empty. If ``steps`` is None, the dataset has no length and is just this generator.
    """

    def __init__(self, source: BatchSource, spec: BatchSpec, steps: int | None) -> None:
        self._source = source
        self._spec = spec
        self._steps = steps
        self._world_size = source.rank_choice.resolve().world_size
        self._owes_empty_round = False

    def __call__(self) -> Iterator[Any]:
        if self._owes_empty_round:
            self._owes_empty_round = False
            return
        if self._source.rank_choice.resolve().world_size != self._world_size:
            raise UsageError("The number of ranks has changed. Call to_tf() after the processes have joined.")
        if self._steps is not None and self._source.pass_length() > self._steps:
            raise UsageError("A loaded state has made epochs longer than the dataset. Load it before calling to_tf().")
        count = 0
        with closing(self._source.iterate(self._spec)) as batches:
            for count, batch in enumerate(batches, 1):
                if count == self._steps:  # `take` will not come back for the end
                    self._source.position.end_if_handed_all()
                yield batch
        self._owes_empty_round = 0 < count < (self._steps or 0)


def _signature(source: BatchSource, spec: BatchSpec) -> Any:
    """The ``output_signature`` of the dataset, found from example batches."""
    is_flat = spec.varies and spec.shaping.ragged == "flat"
    batch_size = None if spec.is_transformed or is_flat else source.fixed_batch_size
    example, more_padded = source.example(spec), with_more_padding(spec)
    longer = iter(leaves(source.example(more_padded) if more_padded else example))
    signature = map_leaves(lambda value: _tensor_spec(batch_size, value, next(longer)), example)
    for key, values in example.items() if isinstance(example, dict) else ():
        if source.spec.is_static(key, values):
            if from_tf_config():
                raise UsageError(
                    f"tf.distribute would cut {key} along its first axis, as if that were the batch's. "
                    "Give to_tf the inputs as x, which repeats it for each sample."
                )
            signature[key] = tf.TensorSpec(values.shape, signature[key].dtype)
    return signature


def make_dataset(source: BatchSource, x: Keys | None, y: Keys | None) -> Any:
    spec = _elements(source.spec, x, y)
    _follow_frameworks(source, spec)
    # On several workers tf.distribute cuts each batch again, so len(dataset) steps would be part of an epoch.
    workers = from_tf_config()
    steps = None if workers and workers.world_size > 1 else source.pass_length()
    signature = _signature(source, spec)
    rounds = tf.data.Dataset.from_generator(_PassGenerator(source, spec, steps), output_signature=signature)
    dataset = rounds if steps is None else rounds.repeat().take(steps)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Hidden read-ahead would make the state count batches that nobody has been given.
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
