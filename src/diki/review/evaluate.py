"""Scoring a bank's answers on a labelled set, beside the frozen model's."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from diki.backbone.encoder import Encoder
from diki.data.images import Preprocessing, path_of, read_picture
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.origins import Origin, stated_group
from diki.errors import DikiError, listed
from diki.model.examples import Classes, Examples
from diki.model.inspection import detection_of
from diki.model.pictures import report_unreadable
from diki.model.predictions import answer_stream
from diki.model.question import Question
from diki.model.trust import interval, recalls_of, tag_scores
from diki.reporting import Progress
from diki.results import ClassResult, Confusion, Coverage, Evaluation, Recall, recall_fields
from diki.review.pages import inline_picture, render, with_region
from diki.review.training_images import TrainingImages, Traits
from diki.store.task_file import StoredTask

_UNKNOWN = "(unknown)"  # the right answer, from a task with a good class, for an untaught kind
_CONFUSED = 10
_MISTAKES = 24
_THUMBNAIL = 160
_MATRIX_CLASSES = 40  # beyond this, the matrix shows the classes with the most mistakes


@dataclass(frozen=True, slots=True)
class Verdict:
    row: int  # in the labelled set
    truth: str  # tags are joined, here and in `label`
    label: str
    score: float
    zero_shot: str | None
    familiar: bool
    group: int
    novelty: float
    region: list[float] | None  # as shares of the sides
    scores: Tensor | None  # for tags: the probabilities, zero-shot's logits, and the truth

    @property
    def is_right(self) -> bool:
        return self.label == self.truth


class Judged(NamedTuple):
    """The bank's answers as it gives them, before training images are set apart."""

    labels: list[str]
    classes: Classes  # of the task that the data is meant for
    view: Preprocessing  # and how that task sees an image
    good: str | None  # its lone or good class
    verdicts: list[Verdict]
    taught: dict[
        int, tuple[TrainingImages, int | None]
    ]  # by position, as `TrainingImages.find` has it
    warnings: list[str]


def counted(judged: Judged) -> list[Verdict]:
    """A training image counts by its left-out answer, or not at all."""
    verdicts = []
    spellings = {label_key(label): label for label in judged.labels}
    for at, verdict in enumerate(judged.verdicts):
        taught, picture = judged.taught.get(at, (None, None))
        if taught is None:
            verdicts.append(verdict)
        elif picture is not None and picture in taught.left_out:
            verdicts.append(_left_out(verdict, taught, picture, spellings))
    return verdicts


def evaluate(judged: Judged, data: LabelledSet) -> tuple[Evaluation, list[Verdict]]:
    """Sum up the verdicts that count."""
    verdicts, warnings = counted(judged), [*judged.warnings]
    passed_over = len(judged.verdicts) - len(verdicts)
    if not verdicts:
        raise DikiError(
            f"Every image of {data.source} is a training image, a copy of one or in a group with "
            "one, and none has a left-out answer. Evaluate on images that the bank was not taught."
        )
    if stood_in := len(judged.taught) - passed_over:
        warnings.append(
            f"Some are training images, or copies of one ({stood_in} in all). Each counts by the "
            "answer that it gets when it is left out, as in the report of `learn`."
        )
    if passed_over:
        warnings.append(
            "Some are training images, copies of one or in a group with one, and are not counted "
            f"({passed_over} in all)."
        )
    evaluation = _summary(judged, data, verdicts, warnings)
    if judged.classes.multi_label:
        evaluation = _with_tags(evaluation, judged.classes, judged.view, verdicts)
    if judged.good is not None:
        evaluation = _with_defects(evaluation, judged.good, data, verdicts)
    return evaluation, verdicts


