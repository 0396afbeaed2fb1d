"""What was written in format 3 must open to the same values, splits and order for good.

``fixtures/format-3`` is never written again. It was written with tiny tiles, chunks and shards. Each repository got the
first ``FIRST_ROWS`` of its rows, a split, and the others in an append. Then ``weather`` got ``t2m`` replaced, and
``scans`` had row 4 erased and ``size`` added. ``expected.json`` has what was read from them then.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl
from tests.order import documented
from tests.store.documented import Reader
from tests.support import PROJECT, same_bits, small_write
from tests.test_format_1 import describe, digest
from tests.writing.test_axes import assert_both_show

FIXTURE = PROJECT / "tests/fixtures/format-3"
FIRST_ROWS, ROWS = {"weather": 21, "scans": 7, "cells": 500}, {"weather": 30, "scans": 10, "cells": 600}
ERASED = 4


def steps(row, shape, dtype):
    return (np.indices(shape).sum(axis=0) // 3 + row).astype(dtype)


def weather(start, stop):
    rows = range(start, stop)
    variables = {
        "z": (("time", "level", "lat", "lon"), np.stack([steps(n, (2, 9, 21), "f4") for n in rows]), {"units": "m"}),
        "t2m": (("time", "lat", "lon"), np.stack([steps(-n, (9, 21), "f8") for n in rows]), {"units": "K"}),
        "orography": (("lat", "lon"), steps(0, (9, 21), "i2"), {"valid_max": 9000}),
    }
    coordinates = {
        "time": np.datetime64("2019-12-26", "ns") + np.array(rows) * np.timedelta64(6, "h"),
        "level": [500, 850],
        "lat": ("lat", np.arange(9) * 2.5, {"units": "degrees_north"}),
        "lon": np.arange(21) * 10.0,
        "height": 2.0,
    }
    return xr.Dataset(variables, coordinates, {"title": "weather"})


def mask(row, shape):
    """Rows have no foreground, some in a corner, or some all over."""
    values = np.zeros(shape, "u1")
    values[:1, :2, -1:] = row % 3 > 0
    values[2::3, 1::4, 3::5] = row % 3 == 2
    return values


def scans(start, stop):
    """Row 6 has no image. ``spots`` is too small for tiles, and lies along the first two axes of ``image``."""
    shapes = {row: (0 if row == 6 else 7 + row % 4, 10 + row % 3, 17) for row in range(start, stop)}
    return {
        "image": [steps(row, shape, "i2") for row, shape in shapes.items()],
        "mask": [mask(row, shape) for row, shape in shapes.items()],
        "video": [steps(row, (3 + row % 3, 6, 15), "f4") for row in shapes],
        "spots": [(steps(0, shape[:2], "u1") == 3).astype("u1") for shape in shapes.values()],
    }


def cells(start, stop):
    n = np.arange(start, stop)
    scattered = (n[:, None] * 300 + np.arange(300)) ** 2 % 10007
    return {
        "wide": np.repeat(n[:, None] % 7 + 1, 512, axis=1),
        "counts": (scattered % 29 == 0) * (scattered % 13 + 1),
        "x": scattered[:, :8].astype("f4") / 7,
        "tokens": [np.arange(row % 23, dtype="u2") for row in n],
        "kind": np.array(["a", "b", "ç"])[n % 3],
        "name": np.array([f"cell {row}" for row in n]),
    }


GIVEN = {"weather": weather, "scans": scans, "cells": cells}
PREFER = zl.Patches((4, 5, 6), prefer={"mask": 0.6}, overlap=0.5)
LISTED = pd.DataFrame({"_row": [9, 0, 2, 9, 5, 3] * 3, "axis0": [0, 1, 2] * 6, "axis1": np.arange(18) // 2})
VOLUMES = {"fields": ["image", "mask"]}
LOADERS = {
    "offsets": ("weather", {"offsets": {"past": ("z", ["-6h", "0h"]), "target": ("t2m", ["12h"])}}),
    "regions": ("weather", {"fields": ["z", "orography"], "patch": zl.Patches({"lat": 4, "lon": 8}, per_row=3)}),
    "prefer": ("scans", VOLUMES | {"patch": PREFER}),
    "grid": ("scans", VOLUMES | {"patch": PREFER, "shuffle": False}),
    "listed": ("scans", VOLUMES | {"patch": zl.Patches((4, 5), at=LISTED)}),
    "mix-of-patches": ("scans", VOLUMES | {"patch": PREFER, "shuffle": True}),
    "limit": ("cells", {"limit": 90, "balance": "kind"}),
    "by-length": ("cells", {"group_by_length": True}),
    "mix": ("cells", {"shuffle": True}),
}


def loader_for(name):
    source, options = LOADERS[name]
    repo, options = zl.open(FIXTURE / f"{source}.zarr"), options | {"batch_size": 5, "return_rows": True}
    if not name.startswith("mix"):
        return repo.loader("train", **options)
    return zl.mix({split: repo.loader(split, **options) for split in ("train", "test")}, {"train": 0.6, "test": 0.4})


def two_passes(loader):
    """The rows and origins, and where each batch ends."""
    keys = ("_row", "_origin")
    return [digest([n for batch in loader for key in keys for n in (*np.ravel(batch.get(key, [])), -1)]) for _ in "12"]


def places(loader):
    return [(row, tuple(at)) for batch in loader for row, at in zip(batch["_row"].tolist(), batch["_origin"].tolist())]


def values_of(name):
    """Each field's rows as they are in the end."""
    given = GIVEN[name](0, ROWS[name])
    if name == "weather":
        return {"z": given["z"].values, "t2m": given["t2m"].values + 0.5, "time": given["time"].values}
    if name == "scans":
        given["size"] = np.arange(ROWS[name])[:, None] * [1, 2]
        for rows in given.values():
            rows[ERASED][...] = 0
    return given


