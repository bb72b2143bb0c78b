import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ttest_rel

from diki.bench import Candidates
from diki.bench.registry import choose
from diki.bench.studies.catalogue import STUDIES
from diki.bench.studies.interference import climb, descend
from diki.bench.studies.paired import difference


@pytest.fixture
def study(bench_cli, protocol, tmp_path):
    def run(name, *words):
        done = bench_cli("study", name, "--protocol", protocol, *words)
        assert done.code == 0, done.err
        result = json.loads((tmp_path / f"out/studies/{name}.json").read_text())
        return result, {arm["label"]: arm for arm in result["arms"]}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_its_figures_and_joins_the_report(study, cli, protocol, tmp_path, name):
    text = protocol.read_text().replace("iterations = 12", "iterations = 1")
    text = text.replace("steps = 12", "steps = 4")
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
def test_interference_chooses_each_rate_without_the_test_images(study):
    result, arms = study("interference", "--seed", 0, "--seed", 1)
    searched = [run for run in result["runs"] if run["protocol"] == "toy-val"]
    assert {tuple(run["tasks"]) for run in searched} == {("cold",)}
    for arm in (arm for label, arm in arms.items() if label != "zero-shot"):
        tried, losses = dict(arm["validation"]), dict(arm["worst_loss"])
        assert len(tried) >= 3 and tried[max(losses)] == max(tried.values())
        assert losses[arm["learning_rate"]["mean"]] == min(losses.values())
    contrasts = {each["label"]: each for each in result["contrasts"]}
    gain = contrasts["residual, zero start, less zero-shot"]["last"]
    last = [arms[name]["last"]["mean"] for name in ("residual, zero start", "zero-shot")]
    assert gain["mean"] == pytest.approx(last[0] - last[1])
    assert gain["low"] < gain["mean"] < gain["high"] and gain["mean"] > 10
    assert arms["residual, zero start, authors' gate"]["last"] == arms["zero-shot"]["last"]


def test_the_forms_start_from_the_same_keys_and_only_the_residual_one_from_zero_shot(new_bench):
    bench, keys, cosines = new_bench(), [], []
    for residual in (False, True):
        changes = {"residual": residual, "zero_start": True, "steps": 1, "learning_rate": 1e-9}
        method = bench.method(choose("either-form", None, changes), 0)
        method.learn(task := bench.training_task(0, method))
        method.taught.append(task)
        keys.append(method.state["0.image.keys"])
        with torch.no_grad():
            cosines.append(method.scores(task.images, Candidates(task.classes, task.template)))
    frozen = method.zero_shot(task.images, Candidates(task.classes, task.template))
    torch.testing.assert_close(*keys)
    torch.testing.assert_close(cosines[1], frozen / bench.backbone.scale, atol=1e-4, rtol=0)
    assert (cosines[0] - cosines[1]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(0.03, [0.01, 0.03, 0.1]), (0.1, [0.01, 0.03, 0.1, 0.3]), (9, [0.01, 0.03, 0.1, 0.3, 1.0])],
)
def test_the_search_for_a_rate_ends_with_both_neighbours_of_the_best(peak, tried):
    assert list(climb(lambda rate: -9 * abs(np.log(rate / peak)))) == tried


def test_the_search_goes_on_past_rates_that_all_learn_nothing():
    assert 1.0 in climb(lambda rate: 50 if rate == 1 else 17)


@pytest.mark.parametrize(
    ("losses", "tried"),
    [
        ({0.03: 0.1}, [0.03]),
        ({0.03: 2.3, 0.01: 1.0, 0.003: 0.1}, [0.03, 0.01, 0.003]),
        ({0.03: 1.0, 0.01: 1.5}, [0.03, 0.01]),
    ],
)
def test_a_rate_is_lowered_until_training_converges_or_gets_worse(losses, tried):
    assert list(descend(losses.__getitem__, 0.03)) == tried


def run_of(*rows):
    return {"tasks": list("abc")[: len(rows[0])], "right": rows}


def test_a_difference_counts_tasks_and_stages_as_the_metrics_do():
    ours = run_of(["00", "10", "1111"], ["00", "00", "0000"], ["11", "10", "1000"])
    none = run_of(*[["00", "00", "0000"]] * 3)
    assert difference([[ours]], [[none]], "transfer")["mean"] == (50 + (100 + 0) / 2) / 2
    assert difference([[ours]], [[none]], "last")["mean"] == pytest.approx((100 + 50 + 25) / 3)


def test_an_interval_is_the_paired_t_tests_if_only_images_or_only_seeds_vary():
    ours, theirs = "1101111011", "1001010011"
    images = difference([[run_of([ours])]], [[run_of([theirs])]], "last")
    expected = ttest_rel(*([100 * int(x) for x in each] for each in (ours, theirs)))
    assert [images["low"], images["high"]] == pytest.approx(expected.confidence_interval())
    runs = [run_of([right]) for right in ("1111", "1111", "0000")]
    seeds = difference([runs], [[run_of(["0000"])] * 3], "last")
    expected = ttest_rel([100, 100, 0], [0, 0, 0])
    assert [seeds["low"], seeds["high"]] == pytest.approx(expected.confidence_interval())
