"""The residual attention of one tower: the only thing that DIKI trains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.backbone.block import Rows
from diki.backbone.tower import RowsByBlock, Tower
from diki.learning.settings import Settings


@dataclass(frozen=True, eq=False)
class Branch:
    blocks: tuple[int, ...]
    keys: Tensor  # (blocks, length, width)
    values: Tensor
    sigmoid: bool = False

    @classmethod
    def new(cls, tower: Tower, settings: Settings, generator: torch.Generator) -> "Branch":
        """K_r ~ U(−1, 1) and V_r = 0, so that it starts as the identity. It trains in fp32."""
        blocks = tuple(settings.blocks(tower.shape.depth))

        def uniform(bound: float) -> Tensor:
            draw = torch.rand(len(blocks), settings.length, tower.shape.width, generator=generator)
            return (bound * (2 * draw - 1)).to(tower.positions.device).requires_grad_()

        keys, values = uniform(settings.key_bound), uniform(settings.value_bound)
        return cls(blocks, keys, values, settings.sigmoid)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.keys, self.values]

    @property
    def layout(self) -> tuple[object, ...]:
        """Branches of one layout can run side by side in a batch."""
        return (self.blocks, self.keys.shape, self.sigmoid)

    def rows(self, gate: float = 1.0) -> RowsByBlock:
        """w·softmax(QK_rᵀ/√d)·V_r equals softmax(QK_rᵀ/√d)·(w·V_r), so the gate scales V_r."""
        parts = zip(self.blocks, self.keys, gate * self.values, strict=True)
        return {block: Rows(keys, values, self.sigmoid) for block, keys, values in parts}

    def snapshot(self) -> "Branch":
        keys, values = (tensor.detach().to("cpu", copy=True) for tensor in self.parameters)
        return replace(self, keys=keys, values=values)


def side_by_side(branches: Sequence[Branch], gates: Sequence[float]) -> RowsByBlock:
    """Rows that give each image of a batch its own branch and gate."""
    keys = torch.stack([branch.keys for branch in branches], dim=1)
    values = torch.stack([w * b.values for b, w in zip(branches, gates, strict=True)], dim=1)
    return replace(branches[0], keys=keys, values=values).rows()
