"""The `diki demo` command shows what diki promises, on real digits and on drawn washers."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from diki import defaults
from diki.cli import options
from diki.cli.reports import show_report
from diki.cli.terminal import percent, progress_display
from diki.errors import DikiError, UsageError
from diki.results import Prediction

if TYPE_CHECKING:
    from diki.bank import Bank

_NEW_LABELS = ["temple", "flower", "bicycle"]


def demo(
    backbone: options.BackboneName = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Learn two tasks in turn, and check that nothing was forgotten."""
    from diki.bank import Bank

    with tempfile.TemporaryDirectory() as folder:
        bank = Bank.create(
            Path(folder) / "bank",
            backbone=backbone or defaults.BACKBONE,
            device=device,
            precision=precision,
            batch_size=batch_size,
        )
        try:
            bank.predict([], labels=_NEW_LABELS)
        except UsageError as error:
            raise UsageError(
                f"The demo shows zero-shot, and {backbone} reads no text. Choose SigLIP or CLIP."
            ) from error
        _tour(bank)


def _tour(bank: "Bank") -> None:
    from diki.cli import demo_images

    photos = demo_images.photos()
    digits, new_digits = demo_images.digits(6), demo_images.digits(3, skip=10)
    washers, new_washers = demo_images.washers(8, seed=0), demo_images.washers(4, seed=1)
    asked = [image for image, _ in new_digits]
    zero_shot = bank.predict(photos.values(), labels=_NEW_LABELS)

    def learn(task: str, train: demo_images.Pairs, val: demo_images.Pairs, template: str) -> None:
        with progress_display() as progress:
            report = bank.learn(train, val=val, task=task, template=template, progress=progress)
        show_report(report, "Learned")

    print("1. Learn handwritten digits.", flush=True)
    learn("digits", digits, new_digits, 'a photo of the number: "{}".')
    first_answers = bank.predict(asked, task="digits")

    print("\n2. Learn to grade washers.", flush=True)
    learn("washers", washers, new_washers, "a washer that is graded {}.")

    print("\n3. The first task is intact.", flush=True)
    _check(bank.predict(asked, task="digits"), first_answers, f"{len(asked)} new digits get")
    mixed = bank.evaluate(new_digits + new_washers)
    print(
        f"With no hint, on {mixed.images} new digits and washers: {percent(mixed.accuracy)} "
        f"(zero-shot: {percent(mixed.zero_shot_accuracy or 0)})."
    )

    print("\n4. Zero-shot is intact.", flush=True)
    answers = bank.predict(photos.values(), labels=_NEW_LABELS)
    _check(answers, zero_shot, f"Asked for {', '.join(_NEW_LABELS)}, {len(photos)} photos get")
    for name, found in zip(photos, answers, strict=True):
        print(f"{name}: {found.label} ({found.score:.2f})")

    print("\n5. A foreign image is unknown.", flush=True)
    for name, found in zip(photos, bank.predict(photos.values()), strict=True):
        print(f"{name}: {f'taken for {found.label}' if found.familiar else 'unknown'}")


def _check(now: list[Prediction], before: list[Prediction], subject: str) -> None:
    if [found.top for found in now] != [found.top for found in before]:
        raise DikiError(f"{subject} other answers than before. That is a bug; please report it.")
    print(f"{subject} the very same labels and scores as before.")
