"""Which answers need no person: those that keep a promised accuracy, or a promised miss rate."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diki.data.labels import label_key
from diki.errors import UsageError, listed
from diki.model.answers import Answer
from diki.model.frames import MOST_DEFECTIVE
from diki.model.inspection import CONFIDENCE, Inspection
from diki.model.question import Question
from diki.model.task import Task
from diki.model.trust import with_no_tag

logger = logging.getLogger("diki")


class Thresholds(NamedTuple):
    """What one task's answers must reach. `export` traces the call."""

    confidences: Tensor  # the least for each label, and after tags for an answer with none
    novelties: Tensor  # what an answer of each label must stay below
    warning: str | None

    @property
    def accept_any(self) -> bool:
        return bool((self.confidences.isfinite() & (self.novelties > -math.inf)).any())

    def __call__(self, chosen: Tensor, confidence: Tensor, novelty: Tensor) -> Tensor:
        """Judge one answer, whose class or tags are `chosen`."""
        gives = with_no_tag(chosen) if chosen.ndim else torch.arange(len(self.novelties)) == chosen
        falls_short = (confidence < self.confidences) | (novelty >= self.novelties)
        return (gives & falls_short).float().sum() == 0


@dataclass(frozen=True)
class Promise:
    min_accuracy: float | None = None  # of the accepted answers of each label
    max_miss: float | None = None  # the share of defective frames that may be accepted as good

    def __post_init__(self) -> None:
        for value, name, usual in (
            (self.min_accuracy, "minimum accuracy", 0.95),
            (self.max_miss, "share of defects that may pass", 0.05),
        ):
            if value is not None and not 0 < value < 1:
                raise UsageError(f"The {name} must lie between 0 and 1, like {usual}, not {value}.")

    def __bool__(self) -> bool:
        return self.min_accuracy is not None or self.max_miss is not None

    def check(self, question: Question) -> None:
        if self.max_miss and not any(task.inspection for task in question.tasks.values()):
            raise UsageError(
                "--max-miss needs a task that looks for defects, and none that is asked does. "
                "Name its good class with `diki update BANK TASK --good CLASS`."
            )

    def thresholds(self, name: str, task: Task) -> Thresholds:
        """With `max_miss` alone, only the good class can be accepted."""
        count = len(task.classes) + task.classes.multi_label
        is_good = torch.arange(count) == (task.inspection.good if task.inspection else -1)
        confidences, novelties = torch.where(is_good, 0, math.inf), torch.full((count,), math.inf)
        warnings = []
        if self.min_accuracy:
            confidences, warning = _for_accuracy(name, task, self.min_accuracy)
            warnings.append(warning)
        if self.max_miss and task.inspection:
            level = task.inspection.threshold(self.max_miss)
            novelties[is_good] = -math.inf if level is None else level
            if level is None:
                warnings.append(_no_miss_rate(name, task.inspection, self.max_miss))
        return Thresholds(confidences, novelties, " ".join(filter(None, warnings)) or None)


class Acceptance:
    """A task's thresholds are worked out, and warned of, when it first answers."""

    def __init__(self, question: Question, promise: Promise):
        promise.check(question)
        self._question, self._promise = question, promise
        self._found: dict[str | None, Thresholds] = {}

    def __call__(self, found: Answer) -> tuple[bool, str | None]:
        """Say whether the answer is accepted, with a warning if its task falls short."""
        if found.task not in self._found:
            self._found[found.task] = self._thresholds(found.task)
            if warning := self._found[found.task].warning:
                logger.warning("%s", warning)
        thresholds = self._found[found.task]
        if not (found.task and found.familiar) or found.warnings:
            return False, thresholds.warning
        classes = self._question.tasks[found.task].classes
        chosen = classes.chosen(found.probabilities)
        if not classes.multi_label:
            own = classes.positions.get(label_key(self._question.labels[int(chosen)]))
            chosen = torch.tensor(-1 if own is None else own)
        values = torch.tensor([found.confidence, found.novelty or 0.0])
        return bool((chosen >= 0).all() and thresholds(chosen, *values)), thresholds.warning

    def _thresholds(self, name: str | None) -> Thresholds:
        if name is not None:
            return self._promise.thresholds(name, self._question.tasks[name])
        warning = "No answer of the frozen model is accepted: only a task has examples to go by."
        return Thresholds(torch.empty(0), torch.empty(0), warning)


def _for_accuracy(name: str, task: Task, wanted: float) -> tuple[Tensor, str | None]:
    names, record = task.classes.names, task.record
    cannot = f"The task {name!r} cannot promise an accuracy of {100 * wanted:g}%"
    found = torch.full((len(names) + task.classes.multi_label,), math.inf)
    if record is None:
        remedy = "The method diki keeps no examples to go by. Learn it with ridge or diki-plus."
    elif task.classes.only_one:
        remedy = "It has seen no other class. Add examples of what it must tell apart."
    else:
        # An answer that the record does not speak for has a confidence of 0.
        found = record.thresholds(wanted)[: len(found)].clamp(min=1e-9)
        found[: len(names)][~record.judged] = math.inf
        lacking = [it for it, least in zip(names, found, strict=False) if least.isinf()]
        if len(lacking) < len(names):
            warning = f"{cannot} for {listed(lacking)}, and accepts no such answer."
            return found, f"{warning} Add examples of those." if lacking else None
        more, hopeful = record.shortfall(wanted)
        remedy = f"It would take about {more:,} more distinct examples."
        if not hopeful:
            remedy = (
                f"It would take at least {more:,} more distinct examples, and its most confident "
                "answers must be right more often than now. `diki audit` looks for wrong labels."
            )
    warning = f"{cannot}, so none of its answers is accepted. {remedy}"
    return torch.full_like(found, math.inf), warning


def _no_miss_rate(name: str, inspection: Inspection, wanted: float) -> str:
    more = inspection.shortfall(wanted)
    remedy = f"It would take {more:,} more defective examples, each of another part."
    if (1 - wanted) ** MOST_DEFECTIVE > 1 - CONFIDENCE:
        remedy = f"No task can, since it keeps at most {MOST_DEFECTIVE:,} defective frames."
    return (
        f"The task {name!r} cannot promise that at most {100 * wanted:g}% of defects pass, so it "
        f"accepts no part as good. {remedy}"
    )
