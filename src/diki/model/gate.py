"""The gate says whether an image belongs to a task at all.

`ridge` and `diki-plus` have a `NeighbourGate`, and the paper's method has a `GaussianGate`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import EMBEDDING, Features, Part, Shares
from diki.model.examples import Examples, round_robin
from diki.model.groups import count_by_class

MISSED = 0.04  # the share of a task's own images that its gate turns away
_NEIGHBOURS = 3
_ANCHOR_BYTES = 4 * 2**20
_CALIBRATION_IMAGES = 4096
# With few images a class, a left-out image has too few classmates to show how close a new one
# would be. These many distinct images are enough; below, the threshold has a floor.
_ENOUGH_IMAGES = 4
_FLOOR = 0.5

_FOLDS = 10
_SHRINKAGE = 0.5
_STEEPNESS = 15.0  # the Gaussian's weight is 0.9 at 85% of its limit, and under 0.001 at 150%


class Match(NamedTuple):
    """What a gate says of each image."""

    closeness: Tensor  # it compares only among gates of one `precedence`
    margin: Tensor  # from 0 on, the image is familiar
    branch_weight: Tensor


@dataclass(frozen=True, eq=False)
class NeighbourGate:
    """closeness = mean cosine to the nearest anchors + cosine to the nearest class prompt.

    Cosines to anchors are taken after subtracting some of their mean, which widens the gap to
    other domains without making the task's own centre look foreign.
    """

    kind = "neighbours"
    precedence = 0
    vetoes = False  # a task stays in the running even if its gate is shut

    anchors: Features  # a bounded sample of the examples, in fp16
    targets: Tensor
    shares: Shares
    neighbours: int
    threshold: float
    centring: float = 0.5  # how much of the mean is subtracted

    @classmethod
    def fit(cls, examples: Examples, shares: Shares, anchors: Tensor) -> "NeighbourGate":
        """Set the threshold at a low quantile of each picture's closeness without its own group.

        A picture counts once, by its least close copy: copies that were all moved or saved alike
        resemble those of other pictures more than a new image will.
        """
        targets, pictures = examples.strata, examples.picture_ids
        neighbours = int((targets[anchors].bincount().median() // 2).clamp(1, _NEIGHBOURS))
        features = examples.features.only(shares)[anchors]
        gate = cls(features, targets[anchors], shares, neighbours, _FLOOR)

        sample = slice(_CALIBRATION_IMAGES)
        own = gate.left_out_closeness(examples, sample, anchors)
        by_picture = torch.full((int(pictures.max()) + 1,), torch.inf)
        own = by_picture.scatter_reduce(0, pictures[sample], own, "amin")
        own = own[own.isfinite()]
        threshold = float(own.quantile(MISSED)) if len(own) else _FLOOR
        if count_by_class(targets, pictures).median() < _ENOUGH_IMAGES:
            threshold = max(threshold, _FLOOR)
        return replace(gate, threshold=threshold - 1e-3)  # rounding must not turn a tie away

    def __call__(self, features: Features, texts: Tensor) -> Match:
        closeness = self.closeness(features, texts)
        return Match(closeness, closeness - self.threshold, torch.ones_like(closeness))

    def closeness(self, features: Features, texts: Tensor, ignored: Tensor | None = None) -> Tensor:
        """`ignored`, (images, anchors), marks the anchors that an image may not use."""
        cosines = self._centred(features) @ self._centred_anchors.T
        if ignored is not None:
            cosines = cosines.masked_fill(ignored, -torch.inf)
        nearest = cosines.topk(self.neighbours, dim=1).values.mean(1)
        return nearest + (features.embedding.float() @ texts.T).amax(1)

    def left_out_closeness(
        self, examples: Examples, rows: Tensor | slice, anchors: Tensor
    ) -> Tensor:
        """The closeness of some examples without their groups. `anchors` are the gate's rows."""
        ignored = examples.groups[rows, None] == examples.groups[anchors]
        features = examples.features.only(self.shares)[rows]
        return self.closeness(features, examples.classes.texts, ignored)

    def _centred(self, features: Features) -> Tensor:
        parts = [
            F.normalize(features.parts[part].float() - self._centres[part]) * share**0.5
            for part, share in self.shares.items()
        ]
        return torch.cat(parts, dim=1)

    @cached_property
    def _centres(self) -> dict[Part, Tensor]:
        anchors = self.anchors.parts
        return {part: self.centring * anchors[part].float().mean(0) for part in self.shares}

    @cached_property
    def _centred_anchors(self) -> Tensor:
        return self._centred(self.anchors)


