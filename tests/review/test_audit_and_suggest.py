"""Which labels to check, which to add, and sorting a pile to correct it."""

import csv
import shutil

import pandas as pd
import pytest
import tiny
import torch

from diki import DikiError
from diki.backbone.encoder import EMBEDDING, Features
from diki.data.sorted_index import INDEX
from diki.model.ridge import PENALTY, Solve
from diki.review import suggest


@pytest.fixture
def mislabelled(empty_bank, tmp_path):
    root = tiny.write_folders(tmp_path / "set", tiny.pairs("warm"))
    (root / "red/003.png").rename(root / "pink/003.png")
    (root / "orange/012.png").rename(root / "red/012.png")
    empty_bank.learn(root, task="t", epochs=1)
    return root


def files_in(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != INDEX)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def test_an_audit_finds_wrong_labels_from_the_task_file_alone(empty_bank, mislabelled):
    shutil.rmtree(mislabelled)
    found = empty_bank.audit("t")
    expected = {("003.png", "pink", "red"), ("012.png", "red", "orange")}
    assert {(each.image[-7:], each.label, each.suggested) for each in found} == expected
    more = empty_bank.audit("t", top=5)
    assert more[:2] == found and more[1].score > 0.5 > more[2].score >= more[4].score
    empty_bank.update("t", forget=[each.id for each in found], branch="keep")
    assert empty_bank.audit("t") == []


def test_an_audits_table_goes_back_into_an_update(cli, empty_bank, mislabelled, tmp_path):
    rows = list(csv.reader(cli("audit", empty_bank.path, "t", "--format", "csv").out.splitlines()))
    assert rows[0] == ["image", "id", "label", "suggested", "score"]
    assert list(cli("audit", empty_bank.path, "t", "--format", "jsonl").rows[0]) == rows[0]
    assert "003.png" in cli("audit", empty_bank.path, "t").out
    lines = ["image,id,old,label,score", *map(",".join, rows[1:])]
    (tmp_path / "mended.csv").write_text("\n".join(lines))
    assert empty_bank.update("t", tmp_path / "mended.csv").changes.relabelled == 2
    assert "No example" in cli("audit", empty_bank.path, "t").out


