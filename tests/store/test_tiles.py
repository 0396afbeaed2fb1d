import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests import test_format_2
from tests.ingestion.test_execution import ON_LOOPBACK
from tests.support import digests, everything, flip, same_bits, small_ingest, small_write
from tests.support.tiles import use_small_tiles, volume, volumes, write_volumes
from zarrloader.store import bands, tiles
from zarrloader.store.tiles import choose_tile, stored_foreground

TILED = ("image", "mask", "scan", "video")


@pytest.fixture
def small_tiles(monkeypatch):
    use_small_tiles(monkeypatch.setattr)


def write(data, to, **options):
    return small_write(data, to, shard_bytes=32 << 10, **options)


@pytest.fixture
def tiled(tmp_path, small_tiles):
    return write(volumes(0, 9), tmp_path / "tiled")


def tile_of(repo, name):
    return repo.info()["fields"][name]["tile"]


def padded_tiles(sample, tile):
    for corner in itertools.product(*(range(0, size, edge) for size, edge in zip(sample.shape, tile))):
        part = sample[tuple(slice(start, start + edge) for start, edge in zip(corner, tile))]
        yield np.pad(part, [(0, edge - size) for size, edge in zip(part.shape, tile)])


def check(repo, expected):
    """The values of the rows that are not erased, and the counts of their foreground."""
    rows = np.delete(np.arange(len(repo)), repo.erased)
    found, store = repo.read(rows), repo._store
    for name in set(TILED) & set(expected):
        for row, sample in zip(rows.tolist(), found[name], strict=True):
            same_bits(sample, expected[name][row])
            counts = [np.count_nonzero(np.nan_to_num(each)) for each in padded_tiles(sample, tile_of(repo, name))]
            assert stored_foreground(store, store.field(name), row).tolist() == counts
    assert repo.verify() == []


@pytest.mark.parametrize(
    ("shapes", "tile"),
    [
        ((256, 256, 256), (16, 16, 32)),
        ((4, 240, 240, 155), (1, 16, 16, 31)),
        ((256, 256, 256, 4), (16, 16, 32, 4)),
        ((256, 256, 256, 16), (8, 16, 16, 16)),
        ((64, 64, 64, 200), (1, 16, 16, 29)),
        ((13, 721, 1440), (1, 61, 120)),
        ((2048, 2048, 3), (64, 128, 3)),
        ((1 << 20,), (16384,)),
        ((1 << 20, 8), (2048, 8)),
        ((8, 1 << 20), (8, 2048)),
        ((1 << 20, 19), (256, 19)),
        ((64, 16_000_000), (1, 8189)),
        ((64, 4096, 4096), (1, 64, 128)),
        ([(200, 300, 257), (0, 0, 0), (310, 290, 250)], (16, 16, 32)),
        ([(17, 512, 512), (20, 512, 512)], (10, 16, 32)),
        ([(1, 1 << 20), (1 << 20, 1)], ()),
        ([(0, 0)], ()),
        ((512, 1023), ()),
        ((), ()),
    ],
)
def test_the_shape_of_tiles(shapes, tile):
    assert choose_tile(shapes, 4) == tile


@given(st.lists(st.sampled_from([1, 2, 3, 16, 17, 100, 1000, 40_000]), min_size=1, max_size=7))
def test_tiles_and_bands_stay_small_whatever_the_shape(shape):
    if not 2 << 20 <= math.prod(shape) <= 1 << 32:
        return
    tile = choose_tile(shape, 1)
    assert tile == choose_tile(shape, 8) and 1024 <= math.prod(tile) <= 32768
    assert len(next(bands.bands_of([shape], tile)).values) <= 16 << 20


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 4)), min_size=1, max_size=4), st.integers(1, 90))
def test_runs_of_any_length_give_the_same_tiles(axes, length):
    shape, tile = zip(*axes)
    rows = np.arange(1, 1 + 2 * math.prod(shape)).reshape(2, *shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "_STEP_VALUES", 10)
        cutter = bands.TileCutter(bands.bands_of([shape] * 2, tile, least=10), tile)
        runs = np.split(rows.reshape(-1), range(length, rows.size, length))
        found = [each.tolist() for run in runs for cut in cutter.add(run) for each in cut]
    assert found == [each.tolist() for row in rows for each in padded_tiles(row, tile)]


