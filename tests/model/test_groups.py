"""Honest accuracy: copies, the user's groups, and the interval."""

import pandas as pd
import pytest
import tiny
import torch
from PIL import Image, ImageChops
from scipy.stats import binomtest

from diki import Bank
from diki.backbone.encoder import EMBEDDING
from diki.model.gate import draw_anchors
from diki.model.groups import find_groups
from diki.model.trust import interval

WHOLE = {EMBEDDING: 1.0}


def found_groups(x, targets, given=None):
    given = torch.zeros_like(targets) if given is None else given
    return find_groups(tiny.examples_of(x, targets, given_groups=given), WHOLE)[0].groups


def in_copies(pictures, classes, noise, seed=0):
    """Features of a class, a picture and a copy's own change; with each row's picture and class."""
    torch.manual_seed(seed)
    targets = pictures % classes
    x = torch.randn(classes, 512)[targets] + torch.randn(int(pictures.max()) + 1, 512)[pictures]
    return x + noise * torch.randn(x.shape), targets


def same_partition(one, other):
    return (one[:, None] == one).equal(other[:, None] == other)


def patients(count, each, seed=0):
    """Each has a shade of their own, which says nothing of their label."""
    shades = torch.randint(30, 220, (count, 3), generator=torch.Generator().manual_seed(seed))
    rows = [
        (tiny.picture(tuple(shade), n), "ab"[patient % 2], f"patient {patient}")
        for patient, shade in enumerate(shades.tolist())
        for n in range(each)
    ]
    return pd.DataFrame(rows, columns=["image", "label", "group"])


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 3), (72, 100)])
def test_the_interval_is_clopper_and_pearsons(right, count):
    expected = binomtest(right, count).proportion_ci(0.95, "exact")
    assert interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("pictures", "noise"),
    [
        (torch.arange(90), 1.0),
        (torch.arange(60).repeat(3), 1.0),
        (torch.cat([torch.arange(60), torch.arange(0, 60, 3).repeat(2)]), 0.7),
        (torch.cat([torch.arange(90), torch.zeros(25).long()]), 0.1),
    ],
    ids=["none", "all augmented", "one class augmented", "a burst"],
)
def test_copies_are_found_from_the_features(pictures, noise):
    assert same_partition(found_groups(*in_copies(pictures, 3, noise)), pictures)


def test_copies_are_found_in_a_set_larger_than_a_window(monkeypatch):
    monkeypatch.setattr("diki.model.groups._WINDOW", 128)
    pictures = torch.arange(150).repeat(3)
    assert same_partition(found_groups(*in_copies(pictures, 2, 0.2)), pictures)


def test_a_copy_joins_its_originals_group_but_no_likeness_joins_two_groups():
    x, targets = in_copies(torch.cat([torch.arange(30), torch.tensor([0, 1])]), 3, 0.1)
    given = torch.zeros(32).long().index_put((torch.tensor([0, 1, 31]),), torch.tensor([7, 8, 9]))
    groups = found_groups(x, targets, given)
    assert groups[30] == groups[0] and groups[31] != groups[1]


def test_anchors_are_one_copy_of_each_picture_and_come_from_every_group():
    pictures = torch.arange(2000) // 2
    groups = (pictures - 989).clamp(min=0)  # one video, and ten photos at the very end
    examples = tiny.examples_of(
        torch.zeros(2000, 4), pictures * 0, groups=groups, picture_ids=pictures
    )
    drawn = draw_anchors(examples, WHOLE)
    assert len(drawn) == len(pictures[drawn].unique()) == 512
    assert len(groups[drawn].unique()) == 11


@pytest.mark.parametrize("method", ["ridge", "diki-plus"])
def test_the_users_groups_are_left_out_whole(empty_bank, method):
    report = empty_bank.learn(patients(16, 12), task="t", method=method, epochs=1)
    assert (report.held_out, report.groups) == (192, 16)
    assert report.accuracy < 0.8 and report.accuracy_interval[0] < 0.5
    assert report.without_branch == 0


def test_groups_last_through_updates_and_their_names_are_not_stored(empty_bank):
    frame = patients(8, 6)
    at_once = empty_bank.learn(frame, task="a", method="ridge")
    empty_bank.learn(frame[::2], task="b", method="ridge")
    empty_bank.update("b", frame[1::2])
    in_steps = empty_bank.update("b", frame[["image", "label"]])
    assert (in_steps.groups, in_steps.accuracy) == (8, at_once.accuracy)
    content = (empty_bank.path / "tasks/b.safetensors").read_bytes()
    assert b"patient" not in content


