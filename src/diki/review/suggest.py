"""What to label next: the images whose labels would settle most about the rest of a pile."""

import heapq
import logging
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

import torch
from torch import Tensor

from diki.backbone.encoder import Encoder, Features, each_result
from diki.data.images import Decoded, ImageSource, decode_all, digest
from diki.defaults import TOP
from diki.errors import UnreadableImageError, UsageError
from diki.model.examples import Examples
from diki.model.predictions import answer_stream, prediction_of
from diki.model.question import Question
from diki.model.ridge import PENALTY, Solve
from diki.model.task import Task
from diki.reporting import Progress
from diki.results import Suggestion

logger = logging.getLogger("diki")
MAX_SUGGESTIONS = 1000
_SAMPLE = 2048  # images drawn evenly from a pile, to stand for it
_NOVEL = 512  # and its most novel ones, which a sample of a large pile would miss


class _Candidate(NamedTuple):
    place: int  # in the pile
    digest: int
    image: Decoded  # without its pixels, if they can be read again
    features: Tensor
    novelty: float


def suggest(
    encoder: Encoder,
    question: Question,
    examples: Examples,
    pile: Iterable[ImageSource],
    top: int,
    progress: Progress,
) -> list[Suggestion]:
    """Pick images to label. The pile takes one pass, and only a shortlist stays in memory."""
    if top > MAX_SUGGESTIONS:
        raise UsageError(
            f"Ask for at most {MAX_SUGGESTIONS:,} suggestions, not {top:,}. Label those, update "
            "the task, and ask again."
        )
    (task,) = question.tasks.values()
    encoder = encoder.with_parts(task.parts)
    shortlist = _shortlist(_candidates(encoder, task, pile, progress))
    if not shortlist:
        logger.warning("The task has learned from all of these images, so none is suggested.")
        return []
    features = encoder.as_parts(torch.stack([each.features for each in shortlist]))
    chosen = [shortlist[row] for row in choose(task, examples, features, top)]
    images = (c.image.path or c.image for c in chosen)
    answers = answer_stream(encoder, question, images)
    return [
        Suggestion(**vars(prediction_of(question, *answer, TOP)), index=each.place)
        for each, answer in zip(chosen, answers, strict=True)
    ]


def choose(task: Task, examples: Examples, pile: Features, count: int) -> list[int]:
    """Pick rows of the pile, each the best once those before it are labelled.

    With S the ridge's posterior covariance, a label for image i lowers the variance at j by
    Sᵢⱼ² / (Sᵢᵢ + λ). That is summed over the pile, where close calls count most.
    """
    assert task.ridge_member
    solve = Solve(
        examples.features, task.ridge_member.ridge.shares, examples.targets, len(task.classes)
    )
    covariance = solve.covariance(pile)
    margins = _margins(task.ridge_member(pile), task.classes.multi_label)
    weights = (-margins / margins.mean().clamp(min=1e-6)).exp()
    chosen: list[int] = []
    for _ in range(min(count, len(pile))):
        variances = covariance.diagonal() + PENALTY
        gains = covariance.square() @ weights / variances
        gains[chosen] = -torch.inf
        best = int(gains.argmax())
        covariance -= torch.outer(covariance[best], covariance[best] / variances[best])
        chosen.append(best)
    return chosen


def _margins(scores: Tensor, multi_label: bool) -> Tensor:
    """How far each image is from getting another answer."""
    if multi_label or scores.shape[1] == 1:
        return (scores - 0.5).abs().amin(1)
    best, second = scores.topk(2).values.T
    return best - second


def _candidates(
    encoder: Encoder, task: Task, sources: Iterable[ImageSource], progress: Progress
) -> Iterator[_Candidate]:
    """The readable images that the task has not learned from."""
    backbone, known = encoder.backbone, set(task.digests.tolist())

    def work(pixels: Tensor, rows: list[int]) -> Iterator[tuple[Tensor, float]]:
        frozen = encoder.frozen(pixels)
        novelties = task.novelties(encoder.as_parts(frozen)).tolist()
        return zip((row.clone() for row in frozen), novelties, strict=True)

    decoded = decode_all(sources, *task.views, ahead=backbone.hardware.batch_size)
    first_problem, unreadable, seen = "", 0, 0
    for seen, (image, found) in enumerate(
        each_result(work, enumerate(decoded), backbone.hardware), 1
    ):
        if isinstance(sources, Sized):
            progress("Looking", seen, len(sources))
        if found is None or image.pixels is None:
            first_problem = first_problem or image.problem(seen - 1, "those given")
            unreadable += 1
        elif (identity := digest(image.pixels)) not in known:
            kept = image._replace(pixels=None, views={}) if image.path else image
            yield _Candidate(seen - 1, identity, kept, *found)
    if unreadable and unreadable == seen:
        raise UnreadableImageError(f"No image could be read. The first is {first_problem}.")
    if unreadable:
        logger.warning("Passed over %d unreadable images, the first %s.", unreadable, first_problem)


def _shortlist(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    """The sample goes by hash, so the pile's order does not matter and a picture counts once."""
    kept: dict[int, _Candidate] = {}
    for candidate in candidates:
        kept.setdefault(candidate.digest, candidate)
        if len(kept) >= 2 * _SAMPLE:
            kept = _pruned(kept)
    return list(_pruned(kept).values())


def _pruned(kept: dict[int, _Candidate]) -> dict[int, _Candidate]:
    novelties = {identity: candidate.novelty for identity, candidate in kept.items()}
    return {identity: kept[identity] for identity in shortlisted(novelties)}


def shortlisted(novelties: Mapping[int, float]) -> list[int]:
    """Pick the digests of those images of a pile that are weighed."""
    novel = heapq.nlargest(_NOVEL, novelties, key=novelties.__getitem__)
    return sorted({*sorted(novelties)[:_SAMPLE], *novel})
