"""JAX."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
import numpy as np

from zarrloader.adapters.conversion import is_sparse, is_text, times_as_integers
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.arrays import Array
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.batch_spec import Batch, BatchSpec


def _enable_x64() -> Any:
    if hasattr(jax, "enable_x64"):
        return jax.enable_x64()
    return import_module("jax.experimental").enable_x64()  # before JAX 0.8


def _narrowed(values: Array) -> Array:
    """The values as JAX keeps them without x64."""
    dtype = values.dtype
    too_wide = 16 if dtype.kind == "c" else 8
    if dtype.itemsize != too_wide:
        return values
    with np.errstate(over="ignore"):
        return values.astype(f"{dtype.kind}{dtype.itemsize // 2}")


def _loses_values(wide: Array, narrow: Array) -> bool:
    if narrow is wide:
        return False
    # Labels and row numbers nearly always fit, and then nothing is lost.
    return wide.dtype.kind in "fc" or not np.array_equal(narrow, wide)


def _require_one_shape(spec: BatchSpec) -> None:
    """JAX takes for granted that the processes' parts of an array are alike."""
    shaping = spec.shaping
    is_fixed = shaping.ragged == "pad" and shaping.max_length is not None and shaping.max_length <= shaping.pad_multiple
    left_to_vary = [
        form
        for form in spec.forms
        if form.content != "bytes" and form.shape.count(None) > (is_fixed and form.name in shaping.measured)
    ]
    if shaping.max_tokens or (left_to_vary and not spec.is_transformed):
        raise UsageError(
            "A sharding across processes needs batches of one shape on all of them. Leave max_tokens out, and set "
            "max_length and pad_multiple to the same number, or for images, image_size."
        )


class JaxBatches(Adapter):
    """Batches that the loader's threads have already put on their devices."""

    def __init__(self, source: BatchSource, sharding: Any) -> None:
        if not getattr(sharding, "is_fully_addressable", True):
            _require_one_shape(source.spec)
        self._source = source
        self._sharding = sharding
        self._spec = replace(source.spec, finish=self._put)
        self._warned: set[str] = set()
        self._x64 = False

    def _put(self, batch: Batch) -> tuple[Any, list[str]]:
        """Runs on a loader thread. Gives the batch, and words for each narrowing that changed values."""
        narrowed = []

        def put(path: Any, value: Any) -> Any:
            if is_sparse(value):
                value = value.toarray()
            if not isinstance(value, np.ndarray) or is_text(value):
                return value
            wide = times_as_integers(value)
            kept = wide if self._x64 else _narrowed(wide)
            if _loses_values(wide, kept):
                name = jax.tree_util.keystr(path).strip("[']")
                narrowed.append(f"{name} from {wide.dtype} to {kept.dtype}")
            return self._place(kept)

        if self._x64 and not jax.config.jax_enable_x64:  # the consumer's setting holds for its thread only
            with _enable_x64():
                return jax.tree_util.tree_map_with_path(put, batch), narrowed
        return jax.tree_util.tree_map_with_path(put, batch), narrowed

    def _place(self, value: Any) -> Any:
        sharding = self._sharding
        if isinstance(sharding, jax.sharding.NamedSharding):  # labels have fewer axes than images
            axes = jax.sharding.PartitionSpec(*sharding.spec[: value.ndim])
            sharding = jax.sharding.NamedSharding(sharding.mesh, axes)
        try:
            if getattr(sharding, "is_fully_addressable", True):
                return jax.device_put(value, sharding)
            return jax.make_array_from_process_local_data(sharding, value)
        except ValueError as error:
            raise UsageError(
                f"A batch of shape {value.shape} does not fit the sharding: {error}\n"
                'Use a batch size that the devices divide, with last="pad" or last="drop".'
            ) from error

    def __iter__(self) -> Iterator[Any]:
        if self._x64 != jax.config.jax_enable_x64:
            self._x64 = jax.config.jax_enable_x64
            self._source.close()  # what was prefetched has the other width
        return self._warn(self._source.iterate(self._spec))

    def _warn(self, batches: Any) -> Iterator[Any]:
        with closing(batches):
            for batch, narrowed in batches:
                if fresh := [change for change in narrowed if change not in self._warned]:
                    self._warned.update(fresh)
                    warnings.warn(
                        f"JAX narrows {', '.join(fresh)}, which changes values. Keep them with "
                        'jax.config.update("jax_enable_x64", True), or cast them in a transform or at ingest.',
                        ZarrloaderWarning,
                        stacklevel=2,
                    )
                yield batch
