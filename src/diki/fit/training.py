"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.hardware import Hardware
from diki.errors import DikiError
from diki.progress import Progress, silent

Losses = Callable[[int, Tensor], Iterator[Tensor]]
_LANES = 8


def train(
    optimizer: torch.optim.Optimizer,
    losses: Losses,
    steps: Sequence[Tensor],
    hardware: Hardware,
    *,
    schedule: Callable[[int], float],
    after_step: Callable[[int], None] | None = None,
    progress: Progress = silent,
) -> list[float]:
    """Take one step on the mean loss of each tensor of row numbers in `steps`, and return those.

    `losses(step, rows)` gets this process's share of the rows and yields their summed loss in
    parts. Each part is differentiated before the next is asked for, which bounds memory; if memory
    runs out even so, the step begins again with half the batch size. A term that belongs to the
    step, not to an image, is yielded times `len(rows)`. `schedule` maps a step's number to a
    factor on the learning rates.
    """
    parameters, means = parameters_of(optimizer), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    scaler = torch.amp.GradScaler(
        hardware.device.type, 1024.0, enabled=hardware.precision == "fp16"
    )
    scaler.scale(torch.zeros((), device=hardware.device))  # or it cannot step after an empty share

    def differentiate(step: int, rows: Tensor) -> Tensor:
        optimizer.zero_grad()
        total = torch.zeros((), device=hardware.device)
        share = parallel.own(rows)
        with torch.enable_grad():
            for loss in losses(step, share) if len(share) else ():
                scaler.scale(loss / len(rows)).backward()
                total += loss.detach()
        return total

    for step, rows in enumerate(steps):
        total = hardware.fitting_memory(partial(differentiate, step, rows))
        _add_up_gradients(parameters, total)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        _check_finite(total, step)
        means.append(float(total) / len(rows))
        if after_step:
            after_step(step)
        progress("Training", step + 1, len(steps))
    _check_finite(torch.stack([tensor.detach().sum() for tensor in parameters]), len(steps) - 1)
    return means


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def clipped(optimizer: torch.optim.Optimizer, norm: float) -> torch.optim.Optimizer:
    """The optimiser, with each step's gradient cut down to that length."""

    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), norm)

    if norm < math.inf:
        optimizer.register_step_pre_hook(clip)
    return optimizer


def shuffled_steps(
    rows: Tensor, size: int, epochs: int, generator: torch.Generator
) -> list[Tensor]:
    """Each epoch's rows in a new order, `size` to a step, whatever the number of processes."""
    steps: list[Tensor] = []
    for _ in range(epochs):
        order = rows[torch.randperm(len(rows), generator=generator)]
        # Dealing from lanes of r mod 8 gives 2, 4 or 8 processes an equal share of each step.
        lanes = torch.nn.functional.one_hot(order % _LANES, _LANES)
        turn = (lanes.cumsum(0) * lanes).sum(1)
        steps += order[turn.argsort(stable=True)].split(size)
    return steps


def counted_steps(images: int, size: int, count: int, generator: torch.Generator) -> list[Tensor]:
    """That many steps, from as many shuffled epochs as it takes."""
    epochs = count * size // images + 1
    return shuffled_steps(torch.arange(images), size, epochs, generator)[:count]


def cosine(steps: int, *, floor: float = 0.0, warm_up: int = 0) -> Callable[[int], float]:
    """A linear rise over `warm_up` steps, then half a cosine from 1 down to `floor`."""

    def factor(step: int) -> float:
        if step < warm_up:
            return (step + 1) / warm_up
        done = (step - warm_up) / max(steps - warm_up, 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2

    return factor


def _add_up_gradients(parameters: list[Tensor], loss: Tensor) -> None:
    if parallel.count() == 1:
        return
    for tensor in parameters:
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
    parallel.add_up([loss, *(tensor.grad for tensor in parameters if tensor.grad is not None)])


def _check_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise DikiError(
            f"The loss is not finite at step {step + 1}, so nothing was learned or written. "
            "Give a lower --learning-rate, or --precision fp32."
        )
