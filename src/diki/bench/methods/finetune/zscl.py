"""ZSCL (Zheng et al., ICCV 2023)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diki.bench.methods.base import Setup, TrainingTask
from diki.bench.methods.finetune.distilling import distil, random_batches
from diki.bench.methods.finetune.plain import FineTuning, Penalty
from diki.data.folders import images_below, subfolders
from diki.data.labelled import LabelledSet
from diki.data.labels import DEFAULT_TEMPLATE, prompt
from diki.data.tables import read_text
from diki.errors import UsageError


class ZsclStar(FineTuning):
    """Distils the original model on outside images and captions, and averages weights."""

    @dataclass(frozen=True)
    class Options(FineTuning.Options):
        reference_images: str | None = None  # a folder; the paper's is ImageNet's training set
        reference_captions: str | None = None  # one a line; without it, the folder's class names

    outside_data = "reference images and captions"

    def __init__(self, setup: Setup, options: Any):
        super().__init__(setup, options)
        folder = setup.root / (options.reference_images or "")
        captions = options.reference_captions and setup.root / options.reference_captions
        files = list(images_below(folder)) if options.reference_images and folder.is_dir() else []
        if captions:
            lines = read_text(captions).splitlines() if captions.is_file() else []
            self._captions = [line.split("\t")[0] for line in lines if line.strip()]
        else:
            names = subfolders(folder) if files else []
            self._captions = [prompt(DEFAULT_TEMPLATE, name.name) for name in names]
        if not files or not self._captions:
            remedy = ". Set"
            if options.reference_images:
                place = captions if files and captions else folder
                remedy = f", and {place} has none. Put them there, or set"
            raise UsageError(
                f"ZSCL needs reference images and captions from outside the tasks{remedy} "
                "reference_images=FOLDER and reference_captions=FILE: by --set in `bench run`, "
                "or in a protocol's [settings.zscl] and [settings.zscl-star]."
            )
        self._references = setup.images(LabelledSet(str(folder), files, [(0,)] * len(files), ("",)))

    def learn(self, task: TrainingTask) -> None:
        """The result is the mean of the starting weights and of a snapshot every so many steps."""
        weights = list(self.model.parameters())
        mean, count = [tensor.detach().clone() for tensor in weights], 1

        def add_snapshot(step: int) -> None:
            nonlocal count
            if step % max(self.options.average_every, 1) == 0:
                count += 1
                for average, tensor in zip(mean, weights, strict=True):
                    average.lerp_(tensor.detach(), 1 / count)

        self.tune(task, self.penalties(task), add_snapshot)
        for tensor, average in zip(weights, mean, strict=True):
            tensor.detach().copy_(average)
        self.save("model", self.model.state_dict())

    def penalties(self, task: TrainingTask) -> list[Penalty]:
        batches = random_batches(self, self._references)
        return [distil(self, {}, batches, self.backbone.tokenize(self._captions))]


class Zscl(ZsclStar):
    """ZSCL*, and a pull toward the weights that this task started from: Σ(θ − θ_start)²."""

    def penalties(self, task: TrainingTask) -> list[Penalty]:
        pairs = [(tensor, tensor.detach().clone()) for tensor in self.model.parameters()]

        def consolidation(step: int) -> Tensor:
            return torch.stack([(now - start).square().sum() for now, start in pairs]).sum()

        return [*super().penalties(task), consolidation]
