"""What files say of their axes reaches xarray, and files on another grid are aligned or refused."""

import os
import tarfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import zarrloader as zl

pytestmark = pytest.mark.filterwarnings("ignore:.*(consolidated|Zarr V3 spec|Zarr format 3)")
WRITERS = {
    "nc": lambda data, path: data.to_netcdf(path, format="NETCDF4"),
    "netcdf": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT", engine="netcdf4"),
    "v2.zarr": lambda data, path: data.to_zarr(path, zarr_format=2),
    "v3.zarr": lambda data, path: data.to_zarr(path, zarr_format=3, consolidated=False),
}
GRID = {"lat": ("lat", [50.0, 40, 30], {"units": "degrees_north"}), "lon": [0.0, 90, 180, 270]}
OROGRAPHY = xr.Dataset({"orography": (("lat", "lon"), np.arange(12.0).reshape(3, 4), {"units": "m"})}, GRID)


def save(data, path, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    data.to_netcdf(path, **options)
    return path


def weather(year=2018, steps=12):
    rng, times = np.random.default_rng(year), pd.date_range(str(year), periods=steps, freq="6h")
    variables = {
        "t2m": (("time", "lat", "lon"), rng.normal(280, 9, (steps, 3, 4)), {"units": "K"}),
        "z": (("time", "level", "lat", "lon"), rng.normal(5e4, 99, (steps, 2, 3, 4)), {"units": "m**2 s**-2"}),
    }
    return xr.Dataset(variables, {"time": times, "level": [500, 850], **GRID}, {"title": "test", "history": str(year)})


def views(repo):
    return repo.to_xarray(), xr.open_zarr(repo.path, consolidated=False)


def assert_shows(repo, expected, along="time"):
    """Every variable and coordinate, with its dimensions, values and attributes."""
    for view in views(repo):
        for name, variable in expected.variables.items():
            dims = tuple("sample" if dim == along else dim for dim in variable.dims)
            assert view[name].dims == dims, name
            np.testing.assert_array_equal(view[name].values, variable.values, name)
            assert view[name].attrs == variable.attrs, name
            assert (name in view.coords) == (name in expected.coords), name
        assert expected.attrs.items() <= view.attrs.items()


def random_data_set(rng):
    sizes = {"level": rng.integers(2, 4), "y": rng.integers(2, 5), "x": rng.integers(2, 5), "two": 2}
    times = pd.Timestamp("2001") + pd.to_timedelta(rng.choice([1, 6, 6, 6, 30], 18).cumsum(), "h")
    sizes["time"] = len(times)

    def array(*dims, **attributes):
        return dims, rng.normal(size=[sizes[dim] for dim in dims]).astype("f4"), attributes

    levels = np.array(list("abc"), object) if rng.random() < 0.3 else np.array([850, 500, 250], "i4")
    coordinates = {"time": times, "level": levels[: sizes["level"]], "y": ("y", np.arange(sizes["y"]) * 0.25)}
    optional = {
        "x": ("x", np.sort(rng.random(sizes["x"])), {"units": "km", "bounds": "x_bounds"}),
        "lat": array("y", "x", units="degrees_north"),
        "height": ((), 2.0, {"units": "m"}),
        "issued": ((), np.datetime64("2000-06-01", "ns")),
    }
    coordinates |= {name: each for name, each in optional.items() if rng.random() < 0.7}
    variables = {"u": array("time", "level", "y", "x", units="m s-1"), "p": array("time", "y", "x", long_name="é")}
    data = xr.Dataset(variables, coordinates, {"title": "random", "version": 3})
    statics = {"mask": array("y", "x", flag=1.5)} | ({"x_bounds": array("x", "two")} if "x" in coordinates else {})
    return data, statics


@pytest.mark.parametrize("seed", range(int(os.environ.get("ZARRLOADER_LAYOUTS", "8"))))
def test_random_data_sets_read_as_in_xarray(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ending, write = list(WRITERS.items())[seed % len(WRITERS)]
    whole, statics = random_data_set(rng)
    by_variable, appends = seed // len(WRITERS) % 2, rng.random() < 0.5
    (tmp_path / "raw").mkdir()
    read = []
    if rng.random() < 0.5:
        read.append(whole.assign(mask=statics.pop("mask"))[["mask"]].drop_vars(["height", "issued"], errors="ignore"))
        write(read[0], tmp_path / f"raw/land.{ending}")
    for number, start in enumerate([0, 5, 12]):
        part = whole.isel(time=slice(start, [5, 12, 18][number])).assign_attrs(history=f"run {number}")
        parts = {name: part[[name]] for name in "pu"} if by_variable else {"all": part}
        if by_variable and rng.random() < 0.6:
            name = rng.choice(list(parts))
            parts[name] = parts[name].drop_isel(time=rng.integers(part.sizes["time"]))
        for name, data in parts.items():
            data, path = data.assign(statics), tmp_path / f"raw/{name}_{number}.{ending}"  # noqa: PLW2901
            is_turned = number and rng.random() < 0.5
            write(data.isel(y=slice(None, None, -1)).transpose("x", ...) if is_turned else data, path)
            opened = xr.load_dataset(path, **({"engine": "zarr", "consolidated": False} if "zarr" in ending else {}))
            read.append(opened.sortby("y").transpose("time", "level", "y", "x", ..., missing_dims="ignore"))
        if number == 2 or (appends and number == 1):
            repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True, workers=1)
    expected = xr.merge(read, "no_conflicts", "outer", combine_attrs="drop_conflicts")
    expected = expected.sel(level=whole.level)
    for name in {"height", "issued"} & set(repo.fields):  # the scalars of paired files are repeated on every row
        expected.coords[name] = expected[name].variable.set_dims({"time": expected.sizes["time"]})
    assert_shows(repo, expected)
    assert "history" not in repo.to_xarray().attrs and repo.verify(sources=True) == []


def era5(data):
    data = data.rename(time="valid_time", level="pressure_level", lat="latitude", lon="longitude")
    return data.assign_coords(number=0, expver=("valid_time", ["0001"] * data.sizes["valid_time"]))


def write_year(folder, year, layout, lacking=None):
    whole = weather(year).drop_isel(time=[4, 5])
    whole = era5(whole) if layout == "era5" else whole
    read = []
    for name, long in {"t2m": "2m_temperature", "z": "geopotential"}.items():
        data = whole[[name]].drop_isel({whole[name].dims[0]: [0, 7]}) if name == lacking else whole[[name]]
        scale = float(np.ptp(data[name].values)) / 60000
        packing = {"dtype": "i2", "scale_factor": scale, "add_offset": float(data[name].mean()), "_FillValue": -32767}
        packing["scale_factor"] *= 2
        path = f"{long}/{long}_{year}_5.625deg.nc" if layout == "folders" else f"{name}_{year}.nc"
        read.append(xr.load_dataset(save(data, folder / path, encoding={name: packing})))
    return xr.merge(read, "no_conflicts", "outer", combine_attrs="drop_conflicts")


@pytest.mark.parametrize(("layout", "lacking"), [("flat", None), ("folders", "z"), ("era5", "t2m")])
def test_weather_needs_no_option_and_takes_the_next_year(tmp_path, layout, lacking):
    raw, static, along = tmp_path / "raw", OROGRAPHY, "valid_time" if layout == "era5" else "time"
    if layout == "era5":
        once = era5(OROGRAPHY.rename(orography="z").expand_dims(time=[pd.Timestamp("1979")]).assign_coords(level=1))
        path = save(once.drop_vars("pressure_level"), raw / "orography.nc")
        static = OROGRAPHY.rename(lat="latitude", lon="longitude")
    else:
        path = save(OROGRAPHY, raw / ("constants/constants_5.625deg.nc" if layout == "folders" else "surface.nc"))
    years = [write_year(raw, 2018, layout), write_year(raw, 2019, layout, lacking)]
    first = zl.ingest(raw, tmp_path / "repo")
    assert zl.ingest(raw, tmp_path / "repo").info() == first.info()
    years.append(write_year(raw, 2020, layout, lacking))
    repo = zl.ingest(raw, tmp_path / "repo", append=True)
    expected = xr.concat([year.drop_vars(["number", "expver"], errors="ignore") for year in years], along)
    assert_shows(repo, expected.assign(static).drop_attrs(deep=False), along)
    assert len(repo) == 30 and repo.verify(sources=True) == []

    save(xr.load_dataset(path) + 1, path)
    assert [path.name in line for line in repo.verify(sources=True)] == [True]
    with pytest.raises(zl.ZarrloaderError, match=f"{path.name} has changed"):
        zl.ingest(raw, tmp_path / "repo", append=True)


def test_a_static_file_changes_neither_fields_nor_id_and_may_be_turned(tmp_path):
    save(weather(), tmp_path / "raw/2018.nc")
    without = zl.ingest(tmp_path / "raw", tmp_path / "without")
    save(OROGRAPHY.sortby("lat").transpose(), tmp_path / "raw/height.nc")
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo")
    assert repo.info()["id"] == without.info()["id"]
    assert_shows(repo, weather().assign(OROGRAPHY))
    save(weather(2019), tmp_path / "raw/2019.nc")
    assert_shows(zl.ingest(tmp_path / "raw", tmp_path / "without", append=True), OROGRAPHY)


def test_a_static_file_on_another_grid_stops_the_run_unless_it_is_not_asked_for(tmp_path, refused, load):
    save(weather(), tmp_path / "a_2018.nc"), save(OROGRAPHY.assign_coords(lon=[-180.0, -90, 0, 90]), tmp_path / "o.nc")
    refused(tmp_path, "o.nc", "another grid", "lon has 4 values from 0 to 270", "--ignore")
    load(tmp_path, fields={"x": "a_{year}.nc::t2m"})
    assert "orography" not in load.repo.to_xarray()


def test_files_whose_times_hardly_meet_or_repeat_are_not_joined(tmp_path, refused):
    save(weather()[["t2m"]], tmp_path / "t2m_2018.nc")
    save(weather()[["z"]].isel(time=slice(None, None, 4)), tmp_path / "z_2018.nc")
    refused(tmp_path, "z_2018.nc has only 3 of the 12 times")
    save(weather()[["z"]].isel(time=[0, 1, 1, 2, 3, 4, 5, 6, 7]), tmp_path / "z_2018.nc")
    refused(tmp_path, "z_2018.nc repeat")


def curved(data, shift=0):
    return data.assign_coords(angle=(("lat", "lon"), np.arange(12.0).reshape(3, 4) + shift))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda data: data.assign_coords(lon=data.lon - 180), "lon"),
        (lambda data: data.isel(level=[0, 1, 1]).assign_coords(level=[500, 700, 850]), "level"),
        (lambda data: data.assign(t2m=data.t2m.assign_attrs(units="degC")), "degC"),
        (lambda data: curved(data, 1), "angle"),
    ],
)
def test_another_grid_or_unit_is_refused_in_an_ingest_and_an_append(tmp_path, refused, change, word):
    repo = zl.ingest(save(curved(weather()), tmp_path / "raw/2018.nc"), tmp_path / "repo")
    save(change(curved(weather(2019))), tmp_path / "raw/2019.nc")
    refused(tmp_path / "raw", word, "2019.nc")
    with pytest.raises(zl.ZarrloaderError, match=word):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)
    assert word in zl.inspect(tmp_path / "raw", to=tmp_path / "repo", append=True)["problem"]
    assert len(zl.open(tmp_path / "repo")) == len(repo)


