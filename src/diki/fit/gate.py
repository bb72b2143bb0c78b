"""Choosing a gate's anchors and its threshold."""

from dataclasses import replace

import torch
from torch import Tensor

from diki.encode.features import Features, Shares
from diki.fit.copies import pictures_per_class
from diki.task.examples import evenly_by_class
from diki.task.gate import NeighbourGate

_MISSED = 0.04  # the share of a task's own images that the threshold turns away
_NEIGHBOURS = 3
_ANCHOR_BYTES = 4 * 2**20
_CALIBRATION_IMAGES = 4096
# With few images a class, a left-out image has too few classmates to show how close a new one
# would be. These many distinct images are enough; below, the threshold has a floor.
_ENOUGH_IMAGES = 4
_FLOOR = 0.5


def fit_gate(
    features: Features, shares: Shares, targets: Tensor, groups: Tensor, texts: Tensor
) -> NeighbourGate:
    """The threshold is a low quantile of each picture's closeness without its own copies.

    A picture counts once, by its least close copy: copies that were all moved or saved alike
    resemble those of other pictures more than a new image will. The rows must come shuffled.
    """
    features = features.only(shares)
    row_bytes = 2 * sum(values.shape[1] for values in features.parts.values())
    room = min(max(512, 16 * len(texts)), _ANCHOR_BYTES // row_bytes)
    chosen = evenly_by_class(targets, max(room, len(texts)))
    # Copies of one picture would fill every neighbour's place, so the places grow with the copies.
    copies = groups[chosen].unique(return_counts=True)[1].median()
    pictures = targets[chosen].bincount().median() // copies
    neighbours = int(copies * (pictures // 2).clamp(1, _NEIGHBOURS))
    anchors = features[chosen].to(torch.float32)
    gate = NeighbourGate(anchors, targets[chosen], texts, shares, neighbours, _FLOOR)

    sample = slice(_CALIBRATION_IMAGES)
    own = gate.closeness(features[sample].to(torch.float32), groups[sample, None] == groups[chosen])
    by_group = torch.full((int(groups.max()) + 1,), torch.inf)
    own = by_group.scatter_reduce(0, groups[sample], own, "amin")
    own = own[own.isfinite()]
    threshold = float(own.quantile(_MISSED)) if len(own) else _FLOOR
    if pictures_per_class(targets, groups).median() < _ENOUGH_IMAGES:
        threshold = max(threshold, _FLOOR)
    return replace(gate, threshold=threshold - 1e-3)  # rounding must not turn a tie away
