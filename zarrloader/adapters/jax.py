"""The adapter behind ``Loader.to_jax``, which puts batches on their devices ahead of the consumer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from zarrloader.adapters.conversion import is_sparse, is_text, times_as_integers
from zarrloader.adapters.data_parallel import follow_sharding, require_equal_parts
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.arrays import Array
from zarrloader.batches.spec import Batch
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.ranks import Ranks


def _narrowed(values: Array) -> Array:
    """The values in the type that JAX gives them unless x64 is enabled, such as float32 for float64."""
    dtype = values.dtype
    too_wide = 16 if dtype.kind == "c" else 8
    if dtype.itemsize != too_wide:
        return values
    with np.errstate(over="ignore"):
        return values.astype(f"{dtype.kind}{dtype.itemsize // 2}")


def _require_same_integers(name: str, wide: Array, narrow: Array) -> None:
    """A float is only rounded, but an integer that does not fit would become another number."""
    if wide.dtype.kind in "iu" and not np.array_equal(narrow, wide):
        raise UsageError(
            f"{name} has the value {wide[narrow != wide].flat[0]}, which does not fit JAX's {narrow.dtype}. Call "
            f'jax.config.update("jax_enable_x64", True), cast {name} in a transform, or leave it out of fields=.'
        )


def _global_shape(part: Array, parts: int) -> tuple[int, ...]:
    """The shape of the array that ``parts`` ranks make together, if each has a batch like ``part``."""
    if part.ndim:
        return (len(part) * parts, *part.shape[1:])
    if parts > 1:
        raise UsageError(
            "A batch holds an array without axes, which would differ between the processes that should share it. "
            "Let the transform give one value for each row."
        )
    return ()


class JaxBatches(Adapter):
    """Batches that the loader's threads have already put on their devices."""

    def __init__(self, source: BatchSource, sharding: Any) -> None:
        self._source = source
        self._sharding = sharding
        #: How many ranks' batches make one global batch. It is None if the sharding spans only this process.
        self._parts = self._follow_ranks()
        if self._parts:
            require_equal_parts(source, source.spec)
        self._spec = replace(source.spec, finish=self._put)
        self._warned: set[str] = set()
        #: The consumer's JAX settings. They are local to its thread, so the loader's threads must apply them again.
        self._x64 = False
        self._default_device: Any = None

    def _follow_ranks(self) -> int | None:
        parts = follow_sharding(self._source, self._sharding)
        if parts is None and jax.process_count() > 1:  # a TPU pod has several processes without jax.distributed
            self._source.rank_choice.follow(Ranks(jax.process_index(), jax.process_count(), "JAX's processes"))
        return parts

    def _put(self, batch: Batch) -> tuple[Any, list[str]]:
        """Put a batch on its devices, on a loader thread.

        Also return a description of each narrowing that changed values.
        """
        narrowed = []

        def put(path: Any, value: Any) -> Any:
            if is_sparse(value):
                value = value.toarray()
            if not isinstance(value, np.ndarray) or is_text(value):
                return value
            wide = times_as_integers(value)
            kept = wide if self._x64 else _narrowed(wide)
            if kept is not wide:
                name = jax.tree_util.keystr(path).strip("[']")
                _require_same_integers(name, wide, kept)
                if wide.dtype.kind in "fc":
                    narrowed.append(f"{name} from {wide.dtype} to {kept.dtype}")
            is_static = len(path) == 1 and self._spec.is_static(getattr(path[0], "key", None), kept)
            return self._place(kept, is_static)

        with jax.enable_x64(self._x64), jax.default_device(self._default_device):
            return jax.tree_util.tree_map_with_path(put, batch), narrowed

    def _place(self, value: Any, is_static: bool) -> Any:
        """Put one array on the devices. A static variable has no batch axis, so every device gets all of it."""
        sharding = self._sharding
        if isinstance(sharding, jax.sharding.NamedSharding):  # labels have fewer axes than images
            axes = jax.sharding.PartitionSpec(*sharding.spec[: 0 if is_static else value.ndim])
            sharding = jax.sharding.NamedSharding(sharding.mesh, axes, memory_kind=sharding.memory_kind)
        try:
            if self._parts is None:
                return jax.device_put(value, sharding)
            # Left to guess the global shape, JAX would join the processes' batches along every sharded axis.
            shape = value.shape if is_static else _global_shape(value, self._parts)
            return jax.make_array_from_process_local_data(sharding, value, shape)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(
                f"A batch of shape {value.shape} does not fit the sharding: {error}\n"
                'Use a batch size that the devices divide, with last="pad" or last="drop".'
            ) from error

    def __len__(self) -> int:
        self._follow_ranks()  # the loader may have served another sharding since
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self._follow_ranks()
        settings = jax.config.jax_enable_x64, jax.config.jax_default_device
        if settings != (self._x64, self._default_device):
            self._source.close()  # what was prefetched has the other width, or lies on the other device
            self._x64, self._default_device = settings
        batches = self._source.iterate(self._spec)
        if self._parts:
            require_equal_parts(self._source, self._spec)  # a loaded state changes what is left for the last step
        return self._warn(batches)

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
