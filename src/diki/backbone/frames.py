"""A frame as patches: the tokens of a small model that sees it at its own shape, and in detail."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.backbone.tower import ImageTower
from diki.data.images import Preprocessing

_DETAIL = 2  # times the side that the model usually reads
_LEAST_GRID = 2


@dataclass(frozen=True)
class PatchReader:
    """Each patch is the mean of its normalised tokens after `blocks`, rounded to signed bytes."""

    model: BackboneRecord | None  # None for the bank's backbone
    blocks: tuple[int, ...]
    rows: int
    columns: int
    patch: int  # the side of one, in pixels
    steps: int = 8  # to a standard deviation, when a token is rounded to bytes

    @classmethod
    def of(cls, backbone: Backbone, aspect: float, size: int | None) -> "PatchReader":
        """Read frames of that width over height, at about the area of a square of `size` pixels."""
        small = backbone.small_model()
        tower, stretch = small.image, math.sqrt(aspect)
        side = max(size / tower.patch if size else _DETAIL * tower.grid, _LEAST_GRID)
        stretch = min(max(stretch, _LEAST_GRID / side), side / _LEAST_GRID)
        blocks = tuple(max(small.depth * quarters // 4, 1) for quarters in (2, 3))
        grid = round(side / stretch), round(side * stretch)
        return cls(backbone.record_of(small), blocks, *grid, tower.patch)

    @property
    def count(self) -> int:
        return self.rows * self.columns

    def view(self, task: Preprocessing) -> Preprocessing:
        """How a frame is decoded, for a task that reads its colours so."""
        width, height = self.columns * self.patch, self.rows * self.patch
        return replace(task, size=width, height=height, shorter_side=None)

    def tokens(self, tower: ImageTower, pixels: Tensor) -> Tensor:
        """Give whole numbers in fp32, (frames, patches, width), row by row."""
        x, reached, found = tower.embed(pixels), 0, []
        for block in self.blocks:
            x, reached = tower.run(x, start=reached, stop=block), block
            found.append(F.layer_norm(tower.patches_of(x).float(), x.shape[-1:]))
        return (self.steps * torch.stack(found).mean(0)).round().clamp(-127, 127)
