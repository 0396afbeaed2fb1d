"""Loaders and mixes under random options, against the NumPy model in ``model.py``.

To cover a new option, add a function to ``OPTIONS`` and say in the model what it means. A failure prints the seed's
options. For a longer search, set ``ZARRLOADER_MODEL_SEEDS=2000``.
"""

import json
import os
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest

import zarrloader as zl
from tests.loader.guarantees import keys_of
from tests.loader.model import CONDITIONS, Model, objects, offsets_of, pick, rows_in_a_sample
from tests.support import same_bits

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")
SEEDS = int(os.environ.get("ZARRLOADER_MODEL_SEEDS", 100))
STORES = SEEDS // 12 + 1


# Each of these takes the options so far, and returns further ones.


def subset(rng, model, options):
    return pick(rng, [{}, {"where": pick(rng, list(CONDITIONS))}]) | pick(
        rng, [{}, {"limit": int(rng.integers(8, 300))}]
    )


def order(rng, model, options):
    kinds = [{}, {}, {"shuffle": False}, {"shuffle": True, "seed": 5}, {"weights": "weight"}, {"balance": "label"}]
    return pick(rng, kinds)


def shapes(rng, model, options):
    if "tokens" not in options["fields"]:
        return {}
    return {"ragged": pick(rng, ["pad", "flat", "list"]), "max_length": pick(rng, [None, 9])}


def lengths(rng, model, options):
    return (
        pick(rng, [{}, {"group_by_length": True}]) | pick(rng, [{}, {"max_tokens": 400}]) if "ragged" in options else {}
    )


def sequences(rng, model, options):
    offsets = pick(rng, [[-1, 0, 2], [3, 1], ["-2h", "0h", "1h"], ["8h"]])
    as_offsets = {"offsets": {name: (name, offsets) for name in options["fields"]}}
    return pick(rng, [{}, {}, {"sequence": pick(rng, [2, 3, 8])}, as_offsets])


def series(rng, model, options):
    if not rows_in_a_sample(options):
        return {}
    more = {"stride": pick(rng, [1, 1, 3]), "gaps": bool(rng.random() < 0.3)}
    more |= pick(rng, [{}, {"series": "station"}, {"series": False}])
    if isinstance(offsets_of(options)[0], str):
        return more | {"gaps": False}
    # Stations that take turns have regular times only when they are told apart.
    take_turns = model.columns["station"][0] != model.columns["station"][1]
    return more | {"gaps": True} if take_turns and not more.get("series", model.group) else more


def categories(rng, model, options):
    listed = {"categories": {"label": rng.permutation(["cat", "dog", "bird", "fish"]).tolist()}}
    return pick(rng, [{}, listed]) if "label" in options["fields"] else {}


def functions(rng, model, options):
    each_sample = [] if options.get("sparse") else [{"sample_transform": lambda sample, rng: sample}]
    return pick(rng, [{}, {}, {"transform": negated}, {"augment": lambda batch, rng: negated(batch)}, *each_sample])


def negated(batch):
    return batch | {"number": -batch["number"]}


def columns(rng, model, options):
    names = [name for name in ("x", "counts") if name in options["fields"] and rng.random() < 0.4]
    features = {name: rng.permutation(model.columns[name].shape[1])[:3].tolist() for name in names}
    return {"features": features, "dtype": {name: "float32" for name in names if rng.random() < 0.5}}


def sparse_batches(rng, model, options):
    return {} if rows_in_a_sample(options) else {"sparse": bool(rng.random() < 0.3)}


def resources(rng, model, options):
    return {"threads": pick(rng, [1, 3]), "memory": pick(rng, [None, "50KB", "1MB"])}


#: The loaders of a mix have the first ones in common, and each has the others for itself.
SHARED = [shapes, sequences, columns, sparse_batches]
OWN = [subset, order, series, categories, functions, resources]
OPTIONS = [*SHARED, *OWN, lengths]


def random_options(rng, model, choosers, **options):
    for choose in choosers:
        options |= choose(rng, model, options)
    return options


def random_fields(rng):
    names = ("x", "grid", "counts", "tokens", "label", "note", "added")
    return ["number", *(name for name in names if rng.random() < 0.4)]


