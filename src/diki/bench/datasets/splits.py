"""Training, validation and test parts, and seeded ways to make those that a dataset lacks."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet


class Splits(NamedTuple):
    train: LabelledSet
    val: LabelledSet | None
    test: LabelledSet


def numbered(
    source: str, rows: Iterable[tuple[ImageSource, int]], classes: Sequence[str]
) -> LabelledSet:
    """A set whose classes keep the dataset's own numbers."""
    pairs = list(rows)
    images, targets = [image for image, _ in pairs], [int(target) for _, target in pairs]
    if not set(targets) <= set(range(len(classes))):
        raise ValueError(f"its labels are not numbered from 0 to {len(classes) - 1}")
    return LabelledSet(source, images, [(target,) for target in targets], tuple(classes))


def with_validation(train: LabelledSet, test: LabelledSet, seed: int) -> Splits:
    """A fifth of each class moves to validation, in one draw, so the two share no image."""
    kept, val = _cut(train, [0.8], seed)
    return Splits(kept, val, test)


def three_ways(data: LabelledSet, seed: int) -> Splits:
    """50, 20 and 30% of each class, which is how CoOp made its files."""
    train, val, test = _cut(data, [0.5, 0.7], seed)
    return Splits(train, val, test)


def _cut(data: LabelledSet, marks: list[float], seed: int) -> list[LabelledSet]:
    by_class = defaultdict(list)
    for row, target in enumerate(data.targets):
        by_class[target].append(row)
    draw = random.Random(seed)
    parts: list[list[int]] = [[] for _ in range(len(marks) + 1)]
    for rows in by_class.values():
        draw.shuffle(rows)
        edges = [0, *(round(mark * len(rows)) for mark in marks), len(rows)]
        for part, first, last in zip(parts, edges, edges[1:], strict=False):
            part += rows[first:last]
    return [data.take(sorted(part)) for part in parts]
