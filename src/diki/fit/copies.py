"""Finding copies of one picture from the features: mirrored, turned, cropped, or a burst's frames.

Copies share what sets them apart from their class, and no other image has it. So each image is
taken less its class's mean, at unit length, and whatever many images share is whitened away. With
K the Gram matrix of those, the likeness of two images is their cosine under

    H = K(K + I)⁻¹

Taking two distinct pictures for copies makes the accuracy read low, and missing a copy makes it
read high. So the bar is low only where the images as a rule come in copies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import Features, Shares
from diki.fit.solve import column_scales

_WINDOW = 1024
_BAR = 0.35
_LOW_BAR = 0.14
_FEW = 36  # images; below, a class's mean holds much of each picture, and copies keep less likeness
_NEIGHBOUR = 8  # images come in copies if, as a rule, the nearest classmate leads this one by …
_LEAD_IN_SET = 0.22  # … this much in the whole set, or …
_LEAD_IN_CLASS = 0.33  # … this much in their class
_CHANCE = 0.13  # the bars suit sets in which unrelated images get no more alike than this
_BURST = 0.95  # a long burst is whitened away too, but its frames have such a cosine before that
_TWIN = 0.2  # of the squared distance to the next nearest image


class Copies(NamedTuple):
    """Pairs of rows, (pairs, 2)."""

    within_classes: Tensor
    across_classes: Tensor  # all but identical, though their labels differ


def find_copies(features: Features, shares: Shares, targets: Tensor) -> Copies:
    scale = column_scales(features, shares)
    sums = torch.zeros(int(targets.max()) + 1, len(scale))
    for rows in torch.arange(len(targets)).split(_WINDOW):
        sums.index_add_(0, targets[rows], features[rows].matrix(shares))
    means = sums / targets.bincount().clamp(min=1)[:, None]

    def residuals(rows: Tensor) -> Tensor:
        return (features[rows].matrix(shares) - means[targets[rows]]) * scale

    order = torch.arange(len(targets))
    if len(order) > _WINDOW:  # copies lie close along any direction, so windows will do
        direction = _main_direction(residuals(order[:: len(order) // _WINDOW]))
        places = torch.empty(len(order))
        for rows in order.split(_WINDOW):
            places[rows] = residuals(rows) @ direction
        order = places.argsort()
    order = order[targets[order].argsort(stable=True)]
    # Lists of numbers, since small tensors between each window's large ones fragment the heap.
    within: list[list[int]] = []
    across: list[list[int]] = []
    for first in range(0, max(len(order) - _WINDOW // 2, 1), _WINDOW // 2):
        rows = order[first : first + _WINDOW]
        for pairs in _linked(residuals(rows), targets[rows]):
            within += rows[pairs].tolist()
        across += rows[_twins(features[rows].matrix(shares) * scale, targets[rows])].tolist()
    return Copies(*(torch.tensor(each, dtype=torch.long).view(-1, 2) for each in (within, across)))


def _linked(residuals: Tensor, targets: Tensor) -> Iterator[Tensor]:
    """For each class, every image paired with the first of its copies. `targets` is sorted."""
    x = F.normalize(residuals, eps=1e-3)
    cosines, identity = x @ x.T, torch.eye(len(x))
    whitened = identity - torch.cholesky_inverse(torch.linalg.cholesky(cosines + identity))
    lengths = whitened.diagonal().clamp(min=1e-6).sqrt()
    likeness = whitened / lengths / lengths[:, None]
    likeness /= max(_by_chance(likeness, targets) / _CHANCE, 1)
    likeness = torch.where(cosines > _BURST, cosines, likeness).fill_diagonal_(1)
    classes = torch.arange(len(x)).split(targets.unique(return_counts=True)[1].tolist())
    blocks = [likeness[rows[:, None], rows] for rows in classes]
    leads = [_leads(block) for block in blocks]
    in_copies = torch.cat(leads).median() >= _LEAD_IN_SET
    low_bar = _LOW_BAR * min(len(x) / _FEW, 1)
    for rows, block, lead in zip(classes, blocks, leads, strict=True):
        bar = low_bar if in_copies or lead.median() >= _LEAD_IN_CLASS else _BAR
        yield torch.stack([rows, rows[_first_of_cluster(block, bar)]], dim=1)


def _by_chance(likeness: Tensor, targets: Tensor) -> float:
    """The best likeness that an image usually finds in one class other than its own."""
    others = len(targets.unique()) - 1
    if not others:
        return 0.0
    foreign = likeness.masked_fill(targets[:, None] == targets, -1)
    return float(foreign.topk(others).values[:, -1].median())


def _leads(likeness: Tensor) -> Tensor:
    nearest = likeness.topk(min(_NEIGHBOUR + 1, len(likeness))).values  # the image itself is first
    return nearest[:, min(1, len(likeness) - 1)] - nearest[:, -1].clamp(min=0)


def _first_of_cluster(likeness: Tensor, bar: float) -> Tensor:
    """Clusters join by their mean likeness, so that a chain of look-alikes does not become one."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(likeness) == 1:
        return torch.zeros(1, dtype=torch.long)
    gaps = (1 - likeness[torch.ones_like(likeness, dtype=torch.bool).triu(1)]).clamp(min=0)
    clusters = torch.from_numpy(fcluster(linkage(gaps.numpy(), "average"), 1 - bar, "distance"))
    return (clusters[:, None] == clusters).byte().argmax(1)


def _twins(x: Tensor, targets: Tensor) -> Tensor:
    """Pairs from two classes that are far closer to each other than to any other image."""
    if len(x) < 3 or targets[0] == targets[-1]:
        return torch.empty(0, 2, dtype=torch.long)
    x = x - x.mean(0)
    gaps, nearest = torch.cdist(x, x).square().fill_diagonal_(torch.inf).topk(2, largest=False)
    alone, twin = gaps[:, 0] < _TWIN * gaps[:, 1], nearest[:, 0]
    rows = (alone & alone[twin] & (targets < targets[twin])).nonzero()[:, 0]
    return torch.stack([rows, twin[rows]], dim=1)


def _main_direction(x: Tensor) -> Tensor:
    """Near the first principal axis, where images spread most and copies least."""
    direction = torch.ones(x.shape[1])
    for _ in range(8):
        direction = F.normalize(x.T @ (x @ direction), dim=0)
    return direction
