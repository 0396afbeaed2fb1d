"""Ingest arrays and tables into Zarr, and train on shuffled batches.

The public interface is the names below, those of ``zarrloader.formats``, and ``adapters.transformers.Trainer``.
Every other submodule is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from zarrloader.errors import ZarrloaderError, ZarrloaderWarning

if _TYPE_CHECKING:
    from zarrloader.api import ingest, inspect, mix, open, write
    from zarrloader.loader.loader import Loader
    from zarrloader.manifest.manifest import Manifest
    from zarrloader.repository import Repository
    from zarrloader.samples.patch_options import Patches
    from zarrloader.store.schema import Field

__version__ = "0.2.0"
__all__ = [
    "Field",
    "Loader",
    "Manifest",
    "Patches",
    "Repository",
    "ZarrloaderError",
    "ZarrloaderWarning",
    "ingest",
    "inspect",
    "mix",
    "open",
    "write",
]
_HOMES = {
    "Field": "store.schema",
    "Loader": "loader.loader",
    "Manifest": "manifest.manifest",
    "Patches": "samples.patch_options",
    "Repository": "repository",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that ingest workers and shell completion start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'zarrloader' has no attribute {name!r}")
    return getattr(_import_module(f"zarrloader.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
