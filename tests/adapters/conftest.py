import importlib.util
import os
import shutil
import sys

import pytest

import zarrloader as zl

# Without the frameworks, their test modules cannot even be imported.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def forget_accelerate():
    """Its count of processes is global, and would outrank the variables that later tests set."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def odd(built, tmp_path_factory):
    """A copy of the built repository, with 239 test rows."""
    repo = zl.open(shutil.copytree(built[0].path, tmp_path_factory.mktemp("odd") / "repo"))
    repo.manifest().exclude(rows=repo.manifest().rows("test")[:1])
    return zl.open(repo.path)
