"""Each patch's exact part in a head's score, for images in which attention finds no object.

The head is linear in the tokens' mean and standard deviation, and each of those is a sum over the
N tokens t:  mean = Σ t / N,  deviation = Σ (t − mean)² / (N·deviation).
"""

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.backbone.tower import ImageTower
from diki.data.labels import label_key
from diki.encode.features import Shares
from diki.review.attention import attention_of_answer


def map_of_label(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """Attention is sharper on an object. On a texture it rests in a corner, and says nothing.

    A task of one class has no label to speak for, so its map shows what makes the image novel.
    """
    tower, task = question.backbone.image, question.tasks.get(found.task or "")
    if task and task.classes.only_one:
        weights = task.novelty.scale * task.novelty.unexplained(found.features)[0, :-1]
        return _smoothed(patch_scores(tower, pixels, task.novelty.shares, weights))
    attention = attention_of_answer(question, found, pixels)
    if not task or not task.member or not _peaks_in_a_corner(attention):
        return attention
    position = task.classes.positions.get(label_key(question.labels[found.probabilities.argmax()]))
    if position is None:
        return attention
    ridge = task.member.ridge
    weights = ridge.scale * ridge.weights[:, position]
    return _smoothed(patch_scores(tower, pixels, ridge.shares, weights))


def _smoothed(scores: Tensor) -> Tensor:
    return (torch.from_numpy(gaussian_filter(scores.numpy(), 1)) - scores.median()).relu()


def _peaks_in_a_corner(grid: Tensor) -> bool:
    side = len(grid)
    return all(min(at, side - 1 - at) < side / 4 for at in divmod(int(grid.argmax()), side))


@torch.no_grad()
def patch_scores(tower: ImageTower, pixels: Tensor, shares: Shares, reading: Tensor) -> Tensor:
    """Of features·reading: (grid, grid). The embedding's part has no place, so is left out."""
    columns = reading.split(
        [tower.shape.width if part.block else tower.features for part in shares]
    )
    weights = {part: its for part, its in zip(shares, columns, strict=True) if part.block}
    x, reached, scores = tower.embed(pixels[None]), 0, []
    for part in sorted(weights, key=lambda part: part.block):
        x, reached = tower.run(x, start=reached, stop=part.block), part.block
        terms = tower.normalised(x[0]).cpu()
        if part.kind == "deviation":
            squares = (terms - terms.mean(0)).square()
            terms = squares / squares.mean(0).sqrt().clamp(min=1e-6)
        scores.append(terms @ weights[part] / terms.sum(0).norm())
    return torch.stack(scores).sum(0)[-(tower.grid**2) :].view(tower.grid, tower.grid)
