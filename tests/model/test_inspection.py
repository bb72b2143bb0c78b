"""A task with a good class: it finds small defects, says where, and promises a miss rate."""

import csv
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from tiny import FP32, SHARED, needs_shared, part, parts

from diki import Bank, DikiError
from diki.model import frames, patches
from diki.model.inspection import Inspection, alarm_level, in_pixels, region_of

GOOD = [part(seed) for seed in range(200, 260)]


def defective(kind, count=10):
    return [part(300 + n, kind, at=(15 + 8 * n, 15 + 2 * n)) for n in range(count)]


def novelties(bank, images, task="part"):
    return [each.novelty for each in bank.predict(images, task=task)]


def kept(bank, name, task="part"):
    return tiny.stored(bank, task)[1][f"examples.frames.{name}.digests"].tolist()


@pytest.fixture
def line(empty_bank):
    """A bank that has seen good parts alone."""
    empty_bank.learn(parts(kinds=()), task="part")
    return empty_bank


def test_a_lone_class_flags_small_defects_and_few_good_frames(line):
    bad, good = line.predict(defective("dent") + defective("paint")), line.predict(GOOD)
    assert {(each.label, each.familiar) for each in bad} == {(None, False)}
    assert sum(each.label == "good" for each in good) >= 50
    assert all(each.familiar == (each.novelty <= 1) == (each.score >= 0.5) for each in good)


@pytest.mark.parametrize("at", [(14, 14), (84, 34)])
@pytest.mark.parametrize("scale", [1, 5])
def test_the_region_holds_the_defect_in_the_images_own_pixels(line, at, scale):
    (found,) = line.predict(part(1, "paint", at=at).resize((120 * scale, 60 * scale)))
    left, top, right, bottom = (each / scale for each in found.region)
    assert left <= at[0] + 5 <= right and top <= at[1] + 5 <= bottom
    assert (right - left) * (bottom - top) <= 120 * 60 / 4


def test_the_region_is_of_the_upright_image(line, tmp_path):
    frame, exif = part(1, "paint"), Image.Exif()
    exif[0x0112] = 6
    frame.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    plain, turned = line.predict([frame, tmp_path / "turned.png"])
    assert plain.region == turned.region


def test_a_region_is_the_peaks_own_patch_of_high_ground():
    found = torch.zeros(20, 40)
    found[4:6, 10:14], found[15, 30] = 9, 8
    assert in_pixels(region_of(found), torch.tensor([400, 200] * 2)).tolist() == [90, 30, 150, 70]
    left, top, right, bottom = region_of(torch.ones(32, 32).cumsum(0).clamp(max=16))
    assert (right - left) * (bottom - top) <= 1 / 4


def test_frames_keep_their_shape_and_size_raises_the_resolution(line):
    line.learn(parts(kinds=()), task="fine", size=128, method="ridge")
    usual, fine = (line.explain(GOOD[0], task=task)[0] for task in ("part", "fine"))
    assert (usual.bank_map.shape, fine.bank_map.shape) == ((6, 11), (11, 23))
    assert fine.picture.size == fine.marked.size == (23 * 8, 11 * 8)


def test_another_tasks_answers_do_not_change_beside_one_that_reads_frames(bank, tmp_path):
    tiny.images("cold")[0].resize((900, 900)).save(photo := tmp_path / "large.jpg")
    (before,) = bank.predict(photo)
    bank.learn(parts(kinds=()), task="part", size=256)
    assert bank.predict(photo) == [before] and before.region is None


def test_defects_that_are_added_are_named_and_an_untaught_kind_is_still_flagged(line):
    report = line.update("part", parts(good=0))
    assert (report.good, report.auroc, report.caught) == ("good", 1, {"dent": 1, "rust": 1})
    for kind in ("dent", "rust"):
        assert sum(each.label == kind for each in line.predict(defective(kind))) >= 9
    assert not any(each.label == "good" for each in line.predict(defective("paint")))
    assert all((it.label == "good") == (it.novelty <= 1) for it in line.predict(GOOD))


def test_teaching_in_steps_gives_the_task_that_teaching_at_once_gives(line):
    line.update("part", parts(good=0))
    line.learn(parts()[::-1], task="once", good="Good", method="ridge")
    images = GOOD[:5] + defective("dent", 5)
    assert novelties(line, images) == pytest.approx(novelties(line, images, "once"), abs=1e-3)


