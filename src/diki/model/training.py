"""Training by gradient: its settings, the images that it holds out, and the one loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.hardware import Hardware
from diki.backbone.tower import Branch, Tower
from diki.data.labels import DEFAULT_TEMPLATE, check_template
from diki.errors import DikiError, UsageError
from diki.model.examples import LEAST_TO_HOLD_OUT, Examples
from diki.model.pictures import Pictures
from diki.reporting import Progress, silent

METHODS = ("diki-plus", "ridge", "diki")
_MOST_SIZE = 1024
Losses = Callable[[int, Tensor], Iterator[Tensor]]
_LANES = 8
_ONE_IN = 5  # groups is held out


@dataclass(frozen=True)
class Effort:
    """How the user wants the branch of `diki-plus` trained. What is None follows from the data."""

    epochs: int | None = None
    size: int | None = None
    learning_rate: float | None = None
    images_per_step: int | None = None

    def __post_init__(self) -> None:
        check_positive(self, "epochs", "size", "learning_rate", "images_per_step")
        if self.size and self.size > _MOST_SIZE:
            raise UsageError(f"The size must be at most {_MOST_SIZE} pixels, not {self.size}.")

    def over(self, earlier: "Effort") -> "Effort":
        return replace(earlier, **_given(asdict(self)))


@dataclass(frozen=True)
class Settings:
    """How a task is learned. From `epochs` on, the fields are those of the paper's method.

    The benchmark's studies subclass it, to vary the branch and the images.
    """

    method: str
    template: str = DEFAULT_TEMPLATE
    seed: int = 0
    effort: Effort = field(default_factory=Effort)
    good: str | bool | None = False  # the class to inspect for; None: a lone class; False: none
    epochs: int = 10
    learning_rate: float = 5.0
    images_per_step: int | None = None  # None: it grows with the set, from 16 to 128
    longest_step: float = 2.5  # its SGD moves the parameters no further than this at once
    depth: int = 8  # the first so many blocks carry the branch

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(f"Unknown method {self.method!r}. Use {', '.join(METHODS)}.")
        if self.good is True:
            raise UsageError("Give the name of the good class, or False for none.")
        if self.good and self.method == "diki":
            raise UsageError("The method diki takes no --good. Use diki-plus or ridge.")
        check_template(self.template)
        check_positive(self, "depth")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"The seed must be from 0 to 2**63 - 1, not {self.seed}.")

    @classmethod
    def of(
        cls,
        method: str,
        *,
        size: int | None = None,
        good: str | bool | None = False,
        **changes: Any,
    ) -> Self:
        """Apply each change that is not None to the defaults. A given rate is never cut."""
        given = _given(changes)
        if "learning_rate" in given:
            given.setdefault("longest_step", math.inf)
        shared = ("epochs", "learning_rate", "images_per_step")
        return cls(
            method,
            effort=Effort(size=size, **{it: given.get(it) for it in shared}),
            good=good,
            **given,
        )

    def step_size(self, images: int) -> int:
        return self.images_per_step or min(max(images // 100, 16), 128)

    def new_branch(self, tower: Tower, generator: torch.Generator) -> Branch:
        return Branch.new(tower, self.depth, generator)

    def augmented(self, pixels: Tensor, rows: Tensor, step: int) -> Tensor:
        """Give the images of those rows as that step of training sees them."""
        return pixels


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def check_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"The {name.replace('_', ' ')} must be above 0, not {value}.")


@dataclass(frozen=True)
class Split:
    """The examples that the paper's method trains on, and others that can then judge it."""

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
