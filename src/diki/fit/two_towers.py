"""Training with something learned in both towers, keeping the best epoch: DIKI's recipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diki import parallel
from diki.fit.training import cosine, parameters_of, train
from diki.fit.training_set import TrainingSet
from diki.progress import Progress


def image_text_losses(
    texts: Tensor, batches: Iterable[tuple[Tensor, Tensor]], scale: float, smoothing: float = 0.0
) -> Iterator[Tensor]:
    """The summed cross-entropy of s·f(x)·g(c), for each batch of embeddings and targets.

    The texts are encoded once a step. Their gradient collects over the batches, and goes back
    through the text tower after the last.
    """
    collected = texts.detach().requires_grad_()
    for images, targets in batches:
        logits = scale * images @ collected.T
        targets = targets.to(logits.device)
        yield F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    if texts.requires_grad:
        texts.backward(collected.grad)


def train_two_towers(
    data: TrainingSet,
    optimizer: torch.optim.Optimizer,
    steps: Sequence[Tensor],
    *,
    epochs: int,
    held_out: Tensor,
    images: Callable[[Tensor, int | None], Tensor],
    texts: Callable[[], Tensor],
    penalty: Callable[[Tensor], Tensor] | None = None,
    progress: Progress,
) -> Tensor:
    """Leave the parameters at the first best epoch, and return its class for each held-out image.

    `images(rows, step)` gives unit embeddings; the step is None when measuring. `penalty(rows)`
    adds to those rows' summed loss.
    """
    backbone = data.backbone
    parameters = parameters_of(optimizer)
    best_count, best_parameters, best_guesses = -1, parameters, held_out

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        batches = ((images(rows, step), data.targets[rows]) for rows in data.batches(share))
        yield from image_text_losses(texts(), batches, backbone.scale)
        if penalty:
            yield penalty(share)

    @torch.no_grad()
    def keep_best_epoch(step: int) -> None:
        nonlocal best_count, best_parameters, best_guesses
        if (step + 1) % (len(steps) // epochs) or not len(held_out):
            return
        classes, guesses = texts(), torch.zeros_like(data.targets)
        for rows in data.batches(parallel.own(held_out)):
            guesses[rows] = (images(rows, None) @ classes.T).argmax(1).cpu()
        parallel.add_up([guesses])
        count = int((guesses == data.targets)[held_out].sum())
        if count > best_count:
            best_count, best_guesses = count, guesses[held_out]
            best_parameters = [tensor.clone() for tensor in parameters]

    train(
        optimizer,
        losses,
        steps,
        backbone.hardware,
        schedule=cosine(len(steps), floor=1e-3),
        after_step=keep_best_epoch,
        progress=progress,
    )
    with torch.no_grad():
        for tensor, best in zip(parameters, best_parameters, strict=True):
            tensor.copy_(best)
    return best_guesses
