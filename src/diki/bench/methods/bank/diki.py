"""DIKI (Tang et al., ECCV 2024), and the variants of its gate that the studies need."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from diki.backbone.encoder import Adaptation
from diki.bench.images import Images
from diki.bench.methods.bank.banked import Banked
from diki.bench.methods.base import Candidates, TrainingTask
from diki.bench.methods.gaussians import gaussian_of, gaussian_state
from diki.model.gate import GaussianGate
from diki.model.paper import PaperMember
from diki.model.task import Task

_VOTERS = 256


class DikiAuto(Banked):
    """What `diki learn --method diki` does: the paper's method, suited to the backbone and set."""

    method = "diki"

    def trainable_parameters(self) -> int:
        members = [cast(PaperMember, task.head.members[0]) for task in self.tasks.values()]
        branches = [each for it in members for each in (it.image_branch, it.text_branch)]
        return sum(tensor.numel() for each in branches for tensor in each.parameters)


class Diki(DikiAuto):
    """The authors' code: a branch in both towers, a Gaussian a task, and a sigmoid gate."""

    @dataclass(frozen=True)
    class Options(Banked.Options):
        learning_rate: float | None = 5.0
        images_per_step: int | None = 128
        shrink: bool = False
        vote: bool = False
        gate: Literal["coded", "bare"] | float = "coded"  # sigmoid(S/d − 1), sigmoid(S), or fixed

    variants: ClassVar[dict[str, dict[str, Any]]] = {
        "vote": {"vote": True},
        "shrunk": {"shrink": True},
        "paper-rate": {"learning_rate": 5.0},
        "shrunk-paper-rate": {"shrink": True, "learning_rate": 5.0},
    }

    def learn(self, task: TrainingTask) -> None:
        super().learn(task)
        gaussian = gaussian_state(task.images.frozen.embedding, shrink=self.options.shrink)
        self.save(len(self.taught), gaussian)

    def task_at(self, stage: int) -> Task:
        return replace(super().task_at(stage), gate=gaussian_of(self.saved(stage)))

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        if self.options.gate == "coded" and not self.options.vote:
            return super().scores(images, candidates)
        question, frozen = self.question(candidates), images.frozen
        chosen, of_images, of_texts = self._own_gate(frozen.embedding)
        scores = question.zero_shot(frozen.embedding).softmax(1)
        for number, (name, task) in enumerate(sorted(self.tasks.items())):
            applies = (chosen == number) & (
                of_images.maximum(of_texts) >= GaussianGate.least_weight
            )
            rows = applies.nonzero()[:, 0].tolist()
            if rows and task.branch:
                requests = [Adaptation(row, task.branch, float(of_images[row])) for row in rows]
                features = frozen[rows].with_adapted(images.adapted(requests), of_texts[rows])
                scores[rows], _ = question.scorer(name).answer(features, torch.zeros(len(rows)))
        return scores

    def _own_gate(self, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's task, in order of name, and the weights of its image and text branches."""
        gates = [cast(GaussianGate, task.gate) for _, task in sorted(self.tasks.items())]
        best, chosen = torch.stack([gate.log_density(embeddings) for gate in gates]).max(0)
        if self.options.gate == "coded":
            weights = gates[0].weight(best)
        elif self.options.gate == "bare":
            weights = best.sigmoid()
        else:
            weights = torch.full_like(best, self.options.gate)
        if not self.options.vote:
            return chosen, weights, weights
        # The batch picks one task, and its texts get the batch's mean weight.
        chosen = torch.cat([b.mode().values.expand(len(b)) for b in chosen.split(_VOTERS)])
        return chosen, weights, torch.cat([b.mean().expand(len(b)) for b in weights.split(_VOTERS)])
