"""An answer in tensors, as the prediction that a user gets."""

from diki.learning.question import Question
from diki.learning.stream import Answered
from diki.results import LabelScore, Prediction


def prediction_of(question: Question, found: Answered, top: int) -> Prediction:
    if found.answer is None:
        return Prediction(found.image.path, error=found.image.error)
    route = found.answer.route
    scores, positions = found.answer.probabilities.sort(descending=True, stable=True)
    ranked = tuple(
        LabelScore(question.labels[position], score)
        for position, score in zip(positions[:top].tolist(), scores[:top].tolist(), strict=True)
        if score > 0 or question.open  # with no hint, other tasks' labels were never in the running
    )
    best, task = ranked[0], route.task
    if task and route.rival and positions[0] not in question.overlaps[task].labels:
        task = route.rival  # it lost as a whole, but has the likeliest label
    return Prediction(found.image.path, task, best.label, best.score, route.familiar, ranked)