def changes(folder):
    """The repository after each of several changes."""
    yield write(volumes(0, 9), folder)
    for start, stop in [(9, 10), (10, 14), (14, 15), (15, 23)]:
        yield write(volumes(start, stop), folder, append=True)
    repo, other = zl.open(folder), volumes(31, 54)
    yield (repo := repo.add_fields({"more": other["scan"], "again": other["image"]}))
    yield repo.add_fields({name: other[name] for name in ("mask", "video")}, replace=True)


def test_the_data_ids_are_those_of_format_2(tmp_path, small_tiles):
    """These are what the release that wrote format 2 gives, without tiles."""
    ids = ["5a7e7faf", "acd01d9e", "aa9d2151", "7ab319d8", "d0f15105", "df5240ba", "fcf60ec8"]
    assert [repo.info()["id"][:8] for repo in changes(tmp_path / "repo")] == ids


def test_appends_and_added_fields(tmp_path, small_tiles):
    opened = []
    for repo in itertools.islice(changes(tmp_path / "repo"), 5):
        opened.append(zl.open(repo.path))
    for each in (opened[0], opened[2], opened[4]):  # those that were open while their last shards grew too
        check(each, volumes(0, len(each)))
    assert all(len(repo._store.specs(repo._store.field(name))[0].shards) > 1 for name in TILED)


def test_other_readers(tiled):
    given, other = volumes(0, 9), volumes(20, 29)
    tiled = tiled.add_fields({name: other[name] for name in ("mask", "video")}, replace=True)
    given |= {name: other[name] for name in ("mask", "video")}
    check(tiled, given)
    root = zarr.open_group(tiled.path, mode="r")
    assert root["image"].chunks == (1, 1, 3, 4, 7)
    same_bits(root["image"][3:7], given["image"][3:7])
    same_bits(xr.open_zarr(tiled.path, chunks=None)["mask"][7:].values, given["mask"][7:])
    for name in ("scan", "video"):
        tile = root[name].attrs["zarrloader"]["tile"]
        expected = np.stack([each for row in given[name] for each in padded_tiles(row, tile)])
        assert root[name]["values"].shape == expected.shape
        same_bits(root[name]["values"][-40:], expected[-40:])


@pytest.mark.frameworks
def test_tensorstore(tiled):
    import tensorstore

    tiled = tiled.add_fields({"mask": volumes(20, 29)["mask"]}, replace=True)
    for name in ("image", "mask"):
        array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tiled.path}/{name}/"}).result()
        same_bits(array.read().result(), everything(tiled, name))


def test_the_bytes_do_not_depend_on_memory_or_workers(tiled, tmp_path):
    assert digests(write(volumes(0, 9), tmp_path / "again", memory=1 << 20, workers=1)) == digests(tiled)


def test_an_append_leaves_a_field_without_tiles_so(tmp_path, monkeypatch):
    write(volumes(0, 3), tmp_path / "repo")
    use_small_tiles(monkeypatch.setattr)
    repo = write(volumes(3, 6), tmp_path / "repo", append=True)
    assert [tile_of(repo, name) for name in TILED] == [None] * 4


def test_only_new_fields_of_a_format_2_store_get_tiles(tmp_path, small_tiles):
    folder, rows = shutil.copytree(test_format_2.FIXTURE / "repo.zarr", tmp_path / "repo"), test_format_2.ROWS
    large = volume(0, (60, 70), "i2")
    zl.write(test_format_2.rows(rows, rows + 1) | {"grid": [large], "score": [0.0]}, folder, append=True)
    repo = zl.open(folder).add_fields({"scan": [large, large.T]}, rows=[3, rows])
    assert tile_of(repo, "grid") is None
    same_bits(repo.read([rows])["grid"][0], large)
    check(repo, {"scan": [{3: large, rows: large.T}.get(row, large[:0, :0]) for row in range(rows + 1)]})


