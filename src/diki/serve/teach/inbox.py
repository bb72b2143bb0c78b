"""A pile of unlabelled images whose features are known, laid out for someone to label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Shares
from diki.model.examples import Examples
from diki.model.ridge import column_scales
from diki.model.task import Task
from diki.review.suggest import choose, shortlisted

_CHOSEN = 40  # each takes a pass over the pile's covariance, and a person sorts again before long
_MOST_GROUPED = 1000
_MOST_GROUPS = 30
_LEAST_IN_GROUP = 3
_LEAST_SILHOUETTE = 0.1  # below this, the images count as one kind


class Guess(NamedTuple):
    label: str | None  # None if a task of one class rejects the image
    score: float
    familiar: bool
    novelty: float


def guesses(
    task: Task, examples: Examples, pile: Features, digests: Sequence[int]
) -> dict[int, Guess]:
    """Guess a label for each row: first those that `suggest` would pick, then the least sure.

    Only the head's frozen member guesses, since a branch would take a second pass over the pile.
    """
    task = replace(task, head=replace(task.head, members=task.head.members[:1], weights=(1.0,)))
    margins = task.match(pile).margin
    probabilities, found = task.answer(pile, margins)
    (scores, labels), novelties = probabilities.max(1), found.tolist()
    rows = {digest: row for row, digest in enumerate(digests)}
    weighed = [rows[each] for each in shortlisted(dict(zip(digests, novelties, strict=True)))]
    chosen = [weighed[at] for at in choose(task, examples, pile[weighed], _CHOSEN)]
    familiar = (margins >= 0).tolist()
    names = [
        task.classes.names[label] if is_in or not task.classes.only_one else None
        for label, is_in in zip(labels.tolist(), familiar, strict=True)
    ]
    return {
        row: Guess(names[row], float(scores[row]), familiar[row], novelties[row])
        for row in (*chosen, *scores.argsort(stable=True).tolist())
    }


def unfamiliar_rows(found: Mapping[int, Guess]) -> list[int]:
    """List the rows that fit no class, the most novel first."""
    unfit = [row for row, guess in found.items() if guess.novelty > 1 or not guess.familiar]
    return sorted(unfit, key=lambda row: -found[row].novelty)


def look_alike_groups(pile: Features, rows: Sequence[int], shares: Shares) -> list[list[int]]:
    """Group some of those rows: the largest group first, and in each the most typical first.

    The images are standardised among themselves, or all that are far from a task would look alike.
    """
    rows = list(rows[:_MOST_GROUPED])
    if len(rows) < _LEAST_IN_GROUP:
        return []
    x = pile[rows].matrix(shares)
    x = F.normalize((x - x.mean(0)) * column_scales(pile[rows], shares))
    gaps = (1 - x @ x.T).clamp(min=0).fill_diagonal_(0).double()
    numbers, groups = _clusters(gaps), []
    for number in numbers.unique():
        members = (numbers == number).nonzero()[:, 0]
        typical = members[gaps[members][:, members].sum(1).argsort(stable=True)]
        groups.append([rows[at] for at in typical.tolist()])
    return sorted((g for g in groups if len(g) >= _LEAST_IN_GROUP), key=len, reverse=True)


def _clusters(gaps: Tensor) -> Tensor:
    """Cluster by average linkage, cut where the silhouette is best."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform
    from sklearn.metrics import silhouette_score

    tree = linkage(squareform(gaps.numpy(), checks=False), "average")
    cuts = [(_LEAST_SILHOUETTE, np.zeros(len(gaps), dtype=int))]
    for count in range(2, min(len(gaps) // _LEAST_IN_GROUP, _MOST_GROUPS) + 1):
        numbers = fcluster(tree, count, "maxclust")
        if numbers.max() > 1:
            cuts.append((silhouette_score(gaps.numpy(), numbers, metric="precomputed"), numbers))
    return torch.from_numpy(max(cuts, key=lambda cut: cut[0])[1])
