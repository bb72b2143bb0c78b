"""Counts of many answers, which show when the images have drifted from a task's examples."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from diki.model.novelty import BEYOND
from diki.model.task import Task
from diki.results import Prediction, Summary, TaskSummary

_BY_CHANCE = 0.01


class Tally:
    def __init__(self, tasks: Mapping[str, Task]):
        self._tasks = tasks
        self._labels: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._images, self._unknown, self._unusual = (Counter[str | None]() for _ in range(3))
        self._unreadable = self._resumed = 0

    def add(self, found: Prediction, *, resumed: bool = False) -> None:
        self._resumed += resumed
        if found.error is not None:
            self._unreadable += 1
            return
        self._images[found.task] += 1
        self._unusual[found.task] += (found.novelty or 0) > 1
        if found.is_unknown:
            self._unknown[found.task] += 1
        else:
            labels = [found.label or ""] if found.labels is None else found.labels
            self._labels[found.task].update(labels)

    def summary(self) -> Summary:
        tasks = [self._of(name) for name, _ in self._images.most_common()]
        images = self._images.total() + self._unreadable
        return Summary(images, self._unreadable, self._resumed, tasks)

    def _of(self, name: str | None) -> TaskSummary:
        task, images, unusual = self._tasks.get(name or ""), self._images[name], self._unusual[name]
        return TaskSummary(
            task=name,
            version=task.version if task else None,
            images=images,
            labels=dict(self._labels[name].most_common()),
            unknown=self._unknown[name],
            unusual=unusual,
            expected_share=_expected_share(task) if task else None,
            drifted=bool(task and _is_beyond_chance(task, unusual, images)),
        )


def _examples(task: Task) -> float:
    """Count the independent examples that novelty's level of 1 rests on."""
    return (task.record and task.record.groups) or task.images


def _expected_share(task: Task) -> float:
    """Even the most unusual of n examples is passed by one new image in n + 1."""
    return BEYOND if task.inspection else max(BEYOND, 1 / (_examples(task) + 1))


def _is_beyond_chance(task: Task, unusual: int, images: int) -> bool:
    """A level that was set on n examples is itself uncertain, so the count is beta-binomial."""
    share, size = _expected_share(task), _examples(task) + 1
    if unusual <= share * images:
        return False
    from scipy.stats import betabinom

    return bool(betabinom.sf(unusual - 1, images, share * size, (1 - share) * size) < _BY_CHANCE)
