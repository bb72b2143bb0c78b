"""The classifier of `diki-plus` and `ridge`: guesses from the class names, and their correction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diki.encode.features import Features, Shares


@dataclass(frozen=True, eq=False)
class Ridge:
    """r(x) = ((x − mean)·scale)·W + bias, x being the parts of `shares` side by side."""

    shares: Shares
    mean: Tensor  # (inputs,)
    scale: Tensor  # (inputs,), which holds the shares
    weights: Tensor  # (inputs, classes), holding only values that fp16 stores exactly
    bias: Tensor  # (classes,)

    def __call__(self, features: Features) -> Tensor:
        return self.inputs(features) @ self.weights + self.bias

    def inputs(self, features: Features) -> Tensor:
        return (features.matrix(self.shares) - self.mean) * self.scale


@dataclass(frozen=True, eq=False)
class Member:
    """s = name_weight·softmax(f·Tᵀ) + ridge, f being the ridge's first part."""

    texts: Tensor  # (classes, features), already times the backbone's logit scale
    name_weight: float
    ridge: Ridge
    weight: float = 1.0  # its share of the head's scores

    def __call__(self, features: Features) -> Tensor:
        embeddings = features.parts[next(iter(self.ridge.shares))]
        return guess_by_name(embeddings, self.texts, self.name_weight) + self.ridge(features)


def guess_by_name(embeddings: Tensor, texts: Tensor, weight: float) -> Tensor:
    return weight * (embeddings.float() @ texts.T).softmax(1)


def toned_down(probabilities: Tensor, margins: Tensor, trust: float) -> Tensor:
    """Those of an unknown image move toward even odds, and keep their order."""
    kept = torch.where(margins < 0, trust, 1.0)[:, None]
    return kept * probabilities + (1 - kept) / probabilities.shape[1]


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """A member on frozen features and, with a branch, one on the adapted embedding."""

    members: dict[str, Member]  # "frozen", and perhaps "adapted"
    boost: Tensor  # (classes,): a ridge's scores shrink for a class with few images
    inverse_temperature: float  # from scores to calibrated logits
    doubt: float = 0.1  # this far below the gate's threshold, scores count 1/e as much
    least_certainty: float = 0.01  # and they never count less than this

    def scores(self, features: Features) -> Tensor:
        weighted = [member.weight * member(features) for member in self.members.values()]
        return torch.stack(weighted).sum(0) * self.boost

    @abstractmethod
    def calibrated(self, scores: Tensor) -> Tensor:
        """Probabilities, for images like the task's own."""

    @abstractmethod
    def probabilities(self, features: Features, margins: Tensor, trust: float) -> Tensor:
        """Outside the gate calibration says nothing, so a label keeps only `trust` of its lead."""

    @abstractmethod
    def best(self, scores: Tensor) -> Tensor:
        """How well each image fits some class, which counts against its novelty."""


@dataclass(frozen=True, eq=False)
class ClassHead(Head):
    """One class an image: softmax(τ·s)."""

    def calibrated(self, scores: Tensor) -> Tensor:
        return (self.inverse_temperature * scores).softmax(1)

    def probabilities(self, features: Features, margins: Tensor, trust: float) -> Tensor:
        certainty = (margins / self.doubt).exp().clamp(self.least_certainty, 1.0)
        return toned_down(
            self.calibrated(certainty[:, None] * self.scores(features)), margins, trust
        )

    def best(self, scores: Tensor) -> Tensor:
        return scores.amax(1)


@dataclass(frozen=True, eq=False)
class TagHead(Head):
    """Any number of tags an image: sigmoid(τ·(s − thresholds)). A tag holds from 1/2 on."""

    thresholds: Tensor = field(kw_only=True)  # (classes,)

    def calibrated(self, scores: Tensor) -> Tensor:
        return (self.inverse_temperature * (scores - self.thresholds)).sigmoid()

    def probabilities(self, features: Features, margins: Tensor, trust: float) -> Tensor:
        found = self.calibrated(self.scores(features))
        return found - (1 - trust) * (margins[:, None] < 0) * (found - 0.5).relu()

    def best(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores[:, 0])  # an image with no tag is as usual as any
