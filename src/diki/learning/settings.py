"""How a task is learned. Every default of the three methods is here."""

import math
from dataclasses import dataclass, replace
from typing import Any

from diki.data.labels import DEFAULT_TEMPLATE, check_template
from diki.errors import UsageError


@dataclass(frozen=True)
class Settings:
    method: str
    epochs: int
    learning_rate: float
    images_per_step: int | None  # None: it grows with the set, from 16 to 128
    template: str = DEFAULT_TEMPLATE
    seed: int = 0
    # The rest is for the benchmark's studies.
    length: int = 8
    depth: int | None = None  # the first so many blocks carry the branch; None: two thirds
    key_bound: float = 1.0
    value_bound: float = 0.0
    sigmoid: bool = False
    augment: bool = False

    def __post_init__(self) -> None:
        check_template(self.template)
        for name in ("epochs", "learning_rate", "images_per_step", "length", "depth"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"The {name.replace('_', ' ')} must be above 0, not {value}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"The seed must be from 0 to 2**63 - 1, not {self.seed}.")

    @classmethod
    def of(cls, method: str, **changes: Any) -> "Settings":
        """A method's defaults, with each change that is not None."""
        if method not in _DEFAULTS:
            raise UsageError(f"Unknown method {method!r}. Use {', '.join(_DEFAULTS)}.")
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(_DEFAULTS[method], **given)

    def blocks(self, tower_depth: int) -> range:
        return range(min(self.depth or two_thirds(tower_depth), tower_depth))

    def step_size(self, images: int) -> int:
        return self.images_per_step or min(max(images // 100, 16), 128)

    def augment_seed(self, step: int | None) -> int | None:
        """Adding a row's number to it gives that image's seed at this step."""
        if step is None or not self.augment:
            return None
        return (self.seed * 2**32 + step) * 2**32


def two_thirds(tower_depth: int) -> int:
    """The blocks below the point where the default branch ends and texture is read: 8 of 12."""
    return max(2 * tower_depth // 3, 1)


_PLUS = Settings("diki-plus", epochs=5, learning_rate=0.01, images_per_step=None)
_DEFAULTS = {
    "diki-plus": _PLUS,
    "ridge": replace(_PLUS, method="ridge"),
    "diki": Settings("diki", epochs=10, learning_rate=5.0, images_per_step=128, depth=8),
}
