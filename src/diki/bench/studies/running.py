"""A study is its arms' runs, summarised as `studies/NAME.json` and `studies/NAME.png`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from diki import parallel
from diki.bench.machine import describe_machine
from diki.bench.metrics import spread
from diki.bench.registry import Choice, built_in, choose
from diki.bench.report.charts import study_chart
from diki.bench.runner import Bench, write_json
from diki.bench.studies.attention import compare_attention
from diki.bench.studies.catalogue import STUDIES, Arm, Study
from diki.bench.studies.gate_by_size import gate_by_size
from diki.store.atomic import write_whole


def run_study(name: str, bench: Bench, seeds: Sequence[int]) -> dict[str, Any]:
    study, folder = STUDIES[name], bench.out / "studies"
    result: dict[str, Any] = {
        "study": name,
        "varies": study.varies,
        "finding": study.finding,
        "protocol": bench.name,
        "backbone": bench.backbone.checkpoint.name,
        "precision": bench.backbone.hardware.precision,
        "hardware": describe_machine(bench.backbone.hardware),
        "seeds": list(seeds),
        "settings": bench.protocol.settings.get("studies", {}),
        "metrics": list(study.metrics),
        "arms": [_run_arm(name, study, arm, bench, seeds) for arm in study.arms],
    }
    if name == "gate":
        result["gate_by_images"] = gate_by_size(bench, seeds[0])
    if name == "attention":
        choices = (_choice(Arm("", method), bench) for method in ("prefix", "diki"))
        result["arms"], figure = compare_attention(bench, *choices, seed=seeds[0])
        result["metrics"] = ["map_correlation", "transfer"]
    else:
        figure = study_chart(result)
    write_json(folder / f"{name}.json", result)
    parallel.once(lambda: write_whole(folder / f"{name}.png", figure))
    return result


def _run_arm(
    name: str, study: Study, arm: Arm, bench: Bench, seeds: Sequence[int]
) -> dict[str, Any]:
    folder = bench.out / "studies" / name / bench.name
    choice = _choice(arm, bench)
    runs = [bench.run(choice, seed, stop_after=study.stop_after, folder=folder) for seed in seeds]
    runs = [run | {"learned": run["matrix"][0][0]} for run in runs]
    figures = {metric: spread([run[metric] for run in runs]) for metric in study.metrics}
    return {
        "label": arm.label,
        "series": arm.series,
        "outside_data": runs[0]["outside_data"],
    } | figures


def _choice(arm: Arm, bench: Bench) -> Choice:
    """The protocol's `studies` table applies to each method that has such a setting."""
    known = {field.name for field in fields(built_in(arm.method).Options)}
    common = {k: v for k, v in bench.protocol.settings.get("studies", {}).items() if k in known}
    return choose(arm.method, None, common | dict(arm.changes))
