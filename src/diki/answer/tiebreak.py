"""Which of two tasks an image belongs to, when both are about as close to it.

New classes in a known domain look alike to both gates, and neither head has seen the other's
classes. One ridge over the anchors of both has.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from diki.encode.features import Features
from diki.fit.solve import Solve
from diki.task.base import Anchors
from diki.task.head import Ridge

# A pair's ridge is kept for as long as both tasks are. There is no lock: at worst, two threads
# each fit the same ridge once.
_ridges: WeakKeyDictionary[Anchors, WeakKeyDictionary[Anchors, Ridge]] = WeakKeyDictionary()


def tiebreak(first: Anchors, second: Anchors, views: Sequence[Features]) -> tuple[Tensor, Tensor]:
    """One image's probabilities for each task's classes, which sum to 1 over both.

    `views` is that image as each of the two sees it.
    """
    kept = _ridges.setdefault(first, WeakKeyDictionary())
    if second not in kept:
        kept[second] = _fit(first, second)
    inverse_temperature = (first.inverse_temperature + second.inverse_temperature) / 2
    ours, theirs = (kept[second](image)[0] for image in views)
    scores = torch.cat(
        [ours[: len(first.boost)] * first.boost, theirs[len(first.boost) :] * second.boost]
    )
    ours, theirs = (inverse_temperature * scores).softmax(0).tensor_split([len(first.boost)])
    return ours, theirs


def _fit(first: Anchors, second: Anchors) -> Ridge:
    """Where the two tasks differ in a constant, it takes the mean."""
    common = [part for part in first.shares if part in second.shares]
    return Solve(
        Features.join([first.features.only(common), second.features.only(common)]),
        {part: (first.shares[part] + second.shares[part]) / 2 for part in common},
        torch.cat([first.targets, len(first.boost) + second.targets]),
        len(first.boost) + len(second.boost),
        penalty=(first.rules.penalty + second.rules.penalty) / 2,
        damping=(first.rules.damping + second.rules.damping) / 2,
    ).ridge
