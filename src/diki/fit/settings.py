"""The settings of training, with the defaults of the three methods."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.tower import Tower
from diki.data.labels import DEFAULT_TEMPLATE, check_template
from diki.encode.features import two_thirds
from diki.errors import UsageError

_PLUS = {"epochs": 4, "learning_rate": 0.01}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "diki-plus": _PLUS,
    "ridge": _PLUS,
    "diki": {"epochs": 10, "learning_rate": 5.0, "longest_step": 2.5, "depth": 8},
}


@dataclass(frozen=True)
class Settings:
    """The benchmark's studies derive from this, to vary the branch and the images."""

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
        """A method's defaults, with each change that is not None. A given rate is never cut."""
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
        return self.depth or two_thirds(tower.shape.depth)

    def new_branch(self, tower: Tower, generator: torch.Generator) -> Branch:
        return Branch.new(tower, self.branch_depth(tower), generator)

    def augmented(self, pixels: Tensor, rows: Tensor, step: int) -> Tensor:
        """Those rows' images as that step of training sees them."""
        return pixels
