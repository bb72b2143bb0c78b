"""How far methods differ on the same seeds and test images, with a 95% interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import t

Runs = Sequence[Mapping[str, Any]]  # one for each seed, with the key `right`


def difference(plus: Sequence[Runs], minus: Sequence[Runs], metric: str) -> dict[str, float | None]:
    """The sum of some methods less that of others, in points of `transfer` or `last`.

    The seeds and each task's test images could have come out otherwise. Each gives a paired t
    interval, and their half-widths are added in quadrature. One seed adds nothing.
    """
    signed = [(100, runs) for runs in plus] + [(-100, runs) for runs in minus]
    terms = [[sign * task for task in _by_image(runs, metric)] for sign, runs in signed]
    tasks = [np.sum(its, axis=0) for its in zip(*terms, strict=True)]
    if not tasks:
        return dict.fromkeys(("mean", "low", "high"))
    by_seed = np.mean([task.mean(1) for task in tasks], axis=0)
    halves = [_half_width(by_seed), *(_half_width(task.mean(0)) / len(tasks) for task in tasks)]
    mean, half = float(by_seed.mean()), float(np.linalg.norm(halves))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _by_image(runs: Runs, metric: str) -> list[np.ndarray]:
    """For each task that counts, (seeds, images): the share of its stages at which it was right."""
    count = len(runs[0]["tasks"])
    if metric == "last":
        stages = {task: [-1] for task in range(count)}
    else:
        stages = {task: list(range(task)) for task in range(1, count)}
    return [
        np.mean([[list(map(int, run["right"][at][task])) for at in its] for run in runs], axis=1)
        for task, its in stages.items()
    ]


def _half_width(values: np.ndarray) -> float:
    freedom = max(len(values) - 1, 1)
    return float(t.ppf(0.975, freedom) * (values.var() / freedom) ** 0.5)