def same_rows(found, expected):
    for row, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, str):
            assert row == wanted
        else:
            same_bits(np.asarray(row), np.asarray(wanted))


@pytest.fixture(scope="module")
def expected():
    return json.loads((FIXTURE / "expected.json").read_text())


@pytest.mark.parametrize("name", GIVEN)
def test_the_values(name):
    repo = zl.open(FIXTURE / f"{name}.zarr")
    rows = np.delete(np.arange(ROWS[name]), repo.erased)
    found = repo.read(rows)
    for field, values in values_of(name).items():
        same_rows(found[field], [values[row] for row in rows])
    assert repo.erased.tolist() == ([ERASED] if name == "scans" else [])
    assert (repo.info()["format"], repo.verify()) == (3, [])


def test_axes_coordinates_and_statics():
    given = weather(0, ROWS["weather"])
    given["t2m"].values += 0.5
    assert_both_show(zl.open(FIXTURE / "weather.zarr"), given)


def test_the_fixtures_have_what_is_new_in_the_format():
    of_weather, of_scans, of_cells = (Reader(FIXTURE / f"{name}.zarr").arrays for name in GIVEN)
    assert of_weather["z"]["tile"] and of_weather["t2m"]["tile"] and of_weather["t2m"]["edition"]
    assert len(of_weather["z"]["shards"]) > 1 and len(of_scans["image/values"]["shards"]) > 1
    assert all(of_scans[f"{name}/values"]["ragged_tiles"] for name in ("image", "mask", "video"))
    assert of_cells["counts/indices"]["codec"]["shuffle"] == 2
    assert loader_for("mix").state_dict()["mix"] == "mix-2"


@pytest.mark.parametrize("name", GIVEN)
def test_ids_splits_and_orders(expected, name):
    repo = zl.open(FIXTURE / f"{name}.zarr")
    assert repo.info()["id"] == expected["ids"][name][-1]
    for ref, (identity, splits) in expected["manifests"][name].items():
        assert (repo.manifest(ref).id, describe(repo.manifest(ref))) == (identity, splits)


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_resumes(expected, name):
    loader = loader_for(name)
    loader.load_state_dict(json.loads((FIXTURE / f"state-{name}.json").read_text()))
    assert two_passes(loader) == expected["states"][name]


@pytest.mark.parametrize("name", GIVEN)
def test_it_can_still_be_appended_to(tmp_path, name):
    folder, start = shutil.copytree(FIXTURE / f"{name}.zarr", tmp_path / "repo"), ROWS[name]
    new = GIVEN[name](start, start + 3)
    grown, field = zl.write(new, folder, append=True), next(iter(new))
    same_rows(grown.read(slice(start, None))[field], new[field].values if name == "weather" else new[field])
    assert Reader(folder).data_id() == grown.info()["id"]


@pytest.mark.parametrize("name", GIVEN)
def test_the_same_rows_keep_their_data_id_without_tiles(tmp_path, expected, name):
    repo = small_write(GIVEN[name](0, FIRST_ROWS[name]), tmp_path / "repo", **expected["sizes"][name])
    assert repo.info()["id"] == expected["ids"][name][0]


@pytest.mark.parametrize("name", GIVEN)
def test_the_documented_reader_gets_the_values_and_the_data_id(expected, name):
    reader = Reader(FIXTURE / f"{name}.zarr")
    for field, values in values_of(name).items():
        same_rows(reader.field(field), values)
    assert reader.data_id() == expected["ids"][name][-1]


def test_the_documented_reader_gets_the_statics():
    reader, given = Reader(FIXTURE / "weather.zarr"), weather(0, 1)
    assert reader.statics.keys() == {"orography", "level", "lat", "lon", "height"}
    for name, static in reader.statics.items():
        same_bits(reader.static(name), given[name].values)
        assert (tuple(static["axes"]), json.loads(static["attributes"])) == (given[name].dims, given[name].attrs)


@pytest.mark.parametrize("number", [1, 2])
def test_the_documented_reader_reads_earlier_formats(number):
    folder = PROJECT / f"tests/fixtures/format-{number}/repo.zarr"
    assert Reader(folder).data_id() == zl.open(folder).info()["id"]


@pytest.mark.parametrize(
    ("patch", "per_row", "prefer"),
    [
        ((4, 5, 6), None, {"mask": 0.6}),
        ((9, 30, 3), 40, {"mask": 1.0}),
        ((3, 4), 25, {"spots": 0.3, "mask": 0.4}),
        ((16, 16, 100), 200, {}),  # more than one window
    ],
)
def test_patches_lie_where_the_documented_order_puts_them(patch, per_row, prefer):
    repo, reader = zl.open(FIXTURE / "scans.zarr"), Reader(FIXTURE / "scans.zarr")
    shapes = {row: reader.shapes("image")[row] for row in repo.manifest().rows("train").tolist()}
    masks = [(share, reader.arrays[f"{name}/values"]["tile"], reader.field(name)) for name, share in prefer.items()]
    lanes = json.loads(repo.manifest().export())["order"]["lanes"]
    patches = zl.Patches(patch, per_row=per_row, prefer=prefer or None, overlap=0.5)
    options = {"fields": "image", "patch": patches, "return_rows": True}
    loader = repo.loader("train", 64, **options)
    for epoch in range(2):
        assert places(loader) == list(documented.random_patches(shapes, patch, lanes, epoch, per_row, masks))
    covering = [(row, origin) for row, shape in shapes.items() for origin in documented.grid(shape, patch, 0.5)]
    assert places(repo.loader("train", 64, shuffle=False, **options)) == covering
