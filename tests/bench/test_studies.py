import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ttest_1samp

from diki.bench import Candidates
from diki.bench.methods.prompts import either_form
from diki.bench.registry import choose
from diki.bench.studies.catalogue import STUDIES
from diki.bench.studies.interference import curve, gap, interval


@pytest.fixture
def study(bench_cli, protocol, tmp_path):
    def run(name, *words):
        done = bench_cli("study", name, "--protocol", protocol, *words)
        assert done.code == 0, done.err
        result = json.loads((tmp_path / f"out/studies/{name}.json").read_text())
        return result, {arm["label"]: arm for arm in result["arms"]}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"main"}))
def test_a_study_writes_its_figures_and_joins_the_report(study, cli, protocol, tmp_path, name):
    text = protocol.read_text().replace("iterations = 12", "iterations = 1")
    protocol.write_text("shots = 6" + text.replace("epochs = 3", "epochs = 1"))
    result, arms = study(name)
    assert len(arms) > 1
    trained = [arm for label, arm in arms.items() if label != "zero-shot"]
    assert all(arm[m]["mean"] is not None for arm in trained for m in result["metrics"])
    assert Image.open(tmp_path / f"out/studies/{name}.png").width > 400
    assert cli("bench", "report", tmp_path / "out").code == 0
    assert f"Study: {name}" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_a_gate_fixed_at_zero_is_zero_shot(study, bench_cli, protocol, tmp_path):
    _, arms = study("gate")
    bench_cli("run", protocol, "--method", "zero-shot")
    frozen = json.loads((tmp_path / "out/toy/zero-shot/seed-0.json").read_text())["matrix"][0]
    assert [arms["fixed at 0"][metric]["mean"] for metric in ("learned", "transfer")] == frozen
    assert arms["fixed at 1"]["learned"]["mean"] > frozen[0]


@pytest.mark.slow
def test_several_seeds_give_a_spread_and_one_file(study, tmp_path):
    result, arms = study("sharing", "--seed", 0, "--seed", 1)
    lasts = np.reshape([run["last"] for run in result["runs"]], (len(arms), 2))
    spreads = [arm["last"]["std"] for arm in arms.values()]
    assert any(spreads) and spreads == pytest.approx(lasts.std(1, ddof=1).tolist())
    assert [run["settings"]["seed"] for run in result["runs"]] == [0, 1] * len(arms)
    written = {file.name for file in (tmp_path / "out/studies").iterdir()}
    assert written == {"sharing.json", "sharing.png"}


@pytest.mark.slow
def test_an_arm_names_the_machine_that_ran_it_and_not_the_one_that_resumed(study, tmp_path):
    study("sharing")
    for file in (tmp_path / "out/.cache/studies/sharing").rglob("seed-0.json"):
        run = json.loads(file.read_text())
        file.write_text(json.dumps(run | {"hardware": {"device": "another machine"}}))
    _, arms = study("sharing")
    assert arms["shared"]["devices"] == ["another machine"]


@pytest.mark.slow
def test_interference_tests_every_run_from_its_start_on_and_goes_on_after_a_stop(
    study, monkeypatch
):
    result, arms = study("interference", "--seed", 0, "--seed", 1)
    assert len(result["runs"]) == 2 * 12 and {run["task"] for run in result["runs"]} == {"cold"}
    steps = {tuple(each["step"] for each in run["checkpoints"]) for run in result["runs"]}
    assert steps == {(0, 1, 2, 3, 6, 12)}
    best = max(arm["learned"]["mean"] for label, arm in arms.items() if "residual" in label)
    assert best > arms["zero-shot"]["learned"]["mean"] + 10
    monkeypatch.delattr(either_form, "_train")
    assert study("interference", "--seed", 0, "--seed", 1)[0] == result


def test_from_a_zero_start_only_the_residual_form_is_the_frozen_model(new_bench):
    bench = new_bench()
    method = bench.method(choose("zero-shot"), 0)
    task = bench.training_task(0, method)
    logits = method.zero_shot(task.images, Candidates(task.classes, task.template))
    frozen = float(torch.nn.functional.cross_entropy(logits, task.targets))

    def first_loss(residual):
        recipe = either_form.Recipe(residual, 0.0, False, 0.1, 1, len(task.images))
        return either_form.checkpoints(method.setup, task, recipe, [])[1]["loss"]

    assert first_loss(True) == pytest.approx(frozen, abs=1e-3)
    assert first_loss(False) != pytest.approx(frozen, abs=1e-2)


def test_a_curve_is_the_mean_of_the_runs_where_they_first_reach_each_level():
    run = [(30, 90), (60, 60), (40, 99), (80, 19)]
    assert curve([run], np.array([20, 45, 60, 70])).tolist() == [90, 75, 60, 39]
    assert curve([run, [(30, 50), (50, 50)]], np.array([40, 60])).tolist() == [65, 60]


def test_no_form_wins_by_having_learned_less():
    ours = [[(20, 90), (80, 60)]]
    assert gap(20, ours, [[(20, 90), (40, 80)]]) == pytest.approx(0)  # the same line, cut short
    assert gap(20, ours, [[(20, 90), (40, 60)]]) == pytest.approx(10)  # from 0 at the start to 20
    assert gap(20, ours, [[(20, 90), (25, 10)]]) is None


def test_harm_before_the_first_step_counts():
    assert gap(20, [[(20, 90), (80, 60)]], [[(20, 50), (80, 60)]]) == pytest.approx(20)


def test_no_form_wins_by_varying_more():
    steady = [[(20, 80), (80, 50)]] * 3
    assert gap(20, steady, [[(20, 80), (80, end)] for end in (30, 50, 70)]) == pytest.approx(0)


def test_an_interval_is_the_t_tests():
    found, expected = interval([3, -1, 8, 4]), ttest_1samp([3, -1, 8, 4], 0).confidence_interval()
    assert [found["low"], found["high"]] == pytest.approx(expected)
    assert interval([3]) == {"mean": 3} and interval([]) == {"mean": None}
