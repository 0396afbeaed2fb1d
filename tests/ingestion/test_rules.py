"""The rules of guessing, on inventories in memory. A new arrangement gets a line here."""

from collections import Counter

import pytest

from tests.support.inventories import guessed, inventory
from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.file_pairs import APART, PAIRED
from zarrloader.ingestion.guess.guesser import guess_interpretation, suggestions_with
from zarrloader.ingestion.guess.repeated_variables import FIELDS, ROWS
from zarrloader.ingestion.guess.sample_or_batch import BATCH, SAMPLE
from zarrloader.ingestion.guess.suggestions import Undecided
from zarrloader.ingestion.request import make_request

GRID = (6, 5)


def values_of(reading, name):
    if name in reading.folders:
        return dict(Counter(reading.folders[name]))
    return dict(Counter(group.placeholders[name] for group, _ in reading.groups))


@pytest.mark.parametrize(
    ("files", "answer", "confidence", "because"),
    [
        # Which files pair
        (["<images,masks>/<1,2>.png"], PAIRED, "sure", "input and target"),
        ({"<x,y>_<1,2>.npy": (9,)}, PAIRED, "sure", "input and target"),
        (["<a,b>.png", "<a,b>.cls"], PAIRED, "sure", "endings"),
        ({"z/<1979,1980>.nc": "z", "q/<1979,1980>.nc": "q"}, PAIRED, "sure", "own quantity"),
        ({"t2m_<north,south>.nc": "t2m"}, APART, "likely", "same quantity"),
        (["<clean,noisy>/<1,2>.wav"], PAIRED, "likely", "suggest fields"),
        (["<a,b>/<blur,sharp>/<1,2>.png"], PAIRED, "likely", "worse and better"),
        (["<one,two>/<mixture,vocals,drums>.wav"], PAIRED, "likely", "mixture"),
        ({"eeg.npy": GRID, "stage.npy": (6,)}, PAIRED, "likely", "could not be joined"),
        (["<cat,dog>/<1,2>.jpg"], APART, "likely", "equal numbers"),
        # Which variables repeat
        ({"a.h5": {"demo_<0,1>/obs": GRID}}, ROWS, "sure", "samples or parts"),
        ({"a.h5": {"g<0,1>/image": GRID, "g<0,1>/label": ()}}, ROWS, "sure", "single value"),
        ({"a.npz": {"arr_<0,1,2,3>": GRID}}, ROWS, "likely", "many"),
        ({"a.npz": {"cat": GRID, "dog": (7, 5)}}, ROWS, "likely", "one type"),
        ({"a.npz": {"view<1,2>": GRID}}, FIELDS, "likely", "views"),
        # What a level means
        (["<train,test>/<1,2>.jpg"], "the field split", "sure", "named as splits"),
        (["audio/fold<1,2>/<1,2>.wav"], "the field fold", "sure", "folds"),
        (["<train,test>/images/<1,2>.jpg"], "no field", "sure", "what the files are"),
        (["a/<abbey,alley>/1.jpg", "b/bar/1.jpg"], "no field", "sure", "initials"),
        (["<north,south>/<cat,dog>/1.jpg"], "the field label", "likely", "words that recur"),
        (["<8863,9022>/<0,1>/a.png"], "the field label", "likely", "0 and 1"),
        (["<train,test>_<1,2>.png"], "the field split", "sure", "mentions a split"),
        (["<cat,dog>.<1,2>.jpg"], "the field label", "likely", "a word and a number"),
        # A sample or a batch
        ({"a.npy": (3, 4), "b.npy": (5, 6), "c.npy": (7, 8)}, SAMPLE, "sure", "cannot be stacked"),
        ({"<1,2>.npz": {"image": (8, 9, 3), "mask": (8, 9)}}, SAMPLE, "likely", "mask of its size"),
        ({"<1,2>.npz": {"x": GRID, "label": ()}}, SAMPLE, "likely", "one label"),
        ({"<1,2>.npy": GRID}, BATCH, "likely", "nothing gives"),
        ({"x_<1,2>.npy": GRID, "y_<1,2>.npy": (6,)}, BATCH, "likely", "entry for each row"),
        ({"x_<1,2>.npy": GRID, "y_<1,2>.npy": (2,)}, SAMPLE, "likely", "no length in common"),
    ],
)
def test_a_rule_gives_its_answer_and_its_reason(files, answer, confidence, because):
    found = [(each.answer, each.confidence) for each in guessed(files).reasons if because in each.because]
    assert found == [(answer, confidence)]


