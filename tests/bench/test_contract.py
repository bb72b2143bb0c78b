"""What every method must do."""

import pytest
import tiny
import torch

from diki import Bank
from diki.backbone.hardware import Hardware
from diki.bench.methods.base import Candidates
from diki.bench.registry import METHODS, built_in, choose

pytestmark = pytest.mark.slow
WITH_VARIANTS = [
    label
    for name in METHODS
    for label in (name, *(f"{name}-{variant}" for variant in built_in(name).variants))
    if "paper-rate" not in label  # that rate is for real backbones
]


def stop_before_the_second_task(stage, done, total):
    if (stage, done) == ("Tasks", 1):
        raise KeyboardInterrupt


@pytest.mark.parametrize("label", WITH_VARIANTS)
def test_a_method_learns_and_a_stopped_run_ends_as_an_unbroken_one(
    new_bench, protocol, label, siglip, vit
):
    if label.startswith("cil-"):
        protocol.write_text('candidates = "seen"' + protocol.read_text())
    backbone, choice = vit if label.startswith("cil-") else siglip, choose(label)
    whole = new_bench("whole", backbone).run(choice)
    with pytest.raises(KeyboardInterrupt):
        new_bench("stopped", backbone, progress=stop_before_the_second_task).run(choice)
    stages = []
    resumed = new_bench("stopped", backbone, progress=lambda *at: stages.append(at)).run(choice)
    assert [done for stage, done, _ in stages if stage == "Tasks"] == [1]
    assert resumed["matrix"] == whole["matrix"]
    assert resumed["trainable_parameters"] == whole["trainable_parameters"]
    if label != "zero-shot":
        assert whole["trainable_parameters"] > 0
    if label not in ("zero-shot", "diki", "diki-vote"):  # on sets this small the gate stays shut
        assert whole["matrix"][0][0] >= 65  # zero-shot gets 40


@pytest.mark.device
@pytest.mark.parametrize("name", METHODS)
def test_a_method_learns_on_this_machines_device(new_bench, protocol, name, siglip, vit):
    if name.startswith("cil-"):
        protocol.write_text('candidates = "seen"' + protocol.read_text())
    bench = new_bench(
        backbone=vit if name.startswith("cil-") else siglip, hardware=Hardware.choose()
    )
    first = bench.run(choose(name))["matrix"][0][0]
    assert first >= (30 if name in ("zero-shot", "diki") else 55)  # zero-shot gets 40


@pytest.mark.parametrize("name", [name for name in METHODS if name != "upper-bound"])
def test_scores_belong_to_the_image_and_the_label_and_spare_the_backbone(new_bench, clip, name):
    bench = new_bench(backbone=clip)
    method = bench.method(choose(name), 0)
    weights = [tensor.clone() for tensor in bench.backbone.image.parameters()]
    for stage in range(2):
        task = bench.training_task(stage, method)
        method.learn(task)
        method.taught.append(task)
    test, labels = bench.tasks[0].test, ("blue", "navy", "teal", "red")
    with torch.no_grad():
        scores = method.scores(method.setup.images(test), Candidates(labels, "a photo of a {}."))
        some = method.setup.images(test.take([9, 2]))
        turned = method.scores(some, Candidates(labels[::-1], "a photo of a {}."))
    torch.testing.assert_close(turned.flip(1), scores[[9, 2]], atol=1e-3, rtol=1e-3)
    assert all(map(torch.equal, weights, bench.backbone.image.parameters()))


@pytest.mark.parametrize("name", ["diki-plus", "ridge"])
def test_our_methods_give_the_scores_of_a_bank(new_bench, siglip, data, tmp_path, name):
    bank = Bank.create(tmp_path / "bank", backbone=siglip, **tiny.FP32)
    bank.learn(data / "cold", method=name, epochs=2)
    bench, labels = new_bench(), ("blue", "teal", "zebra")
    method = bench.method(choose(name), 0)
    method.learn(task := bench.training_task(0, method))
    method.taught.append(task)
    images = method.setup.images(bench.tasks[0].test)
    scores = method.scores(images, Candidates(labels, "a photo of a {}."))
    expected = [found.score for found in bank.predict(data / "cold/test", labels=labels)]
    assert scores.amax(1).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["diki-plus", "ridge", "rail", "linear-probe", "upper-bound"])
def test_a_lookup_of_taught_labels_keeps_zero_shots_transfer(new_bench, name):
    bench = new_bench()
    assert bench.run(choose(name))["transfer"] == bench.run(choose("zero-shot"))["transfer"]
