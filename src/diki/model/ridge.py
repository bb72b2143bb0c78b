"""The frozen member: a guess from the class names, and a ridge regression that corrects it.

X is the standardised features and Y the one-hot labels less a guess. D weighs each class the same.
With X and Y centred, and their rows scaled by √D:

    W = (XᵀX + λI)⁻¹XᵀY = Xᵀ(XXᵀ + λI)⁻¹Y

The smaller of the two systems is solved. The fit on the examples is HY, where

    I − H = I − X(XᵀX + λI)⁻¹Xᵀ − uuᵀ = λ(XXᵀ + λI)⁻¹ − uuᵀ

and u = √D / ‖√D‖ stands for the bias. Without a group g of examples, the residuals of that group
would have been (I − H)_gg⁻¹ times what they are, so no second solve is needed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Part, Shares
from diki.backbone.model import Backbone
from diki.model.examples import Examples
from diki.model.member import LeaveOut, Member

PENALTY = 0.2  # λ, for inputs scaled to a mean squared length of 1
DAMPING = 0.5
_PLENTY = 16  # images from which a class needs no help against larger ones
_NAME_WEIGHT = 0.5
_FEW = 4  # images a class up to which good names may count for more than their usual weight
_CHUNK = 4096
_STRIP = 512  # columns of XᵀX at a time


@dataclass(frozen=True, eq=False)
class Ridge:
    """r(x) = ((x − mean)·scale)·W + bias, x being the parts of `shares` side by side."""

    shares: Shares
    mean: Annotated[Tensor, "inputs"]
    scale: Annotated[Tensor, "inputs"]  # it holds the shares
    weights: Annotated[Tensor, "inputs classes"]  # in fp16
    bias: Annotated[Tensor, "classes"]

    def __call__(self, features: Features) -> Tensor:
        return self.inputs(features) @ self._wide_weights + self.bias

    def inputs(self, features: Features) -> Tensor:
        return (features.matrix(self.shares) - self.mean) * self.scale

    @cached_property
    def _wide_weights(self) -> Tensor:
        return self.weights.float()


@dataclass(frozen=True, eq=False)
class RidgeMember(Member):
    """s = name_weight·softmax(f·Tᵀ) + r(x), for the frozen embedding f and the class texts T."""

    kind = "ridge"

    texts: Annotated[Tensor, "classes features"]  # in fp16, times the backbone's logit scale
    name_weight: float
    ridge: Ridge

    @classmethod
    def fit(cls, examples: Examples, backbone: Backbone, penalty: float) -> tuple[Member, LeaveOut]:
        """The names count for as much as zero-shot proves right on the examples."""
        targets, name_weight = examples.targets, 0.0
        texts = (backbone.scale * examples.classes.texts).half()
        if not examples.classes.multi_label and len(texts) > 1:
            name_weight = _worth_of_names(examples.features.embedding, targets, texts.float())
            if targets.bincount().median() > _FEW:
                name_weight = min(name_weight, _NAME_WEIGHT)
        guess = partial(guess_by_name, texts=texts, weight=name_weight)
        solve = solve_for(examples, examples.head_shares(backbone.depth), guess, penalty)
        return cls(texts, name_weight, solve.ridge), solve.left_out

    @property
    def parts(self) -> Iterable[Part]:
        return self.ridge.shares

    def __call__(self, features: Features) -> Tensor:
        return self.guess(features.embedding) + self.ridge(features)

    def guess(self, embeddings: Tensor) -> Tensor:
        return guess_by_name(embeddings, self.texts, self.name_weight)

    def direction(self, position: int, branch_weight: float) -> Tensor:
        text = self.texts[position].float()
        correction = (self.ridge.scale * self.ridge.weights[:, position])[: len(text)]
        return F.normalize(correction, dim=0).lerp(F.normalize(text, dim=0), self.name_weight)


def guess_by_name(embeddings: Tensor, texts: Tensor, weight: float) -> Tensor:
    return weight * (embeddings.float() @ texts.float().T).softmax(1)


def class_boost(targets: Tensor) -> Tensor:
    """A ridge's scores shrink for a class with few images. These factors make up for that."""
    counts = targets.bincount().clamp(max=_PLENTY)
    return (counts.max() / counts) ** 0.25


def solve_for(
    examples: Examples, shares: Shares, guess: Callable[[Tensor], Tensor], penalty: float = PENALTY
) -> "Solve | SolveByTag":
    """Fit a ridge to what `guess`, which reads the first part of `shares`, gets wrong."""
    features, targets = examples.features, examples.targets
    if examples.unchecked.any():
        return SolveByTag(features, shares, targets, examples.unchecked, penalty)
    first, classes = features.parts[next(iter(shares))], len(examples.classes)
    return Solve(
        features, shares, targets, classes, lambda rows: guess(first[rows]), penalty=penalty
    )


