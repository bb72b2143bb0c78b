"""The gate of `diki-plus` and `ridge`: is an image as close to the task as its own images are?"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.learning.duplicates import groups_per_class
from diki.learning.encoding import Features
from diki.learning.head import FROZEN_SHARES

_MISSED = 0.04  # the share of a task's own images that the threshold turns away
_NEIGHBOURS = 3
_ANCHOR_BYTES = 4 * 2**20
_CALIBRATION_IMAGES = 4096
# With few images a class, a left-out image has too few classmates to show how close a new one
# would be. These many distinct images are enough; below, the threshold has a floor.
_ENOUGH_IMAGES = 4
_FLOOR = 0.5


@dataclass(frozen=True, eq=False)
class NeighbourGate:
    """closeness = mean cosine to the nearest anchors + cosine to the nearest class prompt.

    Cosines to anchors are taken after subtracting half their mean, which widens the gap to
    other domains without making the task's own centre look foreign.
    """

    anchors: Features  # a bounded sample of the training features
    anchor_targets: Tensor
    texts: Tensor
    neighbours: int
    threshold: float

    def closeness(self, features: Features, ignored: Tensor | None = None) -> Tensor:
        """`ignored`, (images, anchors), marks anchors that an image may not use."""
        cosines = self._spread(features) @ self._spread_anchors.T
        if ignored is not None:
            cosines = cosines.masked_fill(ignored, -torch.inf)
        nearest = cosines.topk(self.neighbours, dim=1).values.mean(1)
        return nearest + (features.embedding @ self.texts.T).amax(1)

    def _spread(self, features: Features) -> Tensor:
        parts = zip((features.embedding, features.texture), self._means, FROZEN_SHARES, strict=True)
        return torch.cat([F.normalize(x - mean / 2) * share**0.5 for x, mean, share in parts], 1)

    @cached_property
    def _means(self) -> tuple[Tensor, Tensor]:
        return self.anchors.embedding.mean(0), self.anchors.texture.mean(0)

    @cached_property
    def _spread_anchors(self) -> Tensor:
        return self._spread(self.anchors)


def fit_gate(
    features: Features, targets: Tensor, groups: Tensor, texts: Tensor, generator: torch.Generator
) -> NeighbourGate:
    """The threshold is a low quantile of each picture's closeness without its own copies.

    A picture counts once, by its least close copy: copies that were all moved or saved alike
    resemble those of other pictures more than a new image will.
    """
    order = torch.randperm(len(targets), generator=generator)
    row_bytes = 2 * (features.embedding.shape[1] + features.texture.shape[1])
    room = min(max(512, 16 * len(texts)), _ANCHOR_BYTES // row_bytes)
    chosen = _class_by_class(order, targets)[:room]
    anchors = Features(*(x[chosen].half().float() for x in (features.embedding, features.texture)))
    # Copies of one picture would fill every neighbour's place, so the places grow with the copies.
    copies = groups[chosen].unique(return_counts=True)[1].median()
    pictures = targets[chosen].bincount().median() // copies
    neighbours = int(copies * (pictures // 2).clamp(1, _NEIGHBOURS))
    gate = NeighbourGate(anchors, targets[chosen], texts, neighbours, _FLOOR)

    sample = order[:_CALIBRATION_IMAGES]
    own = gate.closeness(features[sample], groups[sample, None] == groups[chosen])
    by_group = torch.full((int(groups.max()) + 1,), torch.inf)
    own = by_group.scatter_reduce(0, groups[sample], own, "amin")
    own = own[own.isfinite()]
    threshold = float(own.quantile(_MISSED)) if len(own) else _FLOOR
    if groups_per_class(targets, groups).median() < _ENOUGH_IMAGES:
        threshold = max(threshold, _FLOOR)
    return replace(gate, threshold=threshold - 1e-3)  # rounding must not turn a tie away


def _class_by_class(order: Tensor, targets: Tensor) -> Tensor:
    """`order` rearranged: one image of each class, then a second of each, and so on."""
    grouped = order[targets[order].argsort(stable=True)]
    turn = torch.arange(len(order)) - torch.searchsorted(targets[grouped], targets[grouped])
    return grouped[turn.argsort(stable=True)]
