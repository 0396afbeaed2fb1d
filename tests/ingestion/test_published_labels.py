"""Labels and splits as well-known datasets ship them. Each is read unasked, or by the first printed command."""

import json

import numpy as np
import pytest
import soundfile
from scipy.io import savemat

import zarrloader as zl
from tests.ingestion.test_label_parts import column, made, pictures, splits, text
from zarrloader.errors import SourceError


@pytest.fixture
def read(ingest):
    def run(source="raw"):
        status, commands = ingest(f"zarrloader ingest {source} --to repo")
        if status:
            assert commands, ingest.said
            assert not ingest(commands[0])[0], ingest.said
        repo = zl.open("repo")
        assert repo.verify(sources=True) == []
        return repo

    return run


def sounds(names):
    for number, name in enumerate(names.split()):
        soundfile.write(made(f"{name}.wav"), np.full(8 + number, 0.25), 8000)


def values(repo, field):
    return list(column(repo, field).values())


def test_kaggle(read):
    pictures("train/1 train/2 train/3 train/4 train/5 test/1 test/2")
    text("labels.csv", "id,breed", *(f"{number},{breed}" for number, breed in zip("54321", "abcab")))
    text("sample_submission.csv", "id,breed", "1,a", "2,a")
    assert values(read(), "breed") == [None, None, "b", "a", "c", "b", "a"]


def test_kaggle_with_one_folder(read):
    pictures("images/a images/b images/c images/d images/e")
    text("train.csv", "id,y", "a,x", "b,z", "c,x")
    text("sample_submission.csv", "id,y", "d,x", "e,x")
    repo = read()
    assert values(repo, "y") == ["x", "z", "x", None, None]
    assert splits(repo) == {"train": "a b c", "test": "d e"}


def test_celeba(read):
    pictures("img/000001 img/000002 img/000003 img/000004 img/000005")
    names = [f"00000{number}.png" for number in range(1, 6)]
    signs = ["-1  1", " 1 -1", " 1  1", "-1 -1", "-1  1"]
    text("Anno/list_attr_celeba.txt", 5, "Bald Young ", *map(" ".join, zip(names, signs)))
    text("Anno/list_bbox_celeba.txt", 5, "image_id x_1 y_1", *(f"{name}    95  {name[5]}" for name in names))
    text("Anno/identity_CelebA.txt", *(f"{name} 28{name[5]}" for name in names))
    text("Eval/list_eval_partition.txt", *map(" ".join, zip(names, "00012")))
    repo = read()
    assert values(repo, "Bald") == [-1, 1, 1, -1, -1]
    assert values(repo, "x_1") == [95] * 5
    assert values(repo, "y_1") == [1, 2, 3, 4, 5]
    assert values(repo, "identity_celeba") == [281, 282, 283, 284, 285]
    assert splits(repo) == {"train": "000001 000002 000003", "val": "000004", "test": "000005"}


def test_cub(read):
    names = ["001.Auk/Auk_1", "001.Auk/Auk_2", "001.Auk/Auk_3", "002.Tern/Tern_1", "002.Tern/Tern_2"]
    pictures(" ".join(f"images/{name}" for name in names))
    text("images.txt", *(f"{number} {name}.png" for number, name in enumerate(names[::-1], 1)))
    text("classes.txt", "1 001.Auk", "2 002.Tern")
    text("image_class_labels.txt", "1 2", "2 2", "3 1", "4 1", "5 1")
    text("train_test_split.txt", "1 0", "2 1", "3 1", "4 1", "5 0")
    text("bounding_boxes.txt", *(f"{number} {number}.5 2.0 3.0 4.0" for number in range(1, 6)))
    repo = read()
    assert values(repo, "label") == ["001.Auk"] * 3 + ["002.Tern"] * 2
    assert values(repo, "bounding_boxes_1") == [5.5, 4.5, 3.5, 2.5, 1.5]
    assert splits(repo) == {"train": "Auk_2 Auk_3 Tern_1", "test": "Auk_1 Tern_2"}


