"""WiSE-FT (Wortsman et al.), applied after each task."""

from dataclasses import dataclass

import torch

from diki.bench.methods.base import TrainingTask
from diki.bench.methods.finetune.plain import FineTuning


class WiseFt(FineTuning):
    """θ ← 0.8·θ_tuned + 0.2·θ_start, where θ_start is the weights before this task."""

    @dataclass(frozen=True)
    class Options(FineTuning.Options):
        tuned_share: float = 0.8

    def learn(self, task: TrainingTask) -> None:
        start = [tensor.detach().clone() for tensor in self.model.parameters()]
        self.tune(task, [])
        with torch.no_grad():
            for tensor, before in zip(self.model.parameters(), start, strict=True):
                tensor.lerp_(before, 1 - self.options.tuned_share)
        self.save("model", self.model.state_dict())
