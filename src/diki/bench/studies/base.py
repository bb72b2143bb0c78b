"""A study: some arms, each a method with changes. One that needs more derives from `Study`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from diki.bench.metrics import spread
from diki.bench.registry import Choice, built_in, choose
from diki.bench.report.charts import study_chart
from diki.bench.runner import Bench

Result = dict[str, Any]
# ZSCL's outside data, unless a protocol names its own. The first is where CoOp's layout has it.
_REFERENCES = {
    "reference_images": "imagenet/images/train",
    "reference_captions": "conceptual_captions/Validation_GCC-1.1.0-Validation.tsv",
}


@dataclass(frozen=True)
class Arm:
    label: str
    method: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    series: str = ""  # arms of one series are joined by a line in the figure

    def choice(self, bench: Bench) -> Choice:
        """The protocol's `studies` table applies to each method that has such a setting."""
        known = {each.name for each in fields(built_in(self.method).Options)}
        common = bench.protocol.settings.get("studies", {})
        if not _REFERENCES.keys() & bench.protocol.settings.get(self.method, {}).keys():
            common = _REFERENCES | common
        shared = {name: value for name, value in common.items() if name in known}
        return choose(self.method, None, shared | dict(self.changes))

    def summary(self, runs: Sequence[Result], metrics: Sequence[str]) -> Result:
        runs = [run | {"learned": run["matrix"][0][0]} for run in runs]
        devices = sorted({run["hardware"]["device"] for run in runs})  # a study can move machines
        about = {"label": self.label, "series": self.series, "devices": devices}
        figures = {metric: spread([run.get(metric) for run in runs]) for metric in metrics}
        return about | {"outside_data": runs[0]["outside_data"]} | figures


@dataclass(frozen=True)
class Study:
    name: str
    varies: str
    finding: str  # the paper's
    arms: Sequence[Arm] = ()
    metrics: tuple[str, ...] = ("transfer", "last")
    protocol: str = "mtil"
    stop_after: int | None = None
    validate: bool = False

    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        """The result's own keys, with `arms` among them, and its figure as a PNG."""
        arms = self.summaries(bench, seeds)
        return {"arms": arms}, study_chart(self.title(bench), arms, self.metrics)

    def summaries(self, bench: Bench, seeds: Sequence[int]) -> list[Result]:
        def runs(choice: Choice) -> list[Result]:
            folder, stop = self.folder(bench), self.stop_after
            return [bench.run(choice, seed, stop_after=stop, folder=folder) for seed in seeds]

        for arm in self.arms:  # what one of them lacks is said now, not after days of the others
            bench.method(arm.choice(bench), seeds[0])
        return [arm.summary(runs(arm.choice(bench)), self.metrics) for arm in self.arms]

    def folder(self, bench: Bench) -> Path:
        """Where its finished runs are kept, so that a study that is stopped can go on."""
        return bench.out / ".cache" / "studies" / self.name / bench.name

    def title(self, bench: Bench) -> str:
        return self.name if bench.name == self.name else f"{self.name}, on {bench.name}"
