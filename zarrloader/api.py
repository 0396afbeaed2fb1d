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
        The repository, such as ``"data.zarr"`` or ``"gs://bucket/data.zarr"``.
    storage_options : dict, optional
        Settings for fsspec, such as credentials.
    cache_dir : path, optional
        A local folder that keeps what is fetched from a bucket. Any number of processes may share the folder.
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
    decimal: str | None = None,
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

    Repeating the call changes nothing and returns the repository. After a crash, the same call resumes.

    Parameters
    ----------
    sources : path, URL or glob, or a list of them
        Folders, array files, tables, images, archives, Zarr stores or other repositories.
    to : path or URL
        Where the repository is written.
    fields : dict, optional
        For each field, where its values are: ``VARIABLE``, ``FILES`` or ``FILES::VARIABLE``. An index may follow, as
        in ``{"x": "0[:, :80]"}``. Placeholders pair files, as in ``{"x": "images/{id}.npy", "y": "masks/{id}.npy"}``.
        In a table, ``"*"`` stands for the columns of numbers that no other field names.
        A list such as ``"t2m,u10"`` puts columns side by side, or stacks variables of one grid as channels.
        By default, ingest takes every variable that has one entry for each sample.
    sample_axis : int, "none", pair of int or dict
        The axis of the first field that counts the samples. With ``"none"`` or None, each file is one sample.
        With ``(0, 1)``, the first axis counts trajectories and the second their steps, and each step is a row.
        A dict gives the axis for each named field.
    dtype : dict, optional
        For a field, the type to store. ``"*"`` stands for every float field. A value that would overflow, or lose
        its fraction in an integer type, is an error.
    path_fields : str, optional
        Names for the last folder levels, such as ``"split/label"``.
    labels : path, URL, glob or a list of these, optional
        Tables that are joined by file name or by sample identifier, and lists of names that declare splits.
    encoding : str, optional
        The encoding of text tables that are not UTF-8, such as ``"gbk"``.
    header : int or "none", optional
        How many lines of each text table come before its first row, if ingest should not find that out.
    footer : int, optional
        How many lines of each text table come after its last row.
    missing : str or number, or a list of them, optional
        Further spellings of a missing value in tables, such as ``"?"`` or ``-200``.
    decimal : {"point", "comma"}, optional
        The decimal mark of text tables, for numbers such as ``1,234`` that could have either.
    decode : bool, optional
        False keeps the stored numbers of files with CF attributes. By default each file's scale, offset, missing
        values and time units are applied, and an append does as the repository's earlier ingests did.
    features : {"common", "all"}, optional
        What to keep if the files have different feature names, such as genes: the features that all files share,
        or every feature, with zeros (sparse) or NaN (dense) where a file lacks one.
    raw : str, optional
        For files without a header: the dtype and the shape of a sample, as in ``"float32,28,28"``.
    ignore : glob or list of globs, optional
        Files and folders to leave out, such as ``"old/*.npy"``. Appends leave them out too.
    codec : {"auto", "none", "lz4", "zstd"}
        The compression. ``"auto"`` tries a few rows of each field, and prefers what is fastest to read.
    layout : {"auto", "dense", "sparse"}
        How fields with one axis of features are stored.
    shuffle : bool
        Store the rows in random order, within each split that the sources declare.
    seed : int
        The seed of ``shuffle``.
    append : bool
        Add the rows that the repository lacks. The repository is made if it does not exist.
    overwrite : bool
        Replace the repository, if it exists.
    force : bool
        Take files that repeat the rows of other files. With ``overwrite``, also discard added fields, edited
        manifests and the record of erased rows.
    on_error : {"stop", "skip"}
        What to do about a damaged file.
    memory : str or int
        The memory that all workers may use together.
    workers : int, optional
        How many workers read and write. By default there is one for each core.
    scheduler : str or distributed.Client, optional
        Run the tasks on a Dask cluster.
    storage_options : dict, optional
        Settings for fsspec, such as credentials.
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
        decimal=decimal,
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

    A call that fails leaves the repository as it was. Repeating a call changes nothing and returns the repository.

    Parameters
    ----------
    data : dict, DataFrame, Arrow table, xarray Dataset or AnnData, or an iterable of such batches
        A dict holds arrays, sparse matrices or lists, each with one entry for each row. An iterable is read once,
        and may be of any length. Its first batch decides which fields there are.
    to : path or URL
        Where the repository is written.
    append : bool
        Add the rows to the repository. The repository is made if it does not exist.
    overwrite : bool
        Replace the repository, if it exists.
    force : bool
        Append the rows even if an earlier call wrote the same rows. With ``overwrite``, also discard added fields,
        edited manifests and the record of erased rows.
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
    """Find out what some files hold, and what ``ingest`` would do with the same arguments. Nothing is written.

    Returns
    -------
    dict
        The plan, as plain data. ``"problem"`` says why an ingest would stop, or is None. ``"reasons"`` lists the
        guesses, each with the keys ``"about"``, ``"answer"``, ``"confidence"`` and ``"because"``.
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
    """Make one loader whose batches have rows of several loaders.

    ``batch["_source"]`` gives each row's loader, numbered in the order of ``loaders``. An epoch has as many rows as
    the loaders have together. Each loader starts at its epoch 0, and repeats no row before it has given all its rows.
    A saved state can also be resumed with other weights, or with a further loader.

    Parameters
    ----------
    loaders : dict
        The loaders by name, which may be mixes themselves. Their rows must have the same fields and shapes.
        The mix does not advance or change these loaders.
    weights : dict, optional
        Each loader's share of the rows, in any unit. The default is their sizes, which gives every row once an epoch.
    batch_size, last, group_by_length, max_tokens, rank, world_size : optional
        As for ``Repository.loader``. The default is the value that all the loaders have.
    categories : dict, optional
        As for ``Repository.loader``. By default a field has the categories of all the loaders.
    transform, augment : callable, optional
        Functions for the whole batch. They run after each loader's own functions, which see only that loader's rows.
    """
    options = dict(locals())
    from zarrloader.loader.loader import Loader
    from zarrloader.loader.mix import open_mix

    return Loader(open_mix(**options))
