"""How new an image is to a task: a new class in a known domain passes the gate, but shows here."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Shares
from diki.model.examples import Examples
from diki.model.ridge import PENALTY, column_scales

MOST_DIRECTIONS = 2048  # the fit is cubic in them
_BEYOND = 0.05
_LEAST_SPREAD = 1e-3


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
        mean, scale = features[anchors].matrix(shares).mean(0), column_scales(features, shares)
        novelty = cls(shares, mean, scale, torch.empty(0), scores is not None)
        x, identity = novelty.inputs(features[anchors]), torch.eye(len(anchors))
        factor = torch.linalg.cholesky((x @ x.T + PENALTY * identity).double())
        inverse = torch.linalg.solve_triangular(factor, identity.double(), upper=False).float()
        basis = inverse @ x

        own = novelty.inputs(features[rows])
        projected = own @ basis.T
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
        level = min((1 - _BEYOND) * (len(values) + 1) / len(values), 1)
        usual, far = values.quantile(torch.tensor([0.5, level])).tolist()
        far = max(far, usual + _LEAST_SPREAD)
        return replace(novelty, basis=basis.half(), usual=usual, far=far)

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
