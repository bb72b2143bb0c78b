"""What `learn` and `update` did, in words."""

from collections.abc import Iterator

from diki.cli.terminal import percent, printable
from diki.errors import listed
from diki.results import Changes, LearnReport


def show_report(report: LearnReport) -> None:
    print(
        f"{'Updated' if report.changes else 'Learned'} {printable(report.task)}: "
        f"{len(report.classes)} classes from {report.images} images in {report.seconds:.0f} s, "
        f"with {report.method}."
    )
    if report.changes:
        print(
            printable(" ".join(_sentences(report.changes)))
            or "Its images and labels are as before."
        )
    if report.accuracy is not None and report.zero_shot_accuracy is not None:
        print(
            f"Accuracy on {report.held_out} held-out images: {percent(report.accuracy)} "
            f"(zero-shot: {percent(report.zero_shot_accuracy)})."
        )


def _sentences(changes: Changes) -> Iterator[str]:
    counts = {"Added": changes.added, "Relabelled": changes.relabelled, "Removed": changes.removed}
    for verb, count in counts.items():
        if count:
            yield f"{verb} {count} {'image' if count == 1 else 'images'}."
    if changes.new_classes:
        yield f"New classes: {listed(changes.new_classes)}."
    if changes.removed_classes:
        yield f"Removed classes: {listed(changes.removed_classes)}."
    for old, new in changes.renamed.items():
        yield f"{old!r} is now {new!r}."
