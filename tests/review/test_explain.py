from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from diki import Bank, DikiError
from diki.backbone.adapters import Adapters
from diki.backbone.encoder import frozen_pass
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.model.folds import FOLDS, Learner
from diki.review import maps
from diki.review.maps import adapter_scores, attention_map, patch_scores

CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def brightest_corner(relevance):
    half = len(relevance) // 2
    sums = np.asarray(relevance).reshape(2, half, 2, half).sum((1, 3))
    return np.unravel_index(sums.argmax(), (2, 2))


def scene(thing, corner, size):
    picture = Image.new("RGB", (size, size), (128, 128, 128))
    picture.paste(thing.resize((size // 2,) * 2), (corner[1] * size // 2, corner[0] * size // 2))
    return picture


@pytest.mark.parametrize("corner", CORNERS)
def test_a_map_follows_its_object(clip, corner):
    backbone = Backbone.load(clip, Hardware.choose(**tiny.FP32))
    with_it = scene(Image.new("RGB", (8, 8), "red"), corner, 32)
    pixels = torch.tensor(np.stack([with_it, Image.new("RGB", (32, 32), (128, 128, 128))]))
    present, absent = frozen_pass(backbone.image, pixels).embedding
    assert brightest_corner(attention_map(backbone.image, pixels[0], present - absent)) == corner


@pytest.mark.real
def test_a_map_follows_its_object_on_the_real_siglip(real_backbone):
    from diki.cli.demo_images import photos

    flower = Image.fromarray(photos()["flower.jpg"])
    (text,) = real_backbone.encode_texts(["a photo of a flower."])
    for corner in ((0, 1), (1, 0)):
        pixels = torch.tensor(np.asarray(scene(flower, corner, 224)))
        assert brightest_corner(attention_map(real_backbone.image, pixels, text)) == corner


@pytest.mark.real
def test_a_branchs_map_peaks_on_a_mark_and_not_on_blank_paper(real_backbone):
    small, generator = real_backbone.small_model(), torch.Generator().manual_seed(0)
    new = Adapters(None, 98, Learner(small, 98, torch.zeros(FOLDS, 2, 768), generator).snapshot())
    blank, missed = torch.full((224, 224, 3), 255, dtype=torch.uint8), []
    for row, column in product((1, 3, 5), repeat=2):
        marked = blank.clone()
        marked[32 * row + 8 : 32 * row + 24, 32 * column + 8 : 32 * column + 24] = 0
        present, absent = new.features(small.image, torch.stack([marked, blank]))[:, :768, None]
        ridges = [SimpleNamespace(scale=1.0, weights=present - absent)] * FOLDS
        peak = divmod(int(adapter_scores(small.image, new, ridges, marked, 0).argmax()), 7)
        missed += [((row, column), peak)] * (peak != (row, column))
    assert missed == []


@pytest.mark.parametrize("method", ["diki-plus", "ridge", "diki"])
def test_an_explanation_has_the_banks_prediction_and_both_maps(clip, tmp_path, method):
    bank = Bank.create(tmp_path, backbone=clip, **tiny.FP32)
    bank.learn(tiny.pairs("warm"), task="warm", method=method, learning_rate=0.02)
    images = tiny.images("warm", 1)
    found = bank.explain(images, task="warm")
    assert [each.prediction for each in found] == bank.predict(images, task="warm")
    assert found[0].frozen_map.shape == found[0].bank_map.shape == (4, 4)
    assert not np.allclose(found[0].frozen_map, found[0].bank_map)


def test_where_the_frozen_model_answers_both_maps_are_its_own(bank):
    (found,) = bank.explain(tiny.images("plants")[0], labels=["zebra", "piano"])
    assert found.zero_shot.label == found.prediction.label
    assert np.array_equal(found.frozen_map, found.bank_map)


def test_the_command_draws_a_row_for_each_image(cli, bank, data, tmp_path):
    out = tmp_path / "maps.png"
    run = cli("explain", bank.path, data / "warm/test/red", "--out", out, "--label", "$\\x$ 猫")
    assert run.code == 0 and len(run.out.splitlines()) == 6
    assert Image.open(out).height > 1.5 * Image.open(out).width


def test_an_unreadable_image_is_named(bank, tmp_path):
    with pytest.raises(DikiError, match=r"gone\.png: no such file"):
        bank.explain([tmp_path / "gone.png"])


def test_the_nearest_examples_come_with_their_files(bank, data):
    file = data / "cold/train/teal/012.png"
    near = bank.explain(file)[0].neighbours
    assert (near[0].image, near[0].similarity) == (str(file), pytest.approx(1, abs=1e-3))
    assert [each.label for each in near] == ["teal"] * 3
    assert bank.explain(file, labels=["zebra", "piano"])[0].neighbours == ()


def test_patch_scores_add_up_to_the_heads_reading_of_the_tokens(bank):
    tower, ridge = bank._backbone.image, bank._tasks.one("cold").ridge_member.ridge
    pixels = torch.tensor(np.asarray(tiny.picture((20, 40, 220), 5, size=32)))
    terms = frozen_pass(tower, pixels[None]).matrix(ridge.shares)[0] * ridge.scale
    expected = float((terms * ridge.weights[:, 1])[tower.features :].sum())
    found = patch_scores(tower, pixels, ridge.shares, ridge.scale * ridge.weights[:, 1])
    assert found.sum() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("peak", "kept"), [((0, 3), False), ((0, 1), True), ((2, 2), True)])
def test_attention_that_rests_in_a_corner_gives_way_to_patch_scores(bank, monkeypatch, peak, kept):
    attention = torch.zeros(4, 4)
    attention[peak] = 1
    monkeypatch.setattr(maps, "attention_of_answer", lambda *_: attention)
    assert np.array_equal(bank.explain(tiny.images("cold")[0])[0].bank_map, attention) == kept


def test_a_task_of_one_class_maps_what_is_novel(empty_bank):
    plain = [tiny.picture((128, 128, 128), seed) for seed in range(30)]
    empty_bank.learn([(image, "good") for image in plain], task="t", method="ridge")
    for row, column in CORNERS:
        spoilt = plain[0].copy()
        spoilt.paste((250, 0, 0), (20 * column, 20 * row, 20 * column + 20, 20 * row + 20))
        assert brightest_corner(empty_bank.explain(spoilt)[0].bank_map) == (row, column)
