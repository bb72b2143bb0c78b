import json

import pytest
from PIL import Image

from diki.bench.studies.catalogue import STUDIES


@pytest.fixture
def study(bench_cli, protocol, tmp_path):
    def run(name, *words):
        done = bench_cli("study", name, "--protocol", protocol, *words)
        assert done.code == 0, done.err
        result = json.loads((tmp_path / f"out/studies/{name}.json").read_text())
        return result, {arm["label"]: arm for arm in result["arms"]}

    return run


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_its_figures_and_joins_the_report(study, cli, protocol, tmp_path, name):
    text = protocol.read_text().replace("iterations = 12", "iterations = 1")
    protocol.write_text("shots = 6" + text.replace("epochs = 3", "epochs = 1"))
    result, arms = study(name)
    assert len(arms) > 1
    assert all(arm[m]["mean"] is not None for arm in arms.values() for m in result["metrics"])
    assert Image.open(tmp_path / f"out/studies/{name}.png").width > 400
    assert cli("bench", "report", tmp_path / "out").code == 0
    assert f"Study: {name}" in (tmp_path / "out/report.html").read_text()


def test_a_gate_fixed_at_zero_is_zero_shot(study, bench_cli, protocol, tmp_path):
    _, arms = study("gate")
    bench_cli("run", protocol, "--method", "zero-shot")
    frozen = json.loads((tmp_path / "out/toy/zero-shot/seed-0.json").read_text())["matrix"][0]
    assert [arms["fixed at 0"][metric]["mean"] for metric in ("learned", "transfer")] == frozen
    assert arms["fixed at 1"]["learned"]["mean"] > frozen[0]


def test_several_seeds_give_a_spread(study):
    _, arms = study("sharing", "--seed", 0, "--seed", 1)
    assert arms["shared"]["last"]["std"] is not None
