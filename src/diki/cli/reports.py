"""Print in words what `learn`, `update` and `train` did, and what other commands found."""

import logging
import sys

from diki.cli.terminal import percent, printable, show_table
from diki.errors import listed
from diki.results import Comparison, DataReport, Evaluation, LearnReport, Summary, TagScores

_RECALLS = 12
_DIFFERENCES = 10
_LABELS = 30


def show_data(report: DataReport) -> None:
    print(f"Format: {report.format}")
    for table in report.tables:
        used = ", ".join(f"{part} from {name!r}" for part, name in table.columns.items())
        unread = f" Not read: {listed(table.unread)}." * bool(table.unread)
        print(printable(f"{table.file}: {used}.{unread}"))
    parts = report.splits.values()
    names = dict.fromkeys(name for part in parts for name in part.classes)
    rows: list[list[object]] = [[it, *(part.classes.get(it, 0) for part in parts)] for it in names]
    rows.append(["(images)", *(part.images for part in parts)])
    rows.append(["(groups)", *(part.groups or "none" for part in parts)])
    print()
    show_table(["class", *report.splits], rows)
    print()
    for reason, files in report.left_out.items():
        print(printable(f"Left out {len(files)} ({listed(files, 3)}): {reason}."))
    if not report.left_out:
        print("Nothing is left out.")
    if report.missing:
        print(printable(f"Listed but not on disk: {listed(report.missing, 3)}."))
    for warning in report.warnings:
        print(printable(warning))


def show_report(report: LearnReport, verb: str) -> None:
    classes = f"{len(report.classes)} {'tags' if report.tags else 'classes'}"
    classes = "1 class" if len(report.classes) == 1 else classes
    print(
        f"{verb} {printable(report.task)}: "
        f"{classes} from {report.images} images in {report.seconds:.0f} s, "
        f"with {report.method}. Device: {report.device}."
    )
    if report.changes:
        print(printable(str(report.changes)))
    if report.compared:
        print(f"Beforehand, it disagreed with {report.disagreed} of {report.compared} new labels.")
    if report.good:
        print(printable(_of_inspection(report, report.good)))
        _show_detection(report, "Left out")
    if report.accuracy is not None:
        print(_accuracy(f"{report.held_out} held-out images", report.accuracy, report))
        if report.previous_accuracy is not None:
            print(f"Accuracy before: {percent(report.previous_accuracy)}.")
    if line := _of_training(report):
        print(line)
    _show_worst(report)
    if report.recall and not report.tags:
        print(_shares("Recall", report.recall))
    if report.groups < report.held_out:
        print(
            f"They form {report.groups} groups, of copies or as you gave them. Each group is left "
            "out whole, and counts once."
        )
    if report.without_branch:
        print(
            f"The branch trained on {report.without_branch} of them, which are judged without it."
        )
    print(_of_version(report))


def _of_version(report: LearnReport) -> str:
    line = f"Version: {report.version}."
    if deleted := report.versions_deleted:
        held = "1 earlier version" if deleted == 1 else f"{deleted} earlier versions"
        return f"{line} Deleted {held} that held forgotten images."
    if report.previous_version in (None, report.version):
        return line
    return f"{line} `diki undo` returns to {report.previous_version}."


def _of_inspection(report: LearnReport, good: str) -> str:
    line = f"It looks for defects against {good!r}, and flags about 1 good frame in 20."
    if len(report.classes) == 1:
        return f"{line} To measure it, evaluate with defective frames."
    if report.changes and len(report.changes.new_classes) == len(report.classes) - 1:
        return f"{line} If the new classes are no defects, run `diki update` with --no-good."
    return line


def _show_detection(found: LearnReport | Evaluation, heading: str) -> None:
    shares = {"AUROC": found.auroc, "false alarms": found.false_alarms}
    if figures := [f"{name} {percent(it)}" for name, it in shares.items() if it is not None]:
        print(f"{heading}: {', '.join(figures)}.")
    if found.caught:
        print(_shares("Caught", found.caught))


def _of_training(report: LearnReport) -> str | None:
    training, frozen = report.training, report.frozen_accuracy
    if training is None:
        differs = frozen is not None and frozen != report.accuracy
        return f"The frozen head alone: {percent(frozen or 0)}." if differs else None
    if training.frozen_accuracy is None:
        is_few = training.outcome == "too few images"
        return "Nothing was trained: with so few images, no gain could be told." if is_few else None
    before = percent(training.frozen_accuracy)
    if training.trained_accuracy is None:
        return f"Nothing was trained: the frozen head already gets {before} of left-out examples."
    found = (
        f"{percent(training.trained_accuracy)} of left-out examples, against {before} for the "
        "frozen head alone."
    )
    if training.outcome == "helped":
        return f"Training helped: {found}"
    return f"Training did not help: {found} The task is the frozen head."


