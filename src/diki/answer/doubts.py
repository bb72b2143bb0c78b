"""Warnings that go with answers: the model was not asked what the user meant to ask."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.data.batches import Decoded

Answers = Iterator[tuple[Decoded, Answer | None]]


def with_warnings(
    question: Question,
    answers: Iterable[tuple[Decoded, Answer | None]],
    warn: Callable[[str], None],
) -> Answers:
    """Each image as whoever answered saw it. `warn` gets only the first warning of each kind."""
    said = set()
    for image, found in answers:
        image = image.under(found.view) if found else image
        warnings = {} if found is None else _warnings(question, image, found)
        for kind in [kind for kind in warnings if kind not in said]:
            said.add(kind)
            warn(warnings[kind])
        yield image, found and replace(found, warnings=tuple(warnings.values()))


def _warnings(question: Question, image: Decoded, found: Answer) -> dict[str, str]:
    """By kind."""
    warnings = {}
    name = image.path or "An image"
    if question.indistinct:
        warnings["labels"] = question.indistinct
    if image.warning:
        warnings["image"] = f"{name}: {image.warning}."
    if image.misfit:
        warnings["scale"] = f"{name}: {image.misfit}."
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