class Source:
    """A split under some options, with the samples that the model gives it."""

    def __init__(self, model, split, options):
        print(split, options)
        self.model, self.split, self.options = model, split, options
        self.samples = model.samples(split, options)

    def loader(self, *batch_size, **more):
        return self.model.repo.loader(self.split, *batch_size, return_rows=True, **self.options | more)

    def check_values(self, loader, batch, places):
        """``places`` are those of the batch that hold its samples."""
        if not len(places):
            return
        rows = np.array([self.samples[row] for row in batch["_row"][places]])
        for name in self.options["fields"]:
            found, expected = batch[name], self.model.values(name, rows, self.options)
            if name == "tokens":
                assert [tokens_of(batch, place, rows_in_a_sample(self.options)) for place in places] == expected
            elif name == "number":
                same_bits(found[places], -expected if self.options.keys() & {"transform", "augment"} else expected)
            elif expected.dtype == object:
                texts = found if found.dtype == object else objects([*loader.categories(name), None])[found]
                assert texts[places].tolist() == expected.tolist()
            else:
                same_bits((found.toarray() if hasattr(found, "toarray") else found)[places], expected)

    def check_epoch(self, rows, in_own_order=True):
        options, columns = self.options, self.model.columns
        assert set(rows) <= set(self.samples)
        assert len(rows) == min(len(self.samples), options.get("limit", np.inf))
        if "weights" in options:
            chosen = self._chosen()
            due = columns["weight"][chosen] * len(rows) / columns["weight"][chosen].sum()
            assert (abs(np.array([rows.count(row) for row in chosen]) - due) < 1.001).all()
        elif "balance" in options:
            drawn, present = Counter(columns["label"][rows]), Counter(columns["label"][self._chosen()])
            assert drawn[None] == present[None]
            assert np.ptp([drawn[name] for name in present if name] or [0]) <= 1
        else:
            assert len(set(rows)) == len(rows)
            if not options.get("shuffle", self.split != "test") and in_own_order and "group_by_length" not in options:
                assert rows == sorted(rows)

    def _chosen(self):
        """The samples that ``limit`` leaves, which no order changes."""
        return np.concatenate(list(self.loader(weights=None, balance=None).sampler))


def tokens_of(batch, place, sequence):
    """A list for each of a sample's rows."""
    tokens = batch["tokens"]
    if "tokens_offsets" in batch:
        edges = batch["tokens_offsets"][place * (sequence or 1) :][: (sequence or 1) + 1]
        return [tokens[start:stop].tolist() for start, stop in pairwise(edges)]
    rows = tokens[place] if sequence else [tokens[place]]
    if "tokens_length" not in batch:
        return [row.tolist() for row in rows]
    lengths = np.atleast_1d(batch["tokens_length"][place])
    assert not any(row[length:].any() for row, length in zip(rows, lengths))
    return [row[:length].tolist() for row, length in zip(rows, lengths)]


def token_count(batch):
    tokens = batch["tokens"]
    return sum(token_count({"tokens": each}) for each in tokens) if isinstance(tokens, list) else tokens.size


def read_steps(make, sources, rng, epoch, state=None, most_steps=None):
    """A pass on a random number of ranks: each step's samples, the state after them, and the rows that it may drop."""
    world_size, batch_size, last = pick(rng, [1, 2, 3]), pick(rng, [5, 16, 64]), pick(rng, ["keep", "pad", "drop"])
    world_size = min(world_size, sum(len(source.samples) for source in sources))  # more ranks are refused
    print(f"{world_size=} {batch_size=} {last=} {state=} {most_steps=}")
    ranks, states = [], set()
    for rank in range(world_size):
        with make(batch_size, last=last, rank=rank, world_size=world_size) as loader:
            loader.set_epoch(epoch)
            if state:
                loader.load_state_dict(json.loads(state))
            batches = list(islice(loader, most_steps))
            assert state or most_steps or len(batches) == len(loader)
            states.add(json.dumps(loader.state_dict()))
            for batch in batches:
                real = batch["_row"] >= 0
                assert batch.get("_valid", np.ones_like(real)).tolist() == real.tolist()
                assert "up to 400 tokens" not in repr(loader) or token_count(batch) <= 400
                for number, source in enumerate(sources):
                    source.check_values(loader, batch, np.flatnonzero(real & (batch.get("_source", 0) == number)))
        ranks.append(list(map(keys_of, batches)))
    (state,) = states
    return [sum(step, []) for step in zip(*ranks, strict=True)], state, (world_size * batch_size - 1) * (last == "drop")


