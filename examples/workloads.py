"""Write class-sorted source files shaped like real workloads, from a seed.

    python examples/workloads.py records data/records --scale 0.1

The examples, the demo and the benchmarks all start from these files.
"""

import argparse
import json
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

CLASSES = 20
GENES = 33_000
#: Rows at scale 1.
ROWS = {"classes": 20_000, "cells": 65_536, "frames": 2_048, "records": 2**20, "table": 2**21, "pairs": 10_000}
ROWS |= {"tokens": 500_000, "photos": 20_000, "stations": 200 * 17_520, "weather": 20 * 1_461, "trajectories": 65_536}
ROWS |= {"volumes": 50, "recordings": 200}
VOCABULARY = 32_000
STATIONS, READINGS = 200, 8
LEVELS = [50, 250, 500, 700, 850, 1000]
STEPS = 32
ELECTRODES, HERTZ = ["Fz", "C3", "Cz", "C4", "P3", "Pz", "P4", "Oz"], 250


def _parts(rows, files):
    """Each file's number and row numbers."""
    return enumerate(np.array_split(np.arange(rows), files))


def records(folder, rows, rng):
    """345 float32 of noise a row, then in the same file 5 float32 labels, of which the first is the class."""
    for number, part in _parts(rows, max(8, rows >> 17)):
        x = rng.standard_normal((len(part), 345), np.float32)
        y = x[:, :5] - x[:, 5:10]
        y[:, 0] = part * CLASSES // rows
        x[:, 0] += y[:, 0] / 4
        with open(folder / f"part_{number}.npy", "wb") as file:
            np.save(file, x)
            np.save(file, y)


def table(folder, rows, rng):
    """80 float64 columns, half noise and half rounded to two decimals, and an int64 class."""
    record = np.dtype([*((f"f{i}", "f8") for i in range(80)), ("label", "i8")])
    for number, part in _parts(rows, 20):
        values = np.empty((len(part), 81))
        values[:, :80] = rng.standard_normal((len(part), 80))
        label = part * CLASSES // rows
        values[np.arange(len(part)), label] += 4
        values[:, 40:80] = values[:, 40:80].round(2)
        values[:, 80].view(np.int64)[:] = label
        np.save(folder / f"part_{number}.npy", values.view(record)[:, 0])


