"""Each patch's exact part in a head's score.

The head is linear in the tokens' mean and standard deviation, and each of those is a sum over the
N tokens t:  mean = Σ t / N,  deviation = Σ (t − mean)² / (N·deviation).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import ImageTower
from diki.task.head import Ridge


@torch.no_grad()
def patch_scores(tower: ImageTower, pixels: Tensor, ridge: Ridge, position: int) -> Tensor:
    """For one image and class: (grid, grid). The embedding's part has no place, so is left out."""
    widths = [tower.shape.width if part.block else tower.features for part in ridge.shares]
    columns = (ridge.scale * ridge.weights[:, position]).split(widths)
    weights = {part: its for part, its in zip(ridge.shares, columns, strict=True) if part.block}
    x, reached, scores = tower.embed(pixels[None]), 0, []
    for part in sorted(weights, key=lambda part: part.block):
        x, reached = tower.run(x, start=reached, stop=part.block), part.block
        terms = F.layer_norm(x[0], x.shape[-1:]).float().cpu()
        if part.kind == "deviation":
            squares = (terms - terms.mean(0)).square()
            terms = squares / squares.mean(0).sqrt().clamp(min=1e-6)
        scores.append(terms @ weights[part] / terms.sum(0).norm())
    return torch.stack(scores).sum(0)[-(tower.grid**2) :].view(tower.grid, tower.grid)
