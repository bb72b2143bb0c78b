"""What users do, on this machine's accelerator, gives the CPU's answers. `make gpu` runs it."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from serving import png, served

from diki import Bank

pytestmark = pytest.mark.device
IMAGES = tiny.images("warm")


def test_an_accelerator_that_is_there_is_used(bank):
    present = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if present.type == "mps" and Bank.open(bank.path).device == "cpu":
        pytest.skip("a virtual Mac shows an MPS device that does not work")
    assert torch.device(Bank.open(bank.path).device).type == present.type


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("method", ["diki-plus", "ridge", "diki"])
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_task_answers_alike_on_the_device_and_the_cpu(
    request, tmp_path, family, method, precision
):
    bank = Bank.create(tmp_path, backbone=request.getfixturevalue(family), precision=precision)
    report = bank.learn(tiny.pairs("warm"), task="t", method=method, epochs=2, learning_rate=0.01)
    assert report.device == bank.device
    on_cpu = Bank.open(tmp_path, **tiny.FP32)
    assert bank.predict_proba(IMAGES) == pytest.approx(on_cpu.predict_proba(IMAGES), abs=0.1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_on_the_device_beats_the_frozen_head(siglip, tmp_path, precision, as_shipped):
    bank = Bank.create(tmp_path, backbone=siglip, precision=precision)
    report = bank.learn(tiny.stripes(seed=1), task="t", keep_pictures=True)
    assert (report.device, report.training.outcome) == (bank.device, "helped")
    assert report.accuracy > report.frozen_accuracy + 0.05
    assert bank.train("t", epochs=1, size=24).training.trained_accuracy is not None


def zero_shot_scores(bank):
    """Of untaught labels, a column for each in the alphabet's order."""
    images = [image for domain in tiny.DOMAINS for image in tiny.images(domain, 2)]
    found = bank.predict(images, labels=["zebra", "piano", "dog", "sky"], top=None)
    assert {each.task for each in found} == {None}
    by_label = (sorted(each.top, key=lambda entry: entry.label) for each in found)
    return np.array([[entry.score for entry in top] for top in by_label])


@pytest.mark.parametrize(("precision", "within"), [("fp32", 0.01), ("bf16", 0.05), ("fp16", 0.01)])
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_zero_shot_answers_alike_on_the_device_and_the_cpu(
    request, tmp_path, family, precision, within
):
    bank = Bank.create(tmp_path, backbone=request.getfixturevalue(family), precision=precision)
    bank.learn(tiny.pairs("warm"), task="t", method="ridge")
    expected = zero_shot_scores(Bank.open(tmp_path, **tiny.FP32))
    assert np.ptp(expected, axis=0).max() > 2 * within  # so no fixed score could pass
    assert zero_shot_scores(bank) == pytest.approx(expected, abs=within)


def test_a_task_is_updated_and_reviewed(bank, data):
    bank = Bank.open(bank.path)
    assert bank.update("warm", data / "plants", rename={"red": "ruby"}).changes.added == 20
    assert bank.evaluate(data / "plants", task="warm").accuracy == 1
    assert len(bank.suggest("warm", IMAGES, top=3)) == len(bank.audit("warm", top=3)) == 3
    assert bank.explain(IMAGES[0], task="warm")[0].prediction.label == "ruby"
    assert bank.embed(IMAGES).shape == (12, 32)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_defect_is_found_alike_on_the_device_and_the_cpu(siglip, tmp_path, precision):
    bank = Bank.create(tmp_path, backbone=siglip, precision=precision)
    bank.learn(tiny.parts(), task="part", good="good", method="ridge")
    frame, on_cpu = tiny.part(1, "rust"), Bank.open(tmp_path, **tiny.FP32)
    (ours,), (theirs,) = bank.predict(frame), on_cpu.predict(frame)
    assert (ours.label, ours.region) == ("rust", theirs.region)
    assert ours.novelty == pytest.approx(theirs.novelty, rel=0.1)


@pytest.mark.parametrize("route", ["/predict", "/explain"])
def test_the_server_answers(bank, route):
    with served(Bank.open(bank.path)) as client:
        rows = client.post(route, files=[("images", png(image)) for image in IMAGES]).json()
    assert [row["label"] for row in rows] == [each.label for each in bank.predict(IMAGES)]


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_two_processes_learn_on_one_card_or_two(siglip, data, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "-m", "diki", "learn"]
    command += [tmp_path / "two", data / "warm", "--backbone", siglip, "--precision", "fp16"]
    subprocess.run(command, check=True, timeout=200)
    assert Bank.open(tmp_path / "two").evaluate(data / "warm").accuracy == 1
