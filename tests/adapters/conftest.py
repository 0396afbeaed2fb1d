import importlib.util
import os
import shutil

import pytest

import zarrloader as zl

# Without the frameworks, their test modules cannot even be imported.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def odd(built, tmp_path_factory):
    """A copy of the built repository, with 239 test rows."""
    repo = zl.open(shutil.copytree(built[0].path, tmp_path_factory.mktemp("odd") / "repo"))
    repo.manifest().exclude(rows=repo.manifest().rows("test")[:1])
    return zl.open(repo.path)
