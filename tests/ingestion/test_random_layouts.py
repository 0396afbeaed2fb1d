"""A known table of samples, laid out at random over folders, file names and groups."""

import itertools
import os
import random
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import zarrloader as zl
from tests.support import everything

LAYOUTS = int(os.environ.get("ZARRLOADER_LAYOUTS", 120))
FIELD_NAMES = [("x", "y"), ("images", "masks"), ("inputs", "targets"), ("data", "labels"), ("eeg", "stage"), ("a", "b")]
SHAPES = [((4, 5), ()), ((6,), ()), ((4, 5), (4, 5)), ((7,), (2,)), ((4, 5, 3), (4, 5))]
NAMES = {"split": [["train", "test"], ["train", "val", "test"]], "label": [["cat", "dog"], ["ant", "bee", "wasp"]]}
NUMBERED = {"id": ["{}", "s{}", "sample_{}"], "part": ["{}", "part{}", "shard_{}"]}
FOLDER, FILE, GROUP = PLACES = ("folder", "file", "group")


@dataclass
class Layout:
    """``levels`` gives, for the folders, the file's name and the groups, what varies there and in which order."""

    fields: dict
    values: dict
    levels: dict
    spellings: dict
    container: str
    uneven: bool

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        fields = dict(zip(rng.choice(FIELD_NAMES), rng.choice(SHAPES)))
        values = {key: rng.choice(options) for key, options in NAMES.items() if rng.random() < 0.5}
        if counter := rng.choice(["id", "id", "part", "part", None]):
            values[counter] = [str(number) for number in range(9, 9 + rng.randint(3, 5))]
        if "label" in values and rng.random() < 0.5:
            fields.popitem()
        varying = [*values, *["field"] * (len(fields) > 1)]
        rng.shuffle(varying)
        places = {key: rng.choice(PLACES) for key in varying}
        levels = {place: [key for key in varying if places[key] == place] for place in PLACES}
        container = rng.choice(["h5", "npz"] if levels[GROUP] else ["npy", "npy", "h5"])
        spellings = {counter: rng.choice(NUMBERED[counter])} if counter else {}
        return cls(fields, values, levels, spellings, container, rng.random() < 0.5)

    def where(self, field, values):
        """A file and a variable. With placeholders for values, that is the pattern."""
        words = {key: self.spellings.get(key, "{}").format(value) for key, value in values.items()} | {"field": field}
        folders, stem, groups = ([words[key] for key in self.levels[place]] for place in PLACES)
        file = "/".join([*folders, f"{'_'.join(stem) or 'all'}.{self.container}"])
        return file, ("/" if self.container == "h5" else "_").join(groups) or "values"

    def write(self, folder):
        """Returns the table: for each sample, its fields' values, and its split and class."""
        rng, files, table = np.random.default_rng(0), defaultdict(dict), []
        for combination in itertools.product(*self.values.values()):
            values = dict(zip(self.values, combination))
            rows = 1 if "id" in values else 8 + self.uneven * int(rng.integers(0, 4))
            arrays = [rng.standard_normal((rows, *shape)).astype("f4") for shape in self.fields.values()]
            for field, array in zip(self.fields, arrays):
                file, variable = self.where(field, values)
                files[file][variable] = array[0] if "id" in values else array
            notes = [values[key] for key in NAMES if key in values]
            table += [(*(array[row].tobytes() for array in arrays), *notes) for row in range(rows)]
        for name, variables in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if self.container == "h5":
                with h5py.File(folder / name, "w") as file:
                    file.update(variables)
            elif self.container == "npz":
                np.savez(folder / name, **variables)
            else:
                np.save(folder / name, variables["values"])
        return table

    def patterns(self):
        placeholders = {key: f"{{{key}}}" for key in self.values}
        found = {field: self.where(field, placeholders) for field in self.fields}
        return {name: file if self.container == "npy" else f"{file}::{inner}" for name, (file, inner) in found.items()}


