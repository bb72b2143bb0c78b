"""A full disk or a damaged catalogue loses nothing, and stops no other task."""

import errno
import os
import sqlite3
from contextlib import closing, contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
from serving import Teacher, png, served

from diki.errors import DamagedBankError
from diki.serve.teach.workspace import Workspace

COLD = tiny.images("cold")


def everything(teacher, bank):
    state = teacher.settled().get()
    files = sorted(file.name for file in (bank.path / "pictures/mine").iterdir())
    return state["classes"], state["steps"], teacher.ids(), files


@contextmanager
def full_disk(where, workspace):
    """The second picture cannot be written, or the catalogue cannot commit."""
    catalogue, calls, fsync = workspace.task("mine").catalogue, [], os.fsync

    def failing(descriptor):
        calls.append(descriptor)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    class Full:
        def __getattr__(self, name, db=catalogue._db):
            return getattr(db, name)

        def commit(self):
            raise sqlite3.OperationalError("database or disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*((os, "fsync", failing) if where == "file" else (catalogue, "_db", Full())))
        yield


@pytest.fixture
def workspace(client):
    return client.workspace


@pytest.mark.parametrize("where", ["file", "catalogue"])
def test_an_upload_on_a_full_disk_is_not_applied_at_all(teacher, bank, workspace, where):
    before = everything(teacher, bank)
    known = tiny.pairs("warm", 8, seed=5)[0][0]
    with full_disk(where, workspace):
        refusal = teacher.add([known, *COLD], "ice", status=422 if where == "file" else 503)
    assert "space" in refusal["detail"] and everything(teacher, bank) == before


@pytest.mark.parametrize("where", ["file", "catalogue"])
def test_an_undo_on_a_full_disk_can_be_tried_again(teacher, bank, workspace, where):
    whole = everything(teacher, bank)[3]
    deletion = teacher.delete(teacher.ids("red")[:4], "red")
    before = everything(teacher, bank)
    with full_disk(where, workspace):
        teacher.undo(deletion, 422 if where == "file" else 503)
    assert everything(teacher, bank) == before
    teacher.undo(deletion)
    assert everything(teacher, bank)[3] == whole and teacher.counts()["red"] == 8


def test_a_deletion_that_cannot_be_recorded_deletes_nothing(teacher, bank, workspace):
    before = everything(teacher, bank)
    with full_disk("catalogue", workspace):
        teacher.post("/classes/delete", 503, name="red")
    assert everything(teacher, bank) == before


def test_undo_keeps_to_the_quota(bank):
    room = sum(len(png(image)) for image in COLD[:4]) + 1000
    with served(bank, teach=True, quota_gb=room / 1e9) as client:
        teacher = Teacher.of_new(client, "mine", [(image, "ice") for image in COLD[:4]])
        deletion = teacher.delete(teacher.ids("ice")[:2], "ice")
        upload = teacher.add(COLD[4:6], "ice")
        assert "quota" in teacher.undo(deletion, 413)["detail"]
        teacher.undo(upload)
        teacher.undo(deletion)
        assert teacher.counts() == {"ice": 4}


@pytest.fixture
def stopped(bank):
    """The folder of a task with learned pictures, and with others in its inbox."""
    with served(bank, teach=True) as client:
        teacher = Teacher.of_new(client, "mine", tiny.pairs("plants", 3))
        teacher.add(COLD[:2])
        teacher.settled()
    return bank.path / "pictures/mine"


def test_a_lost_catalogue_is_made_again_so_a_deletion_deletes(bank, stopped, caplog):
    (stopped / "catalogue.sqlite").unlink()
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "mine")
        assert (teacher.counts(), len(teacher.ids())) == ({"lime": 3, "moss": 3}, 2)
        assert "catalogue.sqlite lacked 8" in caplog.text
        first = teacher.ids("lime")[0]
        teacher.delete([first], "lime")
        assert not [*stopped.glob(f"{first}*")] and len([*stopped.glob("*.png")]) == 7
        teacher.call("DELETE")
    assert not stopped.exists()


