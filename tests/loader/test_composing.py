"""Options together: every pair of them, mixes of mixes, each loader's own functions, and given categories."""

from itertools import combinations

import numpy as np
import pytest
from scipy import sparse

import zarrloader as zl
from tests.loader.guarantees import epoch_of, keys_of
from tests.support import same_bits, small_write
from tests.support.uneven import as_pillow_sees, encoded, picture, sequences

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")

ROWS = 60
TOKENS = sequences(ROWS, longest=9)
X = np.arange(ROWS * 2, dtype="f4").reshape(ROWS, 2)
LABELS = np.array(["cat", "dog", "bird"] * (ROWS // 3))
OPTIONS = {
    "shuffle": False,
    "seed": 3,
    "last": "pad",
    "sparse": True,
    "balance": "label",
    "weights": np.arange(ROWS) % 3,
    "where": "source_row>4",
    "limit": 20,
    "features": {"counts": [1, 0]},
    "dtype": {"x": "float64"},
    "categories": {"label": ["dog", "bird", "cat"]},
    "sequence": 3,
    "ragged": "list",
    "max_length": 5,
    "pad_multiple": 4,
    "group_by_length": True,
    "max_tokens": 60,
    "sample_transform": lambda sample, rng: sample,
    "transform": dict,
    "augment": lambda batch, rng: batch,
    "memory": "20KB",
}
WITHOUT_MEANING = [
    {"balance", "weights"},
    {"shuffle", "balance"},
    {"shuffle", "weights"},
    {"sparse", "sequence"},
    {"sparse", "sample_transform"},
    {"ragged", "pad_multiple"},
]


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    data = {"x": X, "counts": sparse.csr_array(np.eye(ROWS, 40)), "tokens": TOKENS, "label": LABELS}
    return small_write(data, tmp_path_factory.mktemp("composing") / "repo")


@pytest.mark.parametrize("pair", list(combinations(OPTIONS, 2)), ids="-".join)
def test_every_pair_works_alone_and_in_a_mix_or_is_refused_by_name(repo, pair):
    options = {name: OPTIONS[name] for name in pair} | {"return_rows": True}
    if set(pair) in WITHOUT_MEANING:
        with pytest.raises(zl.ZarrloaderError) as refusal:
            repo.loader(**options)
        assert all(name in str(refusal.value) for name in pair)
        return
    alone = repo.loader("all", 16, **options)
    mixed = zl.mix({"one": repo.loader("all", 16, **options), "two": repo.loader("all", 16, **options)})
    rows = sorted(epoch_of(alone))
    batches = list(mixed)
    assert sorted(key for batch in batches for key in keys_of(batch)) == [(n, row) for n in (0, 1) for row in rows]
    for batch in batches:
        real = batch["_row"] >= 0
        wanted = batch["_row"][real, None] + np.arange(3) if "sequence" in pair else batch["_row"][real]
        assert batch["x"][real].tolist() == X[wanted].tolist()
        assert np.array(mixed.categories("label"))[batch["label"][real]].tolist() == LABELS[wanted].tolist()


def test_a_mix_of_mixes_multiplies_the_shares_and_resumes(repo):
    def make():
        a, b, c = (repo.loader(fields="x", return_rows=True, where=f"label={name}") for name in LABELS[:3])
        inner = zl.mix({"a": a, "b": b}, {"a": 3, "b": 1})
        return zl.mix({"inner": inner, "c": c}, {"inner": 2, "c": 1}, batch_size=12)

    keys = epoch_of(make())
    assert np.bincount([row % 3 for _, row in keys]).tolist() == [30, 10, 20]
    assert all(source == (row % 3 == 2) for source, row in keys)
    first, resumed = make(), make()
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert epoch_of(resumed) == keys[12:]
    assert list(first.state_dict()["sources"]) == ["inner/a", "inner/b", "c"]


@pytest.mark.parametrize("processes", [0, 1])
def test_each_loader_transforms_its_own_rows_and_then_the_mix_all(repo, processes):
    def adding(amount):
        return lambda batch: batch | {"x": batch["x"] + amount}

    def of(**options):
        return repo.loader(fields=["x", "tokens"], return_rows=True, processes=processes, **options)

    loaders = {"a": of(transform=adding(1000)), "b": of(), "c": of(augment=lambda batch, rng: adding(2000)(batch))}
    with zl.mix(loaders, batch_size=7, last="pad", transform=lambda batch: batch | {"x": 2 * batch["x"]}) as mixed:
        batches = list(mixed)
    assert sum(batch["_valid"].sum() for batch in batches) == 3 * ROWS
    for batch in batches:
        for place, (source, row) in enumerate(keys_of(batch)):
            same_bits(batch["x"][place], 2 * (X[row] + [1000, 0, 2000][source]))
            assert batch["tokens"][place, : batch["tokens_length"][place]].tolist() == TOKENS[row].tolist()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda batch: batch["x"], "must return a dict"),
        (lambda batch: batch | {"y": batch["x"]}, "y for only some sources"),
        (lambda batch: {"x": batch["x"][:1]}, "without an entry for each sample"),
        (lambda batch: {"x": batch["x"][:, 0]}, "different numbers of axes"),
    ],
)
def test_results_that_make_no_batch_are_refused(repo, function, words):
    mixed = zl.mix({"a": repo.loader(fields="x", transform=function), "b": repo.loader(fields="x")})
    with pytest.raises(zl.ZarrloaderError, match=words):
        list(mixed)


