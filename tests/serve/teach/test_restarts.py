"""What a server was told outlives it."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import tiny
from serving import Teacher, served
from tiny import FORMATS

from diki import Bank

COLD = tiny.images("cold")


@contextmanager
def killed_afterwards(*arguments):
    command = [sys.executable, "-m", "diki", "serve", *arguments, "--teach", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Serving" in line).split()[-1]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.kill()


@pytest.mark.slow
def test_a_new_bank_keeps_all_that_was_answered_before_a_kill(siglip, tmp_path):
    with killed_afterwards(tmp_path / "new", "--backbone", siglip) as client:
        teacher = Teacher.of_new(client, "mine")
        teacher.post("/classes", name="empty")
        teacher.add(tiny.images("plants", 1), wait=False)
        teacher.add(tiny.images("warm"), "warm", wait=False)
        last = teacher.add(COLD, "cold", wait=False)
        counts, inbox = teacher.counts(), teacher.ids()
    bank = Bank.open(tmp_path / "new", **tiny.FP32)
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "mine").settled()
        assert (teacher.counts(), teacher.ids()) == (counts, inbox)
        assert bank.tasks()[0].images == sum(counts.values()) == 2 * len(COLD)
        teacher.undo(last)
        assert bank.tasks()[0].classes == ["warm"]


def test_training_begins_again_after_a_restart_and_a_deletion_is_final(bank, held_training):
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "cold")
        deleted = teacher.delete(teacher.ids("blue")[:1], "blue")
        teacher.post("/training")
        assert held_training.begun.wait(60)
    held_training.set()
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "cold")
        assert teacher.trained()["state"] == "finished" and teacher.get()["branch"]
        teacher.undo(deleted, 404)


def test_a_moved_bank_finds_its_pictures_and_drops_those_without_a_file(bank, tmp_path):
    with served(bank, teach=True) as client:
        lost, *kept = (each["id"] for each in Teacher(client, "cold").add(COLD[:3])["pictures"])
    moved = shutil.move(bank.path, tmp_path / "moved")
    (moved / f"pictures/cold/{lost}.png").unlink()
    with served(Bank.open(moved, **tiny.FP32), teach=True) as client:
        teacher = Teacher(client, "cold")
        assert (
            teacher.ids() == kept[::-1] and teacher.get(f"/pictures/{kept[0]}", large=True).content
        )


def test_a_damaged_catalogue_is_named_with_its_remedy(bank):
    (bank.path / "pictures/cold").mkdir(parents=True)
    (bank.path / "pictures/cold/catalogue.sqlite").write_bytes(b"not a database" * 100)
    with served(bank, teach=True) as client:
        detail = Teacher(client, "cold").get(status=503)["detail"]
        assert "catalogue.sqlite" in detail and "move it away" in detail
        assert Teacher(client, "warm").add(COLD[:1], "ice")["step"]


def stored(name, folder):
    return Bank.open(shutil.copytree(FORMATS / name, folder / name), **tiny.FP32)


@pytest.mark.parametrize("name", ["bank-2-taught", "bank-3"])
def test_a_stored_catalogue_opens_whole(tmp_path, stored_backbone, name):
    """Each was stopped with two pictures of `ice` not yet learned. Never rewrite them."""
    bank = stored(name, tmp_path)
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "mine").settled()
        assert teacher.counts() == {"empty": 0, "ice": 2, "red": 2}
        assert [it.classes for it in bank.tasks() if it.name == "mine"] == [["ice", "red"]]
        (unlabelled,) = teacher.get("/inbox")["pictures"]
        assert (unlabelled["image"], unlabelled["label"]) == ("2.png", "red")
        assert teacher.get(f"/pictures/{unlabelled['id']}").content.startswith(b"\xff\xd8")
        teacher.undo(teacher.get()["steps"][1])
        assert teacher.counts()["red"] == 3


def test_a_task_of_format_1_can_be_taught_unless_it_would_lose_its_branch(
    tmp_path, stored_backbone
):
    bank = stored("bank-1", tmp_path)
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "plants")
        counts = teacher.counts()
        branched = next(it.name for it in bank.tasks() if it.method == "diki-plus")
        assert "lose its branch" in Teacher(client, branched).add(COLD[:1], "ice", 422)["detail"]
        teacher.add(tiny.images("warm", 2))
        guesses = [each["label"] for each in teacher.get("/inbox")["pictures"]]
        assert len(guesses) == 6 and set(guesses) <= counts.keys()
        teacher.move(teacher.ids(), None, "warm")
        teacher.undo(teacher.delete(teacher.ids("moss")[:2], "moss"))
        assert teacher.counts() == counts | {"warm": len(tiny.images("warm", 2))}


def test_a_task_of_format_1_recognises_its_own_pictures_and_undo_spares_them(
    tmp_path, stored_backbone
):
    with served(stored("bank-1", tmp_path), teach=True) as client:
        teacher = Teacher(client, "plants")
        counts, limes = (
            teacher.counts(),
            [it for it, name in tiny.pairs("plants") if name == "lime"],
        )
        assert teacher.add(limes, "lime")["step"] is None and teacher.counts() == counts
        shown = [teacher.get(f"/pictures/{each}").content[:2] for each in teacher.ids("lime")]
        assert shown == [b"\xff\xd8"] * len(limes)
