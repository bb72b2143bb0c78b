"""How new an image is to a task: in what it shows, or in its shape and size.

A new class in a known domain passes the gate, but shows in `Novelty`.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Shares
from diki.model.examples import Examples
from diki.model.head import MOST_LEFT_OUT, Head, LeftOut
from diki.model.ridge import PENALTY, RidgeMember, column_scales

MOST_DIRECTIONS = 2048  # the fit is cubic in them
BEYOND = 0.05  # the share of a task's own images whose novelty is above 1
_LEAST_SPREAD = 1e-3
_OTHER_ASPECT = 2  # a square and a frame of 16 : 9 still count as alike
_OTHER_SCALE = 4

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Novelty:
    """(v − the best class's score), moved and scaled so that `usual` is 0 and `far` is 1.

    v = k(x, x) − kAkᵀ is the variance that the ridge, as a Gaussian process, has left at x. With x
    standardised and a 1 put after it, that is ‖x‖² − ‖basis·x‖².
    """

    shares: Shares
    mean: Annotated[Tensor, "inputs"]
    scale: Annotated[Tensor, "inputs"]
    basis: Annotated[Tensor, "directions inputs+1"]  # in fp16
    less_best_score: bool = False  # not for tags, where an image with none is as usual as any
    usual: float = 0.0  # the median among the task's examples, each left out with its group
    far: float = 1.0  # 5% of them lie beyond

    @classmethod
    def fit(
        cls,
        examples: Examples,
        shares: Shares,
        anchors: Tensor,
        rows: Tensor,
        scores: Tensor | None = None,
    ) -> "Novelty":
        """Span the basis by the `anchors`, and set the scale by `rows` and their left-out `scores`.

        With A = (K + λI)⁻¹ = L⁻ᵀL⁻¹ over the anchors, the basis is L⁻¹X. Without the anchors of a
        group g, the variance at x would be higher by aᵀ(A_gg)⁻¹a, where a = (Ak)_g.
        """
        features, anchors = examples.features, anchors[:MOST_DIRECTIONS]
        novelty, inverse = cls.spanning(features[anchors], shares, column_scales(features, shares))

        own = novelty.inputs(features[rows])
        projected = own @ novelty.basis.T
        values = own.square().sum(1) - projected.square().sum(1)
        pulls, precision = projected @ inverse, inverse.T @ inverse
        anchor_groups, own_groups = examples.groups[anchors], examples.groups[rows]
        for group in anchor_groups[torch.isin(anchor_groups, own_groups)].unique():
            g, members = (anchor_groups == group).nonzero()[:, 0], own_groups == group
            a = pulls[members][:, g]
            values[members] += (a * torch.linalg.solve(precision[g][:, g], a.T).T).sum(1)
        if scores is not None:
            values -= scores.amax(1)
        # Of n examples, the highest is passed by one new image in n + 1.
        level = min((1 - BEYOND) * (len(values) + 1) / len(values), 1)
        usual, far = values.quantile(torch.tensor([0.5, level])).tolist()
        far = max(far, usual + _LEAST_SPREAD)
        return replace(novelty.scaled(usual, far), less_best_score=scores is not None)

    @classmethod
    def spanning(cls, anchors: Features, shares: Shares, scale: Tensor) -> tuple["Novelty", Tensor]:
        """Make one that has no scale yet, and whose basis is still in fp32. Also give L⁻¹."""
        novelty = cls(shares, anchors.matrix(shares).mean(0), scale, torch.empty(0))
        x, identity = novelty.inputs(anchors), torch.eye(len(anchors))
        factor = torch.linalg.cholesky((x @ x.T + PENALTY * identity).double())
        inverse = torch.linalg.solve_triangular(factor, identity.double(), upper=False).float()
        return replace(novelty, basis=inverse @ x), inverse

    def scaled(self, usual: float, far: float) -> "Novelty":
        return replace(self, basis=self.basis.half(), usual=usual, far=far)

    def __call__(self, features: Features, scores: Tensor) -> Tensor:
        """`scores` are those of the task's first member."""
        best = scores.amax(1) if self.less_best_score else 0.0
        return (self.variance(features) - best - self.usual) / (self.far - self.usual)

    def variance(self, features: Features) -> Tensor:
        x = self.inputs(features)
        return x.square().sum(1) - (x @ self.basis.to(torch.float32).T).square().sum(1)

    def unexplained(self, features: Features) -> Tensor:
        """The part of x that the examples do not span. Its product with x is the variance."""
        x, basis = self.inputs(features), self.basis.to(torch.float32)
        return x - x @ basis.T @ basis

    def inputs(self, features: Features) -> Tensor:
        return F.pad((features.matrix(self.shares) - self.mean) * self.scale, (0, 1), value=1.0)


def fit_novelty(examples: Examples, head: Head, anchors: Tensor, left_out: LeftOut) -> Novelty:
    """Fit novelty on the parts that the first member reads, and on its left-out scores."""
    frozen = cast(RidgeMember, head.members[0])
    sample = slice(None, None, len(left_out.rows) // MOST_LEFT_OUT + 1)
    rows, scores = left_out.rows[sample], left_out.frozen_scores[sample]
    if not len(rows):  # no group can be spared, so single images must do
        rows, examples = anchors, replace(examples, groups=torch.arange(len(examples)))
        scores = frozen(examples.features[rows]) * head.class_boost
    best_of = None if examples.classes.multi_label else scores
    return Novelty.fit(examples, frozen.ridge.shares, anchors, rows, best_of)


@dataclass(frozen=True)
class Shapes:
    """The sizes of the images that a task learned from."""

    typical: Size
    aspects: tuple[float, float]  # the least and the most of long side over short side
    sides: tuple[float, float]  # and of the side of a square with the image's area

    @classmethod
    def of(cls, sizes: Tensor) -> "Shapes | None":
        """Summarise each image's width and height. One of unknown size has zeros."""
        known = sorted(((w, h) for w, h in sizes.tolist() if w), key=lambda s: (_side(s), s))
        if not known:
            return None
        aspects = list(map(_aspect, known))
        sides = _side(known[0]), _side(known[-1])
        return cls(known[len(known) // 2], (min(aspects), max(aspects)), sides)

    def are_unlike(self, size: Size, seen: int) -> bool:
        """Scale counts only if one of the two is below the `seen` pixels that the model reads.

        Two larger images are likely one scene at two resolutions, and a tiny one is likely a crop.
        """
        (flattest, longest), (smallest, largest) = self.aspects, self.sides
        side = _side(size)
        return (
            not flattest / _OTHER_ASPECT < _aspect(size) < longest * _OTHER_ASPECT
            or (largest < seen and side > largest * _OTHER_SCALE)
            or (side < seen and side < smallest / _OTHER_SCALE)
        )


def _aspect(size: Size) -> float:
    return max(size) / min(size)


def _side(size: Size) -> float:
    return math.sqrt(size[0] * size[1])
