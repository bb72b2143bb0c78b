"""The routes that change a task, and undo."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from serving import Teacher, eventually, png

from diki.errors import NotFoundError
from diki.serve.teach import history

WARM, COLD = tiny.images("warm", 2), tiny.images("cold", 2)
RED = WARM[0]
COLOURS = sorted(tiny.DOMAINS["warm"])
EVEN = dict.fromkeys(COLOURS, 8)
OTHER = next(name for name in COLOURS if name != "red")


def scores(bank, task="mine"):
    return bank.predict_proba(WARM + COLD, task=task)


def classes(bank, task="mine"):
    return next((each.classes for each in bank.tasks() if each.name == task), None)


def test_uploads_give_the_task_and_the_accuracy_that_learn_gives(teacher, bank):
    report = bank.learn(tiny.pairs("warm", 8, seed=5), task="at once", method="ridge")
    assert scores(bank) == pytest.approx(scores(bank, "at once"), abs=2e-3)
    found = teacher.get("/assessment")
    assert (found["accuracy"], found["held_out"]) == (report.accuracy, report.held_out)
    assert found["accuracy_interval"] == pytest.approx(report.accuracy_interval)
    assert teacher.counts() == EVEN


def test_a_task_has_no_file_until_it_has_a_labelled_picture(client, bank):
    teacher = Teacher.of_new(client, "new")
    teacher.post("/classes", name="red")
    teacher.add(WARM)
    assert teacher.counts() == {"red": 0} and classes(bank, "new") is None
    assert "new" in client.get("/teach/tasks").json()["tasks"]
    teacher.move(teacher.ids()[:1], None, "RED ")
    assert teacher.counts() == {"red": 1} and classes(bank, "new") == ["red"]


def test_pictures_are_learned_in_the_background(teacher, bank):
    teacher.add(COLD, "cold", wait=False)
    assert teacher.settled().counts()["cold"] == len(COLD) and "cold" in classes(bank)


def test_a_correction_changes_the_next_answer_of_every_route(teacher, client):
    assert teacher.answer(COLD[0])["label"] in COLOURS
    teacher.add(COLD[:1], "new")
    (row,) = client.post("/predict", files={"images": png(COLD[0])}, data={"task": "mine"}).json()
    found = teacher.answer(COLD[0], map=True)
    assert row["label"] == found["label"] == found["taught"] == "new"
    assert found["neighbours"][0]["id"] == found["id"] and found["map"].startswith("data:image")


def test_an_upload_that_the_task_has_takes_its_label_but_stays_out_of_the_inbox(teacher):
    assert teacher.add([RED], "red")["pictures"][0]["known"] is False
    assert teacher.add([RED], OTHER)["pictures"][0]["known"] is True
    assert teacher.add([RED])["step"] is None
    assert teacher.counts() == EVEN | {OTHER: 9} and teacher.ids() == []


def test_an_unreadable_upload_is_named_and_spoils_no_other(teacher):
    files = [
        ("images", ("a.png", b"<p>")),
        ("images", ("b.png", png(RED))),
        ("images", ("c.mp4", b"x")),
    ]
    bad, good, video = teacher.call("POST", "/pictures", files=files, data={"label": "red"})[
        "pictures"
    ]
    assert "not an image" in bad["error"] and "video" in video["error"]
    assert good["id"] == teacher.ids("red")[0]


ACTIONS = {
    "relabel": (lambda t: t.move(t.ids("red")[:3], "red", OTHER), {"red": 5, OTHER: 11}),
    "new class": (lambda t: t.move(t.ids("red")[:3], "red", "ruby"), {"red": 5, "ruby": 3}),
    "to the inbox": (lambda t: t.move(t.ids("red"), "red", None), {"red": 0}),
    "upload": (lambda t: t.add(COLD[:2], "ice"), {"ice": 2}),
    "empty class": (lambda t: t.post("/classes", name="ice"), {"ice": 0}),
    "delete": (lambda t: t.delete(t.ids("red")[:3], "red"), {"red": 5}),
    "delete class": (lambda t: t.post("/classes/delete", name="red"), {"red": None}),
    "rename": (
        lambda t: t.post("/classes/rename", name="red", to="ruby"),
        {"red": None, "ruby": 8},
    ),
    "respell": (lambda t: t.post("/classes/rename", name="red", to="Red"), {"red": None, "Red": 8}),
    "merge": (
        lambda t: t.post("/classes/rename", name="red", to=OTHER, merge=True),
        {"red": None, OTHER: 16},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["uploads", "learn"])
@pytest.mark.parametrize("action", ACTIONS)
def test_an_action_reaches_the_task_file_and_undo_restores_its_answers(
    client, bank, action, source
):
    pairs = tiny.pairs("warm", 8, seed=5)
    if source == "learn":  # from memory, so that no picture of it is anywhere
        bank.learn(pairs, task="mine", method="ridge", descriptions={"red": "a ripe tomato"})
    teacher = (
        Teacher(client, "mine") if source == "learn" else Teacher.of_new(client, "mine", pairs)
    )
    (act, change), before = ACTIONS[action], scores(bank)
    expected = {name: count for name, count in (EVEN | change).items() if count is not None}
    done = act(teacher)
    (stored,) = (task for task in bank.tasks() if task.name == "mine")
    assert teacher.counts() == expected and stored.images == sum(expected.values())
    assert set(stored.classes) == {name for name in expected if expected[name]}

    assert teacher.undo(done)["skipped"] == 0
    assert teacher.counts() == EVEN and teacher.ids() == []
    assert scores(bank) == pytest.approx(before, abs=1e-4)
    assert "undone already" in teacher.undo(done, 404)["detail"]


def test_a_task_can_be_emptied_and_brought_back(teacher, bank):
    before = scores(bank)
    steps = [teacher.post("/classes/delete", name=name) for name in COLOURS]
    assert teacher.counts() == {} and classes(bank) is None
    for done in steps:
        teacher.undo(done)
    assert scores(bank) == pytest.approx(before, abs=1e-4)


def test_the_pieces_of_one_upload_are_undone_together(teacher):
    first = teacher.add(COLD[:2], "ice")
    assert teacher.add(COLD[2:], "snow", step=first["step"])["step"] == first["step"]
    teacher.undo(first)
    assert teacher.counts() == EVEN


def test_undoing_an_upload_can_be_undone(teacher):
    teacher.undo(teacher.undo(teacher.add(COLD, "ice")))
    assert teacher.counts() == EVEN | {"ice": len(COLD)}


def test_a_picture_in_two_folders_of_one_upload_is_undone_whole(teacher):
    done = teacher.add(COLD[:2], "ice")
    assert teacher.add(COLD[:1], "snow", step=done["step"])["text"] == "Added 2 pictures"
    teacher.undo(done)
    assert teacher.counts() == EVEN


def test_a_former_name_leads_to_its_class_unless_a_new_one_is_meant(teacher):
    teacher.post("/classes/rename", name="red", to="ruby")
    teacher.add([RED], "red")
    assert "red" not in teacher.counts() and teacher.counts()["ruby"] == 9
    picture = {"id": teacher.ids("ruby")[0], "label": "ruby", "to": "red"}
    teacher.post("/pictures/move?new=true", pictures=[picture])
    assert teacher.counts() == EVEN | {"red": 1, "ruby": 8}


def test_a_class_that_was_seen_follows_its_rename_but_is_not_made_again(teacher):
    teacher.add(COLD[:2])
    first, second = ({"id": each, "label": None, "to": "red"} for each in teacher.ids())
    teacher.post("/classes/rename", name="red", to="ruby")
    teacher.post("/pictures/move?existing=true", pictures=[first])
    teacher.post("/classes", name="red")
    teacher.post("/classes/delete", name="red")
    refusal = teacher.post("/pictures/move?existing=true", 404, pictures=[second])
    assert "no class “red”" in refusal["detail"]
    assert teacher.counts() == {name: 8 for name in COLOURS if name != "red"} | {"ruby": 9}


def test_a_move_that_is_sent_twice_passes_nothing_over(teacher):
    some = teacher.ids("red")[:2]
    teacher.move(some, "red", OTHER)
    assert teacher.move(some, "red", OTHER) == {
        "step": None,
        "text": "Nothing changed",
        "skipped": 0,
    }


def test_a_class_keeps_its_number_key_whatever_happens_to_the_others(teacher):
    def keys():
        return {each["name"]: each["key"] for each in teacher.get()["classes"]}

    assert keys() == {"red": 1, "orange": 2, "pink": 3}
    teacher.post("/classes", name="amber")
    renamed = teacher.post("/classes/rename", name="red", to="brick")
    deleted = teacher.post("/classes/delete", name="orange")
    teacher.add([RED], "aqua")
    assert keys() == {"brick": 1, "pink": 3, "amber": 4, "aqua": 5}
    teacher.undo(renamed)
    teacher.undo(deleted)
    assert keys() == {"red": 1, "orange": 2, "pink": 3, "amber": 4, "aqua": 5}


def test_a_task_is_not_emptied_of_what_undo_could_not_bring_back(client):
    teacher = Teacher(client, "warm")
    for name in COLOURS[1:]:
        teacher.post("/classes/delete", name=name)
    assert "lose its branch" in teacher.post("/classes/delete", 409, name=COLOURS[0])["detail"]


def test_an_upload_with_no_picture_makes_no_class(teacher):
    teacher.call("POST", "/pictures", files={"images": ("README", b"text")}, data={"label": "root"})
    assert teacher.counts() == EVEN


def test_a_taken_name_is_refused(teacher, client):
    assert "Merge" in teacher.post("/classes/rename", 409, name="red", to=OTHER.upper())["detail"]
    teacher.post("/classes", 409, name=" RED")
    assert client.post("/teach/tasks", json={"name": "WARM"}).status_code == 409
    assert teacher.counts() == EVEN


def test_a_deleted_picture_leaves_nothing_on_the_disk(teacher, bank):
    files = {"images": ("patient-4711.png", png(RED))}
    (added,) = teacher.call("POST", "/pictures", files=files, data={"label": "red"})["pictures"]
    thumbnail = teacher.get(f"/pictures/{added['id']}").content
    traces = [png(RED)[100:160], thumbnail[-80:], b"patient-4711"]

    def found(folder):
        held = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        return [trace in held for trace in traces]

    assert all(found(bank.path)) and found(bank.path / "tasks") == [False, False, True]
    teacher.delete([added["id"]], "red")
    assert not any(found(bank.path))
    teacher.get(f"/pictures/{added['id']}", 404)


def test_a_deletion_too_large_to_undo_must_be_asked_for_as_such(teacher, monkeypatch):
    size = len(png(RED))
    monkeypatch.setattr(history, "HELD_BYTES", 3 * size)
    first, second = (teacher.delete(teacher.ids("red")[:2], "red") for _ in range(2))
    teacher.undo(first, 404)
    teacher.undo(second)
    assert "for good" in teacher.post("/classes/delete", 428, name=OTHER)["detail"]
    assert teacher.post("/classes/delete?for_good=true", name=OTHER)["step"] is None
    assert teacher.counts() == {name: 8 - 2 * (name == "red") for name in COLOURS if name != OTHER}


def test_deleting_a_task_deletes_its_pictures_and_nothing_else(teacher, client, bank):
    others = {file: file.read_bytes() for file in bank.path.glob("tasks/[wc]*")}
    teacher.call("DELETE")
    assert client.get("/teach/tasks").json()["tasks"] == ["cold", "warm"]
    assert list((bank.path / "pictures").iterdir()) == []
    assert {file: file.read_bytes() for file in bank.path.glob("tasks/*")} == others
    teacher.get(status=404)


def test_an_action_from_a_stale_view_leaves_the_newer_work(teacher):
    teacher.add(COLD[:3])
    seen = teacher.ids()
    teacher.move(seen[:1], None, "by hand")
    assert teacher.move(seen[:2], None, "guessed")["skipped"] == 1
    assert teacher.delete(seen, None)["skipped"] == 2
    assert teacher.counts() == EVEN | {"by hand": 1, "guessed": 1}


def test_tabs_and_the_library_teaching_at_once_lose_nothing(teacher, bank):
    pairs = tiny.pairs("cold", 4, seed=7)
    with ThreadPoolExecutor(5) as pool:
        update = pool.submit(bank.update, "mine", tiny.pairs("plants", 2))
        list(pool.map(lambda pair: teacher.add(pair[:1], pair[1]), pairs))
        update.result()
    cold, plants = dict.fromkeys(tiny.DOMAINS["cold"], 4), dict.fromkeys(tiny.DOMAINS["plants"], 2)
    assert teacher.counts() == EVEN | cold | plants
    assert classes(bank) == sorted(EVEN | cold | plants)


def test_a_task_from_learn_shows_its_files_while_they_last_and_never_deletes_them(
    client, bank, data, tmp_path
):
    photos = shutil.copytree(data / "plants/train", tmp_path / "photos")
    bank.learn(photos, task="plants", method="ridge")
    teacher, files = Teacher(client, "plants"), sorted(photos.rglob("*.png"))
    first, second, *_ = teacher.ids("moss")
    assert teacher.get(f"/pictures/{first}").headers["content-type"] == "image/jpeg"
    teacher.delete([first], "moss")
    assert sorted(photos.rglob("*.png")) == files
    assert str(tmp_path) not in client.get(f"{teacher.route}/pictures?label=moss").text

    for file in files:
        RED.save(file)
    teacher.get(f"/pictures/{second}", 404)
    teacher.add([RED], "red")
    assert teacher.counts()["moss"] == 9 and teacher.answer(RED)["label"] == "red"


def test_a_task_with_a_branch_is_taught_as_update_teaches_it(client, bank):
    shutil.copy(bank.path / "tasks/warm.safetensors", bank.path / "tasks/twin.safetensors")
    bank.update("twin", [(image, "ice") for image in COLD])
    teacher = Teacher(client, "warm")
    teacher.add(COLD)
    teacher.settled().move(teacher.ids(), None, "ice")
    assert teacher.get()["branch"]
    assert scores(bank, "warm") == pytest.approx(scores(bank, "twin"), abs=2e-3)


@pytest.mark.parametrize("options", [{"method": "diki", "epochs": 1}, {"multi_label": True}])
def test_a_task_that_cannot_be_taught_by_hand_says_why_and_still_answers(client, bank, options):
    bank.learn(tiny.pairs("warm"), task="fixed", **options)
    teacher = Teacher(client, "fixed")
    assert teacher.add([RED], "red", 422)["detail"] == teacher.get()["refusal"]
    assert teacher.answer(RED, map=True)["task"] == "fixed"
    assert teacher.get("/assessment")["accuracy"] is None


def test_a_task_that_inspects_reads_the_patches_of_what_the_page_adds(client, bank):
    bank.learn(tiny.parts(kinds=()), task="part")
    bank.learn(tiny.parts(kinds=("dent",)), task="twin", good="good", method="ridge")
    teacher, dents = Teacher(client, "part"), [it for it, _ in tiny.parts(0, kinds=("dent",))]
    teacher.add(dents)
    teacher.settled().move(teacher.ids(), None, "dent")
    found = teacher.settled().answer(frame := tiny.part(1, "dent"), map=True)
    (twin,) = bank.predict(frame, task="twin")
    assert (found["label"], found["region"]) == ("dent", list(twin.region))
    assert found["novelty"] == pytest.approx(twin.novelty, rel=0.01)


def test_a_class_marked_as_good_gives_the_task_that_learn_gives(client, bank):
    pairs, frame = tiny.parts(kinds=("dent",)), tiny.part(1, "dent")
    bank.learn(pairs, task="twin", good="good", method="ridge")
    teacher = Teacher.of_new(client, "part", pairs)
    marked = teacher.post("/classes/good", name="GOOD")
    found, (twin,) = teacher.answer(frame), bank.predict(frame, task="twin")
    assert (teacher.get()["good"], found["region"]) == ("good", list(twin.region))
    assert found["novelty"] == pytest.approx(twin.novelty, rel=0.02)
    assert teacher.get("/versions")[0]["change"] == "Marked 'good' as the good class."
    teacher.add([tiny.part(77)])
    assert teacher.get("/inbox")["pictures"][0]["label"] == "good"
    teacher.undo(marked)
    assert teacher.get()["good"] is None and teacher.answer(frame)["region"] is None


@pytest.mark.parametrize(
    "lose",
    [
        lambda t: t.post("/classes/delete", name="good"),
        lambda t: t.move(t.ids("good"), "good", None),
        lambda t: t.post("/classes/rename", name="good", to="dent", merge=True),
    ],
)
def test_undo_brings_the_good_class_back_as_the_good_one(client, lose):
    teacher = Teacher.of_new(client, "part", tiny.parts(8, 4, kinds=("dent",)))
    teacher.post("/classes/good", name="good")
    before = teacher.answer(frame := tiny.part(1, "dent"))
    teacher.undo(lose(teacher))
    after = teacher.answer(frame)
    assert (teacher.get()["good"], after["region"]) == ("good", before["region"])
    assert after["novelty"] == pytest.approx(before["novelty"], rel=0.02)


def test_a_good_class_without_its_pictures_says_so_and_holds_up_no_other_work(client, bank):
    bank.learn(tiny.parts(6, kinds=()), task="part", good=False)
    teacher = Teacher(client, "part")
    assert "Drop them" in teacher.post("/classes/good", 422, name="good")["detail"]
    assert "Drop them" in eventually(lambda: teacher.get()["problem"])
    teacher.add([tiny.part(0, "dent")], "dent")
    teacher.add([image for image, _ in tiny.parts(6, kinds=())], "good")
    eventually(lambda: not teacher.get()["marking"] and not teacher.get()["problem"])
    assert teacher.answer(tiny.part(1, "dent"))["region"]


@pytest.mark.slow
def test_requests_that_race_with_the_deletion_of_their_task_find_it_gone(client):
    def ask(rest):
        found = set()
        while 404 not in found:
            found.add(client.get(f"/teach/tasks/brief{rest}").status_code)
        return found

    for _ in range(8):
        teacher = Teacher.of_new(client, "brief", tiny.pairs("warm", 4))
        views = ["", "/assessment", "/inbox", "/suspects", "/versions", "/file", "/pictures"]
        with ThreadPoolExecutor(len(views)) as pool:
            statuses = pool.map(ask, views)
            teacher.get()
            teacher.call("DELETE")
        assert set().union(*statuses) <= {200, 404}


def test_a_request_that_outlives_its_task_is_told_that_it_is_gone(teacher, client):
    with pytest.raises(NotFoundError, match="deleted"), client.workspace.using("mine") as task:
        teacher.call("DELETE")
        task.editor.add_class("late")


def test_removing_a_task_elsewhere_leaves_its_uploads_in_the_inbox(teacher, client, bank, cli):
    assert "still in" in cli("remove", bank.path, "mine").out
    assert teacher.counts() == {} and len(teacher.ids()) == sum(EVEN.values())
    assert (
        Teacher(client, "cold").get() and cli("remove", bank.path, "cold").out == "Removed cold.\n"
    )
    Teacher(client, "cold").get(status=404)


def test_a_picture_whose_file_was_spoiled_is_set_aside(client, bank):
    teacher = Teacher(client, "warm")  # its branch needs the pixels once more
    teacher.add(COLD[:1])
    (file,) = (bank.path / "pictures/warm").glob("*.png")
    file.write_bytes(b"spoiled")
    teacher.move(teacher.ids(), None, "ice")
    assert "Add the picture again" in teacher.get("/inbox")["pictures"][0]["error"]
    teacher.add(COLD[:1], "ice")
    assert teacher.counts()["ice"] == 1 and "ice" in classes(bank, "warm")


@pytest.mark.slow
def test_a_change_that_cannot_be_written_is_kept_and_learned_later(teacher, bank, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("diki.store.folder.draft", full)
        assert "is kept" in teacher.add(COLD, "ice", 422)["detail"]
        assert "No space" in eventually(lambda: teacher.get()["problem"])
    assert teacher.settled().counts()["ice"] == len(COLD) and "ice" in classes(bank)
