"""``map`` with ``patch``, against stitching in plain NumPy."""

import signal
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl
from tests.results.map_processes import model, side_by_side
from tests.results.stitching_model import grid, stitched
from tests.support import flip, same_bits
from tests.support.volumes import DECATHLON, values_in, write_cases
from zarrloader.errors import SourceError, UsageError
from zarrloader.rows import Streamed, streamed
from zarrloader.storage import open_storage
from zarrloader.store import tiles
from zarrloader.writing import geometry

RNG = np.random.default_rng(0)
RAGGED = [RNG.standard_normal(shape).astype("f4") for shape in [(20, 22), (5, 30), (17, 9), (26, 24), (8, 6), (19, 21)]]
DENSE = RNG.standard_normal((6, 20, 22)).astype("f4")
PATCHES = zl.Patches((8, 6), overlap=0.5)
either_layout = pytest.mark.parametrize("rows", [RAGGED, DENSE], ids=["ragged", "dense"])


def written(path, rows=RAGGED):
    repo = zl.write({"x": rows, "part": list("abbaba")}, path)
    repo.split(holdout="part=b")
    return repo


def read(repo, name):
    return repo.read(slice(None), name)[name]


def centred(patch):
    """A function whose results differ where patches overlap, so that they have to be blended."""
    return patch - patch.flat[0]


def expected(row, function=centred, size=(8, 6), strides=(4, 3), axes=(0, 1), result_axes=None):
    sizes, origins = np.take(row.shape, axes), grid(np.take(row.shape, axes), size, strides)
    padding = dict(zip(axes, np.maximum(size - sizes, 0)))
    padded = np.pad(row, [(0, padding.get(axis, 0)) for axis in range(row.ndim)])
    boxes = (dict(zip(axes, map(slice, origin, origin + size))) for origin in origins)
    patches = [function(padded[*(box.get(axis, slice(None)) for axis in range(row.ndim))]) for box in boxes]
    return stitched(sizes, origins, patches, result_axes or axes)


def assert_stitched(repo, rows, function=centred, **how):
    for got, row in zip(read(repo, "y"), rows, strict=True):
        np.testing.assert_allclose(got, expected(row, function, **how), atol=1e-6, rtol=1e-6, strict=True)


