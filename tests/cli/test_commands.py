"""The commands, their output and their refusals."""

import csv
import io
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

from diki import __version__
from diki.backbone import encoder


def test_learn_makes_the_bank_and_reports_accuracy_beside_zero_shot(cli, siglip, data, tmp_path):
    run = cli("learn", tmp_path / "new", data / "warm", "--backbone", siglip)
    assert run.code == 0
    assert "Learned warm: 3 classes from 30 images" in run.out
    assert " held-out images: 100.0% (zero-shot: " in run.out
    report = cli("learn", tmp_path / "new", data / "cold", "--method", "ridge", "--json").json
    assert (report["task"], report["held_out"], report["accuracy"]) == ("cold", 30, 1)
    assert list(report) == [
        *("task", "method", "classes", "images", "held_out", "accuracy", "zero_shot_accuracy"),
        *("seconds", "warnings", "accuracy_interval", "groups", "without_branch", "device"),
        *("balanced_accuracy", "recall", "worst", "frozen_accuracy", "version", "previous_version"),
        *("previous_accuracy", "compared", "disagreed", "versions_deleted"),
    ]
    tasks = cli("tasks", tmp_path / "new", "--json").json
    assert report["version"] == tasks[0].pop("version") != tasks[1].pop("version")
    assert tasks == [
        {"name": "cold", "method": "ridge", "classes": ["blue", "navy", "teal"], "images": 30},
        {"name": "warm", "method": "diki-plus", "classes": ["orange", "pink", "red"], "images": 30},
    ]


def test_predict_prints_the_documented_keys(cli, bank, data):
    rows = cli("predict", bank.path, data / "warm/test/red", "--format", "jsonl", "--top", 2).rows
    assert len(rows) == 5
    assert " ".join(rows[0]) == "image task label score familiar top novelty region version"
    assert rows[0]["top"][0] == {"label": "red", "score": rows[0]["score"]}
    assert len(rows[0]["top"]) == 2


def test_the_table_shows_a_foreign_image_as_unknown(cli, bank, data):
    assert cli("predict", bank.path, data / "plants/test/lime").out.count("unknown") == 5


def test_the_table_gives_a_zero_shot_answer_as_the_label(cli, bank, data):
    file = data / "plants/test/lime/000.png"
    (found,) = bank.predict(file, labels=["piano", "zebra"])
    run = cli("predict", bank.path, file, "--label", "piano", "--label", "zebra", "--top", 1)
    *shown, score = run.out.splitlines()[1].split()[1:]
    assert shown == ["unknown", "(zero-shot)", found.label]
    assert float(score) == pytest.approx(found.score, abs=0.02)


def test_predict_reads_paths_from_standard_input(cli, bank, data, monkeypatch):
    paths = [str(path) for path in (data / "cold/test/blue").iterdir()]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(paths).encode())))
    rows = cli("predict", bank.path, "-", "--format", "jsonl").rows
    assert [row["image"] for row in rows] == paths


def test_predictions_stream_from_an_endless_source(bank):
    image = tiny.images("warm")[0]
    assert next(bank.iter_predict(image for _ in iter(int, 1))).label == "red"


def test_evaluate_prints_each_class_and_writes_a_page(cli, bank, data, tmp_path):
    result = cli("evaluate", bank.path, data / "warm", "--json").json
    assert (result["images"], result["accuracy"], len(result["per_class"])) == (15, 1, 3)
    swapped = [(image, "pink") for image in tiny.images("warm", 2)]
    test = tiny.write_folders(tmp_path / "<b>", swapped)
    run = cli("evaluate", bank.path, test, "--report", tmp_path / "page.html")
    assert "Accuracy on 6 images: 33.3%" in run.out
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/jpeg") == 4
    assert "of &lt;b&gt;" in page and "of <b>" not in page


@pytest.fixture
def spoiled(data, tmp_path):
    root = shutil.copytree(data / "plants/train", tmp_path / "plants")
    whole = next((root / "lime").iterdir()).read_bytes()
    for name, content in {"cut.png": whole[:300], "empty.jpg": b"", "page.jpg": b"<p>"}.items():
        (root / "lime" / name).write_bytes(content)
    return root


def test_learn_names_every_unreadable_file_at_once_or_skips_them(cli, bank, spoiled):
    run = cli("learn", bank.path, spoiled)
    assert run.code == 1
    assert all(word in run.err for word in ("cut.png", "empty.jpg", "page.jpg", "--skip-unread"))
    assert len(bank.tasks()) == 2
    run = cli("learn", bank.path, spoiled, "--skip-unreadable", "--json")
    assert (run.code, run.json["images"]) == (0, 20)
    assert "cut.png" in run.err


