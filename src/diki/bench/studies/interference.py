"""The paper's central claim: having learned as much, residual attention keeps more Transfer.

Each task of the protocol's first half is learned alone, from the frozen model and with no gate. The
second half stays unseen. A checkpoint gives a point: its accuracy on the learned task, and its mean
accuracy on the unseen ones. `benchmarks/interference.md` has the design and its reasons.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
from scipy.stats import t

from diki.bench.datasets.tasks import TaskData
from diki.bench.methods.base import Setup, TrainingTask
from diki.bench.methods.prompts.either_form import Recipe, Sample, checkpoints
from diki.bench.metrics import spread
from diki.bench.records import filled
from diki.bench.runner import Bench
from diki.bench.studies.base import Result, Study
from diki.errors import UsageError
from diki.model.training import check_positive
from diki.review.figures import literal, new_figure, png

Point = tuple[float, float]  # the accuracy on the learned task, and Transfer
Trace = Sequence[Point]  # a run's checkpoints, from before its first step
_RATE_PER_IMAGE = 5 / 128  # the paper's rate, for each image of a step
# Under SGD, a prefix learns at about this many times a branch's rate, since it starts with little
# of the attention.
_PREFIX_FACTOR = 100
_ADAM_RATE = 0.003
_LEVELS = 50
_LEAST_LEARNED = 10  # points over zero-shot


@dataclass(frozen=True)
class Schedule:
    """A protocol's table `interference` changes these. The first two are the paper's."""

    epochs: int = 10
    images_per_step: int = 128
    unseen_images: int = 1000  # of each unseen task, drawn anew for each task that is learned

    def __post_init__(self) -> None:
        check_positive(self, "epochs", "images_per_step", "unseen_images")


@dataclass(frozen=True)
class Setting:
    """What is tried in both forms."""

    value_bound: float = 0.0
    factor: float = 1.0  # on the form's rate
    adam: bool = False

    def recipe(self, residual: bool, schedule: Schedule) -> Recipe:
        rate = self.factor * _RATE_PER_IMAGE * schedule.images_per_step
        rate = _ADAM_RATE if self.adam else rate * (1 if residual else _PREFIX_FACTOR)
        steps = schedule.epochs, schedule.images_per_step
        return Recipe(residual, self.value_bound, self.adam, rate, *steps)


_FORMS = {"prepended": False, "residual": True}
_ZERO, _SMALL, _LARGE, _ADAM = Setting(), Setting(0.01), Setting(1.0), Setting(adam=True)
_RATES = (Setting(factor=1 / 4), _ZERO, Setting(factor=4))
_SETTINGS = (*_RATES, _SMALL, _LARGE, _ADAM)
Side = tuple[bool, Sequence[Setting]]  # a form, and the runs that make up its curve
# The first is the test of the claim.
_CONTRASTS: dict[str, tuple[Side, Side]] = {
    "residual less prepended: zero start, three rates": ((True, _RATES), (False, _RATES)),
    **{
        f"residual less prepended: zero start, {name} rate": ((True, [it]), (False, [it]))
        for name, it in zip(("low", "middle", "high"), _RATES, strict=True)
    },
    "residual less prepended: values within 0.01": ((True, [_SMALL]), (False, [_SMALL])),
    "residual less prepended: values within 1": ((True, [_LARGE]), (False, [_LARGE])),
    "residual less prepended: zero start, Adam": ((True, [_ADAM]), (False, [_ADAM])),
    "residual from zero less prepended within 1": ((True, [_ZERO]), (False, [_LARGE])),
    "residual: zero start less values within 0.01": ((True, [_ZERO]), (True, [_SMALL])),
    "residual: zero start less values within 1": ((True, [_ZERO]), (True, [_LARGE])),
    "prepended: zero start less values within 1": ((False, [_ZERO]), (False, [_LARGE])),
}


@dataclass(frozen=True)
class Trial:
    """Every run on one task with one seed. They are all tested on the same images."""

    task: str
    seed: int
    frozen: Point
    runs: dict[tuple[bool, Setting], list[Result]]

    def traces(self, side: Side) -> list[Trace]:
        residual, settings = side
        return [[_point(it["accuracies"]) for it in self.runs[residual, each]] for each in settings]


class InterferenceStudy(Study):
    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        given = bench.protocol.settings.get("interference", {})
        schedule = filled(Schedule, given, "The study interference")
        half = len(bench.tasks) // 2
        learned, unseen = bench.tasks[:half], bench.tasks[half:]
        if not learned:
            raise UsageError("The study needs a task to learn and one to stay unseen. Add a task.")
        by_task = [
            [_trial(bench, task, unseen, seed, schedule) for seed in seeds] for task in learned
        ]
        trials = [trial for its in by_task for trial in its]
        contrasts = [_contrast(label, by_task, *sides) for label, sides in _CONTRASTS.items()]
        result = {
            "settings": asdict(schedule),
            "arms": _arms(trials, schedule),
            "contrasts": contrasts,
            "runs": [run for trial in trials for run in _stored(trial, schedule)],
        }
        return result, _figure(self.title(bench), trials)


def curve(runs: Sequence[Trace], levels: np.ndarray) -> np.ndarray:
    """Transfer where each level of accuracy is first reached, as a mean of the runs that reach it.

    No point is picked by its Transfer, which would favour the form that varies more.
    """
    return np.nanmean([[_first_at(run, level) for level in levels] for run in runs], axis=0)


def _first_at(run: Trace, level: float) -> float:
    for before, after in pairwise([run[0], *run]):
        if after[0] >= level:
            accuracies, transfers = zip(before, after, strict=True)
            return float(np.interp(level, accuracies, transfers))
    return math.nan


def gap(zero_shot: float, ours: Sequence[Trace], theirs: Sequence[Trace]) -> float | None:
    """The mean height of one curve over another, from zero-shot to the accuracy that both reach.

    It is None if one of them learned too little to tell.
    """
    reached = min(_peak(ours), _peak(theirs))
    if reached < zero_shot + _LEAST_LEARNED:
        return None
    levels = np.linspace(zero_shot, reached, _LEVELS)
    return float((curve(ours, levels) - curve(theirs, levels)).mean())


def _peak(runs: Sequence[Trace]) -> float:
    return max(accuracy for run in runs for accuracy, _ in run)


def interval(values: Sequence[float]) -> dict[str, float | None]:
    """The mean and, of two values or more, Student's 95% interval."""
    mean, deviation = spread(values).values()
    if mean is None or deviation is None:
        return {"mean": mean}
    half = float(t.ppf(0.975, len(values) - 1)) * deviation / len(values) ** 0.5
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _trial(
    bench: Bench, task: TaskData, unseen: Sequence[TaskData], seed: int, schedule: Schedule
) -> Trial:
    setup, draw = bench.setup(seed), random.Random(f"{task.name} {seed}")
    samples = [_sample(setup, task, range(len(task.test)))]
    for other in unseen:
        count = len(other.test)
        rows = draw.sample(range(count), min(count, schedule.unseen_images))
        samples.append(_sample(setup, other, sorted(rows)))
    training = TrainingTask(task.name, task.template, task.train, None, setup.images(task.train))
    runs = {
        (residual, each): checkpoints(setup, training, each.recipe(residual, schedule), samples)
        for each in _SETTINGS
        for residual in _FORMS.values()
    }
    frozen = [
        it.accuracy(it.images.frozen.embedding, bench.backbone.encode_texts(it.prompts))
        for it in samples
    ]
    return Trial(task.name, seed, _point(frozen), runs)


