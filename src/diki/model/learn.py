"""Learning one task from a labelled set, in memory: read, encode, group, fit, train."""

from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.images import Preprocessing
from diki.data.labelled import LabelledSet
from diki.data.labels import report_joined_tags, report_prompts
from diki.data.origins import stated_group
from diki.errors import DikiError, UsageError
from diki.model.examples import Classes, Examples, check_count
from diki.model.folds import tune
from diki.model.frames import inspecting
from diki.model.groups import Grouping, find_groups
from diki.model.paper import learn_paper
from diki.model.pictures import Pictures, decode_sets, report_empty
from diki.model.sketches import originals_of, turned_sketches
from diki.model.task import Fitted, Task, fit_task
from diki.model.training import Effort, Settings, Split
from diki.model.trust import Accuracy
from diki.model.tuned import with_branch
from diki.results import Training

NEARLY_ALWAYS = 0.97  # a frozen head that is right so often leaves training nothing to gain


def learn_task(
    pictures: Pictures,
    train: LabelledSet,
    val: LabelledSet | None,
    settings: Settings,
    *,
    preprocessing: Preprocessing | None = None,
    skip_unreadable: bool = False,
) -> Fitted:
    """Learn a task by the method of `settings`. Without `preprocessing`, it sees whole pictures."""
    backbone = pictures.backbone
    _check_method(backbone, train, settings)
    examples, held_out, notes = read_examples(
        pictures, train, val, settings, preprocessing or backbone.whole_picture, skip_unreadable
    )
    effort = settings.effort
    if (good := _good_class(examples.classes, settings)) is not None:
        examples = inspecting(examples, good, pictures, effort.size)
        effort = replace(effort, size=None)
    examples, grouping = find_groups(examples, examples.head_shares(backbone.depth))
    if settings.method == "diki":
        fitted = learn_paper(Split.of(pictures, examples, held_out), settings)
        return replace(fitted, notes=(*notes, *grouping.warnings))

    pictures.drop_features()
    if settings.method == "diki-plus":
        fitted = fit_and_train(pictures, examples, grouping, effort)
        if held_out and (tuning := fitted.examples.tuning):
            held_out = with_branch(held_out, tuning, pictures)
    else:
        fitted = fit_task(examples, backbone, grouping)
    if held_out and not examples.classes.only_one:
        fitted = replace(fitted, accuracy=_accuracy_on(held_out, fitted, pictures))
    return replace(fitted, notes=(*notes, *fitted.notes))


def fit_and_train(
    pictures: Pictures, examples: Examples, grouping: Grouping, effort: Effort
) -> Fitted:
    """Fit the frozen head, train a branch if that can pay, and keep it if it did.

    The left-out answers decide both. A user who names the epochs or the size has it trained anyway.
    """
    frozen = fit_task(examples, pictures.backbone, grouping)
    if (before := frozen.accuracy) is None:
        outcome = "not needed" if examples.classes.only_one else "too few images"
        return replace(frozen, training=Training(outcome))
    if room_to_gain(before) <= 1 - NEARLY_ALWAYS and not (effort.epochs or effort.size):
        return replace(frozen, training=Training("not needed", before.learned))

    tuning = tune(pictures, frozen.examples.take(slice(grouping.distinct)), effort)
    tuned = fit_task(with_branch(examples, tuning, pictures), pictures.backbone, grouping)
    assert tuned.accuracy
    kept, outcome = (tuned, "helped") if helps(tuned.accuracy, before) else (frozen, "no gain")
    found = Training(outcome, before.learned, tuned.accuracy.learned, tuning.changes)
    return replace(kept, training=found)


def room_to_gain(accuracy: Accuracy) -> float:
    """Give the share of wrong answers, over the images or over the classes, whichever is larger."""
    balanced = fmean(each.recall for each in accuracy.recalls) if accuracy.recalls else 1.0
    return 1 - min(accuracy.learned, balanced)


def helps(trained: Accuracy, frozen: Accuracy) -> bool:
    return trained.learned > frozen.learned


def _good_class(classes: Classes, settings: Settings) -> str | None:
    if isinstance(settings.good, str):
        return settings.good
    return classes.names[0] if settings.good is None and classes.only_one else None


def _accuracy_on(held_out: Examples, fitted: Fitted, pictures: Pictures) -> Accuracy:
    def accuracy(task: Task) -> Accuracy:
        rows, found = probabilities_for(task, held_out, pictures)
        return Accuracy.of(found, held_out.take(rows))

    whole = frozen = accuracy(fitted.task)
    if fitted.frozen_head:
        frozen = accuracy(replace(fitted.task, head=fitted.frozen_head, inspection=None))
    return whole._replace(frozen=frozen.learned)


