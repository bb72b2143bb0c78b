"""The paper's Gaussian of a task, for the methods that pick a task by it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from diki.model.gate import GaussianGate


def gaussian_state(embeddings: Tensor, *, shrink: bool) -> dict[str, Tensor]:
    """With the authors' covariance, or with Ledoit and Wolf's shrunk estimate."""
    covariance = None
    if shrink:
        from sklearn.covariance import ledoit_wolf

        covariance = torch.from_numpy(ledoit_wolf(embeddings.double().numpy())[0])
    gaussian = GaussianGate.of(embeddings, covariance)
    return {"mean": gaussian.mean, "whitening": gaussian.whitening}


def gaussian_of(state: Mapping[str, Tensor], stem: str = "") -> GaussianGate:
    return GaussianGate(state[f"{stem}mean"], state[f"{stem}whitening"])