def test_common_voice(read):
    sounds("clips/cv_1 clips/cv_2 clips/cv_3 clips/cv_4 clips/cv_5")
    sentences = ['"Wait, he said.', "It rains.", 'Go on."', "No.", "Yes."]
    for name, numbers in {"train": "13", "dev": "2", "test": "4", "validated": "12345", "other": ""}.items():
        lines = (f"c{number}\tcv_{number}.wav\t{sentences[int(number) - 1]}\t" for number in numbers)
        text(f"{name}.tsv", "client_id\tpath\tsentence\tage", *lines)
    text("reported.tsv", "sentence\treason", "No.\trude")
    repo = read()
    assert values(repo, "sentence") == sentences
    assert splits(repo) == {"train": "cv_1 cv_3", "dev": "cv_2", "test": "cv_4", "unlisted": "cv_5"}


def test_ljspeech(read):
    sounds(" ".join(f"wavs/LJ001-000{number}" for number in range(5)))
    lines = ['"In 1, or 2', "Then; so", 'it ends."', "A", "B, c"]
    text("metadata.csv", *(f"LJ001-000{number}|{line}|{line.lower()}" for number, line in enumerate(lines)))
    assert values(read(), "label") == lines


def test_librispeech(read):
    for number in range(6):
        folder = f"{'train-clean-100' if number < 4 else 'dev-clean'}/{number}/10{number}"
        sounds(f"{folder}/{number}-10{number}-0000")
        text(f"{folder}/{number}-10{number}.trans.txt", f"{number}-10{number}-0000 SAY{' IT' * number}")
    text("SPEAKERS.TXT", ";ID |SEX| NAME", "0 | F | Ann", "1 | M | Bo")
    assert values(read(), "trans") == [f"SAY{' IT' * number}" for number in (4, 5, 0, 1, 2, 3)]


def test_speech_commands(read):
    sounds("yes/a_0 yes/b_0 yes/c_0 no/a_0 no/b_0 no/c_0")
    text("testing_list.txt", "yes/a_0.wav", "no/a_0.wav")
    text("validation_list.txt", "no/b_0.wav")
    assert values(read(), "split") == ["testing", "validation", "train", "testing", "train", "train"]


def test_flickr8k(read):
    pictures("Images/10_a Images/11_b Images/12_c Images/13_d Images/14_e")
    names = ["10_a.png", "11_b.png", "12_c.png", "13_d.png", "14_e.png", "99_z.png.1"]
    text("Flickr8k.token.txt", *(f"{name}#{n}\tA dog , {name[3]} {n} ." for name in names for n in range(2)))
    for split, chosen in {"train": names[:2], "dev": names[2:3], "test": names[3:4]}.items():
        text(f"Flickr_8k.{split}Images.txt", *chosen)
    repo = read()
    assert values(repo, "token")[0] == "A dog , a 0 .\nA dog , a 1 ."
    assert splits(repo) == {"train": "10_a 11_b", "dev": "12_c", "test": "13_d", "unlisted": "14_e"}


def test_tiny_imagenet(read):
    for name in ("n01", "n02"):
        pictures(f"train/{name}/images/{name}_0 train/{name}/images/{name}_1")
        text(f"train/{name}/{name}_boxes.txt", f"{name}_0.png\t0\t1\t2\t3", f"{name}_1.png\t4\t5\t6\t7")
    pictures("val/images/val_0 val/images/val_1 test/images/test_0")
    text("val/val_annotations.txt", "val_0.png\tn02\t0\t1\t2\t3", "val_1.png\tn01\t0\t1\t2\t3")
    text("wnids.txt", "n01", "n02")
    text("words.txt", "n01\tgoldfish", "n02\tbee", "n03\tant")
    assert values(read(), "label") == [None, "n01", "n01", "n02", "n02", "n02", "n01"]


