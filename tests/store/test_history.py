"""A task's versions: what is kept, the way back, and what must not outlive a deletion."""

import json
import os
import shutil
import stat
from datetime import UTC, datetime

import pytest
import tiny
from serving import Teacher, served
from tiny import files_with

from diki import Bank, DikiError
from diki.data.origins import example_digest
from diki.store import history
from diki.store.contents import pictures_in

COLD, PLANTS = tiny.images("cold"), tiny.pairs("plants", 4)


def add_one(bank, number):
    return bank.update("cold", [(tiny.picture((20, 40, 220), 500 + number), "blue")]).version


def versions(bank, task="cold"):
    return [each.version for each in bank.history(task)]


def test_each_write_has_a_version_that_its_answers_carry(bank):
    (first,) = versions(bank)
    report = bank.update("cold", PLANTS)
    assert (report.previous_version, versions(bank)) == (first, [report.version, first])
    assert bank.predict(COLD[0])[0].version == bank.tasks()[0].version == report.version != first
    assert bank.predict(COLD[0], labels=["piano", "zebra"])[0].version is None


def test_history_gives_date_change_and_accuracy(cli, bank):
    report = bank.update("cold", PLANTS, rename={"blue": "azure"})
    new, old = cli("history", bank.path, "cold", "--json").json
    assert new["change"] == "Added 8 images. New classes: 'lime', 'moss'. 'blue' is now 'azure'."
    assert (new["accuracy"], new["images"], new["current"]) == (report.accuracy, 38, True)
    assert (old["change"], old["current"]) == ("Learned with ridge.", False)
    assert abs(datetime.now(UTC) - datetime.fromisoformat(new["date"])).total_seconds() < 600
    assert f"{report.version} (in use)" in cli("history", bank.path, "cold").out


@pytest.mark.parametrize(
    "change",
    [
        lambda bank: bank.update("cold", PLANTS, drop="teal"),
        lambda bank: bank.train("cold"),
        lambda bank: bank.learn(PLANTS, task="cold", replace=True),
    ],
)
def test_undo_gives_back_the_very_file_and_the_way_to_its_pictures(cli, bank, change):
    file = bank.path / "tasks/cold.safetensors"
    content, answers, suspect = file.read_bytes(), bank.predict(COLD), bank.audit("cold", top=1)
    change(bank)
    assert cli("undo", bank.path, "cold").code == 0
    assert (file.read_bytes(), bank.predict(COLD)) == (content, answers)
    assert bank.audit("cold", top=1) == suspect and os.path.isabs(suspect[0].image)  # noqa: PTH117


def test_undo_steps_back_along_what_was_built_on_and_can_be_undone(bank):
    (first,), second, bad = versions(bank), add_one(bank, 0), add_one(bank, 1)
    assert bank.undo("cold").version == second
    add_one(bank, 2)
    assert [bank.undo("cold").version for _ in range(2)] == [second, first]
    with pytest.raises(DikiError, match="nothing to undo"):
        bank.undo("cold")
    assert bank.undo("cold", to=bad[:9]).version == bank.tasks()[0].version == bad


def test_undo_goes_on_back_through_a_version_that_came_about_twice(bank):
    (first,), second = versions(bank), add_one(bank, 0)
    renamed = bank.update("cold", rename={"teal": "turquoise"}).version
    assert bank.update("cold", rename={"turquoise": "teal"}).version == second
    assert [bank.undo("cold").version for _ in range(3)] == [renamed, second, first]


def test_a_copy_that_was_put_over_its_task_costs_no_version(bank, tmp_path):
    bank.export("cold", copy := tmp_path / "cold.safetensors")
    (first,), _ = versions(bank), add_one(bank, 0)
    shutil.move(copy, bank.path / "tasks/cold.safetensors")
    bank.undo("cold", to=first)
    assert bank.audit("cold", top=1)


