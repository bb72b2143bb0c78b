"""`diki-plus` and `ridge`, whole and with parts taken away."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from diki.backbone.encoder import Adaptation
from diki.bench.images import Images
from diki.bench.methods.bank.banked import Banked
from diki.bench.methods.base import Candidates
from diki.model.ridge import RidgeMember
from diki.model.tuned import TunedMember


class DikiPlus(Banked):
    """An image branch, a calibrated gate and closed-form heads.

    Its lookup of taught labels leaves other labels to the frozen model, so its Transfer is
    zero-shot's by construction. Without the lookup, the gate alone decides who gets the branch.
    """

    @dataclass(frozen=True)
    class Options(Banked.Options):
        lookup: bool = True
        heads: bool = True  # without the lookup only

    method = "diki-plus"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"no-lookup": {"lookup": False}}

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        if self.options.lookup:
            return super().scores(images, candidates)
        tasks, frozen = list(self.tasks.values()), images.frozen
        matches = [task.match(frozen) for task in tasks]
        nearest = torch.stack([match.closeness for match in matches]).argmax(0)
        texts = self.backbone.encode_texts(candidates.prompts)
        scores = frozen.embedding @ texts.T
        for stage, (task, match) in enumerate(zip(tasks, matches, strict=True)):
            rows = ((nearest == stage) & (match.margin >= 0)).nonzero()[:, 0]
            adapted = frozen.embedding[rows]
            if task.branch and len(rows):
                adapted = images.adapted(
                    [Adaptation(row, task.branch, 1.0) for row in rows.tolist()]
                )
            scores[rows] = adapted @ texts.T
            places = candidates.positions(task.classes.names)
            if self.options.heads and (places >= 0).all():
                scores[rows] = 0
                features = frozen[rows].with_adapted(adapted)
                scores[rows[:, None], places], _ = task.answer(features, match.margin[rows])
        return scores

    def trainable_parameters(self) -> int:
        """The branch, the offsets of its class texts, and the ridges' weights."""
        tensors = []
        for member in (each for task in self.tasks.values() for each in task.head.members):
            if isinstance(member, RidgeMember | TunedMember):
                tensors += [member.ridge.weights, member.ridge.bias]
            if isinstance(member, TunedMember):
                tensors += [*member.branch.parameters, member.tuning.texts]
        return sum(tensor.numel() for tensor in tensors)


class Ridge(DikiPlus):
    """`diki-plus` without a branch: one pass over the images."""

    method = "ridge"
