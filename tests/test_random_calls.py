"""Random sequences of calls, as scripts make them. After each one, the promises about splits must hold.

Set ZARRLOADER_SEQUENCES to try more sequences than the suite does.
"""

import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import zarrloader as zl
from zarrloader.text import VALIDATION_NAMES, is_held_out

STEPS = 25
NAMES = ["default"] * 4 + ["other"]


def samples(start, stop):
    """Old patients come back in later appends. Each patient belongs to one site."""
    rows = np.arange(start, stop)
    patient = np.where(rows % 10 == 0, rows // 20, rows // 4)
    return {"x": rows / 7, "patient": patient, "site": patient % 3, "label": rows % 2}


def snapshot(path):
    """For each manifest, its version and each split's rows."""
    return {
        each.name: (each.version, {split: set(each.rows(split).tolist()) for split in each.splits})
        for each in zl.open(path).manifests()
    }


def union(splits, chosen=lambda name: True):
    return set().union(*(rows for name, rows in splits.items() if chosen(name)))


def trained_on(splits):
    return union(splits, lambda name: not is_held_out(name))


@dataclass
class Call:
    method: str
    options: dict = field(default_factory=dict)
    name: str = "default"

    def __call__(self, path):
        repo, options = zl.open(path), self.options
        if self.method == "split":
            repo.split(name=self.name, epochs=1, **options)
        elif self.method in ("move", "exclude"):
            getattr(repo.manifest(self.name), self.method)(**options)
        elif self.method == "append":
            zl.write(samples(**options), path, append=True)
        elif self.method == "add_fields":
            repo.add_fields({options["name"]: np.zeros(200)}, rows=slice(200))
        else:
            repo.erase(**options)

    @property
    def may_train_on_held_out_rows(self):
        within = self.options.get("within")
        return self.options.get("replace") or self.options.get("to") == "train" or (within and is_held_out(within))


def random_split(rng, keeps_patients):
    share = rng.choice([0.5, 0.75])
    ratios = {"train": share, rng.choice(["test", "test", "val"]): 1 - share}
    options = rng.choice([{"ratios": ratios}] * 4 + [{"folds": 2}, {"holdout": "site=1"}, {"by": "site"}])
    if rng.random() < 0.4:
        options["within"] = rng.choice(["train", "train", "train", "test", "all"])
    if rng.random() < 0.25:
        options["replace"] = True
    if "ratios" in options or "folds" in options:
        options["seed"] = rng.randrange(2)
        ways = [{"group": "patient"}, {"key": "patient"}, {"group": ["site", "patient"], "stratify": "label"}]
        if not keeps_patients:
            ways += [{}, {}, {"stratify": "x"}, {"ordered": True}, {"ordered": True, "gap": 3}, {"unit": "block"}]
        options |= rng.choice(ways)
    return Call("split", options, rng.choice(NAMES))


def random_call(rng, rows, keeps_patients):
    where = {"where": f"patient={rng.randrange(30)}"}
    chosen = where if keeps_patients or rng.random() < 0.5 else {"rows": rng.sample(range(rows), 5)}
    others = [
        Call("move", chosen | {"to": rng.choice(["train", "test"])}, rng.choice(NAMES)),
        Call("exclude", chosen, rng.choice(NAMES)),
        Call("append", {"start": rows, "stop": rows + rng.choice([7, 120])}),
        Call("add_fields", {"name": f"added_{rng.randrange(1000)}"}),
        Call("erase", chosen),
    ]
    return random_split(rng, keeps_patients) if rng.random() < 0.55 else rng.choice(others)


def check_held_out_rows(call, before, after):
    for name, (version, splits) in after.items():
        if call.may_train_on_held_out_rows or (name in before and before[name][0] == version):
            continue
        if name in before:
            assert not union(before[name][1], is_held_out) & trained_on(splits), name
        if name not in before or call.options.get("folds"):
            parent = before.get(call.name, before["default"])[1]
            named = VALIDATION_NAMES if "folds" in call.options else {*call.options.get("ratios", ["test"])}
            kept = union(parent, lambda split: is_held_out(split) and split not in named)  # noqa: B023
            assert not kept & trained_on(splits), name


def check_that_rows_stay(before, after, old_rows, erased):
    for name, (_, splits) in before.items():
        now = {split: {row for row in rows if row < old_rows} for split, rows in after[name][1].items()}
        expected = {split: rows - erased for split, rows in splits.items()}
        assert {s: rows for s, rows in now.items() if rows} == {s: rows for s, rows in expected.items() if rows}, name


@pytest.mark.parametrize("seed", range(int(os.environ.get("ZARRLOADER_SEQUENCES", 8))))
def test_random_calls_keep_the_promises(seed, tmp_path):
    rng, path, keeps_patients = random.Random(seed), tmp_path / "repo", seed % 2
    rows, erased, made = len(zl.write(samples(0, 200), path)), set(), []
    #: The calls that no later one has overruled.
    standing = []
    after = snapshot(path)
    for _ in range(STEPS):
        call = rng.choice(made) if made and rng.random() < 0.3 else random_call(rng, rows, keeps_patients)
        before, old_rows = after, rows
        print(call)
        try:
            call(path)
        except zl.ZarrloaderError as error:
            print("  refused:", error)
            assert snapshot(path) == before
            assert call not in standing or "has since held out" in str(error)
            continue
        after, rows = snapshot(path), len(zl.open(path))
        patient = samples(0, rows)["patient"]
        if call in standing:
            assert after == before
        if call.method == "erase" and call not in made:
            named = call.options.get("rows") or np.flatnonzero(patient == int(call.options["where"][8:])).tolist()
            erased |= set(named)

        check_held_out_rows(call, before, after)
        if call.method in ("append", "add_fields", "erase"):
            check_that_rows_stay(before, after, old_rows, erased)
        for name, (_, splits) in after.items():
            assert sum(map(len, splits.values())) == len(union(splits) - erased), name
            if keeps_patients:
                patients = [set(patient[list(own)]) for own in splits.values()]
                assert sum(map(len, patients)) == len(set().union(*patients)), name

        call(path)
        assert snapshot(path) == after
        if after != before:
            standing = [earlier for earlier in standing if not overrules(call, earlier)]
        standing.append(call)
        made.append(call)
    assert zl.open(path).verify() == []


def overrules(call, earlier):
    """Whether saying ``earlier`` again may have an effect once ``call`` has changed something."""
    if earlier.method == "erase":
        return call.method == "append"
    if earlier.method in ("append", "add_fields"):
        return False
    if call.method == "split":
        draws_again = call.options.get("replace") or "within" not in call.options or call.options["within"] == "all"
        return draws_again and call.name == earlier.name
    return earlier.method != "split" and call.method in ("move", "exclude")
