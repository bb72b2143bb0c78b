"""The residual attention of one tower: the only thing that DIKI trains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from diki.backbone.block import Rows
from diki.backbone.tower import RowsByBlock, Tower


@dataclass(frozen=True, eq=False)
class Branch:
    blocks: tuple[int, ...]
    keys: Tensor  # (blocks, length, width)
    values: Tensor
    sigmoid: bool = False

    @classmethod
    def new(
        cls,
        tower: Tower,
        depth: int,
        generator: torch.Generator,
        *,
        length: int = 8,
        key_bound: float = 1.0,
        value_bound: float = 0.0,
    ) -> "Branch":
        """In the first `depth` blocks. K_r ~ U(−1, 1) and V_r = 0, so it starts as the identity."""
        blocks = tuple(range(min(depth, tower.shape.depth)))

        def uniform(bound: float) -> Tensor:
            draw = torch.rand(len(blocks), length, tower.shape.width, generator=generator)
            return (bound * (2 * draw - 1)).to(tower.positions.device).requires_grad_()

        return cls(blocks, uniform(key_bound), uniform(value_bound))

    @property
    def parameters(self) -> list[Tensor]:
        return [self.keys, self.values]

    @property
    def layout(self) -> tuple[object, ...]:
        """Branches of one layout can run side by side in a batch."""
        return (self.blocks, self.keys.shape, self.sigmoid)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(repr(self.layout).encode())
        for tensor in self.parameters:
            digest.update(tensor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()

    def rows(self, weight: float = 1.0) -> RowsByBlock:
        """w·softmax(QK_rᵀ/√d)·V_r equals softmax(QK_rᵀ/√d)·(w·V_r), so the weight scales V_r."""
        parts = zip(self.blocks, self.keys, weight * self.values, strict=True)
        return {block: Rows(keys, values, self.sigmoid) for block, keys, values in parts}

    def snapshot(self) -> "Branch":
        keys, values = (tensor.detach().to("cpu", copy=True) for tensor in self.parameters)
        return replace(self, keys=keys, values=values)


def side_by_side(branches: Sequence[Branch], weights: Sequence[float]) -> RowsByBlock:
    """Rows that give each image of a batch its own branch and weight."""
    keys = torch.stack([branch.keys for branch in branches], dim=1)
    values = torch.stack([w * b.values for b, w in zip(branches, weights, strict=True)], dim=1)
    return replace(branches[0], keys=keys, values=values).rows()
