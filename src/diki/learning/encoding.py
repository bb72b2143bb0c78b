"""Images as features: through the frozen tower, and through the tower with a branch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import ImageTower, RowsByBlock
from diki.learning.branch import Branch, side_by_side
from diki.learning.settings import two_thirds


@dataclass(frozen=True)
class Features:
    """What the frozen tower makes of some images: unit rows, in fp32, on the CPU."""

    embedding: Tensor  # the model's output, which meets text
    texture: Tensor  # the mean token two thirds up, which keeps detail that captions never name

    def __len__(self) -> int:
        return len(self.embedding)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        return Features(self.embedding[rows], self.texture[rows])

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        embedding = torch.cat([part.embedding for part in parts])
        return Features(embedding, torch.cat([part.texture for part in parts]))


class Adaptation(NamedTuple):
    row: int
    branch: Branch
    gate: float


class View(Protocol):
    """Some images, as answering needs them. The benchmark puts a cache behind this."""

    @property
    def frozen(self) -> Features: ...

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        """The unit embedding for each request, (requests, features)."""


class PixelView:
    """One batch of decoded images."""

    def __init__(self, tower: ImageTower, pixels: Tensor):
        self._tower = tower
        self._pixels = pixels
        self.frozen = frozen_pass(tower, pixels)

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        return adapted_passes(self._tower, self._pixels, requests)


@torch.no_grad()
def frozen_pass(tower: ImageTower, pixels: Tensor) -> Features:
    split = two_thirds(tower.shape.depth)
    x = tower.run(tower.embed(pixels), stop=split)
    # Normalising each token keeps a few huge ones from being the whole mean.
    texture = F.layer_norm(x, x.shape[-1:]).mean(1, dtype=torch.float32)
    embedding = tower.finish(x, start=split)
    return Features(F.normalize(embedding).cpu(), F.normalize(texture).cpu())


def adapted_pass(tower: ImageTower, pixels: Tensor, branch: RowsByBlock) -> Tensor:
    """Unit embeddings on the device, with a gradient for the branch."""
    return F.normalize(tower.finish(tower.embed(pixels), branch=branch))


@torch.no_grad()
def adapted_passes(tower: ImageTower, pixels: Tensor, requests: Sequence[Adaptation]) -> Tensor:
    """One pass for each layout of branch, however many tasks the requests name."""
    by_layout = defaultdict(list)
    for position, request in enumerate(requests):
        by_layout[request.branch.layout].append(position)
    embeddings = torch.empty(len(requests), tower.features)
    for positions in by_layout.values():
        rows, branches, gates = zip(*(requests[position] for position in positions), strict=True)
        branch = side_by_side(branches, gates)
        embeddings[positions] = adapted_pass(tower, pixels[list(rows)], branch).cpu()
    return embeddings
