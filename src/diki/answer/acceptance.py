"""Which answers need no person, if a given share of them must be right."""

import logging
import math

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.errors import UsageError
from diki.task.base import Task

logger = logging.getLogger("diki")


class Acceptance:
    """One call's thresholds. That of a task is worked out, or warned of, when it first answers."""

    def __init__(self, question: Question, min_accuracy: float):
        if not 0 < min_accuracy < 1:
            raise UsageError(
                f"The minimum accuracy must lie between 0 and 1, like 0.95, not {min_accuracy}."
            )
        self._tasks = question.tasks
        self._wanted = min_accuracy
        self._found: dict[str | None, tuple[float, str | None]] = {}

    def __call__(self, found: Answer) -> tuple[bool, str | None]:
        """Whether it is accepted, and a warning if no answer of its task can be."""
        if found.task not in self._found:
            self._found[found.task] = self._threshold(found.task)
        threshold, warning = self._found[found.task]
        stands = found.confidence > 0 and not found.warnings
        return stands and found.confidence >= threshold, warning

    def _threshold(self, name: str | None) -> tuple[float, str | None]:
        if name is None:
            warning = (
                "No answer of the frozen model is accepted: only a task has examples to go by."
            )
        else:
            task = self._tasks[name]
            if (
                task.track_record
                and (least := task.track_record.threshold(self._wanted)) is not None
            ):
                return least, None
            warning = (
                f"The task {name!r} cannot promise an accuracy of {100 * self._wanted:g}%, so none "
                f"of its answers is accepted. {self._remedy(task)}"
            )
        logger.warning("%s", warning)
        return math.inf, warning

    def _remedy(self, task: Task) -> str:
        if task.track_record is None:
            return "The method diki keeps no examples to go by. Learn it with ridge or diki-plus."
        more, hopeful = task.track_record.shortfall(self._wanted)
        if hopeful:
            return f"It would take about {more:,} more distinct examples."
        return (
            f"It would take at least {more:,} more distinct examples, and its most confident "
            "answers must be right more often than now. `diki audit` looks for wrong labels."
        )
