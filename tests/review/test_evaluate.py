"""No training image, copy or large class makes a figure read better than the task is."""

import io
import shutil

import numpy as np
import pytest
import tiny
from datasets import Dataset
from PIL import Image

from diki import DikiError


def blots(count, seed=0):
    """Pictures whose labels cannot be told from them, so any accuracy above chance is memory."""
    colours = np.random.default_rng(seed).integers(256, size=(count, 6, 6, 3), dtype=np.uint8)
    return [(Image.fromarray(it).resize((96, 96)), "ab"[row % 2]) for row, it in enumerate(colours)]


def saved_again(image, number):
    image = [image, image.resize((48, 48)), image.transpose(Image.Transpose.TRANSPOSE)][number % 3]
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return encoded.getvalue()


TRAIN = blots(24)
COPIES = [(saved_again(image, row), name) for row, (image, name) in enumerate(TRAIN)]


@pytest.mark.parametrize("method", ["ridge", "diki-plus"])
@pytest.mark.parametrize("test", [TRAIN, COPIES], ids=["as they were", "saved again"])
def test_a_training_image_counts_by_its_left_out_answer(empty_bank, method, test):
    report = empty_bank.learn(TRAIN, task="t", method=method)
    found = empty_bank.predict([image for image, _ in TRAIN])
    assert [each.label for each in found] == [name for _, name in TRAIN]
    result = empty_bank.evaluate(test)
    assert (result.images, result.training_images) == (24, 24) and "left out" in result.warnings[0]
    assert result.accuracy == pytest.approx(report.accuracy, abs=0.05) and result.accuracy < 0.75


def test_one_without_a_left_out_answer_is_not_counted(empty_bank):
    empty_bank.learn(TRAIN, task="t", method="diki", epochs=1)
    result = empty_bank.evaluate(TRAIN[:3] + COPIES[3:8] + blots(4, seed=1))
    assert (result.images, result.training_images) == (4, 8) and "not counted" in result.warnings[0]
    with pytest.raises(DikiError, match=r"Every image of .* is a training image"):
        empty_bank.evaluate(TRAIN)


def test_copies_do_not_validate(empty_bank):
    report = empty_bank.learn(TRAIN, val=COPIES[:8] + blots(4, seed=1), task="t", method="ridge")
    assert report.held_out == 4 and report.warnings[0].startswith("8 validation images")


def test_the_frames_of_a_fixed_camera_and_a_flawed_copy_are_new_images(empty_bank):
    noise = np.random.default_rng(0).integers(-2, 3, size=(24, 96, 96, 3))
    frames = (np.asarray(TRAIN[0][0], int) + noise).clip(0, 255).astype(np.uint8)
    empty_bank.learn([(it, "a") for it in frames[:12]] + TRAIN[1:], task="t", method="ridge")
    flawed = np.array(TRAIN[1][0])
    flawed[40:42, 40:42] = 0
    assert empty_bank.evaluate([(it, "a") for it in (*frames[12:], flawed)]).training_images == 0


def test_a_stored_task_knows_copies_of_the_files_that_are_still_there(format_2, tmp_path):
    bank = format_2(tmp_path / "set")
    shutil.rmtree(tmp_path / "set/teal")
    mirrored = [(np.asarray(image)[:, ::-1], name) for image, name in tiny.pairs("cold", 8)]
    assert bank.evaluate(mirrored, task="cold").training_images == 16


@pytest.mark.slow
def test_an_exports_accuracy_leaves_training_images_out(empty_bank, tmp_path):
    empty_bank.learn(TRAIN, task="t", method="ridge")
    report = empty_bank.export("t", tmp_path / "t.onnx", check=TRAIN)
    assert (report.images, report.agreement, report.accuracy) == (24, 1, None)


def test_a_rare_class_that_is_never_found_is_named(empty_bank, cli, tmp_path):
    def with_cracked(pairs, count):
        return pairs + [(tiny.picture((130, 250, 40), 70 + n), "cracked") for n in range(count)]

    tiny.write_folders(tmp_path / "set/train", with_cracked(tiny.pairs("cold", 12)[:24], 5))
    hidden = [(image, "cracked") for image in tiny.images("cold", 1, seed=2)[:2]]
    tiny.write_folders(tmp_path / "set/val", tiny.pairs("cold", 14, seed=1)[:28] + hidden)
    for command in (("learn", "--method", "ridge", "--replace"), ("evaluate",)):
        arguments = (command[0], empty_bank.path, tmp_path / "set", *command[1:])
        text, report = cli(*arguments).out, cli(*arguments, "--json").json
        assert "Balanced accuracy: 66.7%. Worst class: 'cracked', found in 0 of 2 images." in text
        assert [report["accuracy"], report["balanced_accuracy"]] == pytest.approx([28 / 30, 2 / 3])
        assert report["recall"] == {"blue": 1, "cracked": 0, "teal": 1}
        assert report["worst"] == {"label": "cracked", "recall": 0, "found": 0, "images": 2}


def grouped(pairs):
    return [(image, name, f"patient {row // 5}") for row, (image, name) in enumerate(pairs)]


def dataset(triples, column):
    return Dataset.from_dict(
        dict(zip(("image", "label", column), map(list, zip(*triples, strict=True)), strict=True))
    )


@pytest.mark.parametrize("form", ["triples", "group_id", "Group", "patient"])
def test_a_group_is_honoured_in_every_form(empty_bank, form):
    triples = grouped(tiny.pairs("warm"))
    data = triples if form == "triples" else dataset(triples, form)
    column = form if form == "patient" else None
    assert empty_bank.learn(data, task="t", method="ridge", group_column=column).groups == 6


def test_a_column_of_groups_that_is_not_there_is_refused(bank, data):
    pairs = tiny.pairs("warm")
    for given in (pairs, data / "warm/train", dataset(grouped(pairs), "other")):
        for call in (
            lambda **options: bank.learn(task="t", **options),
            lambda **options: bank.update("warm", **options),
            bank.evaluate,
        ):
            with pytest.raises(DikiError, match="no groups in a column 'patient'"):
                call(data=given, group_column="patient")


def test_another_image_of_a_taught_group_is_not_counted(empty_bank):
    empty_bank.learn(grouped(tiny.pairs("warm"))[:25], task="t", method="ridge")
    result = empty_bank.evaluate(grouped(tiny.pairs("warm", seed=1)))
    assert (result.images, result.training_images) == (5, 25)


@pytest.mark.parametrize("options", [{"method": "diki", "epochs": 1}, {"multi_label": True}])
def test_a_near_copy_with_another_label_is_a_new_image_to_every_kind_of_task(empty_bank, options):
    has_tags = "multi_label" in options
    train = [(image, [name][: name == "b"] if has_tags else name) for image, name in TRAIN]
    empty_bank.learn(train, task="t", **options)
    result = empty_bank.evaluate([(image, "b") for image, name in COPIES if name == "a"], task="t")
    assert (result.images, result.training_images) == (12, 0)
