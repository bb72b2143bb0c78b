"""The transformer: its blocks, its two towers, and the branch that a task passes through them.

The branch is the residual attention of DIKI (Tang et al., arXiv 2407.05342). A tower holds no task:
branches are arguments of a call. Tokens are (batch, tokens, width). Split into heads, they are
(batch, heads, tokens, d).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from diki.backbone.linear import Linear, add_low_rank
from diki.data.images import Preprocessing

_QUERIES = 260  # at a time, where there are many, so that their scores fit the processor's cache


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


RowsByBlock = Mapping[int, Rows]
# By a layer's name: A, (parts, rank, inputs), and B, (parts, rank, outputs), for equal parts of a
# batch.
LowRanks = Mapping[str, tuple[Tensor, Tensor]]
LowRanksByBlock = Mapping[int, LowRanks]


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
        low_ranks: LowRanks | None = None,
    ) -> Tensor:
        """O = softmax(QKᵀ/√d)·V + softmax(QK_rᵀ/√d)·V_r, then the frozen projection and MLP.

        A branch (K_r, V_r) has a softmax of its own; its gate is already folded into V_r.
        A prefix joins K and V and shares theirs. `maps` receives the attention map.
        With `kept`, only the first so many tokens are carried on.
        """
        qkv = self._layer("qkv", self.norm1(x), low_ranks)
        q, k, v = (split_heads(part, self.heads) for part in qkv.chunk(3, -1))
        if kept is not None:
            x, q = x[:, :kept], q[:, :, :kept]
        if prefix is not None:
            keys, values = self._by_head(prefix, q)
            k, v = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        mixed = attend(q, k, v, causal=self.causal, maps=maps)
        if branch is not None:
            mixed = mixed + _residual_attention(q, *self._by_head(branch, q), branch.sigmoid)
        x = x + self._layer("out", merge_heads(mixed), low_ranks)
        return x + self._layer("down", self.up(self.norm2(x)), low_ranks)

    def _layer(self, name: str, x: Tensor, low_ranks: LowRanks | None) -> Tensor:
        """x·W, plus x·Aᵀ·B if the layer has an adapter."""
        y: Tensor = getattr(self, name)(x)
        return y if low_ranks is None else add_low_rank(y, x, *low_ranks[name])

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
    if maps is None and visible is None and q.shape[2] > 2 * _QUERIES:
        k, v = k.contiguous(), v.contiguous()
        return torch.cat([attend(some, k, v) for some in q.split(_QUERIES, 2)], dim=2)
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


class Tower(nn.Module):
    def __init__(self, shape: Shape, positions: int, causal: bool):
        super().__init__()
        self.shape = shape
        self.positions = nn.Parameter(torch.empty(positions, shape.width))
        self.blocks = nn.ModuleList(Block(shape, causal) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width, shape.epsilon)

    def run(
        self,
        x: Tensor,
        *,
        start: int = 0,
        stop: int | None = None,
        branch: RowsByBlock | None = None,
        prefix: RowsByBlock | None = None,
        maps: list[Tensor] | None = None,
        low_ranks: LowRanksByBlock | None = None,
    ) -> Tensor:
        """Pass tokens through the blocks from `start` up to, not including, `stop`."""
        branch, prefix, low_ranks = branch or {}, prefix or {}, low_ranks or {}
        for index in range(self.shape.depth)[start:stop]:
            rows = branch.get(index), prefix.get(index)
            x = self.blocks[index](x, *rows, maps, low_ranks=low_ranks.get(index))
        return x


class ImageTower(Tower):
    """The image tower. CLIP, DINOv2 and ViT read a class token, and SigLIP pools by attention."""

    def __init__(
        self,
        shape: Shape,
        preprocessing: Preprocessing,
        patch: int,
        *,
        class_token: bool,
        projection: int | None = None,
        registers: int = 0,
    ):
        self.grid = preprocessing.size // patch
        super().__init__(shape, self.grid**2 + class_token, causal=False)
        self.features = projection or shape.width
        self.patch = patch
        self.preprocessing = preprocessing
        is_clip = projection is not None
        self.patches = Linear(3 * patch**2, shape.width, bias=not is_clip)
        self.class_token = nn.Parameter(torch.empty(shape.width)) if class_token else None
        self.registers = nn.Parameter(torch.empty(registers, shape.width)) if registers else None
        self.leading = class_token + registers  # the tokens before the patches
        self.first_norm: nn.Module = (
            nn.LayerNorm(shape.width, shape.epsilon) if is_clip else nn.Identity()
        )
        self.attention_pool = None if class_token else AttentionPool(shape)
        self.project = Linear(shape.width, projection, bias=False) if projection else nn.Identity()
        self.unrotate: nn.Module = nn.Identity()  # in int8, blocks pass their tokens on rotated
        self._resampled: dict[tuple[int, int], Tensor] = {}

    def embed(self, pixels: Tensor) -> Tensor:
        """Turn pixels, (batch, height, width, 3) from 0 to 255 and on any device, into tokens."""
        rows, columns = (side // self.patch for side in pixels.shape[1:3])
        x = pixels.to(self.positions.device)[:, : rows * self.patch, : columns * self.patch]
        x = x.reshape(len(x), rows, self.patch, columns, self.patch, 3)
        x = x.permute(0, 1, 3, 5, 2, 4).reshape(len(x), rows * columns, 3, -1).float()
        mean, std = x.new_tensor([self.preprocessing.mean, self.preprocessing.std])[..., None] * 255
        x = self.patches(((x - mean) / std).flatten(2).to(self.positions.dtype))
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], dim=1)
        x = x + self._positions((rows, columns))
        if self.registers is not None:  # they have no position
            x = torch.cat([x[:, :1], self.registers.expand(len(x), -1, -1), x[:, 1:]], dim=1)
        return self.first_norm(x)

    def resampled(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        """Resize the patches' positions to those rows and columns, and keep a class token's.

        The DINOv2 with registers smooths them as it does so, and the one without does not.
        """
        side = math.isqrt(len(positions))
        first, smooth = len(positions) - side**2, self.registers is not None
        planes = positions[first:].T.reshape(1, -1, side, side).float().cpu()
        scaled = F.interpolate(planes, grid, mode="bicubic", antialias=smooth)[0].flatten(1).T
        return torch.cat([positions[:first], scaled.to(positions)])

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        if grid == (self.grid, self.grid):
            return self.positions
        if grid not in self._resampled:
            self._resampled[grid] = self.resampled(self.positions.detach(), grid)
        return self._resampled[grid]

    def patches_of(self, x: Tensor) -> Tensor:
        """Leave out the class token and the registers, if there are any."""
        return x[:, self.leading :] if self.leading else x

    def normalised(self, x: Tensor) -> Tensor:
        """Normalise tokens for statistics, so that a few huge ones do not dominate a mean."""
        return self.unrotate(F.layer_norm(x, x.shape[-1:]).float())

    def finish(
        self,
        x: Tensor,
        *,
        start: int = 0,
        branch: RowsByBlock | None = None,
        prefix: RowsByBlock | None = None,
    ) -> Tensor:
        """Call `run` and `pool`. If a class token is read, the last block computes no other."""
        last = self.shape.depth - 1
        if self.class_token is None or start > last:
            return self.pool(self.run(x, start=start, branch=branch, prefix=prefix))
        x = self.run(x, start=start, stop=last, branch=branch, prefix=prefix)
        rows = ((given or {}).get(last) for given in (branch, prefix))
        return self.pool(self.blocks[last](x, *rows, kept=1))

    def pool(self, x: Tensor, maps: list[Tensor] | None = None) -> Tensor:
        """Pool each image's tokens into one fp32 vector, not yet of unit length."""
        if self.attention_pool is not None:
            return self.attention_pool(self.norm(self.unrotate(x)), maps).float()
        return self.project(self.norm(self.unrotate(x[:, 0]))).float()


