"""The changes that training makes to its pictures, and the test of which are safe for a task.

A mirror image of a cell is the same cell, but that of a left arrow is a right arrow. So each change
is tried on some examples, on top of those that passed before it. A ridge on frozen features, fitted
to other examples, then scores each for its own label. A change passes unless that score clearly
falls for some label. If the ridge is no better than chance, it can show nothing, and none passes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import EMBEDDING, Features
from diki.model.ridge import Solve

_LEAST_SIDE = 0.8  # of a crop
_LIGHT = 0.1
_MOST_FALL = 0.45  # of what a label's examples score above chance
_LEAST_LEAD = 0.1  # over chance; a smaller one is noise
_CHANCE = 1.5  # standard errors


class Warp(NamedTuple):
    """For each picture, where its pixels are read from, and a factor on their values."""

    matrices: Tensor  # (pictures, 3, 3), on coordinates from -1 to 1
    gains: Tensor


def _mirror(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    matrices[amounts[:, 0].abs() > 0.5, 0, 0] = -1


def _flip(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    matrices[amounts[:, 0].abs() > 0.5, 1, 1] = -1


def _quarter_turn(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    _rotate(matrices, amounts[:, 0].round() * math.pi / 2)


def _turn(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    _rotate(matrices, amounts[:, 0] * math.pi / 4)


def _crop(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    margins = (1 - _LEAST_SIDE) * amounts[:, :2].abs()
    matrices[:, :2, :2] = torch.diag_embed(1 - margins)
    matrices[:, :2, 2] = margins * amounts[:, 2:]


def _light(matrices: Tensor, gains: Tensor, amounts: Tensor) -> None:
    gains += _LIGHT * amounts[:, 0]


def _rotate(matrices: Tensor, angles: Tensor) -> None:
    cosines, sines = angles.cos(), angles.sin()
    matrices[:, :2, :2] = torch.stack([cosines, -sines, sines, cosines], dim=1).view(-1, 2, 2)


# Each turns an identity into its change, by four amounts from -1 to 1 for each picture.
CHANGES = {
    "mirror": _mirror,
    "flip": _flip,
    "quarter turn": _quarter_turn,
    "turn": _turn,
    "crop": _crop,
    "light": _light,
}


def draw(names: Iterable[str], count: int, generator: torch.Generator, full: str = "") -> Warp:
    """Draw those changes at random for `count` pictures. The one named `full` goes to its limit."""
    total, gains = torch.eye(3).repeat(count, 1, 1), torch.ones(count)
    for name in names:
        matrices = torch.eye(3).repeat(count, 1, 1)
        amounts = 2 * torch.rand(count, 4, generator=generator) - 1
        CHANGES[name](matrices, gains, amounts.sign() if name == full else amounts)
        total = matrices @ total
    return Warp(total, gains)


def warped(pixels: Tensor, warp: Warp, rows: Tensor | Sequence[int]) -> Tensor:
    """Change squares, (batch, side, side, 3), as those rows of `warp` say."""
    planes = pixels.permute(0, 3, 1, 2).float()
    matrices, gains = (each[rows].to(planes) for each in warp)
    grid = F.affine_grid(matrices[:, :2], [*planes.shape], align_corners=False)
    moved = F.grid_sample(planes, grid, padding_mode="reflection", align_corners=False)
    return (moved * gains[:, None, None, None]).clamp(max=255).permute(0, 2, 3, 1)


def safe_changes(
    plain: Tensor,
    encode: Callable[[Warp], Tensor],
    labels: Tensor,
    folds: Tensor,
    generator: torch.Generator,
) -> tuple[str, ...]:
    """Find the changes under which some examples keep their labels.

    `plain` is their features, and `encode` gives those after a warp. `labels` has a bool for each
    example and label, and examples are scored by a fit to the other `folds`.
    """
    ridges = {
        fold: Solve(
            Features({EMBEDDING: plain[folds != fold]}),
            {EMBEDDING: 1.0},
            labels[folds != fold],
            labels.shape[1],
        ).ridge
        for fold in folds.unique().tolist()
        if (folds != fold).any()
    }
    if not ridges:
        return ()

    def scores(features: Tensor) -> Tensor:
        found = torch.empty(labels.shape)
        for fold, ridge in ridges.items():
            found[folds == fold] = ridge(Features({EMBEDDING: features[folds == fold]}))
        return found

    before, safe = scores(plain), list[str]()
    if (before - labels.float().mean(0))[labels].mean() < _LEAST_LEAD:
        return ()
    for name in CHANGES:
        after = scores(encode(draw([*safe, name], len(plain), generator, full=name)))
        if _worst_fall(before, after, labels) < _MOST_FALL:
            safe.append(name)
    return tuple(safe)


def _worst_fall(before: Tensor, after: Tensor, labels: Tensor) -> float:
    """Give the largest share that any label surely loses, of its examples' lead over chance."""
    worst = 0.0
    for label, has in enumerate(labels.T):
        if has.sum() > 1:
            falls = before[has, label] - after[has, label]
            sure = falls.mean() - _CHANCE * falls.std() / len(falls) ** 0.5
            lead = before[has, label].mean() - has.float().mean()
            worst = max(worst, float(sure / lead.clamp(min=_LEAST_LEAD)))
    return worst