def probabilities_for(task: Task, examples: Examples, pictures: Pictures) -> tuple[Tensor, Tensor]:
    """Ask a task about encoded examples. Give the rows that it could answer, and its answers."""
    features = examples.features.to(torch.float32)
    margins = task.match(features).margin
    if not task.inspection:
        return torch.arange(len(examples)), task.answer(features, margins)[0]
    rows, found = [], [torch.empty(0, len(task.classes))]
    for row, patches in pictures.patches(examples, task.inspection.patches.reader):
        rows.append(row)
        found.append(task.inspect(features[[row]], margins[[row]], patches).probabilities)
    return torch.tensor(rows, dtype=torch.long), torch.cat(found)


def read_examples(
    pictures: Pictures,
    train: LabelledSet,
    val: LabelledSet | None,
    settings: Settings,
    preprocessing: Preprocessing,
    skip_unreadable: bool = False,
) -> tuple[Examples, Examples, list[str]]:
    """Make encoded examples of the training and the validation images, and list the warnings."""
    examples, held_out, notes = decode_sets(pictures, train, val, preprocessing, skip_unreadable)
    classes, backbone = examples.classes, pictures.backbone
    _check_classes(classes, train.source, settings)
    descriptions = tuple(map(train.description, classes.names))
    classes = replace(classes, descriptions=descriptions, template=settings.template)
    classes = replace(classes, texts=backbone.class_texts(classes.prompts))
    if val is not None:
        offered, held_out = len(held_out), _unseen(held_out, examples, pictures)
        if repeated := offered - len(held_out):
            notes.append(
                f"{repeated} validation images are also training images, copies of one or in a "
                "group with one, and are not counted."
            )
        if not held_out:
            notes.append(
                f"No image of {val.source} can be used to validate, so training images are held "
                "out."
            )
    notes += report_empty([*train.classes, *(val.classes if val else ())], classes)
    notes += _report_tags(examples) if classes.multi_label else report_joined_tags(classes.names)
    notes += report_prompts(classes.described, classes.template, are_read=backbone.has_text)

    def encoded(part: Examples) -> Examples:
        dtype = torch.float32 if settings.method == "diki" else torch.float16
        features = pictures.frozen(part.digests, dtype=dtype) if part else part.features
        method, seed = settings.method, settings.seed
        return replace(part, features=features, classes=classes, method=method, seed=seed)

    return encoded(examples), encoded(held_out), notes


def _unseen(val: Examples, train: Examples, pictures: Pictures) -> Examples:
    """Keep the validation images that are no training image, no copy, and in no group with one.

    A near copy under another label is a new image, such as a frame with a small flaw in it.
    """
    groups = _stated_groups(val)
    val = replace(val, groups=groups.unique(return_inverse=True)[1])
    seen = torch.cat([train.digests, _stated_groups(train)])
    if not (val := val.take(~torch.isin(val.digests, seen) & ~torch.isin(groups, seen))):
        return val
    turned = pictures.each(
        val.digests.tolist(), lambda pixels, _: turned_sketches(pixels), "Comparing"
    )
    rows = originals_of(turned, val.sizes.amin(1), train.sketches, train.sizes.amin(1)).tolist()
    pairs = zip(rows, val.labels, strict=True)
    return val.take(torch.tensor([row < 0 or train.labels[row] != its for row, its in pairs]))


def _stated_groups(examples: Examples) -> Tensor:
    given, digests = examples.given_groups.tolist(), examples.digests.tolist()
    groups = map(stated_group, given, examples.origins, examples.labels, digests)
    return torch.tensor([*groups], dtype=torch.long)


def _check_method(backbone: Backbone, train: LabelledSet, settings: Settings) -> None:
    if settings.method != "diki":
        check_count(len(train))
    elif not backbone.has_text:
        raise UsageError(
            f"The method diki needs text, and {backbone.checkpoint.name} reads none. Use "
            "diki-plus or ridge."
        )
    elif train.multi_label:
        raise UsageError("The method diki gives an image one label. Use diki-plus or ridge.")


def _check_classes(classes: Classes, source: str, settings: Settings) -> None:
    if not classes:
        raise DikiError(f"No image of {source} has a tag. Fill in its labels.")
    if len(classes) == 1 and settings.method == "diki":
        raise DikiError(
            f"There is only one class with images, {classes.names[0]!r}, in {source}. The "
            "method diki needs at least two classes. Use --method ridge."
        )
    if (
        settings.effort.size
        and settings.method != "diki-plus"
        and not _good_class(classes, settings)
    ):
        raise UsageError(
            f"The method {settings.method} takes --size only with a good class. Use diki-plus."
        )


def _report_tags(examples: Examples) -> list[str]:
    """Warn of tags that look as if their table was misread."""
    names, counts = examples.classes.names, examples.targets.sum(1)
    if len(names) > 1 and counts.min() == len(names):
        return ["Every image has every tag. List only the names of the tags that each one has."]
    if counts.max() > 1 or not any(" " in name for name in names):
        return []
    return ["No cell holds more than one tag. Join tags with semicolons; spaces do not part them."]
