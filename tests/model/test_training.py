"""The branch of `diki-plus`: when it is trained and kept, on what, and in which model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from huggingface_hub import constants
from PIL import Image, ImageDraw

from diki import Bank, DikiError
from diki.backbone import linear, model
from diki.backbone.encoder import Encoder
from diki.backbone.linear import add_low_rank
from diki.data.sources import read_labelled
from diki.model import folds
from diki.model.learn import learn_task
from diki.model.pictures import Pictures
from diki.model.training import Effort, Settings

STRIPES, WARM, IMAGES = tiny.stripes(seed=1), tiny.pairs("warm"), tiny.images("warm")


def members(bank, task="t"):
    return [member["kind"] for member in tiny.stored(bank, task)[0]["head"]["members"]]


def test_where_training_helps_it_is_kept_and_holds_on_new_images(empty_bank, as_shipped):
    report = empty_bank.learn(STRIPES, task="t")
    frozen = empty_bank.learn(STRIPES, task="frozen", method="ridge")
    assert (report.training.outcome, members(empty_bank)) == ("helped", ["ridge", "tuned"])
    assert report.frozen_accuracy == report.training.frozen_accuracy == frozen.accuracy
    assert report.accuracy == report.training.trained_accuracy > frozen.accuracy + 0.1
    assert (report.held_out, report.without_branch) == (60, 0)
    ours, theirs = (empty_bank.evaluate(tiny.stripes(80, 9), task=t) for t in ("t", "frozen"))
    assert ours.accuracy > theirs.accuracy + 0.1
    assert report.accuracy_interval[0] < ours.accuracy


def test_a_frozen_head_that_is_right_costs_no_training(empty_bank, as_shipped, cli, data):
    stages = set()
    report = empty_bank.learn(WARM, task="t", progress=lambda stage, *_: stages.add(stage))
    assert stages == {"Reading", "Encoding"} and members(empty_bank) == ["ridge"]
    assert (report.training.outcome, report.training.trained_accuracy) == ("not needed", None)
    assert "Nothing was trained: the frozen head already gets 100.0%" in (
        cli("learn", empty_bank.path, data / "cold").out
    )


def test_a_rare_class_that_is_missed_is_reason_to_train(empty_bank, as_shipped, monkeypatch):
    monkeypatch.setattr(folds, "_MOST_EPOCHS", 1)
    odd = [(tiny.picture(rgb, 900), "odd") for rgb in [*tiny.DOMAINS["warm"].values()][:2]]
    pairs = tiny.pairs("warm", 120) + odd
    report = empty_bank.learn(pairs, task="t")
    assert report.frozen_accuracy > 0.97 and report.training.trained_accuracy is not None


def test_where_training_does_not_help_the_task_is_the_frozen_head(
    cli, empty_bank, data, as_shipped
):
    options = ("--task", "t", "--epochs", 1, "--precision", "fp32")
    said = cli("learn", empty_bank.path, data / "warm", *options).out
    assert "Training did not help: 100.0% of left-out examples, against 100.0%" in said
    empty_bank.learn(data / "warm", task="frozen", method="ridge")
    ours, theirs = (empty_bank.predict_proba(IMAGES, task=task) for task in ("t", "frozen"))
    assert np.array_equal(ours, theirs) and members(empty_bank) == ["ridge"]


def test_a_validation_set_changes_nothing_but_the_reported_figures(empty_bank):
    plain = empty_bank.learn(STRIPES, task="a")
    with_val = empty_bank.learn(STRIPES, task="b", val=(val := tiny.stripes(20, 9)))
    files = [(empty_bank.path / f"tasks/{task}.safetensors").read_bytes() for task in "ab"]
    assert files[0] == files[1] and plain.training == with_val.training
    empty_bank.learn(STRIPES, task="frozen", method="ridge")
    assert with_val.accuracy == pytest.approx(empty_bank.evaluate(val, task="b").accuracy)
    assert with_val.frozen_accuracy == pytest.approx(
        empty_bank.evaluate(val, task="frozen").accuracy
    )


def test_each_group_is_kept_whole_from_exactly_one_fold(backbone):
    triples = [(image, label, f"part {n // 5}") for n, (image, label) in enumerate(STRIPES)]
    data, settings = read_labelled(triples), Settings.of("diki-plus", epochs=3)
    examples = learn_task(Pictures(Encoder(backbone)), data, None, settings).examples
    seen = dict(zip(examples.tuning.digests.tolist(), examples.tuning.seen, strict=True))
    for group in examples.groups.unique():
        own = torch.stack(
            [seen[each] for each in examples.digests[examples.groups == group].tolist()]
        )
        assert len(own) == 5 and own.any(0).sum() == 2
    assert examples.tuning.seen.sum(0).tolist() == [40] * 3


def test_a_fold_learns_nothing_from_the_labels_that_it_leaves_out(backbone, monkeypatch):
    pictures, settings = Pictures(Encoder(backbone)), Settings.of("ridge")
    examples = learn_task(pictures, read_labelled(STRIPES), None, settings).examples
    dealt = folds.deal_folds(examples)
    monkeypatch.setattr(folds, "deal_folds", lambda _: dealt)
    monkeypatch.setattr(folds, "safe_changes", lambda *_: ("crop",))
    swapped = replace(examples, targets=examples.targets.where(dealt != 0, 1 - examples.targets))
    one, other = (
        folds.tune(pictures, it, Effort(2)).branch.layers[0].b for it in (examples, swapped)
    )
    assert (one - other)[0].abs().max() < 1e-3 and (one - other)[1].abs().max() > 1e-2


def test_packed_weights_train_and_explain_as_plain_ones_do(siglip, tmp_path, monkeypatch):
    found = []
    for is_packed in (False, True):
        monkeypatch.setattr(linear, "HAS_AVX512", is_packed)
        bank = Bank.create(tmp_path / str(is_packed), backbone=siglip, **tiny.FP32)
        bank.learn(WARM, task="t")
        found.append((bank.predict_proba(IMAGES), bank.explain(IMAGES[0])[0].bank_map))
    for plain, packed in zip(*found, strict=True):
        assert packed == pytest.approx(plain, abs=0.01)


def test_the_gradient_of_an_adapter_is_that_of_its_formula():
    shapes = [(4, 5, 6), (4, 5, 3), (2, 2, 3), (2, 2, 6)]
    y, x, a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    expected = y + torch.cat([x[:2] @ a[0].T @ b[0], x[2:] @ a[1].T @ b[1]])
    assert torch.allclose(add_low_rank(y, x, a, b), expected)
    assert torch.allclose(add_low_rank(*(it.detach().clone() for it in (y, x, a, b))), expected)
    assert torch.autograd.gradcheck(add_low_rank, (y, x, a, b))


def ramps(turns):
    """Pictures that grow lighter toward one side. Each class has so many quarter turns."""
    draw, ramp = np.random.default_rng(0), np.linspace(-60, 60, 32)[None, :, None]
    found = []
    for turn in turns * 15:
        pixels = 120 + draw.normal(0, 10, 3) + draw.normal(0, 10, (32, 32, 3)) + ramp
        found.append((np.rot90(pixels, turn).clip(0, 255).astype(np.uint8), f"turned {turn}"))
    return found


@pytest.mark.parametrize(
    ("pairs", "safe", "unsafe"),
    [
        (ramps([0, 2]), {"flip"}, {"mirror", "quarter turn"}),
        (ramps([1, 3]), {"mirror"}, {"flip", "quarter turn"}),
        (ramps([0, 1]), set(), {"quarter turn"}),
        (STRIPES, set(), {"quarter turn"}),
        (
            [(tiny.picture((g,) * 3, n), str(g)) for g in (90, 200) for n in range(15)],
            {"turn"},
            set(),
        ),
    ],
)
def test_only_changes_that_keep_the_labels_are_made(empty_bank, pairs, safe, unsafe):
    made = set(empty_bank.learn(pairs, task="t", epochs=1).training.augmentations)
    assert safe <= made and not unsafe & made


def arrows(count, seed):
    draw, found = np.random.default_rng(seed), []
    for sign in (-1, 1) * count:
        image = Image.new("RGB", (96, 96), tuple(draw.integers(120, 255, 3)))
        (x, y), half, ink = draw.integers(32, 64, 2), draw.integers(15, 30), draw.integers(0, 99, 3)
        pen, tip, neck = ImageDraw.Draw(image), x + sign * half, x + sign * (half - 12)
        pen.line([x - sign * half, y, neck, y], tuple(ink), 5)
        pen.polygon([(tip, y), (neck, y - 9), (neck, y + 9)], tuple(ink))
        found.append((image, "right" if sign > 0 else "left"))
    return found


def digits(split):
    files = sorted((tiny.SHARED / "mini/mnist" / split).glob("[69]/*"))
    return [(file, file.parent.name) for file in files]


@pytest.mark.real
@pytest.mark.parametrize("kind", ["arrows", pytest.param("6 and 9", marks=tiny.needs_shared)])
def test_the_real_branch_tells_apart_what_a_mirror_or_a_turn_would_confuse(tmp_path, kind):
    train, test = (
        (arrows(16, 0), arrows(12, 1)) if kind == "arrows" else map(digits, ("train", "test"))
    )
    bank = Bank.create(tmp_path, backbone="facebook/dinov2-small")
    made = set(bank.learn(train, task="t", epochs=3).training.augmentations)
    assert not made & {"mirror" if kind == "arrows" else "flip", "quarter turn"}
    tiny.rewrite(bank, "t", lambda header, _: header["head"].update(weights=[0.0, 1.0]))
    assert bank.evaluate(test).accuracy >= 0.9


def test_the_effort_grows_with_the_data_unless_it_is_given(empty_bank, as_shipped, monkeypatch):
    def steps(count, **options):
        totals = []
        monkeypatch.setattr(folds, "train", lambda _, __, steps, *___, **____: totals.append(steps))
        empty_bank.learn(tiny.stripes(count), task="t", replace=True, **options)
        return len(totals[0])

    assert steps(6) == 30 * 8 // 8 < steps(30) < steps(120) < 4 * steps(30)
    assert steps(30, epochs=3) == 3 * 40 // 8 == 2 * steps(30, epochs=3, images_per_step=16) - 1


@pytest.mark.parametrize(("size", "used"), [(None, 32), (17, 16), (48, 48)])
def test_the_size_is_rounded_to_whole_patches(empty_bank, size, used):
    empty_bank.learn(WARM, task="t", size=size)
    assert tiny.stored(empty_bank, "t")[0]["head"]["members"][1]["tuning"]["branch"]["size"] == used
    assert empty_bank.evaluate(tiny.pairs("warm", 4, 1)).accuracy == 1


@pytest.mark.parametrize("options", [{"size": 5000}, {"size": 0}, {"size": 64, "method": "ridge"}])
def test_a_size_that_cannot_be_used_is_refused(empty_bank, options):
    with pytest.raises(DikiError, match="size"):
        empty_bank.learn(WARM, task="t", **options)


def test_tags_gain_from_training_too(empty_bank, as_shipped):
    def tagged(pairs):
        return [(image, ["across"] if name == "across" else []) for image, name in pairs]

    report = empty_bank.learn(tagged(STRIPES), task="t", multi_label=True)
    assert (report.method, report.training.outcome) == ("diki-plus", "helped")
    empty_bank.learn(tagged(STRIPES), task="frozen", multi_label=True, method="ridge")
    test = tagged(tiny.stripes(80, 9))
    ours, theirs = (empty_bank.evaluate(test, task=task).tags for task in ("t", "frozen"))
    assert ours.mean_average_precision > theirs.mean_average_precision + 0.05


def test_audit_goes_by_the_whole_task(empty_bank, as_shipped):
    """The labels are right, and so every suspect is a false alarm."""
    empty_bank.learn(STRIPES, task="t")
    empty_bank.learn(STRIPES, task="frozen", method="ridge")
    assert len(empty_bank.audit("t")) < len(empty_bank.audit("frozen")) - 4


@pytest.mark.parametrize("has_lead", [False, True])
def test_each_stage_counts_up_to_its_end_once(empty_bank, data, as_shipped, has_lead):
    """Changes are tried in several turns through the pictures, or in one if no ridge has a lead."""
    calls, train = [], data / "warm" if has_lead else STRIPES
    empty_bank.learn(train, task="t", epochs=1, progress=lambda *call: calls.append(call))
    for stage in ("Trying changes", "Training"):
        done, totals = zip(*(call[1:] for call in calls if call[0] == stage), strict=True)
        assert (list(done), set(totals)) == (sorted(done), {done[-1]})


def test_ctrl_c_in_training_leaves_the_bank_as_it_was(bank, data):
    def interrupt(stage, done, total):
        if stage == "Training" and done == 2 < total:
            raise KeyboardInterrupt

    def files():
        return {it: it.read_bytes() for it in bank.path.rglob("*") if it.is_file()}

    before = files()
    with pytest.raises(KeyboardInterrupt):
        bank.learn(data / "warm", replace=True, keep_pictures=True, progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        bank.train("cold", progress=interrupt)
    assert files() == before


@pytest.fixture
def hub(tmp_path, monkeypatch, siglip, dinov2):
    """An offline hub's cache, with a backbone that counts as large, and the small model."""
    for name, folder in {"maker--large": siglip, "facebook--dinov2-small": dinov2}.items():
        root = tmp_path / "hub" / f"models--{name}"
        shutil.copytree(folder, root / "snapshots" / ("a" * 40))
        (root / "refs").mkdir()
        (root / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(model, "_SMALL_WIDTH", 8)
    return tmp_path / "hub/models--facebook--dinov2-small"


def test_the_small_model_is_recorded_and_checked_as_the_backbone_is(hub, tmp_path, dinov2):
    bank = Bank.create(tmp_path / "bank", backbone="maker/large", **tiny.FP32)
    bank.learn(WARM, task="t", size=24)
    expected, manifest = bank.predict_proba(IMAGES), bank.path / "bank.json"
    saved = json.loads(manifest.read_text())
    assert saved["small_model"]["revision"] == "a" * 40

    tiny.save_dinov2(hub / "snapshots" / ("a" * 40), seed=1)
    with pytest.raises(DikiError, match=r"weights of facebook/dinov2-small have changed"):
        Bank.open(bank.path).predict(IMAGES)
    shutil.rmtree(hub)
    with pytest.raises(DikiError, match=r"dinov2-small is not cached.*small_model"):
        Bank.open(bank.path).predict(IMAGES)

    saved["small_model"]["id"] = str(dinov2)
    manifest.write_text(json.dumps(saved))
    moved = Bank.open(bank.path, **tiny.FP32)
    assert np.array_equal(moved.predict_proba(IMAGES), expected)
    moved.learn(WARM, task="later")
    assert str(dinov2).encode() not in (bank.path / "tasks/later.safetensors").read_bytes()


def test_without_the_small_model_training_is_refused_and_a_local_bank_needs_none(
    hub, tmp_path, empty_bank
):
    shutil.rmtree(hub)
    bank = Bank.create(tmp_path / "other", backbone="maker/large", **tiny.FP32)
    with pytest.raises(DikiError, match=r"second, small model.*--method ridge"):
        bank.learn(WARM, task="t")
    assert bank.tasks() == []
    empty_bank.learn(WARM, task="t")
    assert members(empty_bank) == ["ridge", "tuned"]


@pytest.mark.slow
@pytest.mark.parametrize(("int8", "within"), [(False, 1e-4), (True, 0.05)])
def test_a_branch_in_the_small_model_is_exported_and_explained(hub, tmp_path, int8, within):
    bank = Bank.create(tmp_path / "bank", backbone="maker/large", **tiny.FP32)
    bank.learn(WARM, task="t", size=24)
    bank.export("t", tmp_path / "t.onnx", int8=int8)
    session = onnxruntime.InferenceSession(tmp_path / "t.onnx")
    found = [session.run(None, {"image": np.asarray(image)})[0] for image in IMAGES]
    assert np.array(found) == pytest.approx(bank.predict_proba(IMAGES), abs=within)
    assert bank.explain(IMAGES[0])[0].bank_map.shape == (4, 4)
