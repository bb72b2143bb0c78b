"""A source is read if exactly one reading accounts for all of it, and is refused otherwise."""

import io
import re
import shlex
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
import tiny
from drawn_sets import counts, images, picture, write

import diki
from diki import DikiError
from diki.data.reading import ReadOptions
from diki.data.sources import read_labelled

BOTH = {"blue": 2, "red": 2}
ONE_EACH = {"blue": 1, "red": 1}
FOLDERS = images("blue/b#.png", "red/r#.png")
FLAT = images("images/#.png", count=6)
SPLIT = {"train": BOTH, "val": ONE_EACH}
LABELS = ["blue", "red"] * 3


def table(header, *columns, sign=","):
    """A row for each of the six images of FLAT."""
    paths = [f"images/{n}.png" for n in range(6)]
    rows = (sign.join(map(str, row)) for row in zip(paths, *columns, strict=True))
    return "\n".join([header, *rows] if header else rows)


def held_out(no, yes):
    return [no] * 4 + [yes] * 2


def coco(names, **extra):
    return {
        "images": [{"id": n, "file_name": it, "seq_id": n // 2} for n, it in enumerate(names)],
        "annotations": [{"image_id": n, "category_id": n % 2} | extra for n in range(len(names))],
        "categories": [{"id": 1, "name": "red"}, {"id": 0, "name": "blue"}],
    }


def impulse(folder, category, count):
    files = [
        {"path": f"{folder}{n}.png", "category": category, "label": {"label": LABELS[n]}}
        for n in range(count)
    ]
    return {"version": 1, "files": files}


def workbook(rows):
    """The least that a spreadsheet opens as OpenDocument."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    body = "".join(
        f"<table:table-row>{''.join(map(cell.format, it))}</table:table-row>" for it in rows
    )
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{body}</table:table>')
    return saved.getvalue()


SITES = ["site-a/0.png", "site-a/1.png", "site-b/0.png", "site-b/1.png"]
IMPULSE = images("training/#.png", count=4) | images("testing/#.png")
CLASSES_IN_TRAIN = images("train/blue/images/b#.png", "train/red/images/r#.png")
READ = {
    "coco": (images("site-a/#.png", "site-b/#.png") | {"a.json": coco(SITES)}, {"all": BOTH}),
    "coco in a folder of its own": (
        images("images/site-a/#.png", "images/site-b/#.png", "images/x/#.png")
        | {
            "annotations/train2020.json": coco(SITES),
            "annotations/val.json": coco(["x/0.png", "x/1.png"]),
        },
        SPLIT,
    ),
    "edge impulse, with labels in and above its folders": (
        IMPULSE
        | {"training/info.labels": impulse("", "training", 4)}
        | {"testing/info.labels": impulse("", "testing", 2)}
        | {
            "info.labels": {
                "files": [
                    *impulse("training/", "training", 4)["files"],
                    *impulse("testing/", "testing", 2)["files"],
                ]
            }
        },
        {"train": BOTH, "test": ONE_EACH},
    ),
    "vertex without splits": (
        FLAT | {"a.csv": table("", LABELS).replace("images/", "gs://b/x/images/")},
        {"all": {"blue": 3, "red": 3}},
    ),
    "vertex with unassigned and unlabelled rows": (
        FLAT
        | {
            "a.csv": "UNASSIGNED,gs://b/0.png\n,gs://b/1.png,red\n"
            "training,gs://b/2.png,blue\ntest,gs://b/3.png,red"
        },
        {"train": ONE_EACH, "test": {"red": 1}},
    ),
    "a list with spaces in paths and labels": (
        images("a b/IMG (#).png")
        | {"train.txt": "a b/IMG (0).png  sea lion\r\na b/IMG (1).png\tcat\r\n"},
        {"train": {"sea lion": 1, "cat": 1}},
    ),
    "a list with the label first": (
        FLAT | {"train.txt": "0 images/0.png\n1 images/1.png\n0 images/2.png"},
        {"train": {"0": 2, "1": 1}},
    ),
    "a list with row numbers": (
        FLAT | {"train.lst": "".join(f"{n}\t{n % 2}.000000\timages/{n}.png\n" for n in range(4))},
        {"train": {"0": 2, "1": 2}},
    ),
    "a list of ids, beside a list of classes": (
        FLAT | {"train.txt": "0 Boeing 707\n1 A320\n2 A320", "labels.txt": "0 Boeing\n1 Airbus"},
        {"train": {"Boeing 707": 1, "A320": 2}},
    ),
    "lists that number the class folders": (
        FOLDERS
        | {"train.txt": "blue/b0.png 0\nred/r0.png 1", "val.txt": "blue/b1.png 0\nred/r1.png 1"},
        {"train": ONE_EACH, "val": ONE_EACH},
    ),
    "a list of test images beside class folders": (
        FOLDERS | {"meta/test.txt": "blue/b1\nred/r1\n", "meta/classes.txt": "blue\nred\n"},
        {"train": ONE_EACH, "test": ONE_EACH},
    ),
    "an object of splits": (
        FLAT
        | {
            "split.json": {
                "train": [["0.png", 0, "blue"], ["1.png", 1, "red"], ["2.png", 0, "blue"]],
                "test": [["3.png", 1, "red"]],
            }
        },
        {"train": {"blue": 2, "red": 1}, "test": {"red": 1}},
    ),
    "an object of images": (
        FLAT | {"labels.json": {f"{n}.png": LABELS[n] for n in range(4)}},
        {"all": BOTH},
    ),
    "a flat val with a table above it": (
        CLASSES_IN_TRAIN
        | images("val/#.png", "test/#.png")
        | {"val_labels.csv": "image,label\n0.png,blue\n1.png,red"},
        SPLIT,
    ),
    "a flat val with a list in it": (
        CLASSES_IN_TRAIN
        | images("val/images/#.png")
        | {"val/gt.txt": "0.png blue 1 2 30 31\n1.png red 0 3 29 30"},
        SPLIT,
    ),
    "a table of images in split folders": (
        images("train/#.png", "test/#.png")
        | {"a.csv": "path,label\ntrain/0.png,blue\ntrain/1.png,red\ntest/0.png,red"},
        {"train": ONE_EACH, "test": {"red": 1}},
    ),
    "a table for each split of one": (
        FLAT | {"all.csv": table("path,label", LABELS), "val.txt": "images/4.png\nimages/5.png"},
        SPLIT,
    ),
    "parquet": (
        FLAT
        | {
            "metadata.parquet": pd.DataFrame(
                {"file_name": [*FLAT][:4], "label": [0.0, 1.0] * 2}
            ).to_parquet()
        },
        {"all": {"0": 2, "1": 2}},
    ),
    "a workbook": (
        FLAT
        | {
            "a.ods": workbook(
                [["Photos"], ["Image", "Class"], *zip([*FLAT][:4], LABELS, strict=False)]
            )
        },
        {"all": BOTH},
    ),
    "classes, then splits": (
        images("blue/Training/#.png", "red/train/#.png")
        | images("blue/valid/#.png", "red/val/#.png", count=1),
        SPLIT,
    ),
    "classes with a test folder each": (
        FOLDERS | images("blue/test/#.png", "red/test/#.png", count=1),
        {"train": BOTH, "test": ONE_EACH},
    ),
    "mvtec": (
        images("nut/train/good/00#.png", "nut/test/good/00#.png", "nut/test/cut/00#.png")
        | images("nut/ground_truth/cut/00#_mask.png", kind="mask")
        | {"nut/license.txt": "Copyright 2019", "nut/readme.txt": "Such as 000.png"},
        {"train": {"good": 2}, "test": {"cut": 2, "good": 2}},
    ),
    "masks by their suffix": (
        FOLDERS | images("blue/b#-Seg.png", "red/mask_r#.png", kind="mask"),
        {"all": BOTH},
    ),
    "masks in a folder": (
        FOLDERS | images("Masks/b#.png", "red/gt/r#.png", kind="regions"),
        {"all": BOTH},
    ),
    "masks of the same name": (
        images("blue/#.jpg", "red/#.jpg") | images("blue/#.png", "red/#_m.png", kind="mask"),
        {"all": BOTH},
    ),
    "masks of drawings": (
        images("blue/#.png", "red/#.png", "blue/#_mask.png", kind="mask"),
        {"all": BOTH},
    ),
    "ids that masks share": (
        images("images/#.png")
        | images("masks/#.png", kind="mask")
        | {"a.csv": "id,label\n0,blue\n1,red"},
        {"all": ONE_EACH},
    ),
    "a list whose labels all have two words": (
        FLAT
        | {
            "train.txt": "images/0.png grade 1\nimages/1.png grade 2",
            "val.txt": "images/2.png grade 2",
        },
        {"train": {"grade 1": 1, "grade 2": 1}, "val": {"grade 2": 1}},
    ),
    "drawn masks beside one class of photos": (
        images("helmet/#.png") | images("mask/#.png", kind="regions"),
        {"all": {"helmet": 2, "mask": 2}},
    ),
    "a list of numbers and names": (
        FLAT | {"train.txt": "images/0.png 0 blue\nimages/1.png 1 red"},
        {"train": ONE_EACH},
    ),
    "numbers that lost their zeros": (
        FLAT | {"train.csv": "id,label\n0,01\n1,02", "val.csv": "id,label\n2,1"},
        {"train": {"01": 1, "02": 1}, "val": {"01": 1}},
    ),
    "test rows with no label": (
        FLAT
        | {"a.csv": table("path,label,split", [*LABELS[:4], "", ""], held_out("train", "test"))},
        {"train": BOTH},
    ),
    "masks in each class": (
        images("blue/images/#.png", "red/images/#.png")
        | images("blue/masks/#.png", "red/masks/#.png", kind="mask"),
        {"all": BOTH},
    ),
    "unlabelled folders": (FOLDERS | images("_Unlabelled/#.png", "to sort/#.png"), {"all": BOTH}),
    "labelled beside unlabelled": (
        images("labeled/blue/#.png", "labeled/red/#.png", "unlabeled/#.png"),
        {"all": BOTH},
    ),
    "train beside unsorted": (
        images("train/blue/#.png", "train/red/#.png", "unsorted/#.png"),
        {"train": BOTH},
    ),
    "numbers written in two ways": (
        FLAT
        | {
            "train.csv": "path;label\nimages/0.png;1,0\nimages/1.png;2.00",
            "val.json": [{"path": "images/2.png", "label": 2.0}],
        },
        {"train": {"1": 1, "2": 1}, "val": {"2": 1}},
    ),
    "numbers that are not all whole": (
        FLAT | {"a.csv": table("path,label", ["1.0", "1.1", "1.10", "1", "01", "1.1"])},
        {"all": {"1.0": 2, "1.1": 2, "1.10": 1, "01": 1}},
    ),
    "files that say nothing of labels": (
        images("blue/#.png", "red/#.png")
        | {"LICENSE.txt": "These are free:\n\nblue/0.png by A\nblue/1.png by B C\nred/0.png by D"}
        | {
            "md5.txt": "ab12  blue/0.png\ncd34  blue/1.png\nef56  red/0.png",
            "labels.txt": "0 blue\n1 red",
        }
        | {"classes.csv": "id,label\n0,blue\n1,red", "log.csv": "epoch,loss\n0,0.5\n1,0.5"}
        | {
            "info.json": {"author": "a", "year": 0},
            "data.yaml": "names: [blue, red]",
            "blue/0.txt": "a sky",
        }
        | {"metadata.csv": "file_name,camera\nblue/0.png,a\nblue/1.png,b\nred/0.png,a"},
        {"all": BOTH},
    ),
    "a class of None among capitals": (
        FLAT | {"a.csv": table("path,label", ["Dent", "None"] * 3)},
        {"all": {"Dent": 3, "None": 3}},
    ),
}


@pytest.mark.parametrize("name", READ)
def test_a_set_is_read_as_its_maker_meant(tmp_path, name):
    files, expected = READ[name]
    assert counts(write(tmp_path, files)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("mask", "no_mask"),
        ("ground_truth", "generated"),
        ("test", "control"),
        ("train", "bus"),
        ("train", "test", "bus"),
        ("label", "no_label"),
        ("unknown", "none", "nan", "other"),
        ("1.0", "2.0"),
    ],
)
@pytest.mark.parametrize("kind", ["photo", "mask"])
@pytest.mark.parametrize("above", [[""], ["train/", "test/"]])
def test_a_class_may_have_a_name_that_means_something_else(tmp_path, names, kind, above):
    write(tmp_path, images(*(f"{it}{name}/#.png" for it in above for name in names), kind=kind))
    expected = {it[:-1] or "all": dict.fromkeys(names, 2) for it in above}
    assert counts(tmp_path) == expected
    taught = ReadOptions(taught=frozenset(names))
    assert set(read_labelled(tmp_path, "test", options=taught).classes) == set(names)


def test_photos_of_people_in_masks_are_no_masks(tmp_path):
    write(tmp_path, images("ann/#.png", "ann/#_mask.png", "bo/#.png", "bo/mask/#.png"))
    assert counts(tmp_path) == {"all": {"ann": 4, "bo": 4}}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Usage", held_out("Training", "Validation")),
        ("where", held_out("TRAIN", "dev")),
        ("is_valid", held_out(False, True)),
        ("isTrain", held_out(1, 0)),
        ("validation", held_out("", "x")),
        ("set", held_out("", "val")),
    ],
)
def test_a_column_of_splits_is_known_by_what_it_holds(tmp_path, header, cells):
    write(tmp_path, FLAT | {"a.csv": table(f"path,label,{header}", LABELS, cells)})
    assert counts(tmp_path) == counts(pd.read_csv(tmp_path / "a.csv")) == SPLIT
    assert counts(tmp_path, split_column="none") == {"all": {"blue": 3, "red": 3}}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("set", held_out("left", "right")),
        ("vehicle", held_out("train", "bus")),
        ("status", held_out("valid", "invalid")),
        ("covid_test", held_out(0, 1)),
        ("valid", [1] * 6),
        ("video", held_out("yes", "no")),
        ("phase", "112233"),
        ("age_group", held_out("child", "adult")),
    ],
)
def test_a_column_that_only_sounds_like_a_split_or_a_group_is_neither(tmp_path, header, cells):
    write(tmp_path, FLAT | {"a.csv": table(f"path,label,{header}", LABELS, cells)})
    report = diki.inspect(tmp_path)
    assert report.tables[0].unread == [header] and report.splits["all"].groups == 0


@pytest.mark.parametrize(
    ("header", "cells"), [("strat_fold", "001122"), ("folds", "AABBCC"), ("valid", "111110")]
)
def test_a_column_that_may_hold_splits_is_refused(tmp_path, header, cells):
    write(tmp_path, FLAT | {"a.csv": table(f"path,label,{header}", LABELS, cells)})
    with pytest.raises(DikiError, match=f"in the column '{header}'.*--split-column none"):
        counts(tmp_path)


def test_the_columns_of_a_list_go_by_their_numbers(tmp_path):
    write(tmp_path, FLAT | {"a.txt": "0 2 1\n1 2 2\n2 1 2"})
    assert counts(tmp_path / "a.txt", label_column="2") == {"all": {"1": 1, "2": 2}}


def test_numbered_folds_are_refused_until_one_is_picked(tmp_path):
    write(tmp_path, FLAT | {"a.csv": table("path,label,kfold", LABELS, [0, 0, 1, 1, 2, 2])})
    with pytest.raises(DikiError, match=r"--split-column 'kfold=2'.*--split-column none"):
        counts(tmp_path)
    assert counts(tmp_path, split_column="kfold=2") == SPLIT
    with pytest.raises(DikiError, match=r"No row .* has '7'"):
        counts(tmp_path, split_column="kfold=7")
    with pytest.raises(DikiError, match="no splits in a column 'part'"):
        counts(tmp_path, split_column="part")


def test_columns_of_splits_or_groups_that_differ_must_be_picked(tmp_path):
    columns = held_out("train", "val"), held_out("val", "train"), "aabbcc", "ababab"
    write(tmp_path, FLAT | {"a.csv": table("path,label,s1,s2,patient,video_id", LABELS, *columns)})
    with pytest.raises(DikiError, match="--split-column 's1' or --split-column 's2'"):
        counts(tmp_path)
    with pytest.raises(DikiError, match="--group-column 'patient' or --group-column 'video_id'"):
        counts(tmp_path, split_column="s1")
    assert counts(tmp_path, split_column="s1", group_column="none") == SPLIT


def test_a_table_without_labels_gives_class_folders_their_groups(tmp_path):
    rows = "file,Patient ID\nb0.png,7\nb1.png,7.0\nr0.png,8\nr1.png,"
    data = read_labelled(write(tmp_path, FOLDERS | {"notes.csv": rows}))
    assert (data.classes, data.groups) == (("blue", "red"), ("7", "7", "8", ""))


WRONG = "path,label\nblue/b0.png,red\nblue/b1.png,blue\nred/r0.png,red\nred/r1.png,red"
OTHER = WRONG.replace(",red", ",sharp").replace(",blue", ",blurred")
NUMBERED = images("batch1/#.png", "batch2/#.png")
REFUSED = {
    "a table that disagrees with the folders": (
        FOLDERS | {"labels.csv": WRONG},
        [{"all": BOTH}, {"all": {"blue": 1, "red": 3}}],
    ),
    "a table of something else": (
        FOLDERS | {"quality.csv": OTHER},
        [{"all": BOTH}, {"all": {"blurred": 1, "sharp": 3}}],
    ),
    "a table of a part of the folders": (
        FOLDERS | {"metadata.csv": "file_name,label\nblue/b0.png,sky"},
        [{"all": BOTH}, {"all": {"sky": 1}}],
    ),
    "guesses for the unsorted images": (
        FOLDERS | images("unsorted/#.png") | {"next.csv": "image,label\nunsorted/0.png,red"},
        [{"all": BOTH}, {"all": {"red": 1}}],
    ),
    "a label file in an unknown format": (
        FOLDERS | {"cvat.xml": "".join(f'<image name="{it}"/>' for it in FOLDERS)},
        [{"all": BOTH}],
    ),
    "a label file that cannot be read": (FOLDERS | {"labels.xlsx": b"PK"}, [{"all": BOTH}]),
    "a file of labels in no format that is read": (
        NUMBERED | {"labels.mat": b"MATLAB"},
        [{"all": {"batch1": 2, "batch2": 2}}],
    ),
    "labels for images that go by other names": (
        FOLDERS | {"a.csv": "photo_no,label\n7,a\n8,b\n9,a"},
        [{"all": BOTH}],
    ),
    "splits by number": (
        FOLDERS | {"train_test_split.txt": "blue/b0.png 1\nblue/b1.png 0\nred/r0.png 1"},
        [{"all": BOTH}],
    ),
    "a list that only mentions a split": (
        FOLDERS | {"bad_training_images.txt": "blue/b0.png\nred/r0.png"},
        [{"all": BOTH}],
    ),
    "guesses of one class": (
        FOLDERS | {"out.csv": WRONG.replace(",red", ",blue")},
        [{"all": BOTH}, {"all": {"blue": 4}}],
    ),
    "guesses for the test images": (
        CLASSES_IN_TRAIN
        | images("test/#.png")
        | {"test.csv": "image,label,score\ntest/0.png,red,1"},
        [{"train": BOTH}, {"test": {"red": 1}}],
    ),
    "guesses beside a table": (
        FLAT | {"a.csv": "id,label\n0,blue\n1,red", "guesses.csv": "id,label\n2,red"},
        [{"all": ONE_EACH}, {"all": {"red": 1}}],
    ),
    "a column that cuts across the folders": (
        FOLDERS | {"a.csv": "file,colour,animal\nb0.png,blue,a\nb1.png,blue,b\nr0.png,red,a"},
        [{"all": BOTH}],
    ),
    "boxes": (
        images("site-a/#.png", "site-b/#.png") | {"a.json": coco(SITES, bbox=[1, 2, 3, 4])},
        [{"all": {"site-a": 2, "site-b": 2}}],
    ),
    "labels under an unknown header": (
        NUMBERED | {"a.csv": "image,dx\nbatch1/0.png,a\nbatch1/1.png,b\nbatch2/0.png,a"},
        [{"all": {"batch1": 2, "batch2": 2}}],
    ),
    "a file beside each image": (
        NUMBERED | {"batch1/0.json": {"label": "a"}, "batch2/1.json": {"label": "b"}},
        [{"all": {"batch1": 2, "batch2": 2}}],
    ),
    "classes in numbered folders": (
        images("day1/blue/#.png", "day1/red/#.png", "day2/blue/#.png", "day2/red/#.png", count=1),
        [{"all": {"day1": 2, "day2": 2}}, {"all": BOTH}],
    ),
    "more folders in each class than there are classes": (
        images(
            *(f"{a}/{b}/#.png" for a in ("colour", "grey") for b in ("oak", "elm", "fir")), count=1
        ),
        [{"all": {"colour": 3, "grey": 3}}, {"all": {"elm": 2, "fir": 2, "oak": 2}}],
    ),
    "a lone train among other folders": (
        images("train/blue/#.png", "train/red/#.png", "bus/#.png"),
        [{"all": {"bus": 2, "train": 4}}, {"train": BOTH}],
    ),
    "several sets": (
        images("nut/train/good/#.png", "nut/test/cut/#.png", "cap/train/good/#.png", count=1),
        [{"all": {"cap": 1, "nut": 2}}, {"train": {"cap": 1, "nut": 1}, "test": {"nut": 1}}],
    ),
    "lists for several folds": (
        FOLDERS
        | {"train1.txt": "blue/b0.png\nred/r0.png", "train2.txt": "blue/b0.png\nred/r1.png"},
        [{"all": BOTH}],
    ),
    "two formats that differ": (
        images("#.png")
        | {"a.json": coco(["0.png", "1.png"]), "a.csv": "path,label\n0.png,x\n1.png,x"},
        [{"all": {"x": 2}}, {"all": ONE_EACH}],
    ),
    "a broken table beside a whole one": (
        FLAT
        | {
            "train.csv": table("path,label", LABELS),
            "val.csv": "path,label\nimages/0.png,\nimages/1.png,red",
        },
        [{"all": {"blue": 3, "red": 3}}],
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_lists_the_readings_and_what_picks_each(cli, tmp_path, name):
    files, expected = REFUSED[name]
    run = cli("inspect", write(tmp_path, files))
    assert run.code == 1 and "No one reading" in run.err
    found = []
    for option, file in re.findall(r"^  (?:(--[^:]+)|Give (.+) in its place): ", run.err, re.M):
        splits = cli("inspect", file or tmp_path, *shlex.split(option), "--json").json["splits"]
        found.append(
            {split: {k: n for k, n in it["classes"].items() if n} for split, it in splits.items()}
        )
    assert found == expected


@pytest.mark.parametrize("gap", ["nan", "NaN", "NA", "N/A", "#N/A", "null", "None", "<NA>"])
def test_a_word_for_a_gap_is_a_missing_label(tmp_path, gap):
    write(tmp_path, FLAT | {"a.csv": table("path,label", [*LABELS[:5], gap])})
    with pytest.raises(DikiError, match=f"line 7: the label is missing.*'{gap}'"):
        counts(tmp_path)


@pytest.mark.parametrize("unsure", ["-1", "-1.0", "?", "u", "0.5", "2"])
def test_uncertain_marks_are_refused_with_each_column_and_its_count(tmp_path, unsure):
    columns = "101010", [unsure] * 5 + [1], [unsure, 0, 1, "", 0, 1], range(40, 46)
    write(tmp_path, FLAT | {"a.csv": table("path,blue,green,red,age", *columns)})
    with pytest.raises(DikiError, match=r"in 'green' \(5, .*\), 'red' \(1, [^)]*\)\. Replace"):
        counts(tmp_path, multi_label=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", "b", "a b", "b a", "a", "a"], {"a": 5, "b": 3}),
        (["1 20", "3", "3 20", "3", "3", "3"], {"1": 1, "20": 2, "3": 5}),
        (["bare_soil road", "haze road", *["haze"] * 4], {"bare_soil": 1, "road": 2, "haze": 5}),
        (["sea lion", "sea", "bare soil"] * 2, {"sea lion": 2, "sea": 2, "bare soil": 2}),
        (["sea lion", "sea", "lion", "sea;lion", "", ""], {"sea lion": 1, "sea": 2, "lion": 2}),
    ],
)
def test_spaces_part_tags_only_where_the_table_shows_it(tmp_path, cells, expected):
    write(tmp_path, FLAT | {"a.csv": table("path,tags", cells)})
    assert counts(tmp_path, multi_label=True) == {"all": expected}


def test_spaces_that_may_or_may_not_part_tags_are_refused(tmp_path):
    cells = ["red car", "red bus", "blue car"] * 2
    write(tmp_path, FLAT | {"a.csv": table("path,tags", cells)})
    with pytest.raises(DikiError, match="'red car', which may be one tag or several"):
        counts(tmp_path, multi_label=True)


def test_a_task_keeps_its_own_spelling_of_a_number(empty_bank, tmp_path):
    numbered = [(image, f"{at // 4}.0") for at, image in enumerate(tiny.images("warm"))]
    empty_bank.learn(numbered, task="t", method="ridge")
    write(tmp_path / "more", FLAT | {"a.csv": "path,label\nimages/0.png,1"})
    assert empty_bank.update("t", tmp_path / "more/a.csv").classes == ["0.0", "1.0", "2.0"]


def test_label_studios_names_for_uploads_lead_to_the_files(tmp_path):
    names = {"IMG 7 (1).png": "IMG_7_1.png", "é [a]+b.png": "%C3%A9_ab.png"}
    rows = [{"image": f"/data/upload/3/4a7d1ed4-{it}", "choice": "a"} for it in names.values()]
    write(tmp_path, dict.fromkeys(names, picture("photo")) | {"export.json": rows})
    assert {image.name for image in read_labelled(tmp_path).images} == set(names)
    write(tmp_path, {"IMG_7_1.png": picture("photo")})
    with pytest.raises(DikiError, match="may be any of"):
        read_labelled(tmp_path)


def test_hugging_faces_parquet_has_its_images_and_the_names_of_its_classes(empty_bank, tmp_path):
    import datasets

    for split, seed in (("train", 0), ("test", 1)):
        pictures, names = zip(*tiny.pairs("warm", 4, seed=seed), strict=True)
        dataset = datasets.Dataset.from_dict({"image": [*pictures], "label": [*names]})
        dataset.class_encode_column("label").to_parquet(tmp_path / f"set/{split}-0-of-1.parquet")
    assert empty_bank.learn(tmp_path / "set", method="ridge").classes == ["orange", "pink", "red"]
    result = empty_bank.evaluate(tmp_path / "set")
    assert (result.images, result.training_images, result.accuracy) == (12, 0, 1)


def test_the_options_of_a_set_hold_for_its_validation_set_where_they_fit(cli, bank, data, tmp_path):
    files = tiny.write_folders(tmp_path, tiny.pairs("warm", 4)).glob("[opr]*/*")
    rows = [f"{file},{file.parent.name},{file.stem[-1]}" for file in files]
    (tmp_path / "a.csv").write_text("\n".join(["path,label,fold", *rows]))
    options = ["--data-format", "table", "--split-column", "fold=0", "--val", data / "warm/test"]
    report = cli(
        "learn", bank.path, tmp_path / "a.csv", "--method", "ridge", *options, "--json"
    ).json
    assert (report["images"], report["held_out"]) == (12 - sum(it[-1] == "0" for it in rows), 15)


def test_inspect_shows_the_format_the_counts_and_what_is_left_out(cli, tmp_path):
    rows = table("path,label,set,video,note", LABELS, held_out("train", "val"), "aabbcc", "xxxxxx")
    write(tmp_path, FLAT | images("images/extra#.png") | {"a.csv": rows, "scan.dcm": "x"})
    (tmp_path / "images/5.png").unlink()
    out = cli("inspect", tmp_path).out
    assert "Format: table" in out and "splits from 'set', groups from 'video'" in out
    assert re.search(r"class +train +val\nblue +2 +1\nred +2 +1\n.*\n\(groups\) +2 +1", out)
    assert "Left out 2 ('images/extra0.png', 'images/extra1.png'): no table labels them." in out
    assert "DICOM" in out and "Not read: 'note'" in out and re.search("not on disk: .*5.png", out)
    assert cli("inspect", tmp_path, "--data-format", "csv").code == 2
    assert "not in the format 'coco'" in cli("inspect", tmp_path, "--data-format", "coco").err


@pytest.mark.slow
def test_inspect_loads_no_model(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "diki",
        "inspect",
        write(tmp_path, FOLDERS),
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "class-folders" in run.stdout and not re.search(r"\| +torch$", run.stderr, re.M)
