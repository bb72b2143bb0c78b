"""Ridge regression onto class labels, in closed form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTY = 0.2  # λ, for inputs scaled to a mean squared length of 1
_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Ridge:
    """r(x) = ((x − mean)·scale)·W + bias. Its size does not depend on the number of images."""

    mean: Tensor  # (inputs,)
    scale: Tensor  # (inputs,)
    weights: Tensor  # (inputs, classes), holding only values that fp16 stores exactly
    bias: Tensor  # (classes,)

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        return ((torch.cat(list(parts), dim=1) - self.mean) * self.scale) @ self.weights + self.bias

    @classmethod
    def fit(
        cls,
        parts: Sequence[Tensor],
        shares: Sequence[float],
        targets: Tensor,
        classes: int,
        prior: Callable[[slice], Tensor] | None = None,
    ) -> "Ridge":
        """W = (XᵀDX + λI)⁻¹XᵀD(Y − P), with D weighing each class the same.

        X is `parts` side by side, each taking its share of the variance. Y is one-hot, and P is
        `prior` for those rows: fitting what it leaves over lets a few images improve on it.
        """
        counts = targets.bincount(minlength=classes)
        balance = (len(targets) / counts.count_nonzero() / counts[targets]).double()[:, None]
        mean = torch.cat([(balance.T.float() @ part)[0] for part in parts]) / len(targets)
        scale = torch.cat([_scale(p) * share**0.5 for p, share in zip(parts, shares, strict=True)])
        chunks = [slice(first, first + _CHUNK) for first in range(0, len(targets), _CHUNK)]

        def wanted(rows: slice) -> Tensor:
            return F.one_hot(targets[rows], classes).double() - (prior(rows) if prior else 0)

        bias = torch.stack([(balance[c] * wanted(c)).sum(0) for c in chunks]).sum(0) / len(targets)

        def weighted(rows: slice) -> tuple[Tensor, Tensor]:
            x = (torch.cat([part[rows] for part in parts], dim=1) - mean) * scale
            return balance[rows].sqrt() * x, balance[rows].sqrt() * (wanted(rows) - bias)

        if len(targets) < len(mean):  # the dual form solves the smaller system
            x, y = weighted(slice(None))
            weights = x.T @ _solve(x @ x.T, y)
        else:
            gram = torch.zeros(len(mean), len(mean), dtype=torch.float64)
            moments = torch.zeros(len(mean), classes, dtype=torch.float64)
            for x, y in map(weighted, chunks):
                gram += x.T @ x
                moments += x.T @ y
            weights = _solve(gram, moments)
        return cls(mean, scale, weights.half().float(), bias.float())


def _scale(part: Tensor) -> Tensor:
    """Evens out the columns' spreads, though not so far that a quiet column's noise counts."""
    spread = part.std(0, correction=0)
    scale = 1 / (spread + spread.mean() / 2 + 1e-4)
    return scale / (scale * spread).norm().clamp(min=1)


def _solve(gram: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve(gram + PENALTY * torch.eye(len(gram), dtype=gram.dtype), right)
