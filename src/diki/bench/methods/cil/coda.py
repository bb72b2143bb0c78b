"""CODA-Prompt (Smith et al., CVPR 2023) in its class-incremental form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.bench.methods.cil.incremental import Incremental, Parameters
from diki.bench.methods.prompts.components import PARTS, joined, mixed_rows, new_components


class CilCoda(Incremental):
    """Each image mixes all components so far; a task trains only its own ten. For `cil`."""

    @dataclass(frozen=True)
    class Options(Incremental.Options):
        epochs: int = 20
        learning_rate: float = 1e-3

    clip_norm = math.inf

    def schedule(self, epoch: int) -> float:
        return math.cos(99 * math.pi * epoch / (200 * max(self.options.epochs - 1, 1)))

    def to_train(self, generator: torch.Generator) -> dict[str, Tensor]:
        earlier = _components(self.state, len(self.taught))
        new = new_components(self.backbone.image, earlier, self.options.residual, generator)
        return {f"{len(self.taught)}.{part}": tensor for part, tensor in new.items()}

    def features(
        self, parameters: Parameters, pixels: Tensor, queries: Tensor, stage: int | None
    ) -> tuple[Tensor, Tensor]:
        components = _components(parameters, len(self.taught) if stage is None else stage + 1)
        return self.read_class_token(pixels, mixed_rows(components, queries)), queries.new_zeros(())


def _components(parameters: Parameters, tasks: int) -> dict[str, Tensor]:
    return joined(*({p: parameters[f"{stage}.{p}"] for p in PARTS} for stage in range(tasks)))