def test_food_101(read):
    pictures("images/pie/11 images/pie/12 images/pie/13 images/soup/21 images/soup/22")
    for split, names in {"train": {"pie": [11, 12], "soup": [21]}, "test": {"pie": [13], "soup": [22]}}.items():
        paths = {dish: [f"{dish}/{number}" for number in numbers] for dish, numbers in names.items()}
        text(f"meta/{split}.txt", *paths["pie"], *paths["soup"])
        text(f"meta/{split}.json", json.dumps(paths))
    text("meta/classes.txt", "pie", "soup")
    assert splits(read()) == {"train": "11 12 21", "test": "13 22"}


def test_oxford_pets(read):
    pictures("images/pug_1 images/pug_2 images/pug_3 images/Bengal_1 images/Bengal_2")
    lines = ["pug_1 2 2 1", "Bengal_1 1 1 1", "pug_2 2 2 1", "Bengal_2 1 1 1"]
    text("annotations/trainval.txt", *lines[:2])
    text("annotations/test.txt", *lines[2:])
    text("annotations/list.txt", "#Image CLASS-ID SPECIES BREED ID", "#ID: 1:37 Class ids", "#NB: see it", *lines)
    repo = read()
    assert values(repo, "label") == [1, 1, 2, 2, None]
    assert splits(repo) == {"trainval": "Bengal_1 pug_1", "test": "Bengal_2 pug_2", "unlisted": "pug_3"}


def test_aircraft_has_lists_and_tables_for_each_split(read):
    pictures("images/101 images/102 images/103 images/104 images/105")
    for split, names in {"train": "12", "val": "3", "trainval": "123", "test": "45"}.items():
        text(f"images_{split}.txt", *(f"10{name}" for name in names))
        text(f"images_variant_{split}.txt", *(f"10{name} A30{name}{' b' * (name < '3')}" for name in names))
    repo = read()
    assert values(repo, "images_variant") == ["A301 b", "A302 b", "A303", "A304", "A305"]
    assert splits(repo) == {"train": "101 102", "val": "103", "test": "104 105"}


def test_places_has_paths_that_begin_with_a_slash(read):
    pictures("train/a/abbey/1 train/a/abbey/2 train/b/bar/1 train/b/bar/2 val/v1 val/v2")
    text("train_standard.txt", "/a/abbey/1.png 0", "/a/abbey/2.png 0", "/b/bar/1.png 1", "/b/bar/2.png 1")
    text("val.txt", "v1.png 1", "v2.png 0")
    text("categories.txt", "/a/abbey 0", "/b/bar 1")
    repo = read()
    assert [0, 0, 1, 1, 1, 0] in [values(repo, field) for field in repo.fields]


def test_targets_beside_a_submission(read):
    text("train_features.csv", "sig_id,g1,g2,g3", "a,0.5,1,2", "b,1.5,1,2")
    text("test_features.csv", "sig_id,g1,g2,g3", "c,2.5,1,2")
    text("train_targets_scored.csv", "sig_id,t", "b,7", "a,6")
    text("sample_submission.csv", "sig_id,t", "c,0.5")
    np.testing.assert_array_equal(read().read(slice(None))["t"], [np.nan, 6, 7])


def test_folds_are_ways_of_their_own(read, ingest):
    pictures("images/a images/b images/c images/d images/e")
    for fold, (train, test) in enumerate([("abc", "de"), ("cde", "ab")], 1):
        text(f"labels/train{fold}.txt", *(f"{name}.png" for name in train))
        text(f"labels/test{fold}.txt", *(f"{name}.png" for name in test))
    second = ingest("zarrloader ingest raw --to other")[1][1]
    assert splits(read()) == {"train": "a b c", "test": "d e"}
    assert not ingest(second)[0]
    assert splits(zl.open("other")) == {"train": "c d e", "test": "a b"}