PUBLISHED = {
    "a class in the name": (
        ["train/<cat,dog>.<0,1>.jpg", "test1/<1,2,3>.jpg"],
        {"label": {"cat": 2, "dog": 2, "": 3}, "split": {"train": 4, "test": 3}},
    ),
    "the same, unpacked twice": (
        ["train/train/<cat,dog>.<0,1>.jpg", "test1/test1/1.jpg"],
        {"label": {"cat": 2, "dog": 2, "": 1}},
    ),
    "classes of several words, with masks": (
        ["images/<pug,great_dane>_<1,2>.jpg", "annotations/trimaps/<pug,great_dane>_<1,2>.png"],
        {"label": {"pug": 2, "great_dane": 2}},
    ),
    "a flat split": (["train/<ant,bee>/1.jpg", "val/<1,2>.jpg"], {"label": {"ant": 1, "bee": 1, "": 2}}),
    "a split in a folder of images": (
        ["train/<n1,n2>/images/1.jpg", "<val,test>/images/1.jpg"],
        {"label": {"n1": 1, "n2": 1, "": 2}},
    ),
    "an unknown class": (["train/<ant,bee>/1.jpg", "test/unknown/1.jpg"], {"label": {"ant": 1, "bee": 1, "": 1}}),
    "a real class called unknown": (["<train,test>/<yes,unknown>/1.wav"], {"label": {"yes": 2, "unknown": 2}}),
    "splits beside a query": (
        ["box_train/1.jpg", "box_test/<2,3>.jpg", "query/4.jpg"],
        {"split": {"box_train": 1, "box_test": 2, "query": 1}},
    ),
    "masks glued to the split": (["<train,val><,annot>/<a,b>.png"], {"split": {"train": 2, "val": 2}}),
    "several masks in one folder": (
        [
            "left/<train,val>/<ulm,bonn>/<1,2>_leftImg8bit.png",
            "gt/<train,val>/<ulm,bonn>/<1,2>_gt_<color,labelIds>.png",
        ],
        {"split": {"train": 4, "val": 4}},
    ),
    "a file for each split and variable": (
        {"train/X_train.npy": GRID, "train/<y,subject>_train.npy": (6,)}
        | {"test/X_test.npy": (4, 5), "test/<y,subject>_test.npy": (4,)},
        {"split": {"train": 1, "test": 1}},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_classes_and_splits_as_they_are_published(name):
    files, expected = PUBLISHED[name]
    reading = guessed(files)
    assert {field: values_of(reading, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("files", "fields"),
    [
        (["<IMG,DSC>_<1,2>.jpg"], {}),
        (["<jan,feb>_<1,2>.jpg"], {}),
        ({"t2m_<jan,feb,mar>.nc": "t2m"}, {}),
        (["<0001,22.05,22.06,take 2.0 final>.<png,cls>"], {"image": "{_}.png", "cls": "{_}.cls"}),
        (["<a,b.1>.<jpg,seg.png>"], {"jpg": "{_}.jpg", "seg_png": "{_}.seg.png"}),
        (
            ["<train,test>/images/<a,b>.png", "train/masks/<a,b>.png"],
            {"images": "{split}/images/{_}.png", "masks": "{split}/masks/{_}.png?"},
        ),
        (
            ["train/good/<0,1>.png", "test/<good,crack,hole>/<0,1>.png", "ground_truth/<crack,hole>/<0,1>_mask.png"],
            {"image": "{split}/{label}/{_}.png", "ground_truth": "ground_truth/{label}/{_}_mask.png?"},
        ),
        (
            {"a.npz": {"X097_DE": (40,), "X097RPM": ()}, "b.npz": {"X105_DE": (44,), "X105RPM": ()}},
            {"X_DE": "X{part}_DE", "XRPM": "X{part}RPM"},
        ),
        (
            {"input/<1,2>.nc": "t2m", "target/<1,2>.nc": "t2m"},
            {"t2m": "input/{_}.nc::t2m", "time": "input/{_}.nc::time", "target_t2m": "target/{_}.nc::t2m"},
        ),
    ],
)
def test_the_patterns_that_are_guessed(files, fields):
    assert guessed(files).recipe.fields == fields


def test_a_coordinate_does_not_choose_the_sample_axis():
    assert guessed({"a.h5": {"tensor": (50, 21, 32), "x-coordinate": (32,)}}).cohorts[0].rows == 50


@pytest.mark.parametrize(
    ("files", "words", "rows"),
    [
        (["images/<1,2,3,4>.jpg", "masks/<1,2,3>.png"], "no partner", [3, 4]),
        (["images/<1,2,3,4>.jpg", "masks/1.png"], "no partner", [4]),
        ({"X_<train,test>.npy": GRID, "y_train.npy": (6,)}, "no partner", [12]),  # no command drops the test split
        (["<ill,well>/a (<1,2>)<,_mask>.png", "ill/a (1)_mask_1.png"], "no partner", [4, 5]),
        (["train/<ant,bee>/1.jpg", "test/1.jpg", "meta/1.jpg"], "different depths", [4, 4]),
        (["sounds/<pop,rock>/a<1,2>.wav", "plots/<pop,rock>/b.png"], "a sound", [4, 2]),
        ({"cat/1.npy": GRID, "dog/2.npy": (7, 5)}, "look like batches", [13, 2]),
    ],
)
def test_it_stops_with_options_that_work(files, words, rows):
    with pytest.raises(Undecided, match=words) as stop:
        guessed(files)
    requests = [option.request for option in stop.value.suggestions][: len(rows)]
    readings = [guess_interpretation(inventory(files), request, None) for request in requests]
    assert [sum(cohort.rows for _, cohort in reading.groups) for reading in readings] == rows


@pytest.mark.parametrize(
    "files",
    [
        ["train/<images,masks>/1.png", "test/1.png"],
        ["<a,b,deep/c,deep/d><,_mask>.png"],
        ["<a,b,deep/c>.<jpg,png>"],
        ["<TR,TE>-<Image,Mask>/<1,2>.png"],
    ],
)
def test_masks_that_no_pattern_pairs_never_become_samples(files):
    with pytest.raises(SourceError):
        guessed(files)


def test_numbers_in_names_are_offered_as_fields():
    assert "'image={label}_{part2}_{_}.jpg'" in "".join(guessed(["<25,31>_<0,1>_2017.jpg"]).notices)


def test_a_class_that_touches_its_number_is_offered():
    files, pattern = ["<rain,cloudy><1,12>.jpg"], "{label}{_}.jpg"
    assert f"'image={pattern}'" in "".join(guessed(files).notices)
    assert values_of(guessed(files, fields={"image": pattern}), "label") == {"cloudy": 2, "rain": 2}


def test_further_files_are_offered_as_fields_or_as_sources():
    request, taken = make_request("data", "repo"), inventory({"images/<1,2>.npy": (8, 9, 3)})
    as_fields = suggestions_with(taken, inventory(["masks/<1,2>.png"]).files, request)[0].request
    assert as_fields.recipe.fields == {"images": "images/{_}.npy", "masks": "masks/{_}.png"}
    as_sources = suggestions_with(taken, inventory({"images/3.npy": (8, 9, 3)}).files, request)[0].request
    assert as_sources.sources == ("data", "/data/images/3.npy")


def test_a_command_keeps_masks_that_only_late_files_have():
    files = [f"images/{number}.jpg" for number in range(1100)] + ["masks/<1000,1001>.png"]
    with pytest.raises(Undecided) as stop:
        guessed(files)
    assert stop.value.suggestions[0].request.recipe.fields == {"images": "images/{_}.jpg", "masks": "masks/{_}.png?"}


def test_an_optional_field_must_match_something():
    with pytest.raises(SourceError, match="matches nothing"):
        guessed(["images/<1,2>.jpg"], fields={"x": "images/{id}.jpg", "y": "msaks/{id}.png?"})
