"""The paper's central claim, with all else held equal and an interval for each difference."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from diki.bench.paired import difference
from diki.bench.report.charts import study_chart
from diki.bench.runner import Bench
from diki.bench.studies.base import Arm, Result, Study

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def _arm(label: str, residual: bool, zero_start: bool, gate: str = "none") -> Arm:
    return Arm(label, "either-form", {"residual": residual, "zero_start": zero_start, "gate": gate})


ARMS = (
    ZERO_SHOT := Arm("zero-shot", "zero-shot"),
    PREPENDED := _arm("prepended, random start", False, False),
    PREPENDED_ZERO := _arm("prepended, zero start", False, True),
    RESIDUAL := _arm("residual, random start", True, False),
    RESIDUAL_ZERO := _arm("residual, zero start", True, True),
    _arm("residual, zero start, authors' gate", True, True, "coded"),
    RESIDUAL_GATED := _arm("residual, zero start, fitted gate", True, True, "fitted"),
    PREPENDED_GATED := _arm("prepended, zero start, fitted gate", False, True, "fitted"),
)
_CONTRASTS = {
    "residual less prepended, random start": (RESIDUAL, PREPENDED),
    "residual less prepended, zero start": (RESIDUAL_ZERO, PREPENDED_ZERO),
    "zero less random start, prepended": (PREPENDED_ZERO, PREPENDED),
    "zero less random start, residual": (RESIDUAL_ZERO, RESIDUAL),
    "gate less no gate, residual": (RESIDUAL_GATED, RESIDUAL_ZERO),
    "residual less prepended, both gated": (RESIDUAL_GATED, PREPENDED_GATED),
    "DIKI less prepended prompts": (RESIDUAL_GATED, PREPENDED),
    "DIKI less zero-shot": (RESIDUAL_GATED, ZERO_SHOT),
}


class InterferenceStudy(Study):
    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        validation, runs, arms = first_task_on_validation(bench), {}, []
        for arm in self.arms:
            tried = {} if arm is ZERO_SHOT else self.rates(validation, arm, seeds[0])
            rate = best_rate(tried) if tried else None
            choice, folder = with_rate(arm, rate).choice(bench), self.folder(bench)
            runs[arm.label] = [bench.run(choice, s, folder=folder, by_image=True) for s in seeds]
            chosen = {"learning_rate": {"mean": rate, "std": None}, "validation": [*tried.items()]}
            arms.append(arm.summary(runs[arm.label], self.metrics) | chosen)
        contrasts = [
            {"label": label}
            | {m: difference(runs[one.label], runs[other.label], m) for m in ("transfer", "last")}
            for label, (one, other) in _CONTRASTS.items()
        ]
        title = f"{self.title(bench)}: differences in points, with 95% intervals"
        figure = study_chart(title, contrasts, ("transfer", "last"))
        return {"arms": arms, "contrasts": contrasts}, figure

    def rates(self, validation: Bench, arm: Arm, seed: int) -> dict[float, float]:
        """The accuracy at each rate tried. Training has no gate, so a gate changes no rate."""
        ungated = replace(arm, changes={**arm.changes, "gate": "none"})

        def accuracy(rate: float) -> float:
            choice = with_rate(ungated, rate).choice(validation)
            return float(validation.run(choice, seed, folder=self.folder(validation))["last"])

        return climb(accuracy)


def climb(accuracy: Callable[[float], float]) -> dict[float, float]:
    """From the middle of `RATES`, until both neighbours of the best have been tried."""
    tried: dict[float, float] = {}
    best = len(RATES) // 2
    while new := [rate for rate in RATES[max(best - 1, 0) : best + 2] if rate not in tried]:
        tried |= {rate: accuracy(rate) for rate in new}
        best = RATES.index(best_rate(tried))
    return dict(sorted(tried.items()))


def best_rate(tried: dict[float, float]) -> float:
    """On a tie, the lowest."""
    return max(sorted(tried), key=tried.__getitem__)


def with_rate(arm: Arm, rate: float | None) -> Arm:
    return arm if rate is None else replace(arm, changes={**arm.changes, "learning_rate": rate})


def first_task_on_validation(bench: Bench) -> Bench:
    return Bench(
        replace(bench.protocol, tasks=bench.protocol.tasks[:1]),
        bench.root,
        bench.out,
        bench.backbone.hardware,
        backbone=bench.backbone.checkpoint.name,
        validate=True,
        progress=bench.progress,
    )