def test_appended_rows_may_be_empty_or_far_smaller_than_a_tile(tiled):
    given = volumes(0, 12)
    given["scan"][9:] = [np.ones((*shape, 17), "i2") for shape in [(0, 10), (1, 1), (300, 1)]]
    for rows in (slice(9, 10), slice(10, 12)):
        repo = write({name: values[rows] for name, values in given.items()}, tiled.path, append=True)
    check(repo, given)


@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "c16", "M8[s]"])
def test_every_kind_of_value(tmp_path, small_tiles, dtype):
    rows = [(volume(row, (11, 13, 17 + row // 2), "i8") % 5).astype(dtype) for row in range(3)]
    repo = write({"image": np.stack(rows[:2]), "scan": rows[1:]}, tmp_path / "repo")
    check(repo, {"image": rows[:2], "scan": rows[1:]})
    same_bits(zarr.open_group(repo.path, mode="r")["image"][:], np.stack(rows[:2]))


def test_what_gets_no_tiles(tmp_path, small_tiles):
    data = {
        "recording": [np.ones((900 + row, 8), "f4") for row in range(2)],
        "blob": [bytes(5000), bytes(6000)],
        "sparse": np.eye(2, 9000, dtype="f4"),
        "text": ["a" * 5000, "b" * 6000],
    }
    repo = write(data, tmp_path / "repo")
    assert [tile_of(repo, name) for name in data] == [None] * 4


def test_a_ragged_field_gains_a_varying_axis(tiled):
    given, new = volumes(0, 10), volumes(9, 10)
    given["video"][9] = new["video"][0] = np.ones((6, 7, 30), "f4")
    repo = zl.write(new, tiled.path, append=True, dtype={"video": "ragged"})
    assert repo.fields["video"].shape == (None, None, None)
    check(repo, given)


def test_an_erase_leaves_what_it_would_without_tiles(tmp_path, monkeypatch):
    def erased(folder):
        repo = write(volumes(0, 9), folder, codec="none")
        repo = repo.add_fields({"video": volumes(0, 9)["video"][::-1]}, replace=True)
        for rows in ([2, 8], [0, 3]):
            repo = repo.erase(rows=rows)
        repo = write(volumes(9, 12), folder, append=True)
        return repo.add_fields({"more": volumes(0, 12)["scan"]})

    plain = erased(tmp_path / "plain")
    use_small_tiles(monkeypatch.setattr)
    repo = erased(tmp_path / "tiled")
    assert repo.info()["id"] == plain.info()["id"]
    check(repo, {name: rows for name, rows in volumes(0, 12).items() if name != "video"})
    first = repo._store.as_of(repo._store.catalogue.history[0].id)
    for store, name in [(first, "video"), *((repo._store, name) for name in (*TILED, "more"))]:
        field = store.field(name)
        for row in repo.erased.tolist():
            assert not np.nan_to_num(store.slice(field, row, row + 1).to_dense()).any()
            assert not stored_foreground(store, field, row).any()
    old, now = (each._store.catalogue.retired for each in (plain, repo))
    assert [spec.value_digests for spec in old] == [spec.value_digests for spec in now]


@pytest.mark.parametrize("name", TILED)
def test_a_damaged_tile_names_its_row(tiled, name):
    store = tiled._store
    spec = store.specs(store.field(name))[0]
    reader = store.arrays[spec.path]
    shard, chunk = divmod(int(reader.first_tiles[5]) + 2, spec.as_tiles.shard_rows)
    flip(shard_path(tiled, spec, shard), int(reader.reload(shard).offsets[chunk]) + 1)
    repo = zl.open(tiled.path)
    (problem,) = repo.verify()
    assert f"tile {chunk} fails its checksum, which affects row 5" in problem
    assert_loaders_name(repo, name, "affects row 5")


def test_verify_names_every_damaged_row_of_a_shard(tiled):
    reader = tiled._store.arrays["scan/values"]
    offsets = reader.reload(0).offsets
    for row, tile in [(1, 0), (1, 3), (3, 1)]:
        flip(shard_path(tiled, reader.spec, 0), int(offsets[reader.first_tiles[row] + tile]) + 1)
    assert [problem.partition("affects ")[2] for problem in tiled.verify()] == ["row 1.", "row 3."]


def assert_loaders_name(repo, name, rows):
    patch = (4, 5, 6, 7)[-len(repo.fields[name].shape) :]
    for options in ({}, {"patch": patch, "shuffle": False}, {"patch": zl.Patches(patch, per_row=300)}):
        with pytest.raises(zl.ZarrloaderError, match=rows):
            list(repo.loader(batch_size=32, fields=name, **options))


def shard_path(repo, spec, shard):
    return Path(repo.path, spec.key(shard))


@pytest.mark.parametrize("is_cut_short", [False, True])
@pytest.mark.parametrize(("path", "rows"), [("image", "row 1"), ("scan/values", "rows 5 to 8")])
def test_missing_tiles_name_their_rows(tiled, path, rows, is_cut_short):
    file = shard_path(tiled, tiled._store.catalogue.arrays[path], 1)
    file.write_bytes(file.read_bytes()[:100]) if is_cut_short else file.unlink()
    (problem,) = tiled.verify()
    assert f"which affects {rows}" in problem
    assert_loaders_name(zl.open(tiled.path), path.partition("/")[0], rows)


def test_tiles_in_a_bucket(small_tiles, gcs, tmp_path):
    write(volumes(0, 5), "gs://bucket/repo")
    check(write(volumes(5, 9), "gs://bucket/repo", append=True).erase(rows=[2]), volumes(0, 9))
    for cache_dir in (None, tmp_path, tmp_path):
        for batch in zl.open("gs://bucket/repo", cache_dir=cache_dir).loader(batch_size=3, ragged="list"):
            for place, row in enumerate(batch["number"]):
                for name in TILED:
                    same_bits(batch[name][place], volumes(row, row + 1)[name][0])

    store = zl.open("gs://bucket/repo")._store
    reader = store.arrays["scan/values"]
    shard, chunk = divmod(int(reader.first_tiles[5]) + 2, reader.spec.as_tiles.shard_rows)
    content = bytearray(store.storage.read(reader.spec.key(shard)))
    content[reader.reload(shard).offsets[chunk] + 1] ^= 1
    store.storage.write(reader.spec.key(shard), bytes(content))
    assert "affects row 5" in zl.open("gs://bucket/repo").verify()[0]
    assert_loaders_name(zl.open("gs://bucket/repo"), "scan", "affects row 5")


@pytest.mark.slow
def test_a_dask_cluster_writes_the_same_tiles(tmp_path, small_tiles):
    from distributed import LocalCluster

    for first in (0, 5):
        write_volumes(tmp_path / f"raw{first}", first, first + 5)
    with LocalCluster(n_workers=1, threads_per_worker=2, **ON_LOOPBACK) as cluster:
        for folder, scheduler in {"local": None, "dask": cluster.scheduler_address}.items():
            for raw in ("raw0", "raw5"):
                options = {"append": True, "sample_axis": "none", "scheduler": scheduler}
                repo = small_ingest(tmp_path / raw, tmp_path / folder, **options)
    assert digests(repo) == digests(zl.open(tmp_path / "local"))
    check(repo, volumes(0, 10))


@pytest.mark.frameworks
@pytest.mark.parametrize("door", ["to_torch", "to_tf", "to_jax"])
def test_every_framework_gets_whole_rows(tiled, door):
    (batch,) = getattr(tiled.loader(batch_size=9, shuffle=False), door)()
    for name in TILED:
        for found, row in zip(np.asarray(batch[name]), volumes(0, 9)[name], strict=True):
            same_bits(found, np.pad(row, [(0, size - own) for size, own in zip(found.shape, row.shape)]))


def test_a_damaged_count_is_noticed(tiled):
    spec = tiled._store.catalogue.arrays["mask"]
    flip(shard_path(tiled, spec, 0), -24 * spec.as_tiles.shard_chunks - 12)
    store = zl.open(tiled.path)._store
    assert len(tiled.verify()) == 1
    with pytest.raises(zl.ZarrloaderError, match="its index is damaged"):
        stored_foreground(store, store.field("mask"), 0)


def test_missing_values_are_no_foreground():
    assert tiles.is_foreground(np.array([0, -0.0, np.nan, -1, np.inf])).tolist() == [False] * 3 + [True] * 2
    assert tiles.is_foreground(np.array([0, "NaT", 5], "M8[s]")).tolist() == [False, False, True]
