"""Labelled sets as competitions, labelling tools and network disks lay them out."""

import gc
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import tiny

from diki import DikiError
from diki.data import archives, tables
from diki.data.reading import ReadOptions
from diki.data.sources import SplitReader, read_labelled

PICTURE = tiny.picture((1, 2, 3), 0)
ANIMALS = {"cat/1.png": "cat", "dog/2.png": "dog"}


def lay_out(root, *images, **texts):
    """A keyword `a_csv` writes the file `a.csv`."""
    for name in images:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PICTURE.save(root / name, "PNG")
    for name, text in texts.items():
        text = text if isinstance(text, str) else json.dumps(text)
        (root / ".".join(name.rsplit("_", 1))).write_text(text, "utf-8")
    return root


def labels(data, split="train", root=None, **options):
    read = read_labelled(data, split, options=ReadOptions(**options))
    root = root or (data if data.is_dir() else data.parent)
    return {
        image.relative_to(root).as_posix(): ";".join(read.classes[at] for at in its)
        for image, its in zip(read.images, read.labels, strict=True)
    }


def below(folder, listing=ANIMALS):
    return {f"{folder}/{name}": label for name, label in listing.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("TrainingData", "TestData"),
        ("trainset", "testset"),
        ("traindata", "testdata"),
        ("trainval", "test"),
        ("train2017", "test2017"),
        ("fruits/Train Images", "fruits/Test Images"),
        ("a/b/train", "a/b/test"),
    ],
)
def test_splits_are_known_under_any_decoration(tmp_path, train, test):
    lay_out(tmp_path, *below(train), *below(test))
    assert (labels(tmp_path), labels(tmp_path, "test")) == (below(train), below(test))


def test_eval_is_a_validation_split_and_other_folders_are_named(tmp_path, caplog):
    lay_out(tmp_path, *below("train"), *below("eval"), *below("train_old"), "pred/3.png")
    assert (labels(tmp_path), labels(tmp_path, "val")) == (below("train"), below("eval"))
    assert (
        "('pred/3.png', 'train_old/cat/1.png', 'train_old/dog/2.png'): they lie in no"
        in caplog.text
    )


@pytest.mark.parametrize(
    "names",
    [
        ("freight_train", "test_tube"),
        ("freight train", "steam train"),
        ("invalid", "valid"),
        ("#1", "recycle"),
        ("photos", "sketches"),
        ("cat_images", "dog_images"),
    ],
)
def test_classes_that_only_sound_like_something_else_stay_classes(tmp_path, names, caplog):
    lay_out(tmp_path, *(f"{name}/1.png" for name in names), notes_csv="day,weather\n1,wet\n")
    assert read_labelled(tmp_path, "train").classes == names
    assert not caplog.records


def test_splits_without_labels_are_never_classes(tmp_path):
    lay_out(tmp_path, "train_images/1.png", "test_images/2.png", "masks/1.png")
    with pytest.raises(DikiError, match="no class folders in them and no table"):
        labels(tmp_path)


def test_folders_that_all_hold_the_same_folders_are_warned_of(tmp_path, caplog):
    found = labels(lay_out(tmp_path, *below("indoor"), *below("outdoor")))
    assert set(found.values()) == {"indoor", "outdoor"}
    assert "holds the folders 'cat', 'dog'" in caplog.text


@pytest.mark.parametrize("trash", ["#recycle", "@Recycle", "#snapshot", "lost+found"])
def test_a_network_disks_trash_is_no_class(tmp_path, trash):
    assert labels(lay_out(tmp_path, *ANIMALS, *below(trash), *below(f"cat/{trash}"))) == ANIMALS


def test_a_wrapper_is_read_in_place_unless_it_is_a_taught_class(tmp_path, caplog):
    lay_out(tmp_path, *below("pets"))
    assert labels(tmp_path) == below("pets") and "the one folder 'pets'" in caplog.text
    assert set(labels(tmp_path, taught={"pets"}).values()) == {"pets"}


