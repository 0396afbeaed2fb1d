"""The xarray engine: every field as a lazy dense variable, read and checked by our own reader."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

# xarray imports every installed engine whenever it opens anything, so the package's own modules
# are imported only once this engine is used.


def open_lazily(repository: Any, split: str | None, manifest: Any) -> xr.Dataset:
    return xr.open_dataset(repository, engine=Backend, split=split, manifest=manifest, cache=False)


class Backend(BackendEntrypoint):
    description = "Open a zarrloader repository, with sparse fields, categories and splits"
    open_dataset_parameters = ("filename_or_obj", "drop_variables", "split", "manifest", "storage_options")

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        split: str | None = None,
        manifest: Any = None,
        storage_options: Any = None,
    ) -> xr.Dataset:
        from zarrloader import api
        from zarrloader.explore.dataset import build_dataset
        from zarrloader.repository import Repository

        opened = filename_or_obj
        if not isinstance(opened, Repository):
            opened = api.open(opened, storage_options=storage_options)
        dataset = build_dataset(opened._manifest(manifest or "default"), split)
        return dataset.drop_vars(drop_variables or [], errors="ignore")
