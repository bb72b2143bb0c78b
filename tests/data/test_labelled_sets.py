"""Folders, tables and datasets as people keep them."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image

from diki import DikiError
from diki.data.descriptions import describe
from diki.data.sources import SplitReader, default_name, read_labelled

PICTURE = tiny.picture((1, 2, 3), 0)
LISTED = [("img/a.png", "café"), ("img/b.png", "café"), ("img/c d.png", "dog")]


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PICTURE.save(root / name, "PNG")
    return root


def listing(data, root):
    pairs = zip(data.images, data.targets, strict=True)
    return [(image.relative_to(root).as_posix(), data.classes[target]) for image, target in pairs]


def test_class_folders_hold_subfolders_and_links_but_no_clutter(tmp_path):
    root = put(tmp_path / "set", "cat/a.png", "cat/2024/b", "猫/c.PNG", "cat/.hidden.png")
    put(root, ".git/x.png", "__MACOSX/cat/a.png", "cat/Thumbs.db", "cat/._a.png", "cover.png")
    (root / "cat/notes.txt").write_text("two cats")
    (root / "猫/more").symlink_to(put(tmp_path / "elsewhere", "d.png"))
    (root / "cat/loop").symlink_to(root)
    assert listing(read_labelled(root), root) == [
        ("cat/2024/b", "cat"),
        ("cat/a.png", "cat"),
        ("猫/c.PNG", "猫"),
        ("猫/more/d.png", "猫"),
    ]


def test_a_name_in_either_unicode_form_is_one_class(tmp_path):
    put(tmp_path, unicodedata.normalize("NFD", "café/a.png"), "café/b.png", "dog/c.png")
    assert read_labelled(tmp_path).classes == ("café", "dog")


def test_train_val_and_test_are_splits_not_classes(tmp_path):
    root = put(tmp_path / "pets", "train/a/1.png", "train/b/2.png", "Valid/a/3.png", "test/b/4.png")
    assert [name for _, name in listing(read_labelled(root, "train"), root)] == ["a", "b"]
    assert listing(SplitReader(root).get("val"), root) == [("Valid/a/3.png", "a")]
    assert listing(read_labelled(root, "test"), root) == [("test/b/4.png", "b")]
    assert default_name(root) == default_name(root / "train") == "pets"
    assert default_name(root / "evaluation") == "evaluation"


def test_unlabelled_test_images_beside_train_are_no_class(tmp_path):
    put(tmp_path, "train/a/1.png", "train/b/2.png", "test/3.png", "masks/1.png")
    assert read_labelled(tmp_path, "train").classes == ("a", "b")


def test_a_missing_label_among_pairs_is_refused():
    with pytest.raises(DikiError, match="Pair 1 has no label"):
        read_labelled([(PICTURE, "a"), (PICTURE, float("nan"))])


def test_a_class_may_be_called_train(tmp_path):
    assert read_labelled(put(tmp_path, "train/1.png", "bus/2.png")).classes == ("bus", "train")


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [
        ("a.csv", "utf-8", "path,label\n{0},{1}\n{2},{3}\n{4},{5}\n"),
        ("a.csv", "utf-8-sig", "Label;File Name\r\n{1};{0}\r\n;\r\n{3};{2}\r\n{5};{4}\r\n\r\n"),
        ("a.tsv", "utf-16", "PATH\tnote\tCLASS\n{4}\t\t{5}\n{0}\tx\t{1}\n{2}\t\t{3}"),
        ("a.csv", "utf-8", 'Photos, May\n\npath, label\n"{0}", {1} \n{2},{3}\n{4},{5}\n'),
        ("a.csv", "utf-8", "sep=;\npath;label\nimg\\a.png;{1}\n.\\img\\b.png;{3}\n{4};{5}\n"),
        ("a.csv", "utf-8", "path,label\n{0},{1}\xa0\n{2},{3}\0\n{4},{5}\n"),
        ("a.csv", "utf-8", 'path,label,note\n{0},{1},"dim,\nbut fine, ok"\n{2},{3},\n{4},{5},\n'),
        ("a.csv", "utf-8", "{0},{1}\n{2},{3}\n{4},{5}\n"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, encoding, text):
    put(tmp_path, *dict(LISTED))
    cells = [cell for row in LISTED for cell in row]
    (tmp_path / name).write_bytes(text.format(*cells).encode(encoding))
    assert listing(read_labelled(tmp_path / name), tmp_path) == LISTED


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_with_hugging_face_metadata_is_read_by_it(tmp_path, name):
    rows = ["file_name,label", *map(",".join, LISTED)]
    if name.endswith("jsonl"):
        rows = [json.dumps({"file_name": path, "label": label}) for path, label in LISTED]
    (put(tmp_path, *dict(LISTED)) / name).write_text("\n".join(rows), "utf-8")
    assert listing(read_labelled(tmp_path), tmp_path) == LISTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na.png,cat\nb.png,\n", "line 3: the label is missing"),
        (b"path,label\na.png,cat\na.png,dog\n", "line 3: a.png is labelled both"),
        (b"path,label\na.png,cat, black\n", "line 2: 3 cells under 2 columns"),
        (b'path,label\na.png,"cat\nb.png,dog\nc.png,dog\n', "Check its quotes"),
        (b"x,y\na,cat\n", "names no path and label. It has the columns 'x', 'y'"),
        (b"path,label,label\na.png,cat,dog\n", "two columns named"),
        (b"path,label\na.png,caf\xe9\nb.png,dog\n", "UTF-8"),
        (b"path,label\n", "No images"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, content, message):
    (put(tmp_path, "a.png") / "a.csv").write_bytes(content)
    with pytest.raises(DikiError, match=message) as raised:
        read_labelled(tmp_path / "a.csv")
    assert "a.csv" in str(raised.value)


def test_a_hugging_face_dataset_gives_the_task_of_its_pairs(empty_bank):
    import datasets

    pairs = tiny.pairs("warm", 5)
    columns = {"image": [image for image, _ in pairs], "label": [name for _, name in pairs]}
    dataset = datasets.Dataset.from_dict(columns).class_encode_column("label")
    empty_bank.learn(dataset, task="a", method="ridge")
    empty_bank.learn(iter(pairs), task="b", method="ridge")
    first, second = (file.read_bytes() for file in (empty_bank.path / "tasks").iterdir())
    assert first == second


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", "Label;Description\nn01;a beagle\n"),
        ("d.tsv", "N01\ta beagle\n"),
        ("d.json", '{"n01": "a beagle"}'),
        ("d.json", '{" N01": "a\\u00a0 beagle "}'),
        ("d.json", '[{"label": "n01", "description": "a beagle"}]'),
    ],
)
def test_descriptions_feed_the_prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    data = describe(read_labelled([(PICTURE, "n01"), (PICTURE, "sea_lion")]), tmp_path / name)
    assert data.prompts("see {}") == ["see a beagle", "see sea lion"]


def test_a_described_label_stays_as_it_was_written(empty_bank):
    codes = {"red": "d_01", "orange": "d_02", "pink": "d_03"}
    coded = [(image, codes[name]) for image, name in tiny.pairs("warm")]
    descriptions = {code: name for name, code in codes.items()}
    empty_bank.learn(coded, task="coded", descriptions=descriptions, method="ridge")
    empty_bank.learn(tiny.pairs("warm"), task="plain", method="ridge")
    assert empty_bank.predict(coded[0][0], task="coded")[0].label == "d_01"
    by_code = empty_bank.evaluate(coded, task="coded").per_class
    by_name = empty_bank.evaluate(tiny.pairs("warm"), task="plain").per_class
    for name, code in codes.items():
        assert by_code[code].zero_shot_accuracy == by_name[name].zero_shot_accuracy


def test_evaluation_matches_classes_by_name_and_reports_the_odd_ones(bank, tmp_path):
    test = [(image, name.upper()) for image, name in tiny.pairs("warm", 3, 1) if name == "red"]
    root = tiny.write_folders(tmp_path / "test", [*test, (PICTURE, "aardvark")])
    (root / "pink").mkdir()
    result = bank.evaluate(root, task="warm")
    assert (result.images, result.accuracy, list(result.per_class)) == (3, 1, ["red"])
    odd = (result.missing_classes, result.empty_classes, result.extra_classes)
    assert odd == (["orange"], ["pink"], ["aardvark"])
    assert len(result.warnings) == 3


def test_evaluation_warns_of_training_images(bank, data):
    assert bank.evaluate(data / "warm/test").warnings == []
    result = bank.evaluate(data / "warm/train")
    assert result.training_images == 30
    assert "are training images" in result.warnings[0]


def test_decoded_images_spill_to_disk_and_come_back(empty_bank, monkeypatch):
    empty_bank.learn(tiny.pairs("warm"), task="in memory")
    monkeypatch.setattr("diki.model.pictures.MEMORY_BYTES", 100)
    empty_bank.learn(tiny.pairs("warm"), task="spilled")
    one, other = sorted(empty_bank.path.glob("tasks/*"))
    assert one.read_bytes() == other.read_bytes()


def test_an_image_beside_the_class_folders_is_named(tmp_path, caplog):
    assert len(read_labelled(put(tmp_path, "cat/1.png", "dog/1.png", "stray.png"))) == 2
    assert "('stray.png'): they lie in no class folder" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"n01": ""}', "entry 1: the text is missing"),
        ('{"n01": null}', "entry 1: the text is missing"),
        ('{"n01": ["a", "b"]}', "Give a text"),
        ('{"n01": "a cat", "n01": "a dog"}', "entry 2: 'n01' is described twice"),
        ('{"n01": "a cat", "N01 ": "a dog"}', "described twice"),
        ('{" ": "a cat"}', "the label is missing"),
        ("[1, 2]", "one called 'label'"),
    ],
)
def test_descriptions_in_json_get_the_checks_of_a_table(tmp_path, text, message):
    (tmp_path / "d.json").write_text(text)
    with pytest.raises(DikiError, match=message):
        describe(read_labelled([(PICTURE, "n01")]), tmp_path / "d.json")


def test_a_mistyped_label_among_descriptions_is_warned_of(tmp_path, caplog):
    data = read_labelled(put(tmp_path, "n01/1.png", "n02/1.png"), "train")
    describe(data, {"n01": "cat", "no2": "dog"})
    assert "leaves out 'n02'" in caplog.text


def test_a_blank_split_is_named_by_its_line(tmp_path):
    (table := tmp_path / "labels.csv").write_text("path,label,split\na.png,a,train\nb.png,b,\n")
    with pytest.raises(DikiError, match="line 3: the split is missing"):
        read_labelled(table, "train")


def test_one_image_is_no_labelled_set(tmp_path):
    with pytest.raises(DikiError, match="is one image"):
        read_labelled(put(tmp_path, "a.png") / "a.png", "train")


def test_a_dataframe_is_read_like_a_table():
    frame = pd.DataFrame(
        {
            "Notes": ["", None, "", ""],
            "File name": ["a.png", "b.png", "c.png", "d.png"],
            "Class": pd.Categorical(["dog ", "cat", "Dog", "cat"]),
            "split": ["train", "train", "train", "valid"],
        },
        index=[9, 4, 7, 1],
    )
    train = read_labelled(frame, "train")
    assert (train.images, train.targets) == (["a.png", "b.png", "c.png"], [1, 0, 1])
    assert (train.classes, SplitReader(frame).get("val").images) == (("cat", "dog"), ["d.png"])


def test_a_dataframe_of_pictures_and_numbers_is_learned_and_updated(empty_bank):
    frame = pd.DataFrame({"image": pd.Series(tiny.images("warm"), dtype=object)})
    frame["label"] = [1.0] * 4 + [2.0] * 4 + [3.0] * 4
    assert empty_bank.learn(frame[:8], task="t", method="ridge").classes == ["1", "2"]
    empty_bank.update("t", frame[8:])
    assert empty_bank.evaluate(frame).accuracy == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": ["a.png"], "y": ["cat"]}, "has the columns 'x', 'y'"),
        ({"path": ["a.png", "b.png"], "label": ["cat", None]}, "Row 1 .*: the label is missing"),
        ({"path": ["a.png"], "label": [["cat", "dog"]]}, "one class"),
        ({"path": [], "label": []}, "No images"),
    ],
)
def test_a_dataframe_that_cannot_be_read_says_why(columns, message):
    with pytest.raises(DikiError, match=message):
        read_labelled(pd.DataFrame(columns))


def test_predict_takes_a_dataframe_and_tensors_with_channels_first(bank, data):
    files = sorted((data / "warm/test").glob("*/000.png")) + sorted(data.glob("cold/test/*/*"))[:2]
    expected = [(it.label, pytest.approx(it.score, abs=1e-4)) for it in bank.predict(files)]
    batch = torch.stack([torch.tensor(np.array(Image.open(it))).permute(2, 0, 1) for it in files])
    frames = [
        pd.DataFrame({"id": range(len(files)), name: [*map(str, files)]}) for name in ("path", "x")
    ]
    for given in (*frames, batch, batch / 255, [*batch], batch.permute(0, 2, 3, 1)):
        assert [(it.label, it.score) for it in bank.predict(given)] == expected
    assert [(it.label, it.score) for it in bank.iter_predict(batch[0])] == expected[:1]
    assert "before it is normalised" in bank.predict(batch[0] / 127 - 1)[0].error
    with pytest.raises(DikiError, match="Pass the column of the images"):
        bank.predict(pd.DataFrame({"a": [1], "b": [2]}))
