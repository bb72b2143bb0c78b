"""DIKI's keys and values, prepended or as residual attention, and tested while they train.

It serves the study `interference`, and is no `Method`: it learns one task, and has no gate.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import Branch, RowsByBlock
from diki.bench.cache import key_of
from diki.bench.images import Images
from diki.bench.methods.base import Setup, TrainingTask
from diki.model.paper import image_text_losses
from diki.model.training import cosine, shuffled_steps, train

_DEPTH = 8
_CHECKPOINTS = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the steps; most is learned early


@dataclass(frozen=True)
class Recipe:
    residual: bool
    value_bound: float  # values start uniform within it
    adam: bool  # in place of the paper's plain SGD
    rate: float
    epochs: int
    images_per_step: int


@dataclass(frozen=True)
class Sample:
    """Some of a task's test images, and the prompts that they compete among."""

    images: Images
    targets: list[int]
    prompts: list[str]

    def accuracy(self, embeddings: Tensor, texts: Tensor) -> float:
        right = (embeddings @ texts.cpu().T).argmax(1) == torch.tensor(self.targets)
        return 100 * int(right.sum()) / len(right)


def checkpoints(
    setup: Setup, task: TrainingTask, recipe: Recipe, samples: Sequence[Sample]
) -> list[dict[str, Any]]:
    """For each: its `step`, the mean `loss` since the one before, and the samples' `accuracies`.

    For one task and seed, every recipe has the same keys and meets the images in the same order.
    """
    tested = [[each.images.key, each.prompts] for each in samples]
    key = [asdict(recipe), setup.seed, task.name, task.images.key, task.prompts, tested]
    found = setup.cache.remembered(
        key, lambda: json.dumps(_train(setup, task, recipe, samples)).encode()
    )
    return list(json.loads(found))


def _train(
    setup: Setup, task: TrainingTask, recipe: Recipe, samples: Sequence[Sample]
) -> list[dict[str, Any]]:
    backbone, targets = setup.backbone, task.targets
    generator = torch.Generator().manual_seed(int(key_of(task.name, setup.seed), 16))
    image, text = (
        Branch.new(tower, _DEPTH, generator, value_bound=recipe.value_bound)
        for tower in (backbone.image, backbone.text)
    )
    rows = torch.arange(len(targets))
    steps = shuffled_steps(rows, recipe.images_per_step, recipe.epochs, generator)
    stops = sorted({math.ceil(share * len(steps)) for share in _CHECKPOINTS})
    accuracies: list[list[float]] = []

    def in_form(trained: Branch) -> tuple[RowsByBlock, RowsByBlock]:
        """A tower's branch and prefix, of which one is empty."""
        return (trained.rows(), {}) if recipe.residual else ({}, trained.rows())

    def embeddings(pixels: Tensor, _: object = None) -> Tensor:
        tower, (branch, prefix) = backbone.image, in_form(image)
        return F.normalize(tower.finish(tower.embed(pixels), branch=branch, prefix=prefix))

    def texts(prompts: list[str]) -> Tensor:
        return backbone.encode_tokens(backbone.tokenize(prompts), *in_form(text))

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        parts = share.split(backbone.hardware.batch_size)
        batches = ((embeddings(task.images.pixels(it.tolist())), targets[it]) for it in parts)
        return image_text_losses(texts(task.prompts), batches, backbone.scale)

    @torch.no_grad()
    def test(done: int) -> None:
        if done in stops:
            found = (it.accuracy(it.images.encode(embeddings), texts(it.prompts)) for it in samples)
            accuracies.append(list(found))

    test(0)
    optimizer = torch.optim.Adam if recipe.adam else torch.optim.SGD
    means = train(
        optimizer([*image.parameters, *text.parameters], recipe.rate),
        losses,
        steps,
        backbone.hardware,
        schedule=cosine(len(steps), floor=1e-3),
        after_step=lambda step: test(step + 1),
        progress=setup.progress,
    )
    return [
        {"step": stop, "loss": fmean(means[start:stop]) if stop else None, "accuracies": found}
        for start, stop, found in zip([0, *stops], stops, accuracies, strict=False)
    ]
