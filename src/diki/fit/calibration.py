"""Turning scores into probabilities, by the answers of examples that were left out."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_USUAL_INVERSE_TEMPERATURE = 10.0
_THRESHOLD_SPREAD = 0.1  # how far a tag's threshold usually lies from 1/2


def fit_inverse_temperature(scores: Tensor, targets: Tensor) -> float:
    """The multiplier that makes left-out scores most likely, under a log-normal prior.

    Without the prior, a set with no mistake would drive it to infinity.
    """
    from scipy.optimize import minimize_scalar

    def cost(logarithm: float) -> float:
        logits = _USUAL_INVERSE_TEMPERATURE * math.exp(logarithm) * scores
        losses = F.cross_entropy(logits, targets, reduction="none")
        return float(losses.sum(dtype=torch.float64)) + 2 * logarithm**2

    best = minimize_scalar(cost, bounds=(-3, 1.5), options={"xatol": 1e-3})
    return _USUAL_INVERSE_TEMPERATURE * math.exp(best.x)


def fit_thresholds(scores: Tensor, targets: Tensor, said: Tensor) -> tuple[float, Tensor]:
    """τ and each tag's t in sigmoid(τ·(score − t)), likewise. A rare tag's t stays near 1/2.

    Only the entries that are `said` count.
    """
    from scipy.optimize import minimize

    @torch.enable_grad()
    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        unknowns = torch.tensor(values, requires_grad=True)
        logarithm, shifts = unknowns[0], unknowns[1:]
        margins = scores - 0.5 - _THRESHOLD_SPREAD * shifts
        logits = _USUAL_INVERSE_TEMPERATURE * logarithm.exp() * margins
        loss = F.binary_cross_entropy_with_logits(logits, targets.double(), said, reduction="sum")
        loss = loss + 2 * logarithm**2 + shifts.square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, unknowns)[0].numpy()

    best = minimize(cost, np.zeros(1 + scores.shape[1]), jac=True, method="L-BFGS-B").x
    thresholds = 0.5 + _THRESHOLD_SPREAD * torch.from_numpy(best[1:]).float()
    return _USUAL_INVERSE_TEMPERATURE * math.exp(best[0]), thresholds
