"""The paper's gate: one Gaussian a task over frozen embeddings (arXiv 2407.05342, section 4.2)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The defaults are the constants of the authors' code."""

    mean: Tensor  # (features,)
    whitening: Tensor  # L⁻¹, where Σ = L·Lᵀ
    scale: float | None = None  # None: the number of features, d
    offset: float = 1.0
    open: float = 0.5  # from this weight on, an image counts as familiar
    shut: float = 1e-3  # below this weight, a branch is not worth its pass

    @classmethod
    def fit(cls, embeddings: Tensor, covariance: Tensor | None = None) -> "Gaussian":
        """Σ is the given covariance, or else the unbiased one, + 1e-7·I."""
        x = embeddings.double()
        identity = torch.eye(x.shape[1], dtype=x.dtype)
        covariance = x.T.cov() if covariance is None else covariance
        lower = torch.linalg.cholesky(covariance + 1e-7 * identity)
        whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
        return cls(x.mean(0).float(), whitening.float())

    def distance(self, embeddings: Tensor) -> Tensor:
        """D = (x − μ)ᵀΣ⁻¹(x − μ)."""
        return ((embeddings - self.mean) @ self.whitening.T).square().sum(1)

    def log_density(self, embeddings: Tensor) -> Tensor:
        """S = −½·(D + log|Σ| + d·log 2π)."""
        log_determinant = -2 * self.whitening.diagonal().log().sum()
        constant = len(self.mean) * math.log(2 * math.pi)
        return -(self.distance(embeddings) + log_determinant + constant) / 2

    def weight(self, log_density: Tensor) -> Tensor:
        """w = sigmoid(S/d − 1), as the authors' code has it; their text gives sigmoid(S)."""
        return torch.sigmoid(log_density / (self.scale or len(self.mean)) - self.offset)
