"""Learn one task from a labelled set, in memory."""

from dataclasses import replace

import torch

from diki.data.decoded_set import decode_set, report_empty
from diki.data.descriptions import report_prompts
from diki.data.labelled import LabelledSet
from diki.data.preprocessing import Preprocessing
from diki.data.tags import doubts_of_classes
from diki.encode.encoder import Encoder
from diki.errors import DikiError, UsageError
from diki.fit.derive import derive
from diki.fit.outcome import Accuracy, Outcome
from diki.fit.paper import learn_paper
from diki.fit.settings import Settings
from diki.fit.split import Split
from diki.fit.training_set import TrainingSet
from diki.fit.tuning import tune
from diki.progress import Progress, silent
from diki.task.classes import Classes
from diki.task.examples import Examples, check_count


def learn_task(
    encoder: Encoder,
    train: LabelledSet,
    val: LabelledSet | None,
    settings: Settings,
    *,
    preprocessing: Preprocessing | None = None,
    skip_unreadable: bool = False,
    progress: Progress = silent,
) -> Outcome:
    """Without `preprocessing`, the task sees the whole picture."""
    backbone = encoder.backbone
    if settings.method == "diki" and not backbone.has_text:
        raise UsageError(
            f"The method diki needs text, and {backbone.checkpoint.name} reads none. Use "
            "diki-plus or ridge."
        )
    if train.multi_label and settings.method == "diki":
        raise UsageError("The method diki gives an image one label. Use --method ridge.")
    is_paper = settings.method == "diki"
    if not is_paper:
        check_count(len(train))
    decoded = decode_set(
        train,
        val,
        preprocessing or backbone.whole_picture,
        skip_unreadable=skip_unreadable,
        progress=progress,
    )
    labelled = decoded.data
    _check_classes(labelled, settings)
    classes = Classes(
        names=labelled.classes,
        descriptions=tuple(map(labelled.description, labelled.classes)),
        template=settings.template,
        texts=backbone.class_texts(labelled.prompts(settings.template)),
        multi_label=labelled.multi_label,
    )
    learn = learn_paper if is_paper else _learn_from_examples
    data = TrainingSet(encoder, decoded, progress, torch.float32 if is_paper else torch.float16)
    outcome = learn(data, classes, settings, progress)
    notes = (*decoded.warnings, *report_empty(decoded.empty_classes), *_doubts(labelled))
    prompts = report_prompts(classes.described, classes.template, are_read=backbone.has_text)
    return replace(outcome, notes=(*notes, *prompts, *outcome.notes))


def _check_classes(data: LabelledSet, settings: Settings) -> None:
    if not data.classes:
        raise DikiError(f"No image of {data.source} has a tag. Fill in its labels.")
    if len(data.classes) == 1 and settings.method == "diki":
        raise DikiError(
            f"There is only one class with images, {data.classes[0]!r}, in {data.source}. The "
            "method diki needs at least two classes. Use --method ridge."
        )


def _doubts(data: LabelledSet) -> list[str]:
    if not data.multi_label:
        return doubts_of_classes(data.classes)
    if len(data.classes) > 1 and min(map(len, data.labels)) == len(data.classes):
        return ["Every image has every tag. List only the names of the tags that each one has."]
    if max(map(len, data.labels)) > 1 or not any(" " in name for name in data.classes):
        return []
    return ["No cell holds more than one tag. Join tags with semicolons; spaces do not part them."]


def _learn_from_examples(
    data: TrainingSet, classes: Classes, settings: Settings, progress: Progress
) -> Outcome:
    """`ridge`, or `diki-plus`, which trains a branch first."""
    tuning = None
    method = "ridge" if classes.multi_label else settings.method
    if method == "diki-plus" and len(classes) > 1:
        split = Split.of(data, settings.seed)
        if len(split.held_out):  # or no one could tell whether the branch had done harm
            tuning = tune(data, classes, split.fit, settings, progress)
            data.features = data.features.with_adapted(data.adapted(tuning.branch))
    rows, val = data.decoded.train, data.decoded.val
    examples = Examples(
        features=data.training_features,
        targets=data.targets[rows],
        unsaid=torch.zeros(len(rows), len(classes) * classes.multi_label, dtype=torch.bool),
        digests=data.decoded.digests[rows],
        sketches=data.decoded.sketches[rows],
        groups=torch.arange(len(rows)),
        given_groups=data.decoded.groups[rows],
        sizes=data.decoded.sizes[rows],
        origins=tuple(data.decoded.origins[row] for row in rows.tolist()),
        classes=classes,
        preprocessing=data.decoded.preprocessing,
        method=method,
        seed=settings.seed,
        tuning=tuning,
        unkept=torch.empty(0, dtype=torch.long),
    )
    outcome = derive(examples, data.backbone)
    if not len(val) or classes.only_one:
        return outcome
    features = data.features[val].to(torch.float32)
    found = outcome.task.probabilities(features, torch.ones(len(val)))
    judged = (data.targets[val], features.embedding, classes, data.decoded.weights(val))
    return replace(outcome, accuracy=Accuracy.of(found, *judged))