def test_what_differs_between_files_is_not_taken_from_the_first(tmp_path, load):
    def year(number, shift):
        return weather(number).assign(OROGRAPHY + shift).assign_coords(run=shift)

    repo = zl.ingest(save(year(2017, 0), tmp_path / "raw/2017.nc"), tmp_path / "repo")
    assert_shows(repo, year(2017, 0))
    save(year(2018, 0), tmp_path / "raw/2018.nc"), save(year(2019, 1), tmp_path / "raw/2019.nc")
    with pytest.raises(zl.ZarrloaderError, match="static variable orography"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)
    assert "orography differs between 2017.nc and 2019.nc" in str(zl.inspect(tmp_path / "raw")["notices"])
    load(tmp_path / "raw")
    later = zl.ingest(save(year(2020, 0), tmp_path / "2020.nc"), load.repo.path, append=True)
    assert not {"orography", "run"} & set(later.to_xarray().variables)
    assert load(tmp_path / "raw", sample_axis={"orography": None})["orography"][:, 0, 0].tolist() == [0] * 24 + [1] * 12


def test_axes_follow_indexes_and_the_sample_axis(tmp_path, load):
    data = curved(weather()).assign(OROGRAPHY)
    path = save(data, tmp_path / "raw/a.nc")
    load(path, fields={"z": "z[:, 0, [2, 0], ::2]", "time": "time"})
    assert_shows(load.repo, data.drop_vars("t2m").isel(level=0, lat=[2, 0], lon=slice(None, None, 2)))
    other = save(weather(2019).assign_coords(level=[700, 850]), tmp_path / "b.nc")
    with pytest.raises(zl.ZarrloaderError, match="level"):
        zl.ingest(other, load.repo.path, append=True)
    load(path, fields={"z": "z", "lon": "lon"}, sample_axis=3)
    assert_shows(load.repo, data[["z"]].drop_vars("angle").transpose("lon", ...), "lon")
    load(path, fields={"fine": "t2m", "coarse": "t2m[..., ::2]"})
    view = load.repo.to_xarray()
    assert view[view.coarse.dims[2]].values.tolist() == [0, 180] and view.fine.lon.values.tolist() == GRID["lon"]


