"""The one interface of every method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from diki.backbone.encoder import Encoder, Features
from diki.backbone.model import Backbone
from diki.bench.cache import Cache
from diki.bench.images import Images
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key, prompt
from diki.reporting import Progress


@dataclass(frozen=True)
class Candidates:
    """The labels that some test images compete among."""

    labels: tuple[str, ...]
    template: str
    descriptions: Mapping[str, str] = field(default_factory=dict)  # a prompt's words, by label_key

    @property
    def prompts(self) -> list[str]:
        words = (self.descriptions.get(label_key(label), label) for label in self.labels)
        return [prompt(self.template, each) for each in words]

    def positions(self, classes: Sequence[str]) -> Tensor:
        """Where each of `classes` is among the labels, or −1."""
        known = {label_key(label): at for at, label in enumerate(self.labels)}
        return torch.tensor([known.get(label_key(name), -1) for name in classes], dtype=torch.long)


@dataclass(frozen=True)
class TrainingTask:
    name: str
    template: str
    train: LabelledSet
    val: LabelledSet | None
    images: Images  # of `train`

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @property
    def targets(self) -> Tensor:
        return torch.tensor(self.train.targets)

    @property
    def prompts(self) -> list[str]:
        return self.train.prompts(self.template)


@dataclass(frozen=True)
class Setup:
    backbone: Backbone
    cache: Cache
    root: Path  # where the protocol's paths start
    seed: int
    progress: Progress

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.cache)

    def images(self, data: LabelledSet) -> Images:
        return Images(data, self.backbone, self.cache, self.progress)


class Method(ABC):
    """Keep all that is learned in `state`. The harness stores it, so a killed run can go on."""

    @dataclass(frozen=True)
    class Options:
        """A method's settings, which a protocol or `--set` may change."""

    family: ClassVar[str] = ""  # a protocol's table of this name applies too
    variants: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    outside_data: ClassVar[str | None] = None  # what it needs besides the current task

    def __init__(self, setup: Setup, options: Any):
        self.setup = setup
        self.backbone = setup.backbone
        self.options = options
        self.state: dict[str, Tensor] = {}
        self.taught: list[TrainingTask] = []  # the harness adds each task once it is learned

    @abstractmethod
    def learn(self, task: TrainingTask) -> None:
        """Learn the next task."""

    @abstractmethod
    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        """(images, candidates); the highest in a row is the answer. Their task is not told."""

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.state.values() if tensor.is_floating_point())

    def measurements(self) -> dict[str, Any]:
        """Figures of its own, for the run's result."""
        return {}

    def zero_shot(self, images: Images, candidates: Candidates) -> Tensor:
        """The frozen model's logits."""
        texts = self.backbone.encode_texts(candidates.prompts)
        return self.backbone.scale * images.frozen.embedding @ texts.T

    def frozen_features(self, task: TrainingTask) -> Features:
        """Of the task's training images and then its validation images, by the cache."""
        parts = [task.images, self.setup.images(task.val)] if task.val else [task.images]
        return Features.join([images.frozen for images in parts])

    def generator(self) -> torch.Generator:
        """Seeded by the run and the stage, so that a resumed run draws the same."""
        return torch.Generator().manual_seed(self.setup.seed * 1000 + len(self.taught))

    def saved(self, stem: object) -> dict[str, Tensor]:
        """The tensors stored under `stem.`, without that prefix."""
        prefix = f"{stem}."
        return {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}

    def save(self, stem: object, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.state[f"{stem}.{name}"] = tensor.detach().to("cpu", copy=True)
