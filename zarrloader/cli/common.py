"""Arguments that many commands take."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import zarrloader
from zarrloader.errors import UsageError
from zarrloader.text import LOGGER

if TYPE_CHECKING:
    from zarrloader.repository import Repository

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


Quiet = Annotated[bool, typer.Option("--quiet", "-q", callback=be_quiet, help="Print only results and errors.")]


class _App(typer.Typer):
    def command(self, *arguments: Any, **settings: Any) -> Any:
        register = super().command(*arguments, **settings)
        return lambda function: register(_with_quiet(function))


def _with_quiet(function: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's options from its signature, so every command gains --quiet there."""

    def command(quiet: bool, **options: Any) -> None:
        function(**options)

    signature = inspect.signature(function, eval_str=True)
    quiet = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Quiet)
    parameters = [*signature.parameters.values(), quiet]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = function.__doc__
    return command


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