def test_a_file_for_each_time_step_keeps_its_axes(tmp_path, load):
    data = weather(steps=3)
    for step in range(3):
        save(data[["t2m"]].isel(time=step), tmp_path / f"{step}.nc")
    save(OROGRAPHY, tmp_path / "land.nc")
    assert {"t2m", "time", "lat", "lon"} < set(load(tmp_path)) and load.repo.fields["t2m"].axes == ("lat", "lon")
    view = load.repo.to_xarray().sel(lat=40, time=data.time.values[1])
    np.testing.assert_array_equal(view.t2m, data.t2m[1, 1])
    np.testing.assert_array_equal(view.orography, OROGRAPHY.orography[1])


def write_scaled(path, values, wavelengths, labels=("", "", "pixel")):
    with h5py.File(path, "w") as file:
        file["x"], file["scales/wavelength"] = values, wavelengths
        file["scales/wavelength"].make_scale()
        file["x"].dims[1].attach_scale(file["scales/wavelength"])
        for dimension, label in zip(file["x"].dims, labels):
            dimension.label = label
        file["x"].attrs.update(units=np.bytes_("counts"), gain=np.float32(0.5), file=path.name)
        file["scales/wavelength"].attrs["units"], file.attrs["instrument"] = "nm", "S2"


def test_hdf5_scales_and_labels_name_axes_also_where_some_have_none(tmp_path, load, refused):
    values = np.arange(120.0).reshape(2, 5, 3, 4)
    write_scaled(tmp_path / "a.h5", values[0], [400, 500, 600])
    write_scaled(tmp_path / "b.h5", values[1, :, ::-1], [600, 500, 400])
    load(tmp_path)
    x = ("row", "wavelength", "pixel"), values.reshape(10, 3, 4), {"units": "counts", "gain": 0.5}
    coordinates = {"wavelength": ("wavelength", [400, 500, 600], {"units": "nm"})}
    assert_shows(load.repo, xr.Dataset({"x": x}, coordinates, {"instrument": "S2"}), "row")
    write_scaled(tmp_path / "b.h5", values[1], [400, 500, 700])
    refused(tmp_path, "wavelength of x differ")


