"""Patches with other kinds of field, other options and bad input. test_patches_against_model.py has the values."""

import io
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import zarrloader as zl
from tests.support import same_bits
from tests.support.tiles import use_small_tiles
from zarrloader.order.shuffle_score import mixing_score

RNG = np.random.default_rng(0)
SHAPES = [(20 + row, 24, 30 - row) for row in range(6)]
IMAGES = [RNG.integers(1, 999, shape).astype("int16") for shape in SHAPES]
MASKS = [np.pad(np.ones((2, 2, 2), "uint8"), [(8, size - 10) for size in shape]) for shape in SHAPES]
SIGNALS = [RNG.standard_normal((500 + 100 * row, 3), "float32") for row in range(4)]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    data = {"image": IMAGES, "mask": MASKS, "affine": np.ones((6, 4, 4)), "label": ["a"] * 5 + ["b"]}
    return zl.write(data | {"thumbnail": np.ones((6, 5, 5, 5))}, tmp_path_factory.mktemp("scans") / "repo")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    data = {
        "signal": SIGNALS,
        "subject": [7, 8, 9, 10],
        "site": ["x", "x", "y", "y"],
        "sample_rate": [100.0, 50, 50, 50],
    }
    repo = zl.write(data, tmp_path_factory.mktemp("recordings") / "repo")
    repo.split({"train": 0.5, "test": 0.5}, ordered=True)
    return repo


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    grid = {
        "time": pd.date_range("2020", periods=5),
        "level": [500, 850],
        "lat": np.arange(12.0),
        "lon": np.arange(12.0),
    }
    variables = {
        "z": (list(grid), RNG.standard_normal((5, 2, 12, 12), "float32")),
        "turned": (("time", "lon", "lat"), RNG.standard_normal((5, 12, 12))),
        "zonal": (("time", "level", "lat"), RNG.standard_normal((5, 2, 12))),
        "orography": (("lat", "lon"), RNG.standard_normal((12, 12))),
    }
    data = xr.Dataset(variables, grid)
    return data, zl.write(data, tmp_path_factory.mktemp("weather") / "repo")


def epoch_of(loader):
    batches = list(loader)
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def test_fields_of_other_sizes_come_whole(scans):
    batch = next(iter(scans.loader("all", 4, patch=(8, 8, 8))))
    shapes = {"image": (8, 8, 8), "mask": (8, 8, 8), "affine": (4, 4), "label": (), "thumbnail": (5, 5, 5)}
    assert {key: values.shape[1:] for key, values in batch.items()} == shapes


def test_the_share_on_the_foreground_is_as_asked(scans):
    patch = zl.Patches((8, 8, 8), per_row=200, prefer={"mask": 0.33})
    masks = epoch_of(scans.loader("all", patch=patch, fields=["image", "mask"]))["mask"]
    assert masks[:, 4, 4, 4].mean() == pytest.approx(0.33, abs=0.04)


def test_origins_depend_on_seed_and_epoch_and_not_on_the_fields(scans):
    def origins(epoch=0, **options):
        loader = scans.loader("all", patch=zl.Patches((8, 8, 8), prefer={"mask": 0.5}), return_rows=True, **options)
        loader.set_epoch(epoch)
        return epoch_of(pickle.loads(pickle.dumps(loader)))["_origin"].tolist()

    assert origins() == origins(fields=["image"]) == origins(fields=["mask"], threads=1)
    assert origins(1) != origins() != origins(seed=1)


def test_random_origins_reach_every_place_equally_often(scans):
    batch = epoch_of(scans.loader("all", patch=zl.Patches((18, 21, 20), per_row=500), fields="mask", return_rows=True))
    assert np.bincount(batch["_origin"][:, 1]) == pytest.approx([750] * 4, rel=0.15)