def show_evaluation(result: Evaluation) -> None:
    if result.tags:
        rows = [
            [
                name,
                each.images,
                *map(percent, (each.precision, each.recall, each.average_precision)),
            ]
            for name, each in result.tags.per_tag.items()
        ]
        show_table(["tag", "images", "precision", "recall", "average precision"], rows)
    else:
        rows = [
            [name, each.images, percent(each.accuracy), percent(each.zero_shot_accuracy or 0)]
            for name, each in result.per_class.items()
        ]
        shown = slice(3 if result.zero_shot_accuracy is None else 4)
        show_table(
            ["class", "images", "accuracy", "zero-shot"][shown], (row[shown] for row in rows)
        )
    if result.confused:
        print()
        pairs = ([each.label, each.predicted, each.images] for each in result.confused[:5])
        show_table(["most confused", "taken for", "images"], pairs)
    print()
    steps = (
        [f"{step.share:.0%}", percent(step.accuracy), f"{step.confidence:.2f}"]
        for step in result.coverage[::-2]
    )
    show_table(["share accepted", "accuracy", "least confidence"], steps)
    print(f"\n{_accuracy(f'{result.images} images', result.accuracy, result)}")
    _show_worst(result)
    print(f"Familiar: {percent(result.familiar_share)}.")
    _show_detection(result, printable(f"Defects against {result.good!r}"))
    if result.comparison:
        _show_comparison(result.comparison)


def _show_comparison(found: Comparison) -> None:
    print()
    rows = [
        [kind, each.image or "-", each.label or "-", each.before or "-", each.after or "-"]
        for kind, its in (("broken", found.broken), ("mended", found.mended))
        for each in its[:_DIFFERENCES]
    ]
    if rows:
        show_table(["", "image", "label", "before", "now"], rows)
        more = len(found.broken) + len(found.mended) - len(rows)
        print(f"And {more} more in --json.\n" if more else "")
    better = "better" if found.accuracy > found.against_accuracy else "worse"
    verdict = f"{found.version} is {better}, by more than noise"
    verdict = verdict if found.significant else "The difference may well be noise"
    print(
        f"Against {found.against}, on {found.images} images: {len(found.mended)} mended and "
        f"{len(found.broken)} broken, from {percent(found.against_accuracy)} to "
        f"{percent(found.accuracy)}.\n{verdict} (p = {found.p_value:.2g})."
    )


def show_summary(summary: Summary) -> None:
    """Print the counts on standard error, so that the rows stay alone on standard output."""
    lines = [f"Answered {summary.images - summary.unreadable:,} images."]
    lines[0] += f" An earlier run had written {summary.resumed:,} rows." * bool(summary.resumed)
    for its in summary.tasks:
        counts = [f"{name!r} {count:,}" for name, count in its.labels.items()][:_LABELS]
        counts += [f"{len(its.labels) - _LABELS} more labels"] * (len(its.labels) > _LABELS)
        counts += [f"unknown {its.unknown:,}"] * bool(its.unknown)
        who = f"{its.task} ({its.version})" if its.task else "zero-shot"
        lines.append(f"{who}: {', '.join(counts) or 'no tag'}.")
        if its.expected_share is not None:
            lines.append(
                f"  Unusual (novelty above 1): {percent(its.unusual / its.images)}, against "
                f"{percent(its.expected_share)} expected."
            )
    print(printable("\n".join(lines)), file=sys.stderr)
    for name in (its.task for its in summary.tasks if its.drifted):
        logging.getLogger("diki").warning(
            "More images are unusual to %r than chance explains. They may have drifted from its "
            "examples, or show something new. Look at those with the highest novelty.",
            name,
        )


def _show_worst(found: LearnReport | Evaluation) -> None:
    if (worst := found.worst) and found.balanced_accuracy is not None:
        line = f"Balanced accuracy: {percent(found.balanced_accuracy)}."
        if worst.found < worst.images:
            line += (
                f" Worst {'tag' if found.tags else 'class'}: {worst.label!r}, found in "
                f"{worst.found} of {worst.images} images."
            )
        print(printable(line))


def _shares(heading: str, by_class: dict[str, float]) -> str:
    """List a share for each class, the lowest first."""
    names = sorted(by_class, key=by_class.__getitem__)
    shown = ", ".join(f"{name!r} {percent(by_class[name])}" for name in names[:_RECALLS])
    more = f", and {len(names) - _RECALLS} more in --json" if len(names) > _RECALLS else ""
    return printable(f"{heading}: {shown}{more}.")


def _accuracy(images: str, accuracy: float, found: LearnReport | Evaluation) -> str:
    low, high = found.accuracy_interval or (0, 1)
    interval = f"95% interval: {100 * low:.1f} to {percent(high)}."
    if found.tags:
        return f"{_of_tags(images, found.tags)}\nEvery tag right: {percent(accuracy)}. {interval}"
    return f"Accuracy on {images}: {_beside(accuracy, found.zero_shot_accuracy)}. {interval}"


def _of_tags(images: str, tags: TagScores) -> str:
    precision = _beside(tags.mean_average_precision, tags.zero_shot_mean_average_precision)
    return f"Mean average precision on {images}: {precision}. Micro-F1: {percent(tags.micro_f1)}."


def _beside(share: float, zero_shot: float | None) -> str:
    return percent(share) + ("" if zero_shot is None else f" (zero-shot: {percent(zero_shot)})")
