"""Which examples are left out together: the user's groups, and the copies of one picture.

An image judged against its own copy, or against another of the same patient, flatters the accuracy
and shuts the gate. Groups depend on what is stored alone, so they come out the same in whatever
steps the images arrived.

Copies may be mirrored, turned, cropped, or a burst's frames. They share what sets them apart from
their class, and no other image has it. So each image is taken less its class's mean, at unit
length, and whatever many images share is whitened away. With K the Gram matrix of those, the
likeness of two images is their cosine under

    H = K(K + I)⁻¹

Taking two distinct pictures for copies makes the accuracy read low, and missing a copy makes it
read high. So the bar is low only where the images as a rule come in copies. It is never low for
frames that are compared with a good class: the more there are, the more have a twin in the same
pose, as a new frame will. To leave those out together would set the threshold far too high.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from diki.backbone.encoder import Features, Shares
from diki.data.origins import example_id, original_names
from diki.errors import listed
from diki.model.examples import Examples
from diki.model.ridge import column_scales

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


class Grouping(NamedTuple):
    order: Tensor  # of the rows, as their hashes and the seed decide, with exact repeats last
    distinct: int  # how many rows come before those repeats
    warnings: tuple[str, ...]


def find_groups(examples: Examples, shares: Shares) -> tuple[Examples, Grouping]:
    """Fill in the `groups` and `picture_ids` of the examples, whose order stays as it is.

    A likeness never joins two groups of the user's, or a few chance ones would join them all.
    """
    order, firsts = _shuffled(examples)
    distinct = examples.take(order[: int(firsts.max()) + 1])
    are_frames = examples.classes.only_one or examples.frames is not None
    copies, twins = find_copies(
        distinct.features, shares, distinct.strata, _BAR if are_frames else None
    )
    first: dict[tuple[int, str], int] = {}
    exported = [
        (row, first.setdefault((target, name), row))
        for row, (target, its) in enumerate(
            zip(distinct.strata.tolist(), distinct.origins, strict=True)
        )
        for name in original_names(its)
    ]
    links = torch.cat([copies, torch.tensor(exported, dtype=torch.long).view(-1, 2)])
    pictures, given = _connected(links, len(distinct)), distinct.given_groups
    of_picture = torch.zeros_like(given).scatter_reduce(0, pictures, given, "amax")[pictures]
    given = torch.where(given > 0, given, of_picture)
    groups = torch.where(given > 0, given, -pictures).unique(return_inverse=True)[1]
    pictures = torch.stack([groups, pictures]).unique(dim=1, return_inverse=True)[1]
    rows = firsts[order.argsort()]
    grouped = replace(examples, groups=groups[rows], picture_ids=pictures[rows])
    return grouped, Grouping(order, len(distinct), _contradictions(distinct, twins))


def group_weights(groups: Tensor) -> Tensor:
    """Weigh images so that those of one group count as one together."""
    _, positions, sizes = groups.unique(return_inverse=True, return_counts=True)
    return 1 / sizes[positions]


def count_by_class(targets: Tensor, numbers: Tensor) -> Tensor:
    """Count how many different `numbers` the images of each class have."""
    rows, classes = targets.nonzero().T if targets.ndim > 1 else (slice(None), targets)
    return torch.stack([classes, numbers[rows]]).unique(dim=1)[0].bincount()


def _shuffled(examples: Examples) -> tuple[Tensor, Tensor]:
    """Order the rows by a hash, with repeats last. Also give the place of each one's first."""
    digests = (str(each).encode() for each in examples.digests.tolist())
    hashes = (xxhash.xxh3_64_intdigest(each, examples.seed) for each in digests)
    keys = list(zip(hashes, examples.labels, strict=True))
    order = sorted(range(len(keys)), key=lambda row: (keys[row], examples.origins[row]))
    is_repeat = torch.tensor([False, *(keys[a] == keys[b] for a, b in pairwise(order))])
    moved = is_repeat.argsort(stable=True)
    return torch.tensor(order)[moved], ((~is_repeat).cumsum(0) - 1)[moved]


def _contradictions(examples: Examples, twins: Tensor) -> tuple[str, ...]:
    """Warn of the pictures, and the pairs of `twins`, that come under several labels."""
    digests, origins = examples.digests, examples.origins
    labelled = torch.stack([digests, examples.strata]).unique(dim=1)[0]
    torn = torch.isin(digests, labelled[1:][labelled[1:] == labelled[:-1]]).nonzero()[:, 0]
    rows = torch.cat([torn[digests[torn].argsort(stable=True)], twins.flatten()]).tolist()
    shown = dict.fromkeys(
        origins[row][0].path if origins[row] else example_id(int(digests[row])) for row in rows
    )
    warning = (
        "These pictures, or near-copies of them, are there under more than one label: "
        f"{listed(list(shown), 6)}. Give each under its right label alone."
    )
    return (warning,) if shown else ()


def _connected(links: Tensor, count: int) -> Tensor:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links)), links.numpy().T), shape=(count, count))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def find_copies(
    features: Features, shares: Shares, targets: Tensor, bar: float | None = None
) -> tuple[Tensor, Tensor]:
    """Pair the rows that are copies within a class, and those all but identical across classes.

    Without a `bar`, the images decide how alike copies must be.
    """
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
        x = features[rows].matrix(shares)
        for pairs in _linked((x - means[targets[rows]]) * scale, targets[rows], bar):
            within += rows[pairs].tolist()
        across += rows[_twins(x * scale, targets[rows])].tolist()
    copies, twins = (torch.tensor(its, dtype=torch.long).view(-1, 2) for its in (within, across))
    return copies, twins


def _linked(residuals: Tensor, targets: Tensor, bar: float | None) -> Iterator[Tensor]:
    """Pair each image with the first of its copies, class by class. `targets` is sorted."""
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
        its_bar = bar or (low_bar if in_copies or lead.median() >= _LEAD_IN_CLASS else _BAR)
        yield torch.stack([rows, rows[_first_of_cluster(block, its_bar)]], dim=1)


def _by_chance(likeness: Tensor, targets: Tensor) -> float:
    """The best likeness that an image usually finds in one class other than its own."""
    others = len(targets.unique()) - 1
    if not others:
        return 0.0
    foreign = likeness.masked_fill(targets[:, None] == targets, -1)
    return float(foreign.topk(others).values[:, -1].median())


def _leads(likeness: Tensor) -> Tensor:
    """How far each image's nearest classmate leads its eighth nearest."""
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
    """Pair images of two classes that are far closer to each other than to any other image."""
    if len(x) < 3 or targets[0] == targets[-1]:
        return torch.empty(0, 2, dtype=torch.long)
    x = x - x.mean(0)
    gaps, nearest = torch.cdist(x, x).square().fill_diagonal_(torch.inf).topk(2, largest=False)
    alone, twin = gaps[:, 0] < _TWIN * gaps[:, 1], nearest[:, 0]
    rows = (alone & alone[twin] & (targets < targets[twin])).nonzero()[:, 0]
    return torch.stack([rows, twin[rows]], dim=1)


def _main_direction(x: Tensor) -> Tensor:
    """Approach the first principal axis, along which images spread most and copies least."""
    direction = torch.ones(x.shape[1])
    for _ in range(8):
        direction = F.normalize(x.T @ (x @ direction), dim=0)
    return direction
