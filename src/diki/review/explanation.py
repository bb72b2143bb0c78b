"""Where the frozen model and the bank looked, for the labels that each of them gave."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch
from PIL import Image

from diki.answer.question import Question
from diki.answer.stream import answer_stream, prediction_of
from diki.data.images import ImageSource
from diki.defaults import TOP
from diki.encode.encoder import Encoder
from diki.errors import UnreadableImageError, UsageError
from diki.pages.figures import Panel, contact_sheet, overlay
from diki.results import Explanation, LabelScore
from diki.review.attention import attention_map, map_of_answer

MAX_IMAGES = 64


def explain(
    encoder: Encoder, question: Question, sources: Iterable[ImageSource]
) -> list[Explanation]:
    given = list(islice(sources, MAX_IMAGES + 1))
    if not 0 < len(given) <= MAX_IMAGES:
        raise UsageError(f"Give from 1 to {MAX_IMAGES} images to explain at a time.")
    explanations, unreadable = [], []
    for row, (image, found) in enumerate(answer_stream(encoder, question, given)):
        if found is None or image.pixels is None:
            unreadable.append(image.problem(row, "those given"))
            continue
        pixels = torch.from_numpy(image.pixels)
        score, label = question.zero_shot(found.embedding).softmax(0).max(0)
        frozen_map = attention_map(question.backbone.image, pixels, question.texts[label])
        explanation = Explanation(
            prediction=prediction_of(question, image, found, TOP),
            zero_shot=LabelScore(question.spelling(int(label), found.route.task), float(score)),
            picture=Image.fromarray(image.pixels),
            frozen_map=frozen_map.numpy(),
            bank_map=map_of_answer(question, found, pixels).numpy(),
        )
        explanations.append(explanation)
    if unreadable:
        raise UnreadableImageError("\n  ".join(["These images cannot be read:", *unreadable]))
    return explanations


def draw(explanations: Iterable[Explanation]) -> bytes:
    """A PNG with a row an image: the picture, the frozen model's map, and the bank's."""
    rows = []
    for each in explanations:
        found, frozen = each.prediction, each.zero_shot
        answered = f"{found.label}: {found.score:.2f}" + ("" if found.familiar else " (unfamiliar)")
        panels = [
            Panel(each.picture, "Image", Path(found.image or "").name),
            Panel(
                overlay(each.picture, each.frozen_map),
                "Frozen model",
                f"{frozen.label}: {frozen.score:.2f}",
            ),
            Panel(
                overlay(each.picture, each.bank_map), f"Bank: {found.task or 'no task'}", answered
            ),
        ]
        rows.append(panels)
    return contact_sheet(rows)
