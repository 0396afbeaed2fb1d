"""The code in the docs runs, what they show as its output is real, and their links lead somewhere."""

import doctest
import os
import re
import subprocess
import sys

import pytest

import zarrloader as zl
from tests.support import PROJECT, write_parts

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]
NEXT_BLOCK = "-- the next block --"


def _blocks(page):
    """Each block of code as Python, with the `output` block that follows it, if there is one."""
    blocks = []
    for kind, text in re.findall(r"^```(python|bash|output)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if kind == "output":
            blocks[-1][1] = text
        elif kind == "bash":
            blocks.append([f"__import__('subprocess').run(['bash', '-euc', {text!r}], check=True)", None])
        else:
            blocks.append([text, None])
    return blocks


def _prepare_for_a_guide(page, folder, bucket):
    """A guide may use data/ and gs://bucket/raw, and data.zarr without making it. A tutorial makes its own files."""
    write_parts(folder / "data", 600, sparse=True)
    for path in (folder / "data").iterdir():
        bucket.put(f"raw/{path.name}", path.read_bytes())
    if not re.search(r"--to data\.zarr|ingest\(.*\"data\.zarr\"", page.read_text()):
        zl.ingest(folder / "data", folder / "data.zarr").split({"train": 0.8, "test": 0.2})


@pytest.mark.frameworks
@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=lambda page: "/".join(page.parts[-2:]))
def test_a_pages_code_runs_and_prints_what_the_page_shows(page, tmp_path, gcs):
    if page.parent.name != "tutorials":
        _prepare_for_a_guide(page, tmp_path, gcs)
    script = f"\nprint({NEXT_BLOCK!r})\n".join(code for code, _ in _blocks(page))
    settings = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "KERAS_BACKEND": "torch",
        "MPLBACKEND": "agg",
        "PYTHONUNBUFFERED": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    for (_, shown), printed in zip(_blocks(page), done.stdout.split(NEXT_BLOCK), strict=True):
        printed = printed.replace(f"{tmp_path}/", "")
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert shown is None or doctest.OutputChecker().check_output(shown, printed, flags), printed


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, PROJECT / "CONTRIBUTING.md", PROJECT / "CHANGELOG.md"]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_modules_and_classes_that_a_page_for_developers_names_exist(page):
    files = [path for folder in ("zarrloader", "tests") for path in (PROJECT / folder).rglob("*.py")]
    source, text = "".join(path.read_text() for path in files), (PROJECT / page).read_text()
    modules = re.findall(r"`([\w/]+\.py)`", text)
    assert [name for name in modules if not any(path.match(name) for path in files)] == []
    names = re.findall(r"`([A-Z][a-z]\w+)[`.]", text)
    assert [name for name in names if not re.search(rf"^class {name}\b", source, re.MULTILINE)] == []
