"""JAX."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from zarrloader.adapters.protocol import Adapter, Batches, is_sparse
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.batches import Batch


class JaxBatches(Adapter):
    """Batches that the loader's threads have already put on their devices."""

    def __init__(self, loader: Batches, sharding: Any) -> None:
        self._loader, self._sharding = loader, sharding
        self._form = replace(loader._form, finish=self._put)
        self._warned: set[str] = set()
        self._x64 = False

    def _put(self, batch: Batch) -> tuple[Any, list[str]]:
        narrowed = []

        def put(path: Any, value: Any) -> Any:
            value = value.toarray() if is_sparse(value) else value
            if not isinstance(value, np.ndarray) or value.dtype.kind in "OU":
                return value
            value = value.view(np.int64) if value.dtype.kind in "mM" else value
            if not self._x64 and value.dtype.itemsize == (16 if value.dtype.kind == "c" else 8):
                with np.errstate(over="ignore"):
                    narrow = value.astype(f"{value.dtype.kind}{value.dtype.itemsize // 2}")
                # Labels and row numbers nearly always fit, and then nothing is lost.
                if value.dtype.kind in "fc" or not np.array_equal(narrow, value):
                    name = jax.tree_util.keystr(path).strip("[']")
                    narrowed.append(f"{name} from {value.dtype} to {narrow.dtype}")
                value = narrow
            return self._place(value)

        if self._x64 and not jax.config.jax_enable_x64:  # the consumer's setting holds for its thread only
            with jax.enable_x64():
                return jax.tree_util.tree_map_with_path(put, batch), narrowed
        return jax.tree_util.tree_map_with_path(put, batch), narrowed

    def _place(self, value: Any) -> Any:
        sharding = self._sharding
        if isinstance(sharding, jax.sharding.NamedSharding):  # labels have fewer axes than images
            sharding = jax.sharding.NamedSharding(
                sharding.mesh, jax.sharding.PartitionSpec(*sharding.spec[: value.ndim])
            )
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
            self._x64 = not self._x64
            self._loader.close()  # what was prefetched has the other width
        return self._warn(self._loader._iterate(self._form))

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
