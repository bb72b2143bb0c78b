"""Banks of every released format still open and give their answers. Never rewrite these files.

`bank-1-mixed` and `bank-2` reach every path of answering: two tasks that contest an image, tasks of
all three methods side by side, and taught labels among untaught ones. `bank-2-trust` has stored
novelty and track records, the user's groups, a task of tags and a task of one class. `bank-3` has
all three methods, tags, inspection, deep images with kept pictures, and earlier versions.
"""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny import FORMATS

from diki import Bank, DikiError
from diki.store import migrate
from diki.store.contents import FORMAT

STRIP = np.asarray(Image.open(FORMATS / "strip.png")).reshape(-1, 40, 40, 3)
IMAGES = {"1": FORMATS / "images", "1-mixed": STRIP, "2": STRIP}


pytestmark = pytest.mark.usefixtures("stored_backbone")


def copy_of(name, folder):
    return Bank.open(shutil.copytree(FORMATS / f"bank-{name}", folder / name), **tiny.FP32)


def check_answers(bank, name, wanted=lambda hint: True):
    cases = json.loads((FORMATS / f"answers-{name}.json").read_text())
    chosen = [case for case in cases if wanted(case["hint"])]
    assert chosen
    for case in chosen:
        predictions = bank.predict(IMAGES[name], **case["hint"])
        gates = {
            stored["hint"]["task"]: [answer[2] for answer in stored["answers"]]
            for stored in cases
            if "task" in stored["hint"]
        }
        for at, (found, answer) in enumerate(zip(predictions, case["answers"], strict=True)):
            assert [found.task, found.label] == answer[:2]
            # The stored value is that of any gate. It is now that of the task that answered.
            if found.task in gates:
                assert found.familiar == gates[found.task][at]
            else:
                assert found.familiar == answer[2] or (found.task and answer[2])
            best = [entry.score for entry in found.top[: len(answer) - 3]]
            assert best == pytest.approx(answer[3:], abs=1e-3)


@pytest.mark.parametrize("name", IMAGES)
def test_a_stored_bank_gives_its_stored_answers(name):
    bank = Bank.open(FORMATS / f"bank-{name}", **tiny.FP32)
    assert {task.method for task in bank.tasks()} == {"diki", "diki-plus", "ridge"}
    check_answers(bank, name)


@pytest.mark.parametrize("task", ["cold", "good", "reds", "tags"])
def test_a_stored_task_keeps_its_novelty_its_thresholds_and_its_tags(task):
    tagged = np.asarray(Image.open(FORMATS / "strip-tags.png")).reshape(-1, 40, 40, 3)
    bank = Bank.open(FORMATS / "bank-2-trust", **tiny.FP32)
    predictions = bank.predict([*STRIP[::3], *tagged], task=task, min_accuracy=0.6)
    answers = json.loads((FORMATS / "answers-2-trust.json").read_text())[task]
    for found, answer in zip(predictions, answers, strict=True):
        labels = found.to_dict().get("labels")
        answer[0] = None if task == "good" and not answer[1] else answer[0]  # it is rejected
        # It accepts no more than it did, and less where one label alone falls short.
        answer[2] = answer[2] and found.accepted
        assert [found.label, found.familiar, found.accepted, labels] == answer[:4]
        assert [found.score, found.novelty] == pytest.approx(answer[4:], rel=1e-2, abs=1e-2)
    assert any(found.accepted for found in predictions) == (task in ("reds", "tags"))


def test_every_released_format_has_a_stored_bank():
    assert all((FORMATS / f"bank-{version}").is_dir() for version in range(1, FORMAT + 1))


def check_format_3(bank, case):
    strip = np.asarray(Image.open(FORMATS / f"{case['images']}.png"))
    height = 60 if case["images"] == "strip-parts" else 40
    frames = strip.reshape(-1, height, *strip.shape[1:])[:: 4 if case["images"] == "strip" else 1]
    predictions = bank.predict(map(Image.fromarray, frames), **case["hint"])
    for found, answer in zip(predictions, case["answers"], strict=True):
        keys = ("task", "label", "familiar", "accepted", "labels", "region", "version")
        assert [found.to_dict().get(key) for key in keys] == answer[:-2]
        numbers = pytest.approx([number or 0 for number in answer[-2:]], rel=1e-2, abs=1e-2)
        assert [found.score, found.novelty or 0] == numbers


CASES_3 = json.loads((FORMATS / "answers-3.json").read_text())


