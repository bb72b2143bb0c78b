"""The gate of `diki-plus` and `ridge`: is an image as close to the task as its own images are?"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import Features, Part, Shares


@dataclass(frozen=True, eq=False)
class NeighbourGate:
    """closeness = mean cosine to the nearest anchors + cosine to the nearest class prompt.

    Cosines to anchors are taken after subtracting some of their mean, which widens the gap to
    other domains without making the task's own centre look foreign.
    """

    anchors: Features  # a bounded sample of the examples
    targets: Tensor
    texts: Tensor
    shares: Shares
    neighbours: int
    threshold: float
    centring: float = 0.5  # how much of the mean is subtracted

    def closeness(self, features: Features, ignored: Tensor | None = None) -> Tensor:
        """`ignored`, (images, anchors), marks anchors that an image may not use."""
        cosines = self._centred(features) @ self._centred_anchors.T
        if ignored is not None:
            cosines = cosines.masked_fill(ignored, -torch.inf)
        nearest = cosines.topk(self.neighbours, dim=1).values.mean(1)
        return nearest + (features.embedding @ self.texts.T).amax(1)

    def _centred(self, features: Features) -> Tensor:
        parts = [
            F.normalize(features.parts[part] - self._centres[part]) * share**0.5
            for part, share in self.shares.items()
        ]
        return torch.cat(parts, dim=1)

    @cached_property
    def _centres(self) -> dict[Part, Tensor]:
        return {part: self.centring * self.anchors.parts[part].mean(0) for part in self.shares}

    @cached_property
    def _centred_anchors(self) -> Tensor:
        return self._centred(self.anchors)
