"""Fitting `Novelty`, and setting its scale on the task's own examples."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import EMBEDDING, Features, Shares
from diki.fit.solve import PENALTY, column_scales
from diki.paper.gaussian import Gaussian
from diki.task.novelty import Novelty

MOST_DIRECTIONS = 2048  # the fit is cubic in them
_BEYOND = 0.05
_LEAST_SPREAD = 1e-3
_FAR_OVER_USUAL = 1.7  # of the left-out variance, on real tasks


def fit_novelty(
    features: Features,
    shares: Shares,
    groups: Tensor,
    anchors: Tensor,
    rows: Tensor,
    best_scores: Tensor | float = 0.0,
) -> Novelty:
    """The basis spans the first `anchors`. `best_scores` are those of `rows`, when left out.

    With A = (K + λI)⁻¹ = L⁻ᵀL⁻¹ over the anchors, the basis is L⁻¹X. Without the anchors of a
    group g, the variance at x would be higher by aᵀ(A_gg)⁻¹a, where a = (Ak)_g.
    """
    anchors = anchors[:MOST_DIRECTIONS]
    mean = features[anchors].matrix(shares).mean(0)
    novelty = Novelty(shares, mean, column_scales(features, shares), torch.empty(0))
    x, identity = novelty.inputs(features[anchors]), torch.eye(len(anchors))
    factor = torch.linalg.cholesky((x @ x.T + PENALTY * identity).double())
    inverse = torch.linalg.solve_triangular(factor, identity.double(), upper=False).float()
    basis = inverse @ x

    own = novelty.inputs(features[rows])
    projected = own @ basis.T
    variances = own.square().sum(1) - projected.square().sum(1)
    pulls, precision = projected @ inverse, inverse.T @ inverse
    shared = groups[anchors][torch.isin(groups[anchors], groups[rows])]
    anchor_groups, own_groups = groups[anchors], groups[rows]
    for group in shared.unique():
        g, members = (anchor_groups == group).nonzero()[:, 0], own_groups == group
        a = pulls[members][:, g]
        variances[members] += (a * torch.linalg.solve(precision[g][:, g], a.T).T).sum(1)
    values = variances - best_scores
    # Of n examples, the highest is passed by one new image in n + 1.
    level = min((1 - _BEYOND) * (len(values) + 1) / len(values), 1)
    usual, far = values.quantile(torch.tensor([0.5, level])).tolist()
    return replace(novelty, basis=basis.half(), usual=usual, far=max(far, usual + _LEAST_SPREAD))


def novelty_of_gaussian(gaussian: Gaussian, images: int) -> Novelty:
    """For a task that kept only the covariance of its embeddings, so the scale is an estimate.

    An example's mean leverage h gives its left-out variance as λh / (1 − h).
    """
    _, singular, axes = torch.linalg.svd(gaussian.whitening)
    spreads = singular**-2
    scatter = (images - 1) * spreads / spreads.sum()
    explained = scatter / (scatter + PENALTY)
    leverage = min(float(explained.sum() + 1) / images, 1 / (1 + PENALTY / 2))
    usual = PENALTY * leverage / (1 - leverage)
    basis = F.pad(explained.sqrt()[:, None] * axes, (0, 1, 0, 1))
    basis[-1, -1] = 1
    scale = spreads.sum().rsqrt().expand(len(axes))
    return Novelty(
        {EMBEDDING: 1.0}, gaussian.mean, scale, basis.half(), usual, _FAR_OVER_USUAL * usual
    )
