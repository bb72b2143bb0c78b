"""The classifier of `diki-plus` and `ridge`: guesses from the class names, and their correction."""

from dataclasses import dataclass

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
        return ((features.matrix(self.shares) - self.mean) * self.scale) @ self.weights + self.bias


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


@dataclass(frozen=True, eq=False)
class Head:
    """A member on frozen features and, with a branch, one on the adapted embedding."""

    members: dict[str, Member]  # "frozen", and perhaps "adapted"
    boost: Tensor  # (classes,): a ridge's scores shrink for a class with few images
    inverse_temperature: float  # softmax(this · scores) is calibrated
    doubt: float = 0.1  # this far below the gate's threshold, scores count 1/e as much
    least_certainty: float = 0.01  # and they never count less than this

    def scores(self, features: Features) -> Tensor:
        weighted = [member.weight * member(features) for member in self.members.values()]
        return torch.stack(weighted).sum(0) * self.boost

    def probabilities(self, features: Features, margins: Tensor) -> Tensor:
        """They flatten for an image outside the gate, where calibration says nothing."""
        certainty = (margins / self.doubt).exp().clamp(self.least_certainty, 1)
        return (self.inverse_temperature * certainty[:, None] * self.scores(features)).softmax(1)
