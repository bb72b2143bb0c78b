"""`diki train`, the pictures that it needs, and forgetting an image that a branch trained on."""

import shutil

import numpy as np
import pytest
import tiny
from PIL import Image

from diki import Bank, DikiError
from diki.data.images import decode, digest
from diki.model import folds

WARM, IMAGES = tiny.pairs("warm"), tiny.images("warm")


@pytest.fixture
def photos(tmp_path):
    return tiny.write_folders(tmp_path / "photos", WARM)


def content(bank, task="t"):
    return (bank.path / f"tasks/{task}.safetensors").read_bytes()


def trained_on(bank, task="t"):
    return set(
        tiny.stored(bank, task)[1].get("head.members.1.tuning.digests", np.empty(0)).tolist()
    )


def digest_of(bank, image):
    return digest(decode(image, bank._backbone.whole_picture).pixels)


def copies(bank, task="t"):
    return sorted((bank.path / "kept" / task).glob("*"))


def test_updates_and_then_train_give_the_task_that_learn_gives(cli, empty_bank, photos, data):
    empty_bank.learn(photos, task="t", method="ridge")
    empty_bank.update("t", data / "plants")
    run = cli("train", empty_bank.path, "t", "--precision", "fp32")
    assert "Trained t: 5 classes from 50 images" in run.out and "with diki-plus" in run.out
    files = [*photos.glob("*/*"), *data.glob("plants/train/*/*")]
    empty_bank.learn([(file, file.parent.name) for file in files], task="at once")
    ours, theirs = (empty_bank.predict_proba(IMAGES, task=task) for task in ("t", "at once"))
    assert len(trained_on(empty_bank)) == 50 and ours == pytest.approx(theirs, abs=2e-3)


def test_missing_pictures_are_named_and_nothing_changes(cli, empty_bank, photos):
    empty_bank.learn(photos, task="t")
    before = content(empty_bank)
    (photos / "red/000.png").unlink()
    IMAGES[0].save(photos / "pink/020.png")
    run = cli("train", empty_bank.path, "t")
    assert run.code == 1 and "files of 2 are gone" in run.err
    assert "red/000.png" in run.err and "pink/020.png" in run.err
    assert content(empty_bank) == before


def test_pictures_that_moved_are_known_by_their_pixels_and_keep_their_labels(
    empty_bank, photos, tmp_path
):
    empty_bank.learn(photos, task="t", method="ridge")
    shutil.rmtree(photos / "red")
    moved = [(image, "anything") for image in [*(it for it, _ in WARM[:10]), IMAGES[0]]]
    report = empty_bank.train("t", tiny.write_folders(tmp_path / "moved", moved))
    assert (report.images, report.classes) == (30, ["orange", "pink", "red"])
    assert "1 of the given images are not among the task's" in report.warnings[0]


def test_train_remembers_the_effort_that_was_asked_for(empty_bank, photos):
    empty_bank.learn(photos, task="t", size=16, epochs=1)
    before = content(empty_bank)
    empty_bank.train("t")
    assert content(empty_bank) == before
    empty_bank.train("t", epochs=2)
    effort = tiny.stored(empty_bank, "t")[0]["head"]["members"][1]["tuning"]["effort"]
    assert (effort["size"], effort["epochs"]) == (16, 2)


def test_a_task_of_the_papers_method_is_not_trained_again(empty_bank, photos):
    empty_bank.learn(photos, task="t", method="diki", epochs=1)
    with pytest.raises(DikiError, match="keeps no examples"):
        empty_bank.train("t")


def test_tasks_of_format_2_are_trained_and_forget_as_new_ones_do(stored_backbone, tmp_path):
    bank = Bank.open(shutil.copytree(tiny.FORMATS / "bank-2", tmp_path / "old"), **tiny.FP32)
    assert bank.train("cold", tiny.pairs("cold", 8)).method == "diki-plus"
    assert len(trained_on(bank, "cold")) == 24
    unwanted = f"{tiny.stored(bank, 'new-reds')[1]['examples.trained'][0]:016x}"
    with pytest.raises(DikiError, match="--branch drop"):
        bank.update("new-reds", forget=unwanted)
    assert bank.update("new-reds", forget=unwanted, branch="drop").images == 29
    assert not trained_on(bank, "new-reds")


def test_no_pixels_are_kept_unless_asked(empty_bank, photos):
    empty_bank.learn(photos, task="t")
    empty_bank.update("t", tiny.pairs("plants"))
    kinds = {file.suffix for file in empty_bank.path.rglob("*") if file.is_file()}
    assert kinds <= {".json", ".safetensors", ""} and not (empty_bank.path / "kept").exists()


def test_kept_copies_follow_the_examples_and_serve_a_moved_bank(empty_bank, tmp_path):
    empty_bank.learn(WARM, task="t", keep_pictures=True)
    empty_bank.update("t", tiny.pairs("plants"), drop="pink")
    assert len(copies(empty_bank)) == 50  # an undo would need those of the dropped class
    empty_bank.update("t", forget=WARM[-1][0], branch="keep")
    assert len(copies(empty_bank)) == 40
    assert {(it.size, len(it.info)) for it in map(Image.open, copies(empty_bank))} == {
        ((32, 32), 0)
    }
    bank = Bank.open(shutil.move(empty_bank.path, tmp_path / "moved"), **tiny.FP32)
    assert bank.train("t").images == len(trained_on(bank)) == 40


