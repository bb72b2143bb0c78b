"""A task of `diki-plus`, or of `ridge`, which has no branch."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import Features, Part
from diki.task.base import Anchors, Match, Rules, Task
from diki.task.gate import NeighbourGate
from diki.task.head import Head, Member


@dataclass(frozen=True, eq=False)
class RidgeTask(Task):
    gate: NeighbourGate
    head: Head
    rules: Rules

    @property
    def parts(self) -> set[Part]:
        members = self.head.members.values()
        return {*self.gate.shares, *(part for member in members for part in member.ridge.shares)}

    @cached_property
    def anchors(self) -> Anchors:
        gate, head = self.gate, self.head
        return Anchors(
            gate.anchors,
            gate.targets,
            gate.shares,
            head.boost,
            head.inverse_temperature,
            self.rules,
        )

    @property
    def member(self) -> Member:
        return self.head.members["frozen"]

    def match(self, features: Features) -> Match:
        closeness = self.gate.closeness(features)
        return Match(closeness, closeness - self.gate.threshold, torch.ones_like(closeness))

    def probabilities(self, features: Features, branch_weights: Tensor) -> Tensor:
        return self.head.probabilities(features, self.match(features).margin, self.trust)

    def novelties(self, features: Features) -> Tensor:
        return self.novelty(features, self.head.best(self.member(features) * self.head.boost))

    def direction(self, position: int, branch_weight: float) -> Tensor:
        if adapted := self.head.members.get("adapted"):
            return adapted.texts[position]
        frozen, text = self.member, self.classes.texts[position]
        correction = (frozen.ridge.scale * frozen.ridge.weights[:, position])[: len(text)]
        return frozen.name_weight * text + (1 - frozen.name_weight) * F.normalize(correction, dim=0)


@dataclass(frozen=True, eq=False)
class OneClassTask(RidgeTask):
    """Novelty is its answer: an image is familiar up to 1, where its score is 1/2."""

    steepness: float = 3.0  # gives the median example a score of 0.95

    def match(self, features: Features) -> Match:
        margin = self.head.doubt * (1 - self.novelties(features))
        return super().match(features)._replace(margin=margin)

    def probabilities(self, features: Features, branch_weights: Tensor) -> Tensor:
        logits = self.steepness * (1 - self.novelties(features))
        return logits.clamp(min=-20).sigmoid()[:, None]  # never 0, which would put it out of reach