def _sample(setup: Setup, task: TaskData, rows: Sequence[int]) -> Sample:
    data = task.test.take(list(rows))
    return Sample(setup.images(data), list(data.targets), data.prompts(task.template))


def _point(accuracies: Sequence[float]) -> Point:
    return accuracies[0], fmean(accuracies[1:])


def _contrast(label: str, by_task: Sequence[Sequence[Trial]], ours: Side, theirs: Side) -> Result:
    """Tasks differ more than seeds do, so each task counts once, by the mean of its seeds."""
    gaps = {
        its[0].task: spread([gap(it.frozen[0], it.traces(ours), it.traces(theirs)) for it in its])
        for its in by_task
    }
    found = {task: each["mean"] for task, each in gaps.items() if each["mean"] is not None}
    counted = {"by_task": found, "tasks": {"mean": len(found)}}
    return {"label": label, "transfer": interval(list(found.values()))} | counted


def _arms(trials: Sequence[Trial], schedule: Schedule) -> list[Result]:
    """Where each recipe ends, with its spread over the trials."""

    def arm(label: str, ends: Sequence[Point], losses: Sequence[float] = ()) -> Result:
        learned, transfer = zip(*ends, strict=True)
        figures = {"learned": learned, "transfer": transfer, "training_loss": losses}
        return {"label": label} | {name: spread(values) for name, values in figures.items()}

    arms = [arm("zero-shot", [trial.frozen for trial in trials])]
    for form, residual in _FORMS.items():
        for setting in _SETTINGS:
            last = [trial.runs[residual, setting][-1] for trial in trials]
            start = f"within {setting.value_bound:g}" if setting.value_bound else "zero start"
            rate = setting.recipe(residual, schedule).rate
            label = f"{form}, {start}, {'Adam' if setting.adam else 'SGD'} {rate:.3g}"
            ends = [_point(it["accuracies"]) for it in last]
            arms.append(arm(label, ends, [it["loss"] for it in last]))
    return arms


def _stored(trial: Trial, schedule: Schedule) -> list[Result]:
    about = {"task": trial.task, "seed": trial.seed, "zero_shot": trial.frozen}
    return [
        about | asdict(setting.recipe(residual, schedule)) | {"checkpoints": found}
        for (residual, setting), found in trial.runs.items()
    ]


def _figure(title: str, trials: Sequence[Trial]) -> bytes:
    """A panel for each trial, with the points and curves of the first contrast."""
    columns = min(len(trials), 4)
    rows = math.ceil(len(trials) / columns)
    figure = new_figure(2 + 2.6 * columns, 1 + 2.6 * rows)
    for at, trial in enumerate(trials):
        axes = figure.add_subplot(rows, columns, at + 1)
        for (form, residual), colour, marker in zip(
            _FORMS.items(), ("C1", "C0"), "so", strict=True
        ):
            runs = trial.traces((residual, _RATES))
            levels = np.linspace(min(trial.frozen[0], _peak(runs)), _peak(runs), _LEVELS)
            axes.plot(levels, curve(runs, levels), color=colour)
            points = zip(*(point for run in runs for point in run), strict=True)
            axes.plot(*points, marker, color=colour, alpha=0.5, markersize=4, label=form)
        axes.plot(*trial.frozen, "k*", markersize=9, label="zero-shot")
        axes.set_title(literal(f"{trial.task}, seed {trial.seed}"), fontsize=10)
        axes.set(xlim=(0, 102), ylim=(0, 102))
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.suptitle(literal(title))
    figure.supxlabel("Accuracy on the learned task", fontsize=10)
    figure.supylabel("Transfer: accuracy on the unseen tasks", fontsize=10)
    return png(figure)
