"""The routes that show a task: its standing, its inbox, its suspects, its branch, its downloads."""

import numpy as np
import onnxruntime
import pytest
import tiny
from serving import Teacher, png, served

from diki import Bank

WARM, COLD = tiny.images("warm", 4), tiny.images("cold", 4)
OTHER = next(name for name in tiny.DOMAINS["warm"] if name != "red")


def added(teacher, images, label=None):
    return [each["id"] for each in teacher.add(images, label)["pictures"]]


def kinds(teacher):
    return [(each["kind"], each["label"]) for each in teacher.get("/assessment")["advice"]]


def test_a_wrong_label_shows_in_recall_confusions_and_suspects_until_it_is_confirmed(teacher):
    wrong = teacher.ids("red")[0]
    teacher.move([wrong], "red", OTHER)
    found = teacher.get("/assessment")
    assert found["confused"] == [{"label": OTHER, "predicted": "red", "images": 1}]
    assert found["recall"]["red"] == 1 and found["recall"][OTHER] == pytest.approx(8 / 9, abs=0.03)
    (suspect,) = teacher.get("/suspects")
    assert (suspect["id"], suspect["suggested"]) == (wrong, "red")
    assert [each["label"] for each in suspect["neighbours"]] == ["red"] * 4
    assert ("suspects", None) in kinds(teacher)
    done = teacher.post("/pictures/confirm", pictures=[{"id": wrong, "label": OTHER}])
    assert teacher.get("/suspects") == [] and ("suspects", None) not in kinds(teacher)
    teacher.undo(done)
    assert teacher.get("/suspects") == [suspect]


def test_a_picture_that_was_learned_under_two_labels_is_a_suspect_and_can_be_put_right(
    client, bank
):
    pairs = tiny.pairs("warm")
    bank.learn([(pairs[0][0], OTHER), *pairs], task="torn", method="ridge")
    teacher = Teacher(client, "torn")
    suspect = next(each for each in teacher.get("/suspects") if each["label"] == OTHER)
    teacher.move([suspect["id"]], OTHER, "red")
    assert teacher.get("/suspects") == [] and teacher.get("/assessment")["held_out"] == len(pairs)


def test_the_advice_follows_a_task_as_it_grows(client):
    teacher = Teacher.of_new(client, "new")
    assert kinds(teacher) == [("classes", None)]
    teacher.add([image for image, label in tiny.pairs("warm") if label == "red"], "red")
    assert kinds(teacher) == [("classes", None)]
    teacher.add(COLD[:2], "blue")
    teacher.add(WARM)
    assert kinds(teacher)[:2] == [("add", "blue"), ("inbox", None)]


def test_pictures_that_wait_to_be_learned_are_not_taken_for_near_copies(client, monkeypatch):
    monkeypatch.setattr("diki.serve.teach.learner.Learner.work", lambda self: False)
    teacher = Teacher.of_new(client, "new")
    teacher.add(WARM, "warm", wait=False)
    teacher.add(COLD, "cold", wait=False)
    assert teacher.get("/assessment")["advice"] == []


def test_training_is_advised_where_it_can_pay_and_its_gain_is_told_afterwards(teacher, client):
    assert teacher.get("/assessment")["training_gain"] == "nothing"
    teacher = Teacher.of_new(client, "lines", tiny.stripes())
    before = teacher.get("/assessment")
    assert before["training_gain"] == "much" and ("train", None) in kinds(teacher)
    teacher.post("/training")
    assert not teacher.trained()["outdated"] and ("train", None) not in kinds(teacher)
    after = teacher.get("/assessment")
    assert after["frozen_accuracy"] == pytest.approx(before["accuracy"], abs=0.02)
    assert after["accuracy"] > after["frozen_accuracy"] and after["training_gain"] is None
    teacher.add(COLD[:1], "down")
    assert teacher.get()["training"]["outdated"]


def test_the_file_for_sharing_answers_alone_and_names_no_picture(teacher, bank, tmp_path):
    teacher.call(
        "POST",
        "/pictures",
        files={"images": ("patient-4711.png", png(WARM[1]))},
        data={"label": "red"},
    )
    (file := tmp_path / "shared.safetensors").write_bytes(
        teacher.get("/file", sharing=True).content
    )
    assert b"patient-4711" in teacher.get("/file").content
    assert b"patient-4711" not in file.read_bytes()
    (found,) = Bank.open(file, **tiny.FP32).predict(WARM[0])
    assert (found.label, found.version) == ("red", teacher.get("/versions")[0]["version"])


def test_the_inbox_is_in_the_order_of_suggest_with_its_guesses(teacher, bank):
    pile = WARM + COLD
    ids, inbox = added(teacher, pile), teacher.get("/inbox")["pictures"]
    expected = bank.suggest("mine", pile, top=8)
    assert [(each["id"], each["label"]) for each in inbox[:8]] == [
        (ids[each.index], each.label) for each in expected
    ]
    assert inbox[0]["novelty"] == pytest.approx(expected[0].novelty, rel=0.02)
    assert sorted(each["id"] for each in inbox) == sorted(ids)