def test_chexpert(read):
    paths = [f"{split}/patient{n}/study1/view1" for n, split in enumerate(["train"] * 4 + ["valid"] * 2)]
    pictures(" ".join(paths))
    for split in ("train", "valid"):
        lines = (f"CheXpert/{path}.png,{['1.0', '', '-1.0'][n % 3]},F" for n, path in enumerate(paths) if split in path)
        text(f"{split}.csv", "Path,Edema,Sex", *lines)
    assert values(read(), "Edema") == [1, None, -1, 1, None, -1]


def test_hugging_face_metadata(read):
    pictures("train/0 train/1 train/2 test/0 test/1")
    for split, count in {"train": 3, "test": 2}.items():
        lines = (json.dumps({"file_name": f"{n}.png", "text": f"{split} {n}"}) for n in range(count))
        text(f"{split}/metadata.jsonl", *lines)
    assert values(read(), "text") == ["test 0", "test 1", "train 0", "train 1", "train 2"]


def test_urbansound(read):
    sounds("audio/fold1/7-3-0 audio/fold1/8-2-0 audio/fold2/9-3-1 audio/fold2/5-2-0 audio/fold2/6-2-0")
    lines = ["9-3-1.wav,2,dog", "7-3-0.wav,1,dog", "8-2-0.wav,1,horn", "5-2-0.wav,2,horn", "6-2-0.wav,2,horn"]
    text("metadata/UrbanSound8K.csv", "slice_file_name,fold,class", *lines)
    assert values(read(), "class") == ["dog", "horn", "horn", "horn", "dog"]


def test_x_and_y_tables(read):
    text("X_train.csv", "id,a,b", "0,0.5,1", "1,1.5,1", "2,2.5,1")
    text("y_train.csv", "id,target", "2,20", "0,0", "1,10")
    assert read().read(slice(None))["target"].tolist() == [0, 10, 20]


@pytest.mark.parametrize("place", ["{kind}/{split}", "{split}/{kind}", "{split}"])
def test_yolo(read, place):
    names = {"train": ["a.rf.1", "b.rf.2", "c.rf.3", "d.rf.4"], "val": ["e.rf.5", "f.rf.6"]}
    lines = {"a.rf.1": ["0 0.5 0.25", "1 1 1"], "b.rf.2": [], "c.rf.3": ["2 0 0"], "e.rf.5": ["3 1e-1 .5"]}
    for split, own in names.items():
        pictures(" ".join(f"{place.format(kind='images', split=split)}/{name}" for name in own))
        for name in lines.keys() & own:
            text(f"{place.format(kind='labels', split=split)}/{name}.txt", *lines[name])
    text("classes.txt", "cat", "dog")
    repo = read()
    field = "labels" if "kind" in place else "txt"
    assert repo.fields[field].shape == (None, 3)
    boxes = [[[0, 0.5, 0.25], [1, 1, 1]], [], [[2, 0, 0]], [], [[3, 0.1, 0.5]], []]
    assert values(repo, field) == boxes

    pictures(f"{place.format(kind='images', split='val')}/g.rf.7")
    assert values(zl.ingest("raw", "repo", append=True), field) == [*boxes, []]
    pictures(f"{place.format(kind='images', split='val')}/h.rf.8")
    text(f"{place.format(kind='labels', split='val')}/h.rf.8.txt")
    assert values(zl.ingest("raw", "repo", append=True), field) == [*boxes, [], []]


def test_polygons_end_in_nan(read):
    pictures("images/1 images/2")
    text("labels/1.txt", "0 1 2", "1 2")
    text("labels/2.txt", "7")
    first, second = values(read(), "labels")
    np.testing.assert_array_equal(first, [[0, 1, 2], [1, 2, np.nan]])
    assert second == [[7]]


@pytest.mark.parametrize("captions", [["1 2 3", "a dog"], ["4", "5"], ["007 1", "2 3"]])
def test_other_text_stays_text(read, captions):
    pictures("images/a images/b")
    text("captions/a.txt", captions[0])
    text("captions/b.txt", captions[1])
    assert values(read(), "captions") == captions

    pictures("images/c")
    text("captions/c.txt", "8 9")
    assert values(zl.ingest("raw", "repo", append=True), "captions") == [*captions, "8 9"]


