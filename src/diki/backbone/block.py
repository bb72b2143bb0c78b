"""The transformer block, with the residual attention of DIKI (Tang et al., arXiv 2407.05342).

Tokens are (batch, tokens, width). Split into heads, they are (batch, heads, tokens, d).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diki.backbone.linear import Linear


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    heads: int
    hidden: int
    activation: str
    epsilon: float


@dataclass(frozen=True)
class Rows:
    """Extra keys and values for one block: (length, width), or (batch, length, width)."""

    keys: Tensor
    values: Tensor
    sigmoid: bool = False  # score a branch as DPW does (arXiv 2604.18075), not by softmax


class Block(nn.Module):
    def __init__(self, shape: Shape, causal: bool):
        super().__init__()
        self.heads = shape.heads
        self.causal = causal
        self.norm1 = nn.LayerNorm(shape.width, shape.epsilon)
        self.qkv = Linear(shape.width, 3 * shape.width)
        self.out = Linear(shape.width, shape.width)
        self.norm2 = nn.LayerNorm(shape.width, shape.epsilon)
        self.up = Linear(shape.width, shape.hidden, shape.activation)
        self.down = Linear(shape.hidden, shape.width)

    def forward(
        self,
        x: Tensor,
        branch: Rows | None = None,
        prefix: Rows | None = None,
        maps: list[Tensor] | None = None,
        kept: int | None = None,
    ) -> Tensor:
        """O = softmax(QKᵀ/√d)·V + softmax(QK_rᵀ/√d)·V_r, then the frozen projection and MLP.

        A branch (K_r, V_r) has a softmax of its own; its gate is already folded into V_r.
        A prefix joins K and V and shares theirs. `maps` receives the attention map.
        With `kept`, only the first so many tokens are carried on.
        """
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        if kept is not None:
            x, q = x[:, :kept], q[:, :, :kept]
        if prefix is not None:
            keys, values = self._by_head(prefix, q)
            k, v = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        mixed = attend(q, k, v, causal=self.causal, maps=maps)
        if branch is not None:
            mixed = mixed + _residual_attention(q, *self._by_head(branch, q), branch.sigmoid)
        x = x + self.out(merge_heads(mixed))
        return x + self.down(self.up(self.norm2(x)))

    def _by_head(self, rows: Rows, like: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (
            split_heads(part.to(like).expand(len(like), -1, -1), self.heads)
            for part in (rows.keys, rows.values)
        )
        return keys, values


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, maps: list[Tensor] | None = None
) -> Tensor:
    """softmax(QKᵀ/√d + mask)·V. Under a causal mask every query still sees a prefix."""
    visible = None
    if causal:
        queries, keys = q.shape[2], k.shape[2]
        visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    # The fused kernel gives no map, and in bf16 on a CPU it is slower than two products.
    if maps is None and not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, visible)
    scores = (q.contiguous() * q.shape[-1] ** -0.5) @ k.contiguous().mT
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if maps is not None:
        maps.append(weights)
    return weights @ v


def _residual_attention(q: Tensor, keys: Tensor, values: Tensor, sigmoid: bool) -> Tensor:
    # Keys run down the rows, since a softmax along a last axis of 8 cannot be vectorised.
    scores = (keys * keys.shape[-1] ** -0.5) @ q.mT
    if sigmoid:
        weights = scores.sigmoid()
        weights = weights / weights.sum(-2, keepdim=True).clamp(min=1)
    else:
        weights = scores.softmax(-2)
    return weights.mT @ values
