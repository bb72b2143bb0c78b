"""Training by gradient: its settings, the images that it holds out, and the one loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.encoder import two_thirds_block
from diki.backbone.hardware import Hardware
from diki.backbone.tower import Branch, Tower
from diki.data.labels import DEFAULT_TEMPLATE, check_template
from diki.errors import DikiError, UsageError
from diki.model.examples import LEAST_TO_HOLD_OUT, Examples
from diki.model.pictures import Pictures
from diki.reporting import Progress, silent

_PLUS = {"epochs": 4, "learning_rate": 0.01}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "diki-plus": _PLUS,
    "ridge": _PLUS,
    "diki": {"epochs": 10, "learning_rate": 5.0, "longest_step": 2.5, "depth": 8},
}
Losses = Callable[[int, Tensor], Iterator[Tensor]]
_LANES = 8
_ONE_IN = 5  # groups is held out


@dataclass(frozen=True)
class Settings:
    """How a task is learned. The benchmark's studies subclass it, to vary the branch and images."""

    method: str
    epochs: int
    learning_rate: float
    images_per_step: int | None = None  # None: it grows with the set, from 16 to 128
    longest_step: float = math.inf  # diki's SGD moves its parameters no further than this at once
    depth: int | None = None  # the first so many blocks carry the branch; None: two thirds
    patch_share: float = 0.5  # that a step of diki-plus sees
    template: str = DEFAULT_TEMPLATE
    seed: int = 0

    def __post_init__(self) -> None:
        check_template(self.template)
        self.check_positive("epochs", "learning_rate", "images_per_step", "depth", "patch_share")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"The seed must be from 0 to 2**63 - 1, not {self.seed}.")

    @classmethod
    def of(cls, method: str, **changes: Any) -> Self:
        """Apply each change that is not None to a method's defaults. A given rate is never cut."""
        if method not in _DEFAULTS:
            raise UsageError(f"Unknown method {method!r}. Use {', '.join(_DEFAULTS)}.")
        given = {name: value for name, value in changes.items() if value is not None}
        if "learning_rate" in given:
            given.setdefault("longest_step", math.inf)
        return cls(method, **_DEFAULTS[method] | given)

    def check_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"The {name.replace('_', ' ')} must be above 0, not {value}.")

    def step_size(self, images: int) -> int:
        return self.images_per_step or min(max(images // 100, 16), 128)

    def branch_depth(self, tower: Tower) -> int:
        return self.depth or two_thirds_block(tower.shape.depth)

    def new_branch(self, tower: Tower, generator: torch.Generator) -> Branch:
        return Branch.new(tower, self.branch_depth(tower), generator)

    def augmented(self, pixels: Tensor, rows: Tensor, step: int) -> Tensor:
        """Give the images of those rows as that step of training sees them."""
        return pixels


@dataclass(frozen=True)
class Split:
    """The examples that a branch trains on, and others that can then judge it."""

    pictures: Pictures
    examples: Examples  # with their groups
    rows: Tensor  # those of them to train on
    held_out: Examples  # the validation set, or else the other rows

    @classmethod
    def of(cls, pictures: Pictures, examples: Examples, val: Examples) -> "Split":
        rows = torch.arange(len(examples))
        if val:
            return cls(pictures, examples, rows, val)
        held = _held_out(examples)
        return cls(pictures, examples, rows[~held], examples.take(held))

    def pixels(self, examples: Examples, rows: Tensor) -> Tensor:
        return self.pictures.pixels(examples.digests[rows])

    def batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut one step's rows into pieces that fit the device."""
        return rows.split(self.pictures.backbone.hardware.batch_size) if len(rows) else ()


def _held_out(examples: Examples) -> Tensor:
    """Mark every fifth group of each class that can spare one, and never its largest.

    A group that spans classes counts toward the fifth of each.
    """
    targets, groups = examples.targets, examples.groups
    generator = torch.Generator().manual_seed(examples.seed)
    by_class: dict[int, dict[int, None]] = defaultdict(dict)
    order = torch.randperm(len(targets), generator=generator)
    for target, group in zip(targets[order].tolist(), groups[order].tolist(), strict=True):
        by_class[target][group] = None
    sizes = groups.bincount().tolist()
    largest = {max(members, key=sizes.__getitem__) for members in by_class.values()}
    held: set[int] = set()
    for members in by_class.values():
        if len(members) >= LEAST_TO_HOLD_OUT:
            others = [group for group in members if group not in largest]
            wanted = others[_ONE_IN - 2 :: _ONE_IN] or others[-1:]
            held.update(wanted[len(held.intersection(members)) :])
    return torch.isin(groups, torch.tensor([*held], dtype=torch.long))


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
        share = parallel.own_rows(rows)
        with torch.enable_grad():
            for loss in losses(step, share) if len(share) else ():
                scaler.scale(loss / len(rows)).backward()
                total += loss.detach()
        return total

    for step, rows in enumerate(steps):
        total = hardware.retrying_smaller(partial(differentiate, step, rows))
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
    """Make the optimiser cut each step's gradient down to that length."""

    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), norm)

    if norm < math.inf:
        optimizer.register_step_pre_hook(clip)
    return optimizer


def shuffled_steps(
    rows: Tensor, size: int, epochs: int, generator: torch.Generator
) -> list[Tensor]:
    """Deal each epoch's rows in a new order, `size` to a step, whatever the number of processes."""
    steps: list[Tensor] = []
    for _ in range(epochs):
        order = rows[torch.randperm(len(rows), generator=generator)]
        # Dealing from lanes of r mod 8 gives 2, 4 or 8 processes an equal share of each step.
        lanes = torch.nn.functional.one_hot(order % _LANES, _LANES)
        turn = (lanes.cumsum(0) * lanes).sum(1)
        steps += order[turn.argsort(stable=True)].split(size)
    return steps


def cosine(steps: int, *, floor: float = 0.0, warm_up: int = 0) -> Callable[[int], float]:
    """Schedule a linear rise over `warm_up` steps, then half a cosine from 1 down to `floor`."""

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
