"""How new an image is to a task: a new class in a known domain passes the gate, but shows here."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import Features, Shares


@dataclass(frozen=True, eq=False)
class Novelty:
    """(v − the best score), moved and scaled so that `usual` is 0 and `far` is 1.

    v = k(x, x) − kAkᵀ is the variance that the ridge, as a Gaussian process, has left at x. With x
    standardised and a 1 put after it, that is ‖x‖² − ‖basis·x‖².
    """

    shares: Shares
    mean: Tensor  # (inputs,)
    scale: Tensor  # (inputs,)
    basis: Tensor  # (directions, inputs + 1), in fp16
    usual: float = 0.0  # the median among the task's examples, each left out with its group
    far: float = 1.0  # 5% of them lie beyond

    def __call__(self, features: Features, best_scores: Tensor | float = 0.0) -> Tensor:
        return (self.variance(features) - best_scores - self.usual) / (self.far - self.usual)

    def variance(self, features: Features) -> Tensor:
        x = self.inputs(features)
        return x.square().sum(1) - (x @ self.basis.to(torch.float32).T).square().sum(1)

    def unexplained(self, features: Features) -> Tensor:
        """What the examples leave of x. Its product with x is the variance."""
        x, basis = self.inputs(features), self.basis.to(torch.float32)
        return x - x @ basis.T @ basis

    def inputs(self, features: Features) -> Tensor:
        return F.pad((features.matrix(self.shares) - self.mean) * self.scale, (0, 1), value=1.0)