def test_copies_of_deep_images_serve_as_well(empty_bank):
    empty_bank.learn(tiny.thermal_pairs(), task="t", method="ridge", keep_pictures=True)
    assert empty_bank.train("t").images == len(trained_on(empty_bank)) == 12


@pytest.mark.parametrize(
    "end", [lambda b: b.remove("t"), lambda b: b.learn(WARM, task="t", replace=True)]
)
def test_copies_go_with_their_task(empty_bank, end):
    for task in ("t", "other"):
        empty_bank.learn(WARM, task=task, method="ridge", keep_pictures=True)
    end(empty_bank)
    assert (len(copies(empty_bank)), len(copies(empty_bank, "other"))) == (0, 30)


def test_a_full_disk_leaves_neither_copies_nor_a_changed_task(empty_bank, monkeypatch):
    empty_bank.learn(WARM, task="t", method="ridge")
    before, save, saved = content(empty_bank), Image.Image.save, []

    def until_full(*given, **options):
        saved.append(save(*given, **options))
        if len(saved) > 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", until_full)
    with pytest.raises(DikiError, match="No space left"):
        empty_bank.learn(WARM, task="t", replace=True, keep_pictures=True)
    assert content(empty_bank) == before and not (empty_bank.path / "kept").exists()


@pytest.mark.parametrize("kept", [False, True])
def test_forgetting_gives_the_task_that_never_saw_the_image(empty_bank, photos, kept):
    empty_bank.learn(photos, task="t", keep_pictures=kept)
    unwanted = photos / "red/000.png"
    assert digest_of(empty_bank, unwanted) in trained_on(empty_bank)
    unwanted.unlink()
    empty_bank.learn(photos, task="never")
    if kept:
        shutil.rmtree(photos)
    report = empty_bank.update("t", forget=unwanted)
    assert report.training and report.changes.removed == 1 and len(copies(empty_bank)) == 29 * kept
    ours, theirs = (tiny.stored(empty_bank, task)[1] for task in ("t", "never"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name].astype(float) == pytest.approx(theirs[name].astype(float), abs=5e-3), name


def test_without_the_pictures_forgetting_is_refused_until_the_user_chooses(cli, empty_bank, photos):
    for task in ("t", "dropped", "given"):
        empty_bank.learn(photos, task=task)
    unwanted, before = digest_of(empty_bank, photos / "red/000.png"), content(empty_bank)
    moved = shutil.move(photos, photos.with_name("moved"))

    def forget(task, *options):
        return cli("update", empty_bank.path, task, *options, "--forget", moved / "red/000.png")

    refused = forget("t")
    assert refused.code == 1 and content(empty_bank) == before
    assert "--branch drop" in refused.err and "--branch keep" in refused.err
    assert "The branch trained on 1 images" in forget("t", "--branch", "keep").err
    assert unwanted in trained_on(empty_bank) and forget("t").code == 1
    assert forget("dropped", "--branch", "drop").code == forget("given", moved).code == 0
    assert (len(trained_on(empty_bank, "dropped")), len(trained_on(empty_bank, "given"))) == (0, 29)
    for task in ("dropped", "given"):
        assert np.int64(unwanted).tobytes() not in content(empty_bank, task)
    assert forget("t", "--branch", "lose").code == 2


def test_an_image_that_no_fold_trained_on_is_forgotten_without_pictures(empty_bank):
    empty_bank.learn(WARM, task="t")
    empty_bank.update("t", [(IMAGES[0], "red")])
    report = empty_bank.update("t", forget=IMAGES[0])
    assert (report.training, report.images, len(trained_on(empty_bank))) == (None, 30, 30)


def test_an_image_that_comes_back_is_judged_by_the_fold_that_never_saw_it(empty_bank):
    first = empty_bank.learn(WARM, task="t")
    before = empty_bank.audit("t", top=30)
    assert "trained on 10 images" in empty_bank.update("t", drop="red").warnings[0]
    assert empty_bank.update("t", WARM[:10]).held_out == first.held_out
    after = empty_bank.audit("t", top=30)
    assert [it.score for it in after] == pytest.approx([it.score for it in before], abs=2e-3)


def test_a_group_that_comes_to_span_all_folds_is_judged_without_the_branch(empty_bank):
    empty_bank.learn(WARM, task="t")
    report = empty_bank.update("t", [(image, name, "one lot") for image, name in WARM[:8]])
    assert (report.held_out, report.without_branch) == (30, 8)


@pytest.mark.parametrize(("meanwhile", "trainings"), [("added", 1), ("forgotten", 2)])
def test_what_another_writer_does_during_training_is_kept(
    empty_bank, photos, data, monkeypatch, meanwhile, trainings
):
    empty_bank.learn(photos, task="t", method="ridge")
    unwanted, train, runs = photos / "red/000.png", folds.train, []

    def disturbed(*given, **options):
        runs.append(train(*given, **options))
        if len(runs) == 1 and meanwhile == "added":
            empty_bank.update("t", data / "plants")
        elif len(runs) == 1:
            empty_bank.update("t", forget=unwanted)

    monkeypatch.setattr(folds, "train", disturbed)
    assert (empty_bank.train("t").images, len(runs)) == (50 if trainings == 1 else 29, trainings)
    assert (digest_of(empty_bank, unwanted) in trained_on(empty_bank)) == (meanwhile == "added")
