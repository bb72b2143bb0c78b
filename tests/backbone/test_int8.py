"""`--precision int8`."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from serving import png, served
from sklearn.datasets import load_sample_images

from diki import Bank, DikiError
from diki.backbone import int8
from diki.backbone.encoder import frozen_pass
from diki.backbone.hardware import Hardware
from diki.backbone.int8 import Rotation
from diki.backbone.linear import Linear
from diki.backbone.model import Backbone
from diki.data.images import decode

pytestmark = tiny.needs_int8
IMAGES = tiny.images("warm")


def cosines(exact, images):
    """By part."""
    quick = Backbone(exact.checkpoint, Hardware.choose(precision="int8"))
    pixels = torch.from_numpy(np.stack([decode(x, exact.preprocessing).pixels for x in images]))
    ours, theirs = (frozen_pass(each.inference, pixels).parts for each in (quick, exact))
    return torch.stack([(ours[part] * theirs[part]).sum(1) for part in theirs])


@pytest.mark.parametrize("width", [30, 33, 768])
def test_the_rotation_spreads_a_channel_and_keeps_what_a_layer_norm_reads(width):
    matrix = Rotation(1)(torch.eye(width))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width), atol=1e-4, rtol=0)
    torch.testing.assert_close(matrix.sum(0), torch.ones(width), atol=1e-4, rtol=0)
    torch.testing.assert_close(Rotation(-1)(matrix), torch.eye(width), atol=1e-4, rtol=0)
    assert matrix.abs().max() < 2.2 / width**0.5


@pytest.mark.parametrize("family", ["siglip", "clip", "dinov2"])
def test_features_stay_close_to_fp32_and_are_not_the_same(request, family):
    exact = Backbone.load(request.getfixturevalue(family), Hardware.choose(**tiny.FP32))
    assert 0.997 < cosines(exact, IMAGES).min() < 1 - 1e-6


@pytest.mark.real
def test_the_outliers_of_the_real_siglip_do_no_harm(real_backbone):
    photos = load_sample_images().images
    assert cosines(real_backbone, [*photos, *(x[:200, :200] for x in photos)]).mean(1).min() > 0.997


def test_the_largest_bytes_do_not_overflow():
    layer = Linear(768, 8, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.linspace(-1, 1, 8)[:, None])
    x = torch.full((200, 768), 127.0)
    quantised = int8._AfterNorm(layer, int8._weight_steps())
    torch.testing.assert_close(quantised(x.clone()), layer(x), rtol=1e-4, atol=0)


def test_an_answer_does_not_depend_on_its_batch(bank):
    quick = Bank.open(bank.path, precision="int8")
    alone = [quick.predict(image)[0] for image in IMAGES]
    among = quick.predict([*tiny.images("plants", 1), *IMAGES])[2:]
    tiny.assert_same_answers(among, alone, tolerance=0.02)


@pytest.mark.parametrize("method", ["ridge", "diki-plus", "diki"])
def test_a_task_that_is_learned_in_int8_answers_alike_in_fp32(siglip, tmp_path, method):
    quick = Bank.create(tmp_path, backbone=siglip, precision="int8")
    quick.learn(tiny.pairs("warm"), task="t", method=method, epochs=2, learning_rate=0.01)
    exact = Bank.open(tmp_path, **tiny.FP32)
    assert quick.predict_proba(IMAGES) == pytest.approx(exact.predict_proba(IMAGES), abs=0.1)


def test_the_commands_take_it(cli, bank, data, tmp_path):
    flags = ("--precision", "int8")
    assert cli("update", bank.path, "warm", data / "plants", *flags).code == 0
    assert cli("evaluate", bank.path, data / "plants", "--json", *flags).json["accuracy"] == 1
    rows = cli("predict", bank.path, data / "cold/test/blue", "--format", "jsonl", *flags).rows
    assert {row["label"] for row in rows} == {"blue"}
    out = ("--out", tmp_path / "maps.png")
    table = cli("explain", bank.path, data / "cold/test/blue", *out, *flags).out
    assert [line.split()[2] for line in table.splitlines()[1:]] == ["blue"] * 5
    with served(Bank.open(bank.path, precision="int8")) as client:
        assert client.post("/predict", files={"images": png(IMAGES[0])}).json()[0]["label"] == "red"


def test_a_cache_keeps_the_precisions_apart(bank, tmp_path):
    exact, quick = (
        Bank.open(bank.path, precision=precision, cache=tmp_path / "cache").embed(IMAGES)
        for precision in ("fp32", "int8")
    )
    assert not np.array_equal(exact, quick)


def test_a_torch_without_the_products_says_so(monkeypatch):
    monkeypatch.setattr(torch.ops, "onednn", SimpleNamespace())
    monkeypatch.setattr(int8, "_weight_steps", int8._weight_steps.__wrapped__)
    with pytest.raises(DikiError, match=r"no 8-bit products.*Leave --precision out"):
        Hardware.choose(precision="int8")