@pytest.mark.parametrize("hint", [{}, {"labels": ["good", "zebra"]}, {"labels": ["good", "dent"]}])
def test_a_flagged_frame_is_not_called_good_however_the_bank_is_asked(line, hint):
    line.learn([(image, "good") for image in GOOD[:12]], task="twin")
    line.update("part", parts(good=0))
    assert not any(each.label == "good" for each in line.predict(defective("paint"), **hint))


def test_a_forgotten_frame_leaves_no_patch_behind(line):
    line.update("part", [(part(50, "paint"), "good"), *parts(good=0), (part(51, "dent"), "dent")])
    hidden = novelties(line, [part(52, "paint")])[0]
    line.update("part", forget=[part(50, "paint"), part(51, "dent")])
    line.learn(parts(), task="never", good="good", method="ridge")
    ours, theirs = (tiny.stored(line, task)[1] for task in ("part", "never"))
    for name in (name for name in ours if "whole" in name or "memory" in name or "digests" in name):
        np.testing.assert_array_equal(ours[name], theirs[name], name)
    assert novelties(line, [part(52, "paint")])[0] > 2 * hidden


def test_a_defect_among_the_good_frames_is_named_and_can_be_relabelled(empty_bank, tmp_path):
    folder = tiny.write_folders(tmp_path / "part", [(part(50, "paint"), "good"), *parts(kinds=())])
    assert "good/000.png" in " ".join(empty_bank.learn(folder).warnings).replace("\\", "/")
    assert not any(each.familiar for each in empty_bank.predict(defective("dent")))
    empty_bank.update("part", [(folder / "good/000.png", "paint")])
    assert (len(kept(empty_bank, "whole")), len(kept(empty_bank, "suspects"))) == (20, 1)


def test_the_patches_that_are_kept_are_bounded(empty_bank, monkeypatch, tmp_path):
    monkeypatch.setattr(frames, "MOST_GOOD", 12)
    monkeypatch.setattr(frames, "MOST_DEFECTIVE", 8)
    empty_bank.learn(tiny.write_folders(tmp_path / "part", parts()), good="good", method="ridge")
    whole = kept(empty_bank, "whole")
    assert (len(whole), len(kept(empty_bank, "suspects"))) == (12, 8)
    memory = tiny.stored(empty_bank, "part")[1]["inspection.patches.memory.patches"]
    assert len(memory) == 8 * 66
    empty_bank.update("part", forget=[f"{each:016x}" for each in whole[:4]])
    assert len(kept(empty_bank, "whole")) == 12  # others took their places, from their files


def test_a_file_that_now_holds_another_picture_costs_no_kept_frame(
    empty_bank, monkeypatch, tmp_path
):
    folder = tiny.write_folders(tmp_path / "part", parts(kinds=()))
    empty_bank.learn(folder, good=False)
    files = sorted(folder.glob("*/*"))
    for file in files[10:]:
        file.unlink()
    monkeypatch.setattr(frames, "MOST_GOOD", 10)
    empty_bank.update("part", good="good")
    before = kept(empty_bank, "whole")
    for file in files:
        GOOD[0].save(file)
    empty_bank.update("part", rename={"good": "fine"})
    assert kept(empty_bank, "whole") == before and len(before) == 10


@pytest.mark.parametrize("good", [1, 2])
def test_very_few_frames_make_a_task_that_can_grow(empty_bank, good):
    report = empty_bank.learn(parts(good, 1), task="part", good="good")
    assert (report.good is None) == (good == 1) == ("not looked for" in report.warnings[0])
    assert np.isfinite(novelties(empty_bank, GOOD[:2])).all()
    empty_bank.update("part", [(image, "good") for image in GOOD[:16]])
    assert not any(each.label == "good" for each in empty_bank.predict(defective("paint")))


