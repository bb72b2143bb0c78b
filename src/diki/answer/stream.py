"""Answers for any number of images, in order and in constant memory, and what a user gets."""

from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from diki.answer.acceptance import Acceptance
from diki.answer.doubts import Answers, with_warnings
from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.answer.ways import answer
from diki.data.batches import Decoded, decode_all
from diki.data.images import ImageSource
from diki.data.reading import Warnings
from diki.encode.batching import Batch, in_batches
from diki.encode.encoder import Encoder, encoded_views
from diki.errors import UnreadableImageError
from diki.results import LabelScore, Prediction


def answer_stream(
    encoder: Encoder,
    question: Question,
    sources: Iterable[ImageSource],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    """Each image with its answer, or with None if it is unreadable."""
    images = decode_all(sources, *question.views, ahead=encoder.backbone.hardware.batch_size)
    return answer_decoded(encoder, question, images, warn)


def answer_decoded(
    encoder: Encoder,
    question: Question,
    images: Iterable[Decoded],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    encoder = encoder.with_parts(part for task in question.tasks.values() for part in task.parts)

    def work(batch: Batch) -> list[Answer]:
        return answer(question, encoded_views(encoder, [*batch.values()]))

    answers = in_batches(work, enumerate(images), encoder.backbone.hardware)
    return with_warnings(question, answers, warn or Warnings().add)


def probabilities_of(
    encoder: Encoder, question: Question, sources: Iterable[ImageSource]
) -> np.ndarray:
    """A row an image, and a column for each of the question's labels."""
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
