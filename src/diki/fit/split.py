"""Holding images out of a branch's training, so that something can judge the branch."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.encode.features import head_shares
from diki.fit.copies import find_groups
from diki.fit.outcome import LEAST_TO_HOLD_OUT
from diki.fit.training_set import TrainingSet

_ONE_IN = 5


@dataclass(frozen=True)
class Split:
    all: Tensor  # the rows of the training set
    fit: Tensor  # those of them that the branch trains on
    held_out: Tensor  # the validation set, or else the rest of `all`
    groups: Tensor  # for each of `all`, its group of near-copies

    @classmethod
    def of(cls, data: TrainingSet, seed: int) -> "Split":
        rows, val = data.decoded.train, data.decoded.val
        shares, targets = head_shares(data.backbone.image.shape.depth), data.targets[rows]
        groups = find_groups(data.features[rows], shares, targets)
        if len(val):
            return cls(rows, rows, val, groups)
        held = _held_out(targets, groups, torch.Generator().manual_seed(seed))
        return cls(rows, rows[~held], rows[held], groups)


def _held_out(targets: Tensor, groups: Tensor, generator: torch.Generator) -> Tensor:
    """Every fifth group of each class that can spare one, and never its largest."""
    by_class: dict[int, dict[int, None]] = defaultdict(dict)
    order = torch.randperm(len(targets), generator=generator)
    for target, group in zip(targets[order].tolist(), groups[order].tolist(), strict=True):
        by_class[target][group] = None
    sizes, held = groups.bincount().tolist(), []
    for members in by_class.values():
        if len(members) >= LEAST_TO_HOLD_OUT:
            largest = max(members, key=sizes.__getitem__)
            others = [group for group in members if group != largest]
            held += others[_ONE_IN - 2 :: _ONE_IN] or others[-1:]
    return torch.isin(groups, torch.tensor(held, dtype=torch.long))
