"""The object that users hold. Each method imports what it needs, so that opening a repository is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from zarrloader.arrays import Array
from zarrloader.explore.overview import store_info, store_view
from zarrloader.manifest.seen import Seen
from zarrloader.storage import Location
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

if TYPE_CHECKING:
    from zarrloader.batches.spec import Batch, RaggedAs, RandomTransform
    from zarrloader.loader.dataset import Dataset
    from zarrloader.loader.loader import Loader
    from zarrloader.loader.passes import BatchStream
    from zarrloader.manifest.manifest import Manifest, Reference
    from zarrloader.manifest.moving import RowsOption
    from zarrloader.manifest.split_request import FieldsOption, GapOption
    from zarrloader.order.steps import Last
    from zarrloader.samples.patch_options import Patches


class Repository:
    """A store of samples with its manifests. Get one from ``open`` or ``ingest``.

    It shows the rows that were there when it was opened, and of each manifest the version that it first used, whatever
    other processes commit. Only ``split``, ``commit`` and the edits of its manifests move it on. It can be pickled.
    """

    def __init__(self, store: Store, storage_options: Mapping[str, Any] | None = None) -> None:
        self._seen = Seen(store)
        self._storage_options = storage_options
        store.drop_erased_from()

    @property
    def _store(self) -> Store:
        return self._seen.store

    def __len__(self) -> int:
        return self._store.rows

    def __getitem__(self, rows: int | slice | Iterable[int]) -> dict[str, Any]:
        """One sample for a row's number, and otherwise what ``read`` gives."""
        from zarrloader.explore.read_rows import index_rows

        return index_rows(self._store, rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each sample that is not erased. A loader is many times faster."""
        erased = set(self._store.erased.tolist())
        return (self[row] for row in range(len(self)) if row not in erased)

    @property
    def erased(self) -> Array:
        """The numbers of the rows that have been erased, in ascending order. They still count in ``len``."""
        return self._store.erased.copy()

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

        Samples of different sizes come as an object array of arrays, and images and audio decoded.

        Parameters
        ----------
        rows : slice, or row numbers
            Negative numbers count from the end. A boolean mask works too.
        fields : str or list of str, optional
            By default all of them.
        """
        from zarrloader.explore.read_rows import read_rows

        return read_rows(self._store, rows, fields)

    def categories(self, field: str) -> list[str]:
        """A categorical field's text, by code. In batches, the code -1 is a missing value."""
        return self._store.categories(field).tolist()

    def feature_names(self, field: str) -> list[str] | None:
        """The names of a 2-D field's columns, such as genes, if its sources had any."""
        names = self._store.features(field)
        return None if names is None else names.tolist()

    def add_fields(
        self, data: Any, rows: Any = None, replace: bool = False, *, encoding: str | None = None
    ) -> Repository:
        """Give the stored rows further fields, or other values, and return the repository that has them.

        Only these fields are written. Every manifest gets a version with the same splits and order, and its earlier
        versions keep their fields and values, as do this object and its loaders.

        Parameters
        ----------
        data : as for ``zarrloader.write``, or the path of a label table
            It names its rows in ``"_row"``, or by an index or a column that a stored field has too. Otherwise it has
            one entry for each row, or each of ``rows``. Position is refused where the order may be another.
        rows : slice, row numbers or a boolean mask, optional
            Rows that are not given are missing, or with ``replace`` keep their values. ``slice(None)`` says that
            the entries are in the store's order.
        replace : bool
            Allow other values for stored fields. The same values again change nothing, with or without it.
        encoding : str, optional
            Of a text table that is not UTF-8.
        """
        from zarrloader.ingestion.add_fields_table import read_field_table
        from zarrloader.ingestion.objects.added_fields import add_fields

        if isinstance(data, str | os.PathLike):
            data = read_field_table(os.fspath(data), self._store, bool(replace), encoding, self._storage_options)
        return Repository(add_fields(self._store, data, rows, bool(replace)), self._storage_options)

    def map(
        self,
        function: Callable[[Batch], Mapping[str, Any]],
        split: str = "all",
        batch_size: int | None = None,
        replace: bool = False,
        **loader_options: Any,
    ) -> Repository:
        """Run a function over batches in store order, and return the repository that has its results as fields.

        Every rank may call it. The ranks share the work, and one version is committed. A killed call resumes, and a
        repeated one returns, if some finished batches come out the same again.

        Parameters
        ----------
        function : callable
            Takes a batch, and returns a dict with an entry for each sample, of whatever ``add_fields`` takes. A value
            may name its axes, as a ``DataArray`` or as ``(dims, values)``. It runs on the calling thread.
        split : str
            Other rows are missing in a new field, and keep their values in one that is stored.
        batch_size : int, optional
            By default 256, or as many patches as have two million values.
        replace : bool
            Allow other values for stored fields, and discard what another function has left unfinished.
        **loader_options
            As for ``loader``, but for those that reorder, repeat, drop or pad samples. With ``patch``, results of
            the patch's shape are blended into whole rows, and a row has any other once for each of its patches.
        """
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.mapping.job import map_batches

        manifest = find_manifest(self._seen, loader_options.pop("manifest", "default"))
        options = {"split": split, "batch_size": batch_size, **loader_options}
        return Repository(map_batches(manifest, function, bool(replace), options), self._storage_options)

    def erase(self, where: str | Iterable[str] | None = None, rows: RowsOption | int | None = None) -> Repository:
        """Remove some rows' values for good, old values included, and return the repository without them.

        Row numbers stay, and other rows keep their values and splits. Erased rows are in no split of any version, and
        no append brings them back. Other objects and loaders that are open on this repository must be opened again.

        Parameters
        ----------
        where : str or list of str, optional
            Rows that meet all these conditions, such as ``"patient=17"``.
        rows : row numbers, a slice, or ranges such as ``"10-19,40"``, optional
            With ``where``, only those of them that meet it.
        """
        from zarrloader.erasing.job import erase_rows
        from zarrloader.erasing.request import EraseRequest

        self._seen.store = erase_rows(self._store, EraseRequest.of(where, rows, len(self)))
        return self

    def manifest(self, ref: Reference = "default") -> Manifest:
        """This object's version of ``"NAME"``, exactly ``"NAME@VERSION"`` or ``"NAME@ID"``, or an export.

        An export is the path of a ``.json`` file, its text, or that as a dict. Using one writes nothing.
        """
        from zarrloader.manifest.manifest import Manifest, find_manifest

        return Manifest(find_manifest(self._seen, ref), self._seen)

    def manifests(self) -> list[Manifest]:
        """This object's version of every manifest."""
        from zarrloader.manifest.manifest import Manifest

        return [Manifest(self._seen.use(committed), self._seen) for committed in self._seen.every_manifest()]

    def split(
        self,
        ratios: Mapping[str, float] | str | None = None,
        *,
        stratify: FieldsOption = None,
        group: FieldsOption | Literal[False] = None,
        key: FieldsOption = None,
        ordered: bool | None = None,
        gap: GapOption = None,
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
        out: Location | None = None,
        force: bool = False,
    ) -> Any:
        """Divide the rows, and commit the result as the next version of a manifest. No data is copied.

        Give one of ``ratios``, ``holdout``, ``by`` and ``folds``, or none to change only the order. A call that
        would take rows out of a held-out split is refused, and one that repeats a rule in force moves no row.

        Parameters
        ----------
        ratios : dict
            Each split's share. Counts are exact to the row, unless groups or keys are kept whole.
        stratify : str or list of str, optional
            Fields whose class shares every split keeps. One-hot fields count by class, and floats by quantile.
        group : str, list of str or False, optional
            Rows that are equal in these fields stay in one split. By default, so do those of one trajectory.
        key : str or list of str, optional
            The same by a seeded hash of the values, so that a value has one split in every store.
        ordered : bool, optional
            Give each split a stretch of consecutive rows, in the order of ``ratios``. Each of ``folds`` trains on what
            precedes it. With ``group``, each group is a series that is cut by itself.
        gap : int, str or timedelta, optional
            With ``ordered``, the rows or the time, such as ``"7D"``, to leave out before each later split.
        unit : {"row", "block"}
            Whole blocks make each split the cheapest to read.
        within : str, optional
            Divide only this split. Like ``folds``, it inherits ``group``, ``key``, ``ordered`` and ``gap`` from the
            rule that made the split, unless ``group`` or ``ordered`` is False.
        replace : bool
            Draw again, held-out rows included.
        holdout : str or list of str
            Conditions. Rows that meet them all are test, the rest train.
        by : str
            A field that gives one split for each value.
        folds : int
            Make the manifests ``NAME-fold0`` and so on from the training and validation rows. The fold is ``val``
            beside another held-out split, which stays out, and otherwise ``test``.
        seed : int, optional
            For the draw (default 0) and for the order of every epoch.
        name : str
            A new name starts from ``default``, whose held-out splits stay as they are unless the call names them.
        message : str, optional
        epochs : int, optional
            How many epochs to record; 10 at first.
        window : str or int, optional
            The memory in which rows are mixed, such as ``"256MB"``. A loader is fastest with memory for two.
        lanes : int, optional
            Best a multiple of every world size that you will use.
        out : path, optional
            Write this ``.json`` file in place of committing. Folds get ``-fold0`` and so on before the suffix.
        force : bool
            Let ``out`` replace a file that is not a manifest.

        Returns
        -------
        Manifest
            Or, with ``folds``, a list of them.
        """
        from zarrloader.manifest.dividing import divide
        from zarrloader.manifest.manifest import Manifest
        from zarrloader.manifest.split_request import SplitRequest

        request = SplitRequest(
            ratios=ratios,
            holdout=holdout,
            by=by,
            folds=folds,
            stratify=stratify,
            group=group,
            key=key,
            ordered=ordered,
            gap=gap,
            unit=unit,
            within=within,
            replace=replace,
            seed=seed,
            name=name,
            message=message,
            epochs=epochs,
            window=window,
            lanes=lanes,
            out=out,
            force=bool(force),
        )
        manifests = [Manifest(committed, self._seen) for committed in divide(self._seen, request)]
        return manifests if folds else manifests[0]

    def commit(self, edited: Location | Mapping[str, Any], message: str | None = None) -> Manifest:
        """Commit an exported manifest, edited or not, as the next version of its name.

        If it has been committed already, and brings no new message, the latest version is returned.

        Parameters
        ----------
        edited : path, JSON text or dict
        message : str, optional
        """
        from zarrloader.manifest.exports import commit_export
        from zarrloader.manifest.manifest import Manifest

        committed = commit_export(self._store, edited, message)
        self._seen.follow(committed)
        return Manifest(committed, self._seen)

    def loader(
        self,
        split: str | None = None,
        batch_size: int = 256,
        *,
        manifest: Reference = "default",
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
        memory: int | str | None = None,
        io: str = "auto",
        ragged: RaggedAs = "pad",
        max_length: int | None = None,
        pad_multiple: int = 1,
        group_by_length: bool = False,
        max_tokens: int | None = None,
        image_size: tuple[int, int] | None = None,
        sample_transform: RandomTransform | None = None,
        augment: RandomTransform | None = None,
        processes: int = 0,
        where: str | Iterable[str] | None = None,
        limit: int | None = None,
        features: Mapping[str, Any] | None = None,
        dtype: Mapping[str, Any] | None = None,
        categories: Mapping[str, Iterable[str]] | None = None,
        weights: str | Array | None = None,
        sequence: int | None = None,
        offsets: Mapping[str, tuple[str, Iterable[Any]]] | None = None,
        patch: Patches | Sequence[int] | Mapping[Any, int] | None = None,
        stride: int = 1,
        series: str | Iterable[str] | Literal[False] | None = None,
        time: str | None = None,
        gaps: bool = False,
    ) -> Loader:
        """Batches of a split, as dicts of writable NumPy arrays with categories as int64 codes.

        Parameters
        ----------
        split : str, optional
            By default the only split, or else ``"train"``.
        batch_size : int
            Rows for each rank in each step.
        manifest : str, Manifest, path or dict
            As ``Repository.manifest`` takes it. The loader keeps the version that it opened.
        fields : str or list of str, optional
            By default all but text, times and provenance. A static variable comes if it is named, with no batch axis.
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
            For decoding and for transforms. By default from the cores, and at most 8.
        memory : str or int, optional
            All that the loader holds, such as ``"2GB"``. By default 512 MB, or two windows if those are larger.
            Less than the order needs is raised to that, with a notice.
        io : {"auto", "buffered", "direct"}
            Whether files are read through the page cache or past it. By default past it if the split cannot fit.
        ragged : {"pad", "flat", "list"}
            How samples of different sizes come. Padded with zeros, beside ``batch["x_length"]``, or ``"x_shape"``
            where several axes vary; end to end, beside ``batch["x_offsets"]``; or as a list of arrays.
        max_length : int, optional
            Longer samples are cut to this length.
        pad_multiple : int
            Padded lengths are multiples of it, so that batches have few shapes.
        group_by_length : bool
            Rows of like length share a step.
        max_tokens : int, optional
            The most that a batch's lengths add up to, padding included. ``batch_size`` still bounds its rows.
        image_size : (height, width), optional
            Images are stretched to it.
        sample_transform : callable, optional
            ``(sample, rng) -> sample``, before samples are joined. ``rng`` depends on seed, epoch and position alone.
        augment : callable, optional
            ``(batch, rng) -> batch``, after ``transform``. ``rng`` depends on the rank too.
        processes : int
            Worker processes for these three functions and for decoding. They pay where those hold the GIL.
        where : str or list of str, optional
            Only rows that meet all these conditions, such as ``"site=north"`` or ``"age>=18"``.
        limit : int, optional
            Only so many samples: a fixed choice from all over the split, so that classes keep their shares.
        features : dict, optional
            For a field, what to give along each axis, by label as in xarray's ``sel``: ``{"z": {"level": [500]}}``.
            A 2-D field also takes a plain list of its columns, by name or by position.
        dtype : dict, optional
            For a field, the type to give. Floats are rounded; an overflow or a lost fraction is an error.
        categories : dict, optional
            For a categorical field, its texts in the order of the codes to give, as another loader has them.
        weights : str or array, optional
            A field, or a number for every row of the repository. Rows are drawn in proportion.
        sequence : int, optional
            A sample is so many consecutive rows of the split. ``_row`` is its first.
        offsets : dict, optional
            For each new key, a field and its offsets, such as ``{"target": ("x", ["6h", "24h"])}``. Offsets are times
            or numbers of rows, and give the key an axis. A sample exists where all its rows do, in one split and
            series. Other fields come at offset 0, which is ``_row``.
        patch : Patches, tuple or dict, optional
            A sample is a part of a row. A shape is short for ``Patches(shape)``. ``return_rows`` adds ``_origin``.
        stride : int
            Take only every so many of consecutive samples that have several rows.
        series : str, list of str or False, optional
            Fields whose values are the same throughout a sample. By default the manifest's ``group``, or the id
            that ingest found. False takes all rows for one series.
        time : str, optional
            The field of times, where there are several.
        gaps : bool
            Let a sequence, or offsets in rows, cross a break in a field of times, and allow irregular times.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        from zarrloader.loader.loader import Loader

        return Loader(self._stream(options))

    def _stream(self, options: dict[str, Any]) -> BatchStream:
        from zarrloader.loader.options import LoaderRequest, open_chain
        from zarrloader.loader.passes import BatchStream
        from zarrloader.loader.ranks import RankChoice
        from zarrloader.manifest.manifest import find_manifest

        manifest = find_manifest(self._seen, options.pop("manifest", "default"))
        request = LoaderRequest(**options)
        return BatchStream(open_chain(manifest, request), RankChoice(request.rank, request.world_size))

    def dataset(self, split: str | None = None, *, manifest: Reference = "default", **options: Any) -> Dataset:
        """A split's samples by number, with the values that batches have. It can be pickled.

        Each sample costs the read of its whole chunk, so a loader is many times faster.

        Parameters
        ----------
        split, manifest : optional
        fields, return_rows, where, limit, features, dtype, categories, max_length, image_size
        sequence, offsets, patch, stride, series, time, gaps
            As for ``loader``.
        """
        from zarrloader.loader.dataset import Dataset
        from zarrloader.manifest.manifest import find_manifest

        return Dataset(find_manifest(self._seen, manifest), split, options)

    def bench(self, split: str | None = None, batch_size: int = 256, **options: Any) -> dict[str, Any]:
        """Time one epoch of ``loader(split, batch_size, **options)``, and return the figures."""
        from zarrloader.loader.bench import time_epoch

        return time_epoch(self._stream({"split": split, "batch_size": batch_size, "world_size": 1} | options))

    def stats(
        self,
        field: str | Iterable[str],
        split: str | None = None,
        manifest: Reference = "default",
        *,
        keep: str | int | Iterable[str | int] | None = None,
        features: Any = None,
    ) -> Any:
        """Statistics of one or several fields over one split, in one streaming pass. Missing values are left out.

        Parameters
        ----------
        field : str or list of str
            Static variables count too.
        split : str, optional
            By default the split that ``loader`` takes. ``"all"`` is every row that is not excluded.
        manifest : optional
        keep : name or number of an axis, or several, optional
            All other axes are pooled, so ``()`` gives one value. A field that lacks the axis is pooled whole.
            By default all axes of a sample are kept, or where sizes differ, those after the last that varies.
        features : dict, optional
            As for ``loader``. For one field, also that field's entry alone.

        Returns
        -------
        Stats
            With ``mean``, ``std`` (of the population), ``min``, ``max`` and ``nan_count``, which have the kept axes,
            and ``rows``. They are attributes and keys. For a list of fields, a dict of these by field. Either has
            ``standardise``, which is a loader's ``transform``, and its inverse ``restore``.
        """
        from zarrloader.explore.stats import split_stats
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.manifest.split_view import SplitView, default_split

        chosen = find_manifest(self._seen, manifest)
        view = SplitView(chosen, default_split(chosen) if split is None else split)
        return split_stats(view, field, keep, features)

    def to_xarray(self, split: str | None = None, manifest: Reference | None = None) -> Any:
        """The store, or one split, as a lazy ``xarray.Dataset``."""
        from zarrloader.explore.backend import open_lazily  # xarray takes a second to import

        return open_lazily(self._store, split, self.manifest("default" if manifest in (None, "") else manifest))

    def to_anndata(
        self, split: str | None = None, fields: str | Iterable[str] | None = None, manifest: Reference = "default"
    ) -> Any:
        """The rows of a split, or of every split, as an ``AnnData`` in memory. It is laid out as in ``export``."""
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.export.in_memory import to_anndata

        return to_anndata(find_manifest(self._seen, manifest), split, fields)

    def export(
        self,
        path: Location,
        split: str | None = None,
        fields: str | Iterable[str] | None = None,
        manifest: Reference = "default",
        force: bool = False,
    ) -> None:
        """Write rows to a file of another format, in store order and in bounded memory, whole or not at all.

        Parameters
        ----------
        path : path or URL
            It ends in ``.parquet``, ``.csv``, ``.npy``, ``.npz``, ``.h5ad``, ``.nc``, ``.nii`` or ``.nii.gz``. With
            fields in braces, as in ``"out/{id}.nii.gz"``, each row gets a file of its own.
        split : str, optional
            By default every row that is not excluded or erased.
        fields : str or list of str, optional
            By default all of them. The rows' numbers come along as ``_row``, by which ``add_fields`` finds the rows.
        manifest : str, Manifest, path or dict
        force : bool
            Replace any file. Otherwise one that is in the way must have the same bytes, or be an unchanged export in
            a format that has room for a mark, which ``.csv`` and ``.npy`` have not.
        """
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.export.job import export

        export(find_manifest(self._seen, manifest), path, split, fields, bool(force), self._storage_options)

    def report(self, out: Location, manifest: Reference = "default", *, force: bool = False) -> None:
        """Write one self-contained HTML page on whether the data is fit to train on.

        It replaces an earlier report, and with ``force`` any file.
        """
        from zarrloader.explore.report import write_report
        from zarrloader.manifest.manifest import find_manifest

        chosen = find_manifest(self._seen, manifest)
        write_report(chosen, os.fspath(out), bool(force))

    def verify(self, sources: bool = False) -> list[str]:
        """Check every stored byte and every manifest version; with ``sources``, the original files too.

        Returns
        -------
        list of str
            One line for each problem; empty if there is none.
        """
        from zarrloader.ingestion.compare import verify_sources
        from zarrloader.manifest.audit import audit_every_version
        from zarrloader.store.verify import verify_store

        store = self._store.newest()
        problems = verify_store(store)
        if sources and not problems:
            problems += verify_sources(store, self._storage_options)
        problems += audit_every_version(store)
        return list(dict.fromkeys(problems))

    def info(self) -> dict[str, Any]:
        """Fields, sizes, sources and manifests, as plain data."""
        return store_info(self._store, self._seen.every_manifest())

    def __repr__(self) -> str:
        return store_view(self._store).text()

    def _repr_html_(self) -> str:
        return store_view(self._store).html()