@pytest.mark.parametrize("case", CASES_3, ids=lambda case: str(case["hint"]))
def test_format_3_gives_its_stored_answers(case):
    check_format_3(Bank.open(FORMATS / "bank-3", **tiny.FP32), case)


def test_a_stored_copy_for_sharing_answers_as_its_task(tmp_path):
    file = shutil.copy(FORMATS / "copy-3.safetensors", tmp_path / "parts.safetensors")
    (case,) = (case for case in CASES_3 if case["hint"].get("task") == "parts")
    check_format_3(Bank.open(file, **tiny.FP32), case)


def test_format_3_keeps_its_examples_its_history_and_its_pictures(tmp_path):
    bank = copy_of("3", tmp_path)
    assert [each.images for each in bank.history("warm")] == [36, 18]
    assert bank.undo("warm").images == 18
    assert bank.update("cold", rename={"blue": "sky"}).groups == 12
    assert bank.update("parts", drop=["rust"]).auroc > 0.9
    assert bank.train("heat", epochs=1).images == 8  # it has no pictures but those in `kept/`


CHANGED = [
    ("rules", "contested", -1),
    ("rules", "penalty", 20),
    ("rules", "damping", 2),
    ("rules", "reach", 0.3),
    ("rules", "lead_quantile", 0.5),
    ("rules", "runner_up", 0.9),
    ("neighbours", "centring", 0.4),
    ("ridge", "doubt", 0.12),
    ("ridge", "least_certainty", 0.02),
    ("gaussian", "offset", 0.9),
    ("gaussian", "open", 0.7),
    ("gaussian", "shut", 0.1),
    ("text", "text_weights", [0, 0.2, 0.4, 0.6, 1]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name", "value"), CHANGED)
def test_the_stored_answers_pin_each_constant_of_format_1(monkeypatch, kind, name, value):
    constants = deepcopy(migrate._CONSTANTS)
    constants[kind][name] = value
    monkeypatch.setattr(migrate, "_CONSTANTS", constants)
    with pytest.raises(AssertionError):
        check_answers(Bank.open(FORMATS / "bank-1-mixed", **tiny.FP32), "1-mixed")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name", "value"), CHANGED)
def test_format_2_takes_each_constant_from_its_header(tmp_path, kind, name, value):
    def change(header, arrays):
        for section in (header.get("rules", {}), header["gate"], header["head"]):
            if name in section:
                section[name] = value

    bank = copy_of("2", tmp_path)
    for task in bank.tasks():
        tiny.rewrite(bank, task.name, change)
    bank.predict(STRIP[0])
    with pytest.raises(AssertionError):
        check_answers(bank, "2")


def test_format_1_keeps_its_answers_beside_a_new_task(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    before = bank.predict(STRIP)
    greys = [(tiny.picture((n,) * 3, seed), str(n)) for n in (225, 250) for seed in range(8)]
    bank.learn(greys, task="greys")
    check_answers(bank, "1-mixed", lambda hint: "task" in hint)
    pairs = [pair for pair in zip(bank.predict(STRIP), before, strict=True) if pair[1].familiar]
    tiny.assert_same_answers(*zip(*pairs, strict=True))
    assert bank.predict(tiny.picture((250,) * 3, 50))[0].label == "250"


def test_format_1_gets_novelty_and_thresholds_from_what_it_kept(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    own, foreign = tiny.images("cold", 20), tiny.images("warm")
    found = bank.predict(own + foreign, task="cold", min_accuracy=0.8)
    assert abs(np.median([each.novelty for each in found[:60]])) < 0.3
    assert all(each.novelty > 1 and not each.accepted for each in found[60:])
    assert sum(each.accepted for each in found) > 45
    own = [each.novelty for each in bank.predict(tiny.images("plants", 20), task="plants")]
    assert abs(np.median(own)) < 0.5 and bank.predict(foreign[0], task="plants")[0].novelty > 1
    bank.update("cold", [(tiny.pairs("cold", 8)[0][0], "teal")])
    assert bank.audit("cold")[0].suggested == "blue"


def test_format_1_is_audited_and_explained_from_its_anchors(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    (suspect,) = bank.audit("old-reds", top=1, report=tmp_path / "audit.html")
    assert bank.update("old-reds", forget=suspect.id).changes.removed == 1
    assert bank.explain(tiny.images("cold")[0], task="cold")[0].neighbours[0].label == "blue"
    assert len(bank.suggest("cold", tiny.images("warm"), top=2)) == 2


def test_tasks_of_two_formats_share_a_domain(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    shutil.copy(FORMATS / "bank-2/tasks/new-reds.safetensors", bank.path / "tasks")
    found = bank.predict([tiny.picture((red, 60, 60), 50) for red in (110, 155, 245)])
    assert [each.label for each in found] == ["brick", "rust", "scarlet"]


def test_format_1_is_updated_from_its_anchors_if_they_are_all_of_it(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    before = bank.predict(STRIP[:14], task="old-reds")
    bank.update("old-reds", tiny.pairs("plants"))
    pairs = zip(bank.predict(STRIP[:14], task="old-reds"), before, strict=True)
    kept = [now.label == then.label for now, then in pairs if then.score > 0.9]
    assert kept and all(kept)
    assert bank.evaluate(tiny.pairs("plants", seed=1), task="old-reds").accuracy == 1


def without_the_first_anchor(header, arrays):
    for name in ("gate.embeddings", "gate.textures", "gate.targets"):
        arrays[name] = arrays[name][1:]


def test_format_1_answers_for_a_class_that_had_no_room_among_its_anchors(tmp_path):
    def without_the_last_class(header, arrays):
        kept = arrays["gate.targets"] < 2
        for name in ("gate.embeddings", "gate.textures", "gate.targets"):
            arrays[name] = arrays[name][kept]

    bank = copy_of("1-mixed", tmp_path)
    tiny.rewrite(bank, "cold", without_the_last_class, sign=False)
    found = bank.predict(tiny.images("cold", 1), task="cold")
    assert [each.label for each in found] == ["blue", "teal", "navy"]


def fitted_to_more_than_it_kept(header, arrays):
    header["images"] += 1960


@pytest.mark.parametrize(
    ("name", "task", "edit", "loss"),
    [
        ("1-mixed", "new-reds", None, "its branch"),
        ("1-mixed", "cold", without_the_first_anchor, "1 of its 24 images"),
        ("2", "new-reds", fitted_to_more_than_it_kept, "1,960 of its"),
    ],
)
def test_a_task_that_a_new_fit_would_lessen_is_only_renamed(tmp_path, name, task, edit, loss):
    bank = copy_of(name, tmp_path)
    if edit:
        tiny.rewrite(bank, task, edit, sign=name == "2")
    (info,) = (each for each in bank.tasks() if each.name == task)
    first, second, *others = info.classes
    before = bank.predict(STRIP, task=task, min_accuracy=0.6)
    for names in ([first, second], ["zinc", second]):  # as it was stored, and in the newest format
        file = bank.path / "tasks" / f"{task}.safetensors"
        content = file.read_bytes()
        for change in (
            {"data": tiny.pairs("plants")},
            {"drop": second},
            {"rename": dict([names])},
            {"forget": bank.audit(task, top=1)[0].id},
        ):
            with pytest.raises(DikiError, match=f"would lose {loss}.*--replace"):
                bank.update(task, **change)
            assert file.read_bytes() == content
        report = bank.update(task, rename={names[0]: "zinc"})
        assert (report.method, report.images) == (info.method, info.images)
        assert report.classes == ["zinc", second, *others]
        for now, then in zip(bank.predict(STRIP, task=task, min_accuracy=0.6), before, strict=True):
            assert now.label == then.label.replace(first, "zinc")
            assert (now.score, now.novelty, now.accepted) == (
                then.score,
                then.novelty,
                then.accepted,
            )


def test_a_likeness_is_not_taken_for_an_anchor_of_format_1(tmp_path):
    bank = copy_of("1-mixed", tmp_path)
    bank.update("cold", forget=bank.audit("cold", top=1)[0].id)
    added = [bank.update("cold", [pair]).changes.added for pair in tiny.pairs("cold", 8)]
    assert sum(added) == 1


def test_an_image_of_a_format_1_task_is_known_again_by_its_picture(tmp_path):
    bank, learned = copy_of("1-mixed", tmp_path), tiny.pairs("cold", 8)
    report = bank.update("cold", [(learned[0][0], "teal"), *tiny.pairs("cold", 1, seed=9)])
    assert (report.changes.relabelled, report.changes.added, report.images) == (1, 3, 27)
    assert bank.update("cold", forget=learned[9][0]).images == 26
    assert bank.update("cold", learned[10:]).images == 26


@pytest.mark.parametrize("name", ["1-mixed", "2"])
@pytest.mark.parametrize("task", ["old-reds", "new-reds", "plants"])
def test_a_file_that_ends_in_zeros_is_refused_and_flagged(cli, tmp_path, name, task):
    bank = copy_of(name, tmp_path)
    file = bank.path / "tasks" / f"{task}.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    run = cli("predict", bank.path, FORMATS / "images")
    assert (run.code, run.out) == (1, "") and f"{task}.safetensors is cut off, damaged" in run.err
    assert [each.name for each in bank.tasks() if each.error] == [task]


def unknown_head(header, arrays):
    header["head"]["kind"] = "forest"


def short_bias(header, arrays):
    arrays["head.frozen.bias"] = arrays["head.frozen.bias"][:1]


def narrow_weights(header, arrays):
    arrays["head.frozen.weights"] = arrays["head.frozen.weights"][1:]


def extra_class(header, arrays):
    header["classes"].append("more")
    header["descriptions"].append("more")


def no_boost(header, arrays):
    del arrays["head.boost"]


def zeroed_weights(header, arrays):
    arrays["head.frozen.weights"][-50:] = 0


@pytest.mark.parametrize("name", ["1-mixed", "2"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (unknown_head, "unknown kinds .*'forest'"),
        (short_bias, r"head\.frozen\.bias has the shape \[1\], not \[3\]"),
        (narrow_weights, r"head\.frozen\.weights has the shape"),
        (extra_class, r"texts has the shape \[3, 32\], not \[4, 32\]"),
        (no_boost, "it lacks 'head.boost'"),
        (zeroed_weights, "cannot have been learned"),
    ],
)
def test_a_file_at_odds_with_its_header_is_refused_by_name(tmp_path, name, spoil, cause):
    bank = copy_of(name, tmp_path)
    tiny.rewrite(bank, "cold", spoil, sign=False)
    with pytest.raises(
        DikiError, match=rf"cold\.safetensors .*({cause if name != '2' else 'checksum'})"
    ):
        bank.predict(STRIP[0])
    assert [task.name for task in bank.tasks() if task.error] == ["cold"]


def test_a_file_that_has_lost_its_examples_is_not_taken_for_one_that_kept_none(tmp_path):
    def stripped(header, arrays):
        for name in [name for name in arrays if name.startswith("examples.")]:
            del arrays[name]

    bank = copy_of("2", tmp_path)
    tiny.rewrite(bank, "cold", stripped, sign=False)
    with pytest.raises(DikiError, match="checksum of its examples"):
        bank.update("cold", drop="teal")


@pytest.mark.parametrize("value", [None, "x", [1]])
@pytest.mark.parametrize("path", ["gate.threshold", "gate.neighbours", "branch.kind", "images"])
def test_a_header_of_format_1_with_a_wrong_value_is_refused(tmp_path, path, value):
    def spoil(header, arrays):
        *above, key = path.split(".")
        (header[above[0]] if above else header)[key] = value

    bank = copy_of("1-mixed", tmp_path)
    tiny.rewrite(bank, "new-reds", spoil, sign=False)
    with pytest.raises(DikiError, match=rf"new-reds\.safetensors .*its {path.split('.')[0]}"):
        bank.predict(STRIP[0])


def test_the_checksum_covers_the_header(tmp_path):
    bank = copy_of("2", tmp_path)
    tiny.rewrite(bank, "cold", lambda header, _: header["classes"].reverse(), sign=False)
    with pytest.raises(DikiError, match="checksum of its model"):
        bank.predict(STRIP[0])


def test_a_prediction_reads_no_example_and_an_update_checks_them_all(tmp_path):
    bank = copy_of("2", tmp_path)
    tiny.rewrite(bank, "cold", lambda _, arrays: arrays["examples.targets"].fill(0), sign=False)
    check_answers(bank, "2", lambda hint: not hint)
    assert [task.name for task in bank.tasks() if task.error] == ["cold"]
    with pytest.raises(DikiError, match="checksum of its examples"):
        bank.update("cold", drop="teal")


@pytest.mark.parametrize("task", ["cold", "new-reds"])
def test_a_stored_task_of_format_2_can_be_taught_more(tmp_path, task):
    bank = copy_of("2", tmp_path)
    (before,) = (each for each in bank.tasks() if each.name == task)
    report = bank.update(task, tiny.pairs("plants"))
    assert (report.images, report.method) == (before.images + 20, before.method)
    assert bank.evaluate(tiny.pairs("plants", seed=1), task=task).accuracy == 1
