"""The xarray engine "zarrloader", through which ``xr.open_dataset`` and ``repo.to_xarray`` open a repository lazily."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import xarray as xr
from xarray.backends import BackendEntrypoint

# xarray imports every installed engine whenever it opens anything, so the package's own modules
# are imported only once this engine is used.


@runtime_checkable
class _OpensItself(Protocol):
    """Matches a ``Repository``, which users may give xarray in place of a path. That class lies in a higher layer."""

    def to_xarray(self, split: str | None, manifest: Any) -> xr.Dataset: ...


def open_lazily(store: Any, split: str | None, manifest: Any) -> xr.Dataset:
    return xr.open_dataset(store, engine=Backend, split=split, manifest=manifest, cache=False)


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
        if isinstance(filename_or_obj, _OpensItself):
            dataset = filename_or_obj.to_xarray(split, manifest)
        else:
            dataset = _open(filename_or_obj, storage_options, split, manifest)
        return dataset.drop_vars(drop_variables or [], errors="ignore")


def _open(store: Any, storage_options: Any, split: str | None, manifest: Any) -> xr.Dataset:
    """Open a ``Store``, or the path of one, as a dataset."""
    from zarrloader.explore.dataset import build_dataset
    from zarrloader.manifest.manifest import find_manifest
    from zarrloader.manifest.split_view import SplitView, split_views
    from zarrloader.manifest.versions_in_use import VersionsInUse
    from zarrloader.storage import open_storage
    from zarrloader.store.catalogue import read_catalogue
    from zarrloader.store.store import Store

    if not isinstance(store, Store):
        storage = open_storage(store, storage_options)
        store = Store(storage, read_catalogue(storage))
    chosen = find_manifest(VersionsInUse(store), "default" if manifest is None or manifest == "" else manifest)
    shown = None if split is None else SplitView(chosen, split)
    return build_dataset(chosen.store, split_views(chosen), shown)
