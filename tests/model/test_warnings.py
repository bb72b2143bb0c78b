"""Warnings that the model was not asked what the user meant to ask."""

import pytest
import tiny

from diki import Bank


def numbered(names):
    codes = dict(zip(tiny.DOMAINS["warm"], names, strict=True))
    return [(image, codes[name]) for image, name in tiny.pairs("warm", 4)]


@pytest.mark.parametrize(
    ("names", "options", "hinted"),
    [
        (["1", "2", "10"], {}, True),
        (["class_0", "n0208", "1.5"], {}, True),
        (["1", "2", "3"], {"descriptions": {"1": "red", "2": "orange", "3": "pink"}}, False),
        (["1", "2", "3"], {"template": "the digit {}"}, False),
        (["boeing 737", "f-16 jet", "a"], {}, False),
    ],
)
def test_numbers_as_names_get_the_hint_of_descriptions(empty_bank, names, options, hinted):
    report = empty_bank.learn(numbered(names), task="t", method="ridge", **options)
    assert any("--descriptions" in warning for warning in report.warnings) == hinted


def test_a_number_that_comes_with_an_update_gets_it_too(bank):
    assert "--descriptions" in bank.update("warm", [(tiny.images("plants")[0], "7")]).warnings[0]


@pytest.mark.parametrize("alike", [["C", "C++"], ["猫", "犬"], ["x" * 60 + "a", "x" * 60 + "b"]])
def test_labels_that_the_model_reads_alike_are_warned_of_in_every_call(bank, alike, caplog):
    for _ in range(2):
        found = bank.predict(tiny.images("cold"), labels=[*alike, "java"])
    assert len(caplog.records) == 2 and "java" not in caplog.text
    assert f"{alike[0]!r}, {alike[1]!r}" in found[-1].warning


def test_taught_labels_need_no_such_warning(empty_bank):
    empty_bank.learn(numbered(["C", "C++", "C#"]), task="t", method="ridge")
    (found,) = empty_bank.predict(tiny.images("warm")[4], labels=["C", "C++", "java"])
    assert found.warning is None
    assert empty_bank.predict(tiny.images("warm")[4], labels=["C", "C++"])[0].label == "C++"


@pytest.mark.parametrize("method", ["ridge", "diki"])
@pytest.mark.parametrize(
    ("taught", "asked", "warned"),
    [
        ((24, 24), (500, 150), True),
        ((24, 24), (400, 400), True),
        ((200, 60), (60, 60), True),
        ((200, 200), (20, 20), True),
        ((24, 24), (64, 36), False),
        ((64, 48), (480, 640), False),
    ],
)
def test_images_of_a_grossly_other_shape_are_warned_of_once(
    empty_bank, caplog, method, taught, asked, warned
):
    pairs = [(image.resize(taught), name) for image, name in tiny.pairs("warm", 4)]
    empty_bank.learn(pairs, task="t", method=method, epochs=1)
    caplog.clear()
    images = [image.resize(asked) for image in tiny.images("warm", 1)]
    found = Bank.open(empty_bank.path, **tiny.FP32).predict(images, task="t")
    assert [each.warning is not None for each in found] == [warned] * 3
    assert len(caplog.records) == warned
    assert ("{} × {} pixels".format(*asked) in caplog.text) == warned


def test_teaching_that_shape_ends_the_warning(bank):
    wide = [(image.resize((200, 40)), name) for image, name in tiny.pairs("cold", 2, seed=3)]
    assert "200 × 40" in bank.evaluate(wide, task="cold").warnings[0]
    bank.update("cold", wide)
    bank.update("cold", rename={"blue": "azure"})
    assert bank.predict(wide[0][0], task="cold")[0].warning is None
