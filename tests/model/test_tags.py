"""Several labels an image."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from PIL import ImageDraw
from sklearn.metrics import average_precision_score, f1_score

from diki import DikiError
from diki.data.reading import ReadOptions
from diki.data.sources import read_labelled

MARKS = {"bare soil": (200, 30, 30), "grass": (30, 200, 30), "water": (30, 30, 200)}
TAGGED = {"a.png": ["bare soil", "grass"], "b.png": ["grass"], "c.png": []}


def scenes(count, seed=0):
    """So many of each set of tags, the empty one too. A tag is a band of its colour."""
    found = []
    for number, shown in enumerate([*itertools.product((0, 1), repeat=3)] * count):
        image, tags = tiny.picture((120,) * 3, 1000 * seed + number), []
        for top, (tag, colour), on in zip((0, 14, 28), MARKS.items(), shown, strict=True):
            if on:
                ImageDraw.Draw(image).rectangle((0, top, 40, top + 10), fill=colour)
                tags.append(tag)
        found.append((image, tags))
    return found


def table(folder, tagged):
    folder.mkdir()
    for number, (image, _) in enumerate(tagged):
        image.save(folder / f"{number:03}.png")
    lines = [f"{number:03}.png,{';'.join(tags)}" for number, (_, tags) in enumerate(tagged)]
    (folder / "tags.csv").write_text("\n".join(["image,labels", *lines]))
    return folder / "tags.csv"


def listing(data):
    for name in TAGGED if isinstance(data, Path) else ():
        tiny.picture((1, 2, 3), 0).save((data.parent if data.is_file() else data) / name)
    read = read_labelled(data, "train", options=ReadOptions(multi_label=True))
    rows = zip(read.images, read.labels, strict=True)
    return {str(image)[-5:]: [read.classes[at] for at in labels] for image, labels in rows}


@pytest.fixture
def tagging(bank):
    bank.learn(scenes(8), task="land", multi_label=True)
    return bank


@pytest.mark.parametrize(
    "text",
    [
        "image,labels\na.png,bare soil;grass\nb.png,grass\nc.png,\n",
        'path;Tags\na.png;"grass; bare soil;"\nb.png;grass\nc.png\n',
        'image,label\na.png,"bare soil, grass"\nb.png,grass|grass\nc.png,\n',
        "image,labels\na.png,\"['bare soil', 'grass']\"\nb.png,['grass']\nc.png,[]\n",
        "image,labels\na.png,['bare soil' 'grass']\nb.png,[grass]\nc.png,[]\n",
        "image,label\na.png,bare soil\nb.png,grass\na.png,grass\nc.png,\n",
        "filename, bare soil, grass, tanks\na.png, 1, 1, 0\nb.png, 0, 1, 0\nc.png, 0, 0, 0\n",
        "image,bare soil,grass\na.png,1.000e+00,1.00\nb.png,0.000e+00,1.00\nc.png,0E0,0.00\n",
        "image,labels\na.png,\"[np.str_('bare soil'), 'grass', None]\"\nb.png,grass\nc.png,[nan]\n",
        ",image,bare soil,grass,note\n0,a.png,TRUE,x,dim\n1,b.png,FALSE,1.0,\n2,c.png,,,\n",
    ],
)
def test_a_table_of_tags_reads_the_same_however_it_is_written(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert listing(tmp_path / "t.csv") == TAGGED


def test_lists_and_columns_in_python_read_like_a_table(tmp_path):
    import datasets

    lines = [json.dumps({"file_name": name, "labels": tags}) for name, tags in TAGGED.items()]
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    lists = pd.DataFrame({"path": [*TAGGED], "tags": [np.array(t) for t in TAGGED.values()]})
    columns = pd.DataFrame(
        {"path": [*TAGGED], "bare soil": [1, 0, None], "grass": [True, True, False]}
    )
    dataset = datasets.Dataset.from_dict({"image": [*TAGGED], "labels": [[0, 1], [1], []]})
    dataset = dataset.cast_column("labels", datasets.List(datasets.ClassLabel(names=[*MARKS])))
    for data in (tmp_path, list(TAGGED.items()), lists, columns, dataset):
        assert listing(data) == TAGGED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,grass\na.png,1\nb.png,-1\nc.png,0\n", "'grass' .1, such as '-1' in line 3"),
        ("image,note\na.png,dim\n", "no tags in its columns"),
        ('image,labels\na.png,"[0, 1, 1]"\n', "name no tag"),
        ('image,labels\na.png,"[0.0, 1.0]"\n', "name no tag"),
        ('image,labels\na.png,"[True, False]"\n', "name no tag"),
    ],
)
def test_doubtful_tags_are_refused_with_their_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DikiError, match=message):
        listing(tmp_path / "t.csv")


def test_a_column_of_marks_is_a_tag_whatever_it_is_called(tmp_path):
    frame = pd.DataFrame({"path": ["a.png", "b.png"], "red": 1, "target": [1, 0], "group": [0, 1]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for data in (frame, tmp_path / "t.csv"):
        found = {name: set(tags) for name, tags in listing(data).items()}
        assert found == {"a.png": {"red", "target"}, "b.png": {"red", "group"}}


def test_two_marks_that_could_be_numbered_tags_get_a_warning(bank):
    pairs = [(image, [at % 2, 1 - at % 2]) for at, image in enumerate(tiny.images("warm"))]
    assert "every tag" in bank.learn(pairs, task="t", multi_label=True).warnings[0]


def test_an_array_of_one_number_is_one_class():
    pairs = [("a.png", np.array([3])), ("b.png", np.array([[4]])), ("c.png", "()")]
    assert sorted(read_labelled(pairs, "train").classes) == ["()", "3", "4"]


def test_a_folder_for_no_tag_can_be_made_by_hand(cli, tagging, tmp_path):
    (blank, _), *_, (full, _) = scenes(1, seed=5)
    full.save(tmp_path / "full.png")
    out = tmp_path / "sorted"
    cli("predict", tagging.path, tmp_path / "full.png", "--task", "land", "--sort-into", out)
    (out / "no tag").mkdir()
    blank.save(out / "no tag/blank.png")
    assert listing(out)["k.png"] == []


def test_tags_without_the_flag_point_to_it(cli, bank, tmp_path):
    file = table(tmp_path / "set", [scene for scene in scenes(1) if scene[1]])
    assert "--multi-label" in cli("learn", bank.path, file, "--method", "ridge").err
    for text in ("image,label\n000.png,\"['a', 'b']\"\n", "image,a,b\n000.png,1,1\n"):
        file.write_text(text)
        run = cli("learn", bank.path, file, "--replace")
        assert run.code == 1 and "--multi-label" in run.err
    with pytest.raises(DikiError, match="multi_label=True"):
        bank.learn(scenes(1)[1:], task="t")


def test_a_comma_in_a_class_name_is_no_list(empty_bank):
    names = {"red": "tench, Tinca tinca", "orange": "goldfish, Carassius", "pink": "(other)"}
    pairs = [(image, names[name]) for image, name in tiny.pairs("warm")]
    assert "multi" not in str(empty_bank.learn(pairs, task="t", method="ridge").warnings)


def test_a_multi_label_task_gives_every_tag_that_holds(tagging):
    images, truths = zip(*scenes(3, seed=1), strict=True)
    found = tagging.predict(images, task="land", top=1)
    assert [sorted(each.labels) for each in found] == list(truths)
    assert found[7].label == found[7].labels[0] and found[0].score < 0.5
    wanted = [[tag in tags for tag in MARKS] for tags in truths]
    assert (tagging.predict_proba(images, task="land") >= 0.5).tolist() == wanted
    assert any(each.accepted for each in tagging.predict(images, task="land", min_accuracy=0.7))
    foreign = tagging.predict(tiny.images("warm") + tiny.images("cold"), task="land")
    assert 0.5 < max(each.score for each in foreign if not each.familiar) <= 0.6001


def test_it_answers_only_when_it_is_named(tagging):
    image = scenes(1)[-1][0]
    assert tagging.predict(image)[0].task != "land"
    assert tagging.predict(image, labels=["grass", "water"])[0].task is None
    assert [task.name for task in tagging.tasks() if task.multi_label] == ["land"]
    tagging.remove("warm")
    tagging.remove("cold")
    with pytest.raises(DikiError, match="--task 'land'"):
        tagging.predict(image)


def test_evaluation_agrees_with_scikit_learn(tagging, tmp_path):
    test = scenes(4, seed=1)
    test[:6] = [(image, ["grass"]) for image, _ in test[:6]]
    result = tagging.evaluate(test, task="land", report=tmp_path / "page.html")
    found = tagging.predict_proba([image for image, _ in test], task="land")
    wanted = np.array([[tag in tags for tag in MARKS] for _, tags in test])
    assert result.tags.micro_f1 == pytest.approx(f1_score(wanted, found >= 0.5, average="micro"))
    assert result.tags.mean_average_precision == pytest.approx(
        average_precision_score(wanted, found)
    )
    assert result.accuracy == 27 / 32 and "By tag" in (tmp_path / "page.html").read_text()


def test_tags_taught_in_steps_give_the_task_taught_at_once(empty_bank):
    tagged = scenes(4)
    names = {"bare soil": ["soil", "dirt"], "grass": ["grass", "junk"], "water": ["water"]}
    rough = [(image, [name for tag in tags for name in names[tag]]) for image, tags in tagged]
    empty_bank.learn([*rough[:20], (rough[20][0], ["soil", "grass"])], task="a", multi_label=True)
    assert empty_bank.update("a", rough[20:]).changes.relabelled == 1
    report = empty_bank.update("a", rename={"soil": "bare soil", "dirt": "bare soil"}, drop="junk")
    assert (report.images, report.classes) == (32, [*MARKS])
    empty_bank.learn(tagged, task="b", multi_label=True)
    one, other = (empty_bank.predict_proba([i for i, _ in scenes(1, 1)], task=t) for t in "ab")
    assert one == pytest.approx(other, abs=1e-2)


def test_a_new_tag_is_not_taken_as_absent_from_earlier_images(empty_bank):
    def without_water(tagged):
        return [(image, [tag for tag in tags if tag != "water"]) for image, tags in tagged]

    empty_bank.learn(without_water(scenes(12)), task="land", multi_label=True)
    earlier = {suspect.id for suspect in empty_bank.audit("land", top=96)}
    assert len(earlier) == 96
    empty_bank.update("land", scenes(2, seed=1))
    report = empty_bank.update("land", rename={"grass": "lawn"})  # what was not said stays so
    assert report.tags.per_tag["water"].images == 8 and report.tags.per_tag["water"].precision == 1
    assert earlier.isdisjoint(suspect.id for suspect in empty_bank.audit("land"))
    test = scenes(12)[:16] + scenes(4, seed=2)
    found = empty_bank.predict([image for image, _ in test], task="land")
    assert ["water" in each.labels for each in found] == ["water" in tags for _, tags in test]


def test_a_new_tag_needs_images_that_are_known_to_lack_it(tagging, cli, tmp_path):
    sunny = [(image, ["sun"]) for image in tiny.images("warm")]
    with pytest.raises(DikiError, match=r"known to lack the tags 'sun'.*--absent-before"):
        tagging.update("land", sunny)
    with pytest.raises(DikiError, match="no tag 'son'"):
        tagging.update("land", sunny, absent_before="son")
    run = cli(
        "update", tagging.path, "land", table(tmp_path / "t", sunny), "--absent-before", "sun"
    )
    found = tagging.predict([tiny.images("warm", seed=2)[0], scenes(1, seed=3)[1][0]], task="land")
    assert run.code == 0 and ["sun" in each.labels for each in found] == [True, False]


def test_an_audit_finds_a_missing_tag_and_a_wrong_one(tagging):
    tagged = scenes(8)
    tagging.update("land", [(tagged[7][0], ["grass", "water"]), (tagged[0][0], ["water"])])
    found = {(each.label, each.suggested) for each in tagging.audit("land")}
    assert found == {("grass;water", "bare soil;grass;water"), ("water", "")}
    assert len(tagging.suggest("land", [image for image, _ in scenes(1, 2)], top=3)) == 3


def test_the_commands_learn_predict_sort_and_update_tags(cli, empty_bank, tmp_path):
    train, test = table(tmp_path / "train", scenes(8)), table(tmp_path / "new", scenes(1, seed=1))
    bank, out = empty_bank.path, tmp_path / "sorted"
    assert "Micro-F1" in cli("learn", bank, train, "--task", "t", "--multi-label").out
    assert "average precision" in cli("evaluate", bank, test, "--task", "t").out
    run = cli("predict", bank, test.parent, "--task", "t", "--format", "csv", "--sort-into", out)
    rows = list(csv.DictReader(run.out.splitlines()))
    assert sorted(rows[7]["labels"].split(";")) == [*MARKS] and rows[0]["labels"] == ""
    cli("update", bank, "t", out)
    changes = cli("update", bank, "t", test, "--json").json["changes"]
    assert changes["relabelled"] == 0 and changes["added"] == len(list(out.glob("unknown/*")))
    run = cli("learn", bank, train, "--multi-label", "--method", "diki")
    assert run.code == 2 and "gives an image one label" in run.err


def test_a_tag_keeps_its_counterexamples_through_a_merge_and_a_forget(tagging):
    others = scenes(1, seed=5)[:4]
    tagging.update("land", [*others, *((image, ["sun"]) for image in tiny.images("warm"))])
    with pytest.raises(DikiError, match="known to lack the tags 'sun'"):
        tagging.update("land", forget=others[0][0])
    assert tiny.stored(tagging, "land")[1]["examples.unchecked"].any()
    tagging.update("land", rename={"sun": "grass"})
    assert not tiny.stored(tagging, "land")[1]["examples.unchecked"].any()
