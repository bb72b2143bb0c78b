"""DIKI (Tang et al., ECCV 2024), and the variants of its gate that the studies need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch

from diki.bench.images import Images
from diki.bench.methods.banked import Banked
from diki.bench.methods.base import TrainingTask
from diki.learning.gaussian import OPEN, SHUT, Gaussian
from diki.learning.question import Question
from diki.learning.routing import Route
from diki.learning.task import PaperTask, Task

_VOTERS = 256


class Diki(Banked):
    """The paper's method: a branch in both towers, a Gaussian a task, and a sigmoid gate."""

    @dataclass(frozen=True)
    class Options(Banked.Options):
        shrink: bool = False
        vote: bool = False
        gate: Literal["coded", "bare"] | float = "coded"  # sigmoid(S/d − 1), sigmoid(S), or fixed

    method = "diki"
    variants: ClassVar[dict[str, dict[str, Any]]] = {
        "vote": {"vote": True},
        "shrunk": {"shrink": True},
        "paper-rate": {"learning_rate": 5.0},
        "shrunk-paper-rate": {"shrink": True, "learning_rate": 5.0},
    }

    def learn(self, task: TrainingTask) -> None:
        super().learn(task)
        if self.options.shrink:
            shrunk = Gaussian.fit(task.images.frozen.embedding, shrink=True)
            self.save(len(self.taught), {"mean": shrunk.mean, "whitening": shrunk.whitening})

    def task_at(self, stage: int) -> Task:
        task, saved = super().task_at(stage), self.saved(stage)
        assert isinstance(task, PaperTask)
        if self.options.shrink:
            return replace(task, gate=Gaussian(saved["mean"], saved["whitening"]))
        return task

    def routes(self, question: Question, images: Images) -> Sequence[Route] | None:
        if self.options.gate == "coded" and not self.options.vote:
            return None
        gates = {n: task.gate for n, task in question.tasks.items() if isinstance(task, PaperTask)}
        names = list(gates)
        densities = torch.stack([gates[n].log_density(images.frozen.embedding) for n in names])
        best, chosen = densities.max(0)
        if self.options.gate == "coded":
            weights = gates[names[0]].weight(best)
        elif self.options.gate == "bare":
            weights = best.sigmoid()
        else:
            weights = torch.full_like(best, self.options.gate)
        of_texts = weights
        if self.options.vote:  # the batch picks one task, and its texts get the batch's mean gate
            chosen = torch.cat([b.mode().values.expand(len(b)) for b in chosen.split(_VOTERS)])
            of_texts = torch.cat([b.mean().expand(len(b)) for b in weights.split(_VOTERS)])
        return [
            Route(names[task] if max(w, t) >= SHUT else None, w >= OPEN, gate=w, text_gate=t)
            for task, w, t in zip(chosen.tolist(), weights.tolist(), of_texts.tolist(), strict=True)
        ]

    def trainable_parameters(self) -> int:
        tasks = [task for task in self.tasks.values() if isinstance(task, PaperTask)]
        branches = [branch for task in tasks for branch in (task.branch, task.text_branch)]
        return sum(tensor.numel() for branch in branches for tensor in branch.parameters)
