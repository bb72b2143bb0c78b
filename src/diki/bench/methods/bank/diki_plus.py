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
    """A frozen head, a branch in a small model, and a calibrated gate.

    Its lookup of taught labels leaves other labels to the frozen model, so its Transfer is
    zero-shot's by construction. Without the lookup, the gate alone decides which task answers.
    """

    @dataclass(frozen=True)
    class Options(Banked.Options):
        lookup: bool = True

    method = "diki-plus"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"no-lookup": {"lookup": False}}

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        if self.options.lookup:
            return super().scores(images, candidates)
        tasks, frozen = list(self.tasks.values()), images.frozen
        matches = [task.match(frozen) for task in tasks]
        nearest = torch.stack([match.closeness for match in matches]).argmax(0)
        scores = frozen.embedding @ self.backbone.encode_texts(candidates.prompts).T
        for stage, (task, match) in enumerate(zip(tasks, matches, strict=True)):
            rows = ((nearest == stage) & (match.margin >= 0)).nonzero()[:, 0]
            places = candidates.positions(task.classes.names)
            if len(rows) and (places >= 0).all():
                features = frozen[rows]
                if branch := task.branch:
                    requests = [Adaptation(row, branch, 1.0) for row in rows.tolist()]
                    features = features.with_adapted(images.adapted(requests))
                scores[rows] = 0
                scores[rows[:, None], places], _ = task.answer(features, match.margin[rows])
        return scores

    def trainable_parameters(self) -> int:
        """The branch, and the ridges' weights."""
        tensors, ridges = [], []
        for member in (each for task in self.tasks.values() for each in task.head.members):
            if isinstance(member, RidgeMember):
                ridges.append(member.ridge)
            elif isinstance(member, TunedMember):
                ridges += member.ridges
                tensors += member.branch.parameters
        tensors += [tensor for ridge in ridges for tensor in (ridge.weights, ridge.bias)]
        return sum(tensor.numel() for tensor in tensors)


class Ridge(DikiPlus):
    """`diki-plus` without a branch: one pass over the images."""

    method = "ridge"
