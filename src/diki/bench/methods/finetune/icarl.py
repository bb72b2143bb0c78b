"""iCaRL (Rebuffi et al.), as ZSCL adapts it to CLIP, without the faults of that release."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diki.bench.methods.base import TrainingTask
from diki.bench.methods.finetune.distilling import distil
from diki.bench.methods.finetune.plain import FineTuning, Penalty

_CANDIDATES = 30_000


class Icarl(FineTuning):
    """Distils the original model on a memory of earlier tasks' images."""

    @dataclass(frozen=True)
    class Options(FineTuning.Options):
        memory: int = 10_000

    outside_data = "a memory of old images"

    def learn(self, task: TrainingTask) -> None:
        super().learn(task)
        room = self.options.memory // (len(self.taught) + 1)
        # Sets are listed class by class, so their first images would miss the last classes.
        pool = torch.randperm(len(task.images), generator=self.generator())[:_CANDIDATES]
        features = task.images.encode(lambda pixels, _: self.model.images(pixels), pool.tolist())
        kept = {stage: rows[:room] for stage, rows in self.saved("memory").items()}
        self.save("memory", kept | {str(len(self.taught)): pool[herd(features, room)]})

    def penalties(self, task: TrainingTask) -> list[Penalty]:
        memory = [
            (earlier.images, row)
            for stage, earlier in enumerate(self.taught)
            for row in self.state[f"memory.{stage}"].tolist()
        ]
        if not memory:
            return []
        size = min(self.options.images_per_step, len(memory))

        def walk(step: int) -> Tensor:
            chosen = (memory[at % len(memory)] for at in range(step * size, (step + 1) * size))
            return torch.cat([images.pixels([row]) for images, row in chosen])

        return [distil(self, {}, walk, self.backbone.tokenize(task.prompts))]


def herd(features: Tensor, count: int) -> list[int]:
    """Greedily add the unit row that brings the mean of those chosen nearest to the mean of all."""
    mean = features.mean(0)
    owed = torch.zeros_like(mean)
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        owed += mean
        gains = features @ owed
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))
        owed -= features[chosen[-1]]
    return chosen