def judge(
    encoder: Encoder,
    question: Question,
    data: LabelledSet,
    stored: Callable[[str], StoredTask],
    *,
    skip_unreadable: bool,
    progress: Progress,
) -> Judged:
    """Answer for a labelled set. Classes are matched by name, and spelled as the bank has them."""
    given = {label_key(name) for name in data.classes}
    # With no hint, the data is taken to be for the task that shares the most classes with it.
    tasks = question.tasks
    meant = max(tasks, key=lambda name: len(given & tasks[name].classes.positions.keys()))
    classes = tasks[meant].classes
    labels = [question.spelling(at, meant) for at in range(len(question.labels))]
    positions = {label_key(label): at for at, label in enumerate(labels)}
    moved = [positions.get(label_key(name)) for name in data.classes]
    truths = [[at for label in its if (at := moved[label]) is not None] for its in data.labels]
    good = tasks[meant].good_name
    if not any(truths) and not (good and len(tasks) == 1):
        raise DikiError(
            f"No class of {data.source} ({listed(data.classes, 3)}) was taught "
            f"({listed(question.labels, 3)}). Give its classes the names that were taught."
        )
    rows = [row for row, truth in enumerate(truths) if truth or classes.multi_label or good]
    # Zero-shot gets the model's own crop, of the colours that the task reads.
    own, model = tasks[meant].preprocessing, encoder.backbone.preprocessing
    frozen_view = replace(model, levels=own.levels, verbatim=own.verbatim)
    if classes.has_zero_shot:
        question = Question(encoder.backbone, tasks, named=question.named, frozen_view=frozen_view)
    teachers = [name for name, task in tasks.items() if given & task.classes.positions.keys()]
    traits: dict[Preprocessing, list[Traits]] = {tasks[name].preprocessing: [] for name in teachers}

    verdicts, unreadable = [], []
    said: list[str] = []
    stream = answer_stream(encoder, question, (data.images[row] for row in rows), said.append)
    for done, (row, (image, found)) in enumerate(zip(rows, stream, strict=True), 1):
        progress("Evaluating", done, len(rows))
        if found is None:
            unreadable.append(image.problem(row, data.source))
            continue
        for view, its in traits.items():
            embedding = found.features.embedding[0] if view == found.view else None
            its.append(Traits.of(image.under(view), data, row, embedding))
        seen, logits = traits[own][-1], question.zero_shot(found.embedding)
        truth, scores = ";".join(labels[at] for at in sorted(truths[row])), None
        if classes.multi_label:
            wanted = classes.targets([tuple(truths[row])])[0]
            scores = torch.stack([found.probabilities, logits, wanted])
        label, score = answered(found.probabilities, found.familiar, labels, classes)
        truth = truth or _UNKNOWN * bool(good)
        verdict = Verdict(
            row,
            truth,
            _UNKNOWN if found.rejected else as_counted(label, truth, good),
            score,
            zero_shot=labels[logits.argmax()]
            if classes.has_zero_shot and len(labels) > 1
            else None,
            familiar=found.familiar,
            group=stated_group(seen.group, seen.origins, truth, seen.digest),
            novelty=found.novelty or 0.0,
            region=found.inspected and found.inspected.region.tolist(),
            scores=scores,
        )
        verdicts.append(verdict)
    warnings = report_unreadable(unreadable, skip_unreadable and bool(verdicts))

    found_in: dict[int, tuple[TrainingImages, int | None]] = {}
    for name in sorted(teachers, key=lambda name: name != meant):
        taught = TrainingImages(stored(name), encoder.backbone)
        said += taught.warnings
        for at, picture in taught.find(traits[tasks[name].preprocessing]).items():
            found_in.setdefault(at, (taught, picture))
    return Judged(labels, classes, own, good, verdicts, found_in, [*warnings, *said])


def _left_out(
    verdict: Verdict, taught: TrainingImages, picture: int, spellings: dict[str, str]
) -> Verdict:
    (probabilities, familiar, novelty), classes = taught.left_out[picture], taught.task.classes
    labels = [spellings.get(label_key(name), name) for name in classes.names]
    label, score = answered(probabilities, familiar, labels, classes)
    scores = None if verdict.scores is None else torch.stack([probabilities, *verdict.scores[1:]])
    verdict = replace(verdict, novelty=verdict.novelty if novelty is None else novelty, region=None)
    return replace(verdict, label=label, score=score, familiar=familiar, scores=scores)


def _with_defects(
    evaluation: Evaluation, good: str, data: LabelledSet, verdicts: list[Verdict]
) -> Evaluation:
    """Every other class is a kind of defect, taught or not. A frame not called good is flagged."""
    kinds = [None if v.truth == good else data.classes[data.targets[v.row]] for v in verdicts]
    novelties, flagged = [v.novelty for v in verdicts], [v.label != good for v in verdicts]
    return replace(evaluation, good=good, **detection_of(novelties, flagged, kinds))


def _with_tags(
    evaluation: Evaluation, classes: Classes, view: Preprocessing, verdicts: list[Verdict]
) -> Evaluation:
    scores = [verdict.scores for verdict in verdicts if verdict.scores is not None]
    probabilities, logits, wanted = torch.stack(scores, dim=1)
    judged = Examples.of(classes, view, [()] * len(wanted), targets=wanted > 0)
    return replace(
        evaluation,
        zero_shot_accuracy=None,
        per_class={},
        confused=[],
        tags=tag_scores(probabilities, judged, logits),
        **recall_fields(recalls_of(classes.chosen(probabilities), judged)),
    )


def answered(
    probabilities: Tensor, familiar: bool, labels: Sequence[str], classes: Classes
) -> tuple[str, float]:
    """Give the answer as text, and how sure the bank is of it."""
    score = float(classes.confidence(probabilities))
    if classes.multi_label:
        return classes.text(classes.chosen(probabilities)), score
    if classes.only_one and not familiar:
        return _UNKNOWN, 1 - score
    return labels[int(probabilities.argmax())], score


def as_counted(label: str, truth: str, good: str | None) -> str:
    """A defect of an untaught kind is answered rightly by any label but the good one."""
    return _UNKNOWN if truth == _UNKNOWN and label != good else label


