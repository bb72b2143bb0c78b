"""Each patch's exact part in a head's score, for images in which attention finds no object.

The head is linear in the tokens' mean and standard deviation, and each of those is a sum over the
N tokens t:  mean = Σ t / N,  deviation = Σ (t − mean)² / (N·deviation).
"""

import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import Tensor

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.backbone.tower import ImageTower
from diki.data.labels import label_key
from diki.review.attention import map_of_answer
from diki.task.head import Ridge


def map_of_label(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """Attention is sharper on an object. On a texture it rests in a corner, and says nothing."""
    attention = map_of_answer(question, found, pixels)
    if not found.task or not _peaks_in_a_corner(attention):
        return attention
    task, label = question.tasks[found.task], question.labels[found.probabilities.argmax()]
    position = task.classes.positions.get(label_key(label))
    if position is None or task.member is None or task.classes.only_one:
        return attention
    scores = patch_scores(question.backbone.image, pixels, task.member.ridge, position)
    return (torch.from_numpy(gaussian_filter(scores.numpy(), 1)) - scores.median()).relu()


def _peaks_in_a_corner(grid: Tensor) -> bool:
    side = len(grid)
    return all(min(at, side - 1 - at) < side / 4 for at in divmod(int(grid.argmax()), side))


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
