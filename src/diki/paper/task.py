"""A task of `diki`: the cosine of image and text, both through their branch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.data.sketches import Sketched
from diki.encode.features import ADAPTED, EMBEDDING, Features, Part
from diki.paper.gaussian import Gaussian
from diki.task.base import Match, Task
from diki.task.head import toned_down

TEXT_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True, eq=False)
class PaperTask(Task):
    gate: Gaussian
    text_branch: Branch
    text_weights: tuple[float, ...]  # evenly spaced from 0 to 1
    texts: Tensor  # through the text branch at each of those: (weights, classes, features)
    inverse_temperature: float
    sketched: Sketched  # the images that it learned from, since it has no examples to say

    @property
    def parts(self) -> set[Part]:
        return {EMBEDDING, ADAPTED}

    @property
    def has_fitted_gate(self) -> bool:
        return self.gate.scale is not None

    def match(self, features: Features) -> Match:
        density = self.gate.log_density(features.embedding)
        weight = self.gate.weight(density)
        return Match(density, weight - self.gate.open, weight * (weight >= self.gate.shut))

    def probabilities(self, features: Features, branch_weights: Tensor) -> Tensor:
        cosines = interpolated_cosines(
            features.parts[ADAPTED], self.texts, self.text_weights, branch_weights
        )
        found = (self.inverse_temperature * cosines).softmax(1)
        return toned_down(found, self.match(features).margin, self.trust)

    def direction(self, position: int, branch_weight: float) -> Tensor:
        return self.texts[round(branch_weight / self.text_weights[1]), position]

    def for_prompts(self, backbone: Backbone, prompts: Sequence[str], texts: Tensor) -> "PaperTask":
        known = dict(zip(self.classes.prompts, self.texts.unbind(1), strict=True))
        if new := [at for at, prompt in enumerate(prompts) if prompt not in known]:
            asked = [prompts[at] for at in new]
            encoded = branched_texts(
                backbone, self.text_branch, self.text_weights, asked, texts[new]
            )
            known.update(zip(asked, encoded.unbind(1), strict=True))
        texts = torch.stack([known[prompt] for prompt in prompts], dim=1)
        return replace(self, texts=texts, trust=1.0)  # an unknown image gets zero-shot's scores


def branched_texts(
    backbone: Backbone,
    branch: Branch,
    weights: Sequence[float],
    prompts: Sequence[str],
    frozen: Tensor,
) -> Tensor:
    """The prompts' features at each weight of the branch. `frozen` is their features at 0."""
    opened = [backbone.encode_texts(prompts, branch.rows(weight)) for weight in weights[1:]]
    return torch.stack([frozen, *opened])


def interpolated_cosines(
    embeddings: Tensor, texts: Tensor, text_weights: Sequence[float], weights: Tensor
) -> Tensor:
    """Each image's cosine to each text, whose features are interpolated at that image's weight."""
    knots = torch.tensor(text_weights)
    mix = (1 - (weights[:, None] - knots).abs() / knots[1]).clamp(min=0)
    dots = torch.einsum("ig,if,gcf->ic", mix, embeddings, texts)
    overlaps = torch.einsum("gcf,hcf->ghc", texts, texts)
    return dots / torch.einsum("ig,ih,ghc->ic", mix, mix, overlaps).sqrt()