@pytest.mark.slow
def test_a_flipped_bit_is_named_or_changes_nothing(bank, stopped):
    def state():
        with Workspace(bank).running() as workspace:
            assert {"cold", "mine", "warm"} == set(workspace.names())
            task = workspace.task("mine")
            contents = task.contents()
            features = {
                each: its.features.matrix(its.features.parts).tolist()
                for each, its in contents.encodings.items()
            }
            thumbnails = list(map(task.catalogue.thumbnail, contents.pictures))
            return contents.places, contents.pictures, features, thumbnails, task.state()["classes"]

    file = stopped / "catalogue.sqlite"
    expected, whole = state(), np.fromfile(file, np.uint8)
    draw, named = np.random.default_rng(0), 0
    used = np.flatnonzero(whole)
    for at in [*draw.choice(used, 150), *used[:40]]:
        damaged = whole.copy()
        damaged[at] ^= 1 << draw.integers(8)
        damaged.tofile(file)
        try:
            assert state() == expected
        except DamagedBankError as error:
            assert "catalogue.sqlite" in str(error)
            named += 1
    assert named > 100


def test_damaged_features_never_enter_the_task_and_all_tasks_answer(bank, stopped):
    with closing(sqlite3.connect(stopped / "catalogue.sqlite")) as db, db:
        db.execute("UPDATE features SET halves = zeroblob(length(halves))")
    before = (bank.path / "tasks/mine.safetensors").read_bytes()
    with served(bank, teach=True) as client:
        assert "catalogue.sqlite" in Teacher(client, "mine").add(COLD[:2], "ice", 503)["detail"]
        assert Teacher(client, "cold").add(COLD[:1], "blue")["step"]
        assert client.post("/predict", files={"images": png(COLD[0])}).json()[0]["label"] == "blue"
        assert (bank.path / "tasks/mine.safetensors").read_bytes() == before
        sizes = [file.stat().st_size for file in bank.path.glob("pictures/*/*.png")]
        assert client.get("/teach/tasks").json()["used"] == sum(sizes)
        Teacher(client, "mine").call("DELETE")
        assert not stopped.exists() and "mine" not in client.get("/teach/tasks").json()["tasks"]


def test_deep_uploads_share_one_scale_and_follow_a_task_that_is_learned_anew(bank):
    with served(bank, teach=True) as client:
        teacher = Teacher.of_new(client, "mine", tiny.thermal_pairs())
        (odd,) = teacher.add([tiny.thermal("spot", 0, background=50_000)], "spot")["pictures"]
        assert "do not fit" in odd["error"]
        assert tiny.stored(bank, "mine")[0]["preprocessing"]["levels"] == [29_410, 29_710]
        assert bank.update("mine", tiny.thermal_pairs()).changes.added == 0

        warmer = [(tiny.thermal("spot", n, background=29_490), "warm") for n in range(4)]
        bank.learn(tiny.thermal_pairs()[:6] + warmer, task="mine", method="ridge", replace=True)
        teacher.post("/classes", 409, name="spot")  # which must not take the new listing back
        assert (teacher.counts(), len(teacher.ids())) == ({"spot": 6, "warm": 4}, 6)
        teacher.move(teacher.ids(), None, "streak")
        assert bank.update("mine", tiny.thermal_pairs()).changes.added == 0


def test_a_merge_on_a_full_disk_merges_nothing(teacher, bank, workspace, monkeypatch):
    before = everything(teacher, bank)
    with full_disk("catalogue", workspace):
        teacher.post("/classes/rename", 503, name="red", to="pink", merge=True)
    with monkeypatch.context() as patch:
        patch.setattr(
            "diki.store.folder.draft", Mock(side_effect=OSError(errno.ENOSPC, "No space"))
        )
        teacher.post("/classes/rename", 422, name="red", to="pink", merge=True)
    assert everything(teacher, bank) == before


def test_a_scale_goes_with_the_upload_that_set_it(teacher, bank):
    teacher.undo(teacher.add([tiny.thermal("spot", 0, background=1000)]))
    teacher.add([image for image, _ in tiny.thermal_pairs()], "heat")
    assert teacher.counts()["heat"] == 12
    assert tiny.stored(bank, "mine")[0]["preprocessing"]["levels"] == [29_410, 29_710]