def test_the_good_class_follows_a_rename_and_can_be_changed(cli, empty_bank, tmp_path):
    empty_bank.learn(folder := tiny.write_folders(tmp_path / "part", parts()), method="ridge")
    assert empty_bank.predict(GOOD[0])[0].region is None
    assert "against 'good'" in cli("update", empty_bank.path, "part", "--good", "good").out
    assert empty_bank.update("part", rename={"good": "a fine one"}).good == "a fine one"
    assert empty_bank.predict(GOOD[0])[0].region
    assert "defects" not in cli("update", empty_bank.path, "part", "--no-good").out
    empty_bank.learn(folder, task="plain", method="ridge")
    plain = novelties(empty_bank, GOOD[:3], "plain")
    assert novelties(empty_bank, GOOD[:3]) == pytest.approx(plain, abs=0.1)

    shutil.rmtree(folder / "dent")
    with pytest.raises(DikiError, match="pictures of the good class"):
        empty_bank.update("part", good="dent")
    assert "6 examples" in " ".join(empty_bank.update("part", good="rust").warnings)
    assert "no longer looks" in empty_bank.update("part", drop="rust").warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"good": "fine"}, "no class 'fine'.*'dent', 'good', 'rust'"),
        ({"good": ""}, "no class ''"),
        ({"good": True}, "name of the good class"),
        ({"good": "good", "method": "diki"}, "takes no --good"),
        ({"good": "good", "multi_label": True}, "no good class"),
        ({"size": 64, "method": "ridge"}, "only with a good class"),
    ],
)
def test_a_wrong_call_writes_nothing(empty_bank, options, message):
    with pytest.raises(DikiError, match=message):
        empty_bank.learn(parts(), task="part", **options)
    assert not empty_bank.tasks()


def test_a_trained_task_inspects_too_and_is_judged_on_validation_frames(empty_bank):
    val = [(image, "dent") for image in defective("dent")] + [(it, "good") for it in GOOD[:10]]
    report = empty_bank.learn(parts(), task="part", good="good", val=val)
    assert report.training.outcome == "helped" and report.held_out == 20
    assert report.accuracy == pytest.approx(empty_bank.evaluate(val).accuracy)


def test_the_threshold_flags_about_one_in_twenty_whatever_the_number_of_frames():
    draw = np.random.default_rng(0)
    world = torch.tensor(draw.gamma(3, size=20_000))
    for count in (8, 16, 64):
        levels = [alarm_level(torch.tensor(draw.gamma(3, size=count))) for _ in range(200)]
        assert 0.035 < np.mean([(world > level).double().mean() for level in levels]) < 0.08


def test_one_stray_frame_does_not_set_the_threshold():
    values = torch.linspace(1, 2, 16)
    assert alarm_level(values.index_fill(0, torch.tensor(15), 50)) < 3


def test_products_in_bytes_find_the_same_neighbours(monkeypatch):
    x = torch.randint(-127, 128, (300, 32), generator=torch.Generator().manual_seed(0))
    memory, found = patches.Memory(x[100:].to(torch.int8)), []
    for in_bytes in (False, True):
        monkeypatch.setattr(patches, "_HAS_BYTE_PRODUCTS", in_bytes)
        found.append(memory.residuals(x[:100].float()))
    torch.testing.assert_close(*found)
    assert (found[0].norm(dim=1) < torch.cdist(x[:100].float(), x[100:].float()).amin(1)).all()


@pytest.mark.parametrize(("count", "level"), [(22, 0.1), (60, 0.1), (200, 0.02)])
def test_a_miss_rate_keeps_its_promise_nine_times_in_ten(count, level):
    """Novelties are uniform, so a threshold is itself the share of defects that passes."""
    draw, blank = np.random.default_rng(0), Inspection(*[None] * 8)
    drawn = (torch.tensor(np.sort(draw.random(count))) for _ in range(1000))
    passed = np.array([replace(blank, defects=each).threshold(level) for each in drawn])
    assert 0.03 < np.mean(passed > level) < 0.125


def test_a_miss_rate_needs_enough_defects_and_says_how_many(cli, line, tmp_path):
    GOOD[0].save(file := tmp_path / "good.png")
    line.update("part", parts(good=0))
    run = cli("predict", line.path, file, "--max-miss", 0.1, "--format", "csv")
    (row,) = csv.DictReader(run.out.splitlines())
    assert (row["label"], row["accepted"]) == ("good", "false") and "take 10 more" in run.err
    assert len(row["region"].split()) == 4
    assert "No task can" in line.predict(file, max_miss=0.001)[0].warning

    line.update("part", [(it, "dent", f"lot {n}") for n, it in enumerate(defective("dent", 11))])
    good, bad = (line.predict(its, max_miss=0.1) for its in (GOOD, defective("paint")))
    assert [each.accepted for each in good] == [each.label == "good" for each in good]
    assert not any(each.accepted for each in bad)


