"""A tower is `embed`, `blocks` and `pool`. It holds no task: branches are arguments of a call."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diki.backbone.block import Block, Rows, Shape, attend, merge_heads, split_heads
from diki.backbone.linear import Linear
from diki.data.preprocessing import Preprocessing

RowsByBlock = Mapping[int, Rows]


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
    ) -> Tensor:
        """Tokens through the blocks from `start` up to, not including, `stop`."""
        branch, prefix = branch or {}, prefix or {}
        for index in range(self.shape.depth)[start:stop]:
            x = self.blocks[index](x, branch.get(index), prefix.get(index), maps)
        return x


class ImageTower(Tower):
    """CLIP's, DINOv2's and ViT's read a class token; SigLIP's has none and pools by attention."""

    def __init__(
        self,
        shape: Shape,
        preprocessing: Preprocessing,
        patch: int,
        *,
        class_token: bool,
        projection: int | None = None,
    ):
        self.grid = preprocessing.size // patch
        super().__init__(shape, self.grid**2 + class_token, causal=False)
        self.features = projection or shape.width
        self.patch = patch
        self.preprocessing = preprocessing
        is_clip = projection is not None
        self.patches = Linear(3 * patch**2, shape.width, bias=not is_clip)
        self.class_token = nn.Parameter(torch.empty(shape.width)) if class_token else None
        self.first_norm: nn.Module = (
            nn.LayerNorm(shape.width, shape.epsilon) if is_clip else nn.Identity()
        )
        self.attention_pool = None if class_token else AttentionPool(shape)
        self.project = Linear(shape.width, projection, bias=False) if projection else nn.Identity()
        self.unrotate: nn.Module = nn.Identity()  # in int8, blocks pass their tokens on rotated

    def embed(self, pixels: Tensor) -> Tensor:
        """uint8 pixels (batch, size, size, 3), on any device, as tokens."""
        covered = self.grid * self.patch
        x = pixels.to(self.positions.device)[:, :covered, :covered]
        x = x.reshape(len(x), self.grid, self.patch, self.grid, self.patch, 3)
        x = x.permute(0, 1, 3, 5, 2, 4).reshape(len(x), self.grid**2, 3, -1).float()
        mean, std = x.new_tensor([self.preprocessing.mean, self.preprocessing.std])[..., None] * 255
        x = self.patches(((x - mean) / std).flatten(2).to(self.positions.dtype))
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], dim=1)
        return self.first_norm(x + self.positions)

    def normalised(self, x: Tensor) -> Tensor:
        """Tokens as statistics read them: a few huge ones must not be the whole of a mean."""
        return self.unrotate(F.layer_norm(x, x.shape[-1:]).float())

    def finish(
        self,
        x: Tensor,
        *,
        start: int = 0,
        branch: RowsByBlock | None = None,
        prefix: RowsByBlock | None = None,
    ) -> Tensor:
        """`run` and `pool`. If only a class token is read, the last block computes no other."""
        last = self.shape.depth - 1
        if self.class_token is None or start > last:
            return self.pool(self.run(x, start=start, branch=branch, prefix=prefix))
        x = self.run(x, start=start, stop=last, branch=branch, prefix=prefix)
        rows = ((given or {}).get(last) for given in (branch, prefix))
        return self.pool(self.blocks[last](x, *rows, kept=1))

    def pool(self, x: Tensor, maps: list[Tensor] | None = None) -> Tensor:
        """Tokens as one fp32 vector an image, not yet of unit length."""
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
    """CLIP's is causal and reads the end token; SigLIP's sees both ways and reads the last one."""

    def __init__(self, shape: Shape, vocabulary: int, length: int, projection: int, causal: bool):
        super().__init__(shape, length, causal)
        self.causal = causal
        self.words = nn.Parameter(torch.empty(vocabulary, shape.width))
        self.project = Linear(shape.width, projection, bias=not causal)

    def embed(self, ids: Tensor) -> Tensor:
        return self.words[ids.to(self.words.device)] + self.positions[: ids.shape[1]]

    def pool(self, x: Tensor, ends: Tensor) -> Tensor:
        """The token at `ends` of each text as one fp32 vector, not yet of unit length."""
        return self.project(self.norm(x[torch.arange(len(x)), ends])).float()