def test_voc_has_xml_and_lists_for_each_class(read):
    names = [f"2007_{number}" for number in range(5)]
    pictures(" ".join(f"JPEGImages/{name}" for name in names))
    for name in names:
        text(f"Annotations/{name}.xml", f"<a>{name}</a>")
    for split, own in {"train": names[:2], "val": names[2:4], "trainval": names[:4]}.items():
        text(f"ImageSets/Main/{split}.txt", *own)
        text(f"ImageSets/Main/cat_{split}.txt", *(f"{name} -1" for name in own))
    text("ImageSets/Layout/train.txt", f"{names[3]}  1")
    repo = read()
    assert [f"<a>{name}</a>" for name in names] in [values(repo, field) for field in repo.fields]
    assert splits(repo) == {"train": "2007_0 2007_1", "val": "2007_2 2007_3", "unlisted": "2007_4"}


def test_a_json_list_of_images_stops_by_name(ingest):
    pictures("val2017/01 val2017/02 val2017/03 val2017/04 val2017/05")
    text("annotations/instances.json", json.dumps({"images": [{"file_name": f"0{n}.png"} for n in range(1, 6)]}))
    assert ingest("zarrloader ingest raw --to repo")[0]
    assert "instances.json" in ingest.said


def coco(split, names, boxes):
    images = [{"id": 7 * number, "file_name": f"{name}.png"} for number, name in enumerate(names.split())]
    annotations = [
        {"id": number, "image_id": 7 * image, "category_id": category, "bbox": box, "iscrowd": 0}
        for number, (image, category, box) in enumerate(boxes)
    ]
    pictures(" ".join(f"{split}2017/{name}" for name in names.split()))
    categories = [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}]
    document = {"info": {}, "images": images, "annotations": annotations[::-1], "categories": categories}
    text(f"annotations/instances_{split}2017.json", json.dumps(document, indent=1))


def test_coco(read):
    boxes = [(0, 1, [1, 2, 3, 4.5]), (0, 18, [5, 6, 7, 8]), (2, 1, [0, 0, 1, 1]), (2, 1, [2, 2, 3, 3])]
    coco("train", "011 012 013", boxes)
    coco("val", "021 022", [(1, 18, [9, 9, 9, 9])])
    repo = read()
    assert splits(repo) == {"train": "011 012 013", "val": "021 022"}
    found = repo.read(slice(None), ["bbox", "category_id", "category"])
    assert [each.tolist() for each in found["bbox"]] == [
        [[5, 6, 7, 8], [1, 2, 3, 4.5]],
        [],
        [[2, 2, 3, 3], [0, 0, 1, 1]],
        [],
        [[9, 9, 9, 9]],
    ]
    assert repo.fields["bbox"].shape == (None, 4)
    assert [each.tolist() for each in found["category_id"]] == [[18, 1], [], [1, 1], [], [18]]
    assert found["category"].tolist() == ["dog\nperson", None, "person\nperson", None, "dog"]

    coco("test", "031 032", [])
    repo = zl.ingest("raw", "repo", append=True, labels="raw/annotations/*.json")
    assert [each.shape for each in repo.read(slice(4, None), "bbox")["bbox"]] == [(1, 4), (0, 4), (0, 4)]


