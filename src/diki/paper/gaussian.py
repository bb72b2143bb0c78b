"""The paper's gate: one Gaussian a task over frozen embeddings (arXiv 2407.05342, section 4.2)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gaussian:
    mean: Tensor  # (features,)
    whitening: Tensor  # L⁻¹, where Σ = L·Lᵀ
    offset: float = 1.0
    open: float = 0.5  # from this weight on, an image counts as familiar
    shut: float = 1e-3  # below this weight, a branch is not worth its pass

    @classmethod
    def fit(cls, embeddings: Tensor, *, shrink: bool = False) -> "Gaussian":
        """Σ is the unbiased covariance + 1e-7·I, or Ledoit and Wolf's shrunk estimate."""
        x = embeddings.double()
        if shrink:
            from sklearn.covariance import ledoit_wolf

            covariance = torch.from_numpy(ledoit_wolf(x.numpy())[0])
        else:
            covariance = x.T.cov()
        identity = torch.eye(x.shape[1], dtype=x.dtype)
        lower = torch.linalg.cholesky(covariance + 1e-7 * identity)
        whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
        return cls(x.mean(0).float(), whitening.float())

    def log_density(self, embeddings: Tensor) -> Tensor:
        """S = −½·((x − μ)ᵀΣ⁻¹(x − μ) + log|Σ| + d·log 2π)."""
        distance = ((embeddings - self.mean) @ self.whitening.T).square().sum(1)
        log_determinant = -2 * self.whitening.diagonal().log().sum()
        return -(distance + log_determinant + len(self.mean) * math.log(2 * math.pi)) / 2

    def weight(self, log_density: Tensor) -> Tensor:
        """w = sigmoid(S/d − 1), as the authors' code has it; their text gives sigmoid(S)."""
        return torch.sigmoid(log_density / len(self.mean) - self.offset)
