"""All that was learned from one labelled set."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from diki.data.labels import label_key
from diki.learning.branch import Branch
from diki.learning.encoding import Features
from diki.learning.gate import NeighbourGate
from diki.learning.gaussian import Gaussian
from diki.learning.head import Head

GATE_VALUES = (0.0, 0.25, 0.5, 0.75, 1.0)  # where a `diki` task's text features are stored
_DOUBT = 0.1  # this far below the threshold, a head's scores count 1/e as much


@dataclass(frozen=True, eq=False)
class Lesson:
    """What a task was taught."""

    classes: tuple[str, ...]
    descriptions: tuple[str, ...]  # what stands for each class in its prompt
    template: str
    texts: Tensor  # the frozen model's unit features of the prompts
    images: int
    digests: Tensor  # of the training images, or a bounded sample of them

    @cached_property
    def positions(self) -> dict[str, int]:
        return {label_key(name): position for position, name in enumerate(self.classes)}


@dataclass(frozen=True, eq=False)
class PlusTask:
    """A task of `diki-plus`, or of `ridge`, which has no branch."""

    method: str
    lesson: Lesson
    gate: NeighbourGate
    head: Head
    branch: Branch | None

    def probabilities(self, features: Features, adapted: Tensor | None) -> Tensor:
        """They flatten for an image outside the gate, where calibration says nothing."""
        shortfall = (self.gate.threshold - self.gate.closeness(features)).clamp(min=0)
        sharpness = self.head.sharpness * torch.exp(-shortfall / _DOUBT).clamp(min=0.01)
        return (sharpness[:, None] * self.head.scores(features, adapted)).softmax(1)


@dataclass(frozen=True, eq=False)
class PaperTask:
    """A task of `diki`."""

    lesson: Lesson
    gate: Gaussian
    branch: Branch
    text_branch: Branch
    gated_texts: Tensor  # (gate values, classes, features)
    method: str = "diki"


Task = PlusTask | PaperTask


def gated_cosines(embeddings: Tensor, gated_texts: Tensor, weights: Tensor) -> Tensor:
    """Each image's cosine to each text, whose features are interpolated at that image's gate."""
    knots = torch.tensor(GATE_VALUES)
    mix = (1 - (weights[:, None] - knots).abs() / knots[1]).clamp(min=0)
    dots = torch.einsum("ig,if,gcf->ic", mix, embeddings, gated_texts)
    overlaps = torch.einsum("gcf,hcf->ghc", gated_texts, gated_texts)
    return dots / torch.einsum("ig,ih,ghc->ic", mix, mix, overlaps).sqrt()
