import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from diki import Bank, DikiError
from diki.backbone.checkpoint import Checkpoint
from diki.backbone.encoder import frozen_pass
from diki.backbone.families import load_image_tower
from diki.backbone.hardware import Hardware
from diki.backbone.linear import can_pack
from diki.backbone.model import Backbone

TEXTS = ["a photo of a cat.", "dog", 'a photo of the number: "7", written by hand.']
PICTURES = [tiny.picture((200, 80, 30), 0, 90).crop((0, 0, *size)) for size in [(90, 60), (45, 90)]]


def pixels_of(backbone, pictures=PICTURES):
    return torch.from_numpy(np.stack([backbone.preprocessing.scaled(p) for p in pictures]))


def reference_pixels(folder):
    kind = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    processor = getattr(transformers, f"{kind.removesuffix('Pil')}Pil").from_pretrained(folder)
    return processor(PICTURES, return_tensors="pt")["pixel_values"]


def assert_matches_transformers(backbone):
    folder = backbone.checkpoint.tokenizer_folder()
    model = transformers.AutoModel.from_pretrained(folder).eval()
    padding = {"padding": "max_length", "max_length": len(backbone.text.positions)}
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, **padding)["input_ids"]
    with torch.no_grad():
        expected = model(input_ids=torch.tensor(ids), pixel_values=reference_pixels(folder))
    images = frozen_pass(backbone.image, pixels_of(backbone)).embedding
    torch.testing.assert_close(images, expected.image_embeds, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        backbone.encode_texts(TEXTS), expected.text_embeds, atol=1e-4, rtol=0
    )
    assert backbone.scale == pytest.approx(model.logit_scale.exp().item())


def test_features_match_transformers(backbone):
    assert_matches_transformers(backbone)


@pytest.mark.real
def test_features_match_transformers_on_the_real_siglip(real_backbone):
    assert_matches_transformers(real_backbone)


@pytest.mark.real
def test_features_match_transformers_on_the_real_siglip_2():
    hardware = Hardware.choose(**tiny.FP32)
    assert_matches_transformers(Backbone.load("google/siglip2-base-patch16-224", hardware))


def assert_class_token_matches_transformers(name):
    backbone = Backbone.load(name, Hardware.choose("cpu", "fp32"))
    folder = backbone.checkpoint.folder
    with torch.no_grad():
        found = transformers.AutoModel.from_pretrained(folder)(reference_pixels(folder))
    ours = frozen_pass(backbone.image, pixels_of(backbone)).embedding
    torch.testing.assert_close(ours, F.normalize(found.last_hidden_state[:, 0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_features_without_text_match_transformers(request, family):
    assert_class_token_matches_transformers(request.getfixturevalue(family))


@pytest.mark.parametrize(
    "kind",
    ["ForImageClassification", "WithRegistersModel", "WithRegistersForImageClassification"],
)
def test_a_dinov2_with_a_classifier_or_registers_matches_transformers(tmp_path, kind):
    assert_class_token_matches_transformers(tiny.save_dinov2(tmp_path, model_class=f"Dinov2{kind}"))


def test_registers_are_no_patches(tmp_path):
    model = tiny.save_dinov2(tmp_path / "model", model_class="Dinov2WithRegistersModel")
    bank = Bank.create(tmp_path / "bank", backbone=model, **tiny.FP32)
    bank.learn(tiny.parts(), task="parts", good="good")
    (found,) = bank.explain(tiny.part(50, "rust", at=(84, 22)))
    left, top, right, bottom = found.prediction.region
    assert left < 89 < right and top < 27 < bottom and right - left < 60


@pytest.mark.real
def test_features_match_transformers_on_the_real_dinov2():
    assert_class_token_matches_transformers("facebook/dinov2-small")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_to_fp32(backbone, precision):
    half = Backbone(backbone.checkpoint, Hardware.choose("cpu", precision))
    ours, exact = (frozen_pass(b.image, pixels_of(b)).embedding for b in (half, backbone))
    assert (ours * exact).sum(1).min() > 0.999


def test_packed_weights_give_the_gradient_of_plain_ones(backbone, monkeypatch):
    monkeypatch.setattr("diki.backbone.linear.HAS_AVX512", True)
    if not can_pack(backbone.hardware.device, torch.float32):
        pytest.skip("this torch cannot pack weights")
    packed, gradients = Backbone(backbone.checkpoint, backbone.hardware).image, []
    assert not hasattr(packed.blocks[0].qkv, "weight")  # only the packed copy is kept
    for tower in (packed, load_image_tower(backbone.checkpoint, torch.float32)):
        tokens = tower.embed(pixels_of(backbone)).detach().requires_grad_()
        tower.pool(tower.run(tokens)).square().sum().backward()
        gradients.append(tokens.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_text_does_not_depend_on_the_others_in_its_batch(backbone):
    torch.testing.assert_close(backbone.encode_texts(TEXTS)[1], backbone.encode_texts(["dog"])[0])


def test_an_overlong_text_is_cut_to_fit(backbone):
    assert backbone.encode_texts(["word " * 90]).isfinite().all()


def test_the_fingerprint_is_of_the_weights_not_of_their_files(siglip, tmp_path):
    pickled = shutil.copytree(siglip, tmp_path / "pickled")
    weights = load_file(siglip / "model.safetensors")
    (pickled / "model.safetensors").unlink()
    torch.save(weights, pickled / "pytorch_model.bin")
    assert Checkpoint.find(pickled).fingerprint == Checkpoint.find(siglip).fingerprint
    weights["vision_model.head.probe"][0, 0, 5] += 1e-3
    torch.save(weights, pickled / "pytorch_model.bin")
    assert Checkpoint.find(pickled).fingerprint != Checkpoint.find(siglip).fingerprint


def test_an_unsupported_model_is_refused_by_name(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "words")
    with pytest.raises(DikiError, match=r"words is a 'bert' model"):
        Bank.create(tmp_path / "bank", backbone=tmp_path / "words")
    assert not (tmp_path / "bank").exists()


def test_a_dinov2_with_a_gated_mlp_is_refused(tmp_path):
    transformers.Dinov2Config(use_swiglu_ffn=True).save_pretrained(tmp_path / "giant")
    (tmp_path / "giant/preprocessor_config.json").write_text("{}")
    with pytest.raises(DikiError, match="activation 'swiglu'"):
        Bank.create(tmp_path / "bank", backbone=tmp_path / "giant")