def test_a_tables_group_may_span_classes_or_be_blank(empty_bank, tmp_path):
    files = sorted(tiny.write_folders(tmp_path / "set", tiny.pairs("warm", 4)).glob("*/*"))
    names = ["Lot 1", "lot 1 ", "lot 2", ""] * 3
    lines = [f"{file},{file.parent.name},{name}" for file, name in zip(files, names, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,Group", *lines]))
    assert empty_bank.learn(tmp_path / "t.csv", method="ridge").groups == 2 + 3


def test_classes_that_lie_in_one_group_are_named(empty_bank):
    frame = pd.DataFrame(tiny.pairs("warm"), columns=["image", "label"])
    report = empty_bank.learn(frame.assign(group="all"), task="a")
    assert report.accuracy is None and "No group can be held out" in report.warnings[0]
    assert empty_bank.evaluate(tiny.pairs("warm", seed=1), task="a").accuracy == 1
    report = empty_bank.learn(frame.assign(group=["video"] * 10 + [None] * 20), task="b")
    assert report.held_out == 20 and "lies in one group: 'red'" in report.warnings[0]
    found = empty_bank.predict(tiny.images("warm"), task="b", min_accuracy=0.7)
    assert {each.label for each in found if each.accepted} == {"orange", "pink"}


def test_the_papers_method_names_a_picture_under_two_labels(empty_bank, data):
    file = data / "cold/train/blue/000.png"
    pairs = [*tiny.pairs("warm"), (file, "red"), (file, "pink")]
    report = empty_bank.learn(pairs, task="t", method="diki", epochs=1)
    assert f"more than one label: {str(file)!r}" in str(report.warnings[0])


def test_validation_images_from_a_training_group_are_not_counted(empty_bank):
    frame = patients(10, 4)
    report = empty_bank.learn(frame[:30], val=frame[30:], task="t", method="ridge")
    assert (report.held_out, report.groups) == (8, 2)
    assert "2 validation images" in report.warnings[0]


def test_exported_names_make_groups_within_a_class(empty_bank, tmp_path):
    for number, (image, label) in enumerate(tiny.pairs("warm", 8)):
        (tmp_path / "set" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "set" / label / f"{number % 4}_png.rf.{number:032x}.png")
    report = empty_bank.learn(tmp_path / "set", method="ridge")
    assert report.groups == 12
    low, _ = empty_bank.evaluate(tmp_path / "set").accuracy_interval
    assert low == pytest.approx(0.025 ** (1 / 12))


@pytest.mark.parametrize("nudge", [0, 1])
def test_one_picture_under_two_labels_is_named(empty_bank, tmp_path, nudge):
    root = tiny.write_folders(tmp_path / "set", tiny.pairs("warm"))
    again = ImageChops.add(*[Image.open(root / "red/003.png")] * 2, scale=2, offset=nudge)
    again.save(root / "pink/again.png")
    report = empty_bank.learn(root, method="ridge")
    assert "003.png" in report.warnings[0] and "again.png" in report.warnings[0]
    assert report.accuracy < 1


def test_the_commands_give_the_interval_and_what_it_rests_on(cli, bank, data):
    run = cli("update", bank.path, "warm", data / "warm")
    assert "95% interval: " in run.out and " 30 held-out images" in run.out
    low, high = cli("update", bank.path, "cold", data / "cold", "--json").json["accuracy_interval"]
    assert 0.8 < low < 0.025 ** (1 / 30) and high == pytest.approx(1)
    assert "95% interval: 78.2 to 100.0%" in cli("evaluate", bank.path, data / "warm").out


@pytest.mark.real
@tiny.needs_shared
def test_augmented_copies_are_found_on_the_real_backbone_whatever_their_names(tmp_path):
    bank, root = Bank.create(tmp_path), tiny.SHARED.parent / "cases/augmented-copies/data"
    assert bank.learn(root, task="named", method="ridge").groups == 8
    nameless = [(file.read_bytes(), file.parent.name) for file in sorted(root.glob("*/*"))]
    assert 8 <= bank.learn(nameless, task="nameless", method="ridge").groups <= 10
