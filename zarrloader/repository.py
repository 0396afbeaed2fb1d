"""The object that users hold. Each method imports what it needs, so that opening a repository is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from zarrloader.arrays import Array
from zarrloader.explore.overview import store_info, store_view
from zarrloader.manifest.versions_in_use import VersionsInUse
from zarrloader.storage import Location
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

if TYPE_CHECKING:
    from zarrloader.batches.spec import Batch, RaggedAs, RandomTransform
    from zarrloader.loader.dataset import Dataset
    from zarrloader.loader.loader import Loader
    from zarrloader.loader.stream import BatchStream
    from zarrloader.manifest.manifest import Manifest, Reference
    from zarrloader.manifest.moving import RowsOption
    from zarrloader.manifest.split_request import FieldsOption, GapOption
    from zarrloader.order.steps import Last
    from zarrloader.samples.patch_options import Patches


class Repository:
    """A store of samples, with its manifests. ``open``, ``ingest`` and ``write`` return one.

    ``len(repo)`` counts the rows, ``repo[i]`` is one sample, and ``repo[i:j]`` is what ``read`` gives.

    The object shows the rows that were there when it was opened. It also keeps to the version of each manifest that
    it used first, whatever other processes commit. Only its own ``split`` and ``commit``, and edits of its manifests,
    move it to a newer version. A repository can be pickled.
    """

    def __init__(self, store: Store, storage_options: Mapping[str, Any] | None = None) -> None:
        self._in_use = VersionsInUse(store)
        self._storage_options = storage_options
        store.drop_erased_from()

    @property
    def _store(self) -> Store:
        return self._in_use.store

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
        """Read any rows as dense arrays, in the order in which they are asked for.

        Categories come as text, whereas batches have their codes. A missing value is None or NaN. Samples of different
        sizes come as an object array of arrays, and images and audio come decoded.

        Parameters
        ----------
        rows : slice, row numbers or a boolean mask
            Negative numbers count from the end.
        fields : str or list of str, optional
            The fields to read. The default is all of them.
        """
        from zarrloader.explore.read_rows import read_rows

        return read_rows(self._store, rows, fields)

    def categories(self, field: str) -> list[str]:
        """The texts of a categorical field, in the order of their codes. In batches, the code -1 means missing."""
        return self._store.categories(field).tolist()

    def feature_names(self, field: str) -> list[str] | None:
        """The names of a 2-D field's columns, such as genes, if its sources had any."""
        names = self._store.features(field)
        return None if names is None else names.tolist()

    def add_fields(
        self, data: Any, rows: Any = None, replace: bool = False, *, encoding: str | None = None
    ) -> Repository:
        """Add fields to the stored rows or change their values, and return a repository that has the result.

        Only these fields are written. Every manifest gets a new version with the same splits and order. Earlier
        versions keep their fields and values, and so do this object and its loaders.

        Parameters
        ----------
        data : as for ``zarrloader.write``, or the path of a label table
            The entries are matched to rows by ``"_row"``, or by an index or a column that a stored field has too.
            Without those, the data needs one entry for each row, or for each of ``rows``. Matching by position is
            refused if the entries might be in another order than the rows.
        rows : slice, row numbers or a boolean mask, optional
            The rows that the entries belong to. Other rows get missing values, or keep their values with ``replace``.
            ``slice(None)`` confirms that the entries are in the store's order.
        replace : bool
            Allow new values for a field that exists. Giving the same values again never changes anything.
        encoding : str, optional
            The encoding of a text table that is not UTF-8.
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
        """Run a function over batches in store order, and return a repository that has the results as fields.

        Every rank may call ``map``. The ranks then share the work, and one version is committed. A killed call resumes
        and a repeated call returns at once, provided that a few finished batches give the same results again.

        Parameters
        ----------
        function : callable
            Takes a batch and returns a dict, whose values have an entry for each sample and may be of any kind that
            ``add_fields`` takes. To name its axes, give a value as a ``DataArray`` or as ``(dims, values)``.
            The function runs on the calling thread.
        split : str
            The rows to map. Other rows are missing in a new field, and keep their values in a field that exists.
        batch_size : int, optional
            The default is 256, or with ``patch`` as many patches as have two million values.
        replace : bool
            Allow new values for a field that exists, and discard the unfinished results of another function.
        **loader_options
            The options of ``loader``, except those that reorder, repeat, drop or pad samples. With ``patch``, results
            of the patch's shape are blended into whole rows. Any other result is kept once for each of a row's patches.
        """
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.mapping.job import map_batches

        manifest = find_manifest(self._in_use, loader_options.pop("manifest", "default"))
        options = {"split": split, "batch_size": batch_size, **loader_options}
        return Repository(map_batches(manifest, function, bool(replace), options), self._storage_options)

    def erase(self, where: str | Iterable[str] | None = None, rows: RowsOption | int | None = None) -> Repository:
        """Remove some rows' values for good, with their earlier values, and return the repository without them.

        Row numbers do not change, and other rows keep their values and splits. An erased row is in no split of any
        version, and no append brings it back. Other objects and loaders of this repository must be opened again.

        Parameters
        ----------
        where : str or list of str, optional
            Erase the rows that meet all these conditions, such as ``"patient=17"``.
        rows : row numbers, a slice, or ranges such as ``"10-19,40"``, optional
            Erase these rows. Together with ``where``, only those that meet its conditions are erased.
        """
        from zarrloader.erasing.job import erase_rows
        from zarrloader.erasing.request import EraseRequest

        self._in_use.store = erase_rows(self._store, EraseRequest.of(where, rows, len(self)))
        return self

    def manifest(self, ref: Reference = "default") -> Manifest:
        """Get one version of a manifest. Nothing is written.

        Parameters
        ----------
        ref : str, path or dict
            ``"NAME"`` is the version that this object uses. ``"NAME@VERSION"`` and ``"NAME@ID"`` name an exact version.
            An exported manifest is given as the path of its ``.json`` file, as its text, or as a dict.
        """
        from zarrloader.manifest.manifest import Manifest, find_manifest

        return Manifest(find_manifest(self._in_use, ref), self._in_use)

    def manifests(self) -> list[Manifest]:
        """Every manifest, each in the version that this object uses."""
        from zarrloader.manifest.manifest import Manifest

        return [Manifest(self._in_use.use(committed), self._in_use) for committed in self._in_use.every_manifest()]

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
        """Divide the rows into splits, and commit the result as the next version of a manifest. No data is copied.

        Give one of ``ratios``, ``holdout``, ``by`` and ``folds``, or none of them to change only the order. A call that
        would take rows out of a held-out split is refused. Repeating a call that is still in force moves no row.

        Parameters
        ----------
        ratios : dict, optional
            Each split's share, such as ``{"train": 0.8, "test": 0.2}``. The counts are exact to the row, unless
            groups or keys are kept whole.
        stratify : str or list of str, optional
            Every split keeps the class shares of these fields. One-hot fields count by class, and floats by quantile.
        group : str, list of str or False, optional
            Rows that are equal in these fields, such as one patient's, stay in one split. By default, the rows of
            one trajectory stay together.
        key : str or list of str, optional
            Like ``group``, but a seeded hash of the value picks the split, so a value has one split in every store.
        ordered : bool, optional
            Give each split consecutive rows, in the order of ``ratios``. With ``folds``, each fold trains on the rows
            before it. With ``group``, each group is a series that is cut by itself.
        gap : int, str or timedelta, optional
            With ``ordered``, the number of rows or the time, such as ``"7D"``, to leave out before each later split.
        unit : {"row", "block"}
            Whether single rows or whole blocks are drawn. Whole blocks make each split the cheapest to read.
        within : str, optional
            Divide only this split. Such a call, like one with ``folds``, inherits ``group``, ``key``, ``ordered`` and
            ``gap`` from the call that made the split, unless ``group`` or ``ordered`` is False.
        replace : bool
            Draw all splits again, held-out rows included.
        holdout : str or list of str, optional
            Conditions such as ``"site=north"``. Rows that meet them all go to ``test``, and the rest to ``train``.
        by : str, optional
            Make one split for each value of this field.
        folds : int, optional
            Make so many manifests, ``NAME-fold0`` and so on, from the training and validation rows. If another split
            is held out, it stays out and each fold is named ``val``. Otherwise each fold is named ``test``.
        seed : int, optional
            The seed of the draw, 0 by default, and of the order of every epoch.
        name : str
            The manifest's name. A new manifest starts from ``default``, and keeps that one's held-out splits unless
            the call names them.
        message : str, optional
            A note for the manifest's log.
        epochs : int, optional
            How many epochs the manifest records, which is 10 at first.
        window : str or int, optional
            The memory in which rows are mixed, such as ``"256MB"``. A loader is fastest with room for two windows.
        lanes : int, optional
            Into how many lanes the order is divided. Ranks read the least if this is a multiple of the world size.
        out : path, optional
            Write this ``.json`` file and commit nothing. Folds get ``-fold0`` and so on before the suffix.
        force : bool
            Let ``out`` replace a file that is not a manifest.

        Returns
        -------
        Manifest
            The new version. With ``folds``, the result is a list of manifests.
        """
        from zarrloader.manifest.manifest import Manifest
        from zarrloader.manifest.split_request import SplitRequest
        from zarrloader.manifest.splitting import make_splits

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
        manifests = [Manifest(committed, self._in_use) for committed in make_splits(self._in_use, request)]
        return manifests if folds else manifests[0]

    def commit(self, edited: Location | Mapping[str, Any], message: str | None = None) -> Manifest:
        """Commit an exported manifest, edited or not, as the next version of the manifest that it names.

        If the export has been committed before and brings no new message, the latest version is returned.

        Parameters
        ----------
        edited : path, JSON text or dict
            What ``Manifest.export`` gave, with any changes.
        message : str, optional
            A note for the manifest's log.
        """
        from zarrloader.manifest.commit_export import commit_export
        from zarrloader.manifest.manifest import Manifest

        committed = commit_export(self._store, edited, message)
        self._in_use.follow(committed)
        return Manifest(committed, self._in_use)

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
        """Make a loader of a split. Its batches are dicts of writable NumPy arrays, with categories as int64 codes.

        Parameters
        ----------
        split : str, optional
            The default is the only split, or else ``"train"``. ``"all"`` is every row that is not excluded.
        batch_size : int
            How many samples each rank gets in each step.
        manifest : str, Manifest, path or dict
            The manifest, as ``Repository.manifest`` takes it. The loader keeps the version that it opened.
        fields : str or list of str, optional
            The default is all fields but text, times, ``source_file`` and ``source_row``, or text and times if there
            is nothing else. A static variable comes only if it is named here, and has no batch axis.
        shuffle : bool, optional
            By default, splits named test, eval, val and the like come in store order, and others are shuffled.
        seed : int, optional
            Gives another order of the same rows than the manifest's seed does. A saved state keeps this seed.
        last : {"keep", "drop", "pad"}
            What to do with a short last step. Padding adds the mask ``batch["_valid"]``.
        return_rows : bool
            Add the row numbers as ``batch["_row"]``, in which padding is -1.
        sparse : bool
            Give sparse fields as ``scipy.sparse.csr_array``. float16 then becomes float32.
        balance : str, optional
            Draw the classes of this field equally often.
        transform : callable, optional
            Takes a batch and returns a batch. It runs on the loader's threads, for several batches at a time.
        rank, world_size : int, optional
            By default these come from the framework's distributed state, or from the launcher's variables.
        threads : int, optional
            The threads that decode and transform. The default is this rank's share of the cores, from 2 to 8.
        memory : str or int, optional
            All the memory that the loader holds, such as ``"2GB"``. The default is 512 MB, or two windows if those are
            larger, and 256 MB with ``patch``. If the order needs more, the loader takes that and gives a notice.
        io : {"auto", "buffered", "direct"}
            Whether files are read through the page cache or past it. ``"auto"`` goes past it if the split cannot fit.
        ragged : {"pad", "flat", "list"}
            How samples of different sizes come. ``"pad"`` pads them with zeros and adds ``batch["x_length"]``, or
            ``"x_shape"`` if several axes vary. ``"flat"`` puts them end to end and adds ``batch["x_offsets"]``.
            ``"list"`` gives a list of arrays.
        max_length : int, optional
            Longer samples are cut to this length.
        pad_multiple : int
            Samples are padded to a multiple of this length, so that batches have few shapes.
        group_by_length : bool
            Put samples of similar length in the same step, so that there is little padding.
        max_tokens : int, optional
            The most that a batch's lengths add up to, padding included. ``batch_size`` still limits its samples.
        image_size : (height, width), optional
            Images are stretched to this size.
        sample_transform : callable, optional
            ``(sample, rng) -> sample``, which runs before samples are joined. ``rng`` depends only on the seed, the
            epoch and the sample's position.
        augment : callable, optional
            ``(batch, rng) -> batch``, which runs after ``transform``. This ``rng`` depends on the rank too.
        processes : int
            Run the three functions, and decoding, in so many worker processes. That helps if they hold the GIL.
        where : str or list of str, optional
            Take only the rows that meet all these conditions, such as ``"site=north"`` or ``"age>=18"``.
        limit : int, optional
            Take only so many samples. They are a fixed choice from all over the split, so classes keep their shares.
        features : dict, optional
            For a field, what to take along each axis, by label as in xarray's ``sel``: ``{"z": {"level": [500]}}``.
            A field with one axis also takes a plain list of its columns, by name or by position.
        dtype : dict, optional
            For a field, its type in batches. Floats are rounded, but an overflow or a lost fraction is an error.
        categories : dict, optional
            For a categorical field, its texts in the order of the codes to give, such as those of another loader.
        weights : str or array, optional
            Draw rows in proportion to this field, or to an array with a number for every row of the repository.
        sequence : int, optional
            Make each sample of so many consecutive rows of the split. ``_row`` is the sample's first row.
        offsets : dict, optional
            For each new key, a field and its offsets, such as ``{"target": ("x", ["6h", "24h"])}``. Offsets are times
            or numbers of rows, and give the key an axis. A sample exists only where all its rows exist, in one split
            and one series. Other fields come at offset 0, which is also the sample's ``_row``.
        patch : Patches, tuple or dict, optional
            Make each sample a part of a row. A shape is short for ``Patches(shape)``. ``return_rows`` then adds
            ``batch["_origin"]``, which is where each patch begins.
        stride : int
            With ``sequence`` or ``offsets``, take only every so many of the consecutive samples.
        series : str, list of str or False, optional
            Fields whose values must be the same in all rows of a sample. The default is the manifest's ``group``, or
            the id that ingest found. False treats all rows as one series.
        time : str, optional
            Which field has the times, if several could.
        gaps : bool
            Let a sequence, or offsets that count rows, cross a break in the times. This also allows irregular times.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        from zarrloader.loader.loader import Loader

        return Loader(self._stream(options))

    def _stream(self, options: dict[str, Any]) -> BatchStream:
        from zarrloader.loader.options import LoaderRequest, open_chain
        from zarrloader.loader.ranks import RankChoice
        from zarrloader.loader.stream import BatchStream
        from zarrloader.manifest.manifest import find_manifest

        manifest = find_manifest(self._in_use, options.pop("manifest", "default"))
        request = LoaderRequest(**options)
        return BatchStream(open_chain(manifest, request), RankChoice(request.rank, request.world_size))

    def dataset(self, split: str | None = None, *, manifest: Reference = "default", **options: Any) -> Dataset:
        """Get a split's samples by number, with the values that they have in batches. The result can be pickled.

        Reading one sample decodes its whole chunk, so a loader is many times faster.

        Parameters
        ----------
        split, manifest : optional
            As for ``loader``.
        **options
            These options of ``loader``: ``fields``, ``return_rows``, ``where``, ``limit``, ``features``, ``dtype``,
            ``categories``, ``max_length``, ``image_size``, ``sequence``, ``offsets``, ``patch``, ``stride``,
            ``series``, ``time`` and ``gaps``.
        """
        from zarrloader.loader.dataset import Dataset
        from zarrloader.manifest.manifest import find_manifest

        return Dataset(find_manifest(self._in_use, manifest), split, options)

    def bench(self, split: str | None = None, batch_size: int = 256, **options: Any) -> dict[str, Any]:
        """Time one epoch of ``loader(split, batch_size, **options)``.

        Returns
        -------
        dict
            Among other figures, ``"rows_per_second"``, ``"bytes_per_second"`` and ``"timings"``. ``"limit"`` names what
            limits the rate, and ``"advice"`` says what to do about that.
        """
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
        """Compute statistics of one or several fields over one split, in one pass. Missing values are left out.

        Parameters
        ----------
        field : str or list of str
            Fields or static variables.
        split : str, optional
            The default is the split that ``loader`` takes. ``"all"`` is every row that is not excluded.
        manifest : optional
            As for ``loader``.
        keep : name or number of an axis, or several, optional
            The axes that keep statistics of their own. All others are pooled, so ``()`` gives one value, and a field
            that lacks the axis is pooled whole. By default every axis of a sample is kept. If samples differ in size,
            the default keeps only the axes after the last one that varies.
        features : dict, optional
            As for ``loader``. With one field, that field's entry may be given alone.

        Returns
        -------
        Stats
            Has ``mean``, ``std`` (of the population), ``min``, ``max`` and ``nan_count``, each with the kept axes, and
            ``rows``, as attributes and as keys. For a list of fields, the result is a dict of these by field. Either
            has ``standardise``, to pass as a loader's ``transform``, and its inverse ``restore``.
        """
        from zarrloader.explore.stats import split_stats
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.manifest.split_view import SplitView, default_split

        chosen = find_manifest(self._in_use, manifest)
        view = SplitView(chosen, default_split(chosen) if split is None else split)
        return split_stats(view, field, keep, features)

    def to_xarray(self, split: str | None = None, manifest: Reference | None = None) -> Any:
        """View the whole store, or one split, as an ``xarray.Dataset`` that reads values only when they are used."""
        from zarrloader.explore.backend import open_lazily  # xarray takes a second to import

        return open_lazily(self._store, split, self.manifest("default" if manifest in (None, "") else manifest))

    def to_anndata(
        self, split: str | None = None, fields: str | Iterable[str] | None = None, manifest: Reference = "default"
    ) -> Any:
        """Read one split, or all of them, into an ``AnnData`` in memory, laid out as ``export`` writes it."""
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.export.in_memory import to_anndata

        return to_anndata(find_manifest(self._in_use, manifest), split, fields)

    def export(
        self,
        path: Location,
        split: str | None = None,
        fields: str | Iterable[str] | None = None,
        manifest: Reference = "default",
        force: bool = False,
    ) -> None:
        """Write rows to a file of another format, in store order and in bounded memory.

        The file is written whole or not at all.

        Parameters
        ----------
        path : path or URL
            The ending gives the format: ``.parquet``, ``.csv``, ``.npy``, ``.npz``, ``.h5ad``, ``.nc``, ``.nii`` or
            ``.nii.gz``. With fields in braces, as in ``"out/{id}.nii.gz"``, each row gets a file of its own.
        split : str, optional
            The default is every row that is not excluded or erased.
        fields : str or list of str, optional
            The default is all of them. The row numbers come along as ``_row``, by which ``add_fields`` finds the rows.
        manifest : optional
            As for ``loader``.
        force : bool
            Replace any file that is in the way. Without it, a file is replaced only if it has the same bytes, or is an
            earlier export that nobody has changed. ``.csv`` and ``.npy`` files have no room for the mark that tells so.
        """
        from zarrloader.manifest.manifest import find_manifest
        from zarrloader.results.export.job import export

        export(find_manifest(self._in_use, manifest), path, split, fields, bool(force), self._storage_options)

    def report(self, out: Location, manifest: Reference = "default", *, force: bool = False) -> None:
        """Write one self-contained HTML page that shows whether the data is fit to train on.

        The page replaces an earlier report at ``out``. It replaces any other file only with ``force``.
        """
        from zarrloader.explore.report import write_report
        from zarrloader.manifest.manifest import find_manifest

        chosen = find_manifest(self._in_use, manifest)
        write_report(chosen, os.fspath(out), bool(force))

    def verify(self, sources: bool = False) -> list[str]:
        """Check every stored byte and every manifest version. With ``sources``, compare the original files too.

        Returns
        -------
        list of str
            One line for each problem. The list is empty if all is well.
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
        """Describe the fields, sizes, sources, manifests and the kernel in use, as plain data."""
        return store_info(self._store, self._in_use.every_manifest())

    def __repr__(self) -> str:
        return store_view(self._store).text()

    def _repr_html_(self) -> str:
        return store_view(self._store).html()