def test_predict_gives_each_unreadable_file_its_own_row(cli, bank, spoiled):
    (spoiled / "none").mkdir()
    given = (spoiled / name for name in ("lime", "none", "gone.png"))
    run = cli("predict", bank.path, *given, "--format", "jsonl")
    assert run.code == 1
    assert [list(row) for row in run.rows[10:]] == [["image", "error"]] * 5
    assert all(row["label"] for row in run.rows[:10])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("learn BANK DATA/plants --template photo", 2, "has no {}"),
        ("learn BANK DATA/plants --method lora", 2, "diki-plus, ridge, diki"),
        ("learn BANK DATA/plants --task ../out", 2, "cannot name a task"),
        ("learn BANK DATA/plants --task WARM", 1, "ignores case"),
        ("learn BANK DATA/plants --precision int4", 2, "fp32, bf16, fp16, int8"),
        ("predict BANK DATA/warm --precision int8 --device cuda", 2, "int8 runs on the cpu"),
        ("export BANK warm warm.pt", 2, "ends in .onnx"),
        ("export BANK hot hot.onnx", 1, "no task 'hot'"),
        ("learn BANK DATA/plants --device tpu", 2, "no device 'tpu'"),
        ("learn BANK DATA/plants --epochs 0", 2, "--epochs"),
        ("learn BANK DATA/warm", 1, "`diki update`, choose another name with --task, or learn"),
        ("learn BANK DATA/nowhere", 1, "does not exist"),
        ("learn BANK DATA/warm/train/red", 1, "No images"),
        ("learn DATA/warm BANK", 1, "is not a bank, and holds other things"),
        ("predict BANK DATA/warm --task hot", 1, "no task 'hot'. Its tasks are 'cold', 'warm'"),
        ("predict BANK DATA/warm --task warm --label red", 2, "not both"),
        ("predict BANK DATA/warm --label " + "x" * 501, 2, "the limit is 500"),
        ("predict DATA DATA/warm", 1, "is not a bank"),
        ("evaluate BANK DATA/plants", 1, "No class of"),
        ("explain BANK DATA/warm --out maps.jpg", 2, ".png"),
        ("remove BANK ../bank", 1, "has no task"),
    ],
)
def test_a_refusal_names_its_cause(cli, bank, data, arguments, code, message):
    words = arguments.split()
    run = cli(*(w.replace("BANK", str(bank.path)).replace("DATA", str(data)) for w in words))
    assert (run.code, run.out) == (code, "")
    assert message in run.err


def test_one_class_is_no_task_for_the_papers_method(cli, bank, tmp_path):
    tiny.write_folders(tmp_path / "one", tiny.pairs("warm")[:5])
    assert "only one class" in cli("learn", bank.path, tmp_path / "one", "--method", "diki").err


def test_too_many_classes_are_refused_before_any_image_is_read(cli, bank, tmp_path):
    rows = (f"{n}.png,class {n}" for n in range(10_001))
    (tmp_path / "big.csv").write_text("\n".join(["path,label", *rows]))
    assert "more than 10,000 labels" in cli("learn", bank.path, tmp_path / "big.csv").err


def test_running_out_of_memory_names_the_option_that_helps(cli, bank, data, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(encoder, "frozen_pass", exhausted)
    run = cli("predict", bank.path, data / "warm")
    assert run.code == 1 and "--batch-size" in run.err


def test_labels_stay_text_in_csv_and_in_the_terminal(cli, bank, data):
    asked = ("predict", bank.path, data / "warm/test/red", "--label")
    rows = csv.DictReader(io.StringIO(cli(*asked, "=1+1", "--format", "csv").out))
    assert {row["label"] for row in rows} == {"'=1+1"}
    assert "[red]x\\x1b[2J" in cli(*asked, "[red]x\x1b[2J").out


def test_a_label_that_the_console_cannot_encode_is_spelled_out(cli, bank, data, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli("predict", bank.path, data / "warm/test/red", "--label", "猫").code == 0
    assert b"\\u732b" in console.buffer.getvalue()


def test_a_missing_extra_prints_its_install_line(cli, bank, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    run = cli("serve", bank.path)
    assert run.code == 1 and 'pip install ".[serve]"' in run.err


def test_the_demo_keeps_its_promises(cli, siglip):
    run = cli("demo", "--backbone", siglip)
    assert run.code == 0
    assert run.out.count("the very same labels and scores") == 2


def test_version_and_completion(cli):
    assert cli("--version").out == f"diki {__version__}\n"
    assert "--install-completion" in cli("--help").out


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "diki", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_and_tasks_do_not_import_torch(bank):
    for arguments in (["--help"], ["tasks", bank.path]):
        assert {"typer", "torch"} & imports_of(*arguments) == {"typer"}


@pytest.mark.slow
def test_predicting_taught_labels_loads_no_tokenizer(bank, data):
    loaded = imports_of("predict", bank.path, data / "warm/test/red")
    assert {"torch", "transformers", "matplotlib", "sklearn"} & loaded == {"torch"}


@pytest.mark.slow
def test_a_backbone_that_is_not_cached_says_so_offline(data, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "diki", "learn", tmp_path / "bank", data / "warm"]
    done = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert done.returncode == 1
    assert "is not cached" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "bank").exists()


def test_a_report_never_overwrites_a_table(cli, bank, data, tmp_path):
    (table := tmp_path / "labels.csv").write_text("path,label")
    run = cli("evaluate", bank.path, data / "warm", "--report", table)
    assert run.code == 2 and ".html" in run.err and table.read_text() == "path,label"
