"""Ridge regression onto class labels, with each example's answer had it been left out.

X is the standardised features and Y the one-hot labels less a guess. D weighs each class the same.
With X and Y centred, and their rows scaled by √D:

    W = (XᵀX + λI)⁻¹XᵀY = Xᵀ(XXᵀ + λI)⁻¹Y

The smaller of the two systems is solved. The fit on the examples is HY, where

    I − H = I − X(XᵀX + λI)⁻¹Xᵀ − uuᵀ = λ(XXᵀ + λI)⁻¹ − uuᵀ

and u = √D / ‖√D‖ stands for the bias. Without a group g of examples, the residuals of that group
would have been (I − H)_gg⁻¹ times what they are, so no second solve is needed.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import Features, Shares
from diki.task.head import Ridge

PENALTY = 0.2  # λ, for inputs scaled to a mean squared length of 1
DAMPING = 0.5
_CHUNK = 4096


class Solve:
    def __init__(
        self,
        features: Features,
        shares: Shares,
        targets: Tensor,
        classes: int,
        guess: Callable[[Tensor], Tensor] | None = None,
        *,
        penalty: float = PENALTY,
        damping: float = DAMPING,
    ):
        """`guess` scores some rows. Fitting what it leaves over lets a few images improve on it.

        `targets` has a class for each example, or a row with a bool for each tag.
        """
        self._features, self._shares = features, shares
        self._targets, self._classes, self._guess = targets, classes, guess
        self._penalty = penalty
        balance = torch.ones(len(targets))
        if targets.ndim == 1:
            counts = targets.bincount(minlength=classes)
            balance = len(targets) / counts.count_nonzero() / counts[targets]
        self._root = balance.sqrt()[:, None]
        everything = torch.arange(len(targets))
        chunks = everything.split(_CHUNK)

        def mean(values: Callable[[Tensor], Tensor]) -> Tensor:
            sums = [balance[rows].double() @ values(rows).double() for rows in chunks]
            return (torch.stack(sums).sum(0) / len(targets)).float()

        self._mean = mean(lambda rows: features[rows].matrix(shares))
        self._bias = mean(self._wanted)
        self._scale = column_scales(features, shares, damping)
        self._dual = len(targets) < len(self._mean)
        if self._dual:
            x, y = self._x(everything), self._y(everything)
            self._factor = self._factorised((x @ x.T).double())
            self._weights = x.T @ torch.cholesky_solve(y.double(), self._factor).float()
        else:
            gram = torch.zeros(len(self._mean), len(self._mean), dtype=torch.float64)
            moments = torch.zeros(len(self._mean), classes, dtype=torch.float64)
            for rows in chunks:
                x = self._x(rows)
                gram += x.T @ x
                moments += x.T @ self._y(rows)
            self._factor = self._factorised(gram)
            self._weights = torch.cholesky_solve(moments, self._factor).float()

    @property
    def ridge(self) -> Ridge:
        weights = self._weights.half().float()
        return Ridge(self._shares, self._mean, self._scale, weights, self._bias)

    def left_out(self, rows: Tensor, groups: Tensor) -> Tensor:
        """The scores of `rows`, guess included, each from a fit without its group.

        `groups` has a number for each of `rows`, which must hold whole groups.
        """
        residuals = torch.empty(len(rows), self._classes)
        order = groups.argsort(stable=True)
        sizes = groups.bincount()[groups[order]]
        for size in sizes.unique().tolist():  # groups of one size are solved together
            for g in order[sizes == size].view(-1, size).split(max(_CHUNK // size, 1)):
                residuals[g] = self._left_out_residuals(rows[g])
        return self._labels(rows) - residuals / self._root[rows]

    def covariance(self, features: Features) -> Tensor:
        """S = λx(XᵀX + λI)⁻¹xᵀ: what the examples leave open about new images, pair by pair."""
        x = (features.matrix(self._shares) - self._mean) * self._scale
        if not self._dual:
            z = self._whitened(x).float()
            return self._penalty * z @ z.T
        z = self._whitened(x @ self._x(torch.arange(len(self._targets))).T).float()
        return x @ x.T - z @ z.T

    def _left_out_residuals(self, g: Tensor) -> Tensor:
        """`g` is (groups, size), and holds row numbers."""
        rows = g.flatten()
        x = self._x(rows)
        residuals = (self._y(rows) - x @ self._weights).double().unflatten(0, g.shape)
        z = self._whitened(F.one_hot(rows, len(self._targets)) if self._dual else x)
        z, u = z.unflatten(0, g.shape), self._root[g].double() / len(self._targets) ** 0.5
        rest = self._penalty * z @ z.mT if self._dual else torch.eye(g.shape[1]) - z @ z.mT
        return torch.linalg.solve(rest - u @ u.mT, residuals).float()

    def _whitened(self, vectors: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor, vectors.T.double(), upper=False).T

    def _x(self, rows: Tensor) -> Tensor:
        centred = self._features[rows].matrix(self._shares) - self._mean
        return self._root[rows] * centred * self._scale

    def _y(self, rows: Tensor) -> Tensor:
        return self._root[rows] * (self._wanted(rows) - self._bias)

    def _wanted(self, rows: Tensor) -> Tensor:
        return self._labels(rows) - (self._guess(rows) if self._guess else 0)

    def _labels(self, rows: Tensor) -> Tensor:
        targets = self._targets[rows]
        return (targets if targets.ndim > 1 else F.one_hot(targets, self._classes)).float()

    def _factorised(self, gram: Tensor) -> Tensor:
        gram.diagonal().add_(self._penalty)
        return torch.linalg.cholesky(gram)


class SolveByTag:
    """Each tag is fitted to the examples of which it was said whether they have it.

    Tags that came in one update have the same such examples, and share a solve.
    """

    def __init__(
        self, features: Features, shares: Shares, targets: Tensor, unsaid: Tensor, penalty: float
    ):
        self._features, self._classes = features, targets.shape[1]
        self._solves: list[tuple[Tensor, Tensor, Solve]] = []  # with a mask of rows, and the tags
        masks, cohorts = (~unsaid).unique(dim=1, return_inverse=True)
        for cohort, said in enumerate(masks.T):
            tags = (cohorts == cohort).nonzero()[:, 0]
            rows = slice(None) if said.all() else said
            solve = Solve(
                features[rows], shares, targets[rows][:, tags], len(tags), penalty=penalty
            )
            self._solves.append((said, tags, solve))

    @property
    def ridge(self) -> Ridge:
        """All the solves, rewritten for the mean and the scale of the one with the most rows."""
        base = max(self._solves, key=lambda each: int(each[0].sum()))[2].ridge
        weights, bias = torch.empty(len(base.mean), self._classes), torch.empty(self._classes)
        for _, tags, solve in self._solves:
            own = solve.ridge
            weights[:, tags] = own.weights * (own.scale / base.scale)[:, None]
            bias[tags] = own.bias + (base.mean - own.mean) * own.scale @ own.weights
        return replace(base, weights=weights.half().float(), bias=bias)

    def left_out(self, rows: Tensor, groups: Tensor) -> Tensor:
        """As `Solve.left_out`. A tag that rests on one group alone is left at even odds."""
        ridge = self.ridge
        scores = torch.cat([ridge(self._features[chunk]) for chunk in rows.split(_CHUNK)])
        for said, tags, solve in self._solves:
            at = said[rows].nonzero()[:, 0]
            if len(at) == said.sum() and len(groups[at].unique()) == 1:
                scores[at[:, None], tags] = 0.5
            elif len(at):
                scores[at[:, None], tags] = solve.left_out(said.cumsum(0)[rows[at]] - 1, groups[at])
        return scores


def column_scales(features: Features, shares: Shares, damping: float = DAMPING) -> Tensor:
    """Factors that give each part its share of the variance, and even out its columns.

    `damping` times the part's mean spread is added to each, so a quiet column's noise stays quiet.
    """
    scales = []
    for part, share in shares.items():
        chunks, count = features.parts[part].split(_CHUNK), len(features)
        mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / count
        squares = torch.stack([(chunk.float() - mean).square_().sum(0) for chunk in chunks])
        spread = (squares.sum(0) / count).sqrt()
        scale = 1 / (spread + damping * spread.mean() + 1e-4)
        scales.append(share**0.5 * scale / (scale * spread).norm().clamp(min=1))
    return torch.cat(scales)