class Solve:
    """One solve of the system above, from which the ridge and its left-out answers both come."""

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
            sums = [(balance[rows] @ values(rows)).double() for rows in chunks]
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
                for at in range(0, x.shape[1], _STRIP):  # Cholesky reads the lower half alone
                    gram[at:, at : at + _STRIP] += x[:, at:].T @ x[:, at : at + _STRIP]
                moments += x.T @ self._y(rows)
            self._factor = self._factorised(gram)
            self._weights = torch.cholesky_solve(moments, self._factor).float()
            self._factor = self._factor.float()  # which is exact enough here, and twice as fast

    @property
    def ridge(self) -> Ridge:
        return Ridge(self._shares, self._mean, self._scale, self._weights.half(), self._bias)

    def left_out(self, rows: Tensor, groups: Tensor) -> Tensor:
        """Score `rows`, guess included, each by a fit without its group.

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
        overlaps = (z @ z.mT).double()
        rest = self._penalty * overlaps if self._dual else torch.eye(g.shape[1]) - overlaps
        return torch.linalg.solve(rest - u @ u.mT, residuals).float()

    def _whitened(self, vectors: Tensor) -> Tensor:
        factor = self._factor
        return torch.linalg.solve_triangular(factor, vectors.T.to(factor), upper=False).T

    def _x(self, rows: Tensor) -> Tensor:
        x = self._features[rows].matrix(self._shares) - self._mean
        return x.mul_(self._root[rows]).mul_(self._scale)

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
    """Each tag is fitted to the examples that were checked for it.

    Tags that came in one update have the same such examples, and share a solve.
    """

    def __init__(
        self, features: Features, shares: Shares, targets: Tensor, unchecked: Tensor, penalty: float
    ):
        self._features, self._classes = features, targets.shape[1]
        self._solves: list[tuple[Tensor, Tensor, Solve]] = []  # with a mask of rows, and the tags
        masks, cohorts = (~unchecked).unique(dim=1, return_inverse=True)
        for cohort, checked in enumerate(masks.T):
            tags = (cohorts == cohort).nonzero()[:, 0]
            rows = slice(None) if checked.all() else checked
            solve = Solve(
                features[rows], shares, targets[rows][:, tags], len(tags), penalty=penalty
            )
            self._solves.append((checked, tags, solve))

    @property
    def ridge(self) -> Ridge:
        """Join the solves, rewritten for the mean and the scale of the one with the most rows."""
        base = max(self._solves, key=lambda each: int(each[0].sum()))[2].ridge
        weights, bias = torch.empty(len(base.mean), self._classes), torch.empty(self._classes)
        for _, tags, solve in self._solves:
            own = solve.ridge
            weights[:, tags] = own.weights * (own.scale / base.scale)[:, None]
            bias[tags] = own.bias + (base.mean - own.mean) * own.scale @ own.weights.float()
        return replace(base, weights=weights.half(), bias=bias)

    def left_out(self, rows: Tensor, groups: Tensor) -> Tensor:
        """Score `rows` as `Solve.left_out` does. A tag that rests on one group gets 1/2."""
        ridge = self.ridge
        scores = torch.cat([ridge(self._features[chunk]) for chunk in rows.split(_CHUNK)])
        for checked, tags, solve in self._solves:
            at = checked[rows].nonzero()[:, 0]
            if len(at) == checked.sum() and len(groups[at].unique()) == 1:
                scores[at[:, None], tags] = 0.5
            elif len(at):
                scores[at[:, None], tags] = solve.left_out(
                    checked.cumsum(0)[rows[at]] - 1, groups[at]
                )
        return scores


def column_scales(features: Features, shares: Shares, damping: float = DAMPING) -> Tensor:
    """Find factors that give each part its share of the variance, and even out its columns.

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


def _worth_of_names(embeddings: Tensor, targets: Tensor, texts: Tensor) -> float:
    """Measure how far zero-shot gets from chance to perfect: 0 for names that mean nothing."""
    guesses = torch.cat([(chunk.float() @ texts.T).argmax(1) for chunk in embeddings.split(4096)])
    recall = (targets.bincount((guesses == targets).float()) / targets.bincount()).mean()
    chance = 1 / len(texts)
    return float(((recall - chance) / (1 - chance)).clamp(0, 1))
