"""The method `diki`, as published (Tang et al., arXiv 2407.05342): a branch in both towers.

Given a rate and a step size, training is the authors' exactly. Their defaults suit tens of
thousands of images on CLIP, so ours follow the set's size and cut a step that is too long.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from diki import parallel
from diki.backbone.encoder import ADAPTED, BRANCH_WEIGHT, Features, Part, adapted_pass
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch
from diki.model.examples import Examples
from diki.model.gate import GaussianGate, draw_anchors
from diki.model.head import MOST_LEFT_OUT, ClassHead
from diki.model.member import Member, TextMember
from diki.model.novelty import Novelty, Shapes
from diki.model.task import Fitted, Rules, Task
from diki.model.training import (
    Settings,
    Split,
    clipped,
    cosine,
    parameters_of,
    shuffled_steps,
    train,
)
from diki.model.trust import Accuracy

TEXT_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
# A Gaussian has no anchors to break a tie with, and its own weight says when zero-shot answers.
_RULES = Rules(tie_margin=0.0, zero_shot_margin=1.0)


@dataclass(frozen=True, eq=False)
class PaperMember(TextMember):
    """Its score is the cosine of an image and a class's text, each through its tower's branch."""

    kind = "paper"

    image_branch: Branch
    text_branch: Branch
    text_weights: tuple[float, ...]  # evenly spaced from 0 to 1
    texts: Annotated[Tensor, "weights classes features"]  # through the branch at each of those

    @property
    def parts(self) -> Iterable[Part]:
        return [ADAPTED]

    @property
    def branch(self) -> Branch:
        return self.image_branch

    def __call__(self, features: Features) -> Tensor:
        weights = features.parts.get(BRANCH_WEIGHT, torch.ones(len(features), 1))[:, 0]
        return interpolated_cosines(features.parts[ADAPTED], self.texts, self.text_weights, weights)

    def direction(self, position: int, branch_weight: float) -> Tensor:
        return self.texts[round(branch_weight / self.text_weights[1]), position]

    def for_prompts(
        self, backbone: Backbone, own: Sequence[str], prompts: Sequence[str], texts: Tensor
    ) -> Member:
        known = dict(zip(own, self.texts.unbind(1), strict=True))
        if new := [at for at, prompt in enumerate(prompts) if prompt not in known]:
            asked, branch = [prompts[at] for at in new], self.text_branch
            encoded = branched_texts(backbone, branch, self.text_weights, asked, texts[new])
            known.update(zip(asked, encoded.unbind(1), strict=True))
        return replace(self, texts=torch.stack([known[prompt] for prompt in prompts], dim=1))


def learn_paper(split: Split, settings: Settings) -> Fitted:
    """Train both branches, and make a task of the epoch that does best on the held-out images."""
    backbone, examples, classes = split.pictures.backbone, split.examples, split.examples.classes
    generator = torch.Generator().manual_seed(settings.seed)
    image_branch = settings.new_branch(backbone.image, generator)
    text_branch = settings.new_branch(backbone.text, generator)
    tokens = backbone.tokenize(classes.prompts)

    def images(of: Examples, rows: Tensor, step: int | None) -> Tensor:
        pixels = split.pixels(of, rows)
        pixels = pixels if step is None else settings.augmented(pixels, rows, step)
        return adapted_pass(backbone.image, pixels, image_branch.rows())

    rate, size = settings.learning_rate, settings.step_size(len(split.rows))
    optimizer = torch.optim.SGD([*image_branch.parameters, *text_branch.parameters], rate)
    guesses = train_two_towers(
        split,
        clipped(optimizer, settings.longest_step / rate),
        shuffled_steps(split.rows, size, settings.epochs, generator),
        epochs=settings.epochs,
        images=images,
        texts=lambda: backbone.encode_tokens(tokens, text_branch.rows()),
    )
    image_branch, text_branch = image_branch.snapshot(), text_branch.snapshot()
    texts = branched_texts(backbone, text_branch, TEXT_WEIGHTS, classes.prompts, classes.texts)
    member = PaperMember(image_branch, text_branch, TEXT_WEIGHTS, texts)
    gate = GaussianGate.fit(examples.features.embedding, examples.groups)
    sample = torch.arange(0, len(examples), len(examples) // MOST_LEFT_OUT + 1)
    task = Task(
        method=settings.method,
        classes=classes,
        preprocessing=examples.preprocessing,
        images=len(examples),
        digests=examples.digests.unique(),
        shapes=Shapes.of(examples.sizes),
        gate=gate,
        head=ClassHead((member,), (1.0,), torch.ones(len(classes)), backbone.scale, least_fade=1.0),
        novelty=Novelty.fit(examples, gate.shares, draw_anchors(examples, gate.shares), sample),
        record=None,  # its only held-out images chose its epoch
        rules=_RULES,
    )
    found = F.one_hot(guesses, len(classes)).float()
    accuracy = Accuracy.of(found, split.held_out) if split.held_out else None
    # It keeps only what it takes to know its images again in a test set.
    kept = replace(examples, features=Features({}), origins=((),) * len(examples))
    return Fitted(task, kept, accuracy, ())


def train_two_towers(
    split: Split,
    optimizer: torch.optim.Optimizer,
    steps: Sequence[Tensor],
    *,
    epochs: int,
    images: Callable[[Examples, Tensor, int | None], Tensor],
    texts: Callable[[], Tensor],
    penalty: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Leave the parameters at the first best epoch, and return its class for each held-out image.

    `images(examples, rows, step)` gives unit embeddings; the step is None when measuring.
    `penalty(rows)` adds to those rows' summed loss.
    """
    backbone, examples, held_out = split.pictures.backbone, split.examples, split.held_out
    parameters = parameters_of(optimizer)
    best_count, best_parameters, best_guesses = -1, parameters, held_out.targets

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        batches = split.batches(share)
        pairs = ((images(examples, rows, step), examples.targets[rows]) for rows in batches)
        yield from image_text_losses(texts(), pairs, backbone.scale)
        if penalty:
            yield penalty(share)

    @torch.no_grad()
    def keep_best_epoch(step: int) -> None:
        nonlocal best_count, best_parameters, best_guesses
        if (step + 1) % (len(steps) // epochs) or not held_out:
            return
        classes, guesses = texts(), torch.zeros_like(held_out.targets)
        for rows in split.batches(parallel.own_rows(torch.arange(len(held_out)))):
            guesses[rows] = (images(held_out, rows, None) @ classes.T).argmax(1).cpu()
        parallel.add_up([guesses])
        if (count := int((guesses == held_out.targets).sum())) > best_count:
            best_count, best_guesses = count, guesses
            best_parameters = [tensor.clone() for tensor in parameters]

    train(
        optimizer,
        losses,
        steps,
        backbone.hardware,
        schedule=cosine(len(steps), floor=1e-3),
        after_step=keep_best_epoch,
        progress=split.pictures.progress,
    )
    with torch.no_grad():
        for tensor, best in zip(parameters, best_parameters, strict=True):
            tensor.copy_(best)
    return best_guesses


def image_text_losses(
    texts: Tensor, batches: Iterable[tuple[Tensor, Tensor]], scale: float, smoothing: float = 0.0
) -> Iterator[Tensor]:
    """Yield the summed cross-entropy of s·f(x)·g(c), for each batch of embeddings and targets.

    The texts are encoded once a step. Their gradient collects over the batches, and goes back
    through the text tower after the last.
    """
    collected = texts.detach().requires_grad_()
    for images, targets in batches:
        logits = scale * images @ collected.T
        targets = targets.to(logits.device)
        yield F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    if texts.requires_grad:
        texts.backward(collected.grad)


def branched_texts(
    backbone: Backbone,
    branch: Branch,
    weights: Sequence[float],
    prompts: Sequence[str],
    frozen: Tensor,
) -> Tensor:
    """Encode the prompts at each weight of the branch. `frozen` is their features at 0."""
    opened = [backbone.encode_texts(prompts, branch.rows(weight)) for weight in weights[1:]]
    return torch.stack([frozen, *opened])


def interpolated_cosines(
    embeddings: Tensor, texts: Tensor, text_weights: Sequence[float], weights: Tensor
) -> Tensor:
    """Each image's cosine to each text, whose features are interpolated at that image's weight."""
    knots = torch.tensor(text_weights)
    mix = (1 - (weights[:, None] - knots).abs() / knots[1]).clamp(min=0)
    dots = torch.einsum("ig,if,gcf->ic", mix, embeddings, texts)
    overlaps = torch.einsum("gcf,hcf->ghc", texts, texts)
    return dots / torch.einsum("ig,ih,ghc->ic", mix, mix, overlaps).sqrt()
