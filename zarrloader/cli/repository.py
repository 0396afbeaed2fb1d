"""The commands that look at a repository: ``info``, ``verify``, ``report`` and ``bench``."""

from typing import Annotated

import typer
from typer import Option

from zarrloader.cli import output
from zarrloader.cli.common import Force, Json, Ref, Repo, StorageOptions, examples, open_repository
from zarrloader.text import format_size, plural


def register(app: typer.Typer) -> None:
    app.command("info", epilog=examples("zarrloader info data.zarr"))(_info)
    app.command("verify", epilog=examples("zarrloader verify data.zarr --sources"))(_verify)
    app.command("report", epilog=examples("zarrloader report data.zarr --out report.html"))(_report)
    app.command("bench", epilog=examples("zarrloader bench data.zarr --split train --batch-size 64"))(_bench)


def _info(repo: Repo, storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Show a repository's fields, sizes and manifests."""
    info = open_repository(repo, storage_option).info()
    if as_json:
        return output.emit_json(info)
    output.show_info(info)
    output.say(f"kernel: {info['kernel']}")


def _verify(
    repo: Repo,
    sources: Annotated[
        bool, Option("--sources", help="Also read the original files again, and compare the stored rows with them.")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Check every stored byte and every manifest version.

    The exit status is 1 if anything is damaged.
    """
    repository = open_repository(repo, storage_option)
    fine = f"ok: {plural(len(repository), 'row')} and all manifests are intact"
    if sources:
        fine += ", and match the sources"
    output.show_problems(repository.verify(sources), as_json, fine)


def _report(
    repo: Repo,
    ref: Ref = "default",
    out: Annotated[str, Option(metavar="FILE", help="The HTML file to write.")] = "report.html",
    force: Force = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Write an HTML page on whether the data is fit to train on.

    The page shows a few samples, the splits and their classes, how well the batches are mixed, and any features that
    are constant, NaN or infinite. It is one file without scripts.
    """
    open_repository(repo, storage_option).report(out, ref, force=force)
    if as_json:
        return output.emit_json({"out": out})
    output.say(f"wrote {out}")


def _bench(
    repo: Repo,
    ref: Ref = "default",
    split: Annotated[
        str | None,
        Option(
            "--split",
            metavar="SPLIT",
            help="The split to load. The default is train, or the only split if there is just one.",
        ),
    ] = None,
    batch_size: Annotated[int, Option(metavar="N", help="The number of rows in a batch.")] = 256,
    threads: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The number of threads that decode. By default it follows the number of cores, from 2 to 8.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="All the memory that the loader may hold. The default is 512MB, or two windows if those are larger.",
        ),
    ] = None,
    io: Annotated[
        str,
        Option(
            metavar="auto|buffered|direct",
            help="buffered reads files through the page cache, and direct reads past it. auto reads past it if the "
            "split cannot fit in it.",
        ),
    ] = "auto",
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Time one epoch of a loader, and say what limits its rate."""
    repository = open_repository(repo, storage_option)
    found = repository.bench(split, batch_size, manifest=ref, threads=threads, memory=memory, io=io)
    if as_json:
        return output.emit_json(found)
    timed = f"{plural(found['rows'], 'row')} in {found['seconds']:.2f} s"
    output.say(f"{found['split']} of {found['manifest']}: {timed} (id {found['manifest_id']})")
    output.say(f"{found['rows_per_second']:,.0f} rows/s ({format_size(found['bytes_per_second'])}/s)")
    output.say(f"first batch after {1000 * found['first_batch_seconds']:,.0f} ms")
    if not found["shuffled"]:
        output.say("in store order, as its name asks, so it is not mixed")
    elif found["label"]:
        output.say(f"mixing score {found['mixing']:.2f} by {found['label']} (1.00 is a true shuffle)")
    output.say(f"kernel: {found['kernel']}, threads: {found['threads']}, io: {found['io']}")
    output.say(f"limited by {found['limit']}. {found['advice']}")
