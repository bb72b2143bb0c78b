"""Cards that do not work or are too small, and a torch that has changed, played on the CPU."""

import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from diki import Bank, DikiError
from diki.backbone import hardware
from diki.backbone.hardware import Hardware
from diki.backbone.linear import can_pack
from diki.backbone.model import Backbone
from diki.backbone.tower import ImageTower


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card here works")
def test_a_card_that_torch_cannot_use_is_passed_over_with_a_warning(two_cards, caplog):
    assert Hardware.choose().device.type == "cpu"
    assert "cuda:0 is there" in caplog.text and "cpu is used instead" in caplog.text
    with pytest.raises(DikiError, match=r"fails on it.*--device cpu"):
        Hardware.choose("cuda:1")


def test_more_processes_than_cards_share_them(two_cards, monkeypatch):
    monkeypatch.setattr(hardware, "_fault_of", lambda device: None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert str(Hardware.choose(precision="fp32").device) == "cuda:1"


def test_the_device_in_use_is_shown(cli, bank, data):
    assert bank.device == "cpu" and "cpu in fp32" in repr(bank)
    assert (
        "Device: cpu." in cli("update", bank.path, "warm", "--drop", "red", "--device", "cpu").out
    )


@pytest.mark.parametrize("method", ["diki-plus", "diki"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
    ],
)
def test_the_batch_halves_until_it_fits_and_the_task_is_the_same(
    empty_bank, data, monkeypatch, caplog, method, error
):
    options = {"method": method, "epochs": 1, "learning_rate": 0.01, "images_per_step": 16}
    empty_bank.learn(data / "warm", task="roomy", **options)
    embed, passes = ImageTower.embed, []
    most = 8 if method == "diki-plus" else 4  # its branch trains on at least 8 small images at once

    def small(tower, pixels):
        passes.append(len(pixels))
        # A step fails in its second pass, when the first has left gradients behind.
        if torch.is_grad_enabled():
            if len(pixels) > most or (passes[-2:] == [most] * 2 and "now 2" not in caplog.text):
                raise error
        elif len(pixels) > 4:
            raise error
        return embed(tower, pixels)

    monkeypatch.setattr(ImageTower, "embed", small)
    empty_bank.learn(data / "warm", task="tight", **options)
    assert "batch size is now 4" in caplog.text and "batch size is now 2" in caplog.text
    roomy, tight = (
        empty_bank.predict_proba(data / "warm/test", task=t) for t in ("roomy", "tight")
    )
    assert tight == pytest.approx(roomy, abs=2e-3)


def test_weights_from_a_pickle_are_contiguous(siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    weights = load_file(siglip / "model.safetensors")
    turned = {name: x.T.contiguous().T if x.ndim == 2 else x for name, x in weights.items()}
    torch.save(turned, folder / "pytorch_model.bin")
    backbone = Backbone.load(folder, Hardware.choose(**tiny.FP32))
    assert all(
        x.is_contiguous() for x in [*backbone.image.parameters(), *backbone.text.parameters()]
    )


@pytest.mark.parametrize(
    "calls",
    [
        SimpleNamespace(),
        SimpleNamespace(_reorder_linear_weight=lambda weight: weight),
        SimpleNamespace(_reorder_linear_weight=lambda *_: 0, _linear_pointwise=lambda x, *_: x),
    ],
    ids=["gone", "other arguments", "other results"],
)
def test_without_torchs_private_calls_the_answers_are_the_same(bank, monkeypatch, calls):
    monkeypatch.setattr("diki.backbone.linear.HAS_AVX512", True)
    expected = Bank.open(bank.path, **tiny.FP32).predict(tiny.images("warm"))
    monkeypatch.setattr(torch.ops, "mkldnn", calls, raising=False)
    assert not can_pack(torch.device("cpu"), torch.float32)
    plain = Bank.open(bank.path, **tiny.FP32)
    tiny.assert_same_answers(plain.predict(tiny.images("warm")), expected)