def check_ranks_and_resume(make, sources, rng):
    """An epoch has one order, however it is cut into ranks, batches and runs. Returns that order."""
    epoch = int(rng.integers(3))
    with make(1000, last="keep") as alone:
        alone.set_epoch(epoch)
        expected = [key for batch in alone for key in keys_of(batch)]
    steps, state, droppable = read_steps(make, sources, rng, epoch, most_steps=pick(rng, [None, 1, 3]))
    if json.loads(state)["epoch"] == epoch:
        rest, _, droppable_later = read_steps(make, sources, rng, 0, state)
        steps, droppable = steps + rest, droppable_later if rest else max(droppable, droppable_later)
    position = 0
    for step in steps:
        assert sorted(step) == sorted(expected[position : position + len(step)])
        position += len(step)
    assert len(expected) - position <= droppable
    return expected


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [Model.random(np.random.default_rng([0, number]), folder / str(number)) for number in range(STORES)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_loader(models, seed):
    rng = np.random.default_rng([1, seed])
    model = pick(rng, models)
    options = random_options(rng, model, OPTIONS, fields=random_fields(rng))
    source = Source(model, pick(rng, ["train", "train", "test", "all"]), options)
    if source.samples is None:
        with pytest.raises(zl.ZarrloaderError, match="longest stretch|No row|both have the time|no field with a date"):
            source.loader()
    else:
        source.check_epoch(check_ranks_and_resume(source.loader, [source], rng))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_a_mix(models, seed, monkeypatch):
    rng = np.random.default_rng([2, seed])
    monkeypatch.setattr("zarrloader.loader.mixed_order._LEAST_BYTES_FOR_LANES", pick(rng, [0, 0, 1 << 30]))
    fields = [name for name in random_fields(rng) if name not in ("x", "added")]  # their widths differ between stores
    shared = random_options(rng, models[0], SHARED, fields=fields)
    of_the_mix = lengths(rng, None, shared)
    chosen = [pick(rng, models) for _ in range(pick(rng, [2, 3]))]
    sources = [Source(model, "train", random_options(rng, model, OWN, **shared)) for model in chosen]
    sources = [source for source in sources if source.samples] or [Source(models[0], "train", {"fields": fields[:1]})]
    of_the_mix = of_the_mix if "ragged" in sources[0].options else {}
    for source in (source for source in sources if "categories" in source.options):
        of_the_mix = of_the_mix | {"categories": source.options["categories"]}
    weights = pick(rng, [None, {str(number): pick(rng, [0.2, 1, 3]) for number in range(len(sources))}])
    is_nested = rng.random() < 0.3
    print(f"{of_the_mix=} {weights=} {is_nested=}")

    def make(batch_size, **settings):
        loaders = {str(number): source.loader() for number, source in enumerate(sources)}
        if not is_nested:
            return zl.mix(loaders, weights, batch_size, **of_the_mix, **settings)
        with_store = lambda batch: batch | {"store": batch["_source"]}  # noqa: E731
        inner = zl.mix(loaders, weights, transform=with_store, categories=of_the_mix.get("categories"))
        flattened = lambda batch: batch | {"_source": np.where(batch["_row"] < 0, -1, batch["store"])}  # noqa: E731
        return zl.mix({"inner": inner}, None, batch_size, transform=flattened, **of_the_mix, **settings)

    keys = check_ranks_and_resume(make, sources, rng)
    for number, source in enumerate(sources):
        rows = [row for own, row in keys if own == number]
        if weights:
            assert abs(len(rows) - len(keys) * weights[str(number)] / sum(weights.values())) <= 2
        else:
            source.check_epoch(rows, in_own_order=False)
