"""MkDocs hooks that add what is not written in docs/: the pages at the project's root, and the command line's help."""

import html
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from zarrloader.cli import app

PROJECT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK_TO_CODE = re.compile(r"\[([^]]*)\]\((?:\.\./)*((?:examples|benchmarks|manifests|tests)(?:/[^)]*)?)\)")
COMMANDS_MARK = "<!-- commands -->"


def on_files(files, config):
    for name, page in ROOT_PAGES.items():
        text = (PROJECT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    for name, page in ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((?:\.\./)?((?:\.\./)*){re.escape(name)}", rf"](\1{page}", markdown)
    markdown = LINK_TO_CODE.sub(_as_path, markdown)
    if COMMANDS_MARK in markdown:
        markdown = markdown.replace(COMMANDS_MARK, "\n\n".join(_sections(typer.main.get_command(app), "zarrloader")))
    return markdown


def _as_path(link):
    """The site does not hold the project's code, so a link to a file there becomes that file's path."""
    text, path = link.groups()
    return f"`{path}`" if text.strip("`/") in path else f"{text} (`{path}`)"


def _sections(group, path):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _sections(command, f"{path} {name}")
            continue
        examples = re.findall(r"^\s*(zarrloader .*)", command.epilog or "", re.MULTILINE)
        yield f"## {path} {name}\n\n{_as_text(command.help)}"
        yield "\n".join(["```sh", *examples, "```"])
        yield "\n".join(map(_item, command.params))


def _item(parameter):
    is_option = parameter.param_type_name == "option"
    words = [" / ".join(parameter.opts + parameter.secondary_opts)] if is_option else []
    if not (is_option and parameter.is_flag):
        words.append(parameter.metavar or parameter.name.upper())
    has_default = parameter.default is not None and parameter.default is not False
    default = f" The default is `{parameter.default}`." if has_default else ""
    return f"- `{' '.join(words)}`: {_as_text(parameter.help)}{default}"


def _as_text(help_text):
    """Help is plain text, in which `*` and the like are not markup."""
    return re.sub(r"([*_\[\]])", r"\\\1", html.escape(help_text or "", quote=False))
