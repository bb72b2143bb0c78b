"""Answers for any number of images, in order and in constant memory, as a user gets them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diki.backbone.encoder import Batch, Encoder, encoded_views, in_batches
from diki.backbone.frames import PatchReader
from diki.data.images import Decoded, ImageSource, Preprocessing, decode_all
from diki.data.video import file_and_time
from diki.errors import UnreadableImageError
from diki.model.acceptance import Acceptance
from diki.model.answers import Answer, answer
from diki.model.inspection import in_pixels
from diki.model.question import Question
from diki.reporting import Warnings
from diki.results import LabelScore, Prediction

Answers = Iterator[tuple[Decoded, Answer | None]]  # None for an image that cannot be read


def answer_stream(
    encoder: Encoder,
    question: Question,
    sources: Iterable[ImageSource | Decoded],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    return answer_runs(encoder, question, [sources], warn)


def answer_runs(
    encoder: Encoder,
    question: Question,
    runs: Iterable[Iterable[ImageSource | Decoded]],
    warn: Callable[[str], None] | None = None,
) -> Answers:
    """Yield each image as whoever answered saw it. `warn` gets the first warning of each kind.

    A run is read ahead and batched. All of it is answered before the next run is asked for.
    """
    encoder = encoder.with_parts(part for task in question.tasks.values() for part in task.parts)
    warn, said, hardware = warn or Warnings().add, set(), encoder.backbone.hardware

    def work(batch: Batch) -> list[Answer]:
        images = [*batch.values()]

        def patches(row: int, reader: PatchReader, view: Preprocessing) -> Tensor:
            return encoder.patches(images[row].under(reader.view(view)), reader)

        return answer(question, encoded_views(encoder, images), patches)

    for sources in runs:
        images = decode_all(sources, *question.views, ahead=hardware.batch_size)
        for image, found in in_batches(work, enumerate(images), hardware):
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
    path, time = file_and_time(image.path) if image.path else (None, None)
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
    region = None
    if found.inspected:
        region = tuple(in_pixels(found.inspected.region, torch.tensor(image.size * 2)).tolist())
    return Prediction(
        image=path,
        task=found.task,
        label=None if found.rejected else ranked[0].label,
        score=ranked[0].score,
        familiar=found.familiar,
        top=() if found.rejected else ranked,
        novelty=found.novelty,
        accepted=accepted,
        labels=labels,
        warning=" ".join(filter(None, (warning, *found.warnings))) or None,
        region=region,
        time=time,
        version=question.tasks[found.task].version if found.task else None,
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
