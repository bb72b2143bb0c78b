"""Small, lopsided and repetitive sets, and the three ways to ask."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from PIL import ImageChops

from diki import Bank, DikiError
from diki.backbone import encoder
from diki.backbone.encoder import EMBEDDING, Features
from diki.model import routing
from diki.model.gate import NeighbourGate, draw_anchors
from diki.model.groups import find_groups
from diki.model.head import fit_inverse_temperature

WHOLE = {EMBEDDING: 1.0}


def accuracy(predictions, labelled):
    right = [found.label == name for found, (_, name) in zip(predictions, labelled, strict=True)]
    return sum(right) / len(right)


def test_with_no_hint_the_bank_picks_task_and_label(bank):
    for domain in ("warm", "cold"):
        test = tiny.pairs(domain, 5, seed=1)
        found = bank.predict([image for image, _ in test])
        assert {one.task for one in found} == {domain}
        assert accuracy(found, test) == 1


def test_a_named_task_answers_with_its_own_labels_only(bank):
    for found in bank.predict(tiny.images("cold"), task="warm", top=10):
        assert {entry.label for entry in found.top} == set(tiny.DOMAINS["warm"])
        assert sum(entry.score for entry in found.top) == pytest.approx(1)
        assert (found.task, found.familiar) == ("warm", False)


def test_taught_labels_match_in_any_case_and_keep_the_askers_spelling(bank):
    found = bank.predict(tiny.images("warm", 2), labels=["RED", "Ｏrange", "Pink"])
    assert [one.label for one in found] == ["RED", "RED", "Ｏrange", "Ｏrange", "Pink", "Pink"]
    assert {one.task for one in found} == {"warm"}


def test_among_mixed_labels_a_task_keeps_its_images_and_leaves_the_others(bank):
    labels = [*tiny.DOMAINS["warm"], "zebra", "piano", "lime"]
    test = tiny.pairs("warm", 10, seed=1)
    assert accuracy(bank.predict([image for image, _ in test], labels=labels), test) >= 0.85
    assert {found.task for found in bank.predict(tiny.images("plants"), labels=labels)} == {None}


def test_another_tasks_label_takes_its_share_of_the_score(bank):
    between = [tiny.picture((20 + 10 * n, 40, 220 - 10 * n), 0) for n in range(20)]
    found = bank.predict(between, labels=["red", "blue"])
    assert (found[0].label, found[-1].label) == ("blue", "red")
    assert bank.predict(tiny.images("warm")[0], labels=["red", "blue"])[0].score > 0.95
    assert max(one.score for one in found if not one.familiar) < 0.99


def test_a_small_diki_task_is_reached_beside_a_calibrated_one(empty_bank):
    empty_bank.learn(tiny.pairs("cold"), task="cold", method="ridge")
    empty_bank.learn(tiny.pairs("warm", 4), task="warm", method="diki", epochs=1)
    answers = empty_bank.predict(tiny.images("warm"))
    assert sum(one.task == "warm" for one in answers) >= 0.75 * len(answers)


def test_a_class_with_several_looks_is_no_set_of_duplicates():
    torch.manual_seed(0)
    x = F.normalize(torch.eye(64)[torch.arange(30) % 3] + 0.04 * torch.randn(30, 64))
    grouped, _ = find_groups(tiny.examples_of(x, torch.zeros(30).long()), WHOLE)
    assert len(grouped.groups.unique()) == 30


def test_new_classes_of_a_known_domain_are_told_from_the_old(empty_bank):
    def shades(levels, seed):
        return [(tiny.picture((n, 60, 60), seed + i), f"r{n}") for n in levels for i in range(10)]

    empty_bank.learn(shades([110, 200], 0), task="old", method="ridge")
    empty_bank.learn(shades([155, 245], 0), task="new", method="ridge")
    test = shades([110, 155, 200, 245], 100)
    assert accuracy(empty_bank.predict([image for image, _ in test]), test) >= 0.85


def test_among_eight_similar_tasks_each_tiebreak_is_fitted_once(empty_bank, monkeypatch):
    for seed in range(8):
        empty_bank.learn(tiny.pairs("warm", 4, seed), task=str(seed), method="ridge")
    fitted, fit = [], routing._tiebreak_ridge
    monkeypatch.setattr(routing, "_tiebreak_ridge", lambda *pair: fitted.append(pair) or fit(*pair))
    for hint in ({}, {}, {"labels": list(tiny.DOMAINS["warm"])}):
        empty_bank.predict(tiny.images("warm", 40, seed=9), **hint)
    assert len(fitted) == len(set(fitted)) > 20


def test_a_task_answers_in_its_own_spelling(bank, data):
    bank.update("cold", rename={"blue": "RED"})
    found = bank.predict([tiny.images("warm")[0], tiny.images("cold")[0]])
    assert [(one.task, one.label) for one in found] == [("warm", "red"), ("cold", "RED")]
    assert set(bank.evaluate(data / "warm").per_class) == set(tiny.DOMAINS["warm"])


def test_the_task_of_a_contested_image_is_the_one_that_taught_its_label(bank, monkeypatch):
    def narrowly(first, second, image):
        return torch.full((3,), 0.17), torch.tensor([0.49, 0.0, 0.0])

    for name in ("warm", "cold"):
        tiny.rewrite(bank, name, lambda header, _: header["rules"].update(tie_margin=10))
    monkeypatch.setattr(routing, "tiebreak", narrowly)
    found = bank.predict(tiny.images("plants") + tiny.images("cold"))
    assert {one.task for one in found} == {"warm", "cold"}
    assert all(one.label in tiny.DOMAINS[one.task] for one in found)
    rivals = [one.score for one in found if one.task == "warm"]
    assert rivals == pytest.approx([0.49] * len(rivals))


def test_a_prediction_takes_a_second_pass_only_where_a_branch_applies(bank, monkeypatch):
    second, original = [], encoder.adapted_passes

    def counted(backbone, pixels, requests):
        second.append(len(requests))
        return original(backbone, pixels, requests)

    monkeypatch.setattr(encoder, "adapted_passes", counted)
    bank.predict(tiny.images("cold"))
    bank.predict(tiny.images("warm"), labels=["zebra", "piano"])
    assert second == []
    bank.predict(tiny.images("warm", 2))
    assert sum(second) == 6


def test_near_duplicates_neither_shut_the_gate_nor_flatter_the_accuracy(empty_bank):
    def tripled(labelled):
        shifts = ((0, 0), (1, 0), (0, 1))
        return [(ImageChops.offset(image, *by), name) for image, name in labelled for by in shifts]

    empty_bank.learn(tripled(tiny.pairs("warm", 15)), task="warm", method="ridge")
    assert empty_bank.evaluate(tiny.pairs("warm", 20, seed=1)).familiar_share >= 0.85
    coin_flips = [(tiny.picture((90, 90, 90), seed), "ab"[seed % 2]) for seed in range(60)]
    assert empty_bank.learn(tripled(coin_flips), task="noise", method="ridge").accuracy < 0.8


def gate_of(features, rows, texts):
    examples = tiny.examples_of(
        features.embedding[rows], rows % 2, texts, groups=rows, picture_ids=rows
    )
    return NeighbourGate.fit(examples, WHOLE, draw_anchors(examples, WHOLE))


def test_copies_of_every_image_leave_the_gate_as_it_was():
    generator = torch.Generator().manual_seed(0)
    embedding, texts = F.normalize(torch.randn(2, 60, 8, generator=generator), dim=2)
    features = Features({EMBEDDING: embedding})
    once, thrice = (
        gate_of(features, rows, texts[:2])
        for rows in (torch.arange(40), torch.arange(40).repeat(3))
    )
    torch.testing.assert_close(
        thrice.closeness(features, texts[:2]), once.closeness(features, texts[:2])
    )
    assert thrice.threshold == pytest.approx(once.threshold, abs=1e-4)


def test_a_burst_of_one_odd_picture_does_not_open_the_gate():
    generator = torch.Generator().manual_seed(0)
    x = F.normalize(1 + torch.randn(60, 16, generator=generator))
    x[0] = -x[1:].mean(0)
    features = Features({EMBEDDING: x})
    once, burst = (
        gate_of(features, rows, x[1:3])
        for rows in (torch.arange(60), torch.cat([torch.arange(60), torch.zeros(10).long()]))
    )
    assert burst.threshold > once.threshold - 0.1


@pytest.mark.parametrize("shots", [1, 2, 3])
def test_a_few_images_a_class_are_learned_with_a_warning(empty_bank, shots):
    report = empty_bank.learn(tiny.pairs("warm"), task="warm", shots=shots)
    assert (report.images, report.held_out, report.accuracy) == (3 * shots, 0, None)
    assert "too few images to hold any out" in report.warnings[0]
    result = empty_bank.evaluate(tiny.pairs("warm", seed=1))
    assert result.accuracy > result.zero_shot_accuracy
    assert not any(found.familiar for found in empty_bank.predict(tiny.images("cold")))


def test_a_rare_class_holds_its_own(empty_bank):
    common = [(tiny.picture((200, 60, 60), seed), "common") for seed in range(60)]
    rare = [(tiny.picture((160, 60, 60), seed), "rare") for seed in range(22)]
    report = empty_bank.learn(common + rare[:2], task="t", method="ridge")
    assert any("'rare'" in warning for warning in report.warnings)
    assert empty_bank.evaluate(rare[2:]).accuracy >= 0.8


def test_a_set_with_no_mistakes_does_not_make_scores_certain():
    targets = torch.arange(40) % 4
    assert 8 < fit_inverse_temperature(F.one_hot(targets).float(), targets) < 15


@pytest.mark.parametrize("method", ["diki-plus", "ridge", "diki"])
def test_twenty_copies_of_one_image_learn(empty_bank, method):
    image = tiny.picture((10, 200, 10), 0)
    empty_bank.learn([(image, "ab"[n % 2]) for n in range(20)], task="t", method=method, epochs=1)
    assert empty_bank.predict(image)[0].score == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("names", [("1", "2", "10"), ("C", "C++", "C#")])
def test_classes_stay_distinct_whatever_their_names(empty_bank, names):
    rename = dict(zip(tiny.DOMAINS["warm"], names, strict=True))
    train, test = ([(i, rename[n]) for i, n in tiny.pairs("warm", seed=s)] for s in (0, 1))
    empty_bank.learn(train, task="t")
    assert empty_bank.evaluate(test).accuracy == 1
    assert accuracy(empty_bank.predict([i for i, _ in test], labels=names), test) == 1


def test_it_says_when_learning_did_not_help(empty_bank):
    names = {"red": "orange", "orange": "pink", "pink": "red"}
    wrong = [(image, names[name]) for image, name in tiny.pairs("warm", 4, seed=1)]
    report = empty_bank.learn(tiny.pairs("warm"), task="t", val=wrong, method="ridge")
    assert any("did not help" in warning for warning in report.warnings)


def test_it_says_when_the_validation_set_is_of_no_use(empty_bank):
    report = empty_bank.learn(tiny.pairs("warm"), task="t", val=tiny.pairs("cold"), method="ridge")
    assert any("training images are held out" in warning for warning in report.warnings)


def test_a_loss_that_is_not_finite_stops_learning_and_writes_nothing(empty_bank):
    with pytest.raises(DikiError, match=r"not finite.*--learning-rate"):
        empty_bank.learn(tiny.pairs("warm"), task="t", method="diki", learning_rate=1e38)
    assert list((empty_bank.path / "tasks").iterdir()) == []


def test_the_batch_size_does_not_change_what_is_learned(siglip, tmp_path):
    answers = []
    for size in (1, 64):
        bank = Bank.create(tmp_path / str(size), backbone=siglip, batch_size=size, **tiny.FP32)
        bank.learn(tiny.pairs("warm"), task="t")
        answers.append(bank.predict(tiny.images("warm")))
    tiny.assert_same_answers(*answers)


@pytest.mark.parametrize("method", ["diki-plus", "diki"])
def test_a_task_learned_in_bf16_answers_alike_in_fp32(clip, tmp_path, method):
    bank = Bank.create(tmp_path, backbone=clip, device="cpu", precision="bf16")
    bank.learn(tiny.pairs("warm"), task="t", method=method, learning_rate=0.02, images_per_step=8)
    exact = Bank.open(tmp_path, **tiny.FP32)
    half, full = (each.predict(tiny.images("warm"), task="t") for each in (bank, exact))
    assert [found.label for found in half] == [found.label for found in full]


def test_a_file_to_write_may_start_from_the_home_folder(bank, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    bank.evaluate(tiny.pairs("warm", 1, seed=1), report="~/report.html")
    assert (tmp_path / "report.html").exists()
