"""Answers for any number of images, in order and in constant memory, and what a user gets."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from diki.answer.question import Question
from diki.answer.scores import Answer
from diki.answer.ways import answer
from diki.data.batches import Decoded, decode_all
from diki.data.images import ImageSource
from diki.encode.batching import each_result
from diki.encode.encoder import EncodedBatch, Encoder
from diki.results import LabelScore, Prediction


def answer_stream(
    encoder: Encoder, question: Question, sources: Iterable[ImageSource]
) -> Iterator[tuple[Decoded, Answer | None]]:
    """Each image with its answer, or with None if it is unreadable."""
    backbone = encoder.backbone
    encoder = encoder.including(part for task in question.tasks.values() for part in task.parts)

    def work(pixels: Tensor, rows: list[int]) -> list[Answer]:
        return answer(question, EncodedBatch(encoder, pixels))

    images = decode_all(sources, backbone.preprocessing, ahead=backbone.hardware.batch_size)
    return each_result(work, enumerate(images), backbone.hardware)


def prediction_of(question: Question, image: Decoded, found: Answer | None, top: int) -> Prediction:
    if found is None:
        return Prediction(image.path, error=image.error)
    scores, positions = found.probabilities.sort(descending=True, stable=True)
    task, rival = found.route.task, found.route.rival
    if task and rival and question.overlaps[task].others[positions[0]]:
        task, rival = rival, task  # it lost as a whole, but has the likeliest label
    ranked = tuple(
        LabelScore(question.spelling(position, task, rival), score)
        for position, score in zip(positions[:top].tolist(), scores[:top].tolist(), strict=True)
        if score > 0 or question.gives_labels  # or other tasks' labels were never in the running
    )
    best = ranked[0]
    return Prediction(image.path, task, best.label, best.score, found.route.familiar, ranked)
