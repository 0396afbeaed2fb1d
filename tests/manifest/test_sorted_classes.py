"""The first manifest's blocks are small enough for sorted classes to mix."""

import numpy as np
import pytest

from tests.support import small_write

ROWS = 1 << 17


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A store of 512 blocks of 256 rows, of which a window has 128."""
    monkeypatch.setattr("zarrloader.manifest.order_defaults._WINDOW_ROWS", 1 << 15)

    def write(classes, name="label", **options):
        data = {"x": np.zeros((ROWS, 4), "f4"), name: np.arange(ROWS) * classes // ROWS}
        return small_write(data, tmp_path / "repo", 4096, 1 << 20, **options)

    return write


def test_many_classes_get_smaller_blocks_and_keep_their_rows(written, capsys):
    repo = written(100)
    assert repo.manifest().summary()["order"]["block_rows"] < 256
    assert "times smaller" in capsys.readouterr().err
    assert repo.manifest().mixing("all", "label", 2048) <= 1.1
    assert repo.split(name="chunks", window="768KB").mixing("all", "label", 2048) > 1.3
    assert repo.read(slice(None), "source_row")["source_row"].tolist() == list(range(ROWS))
    batches = list(repo.loader(return_rows=True, memory="2MB"))
    assert sorted(np.concatenate([batch["_row"] for batch in batches])) == list(range(ROWS))
    assert all((batch["label"] == batch["_row"] * 100 // ROWS).all() for batch in batches)


@pytest.mark.parametrize(
    ("classes", "name", "shuffle"), [(4, "label", False), (100, "episode", False), (100, "label", True)]
)
def test_other_stores_keep_blocks_of_whole_chunks(written, capsys, classes, name, shuffle):
    assert written(classes, name, shuffle=shuffle).manifest().summary()["order"]["block_rows"] == 256
    assert "sorted by" not in capsys.readouterr().err


def test_where_no_block_is_small_enough_the_command_for_a_shuffled_copy_is_printed(written, capsys, tmp_path):
    written(4)
    manifest = written(1000, overwrite=True).manifest()
    command = f"zarrloader ingest {tmp_path}/repo --to {tmp_path}/repo-shuffled.zarr --shuffle"
    assert command in capsys.readouterr().err
    assert manifest.summary()["order"]["block_rows"] == 256
    assert command in manifest.summary()["advice"][0]
