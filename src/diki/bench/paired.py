"""How far two methods differ on the same seeds and test images, with a 95% interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Runs = Sequence[Mapping[str, Any]]  # one for each seed, with the key `right`


def packed(right: np.ndarray) -> str:
    """A 1 for each image that was answered right, and a 0 for the others."""
    return "".join(map(str, right.astype(int)))


def difference(runs: Runs, others: Runs, metric: str) -> dict[str, float | None]:
    """`runs` less `others`, in points of `transfer` or `last`.

    Two things could have come out otherwise: the seeds and the test images. Their variances are
    added, which errs on the wide side, and Student's t has Welch and Satterthwaite's degrees of
    freedom. With one seed, the interval covers the images alone.
    """
    from scipy.stats import t

    pairs = zip(_by_image(runs, metric), _by_image(others, metric), strict=True)
    tasks = [100 * (ours - theirs) for ours, theirs in pairs]
    if not tasks:
        return dict.fromkeys(("mean", "low", "high"))
    by_seed = np.mean([task.mean(1) for task in tasks], axis=0)
    parts = [_of_the_mean(task.mean(0) / len(tasks)) for task in tasks]
    parts.append(_of_the_mean(by_seed))
    variance, mean, half = sum(part for part, _ in parts), float(by_seed.mean()), 0.0
    if variance:
        freedom = variance**2 / sum(part**2 / its for part, its in parts)
        half = float(t.ppf(0.975, freedom)) * variance**0.5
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


def _of_the_mean(values: np.ndarray) -> tuple[float, int]:
    """The variance of the mean, and its degrees of freedom."""
    freedom = max(len(values) - 1, 1)
    return float(values.var()) / freedom, freedom
