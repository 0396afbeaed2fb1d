"""A repository beside the NumPy arrays that it should hold, and what the manual says that a loader gives of them.

Only the public interface is used, so the model outlasts any change inside the loader.
"""

import json
from dataclasses import dataclass

import numpy as np
import scipy.sparse

import zarrloader as zl

START = np.datetime64("2020-01-01T00")
#: Each condition, with the same in NumPy.
CONDITIONS = {
    "weight>=1": lambda columns: columns["weight"] >= 1,
    "label!=bird": lambda columns: columns["label"] != "bird",
    "number<150": lambda columns: columns["number"] < 150,
}
SPLITS = [
    {},
    {"stratify": "label"},
    {"group": "station"},
    {"ordered": True},
    {"ordered": True, "group": "station"},
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def objects(values):
    array = np.empty(len(values), object)
    array[:] = values
    return array


def offsets_of(options):
    """The model gives every field the same."""
    return options["offsets"]["number"][1] if "offsets" in options else [None]


def rows_in_a_sample(options):
    return len(offsets_of(options)) if "offsets" in options else options.get("sequence")


def random_columns(rng, rows):
    """Stations follow one another or take turns, and each has its own hours, with a few gaps."""
    number = np.arange(rows)
    station = number % 5 if rng.random() < 0.3 else number * 5 // rows
    dtype = pick(rng, ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
    columns = {
        "number": number,
        "x": rng.integers(0, 100, (rows, pick(rng, [3, 17, 600]))).astype(dtype),
        "grid": rng.standard_normal((rows, 2, 3), "f4"),
        "counts": (rng.integers(1, 9, (rows, 40)) * (rng.random((rows, 40)) < 0.1)).astype("i4"),
        "tokens": objects([rng.integers(1, 999, length, "u2") for length in rng.integers(0, 30, rows)]),
        "label": rng.choice(objects(["cat", "dog", "bird", None]), rows, p=[0.6, 0.2, 0.1, 0.1]),
        "note": objects([f"né {row}" for row in number]),
        "weight": rng.choice([0, 0.5, 1, 4], rows),
        "station": station,
    }
    if rng.random() < 0.6:
        hours = np.zeros(rows, int)
        for own in range(5):
            hours[station == own] = np.where(rng.random(np.sum(station == own)) < 0.05, 7, 1).cumsum()
        columns["time"] = START + hours
    return columns


def _as_given(columns, rows):
    given = {name: values[rows] for name, values in columns.items()}
    lists = {name: list(values) for name, values in given.items() if values.dtype == object}
    return given | lists | {"counts": scipy.sparse.csr_array(given["counts"])}


@dataclass
class Model:
    repo: zl.Repository
    columns: dict
    #: The manifest's ``group``, if it has one.
    group: str | None

    @classmethod
    def random(cls, rng, path):
        """It is written, appended to, split, edited and given a field, and may lose rows to ``erase``."""
        columns = random_columns(rng, int(rng.integers(200, 400)))
        rows = len(columns["number"])
        first = pick(rng, [rows, rows - 50])
        repo = zl.write(_as_given(columns, slice(first)), path, codec=pick(rng, ["auto", "none", "zstd"]))
        if first < rows:
            repo = zl.write(_as_given(columns, slice(first, None)), path, append=True)
        # One cut through all stations' rows would not follow their times.
        rule = pick(rng, [rule for rule in SPLITS if rule != {"ordered": True} or "time" not in columns])
        manifest = repo.split({"train": 0.7, "test": 0.3}, epochs=0, **rule)
        manifest = manifest.exclude(rows=rng.choice(rows, 4, replace=False))

        # Small blocks and windows give a small store the order of a large one.
        edited = {key: value for key, value in json.loads(manifest.export()).items() if key != "splits"}
        edited["order"] |= {"block_rows": pick(rng, [1, 8, 50]), "window_blocks": pick(rng, [4, 30, 1000]), "lanes": 4}
        repo.commit(edited)
        columns["added"] = rng.standard_normal((rows, pick(rng, [2, 300])), "f4")
        repo = repo.add_fields({"added": columns["added"]})
        if rng.random() < 0.5:
            repo = repo.erase(rows=rng.choice(rows, 6, replace=False))
        return cls(repo, columns, rule.get("group"))

    def samples(self, split, options):
        """The rows of each sample before ``limit``, by its first row. None if the loader should be refused."""
        allowed = np.isin(self.columns["number"], self.repo.manifest().rows(split))
        allowed[self.repo.erased] = False
        if "where" in options:
            allowed &= CONDITIONS[options["where"]](self.columns)
        if "offsets" in options:
            return self._at_offsets(allowed, options) or None
        if "sequence" not in options:
            return {row: row for row in np.flatnonzero(allowed).tolist()} or None
        length, stride = options["sequence"], options["stride"]
        stretches = self._stretches(allowed, options)
        starts = [(rows, first) for rows in stretches for first in range(0, len(rows) - length + 1, stride)]
        return {rows[first]: rows[first : first + length] for rows, first in starts} or None

    def _at_offsets(self, allowed, options):
        offsets, samples = offsets_of(options), {}
        if isinstance(offsets[0], str):
            offsets, lines = [int(text.removesuffix("h")) for text in offsets], self._by_hour(allowed, options)
        else:
            is_there = ~np.isin(self.columns["number"], self.repo.erased)
            lines = [dict(enumerate(rows)) for rows in self._stretches(is_there, options)]
        for line in lines:
            in_turn = 0
            for place, row in sorted(line.items()):
                rows = [line.get(place + offset) for offset in offsets]
                is_a_sample = None not in rows and allowed[[row, *rows]].all()
                if is_a_sample and in_turn % options["stride"] == 0:
                    samples[row] = rows
                in_turn = in_turn + 1 if is_a_sample else 0
        return samples

    def _by_hour(self, allowed, options):
        """For each series, its rows by their hours. There are none if a series has an hour twice."""
        if "time" not in self.columns:
            return []
        name = options.get("series", self.group)
        series = self.columns[name] if name else np.zeros(len(allowed))
        hours = (self.columns["time"] - START).astype(int)
        own = [np.flatnonzero(allowed & (series == value)).tolist() for value in np.unique(series)]
        lines = [dict(zip(hours[rows].tolist(), rows)) for rows in own]
        return lines if list(map(len, lines)) == list(map(len, own)) else []

    def _stretches(self, allowed, options):
        """The lists of rows that a sequence may run through."""
        name = options.get("series", self.group)
        series = self.columns[name] if name else np.zeros(len(allowed))
        times = None if options["gaps"] else self.columns.get("time")
        stretches = []
        for value in np.unique(series):
            before = None
            for row in np.flatnonzero(series == value).tolist():
                if allowed[row]:
                    if before is None or (times is not None and times[row] - times[before] != np.timedelta64(1, "h")):
                        stretches.append([])
                    stretches[-1].append(row)
                before = row if allowed[row] else None
        return stretches

    def values(self, name, rows, options):
        """A field's values in the samples that have these rows."""
        values = self.columns[name][rows]
        if name == "tokens":  # a line for each sample, with a list for each of its rows
            return [
                [each[: options.get("max_length")].tolist() for each in own] for own in values.reshape(len(rows), -1)
            ]
        if name in options.get("features", {}):
            values = values[..., options["features"][name]]
        return values.astype(options.get("dtype", {}).get(name, values.dtype))
