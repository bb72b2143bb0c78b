"""Maps of the patches that spoke for a label: by attention, or by their part in a score.

Attention is read by Grad-CAM, after ALBEF (Li et al., arXiv 2107.07651). Where it finds no object,
each patch's exact part in the ridge's score is shown. The ridge is linear in the tokens' mean and
standard deviation, and each of those is a sum over the N tokens t:

    mean = Σ t / N,  deviation = Σ (t − mean)² / (N·deviation)
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter, median_filter
from torch import Tensor

from diki.backbone.adapters import Adapters
from diki.backbone.encoder import Shares
from diki.backbone.tower import Branch, ImageTower, RowsByBlock
from diki.data.labels import label_key
from diki.model.answers import Answer
from diki.model.question import Question
from diki.model.ridge import Ridge
from diki.model.tuned import TunedMember


def map_of_label(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """Map what spoke for the label of an answer. Adapters have the say that they had in it."""
    grid, task = _map_in_backbone(question, found, pixels), question.tasks.get(found.task or "")
    label = label_key(question.labels[found.probabilities.argmax()])
    if not task or (position := task.classes.positions.get(label)) is None:
        return grid
    for member, weight in zip(task.head.members, task.head.weights, strict=True):
        if isinstance(member, TunedMember) and isinstance(adapters := member.branch, Adapters):
            tower = question.backbone.named(adapters.model).image
            scores = adapter_scores(tower, adapters, member.ridges, pixels, position)
            scores = F.interpolate(scores[None, None], grid.shape, mode="bilinear")[0, 0]
            ours, theirs = (it / it.max().clamp(min=1e-12) for it in (grid, _smoothed(scores)))
            grid = ours.lerp(theirs, weight)
    return grid


@torch.enable_grad()
def adapter_scores(
    tower: ImageTower, adapters: Adapters, ridges: Sequence[Ridge], pixels: Tensor, position: int
) -> Tensor:
    """Give how strongly a class's score hangs on each patch: its gradient's length, times its own.

    The score is read from late tokens, which hold the whole picture and so point to no place.
    A blank patch has a short token, which the layer norm scales up, and its gradient with it.
    """
    x = adapters.embed(tower, pixels[None]).requires_grad_()
    readings = torch.stack([it.scale * it.weights[:, position] for it in ridges])
    (gradient,) = torch.autograd.grad((adapters.finish(tower, x).cpu() * readings).sum(), x)
    slopes, lengths = (tower.patches_of(it).float().norm(dim=2) for it in (gradient, x.detach()))
    return (slopes * lengths).sum(0).cpu().view(adapters.size // tower.patch, -1)


def _map_in_backbone(question: Question, found: Answer, pixels: Tensor) -> Tensor:
    """Map by attention, or else by the frozen ridge.

    Attention is sharper on an object. On a texture it rests in a corner, and says nothing.
    A task of one class has no label to speak for, so its map shows what makes the image novel.
    """
    tower, task = question.backbone.image, question.tasks.get(found.task or "")
    if task and task.classes.only_one:
        weights = task.novelty.scale * task.novelty.unexplained(found.features)[0, :-1]
        return _smoothed(patch_scores(tower, pixels, task.novelty.shares, weights))
    attention = attention_of_answer(question, found, pixels)
    if not task or not task.ridge_member or not _peaks_in_a_corner(attention):
        return attention
    position = task.classes.positions.get(label_key(question.labels[found.probabilities.argmax()]))
    if position is None:
        return attention
    ridge = task.ridge_member.ridge
    weights = ridge.scale * ridge.weights[:, position]
    return _smoothed(patch_scores(tower, pixels, ridge.shares, weights))


def _smoothed(scores: Tensor) -> Tensor:
    return (torch.from_numpy(gaussian_filter(scores.numpy(), 1)) - scores.median()).relu()


def _peaks_in_a_corner(grid: Tensor) -> bool:
    side = len(grid)
    return all(min(at, side - 1 - at) < side / 4 for at in divmod(int(grid.argmax()), side))


@torch.no_grad()
def patch_scores(tower: ImageTower, pixels: Tensor, shares: Shares, reading: Tensor) -> Tensor:
    """Give each patch's part in features·reading. The embedding has no place, so is left out."""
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
    branch = task.branch.rows(route.branch_weight) if isinstance(task.branch, Branch) else None
    position = task.classes.positions.get(label_key(question.labels[label]))
    if position is None:
        return attention_map(tower, pixels, question.texts[label], branch=branch)
    directions = (it.direction(position, route.branch_weight) for it in task.head.members[::-1])
    direction = next(each for each in directions if each is not None)
    return attention_map(tower, pixels, direction, branch=branch)
