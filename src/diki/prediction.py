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
    best = ranked[0]
    return Prediction(found.image.path, route.task, best.label, best.score, route.familiar, ranked)
