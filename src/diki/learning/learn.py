"""Learn one task from a labelled set, in memory."""

from dataclasses import dataclass

from diki.backbone.model import Backbone
from diki.data.labelled import LabelledSet
from diki.errors import listed
from diki.learning.duplicates import groups_per_class
from diki.learning.encoding import Features
from diki.learning.examples import Examples
from diki.learning.gaussian import OPEN
from diki.learning.intake import take_in
from diki.learning.paper import gate_on_new_images, learn_paper
from diki.learning.plus import learn_plus
from diki.learning.progress import Progress, silent
from diki.learning.settings import Settings
from diki.learning.split import LEAST_TO_HOLD_OUT, Split
from diki.learning.task import Lesson, Task

_DIGESTS = 65_536
_ENOUGH_TO_TELL = 10


@dataclass(frozen=True)
class Outcome:
    task: Task
    held_out: int
    accuracy: float | None  # on the held-out images, if there are any
    zero_shot_accuracy: float | None
    warnings: tuple[str, ...]


def learn_task(
    backbone: Backbone,
    train: LabelledSet,
    val: LabelledSet | None,
    settings: Settings,
    *,
    frozen: Features | None = None,
    skip_unreadable: bool = False,
    progress: Progress = silent,
) -> Outcome:
    """`frozen` is the features of `train` and then `val`, if the caller already has them."""
    scale = backbone.scale  # refuses a model without text before any image is read
    intake = take_in(
        train, val, backbone.preprocessing, skip_unreadable=skip_unreadable, progress=progress
    )
    data = intake.data
    lesson = Lesson(
        classes=data.classes,
        descriptions=tuple(map(data.description, data.classes)),
        template=settings.template,
        texts=backbone.encode_texts(data.prompts(settings.template)),
        images=len(intake.train),
        digests=intake.digests[intake.train].unique()[:_DIGESTS],
    )
    examples = Examples(backbone, intake, progress, frozen)
    split = Split.of(examples, settings.seed)
    learn = learn_paper if settings.method == "diki" else learn_plus
    task, guesses = learn(examples, lesson, split, settings, progress)

    accuracy = zero_shot = None
    warnings = [*intake.warnings, *_warnings_of_size(examples, split, settings.method)]
    if len(split.held_out):
        truths = examples.targets[split.held_out]
        logits = scale * examples.features.embedding[split.held_out] @ lesson.texts.T
        accuracy, zero_shot = (
            int((guessed == truths).sum()) / len(truths) for guessed in (guesses, logits.argmax(1))
        )
        if accuracy <= zero_shot:
            warnings.append(_no_gain(accuracy, zero_shot, len(truths)))
    if settings.method == "diki" and (weight := gate_on_new_images(examples, split)) < OPEN:
        warnings.append(
            f"The gate is shut on held-out images (mean weight {weight:.2f}), so unless the task "
            "is named its answers stay near zero-shot. The method diki needs more images than "
            f"the backbone has features ({lesson.texts.shape[1]}); use diki-plus."
        )
    return Outcome(task, len(split.held_out), accuracy, zero_shot, tuple(warnings))


def _no_gain(accuracy: float, zero_shot: float, images: int) -> str:
    found = (
        f"Learning did not help on the {images} held-out images: {accuracy:.1%}, against "
        f"{zero_shot:.1%} zero-shot."
    )
    if images < _ENOUGH_TO_TELL:
        return f"{found} So few prove little; evaluate the task on more."
    return found if zero_shot >= 0.9 else f"{found} Check the labels, or add images."


def _warnings_of_size(examples: Examples, split: Split, method: str) -> list[str]:
    distinct = groups_per_class(examples.targets[split.all], split.groups[split.all]).tolist()
    classes = examples.intake.data.classes
    few = [name for name, n in zip(classes, distinct, strict=True) if n < LEAST_TO_HOLD_OUT]
    if not len(split.held_out):
        unbranched = " No branch was trained." if method == "diki-plus" else ""
        return [
            "There are too few images to hold any out, so accuracy was not measured and the gate "
            f"is rough.{unbranched} Give a class at least {LEAST_TO_HOLD_OUT} distinct images, "
            "or pass --val."
        ]
    if few:
        return [
            f"These classes have fewer than {LEAST_TO_HOLD_OUT} distinct images, and will be "
            f"the least reliable: {listed(few)}."
        ]
    return []