@pytest.mark.parametrize(("shape", "batch_size"), [((32, 32, 32), 4), ((8, 8, 8), 64), ((2, 2, 2), 256)])
def test_rows_mix_as_in_a_true_shuffle(tmp_path, shape, batch_size):
    repo = zl.write({"x": np.zeros((300, 2, 2, 2), "uint8")}, tmp_path / "repo")
    rows = np.concatenate(list(repo.loader("all", patch=zl.Patches(shape, per_row=300)).sampler))
    assert mixing_score([rows], np.bincount(rows), batch_size) <= 1.1


def test_balance_weights_where_and_limit_count_patches(scans):
    def rows(**options):
        return Counter(np.concatenate(list(scans.loader("all", patch=zl.Patches((8, 8, 8), 10), **options).sampler)))

    assert rows(balance="label")[5] == 30
    assert rows(weights=np.array([0, 0, 0, 0, 1, 2])) == {4: 20, 5: 40}
    assert rows(where="label=b") == {5: 10}
    assert rows(limit=12) == dict.fromkeys(range(6), 2)


def test_a_row_that_is_drawn_again_gives_other_patches(scans):
    options = {"weights": np.arange(6) == 0, "fields": "mask", "return_rows": True}
    origins = epoch_of(scans.loader("all", patch=zl.Patches((8, 8, 8), 2), **options))["_origin"]
    assert len(np.unique(origins, axis=0)) > 10


def test_named_axes_are_cut_alike_in_any_order_and_in_static_variables(weather):
    data, repo = weather
    fields = ["z", "turned", "zonal", "orography", "lat"]
    options = {"fields": fields, "features": {"z": {"level": 850}}, "dtype": {"orography": "float32"}}
    batch = epoch_of(repo.loader("all", patch={"lon": 5, "lat": 4}, return_rows=True, **options))
    for number, (row, (lat, lon)) in enumerate(zip(batch["_row"], batch["_origin"])):
        part = data.isel(time=row, lat=slice(lat, lat + 4), lon=slice(lon, lon + 5))
        same_bits(batch["z"][number], part.z.sel(level=850).values)
        same_bits(batch["turned"][number], part.turned.values)
        same_bits(batch["orography"][number], part.orography.values.astype("float32"))
        same_bits(batch["zonal"][number], part.zonal.values)
        same_bits(batch["lat"][number], part.lat.values)


def test_statistics_must_be_pooled_over_the_axes_of_the_patch(weather):
    data, repo = weather
    options = {"fields": "z", "patch": {"lat": 4, "lon": 4}, "shuffle": False}
    found = epoch_of(repo.loader("all", transform=repo.stats("z", keep="level").standardise, **options))["z"]
    expected = (data.z - data.z.mean(["time", "lat", "lon"])) / data.z.std(["time", "lat", "lon"])
    np.testing.assert_allclose(found[1], expected[0, :, :4, 4:8], atol=1e-5)
    with pytest.raises(zl.ZarrloaderError, match="patches begin anywhere"):
        repo.loader("all", transform=repo.stats("z").standardise, **options)
    with pytest.raises(zl.ZarrloaderError, match="patches begin anywhere"):
        repo.stats("z").standardise(next(iter(repo.loader("all", **options))))