def frames(folder, rows, rng, dtype=np.float32, save=np.savez):
    """Smooth 200 x 700 frames in -1..1, with their two frequencies as labels."""
    down, across = np.linspace(0, 1, 200)[:, None], np.linspace(0, 1, 700)
    for number, part in _parts(rows, max(4, rows >> 8)):
        y = np.stack([1 + part * CLASSES // rows, rng.uniform(1, 4, len(part))], axis=1)
        phases = rng.uniform(0, 6.28, (len(part), 2))
        x = np.empty((len(part), 200, 700), dtype)
        for i, ((a, b), (p, q)) in enumerate(zip(y, phases)):
            x[i] = np.sin(a * across + p) * np.cos(b * down + q)
        save(folder / f"frames_{number}.npz", x=x, y=y.astype(dtype))


def save_mat73(path, name, matrix):
    """A double matrix as MATLAB's `save -v7.3` writes it: axes reversed, chunked and deflated."""
    with h5py.File(path, "w", userblock_size=512) as file:
        chunks = (min(matrix.shape[1], 8192 // matrix.shape[0]), matrix.shape[0])
        dataset = file.create_dataset(name, data=matrix.T, chunks=chunks, compression="gzip", compression_opts=3)
        dataset.attrs["MATLAB_class"] = np.bytes_("double")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def classes(folder, rows, rng):
    """One 100 x 100 sample a file, under train/ and an unbalanced eval/."""
    grid = np.linspace(0, 1, 100)
    shares = {"train/Class1": 0.125, "train/Class2": 0.125, "eval/Class1": 0.1, "eval/Class2": 0.65}
    for place, share in shares.items():
        (folder / place).mkdir(parents=True)
        for number in range(round(rows * share)):
            wave = np.sin((6 if place.endswith("1") else 18) * grid + rng.uniform(0, 6.28))
            save_mat73(
                folder / place / f"s{number}.mat", "signal", wave[:, None] + 0.3 * rng.standard_normal((100, 100))
            )


def cells(folder, rows, rng):
    """A loom of genes by cells, with about 1,800 small counts a cell and skewed gene frequencies."""
    weights = rng.lognormal(0, 1.5, GENES)
    chance = np.minimum(0.95, weights * 2080 / weights.sum()).astype(np.float32)
    label = np.arange(rows) * CLASSES // rows
    with h5py.File(folder / "cells.loom", "w") as file:
        matrix = file.create_dataset(
            "matrix", (GENES, rows), "i4", chunks=(64, min(64, rows)), compression="gzip", compression_opts=2
        )
        for start in range(0, rows, 512):
            kinds = label[start : start + 512]
            present = rng.random((GENES, len(kinds)), np.float32) < chance[:, None]
            present[kinds * 10 + np.arange(10)[:, None], np.arange(len(kinds))] = True  # marker genes
            counts = np.zeros(present.shape, np.int32)
            counts[present] = rng.geometric(0.55, np.count_nonzero(present))
            matrix[:, start : start + 512] = counts
        file["row_attrs/Gene"] = np.array([f"Gene{i}" for i in range(GENES)], "S")
        file["col_attrs/CellID"] = np.array([f"cell-{i}" for i in range(rows)], "S")
        file["col_attrs/ClusterName"] = np.array([f"type {i}" for i in label], "S")


def pairs(folder, rows, rng):
    """A 32 x 32 picture of a disc in images/N.npy and its outline in masks/N.npy, under train/ and val/."""
    down, across = np.ogrid[:32, :32]
    for split, numbers in (("train", range(rows * 4 // 5)), ("val", range(rows * 4 // 5, rows))):
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for number in numbers:
            centre, radius = rng.uniform(10, 22, 2), 3 + 6 * number / rows
            mask = np.hypot(down - centre[0], across - centre[1]) < radius
            np.save(folder / split / f"images/{number}.npy", mask + 0.3 * rng.standard_normal((32, 32), np.float32))
            np.save(folder / split / f"masks/{number}.npy", mask.astype(np.uint8))


def tokens(folder, rows, rng):
    """Documents of uint16 in Parquet, with log-normal lengths around 300. Every eighth token tells the class."""
    import pyarrow as pa
    from pyarrow import parquet

    for number, part in _parts(rows, max(2, rows >> 15)):
        lengths = np.clip(rng.lognormal(np.log(300), 0.8, len(part)), 1, 8192).astype(np.int32)
        label = part * CLASSES // rows
        # Frequencies fall as they do for words.
        ids = (VOCABULARY ** rng.random(lengths.sum(), np.float32)).astype(np.uint16)
        ids[::8] = 1000 + np.repeat(label, lengths)[::8]
        documents = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), ids)
        parquet.write_table(pa.table({"tokens": documents, "label": label}), folder / f"part_{number}.parquet")


def photos(folder, rows, rng):
    """JPEGs of about 500 x 375 in class folders: blurred blotches with grain, in a tint that tells the class."""
    tints = np.random.default_rng(1).permutation(np.indices((3, 3, 3)).reshape(3, -1).T)[:CLASSES] * 60
    grain = rng.integers(0, 24, (900, 1100, 1), np.uint8)
    for number in range(rows):
        label = number * CLASSES // rows
        height, width, top, left = rng.integers([330, 450, 0, 0], [420, 550, 400, 500])
        blotches = Image.fromarray((tints[label] + rng.integers(0, 110, (24, 32, 3))).astype(np.uint8))
        pixels = np.asarray(blotches.resize((width, height), Image.Resampling.BILINEAR))
        (place := folder / f"tint{label:02}").mkdir(exist_ok=True)
        Image.fromarray(pixels + grain[top : top + height, left : left + width]).save(
            place / f"{number}.jpg", quality=90
        )


def stations(folder, rows, rng):
    """A CSV for each station with 8 readings an hour: a daily cycle, weather that lasts for days, and noise."""
    import pyarrow as pa
    from pyarrow import csv

    hours = np.arange(rows // STATIONS)
    times = np.datetime64("2020-01-01T00:00:00") + hours.astype("m8[h]")
    days = np.arange(0, len(hours) + 48, 48)
    for number in range(STATIONS):
        columns = {"time": times, "station": [f"station{number:03}"] * len(hours)}
        for reading in range(READINGS):
            cycle = 5 * np.sin((hours + rng.integers(24)) * np.pi / 12)
            weather = np.interp(hours, days, rng.normal(10, 4, len(days)))
            columns[f"reading{reading}"] = (cycle + weather + rng.normal(0, 0.3, len(hours))).round(2)
        csv.write_csv(pa.table(columns), folder / f"station{number:03}.csv")


def _drifting_waves(rng, steps, shape, count=12):
    """Waves of random directions and strengths that drift east, as (step, *shape). Each keeps its own speed."""
    down, across = (np.linspace(0, 2 * np.pi, size, endpoint=False) for size in shape)
    rows, columns = rng.integers(1, 5, (2, count, 1, 1))
    patterns = np.exp(1j * (rows * down[:, None] + columns * across)).reshape(count, -1).astype(np.complex64)
    turns = rng.uniform(0, 6.28, count) - 0.2 * columns.ravel() * np.arange(steps)[:, None]
    turns += rng.normal(0, 0.03, (steps, count)).cumsum(axis=0)
    strengths = rng.uniform(0.5, 1, count) / np.sqrt(count / 4)
    return ((strengths * np.exp(1j * turns)).astype(np.complex64) @ patterns).real.reshape(steps, *shape)


def weather(folder, rows, rng):
    """A NetCDF file of packed int16 for each variable and year, six-hourly, with a day missing, and an orography.

    The last year is 2019. A small scale gives three years of which each has only its first days.
    """
    import pandas as pd
    import xarray as xr

    grid = {"lat": ("lat", np.linspace(-87.1875, 87.1875, 32), {"units": "degrees_north"})}
    grid["lon"] = ("lon", np.arange(64) * 5.625, {"units": "degrees_east"})
    levels = {"level": ("level", LEVELS, {"units": "hPa"})}
    height = np.maximum(0, 1500 * _drifting_waves(rng, 1, (32, 64))[0]).astype(np.float32)
    xr.Dataset({"orography": (("lat", "lon"), height, {"units": "m"})}, grid).to_netcdf(folder / "orography.nc")
    warmth = 245 + 55 * np.cos(np.radians(grid["lat"][1]))[:, None] - 0.0065 * height
    years = max(3, round(rows / 1_461))
    for year in range(2020 - years, 2020):
        times = pd.date_range(f"{year}-01-01", f"{year}-12-31 18:00", freq="6h")[: rows // years + 4]
        waves = _drifting_waves(rng, len(times), (32, 64))
        daily = 3 * np.cos(np.radians(15 * times.hour.to_numpy()[:, None, None] + grid["lon"][1]))
        t2m = warmth + daily + 4 * waves + rng.normal(0, 0.2, waves.shape)
        z = 7e4 * np.log(1013 / np.array(LEVELS))[:, None, None] + 500 * waves[:, None]
        z += 20 * rng.standard_normal(z.shape, np.float32)
        is_there = times.normalize() != "2018-01-10"
        variables = {"t2m": (("lat", "lon"), t2m, "K"), "z": (("level", "lat", "lon"), z, "m2 s-2")}
        for name, (axes, values, units) in variables.items():
            packing = {"scale_factor": np.float32(np.ptp(values) / 65_000), "_FillValue": -32767, "dtype": "int16"}
            packing["add_offset"] = np.float32((values.max() + values.min()) / 2)
            coordinates = {"time": times[is_there], **grid, **(levels if "level" in axes else {})}
            data = xr.Dataset({name: (("time", *axes), values[is_there], {"units": units})}, coordinates)
            data.to_netcdf(folder / f"{name}_{year}.nc", encoding={name: packing})


def trajectories(folder, rows, rng):
    """HDF5 files of (trajectory, time, x, y, channel): waves that drift and fade, and their slope, with noise."""
    for number, part in _parts(max(8, rows // STEPS), max(2, rows >> 13)):
        with h5py.File(folder / f"waves_{number}.h5", "w") as file:
            u = file.create_dataset("u", (len(part), STEPS, 32, 32, 2), "f4")
            for axis, name in zip(u.dims, ("trajectory", "time", "x", "y", "channel")):
                axis.label = name
            for place in range(len(part)):
                heights = _drifting_waves(rng, STEPS, (32, 32)) * 0.98 ** np.arange(STEPS)[:, None, None]
                u[place] = np.stack([heights, np.gradient(heights, axis=2)], -1) + rng.normal(0, 0.01, u.shape[1:])


def _scan(rng, shape):
    """A CT of a trunk in Hounsfield units, with a spine and an organ that is barely brighter than the noise."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape), indexing="ij", sparse=True)
    trunk = (x / rng.uniform(0.85, 0.95)) ** 2 + (y / rng.uniform(0.7, 0.8)) ** 2
    tissue = np.select([x**2 + (y - 0.55) ** 2 < 0.01, trunk < 0.8, trunk < 1], [600, 40, -100], -1000)
    centre, radii = rng.uniform(-0.2, 0.2, 3).tolist(), rng.uniform(0.33, 0.45, 3).tolist()
    distance = sum(((axis - middle) / radius) ** 2 for axis, middle, radius in zip((x, y + 0.1, z), centre, radii))
    organ = distance < 1 + 0.2 * np.sin(9 * x) * np.sin(7 * z)
    image = 20 * rng.standard_normal(shape, np.float32) + tissue.astype(np.float32) + np.float32(60) * organ
    return image.round().astype(np.int16), organ.astype(np.uint8)


def volumes(folder, rows, rng, side=256):
    """A Decathlon folder of scans of about side x side x 0.4 to 1.2 sides. A fifth are test cases, without masks."""
    import nibabel

    rows, cases = max(rows, 3), {"training": [], "test": []}
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (folder / name).mkdir()
    for number in range(rows):
        shape = tuple(round(side * rng.uniform(*bounds)) for bounds in ((0.9, 1.1), (0.9, 1.1), (100 / 256, 300 / 256)))
        affine = np.diag([-(spacing := rng.uniform(1.2, 1.6)), spacing, rng.uniform(1, 2.5), 1])
        affine[:3, 3] = rng.uniform(-200, 200, 3)
        name, is_test = f"organ_{number:03d}.nii.gz", number >= rows - max(1, rows // 5)
        paths = [f"./imagesTs/{name}"] if is_test else [f"./imagesTr/{name}", f"./labelsTr/{name}"]
        for path, values in zip(paths, _scan(rng, shape)):
            nibabel.save(nibabel.Nifti1Image(values, affine), folder / path)
        cases["test" if is_test else "training"].append(paths[0] if is_test else dict(zip(("image", "label"), paths)))
    described = {"name": "Organ", "modality": {"0": "CT"}, "labels": {"0": "background", "1": "organ"}}
    (folder / "dataset.json").write_text(json.dumps(described | cases, indent=1))


def recordings(folder, rows, rng, minutes=20):
    """EEG of about so many minutes for each subject, and events.csv. A hand's movement damps the far side's rhythm."""
    import edfio
    from scipy.signal import lfilter

    lines = ["subject,onset,label"]
    for subject in (f"S{number + 1:03d}" for number in range(max(rows, 5))):
        seconds = round(60 * minutes * rng.uniform(0.6, 1.4))
        time = np.arange(seconds * HERTZ) / HERTZ
        eeg = lfilter([1], [1, -0.95], rng.normal(0, rng.uniform(3, 5), (len(ELECTRODES), len(time))))
        eeg += rng.uniform(0, 5) * np.sin(2 * np.pi * 50 * time)  # the mains
        phases = 2 * np.pi * rng.uniform(9, 12) * time + rng.normal(0, 0.1, eeg.shape).cumsum(axis=1)
        rhythm = rng.uniform(6, 12) * np.sin(phases)
        for start in range(2 * HERTZ, len(time) - 6 * HERTZ, 6 * HERTZ):
            onset, label = start + rng.integers(2 * HERTZ), rng.choice(["left", "right"])
            far_side = ELECTRODES.index("C4" if label == "left" else "C3")
            rhythm[far_side, onset : onset + 4 * HERTZ] *= rng.uniform(0.2, 0.8)
            lines.append(f"{subject},{onset / HERTZ},{label}")
        header = {"physical_dimension": "uV", "physical_range": (-500, 500)}
        signals = [edfio.EdfSignal(row, HERTZ, label=name, **header) for name, row in zip(ELECTRODES, eeg + rhythm)]
        edfio.Edf(signals).write(folder / f"{subject}.edf")
    (folder / "events.csv").write_text("\n".join(lines) + "\n")


def generate(name, folder, scale=1.0, **options):
    """Write a workload into a new folder, and return the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    writers = {"classes": classes, "cells": cells, "frames": frames, "records": records, "table": table, "pairs": pairs}
    writers |= {"tokens": tokens, "photos": photos, "stations": stations}
    writers |= {"weather": weather, "trajectories": trajectories, "volumes": volumes, "recordings": recordings}
    writers[name](folder, round(ROWS[name] * scale), np.random.default_rng(0), **options)
    return folder


def example_paths(name, description, scale, **options):
    """For the examples: the generated files, the repository's path, and the epochs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, help="folder for all that is written; by default scratch/NAME-SCALE")
    parser.add_argument("--scale", type=float, default=scale, help="size of the generated data; 1 is up to 2 GB")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    work = args.work or Path("scratch", f"{name}-{args.scale:g}")
    raw = work / f"raw-{args.scale:g}"
    return raw if raw.exists() else generate(name, raw, args.scale, **options), work / f"{name}.zarr", args.epochs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ROWS)
    parser.add_argument("folder")
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    generate(args.name, args.folder, args.scale)
