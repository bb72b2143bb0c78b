"""The closed-form classifier of `diki-plus` and `ridge`, and its calibration."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.learning.encoding import Features
from diki.learning.ridge import Ridge

FROZEN_SHARES = (2 / 3, 1 / 3)  # of the variance, for the embedding and the texture
USUAL_SHARPNESS = 10.0
_ZERO_SHOT_WEIGHT = 0.5
_TUNED_WEIGHT = 0.4
_FEW = 4  # images a class up to which good names may count for more than that weight
_PLENTY = 16  # images from which a class needs no help against larger ones


@dataclass(frozen=True, eq=False)
class Member:
    """s = weight·softmax(f·Tᵀ) + ridge: a guess from the class names, and its correction."""

    texts: Tensor  # (classes, features), already times the backbone's logit scale
    weight: float
    ridge: Ridge

    def __call__(self, *parts: Tensor) -> Tensor:
        return self.weight * (parts[0] @ self.texts.T).softmax(1) + self.ridge(parts)

    @classmethod
    def fit(
        cls,
        parts: list[Tensor],
        shares: tuple[float, ...],
        targets: Tensor,
        texts: Tensor,
        weight: float,
    ) -> "Member":
        texts = texts.half().float()

        def guess(rows: slice) -> Tensor:
            return weight * (parts[0][rows] @ texts.T).softmax(1)

        return cls(texts, weight, Ridge.fit(parts, shares, targets, len(texts), guess))


@dataclass(frozen=True, eq=False)
class Head:
    """The mean of a member on frozen features and, with a branch, one on adapted features."""

    frozen: Member
    adapted: Member | None
    boost: Tensor  # (classes,): a ridge's scores shrink for a class with few images
    sharpness: float = USUAL_SHARPNESS  # softmax(sharpness · scores) is calibrated

    def scores(self, features: Features, adapted: Tensor | None) -> Tensor:
        scores = self.frozen(features.embedding, features.texture)
        if self.adapted is not None and adapted is not None:
            scores = (scores + self.adapted(adapted)) / 2
        return scores * self.boost


def fit_head(
    features: Features, targets: Tensor, texts: Tensor, tuned: tuple[Tensor, Tensor] | None = None
) -> Head:
    """`texts` are scaled to give logits. `tuned` is the adapted embeddings and their texts."""
    parts = [features.embedding, features.texture]
    counts = targets.bincount(minlength=len(texts)).clamp(1, _PLENTY)
    weight = _worth_of_names(features.embedding, targets, texts)
    if counts.median() > _FEW:
        weight = min(weight, _ZERO_SHOT_WEIGHT)
    frozen = Member.fit(parts, FROZEN_SHARES, targets, texts, weight)
    adapted = Member.fit([tuned[0]], (1.0,), targets, tuned[1], _TUNED_WEIGHT) if tuned else None
    return Head(frozen, adapted, (counts.max() / counts) ** 0.25)


def fit_sharpness(scores: Tensor, targets: Tensor) -> float:
    """The multiplier that makes held-out scores most likely, under a log-normal prior.

    Without the prior, a set with no held-out mistake would drive it to infinity.
    """
    candidates = USUAL_SHARPNESS * torch.linspace(-3, 1.5, 46).exp()
    costs = [
        F.cross_entropy(sharpness * scores, targets, reduction="sum")
        + 2 * (sharpness / USUAL_SHARPNESS).log() ** 2
        for sharpness in candidates
    ]
    return float(candidates[torch.stack(costs).argmin()])


def _worth_of_names(embeddings: Tensor, targets: Tensor, texts: Tensor) -> float:
    """How far zero-shot gets from chance to perfect: 0 for names that mean nothing."""
    guesses = torch.cat([(chunk @ texts.T).argmax(1) for chunk in embeddings.split(4096)])
    right = (guesses == targets).float()
    recall = (targets.bincount(right) / targets.bincount()).nanmean()
    chance = 1 / len(texts)
    return float(((recall - chance) / (1 - chance)).clamp(0, 1))