def test_defects_of_one_part_count_once_toward_a_miss_rate(line):
    line.update("part", [(image, kind, kind) for image, kind in parts(good=0, each=12)])
    assert "take 20 more" in line.predict(GOOD[0], max_miss=0.1)[0].warning


def test_a_defect_that_looks_good_lowers_what_is_accepted(line):
    unseen = [(part(400 + n), "dent") for n in range(4)]
    line.update("part", [*parts(good=0, each=9), *unseen])
    found = line.predict(GOOD, max_miss=0.1)
    assert sum(each.accepted for each in found) < 0.6 * sum(it.label == "good" for it in found)


def test_promises_that_nothing_backs_are_refused(line, bank):
    assert not any(each.accepted for each in line.predict(GOOD[:5], min_accuracy=0.6))
    with pytest.raises(DikiError, match="--good CLASS"):
        bank.predict(GOOD[0], max_miss=0.1)
    with pytest.raises(DikiError, match="between 0 and 1"):
        line.predict(GOOD[0], max_miss=5)


@pytest.mark.parametrize("taught", [(), ("dent",)])
def test_evaluate_counts_each_kind_whether_or_not_it_was_taught(cli, empty_bank, tmp_path, taught):
    empty_bank.learn(parts(kinds=taught), task="part", good="good", method="ridge")
    flagged = sum(each.label != "good" for each in empty_bank.predict(GOOD[:20]))
    test = [(it, "good") for it in GOOD[:20]] + [(it, "dent") for it in defective("dent", 4)]
    test += [(it, "<paint>") for it in defective("paint", 3)]
    folder, page = tiny.write_folders(tmp_path / "test", test), tmp_path / "page.html"
    found = cli("evaluate", empty_bank.path, folder, "--json", "--precision", "fp32").json
    assert (found["auroc"], found["false_alarms"]) == (1, flagged / 20)
    assert found["caught"] == {"<paint>": 1, "dent": 1}
    assert "AUROC 100.0%" in cli("evaluate", empty_bank.path, folder, "--report", page).out
    assert "<th>&lt;paint&gt;</th>" in page.read_text()


def test_evaluate_judges_a_taught_frame_without_itself(line):
    result = line.evaluate([*parts(kinds=()), *((it, "dent") for it in defective("dent"))])
    assert (result.images, result.training_images) == (30, 20) and result.false_alarms <= 0.15
    assert np.median(novelties(line, [image for image, _ in parts(kinds=())])) < -0.3


@pytest.fixture(scope="module")
def real_bank(tmp_path_factory):
    return Bank.create(tmp_path_factory.mktemp("frames") / "bank", **FP32)


@pytest.mark.real
@needs_shared
def test_a_hole_in_a_real_tire_is_found_and_placed(real_bank):
    tire = SHARED / "frames/tire"
    real_bank.learn(tire / "train")
    files = sorted(tire.glob("bad/hole/*"))
    for file, found in zip(files, real_bank.predict(files, task="tire"), strict=True):
        left, top, right, bottom = found.region
        mask = np.array(Image.open(tire / "masks/bad/hole" / f"{file.stem}.png"))
        assert not found.familiar and mask[top:bottom, left:right].any()


@pytest.mark.real
@needs_shared
def test_screws_at_one_angle_are_not_taken_for_copies(real_bank):
    """These 24 have so many twins in pose that, grouped as copies, they caught 2 defects of 25."""
    files = sorted(SHARED.glob("frames/screw/train/good/*"))
    files += sorted(SHARED.glob("frames/screw/test/good/*"))
    drawn = [(file, "good") for file in random.Random(1).sample(files, 24)]
    real_bank.learn(drawn, task="screw", good=False)
    assert len(set(tiny.stored(real_bank, "screw")[1]["examples.groups"])) >= 20
