"""Holding images out of a branch's training, so that something can judge the branch."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.data.groups import once_each
from diki.encode.features import head_shares
from diki.fit.groups import Grouping, find_groups
from diki.fit.outcome import LEAST_TO_HOLD_OUT
from diki.fit.training_set import TrainingSet

_ONE_IN = 5


@dataclass(frozen=True)
class Split:
    all: Tensor  # the rows of the training set
    fit: Tensor  # those of them that the branch trains on
    held_out: Tensor  # the validation set, or else the rest of `all`
    grouping: Grouping  # of `all`

    @classmethod
    def of(cls, data: TrainingSet, seed: int) -> "Split":
        rows, val = data.decoded.train, data.decoded.val
        shares, targets = head_shares(data.backbone.depth), data.targets[rows]
        origins = [data.decoded.origins[row] for row in rows.tolist()]
        given = data.decoded.groups[rows]
        grouping = find_groups(data.training_features, shares, targets, origins, given)
        if len(val):
            return cls(rows, rows, val, grouping)
        held = _held_out(targets, grouping.groups, torch.Generator().manual_seed(seed))
        return cls(rows, rows[~held], rows[held], grouping)

    def held_out_weights(self, data: TrainingSet) -> Tensor:
        """Each group counts once."""
        if len(data.decoded.val):
            return data.decoded.weights(self.held_out)
        return once_each(self.grouping.groups[torch.isin(self.all, self.held_out)])


def _held_out(targets: Tensor, groups: Tensor, generator: torch.Generator) -> Tensor:
    """Every fifth group of each class that can spare one, and never its largest.

    A group that spans classes counts toward the fifth of each.
    """
    by_class: dict[int, dict[int, None]] = defaultdict(dict)
    order = torch.randperm(len(targets), generator=generator)
    for target, group in zip(targets[order].tolist(), groups[order].tolist(), strict=True):
        by_class[target][group] = None
    sizes = groups.bincount().tolist()
    largest = {max(members, key=sizes.__getitem__) for members in by_class.values()}
    held: set[int] = set()
    for members in by_class.values():
        if len(members) >= LEAST_TO_HOLD_OUT:
            others = [group for group in members if group not in largest]
            wanted = others[_ONE_IN - 2 :: _ONE_IN] or others[-1:]
            held.update(wanted[len(held.intersection(members)) :])
    return torch.isin(groups, torch.tensor([*held], dtype=torch.long))
