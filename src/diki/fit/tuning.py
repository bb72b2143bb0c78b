"""Training the branch of `diki-plus`."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import ImageTower
from diki.encode.passes import adapted_pass
from diki.fit.settings import Settings
from diki.fit.training import cosine, shuffled_steps, train
from diki.fit.training_set import TrainingSet
from diki.progress import Progress
from diki.task.classes import Classes
from diki.task.examples import Tuning

_OFFSET_RATE = 3e-4


def tune(
    data: TrainingSet, classes: Classes, rows: Tensor, settings: Settings, progress: Progress
) -> Tuning:
    """Cross-entropy against the frozen text features, each with a trained offset.

    The offsets do the text branch's job at no cost per class, and they part classes whose names
    mean nothing or tokenize alike. Without text, each class starts from its mean embedding.

    Each step sees a random share of the patches, as in FLIP (Li et al., arXiv 2212.00794).
    """
    backbone = data.backbone
    device = backbone.hardware.device
    generator = torch.Generator().manual_seed(settings.seed)
    branch = settings.new_branch(backbone.image, generator)
    names = classes.texts
    if not classes.has_zero_shot:
        embeddings = data.features.embedding[rows].float()
        names = F.normalize(names.index_add(0, data.targets[rows], embeddings))
    names = names.to(device)
    offsets = torch.zeros_like(names, requires_grad=True)
    steps = shuffled_steps(rows, settings.step_size(len(rows)), settings.epochs, generator)
    seeds = torch.randint(2**62, (len(steps),), generator=generator).tolist()

    def texts() -> Tensor:
        return backbone.scale * F.normalize(names + offsets)

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        tokens = _some_tokens(backbone.image, settings.patch_share, seeds[step])
        for batch in data.batches(share):
            pixels = settings.augmented(data.decoded.pixels[batch], batch, step)
            logits = adapted_pass(backbone.image, pixels, branch.rows(), tokens) @ texts().T
            yield F.cross_entropy(logits, data.targets[batch].to(device), reduction="sum")

    optimizer = torch.optim.Adam(branch.parameters, settings.learning_rate)
    optimizer.add_param_group({"params": [offsets], "lr": _OFFSET_RATE})
    schedule = cosine(len(steps))
    train(optimizer, losses, steps, backbone.hardware, schedule=schedule, progress=progress)
    return Tuning(branch.snapshot(), texts().detach().cpu(), data.decoded.digests[rows].unique())


def _some_tokens(tower: ImageTower, share: float, seed: int) -> Tensor:
    """The class token, if there is one, and that share of the patches."""
    patches = tower.grid**2
    first = len(tower.positions) - patches
    order = torch.randperm(patches, generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.arange(first), first + order[: math.ceil(share * patches)]])