def test_a_task_that_is_emptied_on_the_page_keeps_its_history_until_it_is_deleted(empty_bank):
    pairs = tiny.pairs("cold")[:8]
    first = empty_bank.learn(pairs, task="cold", good=False, keep_pictures=True).version
    with served(empty_bank, teach=True) as client:
        teacher = Teacher(client, "cold")
        teacher.undo(teacher.move(ids := teacher.ids("blue"), "blue", None))
        assert first in versions(empty_bank) and len([*empty_bank.path.glob("kept/cold/*")]) == 8
        teacher.move(ids, "blue", None)
        assert [*empty_bank.path.glob("history/cold/*.safetensors")]
        teacher.delete(ids[:1], None)
        assert not [*empty_bank.path.glob("history/cold/*.safetensors")]
        teacher.call("DELETE")
    assert not [*empty_bank.path.glob("history/*"), *empty_bank.path.glob("kept/*")]


def test_a_picture_in_the_history_counts_before_a_name_in_the_task(bank, tmp_path):
    (old, _), (new, _), file = *PLANTS[:2], tmp_path / "a.png"
    old.save(file)
    bank.update("cold", [(file, "blue")])
    bank.undo("cold")
    new.save(file)
    bank.update("cold", [(file, "blue")])
    old.save(file)
    report = bank.update("cold", forget=file)
    assert (report.changes.removed, report.versions_deleted) == (0, 1)


@pytest.mark.parametrize("wanted", ["v0123456789ab", "", "v", "../../tasks/warm"])
def test_an_unknown_version_is_refused_with_those_that_are_kept(cli, bank, wanted):
    now = add_one(bank, 0)
    run = cli("undo", bank.path, "cold", "--to", wanted)
    assert run.code == 1 and now in run.err and versions(bank)[0] == now


def test_a_write_that_changes_no_answer_adds_no_version(bank, data):
    assert [bank.update("cold", data / "cold").version] == versions(bank)


def test_ten_earlier_versions_are_kept_or_fewer_large_ones(bank, monkeypatch):
    made = [add_one(bank, number) for number in range(12)]
    assert versions(bank) == made[:-12:-1]
    assert len([*bank.path.glob("history/cold/*.safetensors")]) == 10
    monkeypatch.setattr(history, "MOST_BYTES", 1)
    assert [add_one(bank, 12), made[-1]] == versions(bank)


def test_many_clicks_on_the_page_do_not_push_out_the_version_before_them(bank):
    (first,) = versions(bank)
    with served(bank, teach=True) as client:
        for number in range(13):
            Teacher(client, "cold").add([tiny.picture((20, 40, 220), 500 + number)], "blue")
    assert len(versions(bank)) == 11 and versions(bank)[-1] == first
    assert bank.undo("cold").images == 42


def test_forget_deletes_the_versions_that_held_the_image_and_no_others(bank, tmp_path):
    (first,) = versions(bank)
    bank.update("cold", tiny.write_folders(tmp_path / "new", PLANTS))
    add_one(bank, 0)
    report = bank.update("cold", forget="lime/002.png")
    assert (report.versions_deleted, versions(bank)) == (2, [report.version, first])
    assert not files_with(bank, "lime/002.png")
    with pytest.raises(DikiError, match="nothing to undo"):
        bank.undo("cold")


@pytest.mark.parametrize("way", ["picture", "path", "ending", "folder"])
def test_an_image_that_only_the_history_holds_can_be_forgotten(empty_bank, tmp_path, way):
    empty_bank.learn(tiny.pairs("cold"), task="cold", method="ridge", keep_pictures=True)
    empty_bank.update("cold", new := tiny.write_folders(tmp_path / "new", PLANTS))
    first = empty_bank.undo("cold").version
    shutil.rmtree(new)
    named = {"picture": PLANTS[0][0], "path": new / "lime/000.png", "ending": "lime/000.png"}
    assert empty_bank.update("cold", forget=named.get(way, new)).version == first
    assert not files_with(empty_bank, "lime/000.png") and set(versions(empty_bank)) == {first}
    assert len([*empty_bank.path.glob("kept/cold/*")]) == 30


