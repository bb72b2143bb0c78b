"""Counts of many answers, which show when the images have drifted from a task's examples."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from diki.model.inspection import FALSE_ALARMS
from diki.model.novelty import BEYOND
from diki.model.task import Task
from diki.results import Prediction, Summary, TaskSummary

_BY_CHANCE = 0.01


class Tally:
    """Each count is by the task that answered, which is None for the frozen model."""

    def __init__(self, tasks: Mapping[str, Task]):
        self._tasks = tasks
        self.labels: dict[str | None, Counter[str]] = defaultdict(Counter)
        self.images, self.unknown, self.unusual = (Counter[str | None]() for _ in range(3))
        self.unreadable = self.resumed = 0

    def __len__(self) -> int:
        return self.images.total() + self.unreadable

    def add(self, found: Prediction, *, resumed: bool = False) -> None:
        self.resumed += resumed
        if found.error is not None:
            self.unreadable += 1
            return
        self.images[found.task] += 1
        self.unusual[found.task] += (found.novelty or 0) > 1
        if found.is_unknown:
            self.unknown[found.task] += 1
        else:
            labels = [found.label or ""] if found.labels is None else found.labels
            self.labels[found.task].update(labels)

    def expected_share(self, name: str | None) -> float | None:
        task = self._tasks.get(name or "")
        return _expected_share(task) if task else None

    def summary(self) -> Summary:
        """Also test for drift, which may import scipy.stats. That takes longer than an answer."""
        tasks = [self._of(name) for name, _ in self.images.most_common()]
        return Summary(len(self), self.unreadable, self.resumed, tasks)

    def _of(self, name: str | None) -> TaskSummary:
        task, images, unusual = self._tasks.get(name or ""), self.images[name], self.unusual[name]
        return TaskSummary(
            task=name,
            version=task.version if task else None,
            images=images,
            labels=dict(self.labels[name].most_common()),
            unknown=self.unknown[name],
            unusual=unusual,
            expected_share=self.expected_share(name),
            drifted=bool(task and _is_beyond_chance(task, unusual, images)),
        )


def _examples(task: Task) -> float:
    """Count the independent examples that novelty's level of 1 rests on."""
    return (task.record and task.record.groups) or task.images


def _expected_share(task: Task) -> float:
    """Even the most unusual of n examples is passed by one new image in n + 1."""
    return FALSE_ALARMS if task.inspection else max(BEYOND, 1 / (_examples(task) + 1))


def _is_beyond_chance(task: Task, unusual: int, images: int) -> bool:
    """A level that was set on n examples is itself uncertain, so the count is beta-binomial."""
    share, size = _expected_share(task), _examples(task) + 1
    if unusual <= share * images:
        return False
    from scipy.stats import betabinom

    return bool(betabinom.sf(unusual - 1, images, share * size, (1 - share) * size) < _BY_CHANCE)
