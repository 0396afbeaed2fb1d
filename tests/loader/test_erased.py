"""No loader gives an erased row, and no state that had one goes on."""

import numpy as np
import pytest

import zarrloader as zl
from tests.loader.guarantees import epoch_of

ROWS = np.arange(120)
KINDS = [{}, {"limit": 30}, {"weights": 1 + ROWS % 3}, {"balance": "label"}, {"sequence": 4}]


@pytest.fixture
def repo(tmp_path):
    """The rows up to 79 are train."""
    repo = zl.write({"x": ROWS + 1, "label": ROWS % 2, "station": ROWS % 4}, tmp_path / "r")
    repo.split(holdout="x>80")
    return repo


def loader_of(repo, split="train", **options):
    return repo.loader(split, 8, return_rows=True, **options)


@pytest.mark.parametrize("options", KINDS, ids=lambda options: "".join(options))
@pytest.mark.parametrize("manifest", ["default", "default@1"])
def test_no_sample_has_an_erased_row(repo, manifest, options):
    repo = repo.erase(rows="10-29")
    values = np.concatenate([batch["x"].ravel() for batch in loader_of(repo, "all", manifest=manifest, **options)])
    assert np.isin(values - 1, np.delete(ROWS, range(10, 30))).all()


@pytest.mark.parametrize("mixed", [False, True])
def test_a_loader_that_has_kept_its_rows_refuses_its_next_pass(repo, mixed):
    loader = zl.mix({"only": loader_of(repo)}) if mixed else loader_of(repo)
    epoch_of(loader)
    zl.open(repo.path).erase(rows=[3])
    with pytest.raises(zl.ZarrloaderError, match="1 row of 'train' .* erased"):
        next(iter(loader))
    with pytest.raises(zl.ZarrloaderError, match="erased"):
        repo.dataset("train")


@pytest.mark.parametrize("options", [*KINDS, {"manifest": "default@2"}], ids=lambda options: "".join(options))
def test_a_state_goes_on_unless_its_split_has_lost_rows(repo, options):
    loader = loader_of(repo, **options)
    expected = epoch_of(loader)[8:]
    loader.set_epoch(0)
    state = loader.state_dict(consumed=1)

    resumed = loader_of(repo.erase(rows=[100]), **options)
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == expected
    with pytest.raises(zl.ZarrloaderError, match="1 row of its 'train' got erased"):
        loader_of(repo.erase(rows=[3]), **options).load_state_dict(state)


def test_a_state_from_between_two_erases_finds_its_version(repo):
    loader = loader_of(repo.erase(rows=[3]))
    state, expected = loader.state_dict(), epoch_of(loader)
    repo.erase(rows=[100]).manifest().exclude(rows=[50])
    resumed = loader_of(repo)
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == expected
    with pytest.raises(zl.ZarrloaderError, match="got erased"):
        loader_of(repo.erase(rows=[4])).load_state_dict(state)


def test_a_mix_names_the_source_that_has_lost_rows(repo):
    state = zl.mix({split: loader_of(repo, split) for split in ("train", "test")}).state_dict()
    repo = repo.erase(rows=[100])
    with pytest.raises(zl.ZarrloaderError, match="source 'test'.*erased"):
        zl.mix({split: loader_of(repo, split) for split in ("train", "test")}).load_state_dict(state)


@pytest.mark.parametrize("erased", [[41], list(range(1, 120, 4)), list(range(40, 48))], ids=["row", "series", "turns"])
def test_series_that_take_turns_end_only_at_their_own_erased_rows(repo, erased):
    loader = loader_of(repo.erase(rows=erased), sequence=3, series="station", shuffle=False)
    assert epoch_of(loader) == [row for row in range(72) if not {row, row + 4, row + 8} & set(erased)]


def test_a_state_of_series_that_take_turns_outlasts_a_held_out_series(repo):
    repo.split(holdout="station=2", replace=True)
    loader = loader_of(repo, sequence=3, series="station")
    state, expected = loader.state_dict(), epoch_of(loader)
    resumed = loader_of(repo.erase(where="station=2"), sequence=3, series="station")
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == expected