def draw_anchors(examples: Examples, shares: Shares) -> Tensor:
    """Pick one copy of each picture, from each class in turn, and in it from each group in turn."""
    targets, pictures = examples.strata, examples.picture_ids
    classes = len(targets.unique())
    row_bytes = 2 * sum(examples.features.widths[part] for part in shares)
    room = max(min(max(512, 16 * classes), _ANCHOR_BYTES // row_bytes), classes)
    rows = round_robin(pictures)[: len(pictures.unique())].sort().values
    rows = rows[round_robin(examples.groups[rows])]
    return rows[round_robin(targets[rows])][:room]


@dataclass(frozen=True, eq=False)
class GaussianGate:
    """One Gaussian over the frozen embeddings (Tang et al., arXiv 2407.05342, section 4.2).

    The defaults are the constants of the authors' code.
    """

    kind = "gaussian"
    precedence = 1

    mean: Annotated[Tensor, "features"]
    whitening: Annotated[Tensor, "features features"]  # L⁻¹, where Σ = L·Lᵀ
    scale: float | None = None  # None: the number of features, d
    offset: float = 1.0
    familiar_weight: float = 0.5  # from this weight on, an image counts as familiar
    least_weight: float = 1e-3  # below this weight, a branch is not worth its pass

    @classmethod
    def of(cls, embeddings: Tensor, covariance: Tensor | None = None) -> "GaussianGate":
        """Make the authors' gate. Σ is the given covariance, or else the unbiased one, + 1e-7·I."""
        x = embeddings.double()
        identity = torch.eye(x.shape[1], dtype=x.dtype)
        covariance = x.T.cov() if covariance is None else covariance
        lower = torch.linalg.cholesky(covariance + 1e-7 * identity)
        whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
        return cls(x.mean(0).float(), whitening.float())

    @classmethod
    def fit(cls, embeddings: Tensor, groups: Tensor) -> "GaussianGate":
        """Fit a gate that opens for the task's own new images, however few it was taught.

        That is the authors' gate if it lets left-out images in, which takes several times d images.
        Otherwise the covariance is shrunk, and under that one their sigmoid is open to any domain.
        So w = sigmoid(15·(1 − D / limit)), with a limit that few left-out images exceed.
        """
        x, folds = embeddings.double(), _folds(groups)
        if len(x) > 2 * x.shape[1]:
            opens = []
            for fold in folds:
                rest = cls.of(x[~fold], _covariance(x[~fold]))
                opens.append(
                    rest.weight(rest.log_density(embeddings[fold])) >= rest.familiar_weight
                )
            if torch.cat(opens).float().mean() >= 1 - MISSED:
                return cls.of(x)

        sphere = x.var(0).mean() * torch.eye(x.shape[1], dtype=x.dtype)

        def shrunk(rows: Tensor) -> GaussianGate:
            return cls.of(rows, _covariance(rows).lerp(sphere, _SHRINKAGE))

        distances = torch.cat([shrunk(x[~fold]).distance(embeddings[fold]) for fold in folds])
        limit, gate = max(float(distances.quantile(1 - MISSED)), 1.0), shrunk(x)
        scale = limit / (2 * _STEEPNESS)  # since S falls by ½ for each unit of D
        at_the_limit = float(gate.log_density(gate.mean[None])) - limit / 2
        return replace(gate, scale=scale, offset=at_the_limit / scale)

    @property
    def vetoes(self) -> bool:
        """On few images the authors' gate shuts out its own, so only a fitted one has a veto."""
        return self.scale is not None

    @property
    def shares(self) -> Shares:
        return {EMBEDDING: 1.0}

    @property
    def anchors(self) -> Features:
        """A Gaussian keeps no example."""
        return Features({EMBEDDING: self.whitening[:0]})

    @property
    def targets(self) -> Tensor:
        return torch.empty(0, dtype=torch.long)

    def __call__(self, features: Features, texts: Tensor) -> Match:
        density = self.log_density(features.embedding)
        weight = self.weight(density)
        return Match(density, weight - self.familiar_weight, weight * (weight >= self.least_weight))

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


def _folds(groups: Tensor) -> list[Tensor]:
    """Make a mask for each fold. A group stays together, unless it is the only one."""
    order = {group: number for number, group in enumerate(dict.fromkeys(groups.tolist()))}
    numbers = torch.tensor([order[group] for group in groups.tolist()])
    numbers = (numbers if numbers.any() else torch.arange(len(groups))) % _FOLDS
    return [numbers == fold for fold in numbers.unique()]


def _covariance(rows: Tensor) -> Tensor:
    return rows.T.cov(correction=int(len(rows) > 1))
