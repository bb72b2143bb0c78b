"""Dropped folders are read as the command line reads them."""

import pytest
import tiny

from diki.data.sources import read_labelled

IMAGES = tiny.images("plants", 8)


def read(teacher, *paths):
    readings = teacher.post("/folders", paths=paths)
    named = [
        {label: [paths[at] for at in its] for label, its in each["classes"].items()}
        for each in readings
    ]
    return named, readings


@pytest.mark.parametrize(
    "folders",
    [
        ["cat", "dog"],
        ["cat"],
        ["cat", "cat/kittens", "dog/2024/may"],
        ["cat/day1", "cat/day2", "dog/day1", "dog/day2"],
        ["export/images/cat", "export/images/dog"],
        ["train/cat", "train/dog", "test/cat", "test/dog"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
        ["cat", "dog", "unlabeled"],
    ],
)
def test_each_file_gets_the_class_that_learn_gives_it(teacher, tmp_path, folders):
    paths = [f"pets/{folder}/{n}.png" for n, folder in enumerate(folders)]
    for path, image in zip(paths, IMAGES, strict=False):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / path)
    data, expected = read_labelled(tmp_path / "pets", "train"), {}
    for file, (label,) in zip(data.images, data.labels, strict=True):
        expected.setdefault(data.classes[label], []).append(file.relative_to(tmp_path).as_posix())
    (found,), (reading,) = read(teacher, *paths)
    assert {label: sorted(its) for label, its in found.items()} == {
        label: sorted(its) for label, its in expected.items()
    }
    left_out = sum(map(len, reading["left_out"].values()))
    assert not reading["doubts"] and left_out == len(paths) - len(data)


def test_folders_that_are_dropped_by_themselves_are_classes_with_all_below_them(teacher):
    assert read(teacher, "cat/a.png", "cat/old/b.png")[0] == [
        {"cat": ["cat/a.png", "cat/old/b.png"]}
    ]
    assert read(teacher, "cat/x/a.png", "dog/y/b.png")[0] == [
        {"cat": ["cat/x/a.png"], "dog": ["dog/y/b.png"]}
    ]
    known = ["red/monday/a.png", "red/tuesday/b.png"]
    assert read(teacher, *known)[0] == [{"red": known}]


def test_folders_in_doubt_give_each_reading(teacher):
    paths = [f"all/{site}/{label}/1.png" for site in ("site1", "site2") for label in ("cat", "dog")]
    found, readings = read(teacher, *paths)
    assert [sorted(each) for each in found] == [["site1", "site2"], ["cat", "dog"]]
    assert all(each["doubts"] for each in readings)


def test_masks_and_tables_are_named_and_not_taught(teacher):
    paths = ["mask/a.png", "bare/a.png", "bare/masks/a.png", "bare/labels.csv"]
    found, (reading,) = read(teacher, *paths)
    assert found == [{"mask": paths[:1], "bare": paths[1:2]}]
    assert list(reading["left_out"].values()) == [[2], [3]]


@pytest.mark.parametrize("path", ["../up/a.png", "/etc/a.png", "a//b.png", "a/\0.png", "x" * 300])
def test_a_path_that_leaves_the_drop_or_is_none_is_refused(teacher, path):
    assert "no path inside" in teacher.post("/folders", 422, paths=[path])["detail"]