def test_links_between_classes_give_no_image_a_second_label(tmp_path, caplog):
    lay_out(tmp_path, *ANIMALS)
    (tmp_path / "cat/other").symlink_to(tmp_path / "dog")
    (tmp_path / "dog/other").symlink_to(tmp_path / "cat")
    (tmp_path / "dog/3.png").symlink_to(tmp_path / "cat/1.png")
    (tmp_path / "beast").symlink_to(tmp_path / "dog")
    assert labels(tmp_path) == ANIMALS and "by a link" in caplog.text


def test_many_classes_that_all_link_to_each_other_are_walked_once_each(tmp_path):
    names = [f"class {number}" for number in range(14)]
    lay_out(tmp_path, *(f"{name}/1.png" for name in names))
    for one, other in ((one, other) for one in names for other in names):
        (tmp_path / one / other).symlink_to(tmp_path / other)
    assert labels(tmp_path) == {f"{name}/1.png": name for name in names}


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("image,label", "1.png", "2.png"),
        ("id,label", "1", "2"),
        ("id,scan,label", "2,1.png", "1,2.png"),
        ("Image ID,category", "1", "2.PNG"),
        ("path,label", "/kaggle/input/train_images/1.png", "/kaggle/input/train_images/2.png"),
        ("path,label", r"C:\set\train_images\1.png", r"C:\set\train_images\2.png"),
        ("image,choice", "s3://bucket/1.png?signed", "s3://bucket/2.png"),
        ("image,choice", "/data/local-files/?d=x%20y%2F1.png", "/data/local-files/?d=x%20y/2.png"),
        ("image,choice", "/data/upload/7/4a7d1ed4-1.png", "/data/upload/7/25bbdcd0-2.png"),
    ],
)
def test_a_table_finds_its_images_beside_it(tmp_path, header, first, second):
    expected = {"train_images/1.png": "cat", "train_images/2.png": "dog"}
    table = f"{header}\n{first},cat\n{second},dog\n"
    lay_out(tmp_path, *expected, "test_images/1.png", train_csv=table, test_csv="id\n1\n")
    lay_out(tmp_path, sample_submission_csv="id,label\n1,cat\n")
    (tmp_path / "train_images/1.txt").write_text("a note")
    assert labels(tmp_path) == labels(tmp_path / "train.csv") == expected


def test_a_missing_image_is_not_taken_from_the_test_folder(tmp_path):
    lay_out(tmp_path, "train/1.png", "test/1.png", "test/2.png", labels_csv="id,label\n1,a\n2,b\n")
    assert labels(tmp_path) == {"train/1.png": "a", "2": "b"}


def test_a_missing_folder_is_not_replaced_by_another(tmp_path):
    lay_out(tmp_path, "masks/1.png", labels_csv="path,label\nimages/1.png,a\n")
    with pytest.raises(DikiError, match=r"None of the images.*'images/1.png'.*--image-folder"):
        labels(tmp_path / "labels.csv")


def test_an_id_in_two_folders_needs_the_image_folder(tmp_path):
    lay_out(tmp_path, "images/1.png", "masks/1.png", labels_csv="id,label\n1,a\n")
    with pytest.raises(DikiError, match=r"'images/1.png', 'masks/1.png'.*--image-folder"):
        labels(tmp_path)
    for folder in ("images", tmp_path / "images"):
        assert labels(tmp_path, image_folder=folder) == {"images/1.png": "a"}


def test_tables_named_for_splits_are_splits(tmp_path, caplog):
    lay_out(tmp_path, "images/1.png", "images/2.png", "images/3.png")
    lay_out(tmp_path, train_csv="id,label\n1,a\n", val_csv="id,label\n2,a\n")
    assert (labels(tmp_path), labels(tmp_path, "val")) == (
        {"images/1.png": "a"},
        {"images/2.png": "a"},
    )
    assert "('images/3.png'): no table labels them" in caplog.text


def test_two_tables_that_differ_are_not_chosen_between(tmp_path):
    lay_out(tmp_path, "images/1.png", old_csv="id,label\n1,a\n", new_csv="id,label\n1,b\n")
    with pytest.raises(DikiError, match=r"(?s)Give \S+new.csv in its place.*Give \S+old.csv"):
        labels(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        {"metadata_csv": "file_name,text\ncat/1.png,a pet\n"},
        {"metadata_jsonl": '{"file_name": "cat/1.png", "text": "a pet"}'},
    ],
)
def test_captions_leave_the_class_folders_as_they_are(tmp_path, table):
    assert labels(lay_out(tmp_path, *ANIMALS, **table)) == ANIMALS


