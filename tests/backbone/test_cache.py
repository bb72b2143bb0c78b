"""Features and probabilities as arrays, and the cache."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from tiny import FP32

from diki import Bank, DikiError
from diki.backbone import encoder
from diki.backbone.encoder import Part, head_shares
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone

IMAGES = tiny.images("warm", 2) + tiny.images("cold", 2)


@pytest.fixture(scope="module")
def reference(siglip):
    """What `transformers` makes of the images."""
    inputs = transformers.SiglipImageProcessorPil.from_pretrained(siglip)(
        IMAGES, return_tensors="pt"
    )
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(siglip).vision_model
        return model(**inputs, output_hidden_states=True)


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that goes through the image tower."""
    sizes = []
    for name in ("frozen_pass", "adapted_passes"):

        def counted(tower, pixels, rest, original=getattr(encoder, name)):  # noqa: B008
            sizes.append(len(pixels))
            return original(tower, pixels, rest)

        monkeypatch.setattr(encoder, name, counted)
    return sizes


def test_the_parts_are_statistics_of_the_normalised_tokens(siglip, reference):
    backbone = Backbone.load(siglip, Hardware.choose(**FP32))
    pixels = torch.tensor(np.stack([backbone.preprocessing.scaled(image) for image in IMAGES]))
    parts = encoder.frozen_pass(backbone.image, pixels).parts
    tokens = [F.layer_norm(x, (32,)) for x in reference.hidden_states]
    for part, expected in (
        (Part("mean", 2), tokens[2].mean(1)),
        (Part("deviation", 2), tokens[2].std(1)),
        (Part("mean", 3), tokens[3].mean(1)),
    ):
        torch.testing.assert_close(parts[part], F.normalize(expected), atol=1e-4, rtol=0)


def test_a_tower_of_twelve_blocks_is_read_after_the_eighth_and_the_tenth():
    shares = {part.name: round(6 * share) for part, share in head_shares(12).items()}
    assert shares == {"embedding": 3, "mean-8": 1, "deviation-8": 1, "mean-10": 1}


def test_embed_gives_the_frozen_models_unit_embeddings(bank, reference):
    found = bank.embed(IMAGES)
    assert found.dtype == np.float32
    assert found == pytest.approx(F.normalize(reference.pooler_output).numpy(), abs=1e-4)
    assert (bank.embed(IMAGES[0]).shape, bank.embed([]).shape) == ((1, 32), (0, 32))


@pytest.mark.parametrize("position", [0, 1])
def test_predict_proba_has_a_column_for_each_class_in_order(bank, position):
    task = bank.tasks()[position]
    found = bank.predict_proba(IMAGES, task=task.name)
    for row, prediction in zip(found, bank.predict(IMAGES, task=task.name), strict=True):
        scores = {entry.label: entry.score for entry in prediction.top}
        assert row.tolist() == pytest.approx([scores[name] for name in task.classes])


def test_predict_proba_needs_a_task_only_where_there_are_several(bank):
    with pytest.raises(DikiError, match="task=, one of 'cold', 'warm'"):
        bank.predict_proba(IMAGES)
    bank.remove("cold")
    assert np.array_equal(bank.predict_proba(IMAGES), bank.predict_proba(IMAGES, task="warm"))


def test_an_array_has_no_row_for_an_unreadable_image(bank):
    for ask in (bank.embed, lambda images: bank.predict_proba(images, task="warm")):
        with pytest.raises(DikiError, match=r"gone\.png: no such file"):
            ask([IMAGES[0], "gone.png"])


def test_with_a_cache_no_image_is_encoded_twice_and_no_answer_changes(bank, tmp_path, encoded):
    expected = bank.predict(IMAGES)
    encoded.clear()
    assert Bank.open(bank.path, cache=tmp_path / "cache", **FP32).predict(IMAGES) == expected
    assert sum(encoded) > len(IMAGES)  # the frozen pass, and some through the branch
    encoded.clear()
    again = Bank.open(bank.path, cache=tmp_path / "cache", **FP32)
    assert again.predict(IMAGES) == expected
    again.learn(tiny.pairs("warm", 2, seed=1), task="new", method="ridge")
    again.update("new", tiny.pairs("cold", 2, seed=1))
    again.embed(IMAGES)
    assert encoded == []


def test_without_a_cache_nothing_is_kept(bank, encoded):
    bank.embed(IMAGES)
    bank.embed(IMAGES)
    assert sum(encoded) == 2 * len(IMAGES)


def test_other_weights_and_another_precision_share_no_entry(siglip, tmp_path, encoded):
    twin = tiny.save_siglip(tmp_path / "twin", seed=1)
    for number, (model, precision) in enumerate(
        [(siglip, "fp32"), (siglip, "bf16"), (twin, "fp32")]
    ):
        options = {"backbone": model, "precision": precision, "cache": tmp_path / "cache"}
        Bank.create(tmp_path / str(number), device="cpu", **options).embed(IMAGES[0])
    assert encoded == [1, 1, 1]


def test_a_damaged_entry_is_made_again(cli, bank, data, tmp_path):
    asked = ("predict", bank.path, data / "warm/test", "--cache", tmp_path / "cache")
    expected = cli(*asked)
    entries = list((tmp_path / "cache").glob("*/*/*"))
    assert len(entries) >= 15
    for number, file in enumerate(entries):
        file.write_bytes(file.read_bytes()[:-40] + bytes(40) if number % 2 else b"")
    assert cli(*asked) == expected


def test_no_entry_outlives_an_edit_of_the_pass(bank, tmp_path, encoded, monkeypatch):
    for code in ("before", "before", "after"):
        monkeypatch.setattr("diki.backbone.cache._code_of_passes", lambda code=code: code)
        Bank.open(bank.path, cache=tmp_path / "cache", **FP32).embed(IMAGES[0])
    assert encoded == [1, 1]


def test_the_cache_may_lie_in_a_new_banks_folder(cli, siglip, data, tmp_path):
    options = ["--method", "ridge", "--backbone", siglip, "--cache", tmp_path / "bank/cache"]
    assert cli("learn", tmp_path / "bank", data / "warm", *options).code == 0
