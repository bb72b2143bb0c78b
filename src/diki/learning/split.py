"""Splitting a set so that nothing is measured on what it was fitted to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.learning.duplicates import find_groups
from diki.learning.examples import Examples

LEAST_TO_HOLD_OUT = 4  # distinct images that a class needs before it can spare one
_FOLDS = 5
_NEVER = -1  # the fold of a class's only group


@dataclass(frozen=True)
class Split:
    all: Tensor  # the rows of the training set
    fit: Tensor  # those of them that the branch trains on
    held_out: Tensor  # the validation set, or else the rest of `all`
    groups: Tensor  # for every row, its group of near-duplicates
    folds: Tensor  # for each of `all`

    @classmethod
    def of(cls, examples: Examples, seed: int) -> "Split":
        intake, rows = examples.intake, examples.intake.train
        groups = find_groups(examples.features, intake.thumbnails, examples.targets, rows)
        folds = _deal(examples.targets, groups, rows, torch.Generator().manual_seed(seed))
        if len(intake.val):
            return cls(rows, rows, intake.val, groups, folds)
        return cls(rows, rows[folds != 0], rows[folds == 0], groups, folds)

    def other_folds(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows to fit and the rows to leave out, for each fold that is not held out."""
        for fold in range(1, _FOLDS):
            if (self.folds == fold).any():
                yield self.all[self.folds != fold], self.all[self.folds == fold]


def _deal(targets: Tensor, groups: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    """Whole groups at a time. Fold 0 gets a fifth of each class that can spare it."""
    by_class: dict[int, dict[int, None]] = defaultdict(dict)
    order = rows[torch.randperm(len(rows), generator=generator)]
    for target, group in zip(targets[order].tolist(), groups[order].tolist(), strict=True):
        by_class[target][group] = None
    sizes = groups[rows].bincount().tolist()
    fold_of = torch.full((len(sizes),), _NEVER)
    for members in by_class.values():
        if len(members) > 1:
            largest = max(members, key=sizes.__getitem__)  # dealt first, so never held out
            dealt = [largest, *(group for group in members if group != largest)]
            first = 2 if len(dealt) == LEAST_TO_HOLD_OUT else 1
            fold_of[dealt] = torch.arange(first, first + len(dealt)) % _FOLDS
    return fold_of[groups[rows]]
