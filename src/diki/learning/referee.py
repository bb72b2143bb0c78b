"""Which of two tasks an image belongs to, when both are about as close to it.

New classes in a known domain look alike to both gates, and neither head has seen the other's
classes. One ridge over the anchors of both has.
"""

import threading
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from diki.learning.encoding import Features
from diki.learning.head import FROZEN_SHARES
from diki.learning.ridge import Ridge
from diki.learning.task import PlusTask

CONTESTED = 0.1  # a runner-up this close to the nearest task gets a hearing
_KEPT_PER_TASK = 4

_fitting = threading.Lock()
_fitted: WeakKeyDictionary[PlusTask, WeakKeyDictionary[PlusTask, Ridge]] = WeakKeyDictionary()


def referee(first: PlusTask, second: PlusTask, features: Features) -> tuple[Tensor, Tensor]:
    """Probabilities of each task's classes, which sum to 1 over both."""
    scores = _ridge(first, second)([features.embedding, features.texture])
    sharpness = (first.head.sharpness + second.head.sharpness) / 2
    scores = scores * torch.cat([first.head.boost, second.head.boost])
    ours, theirs = (sharpness * scores).softmax(1).tensor_split([len(first.lesson.classes)], 1)
    return ours, theirs


def _ridge(first: PlusTask, second: PlusTask) -> Ridge:
    with _fitting:
        kept = _fitted.setdefault(first, WeakKeyDictionary())
        if second not in kept:
            if len(kept) == _KEPT_PER_TASK:
                del kept[next(iter(kept))]
            anchors = Features.join([first.gate.anchors, second.gate.anchors])
            offset = len(first.lesson.classes)
            targets = torch.cat([first.gate.anchor_targets, offset + second.gate.anchor_targets])
            classes = offset + len(second.lesson.classes)
            parts = [anchors.embedding, anchors.texture]
            kept[second] = Ridge.fit(parts, FROZEN_SHARES, targets, classes)
        return kept[second]