def test_a_zarr_array_may_name_only_some_axes(tmp_path, load):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((4, 2, 3)), dimension_names=[None, None, "band"])
    load(tmp_path / "a.zarr")
    assert load.repo.fields["x"].axes == (None, "band")


def test_undecoded_values_keep_their_scale_and_plain_xarray_does_not_apply_it(tmp_path, load):
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    data = weather()[["t2m"]]
    data.t2m.attrs["valid_range"] = np.array([0, 999], "i2")
    path = save(data, tmp_path / "a.nc", encoding={"t2m": packing})
    stored = load(path, decode=False)["t2m"]
    assert load.repo.to_xarray().t2m.attrs["scale_factor"] == 0.5
    np.testing.assert_array_equal(views(load.repo)[1].t2m, stored)
    load(path)
    assert load.repo.to_xarray().t2m.attrs == {"units": "K"}


def test_weather_from_a_bucket_and_an_archive(tmp_path, gcs, load):
    expected = write_year(tmp_path / "raw", 2018, "flat", lacking="z").assign(OROGRAPHY)
    save(OROGRAPHY, tmp_path / "raw/orography.nc")
    with tarfile.open(tmp_path / "raw.tar.gz", "w:gz") as archive:
        for path in sorted((tmp_path / "raw").iterdir()):
            gcs.put(f"raw/{path.name}", path.read_bytes()), archive.add(path, path.name)
    for source in ("gs://bucket/raw", tmp_path / "raw.tar.gz"):
        load(source)
        assert_shows(load.repo, expected)
        assert load.repo.verify(sources=True) == []


