"""Tables as public data sets ship them. Each comes out right unasked, or by the first command that is printed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import everything, same_values

NOISE = np.random.default_rng(0).normal(size=(12, 120)).round(4)


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture
def newcomer(ingest):
    def run(arguments, stops_at=None):
        status, commands = ingest(f"zarrloader ingest {arguments} --to r")
        assert bool(status) == bool(stops_at), ingest.said
        if stops_at:
            assert stops_at in ingest.said
            assert ingest(commands[0])[0] == 0, ingest.said
        return zl.open("r")

    return run


def test_question_marks_are_missing_by_the_first_command_and_in_appends(newcomer):
    lines = ["Date;Power;Volt", "16/12/2006;4.216;234.84", "17/12/2006;?;?", "18/12/2006;5.36;233.63"]
    write("power.txt", lines)
    newcomer("power.txt", stops_at="line 3: '?'")
    write("power.txt", [*lines, "19/12/2006;?;230.5"])
    repo = zl.ingest("power.txt", "r", append=True)
    same_values(everything(repo), {"Power": [4.216, np.nan, 5.36, np.nan], "Volt": [234.84, np.nan, 233.63, 230.5]})
    assert repo.verify(sources=True) == []


def test_a_sentinel_is_mentioned_with_its_command(ingest):
    write("air.csv", ["t;co", "1;2,6", "2;-200", "3;2,2", "4;-200,0"])
    _, commands = ingest("zarrloader ingest air.csv --to r")
    assert ingest(commands[0])[0] == 0
    same_values(everything(zl.open("r")), {"co": [2.6, np.nan, 2.2, np.nan]})
    assert len(zl.ingest("air.csv", "r", missing=-200)) == 4  # a repeated call


def test_a_report_grows_above_its_footer(newcomer):
    rows = ["north,1.5", "south,2", "east,4"]
    write("report.csv", ["site,v", *rows[:2], "Average,1.75"])
    newcomer("report.csv", stops_at="line 4")
    write("report.csv", ["site,v", *rows, "Average,2.5"])
    same_values(everything(zl.ingest("report.csv", "r", append=True)), {"site": ["north", "south", "east"]})
    write("more.csv", ["site,v", "west,3", "centre,5"])
    with pytest.raises(zl.ZarrloaderError, match="more.csv: line 3 .* looks like a row"):
        zl.ingest("more.csv", "r", append=True)
    assert len(zl.ingest("more.csv", "r", append=True, footer=0)) == 5


def test_a_target_that_only_the_training_table_has_is_no_feature_and_nor_is_an_id(newcomer):
    table = pd.DataFrame(NOISE).add_prefix("V").assign(TransactionID=range(12), isFraud=np.arange(12) % 2)
    Path("d").mkdir()
    table[:6].to_csv("d/train.csv", index=False)
    table[6:9].drop(columns="isFraud").to_csv("d/test.csv", index=False)
    table[9:].to_csv("train2.csv", index=False)
    repo = newcomer("d")
    order = everything(repo, "TransactionID")
    same_values(everything(repo), {"x": NOISE[order], "isFraud": np.where(order < 6, order % 2, np.nan)})
    zl.ingest("d", "star", fields={"x": "*"})
    assert zl.ingest("train2.csv", "star", append=True).fields["x"].shape == (120,)


def test_features_labels_and_subjects_are_paired(newcomer):
    for split, rows in (("test", slice(5)), ("train", slice(5, 12))):
        Path("d", split).mkdir(parents=True)
        np.savetxt(f"d/{split}/X_{split}.txt", NOISE[rows], "%16.7e", "")
        np.savetxt(f"d/{split}/y_{split}.txt", np.arange(12)[rows] % 3, "%d")
        np.savetxt(f"d/{split}/subject_{split}.txt", np.arange(12)[rows] // 4, "%d")
    repo = newcomer("d")
    same_values(everything(repo), {"X": NOISE, "y": np.arange(12) % 3, "subject": np.arange(12) // 4})
    assert repo.manifest().splits == {"test": 5, "train": 7}


@pytest.mark.parametrize("pixels", [False, True])
def test_classes_before_the_series_of_a_table_without_a_header(newcomer, pixels):
    x = np.random.default_rng(0).integers(0, 256, (12, 256)) if pixels else NOISE
    write("Wave_TRAIN.tsv", ["\t".join(map(str, [number % 2 + 1.0, *row])) for number, row in enumerate(x)])
    same_values(everything(newcomer("Wave_TRAIN.tsv")), {"x": x, "column1": np.arange(12) % 2 + 1.0})


def test_tables_without_a_header_must_have_one_width(tmp_path, refused):
    write(tmp_path / "train.tsv", ["0\t5\t7\t9", "1\t6\t8\t3"])
    write(tmp_path / "test.tsv", ["5\t7\t9", "6\t8\t3"])
    refused(tmp_path, "do not continue one another")


def test_listed_columns_lie_side_by_side_with_categories_as_codes(newcomer):
    write("a.csv", ["age,income,city,y", "30,1.5,Rome,0", "40,2.5,Oslo,1", "50,3.5,Rome,1"])
    write("b.csv", ["age,income,city,y", "60,4.5,Bern,0", "70,5.5,,1", "80,6.5,Rome,1"])
    newcomer("a.csv --field x=age,city,income --field city=city")
    repo = zl.ingest("b.csv", "r", append=True)
    assert repo.feature_names("x") == ["age", "city", "income"]
    same_values({"codes": everything(repo, "x")[:, 1]}, {"codes": [1, 0, 1, 2, np.nan, 1]})
    assert list(repo.categories("city")) == ["Oslo", "Rome", "Bern"]
    assert repo.verify(sources=True) == []
    with pytest.raises(zl.ZarrloaderError, match="Did you mean 'city'"):
        zl.ingest("a.csv", "other", fields={"x": "age,citty"})


def test_a_star_in_dtype_is_every_float_field(newcomer):
    write("a.csv", ["n,a,b,word", "1,0.1,0.2,u"])
    fields = newcomer("a.csv --dtype '*=float32' --dtype b=float64").fields
    assert [fields[name].dtype for name in "nab"] == [np.int64, np.float32, np.float64]
    zl.write({"n": np.arange(2), "a": np.array([0.1, 0.2])}, "w", dtype={"*": "float32"})
    written = zl.write({"n": np.arange(1), "a": np.array([0.3])}, "w", append=True)
    assert written.fields["n"].dtype == np.int64
    assert everything(written, "a").tolist() == np.array([0.1, 0.2, 0.3], "f4").tolist()
    with pytest.raises(zl.ZarrloaderError, match="every float field"):
        zl.ingest("a.csv", "other", dtype={"*": "int8"})


@pytest.mark.parametrize("options", [{"header": 1}, {"missing": "?"}, {"header": -1}, {"missing": {"a": "?"}}])
def test_options_that_cannot_apply_are_refused(tmp_path, refused, options):
    np.save(tmp_path / "a.npy", NOISE)
    refused(tmp_path / "a.npy", next(iter(options)), **options)


def test_endings_name_the_splits_as_uci_has_them(newcomer):
    write("adult/adult.data", [f"{20 + number}, Private, <=50K" for number in range(5)])
    write("adult/adult.test", [f"{40 + number}, Private, >50K" for number in range(3)])
    write("adult/adult.names", ["age: continuous."])
    write("adult/Index", ["Index of adult", "10 Aug 1996 397 adult.data", "10 Aug 1996 200 adult.test"])
    repo = newcomer("adult")
    assert repo.read(repo.manifest().rows("test"), "column1")["column1"].tolist() == [40, 41, 42]
    assert len(repo.manifest().rows("train")) == 5
