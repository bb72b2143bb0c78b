"""A bank on a backbone that reads no text, such as DINOv2."""

import pytest
import tiny
from PIL import Image
from serving import png, served

from diki import Bank

IMAGES = tiny.images("warm")


@pytest.fixture
def bank(tmp_path, dinov2, data):
    bank = Bank.create(tmp_path / "bank", backbone=dinov2, **tiny.FP32)
    bank.learn(data / "warm")
    return bank


@pytest.mark.parametrize("family", ["dinov2", "vit"])
@pytest.mark.parametrize("method", ["diki-plus", "ridge"])
def test_it_learns_and_reports_no_zero_shot(cli, request, tmp_path, data, family, method):
    options = ("--backbone", request.getfixturevalue(family), "--method", method)
    report = cli("learn", tmp_path / "bank", data / "warm", *options, "--json").json
    assert report["accuracy"] > 0.9
    assert (report["zero_shot_accuracy"], report["warnings"]) == (None, [])
    header, _ = tiny.stored(Bank.open(tmp_path / "bank"), "warm")
    assert [it["kind"] for it in header["head"]["members"]][1:] == ["tuned"] * (
        method == "diki-plus"
    )


def test_the_bank_picks_the_task_and_knows_a_foreign_image(bank, data):
    bank.learn(data / "cold", method="ridge")
    found = bank.predict([IMAGES[0], tiny.images("cold")[0], tiny.images("plants")[0]])
    assert [(each.task, each.label) for each in found[:2]] == [("warm", "red"), ("cold", "blue")]
    assert [each.familiar for each in found] == [True, True, False]


def test_a_task_with_a_branch_takes_new_classes_and_is_reviewed(bank, data):
    bank.update("warm", data / "plants", rename={"red": "ruby"})
    assert bank.evaluate(data / "plants").accuracy == 1
    assert bank.predict(IMAGES[0])[0].label == "ruby"
    assert len(bank.suggest("warm", IMAGES, top=3)) == len(bank.audit("warm", top=3)) == 3


def test_no_figure_of_zero_shot_is_shown(cli, bank, data, tmp_path):
    tagged = [(image, [label]) for image, label in tiny.pairs("cold")]
    assert (
        bank.learn(tagged, task="tags", multi_label=True).tags.zero_shot_mean_average_precision
        is None
    )
    for task, folder in (("warm", "warm"), ("tags", "cold")):
        page = tmp_path / "report.html"
        run = cli("evaluate", bank.path, data / folder, "--task", task, "--report", page)
        assert run.code == 0
        assert "zero-shot" not in (run.out + page.read_text("utf-8").split("<body")[1]).lower()


def test_only_the_banks_map_is_drawn(bank, taught_once, tmp_path):
    (found,) = bank.explain(IMAGES[0], out=tmp_path / "maps.png", neighbours=0)
    assert (found.zero_shot, found.frozen_map) == (None, None)
    assert found.bank_map.shape == (4, 4)
    with_text = Bank.open(taught_once, **tiny.FP32)
    with_text.explain(IMAGES[0], out=tmp_path / "both.png", neighbours=0)
    assert Image.open(tmp_path / "maps.png").width < Image.open(tmp_path / "both.png").width


def test_numbers_are_fine_names_and_a_template_is_of_no_use(bank):
    numbered = [(image, str(len(label))) for image, label in tiny.pairs("warm")]
    assert bank.learn(numbered, task="plain", method="ridge").warnings == []
    (warning,) = bank.learn(numbered, task="told", method="ridge", template="size {}").warnings
    assert "change nothing" in warning


def test_what_needs_text_says_so(cli, bank, data, dinov2):
    run = cli("demo", "--backbone", dinov2)
    assert run.code == 2 and "The demo shows zero-shot" in run.err
    run = cli("predict", bank.path, data / "warm", "--label", "cat", "--label", "dog")
    assert run.code == 2 and "reads no text, so it has no zero-shot" in run.err
    run = cli("learn", bank.path, data / "cold", "--method", "diki")
    assert run.code == 2 and "needs text" in run.err
    with served(bank) as client:
        found = client.post("/predict", files={"images": png(IMAGES[0])}, data={"label": "cat"})
    assert found.status_code == 422 and "no zero-shot" in found.json()["detail"]
