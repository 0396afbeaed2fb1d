"""The functions that users start from. Each imports what it needs, so that opening a repository is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zarrloader.errors import UsageError
from zarrloader.repository import Repository
from zarrloader.storage import Location, open_storage
from zarrloader.storage.cache import Cache
from zarrloader.storage.locations import checked
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.store import Store
from zarrloader.text import parse_size, suggest

if TYPE_CHECKING:
    from zarrloader.batches.spec import Batch, RandomTransform
    from zarrloader.ingestion.recipe import AxisOption, MissingOption
    from zarrloader.loader.loader import Loader
    from zarrloader.order.steps import Last


def open(
    path: Location,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    cache_size: int | str = "50GB",
) -> Repository:
    """Open a repository on a disk or in a bucket.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        Passed to fsspec.
    cache_dir : path, optional
        Keep fetched blocks in this local folder, which any number of processes may share.
    cache_size : str or int
        The most that the cache holds.
    """
    storage, capacity = open_storage(path, storage_options), parse_size(cache_size, "cache_size")
    catalogue = read_catalogue(storage)
    cache = None if cache_dir is None else Cache(os.fspath(cache_dir), capacity, catalogue.history[0].id[:16])
    return Repository(Store(storage, catalogue, cache), storage_options)


def ingest(
    sources: Location | Iterable[Location],
    to: Location,
    *,
    fields: Mapping[str, str | int | Sequence[str]] | None = None,
    sample_axis: AxisOption = "auto",
    dtype: Mapping[str, Any] | None = None,
    path_fields: str | Iterable[str] | None = None,
    labels: Location | Iterable[Location] | None = None,
    encoding: str | None = None,
    header: int | str | None = None,
    footer: int | None = None,
    missing: MissingOption = None,
    decode: bool | None = None,
    features: str | None = None,
    raw: str | None = None,
    ignore: Location | Iterable[Location] | None = None,
    codec: str = "auto",
    layout: str = "auto",
    shuffle: bool = False,
    seed: int = 0,
    append: bool = False,
    overwrite: bool = False,
    force: bool = False,
    on_error: str = "stop",
    memory: int | str = "2GB",
    workers: int | None = None,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Repository:
    """Ingest files into a repository, and open it.

    The same call again returns the repository, and after a crash it resumes.

    Parameters
    ----------
    sources : path, URL or glob, or a list of them
        Array files, tables, Zarr stores or repositories.
    to : path or URL
    fields : dict, optional
        Field names and where their values are: ``VARIABLE``, ``FILES`` or ``FILES::VARIABLE``, perhaps with an index,
        as in ``{"x": "0[:, :80]"}``. Placeholders pair them, as in ``{"x": "images/{id}.npy", "y": "masks/{id}.npy"}``.
        In a table, ``"*"`` is the columns of numbers that no other field names.
        A list such as ``"t2m,u10"`` puts columns side by side, and stacks variables on one grid as channels.
        By default the layout is recognised, and every variable that has one entry for each sample is taken.
    sample_axis : int, "none", pair of int or dict
        The first field's sample axis; ``"none"`` or None makes each file one sample.
        With ``(0, 1)``, both axes run over the rows: the first over trajectories, and the second over their steps.
        A dict sets it for each named field.
    dtype : dict, optional
        Casts by field name. Overflow, or a fraction into an integer, is refused. ``"*"`` is every float field.
    path_fields : str, optional
        Names for the last folder levels, such as ``"split/label"``.
    labels : path, URL, glob or a list of these, optional
        Tables that are joined by file name or by sample identifier, and lists of names that declare splits.
    encoding : str, optional
        Of a text table that is not UTF-8, such as ``"gbk"``.
    header : int or "none", optional
        How many lines of each text table come before its first row, if ingest should not find that out.
    footer : int, optional
        How many lines come after its last row.
    missing : str or number, or a list of them, optional
        Further spellings of a missing value in text tables, such as ``"?"`` or ``-200``.
    decode : bool, optional
        False keeps the stored numbers of files with CF attributes. By default each file's scale, offset, missing
        values and time units are applied, and an append does as the repository's earlier ingests did.
    features : {"common", "all"}, optional
        For files with different feature names: keep the shared ones, or all with zeros (sparse) or NaN.
    raw : str, optional
        For files without a header: the dtype and the shape of a sample, as in ``"float32,28,28"``.
    ignore : glob or list of globs, optional
        Files and folders to leave out, such as ``"old/*.npy"``. Appends leave them out too.
    codec : {"auto", "none", "lz4", "zstd"}
    layout : {"auto", "dense", "sparse"}
    shuffle : bool
        Store the rows in random order, within each split that the sources declare.
    seed : int
        For ``shuffle``.
    append, overwrite : bool
        Add the rows that the repository lacks, or replace it. Either creates it if it does not exist.
    force : bool
        Take files that repeat the rows of others. Overwrite added fields, edited manifests and erasures.
    on_error : {"stop", "skip"}
        What to do about a damaged file.
    memory : str or int
        The budget for all workers together.
    workers : int, optional
    scheduler : str or distributed.Client, optional
        Run the tasks on a Dask cluster.
    storage_options : dict, optional
        Passed to fsspec.
    """
    from zarrloader.ingestion.job import run_ingest
    from zarrloader.ingestion.request import make_request

    request = make_request(
        sources,
        to,
        fields=fields,
        sample_axis=sample_axis,
        dtype=dtype,
        path_fields=path_fields,
        labels=labels,
        encoding=encoding,
        header=header,
        footer=footer,
        missing=missing,
        decode=decode,
        features=features,
        raw=raw,
        ignore=ignore,
        codec=codec,
        layout=layout,
        shuffle=shuffle,
        seed=seed,
        append=append,
        overwrite=overwrite,
        force=force,
        on_error=on_error,
        memory=memory,
        workers=workers,
        scheduler=scheduler,
        storage_options=storage_options,
    )
    return Repository(run_ingest(request), storage_options)


def write(
    data: Any,
    to: Location,
    *,
    append: bool = False,
    overwrite: bool = False,
    force: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    dtype: Mapping[str, Any] | None = None,
    codec: str = "auto",
    layout: str = "auto",
    memory: int | str = "2GB",
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Repository:
    """Write data that a program holds or generates to a repository, and open it.

    A failure leaves the old state, and the same call again returns the repository.

    Parameters
    ----------
    data : dict, DataFrame, Arrow table, xarray Dataset or AnnData, or an iterable of such batches
        A dict holds arrays, sparse matrices or lists, each with one entry for each row. The first batch sets the
        fields. An iterable is gone through once, and may be of any length.
    to : path or URL
    append, overwrite : bool
        Add the rows to the repository, or replace it. Either creates it if it does not exist.
    force : bool
        Append the rows even if an earlier write had the same. Overwrite added fields, edited manifests and erasures.
    shuffle, seed, dtype, codec, layout, memory, workers, storage_options
        As in ``ingest``.
    """
    from zarrloader.ingestion.objects.write import WriteRequest, run_write
    from zarrloader.ingestion.recipe import parse_dtypes
    from zarrloader.ingestion.request import make_settings, mode_of

    storage = open_storage(checked(to), storage_options)
    settings = make_settings(codec, layout, shuffle, seed, memory, workers)
    request = WriteRequest(storage, mode_of(append, overwrite), settings, parse_dtypes(dtype), bool(force))
    return Repository(run_write(data, request), storage_options)


def inspect(sources: Location | Iterable[Location], to: Location = "REPO", **options: Any) -> dict[str, Any]:
    """What the files hold and what ``ingest`` would do with the same options. Writes nothing.

    Returns
    -------
    dict
        Plain data. Its ``"problem"`` is None, or says why an ingest would stop. ``"reasons"`` has each guess, as
        ``"about"``, ``"answer"``, ``"confidence"`` and ``"because"``.
    """
    from zarrloader.ingestion.inspection import inspect_sources
    from zarrloader.ingestion.request import make_request

    known = make_request.__kwdefaults__ or {}
    if unknown := sorted(options.keys() - known.keys()):
        raise UsageError(f"There is no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    return inspect_sources(make_request(sources, to, **options))


def mix(
    loaders: Mapping[str, Loader],
    weights: Mapping[str, float] | None = None,
    batch_size: int | None = None,
    *,
    last: Last | None = None,
    group_by_length: bool | None = None,
    max_tokens: int | None = None,
    categories: Mapping[str, Iterable[str]] | None = None,
    transform: Callable[[Batch], Batch] | None = None,
    augment: RandomTransform | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Loader:
    """One loader whose every batch has rows of several. ``batch["_source"]`` numbers them, in the order given.

    An epoch has as many rows as the loaders together. Each gives its rows from its epoch 0 on, and repeats none
    before it has given all. The state also resumes with other weights or a further loader.

    Parameters
    ----------
    loaders : dict
        By name, and mixes too. They are not moved or changed. Their rows must have the same fields and shapes.
    weights : dict, optional
        Each one's share of the rows, in any unit. By default their sizes, which gives every row once an epoch.
    batch_size, last, group_by_length, max_tokens, rank, world_size : optional
        As for ``Repository.loader``. By default what all the loaders have.
    categories : dict, optional
        As for ``Repository.loader``. By default a field has the categories of all the loaders.
    transform, augment : callable, optional
        For the whole batch. They come after each loader's own, which see only that loader's rows.
    """
    options = dict(locals())
    from zarrloader.loader.loader import Loader
    from zarrloader.loader.mix import open_mix

    return Loader(open_mix(**options))