def test_unknown_columns_are_listed_and_can_be_named(cli, bank, tmp_path):
    files = tiny.write_folders(tmp_path / "scans", tiny.pairs("warm", 4)).glob("*/*")
    rows = [f"{int(file.stem) // 2},{file.stem},{file.parent.name},x" for file in files]
    lay_out(tmp_path, ham_csv="\n".join(["lesion,scan,dx,label", *rows]))
    run = cli("learn", bank.path, table := tmp_path / "ham.csv")
    assert "names no path. It has the columns 'lesion', 'scan', 'dx', 'label'" in run.err
    assert "--image-column" in run.err and "--label-column" not in run.err
    named = ["--image-column", "scan", "--label-column", "DX", "--group-column", "lesion", "--json"]
    named += ["--image-folder", tmp_path / "scans"]
    report = cli("learn", bank.path, table, "--method", "ridge", *named).json
    assert (report["classes"], report["groups"]) == (["orange", "pink", "red"], 6)
    assert cli("update", bank.path, "ham", table, *named).json["images"] == 12
    assert cli("evaluate", bank.path, table, "--task", "ham", *named).json["accuracy"] == 1
    run = cli("evaluate", bank.path, table, *named, "--label-column", "age")
    assert "names no 'age'" in run.err


def test_a_dataframe_takes_the_same_options(tmp_path):
    frame = pd.DataFrame({"scan": [1, 2], "dx": ["cat", "dog"]})
    named = {"image_column": "scan", "label_column": "dx", "image_folder": tmp_path}
    assert labels(frame, root=lay_out(tmp_path, *ANIMALS), **named) == ANIMALS


@pytest.mark.parametrize("name", ["dog", "label", "split"])
def test_roboflows_columns_of_marks_are_classes(tmp_path, name):
    for split in ("train", "valid"):
        table = f"filename, cat, {name}\n1.png, 1, 0\n2.png, 0, 1\n"
        lay_out(tmp_path / split, "1.png", "2.png", _classes_csv=table)
    for split, folder in (("train", "train"), ("val", "valid")):
        assert labels(tmp_path, split) == below(folder, {"1.png": "cat", "2.png": name})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,cat,dog\n1.png,1,0\n2.png,1,1\n", "line 3 is marked in 2 .*--multi-label"),
        ("image,cat,dog\n1.png,1,0\n2.png,0,0\n3.png,0,1\n", "line 3 is marked in 0"),
        ("image,has_cactus\n1.png,1\n2.png,0\n", "'has_cactus'.*--label-column"),
        ("image,male,female,dx\n1.png,1,0,a\n2.png,0,1,b\n", "'dx'.*--label-column"),
        ('image,label\n1.png,"[{""x"": 3, ""rectanglelabels"": [""cat""]}]"\n', "has boxes"),
    ],
)
def test_columns_that_name_no_one_class_are_refused(tmp_path, table, message):
    with pytest.raises(DikiError, match=message):
        labels(lay_out(tmp_path, "1.png", "2.png", a_csv=table))


def annotated(image, *choices, cancelled=False):
    result = [{"type": "choices", "from_name": "pet", "value": {"choices": choices}}]
    annotations = [{"result": result, "was_cancelled": cancelled}] if choices else []
    return {"data": {"image": f"/data/upload/1/{image}"}, "annotations": annotations}


