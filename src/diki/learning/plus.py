"""Learning a task of `diki-plus` or `ridge`."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.learning.branch import Branch
from diki.learning.examples import Examples
from diki.learning.gate import fit_gate
from diki.learning.head import Head, fit_head, fit_sharpness
from diki.learning.progress import Progress
from diki.learning.settings import Settings
from diki.learning.split import Split
from diki.learning.task import Lesson, PlusTask
from diki.learning.training import cosine, shuffled_steps, train

_OFFSET_RATE = 3e-4
_CALIBRATION_IMAGES = 1000


def learn_plus(
    examples: Examples, lesson: Lesson, split: Split, settings: Settings, progress: Progress
) -> tuple[PlusTask, Tensor]:
    """The task, and the class that it gave each held-out image before the final refit."""
    generator = torch.Generator().manual_seed(settings.seed)
    features, targets = examples.features, examples.targets
    texts = examples.backbone.scale * lesson.texts
    branch = adapted = tuned_texts = None
    # With nothing held out, no one could tell whether a branch had done harm.
    if settings.method == "diki-plus" and len(split.held_out):
        branch, tuned_texts = _train_branch(examples, lesson, split.fit, settings, progress)
        adapted = examples.adapted(branch, torch.cat([split.all, examples.intake.val]), progress)

    def head_on(rows: Tensor) -> Head:
        tuned = None if adapted is None or tuned_texts is None else (adapted[rows], tuned_texts)
        return fit_head(features[rows], targets[rows], texts, tuned)

    rows = split.all
    gate = fit_gate(features[rows], targets[rows], split.groups[rows], lesson.texts, generator)
    trial = PlusTask(settings.method, lesson, gate, head_on(split.fit), branch)
    held = (features[split.held_out], None if adapted is None else adapted[split.held_out])
    guesses = trial.probabilities(*held).argmax(1)

    scores, truths = [trial.head.scores(*held)], [targets[split.held_out]]
    for fitted, left_out in split.other_folds():
        if sum(map(len, truths)) < _CALIBRATION_IMAGES:
            # The branch has seen these folds, so only the frozen member may be judged on them.
            head = fit_head(features[fitted], targets[fitted], texts)
            scores.append(head.scores(features[left_out], None))
            truths.append(targets[left_out])
    head = trial.head if len(split.fit) == len(rows) else head_on(rows)
    sharpness = fit_sharpness(torch.cat(scores), torch.cat(truths))
    return replace(trial, head=replace(head, sharpness=sharpness)), guesses


def _train_branch(
    examples: Examples, lesson: Lesson, rows: Tensor, settings: Settings, progress: Progress
) -> tuple[Branch, Tensor]:
    """Cross-entropy against the frozen text features, each with a trained offset.

    The offsets do the text branch's job at no cost per class, and they part classes whose names
    mean nothing or tokenize alike.
    """
    backbone = examples.backbone
    device = backbone.hardware.device
    generator = torch.Generator().manual_seed(settings.seed)
    branch = Branch.new(backbone.image, settings, generator)
    names = lesson.texts.to(device)
    offsets = torch.zeros_like(names, requires_grad=True)
    steps = shuffled_steps(rows, settings.step_size(len(rows)), settings.epochs, generator)

    def texts() -> Tensor:
        return backbone.scale * F.normalize(names + offsets)

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        for batch in examples.batches(share):
            logits = examples.through(branch, batch, settings.augment_seed(step)) @ texts().T
            yield F.cross_entropy(logits, examples.targets[batch].to(device), reduction="sum")

    optimizer = torch.optim.Adam(branch.parameters, settings.learning_rate)
    optimizer.add_param_group({"params": [offsets], "lr": _OFFSET_RATE})
    schedule = cosine(len(steps))
    train(optimizer, losses, steps, backbone.hardware, schedule=schedule, progress=progress)
    return branch.snapshot(), texts().detach().cpu()