def test_encoded_pictures_and_their_masks_are_cut_alike(tmp_path):
    pictures = [RNG.integers(0, 255, (30 + row, 40, 3), "uint8") for row in range(3)]
    for folder, arrays in {"image": pictures, "mask": [picture[..., 0] // 128 for picture in pictures]}.items():
        (tmp_path / "raw" / folder).mkdir(parents=True)
        for row, values in enumerate(arrays):
            Image.fromarray(values).save(tmp_path / "raw" / folder / f"{row}.png")
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo")
    batch = epoch_of(repo.loader(patch=zl.Patches((16, 16), prefer={"mask": 1}), return_rows=True))
    for image, mask, row, (y, x) in zip(batch["image"], batch["mask"], batch["_row"], batch["_origin"]):
        same_bits(image, pictures[row][y : y + 16, x : x + 16])
        same_bits(mask, image[..., 0] // 128)
    assert batch["mask"][:, 8, 8].all()


def test_sounds_are_cut_along_time(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    (tmp_path / "raw").mkdir()
    for row, signal in enumerate(SIGNALS):
        soundfile.write(tmp_path / "raw" / f"{row}.wav", signal[:, :2], 8000, "FLOAT")
    events = pd.DataFrame({"_row": [2], "time": pd.to_timedelta(["10ms"])})
    (batch,) = zl.ingest(tmp_path / "raw", tmp_path / "repo").loader(patch=zl.Patches({"time": 50}, at=events))
    same_bits(batch["audio"][0], SIGNALS[2][80:130, :2])


def test_a_dataset_has_the_grid(scans):
    dataset = scans.dataset("all", patch=(16, 24, 16), return_rows=True)
    assert (len(dataset), dataset[1]["_origin"].tolist()) == (24, [0, 0, 14])
    same_bits(dataset[1]["image"], IMAGES[0][:16, :, 14:])


def test_patches_mix_with_whole_rows_of_their_shape(scans, tmp_path):
    whole = zl.write({"image": np.full((50, 8, 8, 8), -1, "int16")}, tmp_path / "repo").loader(return_rows=True)
    batch = epoch_of(zl.mix({"whole": whole, "cut": scans.loader("all", patch=(8, 8, 8), fields="image")}))
    for image, source, row, origin in zip(batch["image"], batch["_source"], batch["_row"], batch["_origin"]):
        expected = IMAGES[row][*map(slice, origin, origin + 8)] if source else np.full((8, 8, 8), -1, "int16")
        same_bits(image, expected)
    assert not batch["_origin"][batch["_source"] == 0].any()


def test_a_state_is_refused_for_other_patches(scans):
    state = scans.loader("all", patch=(8, 8, 8)).state_dict()
    for other in (None, (8, 8, 9), zl.Patches((8, 8, 8), 3), zl.Patches((8, 8, 8), prefer={"mask": 0.1})):
        with pytest.raises(zl.ZarrloaderError, match=r"saved with patch=Patches\(\(8, 8, 8\)\)"):
            scans.loader("all", patch=other).load_state_dict(state)


def test_a_state_goes_on_after_an_append(tmp_path):
    before = zl.write({"image": IMAGES[:4]}, tmp_path / "repo").loader(None, 16, patch=(8, 8, 8), return_rows=True)
    next(batches := iter(before))
    after = zl.write({"image": IMAGES[4:]}, tmp_path / "repo", append=True)
    resumed = after.loader(None, 16, patch=(8, 8, 8), return_rows=True)
    resumed.load_state_dict(before.state_dict())
    np.testing.assert_equal(epoch_of(resumed), epoch_of(batches))


EVENTS = """subject,time,label,score
8,1.0,left,1
7,0.5,rest,2
9,2.0,right,3
7,4.9,rest,
"""


def events(**changes):
    table = pd.read_csv(io.StringIO(EVENTS))
    return table.assign(time=pd.to_timedelta(table.time, unit="s")).rename(columns={"time": "axis0"}).assign(**changes)


def test_listed_patches_go_by_each_rows_rate_and_bring_their_columns(recordings):
    loader = recordings.loader("train", patch=zl.Patches((20,), at=events()), shuffle=False, return_rows=True)
    (batch,) = loader
    assert (batch["_row"].tolist(), batch["_origin"].tolist()) == ([1, 0, 0], [[50], [50], [490]])
    same_bits(
        batch["signal"], np.stack([SIGNALS[1][50:70], SIGNALS[0][50:70], np.pad(SIGNALS[0][490:], [(0, 10), (0, 0)])])
    )
    np.testing.assert_equal(batch["score"], [1, 2, np.nan])
    assert (loader.categories("label"), batch["label"].tolist()) == (["left", "rest", "right"], [0, 1, 1])
    (batch,) = recordings.loader("test", patch=zl.Patches((20,), at=events()), fields=["signal", "label"])
    assert batch["label"].tolist() == [2]


def test_a_listed_column_takes_balance_categories_and_dtype(recordings):
    patch = zl.Patches((20,), at=pd.concat([events()] * 4).astype({"subject": str}).set_index("subject"))
    options = {"balance": "label", "categories": {"label": ["rest", "left"]}, "dtype": {"label": "uint8"}}
    batch = epoch_of(recordings.loader("train", patch=patch, **options))
    assert (Counter(batch["label"]), batch["label"].dtype) == ({0: 6, 1: 6}, np.uint8)
    assert (batch["subject"] == 7 + batch["label"]).all()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (events(axis0=[0, 500, 0, 0]), "index 1 has the origin axis0=500, which lies outside row 0: that has 500"),
        (events(axis0=[0, -1, 0, 0]), "outside row 0"),
        (events(axis0=pd.to_timedelta([None, "1s", "1s", "1s"])), "index 0 has no value in axis0"),
        (events(axis0=[1.0, 2.0, 3.0, 4.0]), "pd.to_timedelta"),
        (events(subject=["S8", 7, 9, 7]), "subject=S8, which no row has"),
        (events(site="x"), "subject=9 and site=x, which no row has"),
        (events(site="x").drop(columns="subject"), "as the rows 0, 1 both do"),
        (events(_row=[0, 1, 2, 4]), "_row=4, and the rows are 0 to 3"),
        (events().drop(columns="subject"), "does not say which row"),
        (events().drop(columns="axis0"), "no column 'axis0'"),
        (events(tags=[[1]] * 4), "'tags' of at is neither"),
        (events(subject=9), "'train' has no patch"),
    ],
)
def test_a_wrong_table_is_refused_by_name(recordings, table, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        recordings.loader("train", patch=zl.Patches((20,), at=table))


@pytest.mark.parametrize(
    ("patch", "options", "message"),
    [
        ({"shape": (8, 8, 8, 8)}, {}, "more axes than image has"),
        ({"shape": (8, 0, 8)}, {}, "along axis 1 must be a whole number of at least 1, not 0"),
        ({"shape": 8}, {}, "a size for each leading axis"),
        ({"shape": {"depth": 8}}, {}, "image has no axis 'depth'"),
        ({"shape": {0: 8, -3: 8}}, {}, "twice"),
        ({"shape": (8, 8)}, {}, "from 25 to 30 entries along axis 2"),
        ({"shape": (9999, 9999, 9999)}, {}, "values at most"),
        ({"shape": (8, 8, 8), "prefer": {"thumbnail": 0.5}}, {}, "prefer names thumbnail, which has another shape"),
        ({"shape": (8, 8, 8), "prefer": {"label": 0.5}}, {"shuffle": False}, "prefer names label"),
        ({"shape": (8, 8, 8), "prefer": {"maks": 0.5}}, {}, "Did you mean 'mask'"),
        ({"shape": (8, 8, 8), "prefer": {"mask": 33}}, {}, "a share from 0 to 1"),
        ({"shape": (8, 8, 8), "prefer": {"mask": 0.6, "image": 0.6}}, {}, "add up to 1.2"),
        ({"shape": (8, 8, 8), "overlap": 1}, {}, "less than 1"),
        ({"shape": (8, 8, 8), "per_row": 2**40}, {}, "an epoch may have"),
        ({"shape": (8, 8, 8), "per_row": 2, "at": pd.DataFrame()}, {}, "per_row has no meaning"),
        ({"shape": (8, 8, 8)}, {"fields": "label"}, "needs a field of arrays"),
        ({"shape": (8, 8, 8)}, {"sequence": 2}, "different kinds of sample.*cut them in a sample_transform"),
        ({"shape": (8, 8, 8)}, {"stride": 2}, "need sequence or offsets"),
        ({"shape": (8, 8, 8)}, {"features": {"image": {1: [0, 1]}}}, "patch cuts along it too"),
    ],
)
def test_a_wrong_patch_is_refused_by_name(scans, patch, options, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        scans.loader("all", patch=zl.Patches(**patch), **options)


def test_a_mask_that_differs_in_one_row_is_refused_and_a_missing_one_is_zeros(tmp_path):
    repo = zl.write({"image": IMAGES, "mask": [*MASKS[:4], None, MASKS[0]], "n": np.arange(6)}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="In row 5, mask is 20 x 24 x 30 and image is 25 x 24 x 25"):
        repo.loader(patch=(8, 8, 8))
    masks = epoch_of(repo.loader(patch=zl.Patches((8, 8, 8), prefer={"mask": 1}), where="n=4"))["mask"]
    assert masks.shape[1:] == (8, 8, 8) and not masks.any()


def test_masks_off_their_grid_are_refused_even_if_most_are(tmp_path):
    repo = zl.write({"image": IMAGES, "mask": [MASKS[0], *(mask[1:] for mask in MASKS[1:])]}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="In row 1, mask is 20 x 24 x 29 and image is 21 x 24 x 29"):
        repo.loader(patch=(8, 8, 8))


def test_a_tuple_that_would_pad_the_channels_asks_which_axes_are_meant(tmp_path):
    repo = zl.write({"image": RNG.random((2, 3, 20, 24))}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="from 3 to 16. To cut the last axes, give {1: 16, 2: 16}"):
        repo.loader(patch=(16, 16))
    assert epoch_of(repo.loader(patch={0: 16, 1: 16}))["image"].shape[1:] == (16, 16, 24)


def test_prefer_needs_every_axis_of_the_patch(weather):
    with pytest.raises(zl.ZarrloaderError, match="prefer names zonal, which has another shape"):
        weather[1].loader(patch=zl.Patches({"lat": 4, "lon": 4}, prefer={"zonal": 0.5}))


def test_larger_results_leave_the_axes_of_a_patch_as_they_were(tmp_path):
    repo = zl.write({"image": IMAGES}, tmp_path / "repo")
    repo = repo.add_fields({"scores": [np.stack([image, -image]) for image in IMAGES]}, rows=slice(None))
    batch = epoch_of(repo.loader(patch=(8, 8, 8)))
    same_bits(batch["scores"][:, 0], batch["image"])


def _epoch(repo, **options):
    patches = zl.Patches((6, 7, 8), prefer={"mask": 0.5})
    batches = list(repo.loader("all", 16, patch=patches, fields=["image", "mask"], return_rows=True, **options))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def test_a_bucket_and_its_cache_give_the_patches_of_the_disk(tmp_path, gcs, monkeypatch):
    use_small_tiles(monkeypatch.setattr)
    data = {"image": IMAGES, "mask": MASKS}
    expected = _epoch(zl.write(data, tmp_path / "repo"))
    zl.write(data, "gs://bucket/repo")
    for cache_dir in (None, tmp_path / "cache", tmp_path / "cache"):
        for key, values in _epoch(zl.open("gs://bucket/repo", cache_dir=cache_dir)).items():
            same_bits(values, expected[key])


def test_worker_processes_transform_patches_as_threads_do(scans):
    def flip(sample, rng):
        return sample | {"image": np.flip(sample["image"], rng.integers(3))}

    same_bits(*(_epoch(scans, sample_transform=flip, processes=count)["image"] for count in (0, 2)))


def test_where_on_a_column_of_the_table_says_to_filter_the_table(tmp_path):
    repo = zl.write({"signal": np.ones((2, 20))}, tmp_path / "repo")
    events = pd.DataFrame({"_row": [0, 1], "axis0": [0, 5], "label": ["left", "right"]})
    with pytest.raises(zl.ZarrloaderError, match="label is a column of the table in at=. Filter that table"):
        repo.loader(patch=zl.Patches((4,), at=events), where="label=left")
