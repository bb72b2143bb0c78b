"""Training the branch of `diki-plus`."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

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
    mean nothing or tokenize alike.
    """
    backbone = data.backbone
    device = backbone.hardware.device
    generator = torch.Generator().manual_seed(settings.seed)
    branch = settings.new_branch(backbone.image, generator)
    names = classes.texts.to(device)
    offsets = torch.zeros_like(names, requires_grad=True)
    steps = shuffled_steps(rows, settings.step_size(len(rows)), settings.epochs, generator)

    def texts() -> Tensor:
        return backbone.scale * F.normalize(names + offsets)

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        for batch in data.batches(share):
            pixels = settings.augmented(data.decoded.pixels[batch], batch, step)
            logits = adapted_pass(backbone.image, pixels, branch.rows()) @ texts().T
            yield F.cross_entropy(logits, data.targets[batch].to(device), reduction="sum")

    optimizer = torch.optim.Adam(branch.parameters, settings.learning_rate)
    optimizer.add_param_group({"params": [offsets], "lr": _OFFSET_RATE})
    schedule = cosine(len(steps))
    train(optimizer, losses, steps, backbone.hardware, schedule=schedule, progress=progress)
    return Tuning(branch.snapshot(), texts().detach().cpu(), data.decoded.digests[rows].unique())
