"""One batch of pixels through the image tower: frozen, or with a branch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.branch import Branch, side_by_side
from diki.backbone.tower import ImageTower, RowsByBlock
from diki.encode.features import EMBEDDING, Features, Part, head_shares


class Adaptation(NamedTuple):
    """A wish for one image's embedding through a branch."""

    row: int
    branch: Branch
    branch_weight: float


@torch.no_grad()
def frozen_pass(tower: ImageTower, pixels: Tensor, parts: Sequence[Part] = ()) -> Features:
    """`parts`, by default those of a new task. All of them come from the one pass."""
    parts = parts or list(head_shares(tower.shape.depth))
    found, x, reached = {}, tower.embed(pixels), 0
    for block in sorted({part.block for part in parts if part.block}):
        x, reached = tower.run(x, start=reached, stop=block), block
        tokens = tower.normalised(x)
        mean = found[Part("mean", block)] = tokens.mean(1)
        if (deviation := Part("deviation", block)) in parts:
            found[deviation] = (tokens - mean[:, None]).square().mean(1).sqrt()
    found[EMBEDDING] = tower.finish(x, start=reached)
    return Features({part: F.normalize(found[part]).cpu() for part in parts})


def adapted_pass(
    tower: ImageTower, pixels: Tensor, branch: RowsByBlock, tokens: Tensor | None = None
) -> Tensor:
    """Unit embeddings on the device, with a gradient for the branch. `tokens` picks some."""
    x = tower.embed(pixels)
    return F.normalize(tower.finish(x if tokens is None else x[:, tokens], branch=branch))


@torch.no_grad()
def adapted_passes(tower: ImageTower, pixels: Tensor, requests: Sequence[Adaptation]) -> Tensor:
    """One pass for each layout of branch, however many tasks the requests name."""
    by_layout = defaultdict(list)
    for position, request in enumerate(requests):
        by_layout[request.branch.layout].append(position)
    embeddings = torch.empty(len(requests), tower.features)
    for positions in by_layout.values():
        rows, branches, weights = zip(*(requests[position] for position in positions), strict=True)
        branch = side_by_side(branches, weights)
        embeddings[positions] = adapted_pass(tower, pixels[list(rows)], branch).cpu()
    return embeddings
