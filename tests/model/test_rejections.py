"""An answer speaks for the task that gave it, and what is rejected never reads as good."""

import csv
import io
import shutil

import pytest
import tiny

from diki import DikiError

GOOD = [(tiny.picture((220, 30, 30), seed), "good") for seed in range(16)]
FLAWED = [tiny.picture((220, 30, 30), seed) for seed in range(50, 62)]
for image in FLAWED:
    image.paste((250, 150, 20), (0, 0, 40, 20))


@pytest.fixture
def inspecting(empty_bank):
    """`parts` knows good parts alone, and `things` has a gate that is open to nearly anything."""
    empty_bank.learn(GOOD, task="parts", method="ridge")
    empty_bank.learn(tiny.pairs("cold", 2), task="things", method="ridge")
    tiny.rewrite(empty_bank, "things", lambda header, _: header["gate"].update(threshold=-9))
    assert not any(found.familiar for found in empty_bank.predict(FLAWED, task="parts"))
    assert all(found.familiar for found in empty_bank.predict(FLAWED, task="things"))
    return empty_bank


def test_another_tasks_gate_does_not_make_a_part_familiar(inspecting):
    found = inspecting.predict(FLAWED)
    assert {(each.task, each.label, each.familiar) for each in found} == {("parts", None, False)}
    assert inspecting.predict(GOOD[0][0])[0].label == "good"


def test_nor_can_a_rejected_part_be_good_by_its_name(inspecting):
    asked = FLAWED + tiny.images("plants")
    for labels in (["good"], ["good", "broken"], ["good", "blue"]):
        assert "good" not in {found.label for found in inspecting.predict(asked, labels=labels)}
    assert inspecting.predict(GOOD[0][0], labels=["good"])[0].label == "good"


@pytest.mark.parametrize("hint", [[], ["--task", "parts"], ["--label", "good"]])
def test_no_output_calls_a_rejected_part_good(inspecting, cli, tmp_path, hint):
    pile = tiny.write_folders(tmp_path / "pile", [(image, "x") for image in FLAWED])
    for style in ("table", "jsonl", "csv"):
        sorting = ("--sort-into", tmp_path / "out")
        run = cli("predict", inspecting.path, pile, "--format", style, *sorting, *hint)
        assert run.code == 0 and "good" not in run.out.replace(str(tmp_path), "")
    assert {row["label"] for row in csv.DictReader(io.StringIO(run.out))} == {""}
    assert {file.parent.name for file in tmp_path.glob("out/*/*")} == {"unknown"}


def test_nor_do_explain_and_suggest(inspecting, tmp_path):
    (found,) = inspecting.explain(FLAWED[0], task="parts", out=tmp_path / "why.png")
    assert (found.prediction.label, found.zero_shot) == (None, None)
    assert found.prediction.score < 0.5
    assert {pick.label for pick in inspecting.suggest("parts", FLAWED, top=3)} == {None}


def test_an_answer_with_a_warning_is_not_accepted(bank):
    image = tiny.images("cold")[0]
    usual, wide = bank.predict([image, image.resize((400, 40))], task="cold", min_accuracy=0.7)
    assert usual.accepted and wide.familiar and wide.score > 0.99
    assert "400 × 40" in wide.warning and wide.accepted is False


def test_two_tasks_classes_of_one_name_are_sorted_and_taught_apart(empty_bank, cli, tmp_path):
    for task in ("cold", "warm"):
        names = dict(zip(tiny.DOMAINS[task], ["ok", "bent", task], strict=True))
        empty_bank.learn(
            [(it, names[name]) for it, name in tiny.pairs(task)], task=task, method="ridge"
        )
    pile = tmp_path / "pile"
    tiny.write_folders(
        pile, [(it, task) for task in ("cold", "warm") for it in tiny.images(task, 3)[:3]]
    )
    out = tmp_path / "out"
    cli("predict", empty_bank.path, pile, "--sort-into", out)
    assert [len([*out.glob(f"{name}/*")]) for name in ("ok", "ok (warm)")] == [3, 3]
    with pytest.raises(DikiError, match="'ok' of both 'cold' and 'warm'"):
        empty_bank.learn(out, task="both")
    changes = empty_bank.update("warm", out).changes
    assert (changes.added, changes.new_classes) == (3, [])
    shutil.rmtree(out / "ok (warm)")
    cli("predict", empty_bank.path, pile / "warm", "--task", "warm", "--sort-into", out)
    assert [len([*out.glob(f"{name}/*")]) for name in ("ok", "ok (warm)")] == [3, 3]
