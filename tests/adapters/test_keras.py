import os

import pytest

from tests.support import run

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_on_each_backend(backend, tmp_path):
    """A process has only one backend, so the checks run in one of their own."""
    settings = os.environ | {"KERAS_BACKEND": backend}
    run(
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--basetemp",
        tmp_path / "inner",
        "tests/adapters/keras_checks.py",
        env=settings,
    )
