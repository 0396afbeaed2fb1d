"""Arguments that many commands take."""

from __future__ import annotations

import json
import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import zarrloader
from zarrloader.errors import UsageError
from zarrloader.text import LOGGER

if TYPE_CHECKING:
    from zarrloader.repository import Repository

QUIET_HELP = "Print only results and errors."

Repo = Annotated[str, typer.Argument(metavar="REPO", help="A path, or a gs:// or s3:// URL.")]
Ref = Annotated[str, typer.Argument(metavar="[REF]", help="NAME (the latest), NAME@VERSION, NAME@ID or FILE.json.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Let --out replace a file that zarrloader did not write.")]
Message = Annotated[str | None, typer.Option("--message", "-m", help="Say why, for the log.")]
StorageOptions = Annotated[
    list[str] | None, typer.Option("--storage-option", metavar="KEY=VALUE", help="Passed to fsspec. Repeatable.")
]


def be_quiet(asked: bool) -> None:
    if asked:
        LOGGER.setLevel(logging.ERROR)


class _CommandWithQuiet(TyperCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        quiet = TyperOption(
            param_decls=["--quiet", "-q"],
            is_flag=True,
            expose_value=False,
            callback=lambda context, option, asked: be_quiet(asked),
            help=QUIET_HELP,
        )
        self.params.append(quiet)


class _App(typer.Typer):
    """Every command takes --quiet."""

    def command(self, *arguments: Any, **settings: Any) -> Any:
        return super().command(*arguments, cls=_CommandWithQuiet, **settings)


def examples(*lines: str) -> str:
    return "\b\n" + "\n".join([f"Example{'s' * (len(lines) > 1)}:", *(f"  {line}" for line in lines)])


def new_app(summary: str, *lines: str, completion: bool = False) -> typer.Typer:
    # Plain help, because markup would eat the brackets in examples; plain tracebacks, because the
    # pretty ones show local variables, credentials among them.
    return _App(
        help=summary,
        epilog=examples(*lines),
        no_args_is_help=True,
        add_completion=completion,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def pairs(items: list[str] | None, option: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        key, mark, value = item.partition("=")
        if not (key and mark):
            raise UsageError(f"{option} takes {form}, with an equals sign.")
        if key in found:
            raise UsageError(f"{option} is given twice for {key!r}. Give it once.")
        found[key] = value
    return found


def storage_options(items: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = pairs(items, "--storage-option", "KEY=VALUE")
    for key, value in options.items():
        if value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif value.startswith("{") or (value.isdigit() and key not in ("key", "secret", "token", "project")):
            try:
                options[key] = json.loads(value)
            except ValueError:
                raise UsageError(f"--storage-option {key} is not valid JSON.") from None
    return options


def open_repository(path: str, options: list[str] | None) -> Repository:
    return zarrloader.open(path, storage_options=storage_options(options))
