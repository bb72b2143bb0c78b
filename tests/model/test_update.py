"""Teaching a task more, and correcting it."""

import json
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import FP32

from diki import Bank, Changes, DikiError
from diki.backbone import encoder

COLOURS = {name: rgb for domain in tiny.DOMAINS.values() for name, rgb in domain.items()}
NAMES = ["red", "orange", "pink", "blue", "teal", "x1", "x2"]
POOL = [tiny.picture(COLOURS[name], seed) for name in NAMES[:5] for seed in range(8)]
ASKED = [tiny.picture(rgb, 99) for rgb in COLOURS.values()] + POOL[::5]

rows, names = st.integers(0, len(POOL) - 1), st.sampled_from(NAMES)
steps = st.one_of(
    st.tuples(st.just("add"), st.lists(rows, min_size=1, max_size=12), st.none() | names),
    st.tuples(st.just("rename"), names, names),
    st.tuples(st.just("drop"), names),
    st.tuples(st.just("forget"), st.lists(rows, min_size=1, max_size=4, unique=True)),
)


def content(bank, task):
    return (bank.path / "tasks" / f"{task}.safetensors").read_bytes()


def worked_out(labels, kind, first, second=None):
    """A step's arguments, and the label of each image of the pool after it."""
    if kind == "add":
        given = {row: second or NAMES[row // 8] for row in first}
        return {"data": [(POOL[row], given[row]) for row in first]}, labels | given
    if kind == "rename":
        after = {row: second if name == first else name for row, name in labels.items()}
        return {"rename": {first: second}}, after if first in labels.values() else None
    if kind == "drop":
        after = {row: name for row, name in labels.items() if name != first}
        return {"drop": [first]}, after if first in labels.values() else None
    after = {row: name for row, name in labels.items() if row not in first}
    return {"forget": [POOL[row] for row in first]}, after if labels.keys() >= set(first) else None


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(steps, min_size=3, max_size=8), st.randoms(use_true_random=False))
def test_teaching_in_steps_gives_the_task_that_teaching_at_once_gives(siglip, history, draw):
    labels = {row: NAMES[row // 8] for row in range(len(POOL)) if row < 32 and row % 8 < 6}
    with tempfile.TemporaryDirectory() as folder:
        bank = Bank.create(folder, backbone=siglip, **FP32)
        bank.learn([(POOL[row], name) for row, name in labels.items()], task="a", method="ridge")
        for step in history:
            arguments, after = worked_out(labels, *step)
            if not after:
                before = content(bank, "a")
                with pytest.raises(DikiError, match="nothing was changed"):
                    bank.update("a", **arguments)
                assert content(bank, "a") == before
            else:
                labels, report = after, bank.update("a", **arguments)
                assert report.classes == sorted(set(labels.values()))
        at_once = draw.sample([(POOL[row], name) for row, name in labels.items()], len(labels))
        bank.learn(at_once, task="b", method="ridge")
        one, other = (bank.predict(ASKED, task=task) for task in "ab")
        assert [(p.label, p.familiar) for p in one] == [(p.label, p.familiar) for p in other]
        one, other = (bank.predict_proba(ASKED, task=task) for task in "ab")
        assert one == pytest.approx(other, abs=1e-2)


@pytest.mark.parametrize("method", ["ridge", "diki-plus"])
def test_a_new_class_needs_no_old_image_and_costs_the_old_nothing(empty_bank, tmp_path, method):
    old = tiny.write_folders(tmp_path / "april", tiny.pairs("warm"))
    empty_bank.learn(old, task="t", method=method)
    _, before = tiny.stored(empty_bank, "t")
    shutil.rmtree(old)
    report = empty_bank.update("t", tiny.pairs("plants")[:10] + tiny.pairs("warm", 2, seed=5))
    assert report.changes == Changes(16, 0, 0, ["lime"], [], {})
    assert (report.method, report.images, report.accuracy) == (method, 46, 1)
    test = tiny.pairs("warm", seed=1) + tiny.pairs("plants", seed=1)[:10]
    assert empty_bank.evaluate(test).accuracy == 1
    _, after = tiny.stored(empty_bank, "t")
    assert ("head.members.1.tuning.branch.layers.0.b" in after) == (method == "diki-plus")
    branch = [name for name in before if "branch" in name]
    assert len(branch) == (6 if method == "diki-plus" else 0)
    assert all(np.array_equal(before[name], after[name]) for name in branch)


def test_an_update_changes_no_other_task(bank):
    stored, answers = content(bank, "warm"), bank.predict(ASKED, task="warm")
    bank.update("cold", tiny.pairs("plants"))
    assert (content(bank, "warm"), bank.predict(ASKED, task="warm")) == (stored, answers)


def test_an_image_that_the_task_has_takes_its_new_label_without_a_pass(bank, data, monkeypatch):
    reds = [(path, "Crimson") for path in (data / "warm/train/red").iterdir()]
    with monkeypatch.context() as patch:
        patch.setattr(encoder, "frozen_pass", None)
        report = bank.update("warm", reds)
    assert report.changes == Changes(0, 10, 0, ["Crimson"], ["red"], {})
    assert (report.images, report.classes) == (30, ["Crimson", "orange", "pink"])
    assert bank.predict(tiny.images("warm")[0])[0].label == "Crimson"


def test_giving_the_same_images_again_changes_nothing(bank, data):
    before = content(bank, "warm")
    assert bank.update("warm", data / "warm").changes == Changes(0, 0, 0, [], [], {})
    assert content(bank, "warm") == before


@pytest.mark.parametrize("task", ["warm", "cold"])
def test_classes_swap_merge_and_go(bank, task):
    first, second, third = tiny.DOMAINS[task]

    def answers():
        return [found.label for found in bank.predict(tiny.images(task, 1), task=task)]

    bank.update(task, rename={first: second, second: first})
    assert answers() == [second, first, third]
    assert bank.update(task, rename={first: third.upper()}).changes.renamed == {first: third}
    assert answers() == [second, third, third]
    report = bank.update(task, tiny.pairs("plants"), drop=second, rename={third: third.upper()})
    assert report.changes == Changes(20, 0, 10, ["lime", "moss"], [second], {third: third.upper()})
    assert answers()[1:] == [third.upper()] * 2


def test_a_description_survives_a_rename_and_a_plain_name_does_not(empty_bank):
    options = {"method": "ridge", "template": "{}!", "descriptions": {"red": "blood"}}
    empty_bank.learn(tiny.pairs("warm"), task="t", **options)
    empty_bank.update(
        "t", tiny.pairs("plants"), rename={"red": "r", "pink": "p"}, descriptions={"moss": "turf"}
    )
    prompts = tiny.stored(empty_bank, "t")[0]["prompts"]
    assert prompts == ["lime!", "turf!", "orange!", "p!", "blood!"]


def test_new_images_follow_a_rename_and_a_drop_in_the_same_update(bank):
    report = bank.update("cold", tiny.pairs("cold", 2, 7), rename={"blue": "sky"}, drop=["teal"])
    assert (report.classes, report.images) == (["navy", "sky"], 24)
    assert "2 of the given images were not added" in report.warnings[0]


def test_an_empty_folder_is_no_class_to_rename(bank, tmp_path):
    folder = tiny.write_folders(tmp_path / "photos", tiny.pairs("cold", 2, 7))
    (folder / "azure").mkdir()
    with pytest.raises(DikiError, match="no class 'azure'"):
        bank.update("cold", folder, rename={"azure": "sky"})


@pytest.mark.parametrize("by", ["file", "copy", "pixels", "path", "ending", "id"])
def test_a_forgotten_images_features_and_name_leave_the_file(empty_bank, tmp_path, by):
    folder = tiny.write_folders(tmp_path / "photos", tiny.pairs("warm"))
    file = (folder / "red/003.png").rename(folder / "red/秘密.png")
    empty_bank.learn(folder, task="t", method="ridge")
    _, arrays = tiny.stored(empty_bank, "t")
    row = json.loads(arrays["examples.names"].tobytes()).index(["red/秘密.png"])
    traces = [x[row].tobytes() for name, x in arrays.items() if "examples.features" in name]
    assert len(traces) == 4  # the embedding, and three statistics of the tokens
    traces += [arrays[f"examples.{name}"][row].tobytes() for name in ("digests", "sketches")]
    traces.append("秘密".encode())
    assert all(trace in content(empty_bank, "t") for trace in traces)
    unwanted = {
        "file": file,
        "copy": shutil.copy(file, tmp_path / "other.png"),
        "pixels": tiny.pairs("warm")[3][0],
        "path": str(file),
        "ending": "秘密.png",
        "id": f"{arrays['examples.digests'][row]:016x}",
    }[by]
    if by != "file":
        file.unlink()
    assert empty_bank.update("t", forget=[unwanted]).changes.removed == 1
    assert not any(trace in content(empty_bank, "t") for trace in traces)


def test_a_name_that_fits_two_images_is_refused_with_their_ids(empty_bank, tmp_path):
    folder = tiny.write_folders(tmp_path / "photos", tiny.pairs("warm"))
    (folder / "pink/020.png").rename(folder / "pink/000.png")
    empty_bank.learn(folder, task="t", method="ridge")
    shutil.rmtree(folder)
    with pytest.raises(DikiError, match=r"names 2 of .*/000\.png \([0-9a-f]{16}\)"):
        empty_bank.update("t", forget="000.png")
    assert empty_bank.update("t", forget="pink/000.png").images == 29
    assert empty_bank.update("t", forget=folder / "red").changes.removed_classes == ["red"]


def test_a_folder_is_forgotten_whole_whatever_became_of_its_files(empty_bank, tmp_path):
    april = tiny.write_folders(tmp_path / "april", tiny.pairs("warm"))
    empty_bank.learn(april, task="t", method="ridge")
    moved, again, deleted, *_ = sorted((april / "red").iterdir())
    empty_bank.update(
        "t", [(moved.rename(tmp_path / "x.png"), "pink"), (again.read_bytes(), "pink")]
    )
    again.unlink()
    deleted.unlink()
    tiny.picture((1, 2, 3), 0).save(april / "red/never taught.png")
    assert empty_bank.update("t", forget=april / "red").changes.removed == 10


def test_an_image_can_be_left_out_of_those_that_come_with_the_update(bank, data):
    report = bank.update("cold", data / "plants", forget=data / "plants/train/lime/000.png")
    assert (report.changes.added, report.changes.removed) == (19, 0)


def test_one_picture_under_two_labels_is_named_until_it_is_put_right(bank, data):
    file = data / "cold/train/blue/000.png"
    report = bank.update("cold", [(file, "blue"), (file, "teal")])
    assert f"more than one label: {str(file)!r}" in report.warnings[0]
    report = bank.update("cold", [(file, "blue")])
    assert report.images == 30 and "more than one label" not in str(report.warnings)


@pytest.mark.skipif(sys.platform == "win32", reason="it has other permissions")
def test_an_update_keeps_the_files_permissions_and_follows_a_link(bank, tmp_path):
    link = bank.path / "tasks/cold.safetensors"
    link.symlink_to(target := link.rename(tmp_path / "elsewhere"))
    target.chmod(0o600)
    bank.update("cold", drop="teal")
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert bank.tasks()[0].classes == ["blue", "navy"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("hot --drop red", 1, "no task 'hot'"),
        ("warm", 2, "nothing to change"),
        ("warm DATA/plants --drop rad", 1, "no class 'rad', so nothing was changed. Its classes"),
        ("warm DATA/plants --rename rad=red", 1, "no class 'rad'"),
        ("warm DATA/plants --forget gone.png", 1, "no image 'gone.png'"),
        ("warm --forget DATA/warm/test/red/000.png", 1, "has no image"),
        ("warm --forget DATA/warm/test/red", 1, "has no image"),
        ("warm DATA/nowhere", 1, "does not exist"),
        ("warm --rename red", 2, "OLD=NEW"),
        ("warm --rename red=", 2, "is no label"),
        ("warm --rename red=a --rename red=b", 2, "two new names"),
        ("warm --rename red=a --drop RED", 2, "both renamed and dropped"),
        ("warm --drop red --drop pink --drop orange", 1, "with no class"),
    ],
)
def test_a_wrong_update_says_why_and_changes_nothing(cli, bank, data, arguments, code, message):
    before = content(bank, "warm")
    run = cli("update", bank.path, *(w.replace("DATA", str(data)) for w in arguments.split()))
    assert (run.code, run.out, content(bank, "warm")) == (code, "", before)
    assert message in run.err


def test_the_command_says_what_changed(cli, bank, data):
    unwanted = next((data / "cold/train/navy").iterdir())
    edits = ["--rename", "blue=a=b", "--drop", "teal", "--forget", unwanted]
    lines = cli("update", bank.path, "cold", data / "plants", *edits).out.splitlines()
    assert lines[0].startswith("Updated cold: 4 classes from 39 images")
    assert lines[1] == (
        "Added 20 images. Removed 11 images. New classes: 'lime', 'moss'. "
        "Removed classes: 'teal'. 'blue' is now 'a=b'."
    )
    assert lines[2].startswith("Accuracy on 39 held-out images: 100.0%")
    report = cli("update", bank.path, "cold", "--rename", "a=b=c", "--json").json
    assert (report["changes"]["renamed"], report["accuracy"]) == ({"a=b": "c"}, 1)


def test_unreadable_images_stop_an_update_unless_skipped(bank, tmp_path):
    folder = tiny.write_folders(tmp_path / "new", tiny.pairs("plants")[:5])
    (folder / "lime/cut.png").write_bytes(b"\x89PNG")
    (folder / "blue").mkdir()
    with pytest.raises(DikiError, match=r"cut\.png"):
        bank.update("cold", folder)
    report = bank.update("cold", folder, skip_unreadable=True)
    assert (report.images, report.classes) == (35, ["blue", "lime", "navy", "teal"])
    assert "cut.png" in report.warnings[0] and "blue" not in str(report.warnings)


def test_a_task_of_diki_says_what_to_do_instead(empty_bank):
    empty_bank.learn(tiny.pairs("warm"), task="t", method="diki", epochs=1)
    with pytest.raises(DikiError, match=r"cannot be updated.*task of their own.*--replace"):
        empty_bank.update("t", tiny.pairs("plants"))


def meeting(action):
    """A `progress` that acts when the last new image has been encoded."""
    return lambda stage, done, total: (stage, done) == ("Encoding", total) and action()


def test_two_threads_update_one_task_and_both_land(bank):
    met = threading.Event()
    together = threading.Barrier(2, met.set)

    def add(pairs):
        return bank.update("warm", pairs, progress=meeting(lambda: together.wait(30))).images

    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(add, [tiny.pairs("plants")[:10], tiny.pairs("plants")[10:]]))
    assert met.is_set() and sorted(counts) == [40, 50]


def test_an_update_does_not_bring_back_a_task_that_was_removed_meanwhile(bank):
    with pytest.raises(DikiError, match="no task 'warm'"):
        bank.update("warm", tiny.pairs("plants"), progress=meeting(lambda: bank.remove("warm")))
    assert [task.name for task in bank.tasks()] == ["cold"]


def test_an_update_goes_through_the_branch_of_a_task_that_was_replaced_meanwhile(bank, data):
    def replace():
        bank.learn(data / "cold", replace=True, seed=4)

    bank.learn(data / "cold", task="twin", seed=4)
    bank.update("twin", tiny.pairs("plants"))
    pending = iter([replace])
    bank.update("cold", tiny.pairs("plants"), progress=meeting(lambda: next(pending, bool)()))
    assert content(bank, "cold") == content(bank, "twin")


def test_past_the_limit_nothing_is_learned_or_dropped(empty_bank, monkeypatch):
    monkeypatch.setattr("diki.model.examples.MAX_EXAMPLES", 21)
    with pytest.raises(DikiError, match="would have 22 images, and the limit is 21"):
        empty_bank.learn([("missing.png", "a")] * 22, task="t", method="ridge")
    empty_bank.learn(tiny.pairs("plants"), task="t", method="ridge")
    before = content(empty_bank, "t")
    with pytest.raises(DikiError, match="would have 23 images"):
        empty_bank.update("t", tiny.pairs("warm", 1))
    assert content(empty_bank, "t") == before
    assert empty_bank.update("t", tiny.pairs("plants") + tiny.pairs("warm", 1)[:1]).images == 21


@pytest.mark.slow
def test_a_large_task_keeps_every_example_and_reports_its_rarest_class(siglip, tmp_path):
    bank = Bank.create(tmp_path / "bank", backbone=siglip, batch_size=512, **FP32)
    noise = np.random.default_rng(0).integers(128, size=(20_100, 4, 4, 3), dtype=np.uint8)
    pairs = [(pixels + 127 * np.uint8(row % 2), f"c{row % 2}") for row, pixels in enumerate(noise)]
    pairs[:2] = [(pixels, "rare") for pixels, _ in pairs[:2]]
    bank.learn(pairs[:20_050], task="t", method="ridge")
    report = bank.update("t", pairs[20_050:])
    assert report.images == len(tiny.stored(bank, "t")[1]["examples.digests"]) == 20_100
    assert (report.worst.label, report.worst.images) == ("rare", 2) and report.held_out < 5000


def test_every_class_of_a_large_task_has_an_anchor(empty_bank, monkeypatch):
    monkeypatch.setattr("diki.model.gate._ANCHOR_BYTES", 256)  # room for two
    empty_bank.learn(tiny.pairs("warm") + tiny.pairs("cold"), task="t", method="ridge")
    assert sorted(tiny.stored(empty_bank, "t")[1]["gate.targets"]) == list(range(6))
