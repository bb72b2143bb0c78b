"""A task as an ONNX file. Tracing takes seconds, so each case covers as much as it can."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
from PIL import Image
from tiny import FORMATS

from diki import Bank, DikiError
from diki.data.images import Preprocessing
from diki.export import export, graph
from diki.export.resize import scaled

SIZES = [(40, 40), (1, 1), (20, 31), (700, 9), (333, 250)]
PICTURES = [
    image.resize(size)
    for domain in tiny.DOMAINS
    for image, size in zip(tiny.images(domain, 3), SIZES, strict=False)
]


def assert_answers_as_the_bank(file, bank, task):
    session = onnxruntime.InferenceSession(file)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [each.name for each in session.get_outputs()] == ["probabilities", "familiar", "novelty"]
    for picture, expected in zip(
        PICTURES, bank.predict(PICTURES, task=task, top=None), strict=True
    ):
        probabilities, familiar, novelty = session.run(None, {"image": np.asarray(picture)})
        scores = {each.label: each.score for each in expected.top} or {classes[0]: expected.score}
        assert dict(zip(classes, probabilities, strict=True)) == pytest.approx(scores, abs=1e-4)
        assert familiar == expected.familiar
        assert novelty == pytest.approx(expected.novelty, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("shorter_side", [None, 224, 256])
@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC])
@pytest.mark.parametrize(
    "size", [(1, 1), (32, 32), (224, 224), (641, 480), (600, 800), (23, 99), (3000, 70)]
)
def test_the_resize_is_pillows(size, resample, shorter_side):
    preprocessing = Preprocessing(224, shorter_side, resample, (), ())
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    expected = preprocessing.scaled(Image.fromarray(noise))
    gaps = (scaled(torch.from_numpy(noise), preprocessing) - torch.tensor(expected)).abs()
    assert gaps.max() <= 2 and gaps.mean() < 0.03


@pytest.mark.parametrize("shorter_side", [None, 256])
def test_a_tall_image_is_within_rounding_of_pillows(shorter_side):
    preprocessing = Preprocessing(224, shorter_side, Image.BICUBIC, (), ())
    tall = tiny.images("warm")[0].resize((23, 900))
    found = scaled(torch.tensor(np.asarray(tall)), preprocessing).numpy().astype(int)
    assert np.abs(found - preprocessing.scaled(tall)).mean() < 0.3


def test_a_filter_that_is_not_built_is_refused():
    with pytest.raises(DikiError, match="only bilinear and bicubic"):
        scaled(torch.zeros(4, 4, 3), Preprocessing(8, None, Image.LANCZOS, (), ()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "task"),
    [
        ("1", "warm"),
        ("1", "cold"),
        ("1", "plants"),
        ("2-trust", "tags"),
        ("2-trust", "good"),
    ],
)
def test_every_kind_of_stored_task_is_exported(stored_backbone, tmp_path, stored, task):
    bank = Bank.open(shutil.copytree(FORMATS / f"bank-{stored}", tmp_path / "bank"), **tiny.FP32)
    report = bank.export(task, tmp_path / "task.onnx")
    assert (report.images, report.agreement) == (0, None)
    assert_answers_as_the_bank(tmp_path / "task.onnx", bank, task)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [(), ("dent", "rust")])
def test_a_task_that_inspects_gives_its_map_and_region(empty_bank, tmp_path, kinds):
    empty_bank.learn(tiny.parts(kinds=kinds), task="part", good="good")
    empty_bank.export("part", file := tmp_path / "part.onnx")
    session = onnxruntime.InferenceSession(file)
    for picture in (tiny.part(90), tiny.part(91, "dent").resize((333, 150))):
        probabilities, familiar, novelty, grid, region = session.run(
            None, {"image": np.asarray(picture)}
        )
        (why,) = empty_bank.explain(picture)
        found = why.prediction
        assert (familiar, tuple(region)) == (found.familiar, found.region)
        assert (probabilities.max(), novelty) == pytest.approx(
            (found.score, found.novelty), abs=0.05, rel=0.01
        )
        assert np.abs(grid - why.bank_map).mean() < 0.05 * why.bank_map.std()


@pytest.mark.slow
def test_a_level_gives_accepted_and_the_metadata_lies_beside_the_model(cli, bank, tmp_path):
    file, images = tmp_path / "cold.onnx", [*tiny.images("cold", 2), *tiny.images("plants", 1)]
    run = cli("export", bank.path, "cold", file, "--min-accuracy", 0.99)
    assert run.code == 1 and "cannot promise" in run.err and not file.exists()
    bank.export("cold", file, min_accuracy=0.8)
    session = onnxruntime.InferenceSession(file)
    found = [bool(session.run(["accepted"], {"image": np.asarray(it)})[0]) for it in images]
    assert found == [it.accepted for it in bank.predict(images, task="cold", min_accuracy=0.8)]
    assert set(found) == {True, False}
    beside = json.loads((tmp_path / "cold.onnx.json").read_text())
    inside = session.get_modelmeta().custom_metadata_map
    assert beside == {key: json.loads(text) for key, text in inside.items()}
    assert (beside["task"], beside["classes"]) == ("cold", ["blue", "navy", "teal"])
    assert beside["version"] == "v" + tiny.stored(bank, "cold")[0]["checksums"]["model"][:12]
    types = {each.type.tensor_type.elem_type for each in onnx.load(file).graph.value_info}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types


@pytest.mark.slow
def test_a_backbone_that_crops_is_exported_with_its_branch(dinov2, data, tmp_path):
    bank = Bank.create(tmp_path / "bank", backbone=dinov2, **tiny.FP32)
    bank.learn(data / "warm")
    bank.export("warm", tmp_path / "new/warm.onnx")
    assert_answers_as_the_bank(tmp_path / "new/warm.onnx", bank, "warm")


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_the_file_holds_each_weight_once_and_no_path(cli, tmp_path, data, int8):
    """The tower is wide enough here for its weights to be most of the file."""
    model = tiny.save_siglip(tmp_path / "model", width=256)
    Bank.create(tmp_path / "bank", backbone=model).learn(data / "warm", epochs=1)
    file = tmp_path / "warm.onnx"
    run = cli(
        "export", tmp_path / "bank", "warm", file, *["--int8"] * int8, "--check", data / "warm"
    )
    assert "Agreement with the bank on 15 images: 100.0%." in run.out
    assert "Accuracy: 100.0% for the export, 100.0% for the bank" in run.out
    assert run.code == 0 and "Warning" not in run.err
    weights = Bank.open(tmp_path / "bank")._backbone.checkpoint.weights()
    count = sum(weights[name].numel() for name in weights if name.startswith("vision_model"))
    arrays = tiny.stored(Bank.open(tmp_path / "bank"), "warm")[1]
    adapters = 4 * sum(array.size for name, array in arrays.items() if ".layers." in name)
    bytes_a_weight, most = (1, 1.7) if int8 else (4, 1.5)  # int8 has one block in 16 bits
    assert 1 < (file.stat().st_size - adapters) / (count * bytes_a_weight) < most
    assert b"diki/" not in file.read_bytes() and str(data).encode() not in file.read_bytes()
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}


@pytest.mark.slow
def test_the_check_counts_the_exports_own_answers(bank, data, tmp_path, monkeypatch):
    labelled = [*tiny.pairs("cold", 2, seed=1), (tiny.images("cold")[0], "teal")]
    monkeypatch.setattr(export.Exported, "labels", lambda *_: ["teal"] * 7)
    report = bank.export("cold", tmp_path / "cold.onnx", check=labelled)
    assert (report.agreement, report.accuracy, report.bank_accuracy) == (2 / 7, 3 / 7, 6 / 7)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["pixels", "head"])
def test_an_export_that_is_unlike_the_bank_is_not_written(bank, tmp_path, monkeypatch, fault):
    if fault == "pixels":
        monkeypatch.setattr(graph, "scaled", lambda *given: scaled(*given).flip(-1))
    else:

        def traced(task, *given, **options):
            head = replace(
                task.head, class_boost=task.head.class_boost * torch.tensor([1.0, 1.0, 2.0])
            )
            return graph.traced(replace(task, head=head), *given, **options)

        monkeypatch.setattr(export, "traced", traced)
    file = tmp_path / "cold.onnx"
    file.write_text("an earlier export")
    with pytest.raises(DikiError, match="unlike the bank, so nothing was written"):
        bank.export("cold", file)
    assert file.read_text() == "an earlier export"


def test_a_backbone_too_large_for_one_file_is_refused(bank, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_BYTES", 1000)
    with pytest.raises(DikiError, match="Give --int8"):
        bank.export("cold", tmp_path / "cold.onnx")


@pytest.mark.parametrize("target", ["folder.onnx", "file/cold.onnx"])
def test_a_path_that_cannot_be_written_is_refused_first(bank, tmp_path, monkeypatch, target):
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.delattr(export, "traced")
    with pytest.raises(DikiError, match="Cannot write"):
        bank.export("cold", tmp_path / target)


def test_a_missing_extra_is_named(cli, bank, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[export]"' in cli("export", bank.path, "cold", tmp_path / "a.onnx").err
