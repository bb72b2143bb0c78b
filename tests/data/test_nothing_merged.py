"""Classes that the user kept apart stay apart, and every image of a zip arrives."""

import os
import shutil
import zipfile

import pytest
import tiny
from serving import png

from diki import DikiError
from diki.data.sources import read_labelled

IMAGES = tiny.images("warm", 10)


def counts(data):
    found = read_labelled(data)
    return {name: found.targets.count(at) for at, name in enumerate(found.classes)}


@pytest.mark.parametrize("classes", ["12345", "123"])
def test_classes_whose_folders_are_named_like_other_classes_are_all_read(tmp_path, classes):
    for at, name in enumerate(classes):
        tiny.write_folders(tmp_path / name, [(IMAGES[2 * at], "1"), (IMAGES[2 * at + 1], "2")])
    assert counts(tmp_path) == dict.fromkeys(classes, 2)


def test_a_folder_of_the_same_classes_is_left_out_only_if_it_holds_the_same_files(tmp_path):
    tiny.write_folders(tmp_path / "set", tiny.pairs("plants", 2))
    shutil.move(shutil.copytree(tmp_path / "set", tmp_path / "again"), tmp_path / "set")
    assert counts(tmp_path / "set") == {"lime": 2, "moss": 2}
    IMAGES[0].save(tmp_path / "set/again/lime/000.png")
    with pytest.raises(DikiError, match="with other images"):
        counts(tmp_path / "set")


def test_a_lone_letter_keeps_its_case(empty_bank):
    letters = dict(zip(tiny.DOMAINS["warm"], "AaB", strict=True))
    pairs = [(image, letters[name]) for image, name in tiny.pairs("warm")]
    assert empty_bank.learn(pairs, task="t", method="ridge").classes == ["A", "B", "a"]
    report = empty_bank.update("t", [(image, "b") for image in tiny.images("cold")[:4]])
    assert report.changes.new_classes == ["b"]
    assert [it.label for it in empty_bank.predict(tiny.images("warm", 1), labels=[*"AaB"])] == [
        *"AaB"
    ]


def test_two_folders_are_never_one_class(tmp_path):
    tiny.write_folders(tmp_path, [(IMAGES[0], "A"), (IMAGES[1], "a")])
    if len([*tmp_path.iterdir()]) == 1:
        pytest.skip("this disk ignores case")
    assert counts(tmp_path) == {"A": 1, "a": 1}
    tiny.write_folders(tmp_path, [(IMAGES[2], "Co"), (IMAGES[3], "CO")])
    with pytest.raises(DikiError, match="folders 'CO' and 'Co'"):
        counts(tmp_path)


def zipped(file, members):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_of_one_name_are_all_read_unless_a_table_must_tell_them_apart(tmp_path):
    names = ["red/a.png", "red/a.png", "red\\a.png", "../red/a.png", "red/a (2).png", "blue/a.png"]
    members = list(zip(names, map(png, IMAGES), strict=False))
    assert counts(zipped(tmp_path / "a.zip", members + members[:1])) == {"blue": 1, "red": 5}
    with pytest.raises(DikiError, match=r"several files 'red/a\.png'"):
        counts(zipped(tmp_path / "b.zip", [*members, ("labels.csv", "path,label\nred/a.png,x")]))


def with_raw_name(file, name):
    """A zip with a class of that name in bytes, and no mark of UTF-8."""
    filler = "Q" * len(name)
    zipped(file, [(f"{filler}/a.png", png(IMAGES[0])), ("other/a.png", png(IMAGES[1]))])
    file.write_bytes(file.read_bytes().replace(f"{filler}/".encode(), name + b"/"))
    return file


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_names_without_a_mark_are_read_as_windows_and_macos_write_them(tmp_path, encoding):
    file = with_raw_name(tmp_path / "a.zip", "grün café".encode(encoding))
    assert counts(file) == {"grün café": 1, "other": 1}


@pytest.mark.parametrize(("name", "page"), [("划痕", "gbk"), ("кот", "cp866"), ("café", "cp1252")])
def test_names_in_another_code_page_are_refused(tmp_path, name, page):
    with pytest.raises(DikiError, match="neither UTF-8 nor CP437"):
        counts(with_raw_name(tmp_path / "a.zip", name.encode(page)))


@pytest.mark.skipif(os.name == "nt", reason="a name cannot hold a colon")
def test_a_colon_in_a_zips_class_names_no_drive(tmp_path):
    members = zip(["A:ok/a.png", "B:ok/a.png", "C:/bad/a.png"], map(png, IMAGES), strict=False)
    assert counts(zipped(tmp_path / "a.zip", members)) == {"A:ok": 1, "B:ok": 1, "bad": 1}