class AttentionPool(nn.Module):
    def __init__(self, shape: Shape):
        super().__init__()
        self.heads = shape.heads
        self.probe = nn.Parameter(torch.empty(1, 1, shape.width))
        self.q = Linear(shape.width, shape.width)
        self.kv = Linear(shape.width, 2 * shape.width)
        self.out = Linear(shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.epsilon)
        self.up = Linear(shape.width, shape.hidden, shape.activation)
        self.down = Linear(shape.hidden, shape.width)

    def forward(self, x: Tensor, maps: list[Tensor] | None = None) -> Tensor:
        q = split_heads(self.q(self.probe).expand(len(x), -1, -1), self.heads)
        k, v = (split_heads(part, self.heads) for part in self.kv(x).chunk(2, -1))
        pooled = self.out(merge_heads(attend(q, k, v, maps=maps)))[:, 0]
        return pooled + self.down(self.up(self.norm(pooled)))


class TextTower(Tower):
    """CLIP's text tower is causal and reads the end token; SigLIP's is not, and reads the last."""

    def __init__(self, shape: Shape, vocabulary: int, length: int, projection: int, causal: bool):
        super().__init__(shape, length, causal)
        self.causal = causal
        self.words = nn.Parameter(torch.empty(vocabulary, shape.width))
        self.project = Linear(shape.width, projection, bias=not causal)

    def embed(self, ids: Tensor) -> Tensor:
        return self.words[ids.to(self.words.device)] + self.positions[: ids.shape[1]]

    def pool(self, x: Tensor, ends: Tensor) -> Tensor:
        """Project each text's token at `ends` to one fp32 vector, not yet of unit length."""
        return self.project(self.norm(x[torch.arange(len(x)), ends])).float()


@dataclass(frozen=True, eq=False)
class Branch:
    blocks: tuple[int, ...]
    keys: Annotated[Tensor, "blocks length width"]
    values: Annotated[Tensor, "blocks length width"]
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
        """Start a branch in the first `depth` blocks as the identity: K_r ~ U(−1, 1), V_r = 0."""
        blocks = tuple(range(min(depth, tower.shape.depth)))

        def uniform(bound: float) -> Tensor:
            draw = torch.rand(len(blocks), length, tower.shape.width, generator=generator)
            return (bound * (2 * draw - 1)).to(tower.positions.device).requires_grad_()

        return cls(blocks, uniform(key_bound), uniform(value_bound))

    @property
    def parameters(self) -> list[Tensor]:
        return [self.keys, self.values]

    @property
    def layout(self) -> object:
        """What branches must have in common to run side by side in a batch."""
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
    """Stack rows so that each image of a batch has its own branch and weight."""
    keys = torch.stack([branch.keys for branch in branches], dim=1)
    values = torch.stack([w * b.values for b, w in zip(branches, weights, strict=True)], dim=1)
    return replace(branches[0], keys=keys, values=values).rows()