def test_forget_deletes_a_version_that_read_images_in_another_way(format_2, tmp_path):
    bank = format_2(photos := tmp_path / "photos")
    bank.learn(tiny.pairs("warm"), task="cold", method="ridge", replace=True)
    assert bank.update("cold", forget=photos / "blue/003.png").versions_deleted == 1
    assert not [*bank.path.glob("history/cold/*.safetensors")]


@pytest.mark.parametrize("from_inbox", [False, True])
def test_a_deletion_on_the_page_clears_the_history(bank, from_inbox):
    def holding(identity):
        files = bank.path.glob("*/**/*.safetensors")
        return [file for file in files if example_digest(identity) in pictures_in(file).digests]

    with served(bank, teach=True) as client:
        teacher = Teacher(client, "cold")
        teacher.add([image for image, _ in PLANTS[:4]], "lime")
        teacher.add([COLD[0]], "blue")
        identity = teacher.ids("lime")[0]
        if from_inbox:
            teacher.move([identity], "lime", None)
        assert len(holding(identity)) == 2
        teacher.delete([identity], None if from_inbox else "lime")
        assert not holding(identity)
    assert bank.history("cold")[-1].images == 30


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_history_goes_with_its_task(bank, by_hand):
    add_one(bank, 0)
    if by_hand:
        (bank.path / "tasks/cold.safetensors").unlink()
    else:
        bank.remove("cold")
        assert not files_with(bank, "blue/003.png")
    assert [bank.learn(PLANTS, task="cold", method="ridge").version] == versions(bank)
    assert not files_with(bank, "blue/003.png")


def test_kept_pictures_come_back_with_an_undo(empty_bank):
    empty_bank.learn(tiny.pairs("warm"), task="t", method="ridge", keep_pictures=True)
    empty_bank.update("t", drop="pink")
    empty_bank.undo("t")
    assert empty_bank.train("t").images == 30


@pytest.mark.parametrize("name", ["bank-1", "bank-2"])
def test_a_task_of_an_old_format_has_a_version_and_comes_back(stored_backbone, tmp_path, name):
    bank = Bank.open(shutil.copytree(tiny.FORMATS / name, tmp_path / "old"), **tiny.FP32)
    before = bank.predict(COLD, task="cold")
    assert versions(bank) == [before[0].version]
    bank.learn(PLANTS, task="cold", method="ridge", replace=True)
    bank.undo("cold")
    assert bank.predict(COLD, task="cold") == before


def test_a_damaged_task_is_undone_but_a_damaged_version_is_not_put_in_use(bank):
    (first,), second, _ = versions(bank), add_one(bank, 0), add_one(bank, 1)
    (file := bank.path / "tasks/cold.safetensors").write_bytes(b"cut")
    assert bank.undo("cold").version == second
    old = bank.path / f"history/cold/{first}.safetensors"
    old.write_bytes(old.read_bytes()[:-4] + b"\x7f" * 4)
    content = file.read_bytes()
    with pytest.raises(DikiError, match="damaged"):
        bank.undo("cold")
    assert file.read_bytes() == content


@pytest.mark.parametrize("log", ["", "{}", "[1]", json.dumps([{"version": "v1"}])])
def test_a_damaged_log_loses_no_version(bank, log):
    (first,), second = versions(bank), add_one(bank, 0)
    (bank.path / "history/cold/log.json").write_text(log)
    assert versions(bank) == [second, first]
    assert bank.undo("cold", to=first).version == first


@pytest.mark.skipif(os.name == "nt", reason="it needs POSIX's modes")
def test_the_history_is_as_private_as_the_task(bank):
    add_one(bank, 0)
    (file := bank.path / "tasks/cold.safetensors").chmod(0o600)
    bank.undo("cold")
    modes = {stat.S_IMODE(it.stat().st_mode) for it in (file, *bank.path.glob("history/cold/*"))}
    assert modes == {0o600}


def test_a_disk_without_links_keeps_versions_too(bank, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(type(bank.path), "hardlink_to", refuse)
    (first,), _ = versions(bank), add_one(bank, 0)
    assert bank.undo("cold").version == first
