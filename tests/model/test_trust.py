"""Which answers to trust: `accepted`, novelty, and tasks of one class."""

import csv
import re

import numpy as np
import pytest
import tiny
import torch

from diki.backbone.encoder import EMBEDDING, Features
from diki.model.gate import GaussianGate
from diki.model.novelty import MOST_DIRECTIONS, Novelty
from diki.model.ridge import PENALTY
from diki.model.trust import TrackRecord
from diki.store.migrate import _novelty_of_gaussian

WHOLE = {EMBEDDING: 1.0}


def shades(count, seed):
    """Two classes that overlap, and one that stands apart."""
    reds = {"rust": 150, "brick": 162, "scarlet": 250}.items()
    return [
        (tiny.picture((n, 60, 60), 1000 * seed + i), name) for name, n in reds for i in range(count)
    ]


def record_of(confidences, right, answers=None):
    confidences = torch.as_tensor(confidences, dtype=torch.float32)
    answers = torch.as_tensor(answers or [0] * len(confidences))
    weights, judged = torch.ones(len(confidences)), torch.ones(answers.max() + 1).bool()
    return TrackRecord(answers, confidences, torch.as_tensor(right), weights, judged)


def test_a_threshold_keeps_its_promise_nine_times_in_ten():
    draw = np.random.default_rng(0)
    world, broken, shares = draw.beta(3, 0.7, 50_000), [], []
    for _ in range(400):
        confidences = draw.choice(world, 300)
        least = record_of(confidences, draw.random(300) < confidences).thresholds(0.9)
        accepted = world[world >= float(least)]
        broken.append(accepted.sum() < 0.9 * len(accepted))
        shares.append(len(accepted) / len(world))
    assert np.mean(broken) <= 0.1 and np.mean(shares) > 0.55


def test_a_threshold_does_not_part_equal_confidences():
    assert record_of([0.9] * 80, [True] * 60 + [False] * 20).thresholds(0.9).isinf()


def test_a_label_that_is_often_wrong_does_not_hide_among_right_ones():
    right, answers = [True] * 300 + [True, True, False] * 5, [0] * 300 + [1] * 15
    sure, shaky = record_of([0.9] * 315, right, answers).thresholds(0.9)
    assert sum(right) / len(right) > 0.98 and sure == pytest.approx(0.9) and shaky.isinf()


def test_a_label_that_is_always_right_needs_no_help_from_the_others():
    right, answers = [True] * 30 + [True, False] * 50, [0] * 30 + [1] * 100
    assert record_of([0.9] * 130, right, answers).thresholds(0.9).isinf().tolist() == [False, True]


def test_the_shortfall_is_about_what_it_takes():
    more, hopeful = record_of(np.linspace(0.5, 1, 20), [True] * 20).shortfall(0.95)
    enough, fewer = (record_of(np.linspace(0.5, 1, n), [True] * n) for n in (20 + more, 12 + more))
    assert hopeful and enough.thresholds(0.95) == 0.5 and fewer.thresholds(0.95).isinf()
    assert not record_of([0.9, 0.8, 0.7], [False, True, True]).shortfall(0.95)[1]


@pytest.mark.parametrize("method", ["ridge", "diki-plus"])
def test_accepted_answers_are_right_that_often(empty_bank, method):
    empty_bank.learn(shades(60, 0), task="t", method=method, epochs=1)
    images, truths = zip(*shades(100, 1), strict=True)
    found = empty_bank.predict(images, min_accuracy=0.9)
    right = np.array([each.label for each in found]) == truths
    accepted = np.array([each.accepted for each in found])
    assert right.mean() < 0.9 <= right[accepted].mean() and accepted.mean() > 0.2


def test_only_a_tasks_own_answer_for_a_familiar_image_is_accepted(bank):
    red, lime = tiny.images("warm")[0], tiny.images("plants")[0]
    assert [each.accepted for each in bank.predict([red, lime], min_accuracy=0.8)] == [True, False]
    asked = (["red", "pink"], ["pink", "orange"], ["zebra", "piano"])
    found = [bank.predict(red, labels=labels, min_accuracy=0.8)[0].accepted for labels in asked]
    assert found == [True, False, False]
    assert "accepted" not in bank.predict(red)[0].to_dict()


def test_too_few_examples_accept_nothing_and_say_how_many_more(cli, bank, data):
    run = cli("predict", bank.path, data / "cold/test", "--min-accuracy", 0.99, "--format", "csv")
    rows = list(csv.DictReader(run.out.splitlines()))
    assert list(rows[0])[-6:] == ["error", "novelty", "accepted", "region", "time", "version"]
    assert {row["accepted"] for row in rows} == {"false"}
    assert any(float(row["novelty"]) < 0 for row in rows)
    (more,) = re.findall(r"about (\d+) more", run.err)
    assert 200 < int(more) < 300


@pytest.mark.parametrize("wanted", [0, 1, 90, "nan"])
def test_a_minimum_accuracy_is_a_share(cli, bank, data, wanted):
    run = cli("predict", bank.path, data / "cold/test", "--min-accuracy", wanted)
    assert (run.code, run.out) == (2, "") and "like 0.95" in run.err


def test_the_papers_method_promises_nothing_and_says_why(empty_bank, caplog):
    empty_bank.learn(tiny.pairs("warm"), task="t", method="diki", epochs=1)
    assert not empty_bank.predict(tiny.images("warm")[0], task="t", min_accuracy=0.5)[0].accepted
    assert "keeps no examples" in caplog.text