class Model:
    """Counts its batches, and is interrupted after ``limit`` of them."""

    def __init__(self, function=centred, limit=None):
        self.function, self.limit, self.batches = function, limit, 0

    def __call__(self, batch):
        if self.batches == self.limit:
            raise KeyboardInterrupt
        self.batches += 1
        return {"y": np.stack([self.function(patch) for patch in batch["x"]])}

    def over(self, repo, split="all", patch=PATCHES, batch_size=4, **options):
        return repo.map(self, split, batch_size, patch=patch, **options)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_SAMPLE_BYTES", 100)
    monkeypatch.setattr(geometry, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(geometry, "_FEW_ROWS", 1)
    monkeypatch.setattr(streamed, "MOST_HELD_BYTES", 400)
    monkeypatch.setattr(streamed, "_HELD_BYTES_PER_RUN_VALUE", 2)


@pytest.mark.parametrize("seed", range(24))
def test_random_rows_are_stitched_as_in_plain_numpy(seed, tmp_path, request):
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        request.getfixturevalue("as_if_large")
    count, dtype = rng.integers(1, 4), rng.choice(["f4", "f8", "i2", "u1"])
    shape = rng.integers(2, 4, count + rng.integers(2))
    axes = tuple(np.sort(rng.permutation(len(shape))[:count]).tolist())
    size, overlap, rows = rng.integers(4, 7, count), rng.choice([0, 0.3, 0.5]), []
    for number in range(4):
        if seed % 2 or not number:
            shape[list(axes)] = rng.integers(2, 5 + 18 // count, count)
        rows.append((rng.random(shape) * 100).astype(dtype))
    is_first = bool(rng.integers(2))

    def scores(patch):
        return np.stack([centred(patch) + step for step in range(7)], 0 if is_first else -1)

    repo = zl.write({"x": rows}, tmp_path / "repo").map(
        lambda batch: Model(scores)(batch) | {"same": batch["x"], "flag": batch["x"] > 50},
        batch_size=int(rng.integers(1, 9)),
        patch=zl.Patches(dict(zip(axes, size.tolist())), overlap=overlap),
    )
    for row, same, flag in zip(rows, read(repo, "same"), read(repo, "flag"), strict=True):
        same_bits(same, row)
        same_bits(flag, row > 50)
    strides, result_axes = size - np.rint(size * overlap).astype(int), tuple(axis + is_first for axis in axes)
    assert_stitched(repo, rows, scores, size=size, strides=strides, axes=axes, result_axes=result_axes)
    assert repo.verify() == []


def test_classes_are_never_averaged(tmp_path):
    repo = Model(lambda patch: np.full(patch.shape, 10 * (patch[0, 0] > 0), "u1")).over(written(tmp_path / "repo"))
    assert np.unique(np.concatenate(read(repo, "y"), axis=None)).tolist() == [0, 10]


def test_axes_keep_their_names_and_coordinates(tmp_path):
    coordinates = {"time": np.arange(6).astype("M8[D]"), "lat": np.arange(20.0), "lon": np.arange(22.0) * 2}
    repo = zl.write(xr.Dataset({"x": (list(coordinates), DENSE)}, coordinates), tmp_path / "repo")

    def function(batch):
        x, both = batch["x"], np.stack([batch["x"], -batch["x"]], 1)
        labelled = xr.DataArray(both, {"sign": [1, -1], "lat": np.arange(8)}, ("sample", "sign", "lat", "lon"))
        turned = (("lon", "lat"), x.transpose(0, 2, 1))
        return batch | {"same": x + 0, "first": both, "last": np.moveaxis(both, 1, -1), "own": labelled, "t": turned}

    data = repo.map(function, patch=zl.Patches({"lat": 8, "lon": 8}, overlap=0.25), return_rows=True).to_xarray()
    for got in (data["same"], data["first"][:, 0], data["last"][..., 0], data["own"].sel(sign=1, drop=True)):
        xr.testing.assert_equal(got, data["x"])
    xr.testing.assert_equal(data["t"], data["x"].transpose(..., "lon", "lat"))


def test_a_result_needs_no_axis_of_channels(tmp_path):
    rows = [np.stack([row, -row]) for row in RAGGED]
    repo = zl.write({"x": rows}, tmp_path / "repo").map(lambda batch: {"y": batch["x"][:, 0]}, patch=(2, 8, 6))
    for got, row in zip(read(repo, "y"), RAGGED, strict=True):
        same_bits(got, row)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x[:, 1:-1, 1:-1], "'y' is 4 x 4 for a patch of 6 x 6.*Pad or resize"),
        (lambda x: np.stack([x] * 6, 1), "'y' is 6 x 6 x 6.*Name them"),
        (lambda x: ["organ"] * len(x), "'y' is text"),
        (lambda x: [np.zeros(1 + number) for number in range(len(x))], "'y' is text, sparse or of varying size"),
        (lambda x: [np.zeros(len(x))] * len(x), "'y' has changed its shape"),
    ],
)
def test_results_that_cannot_be_placed_are_refused_by_their_key(tmp_path, result, message):
    repo = written(tmp_path / "repo")
    with pytest.raises(SourceError, match=message):
        repo.map(lambda batch: {"y": result(batch["x"])}, batch_size=50, patch=(6, 6))
    assert "y" not in zl.open(repo.path).fields


def test_limit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="limit counts patches"):
        Model().over(written(tmp_path / "repo"), limit=3)


