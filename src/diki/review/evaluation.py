"""Scoring a bank's answers on a labelled set, beside the frozen model's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.answer.question import Question
from diki.answer.stream import answer_stream
from diki.data.batches import digest
from diki.data.decoded_set import as_targets, report_unreadable
from diki.data.groups import group_number, stated_group
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.encode.encoder import Encoder
from diki.errors import DikiError, listed
from diki.fit.outcome import tag_scores
from diki.progress import Progress
from diki.results import ClassResult, Confusion, Coverage, Evaluation
from diki.review.neighbours import label_text
from diki.task.classes import Classes
from diki.task.track_record import interval

_UNKNOWN = "(unknown)"  # the right answer, from a task of one class, for an image of any other
_CONFUSED = 10


@dataclass(frozen=True, slots=True)
class Verdict:
    row: int  # in the labelled set
    truth: str  # tags are joined, here and in `label`
    label: str
    score: float
    zero_shot: str | None
    familiar: bool
    trained_on: bool
    group: int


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
    classes = tasks[meant].classes
    labels = [question.spelling(at, meant) for at in range(len(question.labels))]
    positions = {label_key(label): at for at, label in enumerate(labels)}
    moved = [positions.get(label_key(name)) for name in data.classes]
    truths = [[at for label in its if (at := moved[label]) is not None] for its in data.labels]
    if not any(truths):
        raise DikiError(
            f"No class of {data.source} ({listed(data.classes, 3)}) was taught "
            f"({listed(question.labels, 3)}). Give its classes the names that were taught."
        )
    every_row = classes.multi_label or classes.only_one
    rows = [row for row, truth in enumerate(truths) if truth or every_row]
    seen = {value for task in tasks.values() for value in task.digests.tolist()}
    verdicts, unreadable, tag_rows = [], [], []
    doubts: list[str] = []
    stream = answer_stream(encoder, question, (data.images[row] for row in rows), doubts.append)
    for done, (row, (image, found)) in enumerate(zip(rows, stream, strict=True), 1):
        progress("Evaluating", done, len(rows))
        if found is None or image.pixels is None:
            unreadable.append(image.problem(row, data.source))
            continue
        picture, logits = digest(image.pixels), question.zero_shot(found.embedding)
        truth = ";".join(labels[at] for at in sorted(truths[row]))
        paths = [image.path] if image.path else []
        verdict = Verdict(
            row,
            truth or _UNKNOWN * classes.only_one,
            *answered(found.probabilities, found.route.familiar, labels, classes),
            zero_shot=labels[logits.argmax()] if classes.has_zero_shot else None,
            familiar=found.route.familiar,
            trained_on=picture in seen,
            group=stated_group(group_number(data.group(row)), paths, truth, picture),
        )
        verdicts.append(verdict)
        if classes.multi_label:
            tag_rows.append(torch.stack([found.probabilities, logits]))
    warnings = report_unreadable(unreadable, skip_unreadable and bool(verdicts))
    evaluation = _summary(labels, classes, data, verdicts, [*warnings, *doubts])
    if classes.multi_label:
        probabilities, logits = torch.stack(tag_rows, dim=1)
        wanted = as_targets([truths[v.row] for v in verdicts], len(classes), multi_label=True)
        tags = tag_scores(probabilities, wanted, logits, classes)
        evaluation = replace(
            evaluation, zero_shot_accuracy=None, per_class={}, confused=[], tags=tags
        )
    return evaluation, verdicts


def answered(
    probabilities: Tensor, familiar: bool, labels: Sequence[str], classes: Classes
) -> tuple[str, float]:
    """The answer as text, and how sure the bank is of it."""
    score = float(classes.confidence(probabilities))
    if classes.multi_label:
        return label_text(classes, classes.chosen(probabilities)), score
    if classes.only_one and not familiar:
        return _UNKNOWN, 1 - score
    return labels[int(probabilities.argmax())], score


def _summary(
    labels: Sequence[str],
    meant: Classes,
    data: LabelledSet,
    verdicts: list[Verdict],
    warnings: list[str],
) -> Evaluation:
    given = {label_key(name) for name in data.classes}
    taught = {label_key(label) for label in labels}
    missing = [name for name in meant.names if label_key(name) not in given]
    empty = data.empty_classes
    extra = [name for name in data.classes if label_key(name) not in taught and name not in empty]
    uncounted = "they are" if meant.multi_label else "their images are"
    fate = "their images should be unknown" if meant.only_one else f"{uncounted} not counted"
    for names, what in (
        (missing, "were taught but are missing from the data"),
        (empty, "are empty"),
        (extra, f"are extra: they were never taught, so {fate}"),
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
    sizes = Counter(verdict.group for verdict in verdicts).values()
    independent = len(verdicts) ** 2 / sum(size**2 for size in sizes)  # Kish's effective number
    mistakes = Counter((v.truth, v.label) for v in verdicts if v.label != v.truth)
    return Evaluation(
        images=overall.images,
        accuracy=overall.accuracy,
        zero_shot_accuracy=overall.zero_shot_accuracy,
        familiar_share=_share(verdict.familiar for verdict in verdicts),
        per_class={n: _class_result(by_class[n]) for n in (*labels, _UNKNOWN) if n in by_class},
        missing_classes=missing,
        empty_classes=empty,
        extra_classes=extra,
        training_images=trained_on,
        warnings=warnings,
        accuracy_interval=interval(overall.accuracy, independent),
        coverage=_coverage(verdicts),
        confused=[Confusion(*pair, count) for pair, count in mistakes.most_common(_CONFUSED)],
    )


def _coverage(verdicts: list[Verdict]) -> list[Coverage]:
    """For the most confident tenth of the answers, then two tenths, and so on."""
    ranked = sorted(verdicts, key=lambda verdict: -verdict.score)
    counts = sorted({-(-tenths * len(ranked) // 10) for tenths in range(1, 11)})
    return [
        Coverage(
            count / len(ranked), _class_result(ranked[:count]).accuracy, ranked[count - 1].score
        )
        for count in counts
    ]


def _class_result(verdicts: list[Verdict]) -> ClassResult:
    zero_shot = _share(verdict.zero_shot == verdict.truth for verdict in verdicts)
    return ClassResult(
        images=len(verdicts),
        accuracy=_share(verdict.label == verdict.truth for verdict in verdicts),
        zero_shot_accuracy=None if verdicts[0].zero_shot is None else zero_shot,
        predicted=dict(Counter(verdict.label for verdict in verdicts).most_common()),
    )


def _share(outcomes: Iterable[bool]) -> float:
    counts = Counter(outcomes)
    return counts[True] / counts.total()
