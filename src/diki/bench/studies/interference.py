"""The paper's central claim, with all else held equal and an interval for each difference."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from diki.bench.report.charts import study_chart
from diki.bench.runner import Bench
from diki.bench.studies.base import Arm, Result, Study
from diki.bench.studies.paired import difference

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_NOISE = 4  # points: about the standard error of one validation run
_CONVERGED = 0.5  # a training loss. Chance is 2.3 with ten classes


def _arm(label: str, *, residual: bool, zero_start: bool) -> Arm:
    return Arm(label, "either-form", {"residual": residual, "zero_start": zero_start})


def _changed(arm: Arm, label: str, **changes: object) -> Arm:
    return replace(arm, label=label, changes={**arm.changes, **changes})


ARMS = (
    FROZEN := Arm("zero-shot", "zero-shot"),
    PREPENDED := _arm("prepended, random start", residual=False, zero_start=False),
    PREPENDED_0 := _arm("prepended, zero start", residual=False, zero_start=True),
    RESIDUAL := _arm("residual, random start", residual=True, zero_start=False),
    RESIDUAL_0 := _arm("residual, zero start", residual=True, zero_start=True),
    PREPENDED_GATED := _changed(PREPENDED_0, "prepended, zero start, gated", gate="fitted"),
    RESIDUAL_GATED := _changed(RESIDUAL_0, "residual, zero start, gated", gate="fitted"),
    SOFT := _changed(RESIDUAL_0, "residual, zero start, soft gate", gate="fitted", soft=True),
    _changed(RESIDUAL_0, "residual, zero start, authors' gate", gate="coded", soft=True),
)
_CONTRASTS = {
    "residual less prepended, random start": ([RESIDUAL], [PREPENDED]),
    "residual less prepended, zero start": ([RESIDUAL_0], [PREPENDED_0]),
    "residual less prepended, gated": ([RESIDUAL_GATED], [PREPENDED_GATED]),
    "zero less random start, prepended": ([PREPENDED_0], [PREPENDED]),
    "zero less random start, residual": ([RESIDUAL_0], [RESIDUAL]),
    "the second of those less the first": ([RESIDUAL_0, PREPENDED], [RESIDUAL, PREPENDED_0]),
    "prepended, zero start, less zero-shot": ([PREPENDED_0], [FROZEN]),
    "residual, zero start, less zero-shot": ([RESIDUAL_0], [FROZEN]),
    "gated less ungated, prepended": ([PREPENDED_GATED], [PREPENDED_0]),
    "gated less ungated, residual": ([RESIDUAL_GATED], [RESIDUAL_0]),
    "soft gate less on-or-off gate": ([SOFT], [RESIDUAL_GATED]),
}
_PAIRED = ("transfer", "last")


class InterferenceStudy(Study):
    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        validation, runs, arms = first_task_on_validation(bench), {}, []
        validation.results = bench.results
        for arm in self.arms:
            rate, tried = (None, {}) if arm is FROZEN else self.rate(bench, validation, arm)
            runs[arm.label] = [self._run(bench, with_rate(arm, rate), seed) for seed in seeds]
            chosen = {"learning_rate": {"mean": rate, "std": None}} | tried
            arms.append(arm.summary(runs[arm.label], self.metrics) | chosen)
        contrasts = []
        for label, sides in _CONTRASTS.items():
            plus, minus = ([runs[arm.label] for arm in side] for side in sides)
            contrasts.append({"label": label} | {m: difference(plus, minus, m) for m in _PAIRED})
        title = f"{self.title(bench)}: differences in points, with 95% intervals"
        return {"arms": arms, "contrasts": contrasts}, study_chart(title, contrasts, _PAIRED)

    def rate(self, bench: Bench, validation: Bench, arm: Arm) -> tuple[float, Result]:
        """The arm's rate, and what seed 0 gave at each rate tried. No test accuracy is read."""
        ungated = replace(arm, changes={n: arm.changes[n] for n in ("residual", "zero_start")})

        def accuracy(rate: float) -> float:
            choice = with_rate(ungated, rate).choice(validation)
            return float(validation.run(choice, folder=self.folder(validation))["last"])

        def worst_loss(rate: float) -> float:
            by_task = self._run(bench, with_rate(ungated, rate), 0)["losses"]
            return float(max(quarters[-1] for quarters in by_task))

        accuracies = climb(accuracy)
        losses = descend(worst_loss, best_rate(accuracies))
        tried = {"validation": [*accuracies.items()], "worst_loss": [*losses.items()]}
        return min(losses, key=losses.__getitem__), tried

    def _run(self, bench: Bench, arm: Arm, seed: int) -> Result:
        return bench.run(arm.choice(bench), seed, folder=self.folder(bench), by_image=True)


def climb(accuracy: Callable[[float], float]) -> dict[float, float]:
    """From the middle of `RATES`, until the best has both its neighbours.

    It also goes on upward while the highest rate is about as good as the best, so that an arm which
    learns nothing at low rates gets its chance.
    """
    tried: dict[float, float] = {}
    first = last = len(RATES) // 2
    while new := [rate for rate in RATES[max(first - 1, 0) : last + 2] if rate not in tried]:
        tried |= {rate: accuracy(rate) for rate in new}
        best = best_rate(tried)
        first = RATES.index(best)
        last = RATES.index(max(tried) if tried[max(tried)] > tried[best] - _NOISE else best)
    return dict(sorted(tried.items()))


def descend(loss: Callable[[float], float], start: float) -> dict[float, float]:
    """Down from `start`, until training converges or a lower rate no longer helps.

    A rate that suits the validated task can be too high for another one.
    """
    tried: dict[float, float] = {}
    for rate in reversed(RATES[: RATES.index(start) + 1]):
        tried[rate] = loss(rate)
        if tried[rate] < _CONVERGED or tried[rate] > min(tried.values()):
            break
    return tried


def best_rate(tried: dict[float, float]) -> float:
    """On a tie, the lowest."""
    return max(sorted(tried), key=tried.__getitem__)


def with_rate(arm: Arm, rate: float | None) -> Arm:
    return arm if rate is None else _changed(arm, arm.label, learning_rate=rate)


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
