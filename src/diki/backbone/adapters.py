"""Low-rank adapters: the branch that `diki-plus` trains, once for each fold of its examples.

Beside a frozen layer W, an adapter adds x·Aᵀ·B (Hu et al., arXiv 2106.09685). B starts at zero, as
DIKI's values do, so a new adapter changes nothing. They sit in a small model that sees the picture
at a low resolution, and all folds go through that model in one batch.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from diki.backbone.record import BackboneRecord
from diki.backbone.tower import ImageTower, LowRanksByBlock


@dataclass(frozen=True, eq=False)
class Adapter:
    """A and B for one layer of every block."""

    layer: str
    a: Annotated[Tensor, "folds blocks rank inputs"]
    b: Annotated[Tensor, "folds blocks rank outputs"]


@dataclass(frozen=True, eq=False)
class Adapters:
    kind = "adapters"

    model: BackboneRecord | None  # the model that they sit in; None for the bank's backbone
    size: int  # the side of the square that it sees, in pixels
    layers: tuple[Adapter, ...]  # in fp16

    @property
    def folds(self) -> int:
        return len(self.layers[0].a)

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for each in self.layers for tensor in (each.a, each.b)]

    @property
    def layout(self) -> object:
        """Two tasks' adapters never share a pass."""
        return self.fingerprint()

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = xxhash.xxh3_128(f"{self.model and self.model.fingerprint} {self.size}".encode())
        for tensor in self.parameters:
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def embed(self, tower: ImageTower, pixels: Tensor) -> Tensor:
        """Turn pixels into tokens. The batch has all images for each fold in turn."""
        x = tower.embed(resized(pixels.to(tower.positions.device), self.size))
        return x.repeat(self.folds, 1, 1)

    def finish(self, tower: ImageTower, x: Tensor) -> Tensor:
        """Take what `embed` gave through each fold's adapters, to its `pooled` features."""
        return pooled(tower, tower.run(x, low_ranks=by_block(self.layers, x)))

    def features(self, tower: ImageTower, pixels: Tensor) -> Tensor:
        """Give the features of all folds side by side, in unit rows."""
        by_fold = self.finish(tower, self.embed(tower, pixels)).chunk(self.folds)
        return F.normalize(torch.cat(by_fold, dim=1))


def by_block(layers: tuple[Adapter, ...], like: Tensor) -> LowRanksByBlock:
    """Lay adapters out as a tower takes them, in the type and on the device of `like`."""
    found: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
    for each in layers:
        pairs = zip(each.a.to(like).unbind(1), each.b.to(like).unbind(1), strict=True)
        for block, pair in enumerate(pairs):
            found.setdefault(block, {})[each.layer] = pair
    return found


def pooled(tower: ImageTower, tokens: Tensor) -> Tensor:
    """Put the embedding and the mean of the patches side by side, each of unit length."""
    mean = tower.norm(tower.patches_of(tokens)).float().mean(1)
    return torch.cat([F.normalize(tower.pool(tokens)), F.normalize(mean)], dim=1)


def resized(pixels: Tensor, size: int) -> Tensor:
    """Scale squares, (batch, side, side, 3), by two products, which every runtime does alike."""
    weights = _resampling(int(pixels.shape[1]), size).to(pixels.device)
    return (weights @ pixels.permute(0, 3, 1, 2).float() @ weights.T).permute(0, 2, 3, 1)


@cache
def _resampling(side: int, size: int) -> Tensor:
    identity = torch.eye(side)[None, None]
    return F.interpolate(identity, (size, side), mode="bicubic", antialias=True)[0, 0]
