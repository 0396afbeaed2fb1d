"""Shards damaged at random: every way of reading gives the right values or names the shard."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import zarrloader as zl
from tests.support import same_bits, small_ingest, write_parts
from zarrloader.store import indexes


@pytest.fixture(scope="module", params=["none", "lz4"])
def intact(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    arrays = write_parts(folder / "raw", 400, 2, sparse=True)
    return small_ingest(folder / "raw", folder / "repo", codec=request.param), arrays


def damaged(content, rng):
    content = bytearray(content)
    at = int(rng.integers(len(content)))
    match rng.integers(4):
        case 0:
            content[at] ^= 1 << rng.integers(8)
        case 1:
            content[at : at + 64] = rng.bytes(len(content[at : at + 64]))
        case 2:
            del content[at:]
        case 3:
            content[at:at] = bytes(rng.integers(1, 9))
    return content


def by_read(repo, name):
    return np.arange(len(repo)), repo.read(slice(None), name)[name]


def by_loader(repo, name, **options):
    batches = list(repo.loader("all", 50, fields=name, return_rows=True, **options))
    return (np.concatenate([batch[key] for batch in batches]) for key in ("_row", name))


def test_damage_is_named_and_never_handed_out(intact, tmp_path):
    original, arrays = intact
    root = Path(shutil.copytree(original.path, tmp_path / "repo"))
    shards = sorted(path for name in ("x", "counts") for path in (root / name).glob("**/c/**/*") if path.is_file())
    rng = np.random.default_rng(0)
    for _ in range(40):
        shard = shards[rng.integers(len(shards))]
        name = shard.relative_to(root).parts[0]
        content = shard.read_bytes()
        shard.write_bytes(damaged(content, rng))
        for read in (by_read, by_loader, lambda repo, name: by_loader(repo, name, memory="20KB", io="direct")):
            try:
                rows, values = read(zl.open(root), name)
            except zl.ZarrloaderError as error:
                assert str(shard) in str(error)
            else:  # the damage was in bytes that only `verify` looks at
                same_bits(values, arrays[name][rows])
        (problem,) = zl.open(root).verify()
        assert str(shard) in problem
        shard.write_bytes(content)


def test_the_kept_indexes_are_bounded(intact, monkeypatch):
    monkeypatch.setattr(indexes, "_KEPT_BYTES", 2000)
    kept = []
    put = indexes.IndexCache.put
    monkeypatch.setattr(indexes.IndexCache, "put", lambda self, *entry: put(self, *entry) or kept.append(self.bytes))
    rows, values = by_loader(zl.open(intact[0].path), "x")
    same_bits(values, intact[1]["x"][rows])
    assert len(kept) > 3 and 1000 < max(kept) <= 2000
