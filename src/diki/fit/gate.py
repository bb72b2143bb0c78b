"""Choosing a gate's anchors and its threshold."""

from dataclasses import replace

import torch
from torch import Tensor

from diki.encode.features import Features, Shares
from diki.fit.groups import Grouping, count_by_class
from diki.task.examples import in_turns
from diki.task.gate import NeighbourGate

MISSED = 0.04  # the share of a task's own images that the threshold turns away
_NEIGHBOURS = 3
_ANCHOR_BYTES = 4 * 2**20
_CALIBRATION_IMAGES = 4096
# With few images a class, a left-out image has too few classmates to show how close a new one
# would be. These many distinct images are enough; below, the threshold has a floor.
_ENOUGH_IMAGES = 4
_FLOOR = 0.5


def draw_anchors(features: Features, shares: Shares, targets: Tensor, grouping: Grouping) -> Tensor:
    """One copy of each picture, from each class in turn, and within it from each group in turn.

    The rows must come shuffled.
    """
    classes = len(targets.unique())
    row_bytes = 2 * sum(features.parts[part].shape[1] for part in shares)
    room = max(min(max(512, 16 * classes), _ANCHOR_BYTES // row_bytes), classes)
    rows = in_turns(grouping.pictures)[: len(grouping.pictures.unique())].sort().values
    rows = rows[in_turns(grouping.groups[rows])]
    return rows[in_turns(targets[rows])][:room]


def fit_gate(
    features: Features,
    shares: Shares,
    targets: Tensor,
    grouping: Grouping,
    chosen: Tensor,
    texts: Tensor,
) -> NeighbourGate:
    """The threshold is a low quantile of each picture's closeness without its own group.

    A picture counts once, by its least close copy: copies that were all moved or saved alike
    resemble those of other pictures more than a new image will.
    """
    features, (pictures, groups, _) = features.only(shares), grouping
    neighbours = int((targets[chosen].bincount().median() // 2).clamp(1, _NEIGHBOURS))
    anchors = features[chosen].to(torch.float32)
    gate = NeighbourGate(anchors, targets[chosen], texts, shares, neighbours, _FLOOR)

    sample = slice(_CALIBRATION_IMAGES)
    own = gate.closeness(features[sample].to(torch.float32), groups[sample, None] == groups[chosen])
    by_picture = torch.full((int(pictures.max()) + 1,), torch.inf)
    own = by_picture.scatter_reduce(0, pictures[sample], own, "amin")
    own = own[own.isfinite()]
    threshold = float(own.quantile(MISSED)) if len(own) else _FLOOR
    if count_by_class(targets, pictures).median() < _ENOUGH_IMAGES:
        threshold = max(threshold, _FLOOR)
    return replace(gate, threshold=threshold - 1e-3)  # rounding must not turn a tie away
