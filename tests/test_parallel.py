"""Two processes under torchrun give the result of one."""

import json
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pandas as pd
import pytest
import tiny

from diki import Bank

pytestmark = pytest.mark.slow
TESTS = str(Path(tiny.__file__).parent)


def in_two_processes(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(*arguments):
    """Run the command, with a branch for every task of diki-plus as in this process."""
    program = "import tiny, diki.cli\nwith tiny.always_trained():\n    diki.cli.main()"
    python = [
        "--no-python",
        sys.executable,
        "-c",
        f"import sys; sys.path += [{TESTS!r}]\n{program}",
    ]
    return in_two_processes(*python, *arguments, "--device", "cpu", "--precision", "fp32")


def test_the_group_does_not_outlive_a_job_that_trains(tmp_path):
    (script := tmp_path / "job.py").write_text(
        dedent("""
            import weakref, torch
            from diki import parallel
            with parallel.joined(torch.device("cpu")):
                group = weakref.ref(torch.distributed.group.WORLD)
                torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
            print("gone" if group() is None else "held")
        """)
    )
    assert in_two_processes(script).count("gone") == 2


@pytest.mark.parametrize("method", ["diki-plus", "diki"])
def test_learn(siglip, empty_bank, tmp_path, method):
    data = tiny.write_folders(tmp_path / "warm", tiny.pairs("warm", 11))  # 33 images
    alone = empty_bank.learn(data, method=method, learning_rate=0.02, images_per_step=13)
    options = ["--method", method, "--learning-rate", 0.02, "--images-per-step", 13, "--json"]
    report = json.loads(torchrun("learn", tmp_path / "two", data, "--backbone", siglip, *options))
    assert (report["images"], report["accuracy"]) == (33, alone.accuracy)
    banks = (Bank.open(tmp_path / "two", **tiny.FP32), empty_bank)
    tiny.assert_same_answers(*(bank.predict(tiny.images("warm"), task="warm") for bank in banks))


def test_predict_shares_the_images_and_goes_on_from_one_process(bank, tmp_path):
    photos = tiny.write_folders(tmp_path / "photos", tiny.pairs("cold", 25, seed=1))
    expected, out = bank.predict(photos), tmp_path / "scores.parquet"
    bank.predict([each.image for each in expected[:10]], out=out)
    program = f"""if True:
        import os, diki.cli, diki.data.images as images
        log, decode = open({str(tmp_path)!r} + "/" + os.environ["RANK"], "w", 1), images.decode
        images.decode = lambda path, *views: log.write("x\\n") and decode(path, *views)
        diki.cli.main()
    """
    words = ["predict", bank.path, photos, "--out", out, "--batch-size", 1, "--precision", "fp32"]
    in_two_processes("--no-python", sys.executable, "-c", program, *words)
    assert [(tmp_path / rank).read_text().count("x") for rank in "01"] == [33, 32]
    table = pd.read_parquet(out)
    assert [*zip(table.image, table.label, strict=True)] == [(e.image, e.label) for e in expected]
    assert [*table.score] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_predict_prints_every_row_once(bank, data):
    rows = torchrun("predict", bank.path, data / "cold/test", "--format", "jsonl").splitlines()
    expected = [each.image for each in bank.predict(data / "cold/test")]
    assert [json.loads(row)["image"] for row in rows] == expected


def test_bench_run(cli, siglip, data, tmp_path):
    (protocol := tmp_path / "toy.toml").write_text("""
        shots = 7
        tasks = [{ name = "warm", data = "warm" }, { name = "cold", data = "cold" }]
        settings.finetuning = { iterations = 4, images_per_step = 5, learning_rate = 1e-3 }
        settings.prompts = { epochs = 1, images_per_step = 5 }
    """)
    methods = ["diki-plus", "rail", "lwf", "dualprompt"]
    words = ["bench", "run", protocol, "--data", data, "--backbone", siglip]
    words += [word for method in methods for word in ("--method", method)]
    torchrun(*words, "--out", tmp_path / "two")
    cli(*words, "--out", tmp_path / "one", "--device", "cpu", "--precision", "fp32")
    for method in methods:
        one, two = (
            json.loads((tmp_path / out / "toy" / method / "seed-0.json").read_text())
            for out in ("one", "two")
        )
        assert (two["matrix"], two["hardware"]["processes"]) == (one["matrix"], 2)


def test_fp16_survives_an_empty_share_and_a_strided_sum(tmp_path):
    (script := tmp_path / "job.py").write_text(
        dedent("""
            import torch
            from diki import parallel
            from diki.backbone.hardware import Hardware
            from diki.model.training import train
            hardware = Hardware.choose("cpu", "fp16")
            with parallel.joined(hardware.device):
                x = torch.ones(2, 3).T.requires_grad_()
                losses = lambda step, rows: iter([x.sum()])
                optimizer, steps = torch.optim.SGD([x], 0.25), [torch.tensor([0])]
                train(optimizer, losses, steps, hardware, schedule=lambda _: 1.0)
            print(x.unique().tolist())
        """)
    )
    assert in_two_processes(script).count("[0.75]") == 2