def test_given_categories_decide_the_codes(repo):
    wanted = ["fish", "dog", "bird", "cat"]
    options = {"fields": "label", "categories": {"label": wanted}}
    loader = repo.loader(shuffle=False, **options)
    assert loader.categories("label") == wanted
    assert next(iter(loader))["label"][:3].tolist() == [3, 1, 2]
    assert repo.dataset(**options)[1]["label"] == 1
    mixed = zl.mix({"a": repo.loader(fields="label", shuffle=False)}, categories={"label": wanted})
    assert next(iter(mixed))["label"][:3].tolist() == [3, 1, 2]


def test_a_category_may_be_left_out_only_if_no_row_has_it(repo):
    options = {"fields": "label", "categories": {"label": ["dog", "cat"]}, "shuffle": False}
    with pytest.raises(zl.ZarrloaderError, match="lack 'bird', which rows of 'all' have"):
        repo.loader(**options)
    assert next(iter(repo.loader(where="label!=bird", **options)))["label"][:2].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("categories", "words"),
    [
        ({"x": ["a"]}, "for categorical fields"),
        ({"label": "cat"}, "list of texts"),
        ({"label": {"cat", "dog", "bird"}}, "list of texts"),
        ({"label": ["cat", "dog", "bird", "cat"]}, "'cat' more than once"),
        ({"lable": ["cat"]}, "Did you mean 'label'"),
    ],
)
def test_categories_that_are_no_list_are_refused(repo, categories, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        repo.loader(categories=categories)


def test_sequences_of_images_are_decoded_frame_by_frame(tmp_path):
    frames = [encoded(picture(number)) for number in range(6)]
    repo = zl.write({"frame": frames}, tmp_path / "repo", dtype={"frame": "rgb"})
    (batch,) = repo.loader(sequence=3, shuffle=False)
    assert batch["frame_shape"].shape == (4, 3, 3)
    for sample, step in np.ndindex(4, 3):
        height, width, _ = batch["frame_shape"][sample, step]
        same_bits(batch["frame"][sample, step, :height, :width], as_pillow_sees(frames[sample + step]))
    assert next(iter(repo.loader(sequence=3, image_size=(4, 5))))["frame"].shape == (4, 3, 4, 5, 3)


def test_standardising_leaves_the_padding_of_sequences_at_zero(repo):
    loader = repo.loader(fields="tokens", sequence=2, shuffle=False, transform=repo.stats("tokens").standardise)
    batch, values = next(iter(loader)), np.concatenate(TOKENS)
    for sample, step in np.ndindex(5, 2):
        own = TOKENS[sample + step]
        expected = np.pad((own - values.mean()) / values.std(), (0, batch["tokens"].shape[2] - len(own)))
        np.testing.assert_allclose(batch["tokens"][sample, step], expected, atol=0.01)


@pytest.mark.parametrize("as_a_mix", [False, True])
def test_a_resumed_run_gets_no_later_test_rows_that_it_trains_on(tmp_path, as_a_mix):
    repo = zl.write({"x": np.arange(1000.0)}, tmp_path / "repo")
    repo.split({"train": 0.8, "test": 0.2})

    def training():
        return zl.mix({"a": repo.loader("train")}) if as_a_mix else repo.loader("train")

    state = training().state_dict()
    repo.split({"train": 0.5, "test": 0.5}, seed=7, replace=True)
    made_before = repo.loader("test")
    training().load_state_dict(state)
    for use in (lambda: list(made_before), lambda: list(repo.loader("test")), lambda: repo.dataset("test")):
        with pytest.raises(zl.ZarrloaderError, match="manifest='default@2'"):
            use()
    assert sum(len(batch["x"]) for batch in repo.loader("test", manifest="default@2")) == 200


def test_a_mix_refuses_to_override_a_sources_categories(tmp_path):
    cats, dogs = (zl.write({"label": [name] * 9}, tmp_path / name) for name in ("cat", "dog"))
    own = {"label": ["dog", "cat"]}
    with pytest.raises(zl.ZarrloaderError, match="'dogs' was given categories for label"):
        zl.mix({"cats": cats.loader(), "dogs": dogs.loader(categories=own)})
    assert zl.mix({"dogs": dogs.loader(categories=own), "cats": cats.loader()}).categories("label") == own["label"]
