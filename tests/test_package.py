import os
import pickle
import re
from collections import Counter

import pytest

import zarrloader as zl
from tests.support import PROJECT, run
from zarrloader import formats


def _imported_by(code, *arguments):
    """The top-level packages, and zarrloader's own, that a new process has imported when it ends."""
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules = run("-c", f"{report}; {code}", *arguments).stderr.split()
    return {name.removeprefix("zarrloader.").partition(".")[0] for name in modules}


def test_importing_loads_nothing_heavy():
    code = "from zarrloader import *; import zarrloader.ingestion.job"
    assert not _imported_by(code) & {"torch", "jax", "keras", "tensorflow", "h5py", "xarray", "matplotlib", "gcsfs"}


def test_help_imports_no_numpy():
    assert not _imported_by("import zarrloader.cli as cli; cli.main()", "--help") & {"numpy", "store"}


def test_info_imports_only_what_opens_a_store(tmp_path):
    zl.write({"x": [1, 2], "label": ["a", "b"]}, tmp_path / "data.zarr")
    imported = _imported_by("import zarrloader.cli as cli; cli.main()", "info", str(tmp_path / "data.zarr"))
    assert "store" in imported
    assert not imported & {"ingestion", "sources", "tables", "writing", "loader", "reading", "batches"}
    assert not imported & {"asyncio", "fsspec", "obstore", "rich", "pandas", "pyarrow", "scipy", "zarr", "PIL"}


@pytest.mark.parametrize("name", zl.__all__)
def test_a_public_name_is_listed_and_can_be_pickled(name):
    assert name in dir(zl)
    assert pickle.loads(pickle.dumps(getattr(zl, name))) is getattr(zl, name)


def test_the_tests_confine_a_client_that_was_imported_first():
    code = "import fsspec; from tests.support import loopback; loopback.confine(); print(fsspec.config.conf['gs'])"
    unconfined = {name: value for name, value in os.environ.items() if not name.startswith("FSSPEC_")}
    assert run("-c", code, env=unconfined).stdout == "{'token': 'anon'}\n"


def test_the_reference_has_every_public_name_with_a_docstring():
    page = (PROJECT / "docs/reference/api.md").read_text()
    names = [*zl.__all__, *(f"formats.{name}" for name in formats.__all__)]
    assert [name for name in names if f"::: zarrloader.{name}\n" not in page] == []
    members = [item for kind in (zl.Repository, zl.Manifest, zl.Loader) for item in vars(kind).items()]
    assert [name for name, member in members if name[0] != "_" and not member.__doc__] == []


def test_no_class_name_exists_twice():
    source = "".join(path.read_text() for path in (PROJECT / "zarrloader").rglob("*.py"))
    counts = Counter(re.findall(r"^ *class _?(\w+)[(:]", source, re.MULTILINE))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_changelog_begins_with_this_version():
    assert re.search("^## (.*)", (PROJECT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == zl.__version__
