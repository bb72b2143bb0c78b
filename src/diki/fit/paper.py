"""Learning a task of `diki`, the method of Tang et al. (arXiv 2407.05342).

Given a rate and a step size, training is the authors' exactly. Their defaults suit tens of
thousands of images on CLIP, so ours follow the set's size and cut a step that is too long.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.data.sketches import Sketched
from diki.encode.features import EMBEDDING
from diki.encode.passes import adapted_pass
from diki.fit.gate import draw_anchors
from diki.fit.gaussian_gate import fit_gaussian_gate
from diki.fit.groups import contradictions, count_by_class
from diki.fit.head import MOST_LEFT_OUT
from diki.fit.novelty import fit_novelty
from diki.fit.outcome import Accuracy, Outcome
from diki.fit.settings import Settings
from diki.fit.split import Split
from diki.fit.training import clipped, shuffled_steps
from diki.fit.training_set import TrainingSet
from diki.fit.two_towers import train_two_towers
from diki.paper.task import TEXT_WEIGHTS, PaperTask, branched_texts
from diki.progress import Progress
from diki.task.base import TRUST
from diki.task.classes import Classes
from diki.task.novelty import Novelty
from diki.task.shapes import Shapes


def learn_paper(
    data: TrainingSet, classes: Classes, settings: Settings, progress: Progress
) -> Outcome:
    """The task of the epoch that does best on the held-out images."""
    backbone, embeddings = data.backbone, data.features.embedding
    split = Split.of(data, settings.seed)
    generator = torch.Generator().manual_seed(settings.seed)
    image_branch = settings.new_branch(backbone.image, generator)
    text_branch = settings.new_branch(backbone.text, generator)
    tokens = backbone.tokenize(classes.prompts)
    steps = shuffled_steps(
        split.fit, settings.step_size(len(split.fit)), settings.epochs, generator
    )

    def images(rows: Tensor, step: int | None) -> Tensor:
        pixels = data.decoded.pixels[rows]
        pixels = pixels if step is None else settings.augmented(pixels, rows, step)
        return adapted_pass(backbone.image, pixels, image_branch.rows())

    parameters = [*image_branch.parameters, *text_branch.parameters]
    rate = settings.learning_rate
    guesses = train_two_towers(
        data,
        clipped(torch.optim.SGD(parameters, rate), settings.longest_step / rate),
        steps,
        epochs=settings.epochs,
        held_out=split.held_out,
        images=images,
        texts=lambda: backbone.encode_tokens(tokens, text_branch.rows()),
        progress=progress,
    )
    kept = text_branch.snapshot()
    task = PaperTask(
        method=settings.method,
        classes=classes,
        images=len(split.all),
        digests=data.decoded.digests[split.all].unique(),
        preprocessing=data.decoded.preprocessing,
        branch=image_branch.snapshot(),
        novelty=_novelty(data, split),
        track_record=None,  # its only held-out images chose its epoch
        shapes=Shapes.of(data.decoded.sizes[split.all]),
        trust=TRUST,
        gate=fit_gaussian_gate(embeddings[split.all], split.grouping.groups),
        text_branch=kept,
        text_weights=TEXT_WEIGHTS,
        texts=branched_texts(backbone, kept, TEXT_WEIGHTS, classes.prompts, classes.texts),
        inverse_temperature=backbone.scale,
        sketched=Sketched(
            data.decoded.sketches[split.all],
            data.decoded.sizes[split.all].amin(1),
            data.targets[split.all],
        ),
    )
    held, accuracy, targets = split.held_out, None, data.targets[split.all]
    origins = [data.decoded.origins[row] for row in split.all.tolist()]
    notes = contradictions(data.decoded.digests[split.all], targets, origins, split.grouping.twins)
    if len(held):
        found = F.one_hot(guesses, len(classes)).float()
        accuracy = Accuracy.of(
            found, data.targets[held], embeddings[held], classes, split.held_out_weights(data)
        )
    pictures = count_by_class(targets, split.grouping.pictures).tolist()
    return Outcome(task, None, accuracy, pictures, tuple(notes))


def _novelty(data: TrainingSet, split: Split) -> Novelty:
    features, shares = data.features[split.all], {EMBEDDING: 1.0}
    anchors = draw_anchors(features, shares, data.targets[split.all], split.grouping)
    rows = torch.arange(0, len(features), len(features) // MOST_LEFT_OUT + 1)
    return fit_novelty(features, shares, split.grouping.groups, anchors, rows)