@pytest.mark.parametrize(
    "export",
    [
        {"classes": ["dog", "cat"], "labels": {"1": 1, "2": 0, "3": None}},
        {"classes": ["dog", "cat"], "labels": {"1": 1.0, "2": "0"}},
        {"classes": None, "labels": {"1": "cat", "2": {"label": "dog", "confidence": 1}}},
        [
            {"id": 7, "image": "/data/upload/1/1.png", "choice": "cat"},
            {"image": "/data/upload/1/2.png", "choice": "dog"},
        ],
        [annotated("1.png", "cat"), annotated("2.png", "dog"), annotated("3.png")],
        [
            annotated("1.png", "cat"),
            annotated("2.png", "dog"),
            annotated("3.png", "x", cancelled=True),
        ],
    ],
)
def test_the_json_of_fiftyone_and_label_studio_is_read(tmp_path, export, caplog):
    lay_out(tmp_path, "data/1.png", "data/2.png", "data/3.png", labels_json=export)
    assert labels(tmp_path) == {"data/1.png": "cat", "data/2.png": "dog"}
    assert "1 file in" in caplog.text and "('data/3.png')" in caplog.text


@pytest.mark.parametrize(
    "export",
    [
        {"a_json": [annotated("1.png", "cat", "猫")]},
        {"a_json": [{"image": "1.png", "choice": {"choices": ["cat", "猫"]}}]},
        {"a_csv": 'image,choice\n1.png,"{""choices"": [""cat"", ""\\u732b""]}"\n'},
        {"a_json": {"classes": ["cat", "猫"], "labels": {"1": [0, 1]}}},
    ],
)
def test_several_choices_are_tags(tmp_path, export):
    assert labels(lay_out(tmp_path, "1.png", **export), multi_label=True) == {"1.png": "cat;猫"}
    with pytest.raises(DikiError, match="--multi-label"):
        labels(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("coco.json", '{"images": [], "annotations": []}', "is empty"),
        ("a.json", '{"labels": {"1": [{"label": "a", "bounding_box": []}]}}', "Boxes"),
        ("a.json", "<html>", "not valid JSON"),
        ("a.xlsx", "PK", "CSV UTF-8"),
        ("a.tar.gz", "x", "unpack"),
        ("a.mp4", "x", "video"),
        ("a.zip", "x", "zip archive.*Unpack"),
    ],
)
def test_a_form_that_is_not_read_is_named_with_the_way_out(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DikiError, match=message) as raised:
        labels(tmp_path / name)
    assert name in str(raised.value)


def test_a_table_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10**6)
    with pytest.raises(DikiError, match="limit of 1 MB"):
        labels(lay_out(tmp_path, a_csv="path,label\n" * 10**5) / "a.csv")


@pytest.fixture
def zipped(data, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return Path(shutil.make_archive(tmp_path / "warm", "zip", data, "warm"))


def test_a_zip_gives_the_task_of_its_folder_and_leaves_nothing_behind(empty_bank, data, zipped):
    assert empty_bank.learn(zipped, task="zip", method="ridge").warnings == []
    empty_bank.learn(data / "warm", method="ridge")
    answers = (empty_bank.predict(data / "warm/test", task=task) for task in ("zip", "warm"))
    assert len({tuple(each.top for each in found) for found in answers}) == 1
    assert empty_bank.evaluate(zipped, task="zip").images == 15
    assert Path(empty_bank.audit("zip", top=1)[0].image).is_relative_to(zipped / "warm/train")
    gc.collect()
    assert not list((zipped.parent / "tmp").glob("diki-*"))


def test_a_zips_faults_are_named_by_its_own_path(empty_bank, zipped, monkeypatch):
    with zipfile.ZipFile(zipped, "a") as archive:
        archive.writestr("warm/train/red/cut.png", "x")
        archive.writestr("../../../escaped.png", "x")  # from tmp/diki-zip-*/set/warm
    with pytest.raises(DikiError) as raised:
        empty_bank.learn(zipped)
    assert str(zipped / "warm/train/red/cut.png") in str(raised.value)
    assert not (zipped.parent / "tmp/escaped.png").exists()
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(DikiError, match="it holds over"):
        SplitReader(zipped)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.dcm", b"x", "DICOM"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("a.NEF", b"II*\0" + bytes(9), "RAW"),
        ("a.mov", b"x", "video"),
        ("a.svg", b"<svg/>", "format"),
    ],
)
def test_pictures_that_are_not_read_are_counted_and_named(cli, bank, tmp_path, name, content, kind):
    for folder in ("red", "pink"):
        (tmp_path / "set" / folder).mkdir(parents=True)
        (tmp_path / "set" / folder / name).write_bytes(content)
    run = cli("learn", bank.path, tmp_path / "set")
    assert run.code == 1 and "2 files" in run.err and kind in run.err and name in run.err
    tiny.write_folders(tmp_path / "set", tiny.pairs("warm", 4))
    report = cli("learn", bank.path, tmp_path / "set", "--method", "ridge", "--json").json
    assert report["images"] == 12 and kind in report["warnings"][0]
    run = cli(
        "predict", bank.path, tmp_path / "set", tmp_path / "set/red" / name, "--format", "jsonl"
    )
    assert "2 files" in run.err and len(run.rows) == 13 and kind in run.rows[-1]["error"]