def test_evaluation_gives_accuracy_by_share_accepted_and_the_confused_pairs(
    cli, empty_bank, tmp_path
):
    empty_bank.learn(shades(20, 0), task="t", method="ridge")
    test = tiny.write_folders(tmp_path / "test", shades(20, 1))
    result = empty_bank.evaluate(test)
    first, last = result.coverage[0], result.coverage[-1]
    assert (first.share, first.accuracy, last.share, last.accuracy) == (0.1, 1, 1, result.accuracy)
    assert {result.confused[0].label, result.confused[0].predicted} == {"rust", "brick"}
    assert sum(pair.images for pair in result.confused) == round(60 * (1 - result.accuracy))
    out = cli("evaluate", empty_bank.path, test).out
    assert "most confused" in out and "share accepted" in out


def test_novelty_is_scaled_by_the_variance_left_without_each_group():
    torch.manual_seed(0)
    features, groups = Features({EMBEDDING: torch.randn(19, 30)}), torch.arange(19) // 2
    anchors, rows = torch.arange(15), torch.arange(19)
    novelty = Novelty.fit(
        tiny.examples_of(features.embedding, rows * 0, groups=groups), WHOLE, anchors, rows
    )
    x, variances = novelty.inputs(features), []
    for row in rows:
        others = x[anchors[groups[anchors] != groups[row]]]
        k, gram = others @ x[row], others @ others.T + PENALTY * torch.eye(len(others))
        variances.append(float(x[row] @ x[row] - k @ torch.linalg.solve(gram, k)))
    expected = np.median(variances), max(variances)
    assert (novelty.usual, novelty.far) == pytest.approx(expected, abs=1e-3)


def test_novelty_stays_bounded_with_many_anchors():
    torch.manual_seed(0)
    features, rows = Features({EMBEDDING: torch.randn(3000, 30)}), torch.arange(3000)
    novelty = Novelty.fit(tiny.examples_of(features.embedding, rows * 0), WHOLE, rows, rows[::30])
    assert len(novelty.basis) == MOST_DIRECTIONS
    assert abs(novelty(Features({EMBEDDING: torch.randn(500, 30)}), None).median()) < 0.2


@pytest.mark.parametrize("images", [20, 200])
def test_a_gaussian_alone_gives_novelty_about_its_scale(images):
    torch.manual_seed(0)
    x = torch.randn(images + 200, 40) * torch.linspace(0.1, 1, 40) ** 2
    novelty = _novelty_of_gaussian(GaussianGate.of(x[:images]), images)
    assert abs(novelty(Features({EMBEDDING: x[images:]}), None).median()) < 0.4
    assert novelty(Features({EMBEDDING: x[images:] + 1}), None).min() > 1


@pytest.mark.parametrize("method", ["ridge", "diki-plus", "diki"])
def test_novelty_is_about_0_for_own_images_and_past_1_for_a_new_class(empty_bank, method):
    empty_bank.learn(tiny.pairs("warm", 40)[:80], task="t", method=method, epochs=1)
    found = np.array([p.novelty for p in empty_bank.predict(tiny.images("warm", 100), task="t")])
    assert abs(np.median(found[:200])) < 0.2 and 0 < np.mean(found[:200] > 1) < 0.12
    assert np.mean(found[200:] > 1) > 0.9


def test_the_frozen_model_has_no_novelty(bank):
    (found,) = bank.predict(tiny.images("plants")[0], labels=["zebra", "piano"])
    assert found.to_dict()["novelty"] is None


@pytest.mark.parametrize("method", ["ridge", "diki"])
def test_an_unknown_image_shows_no_confident_score(cli, empty_bank, data, method):
    empty_bank.learn(data / "plants", method=method, epochs=3, learning_rate=0.5)
    away = [tiny.picture((130 + step, 250, 40 + step), 0) for step in range(0, 120, 3)]
    for hint in ({}, {"task": "plants"}):
        unknown = [found for found in empty_bank.predict(away, **hint) if not found.familiar]
        assert unknown and max(found.score for found in unknown) <= 0.6 + 1e-6
    row = cli("predict", empty_bank.path, data / "warm/test/red").out.splitlines()[1]
    assert row.split()[-2] == "-"


@pytest.mark.parametrize("inspects", [None, False])
def test_a_task_of_one_class_answers_with_novelty(bank, inspects):
    limes = [tiny.picture(tiny.DOMAINS["plants"]["lime"], seed) for seed in range(90)]
    report = bank.learn([(image, "good") for image in limes[:40]], task="t", good=inspects)
    assert report.accuracy is None and (report.good or "one class" in report.warnings[0])
    good, bad = limes[40:], [tiny.picture((130, 160, 40), seed) for seed in range(10)]
    found = bank.predict(good + bad, task="t")
    assert all(each.familiar == (each.novelty <= 1) == (each.score >= 0.5) for each in found)
    assert sum(each.familiar for each in found[:50]) >= 43
    assert not any(each.familiar for each in found[50:])
    unhinted = bank.predict(good + bad)
    assert [each.familiar for each in unhinted] == [each.familiar for each in found]
    assert {(each.task, each.label) for each in unhinted if each.familiar} == {("t", "good")}
    result = bank.evaluate([(i, "good") for i in good] + [(i, "dull") for i in bad], task="t")
    assert (result.images, result.per_class["(unknown)"].accuracy) == (60, 1)
    assert bank.audit("t") == [] and len(bank.explain(bad[0], task="t")[0].neighbours) == 3
    assert bank.update("t", [(image, "dull") for image in bad]).accuracy > 0.9


def test_one_image_is_a_task(empty_bank):
    red, *others = tiny.images("warm")
    empty_bank.learn([(red, "good")], task="t")
    same, other = empty_bank.predict([red, others[-1]])
    assert same.novelty < other.novelty < np.inf and not other.familiar
