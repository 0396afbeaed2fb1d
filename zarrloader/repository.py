"""The object that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from zarrloader import views
from zarrloader.arrays import Array
from zarrloader.errors import ManifestError, RowError, UsageError
from zarrloader.ingestion.compare import verify_sources
from zarrloader.loader.batches import Batch, Form
from zarrloader.loader.loader import Loader
from zarrloader.loader.sampler import Sampler
from zarrloader.loader.timing import time_epoch
from zarrloader.manifest.check import check_manifest
from zarrloader.manifest.manifest import Manifest
from zarrloader.manifest.splitting import commit_file, commit_split
from zarrloader.manifest.versions import Versions, parse_ref
from zarrloader.sampling.steps import Last
from zarrloader.storage import Location
from zarrloader.store.catalogue import FORMAT
from zarrloader.store.schema import Field, field_type, sample_bytes
from zarrloader.store.store import Store
from zarrloader.store.verify import verify_store
from zarrloader.text import format_shape, format_size, plural


class Repository:
    """A store of samples with its manifests. Get one from ``open`` or ``ingest``.

    It shows the rows that were there when it was opened, and can be pickled.
    """

    def __init__(self, store: Store, storage_options: Mapping[str, Any] | None = None) -> None:
        self._store, self._storage_options = store, storage_options
        self._versions = Versions(store.storage)

    def __len__(self) -> int:
        return self._store.rows

    @property
    def path(self) -> str:
        """The path or URL, without credentials."""
        return self._store.storage.url

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field by name, with its sample shape, dtype and layout."""
        return MappingProxyType(self._store.fields)

    def read(self, rows: int | slice | Iterable[int], fields: str | Iterable[str] | None = None) -> dict[str, Array]:
        """Any rows as dense arrays, in the order asked for. Text is ``str``; missing is None or NaN.

        Parameters
        ----------
        rows : slice, or row numbers
            Negative numbers count from the end. A boolean mask works too.
        fields : str or list of str, optional
            By default all of them.
        """
        store, numbers = self._store, _row_numbers(rows, len(self))
        out = {}
        for field in store.pick(store.fields if fields is None else fields):
            out[field.name] = store.decode(field, store.dense(field, numbers))
        return out

    def categories(self, field: str) -> list[str]:
        """A categorical field's text, by code. In batches, the code -1 is a missing value."""
        return self._store.categories(field).tolist()

    def feature_names(self, field: str) -> list[str] | None:
        """The names of a 2-D field's columns, such as genes, if its sources had any."""
        names = self._store.features(field)
        return None if names is None else names.tolist()

    def manifest(self, ref: str = "default") -> Manifest:
        """The latest version of ``"NAME"``, or exactly ``"NAME@VERSION"``."""
        return Manifest(self._store, self._versions.resolve(ref), pinned=parse_ref(ref)[1] is not None)

    def _manifest(self, manifest: str | Manifest) -> Manifest:
        if isinstance(manifest, str):
            return self.manifest(manifest)
        if manifest._store.storage.url != self.path:
            raise ManifestError(
                f"That manifest belongs to {manifest._store.storage.url}. "
                "To use it here: repo.commit(manifest.export())"
            )
        return Manifest(self._store, manifest._document, pinned=True)

    def manifests(self) -> list[Manifest]:
        """The latest version of every manifest."""
        return [
            Manifest(self._store, self._versions.load(name, max(numbers)))
            for name, numbers in self._versions.list().items()
        ]

    def split(
        self,
        ratios: Mapping[str, float] | str | None = None,
        *,
        stratify: str | None = None,
        group: str | None = None,
        unit: str = "row",
        within: str | None = None,
        replace: bool = False,
        holdout: str | Iterable[str] | None = None,
        by: str | None = None,
        folds: int | None = None,
        seed: int | None = None,
        name: str = "default",
        message: str | None = None,
        epochs: int | None = None,
        window: int | str | None = None,
        lanes: int | None = None,
    ) -> Any:
        """Divide the rows, and commit the result as the next version of a manifest. No data is copied.

        Give one of ``ratios``, ``holdout``, ``by`` and ``folds``, or none to change only the order.

        Parameters
        ----------
        ratios : dict
            Each split's share. Counts are exact to the row.
        stratify : str, optional
            A field whose class shares every split keeps.
        group : str, optional
            A field whose values each stay within one split.
        unit : {"row", "block"}
            Whole blocks make each split the cheapest to read.
        within : str, optional
            Divide only this split.
        replace : bool
            Allow redrawing splits that the sources declared.
        holdout : str or list of str
            Conditions. Rows that meet them all are test, the rest train.
        by : str
            A field that gives one split for each value.
        folds : int
            Make the manifests ``NAME-fold0`` and so on, each with train and test.
        seed : int, optional
            For the draw (default 0) and for the order of every epoch.
        name : str
            A new name starts from the latest ``default``.
        message : str, optional
        epochs : int, optional
            How many epochs to record; 10 at first.
        window : str or int, optional
            The memory in which rows are mixed, such as ``"256MB"``. A loader holds two windows.
        lanes : int, optional
            Best a multiple of every world size that you will use.

        Returns
        -------
        Manifest
            Or, with ``folds``, a list of them.
        """
        store = self._store.newest()
        draw = {"stratify": stratify, "group": group, "unit": None if unit == "row" else unit}
        documents = commit_split(
            store, name, ratios, holdout, by, folds, draw, within,
            redraw=replace, message=message, epochs=epochs, window=window, lanes=lanes, seed=seed,
        )  # fmt: skip
        manifests = [Manifest(store, document) for document in documents]
        return manifests if folds else manifests[0]

    def commit(self, edited: Location | Mapping[str, Any], message: str | None = None) -> Manifest:
        """Commit an exported manifest, edited or not, as the next version of its name.

        Parameters
        ----------
        edited : path, JSON text or dict
        message : str, optional
        """
        store = self._store.newest()
        return Manifest(store, commit_file(store, edited, message))

    def loader(
        self,
        split: str | None = None,
        batch_size: int = 256,
        *,
        manifest: str | Manifest = "default",
        fields: str | Iterable[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        last: Last = "keep",
        return_rows: bool = False,
        sparse: bool = False,
        balance: str | None = None,
        transform: Callable[[Batch], Batch] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
    ) -> Loader:
        """Batches of a split, as dicts of writable NumPy arrays with categories as int64 codes.

        Parameters
        ----------
        split : str, optional
            By default the only split, or else ``"train"``.
        batch_size : int
            Rows for each rank in each step.
        manifest : str or Manifest
            The loader keeps the version that it opened.
        fields : str or list of str, optional
            By default the numeric and categorical fields, without provenance.
        shuffle : bool, optional
            By default store order for test, eval, val and the like, and shuffled otherwise.
        seed : int, optional
            Another order of the same rows. It is kept in the state.
        last : {"keep", "drop", "pad"}
            What to do with a short last step. Padding adds the mask ``batch["_valid"]``.
        return_rows : bool
            Add the row numbers as ``batch["_row"]``; -1 for padding.
        sparse : bool
            Give sparse fields as ``scipy.sparse.csr_array``.
        balance : str, optional
            A field whose classes are drawn equally often.
        transform : callable, optional
            Maps a batch to a batch. It runs on the loader's threads, several batches at a time.
        rank, world_size : int, optional
            By default from the framework's distributed state or the launcher's variables.
        threads : int, optional
            For decoding and gathering. By default from the cores, and at most 8.
        """
        chosen = self._manifest(manifest)
        if split is None:
            split = next(iter(chosen.splits)) if len(chosen.splits) == 1 else "train"
        if transform is not None and not callable(transform):
            raise UsageError("transform must be a function that takes a batch and returns one.")
        picked = chosen._store.training_fields() if fields is None else chosen._store.pick(fields)
        sampler = Sampler(chosen, split, batch_size, shuffle, seed, last, balance, rank, world_size)
        form = Form(tuple(picked), return_rows, sparse, int(batch_size) if last == "pad" else None, transform)
        return Loader(sampler, form, threads)

    def bench(self, split: str | None = None, batch_size: int = 256, **options: Any) -> dict[str, Any]:
        """Time one epoch of ``loader(split, batch_size, **options)``, and return the figures."""
        options.setdefault("world_size", 1)
        with self.loader(split, batch_size, **options) as loader:
            return time_epoch(loader)

    def stats(self, field: str, split: str | None = None, manifest: str | Manifest = "default") -> Any:
        """Per-feature statistics of a field, over one split or all rows, in one streaming pass.

        Returns
        -------
        Stats
            With ``mean``, ``std`` (of the population), ``min``, ``max`` and ``nan_count``, each in the
            shape of a sample, and ``rows``. They are attributes and keys. NaN values are left out.
        """
        from zarrloader.explore.stats import field_stats

        if split is None:
            return field_stats(self._store, field, None)
        chosen = self._manifest(manifest)
        return field_stats(chosen._store, field, chosen._members(split))

    def to_xarray(self, split: str | None = None, manifest: str | Manifest | None = None) -> Any:
        """The store, or one split, as a lazy ``xarray.Dataset``."""
        from zarrloader.explore.backend import open_lazily

        return open_lazily(self, split, manifest)

    def report(self, out: Location, manifest: str | Manifest = "default") -> None:
        """Write one self-contained HTML page on whether the data is fit to train on."""
        from zarrloader.explore.report import write_report

        write_report(self, self._manifest(manifest), os.fspath(out))

    def verify(self, sources: bool = False) -> list[str]:
        """Check every stored byte and every manifest version; with ``sources``, the original files too.

        Returns
        -------
        list of str
            One line for each problem; empty if there is none.
        """
        store = self._store.newest()
        problems = verify_store(store)
        if sources and not problems:
            problems += verify_sources(store, self._storage_options)
        for name, numbers in self._versions.list().items():
            for number in range(1, max(numbers) + 1):
                try:
                    document = self._versions.resolve(f"{name}@{number}")
                    problems += check_manifest(self._store, self._versions, document, samples=False)
                except ManifestError as error:
                    problems.append(str(error))
        return list(dict.fromkeys(problems))

    def info(self) -> dict[str, Any]:
        """Fields, sizes, sources and manifests, as plain data."""
        store, sources = self._store, self._store.sources()
        fields = {
            field.name: {
                "shape": list(field.shape),
                "dtype": field_type(field),
                "layout": field.layout,
                "codec": store.specs(field)[0].codec.name,
                "raw_bytes": store.rows * sample_bytes(field.shape, field.dtype),
                "stored_bytes": store.stored_bytes(field),
            }
            for field in store.fields.values()
        }
        arrays = store.catalogue.arrays.values()
        return {
            "path": self.path,
            "format": FORMAT,
            "id": store.id,
            "rows": store.rows,
            "fields": fields,
            "stored_bytes": sum(spec.stored_bytes for spec in arrays),
            "shards": sum(len(spec.shards) for spec in arrays),
            "chunk_rows": store.catalogue.chunk_rows,
            "source_root": sources["root"],
            "source_files": len(sources["sources"]),
            "source_bytes": sum(item["size"] for item in sources["sources"]),
            "skipped": {item["path"]: item["reason"] for item in sources["skipped"]},
            "manifests": {m.name: {"version": m.version, "splits": m.splits} for m in self.manifests()},
        }

    def _view(self) -> views.View:
        store = self._store
        rows = [
            [f.name, format_shape(f.shape), field_type(f), f.layout, format_size(store.stored_bytes(f))]
            for f in store.fields.values()
        ]
        return views.View(
            f"Repository {self.path}", plural(len(self), "row"), ["field", "sample", "type", "layout", "stored"], rows
        )

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()


def _row_numbers(rows: Any, total: int) -> Array:
    if isinstance(rows, slice):
        return np.arange(*rows.indices(total))
    numbers = np.atleast_1d(np.asarray(list(rows) if isinstance(rows, Iterator | set) else rows))
    if numbers.dtype == bool and numbers.shape == (total,):
        return np.flatnonzero(numbers)
    if numbers.ndim > 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise UsageError("rows must be a slice, whole row numbers, or a mask with one value for each row.")
    if numbers.size and not -total <= numbers.min() <= numbers.max() < total:
        worst = numbers.max() if numbers.max() >= total else numbers.min()
        raise RowError(f"Row {worst} is out of range: the repository has the rows 0 to {total - 1}.")
    return numbers.astype(np.int64) % total