@pytest.mark.parametrize("is_new", [False, True])
def test_pictures_that_fit_no_class_come_in_groups_of_one_kind(teacher, client, is_new):
    teacher = Teacher.of_new(client, "new") if is_new else teacher
    pairs = tiny.pairs("cold", 6)
    truths = dict(
        zip(added(teacher, [it for it, _ in pairs]), (it for _, it in pairs), strict=True)
    )
    found = [[truths[each] for each in group] for group in teacher.get("/inbox")["groups"]]
    assert sorted(found) == [[name] * 6 for name in sorted(tiny.DOMAINS["cold"])]


def test_a_branch_trains_while_the_task_answers_and_takes_in_what_came_meanwhile(
    teacher, bank, held_training
):
    teacher.post("/training", 202)
    assert held_training.begun.wait(60)
    teacher.post("/training", 409)
    teacher.add(COLD[:4], "ice")
    teacher.post("/classes/rename", name="red", to="ruby")
    assert teacher.answer(WARM[0])["label"] == "ruby" and not teacher.get()["branch"]
    held_training.set()
    assert teacher.trained()["state"] == "finished"
    (stored,) = (task for task in bank.tasks() if task.name == "mine")
    assert (stored.method, stored.images) == ("diki-plus", sum(teacher.counts().values()))
    assert [teacher.answer(image)["label"] for image in (WARM[0], COLD[0])] == ["ruby", "ice"]


def test_a_cancelled_training_and_a_removed_branch_leave_the_task_as_it_was(
    teacher, bank, held_training
):
    file = bank.path / "tasks/mine.safetensors"
    before, scores = file.read_bytes(), bank.predict_proba(WARM, task="mine")
    teacher.post("/training")
    assert held_training.begun.wait(60)
    teacher.call("DELETE", "/training")
    assert teacher.trained()["state"] == "cancelled" and file.read_bytes() == before
    held_training.set()
    teacher.post("/training")
    assert teacher.trained()["state"] == "finished" and teacher.get()["branch"]
    teacher.call("DELETE", "/branch")
    assert not teacher.get()["branch"]
    assert bank.predict_proba(WARM, task="mine") == pytest.approx(scores, abs=2e-3)


def test_a_branch_needs_the_pictures_which_the_inbox_recognises(client, bank):
    pairs = tiny.pairs("warm", 6)
    bank.learn(pairs, task="bare", method="ridge")
    teacher = Teacher(client, "bare")
    teacher.post("/training")
    assert f"The files of {len(pairs)} are gone" in teacher.trained()["error"]
    teacher.add([image for image, _ in pairs])
    teacher.post("/training")
    assert teacher.trained()["state"] == "finished" and teacher.ids() == []


def test_a_branch_is_not_trained_on_files_that_now_hold_other_pictures(client, bank, tmp_path):
    photos = tiny.write_folders(tmp_path / "photos", tiny.pairs("warm", 6))
    bank.learn(photos, method="ridge")
    COLD[0].save(next(photos.glob("red/*")))
    teacher = Teacher(client, "photos")
    teacher.post("/training")
    assert "written: '000.png'. Drop them" in teacher.trained()["error"]


def test_training_and_downloads_do_not_leave_out_pictures_that_wait(teacher, bank, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("diki.serve.teach.learner.Learner.work", lambda self: False)
        teacher.add(COLD, "ice", wait=False)
        assert "still being learned" in teacher.get("/file", 409)["detail"]
        teacher.post("/training")
    teacher.get("/inbox")  # which wakes the learner
    assert teacher.trained()["state"] == "finished"
    trained_on = tiny.stored(bank, "mine")[1]["head.members.1.tuning.digests"].tolist()
    assert {f"{each:016x}" for each in trained_on} & set(teacher.ids("ice"))


def test_too_few_pictures_for_a_branch_are_named_as_the_cause(client):
    teacher = Teacher.of_new(client, "few", tiny.pairs("warm", 2))
    teacher.post("/training")
    assert teacher.trained()["result"]["outcome"] == "too few images"


@pytest.mark.slow
def test_the_downloads_answer_as_the_task_does(teacher, bank):
    (bank.path / "tasks/copy.safetensors").write_bytes(teacher.get("/file").content)
    expected = bank.predict_proba(WARM[0], task="mine")
    assert bank.predict_proba(WARM[0], task="copy") == pytest.approx(expected)
    model = onnxruntime.InferenceSession(teacher.get("/onnx").content)
    assert model.run(None, {"image": np.asarray(WARM[0])})[0] == pytest.approx(
        expected[0], abs=0.02
    )


def test_a_backbone_without_text_is_taught_too(vit, tmp_path):
    with served(Bank.create(tmp_path, backbone=vit, **tiny.FP32), teach=True) as client:
        teacher = Teacher.of_new(client, "mine", tiny.pairs("warm", 5))
        assert teacher.answer(WARM[0], map=True)["label"] == "red"
        assert teacher.get("/assessment")["zero_shot_accuracy"] is None
        page = client.get("/ask").text
        assert 'id="task"' in page and "<textarea" not in page
