"""Learning a task of `diki`, as the paper's authors coded it (Tang et al., arXiv 2407.05342)."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.labels import prompt
from diki.learning.branch import Branch
from diki.learning.examples import Examples
from diki.learning.gaussian import Gaussian
from diki.learning.progress import Progress, silent
from diki.learning.settings import Settings
from diki.learning.split import Split
from diki.learning.task import GATE_VALUES, Lesson, PaperTask
from diki.learning.training import cosine, shuffled_steps, train

_GATE_PROBES = 32


def learn_paper(
    examples: Examples, lesson: Lesson, split: Split, settings: Settings, progress: Progress
) -> tuple[PaperTask, Tensor]:
    """The task of the best epoch, and the class that it gave each held-out image."""
    backbone = examples.backbone
    device = backbone.hardware.device
    generator = torch.Generator().manual_seed(settings.seed)
    image_branch = Branch.new(backbone.image, settings, generator)
    text_branch = Branch.new(backbone.text, settings, generator)
    prompts = [prompt(lesson.template, name) for name in lesson.descriptions]
    tokens = backbone.tokenize(prompts)
    size = settings.step_size(len(split.fit))
    steps = shuffled_steps(split.fit, size, settings.epochs, generator)

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        # The texts are encoded once a step; their gradient collects over its batches of images.
        encoded = backbone.encode_tokens(tokens, text_branch.rows())
        texts = encoded.detach().requires_grad_()
        for batch in examples.batches(share):
            images = examples.through(image_branch, batch, settings.augment_seed(step))
            truths = examples.targets[batch].to(device)
            yield F.cross_entropy(backbone.scale * images @ texts.T, truths, reduction="sum")
        encoded.backward(texts.grad)

    best: tuple[int, Branch, Branch, Tensor] | None = None

    def keep_best_epoch(step: int) -> None:
        nonlocal best
        if (step + 1) % (len(steps) // settings.epochs):
            return
        images = examples.adapted(image_branch, split.held_out, silent)[split.held_out]
        guesses = (images @ backbone.encode_texts(prompts, text_branch.rows()).T).argmax(1)
        right = int((guesses == examples.targets[split.held_out]).sum())
        if best is None or right >= best[0]:
            best = (right, image_branch.snapshot(), text_branch.snapshot(), guesses)

    train(
        torch.optim.SGD(
            [*image_branch.parameters, *text_branch.parameters], settings.learning_rate
        ),
        losses,
        steps,
        backbone.hardware,
        schedule=cosine(len(steps), floor=1e-3),
        after_step=keep_best_epoch,
        progress=progress,
    )
    assert best is not None
    _, branch, kept_text_branch, guesses = best
    gate = Gaussian.fit(examples.features.embedding[split.all])
    gated = gated_texts(backbone, kept_text_branch, prompts, lesson.texts)
    return PaperTask(lesson, gate, branch, kept_text_branch, gated), guesses


def gated_texts(
    backbone: Backbone, branch: Branch, prompts: Sequence[str], frozen: Tensor
) -> Tensor:
    """The prompts' features at each gate value. `frozen` is their features at 0."""
    opened = [backbone.encode_texts(prompts, branch.rows(gate)) for gate in GATE_VALUES[1:]]
    return torch.stack([frozen, *opened])


def gate_on_new_images(examples: Examples, split: Split) -> float:
    """The mean weight that the task's gate would give its own unseen images.

    Only a few are left out, since the weight depends steeply on how many the Gaussian has seen.
    """
    pool = split.held_out if len(split.held_out) else split.all[::2]
    probes = pool[:: len(pool) // _GATE_PROBES + 1]
    rest = split.all[~torch.isin(split.all, probes)]
    if len(rest) < 2:
        return 0.0
    gate = Gaussian.fit(examples.features.embedding[rest])
    return float(gate.weight(gate.log_density(examples.features.embedding[probes])).mean())
