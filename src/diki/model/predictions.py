"""Answers for any number of images, in order and in constant memory, as a user gets them."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from diki.backbone.encoder import Batch, Encoder, encoded_views, in_batches
from diki.data.images import Decoded, ImageSource, decode_all
from diki.errors import UnreadableImageError, UsageError
from diki.model.answers import Answer, answer
from diki.model.question import Question
from diki.model.task import Task
from diki.reporting import Warnings
from diki.results import LabelScore, Prediction

logger = logging.getLogger("diki")
Answers = Iterator[tuple[Decoded, Answer | None]]  # None for an image that cannot be read


class Acceptance:
    """Says which answers need no person, if a given share of them must be right.

    A task's threshold is worked out, or warned of, when it first answers.
    """

    def __init__(self, question: Question, min_accuracy: float):
        if not 0 < min_accuracy < 1:
            raise UsageError(
                f"The minimum accuracy must lie between 0 and 1, like 0.95, not {min_accuracy}."
            )
        self._tasks = question.tasks
        self._wanted = min_accuracy
        self._found: dict[str | None, tuple[float, str | None]] = {}

    def __call__(self, found: Answer) -> tuple[bool, str | None]:
        """Say whether the answer is accepted, with a warning if no answer of its task can be."""
        if found.task not in self._found:
            self._found[found.task] = self._threshold(found.task)
        threshold, warning = self._found[found.task]
        is_backed = found.confidence > 0 and not found.warnings
        return is_backed and found.confidence >= threshold, warning

    def _threshold(self, name: str | None) -> tuple[float, str | None]:
        if name is None:
            warning = (
                "No answer of the frozen model is accepted: only a task has examples to go by."
            )
        else:
            task = self._tasks[name]
            if task.record and (least := task.record.threshold(self._wanted)) is not None:
                return least, None
            warning = (
                f"The task {name!r} cannot promise an accuracy of {100 * self._wanted:g}%, so none "
                f"of its answers is accepted. {self._remedy(task)}"
            )
        logger.warning("%s", warning)
        return math.inf, warning

    def _remedy(self, task: Task) -> str:
        if task.record is None:
            return "The method diki keeps no examples to go by. Learn it with ridge or diki-plus."
        more, hopeful = task.record.shortfall(self._wanted)
        if hopeful:
            return f"It would take about {more:,} more distinct examples."
        return (
            f"It would take at least {more:,} more distinct examples, and its most confident "
            "answers must be right more often than now. `diki audit` looks for wrong labels."
        )


def answer_stream(
    encoder: Encoder,
    question: Question,
    sources: Iterable[ImageSource],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    images = decode_all(sources, *question.views, ahead=encoder.backbone.hardware.batch_size)
    return answer_decoded(encoder, question, images, warn)


def answer_decoded(
    encoder: Encoder,
    question: Question,
    images: Iterable[Decoded],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    """Yield each image as whoever answered saw it. `warn` gets the first warning of each kind."""
    encoder = encoder.with_parts(part for task in question.tasks.values() for part in task.parts)
    warn, said = warn or Warnings().add, set()

    def work(batch: Batch) -> list[Answer]:
        return answer(question, encoded_views(encoder, [*batch.values()]))

    for image, found in in_batches(work, enumerate(images), encoder.backbone.hardware):
        image = image.under(found.view) if found else image
        warnings = {} if found is None else _warnings(question, image, found)
        for kind in [kind for kind in warnings if kind not in said]:
            said.add(kind)
            warn(warnings[kind])
        yield image, found and replace(found, warnings=tuple(warnings.values()))


def probabilities_of(
    encoder: Encoder, question: Question, sources: Iterable[ImageSource]
) -> np.ndarray:
    """Give a row for each image, and a column for each of the question's labels."""
    answers = answer_stream(encoder, question, sources)
    rows = ((image, found.probabilities if found else None) for image, found in answers)
    return array_of(rows, len(question.labels))


def array_of(rows: Iterable[tuple[Decoded, Tensor | None]], width: int) -> np.ndarray:
    """An array has no place for an error, so an unreadable image raises one."""
    found = []
    for row, (image, values) in enumerate(rows):
        if values is None:
            raise UnreadableImageError(f"Cannot read {image.problem(row, 'those given')}.")
        found.append(values.numpy())
    return np.array(found, dtype=np.float32).reshape(-1, width)


def prediction_of(
    question: Question,
    image: Decoded,
    found: Answer | None,
    top: int | None,
    acceptance: Acceptance | None = None,
) -> Prediction:
    if found is None:
        return Prediction(image.path, error=image.error)
    scores, positions = found.probabilities.sort(descending=True, stable=True)

    def spelled(position: int) -> str:
        return question.spelling(position, found.task, found.route.task, found.route.rival)

    ranked = tuple(
        LabelScore(spelled(position), score)
        for position, score in zip(positions[:top].tolist(), scores[:top].tolist(), strict=True)
        if score > 0 or question.gives_labels or question.named  # or they were never in the running
    )
    labels = None
    if found.task and (classes := question.tasks[found.task].classes).multi_label:
        labels = tuple(map(spelled, positions[classes.chosen(scores)].tolist()))
    accepted, warning = acceptance(found) if acceptance else (None, None)
    return Prediction(
        image=image.path,
        task=found.task,
        label=None if found.rejected else ranked[0].label,
        score=ranked[0].score,
        familiar=found.familiar,
        top=() if found.rejected else ranked,
        novelty=found.novelty,
        accepted=accepted,
        labels=labels,
        warning=" ".join(filter(None, (warning, *found.warnings))) or None,
    )


def _warnings(question: Question, image: Decoded, found: Answer) -> dict[str, str]:
    """List, by kind, the signs that the model was not asked what the user meant to ask."""
    warnings = {}
    name = image.path or "An image"
    if question.indistinct:
        warnings["labels"] = question.indistinct
    if image.warning:
        warnings["image"] = f"{name}: {image.warning}."
    if image.scale_problem:
        warnings["scale"] = f"{name}: {image.scale_problem}."
    shapes = question.tasks[found.task].shapes if found.task else None
    is_meant = question.named or found.familiar
    if shapes and is_meant and shapes.are_unlike(image.size, found.view.size):
        (width, height), (its_width, its_height) = image.size, shapes.typical
        warnings[f"shape {found.task}"] = (
            f"{name} has {width} × {height} pixels, and the examples of {found.task!r} about "
            f"{its_width} × {its_height}. Answers for images of so different a shape or size may "
            "be no better than chance. Crop them as the examples were, or teach some like them."
        )
    return warnings
