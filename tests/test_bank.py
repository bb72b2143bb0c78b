"""The promises, on sets, orders and batch sizes that Hypothesis draws from a fixed seed."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import FP32

from diki import Bank

seeded = settings(max_examples=6, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 500)
any_method = st.sampled_from(["diki-plus", "ridge", "diki"])
calibrated_method = st.sampled_from(["diki-plus", "ridge"])
domain_orders = st.permutations(list(tiny.DOMAINS))
MIXED = [image for domain in tiny.DOMAINS for image in tiny.images(domain, 2)]


def new_bank(folder, siglip):
    return Bank.create(folder, backbone=siglip, **FP32)


def teach(bank, domain, method, seed=0, count=8):
    rate = 0.05 if method == "diki" else None
    labelled = tiny.pairs(domain, count, seed)
    return bank.learn(labelled, task=domain, method=method, seed=seed, epochs=2, learning_rate=rate)


@seeded
@given(domain_orders, st.tuples(any_method, any_method, any_method), seeds)
def test_nothing_is_forgotten(siglip, order, methods, seed):
    with tempfile.TemporaryDirectory() as folder:
        bank = new_bank(folder, siglip)
        teach(bank, order[0], methods[0], seed)
        file = bank.path / "tasks" / f"{order[0]}.safetensors"
        stored, answers = file.read_bytes(), bank.predict(MIXED, task=order[0])
        teach(bank, order[1], methods[1], seed)
        teach(bank, order[2], methods[2], seed)
        bank.remove(order[1])
        assert file.read_bytes() == stored
        assert Bank.open(folder, **FP32).predict(MIXED, task=order[0]) == answers


@seeded
@given(st.lists(st.text("bcdfgxyz", min_size=4, max_size=8), min_size=2, max_size=5, unique=True))
def test_untaught_labels_get_the_frozen_models_answer(siglip, taught_once, labels):
    model = transformers.AutoModel.from_pretrained(siglip)
    prompts = [f"a photo of a {label}." for label in labels]
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip)
    ids = tokenizer(prompts, padding="max_length", max_length=48, return_tensors="pt")["input_ids"]
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(siglip)(
        MIXED, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(input_ids=ids, **pixels).logits_per_image.softmax(1)
    found = Bank.open(taught_once, **FP32).predict(MIXED, labels=labels)
    assert [one.task for one in found] == [None] * len(MIXED)
    assert [one.label for one in found] == [labels[best] for best in expected.argmax(1)]
    assert [one.score for one in found] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


@seeded
@given(
    st.permutations(range(len(MIXED))),
    st.integers(1, 9),
    st.sampled_from([{}, {"task": "warm"}, {"labels": ["red", "teal", "zebra"]}]),
)
def test_an_images_answer_is_its_own(taught_once, order, batch_size, hint):
    expected = Bank.open(taught_once, batch_size=64, **FP32).predict(MIXED, **hint)
    bank = Bank.open(taught_once, batch_size=batch_size, **FP32)
    found = bank.predict([MIXED[row] for row in order], **hint)
    tiny.assert_same_answers(found, [expected[row] for row in order])


def test_eight_threads_get_the_serial_answers(bank):
    hints = [{}, {"task": "warm"}, {"task": "cold"}, {"labels": ["red", "zebra"]}] * 4
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda hint: bank.predict(MIXED, **hint), hints))
    for hint, found in zip(hints, threaded, strict=True):
        tiny.assert_same_answers(found, Bank.open(bank.path, **FP32).predict(MIXED, **hint))


def test_a_thread_that_asks_while_another_prepares_the_question_gets_the_serial_answer(
    bank, monkeypatch
):
    labels, images = ["red", "zebra", "piano", "dog", "sky"], tiny.images("warm")
    expected = Bank.open(bank.path, **FP32).predict(images, labels=labels)
    quantile, meanwhile = torch.Tensor.quantile, []

    def interrupted(leads, share):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            meanwhile.extend(pool.submit(bank.predict, images, labels=labels).result())
        assert quantile(leads, share) > 0  # or an unfinished lead of 0 would not show
        return quantile(leads, share)

    monkeypatch.setattr(torch.Tensor, "quantile", interrupted)
    assert bank.predict(images, labels=labels) == expected == meanwhile


@seeded
@given(calibrated_method, seeds)
def test_it_says_when_it_does_not_know(siglip, method, seed):
    with tempfile.TemporaryDirectory() as folder:
        bank = new_bank(folder, siglip)
        teach(bank, "warm", method, seed, count=20)
        own = bank.predict(tiny.images("warm", 20, seed + 1))
        foreign = bank.predict(tiny.images("cold", 5, seed + 1))
    assert sum(found.familiar for found in own) >= 0.8 * len(own)
    assert not any(found.familiar for found in foreign)
    assert all(found.label in tiny.DOMAINS["warm"] and found.score < 0.9 for found in foreign)


@seeded
@given(any_method, st.sampled_from(list(tiny.DOMAINS)), seeds)
def test_the_reported_accuracy_is_what_prediction_gives(siglip, method, domain, seed):
    val = tiny.pairs(domain, 6, seed + 1)
    val = [(image, val[row - 2][1]) for row, (image, _) in enumerate(val)]  # some labels are wrong
    with tempfile.TemporaryDirectory() as folder:
        bank = new_bank(folder, siglip)
        report = bank.learn(tiny.pairs(domain, 6, seed), task="t", val=val, method=method, epochs=2)
        evaluation = bank.evaluate(val, task="t")
    assert report.held_out == len(val)
    assert report.accuracy == evaluation.accuracy < 1
    assert report.zero_shot_accuracy == evaluation.zero_shot_accuracy


@pytest.mark.parametrize("method", ["diki-plus", "ridge", "diki"])
def test_one_seed_gives_one_task(empty_bank, method):
    files = []
    for name, seed in [("a", 3), ("b", 3), ("c", 4)]:
        empty_bank.learn(tiny.pairs("warm"), task=name, method=method, seed=seed, epochs=2)
        files.append((empty_bank.path / "tasks" / f"{name}.safetensors").read_bytes())
    assert files[0] == files[1]
    # The header states the seed, so only the arrays show that it was used.
    one, other = (tiny.stored(empty_bank, name)[1] for name in "ac")
    drawn = {"ridge": "examples.digests", "diki": "branch.keys", "diki-plus": "layers.0.a"}[method]
    assert any(not np.array_equal(one[name], other[name]) for name in one if name.endswith(drawn))


def test_a_removed_task_leaves_no_trace(siglip, tmp_path):
    with_it, without = (new_bank(tmp_path / name, siglip) for name in "ab")
    for domain in ("warm", "cold", "plants"):
        teach(with_it, domain, "diki-plus")
    with_it.predict(MIXED)
    with_it.remove("cold")
    for domain in ("warm", "plants"):
        teach(without, domain, "diki-plus")
    assert with_it.predict(MIXED) == without.predict(MIXED)