def test_the_report_shows_only_files_that_still_hold_their_example(
    empty_bank, mislabelled, tmp_path
):
    empty_bank.update("t", rename={"pink": "<script>"})
    (mislabelled / "pink/003.png").unlink()
    tiny.images("cold")[0].save(mislabelled / "red/012.png")
    empty_bank.audit("t", report=tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert (page.count("gone or changed"), page.count("<img")) == (2, 8)
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_a_class_in_one_group_is_not_all_suspect(empty_bank):
    frame = pd.DataFrame(tiny.pairs("warm"), columns=["image", "label"])
    empty_bank.learn(frame.assign(group=frame.label), task="t", method="ridge")
    assert empty_bank.audit("t") == []


def test_a_task_without_examples_says_so(empty_bank):
    empty_bank.learn(tiny.pairs("warm", 2), task="t", method="diki", epochs=1)
    for ask in (lambda: empty_bank.audit("t"), lambda: empty_bank.suggest("t", [])):
        with pytest.raises(DikiError, match="keeps no examples"):
            ask()


@pytest.mark.parametrize("examples", [8, 40], ids=["dual", "primal"])
def test_the_covariance_is_that_of_a_gaussian_process(examples):
    torch.manual_seed(0)
    known, new = (Features({EMBEDDING: torch.randn(n, 20)}) for n in (examples, 5))
    solve = Solve(known, {EMBEDDING: 1.0}, torch.arange(examples) % 2, 2)
    x, z = solve.ridge.inputs(known), solve.ridge.inputs(new)
    expected = z @ z.T - z @ x.T @ (x @ x.T + PENALTY * torch.eye(examples)).inverse() @ x @ z.T
    torch.testing.assert_close(solve.covariance(new), expected, atol=1e-4, rtol=0)


def test_suggestions_are_varied_and_take_in_new_classes(bank):
    pile = tiny.pairs("warm", 20, seed=3) + tiny.pairs("cold", 5)[:5] + tiny.pairs("plants", 5)[:5]
    found = bank.suggest("warm", [image for image, _ in pile], top=4)
    assert {"blue", "lime"} <= {pile[each.index][1] for each in found}
    expected = bank.predict([pile[each.index][0] for each in found], task="warm")
    tiny.assert_same_answers(found, expected)
    assert list(found[0].to_dict()) == list(expected[0].to_dict())


def test_a_large_pile_is_cut_to_a_shortlist_that_keeps_the_rare(bank, monkeypatch):
    monkeypatch.setattr(suggest, "_SAMPLE", 8)
    monkeypatch.setattr(suggest, "_NOVEL", 2)
    held, prune = [], suggest._pruned
    monkeypatch.setattr(suggest, "_pruned", lambda kept: held.append(len(kept)) or prune(kept))
    pile = [tiny.images("plants")[0], *tiny.images("warm", 60)]
    forward, backward = (bank.suggest("warm", iter(each), top=3) for each in (pile, pile[::-1]))
    assert max(held) == 16 and 0 in [each.index for each in forward]
    assert [each.index for each in forward] == [180 - each.index for each in backward]


def test_known_repeated_and_unreadable_images_are_not_suggested(cli, bank, data):
    new = data / "warm/test/red"
    run = cli(
        "suggest", bank.path, "warm", data / "warm/train", new, new, "gone.png", "--format", "jsonl"
    )
    assert sorted(row["image"] for row in run.rows) == sorted(map(str, new.iterdir()))
    assert run.code == 0 and "gone.png" in run.err
    assert "none is suggested" in cli("suggest", bank.path, "warm", data / "warm/train").err
    run = cli("suggest", bank.path, "warm", "gone.png")
    assert run.code == 1 and "No image could be read" in run.err
    run = cli("suggest", bank.path, "warm", new, "--top", 1001)
    assert run.code == 2 and "at most 1,000" in run.err


def test_a_sorted_and_corrected_folder_goes_into_an_update(cli, bank, data, tmp_path):
    out, pile = tmp_path / "sorted", [data / "cold/test/blue", data / "plants/test/lime"]
    before = files_in(data)
    assert cli("predict", bank.path, *pile, "--task", "cold", "--sort-into", out).code == 0
    assert files_in(out / "blue") == files_in(pile[0]) and files_in(data) == before
    assert files_in(out / "unknown") == files_in(pile[1])
    (out / "lime").mkdir()
    (out / "unknown/000.png").rename(out / "lime/000.png")
    run = cli("update", bank.path, "cold", out, "--json")
    assert (run.json["changes"]["added"], run.json["changes"]["new_classes"]) == (6, ["lime"])
    assert "4 files" in run.err and "'unknown' is no class" in run.err


def test_what_is_not_accepted_goes_to_review(cli, bank, data, tmp_path):
    cli(
        "predict",
        bank.path,
        data / "cold/test/blue",
        "--min-accuracy",
        0.99,
        "--sort-into",
        tmp_path / "out",
    )
    assert {name.split("/")[0] for name in files_in(tmp_path / "out")} == {"review"}


@pytest.mark.parametrize(
    "names",
    [
        ["../up", "/abs", ".."],
        ["Unknown", "review", "con"],
        ["a/b", "a\\b", "a_b"],
        [".hidden", "猫" * 200, "thumbs.db"],
        ["train", "test", "val"],
    ],
)
def test_any_label_gets_a_folder_inside_and_comes_back_as_itself(cli, bank, data, tmp_path, names):
    classes = bank.update(
        "cold", rename=dict(zip(tiny.DOMAINS["cold"], names, strict=True))
    ).classes
    out = tmp_path / "deep/sorted"
    for _ in range(2):
        cli("predict", bank.path, data / "cold/train", "--task", "cold", "--sort-into", out)
    copied = files_in(tmp_path / "deep")
    assert len(copied) == 30 and all(name.count("/") == 2 for name in copied)
    assert bank.learn(out, task="again", method="ridge").classes == classes


def test_sorting_overwrites_nothing_and_follows_no_link(cli, bank, data, tmp_path):
    out, elsewhere = tmp_path / "sorted", tmp_path / "elsewhere"
    (out / "blue").mkdir(parents=True)
    (out / "blue/000.png").write_bytes(b"mine")
    (out / "blue/001.png").symlink_to(elsewhere / "new.png")
    elsewhere.mkdir()
    (out / "teal").symlink_to(elsewhere)
    cli("predict", bank.path, data / "cold/train", "--sort-into", out)
    found = files_in(out)
    assert found["blue/000.png"] == b"mine" and list(elsewhere.iterdir()) == []
    assert {"blue/000 (2).png", "blue/001 (2).png", "teal (2)/010.png"} <= found.keys()


def test_sorting_again_keeps_a_correction(cli, bank, data, tmp_path):
    out = tmp_path / "sorted"
    cli("predict", bank.path, data / "cold/train", "--sort-into", out)
    min((out / "blue").iterdir()).rename(out / "teal/moved.png")
    before = sorted(out.glob("*/*"))
    assert cli("predict", bank.path, data / "cold/train", "--sort-into", out).code == 0
    assert sorted(out.glob("*/*")) == before


def test_copies_inside_the_pile_are_not_sorted_again(cli, bank, tmp_path):
    pile = tiny.write_folders(tmp_path / "pile", tiny.pairs("cold", 2) + tiny.pairs("warm", 2))
    arguments = ("predict", bank.path, pile, "--sort-into", pile / "sorted", "--format", "jsonl")
    first, second = cli(*arguments), cli(*arguments)
    assert len(first.rows) == len(second.rows) == 12 and "Made 0 copies" in second.err
