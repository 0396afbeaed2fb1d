import os
import re
import sys

import pytest

import zarrloader as zl
from tests.support import PROJECT, run, write_parts

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def test_importing_loads_nothing_heavy():
    code = "import sys, zarrloader; zarrloader.open, zarrloader.ingest; print(*sys.modules)"
    heavy = {"torch", "jax", "keras", "tensorflow", "h5py", "xarray", "matplotlib", "gcsfs"}
    assert not heavy & set(run("-c", code).stdout.split())


def test_the_api_page_lists_the_whole_public_surface():
    page = (PROJECT / "docs/api.md").read_text()
    members = [name for kind in (zl.Repository, zl.Manifest, zl.Loader) for name in vars(kind) if name[0] != "_"]
    assert [name for name in [*zl.__all__, *members] if not re.search(rf"[`.]{name}\b", page)] == []


def test_the_changelog_begins_with_this_version():
    assert re.search("^## (.*)", (PROJECT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == zl.__version__


def _blocks(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.frameworks
@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, gcs):
    """All python and bash blocks, in order, in a folder that has data/ and, unless they make it, data.zarr."""
    write_parts(tmp_path / "data", 600, sparse=True)
    for path in (tmp_path / "data").iterdir():
        gcs.put(f"raw/{path.name}", path.read_bytes())
    if not re.search(r"--to data\.zarr|ingest\(.*\"data\.zarr\"", page.read_text()):
        zl.ingest(tmp_path / "data", tmp_path / "data.zarr").split({"train": 0.8, "test": 0.2})
    shell = "__import__('subprocess').run(['bash', '-euc', {!r}], check=True)"
    script = "\n".join(code if kind == "python" else shell.format(code) for kind, code in _blocks(page))
    settings = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "KERAS_BACKEND": "torch",
        "MPLBACKEND": "agg",
    }
    run("-c", script, cwd=tmp_path, env=os.environ | settings)


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, PROJECT / "CONTRIBUTING.md", PROJECT / "CHANGELOG.md"]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