def test_other_results_become_an_entry_for_each_patch(tmp_path):
    def function(batch):
        return {"corner": batch["x"][:, 0, 0], "origin": batch["_origin"].copy()}

    repo = written(tmp_path / "repo").map(function, patch=PATCHES, return_rows=True)
    for row, corners, origins in zip(RAGGED, read(repo, "corner"), read(repo, "origin"), strict=True):
        same_bits(origins, grid(row.shape, (8, 6), (4, 3)))
        same_bits(corners, row[*origins.T])
    assert repo.fields["origin"].axes == ("patch", None)


def test_entries_that_outgrow_their_row_do_not_change_what_a_patch_means(tmp_path):
    repo = Model(lambda patch: np.resize(patch, 200)).over(written(tmp_path / "repo"))
    assert next(iter(repo.loader(batch_size=2, patch=PATCHES)))["x"].shape == (2, 8, 6)


def test_listed_patches_give_each_row_its_entries_in_the_order_of_the_table(tmp_path):
    table = pd.DataFrame({"_row": [3, 0, 3, 5], "axis0": [9, 1, 2, 0], "axis1": 1, "event": range(4)})
    repo = written(tmp_path / "repo")

    def mapped(table):
        patches = zl.Patches((3, 2), at=table)
        return repo.map(lambda batch: {"line": batch["event"], "y": batch["x"]}, batch_size=1, patch=patches)

    assert [each.tolist() for each in read(mapped(table), "line")] == [[1], [], [], [0, 2], [], [3]]
    same_bits(read(mapped(table), "y")[3], np.stack([RAGGED[3][9:12, 1:3], RAGGED[3][2:5, 1:3]]))
    with pytest.raises(UsageError, match=r"row 3.*replace=True"):
        mapped(table.drop(2))


def test_the_default_batch_has_few_large_patches(tmp_path):
    repo, sizes = zl.write({"x": np.ones((3, 4, 4, 4), "u1")}, tmp_path / "repo"), []
    repo.map(lambda batch: sizes.append(len(batch["x"])) or {"y": batch["x"]}, patch=(96, 96, 96))
    assert sizes == [2, 1]


@either_layout
@pytest.mark.parametrize("function", [centred, lambda patch: (centred(patch) * 9).astype("i2")], ids=["floats", "ints"])
def test_one_split_after_another_fills_a_field(tmp_path, rows, function):
    repo = Model(function).over(written(tmp_path / "repo", rows), "test")
    assert [bool(np.isfinite(row).any()) for row in read(repo, "y")] == [False, True, True, False, True, False]
    repo = Model(function).over(repo, batch_size=7)
    assert_stitched(repo, rows, function)


@either_layout
def test_a_repeated_call_returns_and_another_needs_replace(tmp_path, rows):
    repo = (first := Model()).over(written(tmp_path / "repo", rows), batch_size=1)
    version, noisy = repo.manifest().version, Model(lambda patch: centred(patch) * np.float32(1 + 2**-22))
    assert noisy.over(repo, batch_size=1).manifest().version == version
    assert noisy.batches < first.batches / 5
    assert noisy.over(repo, replace=True).manifest().version == version
    for other, patch in ((np.negative, PATCHES), (centred, (8, 6)), (lambda x: np.stack([x, x]), PATCHES)):
        with pytest.raises(UsageError, match=r"'y' already.*replace=True"):
            Model(other).over(repo, patch=patch)
    assert_stitched(Model(np.negative).over(repo, replace=True), rows, np.negative)


def test_an_append_costs_only_its_own_rows(tmp_path):
    repo = (first := Model()).over(zl.write({"x": RAGGED[:5]}, tmp_path / "repo"), batch_size=1)
    repo = (second := Model()).over(zl.write({"x": RAGGED[5:]}, repo.path, append=True), batch_size=1)
    assert_stitched(repo, RAGGED)
    assert second.batches < first.batches / 2


