"""Scoring a bank's answers on a labelled set, beside the frozen model's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from diki.answer.question import Question
from diki.answer.stream import answer_stream
from diki.data.batches import digest
from diki.data.decoded_set import report_unreadable
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.encode.encoder import Encoder
from diki.errors import DikiError, listed
from diki.progress import Progress
from diki.results import ClassResult, Evaluation


@dataclass(frozen=True, slots=True)
class Verdict:
    row: int  # in the labelled set
    truth: str
    label: str
    score: float
    zero_shot: str
    familiar: bool
    trained_on: bool


def evaluate(
    encoder: Encoder,
    question: Question,
    data: LabelledSet,
    *,
    skip_unreadable: bool,
    progress: Progress,
) -> tuple[Evaluation, list[Verdict]]:
    """Classes are matched by name, and reported under the names that the bank gives them."""
    given = {label_key(name) for name in data.classes}
    # With no hint, the data is taken to be for the task that shares the most classes with it.
    tasks = question.tasks
    meant = max(tasks, key=lambda name: len(given & tasks[name].classes.positions.keys()))
    labels = [question.spelling(at, meant) for at in range(len(question.labels))]
    taught = {label_key(label): label for label in labels}
    names = [taught.get(label_key(name)) for name in data.classes]
    rows = [row for row, target in enumerate(data.targets) if names[target]]
    if not rows:
        raise DikiError(
            f"No class of {data.source} ({listed(data.classes, 3)}) was taught "
            f"({listed(question.labels, 3)}). Give its classes the names that were taught."
        )
    seen = {value for task in tasks.values() for value in task.digests.tolist()}
    verdicts, unreadable = [], []
    stream = answer_stream(encoder, question, (data.images[row] for row in rows))
    for done, (row, (image, found)) in enumerate(zip(rows, stream, strict=True), 1):
        progress("Evaluating", done, len(rows))
        if found is None or image.pixels is None:
            unreadable.append(image.problem(row, data.source))
            continue
        score, best = found.probabilities.max(0)
        verdict = Verdict(
            row=row,
            truth=taught[label_key(data.classes[data.targets[row]])],
            label=labels[best],
            score=float(score),
            zero_shot=labels[question.zero_shot(found.embedding).argmax()],
            familiar=found.route.familiar,
            trained_on=digest(image.pixels) in seen,
        )
        verdicts.append(verdict)
    warnings = report_unreadable(unreadable, skip_unreadable and bool(verdicts))
    return _summary(labels, tasks[meant].classes.names, data, verdicts, warnings), verdicts


def _summary(
    labels: Sequence[str],
    meant: Sequence[str],
    data: LabelledSet,
    verdicts: list[Verdict],
    warnings: list[str],
) -> Evaluation:
    given = {label_key(name) for name in data.classes}
    taught = {label_key(label) for label in labels}
    missing = [name for name in meant if label_key(name) not in given]
    empty = data.empty_classes
    extra = [name for name in data.classes if label_key(name) not in taught and name not in empty]
    for names, what in (
        (missing, "were taught but are missing from the data"),
        (empty, "are empty"),
        (extra, "are extra: they were never taught, so their images are not counted"),
    ):
        if names:
            warnings.append(f"These classes {what}: {listed(names)}.")
    if trained_on := sum(verdict.trained_on for verdict in verdicts):
        warnings.append(
            f"{trained_on} of these images were also training images, so the accuracy reads too "
            "high. Evaluate on images that the bank has not learned from."
        )

    by_class = defaultdict(list)
    for verdict in verdicts:
        by_class[verdict.truth].append(verdict)
    overall = _class_result(verdicts)
    return Evaluation(
        images=overall.images,
        accuracy=overall.accuracy,
        zero_shot_accuracy=overall.zero_shot_accuracy,
        familiar_share=_share(verdict.familiar for verdict in verdicts),
        per_class={n: _class_result(by_class[n]) for n in labels if n in by_class},
        missing_classes=missing,
        empty_classes=empty,
        extra_classes=extra,
        training_images=trained_on,
        warnings=warnings,
    )


def _class_result(verdicts: list[Verdict]) -> ClassResult:
    return ClassResult(
        images=len(verdicts),
        accuracy=_share(verdict.label == verdict.truth for verdict in verdicts),
        zero_shot_accuracy=_share(verdict.zero_shot == verdict.truth for verdict in verdicts),
        predicted=dict(Counter(verdict.label for verdict in verdicts).most_common()),
    )


def _share(outcomes: Iterable[bool]) -> float:
    counts = Counter(outcomes)
    return counts[True] / counts.total()
