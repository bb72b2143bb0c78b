"""Learning a task of `diki`, as the paper's authors coded it (Tang et al., arXiv 2407.05342)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.labels import prompt
from diki.learning.branch import Branch
from diki.learning.examples import Examples
from diki.learning.gaussian import Gaussian
from diki.learning.progress import Progress
from diki.learning.settings import Settings
from diki.learning.split import Split
from diki.learning.task import GATE_VALUES, Lesson, PaperTask
from diki.learning.training import shuffled_steps
from diki.learning.two_towers import train_two_towers

_GATE_PROBES = 32


def learn_paper(
    examples: Examples, lesson: Lesson, split: Split, settings: Settings, progress: Progress
) -> tuple[PaperTask, Tensor]:
    """The task of the best epoch, and the class that it gave each held-out image."""
    backbone = examples.backbone
    generator = torch.Generator().manual_seed(settings.seed)
    image_branch = Branch.new(backbone.image, settings, generator)
    text_branch = Branch.new(backbone.text, settings, generator)
    prompts = [prompt(lesson.template, name) for name in lesson.descriptions]
    tokens = backbone.tokenize(prompts)
    size = settings.step_size(len(split.fit))
    steps = shuffled_steps(split.fit, size, settings.epochs, generator)

    def images(rows: Tensor, step: int | None) -> Tensor:
        return examples.through(image_branch, rows, settings.augment_seed(step))

    parameters = [*image_branch.parameters, *text_branch.parameters]
    guesses = train_two_towers(
        examples,
        torch.optim.SGD(parameters, settings.learning_rate),
        steps,
        epochs=settings.epochs,
        held_out=split.held_out,
        images=images,
        texts=lambda: backbone.encode_tokens(tokens, text_branch.rows()),
        progress=progress,
    )
    branch, kept_text_branch = image_branch.snapshot(), text_branch.snapshot()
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
