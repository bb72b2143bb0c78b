"""A gate for `diki` that opens for the task's own new images, however few it was taught."""

from dataclasses import replace

import torch
from torch import Tensor

from diki.fit.gate import MISSED
from diki.paper.gaussian import Gaussian

_FOLDS = 10
_SHRINKAGE = 0.5
_STEEPNESS = 15.0  # the weight is 0.9 at 85% of the limit, and under 0.001 at 150%


def fit_gaussian_gate(embeddings: Tensor, groups: Tensor) -> Gaussian:
    """The paper's gate if it lets left-out images in, which takes several times d images.

    Otherwise the covariance is shrunk. Under that one, the paper's sigmoid is open to images of any
    domain. So w = sigmoid(15·(1 − D / limit)), with a limit that few left-out images exceed.
    """
    x, folds = embeddings.double(), _folds(groups)
    if len(x) > 2 * x.shape[1]:
        opens = []
        for fold in folds:
            rest = Gaussian.fit(x[~fold], _covariance(x[~fold]))
            opens.append(rest.weight(rest.log_density(embeddings[fold])) >= rest.open)
        if torch.cat(opens).float().mean() >= 1 - MISSED:
            return Gaussian.fit(x)

    sphere = x.var(0).mean() * torch.eye(x.shape[1], dtype=x.dtype)

    def shrunk(rows: Tensor) -> Gaussian:
        return Gaussian.fit(rows, _covariance(rows).lerp(sphere, _SHRINKAGE))

    distances = torch.cat([shrunk(x[~fold]).distance(embeddings[fold]) for fold in folds])
    limit, gate = max(float(distances.quantile(1 - MISSED)), 1.0), shrunk(x)
    scale = limit / (2 * _STEEPNESS)  # since S falls by ½ for each unit of D
    at_the_limit = float(gate.log_density(gate.mean[None])) - limit / 2
    return replace(gate, scale=scale, offset=at_the_limit / scale)


def _folds(groups: Tensor) -> list[Tensor]:
    """A mask for each. A group stays together, unless it is the only one."""
    numbers = groups.unique(return_inverse=True)[1]
    numbers = (numbers if numbers.any() else torch.arange(len(groups))) % _FOLDS
    return [numbers == fold for fold in numbers.unique()]


def _covariance(rows: Tensor) -> Tensor:
    return rows.T.cov(correction=int(len(rows) > 1))