@pytest.mark.parametrize("rows", [[RAGGED[0], RAGGED[3]] * 3, DENSE], ids=["ragged", "dense"])
def test_large_rows_are_never_held(tmp_path, rows, as_if_large, monkeypatch):
    repo, made, make = written(tmp_path / "repo", rows), [], Streamed.of_boxes
    with monkeypatch.context() as patch:
        patch.setattr(Streamed, "of_boxes", lambda *given: made.append(given) or make(*given))
        patch.setattr(Streamed, "to_dense", lambda *_: pytest.fail("A streamed row was held."))
        repo = Model().over(Model().over(repo, "test"))
        noisy = Model(lambda patch: centred(patch) * np.float32(1 + 2**-22)).over(repo, replace=True)
    assert len(made) >= len(rows)
    assert noisy.manifest().version == repo.manifest().version
    assert_stitched(repo, rows)


def test_a_damaged_part_of_a_large_row_is_computed_again(tmp_path, as_if_large):
    repo = written(tmp_path / "repo", DENSE)
    with pytest.raises(KeyboardInterrupt):
        Model(limit=30).over(repo)
    parts = sorted(Path(repo.path).glob("_staging/results/*/*.part"), key=lambda path: int(path.name.split("-")[0]))
    flip(parts[2], parts[2].stat().st_size // 2)
    assert_stitched(Model().over(repo), DENSE)


@pytest.mark.parametrize("place", ["local", "gcs"], indirect=True)
def test_an_interrupted_call_resumes_within_a_large_row(place, as_if_large):
    repo = zl.write({"x": RAGGED[3][None]}, place)
    with pytest.raises(KeyboardInterrupt):
        Model(limit=34).over(repo, batch_size=1)
    with pytest.raises(UsageError, match="interrupted map"):
        Model(np.negative).over(repo)
    assert_stitched((resumed := Model()).over(repo, batch_size=1), RAGGED[3:4])
    assert resumed.batches < 20  # of 42
    assert not open_storage(place).list("_staging")


def test_three_killed_ranks_resume_and_commit_one_version(tmp_path):
    repo = zl.write({"x": RAGGED * 2}, tmp_path / "repo")
    calls = [{"ranks": [rank, 3], "together": 3, "patch": [2, 2]} for rank in range(3)]
    killed, resumed = side_by_side(repo.path, tmp_path, [call | {"dies_at": 12} for call in calls], calls)
    assert [outcome["code"] for outcome in killed] == [-signal.SIGKILL] * 3
    assert [outcome["version"] for outcome in resumed] == [2] * 3
    batches = 2 * sum(len(grid(row.shape, (2, 2), (2, 2))) for row in RAGGED) / 20
    assert sum(len(outcome["batches"]) for outcome in resumed) < batches
    for got, row in zip(read(zl.open(repo.path), "y"), RAGGED * 2, strict=True):
        same_bits(got, model(row))


def test_results_export_to_nifti_on_the_grids_of_their_sources(tmp_path):
    task = write_cases(tmp_path / "task", DECATHLON, range(2))

    def function(batch):
        image = batch["image"]
        return {"classes": (image % 3).astype("u1"), "scores": np.stack([image / 2, -image], 1)}

    repo = zl.ingest(task, tmp_path / "repo").map(function, "test", patch=zl.Patches((3, 3, 3), overlap=0.4))
    assert repo.fields["scores"].axes == (None, "x", "y", "z")
    for name in ("classes", "scores"):
        repo.export(f"{tmp_path}/{name}/{{id}}.nii.gz", fields=[name])
    assert len(list((tmp_path / "classes").iterdir())) == len(sources := list(task.glob("imagesTs/*"))) > 0
    for source in sources:
        image = values_in(source)
        same_bits(values_in(tmp_path / "classes" / source.name), (image % 3).astype("u1"))
        same_bits(values_in(tmp_path / "scores" / source.name), np.stack([image / 2, -image], -1))
        same_bits(nibabel.load(tmp_path / "scores" / source.name).affine, nibabel.load(source).affine)
