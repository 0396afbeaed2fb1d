"""``split``."""

from collections.abc import Container
from typing import Annotated

import typer
from typer import Option

from zarrloader.cli import output
from zarrloader.cli.common import Force, Json, Message, Repo, StorageOptions, examples, open_repository
from zarrloader.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command(
        "split",
        epilog=examples(
            "zarrloader split data.zarr --ratios train=0.8,test=0.2 --stratify label",
            "zarrloader split data.zarr --holdout source_file=part_19.npy",
            "zarrloader split data.zarr --within train --ratios train=0.9,val=0.1",
            "zarrloader split data.zarr --ratios train=0.8,test=0.2 --key patient",
            "zarrloader split data.zarr --folds 4 --ordered --gap 7D",
            "zarrloader split data.zarr --ratios train=0.8,test=0.2 --out splits.json",
        ),
    )(_split)


def _fields(options: list[str] | None, known: Container[str]) -> list[str] | None:
    """An option may be repeated, or list its fields with commas. A field's own name may hold a comma too."""
    names = [name.strip() for text in options or () for name in ([text] if text in known else text.split(","))]
    return names or None


def _split(
    repo: Repo,
    ratios: Annotated[str | None, Option(metavar="NAME=SHARE,...", help="Draw splits of these shares.")] = None,
    stratify: Annotated[
        list[str] | None, Option(metavar="FIELD,...", help="Keep their class shares in every split.")
    ] = None,
    group: Annotated[
        list[str] | None, Option(metavar="FIELD,...", help="Keep rows that are equal in them in one split.")
    ] = None,
    no_group: Annotated[bool, Option("--no-group", help="Inherit no --group or --key.")] = False,
    key: Annotated[
        list[str] | None, Option(metavar="FIELD,...", help="Place rows by a hash of these, the same in every store.")
    ] = None,
    ordered: Annotated[
        bool | None,
        Option("--ordered/--no-ordered", help="Give each split consecutive rows, in each --group value if given."),
    ] = None,
    gap: Annotated[
        str | None, Option(metavar="ROWS|TIME", help="With --ordered, leave out so much, such as 7D, between splits.")
    ] = None,
    unit: Annotated[str, Option(metavar="row|block", help="Whole blocks are the cheapest to read.")] = "row",
    within: Annotated[str | None, Option(metavar="SPLIT", help="Divide only this split.")] = None,
    replace: Annotated[bool, Option("--replace", help="Draw again, held-out rows included.")] = False,
    holdout: Annotated[list[str] | None, Option(metavar="COND", help="Matching rows are test, the rest train.")] = None,
    by: Annotated[str | None, Option(metavar="FIELD", help="One split for each value.")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Make the manifests NAME-fold0 and so on.")] = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="The manifest.")] = "default",
    message: Message = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the draw and the order. Default: 0.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="How many to record. Default: 10.")] = None,
    window: Annotated[str | None, Option(metavar="SIZE", help="Memory in which rows mix. Default: 256MB.")] = None,
    lanes: Annotated[int | None, Option(metavar="N", help="Best a multiple of your number of ranks.")] = None,
    out: Annotated[str | None, Option(metavar="FILE.json", help="Write this file in place of committing.")] = None,
    force: Force = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Divide the rows into splits, as a new manifest version or a file."""
    if group and no_group:
        raise UsageError("--group does not go with --no-group. Leave one out.")
    repository = open_repository(repo, storage_option)
    made = repository.split(
        ratios,
        stratify=_fields(stratify, repository.fields),
        group=False if no_group else _fields(group, repository.fields),
        key=_fields(key, repository.fields),
        ordered=ordered,
        gap=gap,
        unit=unit,
        within=within,
        replace=replace,
        holdout=holdout,
        by=by,
        folds=folds,
        seed=seed,
        name=name,
        message=message,
        epochs=epochs,
        window=window,
        lanes=lanes,
        out=out,
        force=force,
    )
    summaries = [manifest.summary() for manifest in (made if folds else [made])]
    if as_json:
        return output.emit_json(summaries if folds else summaries[0])
    for summary in summaries:
        output.show_summary(summary)
        output.say()
        if out:
            output.say(f"wrote {summary['file']}")
    command = ["bench", repository.path if "://" in repo else repo]  # a URL as typed may hold credentials
    if out:
        command.append(summaries[0]["file"])
    elif summaries[0]["name"] != "default":
        command.append(summaries[0]["name"])
    output.next_step(*command)
