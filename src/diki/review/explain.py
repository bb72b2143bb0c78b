"""What spoke for the frozen model's label and for the bank's, and which examples are nearest."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from diki.backbone.encoder import Encoder
from diki.data.images import Decoded, ImageSource
from diki.errors import UnreadableImageError, UsageError
from diki.model.answers import Answer
from diki.model.predictions import answer_stream, prediction_of
from diki.model.question import Question
from diki.results import Explanation, LabelScore, Neighbour
from diki.review.figures import Panel, contact_sheet, overlay
from diki.review.maps import attention_map, map_of_label
from diki.review.neighbours import nearest, picture_of
from diki.review.pages import with_region
from diki.store.task_file import StoredTask

MAX_IMAGES = 64


def explain(
    encoder: Encoder,
    question: Question,
    sources: Iterable[ImageSource],
    stored: Callable[[str], StoredTask],
    neighbours: int,
    top: int | None,
) -> list[Explanation]:
    given = list(islice(sources, MAX_IMAGES + 1))
    if not 0 < len(given) <= MAX_IMAGES:
        raise UsageError(f"Give from 1 to {MAX_IMAGES} images to explain at a time.")
    if neighbours < 0:
        raise UsageError(f"The number of neighbours must be 0 or more, not {neighbours}.")
    stored = cache(stored)
    explanations, unreadable = [], []
    for row, (image, found) in enumerate(answer_stream(encoder, question, given)):
        if found is None or image.pixels is None:
            unreadable.append(image.problem(row, "those given"))
            continue
        pixels = torch.from_numpy(image.pixels)
        zero_shot, frozen_map = None, None
        if question.backbone.has_text and not (found.rejected or found.inspected):
            score, label = question.zero_shot(found.embedding).softmax(0).max(0)
            zero_shot = LabelScore(question.spelling(int(label), found.route.task), float(score))
            frozen_map = attention_map(
                question.backbone.image, pixels, question.texts[label]
            ).numpy()
        near: tuple[Neighbour, ...] = ()
        member = question.tasks[found.task].ridge_member if found.task else None
        if neighbours and member and (examples := stored(found.task).examples):  # a copy has none
            (near,) = nearest(examples, member.ridge, found.features, neighbours)
        picture, grid, marked = seen_and_marked(question, image, found)
        explanation = Explanation(
            prediction=prediction_of(question, image, found, top),
            zero_shot=zero_shot,
            picture=picture,
            frozen_map=frozen_map,
            bank_map=grid,
            neighbours=near,
            marked=marked,
        )
        explanations.append(explanation)
    if unreadable:
        raise UnreadableImageError("\n  ".join(["These images cannot be read:", *unreadable]))
    return explanations


def picture_seen(question: Question, image: Decoded, found: Answer) -> Image.Image:
    """Give the picture as the task that answered saw it: whole, if it inspects."""
    if found.inspected and found.task:
        image = image.under(question.tasks[found.task].views[-1])
    assert image.pixels is not None
    return Image.fromarray(image.pixels)


def seen_and_marked(
    question: Question, image: Decoded, found: Answer
) -> tuple[Image.Image, np.ndarray, Image.Image]:
    """Give that picture, its map, and the one over the other. A good frame's map stays faint."""
    picture = picture_seen(question, image, found)
    if not (inspected := found.inspected):
        grid = map_of_label(question, found, torch.from_numpy(np.array(picture))).numpy()
        return picture, grid, overlay(picture, grid)
    grid, strength = inspected.map.numpy(), float(inspected.novelty.clamp(0.3, 1))
    marked = overlay(picture, np.maximum(grid, (grid.max() + 2 * grid.mean()) / 3), strength)
    return picture, grid, with_region(marked, inspected.region.tolist())


def draw(explanations: Iterable[Explanation], question: Question) -> bytes:
    """A PNG with a row an image: the picture, both maps, and the nearest examples."""
    rows = []
    for each in explanations:
        found, frozen = each.prediction, each.zero_shot
        answered = f"{found.label}: {found.score:.2f}"
        if found.label is None:
            answered = "unknown"
        elif found.is_unknown:
            answered = f"unknown (best guess: {found.label})"
        if found.region and found.novelty is not None:
            answered += f", novelty {found.novelty:z.1f}"
        when = "" if found.time is None else f" at {found.time:g} s"
        panels = [Panel(each.picture, "Image", Path(found.image or "").name + when)]
        if frozen and each.frozen_map is not None:
            guessed = f"{frozen.label}: {frozen.score:.2f}" if len(found.top) > 1 else frozen.label
            panels.append(Panel(overlay(each.picture, each.frozen_map), "Frozen model", guessed))
        title = f"Bank: {found.task or 'no task'}"
        panels.append(Panel(each.marked, title, answered))
        for near in each.neighbours:
            picture = picture_of(
                near.image, near.id, question.tasks[found.task or ""].preprocessing
            )
            name = Path(near.image).name if near.image else near.id
            panels.append(
                Panel(picture, f"Example: {near.label}", f"{name}: {near.similarity:.2f}")
            )
        rows.append(panels)
    return contact_sheet(rows)