def holds(path, layout, table):
    """Whether some of the store's fields, under any names and in any order of rows, are the table."""
    repo = zl.open(path)
    columns = {
        name: [value if isinstance(value, str) else np.asarray(value).tobytes() for value in values]
        for name, values in everything(repo).items()
    }
    wanted = list(zip(*table))
    shapes = list(layout.fields.values())
    names = [next((name for name in columns if sorted(columns[name]) == sorted(each)), None) for each in wanted]
    if None in names or [repo.fields[name].shape for name in names[: len(shapes)]] != shapes:
        return False
    declared = set(repo.manifest().splits) == set(layout.values.get("split", ["all"]))
    return declared and sorted(zip(*(columns[name] for name in names))) == sorted(table)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def drop_litter(names, rows, rng):
    """Into any folders. It names the files, shares their stems and has as many lines as there are rows."""
    litter = {
        "README.txt": names,
        "LICENSE": range(rows),
        ".labels.csv": names,
        "SHA256SUMS": [f"{0:064x}  {name}" for name in names],
        f"{Path(names[0]).stem}.log": names,
        f"{Path(names[-1]).stem}.py": range(rows),
        "log.csv": ["step,loss", *(f"{row},0.5" for row in range(rows))],
    }
    for name in rng.sample(sorted(litter), 3):
        write_lines(Path("data", rng.choice(["", *(os.path.dirname(name) for name in names)]), name), litter[name])
    Image.new("L", (4, 4)).save("data/preview.png")


def drop_stray(names, rows, rng):
    """Returns a value that a store must have if it has used the stray."""
    kind, folder = rng.choice(["labels", "list", "samples"]), Path("data", rng.choice(["", os.path.dirname(names[0])]))
    if kind == "labels":
        by_name = len(names) > 1 and rng.random() < 0.7
        lines = [f"{name},stray" for name in names] if by_name else ["stray"] * rows
        write_lines(folder / rng.choice(["info.csv", "annotations.csv", "extra.txt"]), ["file,kind"] * by_name + lines)
        return "stray"
    if kind == "list":
        write_lines(folder / "holdout.txt", rng.sample(names if len(names) > 1 else range(rows), 2))
        return "holdout"
    further = Path("data", rng.choice(["more", "more/deeper", "batch2"]), rng.choice(["z1", Path(names[0]).stem]))
    further.parent.mkdir(parents=True)
    return shutil.copy(Path("data", names[0]), f"{further}{Path(names[0]).suffix}").removeprefix("data/")


@pytest.mark.parametrize("seed", range(LAYOUTS))
def test_a_layout_comes_back(tmp_path, ingest, seed):
    layout = Layout.drawn(seed)
    table = layout.write(tmp_path / "data")
    names = sorted(str(path.relative_to("data")) for path in Path("data").rglob("*.*"))
    drop_litter(names, len(table), random.Random(seed))
    zl.ingest("data", "explicit", fields=layout.patterns(), sample_axis="none" if "id" in layout.values else 0)
    assert holds("explicit", layout, table) and zl.open("explicit").verify(sources=True) == []

    status, commands = ingest("zarrloader ingest data --to repo")
    said = f"{layout.patterns()} {layout.fields}\n{ingest.said}"
    assert "would be passed over" not in said, said
    right = status == 0 and holds("repo", layout, table)
    guessed_id = zl.open("repo").info()["id"] if "The sources are read with" in said else None
    for number, command in enumerate(commands):
        assert ingest(command if status == 0 else f"{command} --overwrite")[0] == 0, (said, command, ingest.said)
        assert number or guessed_id in (None, zl.open("repo").info()["id"]), said
        right = right or holds("repo", layout, table)
    assert right, said


@pytest.mark.parametrize("seed", range(LAYOUTS // 3))
def test_a_stray_file_is_used_or_stops_the_run(tmp_path, ingest, seed):
    table = Layout.drawn(seed).write(tmp_path / "data")
    rows = zl.inspect("data")["rows"] or len(table)
    names = sorted(str(path.relative_to("data")) for path in Path("data").rglob("*.*"))
    mark = drop_stray(names, rows, random.Random(f"stray {seed}"))
    status, commands = ingest("zarrloader ingest data --to repo")
    said = f"{names} {mark}\n{ingest.said}"
    if status == 0:
        repo = zl.open("repo")
        texts = [repo.categories(name) for name, field in repo.fields.items() if field.kind == "category"]
        assert any(mark in list(values) for values in texts), said
    for command in commands if status else ():
        assert ingest(command.replace("ingest", "inspect", 1))[0] == 0, (said, command, ingest.said)