def test_folders_of_annotations_and_second_copies_are_no_classes(tmp_path, caplog):
    lay_out(tmp_path, *below("images"), *below("images/pets"))
    (tmp_path / "annotations").mkdir()
    assert labels(tmp_path) == below("images") and "the other classes again" in caplog.text


@pytest.mark.parametrize("folder", ["train/images", "cars_train/cars_train"])
def test_a_lone_folder_whose_name_is_no_class_is_refused(tmp_path, folder):
    with pytest.raises(DikiError, match="names no class"):
        labels(lay_out(tmp_path, f"{folder}/1.png"))


@pytest.mark.parametrize("stray", ["eval", "val_images", "val/images"])
def test_a_validation_folder_without_classes_does_not_stop_learning(empty_bank, tmp_path, stray):
    root = tmp_path / "set"
    tiny.write_folders(root / "train", tiny.pairs("warm", 4))
    report = empty_bank.learn(lay_out(root, "test/red/1.png", f"{stray}/1.png"), method="ridge")
    assert report.held_out == 12 and f"('{stray}/1.png'): they have no label" in report.warnings[0]


def test_a_table_that_does_not_fit_the_folder_is_named(tmp_path):
    with pytest.raises(DikiError, match="None of the images that"):
        labels(lay_out(tmp_path, "old/1.jpg", labels_csv="image,label\n1.png,cat\n"))


def test_metadata_that_overrides_class_folders_says_so(tmp_path, caplog):
    lay_out(tmp_path, *ANIMALS, metadata_csv="file_name,tags\ncat/1.png,shy\ndog/2.png,shy\n")
    assert labels(tmp_path) == dict.fromkeys(ANIMALS, "shy") and "not its folders" in caplog.text


def test_skipped_rows_and_a_test_table_without_labels_are_left_out(tmp_path, caplog):
    table = "image,choice\n1.png,cat\n2.png,\n"
    lay_out(tmp_path, "1.png", "2.png", train_csv=table, test_csv="image,label\n2.png,\n")
    assert labels(tmp_path) == {"1.png": "cat"} and "('2.png'): they have no label" in caplog.text


def test_notes_beside_columns_of_marks_are_passed_over(tmp_path, caplog):
    lay_out(tmp_path, "1.png", "2.png", a_csv="image,cat,dog,note\n1.png,1,0,dim\n2.png,0,1\n")
    assert labels(tmp_path) == {"1.png": "cat", "2.png": "dog"} and "'note'" in caplog.text


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_zip_is_named_however_it_was_compressed(tmp_path, method):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("cat/1.png", bytes(range(256)))
    file.write_bytes(file.read_bytes()[:45] + b"\xff" * 16 + file.read_bytes()[61:])
    with pytest.raises(DikiError, match=r"Cannot read the zip archive .*a\.zip"):
        SplitReader(file)


def test_a_zip_may_have_backslashes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ANIMALS:
            archive.writestr(name.replace("/", "\\"), "x")
    assert read_labelled(tmp_path / "a.zip").classes == ("cat", "dog")


def test_a_tools_label_for_unlabelled_images_makes_no_class(bank):
    first, second = tiny.images("plants")[:2]
    report = bank.update("warm", [(first, "_unlabeled"), (second, "lime")])
    assert report.changes.new_classes == ["lime"] and "have no label" in report.warnings[0]