@pytest.mark.parametrize(
    "document",
    [
        {f"s{number}": {"label": "ab"[number % 2], "pitch": number} for number in (4, 2, 0, 1, 3)},
        {f"s{number}.png": "ab"[number % 2] for number in (4, 2, 0, 1, 3)},
        [{"label": "ab"[number % 2], "file": f"s{number}.png"} for number in (4, 2, 0, 1, 3)],
        {"version": 2, "data": [{"file": f"s{number}.png", "label": "ab"[number % 2]} for number in (4, 2, 0, 1, 3)]},
    ],
    ids=["objects by name", "labels by name", "a list", "a list in an object"],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_document(read, document, indent):
    pictures("all/s0 all/s1 all/s2 all/s3 all/s4")
    text("examples.json", json.dumps(document, indent=indent))
    assert values(read(), "label") == list("ababa")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ('{"s0": [1], "s1": 2}', "is not a table"),
        ('{"s0": "a",\n "s1": }', "is not valid JSON"),
        ('{"images": [{"id": 1, "file_name": "s0.png"}], "annotations": [{"image_id": 2}]}', "lacks 2"),
        ('{"a": ' * 100_000, "nested too deeply"),
    ],
    ids=["mixed", "cut short", "no such image", "deep"],
)
def test_json_that_is_no_table_is_named(ingest, document, cause):
    pictures("s0 s1")
    with pytest.raises(SourceError, match=cause):
        zl.ingest("raw", "repo", labels=text("labels.json", document))


def test_a_legend_of_classes_stops_nothing(ingest):
    pictures("cat/a cat/b cat/c dog/d dog/e")
    text("class_to_idx.json", json.dumps({"cat": 0, "dog": 1}))
    assert ingest("zarrloader ingest raw --to repo")[0] == 0


def test_a_document_about_one_small_split_stops_the_run(ingest):
    pictures(" ".join(f"all/s{number:02}" for number in range(18)))
    text("held.json", json.dumps({"a": ["s03", "s04"], "b": {"c": "s09"}}, indent=1))
    assert ingest("zarrloader ingest raw --to repo")[0]
    assert "naming the samples: held.json" in ingest.said


def test_gtsrb(read):
    pictures("Final_Training/Images/00/a Final_Training/Images/00/b Final_Training/Images/01/c")
    pictures("Final_Test/Images/d Final_Test/Images/e")
    repo = read()
    assert values(repo, "label") == [None, None, "00", "00", "01"]
    assert splits(repo) == {"Final_Test": "d e", "Final_Training": "a b c"}


def test_a_picture_above_many_sounds_only_illustrates_them(read):
    sounds("audio/1-a audio/2-b audio/3-c audio/4-d audio/5-e")
    pictures("esc50")
    assert len(read()) == 5


def flowers():
    pictures(" ".join(f"jpg/image_{number}" for number in range(1, 13)))
    savemat(made("imagelabels.mat"), {"labels": np.arange(12, dtype="u1")[None]})
    savemat(made("setid.mat"), {"trnid": np.arange(1, 7)[None], "tstid": np.arange(7, 13)[None]})


def test_the_first_command_never_trades_the_pictures_for_side_files(read):
    flowers()
    repo = read()
    assert (len(repo), repo.fields["image"].kind) == (12, "image")


def test_a_list_of_labels_without_names_is_not_given_whole_to_each_sample(ingest):
    flowers()
    fields = {"image": "jpg/*.png", "label": "imagelabels.mat::labels"}
    with pytest.raises(SourceError, match="an entry for each of the 12 files"):
        zl.ingest("raw", "repo", fields=fields)
    repo = zl.ingest("raw", "repo", fields=fields, sample_axis={"label": None})
    assert repo.read(slice(None), "label")["label"].size == 12 * 12


def test_the_first_command_keeps_the_splits_in_file_names(read):
    for split, count in {"train": 5, "test": 3, "extra": 4}.items():
        savemat(made(f"{split}_32x32.mat"), {"X": np.zeros((6, 6, 2, count), "u1"), "y": np.ones((count, 1), "u1")})
    manifest = read().manifest()
    assert {name: len(manifest.rows(name)) for name in manifest.splits} == {"train": 5, "test": 3, "extra": 4}


@pytest.mark.parametrize("modality", ["CT", "TS"])
def test_a_modality_that_all_files_share_does_not_pair_them(read, modality):
    for organ in ("liver", "lung", "skin"):
        np.savez(made(f"{modality}_{organ}.npz"), x=np.zeros((4, 3)), y=np.arange(4))
    assert read().read(slice(None), "y")["y"].tolist() == [0, 1, 2, 3] * 3
