"""Learn one task from a labelled set, in memory."""

from dataclasses import replace

import torch

from diki.data.decoded_set import decode_set, report_empty
from diki.data.labelled import LabelledSet
from diki.encode.encoder import Encoder
from diki.fit.derive import derive
from diki.fit.outcome import Accuracy, Outcome
from diki.fit.paper import learn_paper
from diki.fit.settings import Settings
from diki.fit.split import Split
from diki.fit.training_set import TrainingSet
from diki.fit.tuning import tune
from diki.progress import Progress, silent
from diki.task.classes import Classes
from diki.task.examples import Examples


def learn_task(
    encoder: Encoder,
    train: LabelledSet,
    val: LabelledSet | None,
    settings: Settings,
    *,
    skip_unreadable: bool = False,
    progress: Progress = silent,
) -> Outcome:
    backbone = encoder.backbone
    _ = backbone.scale  # refuses a model without text before any image is read
    decoded = decode_set(
        train, val, backbone.preprocessing, skip_unreadable=skip_unreadable, progress=progress
    )
    labelled = decoded.data
    classes = Classes(
        names=labelled.classes,
        descriptions=tuple(map(labelled.description, labelled.classes)),
        template=settings.template,
        texts=backbone.encode_texts(labelled.prompts(settings.template)),
    )
    learn = learn_paper if settings.method == "diki" else _learn_from_examples
    outcome = learn(TrainingSet(encoder, decoded, progress), classes, settings, progress)
    notes = (*decoded.warnings, *report_empty(decoded.empty_classes), *outcome.notes)
    return replace(outcome, notes=notes)


def _learn_from_examples(
    data: TrainingSet, classes: Classes, settings: Settings, progress: Progress
) -> Outcome:
    """`ridge`, or `diki-plus`, which trains a branch first."""
    features, tuning = data.features, None
    if settings.method == "diki-plus":
        split = Split.of(data, settings.seed)
        if len(split.held_out):  # or no one could tell whether the branch had done harm
            tuning = tune(data, classes, split.fit, settings, progress)
            features = features.with_adapted(data.adapted(tuning.branch))
    rows, val = data.decoded.train, data.decoded.val
    examples = Examples(
        features=features.to(torch.float16)[rows],
        targets=data.targets[rows],
        digests=data.decoded.digests[rows],
        groups=torch.arange(len(rows)),
        names=tuple(data.decoded.names[row] for row in rows.tolist()),
        classes=classes,
        method=settings.method,
        seed=settings.seed,
        tuning=tuning,
        unkept=torch.empty(0, dtype=torch.long),
    )
    outcome = derive(examples, data.backbone)
    if not len(val):
        return outcome
    guesses = outcome.task.probabilities(features[val], torch.ones(len(val))).argmax(1)
    accuracy = Accuracy.of(guesses, data.targets[val], features.embedding[val], classes)
    return replace(outcome, accuracy=accuracy)
