"""Grad-CAM on the image tower's attention, after ALBEF (Li et al., arXiv 2107.07651)."""

import torch
import torch.nn.functional as F
from scipy.ndimage import median_filter
from torch import Tensor

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.backbone.tower import ImageTower, RowsByBlock
from diki.data.labels import label_key


def attention_map(
    tower: ImageTower,
    pixels: Tensor,
    direction: Tensor,
    *,
    branch: RowsByBlock | None = None,
    prefix: RowsByBlock | None = None,
) -> Tensor:
    """Where one image speaks for the score f(x)·direction: (grid, grid).

    Each attention A gives R = Σ over heads and queries of A ⊙ max(∂score/∂A, 0). The last R is that
    of CLIP's class token or SigLIP's pooling probe, and tells one label from another. But late
    blocks park what they know in empty patches, so it counts only as far as the sum of all R
    rises above its median, which happens on objects.
    """
    maps: list[Tensor] = []
    with torch.enable_grad():
        x = tower.embed(pixels[None]).requires_grad_()
        x = tower.run(x, branch=branch, prefix=prefix, maps=maps)
        embedding = F.normalize(tower.pool(x, maps))[0]
        gradients = torch.autograd.grad(embedding @ direction.to(embedding), maps)
    relevances = [
        (weights.detach().float() * gradient.clamp(min=0)).sum((0, 1, 2))[-(tower.grid**2) :]
        for weights, gradient in zip(maps, gradients, strict=True)
    ]
    grids = torch.stack(relevances).view(-1, tower.grid, tower.grid).cpu()
    last, overall = _without_spikes(grids[-1]), _without_spikes(grids.sum(0))
    return last * (overall - overall.median()).clamp(min=0)


def _without_spikes(grid: Tensor) -> Tensor:
    """A few patches, most of them at the edge, draw attention whatever they show."""
    return torch.from_numpy(median_filter(grid.numpy(), size=3, mode="constant"))


def attention_of_answer(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """The map for the label that was answered, through the branch and gate that answered it."""
    tower, route = question.backbone.image, found.route
    label = int(found.probabilities.argmax())
    if route.task is None:
        return attention_map(tower, pixels, question.texts[label])
    task = question.tasks[route.task]
    branch = task.branch.rows(route.branch_weight) if task.branch else None
    position = task.classes.positions.get(label_key(question.labels[label]))
    if position is None:
        return attention_map(tower, pixels, question.texts[label], branch=branch)
    direction = task.direction(position, route.branch_weight)
    return attention_map(tower, pixels, direction, branch=branch)