def _summary(
    judged: Judged, data: LabelledSet, verdicts: list[Verdict], warnings: list[str]
) -> Evaluation:
    labels, meant = judged.labels, judged.classes
    given = {label_key(name) for name in data.classes}
    taught = {label_key(label) for label in labels}
    missing = [name for name in meant.names if label_key(name) not in given]
    empty = data.empty_classes
    extra = [name for name in data.classes if label_key(name) not in taught and name not in empty]
    uncounted = "they are" if meant.multi_label else "their images are"
    for names, what in (
        (missing, "were taught but are missing from the data"),
        (empty, "are empty"),
        (
            [] if judged.good else extra,
            f"are extra: they were never taught, so {uncounted} not counted",
        ),
    ):
        if names:
            warnings.append(f"These classes {what}: {listed(names)}.")

    by_truth = defaultdict(list)
    for verdict in verdicts:
        by_truth[verdict.truth].append(verdict)
    per_class = {n: _class_result(by_truth[n]) for n in (*labels, _UNKNOWN) if n in by_truth}
    recalls = [
        Recall(name, its.accuracy, its.predicted.get(name, 0), its.images)
        for name, its in per_class.items()
    ]
    overall = _class_result(verdicts)
    sizes = Counter(verdict.group for verdict in verdicts).values()
    independent = len(verdicts) ** 2 / sum(size**2 for size in sizes)  # Kish's effective number
    mistakes = Counter((v.truth, v.label) for v in verdicts if not v.is_right)
    return Evaluation(
        images=overall.images,
        accuracy=overall.accuracy,
        zero_shot_accuracy=overall.zero_shot_accuracy,
        familiar_share=_share(verdict.familiar for verdict in verdicts),
        per_class=per_class,
        missing_classes=missing,
        empty_classes=empty,
        extra_classes=extra,
        training_images=len(judged.taught),
        warnings=warnings,
        accuracy_interval=interval(overall.accuracy, independent),
        coverage=_coverage(verdicts),
        confused=[Confusion(*pair, count) for pair, count in mistakes.most_common(_CONFUSED)],
        **recall_fields(recalls),
    )


def _coverage(verdicts: list[Verdict]) -> list[Coverage]:
    """Measure the most confident tenth of the answers, then two tenths, and so on."""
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
        accuracy=_share(verdict.is_right for verdict in verdicts),
        zero_shot_accuracy=None if verdicts[0].zero_shot is None else zero_shot,
        predicted=dict(Counter(verdict.label for verdict in verdicts).most_common()),
    )


def _share(outcomes: Iterable[bool]) -> float:
    counts = Counter(outcomes)
    return counts[True] / counts.total()


def evaluation_page(
    evaluation: Evaluation,
    verdicts: Sequence[Verdict],
    data: LabelledSet,
    task: str | None,
    view: Preprocessing,
) -> bytes:
    """Make the page of `evaluate --report`. It is for sharing, so it shows no absolute path."""
    wrong = sorted((v for v in verdicts if not v.is_right), key=lambda v: -v.score)
    mistakes = []
    for verdict in wrong[:_MISTAKES]:
        source = data.images[verdict.row]
        picture = read_picture(source, at_least=_THUMBNAIL, scaler=view.scaler())
        picture.thumbnail((_THUMBNAIL * 2, _THUMBNAIL * 2))
        if verdict.region:
            picture = with_region(picture, verdict.region)
        path = path_of(source)
        name = (
            Origin.of(path, data.folder, [verdict.truth]).name if path else f"image {verdict.row}"
        )
        mistakes.append((verdict, name, inline_picture(picture)))

    results = evaluation.per_class
    worst = sorted(results, key=lambda name: results[name].accuracy)[:_MATRIX_CLASSES]
    rows = [name for name in results if name in worst]
    others = Counter(v.label for v in wrong if v.truth in rows and v.label not in rows)
    columns = rows + [name for name, _ in others.most_common(_MATRIX_CLASSES)]
    return render(
        "evaluation.html",
        evaluation=replace(evaluation, warnings=_without_folders(evaluation.warnings, data)),
        source=Path(data.source).name,
        task=task,
        rows=rows,
        columns=columns,
        mistakes=mistakes,
        wrong=len(wrong),
    )


def _without_folders(warnings: list[str], data: LabelledSet) -> list[str]:
    """Keep only the last part of each path that a warning names."""
    paths = map(path_of, data.images if warnings else ())
    folders = {Path(path).parent for path in (data.source, data.folder, *paths) if path}
    above = {str(each) + os.sep for folder in folders for each in (folder, *folder.parents)[:-1]}
    longest_first = sorted(above, key=len, reverse=True)
    return [
        reduce(lambda text, folder: text.replace(folder, ""), longest_first, warning)
        for warning in warnings
    ]
