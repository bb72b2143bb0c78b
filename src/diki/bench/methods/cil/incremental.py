"""What the class-incremental methods share: a frozen ViT, prompts, and one growing linear head."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import RowsByBlock
from diki.bench.images import Images
from diki.bench.methods.augmentation import crop_and_flip
from diki.bench.methods.base import Candidates, Method, TrainingTask
from diki.model.training import clipped, shuffled_steps, train

Parameters = Mapping[str, Tensor]


class Incremental(Method):
    """Training sees the current task's logits only. In a test, no task is given."""

    @dataclass(frozen=True)
    class Options:
        epochs: int = 5
        images_per_step: int = 128
        learning_rate: float = 0.015  # L2P's 0.03 × batch / 256
        residual: bool = False  # residual attention in place of prepending

    family = "cil"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"residual": {"residual": True}}
    clip_norm: ClassVar[float] = 1.0

    @abstractmethod
    def to_train(self, generator: torch.Generator) -> dict[str, Tensor]:
        """The prompts that this task trains, new or inherited, by their names in `state`."""

    @abstractmethod
    def features(
        self, parameters: Parameters, pixels: Tensor, queries: Tensor, stage: int | None
    ) -> tuple[Tensor, Tensor]:
        """What the head reads, and the summed extra loss. `stage` is None in a test."""

    def schedule(self, epoch: int) -> float:
        return 1.0

    def learn(self, task: TrainingTask) -> None:
        options, hardware = self.options, self.backbone.hardware
        generator, stage = self.generator(), len(self.taught)
        trained = self.to_train(generator)
        trained[f"head.{stage}.weight"] = torch.zeros(
            len(task.classes), self.backbone.image.features
        )
        trained[f"head.{stage}.bias"] = torch.zeros(len(task.classes))
        trained = {k: v.to(hardware.device, copy=True).requires_grad_() for k, v in trained.items()}
        parameters = self._on_device() | trained
        queries, targets = task.images.frozen.embedding.to(hardware.device), task.targets
        rows = torch.arange(len(targets))
        steps = shuffled_steps(rows, options.images_per_step, options.epochs, generator)

        def losses(step: int, share: Tensor) -> Iterator[Tensor]:
            for batch in share.split(hardware.batch_size):
                seeds = [
                    (generator.initial_seed() * 2**32 + step) * 2**32 + r for r in batch.tolist()
                ]
                pixels = task.images.pixels(batch.tolist())
                pixels = crop_and_flip(pixels, seeds, least_area=0.08, flip=True)
                features, extra = self.features(parameters, pixels, queries[batch], stage)
                logits = _logits(parameters, stage, features)
                yield (
                    F.cross_entropy(logits, targets[batch].to(logits.device), reduction="sum")
                    + extra
                )

        train(
            clipped(torch.optim.Adam(trained.values(), options.learning_rate), self.clip_norm),
            losses,
            steps,
            hardware,
            schedule=lambda step: self.schedule(step * options.epochs // len(steps)),
            progress=self.setup.progress,
        )
        self.state |= {name: tensor.detach().cpu() for name, tensor in trained.items()}

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        parameters = self._on_device()
        queries = images.frozen.embedding.to(self.backbone.hardware.device)

        def encode(pixels: Tensor, rows: list[int]) -> Tensor:
            return self.features(parameters, pixels, queries[rows], None)[0]

        features = images.encode(encode)
        scores = torch.full((len(images), len(candidates.labels)), -torch.inf)
        for stage, task in enumerate(self.taught):
            places = candidates.positions(task.classes)
            scores[:, places[places >= 0]] = _logits(self.state, stage, features)[:, places >= 0]
        return scores

    def read_class_token(self, pixels: Tensor, rows: RowsByBlock) -> Tensor:
        tower, x = self.backbone.image, self.backbone.image.embed(pixels)
        if self.options.residual:
            return tower.finish(x, branch=rows)
        return tower.finish(x, prefix=rows)

    def start(self, generator: torch.Generator, *shape: int, values: bool = False) -> Tensor:
        """U(−1, 1), except that a residual's values start at zero."""
        draw = 2 * torch.rand(shape, generator=generator) - 1
        return draw * 0 if values and self.options.residual else draw

    def _on_device(self) -> dict[str, Tensor]:
        return {
            name: tensor.to(self.backbone.hardware.device) for name, tensor in self.state.items()
        }


def _logits(parameters: Parameters, stage: int, features: Tensor) -> Tensor:
    return F.linear(features, parameters[f"head.{stage}.weight"], parameters[f"head.{stage}.bias"])