def write_cells(path, genes):
    var = pd.DataFrame({"id": [f"ID-{gene}" for gene in genes], "start": list(map(ord, genes))}, list(genes))
    var = var.assign(n_cells=len(path.name), kind=pd.Categorical(["mt" if gene == "b" else "rna" for gene in genes]))
    obs = pd.DataFrame(index=[f"{path.name}{number}" for number in "12"])
    cells = anndata.AnnData(np.ones((2, 1), "f4") * var.start.to_numpy("f4"), obs, var)
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells.write_zarr(path) if path.suffix == ".zarr" else cells.write_h5ad(path)


@pytest.mark.parametrize(("ending", "features", "genes"), [("h5ad", "all", "abcd"), ("zarr", "common", "bc")])
def test_gene_columns_follow_the_genes_where_panels_are_joined(tmp_path, load, ending, features, genes):
    write_cells(tmp_path / f"a.{ending}", "abc"), write_cells(tmp_path / f"bb.{ending}", "dcb")
    load(tmp_path, features=features)
    for view in views(load.repo):
        assert view["id"].values.tolist() == [f"ID-{gene}" for gene in genes] and "n_cells" not in view
        assert view.kind.values.tolist() == ["mt" if gene == "b" else "rna" for gene in genes]
        np.testing.assert_array_equal(view.x.max("sample"), view.start)


def test_an_append_drops_only_the_gene_columns_that_differ(tmp_path):
    write_cells(tmp_path / "a.h5ad", "abc"), write_cells(tmp_path / "bb.h5ad", "cab")
    assert "n_cells" in zl.ingest(tmp_path / "a.h5ad", tmp_path / "repo").to_xarray()
    view = zl.ingest(tmp_path / "bb.h5ad", tmp_path / "repo", append=True).to_xarray()
    assert "n_cells" not in view and view["id"].values.tolist() == ["ID-a", "ID-b", "ID-c"]


def test_row_attributes_of_loom_and_features_of_10x_follow_an_index(tmp_path, load):
    ids = np.array([b"E1", b"E2", b"E3"])
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"], file["col_attrs/CellID"] = np.ones((3, 2)), [b"c1", b"c2"]
        file["row_attrs/Gene"], file["row_attrs/gene_ids"], file["row_attrs/PCs"] = [b"a", b"b", b"c"], ids, np.eye(3)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        parts = {"data": [1, 2], "indices": [0, 2], "indptr": [0, 1, 2], "shape": [3, 2], "barcodes": [b"c1", b"c2"]}
        for name, values in (parts | {"features/name": [b"a", b"b", b"c"], "features/id": ids}).items():
            file[f"matrix/{name}"] = values
    for name in ("a.loom", "b.h5"):
        load(tmp_path / name, fields={"x": "matrix[[2, 0], :]"})
        assert load.repo.to_xarray().gene_ids.values.tolist() == ["E3", "E1"]


def test_axes_follow_stacked_channels_and_folded_rows(tmp_path, load):
    data = weather().drop_vars("time").expand_dims(member=[3, 4]).assign_coords(time=weather().time)
    save(data, tmp_path / "runs/a.nc"), save(OROGRAPHY, tmp_path / "runs/land.nc")
    load(tmp_path / "runs", sample_axis="0,1")
    rows = data.stack(row=["member", "time"]).reset_index("row").transpose("row", ...)
    assert_shows(load.repo, rows.assign(OROGRAPHY), "row")

    expected = write_year(tmp_path / "raw", 2018, "flat", lacking="z")
    save(OROGRAPHY, tmp_path / "raw/land.nc")
    load(tmp_path / "raw", fields={"x": "t2m,z[:, 1]"})
    view = load.repo.to_xarray()
    assert view.x.dims == ("sample", "channel", "lat", "lon") and view.channel.values.tolist() == ["t2m", "z[:, 1]"]
    np.testing.assert_array_equal(view.x.sel(channel="z[:, 1]", lat=40), expected.z.sel(level=850, lat=40))
    np.testing.assert_array_equal(view.orography, OROGRAPHY.orography)


@pytest.mark.parametrize("path", ["era5_{name}_{year}-01.nc", "{year}/{name}.nc"])
def test_one_year_of_variables_that_differ_only_in_numbers_takes_the_next(tmp_path, path):
    years = [weather(year).rename(t2m="u10", z="u100") for year in (2018, 2019)]
    for year, data in enumerate(years, 2018):
        for name in data:
            save(data[[name]], tmp_path / "raw" / path.format(name=name, year=year))
        repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)
    assert_shows(repo, xr.concat(years, "time").drop_attrs(deep=False))
