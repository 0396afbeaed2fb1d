"""Failures that look like damage to a shard, but have another cause, which the error must name."""

import shutil

import numpy as np
import pytest

import zarrloader as zl
from tests.support import run, small_ingest, write_parts

WITHOUT_FILES = """
import os, resource, sys, zarrloader as zl
raw, path = sys.argv[1:]
repo = zl.ingest(raw, path); list(repo.loader()); loader = zl.open(path).loader()
resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) - 1,) * 2)
for attempt in (lambda: list(loader), lambda: zl.open(path), lambda: zl.ingest(raw + "/part_0.npz", path + "2")):
    try:
        attempt()
    except zl.ZarrloaderError as error:
        print(error)
"""


def test_too_many_open_files(tmp_path):
    write_parts(tmp_path / "raw", 100, 2)
    messages = run("-c", WITHOUT_FILES, tmp_path / "raw", tmp_path / "repo").stdout.splitlines()
    assert len(messages) == 3 and all("Too many open files" in line and "ulimit -n" in line for line in messages)


@pytest.mark.parametrize("fate", ["moved or deleted", "overwritten"])
def test_a_repository_that_is_gone_under_a_loader(repo, tmp_path, fate):
    loader = repo.loader("train", 8, memory="60KB", fields="x")
    batches = iter(loader)
    next(batches)
    if fate == "overwritten":
        write_parts(tmp_path / "raw", first=3)
        small_ingest(tmp_path / "raw", repo.path, overwrite=True)
    else:
        shutil.move(repo.path, tmp_path / "elsewhere")
    for attempt in (lambda: [*batches, *loader], lambda: repo.read(np.arange(9)), repo.loader, repo.info, repo.verify):
        with pytest.raises(zl.ZarrloaderError, match=f"has been {fate} since it was opened"):
            attempt()
