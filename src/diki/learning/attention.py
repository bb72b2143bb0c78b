"""Grad-CAM on the image tower's last attention, after ALBEF (Li et al., arXiv 2107.07651)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import ImageTower, RowsByBlock
from diki.data.labels import label_key
from diki.learning.answer import Answer
from diki.learning.question import Question
from diki.learning.task import GATE_VALUES, PaperTask


def attention_map(
    tower: ImageTower,
    pixels: Tensor,
    direction: Tensor,
    *,
    branch: RowsByBlock | None = None,
    prefix: RowsByBlock | None = None,
) -> Tensor:
    """mean over heads of A ⊙ max(∂score/∂A, 0), for the score f(x)·direction: (grid, grid).

    A is how the token that becomes the embedding attends to the patches: CLIP's class token in
    the last block, or the probe of SigLIP's pooling. `pixels` is one image.
    """
    last = tower.shape.depth - 1
    with torch.no_grad():
        x = tower.run(tower.embed(pixels[None]), stop=last, branch=branch, prefix=prefix)
    maps: list[Tensor] = []
    with torch.enable_grad():
        x = tower.run(x.requires_grad_(), start=last, branch=branch, prefix=prefix, maps=maps)
        embedding = F.normalize(tower.pool(x, maps))[0]
        (gradient,) = torch.autograd.grad(embedding @ direction.to(embedding), maps[-1])
    relevance = maps[-1].detach().float() * gradient.float().clamp(min=0)
    return relevance[0, :, 0, -(tower.grid**2) :].mean(0).view(tower.grid, tower.grid).cpu()


def map_of_answer(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """The map for the label that was answered, through the branch and gate that answered it."""
    tower, route = question.backbone.image, found.route
    label = int(found.probabilities.argmax())
    if route.task is None:
        return attention_map(tower, pixels, question.texts[label])
    task = question.tasks[route.task]
    branch = task.branch.rows(route.gate) if task.branch else None
    return attention_map(tower, pixels, _direction(question, found, label), branch=branch)


def _direction(question: Question, found: Answer, label: int) -> Tensor:
    """The direction in feature space that stands for the label in the task that answered."""
    name = found.route.task or ""
    task = question.tasks[name]
    position = task.lesson.positions.get(label_key(question.labels[label]))
    if position is None:
        return question.texts[label]
    if isinstance(task, PaperTask):
        return task.gated_texts[round(found.route.gate / GATE_VALUES[1]), position]
    if task.head.adapted:
        return task.head.adapted.texts[position]
    member, text = task.head.frozen, task.lesson.texts[position]
    correction = (member.ridge.scale * member.ridge.weights[:, position])[: len(text)]
    return member.weight * text + (1 - member.weight) * F.normalize(correction, dim=0)
