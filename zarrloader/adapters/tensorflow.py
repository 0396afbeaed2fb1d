"""tf.data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from zarrloader.adapters.protocol import Batches, Keys, as_tuples, is_sparse, map_leaves
from zarrloader.loader.batches import Batch
from zarrloader.loader.cursor import ENDED


def _leaf(value: Any) -> Any:
    if is_sparse(value):
        entries = value.tocoo()
        return tf.SparseTensor(
            np.stack([entries.row, entries.col], axis=1).astype(np.int64), entries.data, entries.shape
        )
    value = np.asarray(value)
    if value.dtype.kind in "OU":
        return np.array([text or "" for text in value.reshape(-1).tolist()], object).reshape(value.shape)
    return value.view(np.int64) if value.dtype.kind in "mM" else value


def make_dataset(loader: Batches, x: Keys | None, y: Keys | None) -> Any:
    shaped = loader._form if x is None and y is None else as_tuples(loader._form, x, y)

    def finish(batch: Batch) -> Any:
        value: Any = shaped.finish(batch) if shaped.finish else batch
        return map_leaves(_leaf, value[0] if shaped.finish and y is None else value)

    form, sampler = replace(shaped, finish=finish), loader.sampler
    rows = None if sampler._last == "keep" or form.transform else sampler._batch_size

    def spec(value: Any) -> Any:
        shape = (rows, *value.shape[1:]) if len(value.shape) else ()
        if isinstance(value, tf.SparseTensor):
            return tf.SparseTensorSpec(shape, value.dtype)
        return tf.TensorSpec(shape, tf.string if value.dtype == object else value.dtype)

    steps, cut_short = len(loader), [False]

    def batches() -> Iterator[Any]:
        if cut_short[0]:
            cut_short[0] = False
            return
        count = 0
        with closing(loader._iterate(form)) as one_pass:
            for count, batch in enumerate(one_pass, 1):
                if count == steps:  # `take` will not come back for the end
                    sampler._cursor.slots[ENDED] = sampler._cursor.handed_all
                yield batch
        cut_short[0] = 0 < count < steps

    signature = map_leaves(spec, loader._example(form))
    # A resumed pass is shorter than the cardinality, which `assert_cardinality` would refuse. This has
    # the same cardinality, and ends early when `repeat` is given an empty round.
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature).repeat().take(steps)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Hidden read-ahead would make the state count batches that nobody has been given.
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
