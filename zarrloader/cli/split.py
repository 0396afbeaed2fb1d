"""The command ``split``, which divides a repository's rows into splits."""

from typing import Annotated

import typer
from typer import Option

from zarrloader.cli import output
from zarrloader.cli.common import Force, Json, Message, Repo, StorageOptions, examples, field_names, open_repository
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


def _split(
    repo: Repo,
    ratios: Annotated[
        str | None,
        Option(
            metavar="NAME=SHARE,...",
            help="Divide the rows at random into splits with these shares, as in train=0.8,test=0.2.",
        ),
    ] = None,
    stratify: Annotated[
        list[str] | None,
        Option(metavar="FIELD,...", help="Give every split the same shares of the classes in these fields."),
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD,...",
            help="Keep the rows that have equal values in these fields, such as one patient's rows, in one split.",
        ),
    ] = None,
    no_group: Annotated[
        bool,
        Option(
            "--no-group",
            help="Keep no rows together: neither those of one trajectory, nor by a --group or --key that would be "
            "inherited.",
        ),
    ] = False,
    key: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD,...",
            help="Like --group, but choose the split from a hash of the values, so that a value has the same split "
            "in every repository.",
        ),
    ] = None,
    ordered: Annotated[
        bool | None,
        Option(
            "--ordered/--no-ordered",
            help="Give each split consecutive rows, in the order of --ratios, as a time series needs. With "
            "--group, each group is cut by itself.",
        ),
    ] = None,
    gap: Annotated[
        str | None,
        Option(
            metavar="ROWS|TIME",
            help="With --ordered, leave out this many rows, or this much time such as 7D, before each later split.",
        ),
    ] = None,
    unit: Annotated[
        str,
        Option(
            metavar="row|block",
            help="Whether single rows are drawn, or whole blocks of neighbouring rows. Blocks make each split the "
            "cheapest to read.",
        ),
    ] = "row",
    within: Annotated[
        str | None, Option(metavar="SPLIT", help="Divide only this split, and leave the others as they are.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Draw the splits afresh, even though that takes rows out of held-out splits.")
    ] = False,
    holdout: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION",
            help="Make the rows that meet this condition, such as site=B, the split test, and the rest train. If "
            "the option is repeated, a row must meet all the conditions.",
        ),
    ] = None,
    by: Annotated[str | None, Option(metavar="FIELD", help="Make one split for each value of this field.")] = None,
    folds: Annotated[
        int | None,
        Option(
            metavar="K",
            help="Make K manifests for cross-validation, which are called NAME-fold0, NAME-fold1 and so on.",
        ),
    ] = None,
    name: Annotated[
        str,
        Option(
            "--name",
            metavar="NAME",
            help="The manifest that gets the new version. A new name starts from the manifest default.",
        ),
    ] = "default",
    message: Message = None,
    seed: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The seed for drawing the splits, which is 0 by default, and for the order of every epoch.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many epochs' orders the manifest records for checking. It is 10 at first. Training may run "
            "for more.",
        ),
    ] = None,
    window: Annotated[
        str | None,
        Option(metavar="SIZE", help="How much data a loader mixes in memory at a time. It is 256MB at first."),
    ] = None,
    lanes: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The number of parts into which each window is divided among ranks. Ranks read least if it is a "
            "multiple of their number.",
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE.json", help="Write the manifest to this file, and commit nothing.")
    ] = None,
    force: Force = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Divide the rows into splits, such as train and test.

    Give one of --ratios, --holdout, --by and --folds, or none of them to change only the order. The result is committed
    as the next version of a manifest, and no data is copied. Running the same command again moves no row. A command
    that would take rows out of a held-out split is refused, unless it has --replace.
    """
    if group and no_group:
        raise UsageError("--group does not go with --no-group. Leave one out.")
    repository = open_repository(repo, storage_option)
    made = repository.split(
        ratios,
        stratify=field_names(stratify, repository.fields),
        group=False if no_group else field_names(group, repository.fields),
        key=field_names(key, repository.fields),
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
